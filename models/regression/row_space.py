"""A regression with more columns than rows, in the few directions that its rows can see.

Under normal priors the posterior in all the other directions is the prior, which is drawn from.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg, special

from triptych.models.distributions.priors import Prior
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.joint_prior import JointPrior


class RowSpace(Density):
    """With the base density's whitened coordinates as Va + e, where the likelihood ignores e.

    Whitening makes n times the identity of the data's and the prior's precisions together. So e is
    normal with variance 1 / n, whatever a is. A point is a, and then the other coordinates.
    """

    def __init__(self, base: RegressionDensity, prior: JointPrior, normal: Array) -> None:
        """`normal` flags the priors that involve the whitened coordinates."""
        (gamma, x), k, parameters = base.moves, base.coordinates.whitened, base.structure.parameters
        self._base, self._sd = base, base.structure.count**-0.5
        self._V = V = linalg.orth(gamma[1][:, :k].T)
        gamma, x = ((at, np.hstack([by[:, :k] @ V, by[:, k:]])) for at, by in (gamma, x))
        # Those priors are a sum of squares, which a triangle has in far fewer terms.
        low, middle = prior.quantiles(special.ndtr([-1, 0]))[:, normal]
        scaled = np.column_stack([x[1][normal], x[0][normal] - middle]) / (middle - low)[:, None]
        R, others = np.linalg.qr(scaled, "r"), np.flatnonzero(~normal)
        fewer = JointPrior(
            [parameters[0]] * len(R) + [parameters[j] for j in others],
            [Prior("Normal", mu=0, sigma=1)] * len(R) + [prior.priors[j] for j in others],
        )
        x = np.append(R[:, -1], x[0][others]), np.vstack([R[:, :-1], x[1][others]])
        self._narrow = narrow = base.narrowed(gamma, x, fewer)
        self.start, self.units, self.curved = narrow.start, narrow.units, narrow.curved
        self.cost, self._constant = narrow.cost, base.value(base.start[None])[0]
        self._constant += (k - V.shape[1]) * np.log(np.sqrt(2 * np.pi) * self._sd)
        self._constant -= narrow.value(self.start[None])[0]

    @classmethod
    def of(cls, base: RegressionDensity) -> RowSpace | None:
        frame, prior = base.coordinates, base.prior
        assert prior is not None
        if frame.whitened < len(base.moves[0][0]) + 5 or base.latent:
            return None
        normal = prior.mixing[:, frame.places[: frame.whitened]].any(axis=1)
        for own, parameter, flag in zip(
            prior.priors, base.structure.parameters, normal, strict=True
        ):
            if isinstance(own, Prior) and (own.name != "Normal" if flag else parameter.linear):
                return None
        found = cls(base, prior, normal)
        return found if np.isfinite(found._constant) else None

    def value(self, points: Array) -> Array:
        return np.asarray(self._narrow.value(points) + self._constant)

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self._narrow.gradient(points)
        return values + self._constant, gradients

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        value, gradient, hessian = self._narrow.curvature(point)
        return value + self._constant, gradient, hessian

    def _narrowed(self, points: Array) -> Array:
        return np.hstack([points[:, : len(self._V)] @ self._V, points[:, len(self._V) :]])

    def _widened(self, points: Array, noise: Array) -> Array:
        a, others = np.split(points, [self._V.shape[1]], axis=1)
        whitened = (a - noise @ self._V) @ self._V.T + noise
        return self._base.parameters(np.hstack([whitened, others]))

    def parameters(self, points: Array) -> Array:
        return self._widened(points, np.zeros((len(points), len(self._V))))

    def draw(self, points: Array, rng: Random) -> Array:
        return self._widened(points, rng.normal(0, self._sd, (len(points), len(self._V))))

    def locate(self, theta: Array) -> Array:
        return self._narrowed(self._base.locate(theta))

    def starts(self, rng: Random) -> Array:
        return self._narrowed(self._base.starts(rng))
