"""Probabilities of classes: the Beta–Binomial and the Dirichlet–Multinomial."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

from triptych import limits
from triptych.errors import ModelError, listing
from triptych.models.conjugate.model import ConjugateModel
from triptych.models.conjugate.pair import By, Levels, Sizes, check_counts, log_factorials
from triptych.models.data import tables
from triptych.models.data.outcomes import binary_levels, check_trials
from triptych.models.distributions.laws import BetaBinomialLaw, Classes, Law
from triptych.models.numerics.arrays import Array, Random


class _Shares(ConjugateModel):
    """The statistics are counts by class, and the posterior is Dirichlet(prior + counts)."""

    discrete = True
    parameters: ClassVar = {"p": (0.0, 1.0)}
    _reported: ClassVar[slice] = slice(None)
    """The classes whose shares are parameters."""

    @abstractmethod
    def _prior(self, classes: int) -> Array: ...

    def _every_share(self, theta: Array) -> Array:
        return theta

    def amounts(self, statistics: Array) -> Array:
        return np.asarray(statistics.sum(axis=0))

    def _concentration(self, statistics: Array) -> Array:
        return np.asarray((statistics.T + self._prior(len(statistics))).T)

    def log_kernel(self, theta: Array, statistics: Array) -> Array:
        terms = special.xlogy(statistics[:, None], self._every_share(theta))
        return np.asarray(np.where(statistics[:, None] == 0, 0, terms).sum(axis=0))

    def log_prior(self, theta: Array) -> Array:
        shares = self._every_share(theta)
        return self.log_kernel(theta, self._prior(len(shares))[:, None] - 1)

    def log_normaliser(self, statistics: Array) -> Array:
        alpha = self._concentration(statistics)
        return np.asarray(special.betaln(np.cumsum(alpha, axis=0)[:-1], alpha[1:]).sum(axis=0))

    def peak(self, statistics: Array, prior: bool, q: Array) -> tuple[Array, Array, Array]:
        powers = np.maximum(self._concentration(statistics) - 1, 0) if prior else statistics
        total, z = powers.sum(axis=0), special.ndtri(q)
        p = powers[self._reported] / total
        sd = np.where((p > 0) & (p < 1), np.sqrt(p * (1 - p) / total), np.nan)
        wald = special.expit(special.logit(p) + z * sd / (p * (1 - p)))
        inward = -np.expm1(-(z**2) / (2 * total))  # where the profile has fallen by z²/2
        ends = np.where(p == 0, inward * (z > 0), np.where(p == 1, 1 - inward * (z < 0), wald))
        return p, sd, ends

    def marginals(self, statistics: Array) -> list[Law]:
        alpha = self._concentration(statistics)
        return [Law(stats.beta, own, alpha.sum(axis=0) - own) for own in alpha[self._reported]]


@dataclass(frozen=True, repr=False)
class BetaBinomial(_Shares):
    """Successes in trials, with a Beta(alpha, beta) prior on their chance `p`.

    Parameters
    ----------
    alpha, beta
        The prior's successes and failures.
    outcome
        The column of successes. Not needed for a bare list, or if no other column is left.
    trials
        The column of trials; one a row by default.
    by
        A column, or several, that cut the data into segments with a posterior each.

    Examples
    --------
    >>> fit = tp.fit_bayes(tp.BetaBinomial(2, 2), [1] * 6 + [0] * 4)
    >>> fit.posterior
    beta(8, 6)
    """

    alpha: float
    beta: float
    outcome: str | None = None
    trials: str | None = None
    by: By = None

    description = "successes and failures, with a chance of success p"
    positive = ("alpha", "beta")
    statistics = ("successes", "failures")
    size_from = "trials"
    size_scales = True
    _reported = slice(1)

    @property
    def binary(self) -> bool:
        return self.trials is None

    def read(self, values: pd.Series) -> pd.Series:
        return tables.read_numbers(values) if self.trials else tables.read(values)

    def levels(self, values: pd.Series, known: Levels) -> Levels:
        return known or (binary_levels(values) if tables.is_factor(values) else [])

    def check_size(self, size: pd.Series) -> None:
        check_trials(size)

    def fingerprint(self, y: Array, size: Sizes, levels: Levels) -> int:
        if size is not None:
            return tables.fingerprint(y, size)
        return tables.fingerprint(np.arange(2.0), weights=np.array([len(y) - y.sum(), y.sum()]))

    def encode(self, values: pd.Series, size: pd.Series | None, levels: Levels) -> Array:
        if tables.is_factor(values):
            y = tables.codes_of(values, levels).astype(float)
            tables.refuse_rows(y < 0, values, f"the outcome's levels are {listing(levels)}")
            return y
        check_counts(values)
        y = values.to_numpy(float)
        trials, hint = (1, " (one, without trials=)") if size is None else (size.to_numpy(), "")
        tables.refuse_rows(y > trials, values, f"there cannot be more successes than trials{hint}")
        return np.asarray(y)

    def summarise(self, y: Array, size: Sizes, codes: Array, shape: tuple[int, int]) -> Array:
        successes = np.bincount(codes, y, shape[1])
        return np.array([successes, np.bincount(codes, size, shape[1]) - successes])

    def constant(self, y: Array, size: Sizes) -> float:
        if size is None:
            return 0.0
        return log_factorials(size) - log_factorials(y) - log_factorials(size - y)

    def _prior(self, classes: int) -> Array:
        return np.array([self.alpha, self.beta])

    def _every_share(self, theta: Array) -> Array:
        return np.concatenate([theta, 1 - theta])

    def priors(self, levels: Levels) -> dict[str, Any]:
        return {"p": f"Beta(alpha={self.alpha:g}, beta={self.beta:g})"}

    def declare(self, statistics: Array, dims: tuple[str, ...]) -> None:
        p = pm.Beta("p", self.alpha, self.beta, dims=dims)
        pm.Binomial("successes", statistics.sum(axis=0).astype(int), p, observed=statistics[0])

    def sampling(self, theta: Array, size: Array) -> Law:
        return Law(stats.binom, size.astype(np.int64), theta[0])

    def predictive(self, statistics: Array, size: Array) -> Law:
        return BetaBinomialLaw(size, *self._concentration(statistics))


@dataclass(frozen=True, repr=False)
class DirichletMultinomial(_Shares):
    """Classes, with a Dirichlet prior on their chances `p[level]`.

    Parameters
    ----------
    alpha
        The prior count of every level, or a dict of them by level. With a number, the levels are
        those that the data have, or that their Categorical declares.
    outcome
        The column of classes.
    counts
        A column that says how often each row occurred.
    by
        A column, or several, that cut the data into segments with a posterior each.

    Examples
    --------
    >>> model = tp.DirichletMultinomial({"red": 1, "green": 1, "blue": 1})
    >>> tp.fit_bayes(model, ["red", "red", "blue"]).posterior
    dirichlet([3, 1, 2])
    """

    alpha: float | Mapping[tables.Level, float]
    outcome: str | None = None
    counts: str | None = None
    by: By = None

    description = "one of several classes, each with its own chance p"
    size_from = "counts"
    classes = True

    @property
    def positive(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if isinstance(self.alpha, Mapping) else ("alpha",)

    def __post_init__(self) -> None:
        if isinstance(self.alpha, Mapping):
            sound = all(isinstance(v, Real) and 0 < v < np.inf for v in self.alpha.values())
            if not sound or len(self.alpha) < 2:
                raise ModelError(
                    f"`alpha` needs two or more levels, all positive; got {self.alpha}."
                )
            object.__setattr__(
                self, "alpha", {tables.plain(k): float(v) for k, v in self.alpha.items()}
            )
        super().__post_init__()

    def arguments(self) -> dict[str, Any]:
        alpha = [*self.alpha.items()] if isinstance(self.alpha, Mapping) else self.alpha
        return super().arguments() | {"alpha": alpha}  # as pairs, since JSON's keys are only text

    def read(self, values: pd.Series) -> pd.Series:
        return tables.as_factor(values)

    def statistic_names(self, levels: Levels) -> Levels:
        return levels

    def parameter_names(self, levels: Levels) -> list[str]:
        return [f"p[{level}]" for level in levels]

    def levels(self, values: pd.Series, known: Levels) -> Levels:
        return self.merge_levels(known, list(values.cat.categories))

    def merge_levels(self, known: Levels, met: Levels) -> Levels:
        if isinstance(self.alpha, Mapping):
            return list(self.alpha)
        added = [v for v, place in zip(met, tables.positions(met, known), strict=True) if place < 0]
        limits.at_most(
            len(known) + len(added), limits.CATEGORIES, "Levels of the outcome", "Merge some."
        )
        natural = all(part == sorted(part, key=tables.natural_order) for part in (known, met))
        return sorted(known + added, key=tables.natural_order) if natural else known + added

    def check_size(self, size: pd.Series) -> None:
        check_counts(size)

    def encode(self, values: pd.Series, size: pd.Series | None, levels: Levels) -> Array:
        codes = tables.codes_of(values, levels)
        if isinstance(self.alpha, Mapping):
            tables.refuse_rows(codes < 0, values, f"`alpha` has only the levels {listing(levels)}")
        return codes

    def summarise(self, y: Array, size: Sizes, codes: Array, shape: tuple[int, int]) -> Array:
        cells = shape[0] * shape[1]
        limits.at_most(cells, limits.STORED_VALUES, "Levels times segments", "Use fewer.")
        return np.bincount(y * shape[1] + codes, size, cells).reshape(shape).astype(float)

    def fingerprint(self, y: Array, size: Sizes, levels: Levels) -> int:
        return tables.fingerprint(np.array(levels, dtype=object)[y], weights=size)

    def _prior(self, classes: int) -> Array:
        return np.array(
            [*self.alpha.values()] if isinstance(self.alpha, Mapping) else [self.alpha] * classes
        )

    def priors(self, levels: Levels) -> dict[str, Any]:
        counts = ", ".join(
            f"{level}: {a:g}" for level, a in zip(levels, self._prior(len(levels)), strict=True)
        )
        return {"p": f"Dirichlet({counts})"}

    def declare(self, statistics: Array, dims: tuple[str, ...]) -> None:
        p = pm.Dirichlet("p", self._prior(len(statistics)), dims=(*dims, "level"))
        pm.Multinomial("counts", statistics.sum(axis=0).astype(int), p, observed=statistics.T)

    def profile_path(self, best: Array, k: int, grid: Array) -> Array:
        """The other shares keep their proportions, or are equal if they were all zero."""
        others = np.delete(best, k)
        weights = others if others.any() else np.ones(len(others))
        return np.insert(np.outer(weights / weights.sum(), 1 - grid), k, grid, axis=0)

    def distribution(self, statistics: Array) -> Any:
        alpha = self._concentration(statistics)
        return stats.dirichlet(alpha) if alpha.ndim == 1 else [*map(stats.dirichlet, alpha.T)]

    def draw(self, statistics: Array, count: int, rng: Random) -> Array:
        alpha = self._concentration(statistics)[:, None]
        shape = (len(alpha), count, alpha.shape[2])
        # On the log scale, since a gamma draw with a tiny shape is often exactly zero.
        logs = np.log(rng.gamma(alpha + 1, size=shape)) - rng.standard_exponential(shape) / alpha
        return np.asarray(special.softmax(logs, axis=0))

    def sampling(self, theta: Array, size: Array) -> Law:
        return Classes(theta)

    def predictive(self, statistics: Array, size: Array) -> Law:
        alpha = self._concentration(statistics)
        return Classes(alpha / alpha.sum(axis=0))
