"""Parameters and group effects together, for NUTS.

Near the mode the rows say of a group's effects that log p(y | b) ≈ b'c − b'Ab / 2, where A is its
block of Z'WZ and c = c₀ − Kβ. With LL' = I + Λ'AΛ, its u is then about normal, and

    u = L⁻ᵀ(z + L⁻¹Λ'c)

makes z about standard. That is the non-centred form for a group with little data and the centred
form for one with much, so there is a funnel in neither. The smaller groupings come first, with the
largest integrated out of their A and c; the largest then follows, given them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from triptych.models.numerics.arrays import Array
from triptych.models.numerics.small import apply, cholesky, invert_lower, times, transposed
from triptych.models.protocol.density import Density
from triptych.models.regression.groups.conditional import COMPLEX_STEP, Given, positive
from triptych.models.regression.groups.effects import GroupEffects
from triptych.models.regression.groups.precision import as_matrix
from triptych.runtime import slices


class _Effects(NamedTuple):
    """One grouping's effects, and the matrices that made them of z."""

    b: Array
    log_prior: Array
    """log p(u) + log |du/dz|."""
    u: Array
    """Zero where the prior is flat."""
    Linv: Array
    LinvLambdat: Array


def _inverse_factor(Lambda: Array, A: Array, flat: bool) -> Array:
    """L⁻¹ for each group."""
    precision = times(transposed(Lambda), times(A, Lambda))
    for i in range(len(Lambda)):
        precision[i, i] += not flat
    return np.array(invert_lower(cholesky(precision)))


def _effects(Lambda: Array, A: Array, c: Array, z: Array, flat: bool = False) -> _Effects:
    Linv, shape = _inverse_factor(Lambda, A, flat), (*A.shape[1:3], -1)
    LinvLambdat = times(Linv, transposed(Lambda))
    shifted = z.reshape(shape) + apply(LinvLambdat, c.reshape(shape))
    u, b = apply(transposed(Linv), shifted), apply(transposed(LinvLambdat), shifted)
    u = u * (not flat)
    log_prior = np.log(Linv.diagonal()).sum(axis=(0, 2)) - (u * u).sum(axis=(0, 1)) / 2
    return _Effects(b.reshape(len(z), -1), log_prior, u, Linv, LinvLambdat)


class JointDensity(Density):
    """A point is the marginal density's, whitened by `root` about `mode`, and then z."""

    def __init__(self, effects: GroupEffects, mode: Array, root: Array) -> None:
        self._rows, self._density = rows, density = effects.conditional, effects.density
        self._mode, self._root, pattern = mode, root, rows.pattern
        self.start = np.zeros(len(mode) + pattern.starts[-1])
        self.units, self.curved, self.cost = self.start + 2, self.start != 0, rows.cost
        self._spans = [*map(slice, pattern.starts, pattern.starts[1:])]
        # β is all that enters a linear predictor, and c₀ and K give the true mode and its change.
        linear = [np.r_[own.places] for own in rows.predictors if own.varies]
        self._beta, [gamma] = np.unique(np.concatenate(linear)), density.gamma(mode[None])
        nearby = gamma + 1e-5 * np.vstack([0 * gamma, np.eye(len(gamma))[self._beta]])
        b, given, head = rows.effects(nearby).T, rows.given(nearby), self._spans[0]
        score, W = rows.quadratic(given, pattern.spread(b))
        W = W[..., :1] if len(W) == 1 and (W >= 0).all() else positive(W[..., :1])
        self._A = self._curvatures(gamma, W)
        self._A12 = (pattern.Zt[head] @ as_matrix(W) @ pattern.Z[:, head.stop :]).tocsr()
        self._A21 = self._A12.T.tocsr()
        c = pattern.gather(score) + pattern.times(self._A, b)
        c[head] += self._A12 @ b[head.stop :]
        self._K = (c[:, :1] - c[:, 1:]) / 1e-5
        self._c0 = c[:, 0] + self._K @ gamma[self._beta]

    def _curvatures(self, gamma: Array, W: Array) -> list[Array]:
        """A by grouping. A smaller one loses A₂₁Λ(LL')⁻¹Λ'A₁₂ to the largest."""
        pattern = self._rows.pattern
        A = [pattern.cells[t, t].entries(W) for t in range(len(self._spans))]
        Lambda, *_ = self._rows.factors(gamma[self._rows.first_covariance :, None])
        LinvLambdat = times(_inverse_factor(Lambda, A[0], bool(pattern.flat)), transposed(Lambda))
        for t in range(1, len(A)):
            cells = pattern.cells[0, t]
            half = times(LinvLambdat[:, :, cells.groups], cells.entries(W))
            lost = np.moveaxis(times(transposed(half), half), 2, 0)
            np.subtract.at(np.moveaxis(A[t], 2, 0), cells.columns[0, 0] - pattern.starts[t], lost)
        return A

    def _outer(self, points: Array) -> Array:
        return np.asarray(self._mode + points[:, : len(self._mode)] @ self._root.T)

    def _by_grouping(self, beta: Array, covariance: Array, z: Array) -> list[_Effects]:
        c = self._c0[:, None] - self._K @ beta
        head, *others = zip(self._rows.factors(covariance), self._A, self._spans, strict=True)
        tail = [_effects(Lambda, A, c[span], z[span]) for Lambda, A, span in others]
        Lambda, A, span = head
        explained = self._A12 @ np.concatenate([part.b for part in tail]) if tail else 0
        return [
            _effects(Lambda, A, c[span] - explained, z[span], bool(self._rows.pattern.flat)),
            *tail,
        ]

    def at(self, point: Array) -> tuple[float, Array]:
        """The value and gradient. That in the covariance parameters is by the complex step."""
        rows, pattern, outer = self._rows, self._rows.pattern, self._outer(point[None])
        gamma = self._density.gamma(outer)
        values = gamma[0, rows.first_covariance :]
        nudged = values[:, None] + COMPLEX_STEP * 1j * np.eye(len(values), len(values) or 1)
        parts = self._by_grouping(gamma.T[self._beta], nudged, point[outer.size :, None])
        b, log_prior = (
            np.concatenate([p.b for p in parts]),
            np.asarray(sum(p.log_prior for p in parts)),
        )
        given, Zb = Given(rows.arguments(gamma), []), pattern.spread(b[:, :1].real)
        density, *by_argument = rows.at(given, Zb, (), *zip(range(len(rows.predictors))))
        by_b = pattern.gather(np.array([by_argument[a] for a in pattern.moved]))[:, 0]
        by_covariance = (by_b @ b.imag + log_prior.imag) / COMPLEX_STEP
        by_z, by_c = np.empty((2, len(by_b)))
        for part, span in zip(parts, self._spans, strict=True):
            u, Linv, LinvLambdat = (x[..., 0].real for x in part[2:])
            own = apply(LinvLambdat, by_b[span].reshape(u.shape)) - apply(Linv, u)
            by_z[span], by_c[span] = own.ravel(), apply(transposed(LinvLambdat), own).ravel()
            if not span.start and pattern.tail:
                by_b[span.stop :] -= self._A21 @ by_c[span]
        [by_gamma] = rows.by_parameter(by_argument)
        by_gamma[rows.first_covariance :] = by_covariance[: len(values)]
        by_gamma[self._beta] -= by_c @ self._K
        likelihood = [density.sum() + log_prior[:1].real, by_gamma[None]]
        [value], [gradient] = self._density.derivatives(outer, 1, likelihood)
        if (kinks := self._density.kinks) is not None:
            gradient -= kinks.slope * np.sign(outer[0] - kinks.at)
        return value, np.concatenate([gradient @ self._root, by_z])

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients = zip(*map(self.at, points), strict=True)
        return np.array(values), np.array(gradients)

    def value(self, points: Array) -> Array:
        return self.gradient(points)[0]

    def parameters(self, points: Array) -> Array:
        outer, first, effects = self._outer(points), self._rows.first_covariance, []
        gamma, z = self._density.gamma(outer).T, points[:, outer.shape[1] :].T
        for batch in slices(len(points), 2**18 / self.size):
            parts = self._by_grouping(gamma[self._beta, batch], gamma[first:, batch], z[:, batch])
            effects.append(np.concatenate([part.b for part in parts]).T)
        return np.hstack([self._density.parameters(outer), np.vstack(effects)])
