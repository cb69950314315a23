"""Functions of the parameters, with whatever a method knows of their uncertainty."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from triptych.inference.predicting.moments import centres, heavy_tailed
from triptych.inference.predicting.quantiles import sorted_quantiles, tails
from triptych.models.distributions.laws import Law
from triptych.models.distributions.links import LINKS, Link
from triptych.models.numerics.arrays import Array, Random

_POOLED = 20_000  # draws


class Range(NamedTuple):
    """Values are `top` times the inverse `link` of something unbounded."""

    link: Link = LINKS["identity"]
    top: Array | float = 1.0


class Uncertain(ABC):
    """Some quantities. Arrays have a row for each."""

    @property
    @abstractmethod
    def typical(self) -> Array:
        """A value of each."""

    @abstractmethod
    def mapped(self, function: Callable[[Array], Array]) -> Uncertain:
        """Other quantities, by a function that treats each column on its own."""

    @abstractmethod
    def combined(self, other: Uncertain, function: Callable[[Array, Array], Array]) -> Uncertain:
        """Each of these with one of the other's, by a function that takes complex numbers too."""

    @abstractmethod
    def summary(self, level: float, within: Range) -> dict[str, Array]:
        """`estimate`, `sd`, `lower` and `upper`."""

    @abstractmethod
    def chance_above(self, value: float, within: Range) -> Array: ...


@dataclass(frozen=True, eq=False)
class Draws(Uncertain):
    """From the posterior. Columns of the same number come from the same θ."""

    values: Array
    heavy: Callable[[Array], Array] = heavy_tailed
    """Which rows of draws are to be given by their median."""

    @property
    def typical(self) -> Array:
        return self.values[:, 0]

    def mapped(self, function: Callable[[Array], Array]) -> Uncertain:
        return Draws(function(self.values))

    def combined(self, other: Uncertain, function: Callable[[Array, Array], Array]) -> Uncertain:
        theirs = as_draws(other).values
        count = min(self.values.shape[1], theirs.shape[1])
        values = function(self.values[:, :count], theirs[:, :count])
        return replace(self, values=values) if function is np.subtract else Draws(values)

    def summary(self, level: float, within: Range) -> dict[str, Array]:
        values = np.sort(self.values, axis=1)
        lost, heavy = np.isnan(values[:, -1]), self.heavy(values)
        lower, upper = np.where(lost, np.nan, sorted_quantiles(values, tails(level)))
        sd = np.where(heavy, np.nan, values.std(axis=1, ddof=1))
        return {"estimate": centres(values, heavy), "sd": sd, "lower": lower, "upper": upper}

    def chance_above(self, value: float, within: Range) -> Array:
        chances = (self.values > value).mean(axis=1)
        return np.where(np.isnan(self.values).any(axis=1), np.nan, chances)


@dataclass(frozen=True, eq=False)
class Exact(Uncertain):
    """`factors` times independent posteriors of a known `law`. What follows from them is drawn."""

    law: Law
    factors: Array
    count: int
    rng: Random

    @cached_property
    def draws(self) -> Draws:
        values = self.law.sample((self.count, len(self.factors)), self.rng)
        return Draws(np.ascontiguousarray((values * self.factors).T))

    @property
    def typical(self) -> Array:
        return self.draws.typical

    def mapped(self, function: Callable[[Array], Array]) -> Uncertain:
        return self.draws.mapped(function)

    def combined(self, other: Uncertain, function: Callable[[Array, Array], Array]) -> Uncertain:
        return self.draws.combined(other, function)

    def summary(self, level: float, within: Range) -> dict[str, Array]:
        lower, upper = self.law.quantile(np.array(tails(level))[:, None])
        found = {"estimate": self.law.call("mean"), "sd": self.law.call("std")}
        return {k: x * self.factors for k, x in (found | {"lower": lower, "upper": upper}).items()}

    def chance_above(self, value: float, within: Range) -> Array:
        return self.law.survival(value / self.factors)


def as_draws(posterior: Uncertain) -> Draws:
    assert isinstance(posterior, Draws | Exact)
    return posterior.draws if isinstance(posterior, Exact) else posterior


def pooled(parts: Sequence[Uncertain], weights: Array) -> Uncertain:
    """The mixture of several models' posteriors of the same quantities."""
    if len(parts) == 1:
        return parts[0]
    counts = np.diff(np.rint(np.cumsum(weights) * _POOLED), prepend=0).astype(int)
    each = [as_draws(part).values for part in parts]
    pairs = zip(each, counts, strict=True)
    return Draws(np.hstack([x[:, np.arange(n) * x.shape[1] // max(n, 1)] for x, n in pairs]))
