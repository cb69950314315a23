"""How a problem would have its posterior sampled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import pymc as pm

from triptych import costs
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.protocol.density import Density

type SamplingPlan = Independence | Hamiltonian | Compound
type Frame = tuple[Array, Array]
"""A centre, and a matrix or a vector of scales that makes the posterior about round there."""


class Target:
    """A posterior as importance weights see it, which may draw its latent variables."""

    scales: Sequence[int] = ()
    """The coordinates that are logs of sds, with which the unbounded ones widen."""
    ridge: Sequence[int] = ()
    """Those of sigma, and of the sd and ρ of a series that it is hard to tell from."""

    promising: bool = True
    """Whether the independence chain is worth a try before Hamiltonian walkers."""
    setup: float = costs.SETUP
    """What the fit costs before any draw, which makes more effective draws worth their time."""

    def __init__(self, density: Density, batched_gradients: bool = False) -> None:
        self.density, self.batched_gradients, cost = density, batched_gradients, density.cost
        walker = costs.WALKER_DRAW + costs.WALKER_POINTS * cost
        self.most_thinning = min(120, int(walker / (cost + costs.PROPOSAL)))
        """How many proposals cost as much as one draw by a Hamiltonian walker, roughly."""

    def weigh(self, points: Array, rng: Random) -> tuple[Array, Array]:
        """The log of an unbiased estimate of the density, and θ with the latent draws behind it."""
        return self.density.value(points), self.density.draw(points, rng)

    def strengthen(self) -> bool:
        """Switch to a dearer estimate with evener weights, and say so, if there is one."""
        return False

    def reweigh(self, theta: Array) -> Array:
        """The estimate that `weigh` would have returned with this θ."""
        return self.density.value(self.density.locate(theta))


@dataclass(frozen=True)
class Hamiltonian:
    """Walkers in step, or else NUTS, on a density whose coordinates include any latent ones."""

    density: Density
    graph: Callable[[Tensor], Tensor] | None = None
    """The density at a symbolic point, for NUTS to compile."""
    shape: Literal["round", "unknown", "funnel"] = "unknown"
    """A round posterior needs little tuning. A funnel has no mode to start from."""
    frames: Sequence[Frame] = ()
    """Where the chains start."""
    full_length: bool = False
    """Whether to take 8,000 draws by default, being cheap or mixing slowly."""
    lead: Array | None = None
    """The coordinates whose correlations are worth learning; by default all."""
    in_step: bool = True
    """Whether many points share a gradient's call well enough for walkers to beat NUTS."""
    patient: bool = False
    """Whether walkers go on through a hard start, since NUTS would be far slower."""


@dataclass(frozen=True)
class Independence:
    """The independence chain if it mixes well, and otherwise gradients from the modes found."""

    target: Target
    fallback: Callable[[Sequence[Frame]], Hamiltonian]
    tentative: bool = False
    """Whether the density may have no mode, or spikes that a search should pass over."""


@dataclass(frozen=True)
class Compound:
    """PyMC's own step methods, for a model with discrete variables or no gradient."""

    density: Density
    model: pm.Model
