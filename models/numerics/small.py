"""Linear algebra on many tiny matrices at once, with the matrix axes first.

Entries are whole arrays, so the loops run over a matrix's few cells only.
"""

from typing import Any

import numpy as np

from triptych.models.numerics.arrays import Array

type Matrix = Any
"""Anything indexed as m[i][j]."""


def cholesky(matrix: Matrix, floor: float = 0.0) -> Matrix:
    """The lower factor. A positive `floor`, added to the pivots, lets it pass singular matrices."""
    size = len(matrix)
    factor = [[matrix[0][0] * 0] * size for _ in range(size)]
    for j in range(size):
        for i in range(j, size):
            left = matrix[i][j] - sum(factor[i][c] * factor[j][c] for c in range(j))
            factor[i][j] = (
                (abs(left) + floor if floor else left) ** 0.5 if i == j else left / factor[j][j]
            )
    return factor


def invert_lower(factor: Matrix) -> Matrix:
    size = len(factor)
    inverse = [[factor[0][0] * 0] * size for _ in range(size)]
    for i in range(size):
        inverse[i][i] = 1 / factor[i][i]
        for j in range(i):
            inverse[i][j] = -sum(factor[i][c] * inverse[c][j] for c in range(j, i)) * inverse[i][i]
    return inverse


def times(left: Array, right: Array) -> Array:
    """Matrix products over the two leading axes, broadcast over the others."""
    total: Array = left[:, 0, None] * right[0]
    for inner in range(1, len(right)):
        total += left[:, inner, None] * right[inner]
    return total


def apply(matrix: Array, vector: Array) -> Array:
    return times(matrix, vector[:, None])[:, 0]


def transposed(matrix: Array) -> Array:
    return np.swapaxes(matrix, 0, 1)
