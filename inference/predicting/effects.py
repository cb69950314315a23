"""A predictor's effect: the change in the mean, averaged over the fitted rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from triptych.errors import DataError, Finding
from triptych.inference.predicting.forecast import Forecast
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Contrast, Covariates
from triptych.models.protocol.rows import Rows
from triptych.runtime import in_threads, slices


def _average_change(contrast: Contrast, theta: Array) -> Array:
    """A row for each observed variable or class, and a column for each θ."""
    weights, names = contrast.weights, range(len(contrast.high.names))

    def block(part: slice) -> Array:
        which = np.arange(part.start, part.stop)
        high, low = (
            np.array([rows.mean(rows.linked_mean(theta, which, k), which, k) for k in names])
            for rows in (contrast.high, contrast.low)
        )
        return np.asarray(weights[part] @ (high - low))

    blocks = slices(len(weights), contrast.high.block / len(theta))
    return np.asarray(sum(in_threads(block, blocks, len(weights) * len(theta))))


def effects(
    covariates: Covariates, forecast_of: Callable[[Rows], Forecast], column: str, level: float
) -> tuple[pd.DataFrame, list[Finding]]:
    found, forecast = {}, None
    for contrast in covariates.contrasts(column):
        forecast = forecast or forecast_of(contrast.low)
        values = forecast.summarise(partial(_average_change, contrast), contrast.high, level)
        unknown = any(own.undetermined[0].any() for own in (forecast, forecast_of(contrast.high)))
        found[contrast.label] = values * np.nan if unknown else values
    if forecast is None:
        raise DataError(f"{column!r} has one level only, so it has no effect.")
    index = pd.MultiIndex.from_product([found, forecast.rows.names], names=["effect", "outcome"])
    table = pd.DataFrame(np.vstack([*found.values()]), index, ["estimate", "sd", "lower", "upper"])
    findings = [finding for finding in forecast.findings if finding.code == "undefined_moment"]
    return table if len(forecast.rows.names) > 1 else table.droplevel("outcome"), findings
