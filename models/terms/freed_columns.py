"""The columns on which default priors are independent, whatever the units and origins.

Each column is first freed of the terms that it builds on: x of the intercept, x:z of x and z,
I(x**2) of x. The priors are independent on those freed columns. On the coefficients as reported,
that is a prior with a `centre`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from triptych.models.formula.syntax import Factors, is_smooth
from triptych.models.numerics.arrays import Array
from triptych.models.terms.geometry import Geometry


def intercept_columns(terms: Sequence[Factors], geometry: Geometry) -> list[int]:
    """The intercept or, without one, the indicators of the first factor that adds up to it."""
    for term in dict.fromkeys(terms):
        own = [j for j, other in enumerate(terms) if other == term]
        total = geometry.triangle[:, own].sum(axis=1)
        if abs(total[0] - 1) < 1e-9 and np.abs(total[1:]).max(initial=0) < 1e-7:
            return own
        if () in terms:
            return [terms.index(())]
    return []


def _rank(term: Factors) -> tuple[int, int]:
    return len(term), sum(not factor.is_column for factor in term)


def freed_columns(
    terms: Sequence[Factors], geometry: Geometry, has_constant: bool, indicators: bool
) -> tuple[Array, Array, Array]:
    """U, with Xβ = X̃(Uβ) for freed columns X̃; the sd of each; and which are intercepts.

    `has_constant` says that cutpoints play the intercept, so all columns are centred. With
    `indicators`, a two-valued column's sd is at least half its range, so that a rare level
    gets no wider a prior than a common one.
    """
    width, bases = len(terms), intercept_columns(terms, geometry)
    triangle = geometry.triangle if not has_constant else geometry.triangle[1:]
    places: dict[Factors, list[int]] = {}
    for j, term in enumerate(terms):
        if not is_smooth(term):  # whose prior is its own
            places.setdefault(term, []).append(j)
    reads = {term: frozenset(c for f in term for c in f.columns) for term in places}
    by_column: dict[str, list[Factors]] = {}
    mixing, freed = np.eye(width), triangle.copy()
    for term in sorted(places, key=lambda term: (len(reads[term]), _rank(term))):
        own = places[term]
        earlier = dict.fromkeys(t for column in reads[term] for t in by_column.get(column, ()))
        under = sorted(
            {*bases, *(j for t in earlier if reads[t] <= reads[term] for j in places[t])}
        )
        for column in reads[term]:
            by_column.setdefault(column, []).append(term)
        if own == bases or not under:
            continue
        norms = np.linalg.norm(freed[:, under], axis=0) + 1e-300
        weights = np.linalg.lstsq(freed[:, under] / norms, triangle[:, own], rcond=1e-10)[0]
        weights /= norms[:, None]
        left = triangle[:, own] - freed[:, under] @ weights
        redundant = np.linalg.norm(left, axis=0) <= geometry.floors[own]
        if redundant.any():  # such a column has nothing left, so it is only centred
            means = np.isin(under, bases)[:, None] * geometry.means[own]
            weights = np.where(redundant, means, weights)
            left = triangle[:, own] - freed[:, under] @ weights
        mixing[np.ix_(under, own)], freed[:, own] = weights, left
    sds = np.linalg.norm(freed, axis=0)
    sds = np.where(sds > geometry.floors, sds, np.abs(geometry.means))
    sds[(sds == 0) | np.isin(np.arange(width), bases)] = 1.0
    for j in range(width) if indicators else ():
        x = geometry.centred[j]
        if len(terms[j]) == 1 and len(np.unique(x[:20])) <= 2 and len(np.unique(x)) == 2:
            sds[j] = max(sds[j], np.ptp(x) / 2)
    return mixing, sds, np.array(bases, dtype=int)
