"""A regression bound to its data."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import pandas as pd
import pymc as pm

from triptych.errors import Finding, NoEstimateError
from triptych.models.data import tables
from triptych.models.data.digests import digest
from triptych.models.distributions.priors import Prior
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.density import Density, Method
from triptych.models.protocol.layout import Layout
from triptych.models.protocol.plans import SamplingPlan
from triptych.models.protocol.problem import Model, Outcome, PenaltyPath, Problem, with_rows
from triptych.models.protocol.rows import Rows
from triptych.models.regression.covariates import RegressionCovariates
from triptych.models.regression.declaration import Declaration, observed_name
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.dispersion import overdispersion
from triptych.models.regression.groups.effects import GroupEffects
from triptych.models.regression.groups.marginal import MarginalLikelihood
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.likelihood import Likelihood, RowLikelihood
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
        self.findings = (*table.findings, *structure.findings)

    @property
    def layout(self) -> Layout:
        return self.structure.layout

    @cached_property
    def outcome(self) -> Outcome:
        structure = self.structure
        return structure.response.describe(structure.recipe, self.data, structure.levels)

    @cached_property
    def prior(self) -> RegressionPrior:
        return RegressionPrior(self.structure, partial(self._density, "ml"))

    @property
    def covariates(self) -> Covariates:
        return RegressionCovariates(self.structure)

    @cached_property
    def _likelihood(self) -> Likelihood:
        return (MarginalLikelihood if self.structure.grouped else RowLikelihood)(self.structure)

    def log_likelihood(self, theta: Array) -> Array:
        return self._likelihood(self.structure.working(theta) @ self._likelihood.mapping.T)[0]

    def _density(self, method: Method, prior: JointPrior | None) -> RegressionDensity:
        likelihood, latent = self._likelihood, None
        if isinstance(likelihood, MarginalLikelihood):
            latent = partial(GroupEffects, likelihood)
        guess = self.prior.guess if method == "bayes" else None
        return RegressionDensity(self.structure, likelihood, method, prior, guess, latent)

    def density(self, method: Method) -> RegressionDensity:
        if method == "map" and self.structure.shrinkage:
            raise NoEstimateError(NO_MODE)
        return self._density(method, None if method == "ml" else self.prior.joint)

    def sampling_plan(self) -> SamplingPlan:
        if self.structure.shrinkage:
            return shrinkage_plan(self.structure, self.prior)
        return chain_plan(self._density("bayes", self.prior.for_sampling))

    @property
    def penalty_path(self) -> PenaltyPath:
        def path(scales: Array) -> list[Density]:
            if self.structure.shrinkage:
                raise NoEstimateError(NO_MODE)
            priors = self.prior.with_slope_scales(scales)
            return self._density("map", priors[len(priors) // 2]).under(priors)

        return path

    def declare(self) -> pm.Model:
        return Declaration(self.structure, self.prior.for_sampling).model

    def rows(self, new: Any, scored: bool = False) -> Rows:
        frame = self.data if new is None else tables.as_frame(new)
        return RegressionRows(self.structure, frame, scored)

    def observed(self) -> tuple[dict[str, tuple[tuple[str, ...], Array]], Rows | None]:
        y = self.structure.response.y.astype(int if self.structure.family.discrete else float)
        return {observed_name(self.structure): (("observation",), y)}, self.rows(None, scored=True)

    def review(self, theta: Array) -> tuple[Finding, ...]:
        return overdispersion(self.structure, theta)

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
