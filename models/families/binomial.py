"""Successes in a known number of trials."""

from typing import ClassVar

import numpy as np
import pytensor.tensor as pt
from scipy import stats

from triptych.models.distributions.laws import Law
from triptych.models.families.kinds import Successes
from triptych.models.numerics.arrays import Array, Tensor


def log_choose(n: Tensor, k: Tensor) -> Tensor:
    return pt.gammaln(n + 1) - pt.gammaln(k + 1) - pt.gammaln(n - k + 1)


class Binomial(Successes):
    size_from = "trials"
    overdispersed: ClassVar[str | None] = "beta_binomial"
    cost = 6.0

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        [eta] = arguments
        if self.link_name == "logit":  # one softplus, in terms of the rarer outcome for precision
            turned, rarer = pt.sign(size - y - y + 0.5) * eta, pt.minimum(y, size - y)
            return rarer * turned - size * pt.softplus(turned) + log_choose(size, y)
        return (
            y * self.link.log_inverse(eta)
            + (size - y) * self.link.log_sf(eta)
            + log_choose(size, y)
        )

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        return Law(stats.binom, size.astype(np.int64), self.link.inverse(eta))

    def variance(self, mean: Array, size: Array) -> Array:
        return np.asarray(mean * (1 - mean / size))
