"""The integral over the effects of one grouping, or of nested ones, as a sum over nodes.

Given the parameters, the outermost groups are independent, and so are the inner ones given those
around them. With u = û + L⁻ᵀz, a group's u depends only on its own z and its ancestors', so the
sums nest from the inside out (Rabe-Hesketh, Skrondal and Pickles 2005). Arrays here end with the
axes (draws, nodes). The nodes are every combination, with the innermost grouping's running fastest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from triptych.models.families.row_density import by_row
from triptych.models.numerics.arrays import Array, Random
from triptych.models.numerics.nodes import Nodes
from triptych.models.regression.groups.conditional import Conditional, Given
from triptych.models.regression.groups.precision import Precision
from triptych.runtime import in_threads, slices

_MOST_NESTED = 5
_VALUES = 2**17  # rows times draws times nodes, in one piece of work


class _Level(NamedTuple):
    """A block's rows, or its groups of one grouping."""

    members: Array
    owners: list[Array]
    """For each grouping from here outward, the group that holds each member."""
    sums: sparse.csr_array | None
    """From the members to the groups of the next level, which have `parents`."""
    parents: Array


class _Piece(NamedTuple):
    """Some outermost groups, under some draws."""

    levels: list[_Level]
    draws: slice


def sum_over_nodes(heights: Array, nodes: int) -> tuple[Array, Array]:
    """The log of the sum over the innermost nodes, and the share of each in that."""
    heights = np.fmax(heights, -1e300).reshape(*heights.shape[:2], -1, nodes)
    if nodes < 12:  # NumPy is slow to reduce a short axis
        top = reduce(np.maximum, np.moveaxis(heights, -1, 0))[..., None]
    else:
        top = heights.max(axis=-1, keepdims=True)
    shares = np.exp(heights - top)
    total = (shares.reshape(-1, nodes) @ np.ones(nodes)).reshape(top.shape)
    shares /= total
    return (top + np.log(total))[..., 0], shares


class Nesting:
    """Groupings that are each nested in the next, as `parents` say."""

    def __init__(self, rows: Conditional, parents: Sequence[Array]) -> None:
        self.rows, self._parents, self._blocks = rows, parents, dict[int, list[list[_Level]]]()
        self.shapes = rows.pattern.shapes

    @classmethod
    def of(cls, rows: Conditional) -> Nesting | None:
        """None if the groupings are crossed, or have too many effects between them to nest sums."""
        if rows.series:
            return None
        if len(rows.pattern.shapes) > 1 and sum(k for k, _ in rows.pattern.shapes) > _MOST_NESTED:
            return None
        parents = [inner.within(outer) for inner, outer in pairwise(rows.pattern.groupings)]
        found = [own for own in parents if own is not None]
        return cls(rows, found) if len(found) == len(parents) else None

    def _split(self, size: int) -> Iterator[list[_Level]]:
        """Blocks of whole outermost groups, with about `size` rows in each."""
        links = [self.rows.pattern.groupings[0].codes, *self._parents]
        owners = [[np.arange(self.shapes[-1][1])]]
        for link in reversed(links):
            owners.insert(0, [np.arange(len(link)), *(own[link] for own in owners[0])])
        counts = np.bincount(owners[0][-1], minlength=self.shapes[-1][1])
        _, blocks = np.unique((np.cumsum(counts) - counts) // size, return_inverse=True)
        members = []
        for own in owners:
            keys = blocks[own[-1]]
            ends = np.cumsum(np.bincount(keys, minlength=blocks.max() + 1))
            members.append(np.split(np.argsort(keys, kind="stable"), ends[:-1]))
        for block in zip(*members, strict=True):
            levels = []
            for depth, (own, above) in enumerate(pairwise(block)):
                parents = np.searchsorted(above, links[depth][own])
                weights = np.ones(len(own)) if depth else self.rows.response.weights[own]
                sums = sparse.csr_array(
                    (weights, (parents, np.arange(len(own)))), (len(above), len(own))
                )
                held = [x[own] for x in owners[depth][not depth :]]
                levels.append(_Level(own, held, sums, parents))
            yield [*levels, _Level(block[-1], [block[-1]], None, block[-1])]

    def pieces(self, draws: int, nodes: int) -> list[_Piece]:
        size = max(128, 2 ** int(math.log2(_VALUES / nodes + 1)))
        if size not in self._blocks:
            self._blocks[size] = list(self._split(size))
        return [
            _Piece(levels, batch)
            for levels in self._blocks[size]
            for batch in slices(draws, _VALUES / nodes / (len(levels[0].members) + 1))
        ]


class Integral:
    """For a batch of parameters, about a `centre` of u with the curvature `precision`."""

    def __init__(self, nesting: Nesting, given: Given, centre: Array, precision: Precision) -> None:
        self._nesting, self._rows, self._given = nesting, nesting.rows, given
        self._draws, self._log_volume = centre.shape[1], -precision.log_determinant / 2
        self._basis = [centre]
        """u is these times (1, z), for z from the outermost grouping inward."""
        for t, (k, count) in reversed(list(enumerate(nesting.shapes))):
            for first in self._rows.pattern.starts[t] + count * np.arange(k):
                unit = np.zeros(centre.shape)
                unit[first : first + count] = 1
                self._basis.append(precision.backsolve(unit))
        self._Zb = np.stack([self._rows.ZLambda(given, u) for u in self._basis], axis=-1)
        parts = zip(*map(self._rows.pattern.split, self._basis), strict=True)
        self._u = [np.stack(own, axis=-1) for own in parts]

    @staticmethod
    def _at_nodes(basis: Array, level: _Level, nodes: Sequence[Nodes], draws: slice) -> Array:
        """basis · (1, z), for a basis shaped (members, draws, 1 + dimensions)."""
        found, first = basis[..., :1], 1
        for (z, _), owners in zip(nodes[::-1], level.owners[::-1], strict=False):
            own, first = basis[..., first : first + len(z)], first + len(z)
            if z.ndim == 2:
                shift = (own.reshape(-1, len(z)) @ z).reshape(*own.shape[:2], -1)
            else:
                shift = reduce(
                    np.add, (own[..., e, None] * x[owners, draws] for e, x in enumerate(z))
                )
            found = (found[..., None] + shift[:, :, None]).reshape(*basis.shape[:2], -1)
        return found

    def _work(
        self, piece: _Piece, nodes: Sequence[Nodes], wanted: Sequence[tuple[int, ...]]
    ) -> tuple[Array, list[Array], list[Array]]:
        """Each outermost group's log integral, each grouping's shares, and `wanted` of each row."""
        (level, *levels), draws, rows = *piece, self._rows
        own, response = level.members, rows.response
        arguments = [
            x[own, draws, None] if x.ndim == 2 else x[draws, None] for x in self._given.arguments
        ]
        for place, Zb in zip(rows.pattern.moved, self._Zb, strict=True):
            basis = Zb[own, draws]
            basis[..., :1] += arguments[place]
            arguments[place] = self._at_nodes(basis, level, nodes, draws)
        heights, *found = by_row(
            rows.family, response.y[own], response.size[own], arguments, (), *wanted, whole=False
        )
        shares = []
        for t, (inner, outer) in enumerate(pairwise([level, *levels])):
            shape, log_weights = heights.shape[1:], nodes[t].log_weights
            heights = (inner.sums @ heights.reshape(-1, math.prod(shape))).reshape(-1, *shape)
            for basis in self._u[t]:
                heights -= self._at_nodes(basis[outer.members, draws], outer, nodes, draws) ** 2 / 2
            if log_weights.ndim > 1:
                log_weights = log_weights[outer.members, draws, None]
            count = log_weights.shape[-1]
            heights, share = sum_over_nodes(
                heights.reshape(*heights.shape[:2], -1, count) + log_weights, count
            )
            shares.append(share)
        return heights[..., 0], shares, found

    def _each[T](self, nodes: Sequence[Nodes], work: Callable[[_Piece], T]) -> list[T]:
        count = math.prod(own.z.shape[-1] for own in nodes)
        pieces = self._nesting.pieces(self._draws, count)
        return list(in_threads(work, pieces, len(pieces) * _VALUES))

    def by_group(self, nodes: Sequence[Nodes]) -> Array:
        """For each outermost group and each draw, the log integral over z."""
        found = np.empty((self._nesting.shapes[-1][1], self._draws))

        def work(piece: _Piece) -> None:
            found[piece.levels[-1].members, piece.draws] = self._work(piece, nodes, ())[0]

        self._each(nodes, work)
        return found

    def total(self, by_group: Array) -> Array:
        """The log likelihood, which takes in the Jacobian of z."""
        found = by_group.sum(axis=0) + self._log_volume + self._rows.constant
        return np.where(found > -1e299, found, -np.inf)

    def with_slopes(
        self, nodes: Sequence[Nodes], by_group: bool = False
    ) -> tuple[Array, Array, list[Array]]:
        """The log likelihood, and its derivatives in each row's arguments and in each Λ.

        Those are the posterior means of the derivatives at fixed u, by Fisher's identity.
        """
        rows, moved = self._rows, self._rows.pattern.moved
        found = np.empty((self._nesting.shapes[-1][1], self._draws))
        moments = np.empty((len(rows.predictors), *self._Zb.shape[1:]))
        powers = np.ones((1, 1))  # (1, z) at each node
        for z, _ in nodes[::-1]:
            powers = np.vstack([powers.repeat(z.shape[1], axis=1), np.tile(z, powers.shape[1])])

        def work(piece: _Piece) -> None:
            levels, draws = piece
            heights, shares, scores = self._work(piece, nodes, [*zip(range(len(moments)))])
            found[levels[-1].members, draws], weights = heights, np.ones((*heights.shape, 1))
            for level, share in zip(levels[-2::-1], shares[::-1], strict=True):
                weights = (weights[..., None] * share).reshape(*share.shape[:2], -1)[level.parents]
            for moment, score in zip(moments, scores, strict=True):
                weighted = np.where(weights > 1e-30, weights * score, 0).reshape(
                    -1, powers.shape[1]
                )
                moment[levels[0].members, draws] = (weighted @ powers.T).reshape(
                    *weights.shape[:2], len(powers)
                )

        self._each(nodes, work)
        moments *= rows.response.weights[:, None, None]
        parts = (
            rows.outer(moments[moved, :, :, d], u, by_group) for d, u in enumerate(self._basis)
        )
        return (
            self.total(found),
            moments[..., 0],
            [np.sum(own, axis=0) for own in zip(*parts, strict=True)],
        )

    def with_draws(self, nodes: Sequence[Nodes], rng: Random) -> tuple[Array, Array]:
        """The log likelihood, and for each group the z of a node that is picked by its share."""
        shapes = self._nesting.shapes
        found = np.empty((shapes[-1][1], self._draws))
        chances = [rng.random((count, self._draws, 1)) for _, count in shapes]
        picked = [np.empty((count, self._draws), dtype=np.intp) for _, count in shapes]

        def work(piece: _Piece) -> None:
            (_, *levels), draws = piece
            found[levels[-1].members, draws], shares, _ = self._work(piece, nodes, ())
            path = np.zeros(shares[-1].shape[:2], dtype=np.intp)
            for t, level in reversed(list(enumerate(levels))):
                path = path if level.sums is None else path[level.parents]
                *_, paths, count = shares[t].shape
                own = shares[t].reshape(-1, count)[paths * np.arange(path.size) + path.ravel()]
                below = (
                    np.ascontiguousarray(own.T[:-1]).cumsum(axis=0)
                    < chances[t][level.members, draws].ravel()
                )
                picked[t][level.members, draws] = node = below.sum(axis=0).reshape(path.shape)
                path = path * count + node

        self._each(nodes, work)
        z = [
            np.take_along_axis(own.z, node[None, :, :, None], axis=-1).reshape(-1, self._draws)
            for own, node in zip(nodes, picked, strict=True)
        ]
        return self.total(found), np.concatenate(z)
