"""The likelihood with group effects integrated out: exact if Gaussian, otherwise by Laplace.

    log p(y) = ℓ(û) − û'û / 2 − log |P| / 2,    P = I + Λ'Z'WZΛ,

where ℓ is the rows' log density and û maximises the first two terms. Working with u, not b, makes
a variance of zero an ordinary point.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from triptych.models.families.row_density import by_row
from triptych.models.numerics.arrays import Array, Random
from triptych.models.numerics.small import cholesky, times, transposed
from triptych.models.regression.groups.precision import Pattern, Precision
from triptych.models.regression.likelihood import Likelihood
from triptych.models.regression.structure import Structure
from triptych.runtime import in_threads, slices

COMPLEX_STEP = 1e-30
"""Λ's own derivatives are the imaginary parts after such a step (Squire and Trapp 1998)."""


class _Given(NamedTuple):
    """A batch of parameters, as the rows and the effects see them."""

    fixed: Array
    """Xβ + offset."""
    auxiliaries: list[Array]
    Lambda: list[Array]
    """For one group of each grouping, shaped (k, k, 1, draws)."""


class MarginalLikelihood(Likelihood):
    """γ ends with the covariance parameters."""

    def __init__(self, structure: Structure) -> None:
        self._family, self._rows, self._terms = (
            structure.family,
            structure.response,
            structure.grouped,
        )
        self.predictors, self.mapping = structure.conditioned
        self.pattern = pattern = Pattern([term.grouping for term in self._terms])
        self.first_covariance = len(self.mapping) - sum(len(t.parameters) for t in self._terms)
        self._factored: tuple[bytes, Precision | None] = b"", None
        count, entries = len(self._rows.y), sum(c.rows.size for c in pattern.cells.values())
        steps = 1 if self._family.least_squares else 2
        self.cost = steps * (
            count * 4 * self._family.row_cost + 60 * entries + pattern.tail**3 / 40
        )
        self._batch = max(1, int(2**16 / max(count, entries, pattern.tail**2)))

    def factors(self, values: Array) -> list[Array]:
        """Each grouping's Λ, from the covariance parameters, a row for each."""
        first = self._terms[0].first
        own = (values[t.span.start - first : t.span.stop - first] for t in self._terms)
        return [np.array(t.factor(x))[:, :, None] for t, x in zip(self._terms, own, strict=True)]

    def given(self, gamma: Array) -> _Given:
        fixed, *auxiliaries = (own(gamma, slice(None), by_row=True) for own in self.predictors)
        return _Given(fixed, auxiliaries, self.factors(gamma[:, self.first_covariance :].T))

    def by_row(self, arguments: list[Array], *wanted: tuple[int, ...]) -> list[Array]:
        """Each row's ℓ or its derivatives, times its frequency."""
        values = by_row(self._family, self._rows.y, self._rows.size, arguments, *wanted)
        return [value * self._rows.weights[:, None] for value in values]

    def _at(self, given: _Given, Zb: Array, *wanted: tuple[int, ...]) -> list[Array]:
        return self.by_row([given.fixed + Zb, *given.auxiliaries], *wanted)

    def by_parameter(self, by_argument: Sequence[Array]) -> Array:
        """The chain rule, from each row's derivative in each predictor to those in γ."""
        pairs = zip(self.predictors, by_argument, strict=True)
        return np.concatenate([own.columns(slice(None), len(x)) @ x[:, 0] for own, x in pairs])

    def _ZLambda(self, given: _Given, u: Array) -> Array:
        return np.asarray(self.pattern.Z @ self.pattern.times(given.Lambda, u))

    def _LambdatZt(self, given: _Given, rows: Array) -> Array:
        return self.pattern.times([*map(transposed, given.Lambda)], self.pattern.Zt @ rows)

    def _penalised(self, given: _Given, u: Array) -> Array:
        """ℓ(u) − u'u / 2."""
        [density] = self._at(given, self._ZLambda(given, u), ())
        return np.asarray(density.sum(axis=0) - (u**2).sum(axis=0) / 2)

    def _newton(self, given: _Given, Zb: Array) -> tuple[Array, Precision, Array]:
        """A step of penalised least squares, u = P⁻¹Λ'Z'(ℓ' + WZb); with P and W."""
        first, second = self._at(given, Zb, (0,), (0, 0))
        last, precision = self._factored
        # A Gaussian outcome's P ignores β, so the last one often serves.
        reusable = self._family.least_squares
        key = b"".join(x.tobytes() for x in (*given.Lambda, *given.auxiliaries) if reusable)
        if precision is None or key != last or not reusable:
            precision = Precision(self.pattern, given.Lambda, -second)
            self._factored = key, precision
        return precision.solve(self._LambdatZt(given, first - second * Zb)), precision, -second

    def _mode(self, given: _Given, guess: Array | None = None) -> tuple[Array, Precision]:
        """û, by steps that are halved until they rise: lme4's PIRLS."""
        u = np.zeros((self.pattern.starts[-1], given.fixed.shape[1]))
        if self._family.least_squares:
            return self._newton(given, np.zeros(given.fixed.shape))[:2]
        best = self._penalised(given, u)
        if guess is not None and ((warm := self._penalised(given, guess + u)) > best).all():
            u, best = guess + u, warm
        for _ in range(100):
            step, precision, _ = self._newton(given, self._ZLambda(given, u))
            step -= u
            if not (np.abs(step) > 1e-10).any():
                break
            for _ in range(40):
                value, finite = (
                    self._penalised(given, u + step),
                    np.isfinite(best + step.sum(axis=0)),
                )
                if not (worse := finite & ~(value >= best - 1e-9 * np.abs(best))).any():
                    break
                step[:, worse] /= 2
            u, best = u + step, value
        return u, precision

    def _in_batches(self, work: Callable[[slice], Array], count: int) -> Array:
        batches = slices(count, self._batch)
        return np.concatenate(list(in_threads(work, batches, count * self.cost / 10)))

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        """Values and, at `order` 1, gradients."""
        if order:
            value, gradient, u = self._with_gradient(gamma[0], None)
            near = in_threads(lambda g: self._with_gradient(g, u), list(gamma[1:]), self.cost / 2)
            values, gradients, _ = zip((value, gradient, u), *near, strict=True)
            return [np.array(values), np.array(gradients)]

        def values_of(batch: slice) -> Array:
            u, precision = self._mode(given := self.given(gamma[batch]))
            return np.asarray(self._penalised(given, u) - precision.log_determinant / 2)

        return [self._in_batches(values_of, len(gamma))]

    def _leverages(self, given: _Given, precision: Precision) -> tuple[Array, list[Array]]:
        """h = diag(ZΛP⁻¹Λ'Z'), and −Z'WZΛP⁻¹ summed over groups, which is d(−log |P| / 2)/dΛ."""
        h, by_Lambda = np.zeros(given.fixed.shape), [np.zeros(x.shape[:2]) for x in given.Lambda]
        for (s, t), inverse in precision.covariances.items():
            ZtWZ, left = precision.ZtWZ[s, t], given.Lambda[s]
            half = times(inverse, transposed(given.Lambda[t]))
            h += (1 + (s != t)) * (
                self.pattern.cells[s, t].products.T @ times(left, half).reshape(-1, 1)
            )
            by_Lambda[s] -= times(ZtWZ, transposed(half)).sum(axis=(2, 3))
            if s != t:
                by_Lambda[t] -= times(transposed(ZtWZ), times(left, inverse)).sum(axis=(2, 3))
        return h, by_Lambda

    def _with_gradient(self, gamma: Array, guess: Array | None) -> tuple[float, Array, Array]:
        """By implicit differentiation, since log |P| moves with û too (Kristensen et al. 2016).

        With the adjoint a = P⁻¹Λ'Z'(h ℓ‴ / 2), the derivative in any argument x of a row's density
        is ∂/∂x [ℓ + ℓ' ZΛa + ℓ″ h / 2], where primes are derivatives in η.
        """
        pattern, given = self.pattern, self.given(gamma[None])
        u, precision = self._mode(given, guess)
        wanted = [(*by, x) for x in range(len(self.predictors)) for by in ((), (0,), (0, 0))]
        found = self._at(given, self._ZLambda(given, u), *wanted)
        h, by_Lambda = self._leverages(given, precision)
        adjoint = precision.solve(self._LambdatZt(given, h * found[2] / 2))
        ZLa = self._ZLambda(given, adjoint)
        by_argument = [
            plain + ZLa * once + h * twice / 2 for plain, once, twice in batched(found, 3)
        ]
        for rows, effects in ((by_argument[0], u), (found[0], adjoint)):
            pairs = zip(pattern.split(pattern.Zt @ rows), pattern.split(effects), strict=True)
            for total, (by_group, own) in zip(by_Lambda, pairs, strict=True):
                total += by_group[:, :, 0] @ own[:, :, 0].T
        values = gamma[self.first_covariance :]
        nudged = self.factors(values[:, None] + COMPLEX_STEP * 1j * np.eye(len(values)))
        pairs = zip(by_Lambda, nudged, strict=True)
        by_value = sum(np.einsum("ij,ijp->p", g, x[:, :, 0].imag) for g, x in pairs) / COMPLEX_STEP
        [value] = self._penalised(given, u) - precision.log_determinant / 2
        return value, np.concatenate([self.by_parameter(by_argument), by_value]), u

    def effects(self, gamma: Array) -> Array:
        """The conditional modes of b, a row for each γ."""

        def modes(batch: slice) -> Array:
            given = self.given(gamma[batch])
            return self.pattern.times(given.Lambda, self._mode(given)[0]).T

        return self._in_batches(modes, len(gamma))

    def covariance_roots(self, gamma: Array) -> list[Array]:
        """By grouping, a (k, k, groups) root of each group's block of ΛP⁻¹Λ', at one γ."""
        given = self.given(gamma[None])
        inverse = self._mode(given)[1].covariances
        return [
            times(Lambda, np.array(cholesky(inverse[t, t], floor=1e-300)))[..., 0]
            for t, Lambda in enumerate(given.Lambda)
        ]

    def quadratic(self, gamma: Array) -> tuple[Array, Array]:
        """Each row's W and ℓ', at one γ's mode."""
        given = self.given(gamma[None])
        first, second = self._at(given, self._ZLambda(given, self._mode(given)[0]), (0,), (0, 0))
        return -second[:, 0], first[:, 0]

    def weigh(
        self, gamma: Array, anchor: Array, rng: Random | None, effects: Array | None = None
    ) -> Array:
        """Rows of (log p(y, b | γ) − log q(b | γ), b), with b drawn from q unless given.

        q is normal with precision P, two Newton steps from the `anchor` effects. The first column
        is then an unbiased estimate of the marginal likelihood, and if Gaussian equals it.
        """
        noise = None if rng is None else rng.standard_normal((self.pattern.starts[-1], len(gamma)))
        start = (self.pattern.Z @ anchor)[:, None]

        def work(batch: slice) -> Array:
            given = self.given(gamma[batch])
            centre, precision, W = self._newton(given, start)
            if not self._family.least_squares:
                centre, precision, W = self._newton(given, self._ZLambda(given, centre))
            if noise is not None:
                u = centre + precision.backsolve(noise[:, batch])
                distance = (noise[:, batch] ** 2).sum(axis=0)
            else:
                assert effects is not None
                inverses = [np.linalg.pinv(Lambda.T, rtol=0).T for Lambda in given.Lambda]
                u = self.pattern.times(inverses, effects[batch].T)
                distance = ((u - centre) ** 2).sum(0) + (
                    W * self._ZLambda(given, u - centre) ** 2
                ).sum(0)
            weight = self._penalised(given, u) + (distance - precision.log_determinant) / 2
            return np.column_stack([weight, self.pattern.times(given.Lambda, u).T])

        return self._in_batches(work, len(gamma))
