"""A weighted mixture of several models' predictive distributions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np

from triptych.errors import Finding
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.predicting.quantiles import mixture_quantile, tails
from triptych.models.numerics.arrays import Array, Random
from triptych.runtime import slices


class Blend(Forecast):
    """A row is usable if it is for every model that has any weight."""

    def __init__(self, forecasts: Sequence[Forecast], weights: Array) -> None:
        self._forecasts, self._weights = forecasts, weights
        self.width, self.rows = max(2000, *(f.width for f in forecasts)), copy(forecasts[0].rows)
        usable = np.logical_and.reduce([f.rows.usable for f in forecasts])
        self._places = [np.flatnonzero(usable[f.rows.usable]) for f in forecasts]
        self.rows.usable, self.rows.binary = usable, all(f.rows.binary for f in forecasts)
        own = forecasts[0].rows
        if own.observed is not None:
            self.rows.observed = own.observed[:, self._places[0]]
            self.rows.censored_at = np.broadcast_to(own.censored_at, own.usable.sum())[
                self._places[0]
            ]
        self.rows.block = min(f.rows.block for f in forecasts) * 8

    def _each(self, ask: Callable[[Forecast, Array], Array], which: Array) -> list[Array]:
        return [
            ask(f, places[which]) for f, places in zip(self._forecasts, self._places, strict=True)
        ]

    def _class(self, forecast: Forecast, k: int) -> int:
        """Models may hold the classes in different orders."""
        return forecast.rows.names.index(self.rows.names[k]) if self.rows.classes else k

    def mean(self, which: Array, k: int) -> Array:
        return np.asarray(
            self._weights @ self._each(lambda f, own: f.mean(own, self._class(f, k)), which)
        )

    def _pooled_quantiles(self, q: Array, which: Array, k: int) -> Array:
        parts = self._each(lambda f, own: f.mean_draws(own, k), which)
        shares = np.concatenate(
            [np.full(p.shape[1], w / p.shape[1]) for p, w in zip(parts, self._weights, strict=True)]
        )
        pooled = np.hstack(parts)
        order = np.argsort(pooled, axis=1)
        places = [np.searchsorted(row, q) for row in shares[order].cumsum(axis=1)]
        return np.take_along_axis(
            pooled, np.take_along_axis(order, np.array(places), axis=1), axis=1
        )

    def mean_draws(self, which: Array, k: int) -> Array:
        return self._pooled_quantiles((np.arange(1000) + 0.5) / 1000, which, k)

    def centre(self, which: Array, k: int, level: float) -> Array:
        return np.column_stack(
            [self.mean(which, k), self._pooled_quantiles(np.array(tails(level)), which, k)]
        )

    def cdf(self, x: Array, which: Array, k: int) -> Array:
        return np.asarray(self._weights @ self._each(lambda f, own: f.cdf(x, own, k), which))

    def tail(self, x: Array, which: Array, k: int, upper: bool) -> Array:
        return np.asarray(
            self._weights @ self._each(lambda f, own: f.tail(x, own, k, upper), which)
        )

    def quantile(self, q: float, which: Array, k: int) -> Array:
        guess = self._weights @ self._each(lambda f, own: f.quantile(q, own, k), which)
        discrete = self.rows.discrete[k]

        def cdf(x: Array, chosen: Array) -> Array:
            step = self.rows.block / self.width
            return np.concatenate(
                [self.cdf(x[p], which[chosen[p]], k) for p in slices(len(x), step)]
            )[:, None]

        return mixture_quantile(cdf, q, np.rint(guess) if discrete else guess, discrete)[0]

    def _mixed(self, ask: Callable[[Forecast, int], Array], draws: int, rng: Random) -> list[Array]:
        """Each draw takes one model for all its rows."""
        counts = np.bincount(rng.choice(len(self._weights), draws, p=self._weights))
        each = zip(self._forecasts, self._places, counts.tolist(), strict=False)
        parts = [ask(forecast, count)[:, places] for forecast, places, count in each if count]
        return list(np.concatenate(parts, axis=2)[:, :, rng.permutation(draws)])

    def _order(self, forecast: Forecast) -> list[int]:
        return [self._class(forecast, k) for k in range(len(self.rows.names))]

    def sample(self, draws: int, rng: Random) -> list[Array]:
        def ask(forecast: Forecast, count: int) -> Array:
            own = np.array(forecast.sample(count, rng))
            return np.argsort(self._order(forecast))[own.astype(int)] if self.rows.classes else own

        return self._mixed(ask, draws, rng)

    def sample_means(self, draws: int, rng: Random) -> list[Array]:
        return self._mixed(
            lambda f, n: np.array(f.sample_means(n, rng))[self._order(f)], draws, rng
        )

    @property
    def undetermined(self) -> tuple[Array, tuple[Finding, ...]]:
        everyone = np.arange(self.rows.usable.sum())
        flags = np.any(self._each(lambda f, own: f.undetermined[0][own], everyone), axis=0)
        return flags, ()

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for forecast in self._forecasts for finding in forecast.findings)
