"""Proposals for the independence sampler: Student-t, fitted to the posterior by pilot runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from arviz_stats.base import array_stats
from scipy import special

from triptych import costs
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density, gradient_with_kinks
from triptych.models.protocol.plans import Target
from triptych.runtime import exclusive

_DEFENSIVE, _DEFENSIVE_DF = 0.04, 3.0


def _log_t(squares: Array, df: float, size: int) -> Array:
    constant = (
        special.gammaln((df + size) / 2) - special.gammaln(df / 2) - size / 2 * np.log(df * np.pi)
    )
    return np.asarray(constant - (df + size) / 2 * np.log1p(squares / df))


@dataclass(frozen=True, eq=False)
class Proposal:
    """A multivariate t, with a small heavy-tailed part that keeps importance weights bounded."""

    mean: Array
    root: Array
    df: float

    @cached_property
    def _log_volume(self) -> float:
        return float(np.linalg.slogdet(self.root)[1])

    def _log_density(self, squares: Array) -> Array:
        main = np.log1p(-_DEFENSIVE) + _log_t(squares, self.df, len(self.mean))
        wide = np.log(_DEFENSIVE) + _log_t(squares, _DEFENSIVE_DF, len(self.mean))
        return np.asarray(np.logaddexp(main, wide) - self._log_volume)

    def draw(self, count: int, rng: Random) -> tuple[Array, Array]:
        """Points, and the log density of each."""
        df = np.where(rng.random(count) < _DEFENSIVE, _DEFENSIVE_DF, self.df)
        z = rng.standard_normal((count, len(self.mean))) * np.sqrt(df / rng.chisquare(df))[:, None]
        return self.mean + z @ self.root.T, self._log_density(np.einsum("ij,ij->i", z, z))

    def standardised(self, points: Array) -> Array:
        return np.linalg.solve(self.root, (points - self.mean).T).T

    def _squares(self, points: Array) -> Array:
        return np.asarray((self.standardised(points) ** 2).sum(axis=1))

    def log_density(self, points: Array) -> Array:
        return self._log_density(self._squares(points))

    def best_tails(self, pilot: Pilot) -> Proposal:
        """With the degrees of freedom and scale that would have made the pilot's weights evenest.

        A pilot sees little of the tails, so a near tie goes to the heavier ones.
        """
        squares, size = self._squares(pilot.points), len(self.mean)
        terms = 2 * pilot.log_weights + pilot.log_proposal
        scales = np.exp(np.array([[-0.25], [-0.1], [0.0], [0.1], [0.25]]) / np.sqrt(size))
        dfs, unevenness = (4.0, 7.0, 15.0, 40.0, 40.0 + 10 * size), []
        for df in dfs:
            logs = (
                terms
                - replace(self, df=df)._log_density(squares / scales**2)
                + size * np.log(scales)
            )
            unevenness.append(np.log(np.exp(logs - logs.max()).sum(axis=1)) + logs.max())
        slack = min(0.2, 0.15 * np.log(pilot.correlation_time()))
        row = int(np.argmax(np.min(unevenness, axis=1) <= np.min(unevenness) + slack))
        return Proposal(self.mean, scales[np.argmin(unevenness[row])] * self.root, dfs[row])


@dataclass(frozen=True, eq=False)
class Weights:
    """Importance weights, which alone decide how an independence chain will mix (Liu 1996)."""

    log_weights: Array

    @cached_property
    def shares(self) -> Array:
        weights = np.exp(self.log_weights - self.log_weights.max())
        return np.asarray(weights / weights.sum())

    @cached_property
    def _sticking(self) -> tuple[Array, Array]:
        """Each state's posterior share, and the chance that a proposal from it is rejected."""
        shares = np.sort(self.shares[self.shares > 0])
        accepted = np.cumsum(shares) / shares + np.arange(len(shares))[::-1]
        return shares, np.clip(1 - accepted / len(self.shares), 0, 1 - 1e-12)

    def correlation_time(self, thinning: int = 1) -> float:
        """Kept draws for each effective one."""
        shares, stay = self._sticking
        return (
            float(shares @ ((1 + stay**thinning) / (1 - stay**thinning))) if len(shares) else np.inf
        )

    @cached_property
    def heavy_tailed(self) -> bool:
        """Whether a few weights dominate and Pareto's k says that larger ones are to come."""
        if not np.isfinite(self.shares).all():
            return True
        if self.shares.max() * len(self.shares) < max(10, len(self.shares) / 200):
            return False
        with exclusive():
            k = array_stats.psislw(-np.maximum(self.log_weights - self.log_weights.max(), -700))[1]
        return not k < 0.7


@dataclass(frozen=True, eq=False)
class Pilot(Weights):
    points: Array
    log_proposal: Array

    @classmethod
    def run(cls, target: Target, proposal: Proposal, count: int, rng: Random) -> Pilot:
        points, log_proposal = proposal.draw(count, rng)
        return cls(target.weigh(points, rng)[0] - log_proposal, points, log_proposal)


def _match_gradients(density: Density, proposal: Proposal, rng: Random) -> Proposal:
    """A step of Gaussian variational inference: the curvature averaged over the proposal.

    Regressing gradients on position is exact for a normal posterior, so its noise comes from the
    departure from normality alone, and it works in hundreds of dimensions.
    """
    size = len(proposal.mean)
    half = rng.standard_normal((max(100, 3 * size), size))
    points = proposal.mean + np.vstack([half, -half]) @ proposal.root.T
    gradients = gradient_with_kinks(density, points)[1] @ proposal.root
    if not np.isfinite(gradients).all():
        return proposal
    ahead, behind = np.split(gradients, 2)
    curvature = np.linalg.solve(half.T @ half, half.T @ (behind - ahead) / 2)
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    root = vectors / np.sqrt(np.clip(values, 0.25, 4))
    shift = root @ (root.T @ gradients.mean(axis=0))
    return Proposal(proposal.mean + proposal.root @ shift, proposal.root @ root, proposal.df)


def _match_moments(proposal: Proposal, pilot: Pilot) -> Proposal:
    """The pilot's weighted mean and covariance, shrunk toward the old ones by their noise."""
    shares = np.minimum(pilot.shares, 1 / np.sqrt(len(pilot.shares)))
    shares /= shares.sum()
    z = proposal.standardised(pilot.points)
    effective, size = 1 / (shares**2).sum(), len(proposal.mean)
    mean = shares @ z
    covariance = ((z - mean).T * shares) @ (z - mean)
    overall = np.trace(covariance) / size * np.eye(size)
    signal = ((covariance - overall) ** 2).sum() / overall[0, 0] ** 2
    trust = np.clip(1 - 1.5 * size * (size + 1) / effective / (signal + 1e-12), 0, 0.98)
    root = np.linalg.cholesky(trust * covariance + (1 - trust) * overall + 1e-6 * np.eye(size))
    return Proposal(proposal.mean + proposal.root @ mean, proposal.root @ root, proposal.df)


def fit_proposal(target: Target, mode: Array, root: Array, rng: Random) -> tuple[Proposal, Pilot]:
    """Start from the Laplace approximation, and refit it for as long as that pays."""
    size, density = len(mode), target.density
    fewest = np.clip(costs.DEAR_RUN / 4 / density.cost, 60 + 4 * size, 300)
    count = int(np.clip(costs.PILOT_RUN / (density.cost + 200), fewest, 3000))
    proposal = Proposal(mode, root, 40.0 + 10 * size)
    pilot = Pilot.run(target, proposal, min(count, 1000), rng)
    for attempt in range(6):
        time = pilot.correlation_time()
        if time < 1.45 or not np.isfinite(pilot.shares).all():
            break
        if target.batched_gradients and attempt < 2 and size > 4:
            other = _match_gradients(density, _match_gradients(density, proposal, rng), rng)
            other = other.best_tails(pilot) if attempt else other
        else:
            other = _match_moments(proposal, pilot)
            other = replace(other, df=7.0) if time > 30 else other.best_tails(pilot)
        trial = Pilot.run(target, other, count * (1 if time < 3 else 2), rng)
        gain = time / trial.correlation_time()
        if gain > 0.9 or len(trial.points) > len(pilot.points):
            proposal, pilot = other, trial
        if gain < 1.15 and pilot.correlation_time() < 2 + 2 * attempt:
            break
    return proposal, pilot
