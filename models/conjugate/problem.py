"""A conjugate model with the sufficient statistics of its data, and none of the rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import pymc as pm

from triptych.errors import ModelError
from triptych.models.conjugate.pair import Pair
from triptych.models.conjugate.rows import ConjugateRows
from triptych.models.conjugate.sufficient import Sufficient
from triptych.models.data import tables
from triptych.models.data.outcomes import success_of
from triptych.models.declared import DeclaredDensity
from triptych.models.distributions.laws import Law
from triptych.models.distributions.priors import DescribedPriors
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.closed_form import ClosedForm
from triptych.models.protocol.covariates import Averaging, Covariates, Population
from triptych.models.protocol.density import Method
from triptych.models.protocol.layout import Block, Layout
from triptych.models.protocol.plans import Hamiltonian
from triptych.models.protocol.prior import PriorDistribution
from triptych.models.protocol.problem import Droppable, Outcome, Problem
from triptych.models.protocol.rows import Groups, Rows
from triptych.runtime import exclusive


@dataclass(eq=False)
class ConjugateProblem(Sufficient, Problem, ClosedForm):
    model: Pair
    data: None = None

    def __post_init__(self) -> None:
        self.classes = self.model.classes

    def extend(self, batch: Any, keep_priors: bool = False) -> Self:
        if hasattr(batch, "to_delayed"):  # a Dask DataFrame: only statistics leave the workers
            import dask

            read = dask.delayed(self._of_batch, pure=False)
            return reduce(type(self)._merged, dask.compute(*map(read, batch.to_delayed())), self)
        return self._merged(self._of_batch(batch))

    def same_data(self, other: ConjugateProblem) -> bool:
        alike = np.isclose(self.log_evidence(), other.log_evidence(), rtol=1e-9)
        return (self.count, self.fingerprint) == (other.count, other.fingerprint) and bool(alike)

    def state(self) -> dict[str, Any]:
        kept = ("levels", "column", "constant", "count", "fingerprint")
        return {name: getattr(self, name) for name in kept}

    def shareable(self) -> pd.DataFrame:
        table = pd.DataFrame(self.statistics.T).add_prefix("statistic ")
        return table if self.segments is None else self.segments.to_frame(index=False).join(table)

    @property
    def closed_form(self) -> ClosedForm:
        return self

    @cached_property
    def layout(self) -> Layout:
        names, index, width = self.parameter_names, self.segments, self.statistics.shape[1]
        coords = {"level": self.levels} if self.classes else {}
        coords |= {} if index is None else {"segment": index}
        blocks = tuple(Block(name, coords) for name in self.model.parameters)
        lower, upper = np.repeat([*self.model.parameters.values()], blocks[0].size, axis=0).T
        if index is None:
            return Layout(blocks, lower, upper)
        index = index if isinstance(index, pd.MultiIndex) else pd.MultiIndex.from_arrays([index])
        name, segment = np.tile(np.arange(len(names)), width), np.arange(width).repeat(len(names))
        codes = [*(column[segment] for column in index.codes), name]
        labels = pd.MultiIndex(
            [*index.levels, names], codes, names=[*index.names, "parameter"], verify_integrity=False
        )
        return Layout(blocks, lower, upper, labels, name * width + segment)

    @property
    def outcome(self) -> Outcome:
        model, name, levels = self.model, self.column or "y", [] if self.classes else self.levels
        apart = f" Each segment by {', '.join(model.keys)} is estimated on its own."
        return Outcome(
            name,
            (name,),
            model.discrete,
            self.fingerprint,
            success=success_of(levels),
            weights=model.size_column if self.classes else None,
            description=f"The values of {name} are taken to be {model.description}."
            + apart * bool(model.keys),
            notes=tuple(f"The success is {name} = {level!r}." for level in levels[1:]),
        )

    @property
    def prior(self) -> PriorDistribution:
        return _ConjugatePrior(self)

    @property
    def covariates(self) -> Covariates:
        table = pd.DataFrame(index=[0])
        table = table if self.segments is None else self.segments.to_frame(index=False)
        size = self.model.size_column
        units = {size: 1} if size and self.model.size_scales else {}
        weights = np.maximum(self.model.amounts(self.statistics), 1e-9)
        keys = dict.fromkeys(self.model.keys, False)
        return _Segments(table.assign(**units), weights, keys, self.rows, units)

    @property
    def terms(self) -> dict[str, Droppable]:
        return {key: Droppable(np.zeros(0, int)) for key in self.model.keys if self.statistics.size}

    def without(self, terms: Sequence[str], keep_priors: bool) -> Problem:
        keys = tuple(key for key in self.model.keys if key not in terms)
        return self.pooled(replace(cast(Any, self.model), by=keys))

    def declare(self) -> pm.Model:
        coords = {dim: [*map(str, labels)] for dim, labels in self.layout.blocks[0].coords.items()}
        with exclusive(), pm.Model(coords=coords, model=None) as model:
            self.model.declare(self._squeezed, () if self.segments is None else ("segment",))
        return model

    @property
    def _squeezed(self) -> Array:
        return self.statistics[:, 0] if self.segments is None else self.statistics

    def sampling_plan(self) -> Hamiltonian:
        if not self.statistics.size:
            raise ModelError("There are no segments or levels yet, so there is nothing to sample.")
        declared = self.declare()
        with exclusive():
            reported = [declared[name].T for name in self.model.parameters]
        density = DeclaredDensity(declared, reported, self.free_values)
        points = density.locate(self.draw(50, np.random.default_rng(0)))  # for the scale alone
        points = np.clip(points, *np.where(density.curved, [[-30], [30]], [[-np.inf], [np.inf]]))
        density.start, density.units = points.mean(axis=0), 4 * points.std(axis=0) + 1e-300
        return Hamiltonian(density, density.graph, "funnel", in_step=False)

    def free_values(self, theta: Array) -> dict[str, Array]:
        """PyMC has the levels last, and θ the segments."""
        return {name: np.moveaxis(v.T, -1, 0) for name, v in self.layout.split(theta).items()}

    def rows(self, new: Any, scored: bool = False, groups: Groups = None) -> Rows:
        return ConjugateRows(self, new, scored)

    def log_likelihood(self, theta: Array) -> Array:
        kernel = self.model.log_kernel(self.by_parameter(theta), self.statistics)
        return np.asarray(kernel.sum(axis=1) + self.constant)

    def without_data(self) -> Self:
        return replace(self, statistics=np.zeros_like(self.statistics))

    # The closed forms

    @property
    def free_parameters(self) -> int:
        return (len(self.parameter_names) - self.classes) * int(self.statistics.shape[1])

    def conditional_prior_interval(self, level: float) -> Array:
        q = np.array([1 - level, 1 + level]) / 2
        return self.model.prior_quantiles(self.statistics, q).reshape(2, -1)

    def prior_law(self, place: int) -> Law:
        return self.without_data().posterior_law(place)

    def posterior_law(self, place: int) -> Law:
        k, segment = divmod(place, len(self.statistics.T))
        return self.model.marginals(self.statistics[:, [segment]])[k]

    def log_profile(self, place: int, grid: Array) -> Array:
        k, segment = divmod(place, len(self.statistics.T))
        own = self.statistics[:, [segment]]
        best = self.model.peak(own, False, np.zeros((0, 1, 1)))[0].ravel()
        theta = np.column_stack([self.model.profile_path(best, k, grid), best])
        heights = self.model.log_kernel(theta[:, :, None], own)[:, 0]
        top = heights[-1] if np.isfinite(heights[-1]) else heights[:-1].max()
        return np.asarray(heights[:-1] - top)

    def peak(self, method: Method, q: Array) -> tuple[Array, Array, Array]:
        mode, sd, ends = self.model.peak(self.statistics, method == "map", q[:, None, None])
        return mode.ravel(), sd.ravel(), ends.reshape(len(q), mode.size)

    def marginals(self) -> list[Law]:
        return self.model.marginals(self.statistics)

    def distribution(self) -> Any:
        return self.model.distribution(self._squeezed)

    def log_evidence(self) -> float:
        prior = self.model.log_normaliser(np.zeros((len(self.statistics), 1)))
        return float((self.model.log_normaliser(self.statistics) - prior).sum() + self.constant)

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

    def mean_law(self, rows: Rows, k: int) -> tuple[Law, Array]:
        assert isinstance(rows, ConjugateRows)
        return self.model.mean_law(self.statistics[:, rows.codes], k), rows.codes

    @property
    def residual_df(self) -> Array:
        return np.tile(self.model.residual_df(self.statistics), len(self.parameter_names))

    def draw_at(self, places: Array, count: int, rng: Random) -> Array:
        k, segment = np.divmod(places, self.statistics.shape[1])
        met, own = np.unique(segment, return_inverse=True)
        return np.asarray(self.model.draw(self.statistics[:, met], count, rng)[k, :, own])


class _Segments(Covariates):
    def averaging(self, population: Population, groups: Groups) -> Averaging:
        """A cell has each of its segments once, at a size of one."""
        for name in (name for name in self.units if name in population.table):
            weights = population.weights * tables.read_numbers(population.table[name]).to_numpy()
            population = population.with_value(name, 1.0)._replace(weights=weights)
        return super().averaging(population.merged(self.numeric, always=True), groups)


class _ConjugatePrior(PriorDistribution):
    def __init__(self, problem: ConjugateProblem) -> None:
        self._problem = problem

    @property
    def by_name(self) -> Mapping[str, Any]:
        return DescribedPriors(self._problem.model.priors(self._problem.levels))

    def log_density(self, theta: Array) -> Array:
        return np.asarray(
            self._problem.model.log_prior(self._problem.by_parameter(theta)).sum(axis=1)
        )

    def draw(self, count: int, rng: Random) -> Array:
        return self._problem.without_data().draw(count, rng)

    def interval(self, level: float) -> Array:
        return self._problem.without_data().conditional_prior_interval(level)

    def log_mass(self, rng: Random) -> tuple[float, float]:
        """The declaration observes the statistics, not the rows, which differs by a constant."""
        problem, model, theta = self._problem, self._problem.declare(), self._problem.draw(1, rng)
        with exclusive():
            observed = DeclaredDensity(model, None, problem.free_values, model.datalogp)
        return float(
            (observed.value(observed.locate(theta)) - problem.log_likelihood(theta))[0]
        ), 0.0
