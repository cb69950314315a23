"""The density of ML and MAP for crossed groupings: Laplace's, and then with its correction."""

from itertools import combinations

import numpy as np

from triptych.models.newton import covariance_root
from triptych.models.numerics.arrays import Array
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.groups.crossed import Crossed

_STEP, _LARGE = 0.05, 1.0  # standard errors


class CorrectedDensity(RegressionDensity):
    """The correction is dear, and has no derivatives of its own. So it joins once a search has
    found Laplace's mode, and is differenced along axes in which Laplace's density is round."""

    crossed: Crossed
    _mixed: tuple[Array, Array] | None = None
    """Where its mixed second derivatives were last found, and its curvature there."""

    def refine(self, point: Array) -> bool:
        before, self.crossed = self.crossed.rung, self.crossed.near(self.gamma(point[None])[0])
        self.error, self.cost = 1e-4, max(self.cost, self.crossed.cost)
        return before != self.crossed.rung

    def value(self, points: Array) -> Array:
        if self.crossed.rung is None:
            return super().value(points)
        return self.derivatives(points, 0, self.crossed(self.gamma(points)))[0]

    def _correction(self, points: Array) -> Array:
        return self.crossed.corrections(self.gamma(points))[:, 1]

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        value, gradient, hessian = super().curvature(point)
        if self.crossed.rung is None or not np.isfinite(hessian).all():
            return value, gradient, hessian
        steps = _STEP * covariance_root(hessian, self.units, 1).T
        found = self.crossed.corrections(
            self.gamma(np.vstack([point, point + steps, point - steps]))
        )
        middle, *around = found[:, 1]
        # What is left out is a part of the last term that was taken in, and grows as that does.
        moves = np.subtract(*np.split(found[1:, 2], 2)) / (2 * _STEP)
        self.doubtful = bool(np.linalg.norm(moves) > _LARGE)

        (ahead, behind), inverse = np.reshape(around, (2, -1)) - middle, np.linalg.inv(steps)
        second, last = np.diag(ahead + behind), self._mixed
        if last is not None and np.linalg.norm((point - last[0]) @ inverse) * _STEP < 0.3:
            second = steps @ last[1] @ steps.T
            np.fill_diagonal(second, ahead + behind)
        elif self.size > 1 and np.abs(second).max() > 0.02 * _STEP**2:
            i, j = np.transpose([*combinations(range(self.size), 2)])
            both = self._correction(point + steps[i] + steps[j]) - middle
            second[i, j] = second[j, i] = both - ahead[i] - ahead[j]
            self._mixed = point, inverse @ second @ inverse.T
        gradient = gradient + inverse @ (ahead - behind) / 2
        whole = hessian - inverse @ second @ inverse.T
        # Along a variance at zero, mixed differences are all noise, and would swamp the curvature.
        live = np.abs(hessian.diagonal()) * self.units**2 > 1e-5
        return (
            value + middle,
            gradient,
            whole * (np.outer(live, live) | np.eye(self.size, dtype=bool)),
        )
