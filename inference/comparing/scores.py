"""Log predictive densities, which hold even for rows far out in the tail.

p(y | D) is the average of p(y | θ) over the posterior. For an outlier, the θ that explain it are
too rare to be among the draws, so it is found as a ratio of evidences, p(D, y) / p(D), instead.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from triptych import seeds
from triptych.errors import Finding, TriptychError
from triptych.inference.bayes import posterior
from triptych.inference.comparing.evidence import log_integral
from triptych.inference.predicting.prediction import on_all_rows
from triptych.inference.result import Result
from triptych.inference.sampling.sample import Sample
from triptych.inference.sampling.settings import Sampling
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.problem import Problem
from triptych.models.protocol.rows import Rows
from triptych.runtime import inner_work, progress

MOST_REFITS = 50
_ENOUGH_DRAWS = 50  # effective ones, which leave an error of about 0.14


def evidence_ratios(
    result: Result, others: Sequence[Callable[[], Problem]], sampling: Sampling, rng: Random
) -> Array:
    """The log evidence of each other problem less the result's own; NaN where it is not known.

    They share their priors, so whatever constant those lack cancels.
    """
    ratios = np.full(len(others), np.nan)
    if not others or np.isnan(own := log_integral(result.problem, lambda: result, rng)):
        return ratios
    with progress("Refitting", len(others)) as advance:
        for i, stream in enumerate(rng.spawn(len(others))):
            # Without some row there may be no model, which leaves its ratio unknown.
            with suppress(TriptychError), inner_work():
                other = others[i]()
                ratios[i] = log_integral(
                    other, partial(posterior, other, sampling, seeds.settled(stream)), stream
                )
            advance(1)
    return np.asarray(ratios - own)


def _with_row(problem: Problem, row: pd.DataFrame) -> Problem:
    once = row.assign(**dict.fromkeys(filter(None, [problem.outcome.weights]), 1.0))
    return problem.extend(once, keep_priors=True)


def log_predictive(
    result: Result, rows: Rows, sampling: Sampling, rng: Random
) -> tuple[Array, tuple[Finding, ...]]:
    forecast = result.forecast(rows)
    values, shares = on_all_rows(forecast, lambda: forecast.by_block(forecast.log_density), (2,)).T
    if not isinstance(result, Sample):
        return values, forecast.findings
    doubtful = np.flatnonzero(shares < min(_ENOUGH_DRAWS / forecast.width, 0.05))
    can_refit = rows.table is not None and result.problem.sandwich is None
    worst = doubtful[np.argsort(values[doubtful])][: MOST_REFITS * can_refit]
    grown = [partial(_with_row, result.problem, rows.table.iloc[[row]]) for row in worst]
    ratios = evidence_ratios(result, grown, sampling, rng)
    values[worst] = np.where(np.isnan(ratios), values[worst], ratios)
    left = len(doubtful) - np.count_nonzero(~np.isnan(ratios))
    message = (
        f"{left:,} rows lie so far out that few draws explain them, and could not be refitted (at "
        f"most {MOST_REFITS} are), so their log densities are too low. Try a heavier-tailed family."
    )
    return values, (*forecast.findings, *[Finding("unreliable", message)] * bool(left))
