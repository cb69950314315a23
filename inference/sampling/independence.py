"""Independence Metropolis–Hastings (Tierney 1994), with its proposals evaluated in batches.

A proposal does not depend on the chain's state, so all of them can be weighed in a few matrix
products before the chain decides on any. The result is exact MCMC.
"""

from __future__ import annotations

import numpy as np

from triptych import costs
from triptych.errors import Finding
from triptych.inference.sampling.proposal import Proposal, Weights, fit_proposal
from triptych.inference.sampling.sample import Sample
from triptych.inference.sampling.settings import Sampling
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.plans import Frame, Target
from triptych.models.protocol.problem import Problem
from triptych.runtime import progress, slices

_WARM_UP = 30


def thinning(weights: Weights, target: Target, parameters: int) -> int | None:
    """The steps between kept draws that give most effective draws a second, and at least one in
    two. None if gradients would be the better sampler."""
    step, kept = (
        target.density.cost + costs.PROPOSAL,
        costs.KEPT_DRAW + costs.KEPT_PARAMETER * parameters + target.setup / 8000,
    )
    steps = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40)
    times = {t: weights.correlation_time(t) for t in steps if t <= target.most_thinning}
    enough = [t for t, time in times.items() if time < 1.75]
    return min(enough, key=lambda t: times[t] * (t * step + kept), default=None)


def _walk(log_weights: Array, current: float, rng: Random) -> Array:
    """Which proposal the chain is at after each step; −1 while it is still where it began."""
    thresholds = (log_weights + rng.standard_exponential(len(log_weights))).tolist()
    accepted = np.full(len(log_weights), -1)
    moves = []
    for step, (threshold, weight) in enumerate(zip(thresholds, log_weights.tolist(), strict=True)):
        if threshold > current:
            current = weight
            moves.append(step)
    accepted[moves] = moves
    return np.maximum.accumulate(accepted)


def run_chains(
    target: Target, proposal: Proposal, chains: int, draws: int, thin: int, rng: Random
) -> tuple[Array, dict[str, Array], Weights]:
    """θ by chain and draw, the sampler's statistics, and the weights of every proposal made.

    Each chain has its own random stream, and starts from its own draw of the proposal.
    """
    width = target.weigh(proposal.mean[None], np.random.default_rng(0))[1].shape[1]
    batch = np.clip(
        costs.PROPOSAL_BATCH / (target.density.cost + 1),
        128 if target.batched_gradients else 4,
        2**21 / width,
    )
    theta, rates, every = np.empty((chains, draws, width)), np.empty((chains, draws)), []
    warm_up = _WARM_UP if target.density.cost < costs.COSTLY_CURVATURE else _WARM_UP // 3
    with progress("Sampling", chains * (warm_up + draws)) as advance:
        for chain, stream in enumerate(rng.spawn(chains)):
            state, weight = np.full(width, np.nan), -np.inf
            for part in slices(warm_up + draws, batch / thin):
                points, log_proposal = proposal.draw((part.stop - part.start) * thin, stream)
                heights, proposed = target.weigh(points, stream)
                every.append(log_weights := heights - log_proposal)
                path = _walk(log_weights, weight, stream)
                early = max(warm_up - part.start, 0)
                kept = path[thin - 1 :: thin][early:]
                own = slice(at := part.start + early - warm_up, at + len(kept))
                theta[chain, own] = np.where(kept[:, None] < 0, state, proposed[kept])
                accepted = (path == np.arange(len(path))).reshape(-1, thin)
                rates[chain, own] = accepted[early:].mean(axis=1)
                if path[-1] >= 0:
                    state, weight = proposed[path[-1]], log_weights[path[-1]]
                advance(part.stop - part.start)
    statistics = {"acceptance_rate": rates, "diverging": np.zeros((chains, draws), bool)}
    return theta, statistics, Weights(np.concatenate(every))


def by_independence(
    problem: Problem, target: Target, frame: Frame, sampling: Sampling, rng: Random
) -> Sample | None:
    """None if the chain would mix badly, or did, unless the user insists on it."""
    proposal, pilot = fit_proposal(target, *frame, rng)
    forced, shown = sampling.sampler == "independence", int(problem.layout.shown.sum())
    thin = thinning(pilot, target, shown)
    if not forced and (thin is None or pilot.heavy_tailed):
        return None
    thin, cheap = thin or target.most_thinning, target.density.cost < costs.CHEAP_DRAW
    draws = sampling.length(cheap, problem.layout.size, thin * target.density.cost + 1)
    while True:
        theta, recorded, weights = run_chains(target, proposal, sampling.chains, draws, thin, rng)
        sample = Sample.checked(problem, "independence", theta, recorded, rng)
        share = np.nanmin(sample.checks[1:3], initial=np.inf) / theta[:, :, 0].size
        # Short chains cannot estimate their own efficiency, so the weights alone judge those.
        enough = 0.26 if cheap else min(0.26, 500 / theta[:, :, 0].size)
        agree = share > 0.26 or np.nanmax(sample.checks[0], initial=1) < 1.01
        mixed = weights.correlation_time(thin) < 3 and ((share > enough and agree) or draws < 500)
        if mixed and not weights.heavy_tailed:
            return sample
        needed = thinning(weights, target, shown)
        if thin == target.most_thinning or needed is None or weights.heavy_tailed:
            break
        thin = min(max(needed, (3 if cheap else 2) * thin), target.most_thinning)
    message = 'The independence chain mixed badly on this posterior. Use sampler="auto" or "nuts".'
    sample.findings = (Finding("unreliable", message),)
    return sample if forced else None
