"""The terms that a regression could do without, and which parameters go with each."""

from __future__ import annotations

import numpy as np

from triptych.models.formula.syntax import Factors, is_smooth, term_label
from triptych.models.protocol.problem import Droppable
from triptych.models.regression.structure import Structure
from triptych.models.terms.fixed import Fixed


def _owner(fixed: Fixed, term: Factors) -> Factors:
    """The simplest smooth whose straight part the term is; or else itself."""
    if term not in fixed.side.implied:
        return term
    return next(
        own
        for own in sorted(filter(is_smooth, fixed.side.terms), key=len)
        if {*term} <= {*own, *own[0].straight, *(x.centred for x in own[0].straight)}
    )


def _label(fixed: Fixed, term: Factors) -> str:
    return fixed.prefix + (term[0].label if is_smooth(term) else term_label(term))


def droppable(structure: Structure) -> dict[str, Droppable]:
    recipe, fixed_at, found = structure.recipe, structure.layout.fixed, {}
    least_squares = structure.is_normal and bool(
        recipe.reml or structure.has_latent_algebra or not structure.family.modelled
    )
    for fixed in (term for term in structure.terms if isinstance(term, Fixed)):
        wald = (least_squares and not fixed.prefix) or recipe.robust or bool(structure.curves)
        places: dict[Factors, list[int]] = {}
        for place, term in enumerate(fixed.design.terms * len(fixed.sets), fixed.first):
            if term and not fixed_at[place]:
                places.setdefault(_owner(fixed, term), []).append(place)
        products = [term for term in places if len(term) > 1]
        for term, own in places.items():
            within = (_label(fixed, t) for t in products if set(term) < set(t))
            sds = [j for j, curve in structure.curves if curve.span.start in own]
            heights = None
            if sds:
                triangle = np.kron(np.eye(len(fixed.sets)), fixed.geometry.triangle)
                heights = np.linalg.qr(triangle[:, np.array(own) - fixed.first], "r")
            found[_label(fixed, term)] = Droppable(
                np.array(own), tuple(within), wald, tuple(sds), heights
            )
    return found
