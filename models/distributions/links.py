"""Links between a linear predictor and a mean."""

import math
from abc import ABC, abstractmethod

import numpy as np
import pytensor.tensor as pt
from scipy import special

from triptych.models.numerics.arrays import Array, Tensor
from triptych.models.numerics.graphs import sigmoid


def log_normal_cdf(x: Tensor) -> Tensor:
    """log Φ(x), exact in both tails, and with finite derivatives there."""
    depth = pt.switch(x < 0, -x, x)
    tail = pt.log(pt.erfcx(depth / math.sqrt(2)) / 2) - pt.square(depth) / 2
    return pt.switch(x < 0, tail, pt.log1p(-pt.exp(tail)))


class Link(ABC):
    ratio_of = ""
    """What the exponential of a coefficient is a ratio of, if of anything."""
    of_probability = False

    @abstractmethod
    def __call__(self, mean: Array) -> Array: ...

    @abstractmethod
    def inverse(self, eta: Array) -> Array: ...

    def slope(self, eta: Array) -> Array:
        """Of the inverse."""
        return np.asarray((self.inverse(eta + 1e-5) - self.inverse(eta - 1e-5)) / 2e-5)

    def symbolic_inverse(self, eta: Tensor) -> Tensor:
        return pt.exp(self.log_inverse(eta))

    def log_inverse(self, eta: Tensor) -> Tensor:
        """For a link of a probability or of a positive mean, the logarithm of that."""
        raise NotImplementedError

    def log_sf(self, eta: Tensor) -> Tensor:
        """For a link of a probability p: log(1 − p)."""
        return self.log_inverse(-eta)


class Identity(Link):
    def __call__(self, mean: Array) -> Array:
        return mean

    def inverse(self, eta: Array) -> Array:
        return eta

    def slope(self, eta: Array) -> Array:
        return np.ones(np.shape(eta))


class Log(Link):
    ratio_of = "means"

    def __call__(self, mean: Array) -> Array:
        return np.asarray(np.log(mean))

    def inverse(self, eta: Array) -> Array:
        return np.asarray(np.exp(eta))

    def log_inverse(self, eta: Tensor) -> Tensor:
        return eta


class Logit(Link):
    ratio_of, of_probability = "odds", True

    def __call__(self, mean: Array) -> Array:
        return np.asarray(special.logit(mean))

    def inverse(self, eta: Array) -> Array:
        return sigmoid(eta)

    def log_inverse(self, eta: Tensor) -> Tensor:
        return -pt.softplus(-eta)

    def log_sf(self, eta: Tensor) -> Tensor:
        return -pt.softplus(eta)


class Probit(Link):
    of_probability = True

    def __call__(self, mean: Array) -> Array:
        return np.asarray(special.ndtri(mean))

    def inverse(self, eta: Array) -> Array:
        return np.asarray(special.ndtr(eta))

    def log_inverse(self, eta: Tensor) -> Tensor:
        return log_normal_cdf(eta)


class Cloglog(Link):
    ratio_of, of_probability = "hazards", True

    def __call__(self, mean: Array) -> Array:
        return np.asarray(np.log(-np.log1p(-mean)))

    def inverse(self, eta: Array) -> Array:
        return np.asarray(-np.expm1(-np.exp(eta)))

    def log_inverse(self, eta: Tensor) -> Tensor:
        # Below −35, p is e^η to the last digit; above 5 it is 1.
        return pt.log(-pt.expm1(-pt.exp(pt.clip(eta, -35.0, 5.0)))) + pt.minimum(eta + 35.0, 0.0)

    def log_sf(self, eta: Tensor) -> Tensor:
        return -pt.exp(pt.minimum(eta, 700.0))  # finite, so that no failures times it is zero


LINKS: dict[str, Link] = {
    "identity": Identity(),
    "log": Log(),
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": Cloglog(),
}
