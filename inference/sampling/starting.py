"""The modes that samplers start from, and the frames that make a posterior round at each."""

from __future__ import annotations

import numpy as np

from triptych.errors import NoEstimateError, listing
from triptych.inference.optimising.modes import Mode, find_modes, settle
from triptych.models.newton import covariance_root
from triptych.models.protocol.density import Density
from triptych.models.protocol.plans import Frame
from triptych.models.protocol.problem import Problem


def frame_at(density: Density, mode: Mode, widest: float = 30) -> Frame:
    hessian = mode.optimum.hessian
    if density.kinks is not None:  # a Laplace prior has no curvature, but it does have a variance
        hessian = hessian + np.diag(density.kinks.slope**2 / 2)
    return mode.optimum.point, covariance_root(hessian, density.units, widest)


def weighty_frames(problem: Problem, density: Density, proper_only: bool) -> list[Frame]:
    """At the modes that hold over a ten-thousandth of the heaviest one's mass, by Laplace.

    With `proper_only`, searches that ended on a plateau or a spike are passed over.
    """
    modes = [m for m in find_modes(density, tolerance=1e-4) if np.isfinite(m.optimum.hessian).all()]
    improper = modes and problem.prior.improper
    if improper and not (top := settle(density, modes[0].optimum.point, None)).interior:
        density.degeneracy.recession(top.optimum.point)
        raise NoEstimateError(
            "The posterior does not fall away in every direction, so it is improper. Replace "
            "the flat priors with proper ones."
        )
    spikes = [density.degeneracy.collapsed(mode.optimum.point) for mode in modes]
    if proper_only:
        pairs = zip(modes, spikes, strict=True)
        modes = [m for m, spike in pairs if m.interior and m.optimum.decrement < 1e-3 and not spike]
    elif spikes and spikes[0]:
        raise NoEstimateError(
            "Some rows are fitted exactly, so the posterior of "
            f"{listing(problem.layout.names[list(spikes[0])])} collapses. Use a simpler formula "
            "for the spread, or a firmer prior."
        )
    frames = [frame_at(density, mode) for mode in modes]
    masses = [
        m.optimum.value + np.linalg.slogdet(f[1])[1] for m, f in zip(modes, frames, strict=True)
    ]
    return [frames[i] for i in np.argsort(masses)[::-1] if masses[i] > max(masses) - np.log(1e4)]
