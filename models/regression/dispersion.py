"""The check that counts spread no more than their family allows."""

from __future__ import annotations

import numpy as np
from scipy import special

from triptych.errors import Finding
from triptych.models.numerics.arrays import Array
from triptych.models.regression.structure import Structure


def overdispersion(structure: Structure, theta: Array) -> tuple[Finding, ...]:
    """Pearson's χ² over its degrees of freedom, where that is both large and significant."""
    family, rows = structure.family, structure.response
    single = family.size_from and rows.size.max() <= 1
    if family.overdispersed is None or single or structure.recipe.robust:
        return ()
    if (
        levels := structure.absorbed
    ) is not None:  # at their best, as the degrees of freedom assume
        theta = theta.copy()
        theta[structure.latent_span(levels)] = levels.modes(theta[None], False)
    [eta] = structure.arguments(*np.split(theta, [len(structure.parameters)]))
    mean = family.mean(eta, rows.size)
    variance = family.variance(mean, rows.size)
    live = variance > 1e-8
    pearson = rows.weights[live] @ ((rows.y - mean)[live] ** 2 / variance[live])
    df = rows.weights[live].sum() - (structure.count - structure.residual_df)
    if df < 1 or pearson < 1.3 * df or special.chdtrc(df, pearson) > 1e-3:
        return ()
    message = (
        f"The outcome varies {pearson / df:.1f} times as much as its family allows, so intervals "
        f"are about {np.sqrt(pearson / df):.1f} times too narrow. Use "
        f'family="{family.overdispersed}", or add the predictors or group effects that explain it.'
    )
    return (Finding("overdispersion", message),)
