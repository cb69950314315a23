"""A posterior in which noise trades off against a latent AR(1) series, made round.

The data fix the total variance s² = σ² + sd² and the correlation r = fρ of neighbours, where
f = sd² / s². They may say little of f, which lies between |r| and 1. So log σ, log sd and 2 atanh ρ
are replaced by log s, atanh r and w, with 1 − f = (1 − |r|) Φ(w)². That is only a change of
variables, and leaves the posterior exact.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from triptych.inference.sampling.scales import freed_of_scales
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.plans import Frame, Target


def _folded(log_sigma: Array, log_sd: Array, x: Array) -> Array:
    f = special.expit(2 * (log_sd - log_sigma))
    r = f * np.tanh(x / 2)
    w = special.ndtri(np.sqrt((1 - f) / (1 - np.abs(r)))).clip(-3, 3)
    return np.array([np.logaddexp(2 * log_sigma, 2 * log_sd) / 2, np.arctanh(r), w])


class _AlongRidge(Target):
    def __init__(self, target: Target, places: Sequence[int]) -> None:
        self.density, self.batched_gradients, self._target = target.density, False, target
        self._places = list(places)

    @property
    def most_thinning(self) -> int:  # type: ignore[override]
        return self._target.most_thinning

    def weigh(self, points: Array, rng: Random) -> tuple[Array, Array]:
        (log_s, z, w), unfolded = points[:, self._places].T, points.copy()
        inside = (np.abs(z) < 8) & (np.abs(w) < 5)  # beyond, rounding would swamp the density
        r, share = np.tanh(z * inside), special.ndtr(w * inside)
        rest = (1 - np.abs(r)) * share**2
        f = 1 - rest
        rho = r / f
        unfolded[:, self._places] = np.transpose(
            [log_s + np.log(rest) / 2, log_s + np.log(f) / 2, 2 * np.arctanh(rho)]
        )
        log_jacobian = stats.norm.logpdf(w) + np.log(2 * (1 - r * r) / (share * (f * f - r * r)))
        weights, theta = self._target.weigh(unfolded, rng)
        return np.where(inside, weights + log_jacobian, -np.inf), theta


def along_ridge(target: Target, mode: Frame) -> tuple[Target, Frame]:
    """For a target that has a `ridge`."""
    (inner, (centre, root)), places = freed_of_scales(target, mode), list(target.ridge)
    points = (
        centre
        + np.random.default_rng(0).standard_normal((20 * len(root) + 200, len(root))) @ root.T
    )
    points[:, places] = _folded(*points[:, places].T).T
    spread = np.cov(points.T)
    return _AlongRidge(inner, places), (np.median(points, axis=0), np.linalg.cholesky(spread))
