"""Curves whose coefficients b are Normal(0, sd), with an sd that is learned.

Their columns are among those of a `Fixed` term, so that b is found with the other coefficients.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from triptych.models.distributions.priors import Prior
from triptych.models.formula.syntax import Factors
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.layout import Block, variable_name
from triptych.models.terms.parameters import Parameter
from triptych.models.terms.predictor import Predictor
from triptych.models.terms.term import Element, Term


@dataclass(frozen=True)
class Curve:
    """One smooth, or its part for one level of `by` or for one class."""

    name: str
    term: Factors
    span: slice
    """Of b in θ."""
    level: int | None
    """The place of its level among those of `by`, if that is a factor."""
    argument: int
    """Among those of the density that its formula supplies."""
    unit: float
    """A large value of its sd."""

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)

    @property
    def block(self) -> Block:
        return Block(self.name, {f"{self.name} basis": range(1, self.size + 1)}, latent=True)


class Smooth(Term):
    """The sds of one formula's curves. The likelihood takes none of them."""

    def __init__(self, first: int, curves: list[Curve]) -> None:
        self.first, self.curves = first, curves
        self.parameters = [
            Parameter(f"sd({own.name})", "sd", ("smooth_sd",), own.unit, 0) for own in curves
        ]

    def default_priors(self) -> list[Prior]:
        """Heavy-tailed, since a curve that turns often takes an sd far above its own height."""
        return [Prior("HalfStudentT", nu=3, sigma=2.5 * own.unit) for own in self.curves]

    def conditioned(self, first: int) -> tuple[list[Predictor], Array]:
        return [], np.zeros((0, len(self.curves)))

    def draw(self, theta: Array, rng: Random) -> None:
        """Put b into draws from the prior."""
        for place, own in enumerate(self.curves, self.first):
            theta[:, own.span] = theta[:, place, None] * rng.standard_normal((len(theta), own.size))

    def declare(self, theta: list[Any], errors: Array | None) -> None:
        """The same inside a PyMC model, with `errors` as a `LatentTerm` takes them."""
        for place, own in enumerate(self.curves, self.first):
            [(dim, labels)], name = own.block.coords.items(), variable_name(own.name)
            pm.modelcontext(None).add_coords({(dim := variable_name(dim)): labels})
            scale = self._scale(theta[place], own, errors)
            u = pm.Normal(f"(standard) {name}", 0, 1 / scale, dims=dim) * scale
            b = pm.Deterministic(name, theta[place] * u, dims=dim)
            theta[own.span] = [Element(b, j) for j in range(own.size)]

    def free_values(self, theta: Array, errors: Array) -> dict[str, Array]:
        return {
            f"(standard) {variable_name(own.name)}": theta[:, own.span]
            / (theta[:, place, None] * self._scale(theta[:, place, None], own, errors))
            for place, own in enumerate(self.curves, self.first)
        }

    @staticmethod
    def _scale(sd: Any, curve: Curve, errors: Array | None) -> Any:
        """About the posterior sd of b / sd."""
        return 1.0 if errors is None else (1 + (sd / errors[curve.span]) ** 2) ** -0.5
