"""Predictive distributions of new rows: at one θ, or averaged over the posterior's draws."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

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
from triptych.inference.predicting.quantiles import mixture_quantile, sorted_quantiles, tails
from triptych.inference.predicting.uncertain import Draws, Uncertain
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.covariates import Averaging
from triptych.models.protocol.rows import Rows
from triptych.runtime import in_threads, slices

_SIMULATED = 4000  # draws behind an interval, where a distribution has no CDF


def _even_normals(count: int, width: int) -> Array:
    """Standard normal draws that are evenly spread, in pairs of opposite sign, and never vary."""
    sobol = qmc.Sobol(min(width, 1000), rng=0).random_base2(
        max(int(np.ceil(np.log2(count))) - 1, 0)
    )
    half = special.ndtri(sobol)[:, np.arange(width) % sobol.shape[1]]
    return np.asarray(np.stack([half, -half], axis=1).reshape(-1, width)[:count])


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

    @property
    def mean_width(self) -> int | None:
        """The `width` of `mean` alone, if that is less."""
        return None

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

    @abstractmethod
    def sample_means(self, draws: int, rng: Random) -> list[Array]:
        """Joint draws of all rows' means, for each observed variable or class."""

    @abstractmethod
    def tail(self, x: Array, which: Array, k: int, upper: bool) -> Array:
        """P(Y ≤ x), or P(Y > x), from no more than `tail_draws`."""

    @property
    def tail_draws(self) -> int:
        enough = max(costs.RESIDUAL_DRAWS, costs.RESIDUAL_VALUES // (len(self.rows.usable) + 1))
        return min(self.width, enough)

    def serves(self, rows: Rows) -> bool:
        """Whether these rows take the same θ as its own."""
        same = np.array_equal(rows.places, self.rows.places)  # type: ignore[arg-type]
        return same and rows.unseen == self.rows.unseen

    def averages(self, averaging: Averaging, k: int, times: int) -> Uncertain:
        """Each cell's mean, for rows that it `serves`. It will be asked about that many `times`."""
        raise NotImplementedError

    def cannot_tell(self, rows: Rows) -> Array:
        """Which of some usable rows the fit cannot speak for."""
        return np.zeros(rows.usable.sum(), dtype=bool)

    @property
    def undetermined(self) -> tuple[Array, tuple[Finding, ...]]:
        """The same of its own rows, and why."""
        return self.cannot_tell(self.rows), ()

    @property
    def findings(self) -> tuple[Finding, ...]:
        """On the rows, and on what has been asked of them so far."""
        return (*self.rows.findings, *self.undetermined[1])


class Mixture(Forecast):
    """∫ p(y | x, θ) p(θ | D) dθ, as the average over draws of θ."""

    def __init__(self, rows: Rows, draws: Array) -> None:
        self.rows, self.width = rows, len(draws)
        self._enough = max(costs.PREDICTED_DRAWS, costs.PREDICTED_VALUES // (len(rows.usable) + 1))
        """How many draws a row's mean and its interval take."""
        self.draws = draws if rows.places is None else draws[:, rows.places]
        """As the rows take them."""
        self._by_median = np.zeros(rows.usable.sum(), dtype=bool)

    @property
    def findings(self) -> tuple[Finding, ...]:
        labels = self.rows.index[self.rows.usable][self._by_median].tolist()
        whats = [f"the `mean` of the rows {listing(labels)}"] * bool(labels)
        return (*super().findings, *map(median_finding, whats))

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
        if (population := self.rows.population_means(self.draws, which)) is not None:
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
        order = np.random.default_rng(0).permutation(len(self.draws))
        return np.asfortranarray(self._completed(self.draws[order]))

    def mean_draws(self, which: Array, k: int) -> Array:
        if not self.rows.has_mean(k):
            return np.asarray(self._simulated[k][which].mean(axis=1, keepdims=True))
        return self.rows.means(self.theta[: self._enough], which, k)

    @cached_property
    def _middle(self) -> Array | None:
        """The draws' average, if the rows' means are linear in θ and that stands for them all."""
        if not self.rows.linear or heavy_tailed(self.draws.T).any() or self.all_medians:
            return None
        return np.asarray(self.theta.mean(axis=0, keepdims=True))

    @property
    def mean_width(self) -> int | None:
        few = min(len(self.draws), self._enough) if self._middle is None else 1
        return max(few, 16) * (8 if self.rows.unseen else 1)

    def mean(self, which: Array, k: int) -> Array:
        if self._middle is not None:
            return self.rows.means(self._middle, which, k)[:, 0]
        return self._centres(Mixture.mean_draws(self, which, k), which, k)

    def centre(self, which: Array, k: int, level: float) -> Array:
        means = np.sort(self.mean_draws(which, k), axis=1)
        return np.column_stack(
            [self._centres(means, which, k), *sorted_quantiles(means, tails(level))]
        )

    def _lacks_cdf(self, which: Array, k: int) -> bool:
        return self.rows.quantile(0.5, self.theta[:1], which[:1], k) is None

    def cdf(self, x: Array, which: Array, k: int) -> Array:
        if self._lacks_cdf(which, k):
            return np.asarray((self._simulated[k][which] <= x[:, None]).mean(axis=1))
        return np.asarray(self.rows.cdf(x, self.theta, which, k).mean(axis=1))

    def tail(self, x: Array, which: Array, k: int, upper: bool) -> Array:
        if self._lacks_cdf(which, k):
            below = (_SIMULATED * self.cdf(x, which, k) + 0.5) / (_SIMULATED + 1)
            return np.asarray(1 - below if upper else below)
        chance = self.rows.survival if upper else self.rows.cdf
        return np.asarray(chance(x, self.theta[: self.tail_draws], which, k).mean(axis=1))

    @cached_property
    def _simulated(self) -> list[Array]:
        return [np.sort(x, axis=1) for x in self.sample(_SIMULATED, np.random.default_rng(0))]

    def quantile(self, q: float, which: Array, k: int) -> Array:
        rows, theta = self.rows, self.theta[: max(self._enough // 8, costs.PREDICTED_DRAWS)]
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
        widths, large = None, len(rows.usable) > costs.LARGE_TABLE and len(theta) > 1
        if large and not rows.discrete[k]:
            nudge = 0.01 * min(q, 1 - q)
            nudged = np.asarray(rows.quantile(q + nudge, theta[:1], which, k))
            widths = (nudged - guess)[:, 0] / nudge
        while len(open_):
            doubtful = []
            for part in slices(len(open_), 4 * rows.block / min(count, len(theta))):
                own = which[open_[part]]
                found[open_[part]], sd = mixture_quantile(
                    lambda x, chosen: rows.cdf(x, theta[:count], own[chosen], k),  # noqa: B023
                    q,
                    found[open_[part]],
                    rows.discrete[k],
                    None if widths is None else widths[open_[part]],
                )
                doubtful.append(sd / np.sqrt(count) > 0.02 * min(q, 1 - q))
            open_ = open_[np.concatenate(doubtful) & (count < len(theta))]
            count *= 4 if large else 16
        return np.asarray(found)

    def _over_new_groups(self, which: Array) -> Array | None:
        return self.rows.over_new_groups(self.draws, which)

    def log_density(self, which: Array) -> Array:
        if (each := self._over_new_groups(which)) is None:
            each = self.rows.log_density(self.theta, which)
        top = np.nan_to_num(each.max(axis=1), posinf=0, neginf=0)
        weights = np.exp(each - top[:, None])
        mean, squares = weights.mean(axis=1), np.einsum("ij,ij->i", weights, weights)
        return np.column_stack([top + np.log(mean), mean**2 * each.shape[1] / squares])

    def sample(self, draws: int, rng: Random) -> list[Array]:
        chosen = np.resize(rng.permutation(len(self.draws)), draws)
        return self.rows.sample(self.draws[chosen], rng)

    def sample_means(self, draws: int, rng: Random) -> list[Array]:
        chosen = np.resize(rng.permutation(len(self.draws)), draws)
        rows, theta = self.rows.realised(self.draws[chosen], rng)
        return [
            self.by_block(partial(rows.means, theta, k=k), draws) for k in range(len(rows.names))
        ]

    def averages(self, averaging: Averaging, k: int, times: int) -> Uncertain:
        # Every draw passes over every row, so large data take fewer of them.
        rows = averaging.rows
        each = times * len(rows.usable) * len(rows.names) * (1 + 7 * bool(rows.unseen))
        each = averaging.count * times if rows.linear else each
        theta = self.theta[: max(costs.EFFECT_DRAWS, costs.EFFECT_VALUES // each)]
        return Draws(averaging.means(theta, k), partial(self._heavy, k=k))
