"""New rows for a conjugate model."""

from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from triptych.errors import DataError, Finding, listing
from triptych.models.conjugate import reading, segments
from triptych.models.conjugate.sufficient import Sufficient
from triptych.models.data import tables
from triptych.models.distributions.laws import Law
from triptych.models.distributions.links import LINKS, Link
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.rows import Rows


def _unseen(what: str) -> Finding:
    return Finding("unseen_level", f"The fit never saw {what}, which get NaN.")


class ConjugateRows(Rows):
    """Without new rows, there is one for each segment, of one trial or one unit of exposure."""

    _statistics: Array | None = None

    def __init__(self, fitted: Sufficient, new: Any, scored: bool) -> None:
        model, index, findings = fitted.model, fitted.segments, []
        self._fitted, self._model = fitted, model
        self.classes, self.binary = model.classes, model.binary
        self.names = tuple(fitted.levels) if self.classes else (fitted.column or "y",)  # type: ignore[arg-type]
        self.discrete = (model.discrete,) * len(self.names)
        if new is None and scored:
            raise DataError("A conjugate fit keeps no rows. Pass the rows to score.")
        if new is None:
            frame = pd.DataFrame(index=[0]) if index is None else index.to_frame()
        else:
            frame = reading.as_frame(model, new, model.outcome or fitted.column)
        if scored and len(frame):
            table = reading.clean(model, frame, fitted.column)
        else:
            columns = {key: tables.key_column(frame, key) for key in model.keys}
            sized = model.size_column if model.size_scales else None
            if sized and tables.has_column(frame, sized):
                columns[sized] = tables.read_numbers(tables.column(frame, sized))
            elif sized and new is not None:
                message = f"The new rows have no column {sized!r}, so it is taken to be one."
                findings.append(Finding("one_trial", message))
            table = tables.drop_missing(pd.DataFrame(columns, frame.index))
        self.index, self.usable, frame = frame.index, table.kept.copy(), table.frame
        codes = np.zeros(len(frame), dtype=np.intp)
        if index is not None and len(frame):
            codes, met = segments.distinct(reading.segment_keys(model, frame))
            places = index.get_indexer(met)
            if (codes := places[codes]).min() < 0:
                findings.append(_unseen(f"the segments {listing(met[places < 0])}"))
        sizes = frame.get(model.size_column, None)
        if sizes is not None:
            model.check_size(sizes)
        y = np.zeros(len(frame))
        if scored and len(frame):
            values = frame.iloc[:, 0]
            levels = fitted.levels if self.classes else model.levels(values, fitted.levels)
            y = model.encode(values, sizes, levels)
            if self.classes and (y < 0).any():
                findings.append(_unseen(listing(tables.levels_of(values[y < 0]))))
                codes[y < 0] = -1
        known = codes >= 0
        self.usable[self.usable] = known
        self.codes, self._y, self.findings = codes[known], y[known], tuple(findings)
        self.size = np.ones(known.sum()) if sizes is None else sizes.to_numpy()[known]
        self._seen = (self.size > 0) | (not model.censors)
        if self.classes:
            self.weights, self.size = self.size, np.ones(known.sum())
        if scored and self.classes:
            self.observed = 1.0 * (np.arange(len(self.names))[:, None] == self._y)
        elif scored:
            self.observed = np.where(self._seen, self._y, np.nan)[None]
            self.censored_at = self._y

    def integrated(self, leave_out: bool) -> Self:
        """The same rows under the posterior predictive, which ignores the θ that it is given."""
        other, statistics = copy(self), self._fitted.statistics[:, self.codes]
        if leave_out:
            each = np.arange(len(self._y))
            own = self._model.summarise(self._y, self.size, each, statistics.shape)
            statistics = self._model.combine(statistics, own, -1)
        other._statistics = statistics
        return other

    def _law(self, theta: Array, which: Array) -> Law:
        size = self.size[which, None]
        if self._statistics is not None:
            return self._model.predictive(self._statistics[:, which, None], size)
        own = self._fitted.by_parameter(theta)[:, :, self.codes[which]]
        return self._model.sampling(own.swapaxes(1, 2), size)

    def linked_mean(self, theta: Array, which: Array, k: int) -> Array:
        if self._statistics is None:
            own = self._fitted.by_parameter(theta)[k][:, self.codes[which]].T
            return self._model.mean(own, self.size[which, None])
        law = self._law(theta, which)
        return law.mass(np.full((len(which), 1), k)) if self.classes else law.call("mean")

    def latent_slopes(self, theta: Array, which: Array, k: int, linked: bool) -> Any:
        """The segments are independent, and a row takes one of them: so they count as latent."""
        places = k * self._fitted.statistics.shape[1] + self.codes[which]
        slopes = self._model.mean(theta[0, places] + 1e-100j, self.size[which]).imag / 1e-100
        return sparse.csr_array(
            (slopes, places, np.arange(len(which) + 1)), (len(which), theta.size)
        )

    def range(self, k: int) -> tuple[Link, Array | None]:
        lower, upper = next(iter(self._model.parameters.values()))
        link = LINKS["logit" if upper == 1 else "log" if lower == 0 else "identity"]
        return link, self.size if upper == 1 else None

    def log_density(self, theta: Array, which: Array) -> Array:
        law, y = self._law(theta, which), self._y[which, None]
        if self._model.discrete:
            return law.log_mass(y)
        return np.where(self._seen[which, None], law.call("logpdf", y), law.call("logsf", y))

    def cdf(self, x: Array, theta: Array, which: Array, k: int) -> Array:
        return self._law(theta, which).cdf(x[:, None])

    def survival(self, x: Array, theta: Array, which: Array, k: int) -> Array:
        return self._law(theta, which).survival(x[:, None])

    def quantile(self, q: float, theta: Array, which: Array, k: int) -> Array:
        return self._law(theta, which).quantile(q)

    def realised(self, theta: Array, rng: Random) -> tuple[Self, Array]:
        plain = copy(self)
        if self._statistics is not None:  # rows of one draw share their parameters
            plain._statistics, theta = None, self._fitted.draw(len(theta), rng)
        return plain, theta

    def sample(self, theta: Array, rng: Random) -> list[Array]:
        (plain, theta), everyone = self.realised(theta, rng), np.arange(len(self.codes))
        return [plain._law(theta, everyone).sample((len(everyone), len(theta)), rng)]
