"""Parameters and group effects together, for Hamiltonian samplers.

Near the mode the rows say of a group's effects that log p(y | b) ≈ b'c − b'Ab / 2, where A is its
block of Z'WZ and c = c₀ − Kβ − Mb for the groupings that come later. With LL' = I + Λ'AΛ, its u is
then about normal, and

    u = L⁻ᵀ(z + L⁻¹Λ'c)

makes z about standard. That is the non-centred form for a group with little data and the centred
form for one with much, so there is a funnel in neither. Each grouping's A and M have the larger
groupings integrated out, at the mode's Λ. Only the speed depends on how good all this is.
"""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from triptych import costs
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.chains import Autoregression, Tridiagonal
from triptych.models.numerics.small import cholesky, dot, invert_lower
from triptych.models.protocol.density import Density, with_kinks
from triptych.models.regression.groups.conditional import Given, positive
from triptych.models.regression.groups.effects import GroupEffects
from triptych.models.regression.groups.heads import as_matrix
from triptych.models.terms.autoregressive import Autoregressive
from triptych.runtime import slices


class _Effects:
    """One grouping's effects b, made of z. Vectors are lists of arrays by group and draw."""

    def __init__(self, Lambda: Array, A: Array, c: Array, z: Array, flat: bool) -> None:
        self._Lambda, self._A, self._flat = Lambda[:, :, 0], A, flat
        self._each = each = range(k := len(Lambda))
        self._c, z = c.reshape(k, len(A), -1), z.reshape(k, len(A), -1)
        Lambda = self._Lambda
        P = [
            [A @ (Lambda[:, None, i] * Lambda[:, j]).reshape(k * k, -1) for j in range(i + 1)]
            for i in each
        ]
        for i in each:
            P[i][i] += not flat
        self.Linv = invert_lower(cholesky(P))
        self._m = self._forward([dot(Lambda[:, i], self._c) for i in each])
        self._w = [x + m for x, m in zip(z, self._m, strict=True)]
        self._u = self._back(self._w)
        self.b = [dot(row, self._u) for row in Lambda]

    def _forward(self, vector: list[Array]) -> list[Array]:
        return [dot(row[: i + 1], vector) for i, row in enumerate(self.Linv)]

    def _back(self, vector: list[Array]) -> list[Array]:
        return [dot([row[i] for row in self.Linv[i:]], vector[i:]) for i in self._each]

    def log_prior(self) -> Array:
        """log p(u) + log |du/dz|, less a constant."""
        total = sum(np.log(self.Linv[i][i]).sum(axis=0) for i in self._each)
        squares = sum(np.einsum("gd,gd->d", u, u) for u in self._u if not self._flat)
        return np.asarray(total - squares / 2)

    def slopes(self, by_b: Array) -> tuple[list[Array], list[Array], Array]:
        """From the rows' derivative in b to the whole density's in z, c and Λ.

        With w = z + m, m = L⁻¹Λ'c and bars for derivatives, that in Λ'AΛ is −L⁻ᵀFL⁻¹ / 2, where F
        is symmetric with the lower triangle of wz̄' + z̄m' + I (Murray 2016).
        """
        each, Lambda, by_b = self._each, self._Lambda, by_b.reshape(self._c.shape)
        by_u = [dot(Lambda[:, i], by_b) for i in each]
        for own, u in zip(by_u, [] if self._flat else self._u, strict=False):
            own -= u
        by_z = self._forward(by_u)
        v = self._back(by_z)
        F = [[self._w[i] * by_z[j] + by_z[i] * self._m[j] for j in range(i + 1)] for i in each]
        for i in each:
            F[i][i] += 1
        half = [self._back([F[max(i, j)][min(i, j)] for i in each]) for j in each]
        S = np.array([[self._A.T @ x for x in self._back([own[i] for own in half])] for i in each])
        by_Lambda = -np.einsum("ijabd,bid->ajd", S.reshape(*[len(each)] * 4, -1), Lambda)
        for a, j in product(each, each):
            by_Lambda[a, j] += np.einsum("gd,gd->d", by_b[a], self._u[j])
            by_Lambda[a, j] += np.einsum("gd,gd->d", self._c[a], v[j])
        return by_z, [dot(row, v) for row in Lambda], by_Lambda


class _States:
    """The same for a series, where L is bidiagonal. Its sd and ρ are differenced."""

    def __init__(
        self, term: Autoregressive, sd: Array, rho: Array, A: Array, c: Array, z: Array
    ) -> None:
        self._term, self._values, self._A, self._c, self._z = term, np.array([sd, rho]), A, c, z
        self._factor, self._prior, self._u, self._log_prior = self._at(sd, rho)
        self.b = [sd * self._u]

    def _at(self, sd: Array, rho: Array) -> tuple[Tridiagonal, Autoregression, Array, Array]:
        diagonal, left = (prior := self._term.prior(rho)).bands
        factor = Tridiagonal(diagonal + self._A * sd**2, left)
        u = factor.backward(self._z + factor.forward(sd * self._c))
        volume = prior.log_determinant - factor.log_determinant
        return factor, prior, u, (volume - np.square(prior.whiten(u)).sum(axis=0)) / 2

    def log_prior(self) -> Array:
        return self._log_prior

    def slopes(self, by_b: Array) -> tuple[list[Array], list[Array], Array]:
        """It leaves the derivative in ρ in `by_rho`."""
        (sd, rho), found = self._values, []
        by_z = self._factor.forward(sd * by_b - self._prior.times(self._u))
        for step in 1e-7 * np.array([[sd, 0 * sd], [0 * sd, 1 - rho * rho]]):
            *_, u, log_prior = self._at(*(moved := self._values + step))
            change = (by_b * (moved[0] * u - self.b[0])).sum(axis=0) + log_prior - self._log_prior
            found.append(change / step.sum(axis=0))
        self.by_rho = found[1]
        return [by_z], [sd * self._factor.backward(by_z)], found[0][None, None]


def _thinned(matrix: sparse.csr_array, most: int) -> sparse.csr_array | Array:
    """With its `most` largest entries alone; dense where that is quicker."""
    if matrix.nnz > most:
        sizes = np.abs(matrix.data)
        matrix.data[sizes < np.partition(sizes, -most)[-most]] = 0
        matrix.eliminate_zeros()
    return matrix.toarray() if 8 * matrix.nnz + 4000 > np.prod(matrix.shape) else matrix


class JointDensity(Density):
    """A point is the marginal density's, whitened by `root` about `mode`, and then z."""

    def __init__(self, effects: GroupEffects, mode: Array, root: Array) -> None:
        self._rows, self._density = rows, density = effects.conditional, effects.density
        self._mode, self._root, pattern = mode, root, rows.pattern
        self.start = np.zeros(len(mode) + pattern.starts[-1])
        self.units, self.curved = self.start + 2, self.start != 0
        self.cost = len(rows.response.y) * (3 * rows.family.row_cost + 2 * len(pattern.shapes))
        self.cost += sum(25 * k * k * count for k, count in pattern.shapes)
        self.cost += 150 * sum(pattern.shapes[t][1] for t in rows.series)
        self._spans = [*map(slice, pattern.starts, pattern.starts[1:])]
        # β is all that enters a linear predictor, and c₀ and K give the true mode and its change.
        linear = [np.r_[own.places] for own in rows.predictors if own.varies]
        self._beta, [gamma] = np.unique(np.concatenate(linear)), density.gamma(mode[None])
        nearby = gamma + 1e-5 * np.vstack([0 * gamma, np.eye(len(gamma))[self._beta]])
        given, guess = rows.given(nearby), rows.mode(rows.given(gamma[None]))[0]
        b = rows.effects(nearby, guess).T
        score, W = rows.quadratic(given, pattern.spread(b))
        W = W[..., :1] if len(W) == 1 and (W >= 0).all() else positive(W[..., :1])
        self._A, self._M = self._eliminated(rows.given(gamma[None]).Lambda, W)
        self._Mt = [M.T.tocsr() if sparse.issparse(M) else M.T for M in self._M]
        blocks = [
            A.T.reshape(k, k, -1, 1) for A, (k, _) in zip(self._A, pattern.shapes, strict=True)
        ]
        c = pattern.gather(score) + pattern.times(blocks, b)
        for M, span in zip(self._M, self._spans, strict=True):
            c[span] += M @ b[span.stop :]
        self._K = (c[:, :1] - c[:, 1:]) / 1e-5
        self._c0 = c[:, :1] + self._K @ gamma[self._beta, None]

    @property
    def lead(self) -> Array:
        """The coordinates that most others move with: the parameters, and the small groupings."""
        width, starts = len(self._mode), self._rows.pattern.starts
        most = costs.LEADING // (1 if self.size <= costs.LEADING else 3)
        first = starts[np.argmax(width + starts[-1] - starts <= max(most, width))]
        return np.asarray(np.r_[:width, width + first : self.size])

    def _eliminated(self, Lambdas: list[Array], W: Array) -> tuple[list[Array], list[Any]]:
        """A, with a row for each group, and M. Later groupings lose M'Λ(LL')⁻¹Λ'M to each."""
        pattern, As, Ms = self._rows.pattern, [], []
        rest = (pattern.Zt @ as_matrix(W) @ pattern.Z).tocsr()
        for t, (Lambda, (k, count)) in enumerate(zip(Lambdas, pattern.shapes, strict=True)):
            spans, size = slices(k * count, count), k * count
            A = np.array([[rest[a, b].diagonal() for b in spans] for a in spans]).T
            values, vectors = np.linalg.eigh(A)
            A, own = vectors * np.maximum(values, 0)[:, None] @ vectors.mT, Lambda[:, :, 0, 0]
            P = own.T @ A @ own + np.eye(k) * (t > 0 or not pattern.flat)
            V, M = as_matrix((own @ np.linalg.inv(P) @ own.T).T[..., None]), rest[:size, size:]
            rest = (rest[size:, size:] - M.T @ V @ M).tocsr()
            As.append(A.reshape(count, -1))
            Ms.append(_thinned(M, 4 * pattern.Z.nnz))
        return As, Ms

    def _outer(self, points: Array) -> Array:
        return np.asarray(self._mode + points[:, : len(self._mode)] @ self._root.T)

    def _effects(self, gamma: Array, Lambda: list[Array], z: Array) -> tuple[Array, list[Any]]:
        b, parts = self._c0 - self._K @ gamma.T[self._beta], list[Any]()
        for t, span in reversed(list(enumerate(self._spans))):
            c = b[span] - self._M[t] @ b[span.stop :] if parts else b[span].copy()
            flat = bool(self._rows.pattern.flat) and not t
            if t in self._rows.series:
                (term, place), sd = self._rows.series[t], Lambda[t][0, 0, 0]
                parts.insert(0, _States(term, sd, gamma[:, place], self._A[t], c, z[span]))
            else:
                parts.insert(0, _Effects(Lambda[t], self._A[t], c, z[span], flat))
            np.concatenate(parts[0].b, out=b[span])
        return b, parts

    def gradient(self, points: Array, with_values: bool = True) -> tuple[Array, Array]:
        rows, pattern, outer = self._rows, self._rows.pattern, self._outer(points)
        given: Given = rows.given(gamma := self._density.gamma(outer))
        b, parts = self._effects(gamma, given.Lambda, points.T[outer.shape[1] :])
        wanted, heights = [*zip(range(len(rows.predictors)))], np.zeros(len(points))
        by_argument = rows.at(given, pattern.spread(b), *wanted, *[()] * with_values)
        if with_values:
            heights += np.ones(len(density := by_argument.pop())) @ density
            heights += sum(part.log_prior() for part in parts)
        moved = [by_argument[a] for a in pattern.moved]
        by_c = pattern.gather(moved[0] if len(moved) == 1 else np.array(moved))  # in b, at first
        found, by_Lambda = np.empty((self.size, len(points))), []
        for part, span, Mt in zip(parts, self._spans, self._Mt, strict=True):
            by_z, own, by_own_Lambda = part.slopes(by_c[span])
            np.concatenate(by_z, out=found[outer.shape[1] :][span])
            np.concatenate(own, out=by_c[span])
            by_c[span.stop :] -= Mt @ by_c[span]
            by_Lambda.append(by_own_Lambda)
        by_gamma = rows.by_parameter(by_argument)
        if rows.first_covariance < gamma.shape[1]:
            by_gamma[:, rows.first_covariance :] = rows.by_covariance(gamma, by_Lambda)
        for t, (_, place) in rows.series.items():
            by_gamma[:, place] = parts[t].by_rho
        by_gamma[:, self._beta] -= by_c.T @ self._K
        values, gradients = self._density.derivatives(outer, 1, [heights, by_gamma])
        found[: outer.shape[1]] = (with_kinks(self._density, outer, gradients) @ self._root).T
        return values, found.T

    def slopes(self, points: Array) -> Array:
        return self.gradient(points, with_values=False)[1]

    def value(self, points: Array) -> Array:
        return self.gradient(points)[0]

    def parameters(self, points: Array) -> Array:
        outer, rows, effects = self._outer(points), self._rows, []
        gamma, z = self._density.gamma(outer), points.T[outer.shape[1] :]
        for batch in slices(len(points), 2**16 / self.size):
            Lambda = rows.factors(gamma[batch, rows.first_covariance :].T)
            effects.append(self._effects(gamma[batch], Lambda, z[:, batch])[0].T)
        return np.hstack([self._density.parameters(outer), np.vstack(effects)])
