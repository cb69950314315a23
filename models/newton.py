"""Newton's method, judged by the Newton decrement rather than by an optimiser's own verdict."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from triptych import costs
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Density, Kinks


@dataclass(frozen=True, eq=False)
class Optimum:
    """Where a search ended. `decrement` is the squared distance still to go, in standard errors."""

    point: Array
    value: float
    hessian: Array
    decrement: float

    @property
    def converged(self) -> bool:
        return self.decrement < 1e-6


def solve(hessian: Array, gradient: Array, units: Array) -> Array:
    """H⁻¹g, with H's eigenvalues made positive where the density is not concave."""
    if not len(gradient):
        return gradient
    scales = 1 / np.sqrt(np.abs(np.diag(hessian)) + 1e-13 / units**2)
    scaled = hessian * scales * scales[:, None]
    factor, failed = linalg.lapack.dpotrf(scaled)
    if not failed and np.diag(factor).min() > 1e-7:
        return np.asarray(scales * linalg.lapack.dpotrs(factor, gradient * scales)[0])
    values, vectors = np.linalg.eigh(scaled)
    along = vectors.T @ (gradient * scales) / np.maximum(np.abs(values), 1e-13)
    return np.asarray(scales * (vectors @ along))


def _kinked_step(
    hessian: Array, gradient: Array, point: Array, kinks: Kinks, units: Array
) -> Array:
    """The maximum of the quadratic model less the kinks, by an active set (Lee et al. 2007)."""
    at, kinked = point - kinks.at, kinks.slope > 0
    x, signs = at.copy(), np.sign(at)
    for _ in range(50 + 10 * len(x)):
        slope = gradient - hessian @ (x - at)
        free = ~kinked | (signs != 0)
        step = np.zeros(len(x))
        step[free] = solve(
            hessian[np.ix_(free, free)], (slope - kinks.slope * signs)[free], units[free]
        )
        crossing = kinked & (step * signs < 0) & (np.abs(step) >= np.abs(x))
        if crossing.any():  # go as far as the first kink, and stay on it
            shares = np.where(crossing, -x / step, np.inf)
            x += shares.min() * step
            x[shares == shares.min()] = signs[shares == shares.min()] = 0
            continue
        x += step
        slope -= hessian @ step
        leaving = ~free & (np.abs(slope) > kinks.slope * (1 + 1e-10))
        if not leaving.any():
            break
        signs[leaving] = np.sign(slope[leaving])
    return np.asarray(x - at)


def _step(density: Density, point: Array, gradient: Array, hessian: Array) -> tuple[Array, float]:
    # On a log scale the curvature can vanish; this keeps such steps to about four units.
    damped = hessian + np.diag(density.curved * np.abs(gradient) / 4)
    if (kinks := density.kinks) is None:
        step = solve(damped, gradient, density.units)
        return step, float(abs(gradient @ step))
    step = _kinked_step(damped, gradient, point, kinks, density.units)
    change = np.abs(point + step - kinks.at) - np.abs(point - kinks.at)
    return step, float(abs(gradient @ step - kinks.slope @ change))


def _moved(density: Density, point: Array, step: Array) -> Array:
    """point + step, landing exactly on a kink where the step ends there."""
    if (kinks := density.kinks) is None:
        return np.asarray(point + step)
    return np.where(step == kinks.at - point, kinks.at, point + step)


def _length(density: Density, point: Array, value: float, step: Array, stretch: bool) -> float:
    """A multiple of the step that rises, or zero. With `stretch` it may be several steps."""
    tried, noise = 0, 1e-13 * abs(value) + density.error
    while tried < 50:  # a cheap density takes several halvings in one call
        count = 7 if tried and density.cost < costs.CHEAP_DRAW and not density.error else 1
        lengths = 0.5 ** np.arange(tried, tried := tried + count)
        values = density.value(point + lengths[:, None] * step)
        if (rises := np.isfinite(values) & (values > value - noise)).any():
            length, reached = float(lengths[rises][0]), values[rises][0]
            break
    else:
        return 0.0
    while stretch and 1 <= length < 4:
        [further] = density.value((point + 2 * length * step)[None])
        if not (np.isfinite(further) and further > reached + noise):
            break
        length, reached = 2 * length, further
    return length


def maximise(
    density: Density, start: Array, tolerance: float | None = None, steps: int = 200
) -> Optimum:
    """Climb until the decrement is under `tolerance`, by default as far as rounding allows."""
    point, previous = start, np.inf
    value, gradient, hessian = density.curvature(point)
    decrement, stalls = np.inf, 0
    for _ in range(steps):
        if not (np.isfinite(value) and np.isfinite(gradient).all() and np.isfinite(hessian).all()):
            return Optimum(point, value if np.isfinite(value) else -np.inf, hessian, np.inf)
        step, decrement = _step(density, point, gradient, hessian)
        # Newton's method closes in quadratically. Anything slower is rounding or a plateau.
        slow = decrement > 0.05 * previous
        if density.doubtful and decrement < 1e-3:  # no step could be told from the density's error
            return Optimum(point, value, hessian, 0.0)
        rounding = 1e-10 if density.error else (1e-11 * np.clip(abs(value), 1, 3e6)) ** 2
        if decrement < (tolerance or rounding) or (
            slow and decrement < (1e-8 if density.error else 1e-10)
        ):
            return Optimum(_moved(density, point, step * (not slow)), value, hessian, decrement)
        previous = decrement
        if decrement < 1 and not slow:  # the full step is all but sure to maximise
            ahead = density.curvature(trial := _moved(density, point, step))
            if ahead[0] > value - 1e-12 * abs(value) - 1e-9 - density.error:
                point, (value, gradient, hessian) = trial, ahead
                continue
        length = _length(density, point, value, step, stretch=slow and density.kinks is None)
        # A search that is only a guide gives up on a density that is too rough for Newton.
        stalls = (stalls + 1) * (length < 0.02 and (tolerance or 0) >= 1e-2)
        if length < 1e-12 or (length < 1 and decrement < 1e-9) or stalls > 1:
            break
        point = _moved(density, point, length * step)
        value, gradient, hessian = density.curvature(point)
    return Optimum(point, value, hessian, decrement)


def covariance_root(hessian: Array, units: Array, widest: float = 1e3) -> Array:
    """R with RR' = H⁻¹, no direction being wider than `widest` units."""
    if not hessian.size:
        return hessian
    bounded = hessian + np.diag(1 / (widest * units) ** 2)
    scales = 1 / np.sqrt(np.abs(np.diag(bounded)))
    scaled = bounded * scales * scales[:, None]
    factor, failed = linalg.lapack.dpotrf(scaled)
    if not failed:
        return np.asarray(scales[:, None] * linalg.lapack.dtrtri(factor)[0])
    values, vectors = np.linalg.eigh(scaled)
    return np.asarray(scales[:, None] * vectors / np.sqrt(np.maximum(np.abs(values), 1e-8)))


class Restricted(Density):
    """A density on the flat subspace origin + basis @ point."""

    def __init__(self, density: Density, origin: Array, basis: Array) -> None:
        self._density, self._origin, self._basis, self.cost = density, origin, basis, density.cost
        self.start = np.zeros(basis.shape[1])
        self.units = 1 / np.linalg.norm(basis / density.units[:, None], axis=0)
        self.curved = basis[density.curved].any(axis=0)

    def parameters(self, points: Array) -> Array:
        """The whole density's points."""
        return np.asarray(self._origin + points @ self._basis.T)

    def value(self, points: Array) -> Array:
        return self._density.value(self.parameters(points))

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self._density.gradient(self.parameters(points))
        return values, gradients @ self._basis

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        value, gradient, hessian = self._density.curvature(self.parameters(point))
        self.error = self._density.error
        return value, gradient @ self._basis, self._basis.T @ hessian @ self._basis
