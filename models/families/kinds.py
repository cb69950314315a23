"""What families of one kind of outcome have in common."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from triptych.models.families.family import Family
from triptych.models.numerics.arrays import Array


def count_faults(y: Array) -> Iterator[tuple[Array, str]]:
    yield y < 0, "counts cannot be negative"
    yield y != np.rint(y), "counts must be whole numbers"


class Counts(Family):
    links = ("log",)
    discrete = True
    ratio_of = "rates"

    def faults(self, y: Array, size: Array) -> Iterator[tuple[Array, str]]:
        return count_faults(y)

    def working(self, y: Array, size: Array) -> Array:
        return self.link(y + 0.5)

    def location(self, y: Array, size: Array, offset: Array | float, weights: Array) -> float:
        return float(np.log((weights @ y + 0.5) / np.sum(weights * np.exp(offset))))

    def rises_toward(self, y: Array, size: Array) -> Array:
        return np.where(y == 0, -1.0, 0.0)


class Successes(Family):
    links = ("logit", "probit", "cloglog")
    discrete = True

    def faults(self, y: Array, size: Array) -> Iterator[tuple[Array, str]]:
        yield from count_faults(y)
        yield y > size, "there cannot be more successes than trials"

    def mean(self, linked: Array, size: Array) -> Array:
        chance = self.link.inverse(linked)
        return np.asarray(size * chance) if self.size_from else chance

    def working(self, y: Array, size: Array) -> Array:
        return self.link((y + 0.25) / (size + 0.5))

    def location(self, y: Array, size: Array, offset: Array | float, weights: Array) -> float:
        share = (weights @ y + 0.5) / (weights @ size + 1)
        return float(self.link(share) - np.sum(weights * offset) / weights.sum())

    def rises_toward(self, y: Array, size: Array) -> Array:
        return np.asarray(1.0 * (y == size) - (y == 0))


class Amounts(Family):
    links = ("log",)

    def faults(self, y: Array, size: Array) -> Iterator[tuple[Array, str]]:
        yield y <= 0, "this family needs values above zero"


class Durations(Amounts):
    """Accelerated failure times: η is the log of a time scale, so higher means longer."""

    size_from = "event"
    ratio_of = "times"

    def special(self, y: Any, size: Any) -> Any:
        return size <= 0

    def censored(self, size: Array) -> Array:
        return np.asarray(size <= 0)

    def rises_toward(self, y: Array, size: Array) -> Array:
        return 1.0 * self.censored(size)
