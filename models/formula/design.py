"""Design matrices, and the coding that makes the same row give the same columns every time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.materializers import FactorValues, PandasMaterializer
from formulaic.parser import types as algebra
from formulaic.transforms import C
from scipy import sparse

from triptych import limits
from triptych.errors import DataError, Finding, ModelError, listing
from triptych.models.data import spellings, tables
from triptych.models.formula.expressions import Expression, Factor
from triptych.models.formula.syntax import Factors, term_label
from triptych.models.numerics.arrays import Array

_SHIELD = "\N{ZERO WIDTH SPACE}"  # formulaic drops levels that start with two underscores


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
        if self.learning:
            tables.refuse_rows(bad, source, f"{expression.label} is not a finite number there")
        elif bad.any():
            self.usable &= ~bad
            message = f"{expression.label} is not finite in {bad.sum():,} rows, which get NaN."
            self.findings.append(Finding("not_computable", message))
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

    def _encodable(self, expression: Expression) -> tuple[Any, int]:
        """A factor's value in a form that formulaic encodes, and how many columns that takes."""
        value = self.value(expression)
        if isinstance(value, Factor):
            codes = self.codes(expression.label, value)
            levels = self.coding.levels[expression.label]
            self._check_levels(expression.label, str(value.values.name), len(levels))
            return _coded(codes, levels, value.contrasts), len(levels)
        if isinstance(value, Mapping):
            self._finite(expression, np.column_stack(list(value.values())))
            return value, len(value)
        if isinstance(value, list):
            raise DataError(f"{expression.label} is a list. Make each item a term of its own.")
        if np.ndim(value) == 2:
            return self._finite(expression, value), value.shape[1]
        if _is_flag(value):
            return value, 2
        return self._finite(expression, np.asarray(value, dtype=float)), 1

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
        values, widths = {}, {}
        for factor in dict.fromkeys(factor for term in terms for factor in term):
            values[factor.label], widths[factor] = self._encodable(factor)
        # Numbers that meet no other factor are their own encoding, which saves two copies.
        # So are flags, beside an intercept.
        meeting = {factor for term in terms if len(term) > 1 for factor in term}
        lone = [term[0] for term in terms if len(term) == 1 and term[0] not in meeting]
        columns: dict[Factors, Any] = {
            (factor,): {factor.label: values[factor.label]}
            for factor in lone
            if (type(values[factor.label]) is np.ndarray and widths[factor] == 1)
            or (_is_flag(values[factor.label]) and () in terms)
        }
        rest, rows = [term for term in terms if term not in columns], len(self.frame)
        most = len(columns) + sum(math.prod(widths[f] for f in term) for term in rest)
        limits.at_most(most, limits.COLUMNS, "Columns of the design", "Use group terms: (1 | g).")
        limits.at_most(most * rows, limits.DESIGN_CELLS, "Rows times columns", "Use fewer rows.")
        if self._first:
            _check_margins(rest, {f for f in widths if _spans_intercept(values[f.label])})
        columns |= _materialise(rest, values, rows) if any(rest) else {(): {"Intercept": 1.0}}
        named = [(name, term, x) for term in terms for name, x in columns[term].items()]
        matrix = np.empty((len(named), rows))
        for row, (_, _, x) in zip(matrix, named, strict=True):
            row[:] = np.ravel(x)
        names = tuple(name.replace(_SHIELD, "") for name, _, _ in named)
        return Design(matrix, names, tuple(term for _, term, _ in named))

    def sparse_design(self, terms: Sequence[Factors]) -> Design:
        """Beside an intercept, which is left out. A factor that meets no other is never dense."""
        meeting = {factor for term in terms if len(term) > 1 for factor in term}
        blocks: dict[Factors, tuple[Any, list[str]]] = {}
        for term in (term for term in terms if len(term) == 1 and term[0] not in meeting):
            if isinstance(value := self.value(term[0]), Factor):
                codes, levels = self.codes(term[0].label, value), self.coding.levels[term[0].label]
                self._check_levels(term[0].label, str(value.values.name), len(levels))
                each = {term[0].label: _coded(np.arange(len(levels)), levels, value.contrasts)}
                columns = _materialise([(), term], each, len(levels))[term]
                by_level = sparse.csr_array(np.reshape([*columns.values()], (-1, len(levels))).T)
                blocks[term] = by_level[codes].T.tocsr(), [n.replace(_SHIELD, "") for n in columns]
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


def _coded(codes: Array, levels: list[Any], contrasts: Any) -> Any:
    shown = [_SHIELD + v if str(v).startswith("__") else v for v in levels]
    series = pd.Series(pd.Categorical.from_codes(codes, pd.Index(shown, dtype=object)))
    return C(series, contrasts, levels=shown)


def _is_flag(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == bool


def _spans_intercept(value: Any) -> bool:
    """Whether its columns sum to one, as the indicators of a factor's levels do."""
    metadata = getattr(value, "__formulaic_metadata__", None)
    return metadata.spans_intercept if metadata else _is_flag(value)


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


def _flag_as_factor(value: Any) -> Any:
    """True and False are two levels. Where one column codes them, it has the flag's own name."""
    if not _is_flag(value):
        return value
    return FactorValues(
        {"False": 1.0 - value, "True": 1.0 * value},
        kind="numerical",
        spans_intercept=True,
        drop_field="False",
        format_reduced="{name}",
    )


def _materialise(terms: list[Factors], values: dict[str, Any], rows: int) -> dict[Factors, Any]:
    values = {f.label: _flag_as_factor(values[f.label]) for f in {f for t in terms for f in t}}
    one = [algebra.Factor("1", eval_method="literal")]
    formula = formulaic.SimpleFormula(
        [
            algebra.Term([algebra.Factor(f.label, eval_method="lookup") for f in term] or one)
            for term in terms
        ],
        _ordering="none",
    )
    materializer = PandasMaterializer(pd.DataFrame(index=range(rows)), context=values)
    try:
        matrix = materializer.get_model_matrix(formula, output="numpy", na_action="ignore")
    except (FormulaicError, ValueError, TypeError) as error:
        labels = listing(term_label(term) for term in terms if term)
        raise DataError(f"The terms {labels} cannot be encoded: {error}") from error
    columns = iter(np.asarray(matrix).T)
    return {
        term: {name: next(columns) for name in encoded.columns}
        for term, encoded in zip(terms, matrix.model_spec.structure, strict=True)
    }
