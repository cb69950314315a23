"""The learning curve."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from triptych.errors import ModelError
from triptych.results.printing import SHORT_NAMES
from triptych.runtime import numerics

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LOSSES = {"rmse": "root mean squared error", "brier": "Brier score"}


def _keep_in_view(panel: Axes, scores: pd.DataFrame, bad: int) -> tuple[float, float]:
    """An overfitted score can be thousands of times the others, and must not flatten them."""
    values = scores.to_numpy(float).ravel()
    values = bad * values[np.isfinite(values)]
    if not len(values):
        return panel.get_ylim()
    best = values.min()
    worst = min(values.max(), best + (4 * (np.quantile(values, 0.7) - best) or np.inf))
    margin = 0.08 * ((worst - best) or abs(best) or 1.0)
    low, high = sorted([bad * (best - margin), bad * (worst + margin)])
    return panel.set_ylim(low, high)


@numerics()
def plot_learning_curve(curve: pd.DataFrame) -> Figure:
    """Each method's scores, held out and in training, as the training rows grow.

    Parameters
    ----------
    curve
        From `learning_curve`.

    Examples
    --------
    >>> curve = tp.learning_curve(tp.GammaPoisson(1, 1), [3, 1, 4, 1, 5] * 8, [4, 32], seed=1)
    >>> tp.plot_learning_curve(curve).savefig(tmp_path / "curve.png")
    """
    from matplotlib.lines import Line2D

    from triptych.plots import canvas

    sound = isinstance(curve, pd.DataFrame) and curve.index.names == ["rows", "method"]
    if not sound or curve.empty or not {"elpd", "train_elpd", "se"} <= set(curve):
        raise ModelError("`plot_learning_curve` takes the table that tp.learning_curve returns.")
    scores = {"elpd": "log predictive density per observation"}
    scores |= {
        name: label for name, label in _LOSSES.items() if {name, f"train_{name}"} <= {*curve}
    }
    figure, axes = canvas.panels(len(scores), 2, (4.9, 3.5))
    sizes, entries, clipped = curve.index.unique("rows"), {}, False
    for panel, (score, label) in zip(axes, scores.items(), strict=True):
        bad = -1 if score == "elpd" else 1
        view = _keep_in_view(panel, curve[[score, f"train_{score}"]], bad)
        for method, own in curve.groupby("method", sort=False):
            if own[score].isna().all():
                continue
            x, y, colour = own.index.get_level_values("rows"), own[score], canvas.COLOURS[method]
            marker = canvas.MARKERS[method]
            [entries[SHORT_NAMES[method]]] = panel.plot(
                x, y, color=colour, marker=marker, markersize=4, label=SHORT_NAMES[method]
            )
            panel.plot(x, own[f"train_{score}"], color=colour, linestyle="--", linewidth=1)
            if score == "elpd":
                ends = y - own["se"], y + own["se"]
                panel.fill_between(x, *ends, color=colour, alpha=0.1, linewidth=0)
            off = ((y < view[0]) | (y > view[1])).to_numpy()
            if off.any():
                arrow, clipped = "^" if bad > 0 else "v", True
                panel.plot(x[off], y[off].clip(*view), arrow, color=colour, clip_on=False)
        panel.set(xscale="log", xlabel="training rows", ylabel=label)
        panel.set_title("higher is better" if bad < 0 else "lower is better", fontsize=10)
        if len(sizes) <= 10:
            panel.set_xticks(sizes, [f"{size:,}" for size in sizes])
            panel.minorticks_off()
    entries["held out"] = Line2D([], [], color=canvas.GREY)
    entries["in training"] = Line2D([], [], color=canvas.GREY, linestyle="--", linewidth=1)
    canvas.legend(figure, entries)
    arrows = " An arrow is a score beyond the edge." * clipped
    canvas.caption(figure, f"Bands reach one standard error either way.{arrows}")
    return figure
