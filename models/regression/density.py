"""The density that ML, MAP or Bayes works on, for a regression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np

from triptych import costs
from triptych.models.distributions.priors import Prior
from triptych.models.numerics.arrays import Array, Random
from triptych.models.numerics.ranges import Ranges
from triptych.models.protocol.density import (
    Density,
    Kinks,
    Latent,
    Method,
    ResidualTheory,
    Smoothing,
)
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.degeneracy import (
    RegressionDegeneracy,
    endless_sds,
    noiseless_limits,
)
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.likelihood import Likelihood, ReusedCurvature
from triptych.models.regression.smooths.choosing import choose, expand, smoothing
from triptych.models.regression.smooths.penalty import Penalty, first_penalty, held_sds
from triptych.models.regression.structure import Structure

_HUGE_SD = 10.0  # of logits: it stands for infinity in predictions
_LOG_CONCAVE = {"Normal", "Laplace", "AsymmetricLaplace", "Logistic", "Flat", "HalfFlat"}
_LOG_CONCAVE |= {"HalfNormal", "TruncatedNormal", "Exponential", "Uniform"}


class RegressionDensity(Density):
    """log p(D | θ) + log p(θ) + log |dθ/du|, with as many of those terms as the method has.

    `guess` is a θ that may be a better start, and `latent` makes the variables that the
    likelihood has integrated out. The parameters at the `idle` places change nothing.
    """

    def __init__(
        self,
        structure: Structure,
        likelihood: Likelihood,
        method: Method,
        prior: JointPrior | None,
        guess: Array | None = None,
        latent: Callable[[RegressionDensity], Latent] | None = None,
        idle: Sequence[int] = (),
    ) -> None:
        self.structure, self._likelihood, self._method = structure, likelihood, method
        self._guess, bounds = guess, structure.bounds.copy()
        self._sharp_at: Array | None = None
        self._last: tuple[Array, Array] | None = None
        limits = noiseless_limits(structure, method, prior)
        for place in limits:  # held near its limit, where the others can still be found
            bounds[:, place] = structure.plain[place].start(1e-5 * structure.mean.scale.unit)
        endless = endless_sds(structure) if method == "ml" else []
        bounds[:, endless], bounds[:, list(idle)] = _HUGE_SD, 0.0
        kinked = np.zeros(bounds.shape[1], dtype=bool) if prior is None else prior.kinks.slope > 0
        held = held_sds(structure)
        bounds[:, [*held]] = [*held.values()]
        self.coordinates = frame = Coordinates(
            structure.parameters,
            bounds,
            structure.least_squares,
            prior,
            structure.count,
            kinked,
            first_penalty(structure),
        )
        self.penalty = Penalty(structure, frame, prior) if structure.curves else None
        self.tilted = self.penalty is not None
        self._known: tuple[bytes, tuple[float, Array, Array]] | None = None
        self.start, self.units, self.curved = frame.start, frame.units, frame.ranges.curved
        self._ranges = frame.ranges
        self.cost = likelihood.cost + 30 * self.size
        self._gamma = likelihood.mapping @ frame.origin, likelihood.mapping @ frame.basis
        if prior is not None:
            self._x = prior.mixing @ frame.origin, prior.mixing @ frame.basis
        self._set_prior(prior)
        self.degeneracy = RegressionDegeneracy(
            structure, frame, method, prior, limits, endless, idle, self.cost
        )
        self.latent = None if latent is None else latent(self)
        exact = structure.is_least_squares and not structure.recipe.robust
        if method == "ml" and exact and structure.residual_df > 0:
            [sigma] = structure.plain
            if [*bounds[:, sigma]] == [0, np.inf] and frame.whitened == self.size - 1:
                self.residual_theory = ResidualTheory(structure.residual_df, sigma, structure.count)

    def _set_prior(self, prior: JointPrior | None) -> None:
        self.prior = prior
        if prior is not None and prior.kinks.slope.any():
            self.kinks = Kinks(*(part[self.coordinates.places] for part in prior.kinks))

    def of(self, likelihood: Likelihood) -> RegressionDensity:
        """The same coordinates and prior, with another likelihood."""
        other = copy(self)
        other._likelihood, other.error, other._last = likelihood, 0.0, None
        other._known = None
        return other

    @property
    def moves(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """γ and the prior's x, each as a shift and a matrix to take v by."""
        return self._gamma, self._x

    def narrowed(
        self, gamma: tuple[Array, Array], x: tuple[Array, Array], prior: JointPrior
    ) -> RegressionDensity:
        """With other `moves` from fewer leading coordinates, for values and derivatives alone."""
        other, kept = copy(self), slice(-gamma[1].shape[1], None)
        other._gamma, other._x, other.prior = gamma, x, prior
        other.start, other.units, other.curved = (
            self.start[kept],
            self.units[kept],
            self.curved[kept],
        )
        other._ranges = Ranges(*self._ranges.bounds[:, kept])
        other.cost = self._likelihood.cost + 30 * other.size
        return other

    def under(self, priors: list[JointPrior]) -> list[Density]:
        """A path: the same coordinates under each of some priors with the same centres."""
        likelihood, path = self._likelihood, [copy(self) for _ in priors]
        family = self.structure.family  # an old Hessian can be far off unless all are concave
        if likelihood.has_hessian and family.unimodal and not family.modelled:
            likelihood = ReusedCurvature(likelihood)
        for density, prior in zip(path, priors, strict=True):
            density._likelihood, density._last, density._known = likelihood, None, None
            density._set_prior(prior)
        return [*path]

    def gamma(self, points: Array) -> Array:
        """What the likelihood takes."""
        return np.asarray(self._gamma[0] + self._ranges.constrain(points) @ self._gamma[1].T)

    def derivatives(
        self,
        points: Array,
        order: int,
        likelihood: list[Array] | None = None,
        penalised: bool = True,
    ) -> list[Array]:
        """The value and `order` derivatives. `likelihood`, in γ, stands in for the usual one."""
        ranges = self._ranges
        v = ranges.constrain(points)
        shift, matrix = self._gamma
        totals = likelihood or self._likelihood(shift + v @ matrix.T, order)
        if order:
            totals[1] = totals[1] @ matrix
        if order > 1:
            totals[2] = matrix.T @ totals[2] @ matrix
        if self.prior is not None:
            shift, matrix = self._x
            terms = self.prior(shift + v @ matrix.T, order)
            totals[0] += terms[0]
            if order:
                totals[1] += terms[1] @ matrix
            if order > 1:
                curving = terms[2][0] != 0
                totals[2] -= (matrix[curving].T * terms[2][0, curving]) @ matrix[curving]
        if self.penalty is not None and penalised:
            self.penalty.add(totals, v)
        jacobian = self._method == "bayes"
        if jacobian:
            totals[0] += ranges.log_jacobian(points) + self.coordinates.log_determinant
        if order and self.curved.any():
            slope, growth, second = ranges.slopes(points)
            totals[1] *= slope
            if order > 1:
                totals[2] *= slope.T * slope
                totals[2] -= np.diag((totals[1] * growth + jacobian * second)[0])
            totals[1] += jacobian * growth
        if self.penalty is not None and penalised and self.tilted:
            self.penalty.add_tilt(totals, points)
        totals[0][np.isnan(totals[0])] = -np.inf
        return totals

    def value(self, points: Array) -> Array:
        return self.derivatives(points, 0)[0]

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self.derivatives(points, 1)
        return values, gradients

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        value, gradient, hessian = self.bare_curvature(point)
        if self.penalty is None:
            return value, gradient, hessian
        whole, bare = (self._without_likelihood(point, flag) for flag in (True, False))
        added = [a - b for a, b in zip(whole, bare, strict=True)]
        return value + added[0][0], gradient + added[1][0], hessian + added[2]

    def bare_curvature(self, point: Array) -> tuple[float, Array, Array]:
        """Without the penalty, so that it holds while smoothness is being chosen."""
        if self.penalty is not None and self._known and self._known[0] == point.tobytes():
            return self._known[1]
        if self._likelihood.has_hessian:
            values, gradients, hessian = self.derivatives(point[None], 2, penalised=False)
            found = float(values[0]), gradients[0], hessian
        else:
            found = self._by_differences(point)
        self._known = point.tobytes(), found
        return found

    def _without_likelihood(self, point: Array, penalised: bool) -> list[Array]:
        width = len(self._gamma[0])
        nothing = [np.zeros(shape) for shape in (1, (1, width), (width, width))]
        return self.derivatives(point[None], 2, nothing, penalised)

    def prior_curvature(self, point: Array) -> Array:
        """The part of the negative Hessian that is not the likelihood's."""
        return self._without_likelihood(point, True)[2]

    def _by_differences(self, point: Array) -> tuple[float, Array, Array]:
        """A dear Hessian serves for part of a standard error: a twentieth, for sums of nodes."""
        self.rescale(point)
        bare = copy(self)
        bare.penalty = None
        if self._last is not None:
            step, hessian = point - self._last[0], self._last[1]
            reach = 0.05 if self._likelihood.error else 1e-3 * (self.cost > costs.COSTLY_SEARCH / 5)
            near = (np.abs(step) < min(reach, 0.03) * self.units).all()
            if near and abs(step @ hessian @ step) < reach**2:
                [value], [gradient] = bare.gradient(point[None])
                return float(value), gradient, hessian
        found = Density.curvature(bare, point)
        self._last = point.copy(), found[2]
        return found

    def rescale(self, point: Array) -> None:
        """A likelihood that sums over nodes takes as many as it needs there."""
        if self._sharp_at is None or (np.abs(point - self._sharp_at) > 0.03 * self.units).any():
            self._likelihood = near = self._likelihood.near(self.gamma(point[None])[0])
            self._sharp_at = point.copy()
            if near.error:
                self.error, self.doubtful, self.cost = near.error, near.doubtful, near.cost

    def parameters(self, points: Array) -> Array:
        theta = self.structure.reported(self.coordinates.theta(points))
        if self.penalty is not None:
            theta[:, self.penalty.places] = self.penalty.sds
        return theta

    def smoothing(self, point: Array, size: int) -> Smoothing | None:
        return None if self.penalty is None else smoothing(self, point, size)

    def _with_smoothness(self, start: Array) -> Array:
        """Choose it, once, and return a point near the mode that it gives."""
        assert self.penalty is not None
        if self.penalty.chosen or self.degeneracy.unbounded:
            return start
        stages = [own for own in (self.rough(), self) if own is not None]
        for own in stages:
            start = choose(own, own, start, self._method == "bayes", own is stages[0])
        self.penalty.chosen = True
        if (theory := self.residual_theory) is not None:  # sigma is REML's
            df = theory.df - expand(self, start).edf(self.penalty.sds).sum()
            levels = self.structure.absorbed
            unseen = len(levels.sizes) if levels and not self.structure.recipe.reml else 0
            self.residual_theory = theory._replace(df=df, divisor=df + unseen)
        return start

    def locate(self, theta: Array) -> Array:
        return self.coordinates.locate(self.structure.working(theta))

    def jacobian(self, point: Array, steps: Array) -> Array:
        moves = np.asarray(self.coordinates.jacobian(point) @ steps.T)
        if self.latent is None:
            return moves
        changes = self.latent.changes(point, moves)
        return super().jacobian(point, steps) if changes is None else changes

    def starts(self, rng: Random) -> Array:
        structure, starts = self.structure, [self.start]
        if self._guess is not None:
            both = np.vstack([self.start, self.coordinates.locate(self._guess[None])])
            starts = [both[self.value(both).argmax()] if np.isfinite(both).all() else self.start]
        for term in structure.series.values():  # ρ = 0 is a ridge that a search may not cross
            tried = np.tile(starts[0], (5, 1))
            own = self.coordinates.places == term.first + 1
            tried[1:, own] = np.array([[-3.0], [-1.1], [3], [5]])
            starts[0] = tried[self.value(tried).argmax()]
        if self.penalty is not None:
            return self._with_smoothness(starts[0])[None]
        stated = [
            prior
            for parameter, prior in zip(structure.parameters, structure.stated, strict=True)
            if parameter.linear and isinstance(prior, Prior) and prior.proper
        ]
        concave = self.prior is None or all(prior.name in _LOG_CONCAVE for prior in stated)
        if self.prior is not None and stated and (self.curved.any() or not concave):
            starts.append(self._at_the_prior(self.prior))
        if structure.family.modelled or not (concave and structure.family.unimodal):
            reach = self.units * np.where(self.curved, 1.0, 1.5 / np.sqrt(max(self.size, 1)))
            starts += list(self.start + reach * rng.standard_normal((4, self.size)))
        return np.array(starts)

    def _at_the_prior(self, prior: JointPrior) -> Array:
        """Where prior and data conflict, more noise can explain the data away: a second mode."""
        structure, frame, mean = self.structure, self.coordinates, self.structure.mean
        [middle], [guess] = prior.quantiles([0.5]), frame.theta(self.start[None])
        linear = np.array([parameter.linear for parameter in structure.parameters])
        [theta] = prior.unmix(np.where(linear & prior.proper, middle, prior.mixing @ guess)[None])
        fitted = mean.geometry.triangle @ theta[: len(mean.design.names)]
        noise = float(np.linalg.norm(mean.geometry.target - fitted)) or mean.scale.unit
        for place, auxiliary in structure.plain.items():
            theta[place] = auxiliary.start(noise)
        [point] = frame.locate(theta[None])
        return np.where(np.isfinite(point), point, self.start)

    def in_turn(self) -> Density:
        return self.of(self._likelihood.in_turn())

    def rough(self) -> RegressionDensity | None:
        likelihood = self._likelihood.rough(max(20_000, 200 * self.size))
        return None if likelihood is None else self.of(likelihood)
