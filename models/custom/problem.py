"""A user's PyMC model bound to its data."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from triptych.errors import ModelError, NoEstimateError, listing
from triptych.models import digests, tables
from triptych.models.arrays import Array, Random
from triptych.models.custom import building, hierarchy
from triptych.models.custom.building import builds_alike, clean, digest, run_build
from triptych.models.custom.built_model import BuiltModel, Specification
from triptych.models.custom.checks import check_model
from triptych.models.custom.density import CustomDensity
from triptych.models.custom.integrated import IntegratedDensity
from triptych.models.custom.observables import Observables, observed_values
from triptych.models.custom.rows import CustomRows
from triptych.models.declared import is_discrete
from triptych.models.density import Density, Method
from triptych.models.layout import Layout, variable_name
from triptych.models.priors import DescribedPriors
from triptych.models.protocol import Model, Outcome, Problem, Rows, equal_tailed
from triptych.runtime import exclusive


class CustomProblem(Problem):
    data: pd.DataFrame

    def __init__(self, model: Model, specification: Specification, table: tables.Table) -> None:
        self.model, self.data, self.count = model, table.frame, len(table.frame)
        self.findings, self.dropped = table.findings, table.dropped
        self._specification, self._build = specification, specification.build
        check_model(self.built)
        self.unsplit, self.outcome_columns = self.built.ambiguity, self.built.outcome_columns

    @cached_property
    def built(self) -> BuiltModel:
        return BuiltModel(self._specification, self.data)

    def declare(self) -> pm.Model:
        return run_build(self._build, self.data)

    @property
    def layout(self) -> Layout:
        return self.built.layout

    def group_labels(self) -> pd.MultiIndex:
        cells = [
            (block.name, label.removeprefix(block.name).strip("[]"), block.name)
            for block in self.layout.blocks
            if block.latent
            for label in block.labels
        ]
        if not cells:
            raise ModelError(
                "This model has no group effects. Name its latent variables in integrate=."
            )
        return pd.MultiIndex.from_tuples(cells, names=["factor", "level", "term"])

    # Densities

    def _objective(self, method: Method) -> Density:
        built, model, latent = self.built, self.built.model, self.built.integrated
        terms = [*model.observed_RVs, *built.potentials("likelihood")]
        if method == "map":
            terms = [v for v in (*model.basic_RVs, *model.potentials) if v not in latent]
        joint = CustomDensity(built, terms, latent)
        return IntegratedDensity(joint, built.flat.flags(latent.__contains__)) if latent else joint

    def density(self, method: Method) -> Density:
        if method == "bayes":
            posterior = CustomDensity(self.built)
            posterior.has_mode = posterior.smooth and not hierarchy.population(self.built)
            return posterior
        if method == "ml" and self.unsplit:
            raise NoEstimateError(self.unsplit)
        density = self.likelihood if method == "ml" else self._objective(method)
        if not density.smooth:
            names = [rv.name for rv in self.built.model.free_RVs if is_discrete(rv)]
            cause = f"the discrete {listing(names)}" if names else "an operation with no gradient"
            raise NoEstimateError(
                f"There is no mode to find by gradients, because of {cause}. Use Bayes, or sum "
                "discrete variables out, for instance with pm.Mixture."
            )
        hierarchy.check_mode(self.built, method, density)
        return density

    @cached_property
    def likelihood(self) -> Density:
        return self._objective("ml")

    def log_likelihood(self, theta: Array) -> Array:
        if self.unsplit:
            return np.full(len(theta), np.nan)
        return self.likelihood.value(self.likelihood.locate(theta))

    def log_prior(self, theta: Array) -> Array:
        terms = [rv for rv in self.built.model.free_RVs if rv not in self.built.integrated]
        return CustomDensity(self.built, [*terms, *self.built.potentials("prior")]).at(theta)

    # The prior

    @property
    def priors(self) -> Mapping[str, Any]:
        with exclusive():
            lines = {rv.name: pm.printing.str_for_dist(rv) for rv in self.built.model.free_RVs}
        return DescribedPriors({name: line.partition(" ~ ")[2] for name, line in lines.items()})

    @property
    def improper(self) -> tuple[str, ...]:
        return tuple(rv.name for rv in self.built.prior.improper)

    def draw_prior(self, count: int, rng: Random) -> Array:
        return self.built.prior.draw(count, rng)

    @property
    def prior_sample(self) -> Array:
        return self.built.prior.sample

    def prior_interval(self, level: float) -> Array:
        return equal_tailed(self.prior_sample, level)

    def log_prior_mass(self, rng: Random) -> tuple[float, float]:
        return self.built.prior.log_mass(rng)

    # The data

    @cached_property
    def _observed_values(self) -> list[Array]:
        return observed_values(self.built.model)

    @cached_property
    def outcome(self) -> Outcome:
        """Known only where the one observed variable is a column as it stands."""
        observed = self.built.model.observed_RVs
        label, discrete = ", ".join(rv.name for rv in observed), all(map(is_discrete, observed))
        y = np.concatenate([np.zeros(0), *map(np.ravel, self._observed_values)]).astype(float)
        for name, column in self.data.items():
            if len(y) != len(column) or column.dtype.kind not in "iufb":
                continue
            raw = column.to_numpy(float)
            for written, transform, slope in (
                (str(name), np.asarray, np.ones_like),
                (f"log({name})", np.log, np.reciprocal),
            ):
                if np.allclose(transform(raw), y, 1e-12, 0):
                    fingerprint = tables.fingerprint(raw)
                    return Outcome(written, (name,), discrete, fingerprint, np.log(slope(raw)))
        return Outcome(label, (), discrete, tables.fingerprint(y), 0.0 if discrete else None)

    @cached_property
    def observables(self) -> Observables:
        backward = observed_values(run_build(self._build, self.data.iloc[::-1]))
        observables = Observables(self.built, self.data)
        for ahead, behind in zip(self._observed_values, backward, strict=True):
            if np.shape(ahead) != np.shape(behind) or not np.allclose(ahead, behind[::-1]):
                raise ModelError(
                    "`build` reorders its rows, so its predictions cannot be matched with them. "
                    "Sort the table before fitting, and not inside `build`."
                )
        return observables

    def depends_on_order(self) -> bool:
        flat = self.built.flat
        point = flat.start + 0.1 * ~flat.flags(is_discrete)  # alike elements, whatever their codes
        [theta] = self.built.to_theta(point[None])
        ahead = self.observables.log_density(theta)
        behind = Observables(self.built, self.data.iloc[::-1]).log_density(theta)
        return not np.allclose(ahead, behind[:, ::-1], equal_nan=True)

    def rows(self, new: Any, scored: bool = False) -> Rows:
        return CustomRows(self.observables, None if new is None else tables.as_frame(new), scored)

    def state(self) -> dict[str, Any]:
        theta = self.built.reference_theta
        values = self.reference_values(theta)
        return {"columns": list(self.data.columns), "probe": theta.tolist(), "witness": values}

    def reference_values(self, theta: Array) -> list[float]:
        """Numbers that change if the model does: its density and its variables at some θ."""
        density = CustomDensity(self.built)
        points = density.locate(theta)
        return [*density.value(points).tolist(), *density.parameters(points).ravel().tolist()]

    def observed(self) -> tuple[dict[str, tuple[tuple[str, ...], Array]], Rows | None]:
        variables, model = {}, self.built.model
        for rv, value in zip(model.observed_RVs, self._observed_values, strict=True):
            dims = model.named_vars_to_dims.get(rv.name) or (None,) * np.ndim(value)
            named = tuple(dim or f"{rv.name}_dim_{axis}" for axis, dim in enumerate(dims))
            variables[variable_name(rv.name)] = named, np.array(value)
        try:
            rows = self.rows(None, scored=True)
            rows.log_density(self.built.reference_theta, np.arange(1))
        except ModelError:
            return variables, None
        return variables, rows if variables else None

    def extend(self, batch: Any) -> Problem:
        if not len(frame := tables.as_frame(batch)):
            return self
        return self.regrown(self.batch(frame), self.state())

    def batch(self, frame: pd.DataFrame) -> tables.Table:
        return clean(self._build, frame, list(self.data.columns))

    @cached_property
    def digest(self) -> int:
        numbers = building.digest(self.built.model)
        return digests.digest({"names": self.layout.names.tolist(), "model": numbers}, self.data)

    def shareable(self) -> pd.DataFrame:
        bare = super().shareable()
        return bare if builds_alike(self._build, bare, digest(self.built.model)) else self.data
