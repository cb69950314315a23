"""`pm.find_MAP`, run in coordinates in which the density is round."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.op import Op

from triptych import costs
from triptych.models.distributions.prior_laws import UNCOMPILED
from triptych.models.newton import covariance_root
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Density
from triptych.runtime import exclusive


class _LogDensity(Op):  # type: ignore[misc]
    """An already compiled density and gradient, as a node that PyMC need not compile again."""

    itypes, otypes = [pt.dvector], [pt.dscalar, pt.dvector]

    def __init__(self, function: Callable[[Array], tuple[float, Array]]) -> None:
        self._function = function
        self._last: tuple[bytes, tuple[float, Array]] | None = None

    def perform(self, node: Any, inputs: list[Array], outputs: list[list[Any]]) -> None:
        if self._last is None or self._last[0] != inputs[0].tobytes():
            self._last = inputs[0].tobytes(), self._function(inputs[0])
        outputs[0][0], outputs[1][0] = map(np.array, self._last[1])

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        return [cotangents[0] * outputs[1]]


def find_map(density: Density, start: Array) -> Array:
    """Search from `start`, whitened by the curvature there. `newton.maximise` polishes the result.

    A coordinate with a kink is split into its parts above and below it, each bounded by zero.
    """
    level, _, hessian = (density.rough() or density).curvature(start)
    if not (density.size and np.isfinite(level) and np.isfinite(hessian).all()):
        return start
    kinks = density.kinks
    kinked = np.zeros(density.size, dtype=bool) if kinks is None else kinks.slope > 0
    smooth, count = np.count_nonzero(~kinked), np.count_nonzero(kinked)
    basis = np.zeros((density.size, smooth + 2 * count))
    basis[~kinked, :smooth] = covariance_root(
        hessian[np.ix_(~kinked, ~kinked)], density.units[~kinked], 1
    )
    origin, initial, sides = start.copy(), np.zeros(basis.shape[1]), np.zeros(basis.shape[1])
    if kinks is not None:
        widths = 1 / np.sqrt(np.abs(np.diag(hessian)) + 1 / density.units**2)[kinked]
        basis[kinked, smooth:] = np.hstack([np.diag(widths), -np.diag(widths)])
        origin[kinked], away = kinks.at[kinked], (start - kinks.at)[kinked] / widths
        initial[smooth:] = np.maximum(np.append(away, -away), 0)
        sides[smooth:] = np.tile(kinks.slope[kinked] * widths, 2)

    density = density.in_turn()

    def log_density(z: Array) -> tuple[float, Array]:
        point = origin + basis @ z
        [value], [gradient] = density.gradient(point[None])
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return -1e10 * (1 + abs(level)), np.zeros(len(z))
        if kinks is not None:
            value += kinks.slope @ np.abs(point - kinks.at) - sides @ z
        return value - level, gradient @ basis - sides

    with exclusive():
        with pm.Model(model=None) as model:
            z = pm.Flat("z", shape=len(initial), initval=initial)
            pm.Potential("log_density", _LogDensity(log_density)(z)[0])
        found = pm.find_MAP(
            model=model,
            bounds=[(None, None)] * smooth + [(0, None)] * 2 * count,
            gtol=1e-3 if density.cost < costs.COSTLY_SEARCH else 0.05,
            maxiter=200,
            jitter=False,
            random_seed=0,
            progressbar=False,
            return_inferencedata=False,
            compile_kwargs={"mode": UNCOMPILED},
        )
    return np.asarray(origin + basis @ found["z"])
