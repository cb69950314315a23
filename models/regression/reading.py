"""Which columns a regression reads, and its outcome as numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import DataError, listing
from triptych.models import spellings, tables
from triptych.models.arrays import Array
from triptych.models.families.family import Family
from triptych.models.formula.design import Encoder, check_levels
from triptych.models.formula.expressions import Factor
from triptych.models.formula.syntax import Formula
from triptych.models.outcomes import binary_levels, check_events, check_trials

CLASSES = "~"
"""The key of the outcome's levels in a coding; no factor can have it as its label."""

SEEN = "triptych.columns"
"""The key, in a clean frame's `attrs`, of the removed columns that the user's table had.

Folds and updates hold only the columns in use, so these must not be asked of them.
"""


@dataclass(frozen=True)
class Recipe:
    """A formula and a family, with the columns of trials or events and of weights."""

    formula: Formula
    family: Family
    size: str | None
    weights: str | None

    def read(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The columns used in fitting, each in the type that it plainly has."""
        outcome = self.formula.outcome
        if outcome.is_column and outcome.label in self.formula.predictors:
            raise DataError(f"The outcome {outcome.label!r} cannot be its own predictor.")
        for name in self.formula.named:
            if name not in frame.attrs.get(SEEN, ()) and name not in frame:
                tables.column(frame, name)
        columns = {}
        for name, forced in {**outcome.columns, **self.formula.predictors}.items():
            values = tables.column(frame, name)
            self._refuse_identifier(name, values)
            numeric = pd.api.types.is_numeric_dtype(values)
            columns[name] = (
                tables.as_factor(values) if forced and not numeric else tables.read(values)
            )
            if forced and values.dtype.kind in "iu" and (values.abs() > 2**53).any():
                columns[name] = tables.as_factor(values)  # as floats, such IDs would merge
            binary = self.family.reads == "binary" and name in outcome.columns  # last is success
            if tables.is_factor(columns[name]) and not tables.is_factor(values) and not binary:
                columns[name] = spellings.marks_last(columns[name])
        for name in filter(None, (self.size, self.weights)):
            columns[name] = tables.read_numbers(tables.column(frame, name))
        if self.weights:
            weights = columns[self.weights]
            tables.refuse_rows(weights.to_numpy() < 0, weights, "weights cannot be negative")
        clean = pd.DataFrame(columns, copy=False)
        clean.attrs[SEEN] = tuple(name for name in self.formula.named if name not in columns)
        return clean

    def _refuse_identifier(self, name: str, values: pd.Series) -> None:
        """A look at the first rows spares sorting a million levels before refusing them."""
        if values.dtype.kind in "iuf" and not self.formula.predictors.get(name):
            return
        uses = [f for term in self.formula.terms for f in term if name in f.columns]
        forced, head = any(f.columns[name] for f in uses), values.iloc[: 5 * limits.LEVELS]
        text = any(f.is_column for f in uses) and not pd.api.types.is_numeric_dtype(values)
        if (
            (forced or text)
            and head.astype(str).nunique() > limits.LEVELS
            and (forced or tables.is_factor(tables.read(head)))
        ):
            check_levels(name, name, values.nunique())

    def sizes(self, frame: pd.DataFrame) -> Array:
        if self.size is None or self.size not in frame:
            return np.ones(len(frame))
        (check_trials if self.family.size_from == "trials" else check_events)(frame[self.size])
        return np.asarray(frame[self.size], dtype=float)

    def outcomes(self, encoder: Encoder, size: Array) -> Array:
        """The outcome as numbers or class codes, refused where the family cannot have it."""
        outcome, reads = self.formula.outcome, self.family.reads
        value: Any = encoder.value(outcome) if reads != "numbers" else None
        if reads in ("ordered", "classes"):
            return self._classes(encoder, value)
        if isinstance(value, Factor):
            if encoder.learning and CLASSES not in encoder.coding.levels:
                stated = [tables.plain(level) for level in value.levels or ()]
                encoder.coding.levels[CLASSES] = (
                    stated if len(stated) == 2 else binary_levels(value.values)
                )
            levels = encoder.coding.levels.get(CLASSES) or binary_levels(value.values)
            if encoder.learning:
                encoder.findings += spellings.missing_marks(outcome.label, levels)
            codes = tables.codes_of(value.values, levels)
            tables.refuse_rows(
                codes < 0, value.values, f"the outcome's levels are {listing(levels)}"
            )
            return codes.astype(float)
        y = encoder.numbers(outcome)
        shown = pd.Series(y, encoder.frame.index, name=outcome.label, copy=False)
        for bad, reason in self.family.faults(y, size):
            tables.refuse_rows(bad & encoder.usable, shown, reason)
        return y

    def _classes(self, encoder: Encoder, value: Factor | Array) -> Array:
        label = self.formula.outcome.label
        if not isinstance(value, Factor):
            value = Factor(tables.as_factor(pd.Series(value, encoder.frame.index, name=label)))
        known = encoder.coding.levels.get(CLASSES)
        if self.family.reads == "ordered" and encoder.learning:
            text = any(isinstance(level, str) for level in value.values.cat.categories)
            if known is not None:
                new = tables.codes_of(value.values, known) < 0
                tables.refuse_rows(
                    new, value.values, "the fit has no such class; fit all rows anew"
                )
            elif text and not value.values.cat.ordered and value.levels is None:
                raise DataError(
                    f"The ordinal outcome {label!r} has no order: "
                    f"{listing(tables.levels_of(value.values))}. "
                    "Give it one with pd.Categorical(values, [lowest, ..., highest], ordered=True)."
                )
        codes = encoder.codes(CLASSES, value)
        count = len(encoder.coding.levels[CLASSES])
        limits.at_most(count, limits.CLASSES, f"Classes of {label!r}", "Merge some of them.")
        if count < 2:
            raise DataError(
                f"The outcome {label!r} has one class only, so there is nothing to fit."
            )
        return codes.astype(float)

    def log_jacobian(self, frame: pd.DataFrame) -> Array | float | None:
        """log |d outcome / d column| by row, for a smooth and monotone function of one column.

        Counts and censored rows have probabilities, not densities, and so take none.
        """
        outcome = self.formula.outcome
        if outcome.is_column or outcome.function == "C":
            return 0.0
        values = frame[next(iter(outcome.columns))]
        slope = None if tables.is_factor(values) else outcome.slope(values.to_numpy(float))
        censored = (self.sizes(frame) == 0) & (self.family.size_from == "event")
        if slope is None or (slope[censored] < 0).any():  # that would censor on the other side
            return None
        return np.where(censored | self.family.discrete, 0.0, np.log(np.abs(slope)))
