"""What the prior, the likelihood and the posterior each say of one parameter, peaking at one."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from triptych import costs
from triptych.inference.optimising.modes import find_modes
from triptych.inference.optimising.profile import Profile
from triptych.inference.result import Estimate
from triptych.models.distributions.laws import Law
from triptych.models.newton import Optimum
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.ranges import Ranges
from triptych.models.protocol.density import Density
from triptych.results.side_by_side import Triptych

PRIOR, POSTERIOR = "prior", "posterior"
PROFILE, APPROXIMATION = "profile likelihood", "likelihood, normal approximation"
_BODY = np.linspace(0.02, 0.98, 49)  # where a curve's peak is looked for, besides the window


def smoothed(draws: Array, grid: Array, lower: float, upper: float) -> Array:
    """A kernel estimate of the density, reflected at the bounds. NaN if the draws have none."""
    draws = draws[np.isfinite(draws)]
    if len(draws) < 10 or not np.ptp(draws):
        return np.full(len(grid), np.nan)
    # The quartiles set the width, since priors can have tails too heavy for a variance.
    spread = np.ptp(np.quantile(draws, [0.25, 0.75])) / 1.35 or draws.std()
    width, x = 1.4 * spread * len(draws) ** -0.2, np.append(grid, np.quantile(draws, _BODY))
    bins, counts = np.unique(np.round(draws / width * 8), return_counts=True)
    images = [x, *(2 * bound - x for bound in (lower, upper) if np.isfinite(bound))]
    heights = sum(np.exp(-((at[:, None] / width - bins / 8) ** 2) / 2) @ counts for at in images)
    return np.asarray(heights / np.max(heights))[: len(grid)]


def exact(law: Law, grid: Array) -> Array:
    heights = law.call("pdf", np.append(grid, law.quantile(_BODY)))
    return np.asarray(heights[: len(grid)] / heights[np.isfinite(heights)].max(initial=0))


class Curves:
    """The curves of `count` parameters of one fit, which share their draws and their search."""

    def __init__(self, fits: Triptych, count: int) -> None:
        self._fits, self._problem, self._count = fits, fits._problem, count

    @cached_property
    def _prior_draws(self) -> Array:
        count = np.clip(10_000_000 // self._problem.layout.size, 200, 100_000)
        return self._problem.prior.fixed_draws(int(count))

    @cached_property
    def _maximum(self) -> tuple[Density, Optimum] | None:
        """Of the likelihood; None where profiling would keep the user waiting."""
        if self._problem.sandwich is not None:  # the profile's width is the one that is distrusted
            return None
        density = self._problem.density("ml")
        if not 0 < density.cost * density.size * self._count <= costs.PROFILE_CURVES:
            return None
        return density, find_modes(density)[0].optimum

    def _likelihood(self, place: int, grid: Array, estimate: float, sd: float) -> dict[str, Array]:
        result, layout = self._fits.ml._result, self._problem.layout
        assert isinstance(result, Estimate)
        if not np.isfinite(result.log_likelihood):
            return {}
        if self._maximum is not None:
            density, top = self._maximum
            if (ratio := Profile(density, layout, place, top).log_ratio(grid)) is not None:
                return {PROFILE: np.exp(ratio)}
        # On the scale of the intervals, so that the two agree.
        ranges = Ranges(layout.lower[[place]], layout.upper[[place]])
        centre = ranges.unconstrain(np.array([[estimate]]))
        z = (ranges.unconstrain(grid[:, None]) - centre) * ranges.slopes(centre)[0] / sd
        return {APPROXIMATION: np.exp(-(z[:, 0] ** 2) / 2)}

    def at(self, place: int, grid: Array, estimate: float, sd: float) -> dict[str, Array]:
        """Those that exist, by name. `estimate` and `sd` are those of ML, or NaN."""
        closed, layout, found = self._problem.closed_form, self._problem.layout, {}
        if closed is not None:
            found[PRIOR] = exact(closed.prior_law(place), grid)
            if not np.isnan(estimate):
                found[PROFILE] = np.exp(closed.log_profile(place, grid))
            found[POSTERIOR] = exact(closed.posterior_law(place), grid)
        elif not layout.fixed[place]:
            bounds = layout.lower[place], layout.upper[place]
            found[PRIOR] = smoothed(self._prior_draws[:, place], grid, *bounds)
            if not np.isnan(estimate):
                found |= self._likelihood(place, grid, estimate, sd)
            if "bayes" in self._fits.methods:
                draws = self._fits.bayes._result.draws()[:, :, place].ravel()
                found[POSTERIOR] = smoothed(draws, grid, *bounds)
        return {name: curve for name, curve in found.items() if np.isfinite(curve).any()}
