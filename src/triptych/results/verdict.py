"""Whether the three methods agree, in words."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from triptych.errors import Finding
from triptych.models.protocol.density import Method
from triptych.models.protocol.problem import Problem
from triptych.results.printing import SHORT_NAMES

_NOTABLE = 0.5  # posterior standard deviations


def verdict(
    problem: Problem,
    table: pd.DataFrame,
    findings: Sequence[Finding],
    exact_estimates: Callable[[], Mapping[Method, pd.Series]],
) -> str:
    """An approximation's error is told apart from a difference between the methods."""
    if "bayes" not in table:
        return _agreement(problem, table)
    if any(finding.code == "approximate" for finding in findings):
        return (
            "ML and MAP could not integrate the groups out accurately, so a gap between them "
            "and Bayes need not be one of method."
        )
    exact, error = table.copy(), 0.0
    for method, estimates in exact_estimates().items():
        exact[method, "estimate"] = estimates
        gaps = (table[method, "estimate"] - estimates).abs() / table["bayes", "sd"]
        error = max(error, gaps[np.isfinite(gaps)].max())
    aside = (
        f" That is without the error of laplace=True, which moves the estimates shown by up to "
        f"{error:.1f} posterior standard deviations."
    )
    return _agreement(problem, exact) + aside * bool(error >= 0.05)


def _agreement(problem: Problem, table: pd.DataFrame) -> str:
    if not problem.count:
        return "There are no data yet, so ML has no estimate and the others repeat the prior."
    if "bayes" not in table or len(table.columns.unique("method")) < 2:
        return "With a method missing, there is nothing to measure the others' agreement by."
    estimates = table.xs("estimate", axis=1, level="statistic").dropna(axis=1, how="all")
    # Where the posterior has no standard deviation, its interval stands for one.
    sd = table["bayes", "sd"].replace(np.inf, np.nan)
    sd = sd.fillna((table["bayes", "upper"] - table["bayes", "lower"]) / 3.92)
    gaps = (estimates.max(axis=1) - estimates.min(axis=1)) / sd
    gaps = gaps[gaps.notna() & (sd > 0)].sort_values(ascending=False, kind="stable")
    count = "The three" if estimates.shape[1] == 3 else "The two"
    if gaps.empty or estimates.shape[1] < 2:
        return "There are no estimates to compare."
    if gaps.iloc[0] < _NOTABLE:
        most = np.ceil(100 * gaps.iloc[0]) / 100
        return (
            f"{count} agree: no estimates are more than {most:.2f} "
            "posterior standard deviations apart."
        )
    name, gap, others = gaps.index[0], gaps.iloc[0], int((gaps >= _NOTABLE).sum()) - 1
    high, low = (
        SHORT_NAMES[pick(estimates.loc[name])] for pick in (pd.Series.idxmax, pd.Series.idxmin)
    )
    distance = f"{gap:.1f}" if gap < 1e3 else "over 1,000"
    rest = (
        f" They are over {_NOTABLE} apart on {others:,} more parameter{'s' * (others > 1)}."
        * bool(others)
    )
    where = f"{high} is {distance} posterior standard deviations above {low}"
    if gap == np.inf:
        where = f"{SHORT_NAMES[estimates.loc[name].abs().idxmax()]} is infinite"
    doubt = problem.approximation
    return f"{count} disagree most on {name}, where {where}.{rest} {doubt}".rstrip()
