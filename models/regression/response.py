"""A regression's outcome: its values, trials, events and weights, and how it is described."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import DataError, listing
from triptych.models.data import spellings, tables
from triptych.models.data.outcomes import binary_levels, check_events, check_trials, success_of
from triptych.models.formula.design import Encoder
from triptych.models.formula.expressions import Factor
from triptych.models.formula.syntax import RightSide
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.problem import Outcome
from triptych.models.regression.reading import Recipe

CLASSES = "~"
"""The key of the outcome's levels in a coding; no factor can have it as its label."""


@dataclass(frozen=True, eq=False)
class Response:
    """`y` holds numbers or class codes, and `size` is as a `Family` takes it.

    `weights` are the frequencies, shared out by any sampling weights without changing their sum.
    """

    y: Array
    size: Array
    weights: Array

    @classmethod
    def read(cls, recipe: Recipe, encoder: Encoder, scored: bool = True) -> Response:
        """Rows that are not `scored` have no outcome, and their `y` means nothing."""
        frame, size = encoder.frame, _sizes(recipe, encoder.frame)
        weights = tables.numbers_or_ones(frame, recipe.weights)
        if recipe.sampling_weights in frame:
            shares = weights * frame[recipe.sampling_weights].to_numpy()
            weights = shares * (weights.sum() / shares.sum())
        if recipe.precision in frame:
            precisions = frame[recipe.precision]
            reason = "a precision must be above zero"
            tables.refuse_rows(precisions.to_numpy() <= 0, precisions, reason)
            size = (2 * size - 1) * precisions.to_numpy()
        return cls(_outcomes(recipe, encoder, size) if scored else size, size, weights)

    def take(self, rows: Any, weights: Array | None = None) -> Response:
        return Response(
            self.y[rows], self.size[rows], self.weights[rows] if weights is None else weights
        )

    def describe(self, recipe: Recipe, frame: pd.DataFrame, levels: list[tables.Level]) -> Outcome:
        outcome, family, notes = recipe.formula.outcome, recipe.family, []
        values, y = frame[next(iter(outcome.columns))], self.y
        if family.has_classes:
            y = np.array(levels, dtype=object)[y.astype(int)]
            notes += [f"Coefficients compare each class with {levels[0]!r}."] * (
                family.reads == "classes"
            )
        elif family.reads == "binary":
            success = levels[1] if levels else True if values.dtype == "boolean" else 1
            notes.append(f"The success is {outcome.label} = {success!r}.")
        elif not outcome.is_column:
            notes.append(f"Predictions and scores are of {outcome.label}.")
            if len(outcome.columns) == 1 and not tables.is_factor(values):
                y = values.to_numpy(float)  # so that a transform is still of the same rows
        for own in (own for own in family.auxiliaries if own.name in recipe.formula.others):
            notes.append(f"The coefficients named {own.name}~ are of {own.link_name}({own.name}).")
        if recipe.weights:
            advice = (
                " If a weight says how exact its row is, as for an average of that many, use "
                "precision= instead."
            )
            notes.append(
                f"Each of the {len(frame):,} rows counts as {recipe.weights} repeated rows."
                + advice * (not family.discrete and any(own.power for own in family.auxiliaries))
            )
        if recipe.precision:
            name = next(own.name for own in family.auxiliaries if own.power)
            notes.append(
                f"Variances are divided by {recipe.precision}; {name} holds where that is 1."
            )
        frequencies = tables.numbers_or_ones(frame, recipe.weights)
        return Outcome(
            outcome.label,
            (*outcome.columns, *filter(None, [recipe.size])),
            family.discrete,
            tables.fingerprint(y, _sizes(recipe, frame), frequencies),
            _log_jacobian(recipe, frame),
            success_of(levels if family.reads == "binary" else []),
            recipe.weights,
            recipe.event,
            _in_words(recipe),
            tuple(notes),
            sampling_weights=recipe.sampling_weights,
            cluster=recipe.cluster,
        )


def _in_words(recipe: Recipe) -> str:
    formula, family = recipe.formula, recipe.family
    groups = ", ".join(sorted({*formula.groupings}))

    def listed(side: RightSide) -> str:
        names = (name for term in side.products for factor in term for name in factor.columns)
        return ", ".join(dict.fromkeys(names)) or "a constant"

    sentences = [
        f"A regression of {formula.outcome.label} on {listed(formula.mean)}, with the "
        f"{recipe.family_name.replace('_', ' ')} family and the {family.link_name} link.",
        *(f"Its {name} is modelled on {listed(side)}." for name, side in formula.others.items()),
        f"Effects vary by {groups}, and the groups inform each other." * bool(groups),
        f"Each row's number of trials is in {recipe.trials}." * bool(recipe.trials),
        f"Where {recipe.event} is 0, the event had not yet happened when observation ended."
        * bool(recipe.event),
        f"Rows stand for a population in proportion to {recipe.sampling_weights}."
        * bool(recipe.sampling_weights),
    ]
    return " ".join(filter(None, sentences))


def _sizes(recipe: Recipe, frame: pd.DataFrame) -> Array:
    if recipe.size is None or recipe.size not in frame:
        return np.ones(len(frame))
    (check_trials if recipe.trials else check_events)(frame[recipe.size])
    return np.asarray(frame[recipe.size], dtype=float)


def _outcomes(recipe: Recipe, encoder: Encoder, size: Array) -> Array:
    """The outcome as numbers or class codes, refused where the family cannot have it."""
    outcome, reads = recipe.formula.outcome, recipe.family.reads
    value: Any = encoder.value(outcome) if reads != "numbers" else None
    if recipe.family.has_classes:
        return _classes(recipe, encoder, value)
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
        tables.refuse_rows(codes < 0, value.values, f"the outcome's levels are {listing(levels)}")
        return codes.astype(float)
    y = encoder.numbers(outcome)
    shown = pd.Series(y, encoder.frame.index, name=outcome.label, copy=False)
    for bad, reason in recipe.family.faults(y, size):
        tables.refuse_rows(bad & encoder.usable, shown, reason)
    return y


def _classes(recipe: Recipe, encoder: Encoder, value: Factor | Array) -> Array:
    label = recipe.formula.outcome.label
    if not isinstance(value, Factor):
        value = Factor(tables.as_factor(pd.Series(value, encoder.frame.index, name=label)))
    known = encoder.coding.levels.get(CLASSES)
    if recipe.family.reads == "ordered" and encoder.learning:
        text = any(isinstance(level, str) for level in value.values.cat.categories)
        if known is not None:
            new = tables.codes_of(value.values, known) < 0
            tables.refuse_rows(new, value.values, "the fit has no such class; fit all rows anew")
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
        raise DataError(f"The outcome {label!r} has one class only, so there is nothing to fit.")
    return codes.astype(float)


def _log_jacobian(recipe: Recipe, frame: pd.DataFrame) -> Array | float | None:
    """log |d outcome / d column| by row, for a smooth and monotone function of one column.

    Counts and censored rows have probabilities, not densities, and so take none.
    """
    outcome = recipe.formula.outcome
    if outcome.is_column or outcome.function == "C":
        return 0.0
    values = frame[next(iter(outcome.columns))]
    slope = None if tables.is_factor(values) else outcome.slope(values.to_numpy(float))
    censored = recipe.family.censored(_sizes(recipe, frame))
    if slope is None or (slope[censored] < 0).any():  # that would censor on the other side
        return None
    return np.where(censored | recipe.family.discrete, 0.0, np.log(np.abs(slope)))
