"""A row's density with its own state of a series integrated out, given the states beside it.

Leaving out a state's only row changes that state too much for importance weights to follow. These
densities give the same left-out score, with even weights (Li, Qiu, Zhang and Feng 2016).
"""

from collections.abc import Callable

import numpy as np
from scipy import special, stats

from triptych.models.numerics.arrays import Array
from triptych.models.terms.autoregressive import Autoregressive
from triptych.models.terms.series import Bridge

_NODES, _SHARES = special.roots_hermitenorm(7)


def over_own_state(
    term: Autoregressive,
    theta: Array,
    places: Array,
    states: Array,
    moved_by: Callable[[Array], Array],
) -> Array:
    """By adaptive quadrature. The series is at `places` in θ, and the rows are at these `states`.

    `moved_by` gives the rows' log densities when their states move by so much.
    """
    assert term.grouping.gaps is not None
    gaps, (sd, rho) = np.append(term.grouping.gaps, np.inf), theta.T[term.span]
    bridge = Bridge(states, states, np.array([gaps[states], gaps[states + 1]]))
    a, b, c = bridge.weights(rho, slice(None))
    before, own, after = (theta.T[places.take(states + k, mode="clip")] for k in (-1, 0, 1))
    mean, spread = a * before + b * after - own, c * sd

    def integrand(shift: Array) -> Array:
        return np.asarray(moved_by(shift) + stats.norm.logpdf(shift, mean, spread))

    centre, width = np.zeros(own.shape), 0.1 * spread
    for _ in range(3):  # Newton's steps, by differences
        low, middle, high = (integrand(centre + k * width) for k in (-1, 0, 1))
        curvature = np.fmax((2 * middle - low - high) / width**2, 0.25 / spread**2)
        centre, width = centre + (high - low) / (2 * width * curvature), curvature**-0.5
    terms = [
        integrand(centre + z * width) + z * z / 2 + np.log(share)
        for z, share in zip(_NODES, _SHARES, strict=True)
    ]
    return np.asarray(special.logsumexp(terms, axis=0) + np.log(width))
