"""A log density over unconstrained coordinates: what ML and MAP maximise and Bayes samples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from triptych import costs
from triptych.errors import Finding
from triptych.models.numerics.arrays import Array, Random

type Method = Literal["ml", "map", "bayes"]


class Variances(NamedTuple):
    """The spread of latent variables about their modes, given the parameters."""

    of: Callable[[Any], Array]
    """Of their sums, from a sparse matrix with a row for each."""
    draw: Callable[[int, Random], Array]
    """So many joint draws, as columns."""

    @classmethod
    def from_root(cls, root: Any) -> Variances:
        """Of variables that are a sparse `root` times standard normal ones."""
        return cls(
            lambda slopes: np.asarray((slopes[:, : root.shape[0]] @ root).power(2).sum(axis=1)),
            lambda count, rng: np.asarray(root @ rng.standard_normal((root.shape[1], count))),
        )

    def times(self, factor: float) -> Variances:
        return Variances(lambda x: self.of(x) * factor, lambda *x: self.draw(*x) * factor**0.5)


class Kinks(NamedTuple):
    """Terms −slope·|u − at| of a density, as Laplace priors give; zero slope where smooth."""

    at: Array
    slope: Array
    places: Array
    """Each coordinate's place in θ, where it has a kink."""


class Recession(NamedTuple):
    """A ray along which the density rises for ever, and all directions that it leaves open."""

    direction: Array
    open: Array
    limits: dict[int, float]
    """By place in θ: ±∞ for what diverges, and NaN for what the ray leaves undetermined."""
    finding: Finding


class ResidualTheory(NamedTuple):
    """Where exact t theory holds: the residual degrees of freedom, and the place of sigma."""

    df: float
    sigma: int
    divisor: float
    """Of the residual sum of squares, in sigma's estimate."""


class Restriction(NamedTuple):
    """Where a normal outcome has groups: REML's density, in the coordinates of ML's."""

    density: Density
    coefficients: Array
    """Which coordinates are the mean's."""
    covariance: Callable[[Array], Array]
    """Of those, at a point."""


class Smoothing(NamedTuple):
    """What a choice of smoothness adds to an estimate."""

    root: Array
    """Of the covariance of the curves' sds, as columns in θ."""
    limits: dict[int, float]
    """By place in θ, zero for the sd of a curve that is straight."""
    saved: float
    """How many fewer effective parameters there are than coordinates."""


class Degeneracy:
    """How a density can lack an interior maximum. This one knows of no way."""

    findings: tuple[Finding, ...] = ()
    limits: Mapping[int, float] = MappingProxyType({})
    """Known before any search, by place in θ: NaN if aliased, or the limit that it runs to."""
    null_space: Array | None = None
    """Directions in θ, as rows, that the data cannot see."""
    unbounded: bool = False
    """Whether the density is infinite at those limits."""

    held: bool = False
    """Whether a parameter is only held far toward its limit, so that the search is a rough one."""

    def recession(self, point: Array) -> Recession | None:
        """Asked where a search has ended on a plateau."""
        return None

    def collapsed(self, point: Array) -> dict[int, float]:
        """The limits, by place in θ, to which a search has run as the density is unbounded."""
        return {}

    def limiting(self, density: Density, point: Array) -> Array:
        """From a collapsed point to one at which the other parameters are the limiting model's."""
        return point

    def plateau(self, point: Array) -> dict[int, float]:
        """The limits on a plateau that the model can tell better than probes do."""
        return {}

    def spurious(self, point: Array) -> bool:
        """Whether this is a spike on a few rows, as where a mixture's component collapses."""
        return False

    def restarts(self, rng: Random) -> Iterable[Array]:
        """More starts, for when a search has ended on a boundary that may not be the best."""
        return ()


class Latent:
    """Variables that a density has integrated out, with which θ ends."""

    count: int = 0
    """How many of them are maximised over instead, and so are free parameters."""
    limits: Mapping[int, float] = MappingProxyType({})
    """By place in θ, those that run to infinity."""
    findings: tuple[Finding, ...] = ()

    def review(self, point: Array) -> tuple[Finding, ...]:
        """Further findings, at a mode."""
        return ()

    def changes(self, point: Array, moves: Array) -> Array | None:
        """How all of θ follows each column of `moves` in the parameters, if that is known."""
        return None

    def modes(self, points: Array) -> Array:
        """Their conditional modes, unless the density's `parameters` have them already."""
        return np.zeros((len(points), 0))

    def covariance_root(self, point: Array) -> Array | None:
        """Of their conditional covariance, as columns in θ, unless the problem has `variances`."""
        return None


class Density(ABC):
    """The log likelihood for ML; plus the log prior for MAP; plus the log Jacobian for Bayes.

    Points are arrays of shape (count, size).
    """

    start: Array
    units: Array
    """The length of a large step in each coordinate."""
    curved: Array
    """Which coordinates map to a bounded range, whose edge lies at infinity."""
    cost: float
    """Of one point in a batch; see `triptych.costs`."""

    gradient_work: tuple[float, float] | None = None
    """The overhead of a call for gradients and the cost of each, if they have been counted."""

    error: float = 0.0
    """How far its values may be off, where they are sums over nodes."""
    blur: float = 0.0
    """The relative error of its curvature, where that comes from coarse differences."""
    doubtful: bool = False
    """Whether that could move an estimate by a tenth of its standard error."""
    kinks: Kinks | None = None
    degeneracy: Degeneracy = Degeneracy()
    latent: Latent | None = None
    residual_theory: ResidualTheory | None = None
    restriction: Restriction | None = None
    guide: bool = False
    """Whether its mode only guides other work, so that a rough curvature will do."""
    restricted: bool = False
    """Whether it is REML's own, so that its height is the log likelihood to report."""

    @property
    def size(self) -> int:
        return len(self.start)

    @abstractmethod
    def value(self, points: Array) -> Array: ...

    @abstractmethod
    def gradient(self, points: Array) -> tuple[Array, Array]:
        """Values and gradients. The gradients leave out the terms of `kinks`."""

    def slopes(self, points: Array) -> Array:
        """The gradients alone, which may be quicker."""
        return self.gradient(points)[1]

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        """The value, gradient and negative Hessian; here by differences of the gradient."""
        found: list[Array] = []

        def slopes(points: Array) -> Array:
            found.extend(self.gradient(points))
            return found[1]

        cost = np.inf if self.guide else self.cost
        hessian = -differences(slopes, point, np.diag(self.units), cost) / self.units[:, None]
        return float(found[0][0]), found[1][0], (hessian + hessian.T) / 2

    @abstractmethod
    def parameters(self, points: Array) -> Array:
        """θ at each point, which may stop short of its latent variables."""

    def draw(self, points: Array, rng: Random) -> Array:
        """The same for a sampler, with a draw of any part of θ that was integrated out exactly."""
        return self.parameters(points)

    def locate(self, theta: Array) -> Array:
        """The inverse of `parameters`, which a density made only for a sampler need not have."""
        raise NotImplementedError

    def jacobian(self, point: Array, steps: Array) -> Array:
        """How θ moves along each row of `steps`, which are about a standard error long."""
        return differences(partial(with_latent, self), point, steps, self.cost).T

    def starts(self, rng: Random) -> Array:
        """`start`, and dispersed points too if there may be several modes."""
        return self.start[None]

    def rescale(self, point: Array) -> None:  # noqa: B027  (most need not)
        """Learn near a point what cannot be known beforehand, such as `units`."""

    def refine(self, point: Array) -> bool:
        """At a mode: switch to a dearer and more accurate form, and say so, if there is one."""
        return False

    def smoothing(self, point: Array, size: int) -> Smoothing | None:
        """At a mode, for a θ of that size; None without curves."""
        return None

    def in_turn(self) -> Density:
        """The same for one search, which it may speed up by remembering the last point."""
        return self

    def rough(self) -> Density | None:
        """A much cheaper density in the same coordinates, whose mode is a good start."""
        return None


def with_latent(density: Density, points: Array) -> Array:
    """θ at each point, with the latent variables at their conditional modes."""
    theta = density.parameters(points)
    return theta if density.latent is None else np.hstack([theta, density.latent.modes(points)])


def with_kinks(density: Density, points: Array, gradients: Array) -> Array:
    if (kinks := density.kinks) is None:
        return gradients
    return np.asarray(gradients - kinks.slope * np.sign(points - kinks.at))


def gradient_with_kinks(density: Density, points: Array) -> tuple[Array, Array]:
    values, gradients = density.gradient(points)
    return values, with_kinks(density, points, gradients)


def differences(
    function: Callable[[Array], Array], point: Array, steps: Array, cost: float
) -> Array:
    """Derivatives along each row of `steps`. The function gets the point itself first.

    A costly one takes one-sided differences: half the work, and still five digits.
    """
    if cost > costs.COSTLY_CURVATURE:
        values = function(point + 1e-6 * np.vstack([0 * point, steps]))
        return np.asarray((values[1:] - values[0]) / 1e-6)
    values = function(point + 1e-4 * np.vstack([0 * point, steps, -steps]))
    return np.asarray(np.subtract(*np.split(values[1:], 2)) / 2e-4)


def second_differences(density: Density, point: Array) -> tuple[float, Array, Array]:
    """`Density.curvature` from one batch of values."""
    (i, j), steps = np.triu_indices(density.size, 1), np.diag(h := 1e-3 * density.units)
    moves = np.vstack([steps, steps[i] + steps[j]])
    values = density.value(point + np.vstack([0 * point, moves, -moves]))
    ahead, behind = np.split(values[1:] - values[0], 2)
    alone, paired = np.split(ahead + behind, [density.size])
    second = np.diag(alone)
    second[i, j] = second[j, i] = (paired - alone[i] - alone[j]) / 2
    return float(values[0]), (ahead - behind)[: density.size] / (2 * h), -second / np.outer(h, h)
