"""The profile likelihood of one parameter: at each of its values, the best of all the others."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import interpolate, linalg

from triptych.inference.modes import find_modes
from triptych.models.arrays import Array
from triptych.models.density import Density
from triptych.models.newton import Restricted, Summit, climb
from triptych.models.protocol import Problem

_BUDGET = 5e6  # nanoseconds for one curvature, summed over the parameters profiled
_NODES = 15
_REACH = np.geomspace(1e-7, 1e3, 150)


@dataclass(frozen=True, eq=False)
class Profiler:
    density: Density
    summit: Summit

    @classmethod
    def of(cls, problem: Problem, parameters: int) -> Profiler | None:
        """None where profiling that many parameters would keep the user waiting."""
        density = problem.density("ml")
        if not density.size or density.cost * density.size * parameters > _BUDGET:
            return None
        return cls(density, find_modes(density)[0].summit)

    def log_ratio(self, place: int, grid: Array) -> Array | None:
        """The profile less its maximum. None unless the parameter is constant on planes."""
        density, axes = self.density, np.diag(self.density.units)
        nearby = density.reported(density.start + 1e-4 * np.vstack([axes, -axes]))[:, place]
        slope = np.subtract(*np.split(nearby, 2))
        if not np.linalg.norm(slope) > 0:
            return None
        along = axes @ slope / np.linalg.norm(slope)
        across = axes @ linalg.null_space(slope[None])
        top, *home = np.linalg.solve(
            np.column_stack([along, across]), self.summit.point - density.start
        )
        # Near the summit the steps are fine, and an endless estimate is met from the start.
        steps = np.unique(np.add.outer([0, top], [*-_REACH, 0, *_REACH]))
        values = density.reported(density.start + steps[:, None] * along)[:, place]
        sound = np.isfinite(values)
        if (np.diff(values[sound]) < -1e-6 * np.ptp(grid)).any():
            return None
        wanted = np.append(np.linspace(grid[0], grid[-1], _NODES), grid[[3, -4]])
        nodes = np.unique(np.interp(wanted, values[sound], steps[sound]))
        found: dict[float, Summit] = {}
        for node in nodes[np.argsort(np.abs(nodes - top))]:
            plane = Restricted(density, density.start + node * along, across)
            nearest = sorted(found, key=lambda other: abs(other - node))[:1]
            starts = np.array([home, plane.start, *(found[other].point for other in nearest)])
            start = starts[np.argmax(np.nan_to_num(plane.value(starts), nan=-np.inf))]
            found[node] = climb(plane, start, 1e-4, steps=30)
        on_line = density.start + nodes[:, None] * along
        best = on_line + np.array([found[node].point for node in nodes]) @ across.T
        x, reached = (density.reported(points)[:, place] for points in (on_line, best))
        heights = np.array([found[node].value for node in nodes]) - self.summit.value
        keep = np.isfinite(heights) & (np.diff(x, prepend=-np.inf) > 0)
        if keep.sum() < 4 or not np.abs(x - reached).max() < 1e-3 * np.ptp(grid):
            return None
        # The signed root of the deviance is nearly straight, so few nodes carry it.
        roots = np.sign(nodes - top) * np.sqrt(-2 * np.minimum(heights, 0))
        return np.asarray(-(interpolate.PchipInterpolator(x[keep], roots[keep])(grid) ** 2) / 2)
