"""A predictor's effect: the change in the mean, averaged over the fitted rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from triptych.errors import DataError, Finding
from triptych.inference.predicting.forecast import Forecast
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.rows import Groups, Rows


def effects(
    covariates: Covariates,
    forecast_of: Callable[[Rows], Forecast],
    column: str,
    level: float,
    groups: Groups,
) -> tuple[pd.DataFrame, list[Finding]]:
    found, forecast = {}, None
    for contrast in covariates.contrasts(column, groups):
        forecast = forecast or forecast_of(contrast.low)
        values = forecast.summarise(contrast, level)
        unknown = forecast.undetermined[0].any() or forecast.cannot_tell(contrast.high).any()
        found[contrast.label] = values * np.nan if unknown else values
    if forecast is None:
        raise DataError(f"{column!r} has one level only, so it has no effect.")
    index = pd.MultiIndex.from_product([found, forecast.rows.names], names=["effect", "outcome"])
    table = pd.DataFrame(np.vstack([*found.values()]), index, ["estimate", "sd", "lower", "upper"])
    findings = [finding for finding in forecast.findings if finding.code == "undefined_moment"]
    return table if len(forecast.rows.names) > 1 else table.droplevel("outcome"), findings
