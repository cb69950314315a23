"""All that a conjugate fit keeps of its data, and how batches add up."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from triptych.errors import Finding
from triptych.models.conjugate import reading, segments
from triptych.models.conjugate.pair import Levels, Pair
from triptych.models.data import spellings, tables
from triptych.models.numerics.arrays import Array, Random


@dataclass(eq=False)
class Sufficient:
    """θ holds the first parameter of every segment, then the second."""

    model: Pair
    statistics: Array
    segments: pd.Index | None
    levels: Levels
    column: str | None = None
    constant: float = 0.0
    count: float = 0
    fingerprint: int = 0
    findings: tuple[Finding, ...] = ()

    @classmethod
    def empty(cls, model: Pair) -> Self:
        levels = model.merge_levels([], [])
        index = reading.segment_keys(model, pd.DataFrame(columns=model.keys))
        return cls(model, np.zeros(_shape(model, levels, index)), index, levels)

    def _of_batch(self, batch: Any) -> Self | None:
        model, table = self.model, reading.clean(self.model, batch, self.column)
        frame = table.frame
        if frame.empty:
            return replace(self.empty(model), findings=table.findings) if table.findings else None
        values, sizes = frame.iloc[:, 0], frame[model.size_column] if model.size_column else None
        if sizes is not None:
            model.check_size(sizes)
        levels = model.levels(values, self.levels)
        y, size = model.encode(values, sizes, levels), None if sizes is None else sizes.to_numpy()
        codes, index = np.zeros(len(y), dtype=np.intp), None
        if model.keys:
            codes, index = segments.distinct(reading.segment_keys(model, frame))
        return type(self)(
            model,
            model.summarise(y, size, codes, _shape(model, levels, index)),
            index,
            levels,
            str(values.name),
            model.constant(y, size),
            float(size.sum()) if model.classes and size is not None else len(y),
            model.fingerprint(y, size, levels),
            table.findings,
        )

    def _merged(self, other: Self | None) -> Self:
        if other is None:
            return self
        model, index, alike = self.model, self.segments, []
        levels = model.merge_levels(self.levels, other.levels)
        if index is not None:
            index = segments.union(index, other.segments)
            alike = [] if index is self.segments else segments.similar(index)
        if model.classes:
            alike += spellings.similar_levels(str(other.column), levels)
        alike = alike or [f for f in self.findings if f.code == "similar_levels"]
        dropped = [f for f in (*self.findings, *other.findings) if f.code == "rows_dropped"]
        return type(self)(
            model,
            model.combine(self._placed(levels, index), other._placed(levels, index)),
            index,
            levels,
            self.column or other.column,
            self.constant + other.constant,
            self.count + other.count,
            (self.fingerprint + other.fingerprint) % 2**64,
            (*dropped[-10:], *alike),  # the last few, since batches may come without end
        )

    def _placed(self, levels: Levels, index: pd.Index | None) -> Array:
        """The statistics among these levels and segments, with zeros for the new ones."""
        if index is self.segments and levels == self.levels:
            return self.statistics
        full = np.zeros(_shape(self.model, levels, index))
        if self.statistics.size:
            names = self.model.statistic_names
            rows = tables.positions(names(self.levels), names(levels))
            columns = [0] if index is None else index.get_indexer(self.segments)
            full[rows[:, None], columns] = self.statistics
        return full

    def pooled(self, model: Pair) -> Self:
        """Under a model with only some of the same keys, whose segments join several of these."""
        assert self.segments is not None
        codes, index = np.zeros(len(self.segments), dtype=np.intp), None
        if model.keys:
            keys = reading.segment_keys(model, self.segments.to_frame(index=False))
            codes, index = segments.distinct(keys)
        statistics, codes = self.statistics[:, np.argsort(codes)], np.sort(codes)
        while (later := (np.arange(len(codes)) - np.searchsorted(codes, codes)) % 2 == 1).any():
            earlier = np.flatnonzero(later) - 1  # neighbours join in pairs, until each is alone
            statistics[:, earlier] = model.combine(statistics[:, earlier], statistics[:, later])
            statistics, codes = statistics[:, ~later], codes[~later]
        return replace(self, model=model, statistics=statistics, segments=index)

    @property
    def parameter_names(self) -> list[str]:
        return self.model.parameter_names(self.levels)

    def by_parameter(self, theta: Array) -> Array:
        """(draws, θ) as (parameters, draws, segments)."""
        shape = len(theta), len(self.parameter_names), self.statistics.shape[1]
        return theta.reshape(shape).swapaxes(0, 1)

    def draw(self, count: int, rng: Random) -> Array:
        return self.model.draw(self.statistics, count, rng).swapaxes(0, 1).reshape(count, -1)


def _shape(model: Pair, levels: Levels, index: pd.Index | None) -> tuple[int, int]:
    return len(model.statistic_names(levels)), 1 if index is None else len(index)
