"""What every term of a regression has to say for itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from triptych.models.distributions.priors import Prior
from triptych.models.formula.design import Encoder
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.protocol.layout import Block
from triptych.models.terms.geometry import LeastSquares
from triptych.models.terms.parameters import Parameter
from triptych.models.terms.predictor import Predictor


class Element(NamedTuple):
    """Of a symbolic vector, left in it so that a graph need not have a node for each."""

    vector: Tensor
    place: int


class Term(ABC):
    """A run of θ, from the place `first`, with the columns through which it acts on rows."""

    first: int
    parameters: list[Parameter]

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + len(self.parameters))

    @property
    def blocks(self) -> list[Block]:
        return [Block(p.name, role=p.role) for p in self.parameters]

    @abstractmethod
    def default_priors(self) -> list[Prior]: ...

    def predictors(self, encoder: Encoder) -> list[Predictor]:
        """The arguments of the density that it supplies, for new rows and as functions of θ."""
        return []

    def conditioned(self, first: int) -> tuple[list[Predictor], Array]:
        """The same for the fitted rows, as functions of γ from `first`; and M, with γ = Mθ.

        γ is θ with each design's coefficients moved to columns that are far from collinear.
        """
        return [], np.eye(len(self.parameters))

    def least_squares(self) -> LeastSquares:
        """What one observation says of its parameters, roughly, for whitening them."""
        width = len(self.parameters)
        return LeastSquares(np.zeros((0, width)), np.zeros(0), np.zeros(width))


class LatentTerm(Term):
    """Many coefficients b = Λ(φ) u, with u standard normal, which θ carries after all parameters.

    Its methods take θ with the parameters as they are worked with, a row for each draw.
    """

    latent: list[Block]

    @abstractmethod
    def draw(self, theta: Array, rng: Random) -> Array:
        """Its latent variables from their prior. Slopes that it governs are put into `theta`."""

    @abstractmethod
    def declare(self, theta: list[Any], errors: Array | None) -> list[Tensor]:
        """The same, inside a PyMC model, with its own parameters turned into the reported ones.

        Given rough standard `errors` of θ, u is scaled to be about as wide in the posterior
        wherever φ is: the non-centred form where the data say little, and the centred elsewhere.
        """

    @abstractmethod
    def free_values(self, theta: Array, latent: Array, errors: Array) -> dict[str, Array]:
        """The values of the free variables that `declare` made, by name."""

    def log_prior(self, latent: Array) -> Array | float:
        """Of those latent variables whose priors the user sets."""
        return 0.0

    def reported(self, working: Array) -> Array:
        """Its parameters as the summary has them."""
        return working

    def working(self, reported: Array) -> Array:
        return reported


class Shrinkage(LatentTerm):
    """A hierarchical `prior` of the slopes at `places`, whose φ is sampled and never integrated."""

    places: Array
    prior: Prior
