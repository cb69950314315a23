"""Rates of events: the Gamma–Poisson and the Gamma–Exponential."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

from triptych.models.conjugate.model import ConjugateModel
from triptych.models.conjugate.pair import By, Levels, Sizes, check_counts, log_factorials
from triptych.models.data import tables
from triptych.models.data.outcomes import check_events
from triptych.models.distributions.laws import Law
from triptych.models.numerics.arrays import Array


class _Rates(ConjugateModel):
    """The likelihood is rate^events · exp(−rate · time), and the prior Gamma(alpha, beta)."""

    alpha: float
    beta: float

    positive = ("alpha", "beta")
    parameters: ClassVar = {"rate": (0.0, np.inf)}
    statistics = ("events", "time")

    def _shape_and_rate(self, statistics: Array) -> tuple[Array, Array]:
        return self.alpha + statistics[0], self.beta + statistics[1]

    def priors(self, levels: Levels) -> dict[str, Any]:
        return {"rate": f"Gamma(alpha={self.alpha:g}, beta={self.beta:g})"}

    def declare(self, statistics: Array, dims: tuple[str, ...]) -> None:
        rate = pm.Gamma("rate", self.alpha, self.beta, dims=dims)
        pm.Poisson("events", rate * np.maximum(statistics[1], 1e-300), observed=statistics[0])

    def log_kernel(self, theta: Array, statistics: Array) -> Array:
        events, time = statistics
        terms = special.xlogy(events, theta[0]) - theta[0] * time
        return np.where((events == 0) & (time == 0), 0, terms)

    def log_normaliser(self, statistics: Array) -> Array:
        shape, rate = self._shape_and_rate(statistics)
        return np.asarray(special.gammaln(shape) - shape * np.log(rate))

    def peak(self, statistics: Array, prior: bool, q: Array) -> tuple[Array, Array, Array]:
        shape, time = self._shape_and_rate(statistics) if prior else statistics
        power, z = np.maximum(shape - prior, 0)[None], special.ndtri(q)
        wald = power / time * np.exp(z / np.sqrt(power))
        ends = np.where(power > 0, wald, z**2 / (2 * time) * (z > 0))  # at zero, from the profile
        return power / time, np.where(power > 0, np.sqrt(power) / time, np.nan), ends

    def marginals(self, statistics: Array) -> list[Law]:
        shape, rate = self._shape_and_rate(statistics)
        return [Law(stats.gamma, shape, scale=1 / rate)]


@dataclass(frozen=True, repr=False)
class GammaPoisson(_Rates):
    """Counts of events, with a Gamma(alpha, beta) prior on their `rate`.

    Parameters
    ----------
    alpha, beta
        The prior's events and its exposure: `beta` is a rate, as in PyMC.
    outcome
        The column of counts.
    exposure
        The column of time, area or the like; one a row by default.
    by
        A column, or several, that cut the data into segments with a posterior each.

    Examples
    --------
    >>> tp.fit_bayes(tp.GammaPoisson(2, 1), [3, 1, 4]).posterior
    gamma(10, scale=0.25)
    """

    alpha: float
    beta: float
    outcome: str | None = None
    exposure: str | None = None
    by: By = None

    description = "counts of events that occur independently at a steady rate"
    size_from = "exposure"
    size_scales = True
    discrete = True

    def check_size(self, size: pd.Series) -> None:
        tables.refuse_rows(size.to_numpy() < 0, size, "an exposure cannot be negative")

    def encode(self, values: pd.Series, size: pd.Series | None, levels: Levels) -> Array:
        y = np.asarray(values)
        check_counts(values)
        if size is not None:
            tables.refuse_rows((y > 0) & (size.to_numpy() == 0), values, "its exposure is zero")
        return y

    def summarise(self, y: Array, size: Sizes, codes: Array, shape: tuple[int, int]) -> Array:
        return np.array([np.bincount(codes, y, shape[1]), np.bincount(codes, size, shape[1])])

    def amounts(self, statistics: Array) -> Array:
        return np.asarray(statistics[1])

    def constant(self, y: Array, size: Sizes) -> float:
        exposed = 0.0 if size is None else float(y @ np.log(np.maximum(size, 1e-300)))
        return exposed - log_factorials(y)

    def fingerprint(self, y: Array, size: Sizes, levels: Levels) -> int:
        return tables.fingerprint(y)  # an exposure is a predictor, and no part of the outcome

    def sampling(self, theta: Array, size: Array) -> Law:
        return Law(stats.poisson, theta[0] * size)

    def predictive(self, statistics: Array, size: Array) -> Law:
        shape, rate = self._shape_and_rate(statistics)
        return Law(stats.nbinom, shape, rate / (rate + size))


@dataclass(frozen=True, repr=False)
class GammaExponential(_Rates):
    """Waiting times, with a Gamma(alpha, beta) prior on the `rate` at which they end.

    Parameters
    ----------
    alpha, beta
        The prior's events and its total waiting time.
    outcome
        The column of waits.
    event
        A column with 1 where the wait ended and 0 where it is right-censored.
    by
        A column, or several, that cut the data into segments with a posterior each.

    Examples
    --------
    >>> tp.fit_bayes(tp.GammaExponential(1, 2), [2.5, 0.5, 3.0]).posterior
    gamma(4, scale=0.125)
    """

    alpha: float
    beta: float
    outcome: str | None = None
    event: str | None = None
    by: By = None

    description = "waiting times for an event that occurs at a steady rate"
    size_from = "event"
    censors = True

    def check_size(self, size: pd.Series) -> None:
        check_events(size)

    def encode(self, values: pd.Series, size: pd.Series | None, levels: Levels) -> Array:
        tables.refuse_rows(values.to_numpy() < 0, values, "a wait cannot be negative")
        return np.asarray(values)

    def summarise(self, y: Array, size: Sizes, codes: Array, shape: tuple[int, int]) -> Array:
        return np.array([np.bincount(codes, size, shape[1]), np.bincount(codes, y, shape[1])])

    def sampling(self, theta: Array, size: Array) -> Law:
        return Law(stats.expon, scale=1 / theta[0])

    def predictive(self, statistics: Array, size: Array) -> Law:
        shape, rate = self._shape_and_rate(statistics)
        return Law(stats.lomax, shape, scale=rate)

    def mean_law(self, statistics: Array, k: int) -> Law:
        shape, rate = self._shape_and_rate(statistics)
        return Law(stats.invgamma, shape, scale=rate)

    def mean(self, first: Array, size: Array) -> Array:
        return np.asarray(1 / first)
