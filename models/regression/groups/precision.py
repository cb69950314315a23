"""The conditional precision of standardised group effects, P = I + Λ'Z'WZΛ, in factored form.

The largest grouping's part of P is block diagonal, or for a series tridiagonal, so it is eliminated
first. That leaves a dense Cholesky factor of the other groupings alone.
The last axis of arrays is draws.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from triptych import limits
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.chains import Autoregression
from triptych.models.numerics.small import apply, times, transposed
from triptych.models.regression.groups.heads import Blocks, Chain, Head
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


def _cells(a: Grouping, b: Grouping, filled: bool) -> tuple[Array, Array, Array]:
    """The two groups of each cell, and each row's cell.

    Eliminating a series ties a group to every state of each series that it meets, so cells may have
    to be `filled` in along those.
    """
    if a.gaps is None or not filled:
        keys, codes = np.unique(a.codes * b.shape[1] + b.codes, return_inverse=True)
        return *np.divmod(keys, b.shape[1]), codes
    firsts, series = np.flatnonzero(np.isinf(a.gaps)), np.cumsum(np.isinf(a.gaps))[a.codes] - 1
    keys, pairs = np.unique(series * b.shape[1] + b.codes, return_inverse=True)
    met, groups = np.divmod(keys, b.shape[1])
    lengths = np.diff(firsts, append=len(a.gaps))[met]
    what = f"States of {a.unit}, times the groups of {b.unit!r} that their series meet"
    limits.at_most(lengths.sum(), limits.FILLED_CELLS, what, "Use fewer groups or shorter series.")
    shifts = np.cumsum(lengths) - lengths - firsts[met]
    states = np.arange(lengths.sum()) - shifts.repeat(lengths)
    return states, groups.repeat(lengths), a.codes + shifts[pairs]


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
            left, right, codes = np.arange(a.shape[1]), np.arange(a.shape[1]), a.codes
            if t != u:
                left, right, codes = _cells(a, b, filled=not t)
            rows, columns = np.broadcast_arrays(
                self._places(t, left)[:, None], self._places(u, right)
            )
            values = (a.design[:, None] * b.design).reshape(-1, len(codes))
            pairs = slots[t][:, None] * width + slots[u]
            products = indicators(codes, len(left), values, pairs, width**2)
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

    P = [P₁₁ P₁₂]    L = [C   0]    with CC' = P₁₁, F = C⁻¹P₁₂,
        [P₂₁ P₂₂]        [F'  D]    and DD' = P₂₂ − F'F, the Schur complement.

    C is kept as `_head`, F as `_coupling`, and D⁻¹ as `_tail`. Groupings that are `series` have
    their own precision in the place of I.
    """

    def __init__(
        self,
        pattern: Pattern,
        Lambda: Sequence[Array],
        W: Array,
        series: Mapping[int, Autoregression],
    ) -> None:
        self.pattern, self.W, draws = pattern, W, W.shape[-1]
        self.ZtWZ = {pair: cells.entries(W) for pair, cells in pattern.cells.items()}
        blocks = {
            (t, u): times(transposed(Lambda[t]), times(entries, Lambda[u]))
            for (t, u), entries in self.ZtWZ.items()
        }
        own = blocks.pop((0, 0))
        self._head: Head = Chain(own, series[0]) if 0 in series else Blocks(own, bool(pattern.flat))
        self.head_log_determinant = self._head.log_determinant
        self.log_determinant = self.head_log_determinant.copy()
        if not (tail := pattern.tail):
            return
        self._couplings = {
            u: self._head.solve_cells(blocks.pop((0, u)), pattern.cells[0, u].groups, False)
            for u in range(1, len(Lambda))
        }
        cells = [pattern.cells[0, u] for u in self._couplings]
        self._rows = np.concatenate([c.rows.ravel() for c in cells])
        self._columns = np.concatenate([c.columns.ravel() for c in cells]) - pattern.head
        self._coupling = self._as_matrix(self._couplings)
        product = (self._coupling.T.tocsr() @ self._coupling).tocoo()
        schur = np.zeros((draws, tail, tail))
        schur.reshape(-1, tail)[product.row, product.col % tail] = -product.data
        schur[:, np.arange(tail), np.arange(tail)] += 1
        for t, prior in (pair for pair in series.items() if pair[0]):
            (diagonal, left), places = prior.bands, np.r_[pattern.starts[t] : pattern.starts[t + 1]]
            places -= pattern.head
            schur[:, places, places] += diagonal.T - 1
            schur[:, places[1:], places[:-1]] += left[1:].T
            schur[:, places[:-1], places[1:]] += left[1:].T
        for (t, u), block in blocks.items():
            rows, columns = (
                x - pattern.head for x in (pattern.cells[t, u].rows, pattern.cells[t, u].columns)
            )
            schur[:, rows, columns] += np.moveaxis(block, -1, 0)
            if t != u:
                schur[:, columns, rows] += np.moveaxis(block, -1, 0)
        self._tail = inverse_factors(schur)
        self.log_determinant -= 2 * np.log(np.diagonal(self._tail, axis1=1, axis2=2)).sum(axis=1)

    def _as_matrix(self, couplings: Mapping[int, Array]) -> sparse.csr_array:
        """From head to tail, with a diagonal block for each draw."""
        pattern, each = self.pattern, np.arange(draws := self.W.shape[-1])
        values = np.concatenate([own.ravel() for own in couplings.values()])
        rows, columns = (
            self._rows[:, None] + each * pattern.head,
            self._columns[:, None] + each * pattern.tail,
        )
        shape = draws * pattern.head, draws * pattern.tail
        return sparse.csr_array((values, (rows.ravel(), columns.ravel())), shape)

    @property
    def indefinite(self) -> Array:
        """By group of the head and by draw, where P has no factor."""
        head = self._head.indefinite
        return np.asarray(head | (~np.isfinite(self.log_determinant) & ~head.any(axis=0)))

    def _by_draw(self, matrix: Any, vector: Array) -> Array:
        """Each draw's matrix times its column, or one draw's times many."""
        if len(self._tail) == 1:
            return np.asarray((matrix[0] if matrix.ndim == 3 else matrix) @ vector)
        product = matrix @ (vector.T[:, :, None] if matrix.ndim == 3 else vector.T.ravel())
        return np.asarray(product).reshape(len(self._tail), -1).T

    def forward(self, vector: Array) -> Array:
        """L⁻¹ vector."""
        head, tail = np.split(vector, [self.pattern.head])
        head = self._head.solve(head, False)
        if self.pattern.tail:
            tail = self._by_draw(self._tail, tail - self._by_draw(self._coupling.T, head))
        return np.concatenate([head, tail])

    def backsolve(self, noise: Array) -> Array:
        """L⁻ᵀ noise, which has covariance P⁻¹ if the noise is standard."""
        head, tail = np.split(noise, [self.pattern.head])
        if self.pattern.tail:
            tail = self._by_draw(self._tail.transpose(0, 2, 1), tail)
            head = head - self._by_draw(self._coupling, tail)
        return np.concatenate([self._head.solve(head, True), tail])

    def solve(self, vector: Array) -> Array:
        return self.backsolve(self.forward(vector))

    def following(self, tail: Array) -> Array:
        """Moves of the tail, with those of the head's modes, −P₁₁⁻¹P₁₂ times them, on top."""
        head = self._head.solve(-self._by_draw(self._coupling, tail), True)
        return np.concatenate([head, tail])

    @cached_property
    def _regressions(self) -> tuple[dict[int, Array], sparse.csr_array]:
        """G = P₁₁⁻¹P₁₂, by cell and as a matrix."""
        cells = self.pattern.cells
        G = {
            u: self._head.solve_cells(F, cells[0, u].groups, True)
            for u, F in self._couplings.items()
        }
        return G, self._as_matrix(G)

    def variances(self, slopes: sparse.csr_array) -> Array:
        """a'P⁻¹a = a₁'P₁₁⁻¹a₁ + |D⁻¹(a₂ − G'a₁)|² for each sparse row a, for one draw."""
        found = self._head.variances(head := slopes[:, : self.pattern.head])
        if self.pattern.tail:
            tail = slopes[:, self.pattern.head :] - head @ self._regressions[1]
            for rows in slices(len(found), 2**20 / self.pattern.tail):
                found[rows] += np.square(tail[rows] @ self._tail_columns).sum(axis=1)
        return found

    @cached_property
    def _tail_columns(self) -> Array:
        return np.ascontiguousarray(self._tail[0].T)

    @cached_property
    def covariances(self) -> dict[tuple[int, int], Array]:
        """P⁻¹ in the pattern's cells, by Takahashi's recursion.

        With S = (DD')⁻¹ its blocks are S for the tail, −GS across, and P₁₁⁻¹ + GSG'.
        """
        pattern, found = self.pattern, {(0, 0): self._head.covariances.copy()}
        if pattern.tail:
            (G, matrix), draws = self._regressions, len(self._tail)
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
                solved[chosen] = (matrix[rows] @ stacked)[
                    places[chosen] - rows.start, columns[chosen]
                ]
            for u, blocks in G.items():
                own, solved = np.split(solved, [blocks.size // draws])
                found[0, u], groups = -own.reshape(blocks.shape), pattern.cells[0, u].groups
                order = np.argsort(groups, kind="stable")
                firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
                products = times(found[0, u], transposed(blocks))[:, :, order]
                found[0, 0][:, :, groups[order[firsts]]] -= np.add.reduceat(
                    products, firsts, axis=2
                )
            for (t, u), cells in pattern.cells.items():
                if t:
                    own = tail[:, cells.rows - pattern.head, cells.columns - pattern.head]
                    found[t, u] = np.moveaxis(own, 0, -1)
        return found
