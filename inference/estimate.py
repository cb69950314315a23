"""From the highest mode of a density to an estimate that can be reported."""

from __future__ import annotations

import numpy as np

from triptych.errors import Finding, NoEstimateError, listing
from triptych.inference.modes import Mode, Search, at_kink, find_modes
from triptych.inference.point import PointEstimate
from triptych.models.arrays import Array
from triptych.models.density import Density, Method
from triptych.models.newton import covariance_root
from triptych.models.protocol import Problem

_FAR = 1e6  # a margin at which every link has reached its limit


def _root(density: Density, point: Array, directions: Array, hessian: Array) -> Array:
    """The delta method: a root of θ's covariance, from the curvature along `directions`."""
    restricted = directions.T @ hessian @ directions
    if not np.isfinite(restricted).all():
        return np.full((density.parameters(point[None]).shape[1], 1), np.nan)
    steps = (directions @ covariance_root(restricted, np.ones(len(restricted)), np.inf)).T
    return density.jacobian(point, steps)


def _limits(density: Density, mode: Mode) -> dict[int, float]:
    """What becomes of θ on a plateau: its limit outward, and NaN where the density is level."""
    point, limits = mode.summit.point, {}
    [here] = density.reported(point[None])
    [start] = density.reported(density.start[None])
    noise = 1e-9 * (np.abs(here) + np.abs(start)) + 1e-300
    if mode.outward.size:
        outward = mode.outward.sum(axis=1)
        back, near, far = density.reported(point + np.array([[-20.0], [800], [1600]]) * outward)
        endless = np.abs(far - here) > 1.5 * np.abs(near - here) + 1e3 * noise
        # A parameter is at its limit if it, too, has all but stopped moving.
        moving = (np.abs(back - here) > noise) | (near != here)
        for j in np.flatnonzero(moving & ~np.isnan(near)):
            limits[int(j)] = float(np.sign(far[j] - here[j]) * np.inf if endless[j] else near[j])
    for direction in mode.level.T:
        [moved] = density.reported((point + direction)[None])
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


def estimate(problem: Problem, method: Method, search: Search | None) -> PointEstimate:
    """Maximise the method's density. Without a `search`, Newton's method works alone."""
    density = problem.density(method)
    mode, *others = find_modes(density, search)
    summit, verdicts, layout = mode.summit, density.verdicts, problem.layout
    findings = [*verdicts.findings]
    point, regular, limits = summit.point, mode.regular, {}
    collapsed = density.collapsed(point)
    if collapsed:
        limits = collapsed
        findings += _plateau_findings(problem, limits)
    elif not mode.interior:
        if (recession := density.recession(point)) is not None:
            findings.append(recession.finding)
            limits, open_ = recession.limits, recession.open
            point = point - open_ @ np.linalg.lstsq(open_, point)[0] + _FAR * recession.direction
        plateau = {
            j: limit
            for j, limit in _limits(density, mode).items()
            if layout.shown[j] and not layout.lower[j] < limit < layout.upper[j]
            if recession is None or not (np.isinf(layout.lower[j]) and np.isinf(layout.upper[j]))
        }
        findings += _plateau_findings(problem, plateau)
        limits = limits | plateau
    if not summit.converged and not collapsed and not verdicts.unbounded:
        if not np.isfinite(summit.value):
            raise NoEstimateError("The search met a density that is not a number. Check the model.")
        message = (
            "The search stopped short of a maximum, so do not trust these estimates. Check that "
            "the model is smooth and identified, and that its priors are of the data's scale."
        )
        findings.append(Finding("not_converged", message))
    if others := [other for other in others if other.summit.value > summit.value - 10]:
        message = (
            f"Searches from different starts found {len(others) + 1} maxima. This is the highest, "
            f"by {summit.value - others[0].summit.value:.3g} in log density; its standard errors "
            "say nothing of the others."
        )
        findings.append(Finding("multimodal", message))

    [theta] = density.parameters(point[None])
    root = _root(density, summit.point, regular, summit.hessian)
    if (spread := density.latent_spread(summit.point)) is not None:
        root = np.hstack([root, spread])
    reported, limits = theta.copy(), limits | verdicts.reported
    reported[list(limits)] = list(limits.values())
    known = np.ones(layout.size, dtype=bool)
    known[list(limits)] = False
    known[density.kink_places(at_kink(density, summit.point))] = False
    unbounded = verdicts.unbounded or bool(collapsed)
    if unbounded:
        known, root = layout.fixed, np.full((layout.size, 1), np.nan)
    df, sigma = verdicts.least_squares or (np.inf, -1)
    if np.isfinite(df):  # from the ML variance to the unbiased one
        root[np.arange(layout.size) != sigma] *= np.sqrt(problem.count / df)
    blind = verdicts.blind if verdicts.blind is not None else np.zeros((0, layout.size))
    [height] = problem.log_likelihood(density.parameters(summit.point[None]))
    return PointEstimate(
        problem,
        method,
        theta,
        reported,
        known,
        np.ascontiguousarray(root),
        np.pad(blind, ((0, 0), (0, layout.size - blind.shape[1]))),
        np.inf if unbounded else float(height),
        density.size,
        df,
        sigma,
        (*findings, *problem.review(theta)),
    )
