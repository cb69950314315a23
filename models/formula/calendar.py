"""Terms for seasons: the day of the week, the month, and waves."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import DataError, ModelError
from triptych.models.data import dates
from triptych.models.numerics.arrays import Array

_NAMES = {
    "weekday": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "month": (
        "January February March April May June July August September October November December"
    ),
}


def calendar_factor(name: str, label: str, values: Any) -> pd.Series:
    if not dates.is_date(values):
        raise DataError(f"{label} needs a column of dates. Convert it with pd.to_datetime.")
    codes = values.dt.day_of_week if name == "weekday" else values.dt.month - 1
    levels = pd.Index(_NAMES[name].split(), dtype=object)
    return pd.Series(pd.Categorical.from_codes(codes, levels), values.index, name=label)


def checked_period(period: Any) -> float:
    if isinstance(period, bool) or not isinstance(period, Real) or not 0 < float(period) < np.inf:
        raise ModelError(f"A period is a positive number, for dates of days; got {period!r}.")
    return float(period)


def fourier(state: dict[str, Any], x: Array, period: Any, k: Any = 1) -> dict[str, Array]:
    """A sine and a cosine for each of the first k harmonics. `state` is empty while fitting."""
    if not isinstance(k, Integral) or int(k) < 1:
        raise ModelError(f"fourier(x, period, k) takes a whole k, 1 or more; got {k!r}.")
    limits.at_most(2 * int(k), limits.BASIS_FUNCTIONS, "Columns of fourier", "Use fewer.")
    turns, found = np.mod(x, checked_period(period)) / period, {}
    if not state and len(gaps := np.diff(np.unique(x[np.isfinite(x)]))) and gaps.min() > period / 2:
        raise DataError(
            f"fourier cannot see a period of {period:g} in values {gaps.min():g} or more apart. "
            "Dates count days, so a year is 365.25."
        )
    state["period"] = float(period)
    for j in range(1, int(k) + 1):
        for name, wave in (("sin", np.sin), ("cos", np.cos)):
            found[f"{name} {j}"] = wave(2 * np.pi * j * turns).round(14)  # so that zeros are zeros
    return found
