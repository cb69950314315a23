"""A posterior held as draws."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from arviz_stats.base import array_stats

from triptych.errors import Finding
from triptych.inference.diagnostics import CHECKS, hardly_informed
from triptych.inference.forecast import Forecast, Mixture
from triptych.inference.moments import centres
from triptych.inference.result import Result
from triptych.models.arrays import Array
from triptych.models.density import Method
from triptych.models.protocol import Problem, Rows, equal_tailed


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
        widths = np.where(fixed, np.nan, np.ptp(self.problem.prior_interval(level), 0)[chosen])
        checks = dict(zip(CHECKS, self.checks[:, chosen], strict=True))
        checks["mcse"] = np.where(heavy, np.nan, checks["mcse"])
        return columns | checks | {"contraction": 1 - (upper - lower) / widths}

    def wide(self) -> Array:
        """Which of the parameters shown the data hardly informed."""
        problem, closed, layout = self.problem, self.problem.closed_form, self.problem.layout
        prior = closed.conditional_prior_interval(0.95) if closed else problem.prior_interval(0.95)
        shown = layout.shown
        ends = equal_tailed(self.flat[:, shown], 0.95)
        return hardly_informed(ends, prior[:, shown], layout.lower[shown], layout.upper[shown])

    def forecast(self, rows: Rows) -> Forecast:
        return Mixture(rows, self.flat)

    def draws(self) -> Array:
        return self.chains

    def stored(self) -> dict[str, Any]:
        return {"sampler": self.sampler, "checks": self.checks, "medians": self.medians}
