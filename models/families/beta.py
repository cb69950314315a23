"""Proportions strictly between 0 and 1, with precision `nu`."""

import math
from collections.abc import Iterator

import pytensor.tensor as pt
from scipy import stats

from triptych.models.distributions.laws import Law
from triptych.models.families.family import (
    Family,
    precision,
)
from triptych.models.numerics.arrays import Array, Tensor


class Beta(Family):
    links = ("logit", "probit", "cloglog")
    auxiliaries = (precision("nu", noiseless=math.inf),)
    cost = 40.0

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, nu = arguments
        alpha, beta = nu * pt.exp(self.link.log_inverse(eta)), nu * pt.exp(self.link.log_sf(eta))
        kernel = alpha * pt.log(y) + beta * pt.log1p(-y) - pt.gammaln(alpha) - pt.gammaln(beta)
        return kernel + pt.gammaln(nu) - pt.log(y) - pt.log1p(-y)

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        [nu], mean = auxiliaries, self.link.inverse(eta)
        return Law(stats.beta, nu * mean, nu * (1 - mean))

    def faults(self, y: Array, size: Array) -> Iterator[tuple[Array, str]]:
        reason = (
            "a beta outcome lies strictly between 0 and 1. Divide percentages by 100; for "
            'shares of counts use family="binomial"'
        )
        yield (y <= 0) | (y >= 1), reason
