"""Which rows an average is over: a table, split by some columns, with others set in every row."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triptych.errors import DataError, Finding, ModelError, choices, listing
from triptych.models.data import tables
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Covariates, Population
from triptych.models.protocol.problem import Problem
from triptych.runtime import slices

_BLOCK = 500  # cells


def listed(values: Any) -> list[Any]:
    """One value, or several."""
    several = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    return list(values) if several and getattr(values, "shape", None) != () else [values]


def knowing(problems: Sequence[Problem], column: object, settable: bool = False) -> Covariates:
    """The covariates of the first model that has the column."""
    every = [problem.covariates for problem in problems]
    names = {
        c: own
        for own in every[::-1]
        for c in (*own.numeric, *own.units)
        if settable or c in own.numeric
    }
    if not names:
        raise ModelError(f"This model has no predictors, and so no {column!r}.")
    if not isinstance(column, Hashable) or column not in names:
        raise ModelError(
            f"{column!r} is not a predictor's name. {choices(column, map(str, names))}"
        )
    return names[column]


class Block(NamedTuple):
    """Some of the cells, under one setting of `at`."""

    cells: slice
    setting: int
    population: Population


class Cells:
    """`free` is a column that the rows need not have, as it will be set too."""

    def __init__(
        self,
        problems: Sequence[Problem],
        data: Any,
        by: Any,
        at: Any,
        free: str | None = None,
    ) -> None:
        self._problems, self._by = problems, [] if by is None else listed(by)
        if not isinstance(at, Mapping | None):
            raise ModelError("`at` maps columns to values, as in {'dose': [0, 10]}.")
        self._at = {name: self._values(name, values) for name, values in (at or {}).items()}
        self.named = [*self._by, *self._at]
        if not all(isinstance(name, str) for name in self._by):
            raise ModelError("`by` must be a column's name, or a list of them.")
        if twice := {name for name in self.named if self.named.count(name) > 1}:
            raise ModelError(
                f"{listing(twice)} can be in `by` or in `at`, once. To set a column for some rows "
                "only, pass those rows as data=."
            )
        frame = problems[0].covariates.table if data is None else tables.as_frame(data)
        for name in (name for name in self._by if data is None and name not in frame):
            raise ModelError(
                f"The fit keeps only the columns that it uses, and {name!r} is not one. Pass the "
                f"table as data=. {choices(name, map(str, frame.columns))}"
            )
        keys = {name: tables.as_factor(tables.column(frame, name)) for name in self._by}
        self.findings: tuple[Finding, ...] = ()
        weights = problems[0].covariates.weights
        if data is not None:
            frame, keys, weights = self._complete(frame, keys, free)
        if not len(frame):
            raise DataError("There are no complete rows to average over.")
        self._frame, self._weights = frame, weights
        self._codes, self._labels = _split(keys, len(frame))
        self.count, self.settings = int(self._codes.max()) + 1, [*product(*self._at.values())]
        self.blocks = slices(self.count, _BLOCK)

    def _values(self, column: str, values: Any) -> list[Any]:
        covariates = knowing(self._problems, column, settable=True)
        if not (values := listed(values)):
            raise ModelError(f"`at` has no values for {column!r}.")
        return covariates.checked(column, values)

    def _complete(
        self, frame: pd.DataFrame, keys: dict[str, pd.Series], free: str | None
    ) -> tuple[pd.DataFrame, dict[str, pd.Series], Array]:
        """The user's rows, without those that lack a value or have no weight."""
        outcome, columns = self._problems[0].outcome, dict[str, pd.Series]()
        for own in (problem.covariates for problem in self._problems):
            names = [c for c in (*own.numeric, *own.units) if c != free and c not in self._at]
            columns |= own.read(frame, [c for c in names if tables.has_column(frame, c)])
        weights = pd.Series(outcome.row_weights(frame), frame.index, name="the weights")
        tables.refuse_rows(weights.to_numpy() < 0, weights, "weights cannot be negative")
        table = tables.drop_missing(
            pd.DataFrame(keys | columns | {weights.name: weights}, copy=False)
        )
        self.findings, kept = table.findings, table.kept & (weights.to_numpy() > 0)
        if (name := outcome.sampling_weights) and not tables.has_column(frame, name):
            message = f"These rows have no column {name!r}, so they count equally."
            self.findings += (Finding("unweighted", message),)
        frame = pd.DataFrame(columns, frame.index, copy=False)[kept]
        return frame, {name: x[kept] for name, x in keys.items()}, weights.to_numpy()[kept]

    def __iter__(self) -> Iterator[Block]:
        codes = self._codes
        shares, ends = (
            self._weights / np.bincount(codes, self._weights)[codes],
            np.bincount(codes).cumsum(),
        )
        order = np.argsort(codes, kind="stable") if len(self.blocks) > 1 else None
        for cells in self.blocks:
            own = Population(self._frame, codes, shares)
            if order is not None:
                rows = order[ends[cells.start - 1] if cells.start else 0 : ends[cells.stop - 1]]
                own = Population(self._frame.iloc[rows], codes[rows] - cells.start, shares[rows])
            for place, values in enumerate(self.settings):
                for name, value in zip(self._at, values, strict=True):
                    own = own.with_value(name, value)
                yield Block(cells, place, own)

    def index(self, inner: Mapping[str, Sequence[Any]]) -> pd.Index:
        """By `by`, then `at`, then the `inner` levels."""
        at = {name: [*map(tables.plain, values)] for name, values in self._at.items()}
        levels = [*at.items(), *inner.items()]
        shape = self.count, *(len(values) for _, values in levels)
        cell, *places = np.indices(shape).reshape(len(shape), -1)
        parts = [labels[cell] for labels in self._labels]
        parts += [pd.Index(x, name=name)[i] for (name, x), i in zip(levels, places, strict=True)]
        for own in (own for own in parts[: len(self.named)] if own.name in inner):
            own.name = f"`{own.name}`"
        return parts[0] if len(parts) == 1 else pd.MultiIndex.from_arrays(parts)


def _split(keys: Mapping[str, pd.Series], rows: int) -> tuple[Array, list[pd.Index]]:
    """Each row's cell, in the order of the levels, and each cell's value of each key."""
    codes, labels = np.zeros(rows, dtype=np.intp), list[pd.Index]()
    for name, values in keys.items():
        levels = values.array.categories
        codes, cells = pd.factorize(codes * len(levels) + values.array.codes, sort=True)
        outer, inner = np.divmod(cells, len(levels))
        labels = [*(own[outer] for own in labels), pd.Index(levels[inner].tolist(), name=name)]
    return codes, labels
