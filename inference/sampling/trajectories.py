"""Hamiltonian Monte Carlo (Neal 2011) for many walkers in step, which share each gradient's call.

The posterior is split into a standard normal, whose flow is an exact rotation, and a remainder that
kicks the momentum (Shahbaba et al. 2014). So the nearer it is to normal, the longer a step can be.
Arrays end with an axis of walkers.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from triptych.inference.sampling.metric import Metric
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density, gradient_with_kinks, with_kinks

_FAILED = 7.0  # an error in the energy past which a trajectory is retraced with finer steps
_FINER, _RETRIES, _LONGEST = 3, 3, 700


@cache
def _schedule(steps: int) -> tuple[Array, Array]:
    """The lengths of the rotations and of the kicks around them, in steps. Both are symmetric.

    The kicks are a quadrature of the remainder, which Lobatto's rule does best if that is small
    (Laskar and Robutel 2001), and leapfrog's trapezoid if it is stiff. Few steps go halfway.
    """
    turns, kicks = np.ones(steps), np.r_[0.5, np.ones(steps - 1), 0.5]
    if not 1 < steps <= 12:
        return turns, kicks
    nodes = np.r_[-1, special.roots_jacobi(steps - 1, 1, 1)[0], 1]
    weights = 1 / ((steps + 1) * special.eval_legendre(steps, nodes) ** 2)
    return (turns + np.diff(nodes) * steps / 2) / 2, (kicks + weights) / 2


def _kinetic(momentum: Array) -> Array:
    return np.asarray(np.einsum("iw,iw->w", momentum, momentum) / 2)


class State(NamedTuple):
    z: Array
    height: Array
    slope: Array

    def take(self, walkers: Array | slice) -> State:
        return State(*(x[..., walkers] for x in self))

    def put(self, walkers: Array, other: State) -> None:
        for x, new in zip(self, other, strict=True):
            x[..., walkers] = new


class Move(NamedTuple):
    state: State
    chance: Array
    """Of accepting the first trajectory."""
    failed: Array
    """Whether the steps were far too long for it."""
    energy: Array
    retraced: Array
    """How many further calls, and gradients in them, that took."""


@dataclass(frozen=True, eq=False)
class Flow:
    density: Density
    metric: Metric

    def at(self, z: Array) -> State:
        points = self.metric.points(z, widths := self.metric.widths(z)).T
        heights, gradients = gradient_with_kinks(self.density, points)
        heights = heights + self.metric.log_jacobian(z)
        return State(z, heights, self.metric.slopes(gradients.T, z, widths))

    def slopes(self, z: Array) -> Array:
        points = self.metric.points(z, widths := self.metric.widths(z)).T
        gradients = with_kinks(self.density, points, self.density.slopes(points))
        return self.metric.slopes(gradients.T, z, widths)

    def _follow(
        self, start: State, momentum: Array, step: Array, steps: int
    ) -> tuple[State, Array, Array]:
        """The end, its momentum reversed, and the log of the ratio that accepts it."""
        turns, kicks = (lengths[:, None] * step for lengths in _schedule(steps))
        z, p = start.z, momentum + kicks[0] * (start.slope + start.z)
        for i, (cos, sin) in enumerate(zip(np.cos(turns), np.sin(turns), strict=True), 1):
            z, p = z * cos + p * sin, p * cos - z * sin
            if i < steps:
                p += kicks[i] * (self.slopes(z) + z)
        state = self.at(z)
        p += kicks[-1] * (state.slope + z)
        return state, -p, state.height - start.height + (_kinetic(momentum) - _kinetic(p))

    def move(self, state: State, step: Array, steps: int, rng: Random, retry: bool) -> Move:
        """One transition. With `retry`, a trajectory that fails is traced again with finer steps.

        That counts only if every coarser one also fails on the way back, which keeps detailed
        balance (Bou-Rabee, Carpenter and Marsden 2024). So a narrow region is visited, not skipped.
        """
        momentum = np.asarray(rng.standard_normal(state.z.shape))
        energy = _kinetic(momentum) - state.height
        bar = -rng.standard_exponential(len(step))
        end, _, ratio = self._follow(state, momentum, step, steps)
        failed = ~(np.abs(ratio) < _FAILED)
        taken = (ratio > bar) & ~(failed if retry else np.isinf(ratio))
        state = State(*(np.where(taken, new, old) for new, old in zip(end, state, strict=True)))
        chance, retraced = np.nan_to_num(np.exp(np.minimum(ratio, 0))), np.zeros(2)
        for level in range(1, 1 + _RETRIES * retry):
            finer = _FINER**level
            if not len(own := np.flatnonzero(failed)) or steps * finer > _LONGEST:
                break
            retraced += 1.5 * steps * finer * np.array([1, len(own)])
            end, back, ratio = self._follow(
                state.take(own), momentum[:, own], step[own] / finer, steps * finer
            )
            failed[own] = ~(np.abs(ratio) < _FAILED)
            taken = (ratio > bar[own]) & ~failed[own]
            for coarser in (_FINER**i for i in range(level) if taken.any()):
                ratio = self._follow(end, back, step[own] / coarser, steps * coarser)[2]
                taken &= ~(np.abs(ratio) < _FAILED)
            state.put(own[taken], end.take(taken))
        return Move(state, chance, failed, energy, retraced)
