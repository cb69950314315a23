"""Coordinates z in which a posterior is about standard normal, learned from walkers.

A few leading coordinates are turned together. Each of the others has a mean and a log scale that
are linear in those, which undoes most of a funnel. Arrays have a row for each coordinate and a
column for each walker or draw.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from triptych.models.numerics.arrays import Array

_FUNNEL = 0.5  # the least share that the others' scales add to the lead's precision, to be undone


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * np.maximum(values, 1e-12) ** exponent @ vectors.T)


@dataclass(frozen=True, eq=False)
class Metric:
    """x = centre + columns z[lead] + scales ∘ exp(stretch z[lead]) ∘ z; the lead's scales are 0."""

    centre: Array
    scales: Array
    columns: Array
    lead: Array
    stretch: Array | None = None

    @classmethod
    def of(cls, centre: Array, root: Array, lead: Array) -> Metric:
        """From a frame. All the coordinates lead if its root is a matrix."""
        if root.ndim == 2:
            return cls(centre, 0 * centre, root, np.arange(len(centre)))
        columns, scales = np.zeros((len(centre), len(lead))), root.copy()
        columns[lead, np.arange(len(lead))], scales[lead] = root[lead], 0
        return cls(centre, scales, columns, lead)

    def widths(self, z: Array) -> Array:
        if self.stretch is None:
            return self.scales[:, None]
        return np.asarray(np.exp(self.stretch @ z[self.lead]) * self.scales[:, None])

    def points(self, z: Array, widths: Array | None = None) -> Array:
        x = self.columns @ z[self.lead]
        x += self.centre[:, None]
        if len(self.lead) < len(x):
            x += (self.widths(z) if widths is None else widths) * z
        return np.asarray(x)

    def log_jacobian(self, z: Array) -> Array | float:
        """Less a constant."""
        return 0.0 if self.stretch is None else self.stretch.sum(axis=0) @ z[self.lead]

    def slopes(self, by_x: Array, z: Array, widths: Array) -> Array:
        """From a log density's gradient in x to that of z's, which has the Jacobian too."""
        by_z, by_lead = widths * by_x, self.columns.T @ by_x
        if self.stretch is not None:
            by_lead += self.stretch.T @ (by_z * z + 1)
        by_z[self.lead] = by_lead
        return np.asarray(by_z)

    def standardised(self, x: Array) -> Array:
        z = x - self.centre[:, None]
        leading = np.linalg.solve(self.columns[self.lead], z[self.lead])
        z -= self.columns @ leading
        z[self.lead] = leading
        return np.asarray(z / np.where(self.scales[:, None], self.widths(z), 1))


class Coupling(NamedTuple):
    """With g the gradient, the means of ∂gᵢ/∂zⱼ and of zᵢ∂gᵢ/∂zⱼ, for each j of the lead."""

    of_means: Array
    of_scales: Array


def trusted_mean(samples: Array) -> Array:
    """Of the columns, shrunk by the share of it that two halves of them do not agree on."""
    first, second = samples[:, ::2].mean(axis=1), samples[:, 1::2].mean(axis=1)
    mean = (first + second) / 2
    return np.nan_to_num(mean * np.clip(first @ second / (mean @ mean), 0, 1), posinf=0, neginf=0)


class Refit(NamedTuple):
    metric: Metric
    change: float
    """The largest, in the log of a scale or in a leading mean."""
    widest: float
    """The sd of the posterior's widest direction in the new z."""


def _balanced(z: Array, slopes: Array) -> Array:
    ratios = np.einsum("ij,ij->i", z, z) / np.einsum("ij,ij->i", slopes, slopes)
    return np.asarray(np.clip(np.nan_to_num(ratios, nan=1.0) ** 0.25, 1e-3, 1e3))


def _turn(z: Array, slopes: Array) -> Array:
    """The root of the Σ with Σ Cov(slopes) Σ = Cov(z), for rows whose two variances are equal."""
    spread, curvature = z @ z.T / z.shape[1], slopes @ slopes.T / z.shape[1]
    ridge = np.diag(spread.diagonal() * 0.1 * len(z) / z.shape[1] + 1e-12)
    inverse = np.linalg.inv(half := _power(curvature + ridge, 0.5))
    return _power(inverse @ _power(half @ (spread + ridge) @ half, 0.5) @ inverse, 0.5)


def _damped(moves: Array, terms: Array, slopes: Array) -> Array:
    """As much of each column as helps. Each coordinate's move takes the others for fixed, so
    together they overshoot where they are correlated."""
    added = moves.T @ terms
    shares = -np.einsum("ij,ij->i", added, slopes) / np.einsum("ij,ij->i", added, added)
    return np.asarray(moves * np.clip(np.nan_to_num(shares), 0, 1))


def refitted(metric: Metric, z: Array, slopes: Array, coupling: Coupling | None) -> Refit:
    """From draws and their gradients, to minimise the Fisher divergence from a normal.

    That is nutpie's aim too, and is exact for a normal posterior however few the draws. The other
    coordinates' terms regress the lead's gradient on gᵢ and zᵢgᵢ + 1, by Stein's identity.
    """
    lead, count = metric.lead, z.shape[1]
    sizes = np.linalg.norm(slopes, axis=0)  # a walker that is stuck on a cliff must not set scales
    slopes = slopes * np.minimum(1, 8 * np.median(sizes) / sizes)
    middle, pull = z.mean(axis=1), slopes.mean(axis=1)
    z, slopes = z - middle[:, None], slopes - pull[:, None]
    shear, stretch = np.zeros((2, *metric.columns.shape))
    if coupling is not None:
        shear = _balanced(z, slopes)[:, None] ** 2 * coupling.of_means
        shear = _damped(shear, slopes, slopes[lead])
        z -= shear @ z[lead]
        slopes[lead] += shear.T @ slopes
        pull[lead] += shear.T @ pull
        terms = z * slopes + 1
        stretch = coupling.of_scales / np.maximum(np.square(terms).mean(axis=1), 2)[:, None]
        stretch = _damped(stretch, terms := terms - terms.mean(axis=1, keepdims=True), slopes[lead])
        stretch *= metric.stretch is not None or 2 * np.linalg.norm(stretch, 2) ** 2 > _FUNNEL
        if stretch.any():
            slopes[lead] += stretch.T @ terms
            factors = np.exp(np.clip(stretch @ z[lead], -3, 3))
            z, slopes = z / factors, slopes * factors
    scales = _balanced(z, slopes)
    own = z[lead] / scales[lead, None]
    turn = _turn(own, slopes[lead] * scales[lead, None])
    # A coordinate that is wider than its curvature says, as a group sd is, would mix the slowest.
    turn *= np.clip(np.linalg.solve(turn, own).std(axis=1), 1, 1.7) ** 2
    root, others = scales[lead, None] * turn, scales * (metric.scales != 0)

    # The mean gradient corrects the mean draw. The old map is then expanded about that centre.
    moved = root @ np.clip(root.T @ pull[lead], -1, 1)
    middle += shear @ moved + others * np.clip(others * pull, -1, 1)
    middle[lead] += moved
    widths = metric.widths(middle[:, None])
    if metric.stretch is not None:
        shear, stretch = shear + middle[:, None] * metric.stretch, stretch + metric.stretch
    composed = Metric(
        metric.points(middle[:, None])[:, 0],
        widths[:, 0] * others,
        (metric.columns + widths * shear) @ root,
        lead,
        stretch @ root if stretch.any() else None,
    )
    # Noise alone gives the largest of p variances from n draws (1 + √(p/n))² (Geman 1980).
    together = np.linalg.norm(np.linalg.solve(turn, own), 2) / (np.sqrt(count) + np.sqrt(len(lead)))
    alone = np.delete(z.std(axis=1) / scales, lead) / (1 + 1.5 / np.sqrt(count))
    changes = np.log(np.append(np.linalg.svd(root, compute_uv=False), np.median(scales)))
    changes = np.abs(np.append(changes, middle[lead]))
    widest = max(together, np.quantile(alone, 0.9) if len(alone) else 0.0, 1.0)
    return Refit(composed, float(changes.max()), float(widest))
