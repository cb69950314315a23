"""ML and MAP against R, NIST and statsmodels, and where they do not exist."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from shared import FLAT, codes, dataset, estimates, line, normal

import triptych as tp


def test_longley_matches_nist():
    model = tp.Regression("TOTEMP ~ GNPDEFL + GNP + UNEMP + ARMED + POP + YEAR")
    table = tp.fit_ml(model, sm.datasets.longley.load_pandas().data).summary()
    certified = {
        "Intercept": -3482258.63459582,
        "GNPDEFL": 15.0618722713733,
        "YEAR": 1829.15146461355,
    }
    assert_allclose(table.loc[list(certified), "estimate"], list(certified.values()), rtol=1e-9)
    assert_allclose(table.at["YEAR", "sd"], 455.478499142212, rtol=1e-9)


def test_wampler_polynomial_is_recovered():
    x = np.arange(21.0)  # NIST's Wampler1: every coefficient is one
    data = pd.DataFrame({"x": x, "y": sum(x**k for k in range(6))})
    fit = tp.fit_ml(tp.Regression("y ~ poly(x, 5, raw=True)"), data)
    assert_allclose(estimates(fit)[:6], 1, rtol=1e-7)


def test_gaussian_intervals_are_exact_t():
    data = dataset("datasets/mtcars")
    fit, ols = (
        tp.fit_ml(tp.Regression("mpg ~ wt * hp + C(cyl)"), data),
        smf.ols("mpg ~ wt * hp + C(cyl)", data).fit(),
    )
    table = fit.summary(0.9).loc[ols.params.index]
    assert_allclose(
        table, np.column_stack([ols.params, ols.bse, ols.conf_int(0.1), ols.pvalues]), rtol=1e-8
    )
    assert_allclose(estimates(fit)["sigma"], np.sqrt(ols.ssr / 32))
    assert_allclose(fit.log_likelihood, ols.llf)
    frame, mine = ols.get_prediction(data).summary_frame(), fit.predict(data)
    assert_allclose(mine.iloc[:, :3], frame[["mean", "mean_ci_lower", "mean_ci_upper"]], rtol=1e-7)
    assert_allclose(mine["upper"], stats.norm.ppf(0.975, frame["mean"], np.sqrt(ols.ssr / 32)))


def test_logistic_on_dollars():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(
        {"dollars": rng.lognormal(12, 0.5, 400), "year": rng.integers(1990, 2020, 400)}
    )
    data["y"] = rng.random(400) < special.expit(data["dollars"] / 1e5 - 2)
    fit = tp.fit_ml(tp.Regression("y ~ dollars + year", "bernoulli"), data)
    peer = smf.logit("y ~ dollars + year", data.astype(float)).fit(disp=0, tol=1e-14)
    assert_allclose(
        fit.summary()[["estimate", "sd"]], np.column_stack([peer.params, peer.bse]), rtol=1e-8
    )
    assert not fit.diagnostics


def test_many_rows_match_statsmodels():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(50, 9, 200_000), "rare": np.arange(200_000) < 12})
    data["y"] = rng.poisson(np.exp(data["x"] / 50 - 1))
    peer = smf.poisson("y ~ x + rare", data.astype(float)).fit(disp=0, tol=1e-13)
    table = tp.fit_ml(tp.Regression("y ~ x + rare", "poisson"), data).summary()
    assert_allclose(table[["estimate", "sd"]], np.column_stack([peer.params, peer.bse]), rtol=1e-6)


@pytest.mark.parametrize("method", [tp.fit_ml, tp.fit_map])
def test_the_search_goes_through_find_map(method, monkeypatch):
    found, original = [], pm.find_MAP
    monkeypatch.setattr(
        pm, "find_MAP", lambda **options: found.append(original(**options)) or found[0]
    )
    method(tp.Regression("am ~ wt", "bernoulli"), dataset("datasets/mtcars"))
    assert np.abs(found[0]["z"]).max() > 0.5  # it did the travelling


def test_map_is_the_mode_without_a_jacobian():
    data = line(12)
    priors = {
        "Intercept": normal(0, 2),
        "x": normal(1, 0.3),
        "sigma": tp.Prior("LogNormal", mu=1, sigma=0.4),
    }

    def loss(t):
        prior = stats.norm.logpdf(t[:2], [0, 1], [2, 0.3]).sum() + stats.lognorm.logpdf(
            t[2], 0.4, scale=np.e
        )
        return -prior - stats.norm.logpdf(data["y"], t[0] + t[1] * data["x"], t[2]).sum()

    mode = optimize.minimize(
        loss, [1, 1, 1], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-14}
    ).x
    assert_allclose(
        estimates(tp.fit_map(tp.Regression("y ~ x", priors=priors), data)), mode, rtol=1e-6
    )


def test_ml_ignores_priors_but_keeps_supports_and_fixed_values():
    data = line()
    fit = tp.fit_ml(tp.Regression("y ~ x", priors={"x": normal(0, 1e-3), "sigma": 2}), data)
    slope = np.polyfit(data["x"], data["y"], 1)[0]
    assert_allclose(
        fit.summary().loc["x", ["estimate", "sd"]], [slope, 2 / data["x"].std(ddof=0) / 60**0.5]
    )
    assert fit.summary().loc["sigma"].dropna().tolist() == [2, 0, 2, 2]
    capped = tp.fit_ml(
        tp.Regression("y ~ x", priors={"x": tp.Prior("Uniform", lower=0, upper=1)}), data
    )
    assert estimates(capped)["x"] == 1
    assert_allclose(estimates(capped)["Intercept"], (data["y"] - data["x"]).mean(), rtol=1e-7)
    assert codes(capped) == {"boundary"}
    assert 0.8 < capped.summary().at["x", "lower"] < 1


def test_a_fixed_slope_is_an_offset():
    data = line()
    fixed = tp.fit_ml(tp.Regression("y ~ x + z", priors={"x": 1.5}), data).summary()
    offset = tp.fit_ml(tp.Regression("y ~ z + offset(1.5 * x)"), data).summary()
    assert_allclose(fixed.drop("x"), offset, rtol=1e-8)


SEPARATED = pd.DataFrame({"y": [0, 0, 0, 1, 1, 1], "x": [1, 2, 3, 4, 5, 6]})


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_complete_separation(link):
    fits = tp.fit(tp.Regression("y ~ x", "bernoulli", link), SEPARATED, seed=1)
    assert estimates(fits.ml).tolist() == [-np.inf, np.inf]
    assert "separation" in codes(fits.ml)
    assert fits.ml.predict(SEPARATED)["mean"].tolist() == SEPARATED["y"].tolist()
    assert fits.ml.log_likelihood == pytest.approx(0, abs=1e-8)
    assert fits.ml.log_predictive({"x": [6], "y": [0]}).item() == -np.inf
    assert 0 < fits.ml.summary().at["x", "lower"] < 2
    assert np.isfinite(fits.summary()[["map", "bayes"]]).all(axis=None)
    assert "separation" not in codes(fits.map) | codes(fits.bayes)


@pytest.mark.parametrize(("family", "value", "sign"), [("bernoulli", 1, 1), ("poisson", 0, -1)])
@pytest.mark.parametrize("level", ["a", "c"])
def test_one_level_separated(family, value, sign, level):
    data = line(90).assign(y=np.random.default_rng(3).integers(0, 2, 90))
    data.loc[data["g"] == level, "y"] = value
    model = tp.Regression("y ~ g + x", family)
    fit, rest = tp.fit_ml(model, data), tp.fit_ml(model, data[data["g"] != level])
    infinite = {"c": {"g[T.c]": sign}, "a": {"Intercept": sign, "g[T.b]": -sign, "g[T.c]": -sign}}[
        level
    ]
    assert estimates(fit)[list(infinite)].tolist() == [s * np.inf for s in infinite.values()]
    finite = estimates(fit).index.difference(list(infinite))
    assert_allclose(fit.summary().loc[finite], rest.summary().loc[finite], rtol=1e-6)
    predicted = fit.predict(data)
    assert (predicted.loc[data["g"] == level, "mean"] == value).all()
    assert_allclose(
        predicted[data["g"] != level], rest.predict(data[data["g"] != level]), rtol=1e-5
    )
    assert codes(fit) == {"separation"}


def test_all_heads_has_a_profile_interval():
    fit = tp.fit_ml(tp.Regression("y ~ 1", "bernoulli"), pd.DataFrame({"y": [1] * 10}))
    lower = special.logit(np.exp(-stats.chi2.ppf(0.95, 1) / 20))
    assert_allclose(
        fit.summary().loc["Intercept", ["estimate", "lower", "upper"]],
        [np.inf, lower, np.inf],
        rtol=1e-5,
    )


def test_nearly_separated_data_have_a_finite_estimate():
    data = pd.DataFrame({"x": np.r_[np.arange(200.0), 99.01], "y": np.r_[np.arange(200) > 98.5, 0]})
    fit = tp.fit_ml(tp.Regression("y ~ x", "bernoulli"), data)
    assert not fit.diagnostics
    assert_allclose(
        estimates(fit),
        smf.glm("y ~ x", data, family=sm.families.Binomial()).fit(tol=1e-13).params,
        rtol=1e-6,
    )


def test_flat_priors_on_separated_data_have_no_posterior():
    fits = tp.fit(
        tp.Regression("y ~ x", "bernoulli", priors={"Intercept": FLAT, "x": FLAT}), SEPARATED
    )
    assert estimates(fits.map)["x"] == np.inf
    with pytest.raises(tp.NoEstimateError, match="separated"):
        _ = fits.bayes


def test_one_positive_count_per_level_is_not_separation():
    data = pd.DataFrame({"y": [3, 1, 7], "g": list("abc")})
    fit = tp.fit_ml(tp.Regression("y ~ g", "poisson"), data)
    assert_allclose(fit.predict(data)["mean"], data["y"])
    assert not fit.diagnostics


def test_aliased_columns():
    data = line().assign(copy=lambda d: d["x"], total=lambda d: d["x"] + d["z"])
    fits = tp.fit(tp.Regression("y ~ x + z + total"), data, seed=1)
    assert np.isnan(estimates(fits.ml)["total"])
    assert "'total'" in next(f.message for f in fits.ml.diagnostics if f.code == "aliased")
    plain = tp.fit_ml(tp.Regression("y ~ x + z"), data)
    assert_allclose(fits.ml.summary().drop("total"), plain.summary(), rtol=1e-8)
    assert_allclose(fits.ml.predict(data), plain.predict(data), rtol=1e-7)
    assert fits.ml.predict(data.assign(total=0))["mean"].isna().all()
    assert not codes(fits.bayes) & {"not_converged", "low_ess"}
    twins = estimates(tp.fit_map(tp.Regression("y ~ x + copy"), data))
    assert twins["x"] == pytest.approx(twins["copy"], rel=1e-8)


def test_a_line_that_fits_exactly():
    data = pd.DataFrame({"x": np.arange(8.0), "y": 0.3 + 0.1 * np.arange(8.0)})
    fits = tp.fit(tp.Regression("y ~ x"), data, seed=1)
    for fit in (fits.ml, fits.map):
        assert_allclose(estimates(fit), [0.3, 0.1, 0], atol=1e-8)
        assert "sigma" in next(f.message for f in fit.diagnostics if f.code == "boundary")
    assert "exactly" in fits.missing["bayes"]
    held = tp.fit_ml(tp.Regression("y ~ x", priors={"x": 0}), data)
    assert estimates(held)["sigma"] == pytest.approx(data["y"].std(ddof=0))


def test_more_columns_than_rows():
    rng = np.random.default_rng(4)
    data = pd.DataFrame(rng.normal(size=(8, 13))).add_prefix("x").rename(columns={"x0": "y"})
    fits = tp.fit(tp.Regression("y ~ ."), data, seed=1)
    assert "boundary" in codes(fits.ml) & codes(fits.map)
    assert not codes(fits.bayes) & {"not_converged", "low_ess"}
    assert estimates(fits.bayes)["sigma"] > 0.05


def test_overdispersion_names_a_family():
    fit = tp.fit_ml(
        tp.Regression("breaks ~ wool + tension", "poisson"), dataset("datasets/warpbreaks")
    )
    [finding] = fit.diagnostics
    assert finding.code == "overdispersion"
    assert "4.3 times" in finding.message  # R's quasipoisson dispersion is 4.2615
    assert "negativebinomial" in finding.message
    rng = np.random.default_rng(5)
    data = pd.DataFrame(
        {"n": 40, "wild": rng.binomial(40, rng.beta(2, 2, 80)), "tame": rng.binomial(40, 0.4, 80)}
    )
    assert codes(tp.fit_bayes(tp.Regression("wild ~ 1", "binomial", trials="n"), data, seed=1)) == {
        "overdispersion"
    }
    assert not tp.fit_ml(tp.Regression("tame ~ 1", "binomial", trials="n"), data).diagnostics


def test_prior_and_data_in_conflict_give_two_modes():
    data = pd.DataFrame({"y": 10 + np.linspace(-1, 1, 8)})
    priors = {"Intercept": normal(0, 1.6), "sigma": tp.Prior("HalfFlat")}
    grid = np.linspace(0, 11, 110_001)
    profile = -4 * np.log(((data["y"].to_numpy() - grid[:, None]) ** 2).mean(axis=1)) - grid**2 / (
        2 * 1.6**2
    )
    fit = tp.fit_map(tp.Regression("y ~ 1", priors=priors), data)
    assert estimates(fit)["Intercept"] == pytest.approx(grid[profile.argmax()], abs=1e-3)
    assert "multimodal" in codes(fit)


def test_likelihood_function():
    data = line()
    fit = tp.fit_ml(tp.Regression("y ~ x"), data)
    slopes = np.array([1.0, 2.0, 3.0])
    expected = [stats.norm.logpdf(data["y"], 1 + b * data["x"], 1.5).sum() for b in slopes]
    assert_allclose(fit.log_likelihood_at({"Intercept": 1, "x": slopes, "sigma": 1.5}), expected)
    assert fit.log_likelihood_at(estimates(fit)) == pytest.approx(fit.log_likelihood)
    assert fit.log_likelihood_at({"Intercept": 1, "x": 1, "sigma": -1}) == -np.inf
    with pytest.raises(tp.ModelError, match="sigma"):
        fit.log_likelihood_at({"Intercept": 1, "x": 1})


def test_a_model_with_nothing_to_estimate():
    fits = tp.fit(tp.Regression("k ~ 0 + offset(log(t))", "poisson"), {"k": [1, 4], "t": [2, 3]})
    assert fits.ml.log_likelihood == pytest.approx(stats.poisson.logpmf([1, 4], [2, 3]).sum())
    assert "fixed" in fits.missing["bayes"]
    assert "poisson" in repr(fits)
