"""What a conjugate problem knows exactly."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import pandas as pd

from triptych.models.distributions.laws import Law
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Method
from triptych.models.protocol.rows import Rows


class ClosedForm(ABC):
    """The exact answers of a conjugate problem. Arrays by parameter are in θ's order."""

    segments: pd.Index | None
    classes: bool
    """Whether the parameters are the shares of several classes."""

    @property
    @abstractmethod
    def parameter_names(self) -> list[str]: ...

    @property
    @abstractmethod
    def free_parameters(self) -> int: ...

    @abstractmethod
    def peak(self, method: Method, q: Array) -> tuple[Array, Array, Array]:
        """The ML or MAP estimate, its standard error, and a row of interval ends for each q."""

    @abstractmethod
    def marginals(self) -> list[Law]:
        """Each parameter's posterior, with an entry for each segment."""

    @abstractmethod
    def prior_law(self, place: int) -> Law: ...

    @abstractmethod
    def posterior_law(self, place: int) -> Law: ...

    @abstractmethod
    def log_profile(self, place: int, grid: Array) -> Array:
        """The profile log likelihood of one element of θ, less its maximum."""

    @abstractmethod
    def conditional_prior_interval(self, level: float) -> Array:
        """The prior's `interval`, but one that scales with the variance takes that as learned."""

    @abstractmethod
    def distribution(self) -> Any:
        """The posterior as a frozen SciPy distribution."""

    @abstractmethod
    def draw(self, count: int, rng: Random) -> Array:
        """Independent draws of θ from the posterior."""

    @abstractmethod
    def draw_at(self, places: Array, count: int, rng: Random) -> Array:
        """The same of some elements, a row for each."""

    @abstractmethod
    def mean_law(self, rows: Rows, k: int) -> tuple[Law, Array]:
        """The posterior of each row's mean at a size of one; and each row's segment."""

    @property
    @abstractmethod
    def residual_df(self) -> Array:
        """By parameter, the degrees of freedom of ML's t intervals."""

    @abstractmethod
    def log_evidence(self) -> float: ...

    @abstractmethod
    def same_data(self, other: Any) -> bool:
        """Whether another problem of the same model has seen the same observations."""

    @abstractmethod
    def predictive(self, rows: Rows, leave_out: bool = False) -> Rows:
        """The rows with θ integrated out, given all the data or all but each row's own."""

    @abstractmethod
    def mean_quantiles(self, rows: Rows, which: Array, k: int, method: Method, q: Array) -> Array:
        """Of each row's mean, a column for each q."""
