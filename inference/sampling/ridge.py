"""A posterior in which noise trades off against a latent AR(1) series, made round.

The data fix the total variance s² = σ² + sd² and the correlation r = fρ of neighbours, where
f = sd² / s². They may say little of f, which lies between |r| and 1. So log σ, log sd and 2 atanh ρ
are replaced by log s, atanh r and w, with 1 − f = (1 − |r|) q², where q is the quantile at Φ(w) of
a rough law for it on (0, 1). That is only a change of variables, and leaves the posterior exact.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.plans import Frame, Target

_BINS = 16


def _folded(log_sigma: Array, log_sd: Array, x: Array) -> Array:
    f = special.expit(2 * (log_sd - log_sigma))
    r = f * np.tanh(x / 2)
    w = special.ndtri(np.sqrt((1 - f) / (1 - np.abs(r)))).clip(-3, 3)
    return np.array([np.logaddexp(2 * log_sigma, 2 * log_sd) / 2, np.arctanh(r), w])


class _AlongRidge(Target):
    def __init__(self, target: Target, places: Sequence[int]) -> None:
        self.density, self.batched_gradients, self._target = target.density, False, target
        self._places = list(places)
        self.cdf: Array = np.linspace(0, 1, _BINS + 1)
        """Of q, at the edges of equal bins."""

    @property
    def most_thinning(self) -> int:  # type: ignore[override]
        return self._target.most_thinning

    def weigh(self, points: Array, rng: Random) -> tuple[Array, Array]:
        (log_s, z, w), unfolded = points[:, self._places].T, points.copy()
        inside = (np.abs(z) < 8) & (np.abs(w) < 5)  # beyond, rounding would swamp the density
        r, share = np.tanh(z * inside), special.ndtr(w * inside)
        steepness = _BINS * np.diff(self.cdf)[np.searchsorted(self.cdf[1:-1], share)]
        share = np.interp(share, self.cdf, np.linspace(0, 1, _BINS + 1))
        rest = (1 - np.abs(r)) * share**2
        f = 1 - rest
        rho = r / f
        unfolded[:, self._places] = np.transpose(
            [log_s + np.log(rest) / 2, log_s + np.log(f) / 2, 2 * np.arctanh(rho)]
        )
        log_jacobian = stats.norm.logpdf(w) + np.log(2 * (1 - r * r) / (share * (f * f - r * r)))
        weights, theta = self._target.weigh(unfolded, rng)
        return np.where(inside, weights + log_jacobian - np.log(steepness), -np.inf), theta


def along_ridge(target: Target, mode: Frame) -> tuple[Target, Frame]:
    """For a target that has a `ridge`."""
    (centre, root), places = mode, list(target.ridge)
    points = centre + np.random.default_rng(0).standard_normal((20_000, len(root))) @ root.T
    points[:, places] = _folded(*points[:, places].T).T
    ridge, centre, spread = _AlongRidge(target, places), np.median(points, axis=0), np.cov(points.T)
    if spread[places[2], places[2]] > 0.02:  # q is then spread out, and may reach its ends
        scales, steps = np.sqrt(spread[places, places]), np.linspace(-4, 4, 7)
        middles = special.ndtri((np.arange(_BINS) + 0.5) / _BINS)
        axes = [centre[places[k]] + scales[k] * steps for k in (0, 1)]
        grid = np.tile(centre, (len(steps) ** 2 * _BINS, 1))
        grid[:, places] = np.reshape(np.meshgrid(*axes, middles), (3, -1)).T
        heights = ridge.weigh(grid, np.random.default_rng(0))[0] + grid[:, places[2]] ** 2 / 2
        shares = special.softmax(heights)
        bins = 0.97 * shares.reshape(-1, _BINS).sum(axis=0) + 0.03 / _BINS
        ridge.cdf = np.append(0, np.cumsum(bins))
        grid[:, places[2]] = np.resize(special.ndtri(ridge.cdf[1:] - bins / 2), len(grid))
        centre[places], spread[places], spread[:, places] = shares @ grid[:, places], 0, 0
        own = np.cov(grid[:, places].T, aweights=shares, ddof=0)
        spread[np.ix_(places, places)] = own + np.diag([*scales[:2] ** 2 / 10, 0.2])
    return ridge, (centre, np.linalg.cholesky(spread))
