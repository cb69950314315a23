"""The evidence p(D) = ∫ p(D | θ) p(θ) dθ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from arviz_stats.base import array_stats
from scipy import special

from triptych.errors import Finding, ModelError, choices, listing
from triptych.inference.optimising.modes import find_modes
from triptych.inference.result import Result
from triptych.inference.sampling.proposal import Pilot, Proposal, Weights, fit_proposal
from triptych.inference.sampling.starting import frame_at, weighty_frames
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.plans import Compound, Hamiltonian, Independence, SamplingPlan, Target
from triptych.models.protocol.problem import Problem
from triptych.models.protocol.sandwich import working_likelihood
from triptych.runtime import exclusive, slices

METHODS = ("auto", "exact", "bridge", "laplace", "prior")
_PRIOR_DRAWS = 20_000


@dataclass(frozen=True)
class Evidence:
    """log p(D), with the standard error of the method that found it."""

    log_evidence: float
    error: float
    method: str
    diagnostics: tuple[Finding, ...] = ()

    def __repr__(self) -> str:
        error = f" ± {self.error:.2g}" if self.error else ""
        lines = [f"log evidence {self.log_evidence:.4f}{error} ({self.method})"]
        return "\n".join([*lines, *(f"! {finding}" for finding in self.diagnostics)])


type _Found = tuple[float, float, str | None]
"""The log evidence, its error, and a reason to doubt both."""


def _target(plan: SamplingPlan) -> Target:
    if isinstance(plan, Compound):
        raise ModelError('This model has discrete variables or no gradient. Use method="prior".')
    return plan.target if isinstance(plan, Independence) else Target(plan.density)


def _bridge(result: Result, rng: Random) -> _Found:
    """Meng and Wong's (1996) optimal bridge, with Frühwirth-Schnatter's (2004) error.

    The first half of each chain shapes the proposal, and the second half is weighed.
    """
    target, chains = _target(result.problem.sampling_plan()), result.draws()
    density = target.density
    half = chains.shape[1] // 2
    shaping, weighed = (
        part.reshape(-1, chains.shape[2]) for part in np.split(chains, [half], axis=1)
    )
    points = density.locate(shaping)
    centred = points - points.mean(axis=0)
    scales = centred.std(axis=0)
    correlation = (centred / scales).T @ (centred / scales) / len(points)
    ridge = 1e-12 if len(points) > 5 * density.size else 0.1
    root = scales[:, None] * np.linalg.cholesky(correlation + ridge * np.eye(density.size))
    proposal = Proposal(points.mean(axis=0), root, 40.0 + 10 * density.size)
    own = target.reweigh(weighed) - proposal.log_density(density.locate(weighed))
    drawn = Pilot.run(target, proposal, len(own), rng).log_weights
    estimate = float(np.median(own))
    for _ in range(1000):
        toward, back = special.expit(drawn - estimate), special.expit(estimate - own)
        change = np.log(toward.mean() / back.mean())
        estimate += change
        if not abs(change) > 1e-10:
            break
    with exclusive():
        effective = min(
            float(array_stats.ess(back.reshape(len(chains), -1), method="mean")), len(own)
        )
    error = np.sqrt(
        toward.var() / toward.mean() ** 2 / len(drawn) + back.var() / back.mean() ** 2 / effective
    )
    doubt = None
    if {"not_converged", "multimodal", "divergences"} & {
        finding.code for finding in result.findings
    }:
        doubt = (
            "The draws may not cover the posterior (see the fit's findings), and the error "
            "assumes that they do."
        )
    elif not error < 0.3:
        doubt = "The bridge has too little overlap with the posterior. Take more draws."
    return estimate, float(error), doubt


def _importance(log_weights: Array) -> tuple[float, float, bool]:
    """The log mean weight, its error, and whether enough weights carry it."""
    weights = Weights(log_weights)
    effective = 1 / (weights.shares**2).sum()
    estimate = special.logsumexp(log_weights) - np.log(len(log_weights))
    error = np.sqrt(max(1 / effective - 1 / len(log_weights), 0))
    return float(estimate), float(error), effective >= 100


def _laplace(problem: Problem, rng: Random) -> _Found:
    """A normal integral at the mode. Its error is its distance from a short importance sample."""
    target = _target(problem.sampling_plan())
    density = target.density
    mode, *others = find_modes(density, tolerance=1e-8)
    centre, root = frame_at(density, mode, widest=1e5)
    estimate = (
        mode.optimum.value + density.size * np.log(2 * np.pi) / 2 + np.linalg.slogdet(root)[1]
    )
    pilot = Pilot.run(target, Proposal(centre, root, 10.0 + 5 * density.size), 500, rng)
    check, noise, enough = _importance(pilot.log_weights)
    rivals = any(other.optimum.value > mode.optimum.value - 7 for other in others)
    doubt = 'The posterior is far from one normal hill. Use method="bridge".'
    return float(estimate), abs(estimate - check) + noise, None if enough and not rivals else doubt


def log_integral(problem: Problem, sampled: Callable[[], Result], rng: Random) -> float:
    """log ∫ p(D | θ) p(θ) dθ, with the priors as they are declared; NaN if it cannot be found.

    By importance sampling around a single mode, and otherwise by a bridge to the `sampled` draws.
    """
    if isinstance(plan := problem.sampling_plan(), Compound):
        return np.nan
    target, funnel = _target(plan), isinstance(plan, Hamiltonian) and plan.shape == "funnel"
    if not funnel and len(frames := weighty_frames(problem, target.density, True)) == 1:
        proposal, _ = fit_proposal(target, *frames[0], rng)
        pilot = Pilot.run(target, proposal, 2000, rng)
        estimate, error, _ = _importance(pilot.log_weights)
        if error < 0.05 and not pilot.heavy_tailed:
            return estimate
    estimate, _, doubt = _bridge(sampled(), rng)
    return np.nan if doubt else estimate


def _from_prior(problem: Problem, rng: Random) -> _Found:
    """The mean likelihood of draws from the prior."""
    batches = slices(_PRIOR_DRAWS, 2e7 / problem.layout.size)
    heights = np.concatenate(
        [problem.log_likelihood(problem.prior.draw(b.stop - b.start, rng)) for b in batches]
    )
    estimate, error, enough = _importance(np.where(np.isnan(heights), -np.inf, heights))
    if enough:
        return estimate, error, None
    doubt = (
        f"Fewer than 100 of {_PRIOR_DRAWS:,} prior draws carry the whole estimate, which can then "
        "be too low by any amount. Use the default method."
    )
    return estimate, np.inf, doubt


def evidence(result: Result, method: str, rng: Random) -> Evidence:
    problem, findings = result.problem, []
    if method not in METHODS:
        raise ModelError(f"There is no evidence method {method!r}. {choices(method, METHODS)}")
    if problem.prior.ambiguity:
        raise ModelError(problem.prior.ambiguity)
    if problem.sandwich is not None:
        raise ModelError(working_likelihood("evidence"))
    if problem.prior.improper:
        raise ModelError(
            f"The priors of {listing(problem.prior.improper)} are improper, so p(D) is not "
            "defined. Give them proper priors, or compare by cross-validation."
        )
    if method == "auto":
        method = "bridge" if problem.closed_form is None else "exact"
    if method == "exact":
        if problem.closed_form is None:
            raise ModelError('Only conjugate models have an exact evidence. Use method="bridge".')
        return Evidence(problem.closed_form.log_evidence(), 0.0, method)
    if method == "prior":
        estimate, error, doubt = _from_prior(problem, rng)
    else:
        estimate, error, doubt = (
            _bridge(result, rng) if method == "bridge" else _laplace(problem, rng)
        )
        mass, mass_error = problem.prior.log_mass(rng)
        estimate, error = estimate - mass, float(np.hypot(error, mass_error))
    if doubt:
        findings.append(Finding("unreliable", doubt))
    if problem.prior.defaults:
        message = (
            f"This evidence rests on the default priors of {listing(problem.prior.defaults)}. It "
            "falls as priors widen, so state priors that you believe before reading much into it."
        )
        findings.append(Finding("default_priors", message))
    return Evidence(float(estimate), float(error), method, tuple(findings))
