"""A conjugate pair as users declare it: its arguments checked, and its way to the data."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar

import pandas as pd

from triptych.errors import ModelError
from triptych.models.conjugate import reading
from triptych.models.conjugate.pair import Pair
from triptych.models.conjugate.problem import ConjugateProblem
from triptych.models.data import tables
from triptych.models.protocol.problem import Problem


class ConjugateModel(Pair):
    """Subclasses are frozen dataclasses."""

    positive: ClassVar[tuple[str, ...]]
    finite: ClassVar[tuple[str, ...]] = ()
    """The arguments that must be above zero, and those that may be any number."""

    def __post_init__(self) -> None:
        for name in (*self.positive, *self.finite):
            value = getattr(self, name)
            least, kind = (0, "positive") if name in self.positive else (-math.inf, "finite")
            number = isinstance(value, Real) and not isinstance(value, bool)
            if not (number and least < value < math.inf):
                raise ModelError(f"`{name}` must be a {kind} number; got {value!r}.")
            object.__setattr__(self, name, float(value))
        if isinstance(self.by, list | tuple):
            object.__setattr__(self, "by", tuple(self.by) or None)
        names = [name for name in (self.outcome, self.size_column, *self.keys) if name is not None]
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise ModelError(
                "The outcome, `by` and the other columns must be given by distinct names."
            )

    def clean(self, data: Any) -> tables.Table:
        return reading.clean(self, data)

    def bind(self, data: Any, state: Mapping[str, Any] | None = None) -> Problem:
        return ConjugateProblem.empty(self).extend(data)

    def restore(self, data: pd.DataFrame, state: Mapping[str, Any]) -> Problem:
        statistics = data.iloc[:, len(self.keys) :].to_numpy(float).T
        return ConjugateProblem(self, statistics, reading.segment_keys(self, data), **state)

    def arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    def __repr__(self) -> str:
        values = {key: value for key, value in vars(self).items() if value is not None}
        shown = (
            f"{k}={v:.15g}" if isinstance(v, float) else f"{k}={v!r}" for k, v in values.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"
