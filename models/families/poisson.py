"""Counts whose variance equals their mean."""

import numpy as np
import pytensor.tensor as pt
from scipy import stats

from triptych.models.distributions.laws import Law
from triptych.models.families.kinds import Counts
from triptych.models.numerics.arrays import Array, Tensor


class Poisson(Counts):
    overdispersed = "negativebinomial"

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        [eta] = arguments
        return y * eta - pt.exp(eta) - pt.gammaln(y + 1)

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        return Law(stats.poisson, np.exp(eta))

    def variance(self, mean: Array, size: Array) -> Array:
        return mean
