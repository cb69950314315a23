"""Group effects given the parameters: at their modes for ML and MAP, and drawn for Bayes."""

from __future__ import annotations

import numpy as np

from triptych import costs
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Latent
from triptych.models.protocol.plans import Target
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.groups.marginal import MarginalLikelihood


class GroupEffects(Latent):
    def __init__(self, marginal: MarginalLikelihood, density: RegressionDensity) -> None:
        self.marginal, self.density = marginal, density

    def modes(self, points: Array) -> Array:
        return self.marginal.effects(self.density.gamma(points))

    def covariance_root(self, point: Array) -> Array:
        structure, columns = self.density.structure, []
        roots = self.marginal.covariance_roots(self.density.gamma(point[None])[0])
        for term, root in zip(structure.grouped, roots, strict=True):
            own = np.zeros((structure.layout.size, len(root)))
            own[structure.latent_span(term)] = root.transpose(0, 2, 1).reshape(-1, len(root))
            columns.append(own)
        return np.hstack(columns)


class DrawnEffects(Target):
    """Each proposal of the parameters comes with one of the effects, so the chain is exact."""

    density: RegressionDensity

    def __init__(self, effects: GroupEffects) -> None:
        super().__init__(effects.density)
        self._marginal, self._anchor = effects.marginal, np.zeros(0)
        # Estimated weights have a tail that pilots miss, so they are trusted only while even.
        exact = self.density.structure.family.least_squares
        self.most_thinning = 120 if exact and self.density.cost < costs.CHEAP_DRAW else 8

    def _weights(
        self, points: Array, rng: Random | None, effects: Array | None
    ) -> tuple[Array, Array]:
        density = self.density
        if not self._anchor.size:  # settled once, since every weight must use the same proposal
            [self._anchor] = self._marginal.effects(density.gamma(np.median(points, axis=0)[None]))
        found = self._marginal.weigh(density.gamma(points), self._anchor, rng, effects)
        return density.derivatives(points, 0, [found[:, 0].copy()])[0], found[:, 1:]

    def weigh(self, points: Array, rng: Random) -> tuple[Array, Array]:
        weights, effects = self._weights(points, rng, None)
        return weights, np.hstack([self.density.parameters(points), effects])

    def reweigh(self, theta: Array) -> Array:
        effects = theta[:, len(self.density.structure.parameters) :]
        return self._weights(self.density.locate(theta), None, effects)[0]
