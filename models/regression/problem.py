"""A regression bound to its data."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import pandas as pd
import pymc as pm

from triptych.errors import Finding, NoEstimateError
from triptych.models.data import tables
from triptych.models.data.digests import digest
from triptych.models.distributions.priors import Prior
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.density import Density, Method, Variances
from triptych.models.protocol.layout import Layout
from triptych.models.protocol.plans import SamplingPlan
from triptych.models.protocol.problem import Model, Outcome, PenaltyPath, Problem, with_rows
from triptych.models.protocol.rows import Groups, Rows
from triptych.models.regression.covariates import RegressionCovariates
from triptych.models.regression.declaration import Declaration, observed_name
from triptych.models.regression.degeneracy import constant_outcome
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.dispersion import overdispersion
from triptych.models.regression.integration import Integration
from triptych.models.regression.many_levels import (
    level_findings,
    refuse_small_levels,
    with_levels,
)
from triptych.models.regression.prior import RegressionPrior
from triptych.models.regression.rows import RegressionRows
from triptych.models.regression.sampling import chain_plan, shrinkage_plan
from triptych.models.regression.structure import Structure
from triptych.models.terms.horseshoe import NO_MODE


class RegressionProblem(Problem):
    data: pd.DataFrame

    def __init__(self, model: Model, structure: Structure, table: tables.Table) -> None:
        self.model, self.structure, self.count = model, structure, structure.count
        self.data, self.dropped = table.frame, table.dropped
        self.findings = (*table.findings, *structure.findings, *level_findings(structure))

    @property
    def layout(self) -> Layout:
        return self.structure.layout

    @cached_property
    def outcome(self) -> Outcome:
        structure = self.structure
        outcome = structure.response.describe(structure.recipe, self.data, structure.levels)
        return self._integration.described(outcome)

    @cached_property
    def _integration(self) -> Integration:
        return Integration(self.structure)

    @cached_property
    def prior(self) -> RegressionPrior:
        return RegressionPrior(self.structure, partial(self._integration.density, "ml", rough=True))

    @property
    def covariates(self) -> Covariates:
        return RegressionCovariates(self.structure)

    def log_likelihood(self, theta: Array) -> Array:
        return self._integration.log_likelihood(theta)

    def rough_log_likelihood(self, theta: Array) -> Array:
        return self._integration.rough_log_likelihood(theta)

    @cached_property
    def exact(self) -> Problem | None:
        structure = self.structure
        if not (structure.recipe.laplace and structure.has_latent_algebra) or structure.is_normal:
            return None
        model: Model = replace(cast(Any, self.model), laplace=False)
        return model.bind(self.data, self.state())

    def check(self, method: Method) -> None:
        refuse_small_levels(self.structure, method)
        if method == "ml" and (refusal := self._integration.unidentified.refusal):
            raise NoEstimateError(refusal)

    def density(self, method: Method) -> RegressionDensity:
        if method == "ml":
            return self._integration.for_ml()
        if self.structure.shrinkage:
            raise NoEstimateError(NO_MODE)
        return self._integration.density(method, self.prior.joint)

    def sampling_plan(self) -> SamplingPlan:
        prior = self.prior
        if self.structure.shrinkage:
            return shrinkage_plan(self.structure, prior)
        density = self._integration.density("bayes", prior.for_sampling, prior.guess, rough=True)
        return chain_plan(density)

    def completed(self, theta: Array, rng: Random) -> Array:
        levels, whole = self.structure.absorbed, theta.shape[1] == self.layout.size
        return theta if levels is None or whole else with_levels(levels, theta, rng)

    @property
    def penalty_path(self) -> PenaltyPath:
        def path(scales: Array) -> list[Density]:
            if self.structure.shrinkage:
                raise NoEstimateError(NO_MODE)
            priors = self.prior.with_slope_scales(scales)
            return self._integration.density("map", priors[len(priors) // 2]).under(priors)

        return path

    def declare(self) -> pm.Model:
        return Declaration(self.structure, self.prior.for_sampling).model

    def variances(self, theta: Array) -> Variances | None:
        return self._integration.variances(theta)

    def rows(self, new: Any, scored: bool = False, groups: Groups = None) -> Rows:
        frame = self.data if new is None else tables.as_frame(new)
        return RegressionRows(self.structure, frame, scored, groups)

    def observed(self) -> tuple[dict[str, tuple[tuple[str, ...], Array]], Rows | None]:
        y = self.structure.response.y.astype(int if self.structure.family.discrete else float)
        return {observed_name(self.structure): (("observation",), y)}, self.rows(None, scored=True)

    def review(self, theta: Array) -> tuple[Finding, ...]:
        return (*overdispersion(self.structure, theta), *constant_outcome(self.structure))

    @cached_property
    def digest(self) -> int:
        structure, recipe = self.structure, self.structure.recipe
        priors = [(p.name, p.arguments) if isinstance(p, Prior) else p for p in structure.stated]
        model = [recipe.family_name, recipe.family.link_name, recipe.family.modelled, priors]
        columns = [*vars(structure.response).values(), *structure.first_rows]
        return digest(model, [*columns, *(self.data[name] for name in recipe.formula.predictors)])

    def state(self) -> dict[str, Any]:
        return {"coding": self.structure.coding.to_json(), "priors": self.prior.by_name.to_json()}

    def extend(self, batch: Any, keep_priors: bool = False) -> Problem:
        structure, frame = self.structure, tables.as_frame(batch)
        if not len(frame):
            return self
        table = self.model.clean(structure.recipe.conform(frame, self.data, self.data.columns))
        if keep_priors:
            return with_rows(self, table, self.state())
        # Transforms are learned anew too, unless a stated prior is in their units.
        coding = structure.coding.to_json()
        pairs = zip(structure.parameters, structure.stated, strict=True)
        if all(prior is None for parameter, prior in pairs if parameter.role != "auxiliary"):
            coding["transforms"] = {}
        return with_rows(self, table, {"coding": coding, "priors": {}})
