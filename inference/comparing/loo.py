"""Leave-one-out predictive densities, and the stacking weights that they give."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from arviz_stats.base import array_stats
from scipy import special

from triptych import seeds
from triptych.errors import Finding, TriptychError
from triptych.inference.bayes import posterior
from triptych.inference.comparing.scores import MOST_REFITS, evidence_ratios, log_predictive
from triptych.inference.predicting.forecast import Mixture
from triptych.inference.result import Result
from triptych.inference.sampling.settings import Sampling
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.problem import Problem
from triptych.runtime import exclusive, inner_work

_ALWAYS_SMOOTHED = 5000  # rows


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """By row: the log density of one of its observations given all others, and given all."""

    left_out: Array
    left_in: Array
    weights: Array
    refits: int = 0
    findings: tuple[Finding, ...] = ()


def _smoothed(log_densities: Array, always: bool) -> Array:
    """Columns of left-out density, left-in density and Pareto k (Vehtari et al. 2017)."""
    low, high = log_densities.min(axis=1), log_densities.max(axis=1)
    ratios = np.exp(log_densities - low[:, None])
    found = np.column_stack(
        [low - np.log((1 / ratios).mean(axis=1)), low + np.log(ratios.mean(axis=1)), 0 * low]
    )
    # Weights within a factor of e have no tail to smooth, as is so for most rows of large data.
    uneven = ~(high - low < (1e-8 if always else 1))
    if uneven.any():
        own = log_densities[uneven]
        with exclusive():
            log_weights, found[uneven, 2] = array_stats.psislw(np.maximum(own, -1e300))
        smoothed = special.logsumexp(log_weights + own, axis=1)
        raw = np.log(own.shape[1]) - special.logsumexp(-own, axis=1)
        found[uneven, 0] = np.where(np.isnan(smoothed), raw, smoothed)
        found[uneven, 2] += np.where(np.isnan(smoothed), np.inf, 0)
        found[uneven, 1] = special.logsumexp(own, axis=1) - np.log(own.shape[1])
        found[high - low < 1, 2] = 0
    return found


def _without_row(problem: Problem, row: int) -> Problem:
    data = problem.data
    assert data is not None
    rest = data.iloc[np.arange(len(data)) != row]
    if (name := problem.outcome.weights) is not None:
        rest = data.assign(**{name: np.maximum(data[name] - (np.arange(len(data)) == row), 0)})
    return problem.model.bind(rest, problem.state())


def _refitted(problem: Problem, row: int, sampling: Sampling, rng: Random) -> float:
    """For a model with no evidence to be had: the row's density over a refit's draws."""
    assert problem.data is not None
    with suppress(TriptychError), inner_work():
        smaller = _without_row(problem, row)
        rows = smaller.rows(problem.data.iloc[[row]], scored=True)
        refit = posterior(smaller, sampling, seeds.settled(rng))
        [value], doubts = log_predictive(refit, rows, sampling, rng)
        return np.nan if doubts else float(value)
    return np.nan


def leave_one_out(result: Result, data: Any, sampling: Sampling, rng: Random) -> LeaveOneOut:
    """Exact for a conjugate problem, which needs `data`. Otherwise by PSIS, with refits."""
    problem = result.problem
    rows = problem.rows(data if problem.data is None else None, scored=True)
    weights = np.ones(rows.usable.sum()) if rows.weights is None else rows.weights
    if (closed := problem.closed_form) is not None:
        forecasts = (
            Mixture(closed.predictive(rows, flag), np.zeros((1, 0))) for flag in (True, False)
        )
        left_out, left_in = (own.by_block(own.log_density)[:, 0] for own in forecasts)
        return LeaveOneOut(np.where(weights > 0, left_out, 0), left_in, weights)
    forecast = result.forecast(rows)
    assert isinstance(forecast, Mixture)
    always = len(weights) <= _ALWAYS_SMOOTHED
    left_out, left_in, k = forecast.by_block(
        lambda w: _smoothed(rows.over_own_effects(forecast.theta, w), always)
    ).T
    k = np.nan_to_num(k, nan=np.inf)
    doubtful = np.flatnonzero(k > min(0.7, 1 - 1 / np.log10(forecast.width)))
    worst = doubtful[np.argsort(-k[doubtful])][:MOST_REFITS]
    smaller = [partial(_without_row, problem, row) for row in worst]
    exact = -evidence_ratios(result, smaller, sampling, rng)
    for i in np.flatnonzero(np.isnan(exact)):
        exact[i] = _refitted(problem, worst[i], sampling, rng)
    left_out[worst] = np.where(np.isnan(exact), left_out[worst], exact)
    refits = int(np.count_nonzero(~np.isnan(exact)))
    message = (
        f"{len(doubtful) - refits:,} rows are too influential for PSIS and could not be refitted "
        f"(at most {MOST_REFITS} are), so `elpd_loo` is optimistic. Use tp.cross_validate."
    )
    findings = (Finding("unreliable", message),) if refits < len(doubtful) else ()
    return LeaveOneOut(left_out, left_in, weights, refits, findings)


def summed(values: Array, weights: Array, shares: Array | float = 1.0) -> tuple[float, float]:
    """The total over observations, and its error. Sampling weights' `shares` average one."""
    count, total = weights.sum(), weights @ (shares * values)
    squares = weights @ (shares * (values - total / count)) ** 2
    return float(total), float(np.sqrt(squares * count / (count - 1)))


def stacking_weights(left_out: Array, weights: Array) -> Array:
    """The mixture of models, the columns, with the best left-out score (Yao et al. 2018).

    The problem is concave on the simplex. A log barrier keeps Newton's steps inside it, and makes
    equal models share their weight equally.
    """
    informative = np.isfinite(left_out).any(axis=1)
    densities = np.exp(left_out - left_out.max(axis=1, keepdims=True))[informative]
    shares, count = weights[informative] / weights[informative].sum(), left_out.shape[1]
    x = np.full(count, 1 / count)
    for barrier in np.geomspace(0.1, 1e-11, 11):
        for _ in range(50):
            responsibilities = densities * x / (densities @ x)[:, None]
            gradient = shares @ responsibilities + barrier - x
            curvature = (responsibilities.T * shares) @ responsibilities + barrier * np.eye(count)
            step = np.linalg.solve(curvature, gradient)
            x *= 1 + step / max(1, -2 * step.min(), step.max())
            if gradient @ step < 1e-4 * barrier:
                break
    x[x < 1e-7] = 0
    return np.asarray(x / x.sum())
