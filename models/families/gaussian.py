"""Normal errors around a linear mean."""

import pytensor.tensor as pt

from triptych.models.distributions.laws import Law, Normal
from triptych.models.families.family import LOG_ROOT_TWO_PI, SIGMA, Family
from triptych.models.numerics.arrays import Array, Tensor


class Gaussian(Family):
    links = ("identity",)
    auxiliaries = (SIGMA,)
    least_squares = True

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, sigma = arguments
        return pt.square((y - eta) / sigma) * -0.5 - pt.log(sigma) - LOG_ROOT_TWO_PI

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        return Normal(eta, *auxiliaries)
