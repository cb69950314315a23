"""Bayes: the whole posterior p(θ | D), exactly or by the quickest sampler that mixes well."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from triptych import limits
from triptych.errors import Finding, ModelError, NoEstimateError, choices, listing
from triptych.inference import diagnostics, independence
from triptych.inference.exact import ExactPosterior
from triptych.inference.modes import Mode, find_modes
from triptych.inference.moments import heavy_tailed, median_finding
from triptych.inference.nuts import Frame, run_compound, run_nuts
from triptych.inference.proposal import Pilot, Proposal, fit_proposal
from triptych.inference.result import Result
from triptych.inference.sample import Sample
from triptych.models.arrays import Array, Random
from triptych.models.density import Density
from triptych.models.newton import covariance_root
from triptych.models.protocol import Problem

SAMPLERS = ("auto", "nuts", "independence")


@dataclass(frozen=True)
class Sampling:
    """The user's choices. `draws` is for each chain."""

    draws: int | None = None
    chains: int = 4
    sampler: str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "chains", limits.whole(self.chains, "chains", 1, limits.CHAINS))
        if self.draws is not None:
            object.__setattr__(self, "draws", limits.whole(self.draws, "draws", 10, limits.DRAWS))
        if self.sampler not in SAMPLERS:
            raise ModelError(
                f"There is no sampler {self.sampler!r}. {choices(self.sampler, SAMPLERS)}"
            )

    def length(self, cheap: bool) -> int:
        """By default 8,000 draws in all where they are cheap, and otherwise 4,000."""
        return self.draws or (8000 if cheap else 4000) // self.chains


def posterior(problem: Problem, sampling: Sampling, rng: Random) -> Result:
    if problem.closed_form is not None and sampling.sampler == "auto":
        return ExactPosterior(problem, rng)
    values = sampling.length(False) * sampling.chains * problem.layout.size
    limits.at_most(values, limits.STORED_VALUES, "Draws times parameters", "Ask for fewer draws.")
    density = problem.density("bayes")
    if not density.size:
        raise NoEstimateError("Every parameter is fixed, so there is no posterior to sample.")
    if sampling.sampler == "independence" and not density.batched:
        raise ModelError(
            "The independence sampler could miss a mode or a funnel of this model without any "
            'check noticing. Use sampler="auto" or "nuts".'
        )
    modes = weighty_modes(density) if density.has_mode else []
    sample, findings = None, []
    if len(modes) > 1:
        message = (
            f"The posterior has at least {len(modes)} modes that matter. Chains rarely cross "
            "between modes, so their shares may be wrong. If they are relabellings of one "
            "answer, order the parameters."
        )
        findings.append(Finding("multimodal", message))
    frames = [frame_at(density, mode) for mode in modes]
    alone = sampling.sampler == "auto" and len(modes) == 1
    if density.batched and (alone or sampling.sampler == "independence"):
        proposal, pilot = fit_proposal(density, *frames[0], rng)
        sample = _by_independence(problem, density, proposal, pilot, sampling, rng)
    sample = sample or _by_nuts(problem, density, frames, sampling, rng)
    places, layout = diagnostics.checked(problem.layout, sample.chains), problem.layout
    wide = sample.wide()
    sample.findings += (
        *findings,
        *diagnostics.sampling_findings(
            layout.names[places], sample.checks[:, places], sample.recorded["diverging"]
        ),
        *diagnostics.width_findings(wide, lambda: listing(layout.names[layout.shown][wide])),
        *[median_finding(listing(layout.names[sample.medians]))] * bool(sample.medians.any()),
        *problem.review(sample.flat.mean(axis=0)),
    )
    return sample


def frame_at(density: Density, mode: Mode, widest: float = 30) -> Frame:
    hessian = mode.summit.hessian
    if density.kinks is not None:  # a Laplace prior has no curvature, but it does have a variance
        hessian = hessian + np.diag(density.kinks.slope**2 / 2)
    return mode.summit.point, covariance_root(hessian, density.units, widest)


def weighty_modes(density: Density) -> list[Mode]:
    """The modes that hold more than a ten-thousandth of the heaviest one's mass, by Laplace."""
    modes = [m for m in find_modes(density, tolerance=1e-4) if np.isfinite(m.summit.hessian).all()]
    if modes and density.may_be_improper:
        mode = find_modes(density)[0]
        if not mode.interior:
            density.recession(mode.summit.point)
            raise NoEstimateError(
                "The posterior does not fall away in every direction, so it is improper. Replace "
                "the flat priors with proper ones."
            )
    if not density.batched:
        modes = [
            m
            for m in modes
            if m.interior and m.summit.decrement < 1e-3 and not density.collapsed(m.summit.point)
        ]
    masses = [m.summit.value + np.linalg.slogdet(frame_at(density, m)[1])[1] for m in modes]
    return [modes[i] for i in np.argsort(masses)[::-1] if masses[i] > max(masses) - np.log(1e4)]


def _diagnosed(problem: Problem, sampler: str, theta: Array, recorded: dict[str, Array]) -> Sample:
    checks = diagnostics.convergence(theta, diagnostics.checked(problem.layout, theta))
    medians = problem.layout.shown & ~np.isfinite(problem.layout.upper - problem.layout.lower)
    medians[medians] = heavy_tailed(theta[:, :, medians].reshape(theta[:, :, 0].size, -1).T)
    return Sample(problem, theta, sampler, recorded, checks, medians)


def _by_independence(
    problem: Problem,
    density: Density,
    proposal: Proposal,
    pilot: Pilot,
    sampling: Sampling,
    rng: Random,
) -> Sample | None:
    """None if the chain would mix badly, or did, unless the user insists on it."""
    forced, shown = sampling.sampler == "independence", int(problem.layout.shown.sum())
    thin = independence.thinning(pilot, density, shown)
    if not forced and (thin is None or pilot.heavy_tailed):
        return None
    thin, draws = thin or density.most_thinning, sampling.length(density.cost < 5e4)
    while True:
        theta, recorded, weights = independence.run_chains(
            density, proposal, sampling.chains, draws, thin, rng
        )
        sample = _diagnosed(problem, "independence", theta, recorded)
        share = np.nanmin(sample.checks[1:3], initial=np.inf) / theta[:, :, 0].size
        # Short chains cannot estimate their own efficiency, so the weights alone judge those.
        mixed = weights.correlation_time(thin) < 3 and (share > 0.26 or draws < 500)
        if mixed and not weights.heavy_tailed:
            return sample
        needed = independence.thinning(weights, density, shown)
        if thin == density.most_thinning or needed is None or weights.heavy_tailed:
            break
        thin = min(max(needed, 3 * thin), density.most_thinning)
    message = 'The independence chain mixed badly on this posterior. Use sampler="auto" or "nuts".'
    sample.findings = (Finding("unreliable", message),)
    return sample if forced else None


def _by_nuts(
    problem: Problem, density: Density, frames: list[Frame], sampling: Sampling, rng: Random
) -> Sample:
    if not density.smooth:
        return _diagnosed(
            problem,
            "compound",
            *run_compound(density, sampling.chains, sampling.length(False), rng),
        )
    joint = density.joint(*frames[0]) if frames else density
    if joint is not density:  # it is round already, and only distinct modes need their own starts
        apart = len(frames) > 1 and joint.cheap_gradients
        centres: Any = (
            joint.locate(density.parameters(np.array([c for c, _ in frames]))) if apart else []
        )
        frames = [(centre, joint.units / 20) for centre in centres]
    draws = sampling.length(joint.mixes_slowly or (joint.cheap_gradients and joint.cost < 5e4))
    found = run_nuts(joint, frames or [(joint.start, joint.units / 2)], sampling.chains, draws, rng)
    return _diagnosed(problem, "nuts", *found)
