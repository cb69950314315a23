"""Sampling by Hamiltonian walkers. Each chain is the draws of some of them, end to end."""

import math

import numpy as np
from scipy import special

from triptych import costs
from triptych.errors import Finding
from triptych.inference.sampling.sample import Sample
from triptych.inference.sampling.settings import Sampling
from triptych.inference.sampling.walkers import Walkers
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.plans import Hamiltonian
from triptych.models.protocol.problem import Problem
from triptych.runtime import progress

_ROUNDS, _MOST_WATCHED = 5, 200


def _apart(theta: Array) -> bool:
    """Whether some walker keeps far from the others, which joined chains could hide."""
    least, low, middle, high, most = np.quantile(theta, [0.05, 0.16, 0.5, 0.84, 0.95], axis=1)
    centre, width = np.median(middle, axis=0), np.median(high - low, axis=0)
    return bool((np.maximum(least - centre, centre - most) > 1.5 * width).any())


def _drifting(theta: Array) -> bool:
    """Whether the walkers were still on their way together, which joined chains could hide too."""
    above, early = theta > np.median(theta, axis=(0, 1)), theta.shape[1] // 5
    gaps = above[:, :early].mean(axis=1) - above[:, early:].mean(axis=1)
    errors = gaps.std(axis=0, ddof=1) / np.sqrt(len(gaps))
    chance = special.stdtrit(len(gaps) - 1, 1 - 1e-3 / max(gaps.shape[1], 10))
    return len(gaps) >= 12 and bool((np.abs(gaps.mean(axis=0)) > chance * errors).any())


def _enough(sample: Sample, ess: float) -> bool:
    """A short run was asked for as such, and could not tell."""
    count = len(sample.flat)
    agree = np.nanmax(sample.checks[0], initial=1) < 1.01
    return count < 900 or bool(
        agree and np.nanmin(sample.checks[1:3], initial=np.inf) > min(ess, count / 2.4)
    )


def by_hmc(problem: Problem, plan: Hamiltonian, sampling: Sampling, rng: Random) -> Sample | None:
    """None if the walkers would mix badly, or did, unless the user insists on them."""
    chains, forced = sampling.chains, sampling.sampler == "hmc"
    draws = sampling.length(plan.full_length, problem.layout.size)
    walkers = Walkers(plan, chains, draws, rng)
    if not (walkers.warm_up() or forced or plan.patient):
        return None
    each, thin, found = math.ceil(draws * chains / walkers.count), 1, dict[str, Array]()
    for _ in range(_ROUNDS):
        count, thin = (each // 2, 2 * thin) if found else (each, thin)
        with progress("Sampling further" if found else "Sampling", count) as advance:
            if not (later := walkers.run(count, thin, advance, forced or plan.patient)):
                return None
        for name, x in found.items():  # as far again, and every other draw of the whole
            for old, new in zip(x, later[name], strict=True):
                old[:] = np.concatenate([old[::2], new])
        found = found or later
        joined = {k: x.reshape(chains, -1, *x.shape[2:])[:, :draws] for k, x in found.items()}
        theta = joined.pop("theta")
        sample = Sample.checked(problem, "hmc", theta, joined, rng)
        watched = np.flatnonzero(problem.layout.shown[: theta.shape[2]])[:_MOST_WATCHED]
        if each > 20 and _drifting(found["theta"][:, :, watched]):
            found = {}
        elif not (each > 20 and _apart(found["theta"][:, :, watched])):
            enough = _enough(sample, 400 if walkers.spent > costs.DEAR_RUN else 800)
            if enough or walkers.spent > costs.LONGEST_RUN:  # its checks will say what it lacks
                return sample
        if walkers.spent > 2 * costs.LONGEST_RUN:
            break
    message = 'The Hamiltonian walkers mixed badly on this posterior. Use sampler="auto" or "nuts".'
    sample.findings = (Finding("unreliable", message),)
    return sample if forced else None
