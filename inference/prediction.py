"""Forecasts as tables on the new rows' own index."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import Finding
from triptych.inference.forecast import Forecast, tails
from triptych.inference.result import Result
from triptych.models.arrays import Array, Random
from triptych.models.protocol import Rows
from triptych.runtime import in_threads, slices

_COLUMNS = ["mean", "mean_lower", "mean_upper", "lower", "upper"]


def spread_out(forecast: Forecast, work: Any, shape: tuple[int, ...] = ()) -> Array:
    """`work()`, which gives a result for each usable row, with NaN for the other rows."""
    usable = forecast.rows.usable
    if not usable.any():
        return np.full((len(usable), *shape), np.nan)
    values = np.asarray(work(), dtype=float)
    if forecast.undetermined[0].any():
        values = np.where(forecast.undetermined[0].reshape(-1, *[1] * len(shape)), np.nan, values)
    if usable.all():
        return values
    full = np.full((len(usable), *shape), np.nan)
    full[usable] = values
    return full


def means(forecast: Forecast) -> Array:
    """A column for each observed variable or class."""
    names = range(len(forecast.rows.names))

    def block(which: Array) -> Array:
        return np.column_stack([forecast.mean(which, k) for k in names])

    return spread_out(forecast, lambda: forecast.by_block(block), (len(names),))


def _joined(tables: list[pd.DataFrame], names: tuple[str, ...]) -> pd.DataFrame:
    return tables[0] if len(tables) == 1 else pd.concat(tables, axis=1, keys=names)


def predict(forecast: Forecast, level: float) -> pd.DataFrame:
    rows = forecast.rows
    if rows.classes:
        return pd.DataFrame(means(forecast), rows.index, list(rows.names))

    def columns(k: int) -> Array:
        if rows.has_mean(k):
            centre = forecast.by_block(lambda which: forecast.centre(which, k, level))
        else:
            centre = forecast.by_block(lambda which: forecast.mean(which, k))[:, None] * [
                1,
                np.nan,
                np.nan,
            ]
        if rows.binary:  # the mean says it all
            return np.column_stack([centre, *(centre[:, 0] > 1 - q for q in tails(level))])
        ends = [forecast.by_block(partial(forecast.quantile, q, k=k), 32) for q in tails(level)]
        return np.column_stack([centre, *ends])

    tables = [spread_out(forecast, lambda k=k: columns(k), (5,)) for k in range(len(rows.names))]
    return _joined([pd.DataFrame(t, rows.index, _COLUMNS) for t in tables], rows.names)


def simulate(forecast: Forecast, draws: int, rng: Random) -> pd.DataFrame:
    rows = forecast.rows
    limits.at_most(
        len(rows.index) * draws, limits.STORED_VALUES, "Rows times draws", "Ask for fewer."
    )
    count = 1 if rows.classes else len(rows.names)
    samples = forecast.sample(draws, rng) if rows.usable.any() else []
    tables = [spread_out(forecast, lambda k=k: samples[k], (draws,)) for k in range(count)]
    if rows.classes:
        labels = np.array([*rows.names, np.nan], dtype=object)
        tables = [labels[np.nan_to_num(tables[0], nan=-1).astype(int)]]
    columns = pd.RangeIndex(draws, name="draw")
    return _joined([pd.DataFrame(t, rows.index, columns, t.dtype) for t in tables], rows.names)


def effects(result: Result, column: str, level: float) -> tuple[pd.DataFrame, list[Finding]]:
    """Each contrast's change in the mean, averaged over the fitted rows."""
    tables, findings = {}, []
    for contrast in result.problem.contrasts(column):
        high, low, forecast = contrast.high, contrast.low, result.forecast(contrast.high)
        weights = np.ones(len(high.usable)) if high.weights is None else high.weights
        quantity = _average_change(high, low, weights / weights.sum() / contrast.step)
        values = forecast.summarise(quantity, level)
        findings += [f for f in forecast.findings if f.code == "undefined_moment"]
        if any(result.forecast(rows).undetermined[0].any() for rows in (high, low)):
            values[:] = np.nan
        index = pd.Index(high.names, name="outcome")
        tables[contrast.label] = pd.DataFrame(values, index, ["estimate", "sd", "lower", "upper"])
    table = pd.concat(tables, names=["effect"])
    return table if len(index) > 1 else table.droplevel("outcome"), findings


def _average_change(high: Rows, low: Rows, weights: Array) -> Callable[[Array], Array]:
    def quantity(theta: Array) -> Array:
        def block(part: slice) -> Array:
            which = np.arange(part.start, part.stop)
            above, below = (
                np.array(
                    [
                        rows.mean(rows.score(theta, which, k), which, k)
                        for k in range(len(rows.names))
                    ]
                )
                for rows in (high, low)
            )
            return np.asarray(weights[part] @ (above - below))

        blocks = slices(len(weights), high.block / len(theta))
        return np.asarray(sum(in_threads(block, blocks, len(weights) * len(theta))))

    return quantity
