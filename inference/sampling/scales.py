"""A posterior whose coefficients widen with its sds, as with few groups, made round.

Given those sds s, the coefficients' covariance is about C(s) = C₀ + Σⱼ sⱼ²Bⱼ, exactly so in a
balanced normal model. So they are replaced by z in u = m(s) + chol C(s) z. That is only a change of
variables, and leaves the posterior exact.
"""

import numpy as np

from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.plans import Frame, Target
from triptych.runtime import slices

_MOST_COEFFICIENTS, _STEP = 60, 0.7


def _at_least(matrix: Array, floor: float) -> Array:
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return np.asarray(vectors * np.maximum(values, floor) @ vectors.T)


class _Widened(Target):
    """The coefficients' coordinates are z, and the others stay as they are."""

    def __init__(self, target: Target, frame: Frame) -> None:
        self.density, self.batched_gradients, self._target = target.density, False, target
        (centre, root), self._own, self._scales = frame, ~target.density.curved, target.scales
        own, hessian = self._own, np.linalg.inv(root @ root.T)
        self._centre, covariance = centre, np.linalg.inv(hessian[np.ix_(own, own)])
        self._slopes = -covariance @ hessian[np.ix_(own, ~own)]
        self._root = np.linalg.cholesky(covariance)
        wider = [
            self._covariance(centre + _STEP * (np.arange(len(own)) == j)) for j in self._scales
        ]
        identity = np.eye(own.sum())
        self._B = np.array([_at_least(C - identity, 0) / np.expm1(2 * _STEP) for C in wider])
        self._C0 = _at_least(identity - self._B.sum(axis=0), 0.02)
        outer = np.diag(1.0 * own)
        outer[np.ix_(~own, ~own)] = np.linalg.cholesky((root @ root.T)[np.ix_(~own, ~own)])
        self.frame = centre * ~own, outer

    def _covariance(self, point: Array) -> Array:
        """Of the coefficients given the rest, on the scale on which it is I at the mode."""
        steps = np.zeros((len(self._root), len(point)))
        steps[:, self._own] = self._root.T
        gradients = self.density.gradient(point + np.vstack([0 * point, 1e-3 * steps]))[1]
        return np.linalg.inv(_at_least((gradients[0] - gradients[1:]) @ steps.T / 1e-3, 0.25))

    @property
    def most_thinning(self) -> int:  # type: ignore[override]
        return self._target.most_thinning

    def weigh(self, points: Array, rng: Random) -> tuple[Array, Array]:
        own, moves, unfolded = self._own, points - self._centre, points.copy()
        squares, log_jacobian = np.exp(2 * np.minimum(moves[:, self._scales], 8)), []
        for part in slices(len(points), 2**18 / self._C0.size):
            factors = np.linalg.cholesky(self._C0 + np.tensordot(squares[part], self._B, 1))
            unfolded[part, own] = (factors @ points[part, own, None])[..., 0] @ self._root.T
            log_jacobian.append(np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1))
        unfolded[:, own] += self._centre[own] + moves[:, ~own] @ self._slopes.T
        weights, theta = self._target.weigh(unfolded, rng)
        return weights + np.concatenate(log_jacobian) + np.log(self._root.diagonal()).sum(), theta


def freed_of_scales(target: Target, frame: Frame) -> tuple[Target, Frame]:
    """The same target and frame where there are no such sds, or too many coefficients."""
    if not (len(target.scales) and 0 < (~target.density.curved).sum() <= _MOST_COEFFICIENTS):
        return target, frame
    try:
        widened = _Widened(target, frame)
    except np.linalg.LinAlgError:  # the density has no curvature beside its mode
        return target, frame
    return widened, widened.frame
