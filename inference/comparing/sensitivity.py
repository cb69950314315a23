"""How much the posterior moves when prior or likelihood is raised to a power near one."""

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy import special

from triptych.errors import Finding, ModelError, listing
from triptych.inference.result import Result
from triptych.models.protocol.sandwich import working_likelihood
from triptych.runtime import exclusive

_THRESHOLD, _POWERS = 0.05, (0.99, 1.01)
_MESSAGES = {
    "prior_conflict": (
        "Both prior and data pull on {}, so they may be in conflict. Check the prior."
    ),
    "prior_driven": "The prior, not the data, drives {}. Make sure that it says what you believe.",
}


def sensitivity(result: Result) -> tuple[pd.DataFrame, list[Finding]]:
    """ArviZ's power scaling (Kallioinen et al. 2024), by parameter."""
    problem, layout = result.problem, result.problem.layout
    if problem.prior.ambiguity:
        raise ModelError(problem.prior.ambiguity)
    if problem.sandwich is not None:
        raise ModelError(working_likelihood("power scaling"))
    theta = result.draws().reshape(-1, layout.size)
    values, table = theta[:, layout.shown].T, {}
    varies = np.ptp(values, axis=1) > 0
    standard = (values[varies] - values[varies].mean(axis=1, keepdims=True)) / values[varies].std(
        axis=1, keepdims=True
    )
    for name, heights in (
        ("prior", problem.prior.log_density(theta)),
        ("likelihood", problem.rough_log_likelihood(theta)),
    ):
        table[name] = np.zeros(len(values))
        if np.ptp(heights) > 1e-9:
            with exclusive():
                weights = [
                    array_stats.power_scale_lw(heights - heights.mean(), power) for power in _POWERS
                ]
                weights = [np.broadcast_to(special.softmax(w), standard.shape) for w in weights]
                table[name][varies] = array_stats.power_scale_sense(
                    standard, *weights, *_POWERS, chain_axis=None
                )
    frame = pd.DataFrame({name: x[layout.order] for name, x in table.items()}, layout.index)
    pulled = np.where(frame["likelihood"] >= _THRESHOLD, "prior_conflict", "prior_driven")
    frame["diagnosis"] = np.where(frame["prior"] >= _THRESHOLD, pulled, "")
    named = {code: frame.index[frame["diagnosis"] == code] for code in _MESSAGES}
    return frame, [Finding(c, _MESSAGES[c].format(listing(n))) for c, n in named.items() if len(n)]
