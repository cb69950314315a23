"""The prior of the curves' coefficients, with their sds held."""

from __future__ import annotations

import numpy as np

from triptych.models.distributions.priors import Prior
from triptych.models.numerics.arrays import Array
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.structure import Structure


def held_sds(structure: Structure) -> dict[int, float]:
    """By their places in θ, where the curves' sds start."""
    lower, upper = structure.bounds
    return {
        j: float(
            np.clip(own.unit, 1.01 * lower[j], 0.99 * upper[j]) if lower[j] < upper[j] else lower[j]
        )
        for j, own in structure.curves
    }


def first_penalty(structure: Structure) -> dict[int, float]:
    """The same sds, by the places of the coefficients."""
    sds = held_sds(structure)
    return {j: sds[place] for place, curve in structure.curves for j in np.r_[curve.span].tolist()}


class Penalty:
    """−|b / sd|² / 2, for b = `shift` + `matrix` v. A choice of smoothness changes it in place.

    Integrating b out would also add −log |H| / 2, which depends on variances such as sigma. `tilt`
    is its slope in their coordinates at `anchor`. It is added as tilt · tanh(u − anchor), which
    levels off toward a variance of zero as that term does.
    """

    def __init__(self, structure: Structure, frame: Coordinates, prior: JointPrior | None) -> None:
        self.places = np.array([place for place, _ in structure.curves])
        """Of the sds in θ."""
        self.sizes = np.array([curve.size for _, curve in structure.curves])
        self.owners = np.arange(len(self.sizes)).repeat(self.sizes)
        self.coefficients = np.concatenate([np.r_[curve.span] for _, curve in structure.curves])
        self.shift, self.matrix = frame.origin[self.coefficients], frame.basis[self.coefficients]
        self.sds, self.bounds = frame.origin[self.places], structure.bounds[:, self.places]
        priors = [None if prior is None else prior.priors[j] for j in self.places]
        self.prior = JointPrior(
            [structure.parameters[j] for j in self.places],
            [own if isinstance(own, Prior) else None for own in priors],
        )
        """Of the sds."""
        self.tilt = self.anchor = np.zeros(len(frame.start))
        self.chosen = False

    def curvature(self, sds: Array | None = None) -> Array:
        scaled = self.matrix / (self.sds if sds is None else sds)[self.owners, None]
        return np.asarray(scaled.T @ scaled)

    def add(self, totals: list[Array], v: Array) -> None:
        """To a density's values, and to its derivatives in v if there are any."""
        sds = self.sds[self.owners]
        u = (self.shift + v @ self.matrix.T) / sds
        totals[0] -= np.square(u).sum(axis=1) / 2
        if len(totals) > 1:
            totals[1] -= (u / sds) @ self.matrix
        if len(totals) > 2:
            totals[2] += self.curvature()

    def add_tilt(self, totals: list[Array], points: Array) -> None:
        t = np.tanh(points - self.anchor)
        totals[0] += t @ self.tilt
        if len(totals) > 1:
            totals[1] += self.tilt * (1 - t * t)
        if len(totals) > 2:
            totals[2] += np.diag(2 * self.tilt * t[0] * (1 - t[0] * t[0]))
