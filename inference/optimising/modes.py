"""The modes of a density, and the plateaus on which a search can end instead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from triptych import costs
from triptych.errors import NoEstimateError
from triptych.models.newton import Optimum, maximise
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Density

type Search = Callable[[Density, Array], Array]

_FLAT = 1e-6  # curvature per squared unit: a standard error of a thousand large steps
_PROBES = np.array([0.03, 0.1, 0.3, 1, 2, 3, 4, 6, 8, 11, 14, 18, 22, 27, 33, 40, 60, 100, 300])


@dataclass(frozen=True, eq=False)
class Mode:
    """A optimum with its directions, as columns, sorted by what the density does along them."""

    optimum: Optimum
    regular: Array
    """It curves downward."""
    outward: Array
    """It levels off toward a supremum at infinity."""
    level: Array
    """It does not change."""

    @property
    def interior(self) -> bool:
        return not (self.outward.size or self.level.size)


def at_kink(density: Density, point: Array) -> Array:
    if density.kinks is None:
        return np.zeros(density.size, dtype=bool)
    return np.asarray((density.kinks.slope > 0) & (point == density.kinks.at))


def _flat_directions(hessian: Array, blur: float = 0.0) -> tuple[Array, Array]:
    """The directions without downward curvature, as near the axes as can be, and the others."""
    size = len(hessian)
    if (
        not size
        or not np.isfinite(hessian).all()
        or not linalg.lapack.dpotrf(hessian - np.diag(_FLAT + blur * np.abs(hessian.diagonal())))[1]
    ):
        return np.zeros((size, 0)), np.eye(size)
    # The eigenvalues can span more than a float does, so the steep axes are scaled down first.
    scales = 1 / np.sqrt(np.maximum(np.abs(np.diag(hessian)), 1))
    values, vectors = np.linalg.eigh(hessian * scales * scales[:, None])
    vectors *= scales[:, None]
    flat = vectors[:, values < np.maximum(_FLAT * (vectors**2).sum(axis=0), 1e-14 + blur)]
    if flat.size:
        pivots = linalg.qr(flat.T, pivoting=True)[2][: flat.shape[1]]
        flat = flat @ np.linalg.inv(flat[pivots])
        flat[np.abs(flat) < 1e-5] = 0
        axes = np.count_nonzero(flat, axis=0) == 1
        if axes.all():
            return flat, np.delete(np.eye(size), pivots, axis=1)
    return flat, linalg.null_space(flat.T) if flat.size else np.eye(size)


def _probe(density: Density, optimum: Optimum, direction: Array) -> tuple[int, int, Array | None]:
    """How many probes stay level ahead and behind, and a higher point if they met one."""
    points = optimum.point + np.array([_PROBES, -_PROBES])[:, :, None] * direction
    values = density.value(points.reshape(-1, density.size)).reshape(2, -1)
    fallen = np.cumsum(~(values > optimum.value - 1e-3 - density.error), axis=1) > 0
    values[fallen | ~np.isfinite(values)] = -np.inf
    higher = values.max() > optimum.value + 1e-7 + 1e-12 * abs(optimum.value) + density.error
    ahead, behind = (~fallen).sum(axis=1).tolist()
    home = (density.start - optimum.point) @ direction / (direction @ direction)
    if not higher and abs(home) > _PROBES[-7]:  # so far out, the probes step over a peak
        points = optimum.point + (home + np.arange(-6.0, 7, 2))[:, None] * direction
        values = np.nan_to_num(density.value(points), nan=-np.inf, posinf=-np.inf)
        higher = values.max() > optimum.value + 1e-3 + density.error
    return (
        ahead,
        behind,
        points[np.unravel_index(values.argmax(), values.shape)] if higher else None,
    )


def _classify(density: Density, optimum: Optimum) -> Mode | Array:
    """The optimum's directions sorted, or a higher point if it was a saddle or a gentle slope."""
    axes = np.diag(density.units)[:, ~at_kink(density, optimum.point)]
    flat, curving = (
        axes @ part for part in _flat_directions(axes.T @ optimum.hessian @ axes, density.blur)
    )
    regular, outward, level = list(curving.T), [], []
    for direction in flat.T:
        ahead, behind, higher = _probe(density, optimum, direction)
        curvature = direction @ optimum.hessian @ direction
        if higher is not None:
            return higher
        if abs(ahead - behind) > 1 and max(ahead, behind) > 6:
            outward.append(np.sign(ahead - behind) * direction)
        elif density.blur and min(ahead, behind) == len(_PROBES):
            level.append(direction)
        elif (
            curvature > 1e-13 * np.abs(direction) @ np.abs(optimum.hessian) @ np.abs(direction)
            and curvature > 1e-9
        ):
            regular.append(direction)  # a long valley, but a real one
        else:
            level.append(direction)
    if level and not outward:  # the plateau may be a cone that holds none of these directions
        ray = flat @ np.linalg.lstsq(flat, optimum.point - density.start)[0] / 10
        ahead, behind, _ = _probe(density, optimum, ray)
        if ahead == len(_PROBES) > behind:
            outward, level = [ray], []
    return Mode(
        optimum, *(np.reshape(d, (len(d), density.size)).T for d in (regular, outward, level))
    )


def settle(density: Density, start: Array, tolerance: float | None, steps: int = 200) -> Mode:
    for _ in range(10):
        density.rescale(start)
        optimum = maximise(density, start, tolerance, steps)
        density.rescale(optimum.point)
        found = _classify(density, optimum)
        if isinstance(found, Mode):
            return found
        start = found
    nothing = np.zeros((density.size, 0))
    return Mode(replace(optimum, decrement=np.inf), np.diag(density.units), nothing, nothing)


def _same(mode: Mode, other: Mode) -> bool:
    gap = mode.optimum.point - other.optimum.point
    if abs(mode.optimum.value - other.optimum.value) > 1e-2:
        return False
    return not (mode.interior and other.interior) or abs(gap @ mode.optimum.hessian @ gap) < 0.1


def _distinct(modes: list[Mode]) -> list[Mode]:
    distinct: list[Mode] = []
    for mode in sorted(modes, key=lambda mode: -np.round(mode.optimum.value, 6)):
        if not any(_same(mode, other) for other in distinct):
            distinct.append(mode)
    return distinct


def find_modes(
    density: Density, search: Search | None = None, tolerance: float | None = None
) -> list[Mode]:
    """The distinct modes that the density's starts lead to, the highest first.

    `search` goes ahead of Newton's method from the first start. Searches that ran into a spike,
    or did not converge, count only if there are no others.
    """
    rng, rough = np.random.default_rng(0), density.rough()
    starts = density.starts(rng)
    starts = starts[np.isfinite((rough or density).value(starts))]
    if not len(starts):
        raise NoEstimateError(
            "The model gives these data zero probability at every starting point. Check that the "
            "data lie in the likelihood's support, and that fixed values and priors allow them."
        )
    if rough is not None:
        near = [maximise(rough, start, 1e-2, steps=30) for start in starts]
        flat = [
            _flat_directions(s.hessian * density.units * density.units[:, None] * 1e-6)[0].size
            for s in near
        ]
        starts = np.array([x if f else s.point for x, s, f in zip(starts, near, flat, strict=True)])
        # Searches that have already met need not go on apart.
        gaps = [
            ((starts[:i] - starts[i]) @ s.hessian * (starts[:i] - starts[i])).sum(1)
            for i, s in enumerate(near)
        ]
        starts = starts[
            [f > 0 or not (np.abs(gap) < 0.05).any() for gap, f in zip(gaps, flat, strict=True)]
        ]
    if search is not None:
        density.rescale(starts[0])
        starts[0] = search(density, starts[0])
    modes = [settle(density, start, tolerance) for start in starts]
    if not all(mode.interior for mode in modes):
        modes += [settle(density, start, tolerance) for start in density.degeneracy.restarts(rng)]
    modes = [mode for mode in modes if not density.degeneracy.spurious(mode.optimum.point)] or modes
    top = max(range(len(modes)), key=lambda i: modes[i].optimum.value)

    def arrived(mode: Mode) -> bool:
        return mode.optimum.decrement < max(1e-6, tolerance or 0) or bool(
            density.degeneracy.collapsed(mode.optimum.point)
        )

    if (
        not arrived(modes[top]) and density.cost < costs.COSTLY_SEARCH
    ):  # perhaps it is in a long, curved valley
        modes[top] = settle(density, modes[top].optimum.point, tolerance, steps=2000)
    sound = [mode for mode in modes if arrived(mode)]
    distinct = _distinct(sound) or _distinct(modes)[:1]
    while density.refine(distinct[0].optimum.point):
        distinct = _distinct([settle(density, mode.optimum.point, tolerance) for mode in distinct])
    return distinct
