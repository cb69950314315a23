"""Predictive checks: the observed outcomes among those that the fit would have produced."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from triptych.errors import DataError
from triptych.inference.predicting import prediction
from triptych.models.data import tables
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.problem import Problem
from triptych.plots import canvas
from triptych.plots.canvas import COLOURS, INK, plain
from triptych.results.fits import Fit
from triptych.results.printing import SHORT_NAMES
from triptych.runtime import numerics

_MOST_ROWS, _MOST_VARIABLES, _BINS, _DRAWS = 5000, 6, 40, 400
_BAND = [0.05, 0.5, 0.95]


def _observations(problem: Problem, data: Any, rng: Random) -> tuple[pd.DataFrame | None, str]:
    """A row for each observation, weights spelled out; a random few thousand of very many."""
    if not problem.covariates.divisible:
        return None if data is None else tables.as_frame(data), ""
    if data is None and problem.data is None:
        raise DataError("A conjugate fit keeps no rows. Pass them again: plot_check(data).")
    frame = problem.data if data is None else problem.model.clean(data).frame
    assert frame is not None
    if frame.empty:
        raise DataError("There are no complete rows to check.")
    name, weights = problem.outcome.weights, problem.outcome.row_weights(frame)
    total, note = tables.numbers_or_ones(frame, name).sum(), ""
    weights = weights * (total / weights.sum())
    if total > _MOST_ROWS or (weights % 1).any():
        # Systematic sampling in a random order, which repeats a row only as its weight demands.
        order, count = rng.permutation(len(frame)), int(np.clip(total, 1, _MOST_ROWS))
        marks = (np.arange(count) + rng.random()) * total / count
        chosen = order[np.searchsorted(np.cumsum(weights[order]), marks)]
        note = f" These are a random {count:,} of {total:,.0f} observations."
        if problem.outcome.sampling_weights:
            note = f" These are {count:,} rows, drawn in proportion to their sampling weights."
    else:
        chosen = np.repeat(np.arange(len(frame)), weights.astype(int))
    return frame.iloc[chosen].assign(**({name: 1.0} if name else {})), note


def _compare(
    panel: Axes, x: Array, observed: Array, simulated: Array, colour: str, width: float
) -> list[Artist]:
    """Observed statistics as dots, on the range of the simulated ones, which are by column."""
    low, middle, high = np.quantile(simulated, _BAND, axis=1)
    band = panel.bar(x, high - low, width, low, color=colour, alpha=0.3, linewidth=0)
    panel.hlines(middle, x - width / 2, x + width / 2, colour)
    panel.use_sticky_edges = False
    [dots] = panel.plot(x, observed, "o", color=INK, markersize=4.5, label="observed")
    return [dots, band[0]]


def _frequencies(panel: Axes, y: Array, draws: Array, edges: Array, colour: str) -> list[Artist]:
    """The end bins take whatever lies beyond them."""
    codes = np.searchsorted(edges[1:-1], np.column_stack([y, draws]), side="right")
    counts = np.column_stack([np.bincount(own, minlength=len(edges) - 1) for own in codes.T])
    panel.set_ylabel("observations")
    panel.axhline(0, color="#DDDDDD", linewidth=0.8, zorder=0)
    x, width = (edges[1:] + edges[:-1]) / 2, min(0.85, len(edges) / 10) * (edges[1] - edges[0])
    return _compare(panel, x, counts[:, 0], counts[:, 1:], colour, width)


def _edges(y: Array, draws: Array, discrete: bool) -> Array:
    """Bins for the data, and for where the fit strays from them: below zero, say."""
    low, high = np.quantile(y, [0.002, 0.998], method="inverted_cdf")
    reach = (high - low) or 1.0
    ends = np.quantile(draws, [0.002, 0.998], method="inverted_cdf")
    low, high = np.fmax(min(low, ends[0]), low - reach), np.fmin(max(high, ends[1]), high + reach)
    if discrete:
        step = np.ceil((high - low + 1) / _BINS)
        return np.asarray(np.arange(low, high + step + 1, step) - 0.5)
    count = int(np.clip(1.5 * np.sqrt(len(y)), 6, _BINS))
    return np.asarray(np.linspace(low, high if high > low else low + 1, count + 1))


def _calibration(panel: Axes, y: Array, draws: Array, risk: Array, colour: str) -> list[Artist]:
    """Any fit with an intercept gets the number of successes right, so bin them by risk."""
    count = int(np.clip(len(y) // 12, 3, 10))
    few = len(np.unique(risk)) <= count
    bins = risk if few else pd.qcut(risk, count, labels=False, duplicates="drop")
    means = pd.DataFrame(np.column_stack([risk, y, draws])).groupby(bins).mean().to_numpy()
    panel.set_ylabel("share of successes")
    width = (np.ptp(means[:, 0]) or 1.0) / 50
    return _compare(panel, means[:, 0], means[:, 1], means[:, 2:], colour, width)


def _survival(panel: Axes, times: Array, seen: Array, draws: Array, colour: str) -> list[Artist]:
    """Simulated durations are never censored, so they are set against Kaplan and Meier's curve."""
    grid = np.linspace(0, times.max(), 200)
    ended = np.array([np.searchsorted(own, grid, side="right") for own in np.sort(draws.T)])
    low, middle, high = np.quantile(1 - ended / len(times), _BAND, axis=0)
    band = panel.fill_between(grid, low, high, color=colour, alpha=0.3, linewidth=0)
    panel.plot(grid, middle, color=colour)
    curve = stats.ecdf(stats.CensoredData.right_censored(times, ~seen)).sf
    x, y = np.append(0, curve.quantiles), np.append(1, curve.probabilities)
    [steps] = panel.step(x, y, where="post", color=INK, label="observed")
    panel.set_ylabel("share still without the event")
    return [steps, band]


@numerics()
def plot_check(fit: Fit, data: Any = None) -> Figure:
    """Frequencies; calibration for a binary outcome; survival curves for a censored one."""
    problem, colour, rng = fit._problem, COLOURS[fit.method], np.random.default_rng(0)
    frame, note = _observations(problem, data, rng)
    rows = problem.rows(frame, scored=frame is not None)
    forecast = fit._result.forecast(rows)
    if not rows.usable.any() or forecast.undetermined[0].all():
        raise DataError("The fit can predict none of these rows, so there is nothing to check.")
    assert rows.observed is not None
    count = int(np.clip(4e6 // max(rows.usable.sum(), problem.layout.size), 40, _DRAWS))
    known = ~forecast.undetermined[0]
    samples = [np.asarray(own, float)[known] for own in forecast.sample(count, rng)]
    observed = rows.observed[:, known]
    names = [problem.outcome.label] if rows.classes else rows.names[:_MOST_VARIABLES]
    figure, axes = canvas.panels(len(names), 2, (4.6, 3.2))
    for k, (panel, name) in enumerate(zip(axes, names, strict=True)):
        y, draws = observed[k], samples[k]
        panel.set_xlabel(plain(name))
        if rows.classes:
            edges = np.arange(len(rows.names) + 1) - 0.5
            handles = _frequencies(panel, observed.argmax(axis=0), draws, edges, colour)
            labels = [plain(level, 20) for level in rows.names]
            panel.set_xticks(edges[1:] - 0.5, labels, rotation=90 * (len("".join(labels)) > 50))
        elif rows.binary and np.ptp(risk := prediction.means(forecast)[rows.usable, 0][known]):
            handles = _calibration(panel, y, draws, risk.round(12), colour)
            panel.set_xlabel(f"predicted probability of {plain(name)}")
        elif np.isnan(y).any() and (event := problem.outcome.event):
            assert frame is not None
            times = np.asarray(problem.rows(frame.assign(**{event: 1.0}), scored=True).observed)
            handles = _survival(panel, times[0, known], ~np.isnan(y), draws, colour)
        else:
            handles = _frequencies(panel, y, draws, _edges(y, draws, rows.discrete[k]), colour)
            panel.locator_params(axis="x", integer=rows.discrete[k], min_n_ticks=1)
    simulated = f"median and 90% of {count} data sets simulated by {SHORT_NAMES[fit.method]}"
    canvas.legend(figure, dict(zip(("observed", simulated), handles, strict=True)), 2)
    canvas.caption(
        figure, f"Where the model suits the data, most observed values lie in the shade.{note}"
    )
    return figure
