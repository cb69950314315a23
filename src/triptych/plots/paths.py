"""The regularisation path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from triptych.errors import ModelError
from triptych.plots.choosing import chosen_rows
from triptych.runtime import numerics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@numerics()
def plot_path(path: pd.DataFrame, parameters: Sequence[str] | None = None) -> Figure:
    """Each slope's MAP estimate as its prior loosens. The largest are named.

    Parameters
    ----------
    path
        From `regularisation_path`. An infinite scale is drawn apart, as ML.
    parameters
        Which columns to draw; by default the slopes.

    Examples
    --------
    >>> data = pd.DataFrame({"x": [-1, 0, 1, 2], "y": [-2.0, 0.3, 1.8, 4.1]})
    >>> path = tp.regularisation_path(tp.Regression("y ~ x"), data, [0.01, 0.1, 1, np.inf])
    >>> tp.plot_path(path).savefig(tmp_path / "path.png")
    """
    from triptych.plots import canvas

    if not isinstance(path, pd.DataFrame) or path.index.name != "scale" or path.empty:
        raise ModelError("`plot_path` takes the table that tp.regularisation_path returns.")
    # The intercept and the noise have other units, and would flatten the slopes' paths.
    slopes = [name for name in path if name in path.attrs.get("slopes", ())] or list(path)
    names = slopes if parameters is None else parameters
    path = path.iloc[:, chosen_rows(path.columns, names)].sort_index()
    finite, limit = path[np.isfinite(path.index)], path[np.isinf(path.index)]
    if finite.empty:
        raise ModelError("The path has no finite scale, so there is no line to draw.")
    named = finite.abs().max().nlargest(len(canvas.SERIES)).index
    colours = dict(zip(named, canvas.SERIES, strict=False))
    figure, [panel] = canvas.panels(1, 1, (8.0, 3.9))
    beyond = finite.index[-1] * max((finite.index[-1] / finite.index[0]) ** 0.08, 1.5)
    entries, dots = {}, "." * (len(finite) < 10)
    for name in [*path.columns.difference(named), *named]:
        colour = colours.get(name, "#C8C8C8")
        [line] = panel.plot(finite[name], color=colour, marker=dots, label=canvas.plain(name))
        panel.plot([beyond] * len(limit), limit[name], "s", color=colour, markersize=4)
        if name in colours:
            entries[canvas.plain(name)] = line
    if len(limit):
        above = panel.get_xaxis_transform()
        panel.text(beyond, 1, "ML", color=canvas.COLOURS["ml"], ha="center", transform=above)
    panel.axhline(0, color=canvas.GREY, linewidth=0.8, zorder=0)
    panel.set(xscale="log", xlabel="scale of the slopes' prior", ylabel="MAP estimate")
    canvas.legend(figure, entries)
    if rest := path.shape[1] - len(named):
        canvas.caption(figure, f"The {rest:,} smaller ones are grey.")
    return figure
