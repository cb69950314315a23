"""Evidence, leave-one-out, comparison and averaging."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from shared import FLAT, codes, dataset, line, normal

import triptych as tp
from triptych.inference.comparing.loo import stacking_weights


def known_noise(formula, sd=2.0):
    return tp.Regression(
        formula, priors={"Intercept": normal(0, sd), "coefficients": normal(0, sd), "sigma": 1}
    )


def marginal(data, columns, sd=2.0):
    """The covariance of y under `known_noise`."""
    x = np.column_stack([np.ones(len(data)), data[columns]])
    return np.eye(len(data)) + sd**2 * x @ x.T


def test_the_stated_error_covers_the_exact_evidence():
    model = tp.Regression(
        "am ~ wt", "bernoulli", priors={"Intercept": normal(0, 20), "wt": normal(0, 10)}
    )
    found = [
        tp.fit_bayes(model, dataset("datasets/mtcars"), seed=seed, draws=500).evidence()
        for seed in range(60)
    ]
    z = np.array([(f.log_evidence + 15.3643277) / f.error for f in found])  # by quadrature
    assert 0.7 < np.sqrt((z**2).mean()) < 1.35
    assert not found[0].diagnostics


def test_twenty_predictors():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 21))).add_prefix("x")
    fit = tp.fit_bayes(known_noise("x0 ~ ."), data, seed=1)
    exact = stats.multivariate_normal(cov=marginal(data, data.columns[1:])).logpdf(data["x0"])
    assert fit.evidence().log_evidence == pytest.approx(exact, abs=0.03)
    assert fit.evidence("laplace").log_evidence == pytest.approx(exact, abs=1e-4)
    with pytest.warns(tp.TriptychWarning, match="unreliable"):
        assert fit.evidence("prior").error == np.inf


def test_unknown_noise():
    data, sigma = line(5), np.linspace(0.01, 8, 2000)
    priors = {"Intercept": normal(0, 2), "x": normal(0, 2), "sigma": tp.Prior("Exponential", lam=1)}
    shared = marginal(data, ["x"]) - np.eye(5)
    heights = [
        stats.multivariate_normal(cov=shared + s**2 * np.eye(5)).pdf(data["y"]) * np.exp(-s)
        for s in sigma
    ]
    fit = tp.fit_bayes(tp.Regression("y ~ x", priors=priors), data, seed=1)
    for method in ("bridge", "laplace", "prior"):
        found = fit.evidence(method)
        assert found.log_evidence == pytest.approx(
            np.log(np.trapezoid(heights, sigma)), abs=4 * found.error
        )
        assert found.error < 0.1


def test_prior_sampling_suits_a_coin_and_not_a_surprise():
    coin = tp.fit_bayes(tp.BetaBinomial(1, 1, trials="n"), {"k": [2], "n": [10]}, seed=1).evidence(
        "prior"
    )
    assert coin.log_evidence == pytest.approx(-np.log(11), abs=4 * coin.error)
    surprise = tp.fit_bayes(tp.BetaBinomial(2, 20, trials="n"), {"k": [95], "n": [100]}, seed=1)
    assert codes(surprise.evidence("prior")) == {"unreliable"}
    bridge = surprise.evidence("bridge")
    assert bridge.log_evidence == pytest.approx(stats.betabinom.logpmf(95, 100, 2, 20), abs=0.01)


def test_improper_and_default_priors():
    flat, default = (
        tp.fit_bayes(tp.Regression("y ~ x", priors=p), line(), seed=1) for p in ({"x": FLAT}, {})
    )
    with pytest.raises(tp.ModelError, match="improper"):
        flat.evidence()
    assert codes(default.evidence()) == {"default_priors"}
    table = tp.compare({"flat": flat, "default": default})
    assert table["log_evidence"].isna().tolist() == [True, False]
    assert table["elpd_loo"].notna().all()


def test_compare_against_closed_forms_with_a_refit():
    data = line(25)
    data.loc[0, ["x", "y"]] = 14, 22  # so influential that PSIS must fail
    columns = {"x": ["x"], "xz": ["x", "z"]}
    fits = {
        name: tp.fit_bayes(known_noise("y ~ " + "+".join(c)), data, seed=1)
        for name, c in columns.items()
    }
    table = tp.compare(fits, prior={"x": 1, "xz": 3})
    evidences, left_out = [], []
    for own in columns.values():
        precision = np.linalg.inv(marginal(data, own))
        evidences.append(stats.multivariate_normal(cov=marginal(data, own)).logpdf(data["y"]))
        left_out.append(
            stats.norm.logpdf(
                precision @ data["y"] / np.diag(precision), 0, np.diag(precision) ** -0.5
            )
        )
    assert_allclose(table["probability"], special.softmax(evidences + np.log([1, 3])), atol=0.005)
    assert_allclose(table["bayes_factor"], np.exp(evidences - np.max(evidences)), rtol=0.02)
    assert_allclose(table["elpd_loo"], np.sum(left_out, axis=1), atol=0.4)
    assert (table["refits"] >= 1).all()


def test_loo_is_arviz():
    fit = tp.fit_bayes(
        tp.Regression("low ~ age + smoke", "bernoulli"), dataset("MASS/birthwt"), seed=1
    )
    mine, theirs = tp.compare({"a": fit}).loc["a"], az.loo(fit.idata, reff=1.0)
    assert_allclose(mine[["elpd_loo", "p_loo"]], [theirs.elpd, theirs.p])


def test_information_criteria_and_the_jacobian():
    data = dataset("datasets/trees")
    models = {
        "y": tp.Regression("Volume ~ Girth"),
        "log": tp.Regression("log(Volume) ~ Girth"),
        "lognormal": tp.Regression("Volume ~ Girth", "lognormal"),
        "log10": tp.Regression("log10(Volume) ~ Girth"),
    }
    table = tp.compare({name: tp.fit(model, data, seed=1) for name, model in models.items()})
    peer = smf.ols("Volume ~ Girth", data).fit()
    assert_allclose(
        table.loc["y", ["aic", "bic"]], [peer.aic + 2, peer.bic + np.log(31)]
    )  # sigma counts too
    assert_allclose(table["aic"][1:], table.at["lognormal", "aic"])
    assert_allclose(table["elpd_loo"][1:], table.at["lognormal", "elpd_loo"], atol=0.2)
    assert table.at["log", "log_evidence"] == pytest.approx(
        table.at["log10", "log_evidence"], abs=0.01
    )


def test_what_cannot_be_compared_is_refused():
    data = line().assign(hit=lambda d: 1 * (d["y"] > 1))
    data.loc[[0, 1], "hit"] = 1
    holed = data.assign(x=data["x"].mask(data.index == 0), z=data["z"].mask(data.index == 1))

    def pair(first, second, one=data, other=data, families=("gaussian", "gaussian")):
        return {
            "a": tp.fit_ml(tp.Regression(first, families[0]), one),
            "b": tp.fit_ml(tp.Regression(second, families[1]), other),
        }

    for fits, words in [
        (pair("y ~ x", "y ~ 1", holed, holed), "same rows"),
        (pair("hit ~ x", "hit ~ z", holed, holed, ("bernoulli",) * 2), "same rows"),
        (pair("y ~ x", "z ~ x"), "same rows"),
        (pair("y ~ x", "y ~ x", other=data.assign(y=data["y"] + 1)), "same rows"),
        (pair("z ~ x", "I((z - 2)^2) ~ x"), "Jacobian"),
        (pair("hit ~ x", "hit ~ x", families=("gaussian", "bernoulli")), "no common unit"),
        ({"a": tp.fit_map(tp.Regression("y ~ x"), data)}, "MAP"),
        ([1], "by name"),
    ]:
        with pytest.raises(tp.TriptychError, match=words):
            tp.compare(fits)


def test_rows_in_another_order_are_lined_up():
    data = line()
    fits = {
        name: tp.fit_bayes(tp.Regression("y ~ x"), rows, seed=1)
        for name, rows in (("a", data), ("b", data[::-1].reset_index()))
    }
    assert tp.compare(fits)["diff_se"].max() < 0.1


def test_conjugate_fits_need_data_for_loo_alone():
    data = pd.DataFrame({"y": [3, 1, 4, 1, 5, 2]})
    fits = {
        "exact": tp.fit_bayes(tp.GammaPoisson(2, 1), data[:2]).update(data[2:]),
        "fitted": tp.fit_bayes(tp.Regression("y ~ 1", "poisson"), data, seed=1),
    }
    assert tp.compare(fits)[["probability", "elpd_loo"]].notna().all().tolist() == [True, False]
    assert tp.compare(fits, data=data)["stacking_weight"].sum() == pytest.approx(1)
    with pytest.raises(tp.DataError, match="not the rows"):
        tp.compare(fits, data=data + 1)


def test_stacking_finds_the_optimum_however_low_the_scores():
    rng = np.random.default_rng(0)
    scores = stats.norm.logpdf(rng.normal(0, 2, (500, 1)), [-1.5, 1.0, 40], 1.5)
    best = optimize.minimize_scalar(
        lambda w: -np.log(np.exp(scores[:, :2]) @ [w, 1 - w]).sum(),
        bounds=(0, 1),
        options={"xatol": 1e-9},
    ).x
    for shift in (0, -600, -300_000):
        assert_allclose(
            stacking_weights(scores + shift, np.ones(500)), [best, 1 - best, 0], atol=1e-6
        )
    assert_allclose(stacking_weights(scores[:, [0, 0]], np.ones(500)), 0.5, atol=1e-3)


def test_an_average_is_a_true_mixture():
    data = {"y": [0.0, 1.0]}
    fits = {
        "low": tp.fit_bayes(tp.NormalNormal(-6, 0.3, 1), data),
        "high": tp.fit_bayes(tp.NormalNormal(7, 0.3, 1), data),
    }
    mixed = tp.average(fits, weights="evidence")
    weights = special.softmax([fit.evidence().log_evidence for fit in fits.values()])
    assert_allclose(mixed.weights, weights)
    mixed = tp.average(fits, weights={"low": 1, "high": 3})
    laws = [stats.norm(f.posterior.mean(), np.hypot(f.posterior.std(), 1)) for f in fits.values()]

    def cdf(x):
        return 0.25 * laws[0].cdf(x) + 0.75 * laws[1].cdf(x)

    predicted = mixed.predict().iloc[0]
    assert_allclose(cdf(predicted[["lower", "upper"]]), [0.025, 0.975], atol=1e-6)
    assert predicted["mean"] == pytest.approx(0.25 * laws[0].mean() + 0.75 * laws[1].mean())
    assert predicted["mean_lower"] == pytest.approx(fits["low"].posterior.ppf(0.1), abs=0.01)
    assert mixed.log_predictive([0.3]).item() == pytest.approx(
        np.log(0.25 * laws[0].pdf(0.3) + 0.75 * laws[1].pdf(0.3))
    )
    assert stats.kstest(mixed.simulate(draws=3000, seed=1).iloc[0], cdf).pvalue > 1e-3


def test_averages_of_regressions():
    data = line().assign(k=lambda d: np.digitize(d["y"], [0, 2]))
    fits = {
        family: tp.fit_bayes(tp.Regression("k ~ x + g", family), data, seed=1)
        for family in ("ordinal", "categorical")
    }
    mixed, new = tp.average(fits), line(3, seed=1).assign(g=["a", "b", "new"])
    assert_allclose(
        mixed.predict(new), sum(w * fits[name].predict(new) for name, w in mixed.weights.items())
    )
    assert mixed.simulate(new, 5, seed=1).isna().all(axis=1).tolist() == [False, False, True]
    scales = {f: tp.fit_bayes(tp.Regression(f), data, seed=1) for f in ("z ~ x", "log(z) ~ x")}
    with pytest.raises(tp.ModelError, match="lognormal"):
        tp.average(scales)


def test_means_of_different_things_are_not_averaged():
    data = line().assign(y=lambda d: np.where(d["y"] > 1, "yes", "no"))
    transposed = tp.fit_bayes(
        tp.Regression("y ~ z", "bernoulli"),
        data.assign(y=pd.Categorical(data["y"], ["yes", "no"])),
        seed=1,
    )
    stated = tp.fit_bayes(
        tp.Regression("C(y, levels=['yes', 'no']) ~ z", "bernoulli"), data, seed=1
    )
    assert stated.summary().equals(transposed.summary())
    for family, words in (("bernoulli", "success"), ("categorical", "different things")):
        with pytest.raises(tp.ModelError, match=words):
            tp.average(
                {"a": transposed, "b": tp.fit_bayes(tp.Regression("y ~ z", family), data, seed=1)}
            )


def test_loo_of_a_hopeless_model_is_a_number_with_a_warning():
    data = line(70).assign(y=np.random.default_rng(0).poisson(3, 70) * 10**7)
    fits = {
        f: tp.fit_bayes(tp.Regression(f, "poisson"), data, seed=1, draws=200)
        for f in ("y ~ x", "y ~ 1")
    }
    with pytest.warns(tp.TriptychWarning, match="unreliable: .* too influential for PSIS"):
        table = tp.compare(fits)
    assert np.isfinite(table[["elpd_loo", "stacking_weight"]]).all(axis=None)
