"""Formulas for a family's other parameters."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from shared import codes, dataset, estimates, line

import triptych as tp


def ml(formula, data, *family, **options):
    return tp.fit_ml(tp.Regression(formula, *family, **options), data)


def test_a_spread_that_grows():
    """R 4.2.2: nlme::gls(dist ~ speed, cars, weights = varExp(form = ~speed), method = "ML")."""
    fit = ml("dist ~ speed; sigma ~ speed", dataset("datasets/cars"))
    assert_allclose(estimates(fit)[["speed", "sigma~speed"]], [3.522028, 0.06150060], rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(-203.074157789, abs=1e-7)


def test_beside_group_effects():
    """R 4.2.2: nlme::lme with random = ~Days | Subject and varExp(form = ~Days), by ML."""
    fit = ml("Reaction ~ Days + (Days | Subject); sigma ~ Days", dataset("lme4/sleepstudy"))
    assert_allclose(estimates(fit)[["Days", "sigma~Days"]], [10.086063, 0.08463391], rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(-870.000347731, abs=1e-5)


def test_a_dispersion_by_level_with_its_errors():
    """R 4.2.2: glmmTMB(Days ~ Eth + Sex, dispformula = ~Eth, family = nbinom2)."""
    fit = ml("Days ~ Eth + Sex; alpha ~ Eth", dataset("MASS/quine"), "negativebinomial")
    row = fit.summary().loc["alpha~Eth[T.N]"]
    assert_allclose(row[["estimate", "sd"]], [-0.4592207, 0.2473331], rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(-550.715395734, abs=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x;sigma~z;",
        "y ~ x\nsigma ~ z",
        "\n  y ~\n    x\n  sigma ~\n    z\n",
        "y ~ x; sigma ~ . - x - g",
    ],
)
def test_ways_to_write_it(formula):
    assert ml(formula, line()).summary().equals(ml("y ~ x; sigma ~ z", line()).summary())


def test_a_formula_of_one_is_the_plain_parameter():
    plain, linked = (ml(formula, line()) for formula in ("y ~ x", "y ~ x; sigma ~ 1"))
    assert np.exp(estimates(linked)["sigma~Intercept"]) == pytest.approx(estimates(plain)["sigma"])


@pytest.mark.parametrize(
    ("formula", "family", "words"),
    [
        ("y ~ x; sgma ~ z", "student_t", "Did you mean 'sigma'.*'sigma', 'nu'"),
        ("y ~ x; sigma ~ z", "poisson", "None besides the mean"),
        ("y ~ x; sigma ~ z; sigma ~ x", "gaussian", "two formulas"),
        ("y ~ x sigma ~ z", "gaussian", "semicolon"),
    ],
)
def test_mistakes_are_explained(formula, family, words):
    with pytest.raises(tp.ModelError, match=words):
        tp.Regression(formula, family)


def test_priors_reach_the_formula_that_they_name():
    priors = {"coefficients": 0.0, "sigma ~ coefficients": tp.Prior("Laplace", mu=0, b=1e-3)}
    fit = tp.fit_map(tp.Regression("y ~ x; sigma ~ z + g", priors=priors), line())
    assert estimates(fit).drop(["Intercept", "sigma~Intercept"]).eq(0).all()
    assert fit.priors["sigma~z"].name == "Laplace"
    with pytest.raises(tp.ModelError, match="sigma~Intercept"):
        ml("y ~ x; sigma ~ z", line(), priors={"sigma": 1})


def test_known_errors_give_a_meta_analysis():
    rng = np.random.default_rng(0)
    se = rng.uniform(0.1, 0.6, 20)
    data = pd.DataFrame({"y": rng.normal(1, np.hypot(se, 0.5)), "se": se, "study": range(20)})
    fit = ml("y ~ 1 + (1 | study); sigma ~ 0 + offset(log(se))", data)
    best = optimize.minimize(
        lambda t: -stats.norm.logpdf(data["y"], t[0], np.hypot(se, t[1])).sum(), [1, 0.5], tol=1e-9
    )
    assert_allclose(estimates(fit), best.x, rtol=1e-5)


def test_a_change_of_units_or_origin_changes_no_prediction():
    data, model = line(), tp.Regression("y ~ x; sigma ~ z * g")
    moved = data.assign(y=1e4 * data["y"] + 5e5, z=2000 - data["z"] / 100)
    one, other = (tp.fit_map(model, own).predict() for own in (data, moved))
    assert_allclose(1e4 * one + 5e5, other, rtol=1e-8)


def counts_with_zeros(rows=400):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=rows), "g": np.resize([*"abc"], rows)})
    return data.assign(y=rng.poisson(np.exp(1 + 0.3 * data["x"])) * (rng.random(rows) < 0.7))


@pytest.mark.parametrize(("value", "limit"), [(0, -np.inf), (2, np.inf)])
def test_separation_in_the_chance_of_a_count(value, limit):
    data, model = counts_with_zeros(), tp.Regression("y ~ x; psi ~ g", "zero_inflated_poisson")
    data.loc[data["g"] == "c", "y"] = value
    fits = tp.fit(model, data, seed=1, draws=500)
    assert (codes(fits.ml), estimates(fits.ml)["psi~g[T.c]"]) == ({"separation"}, limit)
    assert np.isfinite(fits.summary()[["map", "bayes"]].xs("estimate", axis=1, level=1)).all(
        axis=None
    )
    rate = np.exp(estimates(fits.ml)["Intercept"])
    assert fits.ml.predict({"x": [0], "g": ["c"]})["mean"].item() == pytest.approx(
        rate * (value > 0)
    )
    if not value:  # such rows say nothing of the rest
        rest = estimates(tp.fit_ml(model, data[data["g"] != "c"]))
        assert_allclose(estimates(fits.ml)[rest.index], rest, rtol=1e-6)


def test_a_level_with_no_overdispersion_is_a_boundary():
    rng = np.random.default_rng(0)
    y = np.append(rng.negative_binomial(2, 0.3, 200), rng.binomial(8, 0.6, 200))
    data = pd.DataFrame({"y": y, "g": np.repeat(["a", "b"], 200)})
    fit = ml("y ~ g; alpha ~ g", data, "negativebinomial")
    assert (codes(fit), estimates(fit)["alpha~g[T.b]"]) == ({"boundary"}, np.inf)
    apart = ml("y ~ 1", data[:200], "negativebinomial"), ml("y ~ 1", data[200:], "poisson")
    assert fit.log_likelihood == pytest.approx(sum(own.log_likelihood for own in apart), abs=1e-6)


def test_a_level_that_is_fitted_exactly_is_a_boundary():
    fit = ml("y ~ x + lone; sigma ~ lone", line().assign(lone=np.arange(60) == 7))
    assert (codes(fit), estimates(fit)["sigma~lone"]) == ({"boundary"}, -np.inf)


@pytest.mark.parametrize("lone", [["zz"], ["aa"], ["aa", "yy", "zz"]])
def test_levels_of_one_row_leave_the_other_means_alone(lone):
    data = dataset("datasets/chickwts")
    data.loc[: len(lone) - 1, "feed"] = lone
    fit = ml("weight ~ feed; sigma ~ feed", data)
    assert codes(fit) == {"boundary"}
    assert_allclose(fit.predict()["mean"], data.groupby("feed")["weight"].transform("mean"), 1e-6)


def test_a_level_of_zeros_has_a_mean_of_zero_whatever_explains_them():
    data = counts_with_zeros()
    data.loc[data["g"] == "a", "y"] = 0
    fit = ml("y ~ x + g; alpha ~ g", data, "negativebinomial")
    assert "separation" in codes(fit)
    assert fit.predict({"g": ["a"], "x": [0]})["mean"].item() == 0


def test_two_levels_at_the_limit_are_a_boundary_and_not_aliased():
    rng = np.random.default_rng(0)
    y = np.append(rng.binomial(8, 0.5, 200), rng.negative_binomial(2, 0.3, 100))
    fit = ml("y ~ g; alpha ~ g", {"y": y, "g": np.repeat([*"abc"], 100)}, "negativebinomial")
    assert codes(fit) == {"boundary"}
    assert_allclose(estimates(fit).filter(like="alpha"), [np.inf, np.nan, -np.inf])


def test_a_curve_is_drawn_with_one_statistic():
    data = dataset("MASS/motors")
    fits = tp.fit(
        tp.Regression("time ~ temp; sigma ~ temp", "lognormal", event="cens"), data, seed=1
    )
    figure = fits.plot_predictions("temp")
    [curve] = [own for own in figure.axes[2].lines if own.get_label() == "mean"]
    t, x = fits.idata.posterior, curve.get_xdata()[::10]
    sigma = [np.exp(t["sigma~Intercept"] + t["sigma~temp"] * own) for own in x]
    medians = [
        np.exp(t["Intercept"] + t["temp"] * own + s**2 / 2).median()
        for own, s in zip(x, sigma, strict=True)
    ]
    assert_allclose(curve.get_ydata()[::10], medians, rtol=1e-3)
    assert "median" in figure.get_supxlabel()


def test_a_column_that_the_others_determine_is_aliased():
    fit = ml("y ~ x; sigma ~ z + I(2 * z)", line())
    assert codes(fit) == {"aliased"}
    assert_allclose(fit.predict(), ml("y ~ x; sigma ~ z", line()).predict(), rtol=1e-7)
