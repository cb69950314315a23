"""The factor C of the largest grouping's part of the precision, P₁₁ = CC'.

Blocks by cell are shaped (k, k', cells, draws), and each cell is in one of its groups.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import sparse

from triptych.models.numerics.arrays import Array
from triptych.models.numerics.chains import Autoregression, Tridiagonal, recur
from triptych.models.numerics.small import apply, cholesky, invert_lower, times, transposed

type Head = Blocks | Chain


def as_matrix(blocks: Array) -> sparse.csr_array:
    """One draw's small matrices, such as W's for each row, as one that has diagonal blocks."""
    return sparse.block_array(
        [[sparse.diags_array(x[:, 0]) for x in row] for row in blocks]
    ).tocsr()


class Blocks:
    """Of independent groups, whose prior is `flat` or else standard."""

    def __init__(self, blocks: Array, flat: bool) -> None:
        k = len(blocks)
        factor = cholesky(blocks + np.eye(k)[:, :, None, None] * (not flat))
        self._inverse = np.array(invert_lower(factor))
        self.log_determinant = 2 * np.log([factor[i][i] for i in range(k)]).sum(axis=(0, 1))

    @property
    def indefinite(self) -> Array:
        """By group and draw."""
        return np.asarray(~np.isfinite(self._inverse).all(axis=(0, 1)))

    def solve(self, vector: Array, backward: bool) -> Array:
        """C⁻¹ or, `backward`, C⁻ᵀ times a vector."""
        matrix = transposed(self._inverse) if backward else self._inverse
        return apply(matrix, vector.reshape(*matrix.shape[1:3], -1)).reshape(vector.shape)

    def solve_cells(self, blocks: Array, groups: Array, backward: bool) -> Array:
        own = self._inverse[:, :, groups]
        return times(transposed(own) if backward else own, blocks)

    @property
    def covariances(self) -> Array:
        """Each group's block of P₁₁⁻¹."""
        return times(transposed(self._inverse), self._inverse)

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        return as_matrix(self._inverse)

    def variances(self, slopes: sparse.csr_array) -> Array:
        """a'P₁₁⁻¹a for each row a, for one draw."""
        return np.asarray((slopes @ self._matrix.T).power(2).sum(axis=1))


class Chain:
    """Of the states of autoregressive series. Cells must run along whole series."""

    def __init__(self, blocks: Array, prior: Autoregression) -> None:
        diagonal, left = prior.bands
        self._factor = Tridiagonal(diagonal + blocks[0, 0], np.broadcast_to(left, blocks.shape[2:]))
        self.log_determinant = self._factor.log_determinant

    @property
    def indefinite(self) -> Array:
        return np.broadcast_to(self._factor.failed, self._factor.D.shape)

    def solve(self, vector: Array, backward: bool) -> Array:
        return (self._factor.backward if backward else self._factor.forward)(vector)

    def solve_cells(self, blocks: Array, groups: Array, backward: bool) -> Array:
        solve = self._factor.backward if backward else self._factor.forward
        return np.array([[solve(x, groups) for x in blocks[0]]])

    @cached_property
    def covariances(self) -> Array:
        return self._factor.variances[None, None]

    @cached_property
    def _products(self) -> tuple[Array, Array, Array]:
        """Running counts of the zero and the negative factors, and sums of the others' logs."""
        f = self._factor.factors[:, 0]
        return np.cumsum(f == 0), np.cumsum(f < 0), np.cumsum(np.log(np.abs(f) + (f == 0)))

    def variances(self, slopes: sparse.csr_array) -> Array:
        """Σⱼ Σⱼⱼ (2aⱼsⱼ − aⱼ²), where sⱼ sums the earlier a, each carried on by the factors."""
        slopes = slopes.copy()
        slopes.sum_duplicates()
        a, states = slopes.data, slopes.indices
        rows = np.arange(slopes.shape[0]).repeat(np.diff(slopes.indptr))
        zeros, signs, logs = (np.diff(x[states], prepend=0) for x in self._products)
        joined = (zeros == 0) & (np.diff(rows, prepend=-1) == 0)
        carried = np.where(joined, (1 - 2 * (signs % 2)) * np.exp(np.minimum(logs, 0)), 0)
        s = recur(carried[:, None], a[:, None])[:, 0]
        each = self.covariances[0, 0, states, 0] * a * (2 * s - a)
        return np.bincount(rows, each, slopes.shape[0]).astype(float)
