"""The three answers of a conjugate problem, all in closed form."""

from __future__ import annotations

from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse, special

from triptych import limits, seeds
from triptych.errors import Finding, listing
from triptych.inference.predicting.delta import Delta, Linearised, Uncertainty
from triptych.inference.predicting.exact_forecasts import ExactPlugIn, ExactPredictive, exact_draws
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.predicting.quantiles import tails
from triptych.inference.predicting.uncertain import Draws, Uncertain
from triptych.inference.result import Estimate, Result
from triptych.inference.sampling.diagnostics import WIDE, hardly_informed, width_findings
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.closed_form import ClosedForm
from triptych.models.protocol.density import Method, Variances
from triptych.models.protocol.problem import Problem
from triptych.models.protocol.rows import Rows

_CHAINS, _DRAWS = 4, 1000


def _closed(problem: Problem) -> ClosedForm:
    assert problem.closed_form is not None
    return problem.closed_form


def _named(problem: Problem, flags: Array) -> str:
    """The flagged parameters for a message, without spelling out every segment's name."""
    closed, places = _closed(problem), np.flatnonzero(flags)
    width = 1 if closed.segments is None else len(closed.segments)
    names = [
        closed.parameter_names[j // width]
        + ("" if closed.segments is None else f" of {closed.segments[j % width]}")
        for j in places[:8]
    ]
    return listing(names) + f" and {len(places) - 8:,} more" * (len(places) > 8)


def _root(closed: ClosedForm, centre: Array, sd: Array) -> sparse.csr_array:
    """Of θ's covariance. Only a segment's shares m are correlated, as diag(m) − mm' is."""
    if not closed.classes:
        return sparse.diags_array(sd, format="csr")
    m = centre.reshape(len(closed.parameter_names), -1)
    scale = sd.reshape(m.shape) / np.sqrt(m * (1 - m))
    i, j, segment = np.indices((len(m), *m.shape)).reshape(3, -1)
    values = scale[i, segment] * ((i == j) - m[i, segment]) * np.sqrt(m[j, segment])
    return sparse.csr_array((values, (i * m.shape[1] + segment, j * m.shape[1] + segment)))


def _covariance(result: Result) -> Array:
    table = result.table(0.5)
    root = _root(_closed(result.problem), table["estimate"], table["sd"])
    return np.asarray((root @ root.T).toarray())


class ExactEstimate(Estimate):
    def __init__(self, problem: Problem, method: Method) -> None:
        self.problem, self.method = problem, method
        self._theta, sd, _ = _closed(problem).peak(method, np.zeros(0))
        self._sd = sd
        unknown = np.isnan(self._theta)
        edge = (
            ~unknown
            & np.isnan(sd)
            & ((self._theta == 0) | (self._theta == 1) | np.isinf(self._theta))
        )
        messages = {
            "boundary": (
                edge,
                "is on the boundary, where it calls outcomes impossible that merely have not "
                "happened yet. The interval comes from the profile; Bayes stays inside.",
            ),
            "no_estimate": (unknown, "does not exist, for want of data, and is shown as NaN."),
        }
        self.findings = tuple(
            Finding(code, f"The estimate of {_named(problem, flags)} {message}")
            for code, (flags, message) in messages.items()
            if flags.any()
        )

    @property
    def log_likelihood(self) -> float:  # type: ignore[override]
        return float(self.problem.log_likelihood(self._theta[None])[0])

    @property
    def free_parameters(self) -> int:  # type: ignore[override]
        return _closed(self.problem).free_parameters

    def table(self, level: float, places: Array | None = None) -> dict[str, Array]:
        estimate, sd, (lower, upper) = _closed(self.problem).peak(
            self.method, np.array(tails(level))
        )
        columns = {"estimate": estimate, "sd": sd, "lower": lower, "upper": upper}
        if self.method == "ml":
            t = np.where(self.problem.layout.lower < 0, np.abs(estimate / sd), np.nan)
            columns["p_value"] = 2 * special.stdtr(_closed(self.problem).residual_df, -t)
        return columns

    @property
    def _uncertainty(self) -> Uncertainty:
        """A sum over segments has the degrees of freedom (Σ v)² / Σ (v² / ν) (Welch 1947)."""
        closed = _closed(self.problem)
        nu = closed.residual_df if self.method == "ml" else np.full(len(self._sd), np.inf)

        def df(_: Array, slopes: Any) -> Array | float:
            if slopes is None or np.isinf(nu).all():
                return np.inf
            parts = slopes.power(2).multiply(self._sd**2).tocsr()
            noise = parts.power(2) @ (1 / nu)
            return np.where(noise > 0, parts.sum(axis=1) ** 2 / noise, np.inf)

        variances = cache(lambda: Variances.from_root(_root(closed, self._theta, self._sd)))
        return Uncertainty(self._theta, np.zeros((len(self._theta), 0)), df, variances)

    def parameters(self, places: Array) -> Uncertain:
        own, chosen = self._uncertainty.of(places), sparse.eye_array(len(self._sd), format="csr")
        return Linearised(own.centre, own.root, chosen[places], Delta(own))

    def covariance(self) -> Array:
        return _covariance(self)

    def forecast(self, rows: Rows) -> Forecast:
        return ExactPlugIn(rows, self._uncertainty, _closed(self.problem), self.method)

    def draws(self) -> Array:
        return self._theta[None, None]


class ExactPosterior(Result):
    method: Method = "bayes"
    sampler = "exact"

    def __init__(self, problem: Problem, seed: int | None) -> None:
        self.problem, self._seed = problem, seed

    @cached_property
    def findings(self) -> tuple[Finding, ...]:  # type: ignore[override]
        problem, laws, found = self.problem, _closed(self.problem).marginals(), []
        if not laws:
            return ()
        sd = np.concatenate([law.call("std") for law in laws])
        if (endless := ~np.isfinite(sd)).any():
            message = (
                f"The posterior of {_named(problem, endless)} has tails so heavy that its standard "
                "deviation, and perhaps its mean, does not exist. The interval still holds."
            )
            found.append(Finding("undefined_moment", message))
        # Quantiles are slow. These laws' 95% intervals are under 4.6 standard deviations wide.
        prior, layout = _closed(problem).conditional_prior_interval(0.95), problem.layout
        doubtful = ~(4.6 * sd < (1 - WIDE) * np.ptp(prior, axis=0))
        if not doubtful.any():
            return tuple(found)
        q, wide = np.array(tails(0.95))[:, None], doubtful.copy()
        parts = zip(laws, np.split(doubtful, len(laws)), strict=True)
        ends = np.hstack([law[own].quantile(q) for law, own in parts])
        support = layout.lower[doubtful], layout.upper[doubtful]
        wide[doubtful] = hardly_informed(ends, prior[:, doubtful], *support)
        return (*found, *width_findings(wide, lambda: _named(problem, wide)))

    def table(self, level: float, places: Array | None = None) -> dict[str, Array]:
        ends, nothing = np.array(tails(level))[:, None], np.zeros((4, 0))
        laws = _closed(self.problem).marginals()
        parts = [[law.call("mean"), law.call("std"), *law.quantile(ends)] for law in laws]
        estimate, sd, lower, upper = np.hstack([nothing, *parts])
        contraction = 1 - (upper - lower) / np.ptp(self.problem.prior.interval(level), axis=0)
        return {
            "estimate": estimate,
            "sd": sd,
            "lower": lower,
            "upper": upper,
            "contraction": contraction,
        }

    def forecast(self, rows: Rows) -> Forecast:
        stream = partial(seeds.stream, self._seed, purpose="averages")
        return ExactPredictive(rows, _closed(self.problem), stream)

    def parameters(self, places: Array) -> Uncertain:
        rng = seeds.stream(self._seed, self.problem.digest, "parameters")
        return Draws(_closed(self.problem).draw_at(places, exact_draws(len(places)), rng))

    def covariance(self) -> Array:
        return _covariance(self)

    def draws(self) -> Array:
        """Independent draws, always the same ones."""
        values = _CHAINS * _DRAWS * self.problem.layout.size
        limits.at_most(values, limits.STORED_VALUES, "Draws times parameters", "Use `posterior`.")
        return (
            _closed(self.problem)
            .draw(_CHAINS * _DRAWS, seeds.stream(self._seed, self.problem.digest, "posterior"))
            .reshape(_CHAINS, _DRAWS, -1)
        )
