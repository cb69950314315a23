"""Each method's predictions against one predictor, on shared axes, with the data."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from triptych import limits
from triptych.inference.predicting import prediction
from triptych.models.protocol.rows import Groups
from triptych.plots import canvas
from triptych.plots.canvas import COLOURS, GREY, INK, MARKERS, SERIES, plain
from triptych.plots.sweeps import Points, Sweep, sweep
from triptych.results.printing import METHOD_NAMES, number
from triptych.results.side_by_side import METHODS, Triptych
from triptych.runtime import numerics

_MOST_VARIABLES, _MOST_HELD = 4, 8
_SHADES = {"": 0.13, "mean_": 0.33}


def _written(value: Any) -> str:
    return plain(number(value) if isinstance(value, float) else value, 24)


def _outcome(panel: Axes, across: Sweep, table: pd.DataFrame, method: str) -> None:
    x, colour, table = across.x, COLOURS[method], table / (across.trials or 1)
    for prefix in ["mean_"] if across.rows.binary else _SHADES:
        ends = table[f"{prefix}lower"], table[f"{prefix}upper"]
        if across.levels is None:
            panel.fill_between(x, *ends, color=colour, alpha=_SHADES[prefix], linewidth=0)
        else:
            panel.bar(x, ends[1] - ends[0], 0.6, ends[0], color=colour, alpha=_SHADES[prefix])
    style: dict[str, Any] = {}
    if across.levels:
        style = {"linestyle": "", "marker": MARKERS[method], "markersize": 6 if len(x) < 15 else 3}
    panel.plot(x, table["mean"], color=colour, linewidth=2, zorder=3, label="mean", **style)


def _data(panel: Axes, points: Points, k: int, jitter: bool) -> dict[str, Artist]:
    x = points.x + jitter * np.random.default_rng(0).uniform(-0.2, 0.2, len(points.x))
    areas = np.clip(14 * points.weights / points.weights.mean(), 3, 150)
    alpha, entries = float(np.clip(6 / np.sqrt(len(x)), 0.15, 0.7)), dict[str, Artist]()
    for label, own, marker in (("data", ~points.censored, "o"), ("censored", points.censored, "^")):
        if own.any():
            panel.scatter(
                x[own], points.y[k, own], areas[own], INK, marker=marker, alpha=alpha, linewidths=0
            )
            entries[label] = Line2D([], [], color=INK, marker=marker, markersize=4, linestyle="")
    return entries


def _classes(panel: Axes, across: Sweep, table: pd.DataFrame) -> dict[str, Artist]:
    """Each class's probability, with its observed share in a few bins of the predictor."""
    entries, shares = dict[str, Artist](), None
    if (points := across.points) is not None:
        few = across.levels or len(np.unique(points.x)) <= 8
        bins = points.x if few else pd.qcut(points.x, 6, labels=False, duplicates="drop")
        weighted = np.vstack([points.x, points.y, np.ones(len(points.x))]) * points.weights
        sums = pd.DataFrame(weighted.T).groupby(bins).sum().to_numpy()
        shares = sums[:, :-1] / sums[:, -1:]
    for k, name in enumerate(table):
        colour, dashes = SERIES[k % len(SERIES)], ("-", "--", ":", "-.")[k // len(SERIES) % 4]
        style: dict[str, Any] = {"linestyle": dashes}
        if across.levels:
            style = {"linestyle": "", "marker": "_", "markersize": 18, "markeredgewidth": 2}
        [entries[plain(name)]] = panel.plot(across.x, table[name], color=colour, **style)
        if shares is not None:
            panel.scatter(shares[:, 0], shares[:, k + 1], 16, colour)
    if shares is not None:
        entries["observed share"] = Line2D([], [], color=GREY, marker="o", linestyle="")
    panel.set_ylim(-0.03, 1.03)
    return entries


def _note(across: Sweep) -> str:
    held = [f"{plain(name, 24)} = {_written(value)}" for name, value in across.held.items()]
    notes = []
    if held:
        more = f", and {len(held) - _MOST_HELD} more" * (len(held) > _MOST_HELD)
        notes.append(f"Held fixed: {', '.join(held[:_MOST_HELD])}{more}.")
    if (points := across.points) is not None and points.total > len(points.x):
        notes.append(f"The data are a random {len(points.x):,} of {points.total:,} rows.")
    if points is not None and points.rescaled:
        notes.append("The data are rescaled to that offset.")
    if across.hidden_levels:
        notes.append(f"{across.hidden_levels:,} more levels are not shown.")
    if not across.rows.classes and len(across.rows.names) > _MOST_VARIABLES:
        notes.append(f"These are the first {_MOST_VARIABLES} observed variables.")
    return " ".join(notes)


@numerics()
def plot_predictions(
    fits: Triptych, column: str, level: float = 0.95, groups: Groups = None
) -> Figure:
    """Three panels, and a row of them for each observed variable of a Custom model."""
    level, across = limits.probability(level), sweep(fits._problem, column, groups)
    rows, entries, note = across.rows, dict[str, Artist](), _note(across)
    names = [fits._problem.outcome.label] if rows.classes else rows.names[:_MOST_VARIABLES]
    figure, axes = canvas.panels(3 * len(names), 3, (3.5, 3.1), sharex=True, sharey="row")
    if not rows.classes:
        entries["mean"] = Line2D([], [], color=GREY, linewidth=2)
        entries[f"{100 * level:g}% interval of the mean"] = Patch(color=GREY, alpha=0.55)
    if not (rows.classes or rows.binary):
        entries[f"{100 * level:g}% of new outcomes"] = Patch(color=GREY, alpha=0.2)
    for m, method in enumerate(METHODS):
        axes[m].set_title(METHOD_NAMES[method], color=COLOURS[method], fontsize=11)
        table = pd.DataFrame()
        if method in fits.methods:
            table = prediction.predict(forecast := fits[method]._result.forecast(rows), level)
            if any(finding.code == "undefined_moment" for finding in forecast.findings):
                forecast.all_medians = True
                table = prediction.predict(forecast, level)
                note += " The Bayes line is the median of the mean, whose tails are too heavy."
        if table.empty or table.isna().mean(axis=None) > 0.9:
            words = "no answer" if table.empty else "not determined by these data"
            axes[m].text(0.5, 0.9, words, color=GREY, ha="center", transform=axes[m].transAxes)
        if table.empty:
            continue
        for k, panel in enumerate(axes[m::3]):
            if rows.classes:
                entries |= _classes(panel, across, table)
                continue
            own = table[names[k]] if len(rows.names) > 1 else table
            _outcome(panel, across, own.replace([np.inf, -np.inf], np.nan), method)
            if across.points is not None:
                entries |= _data(panel, across.points, k, across.levels is not None)
    kind = "probability of " if rows.classes or rows.binary else "share of " * bool(across.trials)
    for panel, name in zip(axes[::3], names, strict=True):
        panel.set_ylabel(kind + plain(name, 30))
    for panel in axes[-3:]:
        panel.set_xlabel(plain(column))
        if across.levels is not None:
            labels = [_written(value) for value in across.levels]
            crowded = len(labels) * max(map(len, labels)) > 32
            size = 9 if len(labels) < 20 else 6
            panel.set_xticks(across.x, labels, rotation=90 * crowded, fontsize=size)
            panel.set_xlim(-0.6, len(labels) - 0.4)
    for panel in axes:
        panel.use_sticky_edges = False
    canvas.legend(figure, entries, 5 if not rows.classes else None)
    canvas.caption(figure, note.strip())
    return figure
