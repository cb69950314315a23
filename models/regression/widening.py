"""Default priors that give way to strong data.

A default is scaled by the spread of its column, and a skewed or nearly collinear column can have a
true coefficient far beyond that. So a default is widened where the ML estimate is both outside its
95% interval and well determined. Under separation, or with more columns than rows, none is.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from triptych.models.distributions.priors import Prior
from triptych.models.newton import covariance_root, maximise
from triptych.models.numerics.arrays import Array
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.joint_prior import JointPrior

_LOGARITHMIC = ("LogNormal", "Exponential", "Gamma")
_FINITE = 0.7  # standard errors; a search toward infinity stops at under 0.3


class Maximum(NamedTuple):
    theta: Array
    root: Array
    """Of θ's covariance."""
    log_likelihood: float


def rough_maximum(density: RegressionDensity) -> Maximum:
    """To a hundredth of a standard error, or a tenth with latent terms; NaN if the search fails."""
    rough, start, frame = density.rough(), density.start, density.coordinates
    if rough is not None and (near := maximise(rough, start, 1e-2, steps=30)).decrement < 1e-2:
        start = near.point
    tolerance = 5e-3 if density.latent else 1e-4
    optimum, prior = maximise(density, start, tolerance, steps=60), density.prior
    [theta] = frame.theta(optimum.point[None])
    if not optimum.decrement < 1e-2:
        return Maximum(theta * np.nan, np.zeros((len(theta), 0)), np.nan)
    root = frame.jacobian(optimum.point) @ covariance_root(optimum.hessian, density.units, 1e8)
    log_prior = 0.0 if prior is None else prior(theta[None] @ prior.mixing.T)[0][0]
    return Maximum(theta, root, optimum.value - log_prior)


def _conflicts(prior: JointPrior, found: Maximum) -> tuple[Array, Array, Array]:
    """By prior: the estimate, whether it is outside, and its standard errors from the median."""
    estimates, errors = (
        prior.mixing @ found.theta,
        np.linalg.norm(prior.mixing @ found.root, axis=1),
    )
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
    maximum: Callable[[Sequence[Prior | float | None] | None], Maximum],
    df: float,
) -> list[Prior | float | None]:
    """The priors, with those `defaults` widened that the data overrule.

    `maximum` searches under some of the priors, or under none.
    """

    def under(chosen: Array) -> Maximum:
        return maximum([own if x else None for own, x in zip(prior.priors, chosen, strict=True)])

    estimates, outside, distances = _conflicts(prior, best := maximum(None))
    finite = (outside := outside & defaults) & (distances > _FINITE)
    if not finite.any():
        return prior.priors
    # Wald's test is corrected for many collinear columns, which would widen each other by chance.
    # It fails near separation (Hauck and Donner 1977), where the likelihood ratio does not.
    if distances[finite].max() < special.stdtrit(df, 1 - 0.025 / outside.sum()):
        deviance = 2 * (best.log_likelihood - under(finite & slopes).log_likelihood)
        if not deviance > finite.sum() * special.fdtri(finite.sum(), df, 0.999):
            return prior.priors
    # A separated slope hides the strength of every prior that is centred on it, so it is held.
    if (separated := outside & slopes & ~finite).any():
        estimates, outside, distances = _conflicts(prior, under(separated))
        finite = outside & defaults & (distances > _FINITE)
    return [
        _reaching(own, estimate) if flag and isinstance(own, Prior) else own
        for own, estimate, flag in zip(prior.priors, estimates, finite, strict=True)
    ]
