"""The true marginal likelihood of one grouping or of nested ones, by adaptive quadrature.

The nodes are centred and scaled by the Laplace approximation (Liu and Pierce 1994), and there are
as many as the parameters at hand need: each grouping climbs a ladder of rules until the next rung
changes nothing that matters.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from triptych import costs
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.nodes import COUNTS, Nodes, fixed_nodes, node_count
from triptych.models.regression.groups.laplace import AroundModes, Laplace
from triptych.models.regression.groups.nesting import Integral, Nesting
from triptych.models.regression.likelihood import Likelihood


class Quadrature(AroundModes):
    """With a rung of the ladder for each grouping; without, each batch of γ finds its own.

    `slack` multiplies the tolerance, for a search whose answer is only a guide.
    """

    def __init__(
        self,
        nesting: Nesting,
        rungs: Sequence[int] | None = None,
        error: float = 0.0,
        guess: Array | None = None,
        slack: float = 1.0,
    ) -> None:
        super().__init__(nesting.rows, guess)
        self.nesting, self._rungs, self.error, self._slack = nesting, rungs, error, slack
        self.cost = self._rows.cost + self._cost(rungs or [2] * len(nesting.shapes))
        # A change of this size in the log likelihood moves an estimate by about 0.01 of its sd.
        dimensions, groups = sum(k for k, _ in nesting.shapes), nesting.shapes[0][1]
        self._tolerance = (1e-4, 5e-4, 2e-3)[min(dimensions, 3) - 1] * math.sqrt(groups) * slack
        self._lowest = [int(dimensions < 4)] * len(nesting.shapes)  # three nodes bend the gradient
        self.doubtful = error > 30 * self._tolerance

    def _cost(self, rungs: Sequence[int]) -> float:
        counts = (node_count(k, r) for (k, _), r in zip(self.nesting.shapes, rungs, strict=True))
        return 2 * len(self._rows.response.y) * self._rows.family.row_cost * math.prod(counts)

    def _nodes(self, rungs: Sequence[int]) -> list[Nodes]:
        return [fixed_nodes(k, r) for (k, _), r in zip(self.nesting.shapes, rungs, strict=True)]

    def _integral(self, gamma: Array, guess: Array | None = None) -> Integral:
        given = self._rows.given(gamma)
        return Integral(self.nesting, given, *self._mode(given, guess, 1e-3))

    def _affordable(self, rungs: Sequence[int]) -> bool:
        lowest = self._cost(self._lowest)
        return max(rungs) < len(COUNTS) and self._cost(rungs) < max(
            costs.QUADRATURE / self._slack**0.5, 14 * lowest
        )

    def _climb(self, integral: Integral, start: Sequence[int]) -> tuple[list[int], float, Array]:
        """The rungs that suffice or can be afforded, the error left, and the best values found."""
        rungs, tried = list(start), dict[tuple[int, ...], Array]()

        def at(own: Sequence[int]) -> Array:
            if (key := tuple(own)) not in tried:
                tried[key] = integral.by_group(self._nodes(own))
            return tried[key]

        def raised(t: int, steps: int) -> list[int]:
            return [min(r + steps * (s == t), len(COUNTS) - 1) for s, r in enumerate(rungs)]

        while True:
            gaps, finer = [], []
            for t in range(len(rungs)):
                # A second mode of a group's effects shows only to nodes that reach well beyond.
                far = raised(t, 1 if self._rows.family.unimodal else 4)
                other = far if self._affordable(far) else raised(t, 1)
                finer.append(at(raised(t, -1) if other == rungs else other) - at(rungs))
                gaps.append(np.nan_to_num(np.abs(finer[-1]).sum(axis=0)).max())
            higher = raised(int(np.argmax(gaps)), 1)
            if max(gaps) < self._tolerance or higher == rungs or not self._affordable(higher):
                last = [gap for gap, r in zip(finer, rungs, strict=True) if r < len(COUNTS) - 1]
                return rungs, float(sum(gaps)), integral.total(at(rungs) + sum(last))
            rungs = higher

    def near(self, gamma: Array) -> Quadrature:
        """Starting just below the present rungs, so that it can also come down again."""
        start = [max(r - 1, self._lowest[0]) for r in self._rungs or self._lowest]
        guess = self._rows.start(gamma, self._guess)
        rungs, error, _ = self._climb(self._integral(gamma[None], guess), start)
        return Quadrature(
            self.nesting,
            rungs,
            max(error, self._tolerance),
            guess if self._rows.one_mode else None,
            self._slack,
        )

    def rough(self, count: int) -> Likelihood | None:
        """Laplace's, where there will be searches from several starts, or the nodes are many."""
        family, dear = self._rows.family, self.cost > 5 * self._rows.cost
        return Laplace(self._rows) if dear or family.modelled or not family.unimodal else None

    def scores(self, gamma: Array) -> tuple[Array, list[Array]]:
        """At one γ: each row's part of the gradient in its arguments, and each group's in Λ."""
        nodes = self._nodes(self.near(gamma)._rungs or self._lowest)
        _, by_argument, by_Lambda = self._integral(gamma[None]).with_slopes(nodes, by_group=True)
        return by_argument[..., 0], by_Lambda

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        rows, rungs, guess = self._rows, self._rungs, self._start(gamma)

        def work(batch: slice) -> Array:
            integral = self._integral(gamma[batch], guess)
            if rungs is None:
                return self._climb(integral, self._lowest)[2][:, None]
            if not order:
                return integral.total(integral.by_group(self._nodes(rungs)))[:, None]
            values, by_argument, by_Lambda = integral.with_slopes(self._nodes(rungs))
            gradients = rows.by_parameter([*by_argument])
            gradients[:, rows.first_covariance :] = rows.by_covariance(gamma[batch], by_Lambda)
            return np.column_stack([values, gradients])

        found = rows.in_batches(work, len(gamma), self.cost)
        return [found[:, 0].copy(), found[:, 1:]][: order + 1]
