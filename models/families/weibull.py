"""Durations with scale e^η and shape `alpha`, which is 1 / `survreg`'s scale."""

import math

import numpy as np
import pytensor.tensor as pt
from scipy import special, stats

from triptych.models.distributions.laws import Law
from triptych.models.distributions.priors import Prior
from triptych.models.families.family import (
    Auxiliary,
)
from triptych.models.families.kinds import Durations
from triptych.models.numerics.arrays import Array, Tensor


class Weibull(Durations):
    in_mean = ("alpha",)
    explosive_mean = True
    auxiliaries = (
        Auxiliary(
            "alpha",
            lambda _: Prior("LogNormal", mu=0.5, sigma=1.5),
            lambda _: (0.5, 1.5),
            lambda noise: 1 / noise,
            noiseless=math.inf,
        ),
    )

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, alpha = arguments
        log_survival = self.log_special(y, size, eta, alpha)
        return alpha * (pt.log(y) - eta) + log_survival + pt.log(alpha) - pt.log(y)

    def log_special(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, alpha = arguments
        return -pt.exp(alpha * (pt.log(y) - eta))

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        return Law(stats.weibull_min, *auxiliaries, scale=np.exp(eta))

    def linked_mean(self, eta: Array, *auxiliaries: Array) -> Array:
        return np.asarray(eta + special.gammaln(1 + 1 / auxiliaries[0]))
