"""Markov chains of normal variables, whose precision is tridiagonal. Arrays are (states, draws)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from triptych.models.numerics.arrays import Array


def recur(factors: Array, x: Array, backward: bool = False) -> Array:
    """yᵢ = xᵢ + fᵢ yᵢ₋₁; or `backward`, yᵢ = xᵢ + fᵢ₊₁ yᵢ₊₁. The first of the `factors` is zero.

    One column of factors serves all of x's. Draws are joined end to end, for one call of LAPACK.
    """
    if not x.size:
        return x
    bands = np.empty((factors.size, 2))
    bands[:-1, 1] = -factors.T.ravel()[1:]
    right = x if factors.shape[1] == 1 else x.T.reshape(-1, 1)
    sound = np.isfinite(x).all(axis=0)  # or one draw's NaN would run on into the next
    right = right if sound.all() else np.nan_to_num(right, nan=0, posinf=0, neginf=0)
    found = lapack.dtbtrs(bands.T, right, "L", "T" if backward else "N", "U")[0]
    found = found if factors.shape[1] == 1 else found.reshape(x.shape[::-1]).T
    return np.asarray(found if sound.all() else np.where(sound, found, np.nan))


def powers(rho: Array, gaps: Array) -> Array:
    """ρ to each gap, which is a whole number or infinite."""
    sizes = np.exp(gaps[:, None] * np.log(np.clip(np.abs(rho), 1e-300, 1 - 1e-16)))
    if (rho >= 0).all():
        return np.asarray(sizes)
    return np.where((np.nan_to_num(gaps, posinf=0) % 2 == 1)[:, None] & (rho < 0), -sizes, sizes)


class Autoregression(NamedTuple):
    """uᵢ = `factors`ᵢ uᵢ₋₁ + noise of these `variances`, so that every u has variance one."""

    factors: Array
    variances: Array

    @classmethod
    def of(cls, rho: Array, gaps: Array) -> Autoregression:
        """The gap before a series' first state is infinite."""
        factors = powers(rho, gaps)
        return cls(factors, (1 - factors) * (1 + factors))

    def whiten(self, u: Array) -> Array:
        return np.asarray((u - self.factors * np.roll(u, 1, axis=0)) / np.sqrt(self.variances))

    def colour(self, noise: Array) -> Array:
        return recur(self.factors, noise * np.sqrt(self.variances))

    def times(self, u: Array) -> Array:
        """Qu, for the precision Q."""
        scaled = self.whiten(u) / np.sqrt(self.variances)
        return np.asarray(scaled - np.roll(self.factors * scaled, -1, axis=0))

    @property
    def bands(self) -> tuple[Array, Array]:
        """Q's diagonal, and each row's entry to the left of that."""
        left = -self.factors / self.variances
        return 1 / self.variances - np.roll(left * self.factors, -1, axis=0), left

    @property
    def log_determinant(self) -> Array:
        return np.asarray(-np.log(self.variances).sum(axis=0))


class Tridiagonal:
    """P = CC' with C = (I − F) √D, where F has `factors` below its diagonal.

    Draws for which P is not definite have `failed`, and a log determinant of NaN.
    """

    def __init__(self, diagonal: Array, left: Array) -> None:
        self.failed = ~np.isfinite(diagonal + left).all(axis=0)
        while True:
            d, e = (np.where(self.failed[:, None], y, x.T) for x, y in ((diagonal, 1), (left, 0)))
            d, e, stopped = lapack.dpttrf(d.ravel(), e.ravel()[1:], True, True)
            if not stopped:
                break
            self.failed[(stopped - 1) // len(diagonal)] = True
        self.factors, self.D = (x.reshape(diagonal.shape[::-1]).T for x in (-np.append(0, e), d))
        self.log_determinant = np.where(self.failed, np.nan, np.log(self.D).sum(axis=0))

    def forward(self, x: Array, states: Array | slice = slice(None)) -> Array:
        """C⁻¹x; or of some `states`, which must be runs of whole series."""
        return np.asarray(recur(self.factors[states], x) / np.sqrt(self.D[states]))

    def backward(self, x: Array, states: Array | slice = slice(None)) -> Array:
        """C⁻ᵀx."""
        return recur(self.factors[states], x / np.sqrt(self.D[states]), backward=True)

    @property
    def variances(self) -> Array:
        """The diagonal of P⁻¹. Its other entries are Σᵢⱼ = Σⱼⱼ fᵢ₊₁ ⋯ fⱼ, for i < j."""
        return recur(self.factors**2, 1 / self.D, backward=True)
