"""The columns that predictions depend on, for effects and for pictures."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from triptych.errors import ModelError, choices
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.rows import Groups, Rows


class Contrast(NamedTuple):
    """An effect: the mean of `high` less that of `low`, summed over the rows with `weights`.

    All the rows of one column's contrasts take the same `places`.
    """

    label: str
    high: Rows
    low: Rows
    weights: Array


class Grid(NamedTuple):
    """Rows for a picture, with what was done to them besides, by column."""

    rows: Rows
    held: dict[str, Any]
    trials: float | None = None
    """What turns predicted counts of successes into shares."""


class Scatter(NamedTuple):
    """Outcomes to draw beside a `Grid`'s predictions, a row for each variable or class."""

    y: Array
    censored: Array
    rescaled: bool = False
    """Whether counts were brought to the exposure that the predictions are for."""


@dataclass(eq=False)
class Covariates:
    table: pd.DataFrame
    """The fitted rows, or a conjugate problem's segments."""
    numeric: dict[str, bool]
    """The columns, and whether each is a number rather than a set of levels."""
    rows: Callable[[Any, bool, Groups], Rows]
    units: dict[str, Any] = field(default_factory=dict)
    """The trials or exposure that a row stands for."""
    divisible: ClassVar[bool] = True
    """Whether any part of the rows can be predicted on its own."""

    def check(self, column: object) -> None:
        if not isinstance(column, str) or column not in self.numeric:
            raise ModelError(
                f"{column!r} is not a predictor's name. {choices(column, map(str, self.numeric))}"
            )

    def contrasts(self, column: str, groups: Groups) -> Iterator[Contrast]:
        """The comparisons that make up the effect of a column, made one at a time."""
        raise ModelError("`effects` needs a tp.Regression.")

    def grid(self, new: pd.DataFrame, column: str, groups: Groups) -> Grid:
        return Grid(self.rows(new, False, groups), self.units)

    def scatter(self, chosen: Array, new: pd.DataFrame) -> Scatter:
        return Scatter(
            np.asarray(self.rows(None, False, None).observed)[:, chosen],
            np.zeros(len(chosen), bool),
        )

    def depends_on_order(self) -> bool:
        """Whether a row's place in the table, and not only its values, enters its density."""
        return False
