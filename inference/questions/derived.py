"""A user's own function of the parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import ModelError, TriptychError, choices
from triptych.inference.predicting.uncertain import Range, Uncertain
from triptych.inference.questions.answers import Answer, Asking
from triptych.inference.result import Result
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.layout import Layout

type Function = Callable[[Mapping[Any, Array]], Any]


class _Parameters(Mapping[Any, Array]):
    """By the names in the summary, or whole by a variable's name. The first axis is of draws."""

    def __init__(self, layout: Layout, fetch: Callable[[Array], Array]) -> None:
        self._layout, self._fetch = layout, fetch

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._layout.index))

    def __len__(self) -> int:
        return len(self._layout.index)

    def __contains__(self, name: object) -> bool:
        return self._layout.find(name) is not None

    def __getitem__(self, name: Any) -> Array:
        if (places := self._layout.find(name)) is None:
            valid = map(str, self._layout.names[self._layout.shown][:1000])
            raise ModelError(f"There is no parameter {name!r}. {choices(name, valid)}")
        values = self._fetch(places.ravel())
        return np.array(values.T).reshape(-1, *places.shape)


def _called(function: Function, parameters: _Parameters, count: int) -> dict[Any, Array]:
    """The quantities by label, each with a value for every draw."""
    try:
        value = function(parameters)
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        named = value if isinstance(value, Mapping) else {None: value}
        arrays = {name: np.asarray(x) for name, x in named.items()}
        sound = all(x.dtype.kind in "fiub" and x.shape[:1] == (count,) for x in arrays.values())
    except TriptychError:
        raise
    except Exception as error:
        raise ModelError(
            f"The function failed with {error!r}. It gets each parameter as an array of draws, so "
            "use NumPy's functions, such as np.exp and np.where."
        ) from error
    if not sound or not arrays:
        raise ModelError(
            "The function must give a number for each draw, or a dict of such arrays. Parameters "
            "have their draws along the first axis, so take an element as p['beta'][:, 0]."
        )
    found = {}
    for name, x in arrays.items():
        for cell in np.ndindex(x.shape[1:]):
            plain = getattr(function, "__name__", "").strip("<>").replace("lambda", "") or "derived"
            label = plain if name is None else name
            found[f"{label}{list(cell)}" if cell else label] = x[(slice(None), *cell)]
    return found


def _derived(result: Result, function: Function) -> tuple[list[Any], Uncertain]:
    """A first call, at a typical θ, shows which parameters the function reads."""
    layout, read, trial = result.problem.layout, [np.zeros(0, int)], 7

    def noted(places: Array) -> Array:
        read.append(places)
        limits.at_most(len(places), limits.JOINT, "Parameters in one function", "Take fewer.")
        return result.parameters(places).typical[:, None].repeat(trial, axis=1)

    first = _called(function, _Parameters(layout, noted), trial)
    if result.method != "bayes" and any(x.dtype.kind != "f" for x in first.values()):
        raise ModelError(
            "ML and MAP need a smooth function, and this one gives flags or counts. Return a "
            "difference, and ask Bayes for its chance with above=0."
        )
    places = np.unique(np.concatenate(read))

    def evaluate(values: Array) -> Array:
        parameters = _Parameters(layout, lambda own: values[np.searchsorted(places, own)])
        return np.array([*_called(function, parameters, values.shape[1]).values()], dtype=float)

    return list(first), result.parameters(places).mapped(evaluate)


def derive(asking: Asking, function: Function) -> Answer:
    if not callable(function):
        raise ModelError("`derive` takes a function, such as lambda p: p['a'] / p['b'].")
    labels, parts = zip(*(_derived(result, function) for result in asking.results), strict=True)
    if any(own != labels[0] for own in labels):
        raise ModelError("The function gives different quantities for different models.")
    index = pd.Index(labels[0], name="quantity", tupleize_cols=False)
    table = pd.DataFrame(asking.summarise(parts, Range()), index, asking.columns(False))
    return table, asking.findings(table)
