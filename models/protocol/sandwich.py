"""Errors that hold even if the model has the spread, or the rows' independence, wrong."""

from abc import ABC, abstractmethod

from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density


def working_likelihood(what: str) -> str:
    """Why a fit with robust errors lacks something."""
    return (
        "Under robust errors the likelihood is only a working one and the draws are rescaled, so "
        f"there is no {what}, and no LOO. Use tp.cross_validate, ML's `test`, or a fit without "
        "robust=, cluster= and sampling_weights=."
    )


class Sandwich(ABC):
    df: float
    """Of the t distribution for intervals."""

    @abstractmethod
    def stretch(self, density: Density, point: Array, steps: Array) -> Array:
        """The symmetric root of the robust covariance, along `steps` that make the usual one I."""

    @abstractmethod
    def rescaled(self, theta: Array, rng: Random) -> Array:
        """The posterior's draws, stretched about their mean."""
