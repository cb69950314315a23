"""Randomised quantile residuals, which are standard normal if the model is right.

A row's outcome lies in (a, b]. Its residual is Φ⁻¹(u), with u uniform between F(a) and F(b) (Dunn
and Smyth 1996). For a continuous outcome that is seen, a = b.
"""

import numpy as np
import pandas as pd
from scipy import special

from triptych.inference.predicting.forecast import Forecast
from triptych.inference.predicting.prediction import means, on_all_rows
from triptych.models.numerics.arrays import Array, Random

_SMALLEST = 1e-300


def _of_classes(forecast: Forecast, shares: Array) -> Array:
    chances, observed = means(forecast)[forecast.rows.usable].T, forecast.rows.observed
    return np.asarray(
        special.ndtri(((chances.cumsum(axis=0) - shares * chances) * observed).sum(0))
    )


def _of_numbers(forecast: Forecast, k: int, shares: Array) -> Array:
    a, b = forecast.rows.bracket(k)

    def chance(which: Array, upper: bool) -> Array:
        found, wide = forecast.tail(a[which], which, k, upper), a[which] < b[which]
        if wide.any():
            own = which[wide]
            found[wide] += shares[own] * (forecast.tail(b[own], own, k, upper) - found[wide])
        return np.maximum(found, _SMALLEST)

    def block(which: Array) -> Array:
        found = special.ndtri(np.minimum(chance(which, False), 1))
        if (far := found > 4).any():  # where the other tail has more digits
            found[far] = -special.ndtri(chance(which[far], True))
        return np.asarray(found)

    return forecast.by_block(block, forecast.tail_draws)


def residuals(forecast: Forecast, rng: Random) -> pd.Series | pd.DataFrame:
    """A column for each observed variable, if there are several."""
    rows = forecast.rows
    names = range(1 if rows.classes else len(rows.names))
    shares = rng.random((len(names), rows.usable.sum()))

    def work() -> Array:
        if rows.classes:
            return _of_classes(forecast, shares[0])[:, None]
        return np.column_stack([_of_numbers(forecast, k, shares[k]) for k in names])

    values = on_all_rows(forecast, work, (len(names),))
    if len(names) > 1:
        return pd.DataFrame(values, rows.index, list(rows.names))
    return pd.Series(values[:, 0], rows.index, name="residual")
