"""Names for the types that numerical code passes around."""

from typing import Any

import numpy as np

type Array = np.ndarray[Any, np.dtype[Any]]
type Tensor = Any
"""A symbolic PyTensor variable."""
type Random = np.random.Generator
