"""Profile intervals, for estimates on a boundary, where a standard error says nothing."""

import numpy as np
from scipy import linalg, optimize, special

from triptych.inference.modes import at_kink, find_modes
from triptych.inference.newton import Restricted, climb
from triptych.models.arrays import Array
from triptych.models.density import Density

_BUDGET = 5e7  # nanoseconds for one curvature, summed over the parameters profiled


def profile_ends(density: Density, rising: dict[int, bool], level: float) -> dict[int, float]:
    """The inner end of the interval of each parameter, by its place in θ.

    `rising` says whether its estimate is at the upper boundary. A parameter is missing from the
    result if the profile never falls far enough, or if the work would take minutes.
    """
    if density.cost * max(density.size, 1) * len(rising) > _BUDGET:
        return {}
    summit = find_modes(density)[0].summit
    floor = summit.value - special.chdtri(1, 1 - level) / 2
    axes = np.diag(density.units)[:, ~at_kink(density, summit.point)]
    nearby = density.reported(density.start + 1e-4 * np.vstack([axes.T, -axes.T]))
    slopes = np.subtract(*np.split(nearby, 2))
    ends = {}
    for place, upward in rising.items():
        if norm := np.linalg.norm(slopes[:, place]):
            normal = slopes[:, place] / norm * (1 if upward else -1)
            across = axes @ linalg.null_space(normal[None])
            end = _descend(density, summit.point, -axes @ normal, across, floor)
            if end is not None:
                ends[place] = float(density.reported(end[None])[0, place])
    return ends


def _descend(
    density: Density, top: Array, inward: Array, across: Array, floor: float
) -> Array | None:
    """The point at which the best density across `inward` has fallen to `floor`."""
    home = np.linalg.lstsq(across, density.start - top)[0]
    found: dict[float, tuple[float, Array]] = {0.0: (floor + 1, np.zeros(len(home)))}

    def height(distance: float) -> float:
        """Remembered, since a plane can have several maxima and a second search find another."""
        if distance not in found:
            plane = Restricted(density, top + distance * inward, across)
            warm = found[min(found, key=lambda other: abs(other - distance))][1]
            summits = [climb(plane, start, 1e-8, steps=60) for start in (warm, home)]
            best = max(summits, key=lambda summit: summit.value)
            found[distance] = best.value, best.point
        return max(found[distance][0] - floor, -1e3)

    span = np.linalg.lstsq(np.column_stack([inward, across]), density.start - top)[0][0]
    near = 0.0
    for far in max(span, 0.0) + np.array([0.0, 1, 2, 4, 8, 16, 64]):
        if far > near and height(far) < 0:
            distance = optimize.brentq(height, near, far, xtol=1e-7)
            height(distance)
            return np.asarray(top + distance * inward + across @ found[distance][1])
        near = far
    return None
