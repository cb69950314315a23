"""A regression with group terms, bound to its data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from triptych.errors import DataError, ModelError, NoEstimateError
from triptych.models import tables
from triptych.models.arrays import Array, Random
from triptych.models.density import Method
from triptych.models.formula.design import Encoder
from triptych.models.groups import small
from triptych.models.groups.covariance import Covariance
from triptych.models.groups.declaration import MultilevelDeclaration
from triptych.models.groups.density import MultilevelDensity
from triptych.models.groups.grouping import Grouping, groupings
from triptych.models.groups.marginal import MarginalLikelihood
from triptych.models.groups.rows import MultilevelRows
from triptych.models.layout import Block
from triptych.models.prior_laws import LKJ
from triptych.models.priors import Prior
from triptych.models.protocol import Rows
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.parameters import Parameter
from triptych.models.regression.problem import RegressionProblem


class MultilevelProblem(RegressionProblem):
    """θ goes on with each covariance's parameters, and ends with the group effects."""

    def _parameters(self, encoder: Encoder) -> list[Parameter]:
        parameters = super()._parameters(encoder)
        found = groupings(self.recipe.formula.groups, encoder)
        self.groupings = sorted(found, key=lambda g: -g.shape[0] * g.shape[1])
        self.covariance_start = len(parameters)
        self._covariances: list[tuple[Covariance, slice, Array]] = []
        noise = self._noise if self.family.link_name == "identity" else 1.0
        for grouping in self.groupings:
            self._check(grouping)
            for run in grouping.correlated:
                design, names = grouping.design[run], grouping.names[run]
                means = design @ self.observations.weights / self.count
                centre = means * (np.arange(len(names)) > 0) * (names[0] == "Intercept")
                spreads = np.sqrt(
                    (design - centre[:, None]) ** 2 @ self.observations.weights / self.count
                )
                spreads[spreads == 0] = 1.0
                covariance = Covariance(grouping.unit, names, centre)
                span = slice(len(parameters), len(parameters) + covariance.size)
                self._covariances.append((covariance, span, spreads))
                parameters += covariance.parameters(0.5 * noise / spreads)
        return parameters

    def _refuse_exact_groups(self) -> None:
        rows, noises = (
            self.observations,
            [j for j, a in self.auxiliaries.items() if a.noiseless is not None],
        )
        if all(self.layout.fixed[noises]) or (
            self.family.size_from == "event" and not rows.size.all()
        ):
            return
        for grouping in self.groupings:
            example = np.empty(grouping.shape[1])
            example[grouping.codes] = rows.y
            if (
                rows.offset is None
                and "Intercept" in grouping.names
                and (example[grouping.codes] == rows.y).all()
            ):
                raise NoEstimateError(
                    f"The outcome is constant within each {grouping.unit!r}, so the groups fit it "
                    "exactly and no noise is left. Keep one row for each group, and drop the term."
                )

    def _check(self, grouping: Grouping) -> None:
        count = grouping.shape[1]
        if count < 2:
            raise DataError(f"{grouping.unit!r} has one group only, so nothing can vary by it.")
        if count >= self.count and self.family.least_squares:
            raise DataError(
                f"{grouping.unit!r} has a group for each row, so its effects cannot be told from "
                "the noise. Leave the term out."
            )

    @cached_property
    def covariances(self) -> list[tuple[Covariance, slice]]:
        """Each covariance and its place in θ. Stated priors are about zero unless they say not."""
        found = []
        for covariance, span, _ in self._covariances:
            first = self._inherited.get(self.parameters[span.start].name, self.stated[span.start])
            if first is not None or any(prior is not None for prior in self.stated[span]):
                weights = first.centre if isinstance(first, Prior) else {}
                centre = np.array([0.0, *(weights.get(name, 0.0) for name in covariance.names[1:])])
                covariance = replace(covariance, centre=centre)
            fixed = [
                isinstance(prior, float) for prior in self.stated[span][len(covariance.names) :]
            ]
            if len(fixed) > 1 and len(set(self.stated[span][len(covariance.names) :])) > 1:
                raise ModelError(f"The correlations by {covariance.unit!r} must share one prior.")
            if len(fixed) > 1 and any(fixed) and self.stated[span.stop - 1] != 0:
                raise ModelError("Several correlations can be fixed at zero only.")
            found.append((covariance, span))
        return found

    def _defaults(self) -> list[Prior]:
        """These priors vanish on the boundary, which keeps MAP inside (Chung et al. 2013)."""
        priors = super()._defaults()
        for (used, _), (natural, _, spreads) in zip(
            self.covariances, self._covariances, strict=True
        ):
            units = self.scale / spreads
            units[0] = np.hypot(units[0], np.linalg.norm((natural.centre - used.centre) * units))
            centre = {name: w for name, w in zip(used.names, used.centre, strict=True) if w}
            priors.append(Prior("Gamma", alpha=1.5, beta=1 / units[0], centre=centre))
            priors += [Prior("Gamma", alpha=1.5, beta=1 / unit) for unit in units[1:]]
            priors += [Prior(LKJ, eta=1.5, centre=centre)] * len(used.pairs)
        return priors

    @cached_property
    def sampling_prior(self) -> JointPrior:
        """The prior as a density of partial correlations; `prior` is one of the correlations."""
        priors = list(self.prior.priors)
        for covariance, span in self.covariances:
            if covariance.pairs and isinstance(lkj := priors[span.stop - 1], Prior):
                shapes = covariance.lkj_shapes(lkj.arguments["eta"])
                priors[span.stop - len(shapes) : span.stop] = [Prior(LKJ, eta=s) for s in shapes]
        return JointPrior(self.parameters, priors)

    def _blocks(self) -> list[Block]:
        return super()._blocks() + [grouping.block for grouping in self.groupings]

    def _converted(self, theta: Array, convert: Callable[[Covariance, Any], Any]) -> Array:
        theta = theta[:, : len(self.parameters)].copy()
        for covariance, span in self.covariances:
            theta[:, span] = np.transpose(convert(covariance, theta[:, span].T))
        return theta

    def report(self, working: Array) -> Array:
        return self._converted(working, Covariance.report)

    def working(self, theta: Array) -> Array:
        return self._converted(theta, Covariance.working)

    def root_matrices(self, values: Sequence[Any]) -> list[small.Matrix]:
        """Each grouping's Λ, from the covariances' working parameters."""
        remaining, roots = iter(self.covariances), []
        for grouping in self.groupings:
            root = [[values[0] * 0] * len(grouping.names) for _ in grouping.names]
            for run, (covariance, span) in zip(grouping.correlated, remaining, strict=False):
                own = values[span.start - self.covariance_start : span.stop - self.covariance_start]
                for row, entries in zip(root[run], covariance.root(own), strict=True):
                    row[run] = entries
            roots.append(root)
        return roots

    def roots(self, values: Array) -> list[Array]:
        return [np.array(root) for root in self.root_matrices(list(values))]

    @cached_property
    def marginal(self) -> MarginalLikelihood:
        stand_in = self.geometry.stand_in
        return MarginalLikelihood(
            self.family, stand_in, self.observations, self.groupings, self.roots
        )

    @property
    def likelihood(self) -> MarginalLikelihood:  # type: ignore[override]
        return self.marginal

    @property
    def least_squares(self) -> bool:
        return False

    def _pilot(self, prior: JointPrior | None) -> MultilevelDensity:
        return MultilevelDensity(self, "ml", prior)

    def _density(self, method: Method, prior: JointPrior | None) -> MultilevelDensity:
        self._refuse_exact_groups()
        return MultilevelDensity(self, method, self.sampling_prior if method == "bayes" else prior)

    def log_likelihood(self, theta: Array) -> Array:
        return super().log_likelihood(self.working(theta))

    def log_prior(self, theta: Array) -> Array:
        return super().log_prior(self.working(theta))

    def draw_prior(self, count: int, rng: Random) -> Array:
        working = self._draw_working(count, rng)
        roots, pattern = self.roots(working[:, self.covariance_start :].T), self.marginal.pattern
        noise = rng.standard_normal((pattern.starts[-1], count))
        effects = pattern.times([root[:, :, None] for root in roots], noise)
        return np.hstack([self.report(working), effects.T])

    def _draw_working(self, count: int, rng: Random) -> Array:
        return self.prior.unmix(self.sampling_prior.draw_elements(count, rng))

    def _draw_parameters(self, count: int, rng: Random) -> Array:
        return self.report(self._draw_working(count, rng))

    def declare(self) -> pm.Model:
        return MultilevelDeclaration(self).model

    def rows(self, new: Any, scored: bool = False) -> Rows:
        return MultilevelRows(self, self.data if new is None else tables.as_frame(new), scored)

    def predictor(self, theta: Array) -> Array:
        effects = theta[len(self.parameters) :]
        return np.asarray(super().predictor(theta) + self.marginal.pattern.spread @ effects)

    def group_labels(self) -> pd.MultiIndex:
        cells = [
            (g.unit, level, name) for g in self.groupings for name in g.names for level in g.levels
        ]
        return pd.MultiIndex.from_arrays(
            [pd.Index(part, dtype=object) for part in zip(*cells, strict=True)],
            names=["factor", "level", "term"],
        )
