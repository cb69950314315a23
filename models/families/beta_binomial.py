"""Successes in trials whose chance varies between rows, less so as `nu` grows."""

import numpy as np
import pytensor.tensor as pt

from triptych.models.distributions.laws import BetaBinomialLaw, Law
from triptych.models.families.binomial import Binomial
from triptych.models.families.family import log_rising, precision
from triptych.models.numerics.arrays import Array, Tensor


class BetaBinomial(Binomial):
    auxiliaries = (precision("nu"),)
    overdispersed = None
    cost = 90.0

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, nu = arguments
        alpha, beta = (
            nu * pt.exp(pt.maximum(log_share, -100.0))
            for log_share in (self.link.log_inverse(eta), self.link.log_sf(eta))
        )
        excess = log_rising(alpha, y) + log_rising(beta, size - y) - log_rising(nu, size)
        return super().log_density(y, size, eta) + excess

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        nu, share = (
            np.minimum(auxiliaries[0], 1e8),
            np.clip(self.link.inverse(eta), 1e-15, 1 - 1e-15),
        )
        return BetaBinomialLaw(size, nu * share, nu * (1 - share))
