"""The effects' posterior given the parameters, ∝ exp(ℓ(u) − u'u / 2): its mode and its curvature.

Working with u, not b, makes a variance of zero an ordinary point.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from triptych.models.families.family import LOG_ROOT_TWO_PI
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.chains import Autoregression
from triptych.models.numerics.small import apply, transposed
from triptych.models.regression.fitted_rows import FittedRows
from triptych.models.regression.groups.precision import Pattern, Precision
from triptych.models.regression.structure import Structure
from triptych.runtime import in_threads, slices

COMPLEX_STEP = 1e-30
"""Λ's own derivatives are the imaginary parts after such a step (Squire and Trapp 1998)."""
_SAFE_STEP = 0.5  # in η, within which Newton's step on a concave density needs no check


class Given(NamedTuple):
    """A batch of parameters, as the rows and the effects see them."""

    arguments: list[Array]
    """Of each row's density, with the effects at zero."""
    Lambda: list[Array]
    """For one group of each grouping, shaped (k, k, 1, draws)."""
    series: dict[int, Autoregression]
    """The prior of u in those groupings in which it is not standard normal."""


def positive(W: Array) -> Array:
    """A stand-in for W that keeps P definite, where a row's density is not log-concave."""
    return np.asarray(np.abs(W) * np.eye(len(W))[:, :, None, None])


class Conditional(FittedRows):
    """γ ends with the covariance parameters."""

    def __init__(self, structure: Structure, apart: bool = False) -> None:
        super().__init__(structure, apart)
        self._terms, self.normal = structure.grouped, structure.is_normal
        self.pattern = pattern = Pattern(self.groupings, structure.absorbed is not None)
        self.first_covariance = len(self.mapping) - sum(len(t.parameters) for t in self._terms)
        first = self.first_covariance - self._terms[0].first
        self.series = {t: (own, first + own.first + 1) for t, own in structure.series.items()}
        """Each with the place of its ρ in γ."""
        self._factored: tuple[bytes, Precision] | None = None
        count = len(self.response.y) * len(pattern.moved)
        entries = sum(cells.rows.size for cells in pattern.cells.values())
        self.cost = (1 if self.normal else 2) * (
            count * 4 * self.family.row_cost + 60 * entries + pattern.tail**3 / 40
        )
        self.batch = max(1, int(2**16 / max(count, entries, pattern.tail**2)))

    def in_batches(self, work: Callable[[slice], Array], count: int, cost: float = 0) -> Array:
        """`work` on a few draws at a time. `cost` is what each takes beyond its mode."""
        batches = slices(count, self.batch)
        return np.concatenate(list(in_threads(work, batches, count * (self.cost + cost) / 10)))

    def factors(self, values: Array) -> list[Array]:
        """Each grouping's Λ, from the covariance parameters, a row for each."""
        first, ones = self._terms[0].first, np.ones((1, 1, *values.shape[1:]))
        return [
            np.array(
                t.factor(values[t.span.start - first : t.span.stop - first])
                if t.parameters
                else ones
            )[:, :, None]
            for t in self._terms
        ]

    def given(self, gamma: Array) -> Given:
        Lambda = self.factors(gamma[:, self.first_covariance :].T)
        series = {t: own.prior(gamma[:, place]) for t, (own, place) in self.series.items()}
        return Given(self.arguments(gamma), Lambda, series)

    def prior_times(self, series: Mapping[int, Autoregression], u: Array) -> Array:
        """Qu, where Q is the precision of u's prior."""
        flat, starts = self.pattern.flat, self.pattern.starts
        if not (flat or series):
            return u
        found = u.copy()
        found[:flat] = 0
        for t, prior in series.items():
            found[starts[t] : starts[t + 1]] = prior.times(u[starts[t] : starts[t + 1]])
        return found

    def by_rho(self, gamma: Array, function: Callable[[dict[int, Autoregression]], Array]) -> Array:
        """Derivatives in γ of a function of the series' priors, by central differences."""
        found, series = np.zeros(gamma.shape), self.given(gamma).series if self.series else {}
        for t, (own, place) in self.series.items():
            rho = gamma[:, place]
            step = 1e-4 * (1 - rho * rho)
            ahead, behind = (function(series | {t: own.prior(rho + h)}) for h in (step, -step))
            found[:, place] = (ahead - behind) / (2 * step)
        return found

    def at(self, given: Given, Zb: Array, *wanted: tuple[int, ...]) -> list[Array]:
        """`by_row`, with the effects added."""
        arguments = list(given.arguments)
        for place, shift in zip(self.pattern.moved, Zb, strict=True):
            arguments[place] = arguments[place] + shift
        return self.by_row(arguments, *wanted)

    def quadratic(self, given: Given, Zb: Array) -> tuple[Array, Array]:
        """Each row's score ℓ' and its W."""
        moved = self.pattern.moved
        pairs = [(min(a, b), max(a, b)) for a in moved for b in moved]
        found = np.array(self.at(given, Zb, *zip(moved), *pairs))
        return found[: len(moved)], -found[len(moved) :].reshape(len(moved), *Zb.shape)

    def ZLambda(self, given: Given, u: Array) -> Array:
        return self.pattern.spread(self.pattern.times(given.Lambda, u))

    def LambdatZt(self, given: Given, rows: Array) -> Array:
        return self.pattern.times([*map(transposed, given.Lambda)], self.pattern.gather(rows))

    def penalised(self, given: Given, u: Array) -> Array:
        """ℓ(u) − u'Qu / 2 + log |Q| / 2."""
        [density] = self.at(given, self.ZLambda(given, u), ())
        squares = np.einsum("ed,ed->d", u, self.prior_times(given.series, u))
        total = np.ones(len(density)) @ density - squares / 2
        total += sum(own.log_determinant for own in given.series.values()) / 2
        flat = self.pattern.flat  # whose integrals have no normal prior to cancel their 2π
        return np.asarray(total + self.constant + flat * LOG_ROOT_TWO_PI)

    def _precision(self, given: Given, W: Array) -> tuple[Precision, Array]:
        """With `positive` curvature in the groups that would otherwise leave it no factor."""
        if self.normal:  # P ignores β, so the last one often serves
            factors = (own.factors for own in given.series.values())
            key = b"".join(x.tobytes() for x in (*given.Lambda, *given.arguments[1:], *factors))
            if (last := self._factored) is None or key != last[0]:
                self._factored = last = key, Precision(self.pattern, given.Lambda, W, given.series)
            return last[1], W
        for _ in range(3):
            precision = Precision(self.pattern, given.Lambda, W, given.series)
            if np.isfinite(precision.log_determinant).all():
                break
            W = np.where(precision.indefinite[self.pattern.groupings[0].codes], positive(W), W)
        return precision, W

    def newton(self, given: Given, Zb: Array) -> tuple[Array, Precision, Array]:
        """A step of penalised least squares, u = P⁻¹Λ'Z'(ℓ' + WZb); with P and W."""
        score, W = self.quadratic(given, Zb)
        precision, W = self._precision(given, W)
        return precision.solve(self.LambdatZt(given, score + apply(W, Zb))), precision, W

    def mode(
        self, given: Given, guess: Array | None = None, tolerance: float = 1e-10
    ) -> tuple[Array, Precision]:
        """û, by steps that are halved until they rise: lme4's PIRLS.

        P is that of a point within `tolerance` of û, which is itself far more accurate.
        """
        u = np.zeros((self.pattern.starts[-1], given.Lambda[0].shape[-1]))
        if self.normal:
            return self.newton(given, self.ZLambda(given, u))[:2]
        u, best = u if guess is None else guess + u, None
        Zb = self.ZLambda(given, u)
        for _ in range(100):
            target, precision, _ = self.newton(given, Zb)
            step, before, Zb = target - u, Zb, self.ZLambda(given, target)
            if not (self.one_mode and np.abs(Zb - before).max() < _SAFE_STEP):
                best = self.penalised(given, u) if best is None else best
                if guess is not None:  # which may be worse than none
                    cold, guess = self.penalised(given, 0 * np.nan_to_num(u)), None
                    if (lost := ~(best >= cold)).any():
                        Zb = self.ZLambda(given, u := np.where(lost, 0, u))
                        best = np.fmax(best, cold)
                        continue
            else:
                best = None
            if not (np.abs(step) > tolerance).any():
                return np.where(np.isfinite(step), target, u), precision
            if best is not None:
                best, step = self._rising(given, u, step, best)
                Zb = self.ZLambda(given, u + step)
            u, guess = u + step, None
        return u, precision

    def _rising(self, given: Given, u: Array, step: Array, best: Array) -> tuple[Array, Array]:
        """The height after the step, and the step, halved where it would fall."""
        for _ in range(40):
            value, finite = self.penalised(given, u + step), np.isfinite(best + step.sum(0))
            if not (worse := finite & ~(value >= best - 1e-9 * np.abs(best))).any():
                break
            step[:, worse] /= 2
        return value, step

    def start(self, gamma: Array, guess: Array | None) -> Array | None:
        """û at one γ, from which the modes at others nearby are soon found."""
        if self.normal:
            return None
        u = self.mode(self.given(gamma[None]), guess, 1e-5)[0]
        return u if np.isfinite(u).all() else None

    @property
    def one_mode(self) -> bool:
        """Whether û is sure to be the same from any start."""
        return self.family.unimodal and len(self.pattern.moved) == 1

    def effects(self, gamma: Array, guess: Array | None = None) -> Array:
        """The modes of b, a row for each γ."""
        if guess is None and len(gamma) > 1 and self.one_mode:
            guess = self.start(gamma[0], None)

        def modes(batch: slice) -> Array:
            given = self.given(gamma[batch])
            return self.pattern.times(given.Lambda, self.mode(given, guess, 1e-6)[0]).T

        return self.in_batches(modes, len(gamma))

    def outer(self, rows: Array, u: Array, by_group: bool = False) -> list[Array]:
        """By grouping, the derivative of x'ZΛu in Λ for the `rows` x, shaped (k, k, draws).

        For one draw, the last axis may instead hold each group's part.
        """
        pairs = zip(
            self.pattern.split(self.pattern.gather(rows)), self.pattern.split(u), strict=True
        )
        return [np.einsum(f"igd,jgd->ij{'g' if by_group else 'd'}", *pair) for pair in pairs]

    def by_covariance(self, gamma: Array, by_Lambda: Sequence[Array]) -> Array:
        """The chain rule, from derivatives in each Λ to those in its parameters, a row a draw."""
        values = gamma[:, self.first_covariance :].T
        nudged = values[:, :, None] + COMPLEX_STEP * 1j * np.eye(len(values))[:, None]
        pairs = zip(by_Lambda, self.factors(nudged), strict=True)
        total = sum(np.einsum("ijd,ijdp->dp", g, x[:, :, 0].imag) for g, x in pairs)
        return np.asarray(total / COMPLEX_STEP)
