"""Separation: directions in which the likelihood rises for ever (Albert and Anderson 1984)."""

from __future__ import annotations

import numpy as np
from scipy import linalg, optimize

from triptych.models.numerics.arrays import Array
from triptych.models.regression.structure import Structure

_TOLERANCE = 1e-8


def escapes(structure: Structure) -> tuple[Array, Array]:
    """Rows a in γ with a flag each: if set, aγ may run to +∞; if not, it stays finite."""
    response, blocks, flags = structure.response, [], []
    predictors, mapping = structure.conditioned
    informative = (response.size > 0) | (structure.recipe.trials is None)
    for weights, rises in structure.family.escapes(response.y, response.size):
        block = np.zeros((len(mapping), len(rises)))
        for place, weight in weights.items():
            block[predictors[place].places] += (
                predictors[place].columns(slice(None), len(rises)) * weight
            )
        present = block.any(axis=0) & informative
        blocks.append(block.T[present])
        flags.append(rises[present])
    return np.vstack(blocks), np.concatenate(flags)


def _null_space(rows: Array) -> Array:
    if not len(rows):
        return np.eye(rows.shape[1])
    return np.asarray(linalg.null_space(np.linalg.qr(rows, "r"), rcond=_TOLERANCE))


def _separable(margins: Array) -> Array:
    """Which margins some direction can make positive, while it makes none negative."""
    found = np.zeros(len(margins), dtype=bool)
    while not found.all():
        direction = _solve(-margins[~found].mean(axis=0), margins, 0.0, (-1, 1))
        gained = ~found & (margins @ direction > 1e-6) if direction is not None else found & False
        if not gained.any():
            break
        found |= gained
    return found


def _solve(
    cost: Array, margins: Array, least: float, bounds: object, also: Array | None = None
) -> Array | None:
    """Minimise cost·d with margins·d ≥ least, adding rows only as they are violated."""
    extra = np.zeros((0, len(cost))) if also is None else also
    padding = len(cost) - margins.shape[1]
    active = np.arange(0, len(margins), max(1, len(margins) // 200))
    while True:
        rows = np.vstack([np.pad(margins[active], ((0, 0), (0, padding))), extra])
        floor = np.append(np.full(len(active), least), np.zeros(len(extra)))
        result = optimize.linprog(cost, A_ub=-rows, b_ub=-floor, bounds=bounds)
        if result.x is None:
            return None
        direction: Array = result.x[: margins.shape[1]]
        slack = margins @ direction - least
        slack[active] = 0
        violated = np.flatnonzero(slack < -1e-7)
        if not len(violated):
            return direction
        active = np.append(active, violated[np.argsort(slack[violated])[:200]])


def separating_direction(
    rows: Array, settled: Array, held: Array, coefficients: Array
) -> tuple[Array, Array, Array] | None:
    """A direction of separation, a basis of all that it leaves open, and each coefficient's sign.

    `rows` are margins that may only rise, of which the `settled` ones are known to stay finite,
    as `held` must. Of the directions that separate all they can, this is the one with the
    smallest sum of |`coefficients` @ direction|, so that no coefficient diverges needlessly.
    A coefficient that other directions take the other way has the sign 0, unless all are so.
    """
    open_ = _null_space(np.vstack([rows[settled], held]))
    if not open_.size or settled.all():
        return None
    margins = rows[~settled] @ open_
    margins[np.abs(margins) < _TOLERANCE] = 0
    separated = _separable(margins)
    if not separated.any():
        return None
    open_ = open_ @ _null_space(margins[~separated])
    moves = coefficients @ open_
    moves = moves[np.abs(moves).max(axis=1, initial=0) > _TOLERANCE]
    identity = np.eye(len(moves))
    strict = rows[~settled][separated] @ open_
    direction = _solve(
        np.append(np.zeros(open_.shape[1]), np.ones(len(moves))),
        strict,
        1.0,
        (None, None),
        also=np.block([[moves, identity], [-moves, identity]]),
    )
    if direction is None:
        return None
    moves = coefficients @ open_
    signs = np.sign(moves @ direction) * (
        abs(moves @ direction) > 1e-7 * abs(moves @ direction).max()
    )
    needed = signs.copy()
    for j in np.flatnonzero(signs) if 1 < len(direction) <= 30 else ():
        against = np.vstack([-signs[j] * moves[j] / np.linalg.norm(moves[j]), strict])
        needed[j] *= _solve(0 * direction, against, 1.0, (None, None)) is None
    return open_ @ direction, open_, needed if needed.any() else signs
