"""The bases of `s()`, in which a curve's roughness is the sum of its squared coefficients.

One column takes a natural or a periodic cubic spline, whose roughness is ∫ f″², and two a thin
plate spline (Wood 2017, sections 5.3 and 5.5). A basis holds only what a line or a plane lacks.
Over the data its columns are orthogonal, and standard normal coefficients have mean square one.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.spatial import distance

from triptych import limits
from triptych.errors import DataError, ModelError
from triptych.models.formula.calendar import checked_period
from triptych.models.numerics.arrays import Array

_SIZES, _FEWEST, _SAMPLE = (20, 40), (4, 6), 2000


def _bands(knots: Array, cyclic: bool) -> tuple[Array, Array]:
    """B and D, with Bδ = Dβ for a spline's values β and second derivatives δ at the knots."""
    h, size = np.diff(knots), len(knots)
    B, D, left = np.zeros((size, size)), np.zeros((size, size)), np.arange(size - 1)
    for i, j in ((left, left), (left + 1, left + 1), (left, left + 1), (left + 1, left)):
        B[i, j] += np.where(i == j, h / 3, h / 6)
        D[i, j] += np.where(i == j, -1 / h, 1 / h)
    if not cyclic:
        return B[1:-1, 1:-1], D[1:-1]
    fold = np.vstack([np.eye(size - 1), np.eye(size - 1)[:1]])  # the last knot is the first
    return fold.T @ B @ fold, fold.T @ D @ fold


def _cubic_weights(knots: Array, cyclic: bool) -> Array:
    """β above δ, for columns whose roughness δ'Bδ is the identity."""
    B, D = _bands((knots - knots[0]) / np.ptp(knots), cyclic)
    R = np.linalg.cholesky(B)
    U, sizes, Vt = np.linalg.svd(linalg.solve_triangular(R, D, lower=True), full_matrices=False)
    rank = len(knots) - 2
    beta, delta = Vt[:rank].T / sizes[:rank], linalg.solve_triangular(R.T, U[:, :rank])
    delta = delta / np.ptp(knots) ** 2
    if cyclic:
        return np.vstack([beta, beta[:1], delta, delta[:1]])
    return np.vstack([beta, np.pad(delta, ((1, 1), (0, 0)))])


def _cubic(x: Array, knots: Array) -> sparse.csr_array:
    """From β and δ to the spline at x, which goes on straight beyond the knots."""
    left = np.clip(np.searchsorted(knots, x) - 1, 0, len(knots) - 2)
    h = np.diff(knots)[left]
    along = (x - knots[left]) / h
    t = np.clip(along, 0, 1)
    values = np.empty((len(x), 4))
    values[:, 0], values[:, 1] = 1 - along, along
    for j, (share, beyond) in enumerate(((1 - t, t - along), (t, along - t)), 2):
        values[:, j] = (share * (share * share - 1) + beyond * (3 * share * share - 1)) * h * h / 6
    places = left[:, None] + [0, 1, len(knots), len(knots) + 1]
    starts = np.arange(0, values.size + 1, 4)
    return sparse.csr_array((values.ravel(), places.ravel(), starts), (len(x), 2 * len(knots)))


def _plate(points: Array, knots: Array) -> Array:
    """r² log r, of the distance to each knot."""
    squares = distance.cdist(points, knots, "sqeuclidean")
    return np.asarray(squares * np.log(squares + 1e-300) / 2)


def _spread_out(points: Array, count: int) -> Array:
    """Some of the points, each in turn the farthest from those before."""
    chosen, gaps = [0], np.full(len(points), np.inf)
    while len(chosen) < min(count, len(points)):
        gaps = np.minimum(gaps, np.square(points - points[chosen[-1]]).sum(axis=1).round(9))
        chosen.append(int(gaps.argmax()))
    return points[chosen]


def _plate_weights(knots: Array) -> Array:
    free = linalg.null_space(np.column_stack([np.ones(len(knots)), knots]).T)
    values, vectors = np.linalg.eigh(free.T @ _plate(knots, knots) @ free)
    kept = values > 1e-12 * values.max()
    return np.asarray(free @ vectors[:, kept] / np.sqrt(values[kept]))


def _parts(points: Array, state: dict[str, Any]) -> tuple[Any, Array]:
    """The functions that the basis is a mixture of: the spline's, and the constant and lines."""
    knots, ones = np.asarray(state["knots"]), np.ones((len(points), 1))
    if state["period"]:
        return _cubic(knots[0] + np.mod(points[:, 0] - knots[0], state["period"]), knots), ones
    standard = (points - state["middle"]) / state["spread"]
    curved = _cubic(points[:, 0], knots) if knots.ndim == 1 else _plate(standard, knots)
    return curved, np.hstack([ones, standard])


def _learn(points: Array, label: str, k: Any, period: Any) -> dict[str, Any]:
    period, plane = None if period is None else checked_period(period), points.shape[1] > 1
    points = np.mod(points, period) if period else points
    keys = np.sort(points[:, 0] + 1j * points[:, 1] if plane else points[:, 0])
    distinct, fewest = keys[np.append(True, keys[1:] != keys[:-1])], _FEWEST[plane]
    if k is not None and not (isinstance(k, Integral) and int(k) >= fewest):
        raise ModelError(f"{label} needs a whole k of {fewest} or more.")
    limits.at_most(int(k or 0), limits.BASIS_FUNCTIONS, f"Columns of {label}", "Use fewer.")
    if len(distinct) < fewest or (plane and np.linalg.matrix_rank(np.corrcoef(points.T), 1e-9) < 2):
        raise DataError(
            f"{label} has {len(distinct)} distinct values{', which must not be in line' * plane}. "
            f"A smooth needs {fewest} at least. Use a plain term, or a factor: C(...)."
        )
    k = min(k or min(_SIZES[plane], max(fewest, len(points) // 2)), len(distinct))
    keys = keys[np.linspace(0, len(keys) - 1, min(len(keys), _SAMPLE)).round().astype(int)]
    sample = np.column_stack([keys.real, keys.imag][: 1 + plane])
    state = {"middle": points.mean(axis=0), "spread": points.std(axis=0), "period": period}
    state["whole"] = bool(k == len(distinct))
    if plane:
        some = distinct[np.linspace(0, len(distinct) - 1, min(len(distinct), _SAMPLE)).astype(int)]
        some = (np.column_stack([some.real, some.imag]) - state["middle"]) / state["spread"]
        state["knots"] = knots = _spread_out(some, 2 * k)
        weights = _plate_weights(knots)
    else:
        distinct = np.append(distinct, [distinct[0] + period] if period else [])
        state["knots"] = knots = np.quantile(distinct, np.linspace(0, 1, k + bool(period)))
        weights = _cubic_weights(knots, bool(period))
    curved, straight = _parts(sample, state)
    line = np.linalg.lstsq(straight, columns := curved @ weights)[0]
    _, sizes, axes = np.linalg.svd(columns - straight @ line, full_matrices=False)
    axes = axes[: k - straight.shape[1]]
    axes *= np.where(axes @ (columns - straight @ line)[-1] < 0, -1, 1)[:, None]
    turn = axes.T * np.sqrt(len(sample)) / np.linalg.norm(sizes[: len(axes)])
    return state | {"weights": weights @ turn, "line": line @ turn}


def basis(
    columns: list[Array], state: dict[str, Any], label: str, k: Any = None, period: Any = None
) -> Array:
    """A row for each of the rows. It fills `state`, or replays what that holds."""
    points = np.column_stack(columns)
    finite = np.isfinite(points).all(axis=1)
    if not state:
        state |= _learn(points[finite], label, k, period)
    curved, straight = _parts(
        points if finite.all() else np.nan_to_num(points, posinf=0, neginf=0), state
    )
    found = curved @ np.asarray(state["weights"])
    found -= straight @ np.asarray(state["line"])
    found[~finite] = np.nan
    return np.asarray(found)
