"""A regression's robust covariance (Liang and Zeger 1986; for a posterior, Müller 2013):

    V = H⁻¹ (M + P) H⁻¹,    M = c Σ (s − s̄)(s − s̄)',

where H is the curvature of the density, P the prior's part in that, and s a cluster's score. Where
the model is right, M + P = H. With G clusters, c is G / (G − 1), and for least squares also
(n − 1) / (n − k), as in `sandwich::vcovCL`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from triptych.errors import ModelError
from triptych.models.families.row_density import by_row
from triptych.models.newton import covariance_root
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Density, with_latent
from triptych.models.protocol.sandwich import Sandwich
from triptych.models.regression.clusters import Clusters
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.groups.conditional import Conditional
from triptych.models.regression.groups.nesting import Nesting
from triptych.models.regression.groups.quadrature import Quadrature
from triptych.models.regression.structure import Structure
from triptych.models.terms.geometry import by_level
from triptych.runtime import slices


class RegressionSandwich(Sandwich):
    def __init__(self, structure: Structure, posterior: Callable[[], RegressionDensity]) -> None:
        self._structure, self._posterior, self.clusters = structure, posterior, Clusters(structure)
        self.df = self.clusters.count - 1

    @cached_property
    def _nesting(self) -> Nesting:
        if (nesting := Nesting.of(Conditional(self._structure, apart=True))) is None:
            raise ModelError("Robust errors take at most five effects in nested groupings.")
        return nesting

    def _of_rows(self, density: RegressionDensity, point: Array) -> Array:
        """Each row's weighted ∂ℓ/∂η, a row for each argument."""
        structure, rows = self._structure, self._structure.response
        [theta] = with_latent(density, point[None])
        arguments = structure.arguments(*np.split(theta, [len(structure.parameters)]))
        arguments = [np.broadcast_to(x, rows.y.shape) for x in arguments]
        wanted = zip(range(len(arguments)))
        return np.asarray(
            by_row(structure.family, rows.y, rows.size, arguments, *wanted) * rows.weights
        )

    def _of_groups(self, gamma: Array) -> tuple[Array, Array]:
        """The same with the effects averaged out; and each cluster's score in their covariance."""
        rows, clusters = self._nesting.rows, self.clusters
        by_argument, by_Lambda = Quadrature(self._nesting).scores(gamma)
        sums = []
        for own, grouping in zip(by_Lambda, rows.groupings, strict=True):
            holders = by_level(clusters.of(grouping.codes), np.ones(own.shape[2]))
            sums.append((own.reshape(-1, own.shape[2]) @ holders).reshape(*own.shape[:2], -1))
        return by_argument, rows.by_covariance(np.tile(gamma, (len(clusters.repeats), 1)), sums)

    def _scores(
        self, density: RegressionDensity, point: Array, steps: Array
    ) -> Iterator[tuple[slice, Array]]:
        """Some clusters at a time, with their scores along each step."""
        structure, clusters = self._structure, self.clusters
        predictors, mapping = structure.conditioned
        moves, levels = (
            (mapping @ density.coordinates.jacobian(point) @ steps.T).T,
            structure.absorbed,
        )
        if clusters.groupings:
            by_argument, by_covariance = self._of_groups(density.gamma(point[None])[0])
        else:
            by_argument = self._of_rows(density, point)
            by_covariance = np.zeros((len(clusters.repeats), 0))
        if levels is not None:  # their coefficients follow the others
            following = density.jacobian(point, steps)[structure.latent_span(levels)]
            indicators = by_level(levels.grouping.codes, np.ones(len(clusters.codes)))
        sums = [clusters.sums(x).tocsr() for x in by_argument]
        designs: list[Any] = [own.columns(slice(None), len(clusters.codes)).T for own in predictors]
        designs = [X.tocsr() if sparse.issparse(X) else np.ascontiguousarray(X) for X in designs]
        for part in slices(len(by_covariance), 2**20 / len(mapping)):
            scores = by_covariance[part] @ moves[:, len(mapping) - by_covariance.shape[1] :].T
            for own, summed, X in zip(predictors, sums, designs, strict=True):
                scores += summed[part] @ X @ moves[:, own.places].T
            if levels is not None:
                scores += sums[0][part] @ indicators @ following
            yield part, scores

    def _meat(self, density: RegressionDensity, point: Array, steps: Array) -> Array:
        structure, count = self._structure, self.clusters.count
        total, squares = np.zeros(len(steps)), np.zeros((len(steps), len(steps)))
        for part, scores in self._scores(density, point, steps):
            total += scores.sum(axis=0)
            squares += scores.T @ (scores / self.clusters.repeats[part, None])
        correction = count / (count - 1)
        if structure.is_least_squares:
            correction *= (structure.count - 1) / max(structure.residual_df, 1)
        return np.asarray(correction * (squares - np.outer(total, total) / count))

    def _stretch(self, density: RegressionDensity, point: Array, steps: Array, P: Array) -> Array:
        V = self._meat(density, point, steps) + steps @ P @ steps.T
        if not np.isfinite(V).all():
            return np.full(V.shape, np.nan)
        values, vectors = np.linalg.eigh(V)
        return np.asarray(vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T)

    def stretch(self, density: Density, point: Array, steps: Array) -> Array:
        assert isinstance(density, RegressionDensity)
        return self._stretch(density, point, steps, density.prior_curvature(point))

    def rescaled(self, theta: Array) -> Array:
        """In unconstrained coordinates. Group effects keep their place, given the parameters."""
        density, size = self._posterior(), len(self._structure.parameters)
        points = density.locate(theta)
        centre = points.mean(axis=0)
        # A Laplace prior has no curvature, and counts as the normal of its variance.
        kinks = np.diag(0 * centre if density.kinks is None else density.kinks.slope**2 / 2)
        root = covariance_root(density.curvature(centre)[2] + kinks, density.units)
        stretch = self._stretch(density, centre, root.T, density.prior_curvature(centre) + kinks)
        changes = np.linalg.solve(root, (points - centre).T).T @ (stretch - np.eye(len(root)))
        latent = theta[:, size:] + changes @ density.jacobian(centre, root.T)[size:].T
        return np.hstack([density.parameters(points + changes @ root.T), latent])
