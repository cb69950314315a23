"""Which columns a regression reads, and in what types."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import DataError
from triptych.models.data import dates, spellings, tables
from triptych.models.families.family import Family
from triptych.models.formula.design import check_absorbed, refuse_identifier
from triptych.models.formula.syntax import Formula

SEEN = "triptych.columns"
"""The key, in a clean frame's `attrs`, of the removed columns that the user's table had.

Folds and updates hold only the columns in use, so these must not be asked of them.
"""


def _as_dates(values: pd.Series, like: Any) -> pd.Series:
    if not dates.holds_dates(values):
        reason = f"the fit had dates here. Convert them with pd.to_datetime(new[{values.name!r}])"
        tables.refuse_rows(values.notna().to_numpy(), values, reason)
    return dates.read(values, like)


@dataclass(frozen=True)
class Recipe:
    """A formula and a family, with the columns of trials or events, of weights and of clusters."""

    formula: Formula
    family_name: str
    family: Family
    size: str | None
    weights: str | None
    reml: bool = False
    laplace: bool = False
    precision: str | None = None
    sampling_weights: str | None = None
    cluster: str | None = None
    robust: bool = False
    """Whether errors are a sandwich's, for whatever reason."""

    @property
    def weighing(self) -> list[str]:
        """The columns of weights of any kind. A row in which one is zero says nothing."""
        return [*filter(None, (self.weights, self.precision, self.sampling_weights))]

    @property
    def trials(self) -> str | None:
        return self.size if self.family.size_from == "trials" else None

    @property
    def event(self) -> str | None:
        return self.size if self.family.size_from == "event" else None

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
            if name in self.formula.measured and dates.holds_dates(values):
                columns[name] = dates.read(values)
                continue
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
        for name in filter(None, (self.size, *self.weighing)):
            columns[name] = tables.read_numbers(tables.column(frame, name))
        for weights in (columns[name] for name in self.weighing):
            tables.refuse_rows(weights.to_numpy() < 0, weights, "weights cannot be negative")
        if self.cluster and self.cluster not in columns:
            columns[self.cluster] = tables.as_factor(tables.column(frame, self.cluster))
        clean = pd.DataFrame(columns, copy=False)
        clean.attrs[SEEN] = tuple(name for name in self.formula.named if name not in columns)
        return clean

    def refuse_fractions(self, frame: pd.DataFrame) -> None:
        if self.weights:
            weights = frame[self.weights].to_numpy()
            reason = (
                "`weights` are frequencies, so they must be whole numbers. For survey or "
                "inverse-probability weights use sampling_weights=, and for rows that are more or "
                "less exact, such as averages or inverse variances, use precision="
            )
            tables.refuse_rows(abs(weights - np.rint(weights)) > 1e-9, frame[self.weights], reason)

    def _refuse_identifier(self, name: str, values: pd.Series) -> None:
        """Counting a column's values spares sorting millions of levels before refusing them."""
        if values.dtype.kind in "iuf" and not self.formula.predictors.get(name):
            return
        terms = (term for side in self.formula.sides for term in side.terms)
        uses = [factor for term in terms for factor in term if name in factor.columns]
        forced, head = any(f.columns[name] for f in uses), values.iloc[: 5 * limits.LEVELS]
        text = any(f.is_column for f in uses) and not pd.api.types.is_numeric_dtype(values)
        if not (forced or text) or (distinct := head.astype(str).nunique()) <= limits.LEVELS:
            return
        if (distinct == len(head) or len(values) > limits.ABSORBED_LEVELS) and (
            forced or tables.is_factor(tables.read(head))
        ):
            count = values.nunique()
            check_absorbed(name, count)
            if self.weights is None:
                refuse_identifier(name, count, len(values))

    def conform(
        self, frame: pd.DataFrame, fitted: pd.DataFrame, names: Iterable[str]
    ) -> pd.DataFrame:
        """Columns of new rows, in the types that they had in fitting."""
        columns, dtypes = {}, dict(zip(fitted.columns, fitted.dtypes, strict=True))
        for name in names:
            values, factor = (
                tables.column(frame, name),
                isinstance(dtypes[name], pd.CategoricalDtype),
            )
            if dtypes[name].kind == "M":
                columns[name] = _as_dates(values, dtypes[name])
                continue
            labels = self.formula.predictors.get(name) and values.dtype.kind not in "iufb"
            if factor or labels:
                clean = factor and values.dtype is dtypes[name]
                columns[name] = values if clean else tables.as_factor(values)
                continue
            columns[name] = tables.read_numbers(values)
            if isinstance(dtypes[name], pd.BooleanDtype):
                flags = columns[name].isin([0, 1]) | columns[name].isna()
                tables.refuse_rows(~flags.to_numpy(), values, "the fit had True or False here")
                columns[name] = columns[name].astype("boolean")
        conformed = pd.DataFrame({k: x.array for k, x in columns.items()}, frame.index, copy=False)
        conformed.attrs = fitted.attrs
        return conformed
