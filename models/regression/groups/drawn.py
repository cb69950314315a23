"""The independence chain's target for a model with groups: parameters and effects together.

Each proposal of the parameters comes with a draw of the effects, and is weighed by an unbiased
estimate of its marginal likelihood. So the chain is exact (Andrieu and Roberts 2009).
"""

import math
from functools import partial

import numpy as np

from triptych import costs
from triptych.models.numerics.arrays import Array, Random
from triptych.models.numerics.nodes import shifted_nodes, shifts_through
from triptych.models.numerics.small import apply
from triptych.models.protocol.plans import Target
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.groups.effects import GroupEffects
from triptych.models.regression.groups.nesting import Integral, Nesting

_COUNTS = (2, 3, 4, 5, 7, 10, 14, 20, 28)
_NOISE = 0.25  # the sd of a log weight, below which more nodes would hardly help the chain


class DrawnEffects(Target):
    """The effects come from the normal law that two Newton steps give, which is exact for a normal
    outcome. Where that is too rough and the groupings are nested, they come from shifted grids."""

    density: RegressionDensity

    def __init__(self, effects: GroupEffects) -> None:
        super().__init__(effects.density)
        self._rows = rows = effects.conditional
        self._nesting = None if rows.normal else Nesting.of(rows)
        structure, places = self.density.structure, self.density.coordinates.places
        noise = [j for j, own in structure.plain.items() if own.noiseless == 0]
        self.scales = [
            i
            for i, j in enumerate(places)
            if (j in noise or structure.parameters[j].role == "sd")
            and structure.bounds[1, j] == np.inf
        ]
        for term in structure.series.values() if rows.normal else ():
            own = [
                i for j in (*noise, term.first, term.first + 1) for i in np.flatnonzero(places == j)
            ]
            if len(noise) == 1 and len(own) == 3 and structure.count < 1.2 * term.grouping.shape[1]:
                self.ridge = [int(i) for i in own]
        self._anchor = self._trial = np.zeros(0)
        self._counts: list[int] = []
        """Of each grouping's nodes along an axis; none for the normal law."""
        cheap = rows.cost < costs.CHEAP_DRAW / (1 if rows.normal else 5)
        # Walkers need shorter steps the more groups there are, and grids hardly more nodes.
        (k, groups), *others = rows.pattern.shapes
        self._many = k == 1 and groups > costs.MANY_GROUPS and not others and self.density.size < 30
        self._many &= not rows.series
        self.promising = cheap or self._many or (rows.normal and rows.pattern.tail < 10)
        # Estimated weights have a tail that pilots miss, so they are trusted only while even.
        dear = self.density.cost > costs.CHEAP_DRAW and not rows.series  # whose walkers are dearer
        self.most_thinning = 8 if dear or not rows.normal else 24 if rows.series else 120

    def _cost(self, counts: list[int]) -> float:
        rows = self._rows
        nodes = math.prod(n**k for n, (k, _) in zip(counts, rows.pattern.shapes, strict=False))
        return 3 * len(rows.response.y) * rows.family.row_cost * nodes * bool(counts)

    def _noise(self, gamma: Array, counts: list[int]) -> float:
        rng = np.random.default_rng(0)
        first, second = (self._estimates(gamma, counts, rng, None)[:, 0] for _ in range(2))
        return float(np.quantile(np.nan_to_num(np.abs(first - second), nan=0), 0.84) / 2)

    def _settle(self, points: Array) -> None:
        """Once, since every weight must use the same proposal: the anchor, and the grids."""
        density, rows = self.density, self._rows
        [self._anchor] = rows.effects(density.gamma(np.median(points, axis=0)[None]))
        some = points[:: len(points) // (8 if self._many else 40) + 1]
        self.density.cost, self._trial = rows.cost, density.gamma(some)
        if self._nesting is not None and self._noise(self._trial, []) > 2 * _NOISE:
            self.strengthen()

    def strengthen(self) -> bool:
        """From the normal law to grids, whose weights have no heavy tail."""
        if self._nesting is None or self._counts or not self._anchor.size:
            return False
        rows, gamma = self._rows, self._trial
        counts, noise = [3] * len(rows.pattern.shapes), np.inf
        while self._cost(counts) < max(costs.GRID_DRAW, 10 * rows.cost):
            if (noise := self._noise(gamma, counts)) < 1:
                self._counts = counts
            finer = [
                [*counts[:t], _COUNTS[_COUNTS.index(n) + 1], *counts[t + 1 :]]
                for t, n in enumerate(counts)
                if n < _COUNTS[-1]
            ]
            if noise < _NOISE or not finer:
                break
            counts = min(finer, key=partial(self._noise, gamma)) if len(finer) > 1 else finer[0]
        self.density.cost += self._cost(self._counts)
        self.most_thinning = 24 if noise < _NOISE else 8
        return bool(self._counts)

    def _estimates(
        self, gamma: Array, counts: list[int], rng: Random | None, effects: Array | None
    ) -> Array:
        """Rows of (log of the estimate, b). Given `effects`, the estimate that came with them."""
        rows, pattern = self._rows, self._rows.pattern
        start = pattern.spread(self._anchor[:, None])
        seeds = np.zeros(0) if rng is None else rng.integers(2**62, size=len(gamma))

        def work(batch: slice) -> Array:
            given = rows.given(gamma[batch])
            centre, precision, W = rows.newton(given, start.repeat(len(gamma[batch]), axis=2))
            if not rows.one_mode:  # where Newton's steps stray
                centre, _ = rows.mode(given, centre, 0.03)
            if not (rows.normal or self._many):  # so many groups leave the parameters little room
                centre, precision, W = rows.newton(given, rows.ZLambda(given, centre))
            stream = None if effects is not None else np.random.default_rng(seeds[batch.start])
            if stream is not None:
                z = np.asarray((stream.random if counts else stream.standard_normal)(centre.shape))
            else:  # z = L'(u − centre) = L⁻¹P(u − centre)
                assert effects is not None
                inverses = [np.linalg.pinv(Lambda.T, rtol=0).T for Lambda in given.Lambda]
                gap = pattern.times(inverses, effects[batch].T) - centre
                moved = rows.LambdatZt(given, apply(W, rows.ZLambda(given, gap)))
                z = precision.forward(moved + rows.prior_times(given.series, gap))
            if counts:
                assert self._nesting is not None
                nodes = [
                    shifted_nodes(own if stream else shifts_through(own, count), count)
                    for own, count in zip(pattern.split(z), counts, strict=True)
                ]
                integral = Integral(self._nesting, given, centre, precision)
                if stream is None:
                    return integral.total(integral.by_group(nodes))[:, None]
                weight, z = integral.with_draws(nodes, stream)
            u = centre + precision.backsolve(z)
            if not counts:
                weight = rows.penalised(given, u) + ((z**2).sum(0) - precision.log_determinant) / 2
            return np.column_stack([weight, pattern.times(given.Lambda, u).T])

        return rows.in_batches(work, len(gamma), self._cost(counts))

    def _weights(
        self, points: Array, rng: Random | None, effects: Array | None
    ) -> tuple[Array, Array]:
        if not self._anchor.size:
            self._settle(points)
        found = self._estimates(self.density.gamma(points), self._counts, rng, effects)
        return self.density.derivatives(points, 0, [found[:, 0].copy()])[0], found[:, 1:]

    def weigh(self, points: Array, rng: Random) -> tuple[Array, Array]:
        weights, effects = self._weights(points, rng, None)
        return weights, np.hstack([self.density.parameters(points), effects])

    def reweigh(self, theta: Array) -> Array:
        effects = theta[:, len(self.density.structure.parameters) :]
        return self._weights(self.density.locate(theta), None, effects)[0]
