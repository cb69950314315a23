"""A regression bound to its data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd
import pymc as pm

from triptych.errors import Finding, NoEstimateError
from triptych.models.data import tables
from triptych.models.data.digests import digest
from triptych.models.distributions.priors import Prior
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.density import Density, Latent, Method, Variances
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
from triptych.models.regression.groups.identification import Unidentified, unidentified
from triptych.models.regression.groups.laplace import Laplace
from triptych.models.regression.groups.nesting import Nesting
from triptych.models.regression.groups.quadrature import Quadrature
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.likelihood import Likelihood, RowLikelihood
from triptych.models.regression.many_levels import (
    GivenTotals,
    LevelEffects,
    level_findings,
    refuse_small_levels,
    with_levels,
)
from triptych.models.regression.prior import RegressionPrior
from triptych.models.regression.reml import FewerRows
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
        names = []
        if (levels := structure.absorbed) is not None:
            note = (
                f"{levels.grouping.unit} has {len(levels.sizes):,} levels. Their coefficients take "
                "the intercept's place, have no proper prior, and are in `group_effects()`."
            )
            if structure.is_least_squares and not structure.recipe.reml:
                note += " ML's sigma makes no allowance for them; with reml=True it does."
            outcome = replace(outcome, notes=(*outcome.notes, note))
            names.append(levels.grouping.unit)
        if not structure.recipe.reml:
            integrated = frozenset([outcome.label, *names])
            return (
                replace(outcome, restriction=integrated)
                if names and structure.has_latent_algebra
                else outcome
            )
        outcome = replace(outcome, notes=(*outcome.notes, "ML is restricted here: REML."))
        lower, upper = structure.bounds[:, structure.mean.span]
        names += [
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
        return (
            self._conditional if self.structure.has_latent_algebra else FittedRows(self.structure)
        )

    @cached_property
    def _likelihood(self) -> Likelihood:
        """The true one, unless the model asks for Laplace's."""
        if not self.structure.has_latent_algebra:
            levels = self.structure.absorbed
            return (
                GivenTotals(self.structure, levels)
                if levels and levels.counts
                else RowLikelihood(self.structure)
            )
        if self.structure.is_normal or self.structure.recipe.laplace:
            return Laplace(self._conditional)
        nesting = Nesting.of(self._conditional)
        return Crossed(self._conditional) if nesting is None else Quadrature(nesting)

    def log_likelihood(self, theta: Array) -> Array:
        return self._likelihood(self.structure.working(theta) @ self._likelihood.mapping.T)[0]

    @cached_property
    def _quick_likelihood(self) -> Likelihood:
        """With every latent term integrated out, and no dear correction."""
        likelihood, levels = self._likelihood, self.structure.absorbed
        if levels and self.structure.is_least_squares:
            return FewerRows(likelihood, len(levels.sizes), -np.log(levels.sizes).sum() / 2)
        return Laplace(self._conditional) if isinstance(likelihood, Crossed) else likelihood

    def rough_log_likelihood(self, theta: Array) -> Array:
        likelihood = self._quick_likelihood
        gamma = self.structure.working(theta) @ likelihood.mapping.T
        if isinstance(likelihood, Quadrature):  # Laplace's will do if its error hardly varies
            some, laplace = gamma[:: len(gamma) // 30 + 1], Laplace(self._conditional)
            if (gaps := likelihood(some)[0] - laplace(some)[0]).std() < 0.2:
                return np.asarray(laplace(gamma)[0] + gaps.mean())
        return likelihood(gamma)[0]

    @cached_property
    def exact(self) -> Problem | None:
        structure = self.structure
        if not (structure.recipe.laplace and structure.has_latent_algebra) or structure.is_normal:
            return None
        return replace(cast(Any, self.model), laplace=False).bind(self.data, self.state())  # type: ignore[no-any-return]

    def _density(self, method: Method, prior: JointPrior | None) -> RegressionDensity:
        structure, likelihood = self.structure, self._quick_likelihood
        latent: Callable[[RegressionDensity], Latent] | None = None
        if structure.has_latent_algebra:
            latent = partial(GroupEffects, self._conditional)
        elif structure.absorbed:
            latent = partial(LevelEffects, structure.absorbed, method != "ml")
            likelihood = (
                self._likelihood if method == "ml" and not structure.recipe.reml else likelihood
            )
        guess = self.prior.guess if method == "bayes" else None
        idle = self._unidentified.idle if method == "ml" else []
        if method == "bayes" or not isinstance(self._likelihood, Crossed):
            return RegressionDensity(structure, likelihood, method, prior, guess, latent, idle)
        density = CorrectedDensity(structure, likelihood, method, prior, guess, latent, idle)
        density.crossed = self._likelihood
        return density

    def check(self, method: Method) -> None:
        refuse_small_levels(self.structure, method)
        if method == "ml" and self._unidentified.refusal:
            raise NoEstimateError(self._unidentified.refusal)

    @cached_property
    def _unidentified(self) -> Unidentified:
        if not self.structure.has_latent_algebra:
            return Unidentified([], None)
        return unidentified(self.structure, self._conditional.pattern)

    def completed(self, theta: Array, rng: Random) -> Array:
        levels = self.structure.absorbed
        return (
            with_levels(levels, theta, rng)
            if levels and theta.shape[1] < self.layout.size
            else theta
        )

    def density(self, method: Method) -> RegressionDensity:
        if method == "map" and self.structure.shrinkage:
            raise NoEstimateError(NO_MODE)
        structure = self.structure
        density = self._density(method, None if method == "ml" else self.prior.joint)
        if method == "ml" and structure.recipe.reml:
            return density.under_reml(self._fitted_rows)
        if method == "ml" and structure.has_latent_algebra and structure.is_normal:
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
        levels, size = self.structure.absorbed, len(self.structure.parameters)
        if levels and not self.structure.has_latent_algebra:
            each = levels.variances(theta[:size], theta[self.structure.latent_span(levels)])
            return lambda slopes: np.asarray(slopes[:, : len(each)].power(2) @ each)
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
