"""The likelihood as a function that users can call by the names of the summary."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from triptych.errors import ModelError, choices, listing
from triptych.models.protocol.problem import Problem


def log_likelihood_at(problem: Problem, parameters: Any) -> Any:
    """−∞ outside the likelihood's own support; a float if no value is an array."""
    layout = problem.layout
    if problem.prior.ambiguity:
        raise ModelError(problem.prior.ambiguity)
    if not isinstance(parameters, Mapping | pd.Series | pd.DataFrame):
        raise ModelError(f"Give the parameters by name, as a dict of {listing(layout.index)}.")
    places = dict(zip(layout.index, np.flatnonzero(layout.shown)[layout.order], strict=True))
    columns: dict[int, Any] = {}
    try:
        for name, value in parameters.items():
            if (own := layout.find(name)) is None:
                raise ModelError(
                    f"There is no parameter {name!r}. {choices(name, map(str, places))}"
                )
            values = np.asarray(value, dtype=float)
            lead = values.shape[: max(values.ndim - own.ndim, 0)]
            whole = np.broadcast_to(values, lead + own.shape).reshape(*lead, own.size)
            columns |= {j: whole[..., i] for i, j in enumerate(own.ravel().tolist())}
        shape = np.broadcast_shapes(*(values.shape for values in columns.values()))
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"The parameters must be numbers, or arrays that broadcast together: {error}"
        ) from error
    if absent := [
        name
        for name, j in places.items()
        if j not in columns and not (layout.fixed[j] or layout.derived[j])
    ]:
        raise ModelError(f"The likelihood also needs {listing(absent)}.")
    theta = np.tile(np.where(layout.fixed, layout.lower, 0.0), (int(np.prod(shape)), 1))
    for j, values in columns.items():
        theta[:, j] = np.broadcast_to(values, shape).ravel()
    heights = problem.log_likelihood(theta) if len(theta) else np.zeros(0)
    lower, upper = (layout.lower, layout.upper) if layout.possible is None else layout.possible
    impossible = np.isnan(heights) | ((theta < lower) | (theta > upper)).any(axis=1)
    heights = np.where(impossible, -np.inf, heights)
    heights = np.where(np.isnan(theta).any(axis=1), np.nan, heights).reshape(shape)
    return heights if shape else float(heights)
