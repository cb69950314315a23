"""Bounded parameters as unbounded coordinates."""

import numpy as np

from triptych.models.numerics.arrays import Array
from triptych.models.numerics.graphs import sigmoid, softplus


class Ranges:
    """Elementwise maps from the whole line to intervals and half-lines."""

    def __init__(self, lower: Array, upper: Array) -> None:
        below, above = np.isfinite(lower), np.isfinite(upper)
        self.bounds, self.curved = np.array([lower, upper]), below | above
        self._half, self._both = np.flatnonzero(below != above), np.flatnonzero(below & above)
        self._edge = np.where(below, lower, upper)[self._half]
        self._sign = np.where(below, 1.0, -1.0)[self._half]
        self._lower, self._width = lower[self._both], (upper - lower)[self._both]

    def constrain(self, u: Array) -> Array:
        v = u.copy()
        if len(self._half):
            v[:, self._half] = self._edge + self._sign * np.exp(u[:, self._half])
        if len(self._both):
            v[:, self._both] = self._lower + self._width * sigmoid(u[:, self._both])
        return v

    def unconstrain(self, v: Array) -> Array:
        u = v.copy()
        u[:, self._half] = np.log(self._sign * (v[:, self._half] - self._edge))
        share = (v[:, self._both] - self._lower) / self._width
        u[:, self._both] = np.log(share) - np.log1p(-share)
        return u

    def slopes(self, u: Array) -> tuple[Array, Array, Array]:
        """dv/du, then the first and second derivatives of log |dv/du|."""
        slope, growth, second = np.ones(u.shape), np.zeros(u.shape), np.zeros(u.shape)
        if len(self._half):
            slope[:, self._half], growth[:, self._half] = self._sign * np.exp(u[:, self._half]), 1
        if len(self._both):
            low, high = sigmoid(-u[:, self._both]), sigmoid(u[:, self._both])
            slope[:, self._both] = self._width * low * high
            growth[:, self._both], second[:, self._both] = low - high, -2 * low * high
        return slope, growth, second

    def log_jacobian(self, u: Array) -> Array:
        total = u[:, self._half].sum(axis=1)
        if len(self._both):
            own = u[:, self._both]
            total += (np.log(self._width) + own - 2 * softplus(own)).sum(axis=1)
        return np.asarray(total)

    def inside(self, v: Array, margin: Array) -> Array:
        """One point moved strictly inside, by `margin` from the edge of a half-line."""
        v = v.copy()
        gap = self._sign * (v[self._half] - self._edge)
        v[self._half] = self._edge + self._sign * np.where(gap > 0, gap, margin[self._half])
        share = np.clip((v[self._both] - self._lower) / self._width, 0.02, 0.98)
        v[self._both] = self._lower + self._width * share
        return v
