"""A regression's log likelihood and its derivatives, summed over rows in cache-sized blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement

import numpy as np
from scipy import linalg

from triptych.models.families.row_density import Piece, cases
from triptych.models.numerics.arrays import Array
from triptych.models.regression.repeats import distinct, merged
from triptych.models.regression.response import Response
from triptych.models.regression.structure import Structure
from triptych.models.terms.predictor import Constant, Linear, Predictor
from triptych.runtime import in_threads, slices

_BLOCK, _ROWS = 2**15, 2**13


@dataclass(frozen=True, eq=False)
class _Sum:
    """One piece of the density over some rows, with a predictor for each argument that it reads."""

    piece: Piece
    rows: Response
    predictors: Sequence[Predictor | None]

    def evaluate(self, gamma: Array, rows: slice, order: int) -> list[Array]:
        """With ℓ a row's density and η its arguments: Σ wℓ, Σ w X ∂ℓ/∂η, −Σ w X ∂²ℓ/∂η∂η X'."""
        used = {a: predictor for a, predictor in enumerate(self.predictors) if predictor}
        pairs = list(combinations_with_replacement(used, 2)) if order > 1 else []
        wanted = [(), *((a,) for a in used if order), *pairs]
        arguments = [predictor(gamma, rows) if predictor else 0.0 for predictor in self.predictors]
        values = self.piece.derivatives(*wanted)(
            self.rows.y[rows], self.rows.size[rows], *arguments
        )
        weights = self.rows.weights[rows]
        shape = (len(gamma), len(weights))
        values = [v if np.shape(v) == shape else np.broadcast_to(v, shape) for v in values]
        results = [values[0] @ weights]
        if not order:
            return results
        blocks = {a: (own.places, own.columns(rows, len(weights))) for a, own in used.items()}
        results.append(np.zeros(gamma.shape))
        for (places, matrix), first in zip(blocks.values(), values[1:], strict=False):
            results[1][:, places] += (first * weights) @ matrix.T
        if order > 1:
            results.append(np.zeros((gamma.shape[1],) * 2))
            for (a, b), second in zip(pairs, values[1 + len(used) :], strict=True):
                (these, left), (those, right) = blocks[a], blocks[b]
                product = (left * (second[0] * weights)) @ right.T
                results[2][these, those] -= product
                if a != b:
                    results[2][those, these] -= product.T
        return results


class Likelihood(ABC):
    """A function of γ = mapping @ θ, which is θ moved to well-conditioned designs."""

    mapping: Array
    cost: float
    has_hessian: bool = False
    error: float = 0.0
    """How far its values may be off, where they are sums over nodes."""
    doubtful: bool = False
    """Whether that is enough to matter."""

    def near(self, gamma: Array) -> Likelihood:
        """The same, made accurate around one γ."""
        return self

    def in_turn(self) -> Likelihood:
        """The same for one caller, whose every γ is near its last."""
        return self

    @abstractmethod
    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        """Values; from `order` 1 gradients; at `order` 2, for one γ, the negative Hessian."""

    def rough(self, count: int) -> Likelihood | None:
        """A far cheaper one, such as that of `count` rows weighted up to stand for all."""
        return None


class ReusedCurvature(Likelihood):
    """A likelihood that keeps its last Hessian until γ has moved two standard errors.

    Newton's method then converges to the same point in more, but far cheaper, steps.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood, self._last = likelihood, (np.zeros(0), np.zeros(0))
        self.has_hessian = True

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        where, hessian = self._last
        if order == 2 and where.size and (step := gamma[0] - where) @ hessian @ step < 4:
            return [*self._likelihood(gamma, 1), hessian]
        totals = self._likelihood(gamma, order)
        if order == 2:
            self._last = gamma[0], totals[2]
        return totals


class RowLikelihood(Likelihood):
    """Of rows that are independent given θ."""

    has_hessian = True

    def __init__(self, structure: Structure) -> None:
        self._family, response = structure.family, structure.response
        if structure.is_least_squares:  # the triangle has the rows' own residual sum of squares
            geometry, size = structure.mean.geometry, len(structure.mean.geometry.target)
            self.mapping = linalg.block_diag(
                geometry.triangle, np.zeros((0, len(structure.mean.curves))), 1.0
            )
            self._predictors: list[Predictor] = [
                Linear(np.eye(size), slice(0, size)),
                Constant(size),
            ]
            precisions, counts = (np.full(size, x) for x in (structure.precision, structure.count))
            self._rows = Response(geometry.target, precisions, counts)
        else:
            predictors, self.mapping = structure.conditioned
            self._predictors, self._rows, _ = merged(predictors, response)
        self._kernels = self._kernel_sums(self._predictors, self._rows)
        self._rest, self._constant = [], 0.0
        for density, chosen in cases(self._family, response.y, response.size):
            for piece in density.rest:
                total = self._rest_sum(piece, response.take(chosen))
                if any(piece.reads[2:]):
                    self._rest.append(total)
                else:
                    origin = np.zeros((1, len(self.mapping)))
                    self._constant += total.evaluate(origin, slice(None), 0)[0][0]
        self.cost = len(self._rows.y) * (self._family.row_cost + len(self.mapping) / 30)

    def _kernel_sums(self, predictors: list[Predictor], rows: Response) -> list[_Sum]:
        return [
            _Sum(density.kernel, rows.take(chosen), [own.take(chosen) for own in predictors])
            for density, chosen in cases(self._family, rows.y, rows.size)
        ]

    def _rest_sum(self, piece: Piece, rows: Response) -> _Sum:
        if not any(piece.reads[:2]):
            rows = rows.take(slice(1), rows.weights.sum(keepdims=True))
        elif self._family.discrete or not piece.reads[0]:
            y = rows.y * piece.reads[0]
            codes, example = distinct(y + 1j * rows.size if piece.reads[1] else y)
            rows = rows.take(example, np.bincount(codes, rows.weights))
        return _Sum(piece, rows, [None if own.varies else own for own in self._predictors])

    def rough(self, count: int) -> Likelihood | None:
        if (total := len(self._rows.y)) < 8 * count:
            return None
        chosen, small = np.sort(np.random.default_rng(0).choice(total, count, False)), copy(self)
        small._rows = self._rows.take(chosen, self._rows.weights[chosen] * total / count)
        small._kernels = self._kernel_sums(
            [own.take(chosen) for own in self._predictors], small._rows
        )
        return small

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        count, width = gamma.shape
        if count == 1 and len(self._rows.y) <= _ROWS:  # as NUTS asks, many thousands of times
            sums = (
                total.evaluate(gamma, slice(None), order) for total in self._kernels + self._rest
            )
            totals = [reduce(np.add, parts) for parts in zip(*sums, strict=True)]
            return [totals[0] + self._constant, *totals[1:]]
        totals = [np.full(count, self._constant), np.zeros(gamma.shape), np.zeros((width, width))]
        jobs = []
        for total in self._kernels + self._rest:
            length = len(total.rows.y)
            draws = min(count, max(64, _BLOCK // length))
            for rows in slices(length, min(_BLOCK // draws, _ROWS)):
                jobs += [(total, rows, batch) for batch in slices(count, draws)]

        def run(job: tuple[_Sum, slice, slice]) -> list[Array]:
            return job[0].evaluate(gamma[job[2]], job[1], order)

        work = len(self._rows.y) * (count + width * bool(order))
        for (_, _, batch), parts in zip(jobs, in_threads(run, jobs, work), strict=True):
            for level, part in enumerate(parts):
                totals[level][batch if level < 2 else ...] += part
        return totals[: order + 1]
