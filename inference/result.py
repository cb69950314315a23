"""What each method learns, behind one interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from triptych.errors import Finding
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.predicting.uncertain import Uncertain
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Method
from triptych.models.protocol.problem import Problem
from triptych.models.protocol.rows import Rows


class Result(ABC):
    problem: Problem
    method: Method
    findings: tuple[Finding, ...]

    @abstractmethod
    def table(self, level: float, places: Array | None = None) -> dict[str, Array]:
        """`estimate`, `sd`, `lower`, `upper` and more: of the parameters shown, or at `places`."""

    @cached_property
    def edf(self) -> Array | None:
        """By parameter shown, NaN for all but the sds of curves; None without any."""
        if (curves := self.problem.curves) is None:
            return None
        found = np.full(self.problem.layout.size, np.nan)
        found[curves.places] = curves.edf(self.predicting())
        return found[self.problem.layout.shown]

    def predicting(self) -> Array:
        """Finite values of θ that stand for the result, a row for each."""
        return self.draws().reshape(-1, self.problem.layout.size)

    @abstractmethod
    def forecast(self, rows: Rows) -> Forecast: ...

    @abstractmethod
    def parameters(self, places: Array) -> Uncertain:
        """Some elements of θ, jointly."""

    @abstractmethod
    def covariance(self) -> Array:
        """Of the parameters shown; NaN for those that have no `sd`."""

    @abstractmethod
    def draws(self) -> Array:
        """θ by chain and draw; a point estimate is one draw."""


class Estimate(Result):
    """One θ."""

    log_likelihood: float
    free_parameters: float
