"""A conjugate model with the sufficient statistics of its data, and none of the rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm

from triptych.errors import DataError, Finding, ModelError
from triptych.models import spellings, tables
from triptych.models.arrays import Array, Random
from triptych.models.conjugate import reading, segments
from triptych.models.conjugate.rows import ConjugateRows
from triptych.models.declared import DeclaredDensity
from triptych.models.density import Density, Method
from triptych.models.laws import Law
from triptych.models.layout import Block, Layout
from triptych.models.outcomes import success_of
from triptych.models.priors import DescribedPriors
from triptych.models.protocol import ClosedForm, Outcome, Problem, Rows
from triptych.runtime import exclusive

if TYPE_CHECKING:
    from triptych.models.conjugate.pair import Pair


@dataclass(eq=False)
class ConjugateProblem(Problem, ClosedForm):
    """θ holds the first parameter of every segment, then the second."""

    model: Pair
    statistics: Array
    segments: pd.Index | None
    levels: list[tables.Level]
    column: str | None = None
    constant: float = 0.0
    count: float = 0
    fingerprint: int = 0
    findings: tuple[Finding, ...] = ()
    data: None = None

    @classmethod
    def empty(cls, model: Pair) -> ConjugateProblem:
        levels, keys = model.levels(None, []), model.keys
        index = reading.segment_keys(pd.DataFrame(columns=keys), keys) if keys else None
        return cls(
            model, np.zeros((len(model.statistics) or len(levels), 0 if keys else 1)), index, levels
        )

    # Updating

    def extend(self, batch: Any) -> ConjugateProblem:
        if hasattr(batch, "to_delayed"):  # a Dask DataFrame: only statistics leave the workers
            import dask

            read = dask.delayed(self._of_batch, pure=False)
            return reduce(
                ConjugateProblem._merged, dask.compute(*map(read, batch.to_delayed())), self
            )
        return self._merged(self._of_batch(batch))

    def _of_batch(self, batch: Any) -> ConjugateProblem | None:
        model, table = self.model, reading.clean(self.model, batch, self.column)
        frame = table.frame
        if frame.empty:
            return replace(self.empty(model), findings=table.findings) if table.findings else None
        values, sizes = frame.iloc[:, 0], frame[model.size_column] if model.size_column else None
        if sizes is not None:
            model.check_size(sizes)
        levels = model.levels(values, self.levels)
        y, size = model.encode(values, sizes, levels), None if sizes is None else sizes.to_numpy()
        codes, index = np.zeros(len(y), dtype=np.intp), None
        if model.keys:
            codes, index = segments.distinct(reading.segment_keys(frame, model.keys))
        shape = (len(model.statistics) or len(levels), 1 if index is None else len(index))
        counts = size if model.size_from == "counts" else None
        observed = y if model.statistics else np.array(levels, dtype=object)[y]
        mark = tables.fingerprint(
            observed, size if model.size_from in ("trials", "event") else None, counts
        )
        return ConjugateProblem(
            model,
            model.summarise(y, size, codes, shape),
            index,
            levels,
            str(values.name),
            model.constant(y, size),
            len(y) if counts is None else float(counts.sum()),
            mark,
            table.findings,
        )

    def _merged(self, other: ConjugateProblem | None) -> ConjugateProblem:
        if other is None:
            return self
        model, index = self.model, self.segments
        levels = (
            model.levels(pd.Series(pd.Categorical([], other.levels)), self.levels)
            if other.levels
            else self.levels
        )
        if model.statistics and other.levels and other.levels != levels:
            raise DataError(f"The outcome's levels were {levels} and are now {other.levels}.")
        if index is not None and other.segments is not None:
            index = segments.union(index, other.segments)

        def placed(part: ConjugateProblem) -> Array:
            rows = (
                slice(None) if model.statistics else tables.positions(part.levels, levels)[:, None]
            )
            if part.segments is index and model.statistics:
                return part.statistics
            full = np.zeros(
                (len(model.statistics) or len(levels), 1 if index is None else len(index))
            )
            if part.statistics.size:
                full[rows, [0] if index is None else index.get_indexer(part.segments)] = (
                    part.statistics
                )
            return full

        alike = [
            f for name in model.keys if index is not self.segments for f in _similar(name, index)
        ]
        alike += [] if model.statistics else spellings.similar_levels(str(other.column), levels)
        earlier = [f for f in self.findings if f.code == "similar_levels" and not alike]
        return ConjugateProblem(
            model,
            model.combine(placed(self), placed(other)),
            index,
            levels,
            self.column or other.column,
            self.constant + other.constant,
            self.count + other.count,
            (self.fingerprint + other.fingerprint) % 2**64,
            (*_dropped(self, other), *earlier, *alike),
        )

    def same_data(self, other: Problem) -> bool:
        assert isinstance(other, ConjugateProblem)
        evidences = self.log_evidence(), other.log_evidence()
        return super().same_data(other) and bool(np.isclose(*evidences, rtol=1e-9))

    def state(self) -> dict[str, Any]:
        return {
            k: getattr(self, k) for k in ("levels", "column", "constant", "count", "fingerprint")
        }

    def shareable(self) -> pd.DataFrame:
        table = pd.DataFrame(self.statistics.T).add_prefix("statistic ")
        return table if self.segments is None else self.segments.to_frame(index=False).join(table)

    @classmethod
    def restore(
        cls, model: Pair, table: pd.DataFrame, state: Mapping[str, Any]
    ) -> ConjugateProblem:
        index = reading.segment_keys(table, model.keys) if model.keys else None
        return cls(model, table.iloc[:, len(model.keys) :].to_numpy(float).T, index, **state)

    # The protocol

    @property
    def closed_form(self) -> ClosedForm:
        return self

    @property
    def parameter_names(self) -> list[str]:
        return (
            list(self.model.parameters)
            if self.model.statistics
            else [f"p[{v}]" for v in self.levels]
        )

    @property
    def free_parameters(self) -> int:
        return (len(self.parameter_names) - (not self.model.statistics)) * int(
            self.statistics.shape[1]
        )

    @cached_property
    def layout(self) -> Layout:
        names, index, width = self.parameter_names, self.segments, self.statistics.shape[1]
        coords = ({} if self.model.statistics else {"level": self.levels}) | (
            {} if index is None else {"segment": index}
        )
        blocks = tuple(Block(name, coords) for name in self.model.parameters)
        supports = list(self.model.parameters.values()) * (
            1 if self.model.statistics else len(names)
        )
        lower, upper = np.repeat(np.reshape(supports, (-1, 2)), width, axis=0).T
        if index is None:
            return Layout(blocks, lower, upper)
        index = index if isinstance(index, pd.MultiIndex) else pd.MultiIndex.from_arrays([index])
        codes = [
            *(np.repeat(c, len(names)) for c in index.codes),
            np.tile(np.arange(len(names)), width),
        ]
        labels = pd.MultiIndex([*index.levels, names], codes, names=[*index.names, "parameter"])
        return Layout(
            blocks, lower, upper, labels, np.arange(len(lower)).reshape(len(names), width).T.ravel()
        )

    @property
    def outcome(self) -> Outcome:
        name, success = self.column or "y", success_of(self.levels if self.model.statistics else [])
        return Outcome(name, (name,), self.model.discrete, self.fingerprint, 0.0, success)

    @property
    def weights_column(self) -> str | None:  # type: ignore[override]
        return self.model.size_column if self.model.size_from == "counts" else None

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        labelled = self.levels and self.model.statistics
        return (f"The success is {self.column} = {self.levels[1]!r}.",) if labelled else ()

    @property
    def priors(self) -> Mapping[str, Any]:
        return DescribedPriors(self.model.priors(self.levels))

    def _declared(self) -> tuple[pm.Model, list[Any]]:
        coords = {dim: [*map(str, labels)] for dim, labels in self.layout.blocks[0].coords.items()}
        statistics = self.statistics[:, 0] if self.segments is None else self.statistics
        with exclusive(), pm.Model(coords=coords, model=None) as model:
            dims = () if self.segments is None else ("segment",)
            return model, self.model.declare(statistics, dims, self.levels)

    def declare(self) -> pm.Model:
        return self._declared()[0]

    def density(self, method: Method) -> Density:
        if not self.statistics.size:
            raise ModelError("There are no segments or levels yet, so there is nothing to sample.")
        density = DeclaredDensity(*self._declared(), self._free_values, has_mode=False)
        points = density.locate(self.draw(50, np.random.default_rng(0)))  # for the scale alone
        points = np.clip(points, *np.where(density.curved, [[-30], [30]], [[-np.inf], [np.inf]]))
        density.start, density.units = points.mean(axis=0), 4 * points.std(axis=0) + 1e-300
        return density

    def _free_values(self, theta: Array) -> dict[str, Array]:
        values = self.layout.split(theta)
        return values if self.model.statistics else {"p": np.moveaxis(values["p"], 1, -1)}

    def rows(self, new: Any, scored: bool = False) -> Rows:
        return ConjugateRows(self, new, scored)

    def by_parameter(self, theta: Array) -> Array:
        """(draws, θ) as (parameters, draws, segments)."""
        return theta.reshape(
            len(theta), len(self.parameter_names), self.statistics.shape[1]
        ).swapaxes(0, 1)

    def log_likelihood(self, theta: Array) -> Array:
        kernel = self.model.log_kernel(self.by_parameter(theta), self.statistics)
        return np.asarray(kernel.sum(axis=1) + self.constant)

    def log_prior_mass(self, rng: Random) -> tuple[float, float]:
        """The declaration observes the statistics, not the rows, which differs by a constant."""
        density, theta = self.density("bayes"), self.draw(1, rng)
        with exclusive():
            observed = DeclaredDensity(
                density.pymc_model, None, log_density=density.pymc_model.datalogp
            )
        return float((observed.value(density.locate(theta)) - self.log_likelihood(theta))[0]), 0.0

    def log_prior(self, theta: Array) -> Array:
        return np.asarray(self.model.log_prior(self.by_parameter(theta)).sum(axis=1))

    def draw_prior(self, count: int, rng: Random) -> Array:
        return replace(self, statistics=np.zeros_like(self.statistics)).draw(count, rng)

    def prior_width(self, level: float) -> Array:
        ends = np.array([[(1 - level) / 2], [(1 + level) / 2]])
        laws = self.model.marginals(np.zeros((len(self.statistics), 1)))
        return np.repeat([np.ptp(law.quantile(ends)) for law in laws], self.statistics.shape[1])

    # The closed forms

    def peak(self, method: Method, q: Array) -> tuple[Array, Array, Array]:
        mode, sd, ends = self.model.peak(self.statistics, method == "map", q[:, None, None])
        return mode.ravel(), sd.ravel(), ends.reshape(len(q), mode.size)

    def marginals(self) -> list[Law]:
        return self.model.marginals(self.statistics)

    def distribution(self) -> Any:
        return self.model.distribution(
            self.statistics[:, 0] if self.segments is None else self.statistics
        )

    def draw(self, count: int, rng: Random) -> Array:
        return self.model.draw(self.statistics, count, rng).swapaxes(0, 1).reshape(count, -1)

    def log_evidence(self) -> float:
        return float(self.model.log_evidence(self.statistics).sum() + self.constant)

    def predictive(self, rows: Rows, leave_out: bool = False) -> Rows:
        assert isinstance(rows, ConjugateRows)
        return rows.integrated(leave_out)

    def mean_quantiles(self, rows: Rows, which: Array, k: int, method: Method, q: Array) -> Array:
        assert isinstance(rows, ConjugateRows)
        codes, places = np.unique(rows.codes[which], return_inverse=True)
        statistics = self.statistics[:, codes]
        if method == "bayes":
            ends = self.model.marginals(statistics)[k].quantile(q[:, None])
        else:
            ends = self.model.peak(statistics, method == "map", q[:, None, None])[2][:, k]
        return np.sort(self.model.mean(ends.T[places], rows.size[which, None]), axis=1)


def _similar(name: str, index: pd.Index | None) -> list[Finding]:
    values = index.get_level_values(name) if index is not None else None
    return (
        []
        if values is None or values.dtype.kind in "iufbmM"
        else spellings.similar_levels(name, values.unique())
    )


def _dropped(first: ConjugateProblem, second: ConjugateProblem) -> list[Finding]:
    """The findings on dropped rows: the last few, since batches may come without end."""
    return [f for f in (*first.findings, *second.findings) if f.code == "rows_dropped"][-10:]
