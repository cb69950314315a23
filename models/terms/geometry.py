"""The design's geometry in one small triangle, and a well-conditioned basis of its columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from triptych.models.numerics.arrays import Array
from triptych.runtime import in_threads, slices

_WELL_CONDITIONED = 1e-4  # the least eigenvalue of a correlation matrix that may be squared safely


class LeastSquares(NamedTuple):
    """The problem of minimising |target − triangle θ|², with each column's rounding error."""

    triangle: Array
    target: Array
    floors: Array


def scaled(matrix: sparse.csr_array, weights: Array) -> sparse.csr_array:
    """Each column times its weight."""
    values = matrix.data * weights[matrix.indices]
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def by_level(codes: Array, weights: Array) -> sparse.csr_array:
    """A row for each of `codes`, with its weight in that column."""
    places = codes.astype(np.int32), np.arange(len(codes) + 1, dtype=np.int32)
    return sparse.csr_array((weights, *places), (len(codes), codes.max() + 1))


def dependent_columns(matrix: Array, floors: Array) -> Array:
    """Flags for the columns that earlier ones determine, to within each column's floor."""
    rows, width = matrix.shape
    if rows >= width and (np.abs(np.diag(np.linalg.qr(matrix, mode="r"))) > floors).all():
        return np.zeros(width, dtype=bool)
    dependent = np.ones(width, dtype=bool)
    basis, rank = np.empty((min(rows, width), rows)), 0
    for j, column in enumerate(matrix.T):
        for _ in range(2):  # Gram–Schmidt twice is as accurate as Householder
            column = column - (basis[:rank] @ column) @ basis[:rank]
        if rank < len(basis) and (norm := np.linalg.norm(column)) > floors[j]:
            basis[rank], dependent[j] = column / norm, False
            rank += 1
    return dependent


@dataclass(frozen=True, eq=False)
class Geometry:
    """With X the design and z the working response, all means being weighted:

    `centred` holds X less its `means`, a row for each column. `triangle` and `target` are R
    in the QR of [X z]: mean((z − Xβ)²) = |target − triangle β|². Their first row is the means.
    """

    centred: Array
    means: Array
    triangle: Array
    target: Array
    well_conditioned: bool
    level_means: Any = None
    """What `within` took off X, sparse and with a row for each column."""

    @classmethod
    def of(cls, design: Array, working: Array, weights: Array) -> "Geometry":
        """Centres `design` in place."""
        shares = weights / weights.sum()
        means, middle = design @ shares, working @ shares
        constant = [j for j, x in enumerate(design) if (x[:50] == x[0]).all() and (x == x[0]).all()]
        means[constant] = design[constant, 0]
        design -= means[:, None]
        working = (working - middle) * (working != working[0]).any()
        blocks = slices(len(weights), max(4 * len(design), 2**16 // (len(design) + 1)))

        def block(rows: slice) -> Array:
            return np.vstack([design[:, rows], working[rows]]) * np.sqrt(shares[rows])  # type: ignore[no-any-return]

        gram: Any = sum(in_threads(lambda rows: (b := block(rows)) @ b.T, blocks, design.size))
        varying = np.flatnonzero(np.diag(gram) > 0)
        scales = np.sqrt(np.diag(gram)[varying])
        correlation = gram[np.ix_(varying, varying)] / np.outer(scales, scales)
        try:
            np.linalg.cholesky(correlation - _WELL_CONDITIONED * np.eye(len(varying)))
            triangle, well = np.zeros((len(varying), len(gram))), True
            triangle[:, varying] = np.linalg.cholesky(correlation).T * scales
        except np.linalg.LinAlgError:
            parts = in_threads(lambda rows: np.linalg.qr(block(rows).T, "r"), blocks, design.size)
            triangle, well = np.linalg.qr(np.vstack(list(parts)), "r"), False
        triangle = np.vstack([np.append(means, middle), triangle])
        return cls(design, means, triangle[:, :-1], triangle[:, -1], well)

    @classmethod
    def within(cls, design: Any, working: Array, weights: Array, codes: Array) -> "Geometry":
        """Of a sparse design, with each level's means taken off (Frisch and Waugh 1933).

        The columns that are mostly zero stay sparse: with S their means and n the weights by level,
        their products are X'WX − S'nS. No rows are kept.
        """
        shares = weights / weights.sum()
        totals, full = np.bincount(codes, shares), np.diff(design.indptr) > len(codes) / 4
        dense, thin = np.vstack([design[full].toarray(), working]), design[~full]
        squares = np.append(np.square(dense) @ shares, thin.power(2) @ shares)
        for x in dense:
            x -= (np.bincount(codes, x * shares) / totals)[codes]
        weighted, means = scaled(thin, shares), design @ by_level(codes, shares / totals[codes])
        across, S = weighted @ dense.T, means[~full]
        among = weighted @ thin.T - scaled(S, totals) @ S.T
        gram = np.block([[(dense * shares) @ dense.T, across.T], [across, among.toarray()]])
        order = np.argsort([*np.flatnonzero(full), len(full), *np.flatnonzero(~full)])
        gram, rounding = gram[np.ix_(order, order)], np.where(np.append(full, True), 1e-26, 1e-12)
        varying = np.flatnonzero(np.diag(gram) > rounding * squares[order])
        scales = np.sqrt(np.diag(gram)[varying])
        values, vectors = np.linalg.eigh(gram[np.ix_(varying, varying)] / np.outer(scales, scales))
        kept = values > 1e-12
        triangle = np.zeros((1 + kept.sum(), len(gram)))
        triangle[1:, varying] = np.sqrt(values[kept, None]) * vectors.T[kept] * scales
        return cls(
            np.zeros((len(full), 0)),
            triangle[0, :-1],
            triangle[:, :-1],
            triangle[:, -1],
            False,
            means,
        )

    @cached_property
    def sds(self) -> Array:
        """Each column's standard deviation."""
        return np.asarray(np.linalg.norm(self.triangle[1:], axis=0))

    @cached_property
    def floors(self) -> Array:
        """How little of a column is rounding error."""
        return np.asarray(1e-10 * self.sds + 1e-14 * np.abs(self.means))

    @property
    def working_sd(self) -> float:
        return float(np.linalg.norm(self.target[1:]))

    @property
    def rounding(self) -> float:
        """The residual that rounding alone would leave."""
        return 1e-12 * self.working_sd + 1e-15 * abs(float(self.target[0]))

    def residual(self, fixed: Array) -> tuple[int, float]:
        """The rank and root mean square residual, with the coefficients that are not NaN fixed."""
        free = np.isnan(fixed)
        columns, target = (
            self.triangle[:, free],
            self.target - self.triangle[:, ~free] @ fixed[~free],
        )
        columns = columns[:, ~dependent_columns(columns, self.floors[free])]
        triangle = np.linalg.qr(np.column_stack([columns, target]), "r")
        left = float(np.linalg.norm(triangle[(rank := columns.shape[1]) :, -1]))
        # Nearly collinear columns can fit exactly, but for the rounding of huge terms that cancel.
        beta = np.linalg.solve(triangle[:rank, :rank], triangle[:rank, -1])
        return rank, left if left > 1e-15 * np.abs(beta) @ np.linalg.norm(columns, axis=0) else 0.0

    @cached_property
    def conditioned(self) -> tuple[Array, Array]:
        """Z and M with Xβ = Z'Mβ, where Z's rows are far from collinear. Z's first row is ones.

        Second derivatives square the design's condition number, so they are summed over Z.
        """
        if self.well_conditioned:
            ones = np.flatnonzero(self.sds == 0)[:1]
            if len(ones) and ones[0] == 0:  # the intercept's row, all zeros now, is free to use
                self.centred[0] = 1.0
                return self.centred, np.vstack([self.means, np.eye(len(self.means))[1:]])
            rows, mapping = self.centred, np.eye(len(self.means))
        else:
            free = ~dependent_columns(self.triangle[1:], self.floors)
            basis, triangle = np.linalg.qr(self.triangle[1:, free])
            rows = linalg.solve_triangular(triangle, self.centred[free], trans="T")
            mapping = basis.T @ self.triangle[1:]
        ones = np.ones((1, self.centred.shape[1]))
        return np.vstack([ones, rows]), np.vstack([self.means, mapping])
