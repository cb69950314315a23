"""Dates, which count as days since 1970 by the clock of their own time zone."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triptych.errors import DataError
from triptych.models.numerics.arrays import Array

_DAY, _ORIGIN = np.timedelta64(1, "D"), np.datetime64("1970-01-01")


def holds_dates(values: pd.Series) -> bool:
    """In any of the types that pandas and Arrow have for them."""
    if values.dtype.kind == "M" or isinstance(values.dtype, pd.PeriodDtype):
        return True
    kinds = "date", "datetime", "datetime64"
    return values.dtype == object and types.infer_dtype(values, skipna=True) in kinds


def is_date(values: Any) -> bool:
    """Whether a value is a clean column of dates."""
    return isinstance(values, pd.Series) and values.dtype.kind == "M"


def read(values: pd.Series, like: Any = None) -> pd.Series:
    """In microseconds; with `like`, a clean column's type, in its time zone too."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    zone = getattr(getattr(values.dtype, "pyarrow_dtype", None), "tz", None)
    try:
        moments = pd.DatetimeIndex(pd.to_datetime(values), **{"tz": zone} if zone else {})
        moments = moments.as_unit("us")
    except (ValueError, TypeError) as error:
        raise DataError(
            f"Column {values.name!r} cannot be read as dates: {error} If it mixes time zones, use "
            "pd.to_datetime(..., utc=True)."
        ) from error
    if like is not None and (zone := getattr(like, "tz", None)) and moments.tz:
        moments = moments.tz_convert(zone)
    elif like is not None:
        standard = np.zeros(len(moments), dtype=bool)
        moments = moments.tz_localize(zone, ambiguous=standard, nonexistent="shift_forward")
    return pd.Series(moments, values.index, name=values.name)


def days(values: pd.Series, elapsed: bool = False) -> Array:
    """`elapsed` days take no notice of a change of the clocks."""
    moments = values.array
    if moments.tz is not None:
        moments = moments.tz_convert(None) if elapsed else moments.tz_localize(None)
    return np.asarray((moments.to_numpy() - _ORIGIN) / _DAY)
