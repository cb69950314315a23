"""A regression's columns set to other values: the rows behind its effects and its pictures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from triptych.errors import ModelError
from triptych.models.data import tables
from triptych.models.formula.design import Encoder
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Contrast, Covariates, Grid, Scatter
from triptych.models.protocol.rows import Groups
from triptych.models.regression.rows import RegressionRows
from triptych.models.regression.structure import Structure
from triptych.models.terms.predictor import Linear, Predictor
from triptych.runtime import slices

_CELLS = 500_000  # of the design that is encoded at once, for some of a factor's levels


def _distinct(frame: pd.DataFrame, columns: Iterable[str]) -> tuple[Array, Array]:
    """For each row a code of its values in the columns, and one row that stands for each code."""
    codes = np.zeros(len(frame), dtype=np.intp)
    for name in columns:
        own, values = pd.factorize(frame[name])
        codes = pd.factorize(codes * len(values) + own)[0]
    return codes, np.unique(codes, return_index=True)[1]


class RegressionCovariates(Covariates):
    def __init__(self, structure: Structure) -> None:
        self._structure, data = structure, structure.data
        forced = structure.recipe.formula.predictors
        numeric = {name: data[name].dtype == float and not forced[name] for name in forced}
        super().__init__(data, numeric, self._rows)

    def _rows(
        self, new: pd.DataFrame, scored: bool = False, groups: Groups = None, whole: bool = False
    ) -> RegressionRows:
        return RegressionRows(self._structure, new, scored, groups, whole)

    def contrasts(self, column: str, groups: Groups) -> Iterator[Contrast]:
        """A number's derivative by central differences, or each level against the first."""
        self.check(column)
        groups, formula = groups or "population", self._structure.recipe.formula
        if column in formula.labels and groups != "fitted":
            raise ModelError(
                f"{column!r} only names groups, which do not differ in a population. See "
                '`group_effects()`, or contrast the fitted groups with groups="fitted".'
            )
        if (levels := self._structure.absorbed) and column in levels.expression.columns:
            raise ModelError(
                f"{column!r} has {len(levels.sizes):,} levels, too many to contrast one by one. "
                "Their coefficients are in `group_effects()`."
            )
        shares = self._structure.response.weights / self._structure.count
        if self.numeric[column]:
            return iter([self._slope(column, shares, groups)])
        return self._levels(column, shares, groups)

    def _slope(self, column: str, shares: Array, groups: Groups) -> Contrast:
        products = (term for side in self._structure.recipe.formula.sides for term in side.products)
        for factor in (f for term in products for f in term if f.jumps and column in f.columns):
            raise ModelError(
                f"{factor.label} jumps, so {column!r} has no slope to average. Make that term a "
                "column of its own, and ask for its effect."
            )
        x = self.table[column].to_numpy()
        reach = x.std() or 1.0
        step = 1e-4 * (np.minimum(reach, x) if (x > 0).all() else np.full(len(x), reach))
        moved = (self.table.assign(**{column: x + h}) for h in (step, -step))
        high, low = (self._rows(table, False, groups, whole=True) for table in moved)
        reason = "the model has no slope there"
        tables.refuse_rows(~(high.usable & low.usable), self.table[column], reason)
        return Contrast(column, high, low, shares / ((x + step) - (x - step)))

    def _levels(self, column: str, shares: Array, groups: Groups) -> Iterator[Contrast]:
        """Only the first level is encoded in every row, and rows that are alike only once.

        Another level adds a change in η, which depends on the columns that share a term with this
        one. So it is found on one row for each of their combinations, or on fewer still.
        """
        structure, recipe, dtype = self._structure, self._structure.recipe, self.table[column].dtype
        levels = tables.levels_of(tables.as_factor(self.table[column]))
        coded = [known for known in structure.coding.levels.values() if set(known) == set(levels)]
        first, *others = coded[0] if coded and not structure.levels else levels
        products = (term for side in recipe.formula.sides for term in side.products)
        reads = [{name for factor in term for name in factor.columns} for term in products]
        partners = {name for own in reads if column in own for name in own} - {column}
        everything = {*self.numeric, *filter(None, [recipe.trials])} - {column}
        # Under the identity link, the other columns cancel out of a difference.
        additive = structure.family.link_name == "identity"
        if groups != "fitted":
            partners, everything = (
                partners - recipe.formula.labels,
                everything - recipe.formula.labels,
            )
        codes, examples = _distinct(self.table, sorted(partners if additive else everything))
        frame, weights = self.table.iloc[examples], np.bincount(codes, shares)

        def at(rows: pd.DataFrame, chosen: list[tables.Level]) -> RegressionRows:
            values = pd.array(np.repeat(np.array(chosen, dtype=object), len(rows)), dtype)
            repeated = rows.iloc[np.tile(np.arange(len(rows)), len(chosen))]
            return self._rows(repeated.assign(**{column: values}), False, groups, whole=True)

        low, (codes, examples) = at(frame, [first]), _distinct(frame, sorted(partners))
        varying = [f for own, _ in structure.varying for term in own.terms for f in term]
        varying += [f for own, _ in structure.varying for f in own.by if groups == "fitted"]
        if any(column in factor.columns for factor in varying):  # it changes Z as well
            for level in others:
                yield Contrast(f"{level} - {first}", at(frame, [level]), low, weights)
            return
        low.predictors = [p.without_zeros() if isinstance(p, Linear) else p for p in low.predictors]
        few, mixing = self._spanning(column, frame.iloc[examples])
        size = len(few)
        before = at(few, [first]).predictors

        def moved(base: Predictor, old: Predictor, new: Predictor, rows: slice) -> Predictor:
            if not (
                isinstance(base, Linear) and isinstance(old, Linear) and isinstance(new, Linear)
            ):
                return base
            change = new.take(rows).minus(old)
            if mixing is not None:
                offset = None if change.offset is None else change.offset @ mixing
                change = Linear(change.matrix @ mixing, change.places, offset)
            return base.plus(change.take(codes))

        for part in slices(len(others), _CELLS / (size * len(structure.parameters) + 1)):
            after = at(few, others[part]).predictors
            for level, rows in zip(others[part], slices(len(others) * size, size), strict=False):
                high = [
                    moved(*own, rows) for own in zip(low.predictors, before, after, strict=True)
                ]
                yield Contrast(f"{level} - {first}", low.under(high), low, weights)

    def _spanning(self, column: str, frame: pd.DataFrame) -> tuple[pd.DataFrame, Array | None]:
        """A few rows of which every row's change in η is a mixture, and the mixtures by row.

        A plain interaction's change is linear in the columns that the factor multiplies.
        """
        sides = self._structure.recipe.formula.sides
        terms = [(side, term) for side in sides for term in (*side.terms, *zip(side.offsets))]
        encoder = Encoder(frame, self._structure.coding, False)
        features = [np.ones((1, len(frame)))]
        for side, term in terms:
            rest = tuple(factor for factor in term if column not in factor.columns)
            alone = all(len(factor.columns) == 1 for factor in term if factor not in rest)
            if rest != term and not (alone and term in side.terms):
                return frame, None
            if rest not in (term, ()):
                features.append(encoder.design([rest]).matrix)
        stacked = np.vstack(features)
        basis = linalg.orth(
            (stacked / (np.linalg.norm(stacked, axis=1, keepdims=True) + 1e-300)).T
        ).T
        chosen = linalg.qr(basis, mode="r", pivoting=True)[1][: len(basis)]
        return frame.iloc[chosen], np.linalg.solve(basis[:, chosen], basis)

    def grid(self, new: pd.DataFrame, column: str, groups: Groups) -> Grid:
        """By default of the population, unless the picture is of the groups themselves."""
        recipe, held, trials = self._structure.recipe, dict[str, Any](), None
        if recipe.trials:
            held[recipe.trials] = trials = max(float(new[recipe.trials].iloc[0]), 1.0)
            new = new.assign(**held)
        spread = any(own.groups for own in recipe.formula.others.values())
        if groups is None and spread and recipe.family.explosive_mean:  # a population has no mean
            groups = None if column in recipe.formula.labels else "typical"
        others = sorted(recipe.formula.labels - {column}) if groups != "fitted" else []
        held |= dict.fromkeys(
            others, "a typical group" if groups == "typical" else "the population"
        )
        if groups is None and column not in recipe.formula.labels:
            groups = "population"
        return Grid(self._rows(new.drop(columns=others), False, groups), held, trials)

    def scatter(self, chosen: Array, new: pd.DataFrame) -> Scatter:
        structure, family = self._structure, self._structure.family
        response, offset, rescaled = structure.response.take(chosen), structure.mean.offset, False
        y = response.y[None]
        if family.has_classes:
            y = 1.0 * (np.arange(len(structure.levels))[:, None] == y)
        elif structure.recipe.trials:
            y = y / response.size
        elif offset is not None and family.link_name == "log" and family.size_from is None:
            encoder = Encoder(new, structure.coding, learning=False)
            held = np.sum([encoder.numbers(own) for own in structure.mean.side.offsets], axis=0)
            if rescaled := not np.ptp(held):  # unless the exposure is what varies
                y = y * np.exp(held[0] - offset[chosen])
        return Scatter(y, family.censored(response.size), rescaled)
