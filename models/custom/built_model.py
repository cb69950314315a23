"""A user's PyMC model as built on the fitted rows, with its parameters laid out as θ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from triptych.errors import listing
from triptych.models.custom.building import Build, explained, run_build
from triptych.models.custom.prior import PriorDraws
from triptych.models.declared import Flattened, is_discrete
from triptych.models.numerics.arrays import Array, Tensor
from triptych.models.numerics.batches import Function
from triptych.models.numerics.graphs import Program, depends_on
from triptych.models.numerics.pointwise import batched
from triptych.models.protocol.layout import Block, Layout
from triptych.runtime import exclusive

_MOST_BY_ROW = 50  # a Deterministic with a value for each of more rows than this is not a parameter


@dataclass(frozen=True)
class Specification:
    """The arguments of a `Custom`, once checked."""

    build: Build
    outcome: Sequence[str]
    integrate: Sequence[str]
    potentials: Mapping[str, str]


class BuiltModel:
    """θ holds the free variables, then the Deterministics, then the integrated variables."""

    def __init__(self, specification: Specification, data: pd.DataFrame) -> None:
        self.specification, self.data = specification, data
        self.model = model = run_build(specification.build, data)
        self.integrated = [rv for rv in model.free_RVs if rv.name in specification.integrate]
        named = [rv.name for rv in model.observed_RVs if rv.name in data]
        self.outcome_columns = tuple(specification.outcome or named)

    def potentials(self, side: str | None) -> list[Tensor]:
        sides = self.specification.potentials
        return [p for p in self.model.potentials if sides.get(p.name) == side]

    @property
    def ambiguity(self) -> str | None:
        """Why the likelihood cannot be told from the prior, if it cannot."""
        if not (names := [potential.name for potential in self.potentials(None)]):
            return None
        return (
            f"The Potential {listing(names)} could belong to the prior or to the likelihood. "
            f'Say which: tp.Custom(build, potentials={{{names[0]!r}: "prior"}}), or "likelihood".'
        )

    @cached_property
    def flat(self) -> Flattened:
        with exclusive(), explained("PyMC finds no initial point", "Check the priors' arguments."):
            return Flattened(self.model)

    @cached_property
    def shapes(self) -> dict[Tensor, tuple[int, ...]]:
        """The variables of θ, in order, with their shapes."""
        model, flat, count = self.model, self.flat, len(self.data)
        derived = [d for d in model.deterministics if not depends_on(d, model.observed_RVs)]
        variables = [*model.free_RVs, *derived]
        with exclusive():
            graphs = model.replace_rvs_by_values([*map(pt.identity, variables)])
            values = Program([flat.vector], [*map(flat.of_vector, graphs)])(flat.start)
        shapes = {
            variable: np.shape(value)
            for variable, value in zip(variables, values, strict=True)
            if variable in model.free_RVs or not (count > _MOST_BY_ROW and count in np.shape(value))
        }
        return dict(sorted(shapes.items(), key=lambda item: item[0] in self.integrated))

    @cached_property
    def to_theta(self) -> Function:
        with exclusive():
            return batched([self.flat.vector], [self.flat.joined(list(self.shapes))])

    @cached_property
    def prior(self) -> PriorDraws:
        return PriorDraws(self.model, self.shapes, self.potentials("prior"))

    @cached_property
    def reference_theta(self) -> Array:
        """Two unremarkable θ, no elements alike, at which to compare builds of the model."""
        flat = self.flat
        scales = np.where(flat.transformed | (flat.start == 0), 1, np.abs(flat.start))
        nudges = np.random.default_rng(0).uniform(0.02, 0.2, (2, len(scales))) * [[1], [1e-3]]
        return np.array(self.to_theta(flat.start + nudges * ~flat.flags(is_discrete) * scales)[0])

    def _block(self, variable: Tensor, shape: tuple[int, ...]) -> Block:
        model, coords = self.model, {}
        dims = model.named_vars_to_dims.get(variable.name) or (None,) * len(shape)
        for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
            labels = model.coords.get(dim)
            name = f"{variable.name}_dim_{axis}" if dim is None or dim in coords else dim
            coords[name] = list(range(size) if labels is None or len(labels) != size else labels)
        derived = variable not in model.free_RVs
        latent = variable in self.integrated
        return Block(
            variable.name, coords, latent, derived, factor=variable.name if latent else None
        )

    @cached_property
    def layout(self) -> Layout:
        """Supports are read off the transforms: a bound is an extreme that far points agree on."""
        start, discrete = self.flat.start, self.flat.flags(is_discrete)
        noise = np.random.default_rng(0).standard_normal((96, len(start)))
        scales = np.repeat([60.0, 3e3, 1e9], 32)[:, None] * np.where(discrete, 0, 1 + np.abs(start))
        try:
            [far] = self.to_theta(start + noise * scales)
        except (np.linalg.LinAlgError, ValueError):
            far = self.to_theta(np.tile(start, (2, 1)))[0] * np.nan
        ends = []
        for extreme, endless in ((np.fmin.reduce(far), -np.inf), (np.fmax.reduce(far), np.inf)):
            agreeing = np.asarray(np.isclose(far, extreme, rtol=1e-13, atol=0))
            ranked, count = np.sort(np.where(agreeing, far, np.inf), axis=0), agreeing.sum(axis=0)
            ends.append(np.where(count > 2, ranked[count // 2, np.arange(far.shape[1])], endless))
        blocks = tuple(self._block(*item) for item in self.shapes.items())
        stuck = (ends[0] == ends[1]) & np.repeat(
            [not b.derived or discrete.any() for b in blocks], [b.size for b in blocks]
        )
        return Layout(blocks, np.where(stuck, -np.inf, ends[0]), np.where(stuck, np.inf, ends[1]))
