"""The signature picture: each parameter as the three methods see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from triptych.errors import ModelError
from triptych.models.numerics.arrays import Array
from triptych.plots import canvas, curves
from triptych.plots.canvas import COLOURS, GREY, MARKERS, plain
from triptych.plots.choosing import chosen_rows
from triptych.results.printing import SHORT_NAMES
from triptych.results.side_by_side import Triptych
from triptych.runtime import numerics

_MOST_PANELS, _MOST_ROWS = 12, 80
_STYLES: dict[str, dict[str, Any]] = {
    curves.PRIOR: {"color": GREY, "linestyle": ":"},
    curves.PROFILE: {"color": COLOURS["ml"]},
    curves.APPROXIMATION: {"color": COLOURS["ml"], "linestyle": "--"},
    curves.POSTERIOR: {"color": COLOURS["bayes"]},
}

type _Marks = dict[str, Array]
"""By method: the estimate, the two ends of its interval, and the sd, along the last axis."""


def _figures(value: float, width: float) -> str:
    """To about a hundredth of an interval's width, so that estimates that differ print apart."""
    if np.isnan(value):
        return "none"
    decimals = 1 - np.floor(np.log10(width / 8))
    text = f"{value:,.{max(int(decimals), 0)}f}" if -6 < decimals < 7 else f"{value:.4g}"
    return text.replace("inf", "∞").replace("-", "−")


def _window(marks: _Marks, lower: float, upper: float) -> tuple[float, float]:
    """About the last method's interval, widened for the others unless they would dwarf it."""
    values = np.array([own[:3] for own in reversed(marks.values())])
    finite = [row[np.isfinite(row)] for row in values if np.isfinite(row).any()] or [np.zeros(1)]
    low, high = finite[0].min(), finite[0].max()
    width = (high - low) or abs(low) or 1.0
    near = np.concatenate(finite)
    near = near[(near > low - 4 * width) & (near < high + 4 * width)]
    return max(near.min() - 0.3 * width, lower), min(near.max() + 0.3 * width, upper)


def _mark(panel: Axes, method: str, own: Array, y: Array, window: tuple[float, float]) -> Artist:
    """Estimates with their intervals. One that lies outside the window is an arrow at its edge."""
    (estimate, lower, upper), colour = own.T[:3], COLOURS[method]
    panel.hlines(y, np.clip(lower, *window), np.clip(upper, *window), colour, linewidth=1.4)
    style: dict[str, Any] = {"color": colour, "linestyle": "", "clip_on": False, "zorder": 3}
    below, above = estimate < window[0], estimate > window[1]
    for beyond, edge, arrow in zip((below, above), window, "<>", strict=True):
        if beyond.any():
            panel.plot(np.full(beyond.sum(), edge), y[beyond], marker=arrow, markersize=7, **style)
    inside = np.where(below | above, np.nan, estimate)
    label = SHORT_NAMES[method]
    return panel.plot(inside, y, marker=MARKERS[method], markersize=5, label=label, **style)[0]


def _panels(fits: Triptych, labels: pd.Index, places: Array, marks: _Marks) -> tuple[Figure, str]:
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
            _mark(panel, method, values[None], np.array([y]), window)
        width = window[1] - window[0]
        panel.set_yticks(
            rows, [f"{SHORT_NAMES[m]} {_figures(v[0], width)}" for m, v in own.items()]
        )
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


def _forest(labels: pd.Index, marks: _Marks) -> tuple[Figure, str]:
    figure, [panel] = canvas.panels(1, 1, (9.0, 0.29 * len(labels) + 0.7))
    method, last = list(marks.items())[-1]
    y, widths = np.arange(len(labels)), last[:, 2] - last[:, 1]
    known = np.isfinite(widths) & (widths > 0)
    low, high = (last[known, 1].min(), last[known, 2].max()) if known.any() else (-1.0, 1.0)
    note, zeros = "Bars are 95% intervals.", np.zeros(len(labels))
    if known.any() and high - low > 25 * np.median(widths[known]):
        # In mixed units most intervals would shrink to dots, so each row gets a scale of its own.
        centre, unit = last[:, :1], np.where(known, widths / 2, np.nan)[:, None]
        marks = {m: (own - centre) / unit for m, own in marks.items()}
        window, zeros = (-3.0, 3.0), (-centre / unit)[:, 0]
        name = SHORT_NAMES[method]
        panel.set_xlabel(f"distance from the {name} estimate, in halves of its interval")
        note += " Each row has its own scale, on which a grey tick marks zero."
    else:
        window = low - 0.15 * (high - low), high + 0.15 * (high - low)
    panel.vlines(zeros, y - 0.5, y + 0.5, GREY, linewidth=1)
    for row in y[::2]:
        panel.axhspan(row - 0.5, row + 0.5, color="#F3F3F3", linewidth=0, zorder=0)
    shifts = 0.28 * (np.arange(len(marks)) - (len(marks) - 1) / 2)
    entries = {
        SHORT_NAMES[m]: _mark(panel, m, own, y + shift, window)
        for (m, own), shift in zip(marks.items(), shifts, strict=True)
    }
    panel.set(xlim=window, ylim=(len(y) - 0.5, -0.5))
    panel.set_yticks(y, [plain(label) for label in labels])
    beside = panel.secondary_yaxis("right")
    written = [[_figures(v, w) for v in row[:3]] for row, w in zip(last, widths, strict=True)]
    beside.set_ticks(y, ["{} ({} to {})".format(*row) for row in written])
    beside.tick_params(length=0, labelsize=8.5, labelcolor=COLOURS[method])
    beside.spines["right"].set_visible(False)
    canvas.legend(figure, entries)
    return figure, note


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
    total, rows = len(rows), rows[:_MOST_ROWS]
    marks: _Marks = {
        method: table[method].iloc[rows][["estimate", "lower", "upper", "sd"]].to_numpy(float)
        for method in fits.methods
    }
    if len(rows) <= _MOST_PANELS:
        figure, note = _panels(fits, table.index[rows], places[rows], marks)
    else:
        figure, note = _forest(table.index[rows], marks)
    if any(line.get_marker() in ("<", ">") for panel in figure.axes for line in panel.lines):
        note += " An arrow is an estimate beyond the edge."
    if total > len(rows):
        note += f" These are the first {len(rows)} of {total:,}; name others in `parameters`."
    canvas.caption(
        figure, note + "".join(f" {SHORT_NAMES[m]} has no answer." for m in fits.missing)
    )
    return figure
