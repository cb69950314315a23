"""Maximum likelihood: the θ that maximises p(D | θ), with errors from the observed information."""

from triptych.inference.exact import ExactEstimate
from triptych.inference.optimising.estimate import estimate
from triptych.inference.optimising.find_map import find_map
from triptych.inference.optimising.modes import find_modes
from triptych.inference.result import Estimate
from triptych.models.protocol.problem import Problem


def maximum_likelihood(problem: Problem, inner: bool = False) -> Estimate:
    """The search of MAP under a flat prior, which keeps the priors' supports and fixed values.

    `inner` work, such as a fold, takes Newton steps alone and skips PyMC's overhead.
    """
    if problem.closed_form is not None:
        return ExactEstimate(problem, "ml")
    log_likelihood = problem.density("ml")
    maxima = find_modes(log_likelihood, None if inner else find_map)
    return estimate(problem, "ml", log_likelihood, maxima)
