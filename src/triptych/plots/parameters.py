"""The signature picture: each parameter as the three methods see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from triptych.errors import ModelError
from triptych.models.numerics.arrays import Array
from triptych.plots import canvas, curves
from triptych.plots.canvas import COLOURS, GREY, SERIES, plain
from triptych.plots.choosing import chosen_rows, highest_segments
from triptych.plots.forest import (
    MOST_ROWS,
    Marks,
    arrows,
    figures,
    forest,
    mark,
    marks_of,
    method_rows,
)
from triptych.results.printing import SHORT_NAMES
from triptych.results.side_by_side import Triptych
from triptych.runtime import numerics

_MOST_PANELS = 12
_STYLES: dict[str, dict[str, Any]] = {
    curves.PRIOR: {"color": GREY, "linestyle": ":"},
    curves.PROFILE: {"color": COLOURS["ml"]},
    curves.APPROXIMATION: {"color": COLOURS["ml"], "linestyle": "--"},
    curves.POSTERIOR: {"color": COLOURS["bayes"]},
}


def _window(marks: Marks, lower: float, upper: float) -> tuple[float, float]:
    """About the last method's interval, widened for the others unless they would dwarf it."""
    values = np.array([own[:3] for own in reversed(marks.values())])
    finite = [row[np.isfinite(row)] for row in values if np.isfinite(row).any()] or [np.zeros(1)]
    low, high = finite[0].min(), finite[0].max()
    width = (high - low) or abs(low) or 1.0
    near = np.concatenate(finite)
    near = near[(near > low - 4 * width) & (near < high + 4 * width)]
    return max(near.min() - 0.3 * width, lower), min(near.max() + 0.3 * width, upper)


def _panels(fits: Triptych, labels: pd.Index, places: Array, marks: Marks) -> tuple[Figure, str]:
    figure, axes = canvas.panels(len(places), 2 if len(places) == 4 else 3, (4.2, 2.9))
    layout, source, entries = fits._problem.layout, curves.Curves(fits, len(places)), {}
    for i, (panel, place) in enumerate(zip(axes, places, strict=True)):
        own, fixed = {method: values[i] for method, values in marks.items()}, layout.fixed[place]
        bounds = (-np.inf, np.inf) if fixed else (layout.lower[place], layout.upper[place])
        window = _window(own, *bounds)
        grid = np.linspace(*window, 402)[1:-1]  # a density may be infinite on its boundary
        estimate, sd = own["ml"][[0, 3]] if "ml" in own else (np.nan, np.nan)
        for name, heights in source.at(int(place), grid, estimate, sd).items():
            [entries[name]] = panel.plot(grid, heights, label=name, linewidth=1.7, **_STYLES[name])
            if name == curves.POSTERIOR:
                panel.fill_between(grid, heights, color=COLOURS["bayes"], alpha=0.15, linewidth=0)
        rows = -0.13 * np.arange(1, len(own) + 1)
        for y, (method, values) in zip(rows, own.items(), strict=True):
            mark(panel, method, values[None], np.array([y]), window)
        width = window[1] - window[0]
        panel.set_yticks(rows, [f"{SHORT_NAMES[m]} {figures(v[0], width)}" for m, v in own.items()])
        for text, method in zip(panel.get_yticklabels(), own, strict=True):
            text.set_color(COLOURS[method])
        panel.axhline(0, color="#DDDDDD", linewidth=0.8, zorder=0)
        panel.set(xlim=window, ylim=(rows[-1] - 0.1, 1.06))
        panel.set_title(plain(labels[i], 34) + " (fixed)" * bool(fixed), fontsize=11)
        panel.locator_params(axis="x", nbins=5)
        panel.tick_params(axis="y", length=0, pad=7)
        panel.spines["left"].set_visible(False)
    canvas.legend(figure, {name: entries[name] for name in _STYLES if name in entries}, 4)
    return figure, "Each curve is scaled to peak at one. Bars are 95% intervals."


def _arms(fits: Triptych, labels: pd.MultiIndex, places: Array, marks: Marks) -> tuple[Figure, str]:
    """A few segments: for each parameter, their posteriors and their estimates on one axis."""
    closed, layout = fits._problem.closed_form, fits._problem.layout
    assert closed is not None
    (codes, arms), (kinds, names) = (
        labels.droplevel(-1).factorize(),
        labels.get_level_values(-1).factorize(),
    )
    figure, axes = canvas.panels(
        len(names), 2, (7.0 if len(names) == 1 else 5.0, 2.2 + 0.4 * len(arms))
    )
    for k, panel in enumerate(axes):
        own, entries = np.flatnonzero(kinds == k), dict[str, Artist]()
        bounds = layout.lower[places[own[0]]], layout.upper[places[own[0]]]
        windows = np.array([_window({m: x[i] for m, x in marks.items()}, *bounds) for i in own])
        window, y = (windows[:, 0].min(), windows[:, 1].max()), -0.22 * (0.7 + np.arange(len(own)))
        for i, (low, high) in zip(own, windows, strict=True):
            grid = np.union1d(np.linspace(*window, 402)[1:-1], np.linspace(low, high, 102)[1:-1])
            heights, colour = curves.exact(closed.posterior_law(places[i]), grid), SERIES[codes[i]]
            panel.plot(grid, heights, color=colour, linewidth=1.7, label=curves.POSTERIOR)
            panel.fill_between(grid, heights, color=colour, alpha=0.15, linewidth=0)
        entries |= method_rows(panel, {m: x[own] for m, x in marks.items()}, y, -0.2, window)
        panel.set_yticks(y, [plain(arms[code], 24) for code in codes[own]], fontweight="bold")
        for text, code in zip(panel.get_yticklabels(), codes[own], strict=True):
            text.set_color(SERIES[code])
        panel.set(xlim=window, ylim=(y[-1] - 0.15, 1.06), xlabel=plain(names[k]))
        panel.tick_params(axis="y", length=0, pad=7)
        panel.spines["left"].set_visible(False)
    canvas.legend(figure, entries)
    return figure, "Each curve is a posterior, scaled to peak at one. Bars are 95% intervals."


@numerics()
def plot_parameters(fits: Triptych, parameters: Sequence[str] | None = None) -> Figure:
    """A panel for each of a few parameters, or a row for each of many."""
    layout, table = fits._problem.layout, fits.summary()
    places = np.flatnonzero(layout.shown)[layout.order]
    if not len(places):
        raise ModelError("This fit has no segments or levels yet, so there is nothing to draw.")
    if parameters is not None:
        rows = chosen_rows(table.index, parameters)
    else:
        rows = np.flatnonzero(~layout.fixed[places] | layout.fixed[places].all())
    closed, total, which = fits._problem.closed_form, len(rows), "first"
    segmented = closed is not None and closed.segments is not None
    few = segmented and len(table.index[rows].droplevel(-1).unique()) <= len(SERIES)
    if closed is not None and segmented and not few and parameters is None:
        width, which = len(closed.parameter_names), "highest"
        rows = (width * highest_segments(closed)[:, None] + np.arange(width)).ravel()
    rows = rows[:MOST_ROWS]
    labels, marks = table.index[rows], marks_of({m: table[m].iloc[rows] for m in fits.methods})
    kinds = len(labels.unique(-1)) if segmented else 0
    if few and len(rows) > kinds and kinds <= _MOST_PANELS:
        figure, note = _arms(fits, labels, places[rows], marks)
    elif len(rows) <= _MOST_PANELS and (few or not segmented):
        figure, note = _panels(fits, labels, places[rows], marks)
    elif kinds == 1:
        figure, note = forest(labels.droplevel(-1), marks, shared=True, null=None)
        figure.axes[0].set_xlabel(plain(labels[0][-1]))
        note = "Bars are 95% intervals."
    else:
        figure, note = forest(labels, marks, shared=False)
        note = "Bars are 95% intervals." + note
    note += arrows(figure)
    if total > len(rows):
        note += f" These are the {which} {len(rows)} of {total:,}; name others in `parameters`."
    canvas.caption(
        figure, note + "".join(f" {SHORT_NAMES[m]} has no answer." for m in fits.missing)
    )
    return figure
