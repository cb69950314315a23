"""What the six conjugate pairs have in common.

Statistics are arrays of (statistics, segments), and parameters of (parameters, ...).
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy import special

from triptych.errors import DataError
from triptych.models.data import tables
from triptych.models.distributions.laws import Law
from triptych.models.families.kinds import count_faults
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.problem import Model

type By = str | Sequence[str] | None
type Levels = list[tables.Level]
type Sizes = Array | None


def check_counts(values: pd.Series) -> None:
    for bad, reason in count_faults(values.to_numpy(float)):
        tables.refuse_rows(bad, values, reason)


def log_factorials(counts: Array) -> float:
    """Σ log(n!), by a table of the counts where they are small."""
    if len(counts) < 1000 or counts.max() > len(counts):
        return float(special.gammaln(counts + 1).sum())
    times = np.bincount(counts.astype(np.intp))
    return float(times @ special.gammaln(np.arange(len(times)) + 1.0))


class Pair(Model):
    """A likelihood with its conjugate prior."""

    outcome: str | None
    by: By
    description: ClassVar[str]
    parameters: ClassVar[dict[str, tuple[float, float]]]
    """Each parameter's support."""
    statistics: ClassVar[tuple[str, ...]]
    size_from: ClassVar[str | None] = None
    """The argument that names a column of sizes: trials, exposures, event flags or counts."""
    size_scales: ClassVar[bool] = False
    """Whether an outcome grows with its size, which new rows then need too."""
    censors: ClassVar[bool] = False
    """Whether a size of zero marks a censored row."""
    classes: ClassVar[bool] = False
    """Whether the outcome is a class. Each level then has a share, and sizes repeat rows."""
    discrete: ClassVar[bool] = False

    @property
    def keys(self) -> tuple[str, ...]:
        return () if self.by is None else self.by if isinstance(self.by, tuple) else (self.by,)

    @property
    def size_column(self) -> str | None:
        return getattr(self, self.size_from) if self.size_from else None

    @property
    def binary(self) -> bool:
        return False

    def statistic_names(self, levels: Levels) -> Sequence[tables.Level]:
        return self.statistics

    def parameter_names(self, levels: Levels) -> list[str]:
        return list(self.parameters)

    # The data

    def read(self, values: pd.Series) -> pd.Series:
        return tables.read_numbers(values)

    def levels(self, values: pd.Series, known: Levels) -> Levels:
        """The outcome's levels, once `values` have been seen too."""
        return known

    def merge_levels(self, known: Levels, met: Levels) -> Levels:
        if known and met and met != known:
            raise DataError(f"The outcome's levels were {known} and are now {met}.")
        return known or met

    def encode(self, values: pd.Series, size: pd.Series | None, levels: Levels) -> Array:
        """The outcomes as numbers, refusing impossible ones."""
        return np.asarray(values)

    def check_size(self, size: pd.Series) -> None:
        """Refuse impossible trials, exposures, counts or event flags."""

    @abstractmethod
    def summarise(self, y: Array, size: Sizes, codes: Array, shape: tuple[int, int]) -> Array:
        """The statistics of each segment, in an array of that shape."""

    def combine(self, first: Array, second: Array, sign: int = 1) -> Array:
        """The statistics of both batches or, with `sign` −1, of the first without the second."""
        return np.asarray(first + sign * second)

    def amounts(self, statistics: Array) -> Array:
        """How much each segment has seen: its rows, trials or exposure."""
        return np.asarray(statistics[0])

    def constant(self, y: Array, size: Sizes) -> float:
        """The part of the log likelihood that does not depend on the parameters."""
        return 0.0

    def fingerprint(self, y: Array, size: Sizes, levels: Levels) -> int:
        return tables.fingerprint(y, size)

    # The mathematics

    @abstractmethod
    def priors(self, levels: Levels) -> dict[str, Any]: ...

    @abstractmethod
    def declare(self, statistics: Array, dims: tuple[str, ...]) -> None:
        """Inside a PyMC model: the priors, and the statistics' likelihood."""

    @abstractmethod
    def log_kernel(self, theta: Array, statistics: Array) -> Array:
        """The log likelihood less its `constant`; θ is (parameters, draws, segments)."""

    def log_prior(self, theta: Array) -> Array:
        [prior] = self.marginals(np.zeros((len(self.statistics), 1)))
        return prior.call("logpdf", theta[0])

    @abstractmethod
    def log_normaliser(self, statistics: Array) -> Array:
        """Of the posterior. Less the prior's, it is the log evidence without the `constant`."""

    @abstractmethod
    def peak(self, statistics: Array, prior: bool, q: Array) -> tuple[Array, Array, Array]:
        """The mode, its standard error, and interval ends of (q, parameters, segments)."""

    def residual_df(self, statistics: Array) -> Array:
        """By segment, the degrees of freedom of ML's t intervals."""
        return np.full(statistics.shape[1], np.inf)

    def profile_path(self, best: Array, k: int, grid: Array) -> Array:
        """The likeliest θ with parameter `k` at each value of `grid`. `best` is the ML estimate."""
        return grid[None]

    @abstractmethod
    def marginals(self, statistics: Array) -> list[Law]: ...

    def prior_quantiles(self, statistics: Array, q: Array) -> Array:
        """(q, parameters, segments). A prior that scales with the variance takes it as learned."""
        laws = self.marginals(np.zeros((len(statistics), 1)))
        ends = np.empty((len(q), len(laws), statistics.shape[1]))
        for k, law in enumerate(laws):
            ends[:, k] = law.quantile(q[:, None])
        return ends

    def distribution(self, statistics: Array) -> Any:
        return self.marginals(statistics)[0].frozen()

    def draw(self, statistics: Array, count: int, rng: Random) -> Array:
        """(parameters, draws, segments)."""
        return self.marginals(statistics)[0].sample((count, statistics.shape[1]), rng)[None]

    @abstractmethod
    def sampling(self, theta: Array, size: Array) -> Law:
        """Of a new outcome, given the parameters."""

    @abstractmethod
    def predictive(self, statistics: Array, size: Array) -> Law:
        """Of a new outcome, with the parameters integrated out."""

    def mean_law(self, statistics: Array, k: int) -> Law:
        """The posterior of the `mean` at a size of one, or of a class's share."""
        return self.marginals(statistics)[k]

    def mean(self, first: Array, size: Array) -> Array:
        """Of a new outcome, which is monotone in the first parameter."""
        return np.asarray(first * size)
