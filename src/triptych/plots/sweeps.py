"""New rows in which one predictor varies and the others stay at typical values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triptych.errors import ModelError
from triptych.models.data import tables
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.problem import Problem
from triptych.models.protocol.rows import Groups, Rows

_STEPS, _MOST_LEVELS, _MOST_POINTS = 80, 40, 1500


@dataclass(frozen=True, eq=False)
class Points:
    """Fitted rows to draw behind the predictions. `y` has a row for each variable or class."""

    x: Array
    y: Array
    weights: Array
    censored: Array
    total: int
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


def _typical(values: pd.Series, numeric: bool, weights: Array) -> Any:
    """The median or the commonest level: a value that occurred, so that every model accepts it."""
    if numeric:
        return np.quantile(values.to_numpy(), 0.5, weights=weights, method="inverted_cdf").item()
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
        x = values.to_numpy(float)
    else:
        x = pd.Index(levels, dtype=object).get_indexer(values.astype(object))
        x = np.where(x < 0, np.nan, x)
    return Points(x, y, weights[some], censored, len(weights), rescaled)


def sweep(problem: Problem, column: str, groups: Groups) -> Sweep:
    covariates = problem.covariates
    if not covariates.numeric:
        raise ModelError("This model has no predictor to draw against. See `plot` and `predict`.")
    covariates.check(column)
    if (frame := covariates.table).empty:
        raise ModelError("This fit has no segments yet, so there is nothing to draw.")
    weights = np.asarray(frame.get(problem.outcome.weights, np.ones(len(frame))))
    typical = {
        name: _typical(x, covariates.numeric.get(name, x.dtype.kind in "iuf"), weights)
        for name, x in frame.items()
        if name != column
    }
    values, levels, hidden = frame[column], None, 0
    if not covariates.numeric[column]:
        every = values.drop_duplicates()
        every = every.iloc[np.argsort(tables.as_factor(every.astype("category")).cat.codes)]
        grid, hidden = every.iloc[:_MOST_LEVELS].array, max(len(every) - _MOST_LEVELS, 0)
        levels = list(grid)
    elif values.dtype.kind == "f":
        grid = np.linspace(values.min(), values.max(), _STEPS)
    else:  # a user's model may index with whole numbers
        grid = np.unique(np.quantile(values, np.linspace(0, 1, _STEPS), method="inverted_cdf"))
    new = pd.DataFrame({**typical, column: grid}).astype(frame.dtypes.to_dict())
    rows, held, trials = covariates.grid(new, column, groups)
    return Sweep(
        rows,
        np.asarray(grid, float) if levels is None else np.arange(len(levels)),
        levels,
        hidden,
        {name: typical[name] for name in covariates.numeric if name != column} | held,
        trials,
        None if problem.data is None else _points(covariates, column, levels, weights, new),
    )
