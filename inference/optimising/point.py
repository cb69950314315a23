"""A point estimate found by search, with its standard errors and intervals."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special

from triptych.errors import Finding
from triptych.inference.optimising.profile import balanced_ends, profile_ends
from triptych.inference.optimising.satterthwaite import Satterthwaite
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.predicting.plug_in import PlugIn, Uncertainty
from triptych.inference.result import Estimate
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.ranges import Ranges
from triptych.models.protocol.density import Method, ResidualTheory, Variances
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
    satterthwaite: Satterthwaite | None = None
    before_format_3: bool = False
    """Such a fit keeps its intervals: `root` has the effects' variances too, and sds are Wald's."""
    _profiles: dict[float, dict[int, float]] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_variances"}

    @cached_property
    def _variances(self) -> Variances | None:
        variances = None if self.before_format_3 else self.problem.variances(self.theta)
        if variances is None or (theory := self.residual_theory) is None:
            return variances
        return lambda slopes: variances(slopes) * theory.divisor / theory.df

    @property
    def _uncertainty(self) -> Uncertainty:
        df = np.inf if self.residual_theory is None else self.residual_theory.df
        return Uncertainty(self.theta, self.root, lambda _: df, lambda: self._variances)

    def _of_coefficients(self, places: Array | None) -> Uncertainty | None:
        """lmerTest's, at some `places`."""
        if (own := self.satterthwaite) is None:
            return None
        size = len(own.shift)
        places = np.arange(len(self.theta)) if places is None else places
        shift, root = (x[np.minimum(places, size - 1)] for x in (own.shift, own.root))
        inside = places < size
        return Uncertainty(self.theta[places] + shift * inside, root * inside[:, None], own.df)

    def _wald(self, own: Uncertainty, places: Array, tails: Array) -> Array:
        """The sd and the ends, on a log or logit scale so that they stay inside the support."""
        layout, latent = self.problem.layout, None
        if not layout.shown[places].any() and self._variances is not None:
            hidden, rows = np.count_nonzero(~layout.shown), np.arange(len(places))
            columns = places - (layout.size - hidden)
            latent = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(rows), hidden))
        sd = np.where(self.known[places], own.error(own.root, latent), np.nan)
        sd[layout.fixed[places]] = 0
        ranges = Ranges(layout.lower[places], layout.upper[places])
        centre = ranges.unconstrain(own.centre[None])
        reach = own.multiples(own.root, tails).T * sd / ranges.slopes(centre)[0]
        return np.vstack([sd, np.where(sd == 0, own.centre, ranges.constrain(centre + reach))])

    def _boundary_ends(self, level: float) -> dict[int, tuple[float, float]]:
        layout = self.problem.layout
        top = self.reported == layout.upper
        edge = np.flatnonzero(layout.shown & ~self.known & (top | (self.reported == layout.lower)))
        if not (len(edge) and np.isfinite(self.log_likelihood)):
            return {}
        if level not in self._profiles:
            density, rising = self.problem.density(self.method), {j: top[j] for j in edge.tolist()}
            self._profiles[level] = profile_ends(density, layout, rising, level)
        inner, lower, upper = self._profiles[level], layout.lower, layout.upper
        return {
            j: (inner.get(j, lower[j]), upper[j]) if top[j] else (lower[j], inner.get(j, upper[j]))
            for j in edge.tolist()
        }

    def table(self, level: float, places: Array | None = None) -> dict[str, Array]:
        tails = np.array([(1 - level) / 2, (1 + level) / 2])
        chosen = np.flatnonzero(self.problem.layout.shown) if places is None else places
        found = self._wald(self._uncertainty.of(chosen), chosen, tails)
        if places is None and (own := self._of_coefficients(chosen)) is not None:
            found = np.where(own.root.any(axis=1), self._wald(own, chosen, tails), found)
        if places is None and (theory := self.residual_theory) is not None:
            squares = theory.divisor * self.theta[theory.sigma] ** 2
            found[1:, theory.sigma] = np.sqrt(squares / special.chdtri(theory.df, tails))
        layout = self.problem.layout
        for i, j in enumerate(chosen) if places is None and not self.before_format_3 else ():
            if layout.groups[j] and 0 < found[0, i] < 1e6 * self.theta[j]:
                ends = balanced_ends(
                    self.theta[j], found[0, i], layout.groups[j], self.problem.count, level
                )
                found[1:, i] = np.clip(ends, layout.lower[j], layout.upper[j])
        for j, pair in self._boundary_ends(level).items() if places is None else ():
            found[1:, np.searchsorted(chosen, j)] = pair
        return dict(
            zip(("estimate", "sd", "lower", "upper"), (self.reported[chosen], *found), strict=True)
        )

    def forecast(self, rows: Rows) -> Forecast:
        diverges = bool(np.isinf(self.reported).any())
        small = self._of_coefficients(rows.places)
        return PlugIn(rows, self._uncertainty, small, self.null_space, diverges)

    def draws(self) -> Array:
        return self.reported[None, None]
