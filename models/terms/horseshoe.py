"""The regularised horseshoe (Piironen and Vehtari 2017), for slopes that are mostly near zero.

βⱼ = uⱼ · c τλⱼ / √(c² + τ²λⱼ²), with uⱼ standard normal, λⱼ half-Cauchy, τ half-Cauchy of scale
`tau`, and c² inverse-gamma, so that the largest slopes follow a Student-t slab. The columns stay in
their `Fixed` term, where ML finds them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from triptych.errors import ModelError
from triptych.models.distributions.priors import HORSESHOE, Prior
from triptych.models.families.family import LOG_ROOT_TWO_PI
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.protocol.layout import Block, variable_name
from triptych.models.terms.fixed import Fixed
from triptych.models.terms.term import Element, Shrinkage

NO_MODE = (
    "A horseshoe prior has no MAP: its density is infinite at zero, so the mode would put every "
    "slope there whatever the data say. Use Bayes, or a Laplace prior for a sparse MAP."
)
_SLOPE = 1.7


def _prior_sd(tau: Any, slab_variance: Any, local: Any) -> Any:
    return ((tau * local) ** -2 + 1 / slab_variance) ** -0.5


class Horseshoe(Shrinkage):
    """Of the slopes of `fixed` whose priors name it. Its latent variables are τ, c² and λ."""

    def __init__(self, fixed: Fixed, priors: Sequence[Prior | float | None], count: float) -> None:
        chosen = {
            j: p for j, p in enumerate(priors) if isinstance(p, Prior) and p.name == HORSESHOE
        }
        if len(set(chosen.values())) > 1:
            raise ModelError(
                "Slopes under a horseshoe share one global scale: give them one prior."
            )
        self.first, self.parameters, self.places = 0, [], fixed.first + np.array([*chosen])
        self._names, self._stem = (
            [fixed.parameters[j].name for j in chosen],
            f"{fixed.prefix}horseshoe",
        )
        self.latent = [
            Block(f"{self._stem}_tau", latent=True),
            Block(f"{self._stem}_slab_variance", latent=True),
            Block(f"{self._stem}_local", {f"{self._stem}_slope": self._names}, latent=True),
        ]
        # Omitted arguments expect a tenth of the slopes to matter, in the data's units.
        sds = fixed.geometry.sds[np.array([*chosen]) % len(fixed.design.names)]
        slope, expected = fixed.scale.unit / (np.median(sds) or 1.0), max(1.0, len(chosen) / 10)
        tau = expected / max(len(chosen) - expected, 1) * slope / np.sqrt(count)
        given = {"tau": tau, "slab_scale": 2.5 * slope, "slab_df": 4} | chosen.popitem()[
            1
        ].arguments
        self.prior, half_df = Prior(HORSESHOE, **given), given["slab_df"] / 2
        self._hyperpriors = [
            Prior("HalfCauchy", beta=given["tau"]),
            Prior("InverseGamma", alpha=half_df, beta=half_df * given["slab_scale"] ** 2),
            Prior("HalfCauchy", beta=1),
        ]

    def default_priors(self) -> list[Prior]:
        return []

    def draw(self, theta: Array, rng: Random) -> Array:
        scales = [
            prior.law.sample(len(theta) * block.size, prior.values, rng).reshape(len(theta), -1)
            for block, prior in zip(self.latent, self._hyperpriors, strict=True)
        ]
        theta[:, self.places] = rng.standard_normal(scales[-1].shape) * _prior_sd(*scales)
        return np.hstack(scales)

    def declare(self, theta: list[Any], errors: Array | None) -> list[Tensor]:
        pm.modelcontext(None).add_coords(self.latent[-1].coords)
        *shared, last = zip(self.latent, self._hyperpriors, strict=True)
        scales = [getattr(pm, prior.name)(block.name, **prior.arguments) for block, prior in shared]
        name, dims = f"{self._stem}_z", f"{self._stem}_slope"
        if errors is None:
            scales.append(pm.HalfCauchy(last[0].name, **last[1].arguments, dims=dims))
            slopes = pm.Normal(name, dims=dims) * _prior_sd(*scales)
            for i, j in enumerate(self.places):
                theta[j] = pm.Deterministic(variable_name(self._names[i]), slopes[i])
            return scales
        # With log λ = v √(a + v² / 4), the half-Cauchy makes v all but standard normal.
        v, z = pm.Flat(f"{self._stem}_v", dims=dims), pm.Flat(name, dims=dims)
        root = pt.sqrt(_SLOPE + v * v / 4)
        scales.append(local := pt.exp(v * root))
        variance = 1 / (1 / pt.square(scales[0] * local) + 1 / scales[1])
        share = 1 / (1 + variance * errors[self.places] ** -2)
        jacobian = (root + v * v / (4 * root)) * pt.sqrt(share) / (local + 1 / local)
        heights = pt.log(jacobian) - z * z * share / 2 + np.log(2 / np.pi) - LOG_ROOT_TWO_PI
        pm.Potential(f"({self._stem})", heights)
        slopes = z * pt.sqrt(variance * share)
        for i, j in enumerate(self.places):
            theta[j] = Element(slopes, i)
        return scales

    def free_values(self, theta: Array, latent: Array, errors: Array) -> dict[str, Array]:
        tau, slab_variance, local = np.split(latent, [1, 2], axis=1)
        width = (_prior_sd(tau, slab_variance, local) ** -2 + errors[self.places] ** -2) ** -0.5
        squares = 2 * np.log(local) ** 2 / (np.hypot(_SLOPE, np.log(local)) + _SLOPE)
        return {
            f"{self._stem}_z": theta[:, self.places] / width,
            f"{self._stem}_v": np.sign(local - 1) * np.sqrt(squares),
        }

    def log_prior(self, latent: Array) -> Array:
        pairs = zip(latent.T, self._hyperpriors[:2], strict=False)
        return np.asarray(sum(prior.law.derivatives(0)(x, *prior.values)[0] for x, prior in pairs))
