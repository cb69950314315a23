"""A posterior whose coefficients narrow with one scale, as with very few events, made round.

Given the scale's coordinate s, the others are about normal with mode m(s) and covariance R(s)R(s)'
(Rue, Martino and Chopin 2009). So they are replaced by z in u = m(s) + R(s)z, with m and R
interpolated on a grid. That is only a change of variables, and leaves the posterior exact.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg, special

from triptych import costs
from triptych.models.newton import Restricted, covariance_root, maximise
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density
from triptych.models.protocol.plans import Frame, Target

_MOST_COORDINATES, _MOST_STEPS, _DEPTH = 30, 80, 15


class _Straightened(Density):
    def __init__(self, density: Density, place: int, modes: Array, roots: Array) -> None:
        self._density, self._place, self._modes, self._roots = density, place, modes, roots
        self.cost = density.cost + 5 * density.size**2
        self.start, self.units, self.curved = density.start, density.units, density.curved

    def _unfolded(self, points: Array) -> tuple[Array, Array]:
        """The original points, and the log Jacobian."""
        s, grid = points[:, self._place], self._modes[:, self._place]
        position = np.interp(s, grid, np.arange(len(grid)))
        below = np.minimum(position.astype(int), len(grid) - 2)
        share = (position - below)[:, None]
        modes = (1 - share) * self._modes[below] + share * self._modes[below + 1]
        roots = (1 - share[..., None]) * self._roots[below] + share[..., None] * self._roots[
            below + 1
        ]
        unfolded, free = modes, np.arange(self.size) != self._place
        unfolded[:, free] += np.einsum("pij,pj->pi", roots, points[:, free])
        unfolded[:, self._place] = s
        return unfolded, np.log(roots.diagonal(axis1=1, axis2=2)).sum(axis=1)

    def value(self, points: Array) -> Array:
        unfolded, log_jacobian = self._unfolded(points)
        return np.asarray(self._density.value(unfolded) + log_jacobian)

    def gradient(self, points: Array) -> tuple[Array, Array]:
        raise NotImplementedError  # the independence chain needs none

    def draw(self, points: Array, rng: Random) -> Array:
        return self._density.draw(self._unfolded(points)[0], rng)

    def parameters(self, points: Array) -> Array:
        return self._density.parameters(self._unfolded(points)[0])


def straightened(target: Target, frame: Frame) -> tuple[Target, Frame] | None:
    """Along its widest bounded coordinate. None unless the posterior is small and cheap."""
    density, (centre, root) = target.density, frame
    small = 1 < density.size <= _MOST_COORDINATES and density.cost < costs.CHEAP_DRAW
    if not (small and target.batched_gradients and density.curved.any()) or density.kinks:
        return None
    place = int(np.argmax(np.linalg.norm(root, axis=1) * density.curved))
    free = np.delete(np.arange(density.size), place)
    step, nodes = min(0.25, np.linalg.norm(root[place]) / 2), {}
    for sign in (1, -1):
        point, axes = centre.copy(), np.eye(density.size)[:, free]
        for s in centre[place] + sign * step * np.arange(_MOST_STEPS):
            point[place] = s
            mode = maximise(Restricted(density, point, axes), 0.0 * free, 1e-6, steps=50)
            if not mode.decrement < 1e-3 or linalg.lapack.dpotrf(mode.hessian)[1]:
                break
            point[free] += mode.point
            factor = covariance_root(mode.hessian, density.units[free])
            nodes[s] = point.copy(), factor, mode.value + np.log(factor.diagonal()).sum()
            if nodes[s][2] < max(height for _, _, height in nodes.values()) - _DEPTH:
                break
    if len(nodes) < 3:
        return None
    modes, roots, heights = (
        np.array(x) for x in zip(*map(nodes.__getitem__, sorted(nodes)), strict=True)
    )
    shares, grid = special.softmax(heights), modes[:, place]
    mean = shares @ grid
    centre, sds = np.zeros(density.size), np.ones(density.size)
    centre[place], sds[place] = mean, np.sqrt(shares @ (grid - mean) ** 2) + step
    return Target(_Straightened(density, place, modes, roots)), (centre, np.diag(sds))
