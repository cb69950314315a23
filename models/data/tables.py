"""From whatever table the user holds to clean columns: numbers, flags or factors."""

import datetime
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import narwhals
import numpy as np
import pandas as pd
from pandas.api import types

from triptych.errors import DataError, Finding, choices, listing
from triptych.models.numerics.arrays import Array

type Level = str | int | float | bool

_SIGN, _MONEY = r"[-+−–]?", r"(?:[$€£¥₹]|USD|EUR|GBP|CHF)?"
_DIGITS = r"(?:\d[\d.,'’\s]*|[.,]\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(rf"['(]?{_SIGN}\s*{_MONEY}\s*{_SIGN}{_DIGITS}\s*(?:%|{_MONEY})[-)]?")
_MEASURE = re.compile(rf"{_SIGN}{_DIGITS}\s*[a-zA-Zµ°/²³]{{1,5}}")
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{2,4}"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ,]+\d{2,4}|[A-Za-z]{3,9}\.? \d\d?, \d{4})([ T]\d.*)?"
)
_NO_VALUE = re.compile(r"n\.?/?a\.?|nan|null|[-–—.?]+|#.+", re.IGNORECASE)
_NUMERIC_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_TIME_OBJECTS = {"datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period"}


@dataclass(frozen=True, eq=False)
class Table:
    """Clean rows, where each stood in the user's table, and what cleaning found."""

    frame: pd.DataFrame
    kept: Array
    findings: tuple[Finding, ...] = ()

    @property
    def dropped(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(~self.kept).tolist())


def as_frame(data: Any) -> pd.DataFrame:
    """A pandas view of a DataFrame of any library, or of a mapping of columns."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, Mapping):
        try:
            return pd.DataFrame(dict(data))
        except ValueError as error:
            raise DataError(f"The mapping is not a set of equally long columns: {error}") from error
    frame = narwhals.from_native(data, pass_through=True)
    if isinstance(frame, narwhals.DataFrame):
        return frame.to_pandas()
    if isinstance(frame, narwhals.LazyFrame):
        raise DataError("This model needs its rows in memory. Collect or compute the table first.")
    raise DataError(f"The data must be a DataFrame, not a {type(data).__name__}.")


def has_column(frame: pd.DataFrame, name: str) -> bool:
    return any(str(label).strip() == name.strip() for label in frame.columns)


def column(frame: pd.DataFrame, name: str) -> pd.Series:
    """The one column of that name; spaces around a header do not count."""
    if name in frame.columns and isinstance(found := frame[name], pd.Series):
        return found
    labels = [str(label) for label in frame.columns]
    places = [i for i, label in enumerate(labels) if label.strip() == name.strip()]
    if len(places) == 1:
        return frame.iloc[:, places[0]].rename(name)
    if places:
        raise DataError(f"{len(places)} columns are named {name!r}. Rename or drop all but one.")
    hint = ""
    if name in frame.index.names:
        hint = " It is in the index: use data.reset_index()."
    elif isinstance(frame.columns, pd.MultiIndex):
        hint = " The header has several levels: flatten it to one."
    elif any(name in re.split(r'"?[;\t|]"?', label) for label in labels):
        hint = " The header is all in one column: read the file with its own separator (sep=)."
    elif (
        (frame.head(20).astype(str) == name).any(axis=None)
        or "Unnamed: 1" in labels
        or len(labels) == 1
    ):
        hint = " If the file has lines above its header, skip them when reading it (skiprows=)."
    raise DataError(f"The data have no column {name!r}.{hint} {choices(name, labels)}")


def plain(value: Any) -> Level:
    """A level as a Python scalar, so that 4, 4.0 and np.int8(4) are one level."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, datetime.date | np.datetime64):
        moment = pd.Timestamp(value)
        return str(moment.tz_convert("UTC") if moment.tz else moment).removesuffix(" 00:00:00")
    if (
        isinstance(value, float | np.floating)
        and np.float32(value) == np.float64(value)
        and value % 1
    ):
        return float(str(np.float32(value)))  # 0.1 in single precision is the level 0.1
    if isinstance(value, Real):
        return int(value) if float(value).is_integer() else float(value)  # type: ignore[call-overload]
    return str(value)


def refuse_rows(bad: Array, values: pd.Series, reason: str) -> None:
    """Raise an error that names the column, the first bad row and its value, if there is one."""
    if bad.any():
        first, others = int(np.argmax(bad)), int(bad.sum()) - 1
        row = values.index[first : first + 1].tolist()[0]
        more = f" ({others:,} more {'rows are' if others > 1 else 'row is'} like it)" * bool(others)
        value = plain(values.iloc[first])
        raise DataError(f"Column {values.name!r} has {value!r} in row {row!r}{more}: {reason}.")


def natural_order(level: Level) -> tuple[Any, ...]:
    """Numbers by size, then text by the alphabet, ignoring case."""
    return (1, level.casefold(), level) if isinstance(level, str) else (0, level)


def _whole_numbers(values: pd.Series) -> pd.Categorical | None:
    """Whole numbers in a short range, as IDs often are, are their own order and need no hashing."""
    if values.dtype not in (np.float64, np.int64) or len(values) < 1000:
        return None
    x = values.to_numpy()
    least, most = float(x.min()), float(x.max())
    if (
        not (most - least < 4 * len(x) and abs(least) < 2**52)
        or ((ints := x.astype(int)) != x).any()
    ):
        return None
    occurs = np.bincount(ints := ints - int(least)) > 0
    levels = pd.Index(np.flatnonzero(occurs) + int(least)).astype(object)
    return pd.Categorical.from_codes((np.cumsum(occurs) - 1)[ints], levels, validate=False)


def as_factor(values: pd.Series) -> pd.Series:
    """Any column as a Categorical: in its own order, by size, or by the alphabet ignoring case."""
    declared = isinstance(values.dtype, pd.CategoricalDtype)
    if (whole := _whole_numbers(values)) is not None:
        return pd.Series(whole, index=values.index, name=values.name)
    try:
        codes, found = (values.cat.codes, values.cat.categories) if declared else values.factorize()
    except TypeError as error:
        raise DataError(f"Column {values.name!r} holds lists or other containers.") from error
    levels = [plain(level) for level in found]
    kept = list({str(level): level for level in levels if str(level).strip()}.values())
    if not declared:
        kept.sort(key=natural_order)
    codes = np.append(positions(levels, kept), -1)[np.asarray(codes)]
    ordered = declared and values.cat.ordered
    factor = pd.Categorical.from_codes(codes, pd.Index(kept, dtype=object), ordered=ordered)
    return pd.Series(factor, index=values.index, name=values.name)


def key_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """A column of `by`. Integers and dates stay as they are; blank text is missing."""
    values = column(frame, name)
    if values.dtype.kind in "iubmM" and not is_factor(values):
        return values
    return as_factor(values)


def positions(values: Iterable[Any], levels: Sequence[Level]) -> Array:
    """Where each value stands among `levels`, or −1. They are matched as they print."""
    values = values.tolist() if isinstance(values, pd.Index) else list(values)
    if values == list(levels) and {*map(type, values), *map(type, levels)} <= {int}:
        return np.arange(len(values))
    if not len(levels):
        return np.full(len(values), -1)
    place = {str(level): i for i, level in enumerate(levels)}
    return np.array([place.get(str(value), -1) for value in values], dtype=np.intp)


def codes_of(factor: pd.Series, levels: Sequence[Level]) -> Array:
    """Each row's place among `levels`, or −1 if it is missing or not one of them."""
    places = np.append(positions(factor.cat.categories, levels), -1)
    return np.asarray(places[factor.cat.codes.to_numpy()])


def levels_of(factor: pd.Series) -> list[Level]:
    """The levels that occur, in order."""
    codes = factor.cat.codes.to_numpy()
    occurs = np.bincount(codes[codes >= 0], minlength=len(factor.cat.categories)) > 0
    return list(factor.cat.categories[occurs].tolist())


def is_factor(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.CategoricalDtype)


def read(values: pd.Series) -> pd.Series:
    """A column as float64, boolean or Categorical, whichever it plainly is."""
    if is_factor(values):
        return as_factor(values)
    if values.dtype != np.float64:
        kind = types.infer_dtype(values, skipna=True)
        if kind in _TIME_OBJECTS or values.dtype.kind in "mM":
            _refuse_dates(values, values.notna().to_numpy())
        if kind == "boolean":
            return values.astype("boolean")
        if kind == "complex":
            refuse_rows(values.notna().to_numpy(), values, "complex numbers cannot be modelled")
        if kind not in _NUMERIC_OBJECTS and not types.is_numeric_dtype(values):
            return _read_text(values)
        values = pd.Series(
            values.to_numpy(np.float64, na_value=np.nan), values.index, name=values.name, copy=False
        )
    refuse_rows(np.isinf(values.to_numpy()), values, "values must be finite. Correct or drop it")
    return values


def read_numbers(values: pd.Series) -> pd.Series:
    """A column that must hold numbers, as float64."""
    values = read(values)
    if is_factor(values):
        levels = values.cat.categories
        text = pd.to_numeric(
            levels, errors="coerce"
        ).isna()  # the worst offenders, if there are any
        text = text if text.any() else [isinstance(level, str) for level in levels]
        bad = np.append(text, False).astype(bool)[values.cat.codes.to_numpy()]
        refuse_rows(bad, values, "a number is needed here")
    return values if values.dtype == np.float64 else values.astype(np.float64)


def numbers_or_ones(frame: pd.DataFrame, name: str | None) -> Array:
    """A column of weights, which need not be named or present."""
    if name is None or not has_column(frame, name):
        return np.ones(len(frame))
    return np.asarray(read_numbers(column(frame, name)))


def _refuse_dates(values: pd.Series, bad: Array) -> None:
    refuse_rows(
        bad,
        values,
        "a date, time or duration cannot stand here. Turn it into a number, such as days since a "
        f"start, or write C({values.name}) for a level each",
    )


def _read_text(values: pd.Series) -> pd.Series:
    factor = as_factor(values)
    levels = [unicodedata.normalize("NFKC", str(level)).strip() for level in factor.cat.categories]
    codes = factor.cat.codes.to_numpy()
    sample = levels[:: max(1, len(levels) // 2000)]

    def rows(chosen: Iterable[object]) -> Array:
        return np.asarray(np.array([*map(bool, chosen), False])[codes])

    header = str(values.name).strip()
    stated = [level for level in sample if not _NO_VALUE.fullmatch(level) and level != header]

    def mostly(pattern: re.Pattern[str], few: bool) -> bool:
        hits = sum(bool(pattern.fullmatch(level)) for level in stated)
        if len(levels) > 10:
            return hits > len(stated) / 2
        words = sum(not re.search(r"\d", level) for level in stated)  # "3+" is no word, but a range
        return few and words < hits == len(stated) - words

    if mostly(_DATE, few=True):
        refuse_rows(
            rows(map(_DATE.fullmatch, levels)),
            values,
            f"these dates are text. Convert them with pd.to_datetime(data[{values.name!r}]), with "
            f"dayfirst=True if the day comes first; or write C({values.name}) for a level each",
        )
    if mostly(_NUMBER, few=True) or mostly(_MEASURE, few=False):
        unreadable = pd.to_numeric(pd.Series(levels), errors="coerce").isna()
        refuse_rows(
            rows(unreadable) if unreadable.any() else codes >= 0,
            values,
            "the column looks like numbers read as text. Convert it (pd.to_numeric; or decimal=, "
            f"thousands= and na_values= when reading). For a factor, write C({values.name}) or "
            "make it a Categorical",
        )
    return factor


def drop_missing(frame: pd.DataFrame) -> Table:
    """The complete rows, with a finding that counts the others."""
    gaps = {name: gap for name, x in frame.items() if (gap := np.asarray(x.array.isna())).any()}
    if not gaps:
        return Table(frame, np.ones(len(frame), dtype=bool))
    kept = ~np.logical_or.reduce(list(gaps.values()))
    message = (
        f"{np.count_nonzero(~kept):,} of {len(frame):,} rows were dropped for missing values in "
        f"{listing(gaps)}. Fill them in first if they are not missing at random."
    )
    return Table(frame[kept], kept, (Finding("rows_dropped", message),))


def distinct_rows(
    frame: pd.DataFrame, names: Iterable[str], codes: Array | None = None
) -> tuple[Array, Array]:
    """A code for each row's values, within any `codes` given, and one row for each code."""
    codes = np.zeros(len(frame), dtype=np.intp) if codes is None else codes
    for name in names:
        own, values = pd.factorize(frame[name])
        codes = pd.factorize(codes * (len(values) + 1) + own)[0]
    example = np.empty(codes.max() + 1, dtype=np.intp)
    example[codes] = np.arange(len(codes))
    return codes, example


def stack(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Rows of two tables together. Factors keep their levels, and new levels come last."""
    new = new.copy(deep=False)
    old = old.copy(deep=False)
    for name in old.columns.intersection(new.columns):
        if is_factor(old[name]):
            added = pd.Index(new[name].dropna().unique().tolist(), dtype=object)
            old[name] = old[name].cat.add_categories(added[~added.isin(old[name].cat.categories)])
            new[name] = new[name].astype(object).astype(old[name].dtype)
    return pd.concat([old, new])


def fingerprint(y: Array, size: Array | None = None, weights: Array | None = None) -> int:
    """A 64-bit sum over outcomes, so that batches add up (modulo 2⁶⁴) in any order.

    `y` holds numbers or class labels, and `size` the trials or event flags, one by default.
    """
    hashes = pd.util.hash_array(y + 0.0 if y.dtype != object else y.astype(str).astype(object))
    hashes = hashes + np.uint64(0x9E3779B97F4A7C15)  # the hash of zero is zero, and must count
    if size is not None:
        hashes *= (2 * size - 1).astype(np.int64).view(np.uint64)
    if weights is not None:
        hashes *= np.rint(weights).astype(np.uint64)
    return int(hashes.sum(dtype=np.uint64))
