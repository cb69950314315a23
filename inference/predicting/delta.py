"""The delta method: near an estimate, a function of θ is linear, and so about normal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special

from triptych.inference.predicting.quantiles import tails
from triptych.inference.predicting.uncertain import Range, Uncertain
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Variances

_STEP = 1e-3  # standard errors


def around(centre: Array, root: Array) -> Array:
    """The centre, then a small step ahead and behind along each column."""
    return np.asarray(centre + _STEP * np.vstack([np.zeros(len(root)), root.T, -root.T]))


def differences(values: Array) -> tuple[Array, Array]:
    """From quantities `around` a centre, a row for each, to their values and their slopes."""
    ahead, behind = np.split(values[:, 1:], 2, axis=1)
    return values[:, 0], np.where(ahead == behind, 0, ahead - behind) / (2 * _STEP)


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """θ is about `centre` + `root` z, and its latent variables have `variances` beyond that.

    `df` gives the degrees of freedom of some quantities, from their slopes in z and in those.
    """

    centre: Array
    root: Array
    df: Callable[[Array, Any], Array | float]
    variances: Callable[[], Variances | None] = lambda: None

    def of(self, places: Array | None) -> Uncertainty:
        if places is None:
            return self
        return replace(self, centre=self.centre[places], root=self.root[places])

    def error(self, slopes: Array, latent_slopes: Any) -> Array:
        variance = np.square(slopes).sum(axis=1)
        if latent_slopes is not None and (variances := self.variances()) is not None:
            variance += variances.of(latent_slopes)
        return np.asarray(np.sqrt(variance))

    def multiples(self, slopes: Array, q: Any) -> Array:
        """Of the standard error, a column for each quantile."""
        return np.asarray(special.stdtrit(np.reshape(self.df(slopes, None), (-1, 1)), q))


@dataclass(frozen=True, eq=False)
class Delta:
    """`of_coefficients` is a small-sample theory, for whatever takes no latent variable."""

    whole: Uncertainty
    of_coefficients: Uncertainty | None = None
    limiting: bool = False
    """Whether some parameter is held at a bound or a kink, and so only seems to be certain."""

    @cached_property
    def directions(self) -> Array:
        """The columns of both roots, with the shift from one centre to the other between them."""
        whole, small = self.whole, self.of_coefficients
        if small is None:
            return whole.root
        return np.column_stack([whole.root, small.centre - whole.centre, small.root])

    def linearise(
        self, function: Callable[[Array], Array], support: Array | None
    ) -> tuple[Array, Array]:
        """The values of a function that takes a row for each θ, and its slopes as θ's `support`
        moves, or all of θ."""
        root, turn = self.directions, None
        if support is not None:  # no more columns than it has places span them all
            turn, triangle = np.linalg.qr(root[support].T)
            root = np.zeros((len(root), len(triangle)))
            root[support] = triangle.T
        values, slopes = differences(function(around(self.whole.centre, root)))
        return values, slopes if turn is None else slopes @ turn.T

    def chosen(self, slopes: Array, latent: Any) -> tuple[Array, Array, Array]:
        """By quantity, under the theory that it takes: its shift, its slopes and its df."""
        whole, small, width = self.whole, self.of_coefficients, self.whole.root.shape[1]
        df = np.broadcast_to(whole.df(slopes[:, :width], latent), len(slopes))
        if small is None:
            return np.zeros(len(slopes)), slopes, df
        plain = np.ones(len(slopes), bool) if latent is None else abs(latent).sum(axis=1) == 0
        column = np.arange(slopes.shape[1])
        used = np.where(plain[:, None], column > width, column < width)
        df = np.where(plain, small.df(slopes[:, width + 1 :], None), df)
        return slopes[:, width] * plain, slopes * used, df


@dataclass(frozen=True, eq=False)
class Linearised(Uncertain):
    """`slopes` run along the directions of `delta`, and then along any other sources of error."""

    estimate: Array
    slopes: Array
    latent: Any
    """Sparse slopes in the latent variables, or None."""
    delta: Delta

    @property
    def typical(self) -> Array:
        return self.estimate

    def mapped(self, function: Callable[[Array], Array]) -> Uncertain:
        (estimate, slopes), latent = (
            differences(function(around(self.estimate, self.slopes).T)),
            None,
        )
        if self.latent is not None:
            sds = self.delta.whole.error(self.slopes[:, :0], self.latent)
            sds = np.where(sds == 0, 1.0, sds)
            gradient = differences(function(around(self.estimate, np.diag(np.nan_to_num(sds))).T))[
                1
            ]
            doubtful = np.isnan(function(np.where(np.isnan(sds), sds, self.estimate)[:, None]))
            latent = sparse.csr_array(gradient / np.nan_to_num(sds, nan=1)) @ self.latent
            slopes = (
                np.hstack([slopes, np.where(doubtful, np.nan, 0)]) if doubtful.any() else slopes
            )
        return Linearised(estimate, slopes, latent, self.delta)

    def combined(self, other: Uncertain, function: Callable[[Array, Array], Array]) -> Uncertain:
        """The derivatives are by the complex step. Slopes that cancel are left out."""
        assert isinstance(other, Linearised)
        a, b, h = self.estimate[:, None], other.estimate[:, None], 1e-100j
        by_a, by_b = (x.imag / h.imag for x in (function(a + h, b), function(a, b + h)))
        slopes = np.zeros((len(a), max(self.slopes.shape[1], other.slopes.shape[1])))
        parts = []
        for own, by in ((self, by_a), (other, by_b)):
            slopes[:, : own.slopes.shape[1]] += by * own.slopes
            parts += [] if own.latent is None else [own.latent.multiply(by).tocsr()]
        if self.delta.limiting:
            sizes = np.abs(by_a * self.slopes).max(axis=1, initial=0)
            slopes[np.abs(slopes).max(axis=1, initial=0) < 1e-9 * sizes] = 0
        latent = sum(parts[1:], parts[0]) if parts else None
        if latent is not None:
            latent = latent.multiply(abs(latent) > 1e-9 * abs(parts[0])).tocsr()
        return Linearised(function(a, b)[:, 0], slopes, latent, self.delta)

    @cached_property
    def _errors(self) -> tuple[Array, Array, Array]:
        """The centre of the interval, the standard error, and its degrees of freedom."""
        shift, slopes, df = self.delta.chosen(self.slopes, self.latent)
        sd = self.delta.whole.error(slopes, self.latent)
        known = np.isfinite(self.estimate) & ~(self.delta.limiting & (sd == 0))
        return self.estimate + shift, np.where(known, sd, np.nan), df

    def _unbounded(self, within: Range) -> tuple[Array, Array]:
        """The centre and the standard error on the scale of the link."""
        (centre, sd, _), (link, top) = self._errors, within
        linked = link(centre / top)
        return linked, np.where(sd == 0, 0, sd / (top * link.slope(linked)))

    def _t(self, value: float, within: Range) -> Array:
        linked, error = self._unbounded(within)
        return np.asarray((linked - within.link(np.asarray(value / within.top))) / error)

    def summary(self, level: float, within: Range) -> dict[str, Array]:
        (linked, error), (_, sd, df) = self._unbounded(within), self._errors
        reach = special.stdtrit(df, np.array(tails(level))[:, None]) * error
        lower, upper = within.top * within.link.inverse(linked + reach)
        return {"estimate": self.estimate, "sd": sd, "lower": lower, "upper": upper}

    def chance_above(self, value: float, within: Range) -> Array:
        t = self._t(value, within)
        beyond = np.isnan(t) & ~np.isnan(self._unbounded(within)[1])  # outside the range
        return np.where(beyond, self.estimate > value, special.stdtr(self._errors[2], t))

    def p_value(self, null: float, within: Range) -> Array:
        _, sd, df = self._errors
        return np.where(sd > 0, 2 * special.stdtr(df, -np.abs(self._t(null, within))), np.nan)
