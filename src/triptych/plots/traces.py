"""The path of each Markov chain."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from triptych.errors import ModelError
from triptych.inference.sampling.sample import Sample
from triptych.plots import canvas
from triptych.plots.canvas import INK, SERIES, plain
from triptych.plots.choosing import chosen_rows
from triptych.results.fits import Fit
from triptych.runtime import numerics

_USUAL_PANELS, _MOST_PANELS, _MOST_DRAWS = 12, 60, 1000


@numerics()
def plot_trace(fit: Fit, parameters: Sequence[str] | None = None) -> Figure:
    """A panel for each parameter, with its checks. Of many, those with the worst R-hat."""
    sample, layout = fit._posterior("plot_trace"), fit._problem.layout
    if not isinstance(sample, Sample):
        raise ModelError("This posterior is exact, so it has no chains to draw. See `posterior`.")
    table, places, notes = fit.summary(), np.flatnonzero(layout.shown)[layout.order], []
    if parameters is None:
        rows, most = np.flatnonzero(~layout.fixed[places]), _USUAL_PANELS
    else:
        rows, most = chosen_rows(table.index, parameters), _MOST_PANELS
    if len(rows) > most:
        notes.append(f"These are the {most} of {len(rows):,} parameters with the highest R-hat.")
        rows = rows[np.sort(np.argsort(-table["r_hat"].to_numpy()[rows])[:most])]
    length = sample.chains.shape[1]
    steps = np.arange(0, length, -(-length // _MOST_DRAWS))
    diverged = np.flatnonzero(sample.recorded["diverging"].any(axis=0))
    figure, axes = canvas.panels(len(rows), 2 if len(rows) == 4 else 3, (3.7, 1.9))
    entries: dict[str, Artist] = {}
    for panel, row in zip(axes, rows, strict=True):
        for c, chain in enumerate(sample.chains[:, steps, places[row]]):
            [line] = panel.plot(steps, chain, color=SERIES[c % len(SERIES)], lw=0.5, alpha=0.75)
            if len(sample.chains) <= len(SERIES):
                entries[f"chain {c}"] = line
        if len(diverged):
            foot = panel.get_xaxis_transform()
            entries["divergence"] = panel.vlines(diverged, 0, 0.06, INK, transform=foot)
        checks = "R-hat {r_hat:.3f}, bulk ESS {ess_bulk:,.0f}".format(**table.iloc[row])
        title = plain(table.index[row], 36), "fixed" if layout.fixed[places[row]] else checks
        panel.set_title("\n".join(title), fontsize=9.5)
    canvas.legend(figure, entries)
    for handle in figure.legends[0].get_lines():
        handle.set_linewidth(2)
    advice = "Draws in order. Chains that have mixed overlap in one level band."
    canvas.caption(figure, " ".join([advice, *notes]))
    return figure
