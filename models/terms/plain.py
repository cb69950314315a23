"""Terms with no columns of their own: a parameter that all rows share, and ordered cutpoints."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from scipy import special

from triptych.models.data.tables import Level
from triptych.models.distributions.priors import Prior
from triptych.models.families.family import Auxiliary
from triptych.models.families.ordinal import ENDLESS
from triptych.models.formula.design import Encoder
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.layout import Block
from triptych.models.terms.fixed import Fixed
from triptych.models.terms.parameters import Parameter
from triptych.models.terms.predictor import Constant, Linear, Predictor
from triptych.models.terms.term import Term


class Plain(Term):
    """An auxiliary parameter without a formula, which keeps its own prior and its boundary."""

    def __init__(self, first: int, auxiliary: Auxiliary, noise: float, unit: float) -> None:
        self.first, self.auxiliary, self._unit = first, auxiliary, unit
        start = auxiliary.start(noise)
        self.parameters = [Parameter(auxiliary.name, "auxiliary", (), start, 0, auxiliary.upper)]

    def default_priors(self) -> list[Prior]:
        return [self.auxiliary.prior(self._unit)]

    def predictors(self, encoder: Encoder) -> list[Predictor]:
        return [Constant(self.first)]

    def conditioned(self, first: int) -> tuple[list[Predictor], Array]:
        return [Constant(first)], np.eye(1)


class Cutpoints(Term):
    """The thresholds between ordered classes, which take the place of the mean's intercept."""

    def __init__(
        self, first: int, mean: Fixed, levels: list[Level], y: Array, counts: Array
    ) -> None:
        self.first, self._mean, self._y = first, mean, y
        labels = [f"{low}|{high}" for low, high in pairwise(levels)]
        self._block = Block("cutpoints", {"cutpoint": labels}, role="cutpoint")
        starts = special.logit(np.cumsum(counts)[:-1] / counts.sum()) - mean.scale.location
        self.parameters = [
            Parameter(name, "cutpoint", ("cutpoints",), start)
            for name, start in zip(self._block.labels, starts, strict=True)
        ]

    @property
    def blocks(self) -> list[Block]:
        return [self._block]

    def default_priors(self) -> list[Prior]:
        mean = self._mean
        pairs = zip(mean.parameters, -mean.geometry.means, strict=True)
        centre = {parameter.name: x for parameter, x in pairs if parameter.role != "basis"}
        prior = Prior("Normal", mu=-mean.scale.location, sigma=5, centre=centre)
        return [prior] * len(self.parameters)

    def around(self, y: Array, first: int) -> list[Predictor]:
        """The cutpoint above each row's class, and the one below."""
        count, found = len(self.parameters), list[Predictor]()
        for codes, end in ((y, ENDLESS), (y - 1, -ENDLESS)):
            chosen = np.arange(count)[:, None] == codes
            found.append(Linear(1.0 * chosen, slice(first, first + count), end * ~chosen.any(0)))
        return found

    def conditioned(self, first: int) -> tuple[list[Predictor], Array]:
        return self.around(self._y, first), np.eye(len(self.parameters))
