"""Maximum a posteriori: the θ that maximises p(D | θ) p(θ), with no Jacobian."""

import numpy as np

from triptych.errors import Finding, listing
from triptych.inference.estimate import estimate
from triptych.inference.exact import ExactEstimate
from triptych.inference.find_map import find_map
from triptych.inference.result import Estimate
from triptych.models.arrays import Array
from triptych.models.newton import climb
from triptych.models.protocol import Problem
from triptych.runtime import progress


def maximum_a_posteriori(problem: Problem, inner: bool = False) -> Estimate:
    """`pm.find_MAP`, polished by Newton steps; `inner` work takes those steps alone."""
    if problem.closed_form is not None:
        return ExactEstimate(problem, "map")
    return estimate(problem, "map", None if inner else find_map)


def regularisation_path(problem: Problem, scales: Array) -> tuple[Array, list[Finding]]:
    """The mode under each of the rising `scales`, each search starting from the last."""
    densities = problem.with_slope_scales(scales)
    point, thetas, converged = densities[0].start, [], []
    with progress("Path", len(scales)) as advance:
        for density in densities:
            summit = climb(density, point, tolerance=1e-9)
            point = summit.point
            [theta] = density.reported(point[None])
            theta[list(density.verdicts.reported)] = list(density.verdicts.reported.values())
            thetas.append(theta)
            converged.append(summit.converged)
            advance(1)
    findings = list(densities[0].verdicts.findings)
    if not all(converged):
        message = (
            "The search stopped short at the scales "
            f"{listing(scales[~np.array(converged)].tolist())}."
        )
        findings.append(Finding("not_converged", message))
    return np.array(thetas), findings
