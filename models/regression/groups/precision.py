"""The conditional precision of standardised group effects, P = I + Λ'Z'WZΛ, in factored form.

The largest grouping's part of P is block diagonal, so it is eliminated group by group. That
leaves a dense Cholesky factor of the other groupings alone. The last axis of arrays is draws.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from triptych import limits
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.small import apply, cholesky, invert_lower, times, transposed
from triptych.models.terms.grouping import Grouping
from triptych.runtime import slices


@dataclass(frozen=True, eq=False)
class Cells:
    """The pairs of groups, from two groupings, that share rows."""

    groups: Array
    """The first grouping's group in each cell."""
    rows: Array
    columns: Array
    """The places in P of each cell's entries, shaped (k, k', cells)."""
    codes: Array
    """Each row's cell."""
    products: sparse.csr_array
    """From W to the cells' entries of Z'WZ."""

    def entries(self, W: Array) -> Array:
        return np.asarray(self.products @ W.reshape(-1, W.shape[-1])).reshape(*self.rows.shape, -1)


def indicators(
    codes: Array, count: int, values: Array, slots: Array, width: int
) -> sparse.csr_array:
    """Sums by code, a block of `count` for each row of `values`, of its slot among `width`."""
    rows = np.arange(len(values))[:, None] * count + codes
    columns = slots.reshape(-1, 1) * len(codes) + np.arange(len(codes))
    shape = (len(values) * count, width * len(codes))
    return sparse.csr_array((values.ravel(), (rows.ravel(), columns.ravel())), shape)


def as_matrix(blocks: Array) -> sparse.csr_array:
    """One draw's small matrices, such as W's for each row, as one that has diagonal blocks."""
    return sparse.block_array(
        [[sparse.diags_array(x[:, 0]) for x in row] for row in blocks]
    ).tocsr()


class Pattern:
    """Where P is not zero. The largest grouping should come first.

    If that is `flat`, as a factor's levels are, it has no prior and so no share in P's identity.
    """

    def __init__(self, groupings: Sequence[Grouping], flat: bool = False) -> None:
        self.groupings, self.shapes = groupings, [grouping.shape for grouping in groupings]
        self.starts = np.cumsum([0, *(k * count for k, count in self.shapes)])
        self.head, self.tail = int(self.starts[1]), int(self.starts[-1] - self.starts[1])
        self.flat = self.head * flat
        """How many of the first effects have no prior."""
        remedy = "Only one grouping can be larger; merge or drop groups of the others."
        limits.at_most(
            self.tail, limits.CROSSED_EFFECTS, "Effects outside the largest grouping", remedy
        )
        self.moved = sorted({argument for g in groupings for argument in g.arguments})
        """The arguments of the density that effects act on."""
        self.slots = slots = [np.searchsorted(self.moved, g.arguments) for g in groupings]
        width = len(self.moved)
        self.Zt = sparse.vstack(
            [
                indicators(g.codes, g.shape[1], g.design, own, width)
                for g, own in zip(groupings, slots, strict=True)
            ]
        ).tocsr()
        self.Z = self.Zt.T.tocsr()
        self.cells: dict[tuple[int, int], Cells] = {}
        for t, u in combinations_with_replacement(range(len(groupings)), 2):
            a, b = groupings[t], groupings[u]
            keys, codes = np.arange(a.shape[1]) * (a.shape[1] + 1), a.codes
            if t != u:
                keys, codes = np.unique(a.codes * b.shape[1] + b.codes, return_inverse=True)
            left, right = np.divmod(keys, b.shape[1])
            rows, columns = np.broadcast_arrays(
                self._places(t, left)[:, None], self._places(u, right)
            )
            values = (a.design[:, None] * b.design).reshape(-1, len(codes))
            pairs = slots[t][:, None] * width + slots[u]
            products = indicators(codes, len(keys), values, pairs, width**2)
            self.cells[t, u] = Cells(left, rows, columns, codes, products)

    def spread(self, b: Array) -> Array:
        """Zb."""
        return np.asarray(self.Z @ b).reshape(len(self.moved), -1, b.shape[1])

    def gather(self, rows: Array) -> Array:
        """Z'x."""
        return np.asarray(self.Zt @ rows.reshape(-1, rows.shape[-1]))

    def repeated(self, matrices: Sequence[Array]) -> sparse.csr_array:
        """What `times` does for one draw, as a matrix."""
        pairs = zip(matrices, self.shapes, strict=True)
        blocks = [sparse.kron(x[:, :, 0, 0], sparse.eye_array(count)) for x, (_, count) in pairs]
        return sparse.csr_array(sparse.block_diag(blocks))

    def _places(self, t: int, groups: Array) -> Array:
        k, count = self.shapes[t]
        return np.asarray(self.starts[t] + np.arange(k)[:, None] * count + groups)

    def split(self, vector: Array) -> list[Array]:
        """(effects, draws) as a (k, groups, draws) array for each grouping."""
        parts = np.split(vector, self.starts[1:-1])
        return [part.reshape(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]

    def times(self, matrices: Sequence[Array], vector: Array) -> Array:
        """Each group's effects times its grouping's (k, k, 1, draws) matrix."""
        parts = map(apply, matrices, self.split(vector))
        return np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])


def inverse_factors(matrices: Array) -> Array:
    """The inverse Cholesky factor of each matrix; NaN where there is none."""
    matrices[~np.isfinite(matrices).all(axis=(1, 2))] = np.eye(matrices.shape[1])
    if matrices.shape[1] <= 24:
        try:
            return np.linalg.inv(np.linalg.cholesky(matrices))
        except np.linalg.LinAlgError:
            pass
    for matrix in matrices:
        factor, failed = lapack.dpotrf(matrix.T, overwrite_a=True)
        matrix[:] = np.nan if failed else lapack.dtrtri(factor, overwrite_c=True)[0].T
    return matrices


class Precision:
    """P = LL', by blocks. The head is the largest grouping, and the tail all the others.

    P = [P₁₁ P₁₂]    L = [C   0]    with CC' = P₁₁ for each group, F = C⁻¹P₁₂,
        [P₂₁ P₂₂]        [F'  D]    and DD' = P₂₂ − F'F, the Schur complement.

    C⁻¹ is kept as `_head`, F as `_coupling`, and D⁻¹ as `_tail`.
    """

    def __init__(self, pattern: Pattern, Lambda: Sequence[Array], W: Array) -> None:
        self.pattern, draws = pattern, W.shape[-1]
        self.ZtWZ = {pair: cells.entries(W) for pair, cells in pattern.cells.items()}
        blocks = {
            (t, u): times(transposed(Lambda[t]), times(entries, Lambda[u]))
            for (t, u), entries in self.ZtWZ.items()
        }
        k = len(Lambda[0])
        factor = cholesky(blocks.pop((0, 0)) + np.eye(k)[:, :, None, None] * (not pattern.flat))
        self._head = np.array(invert_lower(factor))
        self.head_log_determinant = 2 * np.log([factor[i][i] for i in range(k)]).sum(axis=(0, 1))
        self.log_determinant = self.head_log_determinant.copy()
        if not (tail := pattern.tail):
            return
        self._couplings = {
            u: times(self._head[:, :, pattern.cells[0, u].groups], blocks.pop((0, u)))
            for u in range(1, len(Lambda))
        }
        cells, each = [pattern.cells[0, u] for u in self._couplings], np.arange(draws)
        self._rows = np.concatenate([c.rows.ravel() for c in cells])
        self._columns = np.concatenate([c.columns.ravel() for c in cells]) - pattern.head
        values = np.concatenate([f.ravel() for f in self._couplings.values()])
        places = (self._rows[:, None] + each * pattern.head, self._columns[:, None] + each * tail)
        self._coupling = sparse.csr_array(
            (values, (places[0].ravel(), places[1].ravel())), (draws * pattern.head, draws * tail)
        )
        product = (self._coupling.T.tocsr() @ self._coupling).tocoo()
        schur = np.zeros((draws, tail, tail))
        schur.reshape(-1, tail)[product.row, product.col % tail] = -product.data
        schur[:, np.arange(tail), np.arange(tail)] += 1
        for (t, u), block in blocks.items():
            rows, columns = (
                x - pattern.head for x in (pattern.cells[t, u].rows, pattern.cells[t, u].columns)
            )
            schur[:, rows, columns] += np.moveaxis(block, -1, 0)
            if t != u:
                schur[:, columns, rows] += np.moveaxis(block, -1, 0)
        self._tail = inverse_factors(schur)
        self.log_determinant -= 2 * np.log(np.diagonal(self._tail, axis1=1, axis2=2)).sum(axis=1)

    @property
    def indefinite(self) -> Array:
        """By group of the head and by draw, where P has no factor."""
        head = ~np.isfinite(self._head).all(axis=(0, 1))
        return np.asarray(head | (~np.isfinite(self.log_determinant) & ~head.any(axis=0)))

    def _by_head(self, matrix: Array, vector: Array) -> Array:
        return apply(matrix, vector.reshape(*matrix.shape[1:3], -1)).reshape(vector.shape)

    def _by_draw(self, matrix: Any, vector: Array) -> Array:
        """Each draw's matrix times its column, or one draw's times many."""
        if len(self._tail) == 1:
            return np.asarray((matrix[0] if matrix.ndim == 3 else matrix) @ vector)
        product = matrix @ (vector.T[:, :, None] if matrix.ndim == 3 else vector.T.ravel())
        return np.asarray(product).reshape(len(self._tail), -1).T

    def forward(self, vector: Array) -> Array:
        """L⁻¹ vector."""
        head, tail = np.split(vector, [self.pattern.head])
        head = self._by_head(self._head, head)
        if self.pattern.tail:
            tail = self._by_draw(self._tail, tail - self._by_draw(self._coupling.T, head))
        return np.concatenate([head, tail])

    def backsolve(self, noise: Array) -> Array:
        """L⁻ᵀ noise, which has covariance P⁻¹ if the noise is standard."""
        head, tail = np.split(noise, [self.pattern.head])
        if self.pattern.tail:
            tail = self._by_draw(self._tail.transpose(0, 2, 1), tail)
            head = head - self._by_draw(self._coupling, tail)
        return np.concatenate([self._by_head(transposed(self._head), head), tail])

    def solve(self, vector: Array) -> Array:
        return self.backsolve(self.forward(vector))

    def following(self, tail: Array) -> Array:
        """Moves of the tail, with those of the head's modes, −P₁₁⁻¹P₁₂ times them, on top."""
        head = self._by_head(transposed(self._head), -self._by_draw(self._coupling, tail))
        return np.concatenate([head, tail])

    def variances(self, slopes: sparse.csr_array) -> Array:
        """a'P⁻¹a = |L⁻¹a|² for each row a of a sparse matrix, for one draw."""
        head = slopes[:, : self.pattern.head] @ self._by_group.T
        found = np.asarray((head * head).sum(axis=1))
        if self.pattern.tail:
            tail = slopes[:, self.pattern.head :] - head @ self._coupling
            for rows in slices(len(found), 2**20 / self.pattern.tail):
                found[rows] += np.square(tail[rows] @ self._tail_columns).sum(axis=1)
        return found

    @cached_property
    def _by_group(self) -> sparse.csr_array:
        return as_matrix(self._head)

    @cached_property
    def _tail_columns(self) -> Array:
        return np.ascontiguousarray(self._tail[0].T)

    @cached_property
    def covariances(self) -> dict[tuple[int, int], Array]:
        """P⁻¹ in the pattern's cells, by Takahashi's recursion.

        With S = (DD')⁻¹ its blocks are S for the tail, −C⁻ᵀFS across, and C⁻ᵀ(I + FSF')C⁻¹.
        """
        pattern, k, found = self.pattern, len(self._head), {}
        inner = np.eye(k)[:, :, None, None] * np.ones(self._head.shape)
        if pattern.tail:
            draws = len(self._tail)
            if draws == 1:
                upper = lapack.dlauum(self._tail[0].T)[0]
                tail = (upper + np.triu(upper, 1).T)[None]
            else:
                tail = self._tail.transpose(0, 2, 1) @ self._tail
            places, columns = np.broadcast_arrays(
                self._rows[:, None] + pattern.head * np.arange(draws), self._columns[:, None]
            )
            solved, stacked = np.empty(places.shape), tail.reshape(-1, pattern.tail)
            for rows in slices(draws * pattern.head, 2**21 / pattern.tail):
                chosen = (places >= rows.start) & (places < rows.stop)
                solved[chosen] = (self._coupling[rows] @ stacked)[
                    places[chosen] - rows.start, columns[chosen]
                ]
            for u, coupling in self._couplings.items():
                own, solved = np.split(solved, [coupling.size // draws])
                own, groups = own.reshape(coupling.shape), pattern.cells[0, u].groups
                found[0, u] = -times(transposed(self._head[:, :, groups]), own)
                firsts = np.flatnonzero(np.diff(groups, prepend=-1))
                sums = np.add.reduceat(times(own, transposed(coupling)), firsts, axis=2)
                inner[:, :, groups[firsts]] += sums
            for (t, u), cells in pattern.cells.items():
                if t:
                    own = tail[:, cells.rows - pattern.head, cells.columns - pattern.head]
                    found[t, u] = np.moveaxis(own, 0, -1)
        found[0, 0] = times(transposed(self._head), times(inner, self._head))
        return found
