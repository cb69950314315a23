"""New rows for a user's model.

The model is built on the fitted rows followed by the new ones, so that codes and levels keep
their meaning. If that changes anything about the fitted rows, the build has learned from the new
ones, and no honest prediction can be made.
"""

import numpy as np
import pandas as pd
from pymc.distributions.multivariate import CARRV
from pytensor.tensor.random import basic
from scipy import special

from triptych.errors import DataError, Finding, ModelError
from triptych.models.custom.building import clean
from triptych.models.custom.observables import Observables
from triptych.models.data import tables
from triptych.models.declared import is_discrete
from triptych.models.distributions.links import LINKS, Link
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.rows import Rows

_POSITIVE = (
    basic.PoissonRV,
    basic.NegBinomialRV,
    basic.GammaRV,
    basic.ExponentialRV,
    basic.LogNormalRV,
)


class CustomRows(Rows):
    exact_quantiles = False
    block = 2**24  # every call computes all rows, so it had better keep most of them

    def __init__(self, fitted: Observables, new: pd.DataFrame | None, scored: bool) -> None:
        self._fitted, self._built, data = fitted, fitted.built, fitted.built.data
        if scored and self._built.ambiguity:
            raise ModelError(self._built.ambiguity)
        for rv in fitted.variables:
            if scored and isinstance(rv.owner.op, CARRV):
                raise ModelError(
                    f"PyMC's density of {rv.name!r} lacks its normalising constant, so it cannot "
                    "score rows. Write it as a pm.MvNormal."
                )
        self.index, self.usable = data.index, np.ones(len(data), dtype=bool)
        self._observables, self._rows = fitted, np.arange(len(data))
        if new is not None:
            self._take(new, scored)
            self.table = new
        variables, values = self._observables.variables, self._observables.values
        self._cells = [
            (v, cell) for v, x in enumerate(values) for cell in np.ndindex(np.shape(x)[1:])
        ]
        self.names = tuple(
            variables[v].name + (str(list(cell)) if cell else "") for v, cell in self._cells
        )
        self.discrete = tuple(is_discrete(variables[v]) for v, _ in self._cells)
        self.observed = np.array([values[v][(self._rows, *cell)] for v, cell in self._cells], float)
        if len(self._cells) == 1:
            self.binary = isinstance(variables[0].owner.op, basic.BernoulliRV)
            if isinstance(variables[0].owner.op, basic.CategoricalRV):
                count = self._observables.parameter(0, 0).shape[-1]
                self.classes, self.names, self.discrete = True, tuple(range(count)), (True,) * count  # type: ignore[arg-type]
                self.observed = 1.0 * (np.arange(count)[:, None] == self.observed)

    def _take(self, new: pd.DataFrame, scored: bool) -> None:
        data, outcomes = self._built.data, () if scored else self._built.outcome_columns
        for name in () if scored or outcomes else data:
            if not tables.has_column(new, str(name)):
                raise DataError(
                    f"The new rows lack {name!r}. If it is the outcome, say so: "
                    f"tp.Custom(build, outcome={name!r})."
                )
        lacking = [
            name
            for name in outcomes
            if not tables.has_column(new, name) or tables.column(new, name).isna().any()
        ]
        self.index = new.index
        if not len(new):
            self.usable, self._rows = np.zeros(0, dtype=bool), np.zeros(0, dtype=int)
            return
        table = clean(self._built.specification.build, new, [k for k in data if k not in lacking])
        self.usable, frame = table.kept.copy(), table.frame
        if not len(frame) or (not lacking and frame.equals(data)):
            self._rows = self._rows[: len(frame)]
            return
        fills = [data[lacking].iloc[[0] * len(frame)]]
        if lacking and len(others := data[lacking].drop_duplicates()) > 1:
            fills.append(others.iloc[[1] * len(frame)])
        extended = [
            self._extended(frame.assign(**{k: fill[k].array for k in lacking})) for fill in fills
        ]
        self._observables, self._rows = extended[0], len(data) + np.arange(len(frame))
        self.unseen = self._observables.unseen
        predictions = [*map(self._reference_predictions, extended)] if len(extended) > 1 else []
        if predictions and not np.allclose(predictions[0], predictions[1], 1e-9, equal_nan=True):
            raise DataError(
                f"The model predicts from {lacking} too, so the new rows need values there."
            )
        known = self._known_levels()
        for name, fitted in data.items() if not self.unseen else ():
            if name in frame and fitted.dtype.kind == "O" and fitted.duplicated().any():
                known &= frame[name].isin(fitted.unique()).to_numpy()  # its code could be a −1
        if not known.all():
            message = f"{(~known).sum():,} rows have levels that the fit never saw, and get NaN."
            self.findings, self._rows = (Finding("unseen_level", message),), self._rows[known]
            self.usable[self.usable] = known

    def _known_levels(self) -> Array:
        """Which new rows are the same whatever stands in for the effects of unknown levels."""
        observables, rows = self._observables, self._rows
        means = [observables.function("mean", v) for v in range(len(observables.variables))]
        theta, known = observables.reference_theta, np.ones(len(rows), dtype=bool)
        for function in filter(None, [observables.log_density, *means]):
            missing, filled = (function(theta, rows=rows, unknown=x) for x in (np.nan, 0.5))
            same = np.isclose(missing, filled, rtol=0, atol=0, equal_nan=True)
            known &= same.reshape(len(theta), len(rows), -1).all(axis=(0, 2))
        return known

    def _reference_predictions(self, observables: Observables) -> Array:
        """Numbers that change if the new rows' predictive distributions do."""
        theta, rows = observables.reference_theta, self._rows
        means = [observables.function("mean", v) for v in range(len(observables.variables))]
        parts = [mean(theta, rows=rows) for mean in means if mean]
        if None in means or any(np.isnan(part).all() for part in parts):
            parts += observables.sample(theta, np.random.default_rng(0), rows)
        return np.concatenate([np.zeros(0), *map(np.ravel, parts)])

    def _extended(self, frame: pd.DataFrame) -> Observables:
        data = self._built.data
        observables = Observables(self._built, tables.stack(data, frame)[data.columns])
        before = self._fitted.log_density(self._fitted.reference_theta)
        try:
            after = observables.log_density(observables.reference_theta, rows=slice(len(data)))
        except IndexError as error:
            raise DataError(
                f"The new rows have a code that the model does not: {error}."
            ) from error
        if not np.allclose(before, after, rtol=1e-9, atol=1e-11, equal_nan=True):
            raise ModelError(
                "`build` learns from its rows (a mean, a scale or a coding of levels), so new rows "
                "would change the model. Compute such constants once, outside `build`, or use "
                "columns that are already transformed."
            )
        return observables

    def complete(self, theta: Array, noise: Array) -> Array:
        return np.hstack([theta, noise])

    def _call(self, kind: str, theta: Array, which: Array, k: int, x: Array | None = None) -> Array:
        v, cell = self._cells[k]
        function, rows = self._observables.function(kind, v), self._rows[which]
        assert function is not None
        if x is None:
            return np.asarray(function(theta, rows=rows)[(..., *cell)].T)
        full = np.array(self._observables.values[v], dtype=float)
        full[(rows, *cell)] = x
        return np.asarray(function(theta, full, rows=rows)[(..., *cell)].T)

    def _ceiling(self, which: Array, k: int) -> Array | float | None:
        """The top of the mean's range if its bottom is zero, which gives its natural scale."""
        v = self._cells[k][0]
        op = self._observables.variables[v].owner.op
        if isinstance(op, basic.BinomialRV) and not self._cells[k][1]:
            trials = self._observables.parameter(v, 0)
            trials = np.broadcast_to(trials, np.shape(self._observables.values[v]))
            return trials[self._rows[which], None]
        if isinstance(op, basic.BernoulliRV | basic.BetaRV):
            return 1.0
        return np.inf if isinstance(op, _POSITIVE) else None

    def has_mean(self, k: int) -> bool:
        return self.classes or self._observables.function("mean", self._cells[k][0]) is not None

    def linked_mean(self, theta: Array, which: Array, k: int) -> Array:
        if self.classes:
            return self._call("log_mass", theta, which, 0, np.full(len(which), k))
        mean, top = self._call("mean", theta, which, k), self._ceiling(which, k)
        if top is None:
            return mean
        return np.asarray(np.log(mean) if top is np.inf else special.logit(mean / top))

    def mean(self, score: Array, which: Array, k: int) -> Array:
        top = np.inf if self.classes else self._ceiling(which, k)
        if top is None:
            return score
        return np.asarray(np.exp(score) if top is np.inf else top * special.expit(score))

    def range(self, k: int) -> tuple[Link, Array | None]:
        top = 1.0 if self.classes else self._ceiling(np.arange(len(self._rows)), k)
        link = "identity" if top is None else "log" if top is np.inf else "logit"
        return LINKS[link], top[:, 0] if isinstance(top, np.ndarray) else None

    def log_density(self, theta: Array, which: Array) -> Array:
        return self._observables.log_density(theta, rows=self._rows[which]).T

    def cdf(self, x: Array, theta: Array, which: Array, k: int) -> Array:
        return self._call("cdf", theta, which, k, x)

    def quantile(self, q: float, theta: Array, which: Array, k: int) -> Array | None:
        v, cell = self._cells[k]
        if self._observables.function("cdf", v) is None:
            return None
        if not self.has_mean(k):  # any value in the support will do as a first guess
            return np.full((len(which), len(theta)), float(self._fitted.values[v][(0, *cell)]))
        mean = self._call("mean", theta, which, k)
        return np.rint(mean) if self.discrete[k] else mean

    def sample(self, theta: Array, rng: Random) -> list[Array]:
        draws = self._observables.sample(self.realised(theta, rng)[1], rng, self._rows)
        return [draws[v][(..., *cell)].T for v, cell in self._cells]
