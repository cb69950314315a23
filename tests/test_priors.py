"""Stated priors, default priors, and priors as penalties."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pymc import logp
from pymc.distributions import continuous
from scipy import stats
from shared import FLAT, assert_posterior, codes, dataset, estimates, line, normal
from sklearn import linear_model

import triptych as tp

ARGUMENTS = {
    "AsymmetricLaplace": {"kappa": 2, "mu": 0, "b": 1},
    "Beta": {"alpha": 2, "beta": 3},
    "Cauchy": {"alpha": 0, "beta": 1},
    "ChiSquared": {"nu": 3},
    "ExGaussian": {"mu": 0, "sigma": 1, "nu": 1},
    "Exponential": {"lam": 2},
    "Gamma": {"alpha": 2, "beta": 1},
    "Gumbel": {"mu": 0, "beta": 1},
    "HalfCauchy": {"beta": 1},
    "HalfStudentT": {"nu": 3, "sigma": 1},
    "Interpolated": {"x_points": [-1, 0, 2], "pdf_points": [0.5, 1, 0.1]},
    "InverseGamma": {"alpha": 3, "beta": 1},
    "Kumaraswamy": {"a": 2, "b": 3},
    "Laplace": {"mu": 0, "b": 1},
    "Pareto": {"alpha": 2, "m": 0.1},
    "Rice": {"nu": 1, "sigma": 1},
    "SkewNormal": {"mu": 0, "sigma": 1, "alpha": 2},
    "SkewStudentT": {"a": 3, "b": 2, "mu": 0, "sigma": 1},
    "StudentT": {"nu": 3, "mu": 0, "sigma": 1},
    "Triangular": {"lower": -1, "c": 0, "upper": 2},
    "TruncatedNormal": {"mu": 0, "sigma": 1, "lower": -0.5},
    "Uniform": {"lower": -1, "upper": 2},
    "Wald": {"mu": 1, "lam": 1},
    "Weibull": {"alpha": 2, "beta": 1},
}


@pytest.mark.parametrize("name", sorted(set(continuous.__all__) - {"PolyaGamma"}))
def test_any_continuous_prior_against_quadrature(name):
    prior = tp.Prior(name, **ARGUMENTS.get(name, {}))
    fits = tp.fit(
        tp.Regression("y ~ 1", priors={"Intercept": prior, "sigma": 0.4}), {"y": [0.4, 0.8]}, seed=1
    )
    grid = np.linspace(-2, 3, 50_001) + 1e-7
    arguments = {key: np.array(value, float) for key, value in prior.arguments.items()}

    log_prior = logp(getattr(continuous, name).dist(**arguments), grid).eval(mode="FAST_COMPILE")
    density = np.nan_to_num(np.exp(log_prior - (grid - 0.6) ** 2 / 0.16))
    density /= density.sum()
    mean = density @ grid
    assert estimates(fits.map)["Intercept"] == pytest.approx(grid[density.argmax()], abs=2e-4)
    assert_posterior(fits.bayes, "Intercept", mean, np.sqrt(density @ (grid - mean) ** 2))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tp.Prior("Nromal"), "Did you mean 'Normal'"),
        (lambda: tp.Prior("Poisson", mu=1), "no continuous prior"),
        (lambda: tp.Prior("Normal", sigma=-1), "sigma > 0"),
        (lambda: tp.Prior("Normal", sd=1), "sd"),
        (lambda: tp.Prior("Normal", sigma="1"), "one number"),
        (lambda: tp.Prior("Gamma", alpha=1), "Gamma"),
        (lambda: tp.Prior("Uniform", lower=2, upper=1), "not a distribution"),
        (lambda: tp.Regression("y ~ x", priors={"x": "Normal"}), "tp.Prior"),
        (
            lambda: tp.fit_map(tp.Regression("y ~ x", priors={"sgima": 1}), line()),
            "'sigma'.*'Intercept'",
        ),
        (
            lambda: tp.fit_map(tp.Regression("y ~ x", priors={"sigma": normal()}), line()),
            "reaches outside",
        ),
        (
            lambda: tp.fit_map(tp.Regression("y ~ x", priors={"sigma": -1}), line()),
            "cannot be fixed",
        ),
    ],
)
def test_bad_priors_are_named(make, words):
    with pytest.raises(tp.ModelError, match=words):
        make()


def test_the_most_specific_key_wins():
    priors = {
        "coefficients": normal(0, 1),
        "g": normal(0, 2),
        "g[T.c]": normal(0, 3),
        "I(x^2)": 0.5,
    }
    found = tp.fit_map(tp.Regression("y ~ x + g + I(x**2)", priors=priors), line()).priors
    assert [found[key] for key in ("x", "g[T.b]", "g[T.c]", "I(x ** 2)")] == [
        normal(0, s) for s in (1, 2, 3)
    ] + [0.5]


@pytest.mark.parametrize("formula", ["y ~ x * z + g", "y ~ x + I(x**2) + g:z + g", "y ~ 0 + g + x"])
@given(scale=st.floats(1e-4, 1e4), shift=st.floats(-2000, 2000))
def test_units_and_origins_change_no_prediction(formula, scale, shift):
    data, model = line(15), tp.Regression(formula)
    moved = data.assign(
        x=(data["x"] + shift) * scale,
        z=data["z"] / scale - shift / scale,
        y=(data["y"] - shift) * scale,
    )
    before, after = (tp.fit_map(model, d).predict(d)["mean"] for d in (data, moved))
    assert_allclose(after / scale + shift, before, atol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "ordinal", "categorical", "negativebinomial"])
def test_the_priors_rebuild_the_model(family):
    data = line().assign(y=np.resize([0, 1, 2, 2, 5], 60))
    first = tp.fit_map(tp.Regression("y ~ x * z", family), data)
    again = tp.fit_map(tp.Regression("y ~ x * z", family, priors=first.priors), data)
    assert again.priors == first.priors
    assert_allclose(again.summary(), first.summary(), rtol=1e-7)


@pytest.mark.parametrize("intercept", [{"Intercept": FLAT}, {}])
def test_tight_slopes_do_not_shrink_the_intercept(intercept):
    data = pd.DataFrame({"y": [1] * 7 + [0] * 3, "x": np.arange(10) + 100})
    fit = tp.fit_map(
        tp.Regression("y ~ x", "bernoulli", priors={"x": normal(0, 1e-8)} | intercept), data
    )
    assert estimates(fit)["Intercept"] == pytest.approx(
        np.log(7 / 3), abs=1e-7 if intercept else 0.01
    )


def wide_data(rows, columns, family="gaussian"):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    eta = x[:, :3] @ [0.8, -0.5, 0.3]
    y = {
        "gaussian": eta + rng.normal(size=rows),
        "bernoulli": eta > rng.logistic(size=rows),
        "poisson": rng.poisson(np.exp(eta)),
    }
    return x, y[family], pd.DataFrame(x).add_prefix("x").assign(y=y[family])


def penalised(prior, family="gaussian"):
    noise = {"sigma": 1.5} if family == "gaussian" else {}
    return tp.Regression("y ~ .", family, priors={"Intercept": FLAT, "coefficients": prior} | noise)


@pytest.mark.parametrize("shape", [(50, 8), (20, 60)])
def test_ridge_and_lasso(shape):
    x, y, data = wide_data(*shape)
    ridge = linear_model.Ridge(alpha=(1.5 / 0.4) ** 2).fit(x, y)
    assert_allclose(
        estimates(tp.fit_map(penalised(normal(0, 0.4)), data))[:-1],
        np.r_[ridge.intercept_, ridge.coef_],
        rtol=1e-8,
    )
    lasso = linear_model.Lasso(alpha=1.5**2 / (0.4 * len(y)), tol=1e-14, max_iter=10**6).fit(x, y)
    fit = tp.fit_map(penalised(tp.Prior("Laplace", mu=0, b=0.4)), data)
    slopes = fit.summary()[1:-1]
    assert_allclose(slopes["estimate"], lasso.coef_, rtol=1e-7)
    assert (slopes["sd"].isna() == (lasso.coef_ == 0)).all()
    assert (lasso.coef_ == 0).any()
    assert not fit.diagnostics


@pytest.mark.parametrize("shape", [(120, 6), (25, 40)])
def test_logistic_and_poisson_penalties(shape):
    x, y, data = wide_data(*shape, "bernoulli")
    peer = linear_model.LogisticRegression(C=0.5**2, solver="newton-cholesky", tol=1e-12).fit(x, y)
    assert_allclose(
        estimates(tp.fit_map(penalised(normal(0, 0.5), "bernoulli"), data))[1:],
        peer.coef_[0],
        rtol=1e-6,
    )
    peer = linear_model.LogisticRegression(
        C=0.4, l1_ratio=1, solver="saga", tol=1e-11, max_iter=10**6, random_state=0
    ).fit(x, y)
    mine = estimates(tp.fit_map(penalised(tp.Prior("Laplace", mu=0, b=0.4), "bernoulli"), data))[1:]
    assert_allclose(mine, peer.coef_[0], rtol=1e-5)
    x, y, data = wide_data(*shape, "poisson")
    peer = linear_model.PoissonRegressor(
        alpha=1 / (len(y) * 0.25), solver="newton-cholesky", tol=1e-12
    ).fit(x, y)
    assert_allclose(
        estimates(tp.fit_map(penalised(normal(0, 0.5), "poisson"), data))[1:], peer.coef_, rtol=1e-6
    )
    theta = estimates(
        tp.fit_map(penalised(tp.Prior("Laplace", mu=0, b=0.2), "poisson"), data)
    ).to_numpy()
    score, active = (
        x.T @ (y - np.exp(theta[0] + x @ theta[1:])),
        theta[1:] != 0,
    )  # the KKT conditions
    assert_allclose(score[active], 5 * np.sign(theta[1:][active]), rtol=1e-7)
    assert (np.abs(score[~active]) <= 5).all()


def test_the_path_is_the_lasso_path_and_ends_at_ml():
    x, y, data = wide_data(60, 10)
    scales = np.geomspace(0.01, 30, 20)
    path = tp.regularisation_path(
        penalised(tp.Prior("Laplace", mu=0, b=1)), data, [np.inf, *scales]
    )
    expected = linear_model.lasso_path(
        x - x.mean(axis=0), y - y.mean(), alphas=1.5**2 / (scales * 60), tol=1e-14, max_iter=10**6
    )[1]
    assert_allclose(path.iloc[1:, 1:-1], expected.T, rtol=1e-6)
    assert_allclose(path.iloc[0, 1:-1], linear_model.LinearRegression().fit(x, y).coef_)


def test_a_path_of_default_priors_passes_through_map():
    model, data = tp.Regression("am ~ wt + hp", "bernoulli"), dataset("datasets/mtcars")
    assert_allclose(
        tp.regularisation_path(model, data, [0.01, 1]).loc[1],
        estimates(tp.fit_map(model, data)),
        rtol=1e-6,
    )
    with pytest.raises(tp.ModelError, match="positive"):
        tp.regularisation_path(model, data, [0, 1])


def test_the_horseshoe_has_no_map():
    model, data = penalised(tp.Prior("Horseshoe")), wide_data(30, 5)[2]
    with pytest.raises(tp.NoEstimateError, match="infinite at zero"):
        tp.fit_map(model, data)
    assert_allclose(tp.fit_ml(model, data).predict(), tp.fit_ml(penalised(FLAT), data).predict())


@pytest.mark.slow
def test_the_horseshoe_against_importance_sampling():
    rng = np.random.default_rng(0)
    prior = tp.Prior("Horseshoe", tau=0.3, slab_scale=2, slab_df=4)
    data = pd.DataFrame({"a": rng.normal(5, 1, 12), "b": rng.normal(size=12)})
    data["y"] = 0.9 * (data["a"] - 5) + rng.normal(size=12)
    model = tp.Regression(
        "y ~ a + b", priors={"Intercept": normal(0, 4), "coefficients": prior, "sigma": 1}
    )
    fit, count = tp.fit_bayes(model, data, seed=1), 2_000_000
    local = np.abs(0.3 * rng.standard_cauchy((count, 1)) * rng.standard_cauchy((count, 2)))
    slab = stats.invgamma.rvs(2, scale=8, size=(count, 1), random_state=rng)
    slopes = rng.normal(size=(count, 2)) * np.sqrt(slab * local**2 / (slab + local**2))
    residuals = data["y"].to_numpy() - slopes @ data[["a", "b"]].to_numpy().T
    weights = stats.multivariate_normal(cov=np.eye(12) + 16).pdf(residuals)
    for name, draws in zip("ab", slopes.T, strict=True):
        mean = np.average(draws, weights=weights)
        assert_posterior(fit, name, mean, np.sqrt(np.average((draws - mean) ** 2, weights=weights)))
    found = fit.evidence()
    assert found.log_evidence == pytest.approx(np.log(weights.mean()), abs=4 * found.error + 0.01)


@pytest.mark.slow
def test_the_horseshoe_finds_a_few_slopes_among_many():
    fit = tp.fit_bayes(
        tp.Regression("y ~ .", priors={"coefficients": tp.Prior("Horseshoe")}),
        wide_data(80, 100)[2],
        seed=1,
    )
    slopes = estimates(fit).filter(like="x")
    assert slopes["x0"] > 0.4
    assert slopes[3:].abs().median() < 0.02
    assert not codes(fit)  # nor that the slopes which left the prior's spike are uninformed


def test_prior_predictive_moments():
    model = tp.Regression(
        "y ~ x", priors={"Intercept": normal(3, 2), "x": normal(1, 0.5), "sigma": 1}
    )
    draws = tp.prior_predictive(model, {"x": [0, 4.0], "y": [0, 0.1]}, draws=20_000, seed=1)
    assert_allclose(draws.mean(axis=1), [3, 7], atol=0.1)
    assert_allclose(np.cov(draws), [[5, 4], [4, 9]], rtol=0.06)
    with pytest.raises(tp.ModelError, match="improper"):
        tp.prior_predictive(tp.Regression("y ~ x", priors={"x": FLAT}), line())


def test_contraction_and_wide_posterior():
    data = line(20)
    fit = tp.fit_bayes(
        tp.Regression(
            "y ~ 0 + x + z", priors={"x": normal(0, 5), "z": normal(0, 0.02), "sigma": 1}
        ),
        data,
        seed=1,
    )
    x = data[["x", "z"]].to_numpy()
    sd = np.sqrt(np.diag(np.linalg.inv(x.T @ x + np.diag([1 / 25, 1 / 0.02**2]))))
    assert_allclose(fit.summary()["contraction"][:2], 1 - sd / [5, 0.02], atol=0.05)
    [finding] = fit.diagnostics
    assert (finding.code, "'z'" in finding.message, "'x'" in finding.message) == (
        "wide_posterior",
        True,
        False,
    )
    flat = tp.fit_bayes(tp.Regression("y ~ x", priors={"x": FLAT}), data, seed=1)
    assert np.isnan(flat.summary().at["x", "contraction"])


def test_sensitivity_tells_conflict_from_weak_data():
    data = line().assign(faint=lambda d: (d["z"] - d["z"].mean()) * 1e-4)
    model = tp.Regression(
        "y ~ x + faint", priors={"x": normal(0, 0.15), "faint": normal(), "sigma": 1}
    )
    with pytest.warns(tp.TriptychWarning, match="prior_"):
        table = tp.fit_bayes(model, data, seed=1).sensitivity()
    assert table.at["x", "diagnosis"] == "prior_conflict"
    alone = tp.Regression("y ~ faint", priors={"faint": normal(), "sigma": 2})
    assert tp.fit_bayes(alone, data, seed=1).sensitivity()["diagnosis"].tolist() == [
        "",
        "prior_driven",
        "",
    ]
