"""The check that fits are of the same observations, on scales that can be compared."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from triptych.errors import DataError, ModelError
from triptych.models.data import tables
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.problem import Problem


def _keys(frame: pd.DataFrame) -> Array:
    """A hash of each row, however its columns are typed."""
    columns = [
        x.astype(float) if x.dtype.kind in "iufb" and not tables.is_factor(x) else x.astype(str)
        for _, x in frame.items()
    ]
    if not columns:
        return np.zeros(len(frame), dtype=np.uint64)
    return np.asarray(
        pd.util.hash_pandas_object(
            pd.DataFrame(dict(enumerate(c.array for c in columns))), index=False
        )
    )


def row_orders(
    problems: Mapping[str, Problem], frames: Mapping[str, pd.DataFrame | None]
) -> dict[str, Array]:
    """For each fit with a frame, the order of its rows that lines them up with the others'."""
    (first, reference), *others = problems.items()
    kept = {name: frame for name, frame in frames.items() if frame is not None}
    for name, problem in others:
        a, b = reference, problem
        same_table = len(a.dropped) == len(b.dropped) and a.data is not None and b.data is not None
        # Classes may be fingerprinted by label in one model and by code in another.
        by_label = a.outcome.columns == b.outcome.columns != () and first in kept and name in kept
        same_values = a.outcome.fingerprint == b.outcome.fingerprint or by_label
        if a.count != b.count or not same_values or (same_table and a.dropped != b.dropped):
            raise DataError(
                f"{first!r} and {name!r} are not fits of the same rows: {a.count:,.10g} "
                f"observations of {a.outcome.columns}, and {b.count:,.10g} of {b.outcome.columns}. "
                "Fit both to the same outcome, events and weights, in one table that has no "
                "missing value in any column that either uses."
            )
    if not kept:
        return {}
    if any(problem.outcome.weights for problem in problems.values()):
        kept = {
            name: frame.assign(**{"(weights)": frame.get(problems[name].outcome.weights, 1.0)})
            for name, frame in kept.items()
        }
    shared = [c for c in next(iter(kept.values())) if all(c in frame for frame in kept.values())]
    shared = [
        c
        for c in shared
        if len(
            {
                frame[c].dtype.kind in "iufb" and not tables.is_factor(frame[c])
                for frame in kept.values()
            }
        )
        == 1
    ]
    keys, orders = {name: _keys(frame[shared]) for name, frame in kept.items()}, {}
    labels = [frame.index for frame in kept.values()]
    in_step = all(np.array_equal(own, next(iter(keys.values()))) for own in keys.values())
    for (name, own), index in zip(keys.items(), labels, strict=True):
        orders[name] = (
            np.arange(len(own)) if in_step else np.lexsort((pd.util.hash_pandas_object(index), own))
        )
        leader = next(iter(orders))
        if not np.array_equal(own[orders[name]], keys[leader][orders[leader]]):
            raise DataError(
                f"{leader!r} and {name!r} are not fits of the same rows: "
                f"their values in {shared} differ."
            )
    return orders


def log_jacobians(problems: Mapping[str, Problem]) -> dict[str, Array | float]:
    """By fit and row, what puts its densities on the scale that all the fits share."""
    outcomes = {name: problem.outcome for name, problem in problems.items()}
    if len({outcome.discrete for outcome in outcomes.values()}) > 1:
        discrete, continuous = (
            next(n for n, o in outcomes.items() if o.discrete is flag) for flag in (True, False)
        )
        raise ModelError(
            f"{discrete!r} gives probabilities and {continuous!r} gives densities, which have no "
            "common unit. Compare their errors with tp.cross_validate."
        )
    if len({outcome.label for outcome in outcomes.values()}) == 1:
        return dict.fromkeys(outcomes, 0.0)
    jacobians = {}
    for name, outcome in outcomes.items():
        if outcome.log_jacobian is None:
            raise ModelError(
                f"{name!r} is a model of {outcome.label}, whose Jacobian is not known, "
                "so it cannot be compared with a model of another scale. Use a smooth, monotone "
                "function of one column, and an increasing one if rows are censored."
            )
        jacobians[name] = outcome.log_jacobian
    return jacobians
