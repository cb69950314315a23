"""The weights of competing models."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from triptych.errors import ModelError
from triptych.workflows.averaging import Average

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_MODELS = 60
_COLUMNS = {"probability": "posterior probability", "stacking_weight": "stacking weight"}


def _weights(source: object) -> pd.DataFrame:
    """A column for each kind of weight that the source holds."""
    if isinstance(source, Average):
        return source.weights.to_frame(f"{source.method} weight")
    table = source if isinstance(source, pd.DataFrame) else pd.DataFrame()
    weights = table.filter(list(_COLUMNS)).rename(columns=_COLUMNS)
    if "aic" in table:
        support = np.exp((table["aic"].min() - table["aic"]) / 2)
        weights["Akaike weight"] = support / support.sum()
    if (weights := weights.dropna(axis=1, how="all")).empty:
        raise ModelError(
            "`plot_weights` takes what tp.average returns, or a table from tp.compare that has "
            "`probability`, `stacking_weight` or `aic`."
        )
    return weights


def plot_weights(table_or_average: pd.DataFrame | Average) -> Figure:
    """Each model's weight, the heaviest first, with a panel for each way of weighing.

    Parameters
    ----------
    table_or_average
        From `compare`, whose `aic` is shown as Akaike weights, or from `average`.

    Examples
    --------
    >>> tosses = [1] * 9 + [0]
    >>> fair, any_ = (tp.fit_bayes(tp.BetaBinomial(a, a), tosses) for a in (1000, 1))
    >>> table = tp.compare({"fair": fair, "any": any_}, data=tosses)
    >>> tp.plot_weights(table).savefig(tmp_path / "weights.png")
    """
    from triptych.plots import canvas

    every = _weights(table_or_average)
    shown = every.sort_values(list(every), ascending=False).head(_MOST_MODELS)
    y, size = np.arange(len(shown)), (3.4, 0.28 * len(shown) + 0.5)
    figure, axes = canvas.panels(shown.shape[1], 3, size, sharey=True)
    for panel, (name, weights) in zip(axes, shown.items(), strict=True):
        colour = canvas.COLOURS["ml" if name == "Akaike weight" else "bayes"]
        bars = panel.barh(y, weights.fillna(0), 0.65, color=colour)
        labels = ["none" if np.isnan(weight) else f"{weight:.2f}" for weight in weights]
        panel.bar_label(bars, labels, padding=3, fontsize=8.5)
        panel.set(xlim=(0, 1.15), xticks=[0, 0.5, 1], xlabel=name, ylim=(len(y) - 0.4, -0.6))
    axes[0].set_yticks(y, [canvas.plain(name) for name in shown.index])
    if len(every) > len(shown):
        canvas.caption(figure, f"These are the heaviest {len(shown)} of {len(every):,} models.")
    return figure
