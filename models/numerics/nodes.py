"""Nodes and weights for integrals that are about normal: ∫ f(z) dz / (2π)^(k/2) ≈ Σ w f(z)."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import optimize, special
from scipy.stats import qmc

from triptych.models.numerics.arrays import Array

COUNTS = (3, 5, 7, 11, 15, 21, 31, 45, 65, 95, 139)
"""Along each axis, by rung."""
_MOST_AXES, _MOST_SOBOL = 5, 14


class Nodes(NamedTuple):
    """z is shaped (k, nodes), or (k, groups, draws, nodes) where each group has its own."""

    z: Array
    log_weights: Array

    @property
    def shares(self) -> Array:
        """The weights of an average over a standard normal z."""
        return np.asarray(np.exp(self.log_weights - (self.z**2).sum(axis=0) / 2))


def node_count(k: int, rung: int) -> int:
    return int(COUNTS[rung] ** k if k <= _MOST_AXES else 2 ** min(8 + rung, _MOST_SOBOL))


def _product(z: Array, log_weights: Array) -> Nodes:
    """Every combination of the nodes along k axes, from arrays shaped (k, ..., count)."""
    if len(z) == 1:
        return Nodes(z, log_weights[0])
    index = np.indices([z.shape[-1]] * len(z)).reshape(len(z), -1)
    points, terms = (
        [x[..., i] for x, i in zip(own, index, strict=True)] for own in (z, log_weights)
    )
    return Nodes(np.array(points), np.sum(terms, axis=0))


@cache
def fixed_nodes(k: int, rung: int) -> Nodes:
    """Gauss and Hermite's, or in many dimensions Sobol's. In reverse order they are −z."""
    if k > _MOST_AXES:
        half = special.ndtri(qmc.Sobol(k, rng=0).random(node_count(k, rung) // 2)).T
        z = np.hstack([half, -half[:, ::-1]])
        z = np.linalg.solve(np.linalg.cholesky(z @ z.T / z.shape[1]), z)
        return Nodes(z, (z**2).sum(axis=0) / 2 - np.log(z.shape[1]))
    z, weights = special.roots_hermitenorm(COUNTS[rung])
    return _product(np.tile(z, (k, 1)), np.tile(np.log(weights / weights.sum()) + z**2 / 2, (k, 1)))


@cache
def latin_normals(k: int, pairs: int) -> Array:
    """Points z and then −z, as columns. Along each axis they have the normal's first five moments,
    and the axes are shuffled apart, so a sum of quartics in single axes is averaged exactly."""
    quantiles, rng = (
        special.ndtri(0.5 + (np.arange(pairs) + 0.5) / pairs / 2),
        np.random.default_rng(0),
    )
    power = optimize.brentq(
        lambda p: np.mean(quantiles ** (4 * p)) - 3 * np.mean(quantiles ** (2 * p)) ** 2, 1, 2
    )
    values = quantiles**power / np.sqrt(np.mean(quantiles ** (2 * power)))
    half = rng.permuted(np.tile(values, (k, 1)), axis=1) * rng.choice([-1, 1], (k, pairs))
    return np.hstack([half, -half])


def _scale(count: int) -> float:
    """It balances the spacing of `shifted_nodes` against their reach."""
    return float(0.65 * count**0.45)


def shifted_nodes(shifts: Array, count: int) -> Nodes:
    """The trapezoid rule in t, for z = c logit(t), with `shifts` in (0, 1) shaped (k, ...).

    If those are uniform the sum is unbiased, whatever f is (Cranley and Patterson 1976).
    """
    t = np.clip((np.arange(count) + shifts[..., None]) / count, 1e-15, 1 - 1e-15)
    below, above, scale = np.log(t), np.log1p(-t), _scale(count)
    return _product(
        scale * (below - above), np.log(scale / count / np.sqrt(2 * np.pi)) - below - above
    )


def shifts_through(z: Array, count: int) -> Array:
    """The shifts that put a node at z."""
    return np.asarray(special.expit(z / _scale(count)) * count % 1)
