"""Which rows of a summary to draw: those that a user names, or the highest segments."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from triptych.errors import ModelError, choices
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.closed_form import ClosedForm


def highest_segments(closed: ClosedForm) -> Array:
    """Their places, by the posterior mean of the first parameter, from the highest down."""
    return np.argsort(-closed.marginals()[0].call("mean"), kind="stable")


def chosen_rows(index: pd.Index, names: object) -> Array:
    """Positions in `index`, in the order named.

    A name is a whole label, an array's own name (`cutpoints`), or any one part of the label of a
    segmented model: a segment, or a parameter.
    """
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not listed:
        raise ModelError("`parameters` is empty. Name at least one, or leave it out.")
    parts = [index.get_level_values(level).astype(str) for level in range(index.nlevels)]
    found = []
    for name in listed:
        if isinstance(name, tuple):
            pairs = zip(parts, name, strict=False)
            matches = np.all([part == str(value) for part, value in pairs], axis=0)
        else:
            matches = np.any([part == str(name) for part in parts], axis=0)
        if not matches.any():
            matches = parts[-1].str.startswith(f"{name}[")
        if not matches.any():
            valid = [label for part in reversed(parts) for label in part.unique()[:1000]]
            raise ModelError(f"There is no parameter {name!r}. {choices(name, valid)}")
        found.append(np.flatnonzero(matches))
    return np.asarray(pd.unique(np.concatenate(found)))
