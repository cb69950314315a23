"""Amounts or durations whose logarithm is normal around η."""

import numpy as np
import pytensor.tensor as pt
from scipy import stats

from triptych.models.distributions.laws import Law
from triptych.models.distributions.links import log_normal_cdf
from triptych.models.families.family import SIGMA
from triptych.models.families.gaussian import Gaussian
from triptych.models.families.kinds import Durations
from triptych.models.numerics.arrays import Array, Tensor


class LogNormal(Durations):
    auxiliaries = (SIGMA,)
    in_mean = ("sigma",)
    explosive_mean = True
    ratio_of = "median times or amounts"

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        return Gaussian("identity").log_density(pt.log(y), size, *arguments) - pt.log(y)

    def log_special(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, sigma = arguments
        return log_normal_cdf((eta - pt.log(y)) / sigma)

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        return Law(stats.lognorm, *auxiliaries, scale=np.exp(eta))

    def linked_mean(self, eta: Array, *auxiliaries: Array) -> Array:
        return np.asarray(eta + auxiliaries[0] ** 2 / 2)
