"""Normal measurements: with the noise known, and with its variance learned too."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from scipy import special, stats

from triptych.models.conjugate.model import ConjugateModel
from triptych.models.conjugate.pair import By, Levels, Sizes
from triptych.models.distributions.laws import Law, Normal
from triptych.models.numerics.arrays import Array, Random, Tensor


class _Normals(ConjugateModel):
    """The mean is kept as an anchor, one of the values, plus a small shift. Values near 1e9 then
    lose no digits in their differences, however the batches fall (Chan et al. 1983)."""

    finite = ("mu",)
    statistics = ("count", "anchor", "shift", "squares")

    def summarise(self, y: Array, size: Sizes, codes: Array, shape: tuple[int, int]) -> Array:
        anchor, count = np.zeros(shape[1]), np.bincount(codes, minlength=shape[1])
        anchor[codes] = y
        gaps = y - anchor[codes]
        shift = np.bincount(codes, gaps, shape[1]) / count
        gaps -= shift[codes]
        return np.array([count, anchor, shift, np.bincount(codes, gaps * gaps, shape[1])])

    def combine(self, first: Array, second: Array, sign: int = 1) -> Array:
        count, added = first[0] + sign * second[0], sign * second[0]
        anchor = np.where(first[0] > 0, first[1], second[1])
        gap = (second[1] - anchor) + (second[2] - first[2])
        share = np.where(count > 0, added / count, 0)
        squares = np.maximum(first[3] + sign * second[3] + gap**2 * first[0] * share, 0)
        return np.array([count, anchor, first[2] + gap * share, squares * (count > 0)])

    def constant(self, y: Array, size: Sizes) -> float:
        return float(-len(y) * np.log(2 * np.pi) / 2)

    def _gap(self, statistics: Array, mu: Array | float) -> Array:
        """The sample mean less `mu`."""
        return np.asarray((statistics[1] - mu) + statistics[2])

    def _log_kernel(self, mu: Array, variance: Array | float, statistics: Array) -> Array:
        count = statistics[0]
        squares = statistics[3] + count * self._gap(statistics, mu) ** 2
        terms = -count * np.log(variance) / 2 - np.where(squares == 0, 0, squares / (2 * variance))
        return np.where(count > 0, terms, 0)

    def _observe(self, mu: Tensor, variance: Tensor, statistics: Array) -> None:
        count = np.maximum(statistics[0], 1e-200)
        pm.Normal("mean", mu, (variance / count) ** 0.5, observed=statistics[1] + statistics[2])


@dataclass(frozen=True, repr=False)
class NormalNormal(_Normals):
    """Measurements of known noise, with a Normal(mu, sigma) prior on their mean `mu`.

    Parameters
    ----------
    mu, sigma
        The prior's mean and standard deviation.
    noise
        The known standard deviation of one measurement.
    outcome
        The column of measurements.
    by
        A column, or several, that cut the data into segments with a posterior each.

    Examples
    --------
    >>> tp.fit_bayes(tp.NormalNormal(0, 1, noise=1), [1.0, 2.0, 3.0]).posterior
    norm(1.5, 0.5)
    """

    mu: float
    sigma: float
    noise: float
    outcome: str | None = None
    by: By = None

    description = "normal measurements with an unknown mean mu and known noise"
    positive = ("sigma", "noise")
    parameters: ClassVar = {"mu": (-np.inf, np.inf)}

    def _posterior(self, statistics: Array) -> tuple[Array, Array]:
        kappa = (self.noise / self.sigma) ** 2
        total = statistics[0] + kappa
        mean = statistics[1] + (statistics[2] - self._gap(statistics, self.mu) * kappa / total)
        return mean, self.noise / np.sqrt(total)

    def priors(self, levels: Levels) -> dict[str, Any]:
        return {"mu": f"Normal(mu={self.mu:g}, sigma={self.sigma:g})"}

    def declare(self, statistics: Array, dims: tuple[str, ...]) -> None:
        mu = pm.Normal("mu", self.mu, self.sigma, dims=dims)
        self._observe(mu, self.noise**2, statistics)

    def log_kernel(self, theta: Array, statistics: Array) -> Array:
        return self._log_kernel(theta[0], self.noise**2, statistics)

    def log_normaliser(self, statistics: Array) -> Array:
        count, inflation = statistics[0], 1 + statistics[0] * (self.sigma / self.noise) ** 2
        squares = statistics[3] + count * self._gap(statistics, self.mu) ** 2 / inflation
        return np.asarray(
            -count * np.log(self.noise) - (np.log(inflation) + squares / self.noise**2) / 2
        )

    def peak(self, statistics: Array, prior: bool, q: Array) -> tuple[Array, Array, Array]:
        count = np.where(statistics[0] > 0, statistics[0], np.nan)
        sample = self._gap(statistics, 0.0) + 0 * count, self.noise / np.sqrt(count)
        mode, sd = self._posterior(statistics) if prior else sample
        return mode[None], sd[None], mode + special.ndtri(q) * sd

    def marginals(self, statistics: Array) -> list[Law]:
        return [Law(stats.norm, *self._posterior(statistics))]

    def sampling(self, theta: Array, size: Array) -> Law:
        return Normal(theta[0], self.noise)

    def predictive(self, statistics: Array, size: Array) -> Law:
        mean, sd = self._posterior(statistics)
        return Normal(mean, np.hypot(sd, self.noise))


@dataclass(frozen=True, repr=False)
class NormalInverseGamma(_Normals):
    """Measurements of unknown mean `mu` and `variance`.

    The variance is InverseGamma(alpha, beta), and the mean is then Normal(mu, variance / kappa).

    Parameters
    ----------
    mu, kappa
        The prior's mean, and how many observations it is worth.
    alpha, beta
        The shape and scale of the variance's prior.
    outcome
        The column of measurements.
    by
        A column, or several, that cut the data into segments with a posterior each.

    Examples
    --------
    >>> tp.fit_bayes(tp.NormalInverseGamma(0, 1, 1, 1), [1.0, 2.0, 3.0]).posterior
    normal_inverse_gamma(1.5, 4, 2.5, 3.5)
    """

    mu: float
    kappa: float
    alpha: float
    beta: float
    outcome: str | None = None
    by: By = None

    description = "normal measurements with an unknown mean mu and an unknown variance"
    positive = ("kappa", "alpha", "beta")
    parameters: ClassVar = {"mu": (-np.inf, np.inf), "variance": (0.0, np.inf)}

    def _posterior(self, statistics: Array) -> tuple[Array, Array, Array, Array]:
        count, gap = statistics[0], self._gap(statistics, self.mu)
        kappa = self.kappa + count
        beta = self.beta + (statistics[3] + gap**2 * count * self.kappa / kappa) / 2
        mu = statistics[1] + (statistics[2] - gap * self.kappa / kappa)
        return mu, kappa, self.alpha + count / 2, beta

    def priors(self, levels: Levels) -> dict[str, Any]:
        return {
            "mu": f"Normal(mu={self.mu:g}, sigma=sqrt(variance / {self.kappa:g}))",
            "variance": f"InverseGamma(alpha={self.alpha:g}, beta={self.beta:g})",
        }

    def declare(self, statistics: Array, dims: tuple[str, ...]) -> None:
        variance = pm.InverseGamma("variance", self.alpha, self.beta, dims=dims)
        mu = pm.Normal("mu", self.mu, (variance / self.kappa) ** 0.5, dims=dims)
        self._observe(mu, variance, statistics)
        spare = np.maximum(statistics[0] - 1, 0)  # the squares are variance times a χ² with these
        pm.Potential("squares", -(spare * pm.math.log(variance) + statistics[3] / variance) / 2)

    def log_kernel(self, theta: Array, statistics: Array) -> Array:
        return self._log_kernel(theta[0], theta[1], statistics)

    def log_prior(self, theta: Array) -> Array:
        prior = stats.normal_inverse_gamma(self.mu, self.kappa, self.alpha, self.beta)
        return np.asarray(prior.logpdf(*theta))

    def log_normaliser(self, statistics: Array) -> Array:
        _, kappa, alpha, beta = self._posterior(statistics)
        return np.asarray(special.gammaln(alpha) - alpha * np.log(beta) - np.log(kappa) / 2)

    def peak(self, statistics: Array, prior: bool, q: Array) -> tuple[Array, Array, Array]:
        q = q[:, 0]
        if prior:
            mu, kappa, alpha, beta = self._posterior(statistics)
            variance, z = beta / (alpha + 1.5), special.ndtri(q)
            sds = [np.sqrt(variance / kappa), variance / np.sqrt(alpha + 1.5)]
            ends = [mu + z * sds[0], variance * np.exp(z * sds[1] / variance)]
        else:  # exact t and χ² intervals, as in a regression on a constant
            count, squares = statistics[0], np.where(statistics[3] > 0, statistics[3], np.nan)
            mu = np.where(count > 0, self._gap(statistics, 0.0), np.nan)
            variance = statistics[3] / count
            sds = [np.sqrt(squares / (count - 1) / count), squares / count * np.sqrt(2 / count)]
            ends = [
                mu + special.stdtrit(count - 1, q) * sds[0],
                squares / special.chdtri(count - 1, q),
            ]
        return np.array([mu, variance]), np.array(sds), np.stack(ends, axis=1)

    def marginals(self, statistics: Array) -> list[Law]:
        mu, kappa, alpha, beta = self._posterior(statistics)
        return [
            Law(stats.t, 2 * alpha, mu, np.sqrt(beta / (alpha * kappa))),
            Law(stats.invgamma, alpha, scale=beta),
        ]

    def residual_df(self, statistics: Array) -> Array:
        return np.asarray(statistics[0] - 1)

    def prior_quantiles(self, statistics: Array, q: Array) -> Array:
        _, _, alpha, beta = self._posterior(statistics)
        shapes, places = np.unique(alpha, return_inverse=True)  # quantiles are slow
        t = stats.t.ppf(q[:, None], 2 * shapes)[:, places]
        ends = super().prior_quantiles(statistics, q)
        ends[:, 0] = self.mu + t * np.sqrt(beta / (alpha * self.kappa))
        return ends

    def profile_path(self, best: Array, k: int, grid: Array) -> Array:
        mu, variance = best
        path = (grid, variance + (grid - mu) ** 2) if k == 0 else (np.full_like(grid, mu), grid)
        return np.array(path)

    def distribution(self, statistics: Array) -> Any:
        return stats.normal_inverse_gamma(*self._posterior(statistics))

    def draw(self, statistics: Array, count: int, rng: Random) -> Array:
        mu, kappa, alpha, beta = self._posterior(statistics)
        variance = beta / rng.gamma(alpha, size=(count, len(mu)))
        return np.array([rng.normal(mu, np.sqrt(variance / kappa)), variance])

    def sampling(self, theta: Array, size: Array) -> Law:
        return Normal(theta[0], np.sqrt(theta[1]))

    def predictive(self, statistics: Array, size: Array) -> Law:
        mu, kappa, alpha, beta = self._posterior(statistics)
        return Law(stats.t, 2 * alpha, mu, np.sqrt(beta * (kappa + 1) / (alpha * kappa)))
