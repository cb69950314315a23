"""Which of several independent posteriors is highest, by quadrature.

With G the CDF of the maximum, arm i wins with probability ∫ G dlog Fᵢ, and choosing it loses
∫ (Fᵢ − G) dx on average. Everything that matters happens just above the highest of the arms' lower
ends, so the grid is finest there. It is doubled until Richardson's extrapolation settles.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from triptych.errors import ModelError, choices
from triptych.models.distributions.laws import Law
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.closed_form import ClosedForm
from triptych.runtime import in_threads, slices

_TAIL, _TOLERANCE = 1e-7, 2e-3


def _integrals(x: Array, log_cdfs: Array, anchor: Array) -> tuple[Array, Array]:
    """The chances to win, (tests, arms), and the anchor arm's loss, on one grid."""
    log_top = log_cdfs.sum(axis=1)
    top, rises = np.exp(log_top), np.diff(log_cdfs, axis=2)
    # A cell's mass goes to the arms in proportion to the rise of their log CDFs.
    shares = rises / np.maximum(rises.sum(axis=1, keepdims=True), 1e-300)
    chances = (shares * np.diff(top, axis=1)[:, None]).sum(axis=2)
    own = np.exp(log_cdfs[np.arange(len(x)), anchor])
    return chances, np.trapezoid(own - top, x, axis=1)


def _contest(law: Law, arms: Array) -> tuple[Array, Array]:
    """`arms` holds the places in `law` of tests with equally many arms, a row for each test."""
    own, tests = law[arms], np.arange(len(arms))
    lows, highs, means = own.quantile(_TAIL), own.call("isf", _TAIL), own.call("mean")
    anchor = lows.argmax(axis=1)
    low, high = lows.max(axis=1), highs.max(axis=1)
    width = np.maximum(highs[tests, anchor] - low, 1e-300)
    bottom, top = (np.max(side, axis=1) for side in own.frozen().support())
    squeezed = (low - bottom < 1e-3 * width) & np.isfinite(bottom) | (top - high < 1e-6 * width)
    chances, loss = np.empty(arms.shape), np.empty(len(arms))
    open_, cells = tests, 24 if arms.shape[1] <= 4 else 96
    while len(open_):
        unsettled = []
        for part in slices(len(open_), 2**20 / (cells * arms.shape[1])):
            t, steps = open_[part], np.linspace(0, 1, cells + 1)
            x = low[t, None] + width[t, None] * np.sinh(
                np.arcsinh((high - low) / width)[t, None] * steps
            )
            if (odd := squeezed[t] | (cells > 400)).any():  # mass piled at an edge, or heavy tails
                q = np.clip(
                    np.sin(np.pi / 2 * np.sin(np.pi / 2 * steps) ** 2) ** 2, _TAIL, 1 - _TAIL
                )
                x[odd] = law[arms[t[odd], :, None]].quantile(q).max(axis=1)
            log_cdfs = np.log(np.maximum(law[arms[t, :, None]].cdf(x[:, None]), 1e-300))
            fine, rough = (_integrals(x[:, ::s], log_cdfs[:, :, ::s], anchor[t]) for s in (1, 2))
            chances[t], loss[t] = (f + (f - r) / 3 for f, r in zip(fine, rough, strict=True))
            unsettled.append(
                (np.abs(fine[0] - rough[0]).max(axis=1) > 3 * _TOLERANCE)
                | (np.abs(fine[1] - rough[1]) > _TOLERANCE * 3 * fine[1] + 1e-5 * width[t])
            )
        open_, cells = open_[np.concatenate(unsettled) & (cells < 3000)], 2 * cells
    chances = np.maximum(chances, 0)
    losses = np.maximum(loss[:, None] + means[tests, anchor, None] - means, 0)
    return chances / chances.sum(axis=1, keepdims=True), losses


def _best(law: Law, tests: Array) -> tuple[Array, Array]:
    """Each entry's chance of being the highest in its test, and the expected loss of taking it."""
    order, sizes = np.argsort(tests, kind="stable"), np.bincount(tests)
    firsts, jobs = np.cumsum(sizes) - sizes, []
    for size in np.unique(sizes):
        arms = order[firsts[sizes == size, None] + np.arange(size)]
        jobs += [arms[part] for part in slices(len(arms), 2000 / size)]
    chances, losses = np.empty((2, len(tests)))
    found = in_threads(lambda arms: _contest(law, arms), jobs, 1e3 * len(tests))
    for arms, (chance, loss) in zip(jobs, found, strict=True):
        chances[arms], losses[arms] = chance, loss
    return chances, losses


def ranking(
    closed: ClosedForm, within: str | Sequence[str] | None, parameter: str | None
) -> pd.DataFrame:
    segments, names = closed.segments, closed.parameter_names
    if segments is None:
        raise ModelError("`best` compares segments, so the model needs by=.")
    if parameter is None and len(names) > 1 and closed.classes:
        raise ModelError(f"Say which share to compare, with parameter=. {choices('', names)}")
    if parameter not in (None, *names):
        raise ModelError(f"There is no parameter {parameter!r}. {choices(parameter, names)}")
    keys = [within] if isinstance(within, str) else list(within or ())
    for key in (key for key in keys if key not in segments.names):
        raise ModelError(
            f"`within` must name columns of `by`, not {key!r}. {choices(key, segments.names)}"
        )
    if set(keys) == set(segments.names):
        raise ModelError("`within` takes every column of `by`, which leaves no arms to compare.")
    tests = (
        segments.to_frame(index=False).groupby(keys).ngroup().to_numpy()
        if keys
        else np.zeros(len(segments), int)
    )
    chances, losses = _best(closed.marginals()[names.index(parameter or names[0])], tests)
    return pd.DataFrame({"probability": chances, "expected_loss": losses}, segments)
