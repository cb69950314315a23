"""A conjugate posterior, narrowing as its batches arrive."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from triptych.errors import ModelError
from triptych.models.distributions.laws import Law
from triptych.models.protocol.closed_form import ClosedForm
from triptych.plots.choosing import highest_segments
from triptych.results.fits import Fit
from triptych.results.side_by_side import Triptych
from triptych.runtime import numerics

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MOST_PARAMETERS, _MOST_SEGMENTS, _MOST_CURVES = 6, 6, 7


def _posteriors(fits: Any) -> list[Fit]:
    listed = list(fits) if isinstance(fits, Iterable) else []
    if not listed or not all(isinstance(fit, Fit | Triptych) for fit in listed):
        raise ModelError("`plot_updates` takes a list of fits, one after each batch.")
    return [fit.bayes if isinstance(fit, Triptych) else fit for fit in listed]


def _history(batches: list[ClosedForm], name: str, segment: Any) -> dict[int, Law]:
    """One parameter's posterior, by batch, from when its segment and its level have been met."""
    laws = {}
    for i, closed in enumerate(batches):
        index, names = closed.segments, closed.parameter_names
        place, width = (0, 1) if index is None else (index.get_indexer([segment])[0], len(index))
        if place >= 0 and name in names:
            laws[i] = closed.posterior_law(names.index(name) * width + place)
    return laws


def _draw(left: Axes, right: Axes, counts: list[float], laws: list[Law], colour: str) -> Line2D:
    low, middle, high = np.transpose([law.quantile(np.array([0.025, 0.5, 0.975])) for law in laws])
    right.fill_between(counts, low, high, color=colour, alpha=0.2, linewidth=0)
    [line] = right.plot(counts, middle, color=colour, marker="o" * (len(laws) <= 40), markersize=3)
    shown = np.unique(np.linspace(len(laws) - 1, 0, _MOST_CURVES).round().astype(int))
    # A vague start would otherwise squeeze the last posterior into a line.
    reach = 4 * (high[-1] - low[-1])
    for i, shade in zip(shown[::-1], np.linspace(1, 0.25, len(shown)), strict=True):
        ends = laws[i].quantile(np.array([0.001, 0.999]))
        start, stop = np.clip(ends, low[-1] - reach, high[-1] + reach)
        grid = np.linspace(start, stop, 300)
        width = 2 if shade == 1 else 1.1
        left.plot(grid, laws[i].call("pdf", grid), color=colour, alpha=shade, linewidth=width)
    return line


@numerics()
def plot_updates(fits: Iterable[Fit | Triptych]) -> Figure:
    """A conjugate posterior after each batch: its density, and its median and 95% interval.

    Parameters
    ----------
    fits
        Bayes fits of one conjugate model, in the order that `update` made them.

    Examples
    --------
    >>> fits = [tp.fit_bayes(tp.BetaBinomial(2, 2), [1, 0, 1])]
    >>> for batch in ([1, 1, 0, 1], [0, 1, 1, 1]):
    ...     fits.append(fits[-1].update(batch))
    >>> tp.plot_updates(fits).savefig(tmp_path / "updates.png")
    """
    from triptych.plots import canvas

    posteriors = _posteriors(fits)
    batches = [fit._closed_form("plot_updates") for fit in posteriors]
    problems = [fit._problem for fit in posteriors]
    for model in (problem.model for problem in problems):
        if model != problems[0].model:
            raise ModelError(f"The fits must be of one model: {model} is not {problems[0].model}.")
    if not (size := problems[-1].layout.size):
        raise ModelError("The last fit has no segments or levels yet, so there is nothing to draw.")
    last, note = batches[-1], "Later posteriors are darker. The band is the 95% interval."
    names = last.parameter_names[:_MOST_PARAMETERS]
    highest = np.sort(highest_segments(last)[:_MOST_SEGMENTS])
    segments = [None] if last.segments is None else list(last.segments[highest])
    colours = [canvas.COLOURS["bayes"]] if last.segments is None else canvas.SERIES
    figure, axes = canvas.panels(2 * len(names), 2, (4.8, 2.9 if len(names) < 3 else 2.0))
    entries = {}
    for name, left, right in zip(names, axes[::2], axes[1::2], strict=True):
        for segment, colour in zip(segments, colours, strict=False):
            laws = _history(batches, name, segment)
            counts = [problems[i].count for i in laws]
            entries[canvas.plain(segment)] = _draw(left, right, counts, [*laws.values()], colour)
        left.set(xlabel=canvas.plain(name), ylabel="posterior density", yticks=[], ylim=(0, None))
        right.set(xlabel="observations so far", ylabel=canvas.plain(name))
        if problems[-1].count > 30 * problems[0].count > 0:
            right.set_xscale("log")
    if last.segments is not None:
        canvas.legend(figure, entries)
    if (shown := len(names) * len(segments)) < size:
        note += (
            f" These are {shown} of {size:,} parameters"
            + ", of the highest segments" * (len(segments) < size / len(last.parameter_names))
            + "."
        )
    canvas.caption(figure, note)
    return figure
