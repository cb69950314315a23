"""A stationary AR(1) series for each level: b = sd · u, with corr(uₛ, uₜ) = ρ^|s − t|."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from triptych.models.distributions.priors import Prior
from triptych.models.families.family import LOG_ROOT_TWO_PI
from triptych.models.numerics import small
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.numerics.chains import Autoregression
from triptych.models.protocol.layout import Block, variable_name
from triptych.models.terms.grouped import Grouped
from triptych.models.terms.grouping import Grouping
from triptych.models.terms.parameters import Parameter


class Autoregressive(Grouped):
    """Its groups are the states, which unlike other groups are not independent."""

    def __init__(
        self, first: int, grouping: Grouping, weights: Array, noise: float, unit: float
    ) -> None:
        super().__init__(first, grouping, weights, noise, unit)
        assert grouping.gaps is not None
        self._gaps, of_mean = grouping.gaps, grouping.arguments == (0,)
        self._unit = unit if of_mean else 1.0
        self.parameters = [
            Parameter(f"sd({grouping.unit})", "sd", (), 0.7 * noise if of_mean else 0.5, 0),
            Parameter(f"rho({grouping.unit})", "autocorrelation", (), 0.5, -1, 1),
        ]

    @property
    def blocks(self) -> list[Block]:
        return [Block(own.name, role=own.role) for own in self.parameters]

    def default_priors(self) -> list[Prior]:
        return [Prior("Gamma", alpha=1.5, beta=1 / self._unit), Prior("Uniform", lower=-1, upper=1)]

    def reported(self, working: Array) -> Array:
        return working

    def working(self, reported: Array) -> Array:
        return reported

    def factor(self, values: Any) -> small.Matrix:
        return [[values[0]]]

    def intercept_sds(self, arguments: int) -> list[int]:
        return []

    def prior(self, rho: Array) -> Autoregression:
        """Of u."""
        return Autoregression.of(rho, self._gaps)

    def draw(self, theta: Array, rng: Random) -> Array:
        sd, rho = theta.T[self.span]
        return np.asarray(
            sd * self.prior(rho).colour(rng.normal(size=(len(self._gaps), len(sd))))
        ).T

    def declare(self, theta: list[Any], errors: Array | None) -> list[Tensor]:
        [block], (sd, rho), starts = self.latent, theta[self.span], np.isinf(self._gaps)
        coords = {variable_name(dim): labels for dim, labels in block.coords.items()}
        pm.modelcontext(None).add_coords(coords)
        name, steps = variable_name(block.name), np.where(starts, 1, self._gaps).astype(int)

        def logp(u: Tensor, rho: Tensor) -> Tensor:
            factors = rho**steps * (1.0 - starts)
            noise, variances = u - factors * pt.roll(u, 1, axis=-1), 1 - factors**2
            return -(noise**2 / variances + pt.log(variances)) / 2 - LOG_ROOT_TWO_PI

        def random(rho: Array, rng: Random, size: Any) -> Array:
            return self.prior(np.ravel(rho)[:1]).colour(rng.normal(size=(len(steps), 1))).T

        u = pm.CustomDist(
            f"(standard) {name}",
            rho,
            logp=logp,
            random=random,
            dims=tuple(coords),
            support_point=lambda rv, *_: pt.zeros_like(rv),
        )
        theta[self.span] = [
            pm.Deterministic(variable_name(parameter.name), pt.as_tensor(value))
            for parameter, value in zip(self.parameters, (sd, rho), strict=True)
        ]
        return [pm.Deterministic(name, sd * u, dims=tuple(coords))]

    def free_values(self, theta: Array, latent: Array, errors: Array) -> dict[str, Array]:
        u = latent / theta[:, self.first, None]
        return {f"(standard) {variable_name(self.latent[0].name)}": u[:, None]}
