"""Counts with variance μ + μ²/alpha."""

import numpy as np
import pytensor.tensor as pt
from scipy import stats

from triptych.models.distributions.laws import Law
from triptych.models.families.family import log_rising, precision
from triptych.models.families.kinds import Counts
from triptych.models.numerics.arrays import Array, Tensor


class NegativeBinomial(Counts):
    auxiliaries = (precision("alpha"),)
    cost = 4.0

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, alpha = arguments
        kernel = y * eta - (y + alpha) * pt.softplus(eta - pt.log(alpha))
        return kernel + log_rising(alpha, y) - pt.gammaln(y + 1)

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        mean = np.exp(eta)
        alpha = np.minimum(auxiliaries[0], 1e8 * mean + 1e-300)  # or the chance below rounds to one
        return Law(stats.nbinom, alpha, alpha / (alpha + mean))
