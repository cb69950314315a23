"""Effects that vary by the levels of one grouping factor: b = Λu, as in Bates et al. (2015)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from triptych.errors import DataError, ModelError
from triptych.models.distributions.prior_laws import LKJ
from triptych.models.distributions.priors import Prior
from triptych.models.numerics import small
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.protocol.layout import Block, variable_name
from triptych.models.terms.covariance import Covariance
from triptych.models.terms.grouping import Grouping
from triptych.models.terms.term import LatentTerm


class Grouped(LatentTerm):
    """Its parameters are those of each `Covariance`, one for each run of correlated columns.

    `noise` is a first guess at the sd of what the mean's η leaves unexplained, and `unit` a large
    change in that η. Another parameter's η is a log or a logit, and has no units.
    """

    def __init__(
        self, first: int, grouping: Grouping, weights: Array, noise: float, unit: float
    ) -> None:
        if len(grouping.levels) < 2:
            raise DataError(f"{grouping.unit!r} has one group only, so nothing can vary by it.")
        self.first, self.grouping, self._weights = first, grouping, weights
        self._noise = np.where(np.equal(grouping.arguments, 0), noise, 1.0)
        coords = {
            f"{grouping.unit} term": grouping.names,
            f"{grouping.unit} level": grouping.levels,
        }
        self.latent = [
            Block(f"effects({grouping.unit})", coords, latent=True, factor=grouping.unit)
        ]
        self.parameters, self._units, shares = [], [], weights / weights.sum()
        self.covariances: list[tuple[Covariance, slice]] = []
        for run in grouping.correlated:
            columns, arguments = grouping.design[run], np.array(grouping.arguments[run])
            intercepts = np.array(grouping.intercepts[run])
            centre = np.outer(intercepts, ~intercepts) * (arguments[:, None] == arguments)
            centre = centre * (columns @ shares)
            sds = np.sqrt((columns - centre.sum(axis=0)[:, None]) ** 2 @ shares)
            sds[sds == 0] = 1.0
            covariance = Covariance(grouping.unit, grouping.names[run], centre)
            start = len(self.parameters)
            self.parameters += covariance.parameters(0.5 * self._noise[run] / sds)
            self.covariances.append((covariance, slice(start, len(self.parameters))))
            self._units.append(np.where(arguments == 0, unit, 1.0) / sds)

    @property
    def blocks(self) -> list[Block]:
        count = len(self.grouping.levels)
        return [replace(own, groups=count * (own.role == "sd")) for own in super().blocks]

    def centre_on(self, priors: Sequence[Prior | float | None]) -> None:
        """Work about zero wherever a prior is given, unless that prior has a centre of its own."""
        for i, (covariance, span) in enumerate(self.covariances):
            names = covariance.names
            own, correlations = priors[span], priors[span][len(names) :]
            if len(set(correlations)) > 1:
                raise ModelError(f"The correlations by {covariance.unit!r} must share one prior.")
            if len(correlations) > 1 and isinstance(own[-1], float) and own[-1] != 0:
                raise ModelError("Several correlations can be fixed at zero only.")
            if any(prior is not None for prior in own):
                weights = [p.centre if isinstance(p, Prior) else {} for p in own[: len(names)]]
                centre = np.array([[row.get(name, 0.0) for name in names] for row in weights])
                intercepts = np.array(self.grouping.intercepts[self.grouping.correlated[i]])
                centre *= np.outer(intercepts, ~intercepts)
                moved = np.linalg.norm((covariance.centre - centre) * self._units[i], axis=1)
                self._units[i] = np.hypot(self._units[i], moved)
                self.covariances[i] = replace(covariance, centre=centre), span

    def default_priors(self) -> list[Prior]:
        """These priors vanish on the boundary, which keeps MAP inside (Chung et al. 2013)."""
        priors = []
        for (own, _), units in zip(self.covariances, self._units, strict=True):
            *centres, whole = (
                {name: x for name, x in zip(own.names, row, strict=True) if x}
                for row in (*own.centre, own.centre.sum(axis=0))
            )
            priors += [
                Prior("Gamma", alpha=1.5, beta=1 / unit, centre=centre)
                for unit, centre in zip(units, centres, strict=True)
            ]
            priors += [Prior(LKJ, eta=1.5, centre=whole)] * len(own.pairs)
        return priors

    def partial_priors(self, priors: list[Prior | float | None]) -> list[Prior | float | None]:
        """Its priors as densities of partial correlations, in place of the correlations."""
        for covariance, span in self.covariances:
            if covariance.pairs and isinstance(lkj := priors[span.stop - 1], Prior):
                shapes = covariance.lkj_shapes(lkj.arguments["eta"])
                priors[span.stop - len(shapes) : span.stop] = [Prior(LKJ, eta=s) for s in shapes]
        return priors

    def _converted(self, values: Array, convert: Callable[[Covariance, Any], Any]) -> Array:
        return np.vstack([convert(own, values.T[span]) for own, span in self.covariances]).T

    def reported(self, working: Array) -> Array:
        return self._converted(working, Covariance.reported)

    def working(self, reported: Array) -> Array:
        return self._converted(reported, Covariance.working)

    def factor(self, values: Any) -> small.Matrix:
        """Λ for one group, which is block diagonal, from a sequence of the working parameters."""
        names = self.grouping.names
        matrix = [[values[0] * 0] * len(names) for _ in names]
        for run, (covariance, span) in zip(self.grouping.correlated, self.covariances, strict=True):
            for row, entries in zip(matrix[run], covariance.factor(values[span]), strict=True):
                row[run] = entries
        return matrix

    def effects(self, theta: Array, u: Array) -> Array:
        """b = Λu, a row for each θ, from u shaped (effects of a group, groups, draws)."""
        factor = np.array(self.factor(theta.T[self.span]))[:, :, None]
        return small.apply(factor, u).reshape(-1, len(theta)).T

    def draw(self, theta: Array, rng: Random) -> Array:
        return self.effects(theta, rng.standard_normal((*self.grouping.shape, len(theta))))

    def intercept_sds(self, arguments: int) -> list[int]:
        """The places in θ of the sds of the intercepts that act on the first few arguments."""
        grouping, found = self.grouping, []
        for run, (_, span) in zip(grouping.correlated, self.covariances, strict=True):
            own = np.less(grouping.arguments[run], arguments) & grouping.intercepts[run]
            found += (self.first + span.start + np.flatnonzero(own)).tolist()
        return found

    @cached_property
    def extreme_rows(self) -> Array:
        """The fitted rows of the design in which some column is at its least or greatest."""
        design = self.grouping.design
        return np.asarray(design[:, np.union1d(design.argmin(axis=1), design.argmax(axis=1))])

    def _posterior_sd(self, factor: small.Matrix) -> list[Any]:
        """About that of each effect's u: diag(I + Λ'Z'WZΛ)^(−1/2), with W = weights / noise²."""
        grouping, size = self.grouping, range(len(factor))
        columns = list(zip(grouping.design / self._noise[:, None], grouping.arguments, strict=True))
        sums = partial(np.bincount, grouping.codes, minlength=len(grouping.levels))
        gram = [[sums(self._weights * x * z * (a == b)) for x, a in columns] for z, b in columns]
        return [
            (1 + sum(factor[a][j] * factor[b][j] * gram[a][b] for a in size for b in size)) ** -0.5
            for j in size
        ]

    def declare(self, theta: list[Any], errors: Array | None) -> list[Tensor]:
        [block], values = self.latent, theta[self.span]
        coords = {variable_name(dim): labels for dim, labels in block.coords.items()}
        pm.modelcontext(None).add_coords(coords)
        name, dims, factor = variable_name(block.name), tuple(coords), self.factor(values)
        sd = 1.0 if errors is None else pt.stack(self._posterior_sd(factor))
        u = pm.Normal(f"(standard) {name}", 0, 1 / sd, dims=dims) * sd
        effects = pm.Deterministic(name, pt.stack([*map(pt.stack, factor)]) @ u, dims=dims)
        reported = [x for own, span in self.covariances for x in own.reported(values[span])]
        theta[self.span] = [
            pm.Deterministic(variable_name(parameter.name), pt.as_tensor(value))
            for parameter, value in zip(self.parameters, reported, strict=True)
        ]
        return [effects]

    def free_values(self, theta: Array, latent: Array, errors: Array) -> dict[str, Array]:
        factor = np.array(self.factor(theta.T[self.span]))
        inverse = np.linalg.pinv(np.moveaxis(factor, 2, 0), rtol=0)
        u = inverse @ latent.reshape(-1, *self.grouping.shape)
        sd = np.stack(self._posterior_sd(factor[..., None]), axis=1)
        return {f"(standard) {variable_name(self.latent[0].name)}": u / sd}
