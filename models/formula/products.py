"""The columns of terms that hold factors or interactions.

Formulaic decides which columns there are, and names them. Each is linear in every one of its
factors, so one small table of all their combinations gives weights that serve for any rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from itertools import product
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.materializers import FactorValues, PandasMaterializer
from formulaic.parser import types as algebra
from formulaic.transforms import C

from triptych.errors import DataError, listing
from triptych.models.formula.syntax import Factors, term_label
from triptych.models.numerics.arrays import Array

_SHIELD = "\N{ZERO WIDTH SPACE}"  # formulaic drops levels that start with two underscores
_FLAG, _NUMBER = ("flag off", "flag on"), ("number",)
_KEPT = 500  # combinations, up to which the weights are kept for later calls

type Weights = dict[Factors, tuple[list[str], Array]]
"""By term: its columns' names, and their values at each combination of its factors' features."""


@dataclass(frozen=True)
class Features:
    """What a factor of a term supplies: an indicator for each level, or some columns of numbers.

    Two are equal if formulaic would code them alike, whatever their rows.
    """

    names: tuple[str, ...]
    spans_intercept: bool
    """Whether they sum to one."""
    like: Any = field(compare=False)
    """From a matrix of features to a value that formulaic takes."""
    codes: Array | None = field(compare=False, default=None)
    columns: Sequence[Array] = field(compare=False, default=())

    @property
    def is_flag(self) -> bool:
        return self.names == _FLAG

    @property
    def is_number(self) -> bool:
        return self.names == _NUMBER

    @classmethod
    def of_levels(cls, codes: Array, levels: list[Any], contrasts: Any) -> Features:
        def like(features: Array) -> Any:
            shown = [_SHIELD + v if str(v).startswith("__") else v for v in levels]
            values = pd.Categorical.from_codes(features.argmax(1), pd.Index(shown, dtype=object))
            return C(pd.Series(values), contrasts, levels=shown)

        return cls(tuple(map(repr, levels)), True, like, codes)

    @classmethod
    def of_flags(cls, flags: Array) -> Features:
        """True and False are two levels. Where one column codes them, it has the flag's name."""

        def like(features: Array) -> Any:
            return FactorValues(
                dict(zip(("False", "True"), features.T, strict=True)),
                kind="numerical",
                spans_intercept=True,
                drop_field="False",
                format_reduced="{name}",
            )

        return cls(_FLAG, True, like, flags.astype(np.intp))

    @classmethod
    def of_numbers(cls, value: Any) -> Features:
        """One column, a matrix, or a basis by name; perhaps with formulaic's notes on coding it."""
        notes = getattr(value, "__formulaic_metadata__", None)
        keys = list(value) if isinstance(value, Mapping) else None
        flat = keys is None and np.ndim(value) == 1
        if keys is None:
            columns = [*np.ascontiguousarray(np.reshape(value, (len(value), -1)).T, dtype=float)]
        else:
            columns = [np.asarray(value[key], dtype=float) for key in keys]

        def like(features: Array) -> Any:
            own: Any = features[:, 0] if flat else features
            own = own if keys is None else dict(zip(keys, features.T, strict=True))
            return own if notes is None else FactorValues(own, metadata=notes)

        names = _NUMBER if flat else tuple(f"column {key}" for key in keys or range(len(columns)))
        return cls(names, bool(notes and notes.spans_intercept), like, None, columns)


def _weights(terms: tuple[Factors, ...], factors: tuple[tuple[str, Features], ...]) -> Weights:
    widths = {label: len(own.names) for label, own in factors}
    grids = [
        np.indices([widths[f.label] for f in term]).reshape(len(term), -1 if term else 1)
        for term in terms
    ]
    ends = np.cumsum([grid.shape[1] for grid in grids])
    chosen = {label: np.zeros(ends[-1], dtype=np.intp) for label in widths}
    for term, grid, end in zip(terms, grids, ends, strict=True):
        for factor, own in zip(term, grid, strict=True):
            chosen[factor.label][end - len(own) : end] = own
    context = {label: own.like(np.eye(widths[label])[chosen[label]]) for label, own in factors}
    one = [algebra.Factor("1", eval_method="literal")]
    formula = formulaic.SimpleFormula(
        [
            algebra.Term([algebra.Factor(f.label, eval_method="lookup") for f in term] or one)
            for term in terms
        ],
        _ordering="none",
    )
    materializer = PandasMaterializer(pd.DataFrame(index=range(ends[-1])), context=context)
    try:
        matrix = materializer.get_model_matrix(formula, output="numpy", na_action="ignore")
    except (FormulaicError, ValueError, TypeError) as error:
        labels = listing(term_label(term) for term in terms if term)
        raise DataError(f"The terms {labels} cannot be encoded: {error}") from error
    found, first, values = {}, 0, np.asarray(matrix, dtype=float).T
    for term, grid, end, own in zip(terms, grids, ends, matrix.model_spec.structure, strict=True):
        names = [name.replace(_SHIELD, "") for name in own.columns]
        block = values[first : first + len(names), end - grid.shape[1] : end]
        found[term] = names, block.reshape(len(names), *(widths[f.label] for f in term)).copy()
        first += len(names)
    return found


_kept_weights = lru_cache(maxsize=64)(_weights)


def weights_of(terms: Sequence[Factors], factors: Mapping[str, Features]) -> Weights:
    if not any(terms):
        return dict.fromkeys(terms, (["Intercept"], np.ones(1)))
    used = {f.label: factors[f.label] for term in terms for f in term}
    small = sum(math.prod(len(used[f.label].names) for f in term) for term in terms) <= _KEPT
    bare = tuple((label, Features(x.names, x.spans_intercept, x.like)) for label, x in used.items())
    return (_kept_weights if small else _weights)(tuple(terms), bare)


def fill(out: Array, weights: Array, factors: Sequence[Features]) -> None:
    """A term's columns, as the rows of `out`."""
    coded = [j for j, own in enumerate(factors, 1) if own.codes is not None]
    numbers = [own.columns for own in factors if own.codes is None]
    cells: Any = 0
    for own in (factors[j - 1] for j in coded):
        cells = cells * len(own.names) + own.codes if len(coded) > 1 else own.codes
    weights = weights.transpose(0, *coded, *(j for j in range(1, weights.ndim) if j not in coded))
    weights = weights.reshape(len(out), -1, math.prod(map(len, numbers)))
    filled = np.zeros(len(out), dtype=bool)
    for j, parts in enumerate(product(*numbers)):
        x = reduce(np.multiply, parts) if parts else None
        for i in np.flatnonzero(weights[:, :, j].any(axis=1)):
            values = weights[i, :, j].take(cells)
            if filled[i]:
                out[i] += values * x
            else:
                np.multiply(values, 1.0 if x is None else x, out=out[i])
            filled[i] = True
    out[~filled] = 0
