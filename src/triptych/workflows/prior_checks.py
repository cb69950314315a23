"""What a prior does: to the estimates as it loosens, and to the outcomes before any data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits, seeds
from triptych.errors import ModelError, listing, warn
from triptych.fitting import checked
from triptych.inference import map as penalised
from triptych.inference.ml import maximum_likelihood
from triptych.inference.predicting import prediction
from triptych.inference.predicting.forecast import Mixture
from triptych.models.protocol.problem import Model
from triptych.runtime import numerics


@numerics()
def regularisation_path(
    model: Model, data: Any, scales: Sequence[float] | None = None
) -> pd.DataFrame:
    """The MAP estimates as the slopes' prior loosens, from tight out to ML.

    Parameters
    ----------
    scales
        Values for the scale of every slope's prior: `sigma` of a Normal, `b` of a Laplace. Default
        priors, whose scales follow the columns, are multiplied by them instead. ``np.inf`` gives
        ML. By default, 50 steps from 0.001 to 100.

    Returns
    -------
    pandas.DataFrame
        A row for each scale, and a column for each parameter.

    Examples
    --------
    >>> data = pd.DataFrame({"x": [-1, 0, 1], "y": [-2.0, 0.0, 2.0]})
    >>> lasso = {"x": tp.Prior("Laplace", mu=0, b=1), "sigma": 1}
    >>> path = tp.regularisation_path(tp.Regression("y ~ x", priors=lasso), data, [0.1, 1, np.inf])
    >>> path["x"].round(6).tolist()
    [0.0, 1.5, 2.0]
    """
    values = np.asarray(np.geomspace(1e-3, 100, 50) if scales is None else scales)
    if (
        values.ndim != 1
        or not len(values)
        or values.dtype.kind not in "iuf"
        or not (values > 0).all()
    ):
        raise ModelError(f"`scales` must be a list of positive numbers; got {scales!r}.")
    limits.at_most(len(values), limits.PATH_STEPS, "Scales", "Ask for fewer.")
    problem, (rising, places) = (
        checked(model).bind(data),
        np.unique(values.astype(float), return_inverse=True),
    )
    finite, shown, findings = (
        rising[np.isfinite(rising)],
        problem.layout.shown,
        list(problem.findings),
    )
    rows = []
    if len(finite):
        thetas, found = penalised.regularisation_path(problem, finite)
        rows, findings = list(thetas[:, : shown.sum()]), findings + found
    if len(finite) < len(rising):
        limit = maximum_likelihood(problem, inner=True)
        rows.append(limit.draws()[0, 0, shown])
        findings += limit.findings
    warn(findings)
    path = pd.DataFrame(
        np.array(rows)[places], pd.Index(values, float, name="scale"), problem.layout.index
    )
    path.attrs["slopes"] = [block.name for block in problem.layout.blocks if block.role == "slope"]
    return path


@numerics()
def prior_predictive(
    model: Model, data: Any, draws: int = 1000, seed: seeds.Seed = None
) -> pd.DataFrame:
    """Outcomes that the priors alone would expect for these rows, laid out as by `Fit.simulate`.

    Default priors take their scale from the data, the outcome included.

    Examples
    --------
    >>> tp.prior_predictive(tp.GammaPoisson(2, 1), [3, 1, 4], draws=200, seed=1).shape
    (3, 200)
    """
    draws, problem = limits.whole(draws, "draws", 1, limits.DRAWS), checked(model).bind(data)
    rng = seeds.stream(seed, problem.digest, "prior")
    if problem.prior.improper:
        raise ModelError(
            f"The priors of {listing(problem.prior.improper)} are improper, "
            "so nothing can be drawn from them."
        )
    limits.at_most(
        draws * problem.layout.size,
        limits.STORED_VALUES,
        "Draws times parameters",
        "Ask for fewer.",
    )
    rows = problem.rows(data if problem.data is None else None)
    warn(problem.findings)
    return prediction.simulate(Mixture(rows, problem.prior.draw(draws, rng)), draws, rng)
