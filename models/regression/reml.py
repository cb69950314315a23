"""Restricted maximum likelihood: the likelihood with the mean's coefficients integrated out.

    ℓ_R(φ) = max over β of ℓ(β, φ) − log |X'V⁻¹X| / 2 + p log(2π) / 2,

for a normal outcome with the covariance V(φ) (Harville 1977). The added terms do not involve β, so
one search over β and φ together finds it.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from triptych.models.numerics.arrays import Array
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.fitted_rows import FittedRows
from triptych.models.regression.groups.conditional import Conditional
from triptych.models.regression.groups.precision import Precision
from triptych.models.regression.likelihood import Likelihood
from triptych.models.regression.structure import Structure


class Reml(Likelihood):
    """`columns` is dγ/dv for well-conditioned coordinates v of β; `log_volume` is log |dβ/dv|."""

    def __init__(
        self, likelihood: Likelihood, rows: FittedRows, columns: Array, log_volume: float
    ) -> None:
        self._likelihood, self._rows = likelihood, rows
        self.mapping, mean = likelihood.mapping, rows.predictors[0]
        self._X = mean.columns(slice(None), len(rows.response.y)).T @ columns[mean.places]
        self.cost = likelihood.cost + self._X.size
        self._constant = log_volume + self._X.shape[1] * np.log(2 * np.pi) / 2
        self._variance = slice(mean.places.stop, None)

    def _factor(self, gamma: Array) -> tuple[Array, Array, Array, Array]:
        """T with TT' = (X'V⁻¹X)⁻¹; W; and the residuals R and effects U of X's columns.

        X'V⁻¹X = R'WR + U'U, where U = P⁻¹Λ'Z'WX and R = X − ZΛU.
        """
        rows, R, U = self._rows, self._X, np.zeros((0, self._X.shape[1]))
        [second] = rows.by_row(rows.arguments(gamma[None]), (0, 0))
        if isinstance(rows, Conditional):
            given = rows.given(gamma[None])
            U = Precision(rows.pattern, given.Lambda, -second).solve(
                rows.LambdatZt(given, -second * R)
            )
            R = R - rows.ZLambda(given, U)[0]
        penalised = U[rows.pattern.flat :] if isinstance(rows, Conditional) else U
        factor, failed = linalg.lapack.dpotrf(penalised.T @ penalised - R.T @ (second * R))
        return linalg.lapack.dtrtri(factor)[0] * (np.nan if failed else 1), -second, R, U

    def covariance(self, gamma: Array) -> Array:
        """Of v."""
        T = self._factor(gamma)[0]
        return np.asarray(T @ T.T)

    def _term(self, gamma: Array, order: int) -> Array:
        """The added terms, and their gradient: by the envelope theorem, U can be held still."""
        rows, (T, W, R, U) = self._rows, self._factor(gamma)
        value = np.log(T.diagonal()).sum() + self._constant
        if not order:
            return np.array([value])
        R, [third] = R @ T, rows.by_row(rows.arguments(gamma[None]), (0, 0, 1))
        gradient = rows.by_parameter(
            [0 * third, third * np.square(R).sum(axis=1, keepdims=True) / 2]
        )
        if isinstance(rows, Conditional):
            by_Lambda = [own.sum(axis=-1, keepdims=True) for own in rows.outer(W * R, U @ T)]
            gradient[:, rows.first_covariance :] = rows.by_covariance(gamma[None], by_Lambda)
        return np.append(value, gradient)

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        _, first, codes = np.unique(gamma[:, self._variance], True, True, axis=0)
        terms = np.array([self._term(gamma[i], order) for i in first])[codes.ravel()]
        totals = self._likelihood(gamma, order)
        return [
            total + term for total, term in zip(totals, (terms[:, 0], terms[:, 1:]), strict=False)
        ]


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
    structure: Structure, likelihood: Likelihood, frame: Coordinates, rows: Callable[[], FittedRows]
) -> Likelihood:
    """Over the mean's coefficients that are neither fixed nor aliased."""
    own = frame.places < structure.mean.span.stop
    basis = frame.basis[:, own]
    if not own.any():
        return likelihood
    if not structure.is_least_squares:
        log_volume = np.linalg.slogdet(basis[frame.places[own]])[1]
        return Reml(likelihood, rows(), likelihood.mapping @ basis, log_volume)
    columns = np.sqrt(structure.count) * structure.mean.geometry.triangle[:, frame.places[own]]
    return FewerRows(
        likelihood, own.sum(), -np.log(np.abs(np.linalg.qr(columns, "r").diagonal())).sum()
    )
