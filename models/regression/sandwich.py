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
from triptych.models.data import tables
from triptych.models.newton import covariance_root
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density, with_latent
from triptych.models.protocol.sandwich import Sandwich
from triptych.models.regression.clusters import Clusters
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.fitted_rows import row_derivatives
from triptych.models.regression.groups.conditional import Conditional
from triptych.models.regression.groups.nesting import Nesting
from triptych.models.regression.groups.quadrature import Quadrature
from triptych.models.regression.structure import Structure
from triptych.models.terms.geometry import by_level
from triptych.runtime import slices


def _of_eigenvalues(matrix: Array, function: Callable[[Array], Array]) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * function(values) @ vectors.T)


class RegressionSandwich(Sandwich):
    def __init__(self, structure: Structure, posterior: Callable[[], RegressionDensity]) -> None:
        self._structure, self._posterior, self.clusters = structure, posterior, Clusters(structure)
        self.df = self.clusters.count - 1

    @cached_property
    def _nesting(self) -> Nesting:
        if (nesting := Nesting.of(Conditional(self._structure, apart=True))) is None:
            raise ModelError("Robust errors take at most five effects in nested groupings.")
        return nesting

    def _of_rows(self, theta: Array, *wanted: tuple[int, ...]) -> Array:
        """Weighted derivatives of each row's ℓ in its arguments."""
        return np.asarray(
            row_derivatives(self._structure, theta, *wanted) * self._structure.response.weights
        )

    def level_errors(self, theta: Array) -> sparse.csr_array:
        """For an absorbed factor, a root of the covariance of its levels given the parameters.

        A cluster moves a level by its score there over the level's information. That is always zero
        if one cluster holds the whole level, whose rows then count as independent.
        """
        structure, clusters = self._structure, self.clusters
        assert structure.absorbed is not None
        levels, (score, second) = (
            structure.absorbed.grouping.codes,
            self._of_rows(theta, (0,), (0, 0)),
        )
        moves = np.nan_to_num(score / np.bincount(levels, -second)[levels], posinf=0, neginf=0)
        moves *= np.sqrt(
            structure.count / max(structure.residual_df, 1) / clusters.repeats[clusters.codes]
        )
        alone = clusters.holding_whole(levels)[levels] & (clusters.name is not None)
        columns = np.where(alone, len(clusters.repeats) + np.cumsum(alone) - 1, clusters.codes)
        moves /= (
            np.where(alone, tables.numbers_or_ones(structure.data, structure.recipe.weights), 1)
            ** 0.5
        )
        return sparse.csr_array((moves, (levels, columns)))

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
            by_argument = self._of_rows(
                with_latent(density, point[None])[0], *zip(range(len(predictors)))
            )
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
        # Where the prior has a say, as for an arm without events, small scores prove nothing. So
        # there V is kept from falling below the usual covariance, wholly so from a 5% share.
        held = _of_eigenvalues(steps @ P @ steps.T, lambda share: np.clip(share / 0.05, 0, 1))
        V += held @ _of_eigenvalues(V, lambda x: np.maximum(1 - x, 0)) @ held
        return _of_eigenvalues(V, lambda x: np.sqrt(np.maximum(x, 0)))

    def stretch(self, density: Density, point: Array, steps: Array) -> Array:
        assert isinstance(density, RegressionDensity)
        return self._stretch(density, point, steps, density.prior_curvature(point))

    def rescaled(self, theta: Array, rng: Random) -> Array:
        """In unconstrained coordinates. Group effects keep their place, given the parameters."""
        density, size = self._posterior(), len(self._structure.parameters)
        points, penalty = density.locate(theta), density.penalty
        if penalty is not None:
            penalty.sds = np.median(theta[:, penalty.places], axis=0)
        centre = points.mean(axis=0)
        # A Laplace prior has no curvature, and counts as the normal of its variance.
        kinks = np.diag(0 * centre if density.kinks is None else density.kinks.slope**2 / 2)
        root = covariance_root(density.curvature(centre)[2] + kinks, density.units)
        stretch = self._stretch(density, centre, root.T, density.prior_curvature(centre) + kinks)
        changes = np.linalg.solve(root, (points - centre).T).T @ (stretch - np.eye(len(root)))
        latent = theta[:, size:] + changes @ density.jacobian(centre, root.T)[size:].T
        found = np.hstack([density.parameters(points + changes @ root.T), latent])
        if (levels := self._structure.absorbed) is not None:
            span, [middle] = self._structure.latent_span(levels), with_latent(density, centre[None])
            E = self.level_errors(middle)
            shift = (
                np.asarray(E.power(2).sum(axis=1)) / 2 * levels.counts
            )  # which keeps the rates' mean
            for part in slices(len(found), 2**20 / max(E.shape)):
                noise = E @ rng.standard_normal((E.shape[1], part.stop - part.start))
                modes = (
                    density.latent.modes((points + changes @ root.T)[part]) if density.latent else 0
                )
                found[part, span] = modes + noise.T - shift
        if penalty is not None:
            found[:, penalty.places] = theta[:, penalty.places]
        return found
