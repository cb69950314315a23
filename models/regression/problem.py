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
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.density import Density, Method, Variances
from triptych.models.protocol.layout import Layout
from triptych.models.protocol.plans import SamplingPlan
from triptych.models.protocol.problem import Model, Outcome, PenaltyPath, Problem, with_rows
from triptych.models.protocol.rows import Groups, Rows
from triptych.models.regression.covariates import RegressionCovariates
from triptych.models.regression.declaration import Declaration, observed_name
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.dispersion import overdispersion
from triptych.models.regression.fitted_rows import FittedRows
from triptych.models.regression.groups.conditional import Conditional
from triptych.models.regression.groups.corrected import CorrectedDensity
from triptych.models.regression.groups.crossed import Crossed
from triptych.models.regression.groups.effects import GroupEffects, effect_variances
from triptych.models.regression.groups.laplace import Laplace
from triptych.models.regression.groups.nesting import Nesting
from triptych.models.regression.groups.quadrature import Quadrature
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
        outcome = structure.response.describe(structure.recipe, self.data, structure.levels)
        if not structure.recipe.reml:
            return outcome
        lower, upper = structure.bounds[:, structure.mean.span]
        names = [
            p.name if a < b else f"{p.name} = {a}"
            for p, a, b in zip(structure.mean.parameters, lower, upper, strict=True)
        ]
        offsets = (offset.label for offset in structure.mean.side.offsets)
        return replace(outcome, restriction=frozenset([f"{outcome.label} ~", *names, *offsets]))

    @cached_property
    def prior(self) -> RegressionPrior:
        return RegressionPrior(self.structure, partial(self._density, "ml"))

    @property
    def covariates(self) -> Covariates:
        return RegressionCovariates(self.structure)

    @cached_property
    def _conditional(self) -> Conditional:
        return Conditional(self.structure)

    def _fitted_rows(self) -> FittedRows:
        return self._conditional if self.structure.grouped else FittedRows(self.structure)

    @cached_property
    def _likelihood(self) -> Likelihood:
        """The true one, unless the model asks for Laplace's."""
        if not self.structure.grouped:
            return RowLikelihood(self.structure)
        if self.structure.is_normal or self.structure.recipe.laplace:
            return Laplace(self._conditional)
        nesting = Nesting.of(self._conditional)
        return Crossed(self._conditional) if nesting is None else Quadrature(nesting)

    def log_likelihood(self, theta: Array) -> Array:
        return self._likelihood(self.structure.working(theta) @ self._likelihood.mapping.T)[0]

    def rough_log_likelihood(self, theta: Array) -> Array:
        if not isinstance(self._likelihood, Crossed):
            return self.log_likelihood(theta)
        gamma = self.structure.working(theta) @ self._conditional.mapping.T
        return Laplace(self._conditional)(gamma)[0]

    @cached_property
    def exact(self) -> Problem | None:
        structure = self.structure
        if not (structure.recipe.laplace and structure.grouped) or structure.is_normal:
            return None
        return replace(cast(Any, self.model), laplace=False).bind(self.data, self.state())  # type: ignore[no-any-return]

    def _density(self, method: Method, prior: JointPrior | None) -> RegressionDensity:
        structure, likelihood = self.structure, self._likelihood
        latent = partial(GroupEffects, self._conditional) if structure.grouped else None
        guess = self.prior.guess if method == "bayes" else None
        if not isinstance(likelihood, Crossed):
            return RegressionDensity(structure, likelihood, method, prior, guess, latent)
        kind = RegressionDensity if method == "bayes" else CorrectedDensity
        density = kind(structure, Laplace(self._conditional), method, prior, guess, latent)
        if isinstance(density, CorrectedDensity):
            density.crossed = likelihood
        return density

    def density(self, method: Method) -> RegressionDensity:
        if method == "map" and self.structure.shrinkage:
            raise NoEstimateError(NO_MODE)
        structure = self.structure
        density = self._density(method, None if method == "ml" else self.prior.joint)
        if method == "ml" and structure.recipe.reml:
            return density.under_reml(self._fitted_rows)
        if method == "ml" and structure.grouped and structure.is_normal:
            density.restriction = density.under_reml(self._fitted_rows).restriction
        return density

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

    def variances(self, theta: Array) -> Variances | None:
        if not self.structure.grouped:
            return None
        [gamma] = self.structure.working(theta[None]) @ self._conditional.mapping.T
        return effect_variances(self._conditional, gamma)

    def rows(self, new: Any, scored: bool = False, groups: Groups = None) -> Rows:
        frame = self.data if new is None else tables.as_frame(new)
        return RegressionRows(self.structure, frame, scored, groups)

    def observed(self) -> tuple[dict[str, tuple[tuple[str, ...], Array]], Rows | None]:
        y = self.structure.response.y.astype(int if self.structure.family.discrete else float)
        return {observed_name(self.structure): (("observation",), y)}, self.rows(None, scored=True)

    def review(self, theta: Array) -> tuple[Finding, ...]:
        return (*overdispersion(self.structure, theta), *self._constant_outcome)

    @property
    def _constant_outcome(self) -> list[Finding]:
        units = [term.grouping.unit for term in self.structure.constant_within[-1:]]
        message = (
            "The outcome is constant within each {!r}, so its rows are one observation repeated, "
            "and the groups' sd rests on the family and the prior, not on the data. Keep one row "
            "for each group, and drop the term."
        )
        return [Finding("boundary", message.format(unit)) for unit in units]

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
