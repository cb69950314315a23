"""Maximum a posteriori: the θ that maximises p(D | θ) p(θ), with no Jacobian."""

import numpy as np

from triptych.errors import Finding, ModelError, listing
from triptych.inference.exact import ExactEstimate
from triptych.inference.optimising.estimate import estimate
from triptych.inference.optimising.find_map import find_map
from triptych.inference.optimising.modes import find_modes
from triptych.inference.result import Estimate
from triptych.models.newton import maximise
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.problem import Problem
from triptych.runtime import progress


def maximum_a_posteriori(problem: Problem, inner: bool = False) -> Estimate:
    """`pm.find_MAP`, polished by Newton steps; `inner` work takes those steps alone."""
    if problem.closed_form is not None:
        return ExactEstimate(problem, "map")
    log_posterior = problem.density("map")
    modes = find_modes(log_posterior, None if inner else find_map)
    return estimate(problem, "map", log_posterior, modes)


def regularisation_path(problem: Problem, scales: Array) -> tuple[Array, list[Finding]]:
    """The mode under each of the rising `scales`, each search starting from the last."""
    if problem.penalty_path is None:
        raise ModelError("A regularisation path needs a tp.Regression.")
    densities = problem.penalty_path(scales)
    point, thetas, converged = densities[0].start, [], []
    with progress("Path", len(scales)) as advance:
        for density in densities:
            optimum = maximise(density, point, tolerance=1e-9)
            while density.refine(point := optimum.point):
                optimum = maximise(density, point, tolerance=1e-9)
            [theta] = density.parameters(point[None])
            theta[list(density.degeneracy.limits)] = list(density.degeneracy.limits.values())
            thetas.append(theta)
            converged.append(optimum.converged)
            advance(1)
    findings = list(densities[0].degeneracy.findings)
    if not all(converged):
        message = (
            "The search stopped short at the scales "
            f"{listing(scales[~np.array(converged)].tolist())}."
        )
        findings.append(Finding("not_converged", message))
    return np.array(thetas), findings
