"""The posterior of a model with curves, with its coefficients standardised given the rest.

Turn each curve's b so that its block of A is diagonal, with entries a. If the rows' information
grows by a factor w with the outer coordinates δ, as it does with 1 / σ², then about

    b = w (r + Gδ) s² + s Rz,    s = (w a + 1 / sd²)^(−1/2),

for standard normal z, where R carries the correlation between curves. This is exact for one curve
and a normal outcome, and has no funnel as an sd shrinks. Only the speed depends on how good it is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from triptych import costs
from triptych.models.families.family import LOG_ROOT_TWO_PI
from triptych.models.newton import covariance_root
from triptych.models.numerics.arrays import Array, Random
from triptych.models.numerics.ranges import Ranges
from triptych.models.protocol.density import Density, Kinks
from triptych.models.protocol.plans import Frame, Hamiltonian, Independence, Target
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.smooths.choosing import expand, nearby_hessians


class _Given(NamedTuple):
    """At some outer coordinates, a row for each. The coefficients have b first."""

    sds: Array
    precisions: Array
    """1 / sd², and zero for the unpenalised coefficients."""
    w: Array
    mean: Array
    s: Array


class Standardising:
    """From points of (δ, the free sds' coordinates, z) to those of the `base` density.

    It takes the penalty out of `base`, and adds the coefficients' prior itself.
    """

    def __init__(self, base: RegressionDensity, point: Array) -> None:
        self.base, expansion = base, expand(base, point)
        penalty, self._frame = expansion.penalty, base.coordinates
        q, self.k, self._point = len(expansion.b), base.coordinates.whitened, point
        k, self._penalty, self._q = self.k, penalty, q
        blocks = [
            expansion.A[np.ix_(own, own)]
            for own in np.eye(len(penalty.sds), dtype=bool)[:, penalty.owners]
        ]
        turn = linalg.block_diag(*(np.linalg.eigh(x)[1] for x in blocks), np.eye(base.size - q))
        axes, hessian = expansion.axes @ turn, turn.T @ expansion.hessian @ turn
        A = linalg.block_diag(turn[:q, :q].T @ expansion.A @ turn[:q, :q], np.eye(k - q))
        self._axes, self._a = axes[:k, :k], np.maximum(A.diagonal(), 0)
        self._b, gradient = (
            np.append(expansion.b @ turn[:q, :q], np.zeros(k - q)),
            expansion.gradient @ turn,
        )
        self._still = expansion.axes[:k, :q] @ penalty.matrix[:, k:]
        self._r, self._kappa = gradient[:k] + self._a * self._b, np.zeros((k, base.size - k))
        self._sums = np.pad(np.eye(len(penalty.sds))[penalty.owners], ((0, k - q), (0, 0)))
        precisions = self._sums @ penalty.sds**-2
        floor = 1e-9 * (self._a + precisions)
        for i, step, other in nearby_hessians(base, point):
            moved = np.maximum(np.einsum("ij,ij->j", axes[:, :k], other @ axes[:, :k]), 0)
            here = np.maximum(hessian.diagonal()[:k], 0)
            self._kappa[:, i - k] = np.clip(np.log((moved + floor) / (here + floor)) / step, -3, 3)
        self._G = -hessian[:k, k:] - self._kappa * gradient[:k, None]
        s = (self._a + precisions) ** -0.5
        self._R = covariance_root((A + np.diag(precisions)) * s * s[:, None], np.ones(k))
        self._free = penalty.bounds[0] < penalty.bounds[1]
        self._ranges = Ranges(*penalty.bounds[:, self._free])
        inside = self._ranges.inside(penalty.sds[self._free], penalty.sds[self._free] / 10)
        self.start = np.append(point[k:], self._ranges.unconstrain(inside[None]))
        self.units = np.append(base.units[k:], np.ones(self._free.sum()))
        self.curved = np.append(base.curved[k:], self._ranges.curved)
        held = self._frame.origin[None, penalty.places]  # at which `base` has the sds' prior
        self._constant = -penalty.prior(held)[0][0] - q * LOG_ROOT_TWO_PI
        self._constant += np.linalg.slogdet(self._axes)[1] + np.linalg.slogdet(self._R)[1]
        self.cost, base.penalty = 60 * k + k * k, None

    def _split(self, outer: Array) -> list[Array]:
        return np.split(outer, [len(self._point) - self.k], axis=1)

    def _given(self, outer: Array) -> _Given:
        others, coordinates = self._split(outer)
        delta, sds = others - self._point[self.k :], np.tile(self._penalty.sds, (len(outer), 1))
        sds[:, self._free] = self._ranges.constrain(coordinates)
        w, precisions = np.exp(delta @ self._kappa.T), sds**-2 @ self._sums.T
        variances = 1 / (w * self._a + precisions)
        gain = np.where(np.arange(self.k) < self._q, w * variances, 1.0)
        return _Given(sds, precisions, w, gain * (self._r + delta @ self._G.T), np.sqrt(variances))

    def _origin(self, outer: Array) -> Array:
        """The base density's points at which the coefficients are as at the expansion."""
        points = np.tile(self._point, (len(outer), 1))
        points[:, self.k :] = self._split(outer)[0]
        if self._still.any():
            v = self._frame.ranges.constrain(np.vstack([points, self._point]))[:, self.k :]
            points[:, : self.k] -= (v[:-1] - v[-1]) @ self._still.T
        return points

    def unfold(self, outer: Array, z: Array) -> tuple[Array, Array, _Given, Array]:
        """The base density's points, what this adds to its log, and the steps on the way."""
        given, points = self._given(outer), self._origin(outer)
        b = given.mean + given.s * (z @ self._R.T)
        points[:, : self.k] += (b - self._b) @ self._axes.T
        added = np.log(given.s).sum(axis=1) - (given.precisions * b * b).sum(axis=1) / 2
        added += self._penalty.prior(given.sds)[0] - np.log(given.sds) @ self._penalty.sizes
        added += self._ranges.log_jacobian(self._split(outer)[1]) + self._constant
        return points, np.where(np.isnan(added), -np.inf, added), given, b

    def slopes(
        self, outer: Array, points: Array, given: _Given, b: Array, by_point: Array
    ) -> Array:
        """The chain rule, from the base density's gradients to the whole's, in `outer` and z."""
        (sds, precisions, w, mean, s), penalised = given, np.arange(self.k) < self._q
        by_b = by_point[:, : self.k] @ self._axes - precisions * b
        by_log_s = by_b * (b - mean + 2 * mean * penalised) + 1
        by_log_w = by_b * mean * penalised - by_log_s * w * self._a * s * s / 2
        by_delta = by_point[:, self.k :] + by_log_w @ self._kappa
        by_delta += (by_b * np.where(penalised, w * s * s, 1.0)) @ self._G
        if self._still.any():
            slopes = self._frame.ranges.slopes(points)[0][:, self.k :]
            by_delta -= by_point[:, : self.k] @ self._still * slopes
        by_sd = ((precisions * (by_log_s * s * s + b * b)) @ self._sums - self._penalty.sizes) / sds
        slope, growth, _ = self._ranges.slopes(self._split(outer)[1])
        by_sd = (by_sd + self._penalty.prior(sds, 1)[1])[:, self._free] * slope + growth
        return np.hstack([by_delta, by_sd, (by_b * s) @ self._R])

    def with_sds(self, theta: Array, outer: Array) -> Array:
        theta[:, self._penalty.places[self._free]] = self._ranges.constrain(self._split(outer)[1])
        return theta

    def locate(self, theta: Array) -> tuple[Array, Array]:
        """The outer coordinates and z."""
        points, sds = self.base.locate(theta), theta[:, self._penalty.places[self._free]]
        outer = np.hstack([points[:, self.k :], self._ranges.unconstrain(sds)])
        b = np.linalg.solve(self._axes, (points - self._origin(outer))[:, : self.k].T).T + self._b
        given = self._given(outer)
        return outer, np.linalg.solve(self._R, ((b - given.mean) / given.s).T).T


class _Whole(Density):
    """For gradients. `inner` takes the base's points less `shift`, and any more of its own."""

    def __init__(self, curves: Standardising, inner: Density, shift: Array | float) -> None:
        self._curves, self._inner, self._shift = curves, inner, shift
        self._ends = [len(curves.start), len(curves.start) + curves.k]
        more = curves.k + inner.size - curves.base.size
        self.start, self.units = (
            np.pad(curves.start, (0, more)),
            np.append(curves.units, [2.0] * more),
        )
        self.curved, self.cost = np.pad(curves.curved, (0, more)), inner.cost + curves.cost
        if inner.kinks is not None:  # which only outer coordinates have
            own = (x[curves.k :] for x in inner.kinks)
            self.kinks = Kinks(*(np.pad(x, (0, self.size - len(x))) for x in own))

    def value(self, points: Array) -> Array:
        outer, z, rest = np.split(points, self._ends, axis=1)
        unfolded, added, *_ = self._curves.unfold(outer, z)
        return np.asarray(self._inner.value(np.hstack([unfolded - self._shift, rest])) + added)

    def gradient(self, points: Array) -> tuple[Array, Array]:
        outer, z, rest = np.split(points, self._ends, axis=1)
        unfolded, added, given, b = self._curves.unfold(outer, z)
        values, slopes = self._inner.gradient(np.hstack([unfolded - self._shift, rest]))
        own, others = np.split(slopes, [unfolded.shape[1]], axis=1)
        return values + added, np.hstack(
            [self._curves.slopes(outer, unfolded, given, b, own), others]
        )

    def parameters(self, points: Array) -> Array:
        outer, z, rest = np.split(points, self._ends, axis=1)
        unfolded = self._curves.unfold(outer, z)[0] - self._shift
        return self._curves.with_sds(self._inner.parameters(np.hstack([unfolded, rest])), outer)


class _Outer(Density):
    """About the marginal posterior of the outer coordinates: the whole, at z = 0."""

    def __init__(self, curves: Standardising) -> None:
        self._curves, self._whole = curves, _Whole(curves, curves.base, 0.0)
        self.start, self.units, self.curved = curves.start, curves.units, curves.curved
        self.cost, self.guide = self._whole.cost, curves.base.guide
        if self._whole.kinks is not None:
            self.kinks = Kinks(*(x[: self.size] for x in self._whole.kinks))

    def _padded(self, points: Array) -> Array:
        return np.pad(points, ((0, 0), (0, self._curves.k)))

    def value(self, points: Array) -> Array:
        return self._whole.value(self._padded(points)) + self._curves.k * LOG_ROOT_TWO_PI

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self._whole.gradient(self._padded(points))
        return values + self._curves.k * LOG_ROOT_TWO_PI, gradients[:, : self.size]

    def parameters(self, points: Array) -> Array:
        return self._whole.parameters(self._padded(points))

    def locate(self, theta: Array) -> Array:
        return self._curves.locate(theta)[0]


class _DrawnCurves(Target):
    """Each proposal of the outer coordinates comes with a draw of z, as `inner`'s may do."""

    def __init__(self, curves: Standardising, inner: Target) -> None:
        super().__init__(_Outer(curves))
        self._curves, self._inner, structure = curves, inner, curves.base.structure
        self.ridge = [i - curves.k for i in inner.ridge]
        self.promising = inner.promising and curves.k < costs.LEADING
        if structure.is_normal_series:
            self.most_thinning = inner.most_thinning
        elif not structure.is_least_squares:  # noisy weights have a tail that pilots miss
            self.most_thinning = min(inner.most_thinning, self.most_thinning, 12)

    def _added(self, outer: Array, z: Array) -> tuple[Array, Array]:
        points, added, *_ = self._curves.unfold(outer, z)
        return points, added + np.square(z).sum(axis=1) / 2 + z.shape[1] * LOG_ROOT_TWO_PI

    def weigh(self, points: Array, rng: Random) -> tuple[Array, Array]:
        unfolded, added = self._added(points, rng.standard_normal((len(points), self._curves.k)))
        weights, theta = self._inner.weigh(unfolded, rng)
        return weights + added, self._curves.with_sds(theta, points)

    def strengthen(self) -> bool:
        return self._inner.strengthen()

    def reweigh(self, theta: Array) -> Array:
        return np.asarray(self._inner.reweigh(theta) + self._added(*self._curves.locate(theta))[1])


def smooth_plan(
    base: RegressionDensity,
    target: Callable[[], Target],
    joint: Callable[[Array], Density] | None,
) -> Independence:
    """`target` is of `base`, and `joint` adds its latent variables to it, about a point."""
    [point] = base.starts(np.random.default_rng(0))
    assert base.prior is not None
    if not base.prior.proper[np.setdiff1d(base.coordinates.places, base.structure.penalised)].all():
        base.degeneracy.recession(point)
    curves = Standardising(base, point)

    def fallback(frames: Sequence[Frame]) -> Hamiltonian:
        whole = _Whole(curves, base, 0.0) if joint is None else _Whole(curves, joint(point), point)
        centre, scales, outer = whole.start.copy(), whole.units / 2, len(curves.start)
        for middle, root in frames[:1]:
            centre[:outer], scales[:outer] = middle, np.linalg.norm(root, axis=1)
        lead = np.arange(outer + curves.k * (outer + curves.k <= costs.LEADING))
        cheap = whole.cost < costs.CHEAP_DRAW
        return Hamiltonian(whole, None, "unknown", [(centre, scales)], cheap, lead, patient=True)

    return Independence(_DrawnCurves(curves, target()), fallback)
