"""A point estimate found by search, with its standard errors and intervals."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse, special

from triptych.errors import Finding
from triptych.inference.optimising.profile import balanced_ends, profile_ends
from triptych.inference.optimising.satterthwaite import Satterthwaite
from triptych.inference.predicting.delta import Delta, Linearised, Uncertainty
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.predicting.plug_in import PlugIn
from triptych.inference.predicting.uncertain import Uncertain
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
    free_parameters: float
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
        return variances.times(theory.divisor / theory.df)

    @property
    def _uncertainty(self) -> Uncertainty:
        theory = self.residual_theory or self.problem.sandwich
        df = np.inf if theory is None else theory.df
        return Uncertainty(self.theta, self.root, lambda *_: df, lambda: self._variances)

    def _of_coefficients(self, places: Array | None) -> Uncertainty | None:
        """lmerTest's, at some `places`."""
        if (own := self.satterthwaite) is None:
            return None
        size = len(own.shift)
        places = np.arange(len(self.theta)) if places is None else places
        shift, root = (x[np.minimum(places, size - 1)] for x in (own.shift, own.root))
        inside = places < size
        centre = self.theta[places] + shift * inside
        return Uncertainty(centre, root * inside[:, None], lambda slopes, _: own.df(slopes))

    def _among_latent(self, places: Array) -> Any:
        """Their slopes in the latent variables, if any is one whose variance is not in `root`."""
        first = np.flatnonzero(self.problem.layout.shown).max(initial=-1) + 1
        if not len(rows := np.flatnonzero(places >= first)) or self._variances is None:
            return None
        shape = len(places), len(self.theta) - first
        return sparse.csr_array((np.ones(len(rows)), (rows, places[rows] - first)), shape)

    def _wald(self, own: Uncertainty, places: Array, tails: Array) -> Array:
        """The sd, the ends and the p-value of zero, on a log or logit scale where θ is bounded."""
        layout = self.problem.layout
        sd = np.where(self.known[places], own.error(own.root, self._among_latent(places)), np.nan)
        sd[layout.fixed[places]] = 0
        ranges = Ranges(layout.lower[places], layout.upper[places])
        centre, zero = ranges.unconstrain(np.array([own.centre, np.zeros(len(places))]))[:, None]
        error = sd / ranges.slopes(centre)[0]
        ends = ranges.constrain(centre + own.multiples(own.root, tails).T * error)
        t = np.where(np.isfinite(zero) & (sd > 0), np.abs((centre - zero) / error), np.nan)
        p_values = 2 * special.stdtr(own.df(own.root, None), -t)
        return np.vstack([sd, np.where(sd == 0, own.centre, ends), p_values])

    def _boundary_ends(self, level: float) -> dict[int, tuple[float, float]]:
        layout = self.problem.layout
        top = self.reported == layout.upper
        edge = np.flatnonzero(layout.shown & ~self.known & (top | (self.reported == layout.lower)))
        if (curves := self.problem.curves) is not None:
            edge = np.setdiff1d(edge, curves.places)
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
            own_place = np.searchsorted(chosen, theory.sigma)
            found[1:3, own_place] = np.sqrt(squares / special.chdtri(theory.df, tails))
        layout = self.problem.layout
        for i, j in enumerate(chosen) if places is None and not self.before_format_3 else ():
            if layout.groups[j] and 0 < found[0, i] < 1e6 * self.theta[j]:
                ends = balanced_ends(
                    self.theta[j], found[0, i], layout.groups[j], self.problem.count, level
                )
                found[1:3, i] = np.clip(ends, layout.lower[j], layout.upper[j])
        for j, pair in self._boundary_ends(level).items() if places is None else ():
            found[1:3, np.searchsorted(chosen, j)] = pair
        if places is None and (curves := self.problem.curves) and np.isfinite(self.log_likelihood):
            ends = curves.intervals(self.theta, self.method, level)
            found[1:3, np.searchsorted(chosen, curves.places)] = ends
        names = "sd", "lower", "upper", *["p_value"] * (places is None and self.method == "ml")
        return {"estimate": self.reported[chosen]} | dict(zip(names, found, strict=False))

    def _small(self, places: Array) -> Uncertainty | None:
        """lmerTest's theory, if it covers all these places."""
        own, fixed = self._of_coefficients(places), self.problem.layout.fixed[places]
        return own if own and (own.root.any(axis=1) | fixed | ~self.known[places]).all() else None

    def parameters(self, places: Array) -> Uncertain:
        delta = Delta(self._uncertainty.of(places), self._small(places))
        known = self.known[places] | self.problem.layout.fixed[places]
        slopes = np.where(known[:, None], delta.directions, np.nan)
        return Linearised(self.reported[places], slopes, self._among_latent(places), delta)

    def covariance(self) -> Array:
        """lmerTest's coefficients are taken to be independent of the variances."""
        layout = self.problem.layout
        root = self.root[places := np.flatnonzero(layout.shown)]
        if (own := self._of_coefficients(places)) is not None:
            root = np.hstack([root * ~own.root.any(axis=1, keepdims=True), own.root])
        root = np.where(layout.fixed[places, None], 0, root)
        root[~(self.known | layout.fixed)[places]] = np.nan
        return np.asarray(root @ root.T)

    def wald(self, places: Array, sums: Array | None = None) -> tuple[float, int, float]:
        """F, and its two df, for zero in these parameters as the data see them, or in their `sums`.

        Where its independent parts have different df ν, those of F are 2E / (E − q), with
        E = Σ ν / (ν − 2) (Fai and Cornelius 1996).
        """
        own = self._of_coefficients(places) or self._uncertainty.of(places)
        seen = np.eye(len(places)) if sums is None else sums
        if sums is None and len(self.null_space) and self.null_space[:, places].any():
            seen = linalg.null_space(self.null_space[:, places], 1e-9).T
        slopes, values = seen @ own.root, seen @ own.centre
        if (
            not (q := len(seen))
            or not np.isfinite(slopes).all()
            or np.isinf(self.reported[places]).any()
        ):
            return np.nan, q, np.nan
        scales = np.linalg.norm(slopes, axis=1)
        if (
            not scales.all() or np.linalg.matrix_rank(slopes / scales[:, None], 1e-6) < q
        ):  # as with too few clusters
            return np.nan, q, np.nan
        statistic = np.square(np.linalg.lstsq(slopes / scales[:, None], values / scales)[0]).sum()
        nu = np.broadcast_to(own.df(np.linalg.svd(slopes, full_matrices=False)[2], None), q)
        E = np.sum(1 / (1 - 2 / nu))
        df = nu[0] if np.allclose(nu, nu[0]) else 2.0 if (nu <= 2).any() else 2 * E / (E - q)
        return float(statistic / q), q, float(df)

    def forecast(self, rows: Rows) -> Forecast:
        diverges = bool(np.isinf(self.reported).any())
        small = self._of_coefficients(rows.places)
        return PlugIn(
            rows, self._uncertainty, small, self.null_space, diverges, not self.known.all()
        )

    def predicting(self) -> Array:
        return self.theta[None]

    def draws(self) -> Array:
        return self.reported[None, None]
