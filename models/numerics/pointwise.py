"""Graphs of one point, run on many."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt

from triptych.models.numerics.arrays import Array, Tensor
from triptych.models.numerics.batches import Function, broadcast_batch, vectorised
from triptych.models.numerics.graphs import Program, Work
from triptych.runtime import exclusive, in_threads, slices

_FAILURES = (np.linalg.LinAlgError, ValueError)  # such as a factorisation of overflowed numbers


def _widened(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], others: Sequence[Tensor] = ()
) -> Program:
    wide = [pt.tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in inputs]
    results = vectorised(outputs, dict(zip(inputs, wide, strict=True)))
    return Program([*wide, *others], results)


def batched(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], others: Sequence[Tensor] = ()
) -> Function:
    """A function whose `inputs` and results, but not `others`, have a leading axis of draws."""
    function = _widened(inputs, outputs, others)
    return lambda *arguments: broadcast_batch(function(*arguments), (len(arguments[0]),), outputs)


def guarded(function: Function, point: Array) -> list[Any]:
    """A log density and perhaps its gradient, with −∞ where there is none."""
    try:
        results = function(point)
    except _FAILURES:
        return [-np.inf, np.zeros(len(point))]
    return [-np.inf, *results[1:]] if np.isnan(results[0]) else results


class Pointwise:
    """A log density of `vector` and perhaps its gradient, for each row of an array of points."""

    def __init__(self, vector: Tensor, outputs: Sequence[Tensor]) -> None:
        self._vector, self._outputs = vector, outputs
        self._wide: tuple[Program, Work] | None = None

    @cached_property
    def _one(self) -> Program:
        with exclusive():
            return Program([self._vector], self._outputs)

    def widen(self, point: Array) -> Work | None:
        """From now on take many points in a call, if that gives the same answers near `point`.

        The work is then that of one point.
        """
        points = point + np.random.default_rng(0).uniform(-1e-3, 1e-3, (3, len(point)))
        try:
            with exclusive():
                program = _widened([self._vector], self._outputs)
            found, (overhead, elements, largest) = program(points), program.work(points)
        except (*_FAILURES, NotImplementedError, TypeError, IndexError, AssertionError):
            return None
        pairs = zip(found, self._each(points), strict=True)
        if all(np.allclose(a, b, 1e-7, 1e-9 * np.abs(b).max(), True) for a, b in pairs):
            self._wide = program, Work(overhead, elements / 3, largest // 3 + 1)
        return self._wide and self._wide[1]

    def _each(self, points: Array) -> list[Array]:
        found = [guarded(self._one, point)[: len(self._outputs)] for point in points]
        return [np.array(own, dtype=float) for own in zip(*found, strict=True)]

    def __call__(self, points: Array) -> list[Array]:
        if self._wide is None:
            return self._each(points)
        program, (overhead, elements, largest) = self._wide

        def work(part: slice) -> list[Array]:
            try:
                found = program(own := np.ascontiguousarray(points[part]))
            except _FAILURES:
                return self._each(own)
            return broadcast_batch(found, (len(own),), self._outputs)

        # Enough points to repay the calls, and otherwise as many as stay in the cache.
        parts = slices(
            len(points), max(min(8 * overhead / elements, 2**21 / largest), 2**16 / largest)
        )
        found = in_threads(work, parts, len(points) * elements / 5)
        values, *slopes = (np.concatenate(own, dtype=float) for own in zip(*found, strict=True))
        return [np.where(np.isnan(values), -np.inf, values), *slopes]
