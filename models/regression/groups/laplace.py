"""The likelihood with group effects integrated out by Laplace, which is exact if they are normal.

    log p(y) = ℓ(û) − û'û / 2 − log |P| / 2,    P = I + Λ'Z'WZΛ,

where ℓ is the rows' log density and û maximises the first two terms.
"""

from copy import copy
from itertools import product

import numpy as np

from triptych.models.numerics.arrays import Array
from triptych.models.numerics.chains import Autoregression
from triptych.models.numerics.small import times, transposed
from triptych.models.regression.groups.conditional import Conditional, Given
from triptych.models.regression.groups.precision import Precision
from triptych.models.regression.likelihood import Likelihood


class AroundModes(Likelihood):
    """A likelihood that needs û at each γ. `guess` starts the search for that."""

    def __init__(self, conditional: Conditional, guess: Array | None = None) -> None:
        self._rows, self.mapping, self.cost = conditional, conditional.mapping, conditional.cost
        self._guess, self._in_turn = guess, False

    def in_turn(self) -> Likelihood:
        other = copy(self)
        other._in_turn = self._rows.one_mode
        return other

    def _start(self, gamma: Array) -> Array | None:
        """Later points of a batch are near the first, whose mode starts theirs."""
        return self._guess if len(gamma) == 1 else self._rows.start(gamma[0], self._guess)

    def _mode(self, given: Given, guess: Array | None, tolerance: float) -> tuple[Array, Precision]:
        u, precision = self._rows.mode(given, guess, tolerance)
        if self._in_turn and u.shape[1] == 1 and np.isfinite(u).all():
            self._guess = u
        return u, precision


class Laplace(AroundModes):
    def near(self, gamma: Array) -> "Laplace":
        rows = self._rows
        return Laplace(rows, rows.start(gamma, self._guess)) if rows.one_mode else self

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        """Values and, at `order` 1, gradients."""
        rows = self._rows
        if order:
            guess = self._start(gamma)
            found = rows.in_batches(
                lambda own: self._with_gradient(gamma[own], guess), len(gamma), 4 * self.cost
            )
            return [found[:, 0].copy(), found[:, 1:]]

        def values_of(batch: slice) -> Array:
            u, precision = rows.mode(given := rows.given(gamma[batch]), self._guess)
            return np.asarray(rows.penalised(given, u) - precision.log_determinant / 2)

        return [rows.in_batches(values_of, len(gamma))]

    def bias(self, gamma: Array) -> float:
        """Roughly how many standard errors the approximation moves an sd by.

        Each row leaves out ℓ⁗h² / 8 + 5ℓ‴²h³ / 24, which grows about as the sd's cube, and its
        log has the information 2 Σ (Wh)². Only the mean's effects are counted.
        """
        rows, given = self._rows, self._rows.given(gamma[None])
        u, precision = rows.mode(given, self._guess)
        h, a = self._leverages(given, precision)[0][0], rows.pattern.moved[0]
        second, third, fourth = rows.at(
            given, rows.ZLambda(given, u), *((a,) * n for n in (2, 3, 4))
        )
        left_out = np.sum(fourth * h**2 / 8 + 5 * third**2 * h**3 / 24)
        return float(3 * abs(left_out) / np.sqrt(2 * np.sum(np.square(second * h)) + 1e-300))

    def _leverages(self, given: Given, precision: Precision) -> tuple[Array, list[Array]]:
        """h = diag(ZΛP⁻¹Λ'Z'), and −Z'WZΛP⁻¹ summed over groups, which is d(−log |P| / 2)/dΛ."""
        pattern, by_Lambda = self._rows.pattern, [np.zeros(x[:, :, 0].shape) for x in given.Lambda]
        h = np.zeros((pattern.Z.shape[0] * len(pattern.moved), draws := by_Lambda[0].shape[-1]))
        for (s, t), inverse in precision.covariances.items():
            ZtWZ, left = precision.ZtWZ[s, t], given.Lambda[s]
            half = times(inverse, transposed(given.Lambda[t]))
            h += (1 + (s != t)) * (
                pattern.cells[s, t].products.T @ times(left, half).reshape(-1, draws)
            )
            by_Lambda[s] -= times(ZtWZ, transposed(half)).sum(axis=2)
            if s != t:
                by_Lambda[t] -= times(transposed(ZtWZ), times(left, inverse)).sum(axis=2)
        return h.reshape(len(pattern.moved) ** 2, -1, draws), by_Lambda

    def _with_gradient(self, gamma: Array, guess: Array | None) -> Array:
        """Rows of the value and the gradient. That is implicit, since log |P| moves with û too.

        With Kristensen et al.'s (2016) adjoint a = P⁻¹Λ'Z'(h ℓ‴ / 2), the derivative in an
        argument x of a row's density is ∂/∂x [ℓ + ℓ' ZΛa + ℓ″ h / 2], with primes for η. What is
        left of the slope at û goes into a too: as sigma vanishes, that cancels the rounding in ℓ'.
        """
        rows, given = self._rows, self._rows.given(gamma)
        u, precision = self._mode(given, guess, 1e-7 if self._in_turn else 1e-10)
        moved = rows.pattern.moved
        orders = [(), *zip(moved), *product(moved, moved)]
        wanted = [tuple(sorted((*by, x))) for by in orders for x in range(len(rows.predictors))]
        found = np.array(rows.at(given, rows.ZLambda(given, u), *wanted))
        [plain], once, twice = np.split(
            found.reshape(len(orders), -1, *found.shape[1:]), [1, 1 + len(moved)]
        )
        h, by_Lambda = self._leverages(given, precision)
        through_h = (h[:, None] * twice).sum(axis=0) / 2
        slope = rows.LambdatZt(given, (through_h + plain)[moved]) - rows.prior_times(
            given.series, u
        )
        adjoint = precision.solve(slope)
        by_argument = plain + (rows.ZLambda(given, adjoint)[:, None] * once).sum(axis=0) + through_h
        parts = by_Lambda, rows.outer(by_argument[moved], u), rows.outer(plain[moved], adjoint)
        gradient = rows.by_parameter(by_argument)
        gradient[:, rows.first_covariance :] = rows.by_covariance(
            gamma, [a + b + c for a, b, c in zip(*parts, strict=True)]
        )

        def through_prior(series: dict[int, Autoregression]) -> Array:
            other = Precision(rows.pattern, given.Lambda, precision.W, series)
            volume = sum(own.log_determinant for own in series.values()) - other.log_determinant
            return np.asarray(
                volume / 2 - ((u / 2 + adjoint) * rows.prior_times(series, u)).sum(axis=0)
            )

        gradient += rows.by_rho(gamma, through_prior)
        return np.column_stack([rows.penalised(given, u) - precision.log_determinant / 2, gradient])
