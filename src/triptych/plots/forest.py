"""Estimates as marks on their intervals, a row for each quantity."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from triptych.models.numerics.arrays import Array
from triptych.plots import canvas
from triptych.plots.canvas import COLOURS, GREY, MARKERS, plain
from triptych.results.printing import SHORT_NAMES

MOST_ROWS = 80

type Marks = dict[str, Array]
"""By method: the estimate, the two ends of its interval, and the sd, along the last axis."""


def figures(value: float, width: float) -> str:
    """To about a hundredth of an interval's width, so that estimates that differ print apart."""
    if np.isnan(value):
        return "none"
    decimals = 1 - np.floor(np.log10(width / 8))
    text = f"{value:,.{max(int(decimals), 0)}f}" if -6 < decimals < 7 else f"{value:.4g}"
    return text.replace("inf", "∞").replace("-", "−")


def marks_of(tables: dict[Any, pd.DataFrame]) -> Marks:
    return {m: x[["estimate", "lower", "upper", "sd"]].to_numpy(float) for m, x in tables.items()}


def mark(panel: Axes, method: str, own: Array, y: Array, window: tuple[float, float]) -> Artist:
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


def method_rows(
    panel: Axes, marks: Marks, y: Array, height: float, window: tuple[float, float]
) -> dict[str, Artist]:
    """The methods' marks, one above another within each row's `height`."""
    shifts = 0.28 * height * (np.arange(len(marks)) - (len(marks) - 1) / 2)
    pairs = zip(marks.items(), shifts, strict=True)
    return {SHORT_NAMES[m]: mark(panel, m, own, y + shift, window) for (m, own), shift in pairs}


def arrows(figure: Figure) -> str:
    """A sentence on them, if there are any."""
    found = any(line.get_marker() in ("<", ">") for panel in figure.axes for line in panel.lines)
    return " An arrow is an estimate beyond the edge." * found


def forest(
    labels: pd.Index, marks: Marks, shared: bool, null: float | None = 0.0, log: bool = False
) -> tuple[Figure, str]:
    """Unless the axis must be `shared`, rows may each get their own. A grey line marks `null`."""
    figure, [panel] = canvas.panels(
        1, 1, (9.0, (0.29 if len(labels) > 8 else 0.45) * len(labels) + 0.7)
    )
    method, last = list(marks.items())[-1]
    y, widths = np.arange(len(labels)), last[:, 2] - last[:, 1]
    known = np.isfinite(widths) & (widths > 0)
    low, high = (last[known, 1].min(), last[known, 2].max()) if known.any() else (-1.0, 1.0)
    note, nulls = "", np.full(len(labels), np.nan if null is None else null)
    if not shared and known.any() and high - low > 25 * np.median(widths[known]):
        # In mixed units most intervals would shrink to dots, so each row gets a scale of its own.
        centre, unit = last[:, :1], np.where(known, widths / 2, np.nan)[:, None]
        marks = {m: (own - centre) / unit for m, own in marks.items()}
        window, nulls = (-3.0, 3.0), (-centre / unit)[:, 0]
        name = SHORT_NAMES[method]
        panel.set_xlabel(f"distance from the {name} estimate, in halves of its interval")
        note = " Each row has its own scale, on which a grey tick marks zero."
    else:
        if shared and null is not None:
            low, high = min(low, null), max(high, null)
        window = low - 0.15 * (high - low), high + 0.15 * (high - low)
        if log and low > 0:
            window = low * (low / high) ** 0.15, high * (high / low) ** 0.15
            _logarithmic(panel, high / low)
    panel.vlines(nulls, y - 0.5, y + 0.5, GREY, linewidth=1)
    for row in y[::2]:
        panel.axhspan(row - 0.5, row + 0.5, color="#F3F3F3", linewidth=0, zorder=0)
    entries = method_rows(panel, marks, y, 1.0, window)
    panel.set(xlim=window, ylim=(len(y) - 0.5, -0.5))
    panel.set_yticks(y, [plain(label) for label in labels])
    beside = panel.secondary_yaxis("right")
    written = [[figures(v, w) for v in row[:3]] for row, w in zip(last, widths, strict=True)]
    beside.set_ticks(
        y, ["{} ({} to {})".format(*row).replace(" (none to none)", "") for row in written]
    )
    beside.tick_params(length=0, labelsize=8.5, labelcolor=COLOURS[method])
    beside.spines["right"].set_visible(False)
    canvas.legend(figure, entries)
    return figure, note


def _logarithmic(panel: Axes, span: float) -> None:
    """With plain numbers for ticks, however narrow the range."""
    panel.set_xscale("log")
    steps = (1, 2, 5) if span < 1e3 else (1,)
    panel.xaxis.set_major_locator(
        ticker.AutoLocator() if span < 6 else ticker.LogLocator(subs=steps)
    )
    panel.xaxis.set_major_formatter("{x:g}")
    panel.xaxis.set_minor_locator(ticker.NullLocator())
