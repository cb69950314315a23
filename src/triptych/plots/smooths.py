"""Each smooth on the scale of the link, with its partial residuals."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from triptych import limits
from triptych.errors import ModelError
from triptych.inference.predicting.uncertain import Range
from triptych.inference.result import Result
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.curves import Drawn
from triptych.plots import canvas
from triptych.plots.canvas import COLOURS, DASHES, INK, plain
from triptych.plots.sweeps import positions
from triptych.results.printing import SHORT_NAMES
from triptych.runtime import numerics

_MOST_PANELS = 12


def _heights(result: Result, curve: Drawn, level: float) -> dict[str, Array]:
    own = result.parameters(curve.places).mapped(lambda theta: curve.matrix @ theta)
    return own.summary(level, Range())


def _line(
    panel: Axes, results: Mapping[str, Result], curve: Drawn, level: float
) -> dict[str, Artist]:
    [(name, values)], entries = curve.grid.items(), dict[str, Artist]()
    x, size = positions(values), float(np.clip(6 / np.sqrt(len(curve.points)), 0.15, 0.6))
    panel.scatter(
        positions(curve.points[name]), curve.partial_residuals, 9, INK, alpha=size, linewidths=0
    )
    for method, result in results.items():
        own, label = _heights(result, curve, level), SHORT_NAMES[method]
        [entries[label]] = panel.plot(
            x, own["estimate"], DASHES[method], color=COLOURS[method], label=label, linewidth=1.8
        )
    panel.fill_between(x, own["lower"], own["upper"], color=COLOURS[method], alpha=0.2, linewidth=0)
    seen = np.nanquantile(curve.partial_residuals, [0.01, 0.99]), own["estimate"]
    low, high = np.nanmin(np.hstack(seen)), np.nanmax(np.hstack(seen))
    if low < high:  # a few rows that say little would squash the curve
        panel.set_ylim(low - 0.12 * (high - low), high + 0.12 * (high - low))
    canvas.name_x(panel, name, values)
    entries[f"{100 * level:g}% interval, by {label}"] = Patch(color=COLOURS[method], alpha=0.2)
    return entries | {"partial residuals": Line2D([], [], color=INK, marker=".", linestyle="")}


def _surface(panel: Axes, result: Result, curve: Drawn) -> None:
    side = round(len(curve.grid) ** 0.5)
    x, y = (positions(values).reshape(side, side) for _, values in curve.grid.items())
    heights = (curve.matrix @ result.predicting()[:, curve.places].mean(axis=0)).reshape(side, side)
    reach = np.abs(heights).max() or 1.0
    style: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
    filled = panel.contourf(x, y, heights, 14, **style)
    across, up = (positions(values) for _, values in curve.points.items())
    panel.scatter(across, up, 12, curve.partial_residuals, edgecolors=INK, linewidths=0.5, **style)
    panel.figure.colorbar(filled, ax=panel)
    canvas.name_x(panel, curve.grid.columns[0], curve.grid.iloc[:, 0])
    panel.set_ylabel(plain(curve.grid.columns[1]))


@numerics()
def plot_smooths(results: Mapping[str, Result], level: float) -> Figure:
    """`results` are by method. The last one gives the residuals, the bands and any surface."""
    level, last = limits.probability(level), [*results.values()][-1]
    if (curves := last.problem.curves) is None or last.edf is None:
        raise ModelError("This model has no smooth. Add one, as in y ~ s(x).")
    drawn = [*islice(curves.drawn(last.predicting().mean(axis=0)), _MOST_PANELS)]
    figure, axes = canvas.panels(len(drawn), 2 if len(drawn) == 4 else 3, (4.4, 3.3))
    entries, note = (
        dict[str, Artist](),
        "Each curve is on the scale of its link, about its mean. Far outliers are cut.",
    )
    for panel, curve, edf in zip(axes, drawn, last.edf[~np.isnan(last.edf)], strict=False):
        panel.set_title(f"{plain(curve.name, 46)}\nedf {edf:.1f}", fontsize=10)
        if curve.grid.shape[1] == 1:
            entries |= _line(panel, results, curve, level)
        else:
            _surface(panel, last, curve)
    if any(curve.grid.shape[1] > 1 for curve in drawn):
        note += f" A surface is by {SHORT_NAMES[last.method]}, and its dots are partial residuals."
    if len(curves.places) > len(drawn):
        note += f" These are the first {len(drawn)} of {len(curves.places)}."
    if entries:
        canvas.legend(figure, entries, 5)
    canvas.caption(figure, note)
    return figure
