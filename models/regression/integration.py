"""How a regression's latent terms leave its likelihood, and the densities that follow from that.

| Latent terms | Their likelihood |
|---|---|
| none | `RowLikelihood` |
| an absorbed factor alone | least squares within levels, or `GivenTotals` |
| groups, with a normal outcome, a series or `laplace=True` | `Laplace` |
| one grouping, or nested ones | `Quadrature` |
| crossed groupings | `Crossed` |
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Latent, Method, Restriction, Variances
from triptych.models.protocol.problem import Outcome
from triptych.models.regression.density import RegressionDensity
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
from triptych.models.regression.many_levels import GivenTotals, LevelEffects
from triptych.models.regression.reml import FewerRows, Reml, restricted
from triptych.models.regression.structure import Structure


class Integration:
    def __init__(self, structure: Structure) -> None:
        self._structure, self._grouped = structure, structure.has_latent_algebra
        self._levels = None if self._grouped else structure.absorbed

    @cached_property
    def _conditional(self) -> Conditional:
        return Conditional(self._structure)

    def _fitted_rows(self) -> FittedRows:
        return self._conditional if self._grouped else FittedRows(self._structure)

    @cached_property
    def _likelihood(self) -> Likelihood:
        """An absorbed factor alone is at its best coefficients here, as ML has it."""
        structure = self._structure
        if self._levels and self._levels.counts:
            return GivenTotals(structure, self._levels)
        if not self._grouped:
            return RowLikelihood(structure)
        if structure.is_normal or structure.recipe.laplace or structure.series:
            return Laplace(self._conditional)
        nesting = Nesting.of(self._conditional)
        return Crossed(self._conditional) if nesting is None else Quadrature(nesting)

    @cached_property
    def _integrated(self) -> Likelihood:
        """With every latent term integrated out, but without the dear correction for crossing."""
        likelihood, levels = self._likelihood, self._levels
        if levels and not levels.counts:
            return FewerRows(likelihood, len(levels.sizes), -np.log(levels.sizes).sum() / 2)
        return Laplace(self._conditional) if isinstance(likelihood, Crossed) else likelihood

    def _gamma(self, theta: Array) -> Array:
        return np.asarray(self._structure.working(theta) @ self._likelihood.mapping.T)

    def log_likelihood(self, theta: Array) -> Array:
        return self._likelihood(self._gamma(theta))[0]

    def rough_log_likelihood(self, theta: Array) -> Array:
        likelihood, gamma = self._integrated, self._gamma(theta)
        if isinstance(likelihood, Quadrature):  # Laplace's will do if its error hardly varies
            some, laplace = gamma[:: len(gamma) // 30 + 1], Laplace(self._conditional)
            if (gaps := likelihood(some)[0] - laplace(some)[0]).std() < 0.2:
                return np.asarray(laplace(gamma)[0] + gaps.mean())
        return likelihood(gamma)[0]

    @cached_property
    def unidentified(self) -> Unidentified:
        if not self._grouped:
            return Unidentified([], None)
        return unidentified(self._structure, self._conditional)

    def density(
        self,
        method: Method,
        prior: JointPrior | None,
        guess: Array | None = None,
        rough: bool = False,
    ) -> RegressionDensity:
        """A `rough` one is good to a few tenths of a standard error."""
        structure, likelihood = self._structure, self._integrated
        if rough and isinstance(likelihood, Quadrature):
            # With effects on a spread too, few nodes give gradients that belie their values.
            several = len(self._conditional.pattern.moved) > 1 and structure.family.modelled
            likelihood = (
                Laplace(self._conditional) if several else Quadrature(likelihood.nesting, slack=100)
            )
        latent: Callable[[RegressionDensity], Latent] | None = None
        if self._grouped:
            latent = partial(GroupEffects, self._conditional)
        elif self._levels:
            latent = partial(LevelEffects, self._levels, method != "ml")
            if method == "ml" and not structure.recipe.reml:
                likelihood = self._likelihood
        idle = self.unidentified.idle if method == "ml" else []
        if rough or not isinstance(self._likelihood, Crossed):
            plain = RegressionDensity(structure, likelihood, method, prior, guess, latent, idle)
            plain.guide = rough and (method == "ml" or bool(prior and prior.proper.all()))
            return plain
        density = CorrectedDensity(structure, likelihood, method, prior, guess, latent, idle)
        density.crossed = self._likelihood
        return density

    def _under_reml(self, density: RegressionDensity) -> RegressionDensity:
        """The same coordinates, with the mean's coefficients integrated out of the likelihood."""
        frame, theory = density.coordinates, density.residual_theory
        likelihood = restricted(
            self._structure, self._integrated, frame, self._fitted_rows, density.penalty
        )
        other, own = density.of(likelihood), frame.places < self._structure.mean.span.stop
        other.restricted, other.tilted = True, False
        other.residual_theory = theory and theory._replace(divisor=theory.df)
        robust = self._structure.recipe.robust
        if isinstance(likelihood, Reml) and not (robust or other.curved[own].any()):
            other.restriction = Restriction(
                other, own, lambda point: likelihood.covariance(other.gamma(point[None])[0])
            )
        return other

    def for_ml(self) -> RegressionDensity:
        """REML's if it is asked for; else ML's, which knows REML's for its intervals."""
        density = self.density("ml", None)
        if self._structure.recipe.reml and density.penalty is None:  # else the tilt sees to it
            return self._under_reml(density)
        if self._grouped and self._structure.is_normal:
            density.restriction = self._under_reml(density).restriction
        return density

    def with_effects(self, theta: Array, rng: Random) -> Array:
        """Draws of the parameters, each with an exact draw of a normal outcome's effects."""
        rows, gamma = self._conditional, self._gamma(theta)
        seeds = rng.integers(2**62, size=len(theta))

        def effects(batch: slice) -> Array:
            u, precision = rows.mode(given := rows.given(gamma[batch]))
            noise = np.asarray(np.random.default_rng(seeds[batch.start]).normal(size=u.shape))
            return rows.pattern.times(given.Lambda, u + precision.backsolve(noise)).T

        return np.hstack([theta, rows.in_batches(effects, len(theta))])

    def variances(self, theta: Array) -> Variances | None:
        structure = self._structure
        if (levels := self._levels) is not None:
            alpha = theta[structure.latent_span(levels)]
            each = levels.variances(theta[: len(structure.parameters)], alpha)
            return Variances.from_root(sparse.diags_array(np.sqrt(each), format="csr"))
        if self._grouped:
            return effect_variances(self._conditional, self._gamma(theta[None])[0])
        return None

    def described(self, outcome: Outcome) -> Outcome:
        """With what a reader, and a comparison of fits, must know of all this."""
        structure, reml = self._structure, self._structure.recipe.reml
        notes, names = ["ML is restricted here: REML."] * reml, [f"{outcome.label} ~"]
        if (levels := structure.absorbed) is not None:
            names.append(levels.grouping.unit)
            notes.append(
                f"{levels.grouping.unit} has {len(levels.sizes):,} levels. Their coefficients take "
                "the intercept's place, have no proper prior, and are in `group_effects()`."
            )
            if structure.is_least_squares and not reml:
                notes[-1] += " ML's sigma makes no allowance for them; with reml=True it does."
        if reml and not structure.curves:
            mean = structure.mean
            pairs = zip(mean.parameters, structure.bounds.T, strict=False)
            names += [p.name if low < high else f"{p.name} = {low}" for p, (low, high) in pairs]
            names += [offset.label for offset in mean.side.offsets]
        restriction = (
            frozenset(names)
            if (reml and not structure.curves) or (levels and self._grouped)
            else None
        )
        return replace(outcome, notes=(*outcome.notes, *notes), restriction=restriction)
