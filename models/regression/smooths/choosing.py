"""The smoothness that ML and MAP choose, and from which Bayes starts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from triptych import costs
from triptych.models.newton import covariance_root, maximise
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Density, Smoothing
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.smooths.expansion import STRAIGHT, Expansion
from triptych.models.regression.smooths.penalty import Penalty
from triptych.models.regression.structure import Structure

_ROUNDS = 60


class Penalised(Protocol):
    structure: Structure
    coordinates: Coordinates
    penalty: Penalty | None
    cost: float
    error: float

    def bare_curvature(self, point: Array) -> tuple[float, Array, Array]: ...

    def locate(self, theta: Array) -> Array: ...


def expand(density: Penalised, point: Array) -> Expansion:
    assert density.penalty is not None
    return Expansion(
        density.coordinates, density.penalty, point, *density.bare_curvature(point)[1:]
    )


def nearby_hessians(density: Penalised, point: Array) -> Iterator[tuple[int, float, Array]]:
    """For each coordinate of a variance or the like: a small step in it, and the Hessian there."""
    frame, parameters = density.coordinates, density.structure.parameters
    step = 0.05 if density.structure.has_latent_algebra else 1e-4
    for i in (i for i, j in enumerate(frame.places) if not parameters[j].linear):
        yield i, step, density.bare_curvature(point + step * (np.arange(len(point)) == i))[2]


def _tilt(density: Penalised, expansion: Expansion, hessian: Array) -> Array:
    """Beside groups or a series, variances are plain ML's unless REML is asked for."""
    structure, tilt = density.structure, np.zeros(len(hessian))
    whole = structure.recipe.reml or not structure.has_latent_algebra
    here = expansion.log_determinant(hessian, whole)
    for i, step, other in nearby_hessians(density, expansion.point):
        tilt[i] = (here - expansion.log_determinant(other, whole)) / (2 * step)
    return np.nan_to_num(tilt, posinf=0, neginf=0)


def choose(density: Density, own: Penalised, point: Array, jacobian: bool, first: bool) -> Array:
    """Set the penalty of the `density`, which is `own`, and return a point near its mode.

    A step in the coefficients alternates with the best sds for the expansion there.
    """
    penalty, edf = own.penalty, np.full(1, np.inf)
    assert penalty is not None
    tilted = edf
    rough = own.error or own.cost > costs.COSTLY_SEARCH or jacobian
    tolerance = 1e-2 if rough else 1e-4
    for turn in range(_ROUNDS):
        optimum = maximise(density, point, 0.1 if turn == 0 else 1e-9, 25 if turn == 0 else 1)
        hessian = own.bare_curvature(point := optimum.point)[2]
        if not np.isfinite(hessian).all():
            break
        expansion = expand(own, point)
        best = expansion.best(jacobian, first and turn == 0)
        penalty.sds = best if turn < 12 else np.sqrt(best * penalty.sds)  # should they swing
        edf, before = expansion.edf(penalty.sds), edf
        moved = np.abs(np.tanh(point - penalty.anchor) * penalty.tilt.clip(-1, 1)).max()
        if max(np.abs(edf - tilted).max(), moved) > 3 * tolerance:
            penalty.tilt, penalty.anchor, tilted = _tilt(own, expansion, hessian), point, edf
        elif np.abs(edf - before).max() < tolerance and optimum.decrement < tolerance:
            break
    return point


def smoothing(density: Penalised, point: Array, size: int) -> Smoothing:
    """What an estimate at the point has to report, for a θ of that `size`."""
    expansion = expand(density, point)
    penalty = expansion.penalty
    edf, free = expansion.edf(penalty.sds), penalty.bounds[0] < penalty.bounds[1]
    straight = free & (edf < STRAIGHT) & (penalty.bounds[0] == 0)
    live = np.flatnonzero(free & ~straight)
    hessian = expansion.criterion(np.log(penalty.sds), False)[2][np.ix_(live, live)]
    root = np.zeros((size, len(live)))
    if np.isfinite(hessian).all():
        root[penalty.places[live]] = penalty.sds[live, None] * covariance_root(
            hessian, 1.0 + 0 * live
        )
    limits = dict.fromkeys(penalty.places[straight].tolist(), 0.0)
    return Smoothing(root, limits, float(np.sum(penalty.sizes - edf)))
