"""Counts with extra zeros: a row comes from the count family with probability `psi`."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from triptych.models.distributions.laws import Law, ZeroInflated
from triptych.models.distributions.priors import Prior
from triptych.models.families.family import Auxiliary, Escape, Family, toward
from triptych.models.families.kinds import Counts
from triptych.models.families.negativebinomial import NegativeBinomial
from triptych.models.families.poisson import Poisson
from triptych.models.numerics.arrays import Array, Tensor

PSI = Auxiliary(
    "psi", lambda _: Prior("Beta", alpha=1, beta=1), lambda _: (0, 1.7), lambda _: 0.8, upper=1.0
)


class _ExtraZeros(Counts):
    counts: type[Family]
    in_mean = ("psi",)
    unimodal = False
    cost = 5.0

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        *rest, psi = arguments
        return self.counts("log").log_density(y, size, *rest) + pt.log(psi)

    def special(self, y: Any, size: Any) -> Any:
        return y < 0.5

    def log_special(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        *rest, psi = arguments
        return pt.log(1 - psi + psi * pt.exp(self.counts("log").log_density(y, size, *rest)))

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        return ZeroInflated(self.counts("log").law(eta, size, *auxiliaries[:-1]), auxiliaries[-1])

    def linked_mean(self, eta: Array, *auxiliaries: Array) -> Array:
        return np.asarray(eta + np.log(auxiliaries[-1]))

    def escapes(self, y: Array, size: Array) -> list[Escape]:
        """`psi`'s formula is separated as a logistic regression of y > 0 would be."""
        found = super().escapes(y, size)
        if "psi" in self.modelled:
            found[-1] = toward(len(self.auxiliaries), np.where(y > 0, 1.0, -1.0))
        return found


class ZeroInflatedPoisson(_ExtraZeros):
    counts = Poisson
    auxiliaries = (PSI,)


class ZeroInflatedNegativeBinomial(_ExtraZeros):
    counts = NegativeBinomial
    auxiliaries = (*NegativeBinomial.auxiliaries, PSI)
