"""Fitted curves: how much they bend, whether they could bend enough, and what they look like."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from triptych.errors import Finding
from triptych.models.data import dates
from triptych.models.formula.design import Encoder
from triptych.models.formula.expressions import Factor
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.curves import Curves, Drawn
from triptych.models.protocol.density import Method
from triptych.models.regression.fitted_rows import row_derivatives
from triptych.models.regression.smooths.choosing import Penalised, expand
from triptych.models.regression.smooths.expansion import Expansion
from triptych.models.regression.structure import Structure
from triptych.models.terms.fixed import Fixed
from triptych.models.terms.smooth import Curve

_MOST_POINTS, _STEPS = 1500, (200, 40)


class RegressionCurves(Curves):
    def __init__(self, structure: Structure, density: Callable[[Method], Penalised]) -> None:
        self._structure, self._density = structure, density
        self.places = np.array([place for place, _ in structure.curves])
        self._last: tuple[Any, Expansion] | None = None

    def _expansion(self, theta: Array, method: Method) -> Expansion:
        if self._last is None or self._last[0] != (key := (method, theta.tobytes())):
            density, key = self._density(method), (method, theta.tobytes())
            assert density.penalty is not None
            density.penalty.sds = theta[self.places]
            self._last = key, expand(density, density.locate(theta[None])[0])
        return self._last[1]

    def _owner(self, curve: Curve) -> tuple[Fixed, int]:
        """Its formula's term, and the argument of the density that it moves."""
        structure = self._structure
        if curve.span.stop <= structure.mean.span.stop:
            return structure.mean, curve.argument
        pairs = enumerate(structure.auxiliary_terms, structure.family.leading)
        return next(
            (own, a)
            for a, own in pairs
            if isinstance(own, Fixed) and own.span.stop >= curve.span.stop
        )

    def edf(self, theta: Array) -> Array:
        """With its straight line or plane, as mgcv counts."""
        expansion = self._expansion(theta.mean(axis=0), "ml")
        found = [expansion.edf(sds) for sds in theta[:: len(theta) // 100 + 1, self.places]]
        lines = [len(curve.term[0].straight) for _, curve in self._structure.curves]
        return np.asarray(np.mean(found, axis=0) + lines)

    def intervals(self, theta: Array, method: Method, level: float) -> Array:
        expansion = self._expansion(theta, method)
        return np.transpose([expansion.interval(j, level) for j in range(len(self.places))])

    def _working(self, theta: Array, argument: int) -> tuple[Array, Array]:
        """Each row's score in an argument, and its information."""
        score, second = row_derivatives(self._structure, theta, (argument,), (argument, argument))
        return score, -second

    def _multipliers(self, curve: Curve) -> Array:
        """What `by` makes of the curve in each row."""
        structure = self._structure
        if len(curve.term) == 1:
            return np.ones(len(structure.data))
        encoder = Encoder(structure.data, structure.coding, False)
        if isinstance(value := encoder.value(curve.term[1]), Factor):
            return np.asarray(1.0 * (encoder.codes(curve.term[1].label, value) == curve.level))
        return np.asarray(value if curve.level is None else 1.0 * (value == curve.level))

    def findings(self, theta: Array) -> Iterator[Finding]:
        """Scores that still add up within narrow bins show turns that the basis cannot follow."""
        structure, weights = self._structure, self._structure.response.weights
        encoder = Encoder(structure.data, structure.coding, False)
        for _, curve in structure.curves if not structure.recipe.robust else ():
            smooth = curve.term[0]
            if (state := structure.coding.transforms[smooth.label])["whole"]:
                continue
            (score, information), by = (
                self._working(theta, self._owner(curve)[1]),
                self._multipliers(curve),
            )
            own, codes = by != 0, np.zeros(len(by), dtype=np.intp)
            count = round((4 * curve.size) ** (1 / len(smooth.inputs)))
            for x in map(encoder.numbers, smooth.inputs):
                x = np.mod(x, state["period"]) if state["period"] else x
                edges = np.quantile(x[own][:: own.sum() // 20_000 + 1], np.arange(1, count) / count)
                codes = codes * count + np.searchsorted(edges, x)
            sums, *variances = (
                np.bincount(codes, weights * x)
                for x in (score * by, (score * by) ** 2, information * by**2)
            )
            used = (variance := np.maximum(*variances)) > 0
            statistic = np.sum(sums[used] ** 2 / variance[used])
            if special.chdtrc(max(used.sum() - 2, 1), statistic) < 1e-4:
                message = (
                    f"The residuals still rise and fall along {curve.name}, so its basis may be "
                    f"too small for the data. Try k={2 * (curve.size + 2)}. If the column is a "
                    "time, neighbouring rows may instead be dependent: add ar1(...)."
                )
                yield Finding("small_basis", message)

    def _grid(self, rows: pd.DataFrame) -> pd.DataFrame:
        steps = _STEPS[rows.shape[1] > 1]
        axes = [
            pd.date_range(x.min(), x.max(), steps)
            if dates.is_date(x)
            else np.linspace(x.min(), x.max(), steps)
            for _, x in rows.items()
        ]
        return pd.MultiIndex.from_product(axes, names=rows.columns).to_frame(index=False)

    def drawn(self, theta: Array) -> Iterator[Drawn]:
        """Each with its straight part, and about its mean over its rows."""
        structure, rng = self._structure, np.random.default_rng(0)
        for _, curve in structure.curves:
            (fixed, argument), smooth, by = (
                self._owner(curve),
                curve.term[0],
                self._multipliers(curve),
            )
            chosen = np.sort(rng.permutation(np.flatnonzero(by))[:_MOST_POINTS])
            names = list(dict.fromkeys(name for own in smooth.inputs for name in own.columns))[:2]
            rows = structure.data.iloc[chosen]
            grid = self._grid(rows[names])
            both = pd.concat([grid, rows[names]], ignore_index=True)
            table = rows.iloc[np.zeros(len(both), int)].assign(
                **{k: x.array for k, x in both.items()}
            )
            encoder = Encoder(table, structure.coding, False)
            design = encoder.design(fixed.side.terms)
            columns = {smooth, *smooth.straight, *(x.centred for x in smooth.straight)}
            own = [
                j
                for j, term in enumerate(design.terms)
                if columns & {*term} and {*term} <= columns | {*curve.term}
            ]
            if len(curve.term) > 1 and curve.level is None:  # the curve is the slope in `by`
                own = [j for j in own if curve.term[1] in design.terms[j]]
            places = (
                fixed.first
                + curve.argument * len(fixed.design.names)
                + pd.Index(fixed.design.names).get_indexer([design.names[j] for j in own])
            )
            matrix = design.matrix[own].T / by[chosen[0]]
            matrix, at_rows = np.split(matrix - matrix[len(grid) :].mean(axis=0), [len(grid)])
            score, information = (x[chosen] for x in self._working(theta, argument))
            # A row's own information can be next to nothing, or negative.
            typical = np.mean(score**2)
            residuals = (
                score / np.where(information > 0.05 * typical, information, typical) / by[chosen]
            )
            yield Drawn(
                curve.name, grid, places, matrix, rows[names], at_rows @ theta[places] + residuals
            )
