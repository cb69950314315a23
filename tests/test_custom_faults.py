"""Custom models on which PyMC alone fails without a reason, or gives wrong numbers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from shared import codes, estimates, line
from test_custom import custom

import triptych as tp

DATA = line(12).assign(k=[1, 2, 4] * 4, u=np.linspace(0.1, 1.9, 12))
RING = 1 - np.eye(3, dtype=int)


def positive():
    return pm.LogNormal("a", 1, 0.5)


def test_a_density_without_second_derivatives():
    y = np.random.default_rng(0).vonmises(0.5, 4, 200)
    model = custom(lambda d: pm.VonMises("y", pm.Normal("mu"), positive(), observed=d["y"]))
    kappa, mu, _ = stats.vonmises.fit(y, fscale=1)
    length = special.i1(kappa) / special.i0(kappa)
    information = len(y) * np.array([kappa * length, 1 - length / kappa - length**2])
    table = tp.fit_ml(model, {"y": y}).summary()
    assert_allclose(table["estimate"], [mu, kappa], rtol=1e-7)
    assert_allclose(table["sd"], information**-0.5, rtol=1e-6)


def test_integrating_without_second_derivatives():
    def body(data):
        log_kappa = pm.Normal("log_kappa", pm.Normal("m"), 0.5)
        pm.VonMises("y", 0, pm.math.exp(log_kappa), observed=data["y"])

    y = np.random.default_rng(0).vonmises(0, 4, 40)

    def loss(u):
        return -stats.vonmises.logpdf(y, np.exp(u)).sum() - stats.norm.logpdf(u, 1, 0.5)

    u = optimize.minimize_scalar(loss, (0, 2)).x
    curvature = (loss(u + 1e-3) - 2 * loss(u) + loss(u - 1e-3)) / 1e-6
    fit = tp.fit_ml(custom(body, integrate="log_kappa"), {"y": y})
    laplace = np.log(2 * np.pi / curvature) / 2 - loss(u)
    assert fit.log_likelihood_at({"m": 1}) == pytest.approx(laplace, abs=1e-5)


def test_beta_binomial_intervals_are_exact():
    model = custom(lambda d: pm.BetaBinomial("k", positive(), 3, d["n"], observed=d["k"]))
    fit, trials = tp.fit_ml(model, DATA.assign(n=9)), np.array([5, 40, 3000])
    law = stats.betabinom(trials, estimates(fit)["a"], 3)
    predicted = fit.predict({"n": trials})[["mean", "lower", "upper"]]
    assert_allclose(predicted.T, [law.mean(), law.ppf(0.025), law.ppf(0.975)])


def test_a_mean_that_does_not_exist_is_no_unseen_level():
    model = custom(lambda d: pm.InverseGamma("u", pm.Beta("a", 2, 2), 1, observed=d["u"]))
    fit = tp.fit_map(model, DATA)
    predicted = fit.predict(pd.DataFrame(index=[0])).iloc[0]
    assert np.isnan(predicted["mean"])
    assert predicted["upper"] == pytest.approx(stats.invgamma.ppf(0.975, estimates(fit)["a"]))


def test_an_unseen_level_is_nan_where_pymc_has_no_mean():
    def body(data):
        level, names = pd.factorize(data["g"])
        centre = pm.Normal("centre", shape=len(names))[level]
        pm.TruncatedNormal("u", centre, 1, lower=0, observed=data["u"])

    data = DATA.assign(g=[10, 20] * 6)
    draws = tp.fit_map(custom(body), data).simulate({"g": [20, 30]}, 5, seed=1)
    assert draws.isna().all(axis=1).tolist() == [False, True]


def test_a_column_outcome_with_a_column_mean():
    model = custom(lambda d: pm.Normal("y", pm.Flat("b") * d[["x"]].to_numpy(), observed=d[["y"]]))
    fit, slope = tp.fit_ml(model, DATA), DATA["x"] @ DATA["y"] / (DATA["x"] @ DATA["x"])
    assert estimates(fit)["b"] == pytest.approx(slope)
    assert fit.predict({"x": [2.0]})["mean"].item() == pytest.approx(2 * slope)


NO_FIT = {
    "column outcome": (
        lambda d: pm.Normal("y", positive() * d["x"].to_numpy(), observed=d[["y"]]),
        r"'y'.*\(12, 12\).*shape",
    ),
    "column in pm.Data": (
        lambda d: pm.Normal(
            "y", positive() * pm.Data("x", d["x"]), observed=pm.Data("v", d[["y"]])
        ),
        r"'y' is observed with shape \(12, 1\).*\(12, 12\)",
    ),
    "column of counts": (
        lambda d: pm.Poisson("k", positive() * d["z"].to_numpy(), observed=d[["k"]]),
        "'k'.*shape",
    ),
    "column mean": (
        lambda d: pm.Normal("y", positive() * d[["x"]].to_numpy(), observed=d["y"]),
        "'y', and their shapes",
    ),
    "short mean": (
        lambda d: pm.Normal("y", positive() * np.ones(7), observed=d["y"]),
        "'y'.*shape",
    ),
    "Simulator": (
        lambda d: pm.Simulator("y", lambda rng, a, size: a, positive(), observed=d["y"]),
        "'y' is random or improper",
    ),
    "ICAR": (
        lambda d: pm.ICAR("y", W=RING, sigma=positive(), observed=d["y"][:3]),
        "'y' is random or improper",
    ),
    "Flat": (lambda d: (positive(), pm.Flat("y", observed=d["y"])), "'y' is random or improper"),
    "HalfFlat": (lambda d: (positive(), pm.HalfFlat("u", observed=d["u"])), "'u' is random"),
    "DiracDelta": (lambda d: pm.DiracDelta("y", positive(), observed=d["y"]), "zero probability"),
    "PolyaGamma": (lambda d: pm.PolyaGamma("u", 1, positive(), observed=d["u"]), "polyagamma"),
    "Censored BetaBinomial": (
        lambda d: pm.Censored("k", pm.BetaBinomial.dist(positive(), 2, 9), 1, 4, observed=d["k"]),
        "density of 'k'.*logcdf",
    ),
    "Uniform": (lambda d: pm.Uniform("u", 0, positive(), observed=d["u"]), "support of 'u'"),
    "Pareto": (lambda d: pm.Pareto("z", 3, positive(), observed=d["z"]), "support of 'z'"),
    "DiscreteUniform": (
        lambda d: pm.DiscreteUniform("k", 0, 3 * positive(), observed=d["k"]),
        "support of 'k'",
    ),
}


@pytest.mark.parametrize("name", NO_FIT)
def test_a_refusal_names_its_cause(name):
    body, words = NO_FIT[name]
    for method in (tp.fit_ml, tp.fit_map):
        with pytest.raises(tp.TriptychError, match=words):
            method(custom(body), DATA)


def test_a_support_bounded_at_the_data_has_its_mode_there():
    model = custom(lambda d: pm.Uniform("u", 0, pm.Pareto("top", 1, 1.9), observed=d["u"]))
    fit = tp.fit_ml(model, DATA)
    assert (estimates(fit)["top"], codes(fit)) == (pytest.approx(DATA["u"].max()), {"boundary"})


def root_mean_square(values):
    return np.sqrt(np.mean(np.square(values)))


Y, CELLS = DATA["y"].to_numpy(), DATA[["x", "y", "z"]].to_numpy()
START = {"init_dist": pm.Normal.dist()}
NO_SCORES = {
    "AR": (
        lambda d: pm.AR("y", [0.5], positive(), observed=d["y"], **START),
        root_mean_square(Y[1:] - 0.5 * Y[:-1]),
        "'y' has one density for all rows",
    ),
    "GaussianRandomWalk": (
        lambda d: pm.GaussianRandomWalk("y", 0, positive(), observed=d["y"], **START),
        root_mean_square(np.diff(Y)),
        "'y' has one density for all rows",
    ),
    "MatrixNormal": (
        lambda d: pm.MatrixNormal(
            "y",
            np.zeros((len(d), 3)),
            rowcov=np.eye(len(d)),
            colcov=positive() * np.eye(3),
            observed=d[["x", "y", "z"]],
        ),
        np.mean(CELLS**2),
        "'y' has one density for all rows",
    ),
    "CAR": (
        lambda d: pm.CAR("y", np.zeros(3), RING, 0.5, positive(), observed=d[["x", "y", "z"]]),
        1 / np.mean(CELLS @ (2 * np.eye(3) - 0.5 * RING) * CELLS),
        "'y' lacks its normalising constant",
    ),
    "Interpolated": (
        lambda d: (
            pm.Interpolated("u", np.arange(3.0), np.array([0, 1.0, 0]), observed=d["u"]),
            pm.Normal("y", 0, positive(), observed=d["y"]),
        ),
        root_mean_square(Y),
        "row by row",
    ),
}


@pytest.mark.parametrize("name", NO_SCORES)
def test_a_model_may_fit_and_yet_not_score_rows(name):
    body, expected, words = NO_SCORES[name]
    fit = tp.fit_ml(custom(body), DATA)
    assert estimates(fit)["a"] == pytest.approx(expected)
    with pytest.raises(tp.ModelError, match=words):
        fit.log_predictive(DATA)


def test_a_density_without_a_sampler_scores_rows():
    def log_density(y, mean):
        return pm.logp(pm.Normal.dist(mean), y)

    model = custom(lambda d: pm.CustomDist("y", pm.Flat("m"), logp=log_density, observed=d["y"]))
    fit = tp.fit_ml(model, DATA)
    assert_allclose(fit.log_predictive(DATA[:2]), stats.norm.logpdf(Y[:2], Y.mean()))
    with pytest.raises(tp.ModelError, match="cannot simulate 'y'"):
        fit.predict(DATA[:2])


def test_a_distribution_of_whole_parameters_beside_another():
    def body(data):
        pm.HyperGeometric("k", 20, 8, 5, observed=data["k"])
        pm.Normal("y", pm.Flat("m"), observed=data["y"])

    fit, law = tp.fit_ml(custom(body), DATA), stats.hypergeom(20, 8, 5)
    expected = law.logpmf(DATA["k"]) + stats.norm.logpdf(Y, Y.mean())
    assert_allclose(fit.log_predictive(DATA), expected)
    assert_allclose(fit.predict(DATA[:1])["k"][["lower", "upper"]], [law.interval(0.95)])


def test_observed_correlations():
    def body(data):
        factors = np.array([[[1, 0], [r, np.sqrt(1 - r**2)]] for r in data["r"]])
        pm.LKJCorr("factor", n=2, eta=positive(), observed=factors)

    r = np.linspace(-0.8, 0.7, 12)
    fit = tp.fit_ml(custom(body, outcome="r"), {"r": r})
    best = optimize.minimize_scalar(lambda a: -stats.beta.logpdf(r, a, a, -1, 2).sum(), (1, 2)).x
    assert estimates(fit)["a"] == pytest.approx(best)
    law, mean = stats.beta(best, best, -1, 2), fit.predict({"r": [0.0]})["factor[1, 1]", "mean"]
    expected = law.expect(lambda r: np.sqrt(1 - r**2))
    assert abs(mean.item() - expected) < 5 * np.sqrt((1 - law.var() - expected**2) / 4000)


ANSWERS = """
import sys, warnings, pytensor
pytensor.config.floatX = sys.argv[1]
import numpy as np, pymc as pm, triptych as tp
from shared import line
from test_custom import custom, straight
warnings.simplefilter("ignore")
data, few = line().assign(k=lambda d: d.z // 1), {"seed": 1, "draws": 50, "chains": 2}
priors = {"x": tp.Prior("StudentT", nu=3.3, mu=0.1, sigma=0.7)}
priors["sigma"] = tp.Prior("Gamma", mu=1.1, sigma=0.3)
for fit in (
    tp.fit_ml(custom(straight), data),
    tp.fit_map(custom(straight), data),
    tp.fit_map(tp.Regression("y ~ x", priors=priors), data),
    tp.fit_map(tp.Regression("y ~ x", "student_t"), data),
    tp.fit_bayes(tp.Regression("k ~ x + (1 | g)", "poisson"), data, **few),
    tp.fit_ml(tp.Regression("z ~ x", "gamma"), data),
    tp.fit_bayes(tp.NormalNormal(0.1, 0.7, 1.3, "y"), data, seed=1),
):
    print(fit.summary().to_numpy().tolist(), fit.predict(data[:2]).to_numpy().tolist())
    print(fit.log_predictive(data[:2]).tolist())
    print(fit.simulate(data[:2], 2, seed=1).to_numpy().tolist())
for model in (custom(straight), tp.NormalNormal(0.1, 0.7, 1.3, "y")):  # what NUTS compiles
    # Compiled sums differ in their last digit, and the chain magnifies that ten thousand times.
    means = tp.fit_bayes(model, data, sampler="nuts", **few).summary()["estimate"]
    print(*(f"{x:.7g}" for x in means))
assert pytensor.config.floatX == sys.argv[1]
"""


@pytest.mark.slow
def test_float32_in_pytensor_changes_no_digit():
    """In fresh processes, since graphs are cached."""
    single, double = (
        subprocess.check_output([sys.executable, "-c", ANSWERS, kind], cwd=Path(__file__).parent)
        for kind in ("float32", "float64")
    )
    assert single.splitlines() == double.splitlines()
    assert len(single.splitlines()) == 23
