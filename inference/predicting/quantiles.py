"""Quantiles of many distributions at once."""

from collections.abc import Callable, Sequence

import numpy as np

from triptych.models.numerics.arrays import Array


def tails(level: float) -> tuple[float, float]:
    return (1 - level) / 2, (1 + level) / 2


def sorted_quantiles(values: Array, levels: Sequence[float]) -> list[Array]:
    """`np.quantile` along rows that are already in order."""
    found = []
    for q in levels:
        below, share = divmod(q * (values.shape[1] - 1), 1)
        low, high = values[:, int(below)], values[:, min(int(below) + 1, values.shape[1] - 1)]
        found.append(np.where(low == high, low, low + share * (high - low)))
    return found


def mixture_quantile(
    cdfs: Callable[[Array, Array], Array],
    q: float,
    guess: Array,
    discrete: bool,
    widths: Array | None = None,
) -> tuple[Array, Array]:
    """For each row, the least x at which the mean of `cdfs(x, rows)` reaches q.

    Also returns the sd of those CDFs at the last point tried on either side, which says how
    much the answer depends on the components. Rows are bracketed from their `guess`, then closed
    in on by false position with the Illinois rule, or by halves among the integers.

    With `widths`, a rough dx/dq for each row, the components are taken for random draws. The first
    steps are then Newton's, and the search ends well within their Monte Carlo error.
    """
    count = len(guess)
    x = np.clip(np.nan_to_num(guess), -1e300, 1e300)
    ends = np.array([np.full(count, -np.inf), np.full(count, np.inf)])
    gaps, sds = np.zeros((2, count)), np.zeros((2, count))
    reach = np.ones(count) if discrete else np.where(x == 0, 1e-3, 0.02 * np.abs(x))
    last, open_ = np.full(count, -1), np.arange(count)
    tolerance = (1e-7 if widths is None else 2e-3) * min(q, 1 - q)
    for attempt in range(300):
        values = cdfs(x[open_], open_)
        gap = values.mean(axis=1) - q
        side = (gap >= 0).astype(int)
        gaps[1 - side, open_] /= np.where(last[open_] == side, 2, 1)
        ends[side, open_], gaps[side, open_], last[open_] = x[open_], gap, side
        sds[side, open_] = values.std(axis=1)
        low, high = ends[:, open_]
        narrow = high - low <= np.maximum(1.0 * discrete, 1e-13 * np.minimum(abs(low), abs(high)))
        solved = np.isnan(gap) | (not discrete) & (np.abs(gap) < tolerance)
        x[open_] = np.where(np.isnan(gap), np.nan, np.where(solved, x[open_], high))
        if not discrete:
            sds[1 - side, open_] = 0
        if widths is not None and attempt < 3:
            newton = np.abs(gap) * widths[open_]
            reach[open_] = np.where((newton > 0) & (newton < np.inf), newton, reach[open_])
        open_ = open_[~(narrow | solved | (reach[open_] > 1e300))]
        if not len(open_):
            break
        (low, high), (under, over) = ends[:, open_], gaps[:, open_]
        share = 0.5 if discrete else np.clip(under / (under - over), 1e-3, 1 - 1e-3)
        inside = low + share * (high - low)
        outside = np.where(np.isinf(low), high - reach[open_], low + reach[open_])
        x[open_] = np.where(np.isinf(high - low), outside, np.floor(inside) if discrete else inside)
        reach[open_] *= np.where(np.isinf(high - low), 4 + reach[open_] // 1e6, 1)
    if discrete:  # the error matters only if it could move the answer to the next integer
        margins = np.abs(gaps) + 1e-300
        return x, (sds * np.minimum(1, 0.06 * min(q, 1 - q) / margins)).max(axis=0)
    return x, sds.max(axis=0)
