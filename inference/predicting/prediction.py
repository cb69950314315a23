"""Forecasts as tables on the new rows' own index."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import ModelError, choices
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.predicting.quantiles import tails
from triptych.inference.predicting.uncertain import Range
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.covariates import Averaging, Population

_COLUMNS = ["mean", "mean_lower", "mean_upper", "lower", "upper"]


def on_all_rows(forecast: Forecast, work: Any, shape: tuple[int, ...] = ()) -> Array:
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

    return on_all_rows(
        forecast, lambda: forecast.by_block(block, forecast.mean_width), (len(names),)
    )


def class_intervals(forecast: Forecast, level: float) -> Array:
    """Of each class's probability, shaped (rows, classes, 2)."""
    rows, count = forecast.rows, len(forecast.rows.usable)

    def ends() -> Array:
        each = Averaging(
            rows, Population(pd.DataFrame(), rows.usable.cumsum().clip(1) - 1, np.ones(count))
        )
        found = [
            forecast.averages(each, k, 1).summary(level, Range(rows.range(k)[0]))
            for k in range(len(rows.names))
        ]
        return np.transpose([(own["lower"], own["upper"]) for own in found], (2, 0, 1))

    return on_all_rows(forecast, ends, (len(rows.names), 2))


def _joined(tables: list[pd.DataFrame], names: tuple[str, ...]) -> pd.DataFrame:
    return tables[0] if len(tables) == 1 else pd.concat(tables, axis=1, keys=names)


def predict(forecast: Forecast, level: float, intervals: bool = True) -> pd.DataFrame:
    rows = forecast.rows
    if rows.classes:
        return pd.DataFrame(means(forecast), rows.index, list(rows.names))
    if not intervals:
        return _joined(
            [pd.DataFrame({"mean": x}, rows.index) for x in means(forecast).T], rows.names
        )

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

    tables = [on_all_rows(forecast, lambda k=k: columns(k), (5,)) for k in range(len(rows.names))]
    return _joined([pd.DataFrame(t, rows.index, _COLUMNS) for t in tables], rows.names)


def simulate(forecast: Forecast, draws: int, rng: Random, of: str = "outcome") -> pd.DataFrame:
    rows = forecast.rows
    if of not in (valid := ("outcome", "mean")):
        raise ModelError(f"`of` cannot be {of!r}. {choices(of, valid)}")
    labelled, count = rows.classes and of == "outcome", len(rows.names)
    count = 1 if labelled else count
    values = len(rows.index) * draws * count
    limits.at_most(values, limits.STORED_VALUES, "Rows times draws", "Ask for fewer.")
    if of == "mean" and rows.usable.any():
        rows.check_means()
    sample = forecast.sample_means if of == "mean" else forecast.sample
    samples = sample(draws, rng) if rows.usable.any() else []
    tables = [on_all_rows(forecast, lambda k=k: samples[k], (draws,)) for k in range(count)]
    if labelled:
        labels = np.array([*rows.names, np.nan], dtype=object)
        tables = [labels[np.nan_to_num(tables[0], nan=-1).astype(int)]]
    columns = pd.RangeIndex(draws, name="draw")
    return _joined([pd.DataFrame(t, rows.index, columns, t.dtype) for t in tables], rows.names)
