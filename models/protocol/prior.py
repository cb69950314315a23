"""A problem's prior, as one distribution of θ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from triptych.models.numerics.arrays import Array, Random


def equal_tailed(draws: Array, level: float) -> Array:
    return np.asarray(np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0))


class PriorDistribution(ABC):
    defaults: tuple[str, ...] = ()
    """The parameters whose priors the user left to us."""
    improper: tuple[str, ...] = ()
    """The parameters whose priors do not integrate."""
    shrunk: Sequence[int] = ()
    """The places in θ whose prior's width is itself learned, and so says nothing of the data's."""
    ambiguity: str | None = None
    """Why the prior cannot be told from the likelihood, if it cannot."""

    @property
    @abstractmethod
    def by_name(self) -> Mapping[str, Any]:
        """As users see it."""

    @abstractmethod
    def log_density(self, theta: Array) -> Array:
        """log p(θ), up to a constant."""

    @abstractmethod
    def draw(self, count: int, rng: Random) -> Array:
        """Draws of θ, with NaN for parameters whose prior is improper."""

    def fixed_draws(self, count: int) -> Array:
        """Up to `count` draws that are always the same."""
        return self.draw(count, np.random.default_rng(0))

    def interval(self, level: float) -> Array:
        """Each parameter's equal-tailed interval: a row of lower ends, and one of upper."""
        return equal_tailed(self.fixed_draws(4000), level)

    def log_mass(self, rng: Random) -> tuple[float, float]:
        """The log of what it integrates to as it is declared, and the error of that."""
        return 0.0, 0.0
