"""Ordered classes by the cumulative logit: P(y ≤ k) = logistic(cutpoint k − η)."""

import numpy as np
import pytensor.tensor as pt

from triptych.models.families.family import Escape, Family
from triptych.models.numerics.arrays import Array, Tensor

ENDLESS = 1e100  # stands for the infinite cutpoints at both ends


class Ordinal(Family):
    """A row's arguments are η, and the cutpoints above and below its class."""

    links = ("logit",)
    reads = "ordered"
    discrete = True
    cost = 9.0

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, above, below = arguments
        between = pt.log(-pt.expm1(pt.clip(below - above, -50.0, 0.0)))
        return between - pt.softplus(eta - above) - pt.softplus(below - eta)

    def working(self, y: Array, size: Array) -> Array:
        return np.zeros(len(y))

    @property
    def leading(self) -> int:
        return 3

    def escapes(self, y: Array, size: Array) -> list[Escape]:
        every, above, below = (
            np.ones(len(y), dtype=bool),
            1.0 * (y < self.classes - 1),
            1.0 * (y > 0),
        )
        return [({0: -above, 1: above}, every), ({0: below, 2: -below}, every)]
