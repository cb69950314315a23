"""Heavy-tailed errors around a linear centre, with `nu` degrees of freedom."""

import pytensor.tensor as pt
from scipy import stats

from triptych.models.distributions.laws import Law
from triptych.models.distributions.priors import Prior
from triptych.models.families.family import LOG_ROOT_TWO_PI, SIGMA, Auxiliary, Family, log_rising
from triptych.models.numerics.arrays import Array, Tensor

NU = Auxiliary(
    "nu", lambda _: Prior("Gamma", alpha=2, beta=0.1), lambda _: (2.7, 1), lambda _: 8, cost=60.0
)


class StudentT(Family):
    links = ("identity",)
    auxiliaries = (SIGMA, NU)
    unimodal = False

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        eta, sigma, nu = arguments
        kernel = pt.log1p(pt.square(y - eta) * (1 / (nu * sigma**2))) * (-(nu + 1) / 2)
        return kernel + log_rising(nu / 2, 0.5) - pt.log(sigma) - LOG_ROOT_TWO_PI

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        sigma, nu = auxiliaries
        return Law(stats.t, nu, eta, sigma)
