"""Predictors, which turn θ into the arguments of each row's density. η is built here alone.

Results have a row for each θ and a column for each row of data, or the reverse `by_row`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from triptych.models.numerics.arrays import Array

type Predictor = Constant | Linear


@dataclass(frozen=True)
class Constant:
    """A parameter that all rows share, such as a plain `sigma`."""

    place: int
    varies: ClassVar = False

    def __call__(self, theta: Array, rows: Any = None, by_row: bool = False) -> Array:
        return theta[:, self.place] if by_row else theta[:, self.place, None]

    @property
    def places(self) -> slice:
        return slice(self.place, self.place + 1)

    def columns(self, rows: Any, count: int) -> Array:
        return np.ones((1, count))

    def take(self, rows: Any) -> Constant:
        return self


class Lookup(NamedTuple):
    """A sparse column of Z: each row adds its value times the element of θ at its place."""

    places: Array
    values: Array

    def entries(self, theta: Array, rows: Any) -> list[tuple[Array, Array]]:
        return [(self.places[rows], self.values[rows])]


class Lookups(Protocol):
    def entries(self, theta: Array, rows: Any) -> list[tuple[Array, Array]]:
        """The places and values of some rows. Values may have a row for each θ."""


@dataclass(frozen=True, eq=False)
class Linear:
    """η = Xβ + Zb + offset. `matrix` is X', and β is θ at `places`. θ may be symbolic.

    Z joins last, by `with_lookups`.
    """

    matrix: Any
    """Sparse beside an absorbed factor."""
    places: Any
    offset: Array | None = None
    lookups: tuple[Lookups, ...] = ()
    varies: ClassVar = True

    def __call__(self, theta: Array, rows: Any = slice(None), by_row: bool = False) -> Array:
        matrix, beta = self.columns(rows, 0), theta[:, self.places]
        eta: Array = (matrix.T @ beta.T).T if by_row else beta @ matrix  # alike but in memory order
        if self.offset is not None:
            eta += self.offset[rows]
        for places, values in (x for own in self.lookups for x in own.entries(theta, rows)):
            eta += values * theta[:, places]
        return eta.T if by_row else eta

    def column_sums(self, weights: Any, factors: Array | float = 1.0) -> Any:
        """Of X's rows times their `factors`, by a sparse matrix that has a column for each."""
        if weights.shape[0] < 16:  # for so few, a dense product is quicker
            return (weights.toarray() * factors) @ self.matrix.T
        found = weights.multiply(factors).tocsr() @ self.matrix.T
        return found.toarray() if sparse.issparse(found) else found

    def sums(self, theta: Array, weights: Any) -> Array:
        """The same of η, with a column for each θ."""
        found = self.column_sums(weights) @ theta[:, self.places].T
        if self.offset is not None:
            found += (weights @ self.offset)[:, None]
        for places, values in (x for own in self.lookups for x in own.entries(theta, slice(None))):
            Z = sparse.csr_array(
                (values, places, np.arange(len(places) + 1)), (len(places), theta.shape[1])
            )
            found += weights @ Z @ theta.T
        return np.asarray(found)

    def columns(self, rows: Any, count: int) -> Any:
        """dη/dβ for `count` rows."""
        return (
            self.matrix if isinstance(rows, slice) and rows == slice(None) else self.matrix[:, rows]
        )

    def take(self, rows: Any) -> Linear:
        offset = None if self.offset is None else self.offset[rows]
        return Linear(self.columns(rows, 0), self.places, offset)

    def without_zeros(self) -> Linear:
        used = (self.matrix != 0).sum(axis=1) > 0
        return replace(self, matrix=self.matrix[used], places=np.r_[self.places][used])

    @property
    def dense(self) -> Linear:
        return replace(self, matrix=self.matrix.toarray()) if sparse.issparse(self.matrix) else self

    def minus(self, other: Linear) -> Linear:
        """The change from the same predictor of other rows, without what stays as it is."""
        offset = None if self.offset is None else self.offset - other.offset
        return Linear(self.matrix - other.matrix, self.places, offset).without_zeros()

    def plus(self, other: Linear) -> Linear:
        offset = None if self.offset is None else self.offset + other.offset
        both, places = [self.matrix, other.matrix], np.r_[self.places, other.places]
        matrix = sparse.vstack(both, "csc") if sparse.issparse(self.matrix) else np.vstack(both)
        return Linear(matrix, places, offset)


def with_lookups(
    predictors: Sequence[Predictor], lookups: Sequence[tuple[int, Lookups]]
) -> list[Predictor]:
    """The predictors, each with the columns of Z that are for its place among them."""
    return [
        replace(own, lookups=tuple(lookup for place, lookup in lookups if place == argument))
        if isinstance(own, Linear)
        else own
        for argument, own in enumerate(predictors)
    ]
