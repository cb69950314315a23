"""What a family of outcomes has to say for itself."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pytensor.tensor as pt

from triptych.models.arrays import Array, Tensor
from triptych.models.laws import Law
from triptych.models.links import LINKS, Link
from triptych.models.priors import Prior

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Auxiliary:
    """A positive parameter besides the coefficients."""

    name: str
    prior: Callable[[float], Prior]
    """The default, given the scale of the linear predictor."""
    start: Callable[[float], float]
    """A first guess, given the residual standard deviation of the working response."""
    upper: float = math.inf
    noiseless: float | None = None
    """Its limit when the predictors fit the outcome exactly."""


SIGMA = Auxiliary("sigma", lambda s: Prior("Exponential", lam=1 / s), lambda s: s, noiseless=0.0)


def precision(name: str, noiseless: float | None = None) -> Auxiliary:
    """A parameter that grows as the spread shrinks. Its default prior spans 0.05 to 1,000."""
    prior = lambda _: Prior("LogNormal", mu=2, sigma=2.5)  # noqa: E731
    return Auxiliary(name, prior, lambda spread: 1 / spread**2, noiseless=noiseless)


@dataclass(frozen=True)
class Channel:
    """An argument of a row's density that is linear in θ: θ[places] @ matrix + offset."""

    matrix: Array
    places: Any
    offset: Array | None = None

    def __call__(self, theta: Array, rows: Any = slice(None)) -> Array:
        value: Array = theta[:, self.places] @ self.matrix[:, rows]
        if self.offset is not None:
            value += self.offset[rows]
        return value

    def take(self, rows: Array) -> Channel:
        offset = None if self.offset is None else self.offset[rows]
        return Channel(self.matrix[:, rows], self.places, offset)


def log_rising(a: Tensor, k: Tensor) -> Tensor:
    """log Γ(a + k) − log Γ(a) − k log a, by Stirling's series where the terms would cancel."""
    direct = pt.gammaln(a + k) - pt.gammaln(a) - k * pt.log(a)
    series = (a + k - 0.5) * pt.log1p(k / a) - k - k / (12 * a * (a + k))
    return pt.switch(a < 1e3, direct, series)


@dataclass(frozen=True)
class Family(ABC):
    """The distribution of an outcome given its linear predictor η.

    `size` is each row's trials or event flag, and one for families that have neither. Densities
    are symbolic and of one row: every derivative, batch and PyMC model is made from them.
    """

    link_name: str
    classes: int = 0

    links: ClassVar[tuple[str, ...]]
    """The default comes first."""
    auxiliaries: ClassVar[tuple[Auxiliary, ...]] = ()
    reads: ClassVar[Literal["numbers", "binary", "ordered", "classes"]] = "numbers"
    size_from: ClassVar[Literal["trials", "event"] | None] = None
    discrete: ClassVar[bool] = False
    unimodal: ClassVar[bool] = True
    explosive_mean: ClassVar[bool] = False
    """Whether the mean grows with the spread faster than a posterior's tail falls."""
    least_squares: ClassVar[bool] = False
    """Whether η enters only through the squared residual."""
    takes_groups: ClassVar[bool] = True
    """Whether the density is log-concave in one η, as the Laplace approximation needs."""
    overdispersed: ClassVar[str | None] = None
    """The family to turn to when the data spread more than `variance` allows."""
    cost: ClassVar[float] = 3.0
    """Nanoseconds for a row, roughly."""

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]

    @abstractmethod
    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        """Of the channels (as a rule, η alone), then the auxiliaries."""

    def special(self, y: Any, size: Any) -> Any:
        """Which rows take `log_special` instead, such as censored ones; None if none can."""
        return None

    def log_special(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        raise NotImplementedError

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        raise NotImplementedError

    def score(self, eta: Array, *auxiliaries: Array) -> Array:
        """The link of the mean."""
        return eta

    def mean(self, score: Array, size: Array) -> Array:
        return self.link.inverse(score)

    def variance(self, mean: Array, size: Array) -> Array:
        raise NotImplementedError

    def faults(self, y: Array, size: Array) -> Iterator[tuple[Array, str]]:
        """Rows outside the support, with the reason."""
        yield from ()

    def working(self, y: Array, size: Array) -> Array:
        """The outcome on the scale of η, for starting values and default priors."""
        return self.link(y)

    def location(self, y: Array, size: Array, offset: Array | float, weights: Array) -> float:
        """A typical η, without the offset."""
        return float(np.average(self.working(y, size) - offset, weights=weights))

    def scale(self, spread: float) -> float:
        """A large change in η, given the standard deviation of the working response."""
        if self.link_name == "identity":
            return spread
        return 1.0 if self.discrete else max(1.0, spread)

    @property
    def predictors(self) -> int:
        """How many sets of coefficients there are."""
        return 1

    @property
    def channel_count(self) -> int:
        return self.predictors

    def channels(self, design: Array, offset: Array | None, y: Array) -> list[Channel]:
        """`design` has a row for each coefficient."""
        return [Channel(design, slice(0, len(design)), offset)]

    def escapes(self, y: Array, size: Array) -> list[tuple[Array, Array]]:
        """The ways in which a row's density can keep rising, which separation is made of.

        Each is a weight for every channel and row, and a flag for every row: if set, the density
        rises with that weighted sum for ever; if not, the sum has to stay finite.
        """
        sign = self.rises_toward(y, size)
        return [(np.where(sign == 0, 1.0, sign)[None], sign != 0)]

    def rises_toward(self, y: Array, size: Array) -> Array:
        """+1 for rows whose density is highest at η = ∞, −1 at η = −∞, and otherwise 0."""
        return np.zeros(len(y))
