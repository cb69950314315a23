"""The pairs of counterfactual tables behind a column's average effect."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from triptych.errors import ModelError, choices
from triptych.models import tables
from triptych.models.protocol import Contrast, Rows

if TYPE_CHECKING:
    from triptych.models.regression.problem import RegressionProblem


def contrasts(problem: RegressionProblem, column: str) -> list[Contrast]:
    """Each level of a factor against the first, or a number's derivative by central differences."""
    predictors = problem.recipe.formula.predictors
    if not isinstance(column, str) or column not in predictors:
        raise ModelError(
            f"{column!r} is not the name of one predictor. {choices(column, predictors)}"
        )
    values = problem.data[column]

    def rows(replacement: Any) -> Rows:
        return problem.rows(problem.data.assign(**{column: replacement}))

    if predictors[column] or values.dtype != float:
        levels = tables.levels_of(tables.as_factor(values))
        coded = [known for known in problem.coding.levels.values() if set(known) == set(levels)]
        first, *others = coded[0] if coded and not problem.levels else levels
        reference = rows(pd.Series(first, values.index).astype(values.dtype))
        return [
            Contrast(
                f"{level} - {first}",
                rows(pd.Series(level, values.index).astype(values.dtype)),
                reference,
            )
            for level in others
        ]
    formula = problem.recipe.formula
    for factor in (f for term in (*formula.terms, formula.offsets) for f in term):
        if factor.jumps and column in factor.columns:
            raise ModelError(
                f"{factor.label} jumps, so {column!r} has no slope to average. Make that term a "
                "column of its own, and ask for its effect."
            )
    x = values.to_numpy()
    reach = x.std() or 1.0
    step = 1e-4 * (np.minimum(reach, x) if (x > 0).all() else np.full(len(x), reach))
    high, low = rows(x + step), rows(x - step)
    tables.refuse_rows(~(high.usable & low.usable), values, "the model has no slope there")
    return [Contrast(column, high, low, (x + step) - (x - step))]
