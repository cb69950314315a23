"""Bayes: the whole posterior p(θ | D) ∝ p(D | θ) p(θ), exactly or by the quickest exact MCMC."""

from dataclasses import replace

from triptych import limits, seeds
from triptych.errors import Finding, ModelError, NoEstimateError
from triptych.inference.exact import ExactPosterior
from triptych.inference.result import Result
from triptych.inference.sampling.funnel import straightened
from triptych.inference.sampling.hmc import by_hmc
from triptych.inference.sampling.independence import by_independence
from triptych.inference.sampling.nuts import by_compound_steps, by_nuts
from triptych.inference.sampling.ridge import along_ridge
from triptych.inference.sampling.sample import Sample
from triptych.inference.sampling.scales import freed_of_scales
from triptych.inference.sampling.settings import Sampling
from triptych.inference.sampling.starting import weighty_frames
from triptych.models.numerics.arrays import Random
from triptych.models.protocol.plans import Compound, Hamiltonian, Independence
from triptych.models.protocol.problem import Problem


def _by_gradients(problem: Problem, plan: Hamiltonian, sampling: Sampling, rng: Random) -> Sample:
    walk = sampling.sampler == "hmc" or (
        sampling.sampler == "auto" and plan.in_step and len(plan.frames) < 2
    )
    sample = by_hmc(problem, plan, sampling, rng) if walk else None
    return sample or by_nuts(problem, plan, sampling, rng)


def posterior(problem: Problem, sampling: Sampling, seed: int | None) -> Result:
    if problem.closed_form is not None and sampling.sampler == "auto":
        return ExactPosterior(problem, seed)
    values = sampling.length(False, problem.layout.size) * sampling.chains * problem.layout.size
    limits.at_most(values, limits.STORED_VALUES, "Draws times parameters", "Ask for fewer draws.")
    if problem.closed_form is None and problem.layout.fixed[problem.layout.shown].all():
        raise NoEstimateError("Every parameter is fixed, so there is no posterior to sample.")

    rng = seeds.stream(seed, problem.digest, "posterior")
    plan, modes, sample = problem.sampling_plan(), [], None
    match plan:
        case Independence(target, fallback, tentative):
            modes = weighty_frames(problem, target.density, proper_only=tentative)
            forced, free = sampling.sampler == "independence", sampling.sampler == "auto"
            if modes and target.ridge and (forced or (free and target.promising)):
                sample = by_independence(problem, *along_ridge(target, modes[0]), sampling, rng)
            elif (forced and modes) or (free and len(modes) == 1 and target.promising):
                sample = by_independence(problem, *freed_of_scales(target, modes[0]), sampling, rng)
                if sample is None and target.strengthen():
                    sample = by_independence(
                        problem, *freed_of_scales(target, modes[0]), sampling, rng
                    )
                if sample is None and (rounder := straightened(target, modes[0])):
                    sample = by_independence(problem, *rounder, sampling, rng)
            sample = sample or _by_gradients(problem, fallback(modes), sampling, rng)
        case _ if sampling.sampler == "independence":
            raise ModelError(
                "The independence sampler could miss a mode or a funnel of this model without any "
                'check noticing. Use sampler="auto" or "nuts".'
            )
        case Hamiltonian(shape="funnel"):
            sample = _by_gradients(problem, plan, sampling, rng)
        case Hamiltonian(density):
            modes = weighty_frames(problem, density, proper_only=True)
            sample = _by_gradients(problem, replace(plan, frames=modes), sampling, rng)
        case Compound():
            sample = by_compound_steps(problem, plan, sampling, rng)

    if problem.sandwich is not None:
        theta, findings = problem.sandwich.rescaled(sample.flat, rng), sample.findings
        chains = theta.reshape(sample.chains.shape)
        sample = Sample.checked(problem, sample.sampler, chains, sample.recorded, rng)
        sample.findings = findings
    if len(modes) > 1:
        message = (
            f"The posterior has at least {len(modes)} modes that matter. Chains rarely cross "
            "between modes, so their shares may be wrong. If they are relabellings of one "
            "answer, order the parameters."
        )
        sample.findings += (Finding("multimodal", message),)
    sample.findings += tuple(sample.diagnose())
    return sample
