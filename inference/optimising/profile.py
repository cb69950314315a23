"""The profile of one parameter: at each of its values, the density's best over all the others.

A reported parameter may be any smooth function g of the coordinates, so it is held near a value t
by a penalty, κ (g − t)² / 2. Wherever that search lands is an exact point of the profile.
"""

import numpy as np
from scipy import interpolate, optimize, special

from triptych import costs
from triptych.inference.optimising.modes import find_modes
from triptych.models.newton import Optimum, maximise
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.ranges import Ranges
from triptych.models.protocol.density import Density
from triptych.models.protocol.layout import Layout

_NODES = 15


class _Held(Density):
    """A density less the penalty, with g on the scale on which the parameter is unbounded."""

    def __init__(self, density: Density, ranges: Ranges, place: int, top: Optimum) -> None:
        self._density, self._ranges, self._place = density, ranges, place
        self.start, self.units, self.curved = density.start, density.units, density.curved
        self.cost, self.kinks = density.cost, density.kinks
        self.target, slope = self._with_slope(self.start)
        along = slope * self.units**2 / (slope**2 @ self.units**2)  # a step that raises g by one
        self.unit = float(np.linalg.norm(slope * self.units))
        self.stiffness = 30 * max(abs(along @ top.hessian @ along), along**2 @ self.units**-2)

    def g(self, points: Array) -> Array:
        return self._ranges.unconstrain(self._density.parameters(points)[:, [self._place]])[:, 0]

    def _with_slope(self, point: Array) -> tuple[float, Array]:
        steps = 1e-5 * np.diag(self.units)
        values = self.g(np.vstack([point, point + steps, point - steps]))
        return values[0], np.subtract(*np.split(values[1:], 2)) / (2e-5 * self.units)

    def value(self, points: Array) -> Array:
        penalty = self.stiffness * (self.g(points) - self.target) ** 2 / 2
        return np.asarray(np.nan_to_num(self._density.value(points) - penalty, nan=-np.inf))

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients, _ = zip(*map(self.curvature, points), strict=True)
        return np.array(values), np.array(gradients)

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        """The penalty's share is Gauss and Newton's, which leaves out g's own curvature."""
        (value, gradient, hessian), (g, slope) = (
            self._density.curvature(point),
            self._with_slope(point),
        )
        force, self.error = self.stiffness * (g - self.target), self._density.error
        hessian = hessian + self.stiffness * np.outer(slope, slope)
        return value - force * (g - self.target) / 2, gradient - force * slope, hessian

    def parameters(self, points: Array) -> Array:
        return self._density.parameters(points)


class Profile:
    """Of the parameter at `place` in θ, below the density's maximum `top`."""

    def __init__(self, density: Density, layout: Layout, place: int, top: Optimum) -> None:
        self._density, self._place, self._top = density, place, top
        self._ranges = Ranges(layout.lower[[place]], layout.upper[[place]])
        self._held = _Held(density, self._ranges, place, top)
        self._home = self._held.target
        self._found: dict[float, tuple[Array, float]] = {}

    def _at(self, target: float, tolerance: float) -> tuple[Array, float]:
        """The best point near a target, and its height less the maximum, if that was found.

        It is remembered, since a second search might find another local maximum.
        """
        if target not in self._found:
            held, nearest = self._held, sorted(self._found, key=lambda other: abs(other - target))
            starts = np.array(
                [held.start, self._top.point, *(self._found[t][0] for t in nearest[:1])]
            )
            held.target = target
            best = maximise(held, starts[held.value(starts).argmax()], tolerance, steps=30)
            height = self._density.value(best.point[None])[0] - self._top.value
            # A search that stalled with the whole fall still to gain has shown no fall at all.
            stalled = max(1, -height) < best.decrement < np.inf
            self._found[target] = best.point, np.nan if stalled else height
        return self._found[target]

    def inner_end(self, upward: bool, level: float) -> float | None:
        """For an estimate on the upper or the lower boundary; None if the profile never falls."""

        def margin(target: float) -> float:
            height = np.nan_to_num(self._at(target, 1e-6)[1])
            return float(max(height + special.chdtri(1, 1 - level) / 2, -1e3))

        if not np.isfinite(self._held.stiffness):
            return None
        inside, near, unit = margin(self._home) > 0, self._home, self._held.unit
        for far in near + np.array([1, 3, 7, 15, 63, 255]) * (-unit if upward == inside else unit):
            if (margin(far) > 0) != inside:
                point, _ = self._at(
                    optimize.brentq(
                        margin, near, far, xtol=(1e-3 if self._held.error else 1e-7) * unit
                    ),
                    1e-6,
                )
                return float(self._density.parameters(point[None])[0, self._place])
            near = far
        return None

    def log_ratio(self, grid: Array) -> Array | None:
        """The profile less its maximum, if the parameter can be moved over the grid."""
        if not np.isfinite(self._held.stiffness):
            return None
        [estimate] = self._density.parameters(self._top.point[None])[:, self._place]
        wanted = np.append(np.linspace(grid[0], grid[-1], _NODES), grid[[3, -4]])
        targets = self._ranges.unconstrain(wanted[np.argsort(np.abs(wanted - estimate)), None])
        points, heights = zip(*(self._at(target, 1e-4) for target in targets[:, 0]), strict=True)
        x, first = np.unique(self._density.parameters(np.array(points))[:, self._place], True)
        # The signed root of the deviance is nearly straight, so few nodes carry it.
        roots = np.sign(x - estimate) * np.sqrt(-2 * np.minimum(np.array(heights)[first], 0))
        if (keep := np.isfinite(x + roots)).sum() < 4:
            return None
        return np.asarray(-(interpolate.PchipInterpolator(x[keep], roots[keep])(grid) ** 2) / 2)


def profile_ends(
    density: Density, layout: Layout, rising: dict[int, bool], level: float
) -> dict[int, float]:
    """The inner end of the interval of each parameter, by its place in θ.

    `rising` says whether its estimate is at the upper boundary. A parameter is missing from the
    result if the profile never falls far enough, or if the work would take minutes.
    """
    work = density.cost * max(density.size, 1) * len(rising)
    if work > costs.PROFILE_INTERVALS or density.degeneracy.held:
        return {}
    top = find_modes(density)[0].optimum
    ends = {j: Profile(density, layout, j, top).inner_end(up, level) for j, up in rising.items()}
    return {j: end for j, end in ends.items() if end is not None}


def balanced_ends(sd: float, error: float, groups: float, rows: float, level: float) -> Array:
    """A group sd's profile interval in the one-way design that has this estimate and error.

    There the groups' means have the variance t = sd² + c on m = `groups` degrees of freedom, and
    the other rows give c on k. So Var(sd²) = 2t²/m + 2c²/k, and the deviance is m D(t) + k D(c)
    with D(x) = log(x / x̂) + x̂ / x − 1. Beside a correlation of ±1 the sd enters linearly, so
    where it is within its error of zero the upper end is no lower than Wald's.
    """
    v, variance, critical = sd**2, (2 * sd * error) ** 2, special.chdtri(1, 1 - level)
    m, k = max(groups, 2.000001 * v**2 / variance), max(rows - groups, groups)
    c = np.roots([2 / m + 2 / k, 4 * v / m, 2 * v**2 / m - variance]).real.max()
    ratios = np.exp(np.linspace(-1, 1, 201) * 1.5 * np.sqrt(2 * critical / k))

    def margin(other: float) -> float:
        means = (other**2 + c * ratios) / (v + c)
        deviance = m * (np.log(means) + 1 / means - 1) + k * (np.log(ratios) + 1 / ratios - 1)
        return float(deviance.min() - critical)

    far = np.sqrt((v + c) * np.exp(2 + critical / m))
    lower, upper = (
        optimize.brentq(margin, x, sd, xtol=1e-9 * sd) if margin(x) > 0 else x for x in (0, far)
    )
    return np.array([lower, max(upper, sd + np.sqrt(critical) * error) if error > sd else upper])
