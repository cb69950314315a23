"""The fitted rows' densities one by one, for likelihoods that do more than add them up."""

from collections.abc import Sequence

import numpy as np

from triptych.models.families.row_density import by_row
from triptych.models.numerics.arrays import Array
from triptych.models.regression.structure import Structure


class FittedRows:
    """Arrays have a row for each fitted row, and a column for each γ."""

    def __init__(self, structure: Structure) -> None:
        self.family, self.response = structure.family, structure.response
        self.predictors, self.mapping = structure.conditioned

    def arguments(self, gamma: Array) -> list[Array]:
        """Of each row's density, without latent terms."""
        return [own(gamma, slice(None), by_row=True) for own in self.predictors]

    def by_row(self, arguments: list[Array], *wanted: tuple[int, ...]) -> list[Array]:
        """Each row's ℓ or its derivatives, times its frequency."""
        values = by_row(self.family, self.response.y, self.response.size, arguments, *wanted)
        return [value * self.response.weights[:, None] for value in values]

    def by_parameter(self, by_argument: Sequence[Array]) -> Array:
        """The chain rule, from each row's derivative in each argument to a gradient for each γ."""
        found = np.zeros((by_argument[0].shape[1], len(self.mapping)))
        for own, x in zip(self.predictors, by_argument, strict=True):
            found[:, own.places] += (own.columns(slice(None), len(x)) @ x).T
        return found
