"""Positive amounts with a constant coefficient of variation, 1/√alpha."""

import math

import numpy as np
import pytensor.tensor as pt
from scipy import stats

from triptych.models.distributions.laws import Law
from triptych.models.families.family import (
    precision,
)
from triptych.models.families.kinds import Amounts
from triptych.models.numerics.arrays import Array, Tensor


class Gamma(Amounts):
    auxiliaries = (precision("alpha", noiseless=math.inf, power=1.0),)

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, alpha = arguments
        log_ratio = pt.log(y) - eta
        kernel = alpha * (log_ratio - pt.expm1(log_ratio))
        return kernel + alpha * (pt.log(alpha) - 1) - pt.gammaln(alpha) - pt.log(y)

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        [alpha] = auxiliaries
        return Law(stats.gamma, alpha, scale=np.exp(eta) / alpha)
