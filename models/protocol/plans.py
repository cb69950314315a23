"""How a problem would have its posterior sampled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import pymc as pm

from triptych import costs
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density

type SamplingPlan = Independence | Nuts | Compound
type Frame = tuple[Array, Array]
"""A centre, and a matrix or a vector of scales that makes the posterior about round there."""
type Gradient = Callable[[Array], tuple[float, Array]]


class Target:
    """A posterior as importance weights see it, which may draw its latent variables."""

    scales: Sequence[int] = ()
    """The coordinates that are logs of sds, with which the unbounded ones widen."""

    def __init__(self, density: Density, batched_gradients: bool = False) -> None:
        self.density, self.batched_gradients, cost = density, batched_gradients, density.cost
        nuts = costs.NUTS_DRAW + costs.NUTS_POINTS * cost
        self.most_thinning = min(120, int(nuts / (cost + costs.PROPOSAL)))
        """How many proposals cost as much as one draw by NUTS, roughly."""

    def weigh(self, points: Array, rng: Random) -> tuple[Array, Array]:
        """The log of an unbiased estimate of the density, and θ with the latent draws behind it."""
        return self.density.value(points), self.density.parameters(points)

    def strengthen(self) -> bool:
        """Switch to a dearer estimate with evener weights, and say so, if there is one."""
        return False

    def reweigh(self, theta: Array) -> Array:
        """The estimate that `weigh` would have returned with this θ."""
        return self.density.value(self.density.locate(theta))


@dataclass(frozen=True)
class Nuts:
    """The No-U-Turn sampler, on a density whose coordinates include any latent variables."""

    density: Density
    gradient: Callable[[], Gradient] | None = None
    """Makes a quicker gradient of one point, by compiling perhaps."""
    shape: Literal["round", "unknown", "funnel"] = "unknown"
    """A round posterior needs little tuning. A funnel has no mode to start from."""
    frames: Sequence[Frame] = ()
    """Where the chains start."""
    full_length: bool = False
    """Whether to take 8,000 draws by default, being cheap or mixing slowly."""


@dataclass(frozen=True)
class Independence:
    """The independence chain if it mixes well, and otherwise NUTS from the modes found."""

    target: Target
    fallback: Callable[[Sequence[Frame]], Nuts]


@dataclass(frozen=True)
class Compound:
    """PyMC's own step methods, for a model with discrete variables or no gradient."""

    density: Density
    model: pm.Model
