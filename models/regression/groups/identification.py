"""Covariance parameters that no outcome could tell apart, found from the design before any search.

The rows' covariance is linear in the entries of each grouping's Σ, and in σ²: V = Σₐ θₐAₐ. Those
entries are identified if the matrices Aₐ are independent, and their products tr(AₐA_b) are sums
over the cells of Z'Z.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import linalg

from triptych.errors import listing
from triptych.models.numerics.arrays import Array
from triptych.models.regression.groups.conditional import Conditional
from triptych.models.regression.structure import Structure
from triptych.models.terms.geometry import Geometry
from triptych.models.terms.grouping import Grouping


class Unidentified(NamedTuple):
    idle: list[int]
    """The places in θ of parameters that change nothing, which ML holds at zero."""
    refusal: str | None
    """Why ML has no one answer, where some parameters can stand in for each other."""


class _Entry(NamedTuple):
    """Σ[i, j] of grouping t, and the place in θ of the parameter that stands for it."""

    t: int
    i: int
    j: int
    place: int
    run: slice


def _entries(structure: Structure) -> Iterator[_Entry]:
    for t, term in enumerate(structure.grouped):
        for run, (covariance, span) in zip(term.grouping.correlated, term.covariances, strict=True):
            pairs = [*((i, i) for i in range(len(covariance.names))), *covariance.pairs]
            for place, (i, j) in enumerate(pairs, term.first + span.start):
                yield _Entry(t, run.start + i, run.start + j, place, run)


def _products(structure: Structure, rows: Conditional, entries: list[_Entry]) -> Array:
    """tr(AₐA_b), with the identity last. Slopes are centred as the search has them."""
    weights, moved = rows.response.weights, len(rows.pattern.moved)
    precisions = rows.family.precisions(rows.response.size)
    W = np.eye(moved)[:, :, None, None] * (weights * precisions)[:, None]
    centring = [
        linalg.block_diag(*(np.eye(len(c.names)) - c.centre.T for c, _ in term.covariances))
        if term.covariances
        else np.eye(1)
        for term in structure.grouped
    ]
    sums = {
        (t, u): np.einsum("ia,abc,jb->ijc", centring[t], cells.entries(W)[..., 0], centring[u])
        for (t, u), cells in rows.pattern.cells.items()
    }
    found = np.full((len(entries) + 1,) * 2, weights.sum())
    for (m, a), (n, b) in combinations_with_replacement(enumerate(entries), 2):
        S = sums[a.t, b.t]
        found[m, n] = found[n, m] = (S[a.i, b.i] @ S[a.j, b.j] + S[a.i, b.j] @ S[a.j, b.i]) / 2
    for m, a in enumerate(entries):
        on_mean = not structure.grouped[a.t].grouping.arguments[a.i]
        found[m, -1] = found[-1, m] = sums[a.t, a.t][a.i, a.j].sum() * on_mean
    return found


def _among_the_fixed(structure: Structure, grouping: Grouping, i: int) -> bool:
    """Whether the mean's free coefficients can mimic any effects of that column."""
    mean, levels = structure.mean, structure.absorbed
    lower, upper = structure.bounds[:, mean.span]
    if grouping.arguments[i] >= len(mean.sets) or (lower == upper).any():
        return False
    if levels is None and len(grouping.levels) > len(mean.design.names) + 1:
        return False
    x = (
        np.random.default_rng(0).normal(size=len(grouping.levels))[grouping.codes]
        * grouping.design[i]
    )
    weights = structure.response.weights
    if levels is None:
        geometry = Geometry.of(mean.geometry.conditioned[0].copy(), x, weights)
    else:
        geometry = Geometry.within(mean.design.matrix, x, weights, levels.grouping.codes)
    return geometry.residual(np.full(len(geometry.means), np.nan))[1] < 1e-5 * float(x.std())


def unidentified(structure: Structure, rows: Conditional) -> Unidentified:
    (lower, upper), names = structure.bounds, [parameter.name for parameter in structure.parameters]
    every = list(_entries(structure))
    zero = {(a.t, a.i) for a in every if a.i == a.j and upper[a.place] == 0}
    free, idle = [a for a in every if lower[a.place] < upper[a.place]], []
    for a in free:
        grouping = structure.grouped[a.t].grouping
        own = grouping.design[a.run] != 0
        apart = a.i != a.j and len(set(grouping.arguments[a.run])) == 1
        apart = (
            apart and int(np.sum([np.bincount(grouping.codes, x) > 0 for x in own], 0).max()) < 2
        )
        if a.i == a.j and _among_the_fixed(structure, grouping, a.i):
            if len(own) > 1:
                return Unidentified(
                    [],
                    (
                        f"The fixed terms already give each {grouping.unit!r} its own "
                        f"{grouping.names[a.i]!r}, so the data say nothing of {names[a.place]!r}. "
                        "Take it out of the group term, as (0 + x | g) does the intercept."
                    ),
                )
            idle.append(a.place)
        elif apart or (len(own) == 2 and {(a.t, a.i), (a.t, a.j)} & zero):
            idle.append(a.place)
    free = [a for a in free if a.place not in idle]
    noise = [j for j, own in structure.plain.items() if structure.is_normal and lower[j] < upper[j]]
    places = [*(a.place for a in free), *noise]
    products = _products(structure, rows, free)[: len(places), : len(places)]
    # An entry that no group has both columns of is idle too, but the search copes with that.
    present = products.diagonal() > 0
    scales = products.diagonal()[present] ** -0.5
    values, vectors = np.linalg.eigh(products[np.ix_(present, present)] * scales * scales[:, None])
    tangled = np.array(places, int)[present][
        (np.abs(vectors[:, values < 1e-11]) > 1e-4).any(axis=1)
    ]
    refusal = (
        f"The data cannot tell {listing(names[j] for j in tangled)} apart, whatever the outcome. "
        "Most often a column varies by group that is constant within each group, or a group has as "
        "many effects as rows. Simplify the group term; for a factor f that is constant within "
        "groups, (0 + f | g) gives each level its own sd."
    )
    return Unidentified(idle, refusal if len(tangled) else None)
