"""Which group each row belongs to, and the columns whose effects vary by group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import Finding, ModelError, listing
from triptych.models.data import spellings, tables
from triptych.models.formula.design import Encoder
from triptych.models.formula.expressions import Factor
from triptych.models.formula.syntax import Factors, GroupTerm, term_label
from triptych.models.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class Grouping:
    """All the terms of one grouping factor. Codes past `levels` are groups not met in fitting."""

    unit: str
    levels: list[tables.Level]
    codes: Array
    names: tuple[str, ...]
    design: Array
    correlated: tuple[slice, ...]
    """The runs of columns that share a covariance."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.names), len(self.levels)

    def take(self, rows: Any) -> Grouping:
        return replace(self, codes=self.codes[rows], design=self.design[:, rows])

    @property
    def new_groups(self) -> int:
        return max(int(self.codes.max(initial=0)) + 1 - len(self.levels), 0)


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


def groupings(terms: Sequence[GroupTerm], encoder: Encoder) -> list[Grouping]:
    found = []
    for by in dict.fromkeys(term.by for term in terms):
        unit, factor = term_label(by), _unit(encoder, by)
        if encoder.learning:
            encoder.codes(f"| {unit}", Factor(factor))
        levels = encoder.coding.levels[f"| {unit}"]
        codes = tables.codes_of(factor, levels)
        if near := spellings.near_misses(tables.levels_of(factor[codes < 0]), levels):
            message = f"Some groups of {unit!r} are predicted as new ones.{near}"
            encoder.findings.append(Finding("similar_levels", message))
        codes[codes < 0] = len(levels) + pd.factorize(factor.cat.codes.to_numpy()[codes < 0])[0]
        names: list[str] = []
        matrices, correlated = [], []
        for term in (term for term in terms if term.by == by):
            design = encoder.design(term.terms)
            width = len(design.names) if term.correlated else 1
            ends = range(len(names), len(names) + len(design.names), max(width, 1))
            correlated += [slice(start, start + width) for start in ends]
            names += design.names
            matrices.append(design.matrix)
        if len(set(names)) < len(names):
            twice = listing({name for name in names if names.count(name) > 1})
            raise ModelError(
                f"{twice} varies by {unit!r} twice. A group term has an intercept unless it is "
                f"written (0 + x | {unit})."
            )
        limits.at_most(len(names), limits.EFFECTS_PER_GROUP, f"Effects by {unit!r}", "Use fewer.")
        found.append(
            Grouping(unit, levels, codes, tuple(names), np.vstack(matrices), tuple(correlated))
        )
    return found
