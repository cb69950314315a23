"""The density of a user's model, about whose scales and shape nothing is known beforehand."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pytensor.tensor.random.basic import LaplaceRV

from triptych.models.custom.built_model import BuiltModel
from triptych.models.declared import NO_DERIVATIVE, DeclaredDensity, is_discrete
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.numerics.graphs import Program, depends_on
from triptych.models.protocol.density import Degeneracy, Density, Kinks
from triptych.runtime import exclusive


class _Collapse(Degeneracy):
    """Scales that run to zero, in a model of `count` rows."""

    def __init__(self, density: Density, count: int) -> None:
        self._density, self._count = density, count

    def collapsed(self, point: Array) -> dict[int, float]:
        density, found = self._density, dict[int, float]()
        for j in np.flatnonzero(density.curved & (point < density.start - 18)):
            axis = 2.0 * (np.arange(density.size) == j)
            here, wider, narrower, shaken = density.value(
                np.array([point, point + axis, point - axis, point * (1 + 1e-13)])
            )
            if not (wider > here - 0.5) and not (narrower < here and shaken > here - 0.01):
                [before, after] = density.parameters(np.array([point, point - 1e3 * axis]))
                found |= dict.fromkeys(np.flatnonzero((after == 0) & (before != 0)).tolist(), 0.0)
        return found

    def spurious(self, point: Array) -> bool:
        if not self.collapsed(point):
            return False
        density = self._density
        here, wider = density.value(
            np.array([point, point + 2.0 * (density.curved & (point < density.start - 18))])
        )
        return not here - wider > self._count  # an exact fit gains on every row


class CustomDensity(DeclaredDensity):
    """The sum of the log densities of `terms`; by default the posterior, with its Jacobian.

    `latent` variables add their densities with their Jacobians, to be integrated over.
    """

    def __init__(
        self, built: BuiltModel, terms: list[Tensor] | None = None, latent: Sequence[Tensor] = ()
    ) -> None:
        model, self._built, log_density = built.model, built, None
        if terms is not None:
            with exclusive():
                log_density = model.logp(terms, jacobian=False)
                log_density += model.logp(list(latent)) if latent else 0.0
        super().__init__(model, None, built.layout.split, log_density=log_density, flat=built.flat)
        self._parameters = built.to_theta
        self.degeneracy = _Collapse(self, len(built.data))
        if not built.integrated and (terms is None or set(model.free_RVs) <= set(terms)):
            self.kinks = self._laplace_kinks()

    @cached_property
    def smooth(self) -> bool:
        if any(map(is_discrete, self.pymc_model.free_RVs)):
            return False
        try:
            return self._gradient is not None
        except NO_DERIVATIVE:
            return False

    def _laplace_kinks(self) -> Kinks | None:
        (at, slope), places, model = (
            np.zeros((2, self.size)),
            np.zeros(self.size, int),
            self.pymc_model,
        )
        for rv, span in self.flat.spans.items():
            if isinstance(rv.owner.op, LaplaceRV) and model.rvs_to_transforms[rv] is None:
                arguments = rv.owner.op.dist_params(rv.owner)
                if not any(depends_on(argument, model.free_RVs) for argument in arguments):
                    with exclusive():
                        values = Program([], [1.0 * argument for argument in arguments])()
                    mu, b = (np.broadcast_to(v, self.flat.shapes[rv]).ravel() for v in values)
                    at[span], slope[span], places[span] = (
                        mu,
                        1 / b,
                        np.r_[self._built.layout.spans[rv.name]],
                    )
        return Kinks(at, slope, places) if slope.any() else None

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients = super().gradient(points)
        if self.kinks is not None:
            gradients = gradients + self.kinks.slope * np.sign(points - self.kinks.at)
        return values, gradients

    def at(self, theta: Array) -> Array:
        return self.value(self.locate(theta))

    def locate(self, theta: Array) -> Array:
        points = super().locate(theta)
        return np.where(self.curved, np.clip(points, -700, 700), points)

    def starts(self, rng: Random) -> Array:
        """PyMC's initial point, draws from the prior, and points between the two.

        A vague prior's own draws can be absurd, so the last start is a small jitter.
        """
        count = 8 if self.size <= 40 else 2
        draws = self.locate(self._built.prior.sample[:count])
        jitter = rng.uniform(-1, 1, draws.shape) * np.where(
            self.curved, 1, np.maximum(np.abs(self.start), 1)
        )
        moves = np.where(np.isfinite(draws), draws - self.start, jitter)
        moves = np.where(self.curved, np.clip(moves, -4, 4), moves)
        shares = np.resize([1, 0.3], count)[:, None]
        small = 0.1 * np.sign(jitter[0]) * np.minimum(np.abs(moves[0]), np.abs(jitter[0]))
        return np.asarray(self.start + np.vstack([0 * small, shares * moves, small]))
