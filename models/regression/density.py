"""The density that ML, MAP or Bayes works on, for a regression."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING

import numpy as np

from triptych.errors import Finding, NoEstimateError, listing
from triptych.models.arrays import Array, Random
from triptych.models.density import Density, Kinks, Method, Recession, Verdicts
from triptych.models.priors import Prior
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.given_noise import Standardised
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.likelihood import ReusedCurvature
from triptych.models.regression.separation import escapes, separating_direction

if TYPE_CHECKING:
    from triptych.models.regression.problem import RegressionProblem

_LOG_CONCAVE = {"Normal", "Laplace", "AsymmetricLaplace", "Logistic", "Flat", "HalfFlat"}
_LOG_CONCAVE |= {"HalfNormal", "TruncatedNormal", "Exponential", "Uniform"}


class RegressionDensity(Density):
    batched = cheap_gradients = is_round = True

    def __init__(
        self, problem: RegressionProblem, method: Method, prior: JointPrior | None
    ) -> None:
        self._problem, self._method, self._prior = problem, method, prior
        self._likelihood: Callable[[Array, int], list[Array]] = problem.likelihood
        lower, upper = problem.bounds[0].copy(), problem.bounds[1].copy()
        noiseless = self._noiseless()
        for place, (value, _) in noiseless.items():
            lower[place] = upper[place] = value
        kinked = np.zeros(len(lower), dtype=bool) if prior is None else prior.kinks.slope > 0
        self.coordinates = frame = Coordinates(
            problem.parameters, (lower, upper), problem.picture, prior, problem.count, kinked
        )
        self.start, self.units, self.curved = frame.start, frame.units, frame.ranges.curved
        self.cost = problem.likelihood.cost + 30 * self.size
        self._gamma = problem.lift @ frame.origin, problem.lift @ frame.basis
        self._set_prior(prior)
        self.may_be_improper = prior is not None and not prior.proper[frame.places].all()
        self.verdicts = self._verdicts({place: limit for place, (_, limit) in noiseless.items()})

    def _set_prior(self, prior: JointPrior | None) -> None:
        self._prior, frame = prior, self.coordinates
        if prior is not None and prior.kinks.slope.any():
            self.kinks = Kinks(prior.kinks.at[frame.places], prior.kinks.slope[frame.places])
        if prior is not None and not hasattr(self, "_x"):
            self._x = prior.mixing @ frame.origin, prior.mixing @ frame.basis

    def under(self, priors: list[JointPrior]) -> list[Density]:
        """A path: the same coordinates under each of some priors with the same centres."""
        likelihood = ReusedCurvature(self._likelihood) if self.cheap_gradients else self._likelihood
        path = [copy(self) for _ in priors]
        for density, prior in zip(path, priors, strict=True):
            density._likelihood = likelihood
            density._set_prior(prior)
        return [*path]

    def _noiseless(self) -> dict[int, tuple[float, float]]:
        """If the predictors fit exactly: the noise parameter's place, a stand-in and its limit."""
        problem, found = self._problem, {}
        for place, auxiliary in problem.auxiliaries.items():
            limit = auxiliary.noiseless
            reachable = limit in (problem.bounds[0][place], problem.bounds[1][place])
            if limit is None or not reachable or not problem.fits_exactly:
                continue
            spreads = problem.scale * np.array([1e-5, 1e-8])
            near, nearer = (auxiliary.start(spread) for spread in spreads)
            prior, gain = self._prior and self._prior.priors[place], 0.0
            if isinstance(prior, Prior) and prior.proper:
                [density] = prior.law.derivatives(0)(np.array([near, nearer]), *prior.values)
                gain = density[1] - density[0]
            if self._method != "bayes":
                if gain + problem.count * np.log(1e3) > 0:
                    found[place] = near, limit
            elif gain + np.log(nearer / near) + problem.residual_df * np.log(1e3) > -1:
                raise NoEstimateError(
                    f"The predictors fit the outcome exactly, so the posterior of "
                    f"{auxiliary.name!r} collapses onto {limit:g}. Check that the outcome is not "
                    f"computed from them, or fix it: priors={{{auxiliary.name!r}: value}}."
                )
        return found

    def _verdicts(self, limits: dict[int, float]) -> Verdicts:
        problem, frame, findings = self._problem, self.coordinates, []
        names = [parameter.name for parameter in problem.parameters]
        if len(frame.aliased):
            cause = (
                f"The data cannot tell {listing(names[j] for j in frame.aliased)} from the earlier "
                "columns, which determine them."
            )
            if self._method == "bayes":
                raise NoEstimateError(f"{cause} Under flat priors there is then no posterior.")
            remedy = "They are left out and shown as NaN. Drop them, or give them proper priors."
            findings.append(Finding("aliased", f"{cause} {remedy}"))
        for place, limit in limits.items():
            message = (
                f"The predictors fit the outcome exactly, so {names[place]!r} runs to {limit:g} "
                f"and there are no standard errors. Fix it (priors={{{names[place]!r}: value}}), "
                "or use Bayes."
            )
            findings.append(Finding("boundary", message))
        exact = None
        if self._method == "ml" and problem.least_squares and not limits:
            [sigma] = problem.auxiliaries
            free = problem.bounds[0][sigma] == 0 and problem.bounds[1][sigma] == np.inf
            if free and frame.whitened == self.size - 1 and problem.residual_df > 0:
                exact = problem.residual_df, sigma
        reported = dict.fromkeys(frame.aliased.tolist(), np.nan) | limits
        blind = frame.blind if len(frame.blind) else None
        return Verdicts(tuple(findings), reported, blind, bool(limits), exact)

    def posterior(
        self, points: Array, order: int, likelihood: list[Array] | None = None
    ) -> list[Array]:
        """The value and `order` derivatives. `likelihood`, in γ, stands in for the usual one."""
        ranges = self.coordinates.ranges
        v = ranges.bend(points)
        shift, matrix = self._gamma
        totals = likelihood or self._likelihood(shift + v @ matrix.T, order)
        if order:
            totals[1] = totals[1] @ matrix
        if order > 1:
            totals[2] = matrix.T @ totals[2] @ matrix
        if self._prior is not None:
            shift, matrix = self._x
            terms = self._prior(shift + v @ matrix.T, order)
            totals[0] += terms[0]
            if order:
                totals[1] += terms[1] @ matrix
            if order > 1:
                bent = terms[2][0] != 0
                totals[2] -= (matrix[bent].T * terms[2][0, bent]) @ matrix[bent]
        jacobian = self._method == "bayes"
        if jacobian:
            totals[0] += ranges.log_jacobian(points) + self.coordinates.log_determinant
        if order and self.curved.any():
            slope, growth, bend = ranges.slopes(points)
            totals[1] *= slope
            if order > 1:
                totals[2] *= slope.T * slope
                totals[2] -= np.diag((totals[1] * growth + jacobian * bend)[0])
            totals[1] += jacobian * growth
        totals[0][np.isnan(totals[0])] = -np.inf
        return totals

    def value(self, points: Array) -> Array:
        return self.posterior(points, 0)[0]

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self.posterior(points, 1)
        return values, gradients

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        values, gradients, hessian = self.posterior(point[None], 2)
        return float(values[0]), gradients[0], hessian

    def parameters(self, points: Array) -> Array:
        return self._padded(self.coordinates.theta(points))

    def _padded(self, theta: Array) -> Array:
        """With room for a horseshoe's scales, which ML does not see."""
        spare = self._problem.layout.size - theta.shape[1]
        return np.pad(theta, ((0, 0), (0, spare))) if spare else theta

    def jacobian(self, point: Array, steps: Array) -> Array:
        frame = self.coordinates
        return self._padded((steps * frame.ranges.slopes(point[None])[0]) @ frame.basis.T).T

    def kink_places(self, coordinates: Array) -> Array:
        return self.coordinates.places[coordinates]

    def locate(self, theta: Array) -> Array:
        return self.coordinates.locate(theta)

    def starts(self, rng: Random) -> Array:
        problem, frame, starts = self._problem, self.coordinates, [self.start]
        stated = [
            prior
            for parameter, prior in zip(problem.parameters, problem.stated, strict=True)
            if parameter.linear and isinstance(prior, Prior) and prior.proper
        ]
        concave = self._prior is None or all(prior.name in _LOG_CONCAVE for prior in stated)
        if self._prior is not None and stated and (self.curved.any() or not concave):
            # Where prior and data conflict, more noise can explain the data away: a second mode.
            [middle] = self._prior.quantiles([0.5])
            [guess] = frame.theta(self.start[None])
            linear = np.array([parameter.linear for parameter in problem.parameters])
            x = np.where(linear & self._prior.proper, middle, self._prior.mixing @ guess)
            [theta], geometry = self._prior.unmix(x[None]), problem.geometry
            noise = np.linalg.norm(geometry.target - geometry.root @ theta[: len(problem.names)])
            for place, auxiliary in problem.auxiliaries.items():
                theta[place] = auxiliary.start(float(noise) or problem.scale)
            [point] = frame.locate(theta[None])
            starts.append(np.where(np.isfinite(point), point, self.start))
        if not (concave and problem.family.unimodal):
            reach = self.units * np.where(self.curved, 1.0, 1.5 / np.sqrt(max(self.size, 1)))
            starts += list(self.start + reach * rng.standard_normal((4, self.size)))
        return np.array(starts)

    @property
    def has_noise_funnel(self) -> bool:
        """Whether this is a plain Gaussian regression with free coefficients and a free sigma."""
        lower, upper = self._problem.bounds
        return self._problem.least_squares and lower[-1] < upper[-1] and not self.curved.all()

    def joint(self, mode: Array, root: Array) -> Density:
        return Standardised(self._problem, self) if self.has_noise_funnel else self

    def rough(self) -> Density | None:
        likelihood = self._problem.likelihood.subsample(max(20_000, 200 * self.size))
        if likelihood is None:
            return None
        other = copy(self)
        other._likelihood = likelihood
        return other

    def collapsed(self, point: Array) -> dict[int, float]:
        """As where the events lie on a line, and no censored time is beyond it."""
        problem, found = self._problem, {}
        here, start = self.coordinates.theta(np.array([point, self.start]))
        for place, auxiliary in problem.auxiliaries.items() if problem.family.unimodal else ():
            limit = auxiliary.noiseless
            if limit is not None and (here[place] / start[place]) ** (1 if limit else -1) > 1e8:
                found[place] = limit
        return found

    def recession(self, point: Array) -> Recession | None:
        problem, straight = self._problem, ~self.curved
        rows, rises = escapes(problem)
        if not rises.any():
            return None
        shift, matrix = (part[: rows.shape[1]] for part in self._gamma)
        heights = rows @ (shift + matrix @ self.coordinates.ranges.bend(point[None])[0])
        # A separated row lies far out, unless an offset or a group effect has moved its origin.
        anchored = problem.observations.offset is None and not problem.recipe.formula.groups
        settled = ~rises | ((heights < 1) & anchored)
        held = np.zeros((0, self.size)) if self._prior is None else self._x[1][self._prior.proper]
        held = held[np.abs(held[:, straight]).max(axis=1, initial=0) > 0][:, straight]
        sizes = np.linalg.norm(problem.picture[0], axis=0)
        found = separating_direction(
            rows @ (matrix * self.units)[:, straight],
            settled,
            held / np.linalg.norm(held, axis=1, keepdims=True),
            sizes[:, None] * (self.coordinates.basis * self.units)[:, straight],
        )
        if found is None:
            return None
        embed = np.diag(self.units)[:, straight]
        direction, open_ = embed @ found[0], embed @ found[1]
        scaled = sizes[:, None] * self.coordinates.basis
        loose = np.abs(scaled @ open_).max(axis=1) > 1e-7
        moves = scaled @ direction
        signs = np.sign(moves) * (np.abs(moves) > 1e-7 * np.abs(moves).max())
        limits = {int(j): signs[j] * np.inf if signs[j] else np.nan for j in np.flatnonzero(loose)}
        names = listing(problem.parameters[j].name for j in np.flatnonzero(signs))
        if self._method == "bayes":
            raise NoEstimateError(
                f"The data are separated along {names}, so under flat priors there is no "
                "posterior. Give these coefficients proper priors, as the defaults are."
            )
        message = (
            f"Some outcomes are predicted perfectly, so {names} run to infinity and those "
            "predictions are their limits. Proper priors, as the defaults of MAP and Bayes are, "
            "keep the estimates finite."
        )
        return Recession(direction, open_, limits, Finding("separation", message))
