"""Whether draws can be averaged, or their tails are too heavy for the average to settle."""

import numpy as np

from triptych.errors import Finding
from triptych.models.numerics.arrays import Array


def heavy_tailed(draws: Array, exponential: bool = False) -> Array:
    """For each row of draws of an unbounded quantity.

    One draw must not carry a tenth of the average, nor the average lie outside the 95% interval.
    Draws of one sign, or of something `exponential`, also need a tail index under 0.7, by Hill's
    (1975) estimate from the outer 2.5%.
    """
    count, means = draws.shape[1], draws.mean(axis=1)
    heavy, (low, high) = np.isinf(means), (draws.min(axis=1), draws.max(axis=1))
    # A first look, at a few draws, spares most rows the sorting.
    usual = np.abs(draws[:, :: max(count // 64, 1)] - means[:, None]).mean(axis=1)
    suspects = np.flatnonzero(np.maximum(high - means, means - low) > 10 * usual)
    if count < 100 or not len(suspects):
        return heavy
    own, outer = np.sort(draws[suspects], axis=1), count // 40
    gaps = np.sort(np.abs(own - own[:, count // 2, None]), axis=1)
    hill = np.log(gaps[:, -outer:] / gaps[:, -outer - 1, None]).mean(axis=1)
    one_sign = (low >= 0) | (high <= 0) | exponential
    heavy[suspects] = (
        (gaps[:, -1] > max(0.1, 40 / count) * gaps.sum(axis=1))
        | ((means[suspects] > own[:, -outer - 1]) | (means[suspects] < own[:, outer]))
        | (one_sign[suspects] & (hill > 0.7) & (count >= 400))
    ) & (gaps[:, -outer - 1] > 0)
    return heavy


def strays_from_median(draws: Array) -> Array:
    """For a quantity that has no posterior mean: whether the draws' average has begun to show it.

    The bar is low and the average steady there, so seeds that differ on it differ by 15% only.
    """
    means = draws.mean(axis=1)
    usual = np.abs(draws[:, :: max(draws.shape[1] // 64, 1)] - means[:, None]).mean(axis=1)
    strays = ~(usual < 0.1 * np.abs(means))
    low, middle, high = np.quantile(draws[strays], [0.16, 0.5, 0.84], axis=1)
    strays[strays] = np.abs(means[strays] - middle) > 0.15 * np.maximum(
        abs(middle), (high - low) / 2
    )
    return np.asarray(strays)


def centres(draws: Array, heavy: Array) -> Array:
    """Each row's mean, or its median where it is `heavy`."""
    found = draws.mean(axis=1)
    if heavy.any():
        found[heavy] = np.median(draws[heavy], axis=1)
    return np.asarray(found)


def median_finding(what: str) -> Finding:
    message = (
        f"The posterior of {what} has tails too heavy to average, so its median is given, and no "
        "standard deviation. The interval still holds. More data or firmer priors would settle it."
    )
    return Finding("undefined_moment", message)
