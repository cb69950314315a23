"""Rules for outcome columns that regressions and conjugate models share."""

import numpy as np
import pandas as pd

from triptych.errors import DataError, listing
from triptych.models.data import tables

_OPPOSITES = (("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("failure", "success"))


def binary_levels(factor: pd.Series) -> list[tables.Level]:
    """The failure and then the success of a two-level outcome: the later level succeeds."""
    declared, met = list(factor.cat.categories), tables.levels_of(factor)
    levels = declared if len(declared) == 2 else met
    if len(levels) == 2:
        return sorted(levels) if set(levels) == {0, 1} else levels
    if len(levels) == 1:
        [only] = levels
        for pair in _OPPOSITES if isinstance(only, str) else ():
            for spell in (str.lower, str.upper, str.capitalize):
                if only in (spelt := [*map(spell, pair)]):
                    return [*spelt]
        if only in (0, 1):
            return [False, True] if isinstance(only, bool) else [0, 1]
        raise DataError(
            f"Column {factor.name!r} holds only {only!r}, which could be the success or the "
            "failure. Make it 0 or 1, or a Categorical of [failure, success]."
        )
    raise DataError(
        f"Column {factor.name!r} must have two levels, and has {len(levels)}: {listing(levels)}. "
        'Merge spellings of one level, or use family="categorical".'
    )


def success_of(levels: list[tables.Level]) -> str:
    return "1" if not levels or levels[1] == 1 else str(levels[1])


def check_trials(trials: pd.Series) -> None:
    values = trials.to_numpy()
    bad = (values < 0) | (values != np.rint(values))
    tables.refuse_rows(bad, trials, "trials must be whole numbers, zero or more")


def check_events(events: pd.Series) -> None:
    values = events.to_numpy()
    bad = (values != 0) & (values != 1)
    tables.refuse_rows(bad, events, "an event is 1 if it was seen and 0 if the time is censored")
