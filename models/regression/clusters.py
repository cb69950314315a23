"""The units that robust errors take to be independent, and whether there are enough of them."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from triptych.errors import DataError, Finding, ModelError, listing
from triptych.models.data import spellings, tables
from triptych.models.formula.syntax import is_smooth
from triptych.models.numerics.arrays import Array
from triptych.models.regression.structure import Structure
from triptych.models.terms.geometry import by_level
from triptych.runtime import slices

_FEW, _FEW_EFFECTIVE = 30, 5


class Clusters:
    """The values of a column; by default the outermost groups, or else the observations."""

    def __init__(self, structure: Structure) -> None:
        self._structure, recipe = structure, structure.recipe
        self.name, rows = recipe.cluster, len(structure.data)
        self.groupings = [t.grouping for t in structure.grouped if t is not structure.absorbed]
        self.codes, self.repeats = np.arange(rows), np.ones(rows)
        """Each row's cluster, and how many equal clusters each of those stands for."""
        if recipe.cluster:
            self.codes = pd.factorize(structure.data[recipe.cluster])[0]
        elif self.groupings:
            self.name, self.codes = self.groupings[-1].unit, self.groupings[-1].codes
        else:
            self.repeats = tables.numbers_or_ones(structure.data, recipe.weights)
        self.repeats = self.repeats[: self.codes.max() + 1]
        self.count = float(self.repeats.sum())
        if self.count < 2:
            raise DataError(f"Robust errors need two {self._units} at least, and there is one.")
        if self.groupings:
            self._check_groups()

    @property
    def _units(self) -> str:
        return "observations" if self.name is None else f"clusters of {self.name}"

    def _check_groups(self) -> None:
        if any(own.is_series for own in self.groupings):
            raise ModelError(
                "ar1(...) models the dependence that robust errors would allow for. Use one of the "
                "two: drop the term, or robust= and cluster=."
            )
        nested = all(a.within(b) is not None for a, b in pairwise(self.groupings))
        if not nested or self._structure.absorbed:
            raise ModelError(
                "Crossed groupings tie all rows together, which leaves robust errors no "
                "independent clusters. Keep one grouping or nested ones, or drop robust= and "
                "cluster=."
            )
        outermost = self.groupings[-1]
        if not self.holding_whole(outermost.codes).all():
            raise ModelError(
                f"The groups of {outermost.unit!r} reach across the {self._units}, which are then "
                f"not independent. Cluster by {outermost.unit!r}, or by something that holds it."
            )

    def of(self, groups: Array) -> Array:
        """The cluster of each group, from each row's group."""
        found = np.zeros(groups.max() + 1, dtype=np.intp)
        found[groups] = self.codes
        return found

    def holding_whole(self, groups: Array) -> Array:
        """Which groups lie within one cluster."""
        return np.asarray(np.bincount(groups, self.of(groups)[groups] != self.codes) == 0)

    def sums(self, weights: Array) -> sparse.csc_array:
        """From rows to their weighted sums by cluster."""
        return by_level(self.codes, weights).T

    @property
    def note(self) -> str:
        return (
            f"Errors are robust, from {self.count:,.0f} {self._units}. ML and MAP take t on "
            f"{self.count - 1:,.0f} degrees of freedom, and Bayes rescales its draws to match."
        )

    def _effective(self) -> Array:
        """For each of the mean's columns, (Σγ)² / Σγ², with γ a cluster's part in its variance.

        Carter, Schnepel and Steigerwald (2017), here as for least squares.
        """
        geometry, weights = self._structure.mean.geometry, self._structure.information
        (Z, M), sizes = geometry.conditioned, np.linalg.norm(geometry.triangle, axis=0) + 1e-300
        inverse = np.linalg.pinv(geometry.triangle / sizes)
        sums, found = self.sums(weights), []
        for part in slices(len(sizes), 2**22 / len(weights)):
            gamma = sums @ np.square(inverse[part] @ (M / sizes @ inverse).T @ Z).T
            found.append(gamma.sum(axis=0) ** 2 / ((1 / self.repeats) @ gamma**2))
        effective = np.concatenate([np.zeros(0), *found])
        return np.where([*map(is_smooth, self._structure.mean.design.terms)], np.inf, effective)

    def findings(self) -> tuple[Finding, ...]:
        structure, found = self._structure, []
        if (name := structure.recipe.cluster) and name not in structure.recipe.formula.predictors:
            levels = tables.levels_of(tables.as_factor(structure.data[name]))
            found += [
                *spellings.similar_levels(name, levels),
                *spellings.missing_marks(name, levels),
            ]
        if self.count < _FEW:
            message = (
                f"With {self.count:,.0f} {self._units}, robust errors are unsteady and tend to be "
                f"too small, most of all for Bayes, which has no t. They need about {_FEW}. Model "
                "the dependence instead, with group effects or a formula for the spread."
            )
            found.append(Finding("few_clusters", message))
        elif (large := structure.absorbed) is not None:
            if name and self.holding_whole(large.grouping.codes).mean() > 0.5:
                message = (
                    f"The levels of {large.grouping.unit} lie within single {self._units}, so "
                    "their errors, and those of means, take rows to be independent. The "
                    "coefficients' hold."
                )
                found.append(Finding("few_clusters", message))
        elif (few := self._effective() < _FEW_EFFECTIVE).any():
            message = (
                f"{listing(np.array(structure.mean.design.names)[few].tolist())} rest in effect on "
                f"fewer than {_FEW_EFFECTIVE} of the {self._units}, so their robust errors may be "
                "far too small, as may those of means that take them. The other coefficients' hold."
            )
            found.append(Finding("few_clusters", message))
        return tuple(found)
