"""Answers made of draws are not noise."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats
from shared import codes, dataset, line, normal

import triptych as tp
from triptych.inference.predicting.moments import heavy_tailed


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (tp.BetaBinomial(1, 1, outcome="k", trials="n"), "p"),
        (tp.Regression("k ~ 1", "binomial", trials="n"), "Intercept"),
    ],
)
def test_separate_fits_share_no_random_numbers(model, name):
    fits = [tp.fit_bayes(model, {"k": [k], "n": [20_000]}, seed=1) for k in (600, 640, 600)]
    for a, b, again in (
        [fit.idata.posterior[name].to_numpy().ravel() for fit in fits],
        [fit.simulate({"n": [20_000]}, 4000, seed=1).to_numpy().ravel() for fit in fits],
    ):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.08
        assert np.array_equal(a, again)


def test_fits_that_differ_only_in_a_predictor_or_a_prior_share_none_either():
    data = line()
    fits = [
        tp.fit_bayes(tp.Regression("y ~ x"), data, seed=1),
        tp.fit_bayes(tp.Regression("y ~ x"), data.assign(x=data["x"] + 1e-3 * data["z"]), seed=1),
        tp.fit_bayes(tp.Regression("y ~ x", priors={"x": normal(0, 9)}), data, seed=1),
    ]
    correlations = np.corrcoef([fit.idata.posterior["x"].to_numpy().ravel() for fit in fits])
    assert np.abs(correlations - np.eye(3)).max() < 0.08


CHEM = tp.Regression(
    "y ~ 1", priors={"Intercept": normal(0, 50), "sigma": tp.Prior("Exponential", lam=0.1)}
)


def log_evidence(y):
    """Of `CHEM`: the mean in closed form, and sigma by the trapezoid rule."""
    sigma, n = np.geomspace(0.01, 300, 4000), len(y)
    heights = (
        -(n - 1) * np.log(2 * np.pi * sigma**2) / 2
        - np.log(n) / 2
        - n * y.var() / (2 * sigma**2)
        + stats.norm.logpdf(y.mean(), 0, np.sqrt(50**2 + sigma**2 / n))
        + stats.expon.logpdf(sigma, scale=10)
    )
    return heights.max() + np.log(integrate.trapezoid(np.exp(heights - heights.max()), sigma))


@pytest.fixture(scope="module")
def copper():
    return dataset("MASS/chem").iloc[:, -1].to_numpy()


def test_loo_of_an_outlier(copper):
    exact = sum(log_evidence(copper) - log_evidence(np.delete(copper, i)) for i in range(24))
    table = tp.compare({"only": tp.fit_bayes(CHEM, {"y": copper}, seed=1)})
    assert table["elpd_loo"].item() == pytest.approx(exact, abs=0.3)


def test_log_predictive_of_an_outlier(copper):
    usual, new = copper[copper < 20], np.array([3.0, 6.5, copper.max(), -100])
    exact = [log_evidence(np.append(usual, y)) - log_evidence(usual) for y in new]
    fits = tp.fit(CHEM, {"y": usual}, seed=1)
    both = tp.average({"a": fits.bayes, "b": fits.bayes}, {"a": 1, "b": 2})
    for scores in (
        fits.bayes.log_predictive({"y": new}),
        fits.log_predictive({"y": new})["bayes"],
        both.log_predictive({"y": new}),
    ):
        assert scores.to_numpy() == pytest.approx(exact, abs=0.3)


def test_cross_validation_of_an_outlier(copper):
    exact = sum(log_evidence(copper) - log_evidence(np.delete(copper, i)) for i in range(24))
    table = tp.cross_validate(CHEM, {"y": copper}, folds=24, seed=1)
    assert table.at["bayes", "elpd"] == pytest.approx(exact, abs=0.3)


def test_too_many_outliers_to_refit_are_a_finding(copper, monkeypatch):
    monkeypatch.setattr("triptych.inference.comparing.scores.MOST_REFITS", 1)
    fit = tp.fit_bayes(CHEM, {"y": copper[copper < 20]}, seed=1)
    with pytest.warns(tp.TriptychWarning, match="unreliable: 2 rows"):
        fit.log_predictive({"y": [30, 40, 50, 3]})


@pytest.mark.parametrize("family", ["lognormal", "weibull"])
def test_a_mean_too_heavy_tailed_to_average_is_a_median(family):
    t = np.random.default_rng(3).weibull(1.2, 200) * 1000
    data = pd.DataFrame({"t": np.minimum(t, 120), "e": 1 * (t < 120), "arm": ["a", "b"] * 100})
    model, rows = tp.Regression("t ~ arm", family, event="e"), []
    for seed in range(3):
        fit = tp.fit_bayes(model, data, seed=seed)
        with pytest.warns(tp.TriptychWarning, match="undefined_moment"):
            rows.append(fit.predict(data[:1]).iloc[0])
    rows = pd.DataFrame(rows)
    assert rows["mean"].max() < 1.3 * rows["mean"].min()
    assert (rows["mean"] < rows["mean_upper"]).all()
    with pytest.warns(tp.TriptychWarning, match="undefined_moment"):
        effect = fit.effects("arm").iloc[0]
    assert effect["lower"] < effect["estimate"] < effect["upper"]
    assert np.isnan(effect["sd"])


def test_a_heavy_tailed_parameter_is_summarised_by_its_median(tmp_path):
    priors = {"alpha": tp.Prior("LogNormal", mu=6, sigma=4)}
    model = tp.Regression("y ~ 1", "negativebinomial", priors=priors)
    fit = tp.fit_bayes(model, {"y": [2, 3, 2, 1, 3, 2]}, seed=1)
    assert "undefined_moment" in codes(fit)
    row = fit.summary().loc["alpha"]
    assert row["estimate"] == pytest.approx(fit.idata.posterior["alpha"].median())
    assert np.isnan(row["sd"])
    fit.save(tmp_path / "fit")
    assert tp.load(tmp_path / "fit").summary().equals(fit.summary())


def test_a_new_groups_mean_does_not_jump_with_the_seed():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(6).repeat(12)})
    data["y"] = rng.poisson(np.exp(rng.normal(2, 0.9, 6))[data["g"]])
    model = tp.Regression("y ~ 1 + (1 | g)", "poisson")
    fits = [tp.fit_bayes(model, data, seed=seed, draws=500) for seed in range(3)]
    means = [fit.predict({"g": [99]})["mean"].item() for fit in fits]
    draws = fits[0].idata.posterior
    expected = np.exp(draws["Intercept"] + draws["sd(Intercept | g)"] ** 2 / 2).median()
    assert means == pytest.approx([float(expected)] * 3, rel=0.1)


def test_a_probability_is_always_averaged():
    fit = tp.fit_bayes(tp.Regression("y ~ x", "bernoulli"), {"y": [0, 0, 1, 1], "x": range(4)}, 1)
    draws = fit.idata.posterior
    chances = special.expit(draws["Intercept"] - 6 * draws["x"])
    assert fit.predict({"x": [-6]})["mean"].item() == pytest.approx(chances.mean())


@pytest.mark.parametrize(
    ("law", "heavy"),
    [
        (stats.norm(), False),
        (stats.t(4), False),
        (stats.lognorm(1.1), False),
        (stats.gamma(0.2), False),
        (stats.lognorm(2.6), True),
        (stats.pareto(1), True),
    ],
)
def test_which_draws_are_too_heavy_tailed(law, heavy):
    assert (heavy_tailed(law.rvs((200, 4000), random_state=0)) == heavy).mean() > 0.98


def test_other_weights_are_other_data():
    data = line().assign(w=np.arange(60) % 3 + 1, v=np.arange(60)[::-1] % 3 + 1, same=lambda d: d.w)
    fits = {w: tp.fit_ml(tp.Regression("y ~ x", weights=w), data) for w in ("w", "v", "same")}
    with pytest.raises(tp.DataError, match="same rows"):
        tp.compare({name: fits[name] for name in ("w", "v")})
    assert tp.compare({name: fits[name] for name in ("w", "same")})["aic"].nunique() == 1


def test_arviz_leaves_out_one_observation_of_a_weighted_row():
    data = line().assign(w=np.arange(60) % 5 + 1)
    fit = tp.fit_bayes(tp.Regression("y ~ x", weights="w"), data, seed=1)
    ours = tp.compare({"only": fit})["elpd_loo"].item()
    assert az.loo(fit.idata).elpd == pytest.approx(ours, abs=0.05)
