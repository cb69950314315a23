"""Calling a user's `build`, on the columns that it reads."""

import hashlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.traversal import ancestors

from triptych.errors import DataError, ModelError, TriptychError, choices
from triptych.models.data import tables
from triptych.runtime import exclusive

type Build = Callable[[pd.DataFrame], pm.Model]


def _restore_integers(frame: pd.DataFrame) -> pd.DataFrame:
    """With whole numbers that gaps have turned into floats as integers, so that they can index."""
    frame = frame.copy(deep=False)
    for place, (_, values) in enumerate(frame.items()):
        whole = values.dtype.kind == "f" and values.hasnans and (values.dropna() % 1 == 0).all()
        if whole and not (values.abs() > 2**53).any():
            frame.isetitem(place, values.astype("Int64"))
    return frame


def _numpy_types(frame: pd.DataFrame) -> pd.DataFrame:
    """With NumPy's types for complete columns: nullable and Arrow ones mean nothing to PyTensor."""
    frame = frame.copy(deep=False)
    for place, (_, values) in enumerate(frame.items()):
        if (
            values.dtype.kind in "iufb"
            and hasattr(values.dtype, "numpy_dtype")
            and not values.hasnans
        ):
            frame.isetitem(place, values.astype(values.dtype.numpy_dtype))
    return frame


@contextmanager
def explained(failure: str, remedy: str) -> Iterator[None]:
    """Report whatever PyMC raises on a user's model, which can be of any type, as a ModelError."""
    try:
        yield
    except (TriptychError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ModelError(f"{failure} ({type(error).__name__}: {cause}). {remedy}") from error


def run_build(build: Build, frame: pd.DataFrame) -> pm.Model:
    try:
        with exclusive():
            model = build(_numpy_types(frame).copy())
    except TriptychError:
        raise
    except Exception as error:
        hint = ""
        if isinstance(error, KeyError) and error.args:
            hint = f" Is that a column? {choices(error.args[0], map(str, frame.columns))}"
        for call, _ in traceback.walk_tb(error.__traceback__):  # PyMC does not name the variable
            if call.f_code is pm.Distribution.__new__.__code__:
                hint = f" Check the arguments of {call.f_locals['name']!r}, and their shapes."
        raise ModelError(f"`build` raised {type(error).__name__}: {error}.{hint}") from error
    if not isinstance(model, pm.Model):
        raise ModelError(f"`build` must return its pm.Model, not {type(model).__name__}.")
    return model


def at_zero(build: Build, names: Sequence[str], frame: pd.DataFrame) -> pm.Model:
    """The model with some of its free variables fixed at zero."""
    model = build(frame)
    starts = model.initial_point()
    # PyMC will not copy a model that has initial values of its own, so they are set aside.
    given = {rv.name: value for rv, value in model.rvs_to_initial_values.items()}
    model.rvs_to_initial_values.update(dict.fromkeys(model.rvs_to_initial_values))
    smaller = pm.do(
        model, {name: 0 * starts[name] for name in names}, make_interventions_shared=False
    )
    for rv in smaller.free_RVs:
        smaller.set_initval(rv, given[rv.name])
    return smaller


def digest(model: pm.Model) -> bytes:
    """A digest of all the numbers and labels that went into a model."""
    sha = hashlib.sha256(repr(list(model.coords.items())).encode())
    observed = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    for variable in ancestors(
        [*model.basic_RVs, *observed, *model.potentials, *model.deterministics]
    ):
        value = (
            variable.get_value()
            if hasattr(variable, "get_value")
            else getattr(variable, "data", None)
        )
        if isinstance(value, np.ndarray | np.generic):
            sha.update(repr(value.shape).encode() + value.tobytes())
    return sha.digest()


def builds_alike(build: Build, frame: pd.DataFrame, expected: bytes) -> bool:
    try:
        return digest(run_build(build, frame)) == expected
    except ModelError:
        return False


def _used_columns(build: Build, frame: pd.DataFrame) -> list[Any]:
    """The columns without which the model would not be the same, found by halving."""
    complete = frame.dropna()
    sample = complete.head(200)
    try:  # a few complete rows are quickest, but a model may be tied to all of them
        expected = digest(run_build(build, sample)) if len(sample) > 1 else None
    except ModelError:
        expected = None
    if expected is None:
        sample = frame.ffill().bfill()
        expected = digest(run_build(build, sample))
    needed, doubtful = list(dict.fromkeys(frame.columns)), [list(dict.fromkeys(frame.columns))]
    while doubtful:
        group = doubtful.pop()
        rest = [name for name in needed if name not in group]
        if builds_alike(build, sample[rest], expected):
            needed = rest
        elif len(group) > 1:
            doubtful += [group[: len(group) // 2], group[len(group) // 2 :]]
    if len(sample) < len(frame) and len(needed) < frame.shape[1]:  # the few rows may have misled
        whole = frame.dropna(subset=needed)
        if len(whole) and not builds_alike(build, whole[needed], digest(run_build(build, whole))):
            return list(frame.columns)
    return needed


def clean(build: Build, data: Any, columns: Sequence[Any] | None) -> tables.Table:
    """The complete rows of `columns`, by default those that `build` reads."""
    frame = tables.as_frame(data)
    if not len(frame):
        raise DataError("There are no rows to fit.")
    frame = _restore_integers(frame)
    if columns is None:
        columns = _used_columns(build, frame)
    frame = pd.DataFrame({name: tables.column(frame, name) for name in columns}, frame.index)
    for _, values in frame.select_dtypes("floating").items():
        bad = np.isinf(values.to_numpy(float, na_value=np.nan))
        tables.refuse_rows(bad, values, "values must be finite. Correct or drop it")
    table = tables.drop_missing(frame)
    return replace(table, frame=_numpy_types(table.frame))
