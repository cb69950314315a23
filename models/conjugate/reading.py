"""A conjugate model's data as a clean table."""

from typing import Any

import numpy as np
import pandas as pd

from triptych.errors import DataError, listing
from triptych.models.conjugate.pair import Pair
from triptych.models.data import tables


def as_frame(model: Pair, data: Any, outcome: str | None) -> pd.DataFrame:
    """A table, from a table or from the bare outcomes."""
    if not isinstance(data, list | tuple | range | np.ndarray | pd.Series | pd.Categorical):
        return tables.as_frame(data)
    if getattr(data, "ndim", 1) != 1:
        raise DataError(f"Bare outcomes must have one dimension, not {np.ndim(data)}.")
    needed = [*model.keys, *filter(None, [model.size_column])]
    if len(data) and needed:
        raise DataError(f"This model reads {listing(needed)} too, so it needs a DataFrame.")
    values = data if isinstance(data, pd.Series) else pd.Series(data)
    return values.to_frame(outcome or (values.name if isinstance(values.name, str) else "y"))


def outcome_name(model: Pair, frame: pd.DataFrame, earlier: str | None) -> str:
    if model.outcome or (earlier and tables.has_column(frame, earlier)):
        return str(model.outcome or earlier)
    others = [str(c) for c in frame.columns if c not in (*model.keys, model.size_column)]
    if len(others) != 1:
        raise DataError(
            f"Say which column is the outcome, with outcome=: {listing(others) or 'none is left'}."
        )
    return others[0]


def segment_keys(model: Pair, frame: pd.DataFrame) -> pd.Index | None:
    if len(model.keys) > 1:
        return pd.MultiIndex.from_frame(frame[list(model.keys)])
    return pd.Index(frame[model.keys[0]], copy=False) if model.keys else None


def clean(model: Pair, data: Any, earlier: str | None = None) -> tables.Table:
    """The outcome comes first. `earlier` is its name in an earlier batch."""
    frame = as_frame(model, data, model.outcome or earlier)
    if not len(frame):
        return tables.Table(frame, np.zeros(0, dtype=bool))
    name = outcome_name(model, frame, earlier)
    columns = {name: model.read(tables.column(frame, name))}
    if model.size_column:
        columns[model.size_column] = tables.read_numbers(tables.column(frame, model.size_column))
    columns |= {key: tables.key_column(frame, key) for key in model.keys}
    return tables.drop_missing(pd.DataFrame(columns, copy=False))
