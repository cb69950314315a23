"""A user's model with some latent variables integrated out by the Laplace approximation."""

from __future__ import annotations

from itertools import combinations

import numpy as np
from scipy import linalg

from triptych.errors import ModelError
from triptych.models.custom.density import CustomDensity
from triptych.models.declared import measured_units
from triptych.models.newton import Restricted, maximise
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Degeneracy, Density, Latent


class _Conditional(Restricted):
    """With the curvature among the latent coordinates alone, which is all that is needed."""

    _density: CustomDensity

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        ([value], [gradient]), [whole] = self.gradient(point[None]), self.parameters(point[None])
        hessian = (
            self._density.curvature_among(whole, self._basis.argmax(axis=0))
            if np.isfinite(value)
            else None
        )
        return value, gradient, np.full((self.size,) * 2, np.nan) if hessian is None else hessian


class IntegratedDensity(Density, Latent, Degeneracy):
    """log ∫ p du ≈ log p(û) + (k log 2π − log |H|) / 2, for k latent variables with curvature H.

    It is exact where they are conditionally normal. Derivatives are differences.
    """

    def __init__(self, joint: CustomDensity, latent: Array) -> None:
        if latent.all():
            raise ModelError(
                "Every free variable is in `integrate`, so nothing is left to estimate."
            )
        self._joint, self._latent, self._outer = joint, np.flatnonzero(latent), ~latent
        self.start, self.units, self.curved = (
            x[~latent] for x in (joint.start, joint.units, joint.curved)
        )
        self.latent = self.degeneracy = self
        self.cost = 10 * joint.cost + 30 * len(self._latent) ** 2
        self._last, self._axes = joint.start[latent], np.eye(joint.size)[:, latent]

    def _laplace(self, outer: Array) -> tuple[float, Array, Array | None]:
        """The log integral, the joint point at the latent mode, and its curvature's factor."""
        joint, latent = self._joint, self._latent
        points = np.empty((2, joint.size))
        points[:, self._outer], points[:, latent] = outer, [self._last, joint.start[latent]]
        conditional = _Conditional(joint, points[np.argmax(joint.value(points))], self._axes)
        mode = maximise(conditional, conditional.start, 1e-20, steps=100)
        [point], (factor, failed) = (
            conditional.parameters(mode.point[None]),
            linalg.lapack.dpotrf(mode.hessian),
        )
        if failed or not mode.converged:
            return -np.inf, point, None
        self._last = point[latent]
        return (
            mode.value + len(latent) * np.log(2 * np.pi) / 2 - np.log(np.diag(factor)).sum(),
            point,
            factor,
        )

    def value(self, points: Array) -> Array:
        return np.array([self._laplace(point)[0] for point in points])

    @property
    def _steps(self) -> Array:
        return np.asarray(np.diag(np.where(self.curved, 1e-3, 1e-4 * self.units)))

    def _around(self, point: Array) -> tuple[float, Array, Array]:
        steps = self._steps
        values = self.value(np.vstack([point, point + steps, point - steps]))
        ahead, behind = np.split(values[1:] - values[0], 2)
        return values[0], (ahead - behind) / (2 * np.diag(steps)), ahead + behind

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients, _ = zip(*map(self._around, points), strict=True)
        return np.array(values), np.array(gradients)

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        (value, gradient, diagonal), steps = self._around(point), self._steps
        second = np.diag(diagonal)
        for i, j in combinations(range(self.size), 2):
            both = (self.value(point + np.outer([1, -1], steps[i] + steps[j])) - value).sum()
            second[i, j] = second[j, i] = (both - diagonal[i] - diagonal[j]) / 2
        return value, gradient, -second / np.outer(np.diag(steps), np.diag(steps))

    def parameters(self, points: Array) -> Array:
        return self._joint.parameters(np.array([self._laplace(point)[1] for point in points]))

    def locate(self, theta: Array) -> Array:
        points = self._joint.locate(theta)[:, self._outer]
        return np.where(self.curved, np.maximum(points, self.start - 20), points)

    def rescale(self, point: Array) -> None:
        self.units = measured_units(self, point)

    def restarts(self, rng: Random) -> Array:
        return np.asarray(self.start + self.curved * np.array([[2.0], [-1.0]]))

    def covariance_root(self, point: Array) -> Array:
        _, joint_point, factor = self._laplace(point)
        if factor is None:
            return np.zeros((len(self.parameters(point[None])[0]), 0))
        steps = np.zeros((len(factor), self._joint.size))
        steps[:, self._latent] = linalg.solve_triangular(factor, np.eye(len(factor))).T
        return self._joint.jacobian(joint_point, steps)
