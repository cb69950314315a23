"""A model, and the problem that it makes of some data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm

from triptych.errors import Finding
from triptych.models.data.digests import digest
from triptych.models.data.tables import Table, numbers_or_ones, stack
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.closed_form import ClosedForm
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.curves import Curves
from triptych.models.protocol.density import Density, Method, Variances
from triptych.models.protocol.layout import Layout
from triptych.models.protocol.plans import SamplingPlan
from triptych.models.protocol.prior import PriorDistribution
from triptych.models.protocol.rows import Groups, Rows
from triptych.models.protocol.sandwich import Sandwich

type PenaltyPath = Callable[[Array], list[Density]]
"""From widths of the slopes' priors to MAP's density under each, in shared coordinates."""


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
    weights: str | None = None
    event: str | None = None
    """The columns of frequencies and of event flags."""
    description: str = ""
    """The model in words, for a report."""
    notes: tuple[str, ...] = ()
    """Sentences that a reader of the estimates needs, such as which level is the success."""
    restriction: frozenset[str] | None = None
    """The outcome and the coefficients that ML integrates out, as REML does; None if none."""
    sampling_weights: str | None = None
    cluster: str | None = None

    def row_weights(self, frame: pd.DataFrame) -> Array:
        """How much each row of a table stands for, by whichever columns of weights it has."""
        frequencies = numbers_or_ones(frame, self.weights)
        return np.asarray(frequencies * numbers_or_ones(frame, self.sampling_weights))


class Droppable(NamedTuple):
    """A term that a model could do without."""

    places: Array
    within: tuple[str, ...] = ()
    """The interactions that it is a part of."""
    wald: bool = False
    """Whether ML tests it by its covariance, and not by a refit."""
    sds: tuple[int, ...] = ()
    """For a smooth: the places of its curves' sds."""
    heights: Array | None = None
    """And R, with R'R = X'X for its columns."""


class Problem(ABC):
    """A model with its data."""

    model: Model
    data: pd.DataFrame | None
    """The clean rows; None where only sufficient statistics are kept."""
    count: float
    """The number of observations."""
    findings: tuple[Finding, ...] = ()
    dropped: tuple[int, ...] = ()
    """Where the rows that could not be used stood in the user's table."""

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
    def prior(self) -> PriorDistribution: ...

    @property
    @abstractmethod
    def covariates(self) -> Covariates: ...

    @property
    def closed_form(self) -> ClosedForm | None:
        return None

    @property
    def penalty_path(self) -> PenaltyPath | None:
        return None

    @property
    def curves(self) -> Curves | None:
        return None

    @property
    def sandwich(self) -> Sandwich | None:
        """Where errors are to be robust, so that the likelihood is only a working one."""
        return None

    @abstractmethod
    def declare(self) -> pm.Model:
        """A fresh PyMC model of likelihood and prior."""

    @abstractmethod
    def log_likelihood(self, theta: Array) -> Array:
        """log p(D | θ), constants included."""

    def rough_log_likelihood(self, theta: Array) -> Array:
        """For thousands of draws, where a dear correction would hardly change their weights."""
        return self.log_likelihood(theta)

    @property
    def exact(self) -> Problem | None:
        """The same without an approximation that the user has asked for, if there is one."""
        return None

    @property
    def approximation(self) -> str:
        """A sentence on an error of ML and MAP that we cannot measure, if they may have one."""
        return ""

    def check(self, method: Method) -> None:  # noqa: B027  (most have nothing to refuse)
        """Raise `NoEstimateError` if the method's answer is known to be far from the truth."""

    def density(self, method: Method) -> Density:
        """What ML or MAP maximises, short of a closed form. It may raise `NoEstimateError`."""
        raise NotImplementedError

    @abstractmethod
    def sampling_plan(self) -> SamplingPlan: ...

    def completed(self, theta: Array, rng: Random) -> Array:
        """A sampler's draws, with those of any latent variables that it had no need to visit."""
        return theta

    @abstractmethod
    def rows(self, new: Any, scored: bool = False, groups: Groups = None) -> Rows:
        """Rows to predict, the fitted ones for None. `scored` rows need their outcomes."""

    def variances(self, theta: Array) -> Variances | None:
        """Of the latent variables about their modes, where a root of those would be too large."""
        return None

    def observed(self) -> tuple[dict[str, tuple[tuple[str, ...], Array]], Rows | None]:
        """The observed variables with their dimensions, and their rows if these can be scored."""
        return {}, None

    def review(self, theta: Array) -> tuple[Finding, ...]:
        """Findings on how the data sit with the model at one θ."""
        return ()

    def state(self) -> dict[str, Any]:
        """What the data taught besides θ, for `Model.bind`, in a form that JSON can hold."""
        return {}

    @abstractmethod
    def extend(self, batch: Any, keep_priors: bool = False) -> Problem:
        """The same model with more rows, or itself if there are none. Defaults are learned anew."""

    @property
    @abstractmethod
    def terms(self) -> dict[str, Droppable]: ...

    @abstractmethod
    def without(self, terms: Sequence[str], keep_priors: bool) -> Problem:
        """The same rows under the model that lacks some of its `terms`."""

    @cached_property
    def digest(self) -> int:
        """Of the model and its data, so that separate fits draw separate random numbers."""
        return digest(repr(self.model), (values for _, values in self.shareable().items()))

    def shareable(self) -> pd.DataFrame:
        """The least of `data` that rebuilds the problem, for a saved file."""
        assert self.data is not None
        return self.data.reset_index(drop=True)


def with_rows(problem: Problem, table: Table, state: Mapping[str, Any]) -> Problem:
    """`extend` for a problem that keeps its rows, once the batch is clean."""
    assert problem.data is not None
    if table.frame.empty and not table.findings:
        return problem
    grown = problem.model.bind(stack(problem.data, table.frame), state)
    earlier = [finding for finding in problem.findings if finding.code == "rows_dropped"]
    grown.findings = (*earlier, *table.findings, *grown.findings)
    start = len(problem.data) + len(problem.dropped)
    grown.dropped = (*problem.dropped, *(start + place for place in table.dropped))
    return grown
