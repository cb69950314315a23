"""A posterior held as draws."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from arviz_stats.base import array_stats

from triptych.errors import Finding, listing
from triptych.inference.predicting.forecast import Forecast, Mixture
from triptych.inference.predicting.moments import centres, heavy_tailed, median_finding
from triptych.inference.predicting.uncertain import Draws, Uncertain
from triptych.inference.result import Result
from triptych.inference.sampling.diagnostics import (
    CHECKS,
    convergence,
    hardly_informed,
    places_to_check,
    sampling_findings,
    width_findings,
)
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Method
from triptych.models.protocol.prior import equal_tailed
from triptych.models.protocol.problem import Problem
from triptych.models.protocol.rows import Rows


@dataclass(eq=False)
class Sample(Result):
    problem: Problem
    chains: Array
    """θ by chain and draw."""
    sampler: str
    recorded: dict[str, Array]
    checks: Array
    medians: Array
    """Which parameters are summarised by their median, being too heavy-tailed to average."""
    findings: tuple[Finding, ...] = ()
    method: Method = "bayes"

    @classmethod
    def checked(
        cls, problem: Problem, sampler: str, theta: Array, recorded: dict[str, Array], rng: Random
    ) -> Sample:
        layout, (chains, draws, width) = problem.layout, theta.shape
        theta = problem.completed(theta.reshape(-1, width), rng).reshape(chains, draws, -1)
        checks = convergence(theta, places_to_check(layout, theta))
        medians = layout.shown & ~np.isfinite(layout.upper - layout.lower)
        medians[medians] = heavy_tailed(theta[:, :, medians].reshape(theta[:, :, 0].size, -1).T)
        return cls(problem, theta, sampler, recorded, checks, medians)

    def diagnose(self) -> list[Finding]:
        """Whether the chains converged, the data informed each parameter, and the model fits."""
        layout, wide = self.problem.layout, self._wide()
        places = places_to_check(layout, self.chains)
        return [
            *sampling_findings(
                layout.names[places], self.checks[:, places], self.recorded["diverging"]
            ),
            *width_findings(wide, lambda: listing(layout.names[layout.shown][wide])),
            *[median_finding(listing(layout.names[self.medians]))] * bool(self.medians.any()),
            *self.problem.review(self.flat.mean(axis=0)),
        ]

    @property
    def flat(self) -> Array:
        return self.chains.reshape(-1, self.chains.shape[2])

    def table(self, level: float, places: Array | None = None) -> dict[str, Array]:
        layout = self.problem.layout
        chosen = np.flatnonzero(layout.shown) if places is None else places
        values, fixed = np.ascontiguousarray(self.flat[:, chosen].T), layout.fixed[chosen]
        lower, upper = array_stats.eti(np.sort(values), level).T
        heavy = self.medians[chosen]
        columns = {
            "estimate": np.where(fixed, values[:, 0], centres(values, heavy)),
            "sd": np.where(fixed, 0, np.where(heavy, np.nan, values.std(axis=1, ddof=1))),
            "lower": lower,
            "upper": upper,
        }
        if places is not None:
            return columns
        widths = np.where(fixed, np.nan, np.ptp(self.problem.prior.interval(level), 0)[chosen])
        checks = dict(zip(CHECKS, self.checks[:, chosen], strict=True))
        checks["mcse"] = np.where(heavy, np.nan, checks["mcse"])
        return columns | checks | {"contraction": 1 - (upper - lower) / widths}

    def _wide(self) -> Array:
        """Which of the parameters shown the data hardly informed."""
        problem, closed, layout = self.problem, self.problem.closed_form, self.problem.layout
        prior = closed.conditional_prior_interval(0.95) if closed else problem.prior.interval(0.95)
        shown = layout.shown
        ends = equal_tailed(self.flat[:, shown], 0.95)
        wide = hardly_informed(ends, prior[:, shown], layout.lower[shown], layout.upper[shown])
        return np.asarray(wide & ~np.isin(np.flatnonzero(shown), problem.prior.shrunk))

    def forecast(self, rows: Rows) -> Forecast:
        return Mixture(rows, self.flat)

    def parameters(self, places: Array) -> Uncertain:
        return Draws(self.flat[:, places].T)

    def covariance(self) -> Array:
        layout = self.problem.layout
        values = np.where(self.medians, np.nan, 1.0 * ~layout.fixed)[layout.shown]
        return np.atleast_2d(np.cov(self.flat[:, layout.shown] * values, rowvar=False))

    def draws(self) -> Array:
        return self.chains
