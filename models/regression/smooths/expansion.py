"""A density without its penalty, taken to be quadratic in the coefficients near a point.

With the unpenalised coefficients integrated out, it is b'r − b'Ab / 2. Integrating b out too, with
D the diagonal of its sds, M = (I + DAD)⁻¹ and û = MDr, gives the restricted likelihood of the sds

    Q = û'Dr / 2 + log |M| / 2.

Iterating between this and the coefficients is Wood, Goude and Shaw's (2015) fitting of smooths. A
curve of q coefficients has q − tr M effective degrees of freedom.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import linalg, optimize, special

from triptych.models.newton import covariance_root, maximise
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Density
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.smooths.penalty import Penalty

STRAIGHT = 1e-3
"""The effective degrees of freedom, below which a curve is taken for its straight line."""


def _semidefinite(matrix: Array) -> Array:
    if not linalg.lapack.dpotrf(matrix)[1]:
        return matrix
    scales = np.sqrt(np.abs(matrix.diagonal())) + 1e-150
    values, vectors = np.linalg.eigh(matrix / scales / scales[:, None])
    return np.asarray(vectors * np.maximum(values, 0) @ vectors.T * scales * scales[:, None])


class Expansion:
    """The coordinates move by `axes` times the changes in b, in the other coefficients given b and
    with unit curvature, and in the remaining, outer coordinates. `gradient` and `hessian` are along
    those."""

    def __init__(
        self, frame: Coordinates, penalty: Penalty, point: Array, gradient: Array, hessian: Array
    ) -> None:
        self.point, self.penalty = point, penalty
        (q, size), k = penalty.matrix.shape, frame.whitened
        self.b = penalty.shift + penalty.matrix @ frame.ranges.constrain(point[None])[0]
        B, sizes = penalty.matrix[:, :k], np.linalg.norm(penalty.matrix[:, :k], axis=1)
        inverse = (
            np.linalg.solve((B / sizes[:, None]) @ (B.T / sizes), B / sizes[:, None]).T / sizes
        )
        others = (np.eye(k) - inverse @ B)[:, ~np.isin(frame.places[:k], penalty.coefficients)]
        others = others @ covariance_root(others.T @ hessian[:k, :k] @ others, np.ones(k - q), 1e6)
        self._moves = np.hstack([inverse, others])
        self.axes = axes = np.eye(size)
        axes[:k, :q] = inverse - others @ (others.T @ hessian[:k, :k] @ inverse)
        axes[:k, q:k] = others
        slopes = frame.ranges.slopes(point[None])[0][0, k:]
        axes[:k, k:] = -axes[:k, :q] @ penalty.matrix[:, k:] * slopes  # which keeps b still
        self.gradient, self.hessian = gradient @ axes, axes.T @ hessian @ axes
        self.A = _semidefinite(self.hessian[:q, :q])
        self.r = self.gradient[:q] + self.A @ self.b

    def log_determinant(self, hessian: Array, whole: bool) -> float:
        """Of a Hessian with the penalty's added: in b alone, or in all the coefficients."""
        axes = self._moves[:, : None if whole else len(self.b)].copy()
        axes[:, : len(self.b)] *= self.penalty.sds[self.penalty.owners]
        k, penalised = len(axes), np.arange(axes.shape[1]) < len(self.b)
        return float(
            np.linalg.slogdet(axes.T @ hessian[:k, :k] @ axes + np.diag(1.0 * penalised))[1]
        )

    def _solved(self, sds: Array) -> tuple[float, Array, Array]:
        """Q, M and û."""
        D = sds[self.penalty.owners]
        factor, failed = linalg.lapack.dpotrf(self.A * D * D[:, None] + np.eye(len(D)))
        if failed or not np.isfinite(factor).all():
            return -np.inf, np.full(factor.shape, np.nan), np.full(len(D), np.nan)
        root = linalg.lapack.dtrtri(factor)[0]
        u = (M := root @ root.T) @ (D * self.r)
        return u @ (D * self.r) / 2 - np.log(factor.diagonal()).sum(), M, u

    def edf(self, sds: Array) -> Array:
        """By curve, without its straight line."""
        return np.bincount(self.penalty.owners, 1 - self._solved(sds)[1].diagonal())

    @cached_property
    def floors(self) -> Array:
        """The sds at which each curve is all but straight."""
        traces = np.bincount(self.penalty.owners, self.A.diagonal())
        return np.asarray(np.sqrt(STRAIGHT / 10 / np.maximum(traces, 1e-6 / self.penalty.sds**2)))

    def criterion(self, log_sds: Array, jacobian: bool) -> tuple[float, Array, Array]:
        """Q plus the sds' log prior, with its gradient and negative Hessian in the log sds."""
        sds, penalty = np.exp(log_sds), self.penalty
        value, M, u = self._solved(sds)
        sums = np.eye(len(sds))[penalty.owners]
        own = (u * u + M.diagonal()) @ sums
        hessian = np.diag(2 * own) - sums.T @ (M * (4 * np.outer(u, u) + 2 * M)) @ sums
        gradient = own - penalty.sizes + jacobian
        if penalty.prior.proper.any():
            [height], [first], [second] = penalty.prior(sds[None], 2)
            value, gradient = value + height, gradient + first * sds
            hessian -= np.diag(first * sds + second * sds**2)
        return value + jacobian * log_sds.sum(), gradient, hessian

    def best(self, jacobian: bool, search: bool) -> Array:
        """The sds that maximise the criterion: near the present ones, or after a wide `search`."""
        lower, upper = self.penalty.bounds
        low, high = np.log(np.clip(self.floors, lower, upper)), np.log(upper)
        free, start = low < high, np.clip(np.log(self.penalty.sds), low, high)
        for j in np.flatnonzero(free):  # from the floor, Newton's steps could not see a way up
            tried = np.tile(start, (8 if search else 2, 1))
            tried[1:, j] = np.minimum(low[j] + 4 + 1.5 * np.arange(len(tried) - 1), high[j])
            if search or start[j] < low[j] + 4:
                start = max(tried, key=lambda x: self.criterion(x, jacobian)[0])
        density = _Criterion(self, jacobian, start, free, low, high)
        return np.asarray(np.exp(density.whole(maximise(density, density.start, 1e-7, 50).point)))

    def interval(self, j: int, level: float) -> Array:
        """Of one sd, from the criterion with the others as they are."""
        lower, upper = self.penalty.bounds[:, j]
        here = np.log(self.penalty.sds)
        least = self.criterion(here, False)[0] - special.chdtri(1, 1 - level) / 2

        def margin(x: float) -> float:
            height = self.criterion(np.where(np.arange(len(here)) == j, x, here), False)[0]
            return float(np.clip(np.nan_to_num(height - least, nan=-1e3), -1e3, 1e3))

        far = np.log(self.floors[j]) + np.array([0, 22])
        ends = [
            np.exp(optimize.brentq(margin, here[j], x, xtol=1e-4)) if margin(x) < 0 else edge
            for x, edge in zip(far, (0, np.inf), strict=True)
        ]
        return np.clip(ends, lower, upper)


class _Criterion(Density):
    """In the `free` log sds. It is level beyond their bounds."""

    def __init__(
        self, expansion: Expansion, jacobian: bool, held: Array, free: Array, *bounds: Array
    ) -> None:
        self._expansion, self._jacobian, self._held, self._free = expansion, jacobian, held, free
        self._bounds, self.start, self.cost = bounds, held[free], 1e5
        self.units, self.curved = np.ones(free.sum()), np.ones(free.sum(), dtype=bool)

    def whole(self, point: Array) -> Array:
        found = self._held.copy()
        found[self._free] = point
        return np.asarray(np.clip(found, *self._bounds))

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        value, gradient, hessian = self._expansion.criterion(x := self.whole(point), self._jacobian)
        moving = ~(
            (x <= self._bounds[0]) & (gradient < 0) | (x >= self._bounds[1]) & (gradient > 0)
        )
        hessian = np.where(np.outer(moving, moving), hessian, np.eye(len(x)))
        return value, (gradient * moving)[self._free], hessian[np.ix_(self._free, self._free)]

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients, _ = zip(*map(self.curvature, points), strict=True)
        return np.array(values), np.array(gradients)

    def value(self, points: Array) -> Array:
        return self.gradient(points)[0]

    def parameters(self, points: Array) -> Array:
        return np.exp(points)
