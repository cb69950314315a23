"""Predictive distributions of new rows: at one θ, or averaged over the posterior's draws."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import special
from scipy.stats import qmc

from triptych import costs
from triptych.errors import Finding, listing
from triptych.inference.predicting.moments import (
    centres,
    heavy_tailed,
    median_finding,
    strays_from_median,
)
from triptych.inference.predicting.quantiles import mixture_quantile, sorted_quantiles
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.rows import Rows
from triptych.runtime import in_threads, slices

_POPULATION = 2048  # draws of an unseen group's effects, for a point estimate
_SIMULATED = 4000  # draws behind an interval, where a distribution has no CDF


def _even_normals(count: int, width: int) -> Array:
    """Standard normal draws that are evenly spread, in pairs of opposite sign, and never vary."""
    sobol = qmc.Sobol(min(width, 1000), rng=0).random_base2(
        max(int(np.ceil(np.log2(count))) - 1, 0)
    )
    half = special.ndtri(sobol)[:, np.arange(width) % sobol.shape[1]]
    return np.asarray(np.stack([half, -half], axis=1).reshape(-1, width)[:count])


def tails(level: float) -> tuple[float, float]:
    return (1 - level) / 2, (1 + level) / 2


class Forecast(ABC):
    """`which` and `k` are as in `Rows`. Results have an entry, or a row, for each of `which`."""

    rows: Rows
    width: int
    """About how many values a row takes to summarise."""
    all_medians: bool = False
    """Whether every row's mean is to be given by its median, as a curve needs if any is."""

    def by_block(self, work: Callable[[Array], Array], width: int | None = None) -> Array:
        """`work` over all usable rows, a block at a time, joined along the first axis."""
        count, width = int(self.rows.usable.sum()), width or self.width
        blocks = [np.arange(b.start, b.stop) for b in slices(count, self.rows.block / width)]
        return np.concatenate(list(in_threads(work, blocks, count * width)))

    @abstractmethod
    def mean(self, which: Array, k: int) -> Array: ...

    @abstractmethod
    def centre(self, which: Array, k: int, level: float) -> Array:
        """Columns of the mean and the two ends of its interval."""

    @abstractmethod
    def mean_draws(self, which: Array, k: int) -> Array:
        """Equally likely values of the mean, which stand for its uncertainty."""

    @abstractmethod
    def cdf(self, x: Array, which: Array, k: int) -> Array: ...

    @abstractmethod
    def quantile(self, q: float, which: Array, k: int) -> Array:
        """Of a new outcome."""

    def log_density(self, which: Array) -> Array:
        """Columns of the log predictive density and the share of draws that carry it."""
        raise NotImplementedError

    @abstractmethod
    def sample(self, draws: int, rng: Random) -> list[Array]: ...

    def summarise(self, quantity: Callable[[Array], Array], rows: Rows, level: float) -> Array:
        """The estimate, sd and interval of each row of `quantity(θ)`, which is of `rows`."""
        raise NotImplementedError

    @property
    def undetermined(self) -> tuple[Array, tuple[Finding, ...]]:
        """Which usable rows the fit cannot speak for, and why."""
        return np.zeros(self.rows.usable.sum(), dtype=bool), ()

    @property
    def findings(self) -> tuple[Finding, ...]:
        """On the rows, and on what has been asked of them so far."""
        return (*self.rows.findings, *self.undetermined[1])


class Mixture(Forecast):
    """∫ p(y | x, θ) p(θ | D) dθ, as the average over draws of θ."""

    def __init__(self, rows: Rows, draws: Array) -> None:
        self.rows, self.width, self._draws = rows, len(draws), draws
        self._by_median, self._median_effect = np.zeros(rows.usable.sum(), dtype=bool), False

    @property
    def findings(self) -> tuple[Finding, ...]:
        labels = self.rows.index[self.rows.usable][self._by_median].tolist()
        whats = [f"the `mean` of the rows {listing(labels)}"] * bool(labels)
        return (
            *super().findings,
            *map(median_finding, whats + ["an effect"] * self._median_effect),
        )

    def _heavy(self, values: Array, k: int) -> Array:
        """Which rows of draws of a mean, or of a change in it, are given by their median."""
        if values.shape[1] > 1 and not self.rows.posterior_mean_exists:
            return strays_from_median(values)
        if values.shape[1] > 1:
            [[low, high]] = self.rows.mean(np.array([[-np.inf, np.inf]]), np.arange(1), k)
            if high == np.inf:
                return heavy_tailed(values, low == 0)
        return np.zeros(len(values), dtype=bool)

    def _centres(self, means: Array, which: Array, k: int) -> Array:
        heavy = self._heavy(means, k)
        if (population := self.rows.population_means(self._draws, which)) is not None:
            new = ~np.isnan(population[:, 0])  # whose spread between groups is real, and no tail
            means = np.where(new[:, None], population, means)
            heavy[new] = strays_from_median(population[new])
        heavy |= self.all_medians
        self._by_median[which] |= heavy
        return centres(means, heavy)

    def _completed(self, theta: Array) -> Array:
        if not self.rows.unseen:
            return theta
        return self.rows.complete(theta, _even_normals(len(theta), self.rows.unseen))

    @cached_property
    def theta(self) -> Array:
        """The draws in a fixed shuffle, so that the first few stand for them all."""
        order = np.random.default_rng(0).permutation(len(self._draws))
        return np.asfortranarray(self._completed(self._draws[order]))

    def mean_draws(self, which: Array, k: int) -> Array:
        if not self.rows.has_mean(k):
            return np.asarray(self._simulated[k][which].mean(axis=1, keepdims=True))
        return self.rows.mean(self.rows.linked_mean(self.theta, which, k), which, k)

    def mean(self, which: Array, k: int) -> Array:
        return self._centres(Mixture.mean_draws(self, which, k), which, k)

    def centre(self, which: Array, k: int, level: float) -> Array:
        means = np.sort(self.mean_draws(which, k), axis=1)
        return np.column_stack(
            [self._centres(means, which, k), *sorted_quantiles(means, tails(level))]
        )

    def cdf(self, x: Array, which: Array, k: int) -> Array:
        if self.rows.quantile(0.5, self.theta[:1], which[:1], k) is None:
            return np.asarray((self._simulated[k][which] <= x[:, None]).mean(axis=1))
        return np.asarray(self.rows.cdf(x, self.theta, which, k).mean(axis=1))

    @cached_property
    def _simulated(self) -> list[Array]:
        return [np.sort(x, axis=1) for x in self.sample(_SIMULATED, np.random.default_rng(0))]

    def quantile(self, q: float, which: Array, k: int) -> Array:
        rows, theta = self.rows, self.theta
        guess = rows.quantile(q, theta[:1], which, k)
        if guess is None:
            return np.asarray(
                np.quantile(self._simulated[k][which], q, axis=1, method="inverted_cdf")
            )
        if len(theta) == 1 and rows.exact_quantiles:
            return guess[:, 0]
        # Most rows need few draws, as θ is known far better than the outcome. Each row takes
        # more until the error in its tail's probability is under 2% of that probability.
        found, open_, count = guess[:, 0].copy(), np.arange(len(which)), 32
        while len(open_):
            doubtful = []
            for part in slices(len(open_), 4 * rows.block / min(count, len(theta))):
                own = which[open_[part]]
                found[open_[part]], sd = mixture_quantile(
                    lambda x, chosen: rows.cdf(x, theta[:count], own[chosen], k),  # noqa: B023
                    q,
                    found[open_[part]],
                    rows.discrete[k],
                )
                doubtful.append(sd / np.sqrt(count) > 0.02 * min(q, 1 - q))
            open_ = open_[np.concatenate(doubtful) & (count < len(theta))]
            count *= 16
        return np.asarray(found)

    def log_density(self, which: Array) -> Array:
        each = self.rows.log_density(self.theta, which)
        top = np.nan_to_num(each.max(axis=1), posinf=0, neginf=0)
        weights = np.exp(each - top[:, None])
        mean, squares = weights.mean(axis=1), np.einsum("ij,ij->i", weights, weights)
        return np.column_stack([top + np.log(mean), mean**2 * len(self.theta) / squares])

    def sample(self, draws: int, rng: Random) -> list[Array]:
        chosen = np.resize(rng.permutation(len(self._draws)), draws)
        return self.rows.sample(self._draws[chosen], rng)

    def summarise(self, quantity: Callable[[Array], Array], rows: Rows, level: float) -> Array:
        # Every draw passes over every row, so large data take fewer of them.
        enough = max(
            costs.EFFECT_DRAWS, costs.EFFECT_VALUES // (len(rows.usable) * len(rows.names))
        )
        values = quantity(self.theta[:enough])
        ends = np.quantile(values, tails(level), axis=1)
        self._median_effect |= bool((heavy := self._heavy(values, 0)).any())
        sd = np.where(heavy, np.nan, values.std(axis=1, ddof=1))
        return np.column_stack([centres(values, heavy), sd, *ends])


class PlugIn(Mixture):
    """p(y | x, θ̂). Only the interval of the mean carries θ̂'s uncertainty, by the delta method."""

    _STEP = 1e-3

    def __init__(
        self, rows: Rows, theta: Array, root: Array, df: float, null_space: Array, diverges: bool
    ) -> None:
        super().__init__(rows, np.tile(theta, (_POPULATION if rows.unseen else 1, 1)))
        self._df, self._null_space = df, null_space
        self._diverges = diverges
        self._root, self.width = root, self.width + 2 * root.shape[1] + 1

    def _centres(self, means: Array, which: Array, k: int) -> Array:
        return np.asarray(means.mean(axis=1))

    def _around(self, root: Array) -> Array:
        """θ̂, then a small step ahead and behind along each column. An unseen group is typical."""
        steps = self._STEP * np.vstack([np.zeros(len(root)), root.T, -root.T])
        theta, unseen = self._draws[0] + steps, self.rows.unseen
        return self.rows.complete(theta, np.zeros((len(theta), unseen))) if unseen else theta

    def _delta(self, values: Array) -> tuple[Array, Array]:
        """From a quantity at the perturbed θ to its value and standard error."""
        ahead, behind = np.split(values[:, 1:], 2, axis=1)
        change = np.where(ahead == behind, 0, ahead - behind)
        return values[:, 0], np.linalg.norm(change, axis=1) / (2 * self._STEP)

    @cached_property
    def _perturbed(self) -> Array:
        return self._around(self._root)

    def _means_at(self, q: Array, which: Array, k: int) -> Array:
        linked, error = self._delta(self.rows.linked_mean(self._perturbed, which, k))
        if self.rows.unseen:
            error = np.hypot(error, self.rows.linked_mean(self.theta, which, k).std(axis=1))
        linkeds = linked[:, None] + error[:, None] * special.stdtrit(self._df, q)
        return self.rows.mean(linkeds, which, k)

    def mean_draws(self, which: Array, k: int) -> Array:
        return self._means_at((np.arange(1000) + 0.5) / 1000, which, k)

    def centre(self, which: Array, k: int, level: float) -> Array:
        mean, ends = self.mean(which, k), self._means_at(np.array(tails(level)), which, k)
        if self._diverges:  # a separated row's interval is not a point
            linked = self.rows.linked_mean(self._perturbed[:1], which, k)[:, 0]
            ends[(ends[:, 0] == ends[:, 1]) & (linked > 1e3), 0] = np.nan
            ends[(ends[:, 0] == ends[:, 1]) & (linked < -1e3), 1] = np.nan
        return np.column_stack([mean, ends])

    def log_density(self, which: Array) -> Array:
        found = super().log_density(which)  # a huge θ stands in for an infinite one
        return np.where(self._diverges & (found < -1e5), -np.inf, found)

    def summarise(self, quantity: Callable[[Array], Array], rows: Rows, level: float) -> Array:
        root, places = self._root, rows.support
        if (
            places is not None and len(places) < root.shape[1]
        ):  # as few columns have that covariance
            root = np.zeros((len(root), len(places)))
            root[places] = np.linalg.qr(self._root[places].T, "r").T
        value, error = self._delta(quantity(self._around(root)))
        ends = value[:, None] + error[:, None] * special.stdtrit(self._df, tails(level))
        return np.column_stack([value, error, ends])

    @cached_property
    def undetermined(self) -> tuple[Array, tuple[Finding, ...]]:
        if not len(self._null_space) or not self.rows.usable.any():
            return np.zeros(self.rows.usable.sum(), dtype=bool), ()
        mixed = np.random.default_rng(0).uniform(1, 2, len(self._null_space)) @ self._null_space
        flags = self.rows.moved_by(mixed)
        message = (
            f"{flags.sum():,} rows break a relation between columns that held in fitting, so an "
            "aliased coefficient would decide their prediction. They get NaN; MAP and Bayes can "
            "predict them."
        )
        return flags, (Finding("aliased", message),) if flags.any() else ()
