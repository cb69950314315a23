"""All that inference knows of a model.

A `Model` bound to data is a `Problem`. A problem offers a `Density` to climb or to sample, and
`Rows` to predict. Parameters travel as arrays θ of shape (draws, layout.size).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from triptych.errors import Finding, ModelError
from triptych.models.arrays import Array, Random
from triptych.models.density import Density, Method
from triptych.models.digests import digest
from triptych.models.laws import Law
from triptych.models.layout import Layout
from triptych.models.tables import Table, stack


def equal_tailed(draws: Array, level: float) -> Array:
    return np.asarray(np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0))


class Model(ABC):
    """A likelihood and a prior, not yet shown any data."""

    @abstractmethod
    def clean(self, data: Any) -> Table:
        """The columns that the model uses, checked, in the rows that it can use."""

    @abstractmethod
    def bind(self, data: Any, state: Mapping[str, Any] | None = None) -> Problem:
        """Meet the data. With an earlier problem's `state`, keep its codings and priors."""

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, in a form that JSON can hold."""

    def restore(self, data: pd.DataFrame, state: Mapping[str, Any]) -> Problem:
        """A problem again, from its `shareable` table and its `state`."""
        return self.bind(data, state)


@dataclass(frozen=True)
class Outcome:
    """What a problem is a model of, which decides what it can be compared with."""

    label: str
    """As predicted and scored: `log(y)`, say."""
    columns: tuple[str, ...]
    discrete: bool
    fingerprint: int | None
    """Of the observed values, whatever their order; see `tables.fingerprint`."""
    log_jacobian: Array | float | None = 0.0
    """By row, what turns a density of `label` into one of the raw column; None if unknown."""
    success: str = "1"
    """Which of two levels the mean is the probability of."""


class Problem(ABC):
    """A model with its data."""

    model: Model
    data: pd.DataFrame | None
    """The clean rows; None where only sufficient statistics are kept."""
    count: float
    """The number of observations."""
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    """Sentences that a reader of the estimates needs, such as which level is the success."""
    weights_column: str | None = None
    default_priors: tuple[str, ...] = ()
    dropped: tuple[int, ...] = ()
    """Where the rows that could not be used stood in the user's table."""
    unsplit: str | None = None
    """Why the model cannot be split into likelihood and prior, if it cannot."""

    def __getstate__(self) -> dict[str, Any]:
        """For sending to a worker: without the caches, which hold compiled functions."""
        kind = type(self)
        return {
            k: v
            for k, v in vars(self).items()
            if not isinstance(getattr(kind, k, None), cached_property)
        }

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    @abstractmethod
    def outcome(self) -> Outcome: ...

    @property
    @abstractmethod
    def priors(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def declare(self) -> pm.Model:
        """A fresh PyMC model of likelihood and prior."""

    @abstractmethod
    def density(self, method: Method) -> Density:
        """What `method` climbs or samples. Raises `NoEstimateError` where it has no answer."""

    @abstractmethod
    def rows(self, new: Any, scored: bool = False) -> Rows:
        """Rows to predict, the fitted ones for None. `scored` rows need their outcomes."""

    @abstractmethod
    def log_likelihood(self, theta: Array) -> Array:
        """log p(D | θ), constants included."""

    @abstractmethod
    def log_prior(self, theta: Array) -> Array:
        """log p(θ), up to a constant."""

    @abstractmethod
    def draw_prior(self, count: int, rng: Random) -> Array:
        """Draws of θ, with NaN for parameters whose prior is improper."""

    def prior_interval(self, level: float) -> Array:
        """Each parameter's equal-tailed prior interval: a row of lower ends, and one of upper."""
        return equal_tailed(self.draw_prior(4000, np.random.default_rng(0)), level)

    def depends_on_order(self) -> bool:
        """Whether a row's place in the table, and not only its values, enters its density."""
        return False

    def log_prior_mass(self, rng: Random) -> tuple[float, float]:
        """The log of what the declared prior integrates to, and the error of that."""
        return 0.0, 0.0

    def review(self, theta: Array) -> tuple[Finding, ...]:
        """Findings on how the data sit with the model at one θ."""
        return ()

    def state(self) -> dict[str, Any]:
        """What the data taught besides θ, for `Model.bind`, in a form that JSON can hold."""
        return {}

    @abstractmethod
    def extend(self, batch: Any) -> Problem:
        """The same problem with more rows; itself if `batch` has none."""

    def regrown(self, table: Table, state: Mapping[str, Any]) -> Problem:
        """`extend` for a problem that keeps its rows, once the batch is clean."""
        assert self.data is not None
        if table.frame.empty and not table.findings:
            return self
        grown = self.model.bind(stack(self.data, table.frame), state)
        earlier = [finding for finding in self.findings if finding.code == "rows_dropped"]
        grown.findings = (*earlier, *table.findings, *grown.findings)
        start = len(self.data) + len(self.dropped)
        grown.dropped = (*self.dropped, *(start + place for place in table.dropped))
        return grown

    def batch(self, frame: pd.DataFrame) -> Table:
        """More rows, cleaned as the fitted ones were."""
        return self.model.clean(frame)

    @cached_property
    def digest(self) -> int:
        """Of the model and its data, so that separate fits draw separate random numbers."""
        table = self.shareable() if self.data is None else self.data
        return digest(self.model.arguments() | {"kind": type(self.model).__name__}, table)

    def shareable(self) -> pd.DataFrame:
        """The least of `data` that rebuilds the problem, for a saved file."""
        assert self.data is not None
        return self.data.reset_index(drop=True)

    @property
    def improper(self) -> tuple[str, ...]:
        """The parameters whose priors do not integrate."""
        return ()

    def contrasts(self, column: str) -> list[Contrast]:
        """The comparisons that make up the effect of a column."""
        raise ModelError("`effects` needs a model with predictors.")

    def with_slope_scales(self, scales: Array) -> list[Density]:
        """The MAP density for each width of the slopes' priors, in shared coordinates."""
        raise ModelError("A regularisation path needs a tp.Regression.")

    def slopes(self) -> list[str]:
        return []

    def impossible(self, theta: Array) -> Array:
        """Which θ lie outside the likelihood's own support, whatever the priors allow."""
        return np.asarray(((theta < self.layout.lower) | (theta > self.layout.upper)).any(axis=1))

    def ratios(self) -> Array:
        """Which of the parameters shown are logarithms of ratios."""
        raise ModelError(
            "Only the coefficients of a log, logit or cloglog link are ratios when exponentiated."
        )

    def observed(self) -> tuple[dict[str, tuple[tuple[str, ...], Array]], Rows | None]:
        """The observed variables with their dimensions, and their rows if these can be scored."""
        return {}, None

    def same_data(self, other: Problem) -> bool:
        """Whether another problem of the same model has seen the same observations."""
        return self.count == other.count and self.outcome.fingerprint == other.outcome.fingerprint

    def group_labels(self) -> pd.MultiIndex:
        """Factor, level and term of each group effect, in the order that θ ends with."""
        raise ModelError("This model has no group effects. Add a term such as (1 | group).")

    @property
    def closed_form(self) -> ClosedForm | None:
        return None


class Rows(ABC):
    """The distribution of new outcomes given θ.

    Only `usable` rows take part, and `which` counts among them. Results have a row for each of
    `which` and a column for each θ. `k` picks one of `names`: an observed variable or, where
    `classes` is set, the probability of one class.
    """

    index: pd.Index
    usable: Array
    names: tuple[str, ...]
    discrete: tuple[bool, ...]
    classes: bool = False
    binary: bool = False
    posterior_mean_exists: bool = True
    """False where the mean grows too fast with a parameter to have a finite average."""
    exact_quantiles: bool = True
    """False where `quantile` is only a first guess, to be refined with `cdf`."""
    findings: tuple[Finding, ...] = ()
    observed: Array | None = None
    """For scored rows, a row of outcomes for each name; NaN where censored."""
    weights: Array | None = None
    table: Any = None
    """The rows as they were given, if they could be added to the problem's own."""
    unseen: int = 0
    """How many standard normal draws `complete` needs, for groups that the fit has not met."""
    block: int = 2**17
    """How many rows times draws to take at once."""

    def complete(self, theta: Array, noise: Array) -> Array:
        """θ, extended with effects for unseen groups. The other methods take this θ."""
        return theta

    def moved_by(self, direction: Array) -> Array:
        """Which usable rows would be predicted otherwise if θ moved in this direction."""
        return np.zeros(self.usable.sum(), dtype=bool)

    def has_mean(self, k: int) -> bool:
        """If not, `score` is never called and the mean comes from simulation."""
        return True

    @abstractmethod
    def score(self, theta: Array, which: Array, k: int) -> Array:
        """The mean on an unbounded scale, such as the linear predictor."""

    def mean(self, score: Array, which: Array, k: int) -> Array:
        """The mean, an increasing function of the score."""
        return score

    @abstractmethod
    def log_density(self, theta: Array, which: Array) -> Array: ...

    @abstractmethod
    def cdf(self, x: Array, theta: Array, which: Array, k: int) -> Array: ...

    @abstractmethod
    def quantile(self, q: float, theta: Array, which: Array, k: int) -> Array | None:
        """None where it has no closed form."""

    @abstractmethod
    def sample(self, theta: Array, rng: Random) -> list[Array]:
        """One joint draw of all rows for each θ, by observed variable. Classes come as codes."""


@dataclass(frozen=True)
class Contrast:
    """An effect: the mean of `high` less the mean of `low`, over `step`, averaged over rows."""

    label: str
    high: Rows
    low: Rows
    step: Array | float = 1.0


class ClosedForm(ABC):
    """The exact answers of a conjugate problem. Arrays by parameter are in θ's order."""

    segments: pd.Index | None
    description: str
    """What the outcomes are taken to be, in words for a report."""
    classes: bool
    """Whether the parameters are the shares of several classes."""
    unit_column: str | None
    """The column of trials or exposures, which is one in new rows that lack it."""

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
        """As `prior_interval`, but a prior that scales with the variance takes it as learned."""

    @abstractmethod
    def distribution(self) -> Any:
        """The posterior as a frozen SciPy distribution."""

    @abstractmethod
    def draw(self, count: int, rng: Random) -> Array:
        """Independent draws of θ from the posterior."""

    @abstractmethod
    def log_evidence(self) -> float: ...

    @abstractmethod
    def predictive(self, rows: Rows, leave_out: bool = False) -> Rows:
        """The rows with θ integrated out, given all the data or all but each row's own."""

    @abstractmethod
    def mean_quantiles(self, rows: Rows, which: Array, k: int, method: Method, q: Array) -> Array:
        """Of each row's mean, a column for each q."""
