"""Well-conditioned, unconstrained coordinates u for a regression's parameters.

θ = origin + basis @ v, and v is u mapped into each parameter's range. Unbounded coefficients are
centred and whitened together. Those with a bound or a kink keep an axis of their own, so that
they can reach it exactly, and the others are freed of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy import linalg

from triptych.models.numerics.arrays import Array
from triptych.models.numerics.ranges import Ranges
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.terms.geometry import LeastSquares, dependent_columns
from triptych.models.terms.parameters import Parameter


class Coordinates:
    """Made from the fit as `least_squares`, |target − design θ|², by a QR factor of its columns.

    `bounds` has the supports, equal for a fixed parameter. `prior`, if given, adds its own rows
    to that problem, weighted as one observation in `count`. So do the coefficients that are
    `penalised`, by their places, with their sds.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        bounds: Array,
        least_squares: LeastSquares,
        prior: JointPrior | None,
        count: float,
        own_axis: Array,
        penalised: Mapping[int, float],
    ) -> None:
        lower, upper = bounds.copy()
        design, target, floors = least_squares
        linear = np.array([p.linear for p in parameters], dtype=bool)
        guess = np.where(lower == upper, lower, [p.start for p in parameters])
        vague = np.ones(len(lower), dtype=bool)
        if prior is not None:
            (rows, middles), vague = prior.as_normal(), ~prior.proper
            design = np.vstack([design, rows / np.sqrt(count)])
            target = np.append(target, middles / np.sqrt(count))
        if penalised:
            rows = np.eye(len(lower))[[*penalised]] / np.array([*penalised.values()])[:, None]
            design, target = (
                np.vstack([design, rows / np.sqrt(count)]),
                np.pad(target, (0, len(rows))),
            )
            vague[[*penalised]] = False
        # Cutpoints after the first become gaps, which keeps them in order.
        cutpoints = np.flatnonzero([p.role == "cutpoint" for p in parameters])
        summing = np.eye(len(lower))
        summing[np.ix_(cutpoints, cutpoints)] = np.tri(len(cutpoints))
        target = target - design @ guess
        if len(cutpoints):
            design, linear[cutpoints[1:]], lower[cutpoints[1:]] = design @ summing, False, 0.0
            guess[cutpoints[1:]] = np.diff(guess[cutpoints])

        free = lower != upper
        suspects = np.flatnonzero(free & linear & vague & ~own_axis)
        suspects = suspects[np.argsort(~np.isin(suspects, cutpoints), kind="stable")]
        self.aliased = np.sort(suspects[dependent_columns(design[:, suspects], floors[suspects])])
        sound = np.setdiff1d(suspects, self.aliased)
        null = np.eye(len(lower))[self.aliased]
        if len(null) and len(sound):
            q, r = np.linalg.qr(design[:, sound])
            null[:, sound] = -linalg.solve_triangular(r, q.T @ design[:, self.aliased]).T
        sizes = np.linalg.norm(design, axis=0)
        norms = np.where(sizes[self.aliased] > 0, sizes[self.aliased], 1.0)
        null[(np.abs(null) * sizes < 1e-11 * norms[:, None]) & (null != 1)] = 0
        self.null_space = null @ summing.T
        free[self.aliased] = False

        together = free & linear & np.isinf(lower) & np.isinf(upper) & ~own_axis
        first, alone = np.flatnonzero(together), np.flatnonzero(free & ~together)
        self.places = np.append(first, alone)
        triangle = np.linalg.qr(np.column_stack([design[:, self.places], target]), "r")
        head, k = triangle[: len(first)], len(first)
        solved = linalg.solve_triangular(head[:, :k], np.hstack([np.eye(k), head[:, k:]]))
        basis = np.eye(len(lower))[:, self.places]
        basis[first, :k], basis[first, k:] = solved[:, :k], -solved[:, k:-1]
        origin = guess.copy()
        origin[first] += solved[:, -1] + solved[:, k:-1] @ guess[alone]
        origin[alone] = 0
        self.origin, self.basis = summing @ origin, summing @ basis
        self._head, self._differencing = head[:, :-1], np.linalg.inv(summing)
        self.log_determinant = -float(np.log(np.abs(np.diag(head[:, :k]))).sum())

        self.ranges = Ranges(lower[self.places], upper[self.places])
        left = np.linalg.norm(triangle[k:, k:-1], axis=0)
        reach = np.append(np.ones(k), np.where(linear[alone] & (left > 0), 1 / left, 1.0))
        self.units = np.where(self.ranges.curved, 1.0, reach)
        margin = np.where(linear[self.places], 0.1 * reach, 1.0)
        inside = self.ranges.inside(np.append(np.zeros(k), guess[alone]), margin)
        self.start = self.ranges.unconstrain(inside[None])[0]

    @cached_property
    def whitened(self) -> int:
        """How many of the leading coordinates are whitened together."""
        return len(self._head)

    def theta(self, u: Array) -> Array:
        v = self.ranges.constrain(u)
        if np.isfinite(v).all():
            return np.asarray(self.origin + v @ self.basis.T)
        theta = self.origin + np.where(np.isfinite(v), v, 0) @ self.basis.T
        theta[:, self.places] += np.where(np.isfinite(v), 0, v)
        return np.asarray(theta)

    def jacobian(self, u: Array) -> Array:
        """dθ/du at one point."""
        return np.asarray(self.basis * self.ranges.slopes(u[None])[0])

    def locate(self, theta: Array) -> Array:
        v = ((theta - self.origin) @ self._differencing.T)[:, self.places]
        v[:, : self.whitened] = v @ self._head.T
        return self.ranges.unconstrain(v)
