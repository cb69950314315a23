"""Draws from the prior of a user's model, honouring the order and Potentials that PyMC ignores."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import Ordered
from pytensor.graph import graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from scipy import special

from triptych.errors import ModelError
from triptych.models.custom.building import explained
from triptych.models.distributions.prior_laws import UNCOMPILED
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.numerics.graphs import depends_on
from triptych.models.numerics.pointwise import batched
from triptych.runtime import exclusive, slices


def _widened(rvs: list[Tensor], count: int) -> list[Tensor]:
    """With a leading axis of draws."""
    wide: dict[Tensor, Tensor] = {}
    for rv in rvs:  # parents come first
        # Any other random part of it would be drawn once for all.
        plain = isinstance(rv.owner.op, RandomVariable) or not depends_on(rv, [*wide])
        if not plain or len(_generators(rv, [*wide])) > 1:
            raise NotImplementedError
        own = vectorize_graph(rv, wide) if depends_on(rv, [*wide]) else rv
        wide[rv] = own if own.ndim > rv.ndim else change_dist_size(own, (count,), expand=True)
    return [*wide.values()]


def _drawn(rvs: list[Tensor], count: int, rng: Random) -> list[Array]:
    """In one call where the graph allows it. PyMC makes one for each draw."""
    try:
        return list(pm.draw(_widened(rvs, count), 1, rng, mode=UNCOMPILED))
    except (NotImplementedError, TypeError, ValueError):
        return list(pm.draw(rvs, count, rng, mode=UNCOMPILED))


def _generators(rv: Tensor, blockers: Sequence[Tensor] = ()) -> list[Tensor]:
    return [v for v in ancestors([rv], blockers) if isinstance(v.type, RandomType)]


class PriorDraws:
    """`shapes` has the variables of θ in order, and `potentials` those that belong to the prior."""

    def __init__(
        self, model: pm.Model, shapes: dict[Tensor, tuple[int, ...]], potentials: list[Tensor]
    ) -> None:
        self._model, self._shapes, self._potentials = model, shapes, potentials
        self.improper = [
            rv for rv in model.free_RVs if isinstance(rv.owner.op, FlatRV | HalfFlatRV)
        ]

    def _forward_draws(self, count: int, rng: Random) -> tuple[Array, Array, Array]:
        """θ as PyMC draws it, but in order; whether it already was; the sum of the Potentials."""
        model = self._model
        values = {rv: np.full((count, *self._shapes[rv]), np.nan) for rv in model.free_RVs}
        proper = [rv for rv in model.free_RVs if not depends_on(rv, self.improper)]
        ordered = np.ones(count, dtype=bool)
        with exclusive():
            with explained("PyMC cannot draw from the prior", "Use priors that pm.draw can draw."):
                draws = _drawn(proper, max(count, 2), rng) if proper else []
            for rv, drawn in zip(proper, draws, strict=True):
                transform, values[rv] = model.rvs_to_transforms[rv], drawn[:count]
                for step in getattr(transform, "transform_list", [transform]):
                    if isinstance(step, Ordered):
                        sign = 1 if step.ascending else -1
                        arranged = sign * np.sort(sign * values[rv])
                        ordered &= (arranged == values[rv]).reshape(count, -1).all(axis=1)
                        values[rv] = arranged
            given = {rv: rv.type() for rv in model.free_RVs}
            theta = pt.concatenate([pt.cast(v, "float64").ravel() for v in self._shapes])
            log_weight = pt.as_tensor(sum((p.sum() for p in self._potentials), 0.0))
            outputs = graph_replace([theta, log_weight], given, strict=False)
            function = batched(list(given.values()), outputs)
        parts = [function(*(v[part] for v in values.values())) for part in slices(count, 500)]
        return np.vstack([p[0] for p in parts]), ordered, np.concatenate([p[1] for p in parts])

    def draw(self, count: int, rng: Random) -> Array:
        if not self._potentials or self.improper:
            return self._forward_draws(count, rng)[0]
        theta, _, log_weights = self._forward_draws(max(5 * count, 20_000), rng)
        return np.asarray(rng.choice(theta, count, p=special.softmax(log_weights)))

    @cached_property
    def sample(self) -> Array:
        """NaN where the prior is improper, or PyMC has no way to draw from it."""
        try:
            return self.draw(2000, np.random.default_rng(0))
        except ModelError:
            return np.full((2000, sum(map(math.prod, self._shapes.values()))), np.nan)

    def log_mass(self, rng: Random) -> tuple[float, float]:
        _, ordered, _ = self._forward_draws(100, rng)
        if ordered.all() and not self._potentials:
            return 0.0, 0.0
        _, ordered, log_weights = self._forward_draws(40_000, rng)
        weights = ordered * np.exp(log_weights - log_weights.max())
        error = weights.std() / weights.mean() / np.sqrt(len(weights))
        return float(np.log(weights.mean()) + log_weights.max()), float(error)
