"""A model's smooth curves, as summaries and pictures need them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Method


class Drawn(NamedTuple):
    """One curve, which is `matrix` times θ at `places` on the rows of `grid`."""

    name: str
    grid: pd.DataFrame
    """One column, or two whose values make a square lattice."""
    places: Array
    matrix: Array
    points: pd.DataFrame
    """Some fitted rows, in the same columns."""
    partial_residuals: Array


class Curves(ABC):
    places: Array
    """Of their sds in θ."""

    @abstractmethod
    def edf(self, theta: Array) -> Array:
        """Each one's effective degrees of freedom, averaged over some rows of θ."""

    @abstractmethod
    def intervals(self, theta: Array, method: Method, level: float) -> Array:
        """Of the sds at an estimate: a row of lower ends, and one of upper."""

    @abstractmethod
    def drawn(self, theta: Array) -> Iterator[Drawn]: ...
