"""What Laplace's approximation misses where groupings are crossed.

Given the other effects v, the largest grouping's groups are independent, and quadrature integrates
them out. That leaves exp F(v), with its mode at v̂ and the curvature H = (TT')⁻¹ there, and

    p(y) = exp F(v̂) |T| E[exp R(z)],    R(z) = F(v̂ + Tz) − F(v̂) + z'z / 2,    z ~ N(0, I).

The last factor is taken to second order (Shun and McCullagh 1995). In this file the nodes take the
place of the draws, along the last axis.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from triptych import costs
from triptych.models.newton import solve
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.nodes import COUNTS, Nodes, fixed_nodes, latin_normals, node_count
from triptych.models.numerics.small import apply, times, transposed
from triptych.models.regression.groups.conditional import Conditional, Given
from triptych.models.regression.groups.nesting import sum_over_nodes
from triptych.models.regression.groups.precision import Precision, indicators, inverse_factors
from triptych.models.regression.likelihood import Likelihood
from triptych.runtime import in_threads, slices

_PAIRS = 16  # of points z


class _Head(NamedTuple):
    """The largest grouping integrated out, at some v."""

    value: float
    """F(v), without the Jacobian of the nodes."""
    by_group: Array
    shares: Array
    """Of each group's nodes."""
    Zb: Array


class Crossed(Likelihood):
    """Values only. Without a `rung` for the largest grouping's nodes, each γ finds its own."""

    def __init__(self, rows: Conditional, rung: int | None = None) -> None:
        self._rows, self.rung, self.mapping, pattern = rows, rung, rows.mapping, rows.pattern
        self._codes, (self._k, groups) = pattern.groupings[0].codes, pattern.shapes[0]
        self.cost = 3 * rows.cost + self._cost(rung or 1)
        self._to_groups, *self._to_cells = (
            indicators(
                cells.codes, len(cells.groups), np.ones((1, len(cells.codes))), np.zeros(1, int), 1
            )
            for cells in (pattern.cells[0, t] for t in range(len(pattern.shapes)))
        )
        self._z = latin_normals(pattern.tail, _PAIRS)
        self._tolerance = 2e-3 * math.sqrt(groups)

    def _cost(self, rung: int) -> float:
        return 100 * len(self._codes) * self._rows.family.row_cost * node_count(self._k, rung)

    def _head(self, given: Given, u: Array, nodes: Nodes) -> _Head:
        Zb, pattern = self._rows.ZLambda(given, u), self._rows.pattern
        [density] = self._rows.at(given, Zb, ())
        heights = self._to_groups @ density - (pattern.split(u)[0] ** 2).sum(axis=0) / 2
        by_group, shares = sum_over_nodes((heights + nodes.log_weights)[:, None], u.shape[1])
        value = by_group.sum() - (u[pattern.head :, 0] ** 2).sum() / 2
        return _Head(value, by_group.ravel(), shares[:, 0, 0], Zb)

    def _offsets(self, precision: Precision, nodes: Nodes) -> Array:
        """From û to the nodes, in the largest grouping alone."""
        pattern = self._rows.pattern
        z = np.pad(nodes.z.repeat(pattern.shapes[0][1], axis=0), ((0, pattern.tail), (0, 0)))
        return precision.backsolve(z)

    def _enough(self, given: Given, u: Array, precision: Precision) -> int:
        last = np.zeros(0)
        for rung in range(len(COUNTS)):
            nodes = fixed_nodes(self._k, rung)
            found = self._head(given, u + self._offsets(precision, nodes), nodes).by_group
            if rung and not np.abs(found - last).sum() > self._tolerance:
                break
            if rung and self._cost(rung + 1) > max(10 * costs.QUADRATURE, 7 * self._cost(0)):
                break
            last = found
        return rung

    def near(self, gamma: Array) -> Crossed:
        given = self._rows.given(gamma[None])
        return Crossed(
            self._rows, max(self._enough(given, *self._rows.mode(given)), self.rung or 0)
        )

    def _derivatives(self, given: Given, v: Array, head: _Head) -> tuple[Array, Array]:
        """F' = E[score] − v and H = I + E[curvature] − Cov(score), over the nodes (Louis 1982)."""
        rows, pattern, shares = self._rows, self._rows.pattern, head.shares[self._codes]
        score, W = (np.where(shares > 1e-30, x, 0) for x in rows.quadratic(given, head.Zb))
        mean, W = ((x * shares).sum(axis=-1, keepdims=True) for x in (score, W))
        centred, count = (score - mean) * np.sqrt(shares), shares.shape[1]
        H, parts = np.eye(pattern.tail), []
        for t, to_cells in enumerate(self._to_cells, 1):
            cells, design = pattern.cells[0, t], pattern.groupings[t].design
            sums = [
                to_cells @ (x[:, None] * centred[a])
                for x, a in zip(design, pattern.slots[t], strict=True)
            ]
            values = apply(transposed(given.Lambda[t]), np.array(sums))
            places = cells.groups[:, None] * count + np.arange(count), cells.columns[0, ..., None]
            parts.append([x.ravel() for x in np.broadcast_arrays(values, *places)])
            for s in range(1, t + 1):
                cells = pattern.cells[s, t]
                block = times(transposed(given.Lambda[s]), times(cells.entries(W), given.Lambda[t]))
                H[cells.rows - pattern.head, cells.columns - pattern.head] += block[..., 0]
                H[cells.columns - pattern.head, cells.rows - pattern.head] += block[..., 0] * (
                    s != t
                )
        values, nodes, effects = map(np.concatenate, zip(*parts, strict=True))
        S = sparse.csr_array(
            (values, (nodes, effects - pattern.head)), (head.shares.size, pattern.tail)
        )
        if S.nnz > 0.05 * math.prod(S.shape):
            S = S.toarray()
        return rows.LambdatZt(given, mean)[pattern.head :, 0] - v, np.asarray(H - S.T @ S)

    def _mode(self, given: Given, u: Array, nodes: Nodes) -> tuple[_Head, Array]:
        """F at v̂, and H, by Newton's method from the nodes `u`."""
        head, tail = self._head(given, u, nodes), slice(self._rows.pattern.head, None)
        for _ in range(50):
            gradient, H = self._derivatives(given, u[tail, 0], head)
            if not np.isfinite(H).all():
                break
            step = solve(H, gradient, np.ones(len(H)))[:, None]
            if not np.abs(step).max() > 1e-9:
                break
            least = head.value - 1e-9 * abs(head.value)
            u[tail] += step
            for _ in range(30):
                if (head := self._head(given, u, nodes)).value >= least:
                    break
                u[tail] -= (step := step / 2)
        return head, H

    def _beyond_laplace(
        self, given: Given, u: Array, nodes: Nodes, F: float, root: Array, precision: Precision
    ) -> float:
        """log E[exp R] ≈ E[R] + Var(R) / 2, with T as `root`, from R and its gradient at some z.

        In Hermite's polynomials Var(R) = Σ Vₖ, E|∇R|² = Σ kVₖ and V₁ = |E∇R|². R is mostly cubic.
        """
        rows, pattern, z = self._rows, self._rows.pattern, self._z
        moves, count = precision.following(root @ z), u.shape[1]
        heights, slopes = np.empty(z.shape[1]), np.empty(z.shape)
        for batch in slices(len(heights), 2**16 / len(self._codes) / count):
            moved = (u[:, None] + moves[:, batch, None]).reshape(len(u), -1)
            density, *score = rows.at(given, rows.ZLambda(given, moved), (), *zip(pattern.moved))
            own = self._to_groups @ density - (pattern.split(moved)[0] ** 2).sum(axis=0) / 2
            by_group, shares = sum_over_nodes(
                own.reshape(len(own), -1, count) + nodes.log_weights, count
            )
            v, shares = moved[pattern.head :, ::count], shares[self._codes, :, 0]
            mean = np.where(
                shares > 1e-30, np.reshape(score, (-1, *shares.shape)) * shares, 0
            ) @ np.ones(count)
            heights[batch] = by_group.sum(axis=(0, 2)) - (v**2).sum(axis=0) / 2
            slopes[:, batch] = root.T @ (rows.LambdatZt(given, mean)[pattern.head :] - v)
        even = np.add(*np.split(slopes, 2, axis=1)) / 2
        first, squares = np.square(even.mean(axis=1)).sum(), np.square(even).sum(axis=0).mean()
        mean = (heights - F + np.square(z).sum(axis=0) / 2).mean()
        return float(mean + (first + (squares - first) / 3) / 2)

    def correction(self, gamma: Array, guess: Array | None = None) -> Array:
        """At one γ: Laplace's value, what it lacks, and the second-order part of that."""
        rows, given = self._rows, self._rows.given(gamma[None])
        u, precision = rows.mode(given, guess)
        [laplace] = rows.penalised(given, u) - precision.log_determinant / 2
        if not np.isfinite(laplace):
            return np.array([-np.inf, 0, 0])
        nodes = fixed_nodes(
            self._k, self._enough(given, u, precision) if self.rung is None else self.rung
        )
        head, H = self._mode(given, u := u + self._offsets(precision, nodes), nodes)
        root = inverse_factors(H[None])[0].T
        value = head.value - precision.head_log_determinant[0] / 2 + np.log(root.diagonal()).sum()
        value += rows.constant
        beyond = self._beyond_laplace(given, u, nodes, head.value, root, precision)
        return np.array([laplace, value + beyond - laplace, beyond])

    def corrections(self, gamma: Array) -> Array:
        guess = self._rows.mode(self._rows.given(gamma[:1]))[0]
        work = partial(self.correction, guess=guess)
        return np.array(
            list(in_threads(work, list(gamma), len(gamma) * (self.cost > 1e7) * self.cost))
        )

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        return [self.corrections(gamma)[:, :2].sum(axis=1)]
