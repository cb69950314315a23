"""ArviZ's checks of convergence, and of how much the data taught."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from arviz_stats.base import array_stats
from scipy import special

from triptych.errors import Finding, listing
from triptych.models.numerics.arrays import Array
from triptych.models.numerics.ranges import Ranges
from triptych.models.protocol.layout import Layout
from triptych.runtime import exclusive, in_threads, slices

CHECKS = ("r_hat", "ess_bulk", "ess_tail", "mcse")
WIDE = 0.3
_LATENT_CHECKED = 40


def places_to_check(layout: Layout, draws: Array) -> Array:
    """The places to check: every parameter that can vary, and an even sample of latent ones."""
    latent = np.flatnonzero(~layout.shown)
    varies = np.ptp(draws, axis=(0, 1)) != 0
    chosen = layout.shown.copy()
    chosen[latent[:: len(latent) // _LATENT_CHECKED + 1]] = True
    return np.flatnonzero(chosen & ~layout.fixed & (varies | (layout.shown & ~layout.derived)))


@lru_cache(4)
def _by_half_rank(count: int) -> Array:
    return np.asarray(special.ndtri((np.arange(2 * count) / 2 + 5 / 8) / (count + 1 / 4)))


def _normal_scores(values: Array) -> Array:
    """Blom's, of each parameter's ranks, ties averaged. ArviZ would rank anew for each check."""
    flat = values.reshape(len(values), -1)
    count, scores = flat.shape[1], np.full(flat.shape, np.nan)
    for own, row in zip(flat, scores, strict=True):
        if not np.isnan(own).any():
            _, codes, ties = np.unique(own, return_inverse=True, return_counts=True)
            row[:] = _by_half_rank(count)[2 * np.cumsum(ties) - ties - 1][codes]
    return scores.reshape(values.shape)


def _checks(values: Array) -> list[Array]:
    half = values.shape[2] // 2
    halves = np.concatenate([values[:, :, :half], values[:, :, -half:]], axis=1)
    scores = _normal_scores(halves)
    folded = _normal_scores(np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True)))
    return [
        np.maximum(*(array_stats.rhat(x, method="identity") for x in (scores, folded))),
        array_stats.ess(scores, method="identity"),
        array_stats.ess(values, method="tail", prob=(0.05, 0.95)),
        array_stats.mcse(values),
    ]


def convergence(draws: Array, places: Array) -> Array:
    """A row for each of `CHECKS` (Vehtari et al. 2021); NaN outside `places`."""
    found = np.full((len(CHECKS), draws.shape[2]), np.nan)
    values = np.ascontiguousarray(np.moveaxis(draws[:, :, places], 2, 0))
    if not len(places):
        return found
    # ArviZ takes a range under 1e-15 for a constant. A power of two rescales without rounding.
    scale = 2 ** np.rint(np.log2(np.ptp(values, axis=(1, 2), keepdims=True)))
    values /= np.where(scale > 0, scale, np.nan)
    with exclusive():  # which is lent to the threads
        parts = [values[part] for part in slices(len(values), 4)]
        found[:, places] = np.hstack([*in_threads(_checks, parts, 20 * values.size)])
    found[-1, places] *= scale.ravel()
    return found


def sampling_findings(names: Array, checks: Array, diverging: Array) -> list[Finding]:
    """From the `checks` of the named parameters. A check that is NaN has not passed."""
    r_hat, ess, findings = checks[0], np.minimum(checks[1], checks[2]), []
    if (bad := ~(r_hat <= 1.01)).any():
        message = (
            f"The chains disagree on {listing(names[bad])} (R-hat up to {r_hat.max():.3f}; it "
            "should be under 1.01), so do not trust this posterior. Take more draws, and look for "
            "several modes or parameters that the data cannot tell apart."
        )
        findings.append(Finding("not_converged", message))
    if diverging.any():
        message = (
            f"{diverging.sum():,} of {diverging.size:,} transitions diverged, so part of the "
            "posterior may be missed. Use a non-centred form for hierarchical terms, or firmer "
            "priors on scales."
        )
        findings.append(Finding("divergences", message))
    if (bad := ~(ess >= 400)).any():
        message = (
            f"{listing(names[bad])} rest on as few as {ess.min():.0f} effective draws; intervals "
            "need 400. Raise `draws`."
        )
        findings.append(Finding("low_ess", message))
    return findings


def _width_ratio(posterior: Array, prior: Array) -> Array:
    """An interval with an end that overflowed is endless, and as wide as any other such."""
    own, whole = (
        np.where(np.isinf(ends).any(axis=0), np.inf, np.ptp(ends, axis=0))
        for ends in (posterior, prior)
    )
    return np.where(np.isinf(own) & np.isinf(whole), 1, own / whole)


def hardly_informed(posterior: Array, prior: Array, lower: Array, upper: Array) -> Array:
    """Which posterior intervals contracted by under `WIDE`. Each has a row of ends, low and high.

    That must hold both as they stand and on the log or logit scale of their support, since each
    scale alone misleads. A variance far above its prior is wide only as it stands, and a rate
    pressed against zero only in its logarithm.
    """
    unconstrain = Ranges(lower, upper).unconstrain
    unconstrained = _width_ratio(unconstrain(posterior), unconstrain(prior))
    return np.asarray(np.minimum(_width_ratio(posterior, prior), unconstrained) > 1 - WIDE)


def width_findings(wide: Array, named: Callable[[], str]) -> list[Finding]:
    """`wide` flags the parameters that are `hardly_informed`."""
    if not wide.any():
        return []
    message = (
        f"The data hardly informed {named()}: the posterior interval is over 70% as "
        "wide as the prior's. What is said of them rests on the prior, so choose it with care."
    )
    return [Finding("wide_posterior", message)]
