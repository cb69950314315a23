"""Distributions of outcomes, for quantiles and simulation."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats

from triptych.models.numerics.arrays import Array, Random
from triptych.runtime import slices


class Law:
    """A SciPy distribution with its arguments. Unlike a frozen one, it costs nothing to make."""

    def __init__(self, distribution: Any, *shapes: Any, **placement: Any) -> None:
        self._distribution, self._shapes, self._placement = distribution, shapes, placement

    def call(self, method: str, *values: Any, **options: Any) -> Array:
        function = getattr(self._distribution, method)
        return np.asarray(function(*values, *self._shapes, **self._placement, **options), float)

    def cdf(self, x: Array) -> Array:
        return self.call("cdf", x)

    def survival(self, x: Array) -> Array:
        return self.call("sf", x)

    def quantile(self, q: Array | float) -> Array:
        return self.call("ppf", q)

    def log_mass(self, y: Array) -> Array:
        return self.call("logpmf", y)

    def mass(self, y: Array) -> Array:
        return np.exp(self.log_mass(y))

    def frozen(self) -> Any:
        return self._distribution(*self._shapes, **self._placement)

    def __getitem__(self, chosen: Any) -> "Law":
        """Some entries of a law whose arguments are all arrays."""
        placement = {name: value[chosen] for name, value in self._placement.items()}
        return Law(self._distribution, *(shape[chosen] for shape in self._shapes), **placement)

    def sample(self, shape: tuple[int, ...], rng: Random) -> Array:
        try:
            return self.call("rvs", size=shape, random_state=rng)
        except ValueError:  # NumPy's generators refuse the extremes that wide priors reach
            return self.quantile(rng.random(shape))


class ZeroInflated(Law):
    """A count from `law` with probability `psi`, and otherwise zero."""

    def __init__(self, law: Law, psi: Array) -> None:
        self._law, self._psi = law, psi

    def cdf(self, x: Array) -> Array:
        return np.asarray((x >= 0) * (1 - self._psi) + self._psi * self._law.cdf(x))

    def survival(self, x: Array) -> Array:
        return np.where(x < 0, 1.0, self._psi * self._law.survival(x))

    def quantile(self, q: Array | float) -> Array:
        return np.maximum(self._law.quantile(np.maximum(1 - (1 - q) / self._psi, 0)), 0)

    def sample(self, shape: tuple[int, ...], rng: Random) -> Array:
        return np.where(rng.random(shape) < self._psi, self._law.sample(shape, rng), 0)


class Normal(Law):
    """Unlike SciPy's, it allows a standard deviation of zero, as after a perfect fit."""

    def __init__(self, mean: Array, sd: Array | float) -> None:
        super().__init__(stats.norm, mean, np.maximum(sd, 1e-300))

    def cdf(self, x: Array) -> Array:
        mean, sd = self._shapes
        return np.asarray(special.ndtr((x - mean) / sd))


class BetaBinomialLaw(Law):
    """SciPy sums this CDF for one value at a time. Here it is one table for each distribution."""

    def __init__(self, trials: Array, alpha: Array, beta: Array) -> None:
        super().__init__(stats.betabinom, trials.astype(np.int64), alpha, beta)

    def _from_tables(
        self, values: Array | float, look_up: Callable[[Array, Array, Array], Array]
    ) -> Array:
        values, *shapes = np.broadcast_arrays(values, *self._shapes)
        distinct, places = np.unique(np.reshape(shapes, (3, -1)), axis=1, return_inverse=True)
        trials, alpha, beta = distinct[:, :, None]
        mean = trials * alpha / (alpha + beta)
        reach = (
            40
            * np.sqrt(mean * beta * (alpha + beta + trials) / (alpha + beta) / (alpha + beta + 1))
            + 40
        )
        first = np.floor(np.maximum(mean - reach, 0))
        steps = np.arange((np.minimum(mean + reach, trials) - first).max(initial=0) + 2)
        found, flat = np.empty(values.size), values.ravel()
        for rows in slices(values.size, 2**20 / len(steps)):
            own, again = np.unique(places[rows], return_inverse=True)
            table = stats.betabinom.pmf(
                first[own] + steps, trials[own], alpha[own], beta[own]
            ).cumsum(axis=1)
            found[rows] = look_up(table[again], first[own][again, 0], flat[rows])
        return found.reshape(values.shape)

    def cdf(self, x: Array) -> Array:
        def look_up(table: Array, first: Array, x: Array) -> Array:
            place = np.clip(np.nan_to_num(x - first), 0, table.shape[1] - 1).astype(int)
            return np.asarray(table[np.arange(len(x)), place] * (x >= first))

        return self._from_tables(x, look_up)

    def survival(self, x: Array) -> Array:
        """The failures have the same law, with its shapes exchanged."""
        trials, alpha, beta = self._shapes
        return BetaBinomialLaw(trials, beta, alpha).cdf(np.maximum(trials - np.floor(x) - 1, -1))

    def quantile(self, q: Array | float) -> Array:
        return self._from_tables(
            q, lambda table, first, q: first + (table < q[:, None]).sum(axis=1)
        )


class Classes(Law):
    """Class codes, from probabilities along the first axis."""

    def __init__(self, probabilities: Array) -> None:
        self._probabilities = probabilities

    def log_mass(self, y: Array) -> Array:
        return np.asarray(np.log(self._probabilities[y[:, 0].astype(int), np.arange(len(y))]))

    def sample(self, shape: tuple[int, ...], rng: Random) -> Array:
        return np.asarray((rng.random(shape) > self._probabilities.cumsum(axis=0)[:-1]).sum(axis=0))
