"""Every PyMC distribution as an observed variable, beside its density from SciPy or a formula.

Each case has one positive parameter s, which differs by row, and is a shape where there is one:
derivatives in shapes are the ones that PyTensor most often lacks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import integrate, special, stats

COUNTS = np.arange(-5, 600)
COV = np.array([[1.0, 0.4], [0.4, 2.0]])
W = np.array([1.0, 2.0, 3.0])


@dataclass(frozen=True)
class Law:
    """A density over `interval` with point masses at `atoms`. Counts have atoms alone."""

    log_density: Callable
    interval: tuple | None = None
    atoms: object = ()

    def expect(self, function, up_to=np.inf):
        atoms = np.array([x for x in self.atoms if x <= up_to])
        total = (function(atoms) * np.exp(self.log_density(atoms))).sum() if len(atoms) else 0.0
        if self.interval and up_to > self.interval[0]:
            ends = self.interval[0], min(self.interval[1], up_to)
            total += integrate.quad(lambda y: function(y) * np.exp(self.log_density(y)), *ends)[0]
        return total

    def cdf(self, y):
        return self.expect(np.ones_like, y)


def law(given):
    if isinstance(given, Law):
        return given
    if hasattr(given, "logpmf"):
        return Law(given.logpmf, atoms=COUNTS)
    return Law(given.logpdf, tuple(np.min(end) for end in given.support()))


def truncated(base, lower, upper):
    whole = law(base)
    mass = base.cdf(upper) - base.cdf(lower - (whole.interval is None))
    return Law(
        lambda y: whole.log_density(y) - np.log(mass),
        whole.interval and (lower, upper),
        [k for k in whole.atoms if lower <= k <= upper],
    )


def censored(base, lower, upper):
    whole = law(base)
    tails = [base.logcdf(lower), base.logsf(upper - (whole.interval is None))]
    return Law(
        lambda y: np.select([y == lower, y == upper], tails, whole.log_density(y)),
        whole.interval and (lower, upper),
        [lower, *(k for k in whole.atoms if lower < k < upper), upper],
    )


def inflated(base, psi=0.7):
    return Law(lambda y: np.log(psi * base.pmf(y) + (1 - psi) * (y == 0)), atoms=COUNTS)


def hurdle(base, psi=0.7):
    whole = law(base)
    return Law(
        lambda y: np.where(
            y == 0, np.log(1 - psi), whole.log_density(y) + np.log(psi / base.sf(0))
        ),
        whole.interval,
        [0] if whole.interval else COUNTS,
    )


def mixed(first, second):
    one, other = law(first), law(second)
    return Law(
        lambda y: np.logaddexp(
            np.log(0.3) + one.log_density(y), np.log(0.7) + other.log_density(y)
        ),
        one.interval,
        one.atoms,
    )


def ordinal(cdf, s):
    edges = np.array([-np.inf, 1.0, 2.5, np.inf])
    return Law(lambda y: np.log(cdf(edges[y + 1] - s) - cdf(edges[y] - s)), atoms=range(3))


def negative_binomial(mu, alpha):
    return stats.nbinom(alpha, alpha / (alpha + mu))


def odds(s):
    return s / (1 + s)


P = partial
CUTS = np.array([1.0, 2.5])

UNIVARIATE = {
    "AsymmetricLaplace": (
        lambda s: P(pm.AsymmetricLaplace, kappa=s, mu=0, b=2),
        lambda s: stats.laplace_asymmetric(s, scale=0.5),
    ),
    "Beta": (lambda s: P(pm.Beta, alpha=s, beta=3), lambda s: stats.beta(s, 3)),
    "Cauchy": (lambda s: P(pm.Cauchy, alpha=1, beta=s), lambda s: stats.cauchy(1, s)),
    "ChiSquared": (lambda s: P(pm.ChiSquared, nu=2 * s), lambda s: stats.chi2(2 * s)),
    "ExGaussian": (
        lambda s: P(pm.ExGaussian, mu=0, sigma=1, nu=s),
        lambda s: stats.exponnorm(s),
    ),
    "Exponential": (lambda s: P(pm.Exponential, lam=s), lambda s: stats.expon(scale=1 / s)),
    "Gamma": (lambda s: P(pm.Gamma, alpha=s, beta=2), lambda s: stats.gamma(s, scale=0.5)),
    "Gumbel": (lambda s: P(pm.Gumbel, mu=1, beta=s), lambda s: stats.gumbel_r(1, s)),
    "HalfCauchy": (lambda s: P(pm.HalfCauchy, beta=s), lambda s: stats.halfcauchy(0, s)),
    "HalfNormal": (lambda s: P(pm.HalfNormal, sigma=s), lambda s: stats.halfnorm(0, s)),
    "HalfStudentT": (
        lambda s: P(pm.HalfStudentT, nu=4 + s, sigma=s),
        lambda s: truncated(stats.t(4 + s, 0, s), 0, np.inf),
    ),
    "InverseGamma": (
        lambda s: P(pm.InverseGamma, alpha=3 + s, beta=2),
        lambda s: stats.invgamma(3 + s, scale=2),
    ),
    "Kumaraswamy": (
        lambda s: P(pm.Kumaraswamy, a=s, b=3),
        lambda s: Law(lambda y: np.log(3 * s * y ** (s - 1) * (1 - y**s) ** 2), (0, 1)),
    ),
    "Laplace": (lambda s: P(pm.Laplace, mu=1, b=s), lambda s: stats.laplace(1, s)),
    "LogNormal": (
        lambda s: P(pm.LogNormal, mu=s, sigma=0.5),
        lambda s: stats.lognorm(0.5, scale=np.exp(s)),
    ),
    "Logistic": (lambda s: P(pm.Logistic, mu=1, s=s), lambda s: stats.logistic(1, s)),
    "LogitNormal": (
        lambda s: P(pm.LogitNormal, mu=s, sigma=1),
        lambda s: Law(
            lambda y: stats.norm.logpdf(special.logit(y), s) - np.log(y * (1 - y)), (0, 1)
        ),
    ),
    "Moyal": (lambda s: P(pm.Moyal, mu=1, sigma=s), lambda s: stats.moyal(1, s)),
    "Normal": (lambda s: P(pm.Normal, mu=s, sigma=s), lambda s: stats.norm(s, s)),
    "Pareto": (lambda s: P(pm.Pareto, alpha=3 + s, m=1), lambda s: stats.pareto(3 + s)),
    "Rice": (lambda s: P(pm.Rice, nu=s, sigma=0.8), lambda s: stats.rice(s / 0.8, scale=0.8)),
    "SkewNormal": (lambda s: P(pm.SkewNormal, alpha=s, mu=0, sigma=1), stats.skewnorm),
    "SkewStudentT": (
        lambda s: P(pm.SkewStudentT, a=2 + s, b=3, mu=0, sigma=1),
        lambda s: stats.jf_skew_t(2 + s, 3),
    ),
    "StudentT": (
        lambda s: P(pm.StudentT, nu=3 + s, mu=s, sigma=1),
        lambda s: stats.t(3 + s, s),
    ),
    "Triangular": (
        lambda s: P(pm.Triangular, lower=0, c=0, upper=1 + s),
        lambda s: stats.triang(0, 0, 1 + s),
    ),
    "TruncatedNormal": (
        lambda s: P(pm.TruncatedNormal, mu=s, sigma=1, lower=1, upper=4),
        lambda s: truncated(stats.norm(s), 1, 4),
    ),
    "VonMises": (
        lambda s: P(pm.VonMises, mu=0, kappa=s),
        lambda s: Law(stats.vonmises(s).logpdf, (-np.pi, np.pi)),
    ),
    "Wald": (lambda s: P(pm.Wald, mu=s, lam=3), lambda s: stats.invgauss(s / 3, scale=3)),
    "Weibull": (lambda s: P(pm.Weibull, alpha=s, beta=2), lambda s: stats.weibull_min(s, 0, 2)),
    "Bernoulli": (lambda s: P(pm.Bernoulli, p=odds(s)), lambda s: stats.bernoulli(odds(s))),
    "BetaBinomial": (
        lambda s: P(pm.BetaBinomial, n=12, alpha=s, beta=3),
        lambda s: stats.betabinom(12, s, 3),
    ),
    "Binomial": (lambda s: P(pm.Binomial, n=12, p=odds(s)), lambda s: stats.binom(12, odds(s))),
    "DiscreteWeibull": (
        lambda s: P(pm.DiscreteWeibull, q=0.9, beta=s),
        lambda s: Law(lambda y: np.log(0.9 ** (y**s) - 0.9 ** ((y + 1) ** s)), atoms=range(600)),
    ),
    "Geometric": (lambda s: P(pm.Geometric, p=1 / (1 + s)), lambda s: stats.geom(1 / (1 + s))),
    "NegativeBinomial": (
        lambda s: P(pm.NegativeBinomial, mu=2 * s, alpha=s),
        lambda s: negative_binomial(2 * s, s),
    ),
    "Poisson": (lambda s: P(pm.Poisson, mu=s), stats.poisson),
    "Categorical": (
        lambda s: P(pm.Categorical, p=pt.stack([odds(s) / 2, odds(s) / 2, 1 - odds(s)], -1)),
        lambda s: Law(lambda y: np.log(np.where(y == 2, 1 - odds(s), odds(s) / 2)), atoms=range(3)),
    ),
    "OrderedLogistic": (
        lambda s: P(pm.OrderedLogistic, eta=s, cutpoints=CUTS),
        P(ordinal, special.expit),
    ),
    "OrderedProbit": (
        lambda s: P(pm.OrderedProbit, eta=s, cutpoints=CUTS),
        P(ordinal, special.ndtr),
    ),
    "ZeroInflatedBinomial": (
        lambda s: P(pm.ZeroInflatedBinomial, psi=0.7, n=12, p=odds(s)),
        lambda s: inflated(stats.binom(12, odds(s))),
    ),
    "ZeroInflatedNegativeBinomial": (
        lambda s: P(pm.ZeroInflatedNegativeBinomial, psi=0.7, mu=2 * s, alpha=s),
        lambda s: inflated(negative_binomial(2 * s, s)),
    ),
    "ZeroInflatedPoisson": (
        lambda s: P(pm.ZeroInflatedPoisson, psi=0.7, mu=s),
        lambda s: inflated(stats.poisson(s)),
    ),
    "HurdleGamma": (
        lambda s: P(pm.HurdleGamma, psi=0.7, alpha=s, beta=2),
        lambda s: hurdle(stats.gamma(s, scale=0.5)),
    ),
    "HurdleLogNormal": (
        lambda s: P(pm.HurdleLogNormal, psi=0.7, mu=s, sigma=0.5),
        lambda s: hurdle(stats.lognorm(0.5, scale=np.exp(s))),
    ),
    "HurdleNegativeBinomial": (
        lambda s: P(pm.HurdleNegativeBinomial, psi=0.7, mu=2 * s, alpha=s),
        lambda s: hurdle(negative_binomial(2 * s, s)),
    ),
    "HurdlePoisson": (
        lambda s: P(pm.HurdlePoisson, psi=0.7, mu=s),
        lambda s: hurdle(stats.poisson(s)),
    ),
    "Mixture": (
        lambda s: P(pm.Mixture, w=[0.3, 0.7], comp_dists=[pm.Poisson.dist(k * s) for k in (1, 4)]),
        lambda s: mixed(stats.poisson(s), stats.poisson(4 * s)),
    ),
    "NormalMixture": (
        lambda s: P(pm.NormalMixture, w=[0.3, 0.7], mu=pt.stack([s, 2 * s], -1), sigma=1),
        lambda s: mixed(stats.norm(s), stats.norm(2 * s)),
    ),
    "CustomDist": (
        lambda s: (
            lambda name, **given: pm.CustomDist(
                name, s, dist=lambda s, size: pt.exp(pm.Normal.dist(s, 0.5, size=size)), **given
            )
        ),
        lambda s: stats.lognorm(0.5, scale=np.exp(s)),
    ),
}

_BASES = {
    "Normal": (lambda s: pm.Normal.dist(s, 1), stats.norm),
    "Gamma": (lambda s: pm.Gamma.dist(s, 1), stats.gamma),
    "StudentT": (lambda s: pm.StudentT.dist(3 + s, mu=s, sigma=1), lambda s: stats.t(3 + s, s)),
    "Poisson": (pm.Poisson.dist, stats.poisson),
}


def _limited(wrapper, reference, declare, base):
    return (
        lambda s: P(wrapper, dist=declare(s), lower=1, upper=4),
        lambda s: reference(base(s), 1, 4),
    )


UNIVARIATE |= {
    f"{wrapper.__name__} {name}": _limited(wrapper, reference, *pair)
    for wrapper, reference in ((pm.Truncated, truncated), (pm.Censored, censored))
    for name, pair in _BASES.items()
    if (wrapper, name) != (pm.Truncated, "StudentT")  # slow, and Censored has the same series
}


def _ordinal_shares(s):
    return np.diff(special.expit([-np.inf, *(CUTS - s), np.inf]))


def _stick_breaking(y, s):
    left = 1 - np.cumsum([0, *y[:-2]])
    return (stats.beta.logpdf(y[:-1] / left, 1, s) - np.log(left)).sum()


def _walk(y, first, step):
    return first.logpdf(y[0]) + step.logpdf(np.diff(y, axis=0)).sum()


def _lagged(y, mean, sd):
    return stats.norm.logpdf(y[0]) + stats.norm.logpdf(y[1:], mean, sd).sum()


def _garch(y, s):
    variances = [1.0]
    for earlier in y[:-1]:
        variances.append(s + 0.2 * earlier**2 + 0.3 * variances[-1])
    return stats.norm.logpdf(y, 0, np.sqrt(variances)).sum()


def _start():
    return pm.Normal.dist(0, 1)


def _vector_walk(kind, name, **given):
    steps = None if "observed" in given else 1
    return kind(name, init_dist=pm.MvNormal.dist(np.zeros(2), COV), steps=steps, **given)


# Each row is an array: the declaration, one row's log density, and one row's mean.
MULTIVARIATE = {
    "MvNormal": (
        lambda s: P(pm.MvNormal, mu=s[:, None] * W[:2], cov=s[:, None, None] * COV),
        lambda y, s: stats.multivariate_normal.logpdf(y, s * W[:2], s * COV),
        lambda s: s * W[:2],
    ),
    "MvStudentT": (
        lambda s: P(pm.MvStudentT, nu=4 + s, mu=s[:, None] * W[:2], scale=COV),
        lambda y, s: stats.multivariate_t.logpdf(y, s * W[:2], COV, 4 + s),
        lambda s: s * W[:2],
    ),
    "Dirichlet": (
        lambda s: P(pm.Dirichlet, a=s[:, None] * W),
        lambda y, s: stats.dirichlet.logpdf(y, s * W),
        lambda s: W / 6,
    ),
    "Multinomial": (
        lambda s: P(pm.Multinomial, n=9, p=pt.stack([odds(s), 1 - odds(s)], -1)),
        lambda y, s: stats.binom.logpmf(y[0], 9, odds(s)),
        lambda s: 9 * np.array([odds(s), 1 - odds(s)]),
    ),
    "DirichletMultinomial": (
        lambda s: P(pm.DirichletMultinomial, n=9, a=s[:, None] + W - 1),
        lambda y, s: stats.dirichlet_multinomial.logpmf(y, s + W - 1, 9),
        lambda s: 3 * (s + W - 1) / (s + 1),
    ),
    "OrderedMultinomial": (
        lambda s: P(pm.OrderedMultinomial, eta=s, cutpoints=CUTS, n=9),
        lambda y, s: stats.multinomial.logpmf(y, 9, _ordinal_shares(s)),
        lambda s: 9 * _ordinal_shares(s),
    ),
    "StickBreakingWeights": (
        lambda s: P(pm.StickBreakingWeights, alpha=s, K=2),
        _stick_breaking,
        lambda s: np.array([1 - odds(s), odds(s) * (1 - odds(s)), odds(s) ** 2]),
    ),
    "ZeroSumNormal": (
        lambda s: P(pm.ZeroSumNormal, sigma=s[:, None], support_shape=(3,)),
        lambda y, s: stats.multivariate_normal.logpdf(y, None, s**2 * (np.eye(3) - 1 / 3), True),
        lambda s: np.zeros(3),
    ),
    "KroneckerNormal": (
        lambda s: P(pm.KroneckerNormal, mu=s[:, None] * np.ones(4), covs=[COV, COV]),
        lambda y, s: stats.multivariate_normal.logpdf(y, np.full(4, s), np.kron(COV, COV)),
        lambda s: np.full(4, s),
    ),
    "Wishart": (
        lambda s: P(pm.Wishart, nu=5, V=s[:, None, None] * COV),
        lambda y, s: stats.wishart.logpdf(y, 5, s * COV),
        lambda s: 5 * s * COV,
    ),
    "GaussianRandomWalk": (
        lambda s: P(pm.GaussianRandomWalk, mu=s, sigma=1, init_dist=_start(), steps=2),
        lambda y, s: _walk(y, stats.norm, stats.norm(s)),
        lambda s: s * np.arange(3),
    ),
    "RandomWalk": (
        lambda s: P(
            pm.RandomWalk, init_dist=_start(), innovation_dist=pm.Logistic.dist(s, 1), steps=2
        ),
        lambda y, s: _walk(y, stats.norm, stats.logistic(s)),
        lambda s: s * np.arange(3),
    ),
    "MvGaussianRandomWalk": (
        lambda s: P(_vector_walk, pm.MvGaussianRandomWalk, mu=s[:, None] * W[:2], cov=COV),
        lambda y, s: _walk(
            y, stats.multivariate_normal(cov=COV), stats.multivariate_normal(s * W[:2], COV)
        ),
        lambda s: s * np.outer([0, 1], W[:2]),
    ),
    "MvStudentTRandomWalk": (
        lambda s: P(_vector_walk, pm.MvStudentTRandomWalk, nu=6, mu=s[:, None] * W[:2], scale=COV),
        lambda y, s: _walk(
            y, stats.multivariate_normal(cov=COV), stats.multivariate_t(s * W[:2], COV, 6)
        ),
        lambda s: s * np.outer([0, 1], W[:2]),
    ),
    "AR": (
        lambda s: P(pm.AR, rho=[0.5], sigma=s, init_dist=_start(), steps=2),
        lambda y, s: _lagged(y, 0.5 * y[:-1], s),
        lambda s: np.zeros(3),
    ),
    "GARCH11": (
        lambda s: P(pm.GARCH11, omega=s, alpha_1=0.2, beta_1=0.3, initial_vol=1, steps=2),
        _garch,
        lambda s: np.zeros(3),
    ),
    "EulerMaruyama": (
        lambda s: P(
            pm.EulerMaruyama,
            dt=0.25,
            sde_fn=lambda y, s: (-y, s),
            sde_pars=(s,),
            init_dist=_start(),
            steps=2,
        ),
        lambda y, s: _lagged(y, 0.75 * y[:-1], s / 2),
        lambda s: np.zeros(3),
    ),
}
