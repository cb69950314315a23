"""A regression bound to its data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd
import pymc as pm

from triptych.errors import Finding, NoEstimateError
from triptych.models.data import tables
from triptych.models.data.digests import digest
from triptych.models.distributions.priors import Prior, Priors
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.covariates import Covariates
from triptych.models.protocol.density import Density, Method, Variances
from triptych.models.protocol.layout import Layout
from triptych.models.protocol.plans import SamplingPlan
from triptych.models.protocol.problem import (
    Droppable,
    Model,
    Outcome,
    PenaltyPath,
    Problem,
    with_rows,
)
from triptych.models.protocol.rows import Groups, Rows
from triptych.models.regression.covariates import RegressionCovariates
from triptych.models.regression.declaration import Declaration, observed_name
from triptych.models.regression.degeneracy import constant_outcome
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.dispersion import overdispersion
from triptych.models.regression.droppable import droppable
from triptych.models.regression.integration import Integration
from triptych.models.regression.many_levels import (
    level_findings,
    refuse_small_levels,
    with_levels,
)
from triptych.models.regression.prior import RegressionPrior
from triptych.models.regression.rows import RegressionRows
from triptych.models.regression.sampling import chain_plan, shrinkage_plan
from triptych.models.regression.sandwich import RegressionSandwich
from triptych.models.regression.smooths.curves import RegressionCurves
from triptych.models.regression.structure import Structure
from triptych.models.terms.horseshoe import NO_MODE


class RegressionProblem(Problem):
    data: pd.DataFrame

    def __init__(self, model: Model, structure: Structure, table: tables.Table) -> None:
        self.model, self.structure, self.count = model, structure, structure.count
        self.data, self.dropped = table.frame, table.dropped
        self.findings = (*table.findings, *structure.findings, *level_findings(structure))
        if self.sandwich is not None:
            self.findings += self.sandwich.clusters.findings()

    @cached_property
    def sandwich(self) -> RegressionSandwich | None:
        if not self.structure.recipe.robust:
            return None
        return RegressionSandwich(self.structure, self._posterior)

    @cached_property
    def curves(self) -> RegressionCurves | None:
        def density(method: Method) -> RegressionDensity:
            prior = self.prior.joint if method == "map" else None
            return self._integration.density(method, prior, rough=True)

        return RegressionCurves(self.structure, density) if self.structure.curves else None

    @property
    def layout(self) -> Layout:
        return self.structure.layout

    @cached_property
    def outcome(self) -> Outcome:
        structure = self.structure
        outcome = structure.response.describe(structure.recipe, self.data, structure.levels)
        if self.sandwich is not None:
            outcome = replace(outcome, notes=(*outcome.notes, self.sandwich.clusters.note))
        return self._integration.described(outcome)

    @cached_property
    def _integration(self) -> Integration:
        return Integration(self.structure)

    @cached_property
    def prior(self) -> RegressionPrior:
        return RegressionPrior(self.structure, partial(self._integration.density, "ml", rough=True))

    @cached_property
    def covariates(self) -> Covariates:
        return RegressionCovariates(self.structure)

    def log_likelihood(self, theta: Array) -> Array:
        return self._integration.log_likelihood(theta)

    def rough_log_likelihood(self, theta: Array) -> Array:
        return self._integration.rough_log_likelihood(theta)

    @cached_property
    def exact(self) -> Problem | None:
        structure = self.structure
        asked = structure.recipe.laplace and structure.has_latent_algebra
        if not asked or structure.is_normal or structure.series:
            return None
        model: Model = replace(cast(Any, self.model), laplace=False)
        return model.bind(self.data, self.state())

    def check(self, method: Method) -> None:
        refuse_small_levels(self.structure, method)
        if method == "ml" and (refusal := self._integration.unidentified.refusal):
            raise NoEstimateError(refusal)
        if method == "bayes" and self.sandwich is not None and self.structure.shrinkage:
            raise NoEstimateError(
                "Robust errors stretch the posterior about its mean, which would undo a "
                "horseshoe's spike at zero. Use normal priors, or errors that are not robust."
            )

    def density(self, method: Method) -> RegressionDensity:
        if method == "ml":
            return self._integration.for_ml()
        if self.structure.shrinkage:
            raise NoEstimateError(NO_MODE)
        return self._integration.density(method, self.prior.joint)

    def _posterior(self) -> RegressionDensity:
        prior = self.prior
        return self._integration.density("bayes", prior.for_sampling, prior.guess, rough=True)

    def sampling_plan(self) -> SamplingPlan:
        if self.structure.shrinkage:
            return shrinkage_plan(self.structure, self.prior)
        return chain_plan(self._posterior())

    def completed(self, theta: Array, rng: Random) -> Array:
        structure = self.structure
        if theta.shape[1] == self.layout.size:
            return theta
        if structure.has_latent_algebra:
            return self._integration.with_effects(theta, rng)
        return theta if structure.absorbed is None else with_levels(structure.absorbed, theta, rng)

    @property
    def penalty_path(self) -> PenaltyPath:
        def path(scales: Array) -> list[Density]:
            if self.structure.shrinkage:
                raise NoEstimateError(NO_MODE)
            priors = self.prior.with_slope_scales(scales)
            middle = self._integration.density("map", priors[len(priors) // 2])
            if middle.penalty is not None:  # the curves keep the smoothness that they have there
                middle.starts(np.random.default_rng(0))
            return middle.under(priors)

        return path

    def declare(self) -> pm.Model:
        return Declaration(self.structure, self.prior.for_sampling).model

    def variances(self, theta: Array) -> Variances | None:
        if self.sandwich is not None and self.structure.absorbed is not None:
            return Variances.from_root(self.sandwich.level_errors(theta))
        return self._integration.variances(theta)

    def rows(self, new: Any, scored: bool = False, groups: Groups = None) -> Rows:
        frame = self.data if new is None else tables.as_frame(new)
        return RegressionRows(self.structure, frame, scored, groups)

    def observed(self) -> tuple[dict[str, tuple[tuple[str, ...], Array]], Rows | None]:
        y = self.structure.response.y.astype(int if self.structure.family.discrete else float)
        rows = (
            self.rows(None, scored=True) if self.sandwich is None else None
        )  # or LOO would mislead
        return {observed_name(self.structure): (("observation",), y)}, rows

    def review(self, theta: Array) -> tuple[Finding, ...]:
        bases = () if self.curves is None else self.curves.findings(theta)
        return (*overdispersion(self.structure, theta), *constant_outcome(self.structure), *bases)

    @cached_property
    def digest(self) -> int:
        structure, recipe = self.structure, self.structure.recipe
        priors = [(p.name, p.arguments) if isinstance(p, Prior) else p for p in structure.stated]
        model = [recipe.family_name, recipe.family.link_name, recipe.family.modelled, priors]
        columns = [*vars(structure.response).values(), *structure.first_rows]
        return digest(model, [*columns, *(self.data[name] for name in recipe.formula.predictors)])

    def state(self) -> dict[str, Any]:
        return {"coding": self.structure.coding.to_json(), "priors": self.prior.by_name.to_json()}

    @cached_property
    def terms(self) -> dict[str, Droppable]:
        return droppable(self.structure)

    def without(self, terms: Sequence[str], keep_priors: bool) -> Problem:
        """Their coefficients are fixed at zero; a curve's, by its sd."""
        places = [j for term in terms for j in (*self.terms[term].places, *self.terms[term].sds)]
        zeros = {
            self.structure.parameters[j].name: 0.0
            for j in np.setdiff1d(places, self.structure.penalised)
        }
        priors = Priors({**self.prior.by_name, **zeros} if keep_priors else {})
        model = cast(Any, self.model)
        smaller: Model = replace(model, priors={**model.priors, **zeros})
        state = {"coding": self.structure.coding.to_json(), "priors": priors.to_json()}
        return smaller.bind(self.data, state)

    def extend(self, batch: Any, keep_priors: bool = False) -> Problem:
        structure, frame = self.structure, tables.as_frame(batch)
        if not len(frame):
            return self
        table = self.model.clean(structure.recipe.conform(frame, self.data, self.data.columns))
        if keep_priors:
            return with_rows(self, table, self.state())
        for rows in (self.data, table.frame):
            structure.recipe.refuse_fractions(rows)
        # Transforms are learned anew too, unless a stated prior is in their units.
        coding = structure.coding.to_json()
        pairs = zip(structure.parameters, structure.stated, strict=True)
        if all(prior is None for parameter, prior in pairs if parameter.role != "auxiliary"):
            coding["transforms"] = {}
        return with_rows(self, table, {"coding": coding, "priors": {}})
