"""New rows in which one predictor varies and the others stay at typical values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triptych.errors import ModelError
from triptych.models.data import dates
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.problem import Problem
from triptych.models.protocol.rows import Groups, Rows
from triptych.plots.choosing import highest_segments

_STEPS, _MOST_LEVELS, _MOST_SERIES, _MOST_POINTS = 80, 40, 8, 1500
_MOST_TIMES = 2000


@dataclass(frozen=True, eq=False)
class Points:
    """Fitted rows to draw behind the predictions. `y` has a row for each variable or class."""

    x: Array
    y: Array
    weights: Array
    censored: Array
    total: int
    places: Array
    """Among the fitted rows."""
    rescaled: bool = False
    """Whether counts were brought to the exposure that the predictions are for."""


@dataclass(frozen=True, eq=False)
class Sweep:
    rows: Rows
    x: Array
    levels: list[Any] | None
    """What the positions `x` stand for, unless the predictor is a number."""
    hidden_levels: int
    held: dict[str, Any]
    trials: float | None
    """What turns predicted counts of successes into shares."""
    points: Points | None


def positions(values: pd.Series) -> Array:
    """Along an axis. Matplotlib counts dates as we do."""
    return dates.days(values) if dates.is_date(values) else np.asarray(values, float)


def _typical(values: pd.Series, numeric: bool, weights: Array) -> Any:
    """The median or the commonest level: a value that occurred, so that every model accepts it."""
    if numeric:
        x = positions(values)
        middle = np.quantile(x, 0.5, weights=weights, method="inverted_cdf")
        return values.iloc[[np.argmax(x == middle)]].tolist()[0]
    codes, levels = pd.factorize(values)
    return levels[np.bincount(codes, weights).argmax()]


def _points(
    covariates: Covariates, column: str, levels: list[Any] | None, weights: Array, new: pd.DataFrame
) -> Points:
    some = np.sort(np.random.default_rng(0).permutation(len(weights))[:_MOST_POINTS])
    values, (y, censored, rescaled) = (
        covariates.table[column].iloc[some],
        covariates.scatter(some, new),
    )
    if levels is None:
        x = positions(values)
    else:
        x = pd.Index(levels, dtype=object).get_indexer(values.astype(object))
        x = np.where(x < 0, np.nan, x)
    return Points(x, y, weights[some], censored, len(weights), some, rescaled)


def _levels(problem: Problem, column: str, most: int) -> tuple[list[Any], int]:
    """The first few, or a conjugate problem's highest; and how many more there are."""
    covariates, closed = problem.covariates, problem.closed_form
    every = covariates.levels(column)
    if closed is not None and len(every) > most:
        every = list(covariates.table[column].iloc[highest_segments(closed)].drop_duplicates())
    return every[:most], max(len(every) - most, 0)


def series(problem: Problem, by: str) -> tuple[list[Any], Array, int]:
    """The values of a second predictor to draw, each fitted row's place among them, and how many
    are left out. A number with many values is taken at its 10th, 50th and 90th percentiles."""
    covariates = problem.covariates
    covariates.check(by)
    values = covariates.table[by]
    if covariates.numeric[by] and values.nunique() > 5:
        chosen = values.sort_values().iloc[(len(values) * np.array([0.1, 0.5, 0.9])).astype(int)]
        chosen = chosen.drop_duplicates()
        return chosen.tolist(), np.abs(positions(values)[:, None] - positions(chosen)).argmin(1), 0
    levels, hidden = _levels(problem, by, _MOST_SERIES)
    return levels, pd.Index(levels, dtype=object).get_indexer(values.astype(object)), hidden


def sweep(problem: Problem, column: str, groups: Groups, fixed: dict[str, Any]) -> Sweep:
    covariates = problem.covariates
    if not covariates.numeric:
        raise ModelError("This model has no predictor to draw against. See `plot` and `predict`.")
    covariates.check(column)
    if (frame := covariates.table).empty:
        raise ModelError("This fit has no segments yet, so there is nothing to draw.")
    weights = covariates.weights
    typical = {
        name: _typical(x, covariates.numeric.get(name, x.dtype.kind in "iuf"), weights)
        for name, x in frame.items()
        if name != column
    }
    values, levels, hidden = frame[column], None, 0
    if not covariates.numeric[column]:
        levels, hidden = _levels(problem, column, _MOST_LEVELS)
        grid: Any = levels
    elif dates.is_date(values) or column in covariates.stepped:
        every = values.drop_duplicates().sort_values()
        grid = every.iloc[:: len(every) // _MOST_TIMES + 1].array
    elif values.dtype.kind == "f":
        grid = np.linspace(values.min(), values.max(), _STEPS)
    else:  # a user's model may index with whole numbers
        grid = np.unique(np.quantile(values, np.linspace(0, 1, _STEPS), method="inverted_cdf"))
    new = pd.DataFrame({**typical, **fixed, column: grid}).astype(frame.dtypes.to_dict())
    rows, held, trials = covariates.grid(new, [column, *fixed], groups)
    return Sweep(
        rows,
        positions(new[column]) if levels is None else np.arange(len(levels)),
        levels,
        hidden,
        {name: typical[name] for name in covariates.numeric if name not in (column, *fixed)} | held,
        trials,
        None if problem.data is None else _points(covariates, column, levels, weights, new),
    )
