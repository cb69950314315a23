"""Digests of models and tables, which are the same in every process."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd


def digest(description: Any, columns: Iterable[Any]) -> int:
    """Of a description that JSON can hold, and of the values of some arrays or Series."""
    total = hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode())
    for values in columns:
        if values.dtype.kind in "iufb":
            total.update(np.asarray(values, float).tobytes())
        else:  # by first appearance, so that unused levels and their types do not count
            total.update(
                pd.factorize(values.astype(str) if values.dtype == object else values)[0].data
            )
    return int.from_bytes(total.digest()[:16])
