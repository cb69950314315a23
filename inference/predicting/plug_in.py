"""p(y | x, θ̂). Only the interval of a mean carries θ̂'s uncertainty, by the delta method."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from triptych.errors import Finding
from triptych.inference.predicting.delta import Delta, Linearised, Uncertainty, around, differences
from triptych.inference.predicting.forecast import Mixture
from triptych.inference.predicting.quantiles import tails
from triptych.inference.predicting.uncertain import Uncertain
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.covariates import Averaging
from triptych.models.protocol.density import Variances
from triptych.models.protocol.rows import Rows
from triptych.runtime import slices

_POPULATION, _FEWER = 2048, 256  # draws of an unseen group's effects


def _state_noise(variances: Variances, anchors: Array, whole: Uncertainty) -> Array:
    """A series' state is no parameter, so a forecast carries what is not known of it.

    The draws come in pairs of opposite sign, with exactly the right variances.
    """
    size, rng = len(whole.centre), np.random.default_rng(0)
    batches = slices(int(np.clip(5e6 // size, 64, _POPULATION // 2)), 2**20 / size)
    noise = np.hstack([variances.draw(own.stop - own.start, rng)[anchors] for own in batches]).T
    noise = noise[np.arange(_POPULATION // 2) % len(noise)]
    exact = variances.of(sparse.eye_array(size, format="csr")[anchors])
    noise *= np.nan_to_num(np.sqrt(exact / np.square(noise).mean(axis=0)))
    return np.vstack([noise, -noise])


class PlugIn(Mixture):
    """`of_coefficients`, at the rows' places, serves whatever takes no fitted group's effect."""

    def __init__(
        self,
        rows: Rows,
        whole: Uncertainty,
        of_coefficients: Uncertainty | None,
        null_space: Array,
        diverges: bool,
        limiting: bool = False,
    ) -> None:
        super().__init__(rows, whole.centre[None])
        self._whole, self._null_space, self._diverges = whole.of(rows.places), null_space, diverges
        self._of_coefficients = of_coefficients or self._whole
        self._delta = Delta(self._whole, of_coefficients, limiting)
        self._estimate = self._typical(self.draws)
        self.draws = np.broadcast_to(
            self.draws, (_POPULATION if rows.unseen else 1, self.draws.size)
        )
        self.width = (_POPULATION if rows.drawn_mean else 1) + 2 * whole.root.shape[1] + 1
        self._given_states: Mixture = self
        if rows.anchors is not None and (variances := self._whole.variances()) is not None:
            self._given_states, self.draws = copy(self), self.draws.copy()
            self.draws[:, -len(rows.anchors) :] += _state_noise(variances, rows.anchors, whole)

    def _typical(self, theta: Array) -> Array:
        unseen = self.rows.unseen
        return self.rows.complete(theta, np.zeros((len(theta), unseen))) if unseen else theta

    def mean(self, which: Array, k: int) -> Array:
        if self.rows.drawn_mean or not self.rows.has_mean(k):
            return np.asarray(Mixture.mean_draws(self, which, k).mean(axis=1))
        return self.rows.means(self._estimate, which, k)[:, 0]

    @cached_property
    def _perturbed(self) -> list[Array]:
        return [
            self._typical(around(x.centre, x.root)) for x in (self._whole, self._of_coefficients)
        ]

    def _means_at(self, q: Array, which: Array, k: int) -> Array:
        rows = self.rows
        latent = rows.latent_slopes(self._estimate, which, k, linked=True)
        plain = latent is None and not rows.drawn_mean
        own = self._of_coefficients if plain else self._whole
        linked, slopes = differences(rows.linked_mean(self._perturbed[plain], which, k))
        error = own.error(slopes, latent)
        if rows.drawn_mean:
            error = np.hypot(
                error, rows.linked_mean(self._given_states.theta, which, k).std(axis=1)
            )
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

    def _over_new_groups(self, which: Array) -> Array | None:
        rows, unsure = self.rows, np.zeros(len(which))
        if self._given_states is not self:
            latent = rows.latent_slopes(self._estimate, which, 0, linked=True)
            unsure = self._whole.error(np.zeros((len(which), 0)), latent) ** 2
        return rows.over_new_groups(self._whole.centre[None], which, unsure[:, None])

    def log_density(self, which: Array) -> Array:
        found = super().log_density(which)  # a huge θ stands in for an infinite one
        return np.where(self._diverges & (found < -1e5), -np.inf, found)

    def _linearised(
        self,
        rows: Rows,
        means: Callable[[Array], Array],
        latent: Any,
        known: tuple[Array, Array] | None = None,
    ) -> Linearised:
        """Derivatives that are not `known` come from differences. A mean that separation has taken
        to its limit has no standard error."""
        support = rows.support
        if known is not None and support is not None:
            support = np.setdiff1d(support, known[0])
        values, slopes = self._delta.linearise(lambda x: means(self._typical(x)), support)
        if known is not None:
            slopes += known[1] @ self._delta.directions[known[0]]
        if self._diverges:
            slopes[~slopes.any(axis=1)] = np.nan
        return Linearised(values, slopes, latent, self._delta)

    def averages(self, averaging: Averaging, k: int, times: int) -> Uncertain:
        rows, which = averaging.rows, np.arange(len(averaging.cells))
        latent = rows.latent_slopes(self._estimate, which, k, linked=False)
        latent = None if latent is None else (averaging.matrix @ latent).tocsr()
        known = rows.gradient(self._estimate, k, averaging.matrix)
        found = self._linearised(rows, partial(averaging.means, k=k), latent, known)
        if not rows.drawn_mean:
            return found
        values = averaging.means(self.theta[:_FEWER], k)  # new groups add a spread of their own
        spread = (values - (middle := values.mean(axis=1))[:, None]) / np.sqrt(_FEWER)
        return Linearised(middle, np.hstack([found.slopes, spread]), latent, self._delta)

    def sample_means(self, draws: int, rng: Random) -> list[Array]:
        """As the delta method has them: jointly t on the scale of the link. Each row is shifted
        there so that its draws average to its estimate, or else totals would be biased."""
        rows, variances = self.rows, self._whole.variances()
        found = Mixture.sample_means(self._given_states, draws if rows.drawn_mean else 1, rng)
        found = [np.broadcast_to(x, (len(x), draws)).copy() for x in found]
        z, scale, effects = (
            rng.standard_normal((self._delta.directions.shape[1], draws)),
            None,
            None,
        )
        for k, means in enumerate(found):
            link, tops = rows.range(k)
            for part in slices(len(means), rows.block / max(draws, self.width)):
                which = np.arange(part.start, part.stop)
                latent = rows.latent_slopes(self._estimate, which, k, linked=False)
                own = self._linearised(rows, partial(rows.means, which=which, k=k), latent)
                shift, slopes, df = self._delta.chosen(own.slopes, latent)
                noise = slopes @ z
                if latent is not None and variances is not None:
                    effects = variances.draw(draws, rng) if effects is None else effects
                    noise += latent[:, : len(effects)] @ effects
                if scale is None:
                    nu = min(np.median(np.nan_to_num(df, nan=np.inf)), 1e12)
                    scale = np.sqrt(nu / rng.chisquare(nu, draws))
                top = 1.0 if tops is None else tops[which, None]
                linked = link(own.estimate[:, None] / top)
                slope = top * link.slope(linked)
                variance = (self._whole.error(slopes, latent)[:, None] / slope) ** 2
                bend = np.log(link.slope(linked + 1e-3) / link.slope(linked - 1e-3)) / 2e-3
                change = (shift[:, None] + noise * scale) / slope - bend * variance / 2
                change[~np.isfinite(linked[:, 0]) | (slope[:, 0] == 0)] = 0  # a separated row
                means[part] = top * link.inverse(link(means[part] / top) + change)
        return list(np.array(found) / np.sum(found, axis=0)) if rows.classes else found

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
