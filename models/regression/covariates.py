"""A regression's columns set to other values: the rows behind its effects and its pictures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from triptych.errors import DataError, ModelError
from triptych.models.data import tables
from triptych.models.formula.design import Encoder
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Averaging, Covariates, Grid, Population, Scatter
from triptych.models.protocol.rows import Groups
from triptych.models.regression.response import CLASSES
from triptych.models.regression.rows import RegressionRows
from triptych.models.regression.structure import Structure
from triptych.models.terms.predictor import Linear, Predictor
from triptych.runtime import slices

_CELLS = 500_000  # of the design that is encoded at once, for some of a factor's levels
_FEW_LEVELS = 3


class RegressionCovariates(Covariates):
    def __init__(self, structure: Structure) -> None:
        self._structure, data, recipe = structure, structure.data, structure.recipe
        forced = recipe.formula.predictors
        numeric = {name: data[name].dtype.kind in "fM" and not forced[name] for name in forced}
        sizes = recipe.trials, recipe.precision if structure.family.in_mean else None
        units = dict.fromkeys(filter(None, sizes), 1)
        super().__init__(
            data, structure.response.weights, numeric, self._rows, units, recipe.formula.times
        )

    def _rows(
        self, new: pd.DataFrame, scored: bool = False, groups: Groups = None, whole: bool = False
    ) -> RegressionRows:
        return RegressionRows(self._structure, new, scored, groups, whole)

    def read(self, frame: pd.DataFrame, names: Sequence[str]) -> dict[str, pd.Series]:
        return dict(self._structure.recipe.conform(frame, self.table, names).items())

    def levels(self, column: str) -> list[Any]:
        structure = self._structure
        levels = tables.levels_of(tables.as_factor(self.table[column]))
        coded = [x for key, x in structure.coding.levels.items() if key != CLASSES]
        return next((known for known in coded if set(known) == set(levels)), levels)

    def check_effect(self, column: str, groups: Groups, between: bool) -> None:
        formula = self._structure.recipe.formula
        if column in formula.labels and groups != "fitted":
            raise ModelError(
                f"{column!r} is only the time of a series. Contrast fitted times with "
                'groups="fitted", and others with simulate(of="mean").'
                if column in formula.times
                else f"{column!r} only names groups, which do not differ in a population. See "
                '`group_effects()`, or contrast the fitted groups with groups="fitted".'
            )
        if between:
            return
        if (levels := self._structure.absorbed) and column in levels.expression.columns:
            raise ModelError(
                f"{column!r} has {len(levels.sizes):,} levels, too many to contrast one by one. "
                "Their coefficients are in `group_effects()`, and between= contrasts two."
            )
        factors = (f for side in formula.sides for term in side.products for f in term)
        for factor in (
            f for f in factors if f.jumps and column in f.columns and self.numeric[column]
        ):
            raise ModelError(
                f"{factor.label} jumps, so {column!r} has no slope to average. Contrast two values "
                "with between=(a, b)."
            )

    def whom(self, groups: Groups, named: Sequence[str]) -> tuple[Groups, list[str]]:
        """By default the population, except in a grouping that the answer is by or at."""
        labels = self._structure.recipe.formula.labels
        if groups is None and not (labels | self._structure.recipe.formula.times).isdisjoint(named):
            return None, sorted(labels.difference(named))
        return groups or "population", [] if groups == "fitted" else sorted(labels)

    def _averaging(self, population: Population, groups: Groups) -> Averaging:
        return Averaging(self._rows(population.table, False, groups, whole=True), population)

    def averaging(self, population: Population, groups: Groups) -> Averaging:
        """Rows that are alike are encoded only once."""
        return self._averaging(population.merged([*self.numeric, *self.units]), groups)

    def at_values(
        self,
        population: Population,
        groups: Groups,
        column: str,
        values: Sequence[Any],
        differences: bool,
    ) -> Iterator[Averaging]:
        structure = self._structure
        products = (term for side in structure.recipe.formula.sides for term in side.products)
        reads = [{name for factor in term for name in factor.columns} for term in products]
        partners = sorted({name for own in reads if column in own for name in own} - {column})
        # Under the identity link, the other columns cancel out of a difference.
        additive = differences and structure.family.link_name == "identity"
        population = population.with_value(column, values[0])
        population = population.merged(partners if additive else [*self.numeric, *self.units])
        varying = [f for own, _ in structure.varying for term in own.terms for f in term]
        varying += [f for own, _ in structure.varying for f in own.by if groups in (None, "fitted")]
        changes_Z = any(column in factor.columns for factor in varying)
        yield (low := self._averaging(population, groups))
        if changes_Z or len(values) <= _FEW_LEVELS or not low.rows.usable.all():
            yield from (
                self._averaging(population.with_value(column, x), groups) for x in values[1:]
            )
        else:
            assert isinstance(low.rows, RegressionRows)
            rows = self._shifted(low.rows, population.table, groups, column, values, partners)
            yield from (Averaging(own, population) for own in rows)

    def nudged(self, population: Population, groups: Groups, column: str) -> list[Averaging]:
        ends = super().nudged(population, groups, column)
        if not np.array_equal(ends[0].rows.usable, ends[1].rows.usable):
            raise DataError(
                f"The model has no slope where {column!r} is at the edge of what its transforms "
                "take, as zero is for a root. Contrast two values with between=(a, b)."
            )
        return ends

    def _shifted(
        self,
        low: RegressionRows,
        frame: pd.DataFrame,
        groups: Groups,
        column: str,
        levels: Sequence[Any],
        partners: list[str],
    ) -> Iterator[RegressionRows]:
        """The rows at each later level, from those at the first.

        A level adds a change in η, which depends on the columns that share a term with this one. So
        it is found on one row for each of their combinations, or on fewer still.
        """
        (first, *others), dtype = levels, self.table[column].dtype

        def at(rows: pd.DataFrame, chosen: list[tables.Level]) -> list[Predictor]:
            values = pd.array(np.repeat(np.array(chosen, dtype=object), len(rows)), dtype)
            repeated = rows.iloc[np.tile(np.arange(len(rows)), len(chosen))]
            return self._rows(repeated.assign(**{column: values}), False, groups, True).predictors

        codes, examples = tables.distinct_rows(frame, [name for name in partners if name in frame])
        bases = [p.without_zeros() if isinstance(p, Linear) else p for p in low.predictors]
        few, mixing = self._spanning(column, frame.iloc[examples])
        size, before = len(few), at(few, [first])

        def moved(base: Predictor, old: Predictor, new: Predictor, rows: slice) -> Predictor:
            if not (
                isinstance(base, Linear) and isinstance(old, Linear) and isinstance(new, Linear)
            ):
                return base
            change = new.take(rows).minus(old)
            if mixing is not None:
                offset = None if change.offset is None else change.offset @ mixing
                change = Linear(change.matrix @ mixing, change.places, offset)
            return base.plus(change.take(codes))

        for part in slices(len(others), _CELLS / (size * len(self._structure.parameters) + 1)):
            after = at(few, others[part])
            for rows in slices(len(others[part]) * size, size):
                yield low.under(
                    [moved(*own, rows) for own in zip(bases, before, after, strict=True)]
                )

    def _spanning(self, column: str, frame: pd.DataFrame) -> tuple[pd.DataFrame, Array | None]:
        """A few rows of which every row's change in η is a mixture, and the mixtures by row.

        A plain interaction's change is linear in the columns that the factor multiplies.
        """
        sides = self._structure.recipe.formula.sides
        terms = [(side, term) for side in sides for term in (*side.terms, *zip(side.offsets))]
        encoder = Encoder(frame, self._structure.coding, False)
        features = [np.ones((1, len(frame)))]
        for side, term in terms:
            rest = tuple(factor for factor in term if column not in factor.columns)
            alone = all(len(factor.columns) == 1 for factor in term if factor not in rest)
            if rest != term and not (alone and term in side.terms):
                return frame, None
            if rest not in (term, ()):
                features.append(encoder.design([rest]).matrix)
        stacked = np.vstack(features)
        basis = linalg.orth(
            (stacked / (np.linalg.norm(stacked, axis=1, keepdims=True) + 1e-300)).T
        ).T
        chosen = linalg.qr(basis, mode="r", pivoting=True)[1][: len(basis)]
        return frame.iloc[chosen], np.linalg.solve(basis[:, chosen], basis)

    def grid(self, new: pd.DataFrame, columns: Sequence[str], groups: Groups) -> Grid:
        """By default of the population, unless the picture is of the groups themselves."""
        recipe, held, trials = self._structure.recipe, dict[str, Any](), None
        if recipe.trials:
            held[recipe.trials] = trials = max(float(new[recipe.trials].iloc[0]), 1.0)
            new = new.assign(**held)
        if recipe.precision:
            held[recipe.precision] = new[recipe.precision].iloc[0].item()
        of_groups = not (recipe.formula.labels | recipe.formula.times).isdisjoint(columns)
        spread = any(own.groups for own in recipe.formula.others.values())
        if groups is None and spread and recipe.family.explosive_mean:  # a population has no mean
            groups = None if of_groups else "typical"
        others = sorted(recipe.formula.labels - {*columns}) if groups != "fitted" else []
        held |= dict.fromkeys(
            others, "a typical group" if groups == "typical" else "the population"
        )
        if groups is None and not of_groups:
            groups = "population"
        return Grid(self._rows(new.drop(columns=others), False, groups), held, trials)

    def scatter(self, chosen: Array, new: pd.DataFrame) -> Scatter:
        structure, family = self._structure, self._structure.family
        response, offset, rescaled = structure.response.take(chosen), structure.mean.offset, False
        y = response.y[None]
        if family.has_classes:
            y = 1.0 * (np.arange(len(structure.levels))[:, None] == y)
        elif structure.recipe.trials:
            y = y / response.size
        elif offset is not None and family.link_name == "log" and family.size_from is None:
            encoder = Encoder(new, structure.coding, learning=False)
            held = np.sum([encoder.numbers(own) for own in structure.mean.side.offsets], axis=0)
            if rescaled := not np.ptp(held):  # unless the exposure is what varies
                y = y * np.exp(held[0] - offset[chosen])
        return Scatter(y, family.censored(response.size), rescaled)
