"""A point estimate found by search, with its standard errors and intervals."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from triptych.errors import Finding
from triptych.inference.optimising.profile import profile_ends
from triptych.inference.predicting.forecast import Forecast, PlugIn
from triptych.inference.result import Estimate
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.ranges import Ranges
from triptych.models.protocol.density import Method, ResidualTheory
from triptych.models.protocol.problem import Problem
from triptych.models.protocol.rows import Rows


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
    null_space: Array
    """Directions in θ, as rows, that the data cannot see."""
    log_likelihood: float
    free_parameters: int
    residual_theory: ResidualTheory | None
    findings: tuple[Finding, ...]
    _profiles: dict[float, dict[int, float]] = field(default_factory=dict, init=False)

    @property
    def _df(self) -> float:
        return np.inf if self.residual_theory is None else self.residual_theory.df

    def table(self, level: float, places: Array | None = None) -> dict[str, Array]:
        layout, tails = self.problem.layout, np.array([[(1 - level) / 2], [(1 + level) / 2]])
        sd = np.where(self.known, np.linalg.norm(self.root, axis=1), np.nan)
        sd[layout.fixed] = 0
        # Wald intervals on a log or logit scale, so that they stay inside the support.
        ranges = Ranges(layout.lower, layout.upper)
        centre = ranges.unconstrain(self.theta[None])
        reach = special.stdtrit(self._df, tails) * sd / ranges.slopes(centre)[0]
        ends = np.where(sd == 0, self.theta, ranges.constrain(centre + reach))
        if self.residual_theory is not None:
            sigma = self.residual_theory.sigma
            squares = self.problem.count * self.theta[sigma] ** 2
            ends[:, sigma] = np.sqrt(squares / special.chdtri(self._df, tails[:, 0]))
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
            rows,
            self.theta,
            self.root,
            self._df,
            self.null_space,
            bool(np.isinf(self.reported).any()),
        )

    def draws(self) -> Array:
        return self.reported[None, None]
