"""Each method's predictions against one predictor, on shared axes, with the data."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from triptych import limits
from triptych.errors import ModelError
from triptych.inference.predicting import prediction
from triptych.models.data import tables
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.rows import Groups, Rows
from triptych.plots import canvas
from triptych.plots.canvas import COLOURS, DASHES, GREY, INK, MARKERS, SERIES, plain
from triptych.plots.sweeps import Sweep, series, sweep
from triptych.results.fits import Fit
from triptych.results.printing import METHOD_NAMES, SHORT_NAMES, number
from triptych.results.side_by_side import METHODS, Triptych
from triptych.runtime import numerics

_MOST_VARIABLES, _MOST_HELD = 4, 8
_SHADES = {"": 0.13, "mean_": 0.33}
_DATA = ("data", "censored", "observed share")


def _written(value: Any) -> str:
    return plain(number(value) if isinstance(value, float) else tables.plain(value), 24)


class _Pen(NamedTuple):
    """How one curve is drawn among others."""

    colour: str
    method: str
    dashes: str
    bands: tuple[str, ...]
    """The prefixes of the intervals to shade."""
    place: int
    among: int
    """Where it stands among the curves that share a panel, and so a level's width."""


def _curve(panel: Axes, across: Sweep, table: pd.DataFrame, pen: _Pen) -> None:
    width, table = 0.6 / pen.among, table.replace([np.inf, -np.inf], np.nan) / (across.trials or 1)
    x = across.x + (across.levels is not None) * width * (pen.place - (pen.among - 1) / 2)
    for prefix in pen.bands:
        ends, shade = (table[f"{prefix}lower"], table[f"{prefix}upper"]), _SHADES[prefix]
        if across.levels is None:
            shade *= 0.55 if pen.among > 1 else 1
            panel.fill_between(x, *ends, color=pen.colour, alpha=shade, linewidth=0)
        else:
            panel.bar(
                x,
                ends[1] - ends[0],
                width * (0.8 if pen.among > 1 else 1),
                ends[0],
                color=pen.colour,
                alpha=shade,
            )
    style: dict[str, Any] = {"linestyle": pen.dashes}
    if across.levels:
        size = 6 if len(x) * pen.among < 15 else 4.5 if len(x) * pen.among < 30 else 3
        style = {"linestyle": "", "marker": MARKERS[pen.method], "markersize": size}
    panel.plot(
        x,
        table["mean"],
        color=pen.colour,
        linewidth=2 if len(x) < 150 else 0.8,
        zorder=3,
        label="mean",
        **style,
    )


def _data(
    panel: Axes, across: Sweep, k: int, chosen: Array, colour: str, lift: float
) -> dict[str, Artist]:
    if (points := across.points) is None:
        return {}
    jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(points.x))
    x, chosen = points.x + (across.levels is not None) * jitter, chosen[points.places]
    areas = np.clip(14 * points.weights / points.weights.mean(), 3, 150)
    alpha, entries = float(np.clip(6 / np.sqrt(len(x)), 0.15, 0.7)), dict[str, Artist]()
    for label, kind, marker in (
        ("data", ~points.censored, "o"),
        ("censored", points.censored, "^"),
    ):
        if (own := kind & chosen).any():
            panel.scatter(
                x[own],
                points.y[k, own] + lift * np.sign(points.y[k, own] - 0.5),
                areas[own],
                colour,
                marker=marker,
                alpha=alpha,
                linewidths=0,
            )
            entries[label] = Line2D([], [], color=INK, marker=marker, markersize=4, linestyle="")
    return entries


def _shares(panel: Axes, across: Sweep, chosen: Array) -> dict[str, Artist]:
    """Each class's observed share, in a few bins of the predictor."""
    if (points := across.points) is None or not (own := chosen[points.places]).any():
        return {}
    x = points.x[own]
    bins = x if across.levels or len(np.unique(x)) <= 8 else pd.qcut(x, 6, False, duplicates="drop")
    weighted = np.vstack([x, points.y[:, own], np.ones(len(x))]) * points.weights[own]
    sums = pd.DataFrame(weighted.T).groupby(bins).sum().to_numpy()
    middles, *shares = (sums[:, :-1] / sums[:, -1:]).T
    for k, share in enumerate(shares):
        shift = (across.levels is not None) * 0.6 / len(shares) * (k - (len(shares) - 1) / 2)
        panel.scatter(
            middles + shift, share, 16, "none", edgecolors=SERIES[k % len(SERIES)], zorder=4
        )
    marker = Line2D([], [], color=GREY, marker="o", markerfacecolor="none", linestyle="")
    return {"observed share": marker}


def _tables(fit: Fit, rows: Rows, level: float) -> tuple[list[pd.DataFrame], bool]:
    """Predictions for each observed variable or class, and whether they are medians."""
    table = prediction.predict(forecast := fit._result.forecast(rows), level)
    if rows.classes:
        ends = prediction.class_intervals(forecast, level)
        columns = [np.column_stack([table.iloc[:, k], ends[:, k]]) for k in range(len(rows.names))]
        return [
            pd.DataFrame(x, columns=["mean", "mean_lower", "mean_upper"]) for x in columns
        ], False
    if heavy := any(finding.code == "undefined_moment" for finding in forecast.findings):
        forecast.all_medians = True
        table = prediction.predict(forecast, level)
    return [table[name] for name in rows.names] if len(rows.names) > 1 else [table], heavy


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
        kind = "more levels" if across.points else "lower segments"
        notes.append(f"{across.hidden_levels:,} {kind} are not shown.")
    if not across.rows.classes and len(across.rows.names) > _MOST_VARIABLES:
        notes.append(f"These are the first {_MOST_VARIABLES} observed variables.")
    return " ".join(notes)


class _Drawing:
    """A column of panels for each method, unless they are `together`. There is a row for each
    observed variable or, for classes, for each value of `by`."""

    def __init__(
        self, fits: Triptych, column: str, groups: Groups, by: str | None, together: bool
    ) -> None:
        problem, self._together, self._by = fits._problem, together, by
        self._values, self._codes, hidden = [None], np.zeros(len(problem.covariates.table)), 0
        if by is not None:
            self._values, self._codes, hidden = series(problem, by)
        self._sweeps = [sweep(problem, column, groups, {by: x} if by else {}) for x in self._values]
        self.rows = rows = self._sweeps[0].rows
        self.notes = [
            _note(self._sweeps[0]),
            f"{hidden:,} more of {plain(by)} are not shown." * bool(hidden),
        ]
        kind = (
            "probability of "
            if rows.classes or rows.binary
            else "share of " * bool(self._sweeps[0].trials)
        )
        labels = [kind + plain(name, 30) for name in rows.names[:_MOST_VARIABLES]]
        if rows.classes:
            outcome = kind + plain(problem.outcome.label, 30)
            labels = [outcome + f"\n{self._name(x)}" * bool(by) for x in self._values]
        self._width, self.entries = 1 if together else 3, dict[str, Artist]()
        size = (7.0, 3.8) if together else (3.5, 3.1)
        self.figure, self._axes = canvas.panels(
            self._width * len(labels), self._width, size, sharex=True, sharey="row"
        )
        for panel, label in zip(self._axes[:: self._width], labels, strict=True):
            panel.set_ylabel(label)
        for panel in self._axes[-self._width :]:
            canvas.name_x(panel, column, problem.covariates.table[column])
            self._name_levels(panel)
        for panel in self._axes:
            panel.use_sticky_edges = False

    def _name(self, value: Any) -> str:
        return f"{plain(self._by, 24)} = {_written(value)}"

    def _name_levels(self, panel: Axes) -> None:
        if (levels := self._sweeps[0].levels) is not None:
            labels = [_written(value) for value in levels]
            crowded = len(labels) * max(map(len, labels)) > 32 * (1 + self._together)
            size = 9 if len(labels) < 20 else 6
            panel.set_xticks(self._sweeps[0].x, labels, rotation=90 * crowded, fontsize=size)
            panel.set_xlim(-0.6, len(labels) - 0.4)

    def _pen(self, method: str, last: bool, s: int, k: int) -> _Pen:
        """Colour tells classes, or else values of `by`, or else methods; and dashes the rest."""
        rows, m = self.rows, METHODS.index(method)
        place, count = (k, len(rows.names)) if rows.classes else (s, len(self._values))
        colour = SERIES[place % len(SERIES)] if rows.classes or self._by else COLOURS[method]
        dashes = (
            DASHES[method] if self._together else ("-", "--", ":", "-.")[place // len(SERIES) % 4]
        )
        bands: tuple[str, ...] = ("mean_",)
        if not (rows.classes or rows.binary or self._by or self._together):
            bands = ("", "mean_")
        elif self._together and count > 1 and not (last or self._sweeps[0].levels):
            bands = ()
        if self._together:
            place, count = 3 * place + m, 3 * count
        return _Pen(colour, method, dashes, bands, place, count)

    def add(self, method: str, fit: Fit | None, level: float, last: bool) -> None:
        axes = self._axes[0 if self._together else METHODS.index(method) :: self._width]
        if not self._together:
            axes[0].set_title(METHOD_NAMES[method], color=COLOURS[method], fontsize=11)
        known = False
        for s, across in enumerate(self._sweeps if fit else ()):
            assert fit is not None
            each, heavy = _tables(fit, across.rows, level)
            self.notes += [
                "The Bayes line is the median of the mean, whose tails are too heavy."
            ] * heavy
            known |= bool(each[0]["mean"].notna().mean() > 0.1)
            for k, table in enumerate(each if self.rows.classes else each[: len(axes)]):
                panel, pen = axes[s if self.rows.classes else k], self._pen(method, last, s, k)
                _curve(panel, across, table, pen)
                self._explain(pen, s, k, level)
                if (last or not self._together) and not self.rows.classes:
                    colour = pen.colour if self._by else INK
                    self.entries |= _data(
                        panel, across, k, self._codes == s, colour, 0.02 * s * self.rows.binary
                    )
            if self.rows.classes and (last or not self._together):
                self.entries |= _shares(axes[s], across, self._codes == s)
                axes[s].set_ylim(-0.03, 1.03)
        words = "not determined by these data" if fit else "no answer"
        if not known and self._together:
            self.notes.append(f"{SHORT_NAMES[method]}: {words}.")
        elif not known:
            axes[0].text(0.5, 0.9, words, color=GREY, ha="center", transform=axes[0].transAxes)

    def _explain(self, pen: _Pen, s: int, k: int, level: float) -> None:
        coloured, entries = self.rows.classes or self._by, self.entries
        if coloured:
            label = plain(self.rows.names[k]) if self.rows.classes else self._name(self._values[s])
            entries[label] = Line2D([], [], color=pen.colour, linewidth=2)
        if self._together:
            style: dict[str, Any] = {"linestyle": pen.dashes}
            if self._sweeps[0].levels:
                style = {"linestyle": "", "marker": MARKERS[pen.method]}
            entries[SHORT_NAMES[pen.method]] = Line2D(
                [], [], color=GREY if coloured else pen.colour, **style
            )
        elif not coloured:
            entries["mean"] = Line2D([], [], color=GREY, linewidth=2)
        whose = f", by {SHORT_NAMES[pen.method]}" * bool(
            self._together and coloured and not self._sweeps[0].levels
        )
        for prefix in pen.bands[::-1]:
            what = f"interval of the mean{whose}" if prefix else "of new outcomes"
            entries[f"{100 * level:g}% {what}"] = Patch(color=GREY, alpha=1.6 * _SHADES[prefix])


@numerics()
def plot_predictions(
    fits: Triptych, column: str, level: float, groups: Groups, by: str | None, together: bool
) -> Figure:
    if by == column:
        raise ModelError(f"`by` must be another predictor than {column!r}.")
    level, drawing = limits.probability(level), _Drawing(fits, column, groups, by, together)
    for method in METHODS:
        fit = fits[method] if method in fits.methods else None
        drawing.add(method, fit, level, method == fits.methods[-1])
    entries = sorted(
        drawing.entries.items(),
        key=lambda item: (
            item[0] in _DATA,
            isinstance(item[1], Patch),
            item[0] in SHORT_NAMES.values(),
        ),
    )
    canvas.legend(drawing.figure, dict(entries), 5 if len(entries) <= 5 and not together else None)
    canvas.caption(drawing.figure, " ".join(filter(None, dict.fromkeys(drawing.notes))))
    return drawing.figure
