"""From what a method knows of some quantities to the table that answers a question."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import Finding, ModelError, listing
from triptych.inference.predicting.delta import Linearised
from triptych.inference.predicting.moments import median_finding
from triptych.inference.predicting.uncertain import Range, Uncertain, pooled
from triptych.inference.result import Result
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.problem import Problem

type Answer = tuple[pd.DataFrame, list[Finding]]


@dataclass(frozen=True, eq=False)
class Asking:
    """One fit, or several posteriors with their weights; and what to report of an answer."""

    results: Sequence[Result]
    weights: Array
    level: float
    above: float | None

    def __post_init__(self) -> None:
        limits.probability(self.level)
        if self.above is None:
            return
        if not isinstance(self.above, Real) or not math.isfinite(self.above):
            raise ModelError(f"`above` must be one number; got {self.above!r}.")
        if self.results[0].method == "ml":
            raise ModelError(
                "`above` asks for a posterior chance, which ML does not have. Use Bayes, or see "
                "whether ML's interval holds the value."
            )

    @property
    def problems(self) -> list[Problem]:
        return [result.problem for result in self.results]

    def columns(self, tested: bool) -> list[str]:
        extra = ["probability"] * (self.above is not None)
        extra += ["p_value"] * (tested and self.results[0].method == "ml")
        return ["estimate", "sd", "lower", "upper", *extra]

    def summarise(
        self, parts: Sequence[Uncertain], within: Range, null: float | None = None, less: float = 0
    ) -> Array:
        """A row of `columns` for each quantity, `less` a constant. ML tests the `null` value."""
        whole = pooled(parts, self.weights)
        estimate, sd, lower, upper = whole.summary(self.level, within).values()
        found = [estimate - less, sd, lower - less, upper - less]
        if self.above is not None:
            found.append(whole.chance_above(self.above + less, within))
        if null is not None and self.results[0].method == "ml":
            assert isinstance(whole, Linearised)
            found.append(whole.p_value(null, within))
        return np.column_stack(found)

    def findings(self, table: pd.DataFrame) -> list[Finding]:
        _, no_sd, no_interval, *_ = np.isnan(table.to_numpy().T)
        heavy = no_sd & ~no_interval & (self.results[0].method == "bayes")
        return [median_finding(listing(table.index[heavy]))] if heavy.any() else []
