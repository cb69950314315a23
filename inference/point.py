"""A point estimate found by search, with its standard errors and intervals."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from scipy import special

from triptych.errors import Finding
from triptych.inference.forecast import Forecast, PlugIn
from triptych.inference.profile import profile_ends
from triptych.inference.result import Estimate
from triptych.models.arrays import Array
from triptych.models.density import Method
from triptych.models.protocol import Problem, Rows
from triptych.models.ranges import Ranges


@dataclass(eq=False)
class PointEstimate(Estimate):
    problem: Problem
    method: Method
    theta: Array
    """Finite values that predict as the estimate does, even where that is a limit."""
    reported: Array
    known: Array
    """Whether each parameter has a standard error."""
    root: Array
    """Of θ's covariance."""
    blind: Array
    """Directions in θ, as rows, that the data cannot see."""
    log_likelihood: float
    free_parameters: int
    df: float
    """Finite where exact t theory holds; `sigma` is then the place of the noise."""
    sigma: int
    findings: tuple[Finding, ...]
    _profiles: dict[float, dict[int, float]] = field(default_factory=dict, init=False)

    def table(self, level: float, places: Array | None = None) -> dict[str, Array]:
        layout, tails = self.problem.layout, np.array([[(1 - level) / 2], [(1 + level) / 2]])
        sd = np.where(self.known, np.linalg.norm(self.root, axis=1), np.nan)
        sd[layout.fixed] = 0
        # Wald intervals on a log or logit scale, so that they stay inside the support.
        ranges = Ranges(layout.lower, layout.upper)
        centre = ranges.straighten(self.theta[None])
        reach = special.stdtrit(self.df, tails) * sd / ranges.slopes(centre)[0]
        ends = np.where(sd == 0, self.theta, ranges.bend(centre + reach))
        if np.isfinite(self.df):
            squares = self.problem.count * self.theta[self.sigma] ** 2
            ends[:, self.sigma] = np.sqrt(squares / special.chdtri(self.df, tails[:, 0]))
        top = self.reported == layout.upper
        edge = np.flatnonzero(~self.known & (top | (self.reported == layout.lower))).tolist()
        if edge and np.isfinite(self.log_likelihood):
            if level not in self._profiles:
                density = self.problem.density(self.method)
                self._profiles[level] = profile_ends(
                    density, layout, {j: top[j] for j in edge}, level
                )
            ends[:, edge] = layout.lower[edge], layout.upper[edge]
            for j, end in self._profiles[level].items():
                ends[0 if top[j] else 1, j] = end
        columns = {"estimate": self.reported, "sd": sd, "lower": ends[0], "upper": ends[1]}
        return {k: v[layout.shown if places is None else places] for k, v in columns.items()}

    def forecast(self, rows: Rows) -> Forecast:
        return PlugIn(
            rows, self.theta, self.root, self.df, self.blind, bool(np.isinf(self.reported).any())
        )

    def draws(self) -> Array:
        return self.reported[None, None]

    def stored(self) -> dict[str, Any]:
        return {
            f.name: getattr(self, f.name)
            for f in fields(self)[2:]
            if f.init and f.name != "findings"
        }
