"""What a family of outcomes has to say for itself."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import pytensor.tensor as pt

from triptych.models.distributions.laws import Law
from triptych.models.distributions.links import LINKS, Link
from triptych.models.distributions.priors import Prior
from triptych.models.numerics.arrays import Array, Tensor

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


type Escape = tuple[dict[int, Array], Array]
"""A weight for some of a row's arguments, by their places, and a flag for every row. If that is
set, the density rises with the weighted sum for ever; if not, the sum has to stay finite."""


@dataclass(frozen=True)
class Auxiliary:
    """A positive parameter besides the mean's. It is plain, or has a formula of its own."""

    name: str
    prior: Callable[[float], Prior]
    """The default when plain, given a large change in the mean's η."""
    linked_prior: Callable[[float], tuple[float, float]]
    """The mean and standard deviation of a normal like that prior, on the scale of its link."""
    start: Callable[[float], float]
    """A first guess, given the residual standard deviation of the working response."""
    upper: float = math.inf
    noiseless: float | None = None
    """Its limit when the predictors fit the outcome exactly."""
    cost: float = 3.0
    """The nanoseconds that a formula for it adds to a row."""
    power: float = 0.0
    """A row's precision multiplies it by this power of itself; zero if it is no dispersion."""

    def at_precision(self, typical: float) -> Auxiliary:
        """With the defaults that suit rows of that precision, so that its unit does not matter."""
        if (factor := typical**-self.power) == 1:
            return self

        def prior(unit: float) -> Prior:
            if (plain := self.prior(unit)).name == "Exponential":
                return Prior(plain.name, lam=plain.arguments["lam"] / factor)
            mu, sigma = linked(unit)
            return Prior("LogNormal", mu=mu, sigma=sigma)

        def linked(unit: float) -> tuple[float, float]:
            middle, sd = self.linked_prior(unit)
            return middle + math.log(factor), sd

        return replace(
            self, prior=prior, linked_prior=linked, start=lambda x: self.start(x) * factor
        )

    @property
    def link_name(self) -> str:
        return "logit" if self.upper == 1 else "log"

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]


SIGMA = Auxiliary(
    "sigma",
    lambda unit: Prior("Exponential", lam=1 / unit),
    lambda unit: (math.log(unit), 2.5),
    lambda noise: noise,
    noiseless=0.0,
    power=-0.5,
)


def precision(name: str, noiseless: float | None = None, power: float = 0.0) -> Auxiliary:
    """A parameter that grows as the spread shrinks. Its default prior spans 0.05 to 1,000."""
    return Auxiliary(
        name,
        lambda _: Prior("LogNormal", mu=2, sigma=2.5),
        lambda _: (2, 2.5),
        lambda noise: 1 / noise**2,
        noiseless=noiseless,
        cost=40.0,
        power=power,
    )


def toward(place: int, sign: Array) -> Escape:
    """For an argument in which a row's density is highest at `sign` times ∞, unless that is 0."""
    return {place: np.where(sign == 0, 1.0, sign)}, sign != 0


def log_rising(a: Tensor, k: Tensor) -> Tensor:
    """log Γ(a + k) − log Γ(a) − k log a, by Stirling's series where the terms would cancel."""
    direct = pt.gammaln(a + k) - pt.gammaln(a) - k * pt.log(a)
    series = (a + k - 0.5) * pt.log1p(k / a) - k - k / (12 * a * (a + k))
    return pt.switch(a < 1e3, direct, series)


@dataclass(frozen=True)
class Family(ABC):
    """The distribution of an outcome given its linear predictor η.

    `size` is each row's trials, event flag or precision, and otherwise one. Where rows have both
    a flag and a precision, it is the precision, negated if the row is censored. Densities are
    symbolic and of one row: every derivative, batch and PyMC model is made from them.
    """

    link_name: str
    classes: int = 0
    modelled: tuple[str, ...] = ()
    """The auxiliaries that have a formula."""
    weighted: bool = False
    """Whether rows have precisions."""

    links: ClassVar[tuple[str, ...]]
    """The default comes first."""
    auxiliaries: ClassVar[tuple[Auxiliary, ...]] = ()
    reads: ClassVar[Literal["numbers", "binary", "ordered", "classes"]] = "numbers"
    size_from: ClassVar[Literal["trials", "event"] | None] = None
    discrete: ClassVar[bool] = False
    unimodal: ClassVar[bool] = True
    in_mean: ClassVar[tuple[str, ...]] = ()
    """The auxiliaries that `linked_mean` reads."""
    explosive_mean: ClassVar[bool] = False
    """Whether the mean grows with the spread faster than a posterior's tail falls."""
    least_squares: ClassVar[bool] = False
    """Whether η enters only through the squared residual."""
    overdispersed: ClassVar[str | None] = None
    """The family to turn to when the data spread more than `variance` allows."""
    cost: ClassVar[float] = 3.0
    """Nanoseconds for a row, roughly."""

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]

    @property
    def ratio_of(self) -> str:
        """What the exponential of a coefficient is a ratio of, if of anything."""
        return self.link.ratio_of

    @abstractmethod
    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        """Of η, or as many `leading` arguments as there are, then the auxiliaries."""

    def special(self, y: Any, size: Any) -> Any:
        """Which rows take `log_special` instead, such as censored ones; None if none can."""
        return None

    def log_special(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        raise NotImplementedError

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        raise NotImplementedError

    def linked_mean(self, eta: Array, *auxiliaries: Array) -> Array:
        """The link of the mean."""
        return eta

    def mean_reads(self, place: int) -> bool:
        """Whether the mean depends on that argument of the density."""
        return place < self.leading or self.auxiliaries[place - self.leading].name in self.in_mean

    def mean(self, linked: Array, size: Array) -> Array:
        return self.link.inverse(linked)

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

    def unit(self, sd: float) -> float:
        """A large change in η, given the standard deviation of the working response."""
        if self.link_name == "identity":
            return sd
        return 1.0 if self.discrete else max(1.0, sd)

    @property
    def has_classes(self) -> bool:
        return self.reads in ("ordered", "classes")

    @property
    def leading(self) -> int:
        """How many of the density's arguments come before the auxiliaries."""
        return 1

    @property
    def row_cost(self) -> float:
        return self.cost + sum(own.cost for own in self.auxiliaries if own.name in self.modelled)

    def censored(self, size: Array) -> Array:
        return np.zeros(len(size), dtype=bool)

    def precisions(self, size: Array) -> Array | float:
        return np.abs(size) if self.weighted else 1.0

    def natural(self, arguments: Sequence[Any], size: Any, symbolic: bool = False) -> list[Any]:
        """The predictors' values, with auxiliaries off their links and at each row's precision."""
        found = list(arguments)
        for place, own in enumerate(self.auxiliaries, self.leading):
            if own.name in self.modelled:
                inverse = own.link.symbolic_inverse if symbolic else own.link.inverse
                found[place] = inverse(found[place])
            if self.weighted and own.power:
                found[place] = found[place] * abs(size) ** own.power
        return found

    def escapes(self, y: Array, size: Array) -> list[Escape]:
        """The ways in which a row's density can keep rising, which separation is made of."""
        others = [i for i, own in enumerate(self.auxiliaries, 1) if own.name in self.modelled]
        return [toward(0, self.rises_toward(y, size)), *(toward(i, 0 * y) for i in others)]

    def rises_toward(self, y: Array, size: Array) -> Array:
        """+1 for rows whose density is highest at η = ∞, −1 at η = −∞, and otherwise 0."""
        return np.zeros(len(y))
