"""The states of `ar1(time | g)`: which series each row is in, and at which step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triptych.errors import DataError
from triptych.models.data import dates, tables
from triptych.models.formula.design import Encoder
from triptych.models.formula.expressions import Expression, Factor
from triptych.models.numerics.arrays import Array, Random
from triptych.models.numerics.chains import Autoregression, powers

_SERIES, _MIDDLE = 2**36, 2**35  # a state's key is its series times the first, plus its step
_ROUNDING = 0.05  # steps


def gaps_between(earlier: Array, later: Array) -> Array:
    """In steps, from keys; infinite between different series."""
    return np.where(earlier // _SERIES == later // _SERIES, later - earlier, np.inf)


def gaps_of(keys: Array) -> Array:
    """Before each of some sorted keys."""
    return gaps_between(np.append(-1, keys[:-1]), keys)


def _times(encoder: Encoder, time: Expression, clock: dict[str, Any]) -> tuple[Array, pd.Series]:
    """As numbers, and as the user has them. Dates count months, days, or days that have elapsed."""
    frame = encoder.frame
    if not (time.is_column and dates.is_date(values := frame[next(iter(time.columns))])):
        x = encoder.numbers(time)
        return x, pd.Series(x, frame.index, name=time.label)
    if "counts" not in clock:
        daily = np.ptp((dates.days(values) % 1).round(6)) == 0
        day, apart = values.dt.day, (np.diff(np.unique(dates.days(values))) > 25).all()
        ends = day.max() <= 4 or (values.dt.days_in_month - day).max() <= 3  # as working days are
        monthly = daily and (day.nunique() == 1 or (apart and ends))
        clock["counts"] = "months" if monthly else "days" if daily else "elapsed"
    if clock["counts"] == "months":
        return np.asarray(12.0 * values.dt.year + values.dt.month), values
    return dates.days(values, clock["counts"] == "elapsed"), values


def _step(x: Array, label: str) -> float:
    """The smallest gap, made more exact by the gaps that are a few times that."""
    gaps = np.diff(np.unique(x))
    gaps = gaps[gaps > 1e-13 * np.abs(x).max()]
    if len(gaps) < 2:
        raise DataError(f"{label} needs three different times at least.")
    step = gaps.min()
    for most in (5, np.inf):
        counts = np.rint(gaps / step)
        step = gaps[counts <= most].sum() / counts[counts <= most].sum()
    return float(step) if abs(step / gaps.min() - 1) < _ROUNDING else float(gaps.min())


def state_keys(encoder: Encoder, expression: Expression) -> tuple[Array, list[pd.Series]]:
    """Each row's, which sort by series and then by time; and the columns that they come from."""
    (time, *by), label, transforms = expression.series, expression.label, encoder.coding.transforms
    clock = transforms.setdefault(label, {}) if encoder.learning else transforms[label]
    x, shown = _times(encoder, time, clock)
    if "step" not in clock:
        clock |= {"origin": float(x.min()), "step": _step(x, label)}
    steps = np.nan_to_num((x - clock["origin"]) / clock["step"])
    between = (np.abs(steps - np.rint(steps)) > _ROUNDING) | (np.abs(steps) > _MIDDLE / 2)
    unit = f" {clock.get('counts', '').replace('elapsed', 'days')}".rstrip()
    reason = f"{label} moves in whole steps of {clock['step']:.6g}{unit}, its smallest gap"
    encoder.set_aside(
        between,
        shown,
        f"{reason}. Round the times to a regular grid",
        f"{reason}. {between.sum():,} rows fall between steps, and get NaN.",
    )
    keys, columns = np.rint(steps * ~between).astype(np.int64) + _MIDDLE, [shown]
    for own in by:
        value = encoder.value(own)
        values = value.values if isinstance(value, Factor) else pd.Series(value, name=own.label)
        columns.insert(0, factor := tables.as_factor(values))
        keys += _SERIES * encoder.group_codes(f"series of {label}", factor)
    return keys, columns


def state_labels(columns: list[pd.Series]) -> list[Any]:
    """The time of each state, after its series if there are several."""
    *series, times = columns
    whole = times.dtype.kind == "f" and not (times % 1).any()
    labels = times.astype(str) if dates.is_date(times) else times.astype(int) if whole else times
    for own in series:
        return [f"{name}: {time}" for name, time in zip(own.tolist(), labels.tolist(), strict=True)]
    return list(labels.tolist())


class Bridge(NamedTuple):
    """States that the fit has not met, each with the nearest fitted ones before and after it."""

    keys: Array
    anchors: Array
    """Their places among the fitted states, shaped (2, states); any place, where there is none."""
    gaps: Array
    """To those, in the same shape; infinite where there is none."""

    @classmethod
    def to(cls, fitted: Array, keys: Array) -> Bridge:
        after = np.searchsorted(fitted, keys)
        before, later = np.append(-1, fitted)[after], np.append(fitted, -1)[after]
        gaps = np.array([gaps_between(before, keys), gaps_between(keys, later)])
        anchors = np.array([after - 1, after])
        return cls(keys, np.where(np.isinf(gaps), 0, anchors), gaps)

    def weights(self, rho: Array, states: Array | slice) -> Array:
        """Of the state before, of the one after, and of a draw with the stationary variance.

        With a and b the correlations with those two, they are a (1 − b²), b (1 − a²) and the root
        of (1 − a²)(1 − b²)(1 − a²b²), all over 1 − a²b².
        """
        a, b = (powers(rho, own[states]) for own in self.gaps)
        A, B, whole = 1 - a * a, 1 - b * b, 1 - np.square(a * b)
        return np.array([a * B / whole, b * A / whole, np.sqrt(A * B / whole)])

    def noise(self, rho: Array, rng: Random) -> Array:
        """Joint draws for the last of `weights`: a free path, less what its anchors predict."""
        ends = self.keys + np.nan_to_num(self.gaps * [[-1], [1]], posinf=0, neginf=0).astype(int)
        keys, places = np.unique([self.keys, *ends], return_inverse=True)
        path = Autoregression.of(rho, gaps_of(keys)).colour(rng.normal(size=(len(keys), len(rho))))
        (own, before, after), (a, b, c) = path[places], self.weights(rho, slice(None))
        return np.asarray((own - a * before - b * after) / c)


@dataclass(frozen=True, eq=False)
class SeriesLookup:
    """What rows at new states add to η: `Lookup`s whose values depend on ρ, which is at `place`."""

    bridge: Bridge
    place: int
    states: Array
    """Each row's, among the bridge's; −1 for a row at a fitted state."""
    places: Array
    """In θ, of each row's two anchors and perhaps of its own draw."""

    def entries(self, theta: Array, rows: Any) -> list[tuple[Array, Array]]:
        states = self.states[rows]
        weights = self.bridge.weights(theta[:, self.place], states) * (states >= 0)[:, None]
        return [(own[rows], x.T) for own, x in zip(self.places, weights, strict=False)]
