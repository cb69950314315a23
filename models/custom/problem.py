"""A user's PyMC model bound to its data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd
import pymc as pm

from triptych import costs
from triptych.errors import ModelError, NoEstimateError, listing
from triptych.models.custom import hierarchy
from triptych.models.custom.building import at_zero, builds_alike, clean, digest, run_build
from triptych.models.custom.built_model import BuiltModel, Specification
from triptych.models.custom.covariates import CustomCovariates
from triptych.models.custom.density import CustomDensity
from triptych.models.custom.integrated import IntegratedDensity
from triptych.models.custom.observables import Observables, observed_values
from triptych.models.custom.rows import CustomRows
from triptych.models.data import digests, tables
from triptych.models.declared import is_discrete
from triptych.models.distributions.priors import DescribedPriors
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.density import Density, Method
from triptych.models.protocol.layout import Layout, variable_name
from triptych.models.protocol.plans import Compound, Hamiltonian, Independence, SamplingPlan, Target
from triptych.models.protocol.prior import PriorDistribution
from triptych.models.protocol.problem import Droppable, Model, Outcome, Problem, with_rows
from triptych.models.protocol.rows import Groups, Rows
from triptych.runtime import exclusive

_MOST_PROPOSED = 30  # coordinates, past which the independence chain is not tried


class _CustomPrior(PriorDistribution):
    def __init__(self, built: BuiltModel) -> None:
        self._built, self.ambiguity = built, built.ambiguity
        self.improper = tuple(rv.name for rv in built.prior.improper)

    @property
    def by_name(self) -> Mapping[str, Any]:
        with exclusive():
            lines = {rv.name: pm.printing.str_for_dist(rv) for rv in self._built.model.free_RVs}
        return DescribedPriors({name: line.partition(" ~ ")[2] for name, line in lines.items()})

    def log_density(self, theta: Array) -> Array:
        terms = [rv for rv in self._built.model.free_RVs if rv not in self._built.integrated]
        return CustomDensity(self._built, [*terms, *self._built.potentials("prior")]).at(theta)

    def draw(self, count: int, rng: Random) -> Array:
        return self._built.prior.draw(count, rng)

    def fixed_draws(self, count: int) -> Array:
        return self._built.prior.sample

    def log_mass(self, rng: Random) -> tuple[float, float]:
        return self._built.prior.log_mass(rng)


class CustomProblem(Problem):
    data: pd.DataFrame

    def __init__(self, model: Model, specification: Specification, table: tables.Table) -> None:
        self.model, self.data, self.count = model, table.frame, len(table.frame)
        self.findings, self.dropped = table.findings, table.dropped
        self._specification, self._build = specification, specification.build

    @cached_property
    def built(self) -> BuiltModel:
        return BuiltModel(self._specification, self.data)

    def declare(self) -> pm.Model:
        return run_build(self._build, self.data)

    @property
    def layout(self) -> Layout:
        return self.built.layout

    # Densities

    def _joint(self, method: Method) -> CustomDensity:
        built, model = self.built, self.built.model
        terms = [*model.observed_RVs, *built.potentials("likelihood")]
        if method == "map":
            terms = [v for v in (*model.basic_RVs, *model.potentials) if v not in built.integrated]
        return CustomDensity(built, terms, built.integrated)

    @property
    def approximation(self) -> str:
        return (
            "ML and MAP take the variables in `integrate` for normal given the rest. Where they "
            "are not, the gap may be that approximation's error, and no difference of method."
        ) * bool(self.built.integrated)

    def _integrated(self, joint: CustomDensity) -> Density:
        latent = self.built.flat.flags(self.built.integrated.__contains__)
        return IntegratedDensity(joint, latent) if latent.any() else joint

    def sampling_plan(self) -> SamplingPlan:
        posterior = CustomDensity(self.built)
        if not posterior.smooth:
            return Compound(posterior, self.built.model)
        built, work = self.built, posterior.batch()
        quick = (posterior.gradient_work or (np.inf,))[0] < costs.WALKER_OVERHEAD
        plan = Hamiltonian(posterior, posterior.graph, lead=built.flat.leading, in_step=quick)
        small = work is not None and posterior.size <= _MOST_PROPOSED
        if hierarchy.centred(built) or (not small and hierarchy.population(built)):
            return replace(plan, shape="funnel")
        if not small:
            return plan
        target = Target(posterior, quick and posterior.size > costs.DIFFERENCED)
        target.setup = costs.DECLARED_SETUP
        return Independence(target, lambda frames: replace(plan, frames=frames), tentative=True)

    def density(self, method: Method) -> Density:
        if method == "ml" and self.built.ambiguity:
            raise NoEstimateError(self.built.ambiguity)
        joint = self._joint_likelihood if method == "ml" else self._joint(method)
        if not joint.smooth:
            names = [rv.name for rv in self.built.model.free_RVs if is_discrete(rv)]
            cause = f"the discrete {listing(names)}" if names else "an operation with no gradient"
            raise NoEstimateError(
                f"There is no mode to find by gradients, because of {cause}. Use Bayes, or sum "
                "discrete variables out, for instance with pm.Mixture."
            )
        hierarchy.check_mode(self.built, method, density := self._integrated(joint))
        return density

    @cached_property
    def _joint_likelihood(self) -> CustomDensity:
        return self._joint("ml")

    def log_likelihood(self, theta: Array) -> Array:
        if self.built.ambiguity:
            return np.full(len(theta), np.nan)
        likelihood = self._integrated(self._joint_likelihood)
        return likelihood.value(likelihood.locate(theta))

    @property
    def prior(self) -> PriorDistribution:
        return _CustomPrior(self.built)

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
        found = Outcome(label, (), discrete, tables.fingerprint(y), 0.0 if discrete else None)
        numbers = {c: x.to_numpy(float) for c, x in self.data.items() if x.dtype.kind in "iufb"}
        for name, raw in reversed(numbers.items()) if len(y) == len(self.data) else ():
            if np.allclose(raw, y, 1e-12, 0):
                found = Outcome(str(name), (name,), discrete, tables.fingerprint(raw))
            elif np.allclose(np.log(raw), y, 1e-12, 0):
                found = Outcome(f"log({name})", (name,), discrete, tables.fingerprint(raw), -y)
        given = [
            str(c) for c in self.data if c not in {*self.built.outcome_columns, *found.columns}
        ]
        words = f"A model of {found.label}{f', given {", ".join(given)}' * bool(given)}"
        return replace(found, description=f"{words}, written by the analyst in PyMC.")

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

    @cached_property
    def covariates(self) -> Covariates:
        outcomes = {*self.built.outcome_columns, *self.outcome.columns}
        numeric = {
            name: x.dtype.kind in "iuf" for name, x in self.data.items() if name not in outcomes
        }
        return CustomCovariates(self.built, lambda: self.observables, numeric, self.rows)

    def rows(self, new: Any, scored: bool = False, groups: Groups = None) -> Rows:
        if groups not in (None, "fitted"):
            raise ModelError(
                f"groups={groups!r} needs a tp.Regression: only `build` knows which variables of a "
                "Custom are a group's. Its new groups get a draw from their prior."
            )
        return CustomRows(self.observables, None if new is None else tables.as_frame(new), scored)

    def state(self) -> dict[str, Any]:
        theta = self.built.reference_theta
        values = self.reference_values(theta)
        return {"columns": list(self.data.columns), "theta": theta.tolist(), "values": values}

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

    def extend(self, batch: Any, keep_priors: bool = False) -> Problem:
        if not len(frame := tables.as_frame(batch)):
            return self
        columns = list(self.data.columns)
        return with_rows(self, clean(self._build, frame, columns), {"columns": columns})

    @cached_property
    def terms(self) -> dict[str, Droppable]:
        """The continuous free variables that are unbounded, and so could be zero."""
        layout, model, found = self.layout, self.built.model, {}
        for rv in (rv for rv in model.free_RVs if rv not in self.built.integrated):
            if model.rvs_to_transforms[rv] is None and not is_discrete(rv):
                found[rv.name] = Droppable(np.r_[layout.spans[rv.name]])
        return found

    def without(self, terms: Sequence[str], keep_priors: bool) -> Problem:
        build = partial(at_zero, self._build, tuple(terms))
        smaller: Model = replace(cast(Any, self.model), build=build)
        return smaller.bind(self.data, {"columns": list(self.data.columns)})

    @cached_property
    def digest(self) -> int:
        operations = [type(rv.owner.op).__name__ for rv in self.built.model.basic_RVs]
        description = [operations, self.layout.names.tolist(), digest(self.built.model)]
        return digests.digest(description, ())

    def shareable(self) -> pd.DataFrame:
        bare = super().shareable()
        return bare if builds_alike(self._build, bare, digest(self.built.model)) else self.data
