"""A regression's prior: the stated priors, the defaults for the rest, and the latent terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from triptych.errors import ModelError, NoEstimateError
from triptych.models.distributions.priors import Prior, Priors
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.prior import PriorDistribution, equal_tailed
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.structure import Structure
from triptych.models.regression.widening import Maximum, rough_maximum, widened
from triptych.models.terms.term import LatentTerm

_SCALES = {"Normal": "sigma", "StudentT": "sigma", "HalfNormal": "sigma", "Laplace": "b"}
_SCALES |= {"Cauchy": "beta", "Logistic": "s"}


class RegressionPrior(PriorDistribution):
    """`likelihood` makes ML's density, under a prior or none, by which defaults are checked."""

    def __init__(
        self, structure: Structure, likelihood: Callable[[JointPrior | None], RegressionDensity]
    ) -> None:
        self._structure, self._likelihood = structure, likelihood
        parameters, priors = structure.parameters, list(structure.given)
        self.defaults = tuple(
            p.name
            for p, prior in zip(parameters, structure.stated, strict=True)
            if prior is None and p.role != "basis"
        )
        for term in (term for term in structure.terms if None in priors[term.span]):
            pairs = zip(priors[term.span], term.default_priors(), strict=True)
            priors[term.span] = [default if own is None else own for own, default in pairs]
        for shrinkage in structure.shrinkage:
            for place in shrinkage.places:
                priors[place] = shrinkage.prior
        self.shrunk = [place for term in structure.shrinkage for place in term.places]
        self.joint = JointPrior(parameters, priors)
        self.guess: Array | None = None
        """The ML estimate, roughly, where checking the defaults found one."""
        if None in structure.given and structure.residual_df >= 1 and not structure.fits_exactly:
            with suppress(NoEstimateError):
                self._widen()
        self.improper = tuple(
            name for name, prior in self.by_name.items() if not getattr(prior, "proper", True)
        ) + ((structure.absorbed.grouping.unit,) if structure.absorbed else ())

    def _maximum(self, priors: Sequence[Prior | float | None] | None) -> Maximum:
        prior = None if priors is None else JointPrior(self._structure.parameters, priors)
        found = rough_maximum(self._likelihood(prior))
        self.guess = found.theta if self.guess is None else self.guess
        return found

    def _widen(self) -> None:
        structure = self._structure
        defaults = np.array([prior is None for prior in structure.given])
        slopes = np.array([parameter.role.endswith("slope") for parameter in structure.parameters])
        priors = widened(self.joint, defaults, slopes, self._maximum, structure.residual_df)
        if priors is self.joint.priors:
            return
        if (cutpoints := structure.cutpoints) is not None:  # they share one prior
            shared = [prior for prior in priors[cutpoints.span] if isinstance(prior, Prior)]
            widest = max(shared, key=lambda prior: prior.arguments.get("sigma", 0))
            priors[cutpoints.span] = [widest] * len(shared)
        self.joint = JointPrior(structure.parameters, priors)

    @cached_property
    def for_sampling(self) -> JointPrior:
        """As a density of partial correlations; `joint` is one of the correlations themselves."""
        priors = list(self.joint.priors)
        for term in self._structure.grouped:
            priors[term.span] = term.partial_priors(priors[term.span])
        changed = priors != self.joint.priors
        return JointPrior(self._structure.parameters, priors) if changed else self.joint

    @property
    def by_name(self) -> Priors:
        pairs = zip(self._structure.parameters, self.joint.priors, strict=True)
        return Priors({own.key: prior for own, prior in pairs if own.role != "basis"})

    def log_density(self, theta: Array) -> Array:
        structure = self._structure
        [total] = self.joint(structure.working(theta) @ self.joint.mixing.T)
        for term in structure.latent:
            total += term.log_prior(theta[:, structure.latent_span(term)])
        return total

    def _draw(self, count: int, rng: Random, terms: Sequence[LatentTerm]) -> Array:
        elements = self.for_sampling.draw_elements(count, rng)
        for smooth in self._structure.smooths:
            smooth.draw(elements, rng)
        latent = [term.draw(elements, rng) for term in terms]
        return np.hstack([self._structure.reported(self.joint.unmix(elements)), *latent])

    def draw(self, count: int, rng: Random) -> Array:
        return self._draw(count, rng, self._structure.latent)

    def interval(self, level: float) -> Array:
        ends, exact = self.joint.intervals(level)
        if not exact.all():
            draws = self._draw(4000, np.random.default_rng(0), self._structure.shrinkage)
            ends = np.where(exact, ends, equal_tailed(draws[:, : len(exact)], level))
        return np.hstack([ends, np.full((2, self._structure.layout.size - len(exact)), np.nan)])

    def with_slope_scales(self, scales: Array) -> list[JointPrior]:
        """The mean's stated slope priors set to each scale, and its default ones multiplied."""
        structure, units = self._structure, {}
        pairs = zip(structure.parameters, self.joint.priors, strict=True)
        for j, (parameter, prior) in enumerate(pairs):
            if parameter.role != "slope" or not isinstance(prior, Prior) or not prior.proper:
                continue
            if (key := _SCALES.get(prior.name)) is None or key not in prior.arguments:
                usable = ", ".join(f"{name}({key}=...)" for name, key in _SCALES.items())
                raise ModelError(
                    f"The prior {prior} of {parameter.name!r} has no scale for a path to vary. "
                    f"These do: {usable}."
                )
            units[j] = key, prior.arguments[key] if structure.stated[j] is None else 1.0
        if not units:
            raise ModelError("A regularisation path needs a slope with a proper prior.")
        return [self.joint.rescaled(units, scale) for scale in scales]
