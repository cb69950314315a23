"""The columns that predictions depend on, for averages, effects and pictures."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from triptych.errors import ModelError, choices
from triptych.models.data import dates, tables
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.rows import Groups, Rows
from triptych.runtime import in_threads, slices


class Population(NamedTuple):
    """Rows to average over: each with its cell, and its weight there."""

    table: pd.DataFrame
    cells: Array
    weights: Array

    def with_value(self, column: str, values: Any) -> Population:
        table = self.table.copy(deep=False)
        if isinstance(values, str):  # which spares hashing it in every row
            known = table[column].dtype if column in table else None
            if isinstance(known, pd.CategoricalDtype) and values in known.categories:
                codes = np.full(len(table), known.categories.get_loc(values))
                values = pd.Categorical.from_codes(codes, dtype=known)
        table[column] = values
        return self._replace(table=table)

    def without(self, columns: Iterable[str]) -> Population:
        idle = [name for name in columns if name in self.table]
        return self._replace(table=self.table.drop(columns=idle)) if idle else self

    def merged(self, columns: Iterable[str], always: bool = False) -> Population:
        """One row for those of a cell that are alike in some columns, if that saves much."""
        names = [name for name in columns if name in self.table]
        some = slice(None, None, max(1, len(self.cells) // 1000))
        for name in () if always else names:
            if len(pd.unique(sample := self.table[name].array[some])) > 0.9 * len(sample) > 1:
                return self
        codes, example = tables.distinct_rows(self.table, names, self.cells)
        weights = np.bincount(codes, self.weights)
        return Population(self.table.iloc[example], self.cells[example], weights)


class Averaging:
    """A population as the model reads it. Its arrays are of the usable rows."""

    def __init__(self, rows: Rows, population: Population) -> None:
        self.rows, self.count = rows, int(population.cells.max()) + 1
        usable = slice(None) if rows.usable.all() else rows.usable
        self.cells, self.weights = population.cells[usable], population.weights[usable]
        self.lost = np.bincount(population.cells[~rows.usable], minlength=self.count) > 0
        """Which cells have rows that cannot be predicted."""

    def sums(self, values: Array) -> Array:
        """By cell."""
        return np.bincount(self.cells, values, self.count)

    @cached_property
    def matrix(self) -> sparse.csc_array:
        """From rows to cells."""
        parts = self.weights, self.cells, np.arange(len(self.cells) + 1)
        return sparse.csc_array(parts, (self.count, len(self.cells)))

    def weighted(self, values: Callable[[Array], Array], draws: int) -> Array:
        """Each cell's sum of the `values` of some rows, taken so few at a time that they fit."""
        if len(self.cells) * draws <= self.rows.block:
            return np.asarray(self.matrix @ values(np.arange(len(self.cells))))
        order, found = np.argsort(self.cells, kind="stable"), np.zeros((self.count, draws))

        def block(part: slice) -> tuple[Array, Array]:
            cells, weights, own = (x[order[part]] for x in (self.cells, self.weights, everyone))
            if cells[0] == cells[-1]:
                return cells[:1], weights[None] @ values(own)
            starts = np.flatnonzero(np.diff(cells, prepend=-1))
            sums = sparse.csr_array((weights, everyone[: len(own)], np.append(starts, len(own))))
            return cells[starts], sums @ values(own)

        everyone, blocks = np.arange(len(order)), slices(len(order), self.rows.block / 2 / draws)
        for cells, sums in in_threads(block, blocks, len(order) * draws):
            found[cells] += sums
        return found

    def means(self, theta: Array, k: int) -> Array:
        """A row for each cell, and a column for each θ."""
        if self.rows.linear:
            return self.rows.sums(theta, self.matrix)
        return self.weighted(lambda which: self.rows.means(theta, which, k), len(theta))


class Grid(NamedTuple):
    """Rows for a picture, with what was done to them besides, by column."""

    rows: Rows
    held: dict[str, Any]
    trials: float | None = None
    """What turns predicted counts of successes into shares."""


class Scatter(NamedTuple):
    """Outcomes to draw beside a `Grid`'s predictions, a row for each variable or class."""

    y: Array
    censored: Array
    rescaled: bool = False
    """Whether counts were brought to the exposure that the predictions are for."""


@dataclass(eq=False)
class Covariates:
    table: pd.DataFrame
    """The fitted rows, or a conjugate problem's segments."""
    weights: Array
    """How much of the data each of those stands for."""
    numeric: dict[str, bool]
    """The columns, and whether each is a number rather than a set of levels."""
    rows: Callable[[Any, bool, Groups], Rows]
    units: dict[str, Any] = field(default_factory=dict)
    """The other columns that a mean depends on, such as trials, each with its unit value."""
    stepped: Collection[str] = ()
    """The numbers that can take only certain values, as the times of a series can."""
    divisible: ClassVar[bool] = True
    """Whether any part of the rows can be predicted on its own."""

    def check(self, column: object) -> None:
        if not isinstance(column, str) or column not in self.numeric:
            raise ModelError(
                f"{column!r} is not a predictor's name. {choices(column, map(str, self.numeric))}"
            )

    def read(self, frame: pd.DataFrame, names: Sequence[str]) -> dict[str, pd.Series]:
        """Columns of new rows, in which whatever counts as missing is so."""
        return {name: tables.column(frame, name) for name in names}

    def levels(self, column: str) -> list[Any]:
        """The values that a factor takes, with its reference first."""
        every = self.table[column].drop_duplicates()
        return list(every.iloc[np.argsort(tables.as_factor(every).cat.codes.to_numpy())])

    def checked(self, column: str, values: Sequence[Any]) -> list[Any]:
        """A user's values for a column, as the fitted rows spell them."""
        if dates.is_date(own := self.table.get(column)) and self.numeric.get(column):
            if any(isinstance(x, Real) for x in values):
                raise ModelError(f"{column!r} holds dates, so set it to one, such as '2024-01-31'.")
            return list(dates.read(pd.Series(values, name=column), own.dtype))
        if self.numeric.get(column, True):
            for x in (
                x for x in values if not (isinstance(x, Real | np.bool_) and math.isfinite(x))
            ):
                raise ModelError(f"{column!r} holds numbers, so it cannot be set to {x!r}.")
            return list(values)
        known = {tables.plain(level): level for level in self.levels(column)}
        spelt = {str(name): level for name, level in known.items()}
        found = [known.get(x, spelt.get(str(x))) for x in map(tables.plain, values)]
        for x in (x for x, level in zip(values, found, strict=True) if level is None):
            raise ModelError(f"{column!r} has no level {x!r}. {choices(x, list(spelt)[:1000])}")
        return found

    def check_effect(self, column: str, groups: Groups, between: bool) -> None:
        """Refuse an effect that has no meaning."""

    def whom(self, groups: Groups, named: Sequence[str]) -> tuple[Groups, list[str]]:
        """The groups of an average that is by or at the `named` columns, and columns to ignore."""
        return groups, []

    def averaging(self, population: Population, groups: Groups) -> Averaging:
        return Averaging(self.rows(population.table, False, groups), population)

    def at_values(
        self,
        population: Population,
        groups: Groups,
        column: str,
        values: Sequence[Any],
        differences: bool,
    ) -> Iterator[Averaging]:
        """With the column at each value in turn. Perhaps only their `differences` are wanted."""
        return (self.averaging(population.with_value(column, x), groups) for x in values)

    def nudged(self, population: Population, groups: Groups, column: str) -> list[Averaging]:
        """Two sums whose difference is the average slope in a number."""
        if dates.is_date(moments := tables.column(population.table, column)):
            seconds = max(round(8.64 * dates.days(self.table.get(column, moments)).std()), 1)
            population = population._replace(weights=population.weights * 43_200 / seconds)
            moved = (moments + pd.Timedelta(seconds=sign * seconds) for sign in (1, -1))
            return [self.averaging(population.with_value(column, x.array), groups) for x in moved]
        x = tables.read_numbers(moments).to_numpy()
        fitted = self.table[column].to_numpy(float) if column in self.numeric else x
        reach = fitted.std() or 1.0
        positive = (fitted > 0).all() and (x > 0).all()  # as it must stay, for a logarithm
        step = 1e-4 * (np.minimum(reach, x) if positive else reach)
        population = population._replace(weights=population.weights / ((x + step) - (x - step)))
        return [self.averaging(population.with_value(column, x + h), groups) for h in (step, -step)]

    def grid(self, new: pd.DataFrame, columns: Sequence[str], groups: Groups) -> Grid:
        return Grid(self.rows(new, False, groups), self.units)

    def scatter(self, chosen: Array, new: pd.DataFrame) -> Scatter:
        return Scatter(
            np.asarray(self.rows(None, False, None).observed)[:, chosen],
            np.zeros(len(chosen), bool),
        )

    @cached_property
    def depends_on_order(self) -> bool:
        """Whether a row's place in the table, and not only its values, enters its density."""
        return False
