"""Small-sample errors of a normal model's coefficients, where there are groups.

The coefficients' covariance C(φ) is taken at REML's variances φ. For a sum a'β, with the variance
v = a'Ca and A the covariance of φ, the degrees of freedom are 2v² / (v'(φ) A v'(φ)) (Satterthwaite
1946; Kuznetsova, Brockhoff and Christensen 2017).
"""

from typing import NamedTuple

import numpy as np

from triptych.inference.optimising.modes import Mode, find_modes, settle
from triptych.models.newton import covariance_root
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Density


class Satterthwaite(NamedTuple):
    """The arrays run along the parameters, and are zero for all but the mean's coefficients."""

    shift: Array
    """From the estimate to REML's."""
    root: Array
    """R, with RR' = C."""
    changes: Array
    """R⁻¹ dC R⁻ᵀ, for a step of one standard error along each axis of φ."""

    def df(self, slopes: Array) -> Array:
        """For a row of slopes R'a for each sum."""
        changes = np.array([((slopes @ own) * slopes).sum(axis=1) for own in self.changes])
        noise = np.square(changes).reshape(-1, len(slopes)).sum(axis=0)
        return np.where(noise > 0, 2 * np.square(slopes).sum(axis=1) ** 2 / noise, np.inf)


def satterthwaite(density: Density, mode: Mode) -> Satterthwaite | None:
    """From ML's `mode`. None if REML has no maximum. A variance on its boundary counts as known."""
    if density.restriction is None:
        return None
    restricted, own, covariance = density.restriction
    best, start = mode, mode.optimum.point
    if restricted is not density:
        best = settle(restricted, start, 1e-9) if mode.interior else mode
        best = best if best.interior else find_modes(restricted, tolerance=1e-9)[0]
    point, hessian = best.optimum.point, best.regular.T @ best.optimum.hessian @ best.regular
    if not (best.optimum.converged and np.isfinite(C := covariance(point)).all()):
        return None
    steps = best.regular @ covariance_root(hessian, np.ones(len(hessian)), np.inf)
    _, sizes, axes = np.linalg.svd(steps[~own].T, full_matrices=False)
    root, changes = np.linalg.cholesky(C), []
    for size, axis in zip(sizes, axes, strict=True):
        step = np.zeros(density.size)
        step[~own] = 1e-4 * axis
        change = (covariance(point + step) - covariance(point - step)) * size / 2e-4
        changes.append(np.linalg.solve(root, np.linalg.solve(root, change).T))
    moved = np.tile(start, (len(root) + 2, 1))
    moved[1:, own] = np.vstack([point[own], start[own] + root.T])
    [shift, *columns] = (theta := density.parameters(moved))[1:] - theta[0]
    return Satterthwaite(shift, np.transpose(columns), np.reshape(changes, (-1, *root.shape)))
