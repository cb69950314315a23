"""Linear algebra on many tiny matrices at once, with the matrix axes first.

Entries are whole arrays, so the loops run over a matrix's few cells only.
"""

from typing import Any

import numpy as np

from triptych.models.numerics.arrays import Array

type Matrix = Any
"""Anything indexed as m[i][j]."""


def _zeros(like: Matrix) -> Matrix:
    zero = like[0][0] * 0 if len(like) > 1 else None  # the only cell is about to be filled
    return [[zero] * len(like) for _ in like]


def dot(left: Any, right: Any) -> Array:
    """Of two sequences of arrays, as far as the shorter goes."""
    total: Array = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=False):
        total += a * b
    return total


def cholesky(matrix: Matrix, floor: float = 0.0) -> Matrix:
    """The lower factor. A positive `floor`, added to the pivots, lets it pass singular matrices."""
    size = len(matrix)
    factor = _zeros(matrix)
    for j in range(size):
        for i in range(j, size):
            left = matrix[i][j] - dot(factor[i][:j], factor[j]) if j else matrix[i][j]
            factor[i][j] = (
                (abs(left) + floor if floor else left) ** 0.5 if i == j else left / factor[j][j]
            )
    return factor


def invert_lower(factor: Matrix) -> Matrix:
    size = len(factor)
    inverse = _zeros(factor)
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
