"""Unordered classes by the multinomial logit, against the first class."""

from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import zero_grad

from triptych.models.families.family import Escape, Family
from triptych.models.numerics.arrays import Array, Tensor


class Categorical(Family):
    """A row has an η for every class but the first."""

    links = ("logit",)
    reads = "classes"
    discrete = True
    cost = 6.0

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        own = pt.add(*(pt.eq(y, k) * eta for k, eta in enumerate(arguments, 1)))
        top = zero_grad(reduce(pt.maximum, arguments, 0.0))
        return own - top - pt.log(pt.add(pt.exp(-top), *(pt.exp(eta - top) for eta in arguments)))

    def working(self, y: Array, size: Array) -> Array:
        return np.zeros(len(y))

    @property
    def leading(self) -> int:
        return self.classes - 1

    @property
    def row_cost(self) -> float:
        return self.cost * self.leading

    def escapes(self, y: Array, size: Array) -> list[Escape]:
        every, others = np.ones(len(y), dtype=bool), range(1, self.classes)
        return [
            ({k - 1: 1.0 * (y == k) - (k == rival) for k in others}, every)
            for rival in range(self.classes)
        ]
