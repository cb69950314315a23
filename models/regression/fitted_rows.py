"""The fitted rows' densities one by one, for likelihoods that do more than add them up."""

from collections.abc import Sequence

import numpy as np

from triptych.models.families.row_density import by_row, constant_terms
from triptych.models.numerics.arrays import Array
from triptych.models.regression.repeats import merged, rotated
from triptych.models.regression.structure import Structure


def row_derivatives(structure: Structure, theta: Array, *wanted: tuple[int, ...]) -> Array:
    """Of each row's ℓ in its arguments, unweighted, at one θ with its latent variables."""
    rows = structure.response
    arguments = structure.arguments(*np.split(theta, [len(structure.parameters)]))
    arguments = [np.broadcast_to(x, rows.y.shape) for x in arguments]
    return np.array(by_row(structure.family, rows.y, rows.size, arguments, *wanted))


class FittedRows:
    """Arrays have a row for each row, and a column for each γ.

    Unless the rows must stay `apart`, they are as few as have the same likelihood.
    """

    def __init__(self, structure: Structure, apart: bool = False) -> None:
        self.family, (predictors, self.mapping) = structure.family, structure.conditioned
        plain = structure.is_normal and structure.grouped and not self.family.modelled
        rows = structure.response
        parts = predictors, rows, [term.grouping for term in structure.grouped]
        self.predictors, self.response, self.groupings = (
            parts if apart else (rotated if plain else merged)(*parts)
        )
        self._weights = None if (self.response.weights == 1).all() else self.response.weights
        rows = rows if plain else self.response
        self.constant = rows.weights @ constant_terms(self.family, rows.y, rows.size)
        """What `by_row` leaves out of the sum of ℓ."""

    def arguments(self, gamma: Array) -> list[Array]:
        """Of each row's density, without latent terms."""
        return [own(gamma, slice(None), by_row=True) for own in self.predictors]

    def by_row(self, arguments: list[Array], *wanted: tuple[int, ...]) -> list[Array]:
        """Each row's ℓ or its derivatives, times its frequency; not to be written to."""
        y, size = self.response.y, self.response.size
        values = by_row(self.family, y, size, arguments, *wanted, whole=False)
        return values if self._weights is None else [x * self._weights[:, None] for x in values]

    def by_parameter(self, by_argument: Sequence[Array]) -> Array:
        """The chain rule, from each row's derivative in each argument to a gradient for each γ."""
        found = np.zeros((by_argument[0].shape[1], len(self.mapping)))
        for own, x in zip(self.predictors, by_argument, strict=True):
            found[:, own.places] += (own.columns(slice(None), len(x)) @ x).T
        return found
