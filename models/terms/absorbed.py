"""A factor with too many levels for a column each, whose coefficients α are eliminated instead.

Given the other coefficients the levels are independent, and each has a closed form. A normal
outcome's α has a flat prior. A count's level has the prior λ^(a − 1) on its expected total λ, which
leaves the others the conditional likelihood (Lancaster 2002). That adds a to every total, so a is
only as large as keeps their sum within a tenth of its standard error.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import sparse, special

from triptych import limits
from triptych.errors import DataError
from triptych.models.formula.design import Encoder
from triptych.models.formula.expressions import Expression, Factor
from triptych.models.formula.syntax import RightSide
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.protocol.layout import variable_name
from triptych.models.terms.fixed import Fixed
from triptych.models.terms.geometry import by_level
from triptych.models.terms.grouped import Grouped
from triptych.models.terms.grouping import Grouping

NO_COUNT = -1e6
"""An α that predicts as −∞ does."""


def bias_of_levels(label: str, levels: int, each: float, family: str) -> str:
    return (
        f"{label} has {levels:,} levels, with {each:.3g} observations each on average. In the "
        f"{family} family a coefficient for each of many levels biases all the others, most where "
        "levels are small: for binary pairs it doubles them. The gaussian and poisson families are "
        "free of this. Or use group effects, (1 | ...), with each level's mean of every predictor "
        "as a further predictor, which keeps the levels from confounding the slopes."
    )


def largest_factor(side: RightSide, encoder: Encoder) -> tuple[Expression, Factor] | None:
    """The term to absorb, if one is a factor whose columns would be past a limit."""
    lone = [
        (term[0], encoder.value(term[0]))
        for term in side.terms
        if len(term) == 1 and not term[0].learns
    ]
    factors = [(expression, value) for expression, value in lone if isinstance(value, Factor)]

    def levels(pair: tuple[Expression, Factor]) -> int:
        met = np.count_nonzero(np.bincount(pair[1].values.cat.codes.to_numpy() + 1)[1:])
        return max(int(met), len(encoder.coding.levels.get(pair[0].label, ())))

    if not factors:
        return None
    count = levels(largest := max(factors, key=levels))
    return (
        largest
        if count > limits.LEVELS or count * len(encoder.frame) > limits.DESIGN_CELLS
        else None
    )


def level_grouping(expression: Expression, encoder: Encoder, value: Any = None) -> Grouping:
    """A level that the fit never saw makes its row unusable, as for any factor."""
    value = encoder.value(expression) if value is None else value
    if not isinstance(value, Factor):
        raise DataError(f"{expression.label} held text in fitting, and now holds numbers.")
    codes, levels = encoder.codes(expression.label, value), encoder.coding.levels[expression.label]
    unit = f"C({expression.label})" if expression.is_column else expression.label
    ones = np.ones((1, len(codes)))
    return Grouping(unit, levels, codes, ("Intercept",), ones, (0,), (True,), ())


class Absorbed(Grouped):
    """It has no parameters, and Λ = 1. `y` holds counts if `counts`, and otherwise is normal."""

    def __init__(
        self,
        first: int,
        expression: Expression,
        grouping: Grouping,
        mean: Fixed,
        y: Array,
        weights: Array,
        counts: bool,
    ) -> None:
        super().__init__(first, grouping, weights, 1.0, 1.0)
        self.expression, self.counts, self._mean = expression, counts, mean
        self.sizes, self.totals = (
            np.bincount(grouping.codes, x, len(grouping.levels)) for x in (weights, weights * y)
        )
        self._shape = min(0.5, 0.1 * np.sqrt(abs(self.totals.sum()) + 1) / len(self.sizes))
        self._offset = np.zeros(len(y)) if mean.offset is None else mean.offset

    @cached_property
    def sums(self) -> sparse.csc_array:
        """From rows to levels, with the rows' frequencies."""
        return by_level(self.grouping.codes, self._weights).T

    def means(self, shares: Array) -> sparse.csr_array:
        """X's mean in each level, a row for each, with the rows weighted by `shares`."""
        X, codes = self._mean.design.matrix, self.grouping.codes
        weights = shares * self._weights
        weights /= np.bincount(codes, weights)[codes]
        return (X @ by_level(codes, weights)).T.tocsr()

    @cached_property
    def plain_means(self) -> sparse.csr_array:
        return self._mean.geometry.level_means.T.tocsr()

    @cached_property
    def _mean_offset(self) -> Array:
        return np.bincount(self.grouping.codes, self._weights * self._offset) / self.sizes

    def centred(self, beta: Array) -> tuple[Array, Array]:
        """η less its level's mean, by row; and that mean. Both have a column for each β."""
        middle = self.plain_means @ beta.T + self._mean_offset[:, None]
        eta = self._mean.design.matrix.T @ beta.T + self._offset[:, None]
        return eta - middle[self.grouping.codes], middle

    def baseline(self, theta: Array) -> Array:
        """What α lacks of a level's mean, or of its log λ: a row for each θ."""
        beta = theta[:, self._mean.span]
        if not self.counts:
            return np.asarray(self.plain_means @ beta.T + self._mean_offset[:, None]).T
        eta, middle = self.centred(beta)
        return np.asarray(np.log(self.sums @ np.exp(eta)) + middle).T

    def modes(self, theta: Array, prior: bool) -> Array:
        if not self.counts:
            return np.asarray(self.totals / self.sizes - self.baseline(theta))
        totals = self.totals + self._shape * prior
        return np.where(totals > 0, np.log(totals) - self.baseline(theta), NO_COUNT)

    def slopes(self, theta: Array) -> sparse.csr_array:
        """dα/dβ at one θ."""
        if not self.counts:
            return -self.plain_means
        return -self.means(np.exp(self.centred(theta[None, self._mean.span])[0][:, 0]))

    def variances(self, theta: Array, alpha: Array) -> Array:
        """Of each α given the parameters, of which a normal outcome's sigma is the last."""
        if not self.counts:
            return np.asarray(theta[-1] ** 2 / self.sizes)
        return np.asarray(np.exp(np.minimum(-alpha - self.baseline(theta[None])[0], 600)))

    def posterior_draws(self, theta: Array, rng: Random) -> Array:
        shape = len(theta), len(self.sizes)
        if self.counts:
            a = self.totals + self._shape  # Γ(a) = Γ(a + 1) U^(1/a), whose log cannot underflow
            logs = np.log(rng.standard_gamma(a + 1, shape)) - rng.standard_exponential(shape) / a
            return np.asarray(logs - self.baseline(theta))
        noise = rng.standard_normal(shape) * theta[:, -1:] / np.sqrt(self.sizes)
        return np.asarray(self.modes(theta, True) + noise)

    # As a latent term

    def draw(self, theta: Array, rng: Random) -> Array:
        return np.full((len(theta), len(self.sizes)), np.nan)

    def reported(self, working: Array) -> Array:
        return working

    def working(self, reported: Array) -> Array:
        return reported

    @property
    def _rough(self) -> tuple[Array, Array]:
        """About the posterior mean and sd of α + `baseline`."""
        if self.counts:
            return special.digamma(a := self.totals + self._shape), special.polygamma(1, a) ** 0.5
        return self.totals / self.sizes, self._mean.scale.unit / np.sqrt(self.sizes)

    def declare(self, theta: list[Any], errors: Array | None) -> list[Tensor]:
        [block], (centre, sd), codes = self.latent, self._rough, self.grouping.codes
        coords = {variable_name(dim): labels for dim, labels in block.coords.items()}
        pm.modelcontext(None).add_coords(coords)
        name, dims = variable_name(block.name), tuple(coords)
        own = centre + sd * pm.Flat(f"(standard) {name}", dims=dims)
        beta = pt.stack(theta[self._mean.span]) if self._mean.parameters else pt.zeros(0)
        baseline = pt.dot(self.plain_means.toarray(), beta) + self._mean_offset
        if self.counts:
            pm.Potential(f"(prior) {name}", self._shape * own.sum())
            eta = pt.dot(beta, self._mean.design.matrix.toarray()) + self._offset - baseline[codes]
            baseline += pt.log(pt.zeros(len(centre))[codes].inc(self._weights * pt.exp(eta)))
        return [pm.Deterministic(name, own - baseline, dims=dims)]

    def free_values(self, theta: Array, latent: Array, errors: Array) -> dict[str, Array]:
        centre, sd = self._rough
        standard = (latent + self.baseline(theta) - centre) / sd
        return {f"(standard) {variable_name(self.latent[0].name)}": standard[:, None]}
