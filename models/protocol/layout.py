"""The names, shapes and supports of a model's parameters, held as one flat vector θ."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, Literal

import numpy as np
import pandas as pd

from triptych.errors import ModelError
from triptych.models.numerics.arrays import Array

type Role = Literal[
    "intercept",
    "slope",
    "cutpoint",
    "auxiliary",
    "auxiliary slope",
    "basis",
    "sd",
    "correlation",
    "autocorrelation",
    "other",
]


def variable_name(name: str) -> str:
    """`name` as PyMC, xarray and NetCDF accept it: they all reserve the slash."""
    return name.replace("/", "\N{DIVISION SLASH}").replace("::", ":\N{RATIO}")


@dataclass(frozen=True)
class Block:
    """One variable: a scalar, or an array whose axes are named and labelled in `coords`.

    A `latent` block, such as group effects or a curve's coefficients, is carried in θ but left
    out of summaries. A `derived` one is a function of the others.
    """

    name: str
    coords: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    latent: bool = False
    derived: bool = False
    role: Role = "other"
    ratio_of: str = ""
    """What its exponential is a ratio of, such as odds, if of anything."""
    groups: int = 0
    """For the sd of group effects, how many groups there are."""
    factor: str | None = None
    """For group effects, the grouping. Its last axis is then the levels, after any terms."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(labels) for labels in self.coords.values())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def labels(self) -> list[str]:
        if not self.coords:
            return [self.name]
        cells = product(*self.coords.values())
        return [f"{self.name}[{', '.join(map(str, cell))}]" for cell in cells]


@dataclass(frozen=True, eq=False)
class Layout:
    """Blocks end to end, with each element's support. Equal bounds mean a fixed parameter."""

    blocks: tuple[Block, ...]
    lower: Array
    upper: Array
    row_labels: pd.Index | None = None
    """The index of summaries, where the names will not do."""
    order: Array | slice = field(default_factory=lambda: slice(None))
    """From θ's order to that of summaries."""
    possible: Array | None = None
    """The likelihood's own bounds, where priors have narrowed them."""

    @property
    def size(self) -> int:
        return len(self.lower)

    @cached_property
    def names(self) -> Array:
        return np.array([label for block in self.blocks for label in block.labels], dtype=object)

    @cached_property
    def spans(self) -> dict[str, slice]:
        ends = np.cumsum([block.size for block in self.blocks]).tolist()
        return {b.name: slice(end - b.size, end) for b, end in zip(self.blocks, ends, strict=True)}

    @property
    def fixed(self) -> Array:
        return np.asarray(self.lower == self.upper)

    @cached_property
    def shown(self) -> Array:
        return self._by_element([not block.latent for block in self.blocks])

    @cached_property
    def derived(self) -> Array:
        return self._by_element([block.derived for block in self.blocks])

    @property
    def index(self) -> pd.Index:
        if self.row_labels is not None:
            return self.row_labels
        names = [label for block in self.blocks if not block.latent for label in block.labels]
        return pd.Index(np.array(names, dtype=object), name="parameter")

    @property
    def ratios_of(self) -> Array:
        """Of the parameters shown."""
        blocks = [block for block in self.blocks if not block.latent]
        words = [
            b.ratio_of + " (baseline)" * (b.role == "intercept" and bool(b.ratio_of))
            for b in blocks
        ]
        return np.repeat(np.array(words, dtype=object), [block.size for block in blocks])

    @cached_property
    def _places(self) -> dict[Any, int]:
        shown = np.flatnonzero(self.shown)[self.order]
        return dict(zip((*self.names, *self.index), (*range(self.size), *shown), strict=True))

    def find(self, name: Any) -> Array | None:
        """The place of a parameter by its name in the summary; or a variable's, in its shape."""
        for block in (block for block in self.blocks if block.name == name):
            return np.arange(self.size)[self.spans[name]].reshape(block.shape)
        place = self._places.get(name) if isinstance(name, Hashable) else None
        return None if place is None else np.array(place)

    @cached_property
    def groups(self) -> Array:
        return np.repeat([block.groups for block in self.blocks], [b.size for b in self.blocks])

    def group_effects(self) -> tuple[Array, pd.MultiIndex]:
        """The places of the group effects, and the factor, level and term of each."""
        cells: list[tuple[Any, Any, Any]] = []
        for block in (block for block in self.blocks if block.factor is not None):
            if block.factor == block.name:  # a variable of the user's own, of any shape
                levels = [label.removeprefix(block.name).strip("[]") for label in block.labels]
                cells += [(block.name, level, block.name) for level in levels]
            else:
                cells += [(block.factor, v, term) for term, v in product(*block.coords.values())]
        if not cells:
            raise ModelError(
                "This model has no group effects. Add a term such as (1 | group), or name a "
                "Custom's latent variables in integrate=."
            )
        places = np.flatnonzero(self._by_element([b.factor is not None for b in self.blocks]))
        parts = [pd.Index(part, dtype=object) for part in zip(*cells, strict=True)]
        return places, pd.MultiIndex.from_arrays(parts, names=["factor", "level", "term"])

    def split(self, theta: Array) -> dict[str, Array]:
        """θ's last axis cut into blocks, each in its own shape."""
        return {
            block.name: theta[..., self.spans[block.name]].reshape(theta.shape[:-1] + block.shape)
            for block in self.blocks
        }

    def _by_element(self, flags: list[bool]) -> Array:
        return np.repeat(np.array(flags, dtype=bool), [block.size for block in self.blocks])
