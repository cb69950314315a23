"""Forecasts of a conjugate problem, whose means have intervals in closed form."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import numpy as np

from triptych import costs
from triptych.inference.predicting.delta import Uncertainty
from triptych.inference.predicting.forecast import Mixture
from triptych.inference.predicting.plug_in import PlugIn
from triptych.inference.predicting.quantiles import tails
from triptych.inference.predicting.uncertain import Draws, Exact, Uncertain
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.closed_form import ClosedForm
from triptych.models.protocol.covariates import Averaging
from triptych.models.protocol.density import Method
from triptych.models.protocol.rows import Rows


def exact_draws(quantities: int) -> int:
    """How many draws to take of so many quantities."""
    return int(np.clip(costs.EXACT_VALUES // max(quantities, 1), *costs.EXACT_DRAWS))


class _ExactIntervals(Mixture):
    _closed: ClosedForm
    _method: Method

    def mean_draws(self, which: Array, k: int) -> Array:
        q = (np.arange(1000) + 0.5) / 1000
        return self._closed.mean_quantiles(self.rows, which, k, self._method, q)

    def centre(self, which: Array, k: int, level: float) -> Array:
        q = np.array(tails(level))
        ends = self._closed.mean_quantiles(self.rows, which, k, self._method, q)
        return np.column_stack([self.mean(which, k), ends])

    def sample(self, draws: int, rng: Random) -> list[Array]:
        return self.rows.sample(np.broadcast_to(self.draws, (draws, self.draws.shape[1])), rng)


class ExactPlugIn(_ExactIntervals, PlugIn):
    def __init__(self, rows: Rows, own: Uncertainty, closed: ClosedForm, method: Method) -> None:
        PlugIn.__init__(self, rows, own, None, np.zeros((0, 0)), False)
        self._closed, self._method = closed, method


class ExactPredictive(_ExactIntervals):
    """`stream` gives the random numbers that belong to a key."""

    def __init__(self, rows: Rows, closed: ClosedForm, stream: Callable[[int], Random]) -> None:
        super().__init__(closed.predictive(rows), np.zeros((1, 0)))
        self._closed, self._method, self._stream = closed, "bayes", stream

    def averages(self, averaging: Averaging, k: int, times: int) -> Uncertain:
        """A cell's rows are independent segments. The draws follow from which those are."""
        (law, segments), cells = self._closed.mean_law(averaging.rows, k), averaging.cells
        key, count = zlib.crc32(segments.tobytes()), exact_draws(len(cells) * times)
        if len(cells) == averaging.count and not averaging.lost.any():
            order = np.argsort(cells)
            return Exact(law[order], averaging.weights[order], count, self._stream(key))

        def draws(which: Array) -> Array:
            return law[which].sample((count, len(which)), self._stream(key + int(which[0]))).T

        return Draws(averaging.weighted(draws, count))
