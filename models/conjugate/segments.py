"""The segments of `by=`, kept in order as batches bring new ones."""

import numpy as np
import pandas as pd

from triptych.errors import DataError, Finding
from triptych.models.data import spellings
from triptych.models.numerics.arrays import Array


def _plain(keys: pd.Index) -> pd.Index:
    """Without categorical or nullable types, so that batches held differently still match."""
    if isinstance(keys, pd.MultiIndex):
        return keys.set_levels([_plain(level) for level in keys.levels])
    if isinstance(keys.dtype, np.dtype) and keys.dtype != object:
        return keys
    return pd.Index(keys.tolist(), name=keys.name)


def distinct(keys: pd.Index) -> tuple[Array, pd.Index]:
    """A code for each row, and the segments that the codes stand for."""
    if isinstance(keys, pd.MultiIndex):
        codes, cells = pd.factorize(np.ravel_multi_index(keys.codes, keys.levshape))
        found = pd.MultiIndex(keys.levels, np.unravel_index(cells, keys.levshape))
    else:
        codes, found = keys.factorize()
    return codes, _plain(found).set_names(keys.names)


def union(old: pd.Index, new: pd.Index) -> pd.Index:
    """`old` itself, if it already has them all."""
    for level, name in enumerate(new.names if len(old) and len(new) else ()):
        before, now = (keys.get_level_values(level)[:1] for keys in (old, new))
        kinds = {keys.dtype.kind.replace("u", "i").replace("f", "i") for keys in (before, now)}
        if len(kinds) > 1 and object not in (before.dtype, now.dtype):
            raise DataError(
                f"Column {name!r} held values such as {before.tolist()[0]!r} before, and holds "
                f"{now.tolist()[0]!r} now. Give it one type, or the segments cannot be matched."
            )
    added = new[old.get_indexer(new) < 0] if len(old) else new
    if not len(added):
        return old
    both = old.append(added) if len(old) else added
    try:
        return both.sort_values()
    except TypeError:  # numbers and text in one column
        return both[np.argsort(both.map(str).to_numpy(object))]


def similar(index: pd.Index) -> list[Finding]:
    """Findings on labels that differ only in spelling."""
    columns = map(index.get_level_values, index.names)
    texts = [column for column in columns if column.dtype.kind not in "iufbmM"]
    return [f for text in texts for f in spellings.similar_levels(text.name, text.unique())]
