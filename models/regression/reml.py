"""Restricted maximum likelihood: the likelihood with the mean's coefficients integrated out.

    ℓ_R(φ) = max over β of ℓ(β, φ) − log |X'V⁻¹X| / 2 + p log(2π) / 2,

for a normal outcome with the covariance V(φ) (Harville 1977). The added terms do not involve β, so
one search over β and φ together finds it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from triptych.models.numerics.arrays import Array
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.fitted_rows import FittedRows
from triptych.models.regression.groups.conditional import Conditional
from triptych.models.regression.groups.precision import Precision, inverse_factors
from triptych.models.regression.likelihood import Likelihood
from triptych.models.regression.smooths.penalty import Penalty
from triptych.models.regression.structure import Structure
from triptych.runtime import slices


class Reml(Likelihood):
    """`columns` is dγ/dv for well-conditioned coordinates v of β; `log_volume` is log |dβ/dv|.

    `penalty` gives the precision in v that the prior of any curves adds.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        rows: FittedRows,
        columns: Array,
        log_volume: float,
        penalty: Callable[[], Array | float],
    ) -> None:
        self._penalty = penalty
        self._likelihood, self._rows = likelihood, rows
        self.mapping, mean = likelihood.mapping, rows.predictors[0]
        self._X = mean.columns(slice(None), len(rows.response.y)).T @ columns[mean.places]
        self.cost = likelihood.cost + self._X.size
        self._constant = log_volume + self._X.shape[1] * np.log(2 * np.pi) / 2
        self._variance = slice(mean.places.stop, None)

    def _factor(self, gamma: Array) -> tuple[Array, Array, Array, Array]:
        """For each γ: T with T'T = (X'V⁻¹X)⁻¹; W; and the residuals R and effects U of X's columns.

        X'V⁻¹X = R'WR + U'QU, where U = P⁻¹Λ'Z'WX and R = X − ZΛU. The last two have an axis of γ,
        and then one of rows or effects.
        """
        rows, count, width = self._rows, len(gamma), self._X.shape[1]
        W = -rows.by_row(rows.arguments(gamma), (0, 0))[0]
        R, U = np.tile(self._X, count), (QU := np.zeros((0, count * width)))
        if isinstance(rows, Conditional):  # one γ's precision takes many columns, or each its own
            each = width if count > 1 else 1
            given, wide = rows.given(gamma.repeat(each, axis=0)), W.repeat(each, axis=1)
            precision = Precision(rows.pattern, given.Lambda, wide, given.series)
            U = precision.solve(rows.LambdatZt(given, wide * R))
            R, QU = R - rows.ZLambda(given, U)[0], rows.prior_times(given.series, U)
            if rows.series:  # sigma may vanish, and then W magnifies the rounding in R
                R -= rows.ZLambda(given, precision.solve(rows.LambdatZt(given, wide * R) - QU))[0]
        R, U, QU = (x.reshape(len(x), count, width).transpose(1, 0, 2) for x in (R, U, QU))
        information = U.mT @ QU + R.mT @ (W.T[..., None] * R)
        return inverse_factors(information + self._penalty()), W, R, U

    def covariance(self, gamma: Array) -> Array:
        """Of v."""
        [T] = self._factor(gamma[None])[0]
        return np.asarray(T.T @ T)

    def _terms(self, gamma: Array, order: int) -> Array:
        """The added terms, and their gradient: by the envelope theorem, U can be held still."""
        rows, (T, W, R, U) = self._rows, self._factor(gamma)
        values = np.log(T.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True) + self._constant
        if not order:
            return np.asarray(values)
        R, [third] = R @ T.mT, rows.by_row(rows.arguments(gamma), (0, 0, 1))
        gradients = rows.by_parameter([0 * third, third * np.square(R).sum(axis=2).T / 2])
        if isinstance(rows, Conditional):
            sums = rows.outer(np.hstack([*(W.T[..., None] * R)]), np.hstack([*(U @ T.mT)]))
            by_Lambda = [own.reshape(*own.shape[:2], len(gamma), -1).sum(axis=-1) for own in sums]
            gradients[:, rows.first_covariance :] = rows.by_covariance(gamma, by_Lambda)

            def quadratic(u: Array, series: Any) -> Array:
                return np.asarray(-(u * rows.prior_times(series, u)).sum(axis=0) / 2)

            for u in (U @ T.mT).T if rows.series else ():
                gradients += rows.by_rho(gamma, partial(quadratic, u))
        return np.hstack([values, gradients])

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        _, first, codes = np.unique(gamma[:, self._variance], True, True, axis=0)
        batches = slices(len(first), getattr(self._rows, "batch", 1) / self._X.shape[1])
        terms = np.vstack([self._terms(gamma[first[own]], order) for own in batches])[codes.ravel()]
        totals, added = self._likelihood(gamma, order), (terms[:, 0], terms[:, 1:])
        return [total + term for total, term in zip(totals, added, strict=False)]


class FewerRows(Likelihood):
    """Least squares with `count` means integrated out, which adds count · log σ and a constant."""

    has_hessian = True

    def __init__(self, likelihood: Likelihood, count: float, constant: float) -> None:
        self._likelihood, self._count, self._constant = likelihood, count, constant
        self.mapping, self.cost = likelihood.mapping, likelihood.cost

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        totals, sigma = self._likelihood(gamma, order), gamma[:, -1]
        totals[0] = totals[0] + self._count * np.log(np.sqrt(2 * np.pi) * sigma) + self._constant
        if order:
            totals[1][:, -1] += self._count / sigma
        if order > 1:
            totals[2][-1, -1] += self._count / sigma[0] ** 2
        return totals


def restricted(
    structure: Structure,
    likelihood: Likelihood,
    frame: Coordinates,
    rows: Callable[[], FittedRows],
    penalty: Penalty | None,
) -> Likelihood:
    """Over the mean's coefficients that are neither fixed nor aliased."""
    own = frame.places < structure.mean.span.stop
    basis = frame.basis[:, own]
    if not own.any():
        return likelihood
    if not structure.is_least_squares:
        log_volume = np.linalg.slogdet(basis[frame.places[own]])[1]
        return Reml(
            likelihood,
            rows(),
            likelihood.mapping @ basis,
            log_volume,
            lambda: 0.0 if penalty is None else penalty.curvature()[np.ix_(own, own)],
        )
    total = structure.count * structure.precision
    columns = np.sqrt(total) * structure.mean.geometry.triangle[:, frame.places[own]]
    return FewerRows(
        likelihood, own.sum(), -np.log(np.abs(np.linalg.qr(columns, "r").diagonal())).sum()
    )
