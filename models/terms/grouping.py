"""Which group each row belongs to, and the columns whose effects vary by group."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import DataError, ModelError, listing
from triptych.models.data import tables
from triptych.models.formula.design import Encoder
from triptych.models.formula.expressions import Factor
from triptych.models.formula.syntax import Factors, GroupTerm, term_label
from triptych.models.numerics.arrays import Array
from triptych.models.terms.predictor import Lookup
from triptych.models.terms.series import Bridge, gaps_of, state_keys, state_labels


class Varying(NamedTuple):
    """A group term, and the arguments of the density that it moves."""

    term: GroupTerm
    names: dict[int, str]
    """By argument, what makes an effect's name of a column's, such as "sigma~{}"."""


@dataclass(frozen=True, eq=False)
class Grouping:
    """All the terms of one grouping factor. Codes past `levels` are groups not met in fitting."""

    unit: str
    levels: list[tables.Level]
    codes: Array
    names: tuple[str, ...]
    design: Array
    arguments: tuple[int, ...]
    """The argument of the density that each column acts on."""
    intercepts: tuple[bool, ...]
    correlated: tuple[slice, ...]
    """The runs of columns that share a covariance."""
    by: Factors = ()
    gaps: Array | None = None
    """For the fitted states of series: the steps since the one before, infinite for a first."""
    bridge: Bridge | None = None
    """For new rows of series: their states that are past `levels`."""

    @property
    def is_series(self) -> bool:
        return bool(self.by) and self.by[0].function == "ar1"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.names), len(self.levels)

    def take(self, rows: Any) -> Grouping:
        return replace(self, codes=self.codes[rows], design=self.design[:, rows])

    @property
    def new_groups(self) -> int:
        return max(int(self.codes.max(initial=0)) + 1 - len(self.levels), 0)

    def lookups(self, first: int, first_new: int = 0, new: int = 1) -> list[tuple[int, Lookup]]:
        """Z by argument, for fitted effects from the place `first`, and `new` groups' later."""
        count, found = len(self.levels), []
        for j, (column, argument) in enumerate(zip(self.design, self.arguments, strict=True)):
            fresh = first_new + j * new + (self.codes - count) % new
            places = np.where(self.codes < count, first + j * count + self.codes, fresh)
            found.append((argument, Lookup(places, column)))
        return found

    def within(self, other: Grouping) -> Array | None:
        """The other's group that holds each of these, if they are nested in it."""
        parents = np.zeros(len(self.levels), dtype=np.intp)
        parents[self.codes] = other.codes
        return parents if (parents[self.codes] == other.codes).all() else None


def _unit(encoder: Encoder, by: Factors) -> pd.Series:
    factors = []
    for expression in by:
        value = encoder.value(expression)
        series = value.values if isinstance(value, Factor) else pd.Series(value)
        factors.append(tables.as_factor(series.rename(expression.label)))
    if len(factors) == 1:
        return factors[0]
    codes, cells = pd.MultiIndex.from_arrays([f.cat.codes.to_numpy() for f in factors]).factorize(
        sort=True
    )
    parts = [f.cat.categories[cells.get_level_values(i)] for i, f in enumerate(factors)]
    labels = [
        ":".join(str(v).replace(":", r"\:") for v in cell) for cell in zip(*parts, strict=True)
    ]
    return pd.Series(pd.Categorical.from_codes(codes, labels), name=term_label(by))


def _series(terms: Sequence[Varying], encoder: Encoder, by: Factors, read: bool) -> list[Grouping]:
    """One for each argument of the density that has this `ar1`."""
    label, rows = term_label(by), len(encoder.frame)
    keys, columns = state_keys(encoder, by[0]) if read else (None, [])
    levels: list[Any] = encoder.coding.levels.get(label, [])
    codes, gaps, bridge = len(levels) + np.arange(rows), None, None
    if keys is not None and encoder.learning:
        fitted, examples, codes = np.unique(keys, return_index=True, return_inverse=True)
        encoder.coding.levels[label], gaps = fitted.tolist(), gaps_of(fitted)
        levels = state_labels([own.iloc[examples] for own in columns])
    elif keys is not None:
        codes = np.searchsorted(fitted := np.array(levels), keys).clip(max=len(levels) - 1)
        if (new := fitted[codes] != keys).any():
            distinct, own = np.unique(keys[new], return_inverse=True)
            codes[new], bridge = len(levels) + own, Bridge.to(fitted, distinct)
    return [
        Grouping(
            name, levels, codes, (name,), np.ones((1, rows)), (a,), (False,), (), by, gaps, bridge
        )
        for own in terms
        if own.term.by == by
        for a, name in ((a, pattern.replace("{}", label, 1)) for a, pattern in own.names.items())
    ]


def groupings(
    terms: Sequence[Varying], encoder: Encoder, unread: Collection[Factors] = ()
) -> list[Grouping]:
    """In those that are `unread`, each row is a new group."""
    found = []
    for by in dict.fromkeys(own.term.by for own in terms):
        if by[0].function == "ar1":
            found += _series(terms, encoder, by, by not in unread)
            continue
        unit = term_label(by)
        codes = None if by in unread else encoder.group_codes(unit, _unit(encoder, by))
        levels = encoder.coding.levels[f"| {unit}"]
        columns: list[tuple[str, int, bool]] = []
        matrices, correlated = [], []
        for term, patterns in (own for own in terms if own.term.by == by):
            design, start = encoder.design(term.terms), len(columns)
            for argument, pattern in patterns.items():
                before, _, after = pattern.partition("{}")
                columns += [
                    (before + name + after, argument, not factors)
                    for name, factors in zip(design.names, design.terms, strict=True)
                ]
                matrices.append(design.matrix)
            width = max(len(columns) - start, 1) if term.correlated else 1
            correlated += [slice(j, j + width) for j in range(start, len(columns), width)]
        if not columns:
            raise DataError(f"Nothing varies by {unit!r}: its term has no column in these rows.")
        names, arguments, intercepts = zip(*columns, strict=True)
        if len(set(names)) < len(names):
            twice = listing({name for name in names if names.count(name) > 1})
            raise ModelError(
                f"{twice} varies by {unit!r} twice. A group term has an intercept unless it is "
                f"written (0 + x | {unit})."
            )
        limits.at_most(len(names), limits.EFFECTS_PER_GROUP, f"Effects by {unit!r}", "Use fewer.")
        codes = len(levels) + np.arange(len(encoder.frame)) if codes is None else codes
        found.append(
            Grouping(
                unit,
                levels,
                codes,
                names,
                np.vstack(matrices),
                arguments,
                intercepts,
                (*correlated,),
                by,
            )
        )
    return found


def in_order(found: Sequence[Grouping]) -> list[Grouping]:
    """For elimination: nested ones from the inside out, and otherwise the largest first."""
    ordered = sorted(found, key=lambda grouping: -len(grouping.levels))
    if all(inner.within(outer) is not None for inner, outer in pairwise(ordered)):
        return ordered
    return sorted(found, key=lambda grouping: -math.prod(grouping.shape))


def refuse_twins(found: Sequence[Grouping]) -> None:
    """The data give only the sum of two variances of the same effect in the same groups."""
    for a, b in combinations(found, 2):
        shared = set(a.names) & set(b.names)
        if shared and a.within(b) is not None and b.within(a) is not None:
            raise DataError(
                f"{a.unit!r} and {b.unit!r} split the rows into the same {len(a.levels):,} groups, "
                f"so the data cannot tell their effects on {listing(sorted(shared))} apart. "
                "Keep one of the two terms."
            )
