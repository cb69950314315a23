"""The priors of all of a regression's parameters, as one density."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from functools import cached_property

import numpy as np
from scipy import special

from triptych.errors import ModelError
from triptych.models.distributions.prior_laws import LKJ, PriorLaw
from triptych.models.distributions.priors import Prior
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Kinks
from triptych.models.terms.parameters import Parameter


class JointPrior:
    """Independent priors on x = mixing @ θ, which is θ itself where no prior has a centre.

    A hierarchical prior is left to its latent term.
    """

    def __init__(
        self, parameters: Sequence[Parameter], priors: Sequence[Prior | float | None]
    ) -> None:
        self.priors = list(priors)
        place = {parameter.name: j for j, parameter in enumerate(parameters)}
        self._cutpoints = [j for j, p in enumerate(parameters) if p.role == "cutpoint"]
        self._recentred = np.array(
            [
                not p.linear and bool(getattr(q, "centre", ()))
                for p, q in zip(parameters, priors, strict=True)
            ],
            dtype=bool,
        )
        self._linear = np.array([p.linear for p in parameters], dtype=bool)
        self.mixing = np.eye(len(priors))
        members: dict[PriorLaw, dict[int, tuple[float, ...]]] = {}
        for j, prior in enumerate(priors):
            if isinstance(prior, Prior) and prior.proper and not prior.hierarchical:
                members.setdefault(prior.law, {})[j] = prior.values
                for name, weight in prior.centre.items() if parameters[j].linear else ():
                    self.mixing[j, place[name]] = weight
        self._groups = [
            (law, np.array(list(own)), list(np.array(list(own.values())).T))
            for law, own in members.items()
        ]
        self.proper = np.isin(np.arange(len(priors)), [j for own in members.values() for j in own])
        self.kinks = self._kinks()

    def _kinks(self) -> Kinks:
        at, slope = np.zeros((2, len(self.priors)))
        for law, places, values in self._groups:
            if law.name in ("Laplace", "AsymmetricLaplace"):
                at[places] = values[law.keys.index("mu")]
                _, sides = law.derivatives(1)(at[places] + np.array([[-1.0], [1.0]]), *values)
                slope[places] = (sides[0] - sides[1]) / 2
        return Kinks(at, slope, np.arange(len(at)))

    def rescaled(self, units: dict[int, tuple[str, float]], scale: float) -> JointPrior:
        """The density with each named argument set to `scale` times its unit."""
        other, other_groups = copy(self), []
        for law, places, values in self._groups:
            table = np.array(values).reshape(len(values), len(places))
            for column, place in enumerate(places.tolist()):
                if place in units:
                    table[law.keys.index(units[place][0]), column] = scale * units[place][1]
            other_groups.append((law, places, list(table)))
        other._groups = other_groups
        other.kinks = other._kinks()
        return other

    def __call__(self, x: Array, order: int = 0) -> list[Array]:
        """The log density at each row of x, then its derivatives by element, kinks left out."""
        # Ordered cutpoints fill one of the K! orders that independent draws could fall in.
        ordering = special.gammaln(self.proper[self._cutpoints].sum() + 1)
        results = [np.full(len(x), ordering), *(np.zeros(x.shape) for _ in range(order))]
        if kinked := order > 0 and self.kinks.slope.any():
            x = np.where((x == self.kinks.at) & (self.kinks.slope > 0), np.nextafter(x, np.inf), x)
        for law, places, values in self._groups:
            own = x[:, places]
            density, *derivatives = law.derivatives(order)(own, *values)
            results[0] += np.broadcast_to(density, own.shape).sum(axis=1)
            for result, derivative in zip(results[1:], derivatives, strict=True):
                result[:, places] = derivative
        if kinked:
            results[1] += self.kinks.slope * np.sign(x - self.kinks.at)
        return results

    def quantiles(self, q: Sequence[float]) -> Array:
        """Of each element of x, a row for each of `q`. NaN where the prior is improper."""
        found = np.full((len(q), len(self.priors)), np.nan)
        for law, places, values in self._groups:
            found[:, places] = law.quantiles(np.array(q)[:, None], values)
        return found

    def usual_range(self) -> Array:
        """The median and 95% interval of the kinds of prior that defaults have; NaN for others."""
        found, q = np.full((3, len(self.priors)), np.nan), np.array([[0.025], [0.5], [0.975]])
        for law, places, values in self._groups:
            if law.name in ("Normal", "LogNormal", "Exponential", "Gamma"):
                found[:, places] = law.quantiles(q, values)
        return found

    def as_normal(self) -> tuple[Array, Array]:
        """Rows A and values b, with |Aθ − b|² / 2 like the coefficients' proper priors in width."""
        low, middle, high = self.quantiles([*special.ndtr([-1, 0, 1])])[
            :, self.proper & self._linear
        ]
        return 2 / (high - low)[:, None] * self.mixing[self.proper & self._linear], 2 / (
            high - low
        ) * middle

    @cached_property
    def _unmixing(self) -> Array:
        try:
            return np.linalg.inv(self.mixing)
        except np.linalg.LinAlgError as error:
            raise ModelError("The priors' centres refer to each other in a circle.") from error

    def draw_elements(self, count: int, rng: Random) -> Array:
        x = np.full((count, len(self.priors)), np.nan)
        for j, prior in enumerate(self.priors):
            if isinstance(prior, float):
                x[:, j] = prior
            elif prior is not None and self.proper[j]:
                x[:, j] = prior.law.sample(count, prior.values, rng)
        x[:, self._cutpoints] = np.sort(x[:, self._cutpoints], axis=1)
        return x

    def unmix(self, x: Array) -> Array:
        """θ from x. A parameter is NaN only if an element that it involves is."""
        unknown = np.isnan(x)
        theta = np.where(unknown, 0, x) @ self._unmixing.T
        theta[:, (self._unmixing != 0) @ unknown.any(axis=0)] = np.nan
        return np.asarray(theta)

    def intervals(self, level: float) -> tuple[Array, Array]:
        """The ends of each parameter's prior interval, and whether they are exact."""
        ends = self.quantiles([(1 - level) / 2, (1 + level) / 2])
        fixed = {j: prior for j, prior in enumerate(self.priors) if isinstance(prior, float)}
        ends[:, list(fixed)] = list(fixed.values())
        names = np.array([p.name if isinstance(p, Prior) else "Normal" for p in self.priors])
        involved = self._unmixing != 0
        exact = (involved.sum(axis=1) == 1) | ~(involved @ (names != "Normal"))
        exact &= ~np.array([getattr(p, "hierarchical", False) for p in self.priors])
        exact &= (names != LKJ) & ~self._recentred
        exact[self._cutpoints] = False
        reach = np.sqrt(self._unmixing**2 @ np.nan_to_num(ends[1] - ends[0]) ** 2) / 2
        summed = self._unmixing @ np.nan_to_num(ends.mean(axis=0)) + np.array([-reach, reach])
        ends = np.where(involved.sum(axis=1) == 1, ends, summed)
        improper = involved @ np.isin(names, ("Flat", "HalfFlat"))
        return np.where(improper, np.nan, ends), exact | improper
