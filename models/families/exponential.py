"""Durations with a constant hazard and mean e^η."""

from collections.abc import Iterator

import numpy as np
import pytensor.tensor as pt
from scipy import stats

from triptych.models.distributions.laws import Law
from triptych.models.families.kinds import Durations
from triptych.models.numerics.arrays import Array, Tensor


class Exponential(Durations):
    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        return self.log_special(y, size, *arguments) - arguments[0]

    def log_special(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        return -y * pt.exp(-arguments[0])

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        return Law(stats.expon, scale=np.exp(eta))

    def faults(self, y: Array, size: Array) -> Iterator[tuple[Array, str]]:
        yield y < 0, "a duration cannot be negative"

    def working(self, y: Array, size: Array) -> Array:
        return self.link(np.where(y > 0, y, y[y > 0].min(initial=1.0)))
