"""New rows for a regression."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from triptych.errors import Finding
from triptych.models import tables
from triptych.models.arrays import Array, Random
from triptych.models.formula.design import Design, Encoder
from triptych.models.laws import Classes, Law
from triptych.models.protocol import Rows
from triptych.models.regression.reading import Recipe
from triptych.models.regression.row_density import by_row
from triptych.runtime import slices

if TYPE_CHECKING:
    from triptych.models.regression.problem import RegressionProblem


class RegressionRows(Rows):
    @staticmethod
    def encode(recipe: Recipe, encoder: Encoder) -> tuple[Design, Array | None]:
        """The design and the offset."""
        formula = recipe.formula
        ordered = recipe.family.reads == "ordered"
        design = encoder.design(((), *filter(None, formula.terms)) if ordered else formula.terms)
        if ordered:  # cutpoints stand in for the intercept
            design = Design(design.matrix[1:], design.names[1:], design.terms[1:])
        offsets = [encoder.numbers(offset) for offset in formula.offsets]
        return design, np.sum(offsets, axis=0) if offsets else None

    @staticmethod
    def conform(
        problem: RegressionProblem, frame: pd.DataFrame, names: Iterable[str]
    ) -> pd.DataFrame:
        """Columns of new rows, in the types that they had in fitting."""
        columns = {}
        for name in names:
            values, fitted = tables.column(frame, name), problem.data[name]
            labels = problem.recipe.formula.predictors.get(name) and values.dtype.kind not in "iufb"
            if tables.is_factor(fitted) or labels:
                columns[name] = tables.as_factor(values)
                continue
            columns[name] = tables.read_numbers(values)
            if fitted.dtype == "boolean":
                flags = columns[name].isin([0, 1]) | columns[name].isna()
                tables.refuse_rows(~flags.to_numpy(), values, "the fit had True or False here")
                columns[name] = columns[name].astype("boolean")
        conformed = pd.DataFrame(columns, frame.index, copy=False)
        conformed.attrs = problem.data.attrs
        return conformed

    def __init__(self, problem: RegressionProblem, new: pd.DataFrame, scored: bool) -> None:
        recipe, self._family, self._problem = problem.recipe, problem.family, problem
        outcome, trials = recipe.formula.outcome, self._family.size_from == "trials"
        needed = [*recipe.formula.predictors, *(outcome.columns if scored else ())]
        findings = []
        if recipe.size and (scored or (trials and tables.has_column(new, recipe.size))):
            needed.append(recipe.size)
        elif trials:
            message = f"The new rows have no column {recipe.size!r}, so each is of one trial."
            findings.append(Finding("one_trial", message))
        table = tables.drop_missing(self.conform(problem, new, dict.fromkeys(needed)))
        self.index, self.usable, self.table = new.index, table.kept.copy(), new
        self.classes = self._family.reads in ("ordered", "classes")
        self.binary = self._family.reads == "binary"
        spread_known = problem.layout.fixed[list(problem.auxiliaries)].all()
        self.posterior_mean_exists = spread_known or not self._family.explosive_mean
        self.names = tuple(problem.levels) if self.classes else (outcome.label,)
        self.discrete = (self._family.discrete,) * len(self.names)
        if not self.usable.any():
            return
        encoder = Encoder(table.frame, problem.coding, learning=False)
        size = recipe.sizes(table.frame)
        y = recipe.outcomes(encoder, size) if scored else size
        design, offset = self.encode(recipe, encoder)
        self._encode_more(encoder)
        keep = slice(None) if encoder.usable.all() else encoder.usable
        self.usable[self.usable] = encoder.usable
        self.findings = (*findings, *dict.fromkeys(encoder.findings))
        self._design, self._y, self._size = design.matrix[:, keep], y[keep], size[keep]
        self._offset = None if offset is None else offset[keep]
        if recipe.weights and tables.has_column(new, recipe.weights):
            self.weights = tables.read_numbers(tables.column(new, recipe.weights)).to_numpy()[
                self.usable
            ]
        if scored and self.classes:
            self.observed = 1.0 * (np.arange(len(self.names))[:, None] == self._y)
        elif scored:
            censored = (self._size == 0) & (self._family.size_from == "event")
            self.observed = np.where(censored, np.nan, self._y)[None]

    def _encode_more(self, encoder: Encoder) -> None:
        """For what subclasses add to the linear predictor."""

    def _arguments(self, theta: Array, which: Array, y: Array | None = None) -> list[Array]:
        """The channels, each (rows, draws), and then the auxiliary parameters."""
        offset = None if self._offset is None else self._offset[which]
        channels = self._family.channels(
            self._design[:, which], offset, self._y[which] if y is None else y
        )
        arguments = [channel.matrix.T @ theta[:, channel.places].T for channel in channels]
        for argument, channel in zip(arguments, channels, strict=True):
            if channel.offset is not None:
                argument += channel.offset[:, None]
        return arguments + [theta[:, place] for place in self._problem.auxiliaries]

    def _log_density(self, theta: Array, which: Array, y: Array) -> Array:
        return by_row(self._family, y, self._size[which], self._arguments(theta, which, y), ())[0]

    def _law(self, arguments: list[Array], which: Array) -> Law:
        return self._family.law(arguments[0], self._size[which, None], *arguments[1:])

    def moved_by(self, direction: Array) -> Array:
        moved, width = np.zeros(len(self._y), dtype=bool), len(self._design)
        for k in range(self._family.predictors):
            own, shift = direction[k * width : (k + 1) * width], 0.0
            if self._family.reads == "ordered":
                shift = direction[width]
            moved |= np.abs(own @ self._design - shift) > 1e-8 * (
                np.abs(own) @ np.abs(self._design)
            )
        return moved

    def score(self, theta: Array, which: Array, k: int) -> Array:
        if self.classes:
            return self._log_density(theta, which, np.full(len(which), float(k)))
        return self._family.score(*self._arguments(theta, which))

    def mean(self, score: Array, which: Array, k: int) -> Array:
        return np.exp(score) if self.classes else self._family.mean(score, self._size[which, None])

    def log_density(self, theta: Array, which: Array) -> Array:
        return self._log_density(theta, which, self._y[which])

    def cdf(self, x: Array, theta: Array, which: Array, k: int) -> Array:
        return self._law(self._arguments(theta, which), which).cdf(x[:, None])

    def quantile(self, q: float, theta: Array, which: Array, k: int) -> Array:
        return self._law(self._arguments(theta, which), which).quantile(q)

    def sample(self, theta: Array, rng: Random) -> list[Array]:
        everyone = np.arange(self.usable.sum())
        draws = np.empty((len(everyone), len(theta)))
        for rows in slices(len(everyone), self.block / len(theta)):
            which, shape = everyone[rows], draws[rows].shape
            if self.classes:
                scores = np.array([self.score(theta, which, k) for k in range(len(self.names))])
                draws[rows] = Classes(np.exp(scores)).sample(shape, rng)
            else:
                draws[rows] = self._law(self._arguments(theta, which), which).sample(shape, rng)
        return [draws]
