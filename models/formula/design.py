"""Design matrices, and the coding that makes the same row give the same columns every time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from triptych import limits
from triptych.errors import DataError, Finding, ModelError, listing
from triptych.models.data import spellings, tables
from triptych.models.formula.expressions import Expression, Factor
from triptych.models.formula.products import Features, Weights, fill, weights_of
from triptych.models.formula.syntax import Factors, term_label
from triptych.models.numerics.arrays import Array


@dataclass
class Coding:
    """What the training rows taught: each factor's levels, and each transform's constants."""

    levels: dict[str, list[Any]] = field(default_factory=dict)
    transforms: dict[str, dict[str, Any]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {str(key): plain(item) for key, item in value.items()}
            return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

        return {"levels": deepcopy(self.levels), "transforms": plain(self.transforms)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Coding:
        def restore(key: str, value: Any) -> Any:
            if isinstance(value, dict):  # poly's constants, by degree
                return {int(degree): item for degree, item in value.items()}
            return np.array(value) if key == "constraints" and isinstance(value, list) else value

        transforms = {
            call: {key: restore(key, value) for key, value in state.items()}
            for call, state in stored["transforms"].items()
        }
        return cls(deepcopy(stored["levels"]), transforms)


@dataclass(frozen=True, eq=False)
class Design:
    """A design matrix with a row for each coefficient, and each coefficient's name and term."""

    matrix: Any
    names: tuple[str, ...]
    terms: tuple[Factors, ...]


def check_levels(label: str, column: str, count: int) -> None:
    """Refuse a factor that is past the limit for one that has a column for each level."""
    remedy = (
        "If it identifies rows, leave it out. One factor of the outcome's formula may have up to "
        f"{limits.ABSORBED_LEVELS:,}, as a term of its own, C({column}), that is in no interaction."
    )
    limits.at_most(count, limits.LEVELS, f"Levels of the factor {label!r}", remedy)


def check_absorbed(label: str, count: int) -> None:
    remedy = "Merge its rare levels, or fit parts of the data."
    limits.at_most(count, limits.ABSORBED_LEVELS, f"Levels of the factor {label!r}", remedy)


def refuse_identifier(label: str, count: int, rows: int) -> None:
    if count == rows > 100:
        raise DataError(
            f"The factor {label!r} has a level for each of {count:,} rows, so it only identifies "
            "them. Leave it out."
        )


class Encoder:
    """Turns one table into numbers.

    While `learning`, it adds what it meets to the coding and refuses what it cannot compute.
    Otherwise it leaves the coding alone, and marks such rows as not `usable`.
    """

    def __init__(
        self, frame: pd.DataFrame, coding: Coding, learning: bool, weights: Array | None = None
    ) -> None:
        self.frame, self.coding, self.learning = frame, coding, learning
        self.usable = np.ones(len(frame), dtype=bool)
        self.findings: list[Finding] = []
        self._weights, self._first = weights, learning and coding == Coding()

    def value(self, expression: Expression) -> Any:
        weights = self._weights
        if self.learning and weights is not None and expression.learns:
            repeats = np.ceil(weights * min(1, 1e7 / weights.sum())).astype(int)
            repeated = self.frame[list(expression.columns)].iloc[
                np.arange(len(weights)).repeat(repeats)
            ]
            expression.evaluate(repeated, self.coding.transforms)
        return expression.evaluate(self.frame, self.coding.transforms)

    def numbers(self, expression: Expression) -> Array:
        """An expression that must give one number a row."""
        value = self.value(expression)
        if isinstance(value, Factor):
            value = tables.read_numbers(value.values)
        if isinstance(value, Mapping) or np.shape(value) != (len(self.frame),):
            raise DataError(f"{expression.label} must give one number for each row.")
        return self._finite(expression, np.asarray(value, dtype=float))

    def _finite(self, expression: Expression, value: Array) -> Array:
        if expression.is_column:
            return value
        bad = ~np.isfinite(np.asarray(value)).reshape(len(self.frame), -1).all(axis=1)
        source = self.frame[next(iter(expression.columns))]
        self.set_aside(
            bad,
            source,
            f"{expression.label} is not a finite number there",
            f"{expression.label} is not finite in {bad.sum():,} rows, which get NaN.",
        )
        return value

    def codes(self, label: str, factor: Factor) -> Array:
        """Each row's place among the factor's levels."""
        if self.learning:
            known = self.coding.levels.setdefault(label, [])
            met = tables.levels_of(factor.values)
            if factor.levels is not None:
                stated = [tables.plain(level) for level in factor.levels]
                outside = tables.codes_of(factor.values, stated) < 0
                tables.refuse_rows(outside, factor.values, f"it is not a level of {label}")
                met = [stated[i] for i in np.sort(tables.positions(met, stated))]
            known += compress(met, (tables.positions(met, known) < 0).tolist())
            self.findings += spellings.similar_levels(str(factor.values.name), known)
            self.findings += spellings.missing_marks(str(factor.values.name), known)
        if label not in self.coding.levels:
            raise DataError(
                f"Column {factor.values.name!r} held numbers in fitting, and now holds text."
            )
        codes = tables.codes_of(factor.values, self.coding.levels[label])
        if (unseen := codes < 0).any():
            self.usable &= ~unseen
            new = tables.levels_of(factor.values[unseen])
            message = (
                f"Column {factor.values.name!r} has levels that the fit never saw: {listing(new)}. "
                f"The {unseen.sum():,} rows with them get NaN."
                + spellings.near_misses(new, self.coding.levels[label])
            )
            self.findings.append(Finding("unseen_level", message))
        return np.maximum(codes, 0)

    def set_aside(self, bad: Array, source: pd.Series, refusal: str, warning: str) -> None:
        """Rows that cannot be computed are an error while fitting, and get NaN afterwards."""
        if self.learning:
            tables.refuse_rows(bad, source, refusal)
        elif bad.any():
            self.usable &= ~bad
            self.findings.append(Finding("not_computable", warning))

    def group_codes(self, unit: str, factor: pd.Series) -> Array:
        """The same for groups, of which those that the fit never met come after the others."""
        if self.learning:
            self.codes(f"| {unit}", Factor(factor))
        levels = self.coding.levels[f"| {unit}"]
        codes = tables.codes_of(factor, levels)
        if near := spellings.near_misses(tables.levels_of(factor[codes < 0]), levels):
            message = f"Some groups of {unit!r} are predicted as new ones.{near}"
            self.findings.append(Finding("similar_levels", message))
        codes[codes < 0] = len(levels) + pd.factorize(factor.cat.codes.to_numpy()[codes < 0])[0]
        return codes

    def _features(self, expression: Expression) -> Features:
        value = self.value(expression)
        if isinstance(value, Factor):
            codes = self.codes(expression.label, value)
            levels = self.coding.levels[expression.label]
            self._check_levels(expression.label, str(value.values.name), len(levels))
            return Features.of_levels(codes, levels, value.contrasts)
        if isinstance(value, list):
            raise DataError(f"{expression.label} is a list. Make each item a term of its own.")
        if type(value) is np.ndarray and value.dtype == bool and value.ndim == 1:
            return Features.of_flags(value)
        if not isinstance(value, Mapping) and np.ndim(value) < 2:
            value = np.asarray(value, dtype=float)
        features = Features.of_numbers(value)
        if not expression.is_column:
            self._finite(
                expression, value if type(value) is np.ndarray else np.transpose(features.columns)
            )
        return features

    def _check_levels(self, label: str, column: str, count: int) -> None:
        if not self.learning:
            return
        if self._weights is None:
            refuse_identifier(label, count, len(self.frame))
        check_levels(label, column, count)
        if count == 1:
            message = f"The factor {label!r} has one level only, so it can have no effect."
            self.findings.append(Finding("aliased", message))

    def design(self, terms: Sequence[Factors]) -> Design:
        factors = dict.fromkeys(factor for term in terms for factor in term)
        features = {factor.label: self._features(factor) for factor in factors}
        most = sum(math.prod(len(features[f.label].names) for f in term) for term in terms)
        most -= sum(len(term) == 1 and features[term[0].label].is_flag for term in terms)
        rows = len(self.frame)
        limits.at_most(most, limits.COLUMNS, "Columns of the design", "Use group terms: (1 | g).")
        limits.at_most(most * rows, limits.DESIGN_CELLS, "Rows times columns", "Use fewer rows.")
        # Numbers that meet no other factor are their own coding, and so are flags beside an
        # intercept. That spares formulaic, which is slow with thousands of terms.
        meeting = {factor for term in terms if len(term) > 1 for factor in term}
        weights: Weights = {}
        for factor in (term[0] for term in terms if len(term) == 1 and term[0] not in meeting):
            if (own := features[factor.label]).is_number or (own.is_flag and () in terms):
                weights[factor,] = [factor.label], np.eye(len(own.names))[-1:]
            elif factor.function == "s":
                weights[factor,] = (
                    [f"{factor.label}[{j}]" for j in range(len(own.names))],
                    np.eye(len(own.names)),
                )
        rest = [term for term in terms if term not in weights]
        if self._first:
            _check_margins(rest, {f for f in factors if features[f.label].spans_intercept})
        weights |= weights_of(rest, features)
        named = [(name, term) for term in terms for name in weights[term][0]]
        matrix, first = np.empty((len(named), rows)), 0
        for term in (term for term in terms if weights[term][0]):
            names, values = weights[term]
            fill(matrix[first : first + len(names)], values, [features[f.label] for f in term])
            first += len(names)
        return Design(matrix, tuple(name for name, _ in named), tuple(term for _, term in named))

    def sparse_design(self, terms: Sequence[Factors]) -> Design:
        """Beside an intercept, which is left out. A factor that meets no other is never dense."""
        meeting = {factor for term in terms if len(term) > 1 for factor in term}
        blocks: dict[Factors, tuple[Any, list[str]]] = {}
        for term in (term for term in terms if len(term) == 1 and term[0] not in meeting):
            if isinstance(value := self.value(term[0]), Factor):
                codes, levels = self.codes(term[0].label, value), self.coding.levels[term[0].label]
                self._check_levels(term[0].label, str(value.values.name), len(levels))
                each = {term[0].label: Features.of_levels(codes, levels, value.contrasts)}
                names, by_level = weights_of([(), term], each)[term]
                blocks[term] = sparse.csr_array(by_level.T)[codes].T.tocsr(), names
        rest = self.design([(), *(term for term in terms if term and term not in blocks)])
        for held in set(rest.terms) - {()}:
            own = [j for j, other in enumerate(rest.terms) if other == held]
            blocks[held] = sparse.csr_array(rest.matrix[own]), [rest.names[j] for j in own]
        ordered = [(term, *blocks[term]) for term in terms if term and term in blocks]
        return Design(
            sparse.vstack(
                [sparse.csr_array((0, len(self.frame))), *(x for _, x, _ in ordered)], "csr"
            ),
            tuple(name for _, _, names in ordered for name in names),
            tuple(term for term, _, names in ordered for _ in names),
        )


def _check_margins(terms: list[Factors], factors: set[Expression]) -> None:
    """Refuse the likes of x:z + x:g, where R takes x for present and drops a level's slope."""
    for place, term in enumerate(terms):
        for factor in factors.intersection(term) if len(term) > 1 else ():
            margin = tuple(f for f in term if f != factor)
            holders = [other for other in terms[:place] if set(margin) <= set(other)]
            if holders and not any(set(other) - set(margin) <= factors for other in holders):
                raise ModelError(
                    f"{term_label(term)} is ambiguous after {term_label(holders[0])}: R would "
                    f"leave out the first level of {factor.label}, and other programs keep it. "
                    f"Add the term {term_label(margin)}."
                )
