"""p(y | x, θ̂). Only the interval of a mean carries θ̂'s uncertainty, by the delta method."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special

from triptych.errors import Finding
from triptych.inference.predicting.forecast import Mixture, average_change, tails
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Contrast
from triptych.models.protocol.density import Variances
from triptych.models.protocol.rows import Rows

_POPULATION = 2048  # draws of an unseen group's effects
_STEP = 1e-3  # standard errors


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """θ is about `centre` + `root` z, and its latent variables have `variances` beyond that.

    `df` gives the degrees of freedom of some quantities, from a row of slopes in z for each.
    """

    centre: Array
    root: Array
    df: Callable[[Array], Array | float]
    variances: Callable[[], Variances | None] = lambda: None

    def of(self, places: Array | None) -> Uncertainty:
        if places is None:
            return self
        return replace(self, centre=self.centre[places], root=self.root[places])

    def error(self, slopes: Array, latent_slopes: Any) -> Array:
        variance = np.square(slopes).sum(axis=1)
        if latent_slopes is not None and (variances := self.variances()) is not None:
            variance += variances(latent_slopes)
        return np.asarray(np.sqrt(variance))

    def multiples(self, slopes: Array, q: Any) -> Array:
        """Of the standard error, a column for each quantile."""
        return np.asarray(special.stdtrit(np.reshape(self.df(slopes), (-1, 1)), q))


def _differences(values: Array) -> tuple[Array, Array]:
    """From a quantity at the centre, ahead and behind, to its value and its slopes."""
    ahead, behind = np.split(values[:, 1:], 2, axis=1)
    return values[:, 0], np.where(ahead == behind, 0, ahead - behind) / (2 * _STEP)


class PlugIn(Mixture):
    """`of_coefficients`, at the rows' places, serves whatever takes no fitted group's effect."""

    def __init__(
        self,
        rows: Rows,
        whole: Uncertainty,
        of_coefficients: Uncertainty | None,
        null_space: Array,
        diverges: bool,
    ) -> None:
        super().__init__(rows, whole.centre[None])
        self._whole, self._null_space, self._diverges = whole.of(rows.places), null_space, diverges
        self._of_coefficients = of_coefficients or self._whole
        self._estimate = self._typical(self.draws)
        self.draws = np.broadcast_to(
            self.draws, (_POPULATION if rows.unseen else 1, self.draws.size)
        )
        self.width = (_POPULATION if rows.drawn_mean else 1) + 2 * whole.root.shape[1] + 1

    def _typical(self, theta: Array) -> Array:
        unseen = self.rows.unseen
        return self.rows.complete(theta, np.zeros((len(theta), unseen))) if unseen else theta

    def _around(self, centre: Array, root: Array) -> Array:
        """The centre, then a small step ahead and behind along each column."""
        return self._typical(centre + _STEP * np.vstack([np.zeros(len(root)), root.T, -root.T]))

    def mean(self, which: Array, k: int) -> Array:
        if self.rows.drawn_mean or not self.rows.has_mean(k):
            return np.asarray(Mixture.mean_draws(self, which, k).mean(axis=1))
        return self.rows.mean(self.rows.linked_mean(self._estimate, which, k), which, k)[:, 0]

    @cached_property
    def _perturbed(self) -> list[Array]:
        return [self._around(own.centre, own.root) for own in (self._whole, self._of_coefficients)]

    def _means_at(self, q: Array, which: Array, k: int) -> Array:
        rows = self.rows
        latent = rows.latent_slopes(self._estimate, which, k, linked=True)
        plain = latent is None and not rows.drawn_mean
        own = self._of_coefficients if plain else self._whole
        linked, slopes = _differences(rows.linked_mean(self._perturbed[plain], which, k))
        error = own.error(slopes, latent)
        if rows.drawn_mean:
            error = np.hypot(error, rows.linked_mean(self.theta, which, k).std(axis=1))
        return rows.mean(linked[:, None] + error[:, None] * own.multiples(slopes, q), which, k)

    def mean_draws(self, which: Array, k: int) -> Array:
        return self._means_at((np.arange(1000) + 0.5) / 1000, which, k)

    def centre(self, which: Array, k: int, level: float) -> Array:
        mean, ends = self.mean(which, k), self._means_at(np.array(tails(level)), which, k)
        if self._diverges:  # a separated row's interval is not a point
            linked = self.rows.linked_mean(self._estimate, which, k)[:, 0]
            ends[(ends[:, 0] == ends[:, 1]) & (linked > 1e3), 0] = np.nan
            ends[(ends[:, 0] == ends[:, 1]) & (linked < -1e3), 1] = np.nan
        return np.column_stack([mean, ends])

    def by_block(self, work: Callable[[Array], Array], width: int | None = None) -> Array:
        return super().by_block(work, width or max(self.width, len(self.draws) // 8))

    def log_density(self, which: Array) -> Array:
        found = super().log_density(which)  # a huge θ stands in for an infinite one
        return np.where(self._diverges & (found < -1e5), -np.inf, found)

    def _latent_slopes(self, contrast: Contrast) -> Any:
        """None if the fitted groups' effects cancel, or play no part."""
        which, found = np.arange(len(contrast.weights)), []
        for k in range(len(contrast.high.names)):
            high, low = (
                rows.latent_slopes(self._estimate, which, k, linked=False)
                for rows in (contrast.high, contrast.low)
            )
            if high is None:
                return None
            change = contrast.weights @ (high - low)
            found.append(change * (np.abs(change) > 1e-9 * (contrast.weights @ abs(low))))
        return sparse.csr_array(np.array(found)) if np.any(found) else None

    def summarise(self, contrast: Contrast, level: float) -> Array:
        latent, places = self._latent_slopes(contrast), contrast.high.support
        own = self._of_coefficients if latent is None else self._whole
        root, turn = own.root, None
        if (
            places is not None and len(places) < root.shape[1]
        ):  # as few columns have that covariance
            turn, triangle = np.linalg.qr(root[places].T)
            root = np.zeros((len(root), len(places)))
            root[places] = triangle.T
        theta = np.vstack([self._estimate, self._around(own.centre, root)])
        values = average_change(contrast, theta)
        centre, slopes = _differences(values[:, 1:])
        slopes = slopes if turn is None else slopes @ turn.T
        error = own.error(slopes, latent)
        ends = centre[:, None] + error[:, None] * own.multiples(slopes, tails(level))
        return np.column_stack([values[:, 0], error, ends])

    def cannot_tell(self, rows: Rows) -> Array:
        if not len(self._null_space) or not rows.usable.any():
            return super().cannot_tell(rows)
        mixture = np.random.default_rng(0).uniform(1, 2, len(self._null_space))
        return rows.moved_by(mixture @ self._null_space)

    @cached_property
    def undetermined(self) -> tuple[Array, tuple[Finding, ...]]:
        flags = self.cannot_tell(self.rows)
        message = (
            f"{flags.sum():,} rows break a relation between columns that held in fitting, so an "
            "aliased coefficient would decide their prediction. They get NaN; MAP and Bayes can "
            "predict them."
        )
        return flags, (Finding("aliased", message),) if flags.any() else ()
