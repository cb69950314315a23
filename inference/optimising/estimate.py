"""From the highest mode of a density to an estimate that can be reported."""

from __future__ import annotations

import numpy as np

from triptych.errors import Finding, NoEstimateError, listing
from triptych.inference.optimising.modes import Mode, at_kink
from triptych.inference.optimising.point import PointEstimate
from triptych.inference.optimising.satterthwaite import satterthwaite
from triptych.models.newton import covariance_root
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Density, Latent, Method, Smoothing, with_latent
from triptych.models.protocol.problem import Problem

_FAR = 1e6  # a margin at which every link has reached its limit


def _root(problem: Problem, density: Density, mode: Mode) -> Array:
    """The delta method: a root of θ's covariance, from the curvature where there is some."""
    point, directions = mode.optimum.point, mode.regular
    restricted = directions.T @ mode.optimum.hessian @ directions
    if not np.isfinite(restricted).all():
        return np.full((with_latent(density, point[None]).shape[1], 1), np.nan)
    steps = (directions @ covariance_root(restricted, np.ones(len(restricted)), np.inf)).T
    if problem.sandwich is not None:
        steps = problem.sandwich.stretch(density, point, steps) @ steps
    return density.jacobian(point, steps)


def _limits(density: Density, mode: Mode) -> dict[int, float]:
    """What becomes of θ on a plateau: its limit outward, and NaN where the density is level."""
    point, limits = mode.optimum.point, {}
    [here] = density.parameters(point[None])
    [start] = density.parameters(density.start[None])
    noise = 1e-9 * (np.abs(here) + np.abs(start)) + 1e-300
    if mode.outward.size:
        outward = mode.outward.sum(axis=1)
        back, near, far = density.parameters(point + np.array([[-20.0], [800], [1600]]) * outward)
        endless = np.abs(far - here) > 1.5 * np.abs(near - here) + 1e3 * noise
        # A parameter is at its limit if it, too, has all but stopped moving.
        moving = (np.abs(back - here) > noise) | (near != here)
        for j in np.flatnonzero(moving & ~np.isnan(near)):
            limits[int(j)] = float(np.sign(far[j] - here[j]) * np.inf if endless[j] else near[j])
    for direction in mode.level.T:
        [moved] = density.parameters((point + direction)[None])
        limits |= dict.fromkeys(np.flatnonzero(np.abs(moved - here) > 1e3 * noise).tolist(), np.nan)
    return limits


def _plateau_findings(problem: Problem, reported: dict[int, float]) -> list[Finding]:
    names, findings = problem.layout.names, []
    if edges := [f"{names[j]} = {v:g}" for j, v in reported.items() if not np.isnan(v)]:
        message = (
            f"The estimate lies on a boundary: {', '.join(edges[:8])}. The other estimates are "
            "those of that limiting model, and the interval comes from the profile. Bayes, or a "
            "prior that vanishes there, stays inside."
        )
        findings.append(Finding("boundary", message))
    elif reported:
        message = (
            f"The data cannot tell {listing(names[list(reported)])} apart, so they are shown as "
            "NaN. Remove or fix one of them, or use a method that has priors."
        )
        findings.append(Finding("aliased", message))
    return findings


def _beyond_the_mode(
    problem: Problem, density: Density, mode: Mode
) -> tuple[Array, dict[int, float], list[Finding]]:
    """From a plateau: a point that predicts as the limit does, with the limits and findings."""
    layout, point, limits, findings = problem.layout, mode.optimum.point, {}, []
    if (recession := density.degeneracy.recession(point)) is not None:
        limits, open_, findings = recession.limits, recession.open, [recession.finding]
        point = point - open_ @ np.linalg.lstsq(open_, point)[0] + _FAR * recession.direction
    plateau = {
        j: limit
        for j, limit in (
            _limits(density, mode) | density.degeneracy.plateau(mode.optimum.point)
        ).items()
        if layout.shown[j] and j not in limits and not layout.lower[j] < limit < layout.upper[j]
    }
    return point, limits | plateau, findings + _plateau_findings(problem, plateau)


def _padded(values: Array, size: int) -> Array:
    """With zeros for latent variables that the method does not see, as ML a horseshoe's scales."""
    return (
        np.pad(values, ((0, 0), (0, size - values.shape[1]))) if size > values.shape[1] else values
    )


def estimate(
    problem: Problem, method: Method, density: Density, modes: list[Mode]
) -> PointEstimate:
    """θ̂ is the highest of the `modes`, and its covariance the inverse of the curvature there."""
    (mode, *others), degeneracy, layout = modes, density.degeneracy, problem.layout
    optimum, point = mode.optimum, mode.optimum.point
    limits = collapsed = degeneracy.collapsed(point)
    edges = ", ".join(f"{layout.names[j]} = {limit:g}" for j, limit in collapsed.items())
    message = (
        f"Some rows can be fitted exactly, so the density is infinite at {edges} and there are no "
        "standard errors. Merge rare levels, or give the spread a simpler model or a firmer prior."
    )
    findings = [Finding("boundary", message)] * bool(collapsed)
    if collapsed:
        point = degeneracy.limiting(density, point)
    elif not mode.interior:
        point, limits, findings = _beyond_the_mode(problem, density, mode)
    unbounded = degeneracy.unbounded or bool(collapsed)
    if not (optimum.converged or unbounded or degeneracy.held):
        if not np.isfinite(optimum.value):
            raise NoEstimateError("The search met a density that is not a number. Check the model.")
        message = (
            "The search stopped short of a maximum, so do not trust these estimates. Check that "
            "the model is smooth and identified, and that its priors are of the data's scale."
        )
        findings.append(Finding("not_converged", message))
    if density.doubtful and mode.interior and not degeneracy.held:
        message = (
            "The groups' effects are too many, or too far from normal, to integrate out "
            "accurately, so these estimates may be off by part of a standard error. Bayes is exact."
        )
        findings.append(Finding("approximate", message))
    others = [other for other in others if other.optimum.value > optimum.value - 10]
    if others and not unbounded:
        message = (
            f"Searches from different starts found {len(others) + 1} maxima. This is the highest, "
            f"by {optimum.value - others[0].optimum.value:.3g} in log density; its standard errors "
            "say nothing of the others."
        )
        findings.append(Finding("multimodal", message))

    [theta] = _padded(with_latent(density, point[None]), layout.size)
    root = _padded(_root(problem, density, mode).T, layout.size).T
    if density.latent and (own := density.latent.covariance_root(optimum.point)) is not None:
        root = np.hstack([root, own])
    latent = density.latent or Latent()
    findings += latent.review(optimum.point)
    smoothing = density.smoothing(optimum.point, layout.size) or Smoothing(root[:, :0], {}, 0)
    root, reported = np.hstack([root, smoothing.root]), theta.copy()
    limits = {**limits, **degeneracy.limits, **latent.limits, **smoothing.limits}
    reported[list(limits)] = list(limits.values())
    known = ~np.isin(np.arange(layout.size), list(limits))
    if density.kinks is not None:
        known[density.kinks.places[at_kink(density, optimum.point)]] = False
    if unbounded or degeneracy.held:
        known, root = layout.fixed, np.full((layout.size, 1), np.nan)
    if (theory := density.residual_theory) is not None:  # from ML's variance to the unbiased one
        root *= (
            np.where(np.arange(layout.size) == theory.sigma, 1, theory.divisor / theory.df)[:, None]
            ** 0.5
        )
    null_space = np.zeros((0, 0)) if degeneracy.null_space is None else degeneracy.null_space
    [height] = problem.log_likelihood(density.parameters(optimum.point[None]))
    height = optimum.value if density.restricted else height
    return PointEstimate(
        problem,
        method,
        theta,
        reported,
        known,
        np.ascontiguousarray(root),
        _padded(null_space, layout.size),
        np.inf if unbounded else float(height),
        density.size + latent.count - smoothing.saved,
        theory,
        (*degeneracy.findings, *latent.findings, *findings, *problem.review(theta)),
        None if unbounded else satterthwaite(density, mode),
    )
