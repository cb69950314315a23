"""A predictor's effects as a forest plot."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from triptych.models.protocol.problem import Problem
from triptych.plots import canvas
from triptych.plots.canvas import plain
from triptych.plots.forest import MOST_ROWS, arrows, forest, marks_of
from triptych.runtime import numerics

_AXES = {
    "difference": "difference in the mean of",
    "ratio": "ratio of the means of",
    "lift": "relative change in the mean of",
    "odds_ratio": "odds ratio of",
}


def _labels(index: pd.Index) -> pd.Index:
    """Without the effect's name where all rows share it."""
    parts = index.to_frame(index=False, allow_duplicates=True)
    if parts.shape[1] > 1 and len(index.unique("effect")) == 1:
        parts = parts.drop(columns="effect")
    written = [f"{name} = " * (name != "effect") + x.map(str) for name, x in parts.items()]
    return pd.Index([", ".join(row) for row in zip(*written, strict=True)])


@numerics()
def plot_effects(
    tables: dict[Any, pd.DataFrame],
    problem: Problem,
    column: str,
    level: float,
    options: Mapping[str, Any],
) -> Figure:
    """`tables` are by method. Of very many rows, the largest effects are drawn."""
    last, scale = [*tables.values()][-1], options.get("scale", "difference")
    rows, note = list(range(len(last))), f"Bars are {100 * level:g}% intervals."
    if len(last) > MOST_ROWS:
        rows = (-last["estimate"].to_numpy()).argsort()[:MOST_ROWS].tolist()
        note += f" These are the highest {MOST_ROWS} of {len(last):,}."
    marks, ratio = marks_of({m: x.iloc[rows] for m, x in tables.items()}), scale.endswith("ratio")
    figure, _ = forest(_labels(last.index)[rows], marks, True, float(ratio), ratio)
    effects = last.index.unique("effect")
    what = f"for each unit of {plain(column)}" if effects[0] == column else f"by {plain(column)}"
    if len(effects) == 1 and effects[0] != column and last.index.nlevels > 1:
        what += f": {plain(effects[0])}"
    figure.axes[0].set_xlabel(f"{_AXES[scale]} {plain(problem.outcome.label)}, {what}")
    canvas.caption(figure, note + arrows(figure))
    return figure
