"""A Gaussian regression's coefficients, standardised by their posterior given the noise.

With few rows the coefficients narrow as sigma shrinks: a funnel. Given sigma, though, normal priors
make them exactly normal, with a precision that one rotation makes diagonal for every sigma at once.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg

from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density, gradient_with_kinks
from triptych.models.protocol.plans import Target
from triptych.models.regression.density import RegressionDensity


class Standardised(Density):
    """The same posterior, with each unbounded coefficient's coordinate replaced by a z-score.

    Priors that are not normal count as the normal of the same width, which makes the z-scores
    approximate but leaves the density exact. Sigma's coordinate is the last.
    """

    def __init__(self, base: RegressionDensity) -> None:
        self._base, frame, geometry = base, base.coordinates, base.structure.mean.geometry
        assert base.prior is not None
        self._straight = straight = np.flatnonzero(~base.curved)
        self.start, self.units = base.start * base.curved, np.where(base.curved, 1.0, 2.0)
        self.curved, self.cost = base.curved, base.cost + len(straight) ** 2 / 10
        [rest] = frame.theta(self.start[None])
        self._sigma = rest[-1]
        basis = frame.basis[:, straight] * base.units[straight]
        weight = np.sqrt(base.structure.count * base.structure.precision) / self._sigma
        data = weight * geometry.triangle @ basis[base.structure.mean.span]
        residuals = weight * (geometry.target - geometry.triangle @ rest[base.structure.mean.span])
        rows, middles = base.prior.as_normal()
        belief, gaps = rows @ basis, middles - rows @ rest
        q, r = np.linalg.qr(np.vstack([data, belief]))
        _, _, rotation = np.linalg.svd(q[: len(data)])
        turn = linalg.solve_triangular(r, rotation.T)
        self._turn = base.units[straight, None] * turn
        self._log_volume = float(np.linalg.slogdet(self._turn)[1])
        data, belief = data @ turn, belief @ turn
        self._precisions = (data**2).sum(axis=0), (belief**2).sum(axis=0)
        self._information = residuals @ data, gaps @ belief

    def _conditional(self, points: Array) -> tuple[Array, Array, Array]:
        """The rotated coefficients' means and sds, and the data's weight w = (σ₀ / σ)².

        With d and p the precisions of data and prior, and h their information vectors, each has
        precision w d + p and mean (w h_d + h_p) / (w d + p).
        """
        weight = (self._sigma / self._base.coordinates.ranges.constrain(points)[:, -1:]) ** 2
        precision = weight * self._precisions[0] + self._precisions[1]
        return (
            (weight * self._information[0] + self._information[1]) / precision,
            precision**-0.5,
            weight,
        )

    def _unfolded(self, points: Array) -> tuple[Array, Array]:
        """The base density's points, and the log Jacobian."""
        mean, sd, _ = self._conditional(points)
        unfolded = points.copy()
        unfolded[:, self._straight] = (mean + sd * points[:, self._straight]) @ self._turn.T
        return unfolded, np.log(sd).sum(axis=1) + self._log_volume

    def value(self, points: Array) -> Array:
        return self.at(points)[0]

    def at(self, points: Array) -> tuple[Array, Array]:
        """The density and θ."""
        unfolded, log_jacobian = self._unfolded(points)
        values = self._base.value(unfolded) + log_jacobian
        return np.where(np.isnan(values), -np.inf, values), self._base.parameters(unfolded)

    def gradient(self, points: Array) -> tuple[Array, Array]:
        (unfolded, log_jacobian), (mean, sd, weight) = (
            self._unfolded(points),
            self._conditional(points),
        )
        values, gradients = gradient_with_kinks(self._base, unfolded)
        along, z = gradients[:, self._straight] @ self._turn, points[:, self._straight]
        shrinking = weight * self._precisions[0] * sd**2
        moving = weight * self._information[0] * sd**2 - shrinking * (mean + sd * z / 2)
        by_log_weight = (along * moving - shrinking / 2).sum(axis=1)
        ranges = self._base.coordinates.ranges
        gradients[:, -1] -= (
            2 * by_log_weight * (ranges.slopes(points)[0] / ranges.constrain(points))[:, -1]
        )
        gradients[:, self._straight] = along * sd
        return values + log_jacobian, gradients

    def parameters(self, points: Array) -> Array:
        return self._base.parameters(self._unfolded(points)[0])

    def locate(self, theta: Array) -> Array:
        points = self._base.locate(theta)
        mean, sd, _ = self._conditional(points)
        points[:, self._straight] = (
            np.linalg.solve(self._turn, points[:, self._straight].T).T - mean
        ) / sd
        return points


class SigmaAlone(Density):
    """Under normal priors, the marginal posterior of sigma. The coefficients are drawn exactly."""

    def __init__(self, base: RegressionDensity) -> None:
        self._base, self.whole = base, Standardised(base)
        self.start, self.units, self.curved = base.start[-1:], base.units[-1:], base.curved[-1:]
        self.cost = self.whole.cost

    def starts(self, rng: Random) -> Array:
        return self._base.starts(rng)[:, -1:]

    def given(self, points: Array, z: Array) -> tuple[Array, Array]:
        values, theta = self.whole.at(np.hstack([z, points]))
        return values + ((z**2).sum(axis=1) + z.shape[1] * np.log(2 * np.pi)) / 2, theta

    def value(self, points: Array) -> Array:
        return self.given(points, np.zeros((len(points), self.whole.size - 1)))[0]

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self.whole.gradient(np.pad(points, ((0, 0), (self.whole.size - 1, 0))))
        return values + (self.whole.size - 1) * np.log(2 * np.pi) / 2, gradients[:, -1:]

    def parameters(self, points: Array) -> Array:
        return self.given(points, np.zeros((len(points), self.whole.size - 1)))[1]

    def locate(self, theta: Array) -> Array:
        return self.whole.locate(theta)[:, -1:]


class ExactCoefficients(Target):
    """`SigmaAlone`, with a draw of the coefficients for each sigma."""

    density: SigmaAlone

    def weigh(self, points: Array, rng: Random) -> tuple[Array, Array]:
        return self.density.given(
            points, rng.standard_normal((len(points), self.density.whole.size - 1))
        )
