"""All the ordinary columns of one formula, together, since whitening and priors span columns."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np
from scipy import linalg, sparse

from triptych.models.distributions.priors import Prior
from triptych.models.formula.design import Design, Encoder
from triptych.models.formula.syntax import Factors, RightSide, is_smooth, term_label
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.layout import Block, Role
from triptych.models.terms.freed_columns import freed_columns
from triptych.models.terms.geometry import Geometry, LeastSquares
from triptych.models.terms.parameters import Parameter
from triptych.models.terms.predictor import Linear, Predictor
from triptych.models.terms.smooth import Curve
from triptych.models.terms.term import Term


@dataclass(frozen=True)
class Scale:
    """What η is like before any fit, which sets the start and the default priors."""

    location: float
    """A typical value, without the offset."""
    unit: float
    """A large change."""
    intercept: tuple[float, float]
    """The mean and standard deviation of its default prior, at the columns' means."""
    slope: float
    """The default prior's standard deviation, for a change of one in a standardised column."""
    discrete: bool = False
    """Whether a rare level says so little that its prior must be no wider than a common one's."""


def encode(
    side: RightSide, encoder: Encoder, intercept: bool, thin: bool = False
) -> tuple[Design, Array | None]:
    """The design and the offset. Without `intercept`, cutpoints or a factor's levels play its part.

    A `thin` design is sparse.
    """
    if thin:
        design = encoder.sparse_design(side.terms)
    elif intercept:
        design = encoder.design(side.terms)
    else:
        design = encoder.design(((), *filter(None, side.terms)))
        design = Design(design.matrix[1:], design.names[1:], design.terms[1:])
    offsets = [encoder.numbers(offset) for offset in side.offsets]
    return design, np.sum(offsets, axis=0) if offsets else None


@dataclass(eq=False)
class Fixed(Term):
    """Xβ + offset, for the mean or, with a `prefix` such as "sigma~", for another parameter."""

    first: int
    side: RightSide
    design: Design
    offset: Array | None
    geometry: Geometry
    scale: Scale
    ratio_of: str
    prefix: str = ""
    intercept: bool = True
    sets: dict[str, float] = field(default_factory=lambda: {"": 0.0})
    """For each η that it makes, the end of its coefficients' names and its intercept's start."""

    def __post_init__(self) -> None:
        self.parameters, self.curves, self._blocks = [], list[Curve](), list[Block]()
        for argument, (suffix, start) in enumerate(self.sets.items()):
            for term, run in groupby(range(len(self.design.names)), self.design.terms.__getitem__):
                if is_smooth(term):
                    self._add_curves(term, [*run], argument, suffix)
                    continue
                for name in (self.design.names[j] for j in run):
                    self._add_coefficient(name, term, suffix, start)

    def _add_coefficient(self, name: str, term: Factors, suffix: str, start: float) -> None:
        keys = [*[name] * bool(suffix), term_label(term), *["coefficients"] * bool(term)]
        role: Role = "intercept" if not term else "auxiliary slope" if self.prefix else "slope"
        name, named = self.prefix + name + suffix, tuple(self.prefix + key for key in keys)
        self.parameters.append(Parameter(name, role, named, 0.0 if term else start))
        hidden = term in self.side.implied
        self._blocks.append(Block(name, latent=hidden, role=role, ratio_of=self.ratio_of))

    def _add_curves(self, term: Factors, columns: list[int], argument: int, suffix: str) -> None:
        """A column's name ends with its level of `by`, if it has one."""

        def level_of(j: int) -> str:
            rest = self.design.names[j].removeprefix(term[0].label).partition("]:")[2]
            return rest.removeprefix(term[-1].label)

        for place, (level, run) in enumerate(groupby(columns, level_of)):
            own, first = [*run], self.first + len(self.parameters)
            size = 1.0
            if len(term) > 1 and not level:  # a number's units are the curve's too
                size = float(np.linalg.norm(self.geometry.triangle[:, own])) or 1.0
            name, span = (
                self.prefix + term[0].label + level + suffix,
                slice(first, first + len(own)),
            )
            curve = Curve(
                name, term, span, place if level else None, argument, self.scale.unit / size
            )
            self.parameters += [Parameter(label, "basis", ()) for label in curve.block.labels]
            self.curves.append(curve)
            self._blocks.append(curve.block)

    @property
    def blocks(self) -> list[Block]:
        return self._blocks

    def _linear(self, matrix: Array, offset: Array | None, first: int) -> list[Predictor]:
        ends = first + matrix.shape[0] * np.arange(len(self.sets) + 1)
        return [Linear(matrix, slice(*pair), offset) for pair in pairwise(ends.tolist())]

    def predictors(self, encoder: Encoder) -> list[Predictor]:
        thin = sparse.issparse(self.design.matrix)
        design, offset = encode(self.side, encoder, self.intercept, thin)
        return self._linear(design.matrix.tocsc() if thin else design.matrix, offset, self.first)

    def conditioned(self, first: int) -> tuple[list[Predictor], Array]:
        if sparse.issparse(matrix := self.design.matrix):
            return self._linear(matrix, self.offset, first), np.eye(matrix.shape[0])
        matrix, mapping = self.geometry.conditioned
        return self._linear(matrix, self.offset, first), self._repeated(mapping)

    def _repeated(self, matrix: Array) -> Array:
        return matrix if len(self.sets) == 1 else linalg.block_diag(*[matrix] * len(self.sets))

    def least_squares(self) -> LeastSquares:
        geometry, unit, count = self.geometry, self.scale.unit, len(self.sets)
        target = np.tile(np.append(self.scale.location, geometry.target[1:]), count)
        floors = np.tile(geometry.floors, count)
        return LeastSquares(self._repeated(geometry.triangle) / unit, target / unit, floors / unit)

    def default_priors(self) -> list[Prior]:
        """Normal and independent on the freed columns, so on β itself they have a `centre`."""
        scale, width, found = self.scale, len(self.design.names), []
        mixing, sds, bases = freed_columns(
            self.design.terms, self.geometry, not self.intercept, scale.discrete
        )
        (middle, wide), slope = scale.intercept, scale.slope
        if not len(bases) and self.intercept:  # the slopes have to reach the mean too
            slope = float(np.hypot(wide, middle * wide / scale.unit))
        for j, parameter in enumerate(self.parameters):
            column, own = j % width, self.parameters[j - j % width :]
            centre = {own[i].name: mixing[column, i] for i in np.flatnonzero(mixing[column])}
            del centre[parameter.name]
            mu, sigma = (middle + parameter.start, wide) if column in bases else (0.0, slope)
            found.append(Prior("Normal", mu=mu, sigma=sigma / sds[column], centre=centre))
        return found
