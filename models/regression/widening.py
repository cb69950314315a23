"""Default priors that give way to strong data.

A default is scaled by the spread of its column, and a skewed or nearly collinear column can have a
true coefficient far beyond that. So a default is widened where the ML estimate is both outside its
95% interval and well determined. Under separation, or with more columns than rows, none is.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from triptych.models.arrays import Array
from triptych.models.newton import climb, covariance_root
from triptych.models.priors import Prior
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.joint_prior import JointPrior

_LOGARITHMIC = ("LogNormal", "Exponential", "Gamma")


def rough_maximum(density: RegressionDensity) -> tuple[Array, Array]:
    """θ to a tenth of a standard error, and a root of its covariance; NaN if there is none."""
    rough, start = density.rough(), density.start
    if rough is not None and (near := climb(rough, start, 1e-2, steps=30)).decrement < 1e-2:
        start = near.point
    optimum, frame = climb(density, start, 1e-2, steps=40), density.coordinates
    [theta] = frame.theta(optimum.point[None])
    if not optimum.decrement < 1e-2:
        return theta * np.nan, np.zeros((len(theta), 0))
    slopes = frame.basis * frame.ranges.slopes(optimum.point[None])[0]
    return theta, slopes @ covariance_root(optimum.hessian, density.units, 1e8)


def _conflicts(prior: JointPrior, theta: Array, root: Array) -> tuple[Array, Array, Array]:
    """By prior: the estimate, whether it is outside, and its standard errors from the median."""
    estimates, errors = prior.mixing @ theta, np.linalg.norm(prior.mixing @ root, axis=1)
    names = np.array([getattr(own, "name", "") for own in prior.priors])
    low, middle, high = prior.usual_range()
    gaps = np.where(
        np.isin(names, _LOGARITHMIC), np.log(estimates / middle) * estimates, estimates - middle
    )
    # A scale's prior is all but flat toward zero, and overrules nothing there.
    below = (estimates < low) & np.isin(names, ("Normal", "LogNormal"))
    return estimates, (below | (estimates > high)) & (errors > 0), np.abs(gaps) / errors


def _reaching(prior: Prior, estimate: float) -> Prior:
    """The same kind of prior, with the estimate half a standard deviation out or at its mean."""
    arguments = prior.arguments
    if prior.name == "Exponential":
        arguments["lam"] = 1 / estimate
    elif prior.name == "Gamma":
        arguments["beta"] = arguments["alpha"] / estimate
    else:
        value = np.log(estimate) if prior.name == "LogNormal" else estimate
        arguments["sigma"] = 2 * abs(value - arguments["mu"])
    return Prior(prior.name, centre=prior.centre, **arguments)


def widened(
    prior: JointPrior,
    defaults: Array,
    slopes: Array,
    maximum: Callable[[Sequence[Prior | float | None] | None], tuple[Array, Array]],
    df: float,
) -> list[Prior | float | None]:
    """The priors, with those `defaults` widened that the data overrule.

    `maximum` gives the estimate and its root under some priors, or under none.
    """
    estimates, outside, distances = _conflicts(prior, *maximum(None))
    outside &= defaults
    # Bonferroni's correction, so that many collinear columns do not widen each other by chance.
    if not (outside & (distances > special.stdtrit(df, 1 - 0.025 / max(outside.sum(), 1)))).any():
        return prior.priors
    # A separated slope hides the strength of every prior that is centred on it, so it is held.
    if (loose := outside & slopes & (distances < 1)).any():
        held = [own if flag else None for own, flag in zip(prior.priors, loose, strict=True)]
        estimates, outside, distances = _conflicts(prior, *maximum(held))
    return [
        _reaching(own, estimate) if flag and isinstance(own, Prior) else own
        for own, estimate, flag in zip(
            prior.priors, estimates, outside & defaults & (distances >= 1), strict=True
        )
    ]
