"""A family's symbolic density of one row, as NumPy functions with derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.graph.traversal import ancestors

from triptych.models.families.family import Family
from triptych.models.numerics.arrays import Array, Tensor
from triptych.models.numerics.batches import Function
from triptych.models.numerics.graphs import Program, addends, depends_on, partials
from triptych.runtime import exclusive


class Piece:
    """Some terms of the density: a function of (y, size, *arguments)."""

    def __init__(self, inputs: list[Tensor], terms: Sequence[tuple[int, Tensor]]) -> None:
        self._inputs = inputs
        self._value = pt.add(*(term if sign > 0 else -term for sign, term in terms))
        self.reads = [depends_on(self._value, [variable]) for variable in inputs]
        self._functions: dict[Any, Function] = {}

    def derivatives(self, *wanted: tuple[int, ...]) -> Function:
        """Each of `wanted` lists the arguments to differentiate by; () is the value itself."""
        if wanted not in self._functions:
            with exclusive():
                arguments = self._inputs[2:]
                gradients: dict[tuple[int, ...], list[Tensor]] = {}

                def derivative(by: tuple[int, ...]) -> Tensor:
                    if not by:
                        return self._value
                    if by[:-1] not in gradients:
                        gradients[by[:-1]] = partials(derivative(by[:-1]), arguments)
                    return gradients[by[:-1]][by[-1]]

                self._functions[wanted] = Program(self._inputs, map(derivative, wanted))  # type: ignore[arg-type]
        return self._functions[wanted]


def log_density(family: Family, special: bool, inputs: Sequence[Tensor]) -> Tensor:
    """Of y, size and the predictors' values, which for a modelled auxiliary is its η."""
    y, size, *arguments = inputs
    natural = family.natural(arguments, size, symbolic=True)
    value = (family.log_special if special else family.log_density)(y, size, *natural)
    # log(exp(η)) is η, which is quicker and stays finite. A precision becomes a term of its own.
    known = {}
    for place, own in enumerate(family.auxiliaries, family.leading):
        if natural[place] is not (x := arguments[place]):
            scaled = [own.power * pt.log(abs(size))] if family.weighted and own.power else []
            plain = own.name not in family.modelled
            log = pt.log(x) if plain else own.link.log_inverse(x)
            known[natural[place]] = sum(scaled, log)
    logs = {
        v: known[v.owner.inputs[0]]
        for v in ancestors([value], inputs)
        if v.owner and v.owner.op == pt.log and v.owner.inputs[0] in known
    }
    return graph_replace(value, logs) if logs else value


class RowDensity:
    """The density of a family's ordinary rows, or of its special ones.

    Only the `kernel` needs a linear predictor. The `rest` is summed once for each distinct
    outcome rather than for each row, which spares most calls of the gamma function.
    """

    def __init__(self, family: Family, special: bool) -> None:
        inputs = [pt.dscalar() for _ in range(2 + family.leading + len(family.auxiliaries))]
        pairs = zip(inputs[2 + family.leading :], family.auxiliaries, strict=True)
        plain = [variable for variable, own in pairs if own.name not in family.modelled]
        linear = [variable for variable in inputs[2:] if variable not in plain]
        terms = addends(log_density(family, special, inputs))
        kinds: dict[tuple[bool, bool] | None, list[tuple[int, Tensor]]] = {}
        for sign, term in terms:
            kind = (depends_on(term, inputs[:2]), depends_on(term, plain))
            kinds.setdefault(None if depends_on(term, linear) else kind, []).append((sign, term))
        self.whole = Piece(inputs, terms)
        self.varying = Piece(inputs, [x for x in terms if depends_on(x[1], inputs[2:])])
        self.kernel = Piece(inputs, kinds.pop(None))
        self.rest = [Piece(inputs, group) for group in kinds.values()]


@cache
def row_density(family: Family, special: bool) -> RowDensity:
    with exclusive():
        return RowDensity(family, special)


def cases(family: Family, y: Array, size: Array) -> list[tuple[RowDensity, Any]]:
    """Each density that these rows need, with the rows that take it."""
    special = family.special(y, size)
    if special is None or special.all() or not special.any():
        return [(row_density(family, special is not None and bool(special.any())), slice(None))]
    return [(row_density(family, flag), np.flatnonzero(special == flag)) for flag in (False, True)]


def constant_terms(family: Family, y: Array, size: Array) -> Array:
    """The part of each row's density that no parameter changes."""
    found = np.zeros(len(y))
    for density, rows in cases(family, y, size):
        for piece in (own for own in density.rest if not any(own.reads[2:])):
            found[rows] += piece.derivatives(())(y[rows], size[rows])[0]
    return found


def by_row(
    family: Family,
    y: Array,
    size: Array,
    arguments: list[Array],
    *wanted: tuple[int, ...],
    whole: bool = True,
) -> list[Array]:
    """The density or its derivatives, unsummed and not to be written to.

    An argument has an axis of rows and then those of draws, or just those if all rows share it.
    Unless `whole`, the `constant_terms` are left out.
    """
    shape = np.broadcast_shapes(*(x.shape for x in arguments))
    found, upright = cases(family, y, size), (-1, *[1] * (len(shape) - 1))
    results = [np.empty(shape) for _ in wanted if len(found) > 1]
    for density, rows in found:
        own = [x[rows] if x.ndim == len(shape) else x for x in arguments]
        values = (density.whole if whole else density.varying).derivatives(*wanted)(
            y[rows].reshape(upright), size[rows].reshape(upright), *own
        )
        if not results:
            return [x if np.shape(x) == shape else np.broadcast_to(x, shape) for x in values]
        for result, value in zip(results, values, strict=True):
            result[rows] = value
    return results
