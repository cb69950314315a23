"""Default priors give way to strong data, and leave weak data to the prior."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from shared import dataset, estimates, line, normal

import triptych as tp


def skewed(rng, rows=300):
    """A few huge values set the column's spread, and the slope is learned from the rest."""
    x = rng.lognormal(0, 3, rows)
    return pd.DataFrame({"x": x}), np.clip(1.5 * x - 1.5, -30, 30)


def collinear(rng, rows=200):
    a = rng.normal(1000, 200, rows)
    data = pd.DataFrame({"a": a, "x": a + rng.normal(0, 1, rows)})
    return data, (data["x"] - a).to_numpy()


def logistic_skewed(rng):
    data, eta = skewed(rng)
    return "y ~ x", "bernoulli", data.assign(y=rng.random(len(eta)) < special.expit(eta)), "x", 1.5


def logistic_skewed_beside_separation(rng):
    _, _, data, *truth = logistic_skewed(rng)
    data = data.assign(rare=data.index < 20, y=data["y"] & (data.index >= 20))
    return "y ~ x + rare", "bernoulli", data.query("not rare or x < 1"), *truth


def ordinal_skewed(rng):
    data, eta = skewed(rng)
    y = np.digitize(eta + rng.logistic(size=len(eta)), [-1, 1])
    return "y ~ x", "ordinal", data.assign(y=y), "x", 1.5


def collinear_in(family, draw):
    def case(rng):
        data, eta = collinear(rng)
        return "y ~ a + x", family, data.assign(y=draw(rng, eta)), "x", 1.0

    case.__name__ = f"collinear_{family}"
    return case


def collinear_in_groups(rng):
    data, eta = collinear(rng)
    g = np.arange(len(eta)) % 10
    y = eta + rng.normal(0, 5, 10)[g] + rng.normal(size=len(g))
    return "y ~ a + x + (1 | g)", "gaussian", data.assign(y=y, g=g), "x", 1.0


def noise_far_above_the_spread(rng):
    data = pd.DataFrame({"x": rng.normal(size=40), "y": rng.normal(0, 1, 40)})
    data["y"] = 500 + data["y"]
    return "y ~ 0 + x", "gaussian", data, "sigma", 500.0


def precise_gamma(rng):
    return "y ~ 1", "gamma", pd.DataFrame({"y": rng.gamma(1e9, 1e-9, 12)}), "alpha", 1e9


def steep_weibull(rng):
    return "y ~ 1", "weibull", pd.DataFrame({"y": rng.weibull(5000, 12)}), "alpha", 5000.0


def groups_far_apart(rng):
    g = np.arange(96) % 12
    y = rng.lognormal(rng.normal(0, 1, 12)[g] * 20 * (x := rng.lognormal(-5, 1, 96)), 0.01)
    data = pd.DataFrame({"y": np.log(y), "x": x, "g": g})
    return "y ~ 1 + (0 + x | g)", "gaussian", data, "sd(x | g)", 20.0


def intercept_of_a_steep_curve(rng):
    x = rng.uniform(0, 60, 400)
    y = rng.random(400) < special.expit(x - 6)
    return "y ~ x", "bernoulli", pd.DataFrame({"x": x, "y": y}), "Intercept", -6.0


DESIGNS = [
    logistic_skewed,
    logistic_skewed_beside_separation,
    ordinal_skewed,
    collinear_in("gaussian", lambda rng, eta: eta + rng.normal(size=len(eta))),
    collinear_in("student_t", lambda rng, eta: eta + rng.standard_t(4, len(eta))),
    collinear_in("poisson", lambda rng, eta: rng.poisson(np.exp(eta))),
    collinear_in("gamma", lambda rng, eta: rng.gamma(3, np.exp(eta) / 3)),
    collinear_in("bernoulli", lambda rng, eta: rng.random(len(eta)) < special.expit(eta)),
    collinear_in_groups,
    noise_far_above_the_spread,
    precise_gamma,
    steep_weibull,
    groups_far_apart,
    intercept_of_a_steep_curve,
]


def covered(design, fit, runs):
    rng, count = np.random.default_rng(0), 0
    for _ in range(runs):
        formula, family, data, name, truth = design(rng)
        row = fit(tp.Regression(formula, family), data).summary().loc[name]
        count += bool(row["lower"] < truth < row["upper"])
    return count


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.__name__)
def test_map_covers_a_truth_far_outside_the_usual_default(design):
    assert covered(design, tp.fit_map, 6) >= stats.binom.ppf(1e-3, 6, 0.9)


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.__name__)
def test_bayes_covers_it_at_its_level(design):
    count = covered(design, lambda *given: tp.fit_bayes(*given, seed=1, draws=250, chains=2), 60)
    assert count >= stats.binom.ppf(1e-3, 60, 0.95)


def test_credit_cards():
    model = tp.Regression("card ~ reports + share + income", "bernoulli")
    fits = tp.fit(model, dataset("AER/CreditCard"), seed=1)
    ml = fits.ml.summary().loc["share"]
    for fit in (fits.map, fits.bayes):
        assert abs(estimates(fit)["share"] - ml["estimate"]) < ml["sd"] / 2
    again = tp.Regression(model.formula, "bernoulli", priors=fits.priors)
    assert estimates(tp.fit_map(again, dataset("AER/CreditCard"))).to_numpy() == pytest.approx(
        estimates(fits.map).to_numpy()
    )


def test_a_finite_estimate_near_separation_is_followed():
    x = np.arange(3000.0)
    data = pd.DataFrame({"x": x, "y": (x >= 1500) ^ np.isin(x, [1499, 1500])})
    model = tp.Regression("y ~ x", "bernoulli")
    ml = tp.fit_ml(model, data).summary().loc["x"]
    assert ml["estimate"] < 1.96 * ml["sd"]  # so Wald's test cannot see how strong the data are
    assert estimates(tp.fit_map(model, data))["x"] == pytest.approx(ml["estimate"], rel=0.2)


@pytest.mark.parametrize("rows", [6, 2000])
def test_separation_widens_nothing(rows):
    x = np.arange(rows)
    fit = tp.fit_map(tp.Regression("y ~ x", "bernoulli"), {"x": x, "y": x >= rows / 2})
    assert fit.priors["x"].arguments["sigma"] == pytest.approx(2.5 / x.std())


def test_more_columns_than_rows_widen_nothing():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(10, 21))).add_prefix("x")
    priors = tp.fit_ml(tp.Regression("x0 ~ ."), data).priors
    assert priors["x5"].arguments["sigma"] == pytest.approx(
        2.5 * data["x0"].std() / data["x5"].std()
    )


def test_a_widened_prior_follows_a_change_of_units_and_origin():
    formula, family, data, *_ = logistic_skewed(np.random.default_rng(0))
    moved = data.assign(x=1000 * data["x"] - 77)
    one, other = (tp.fit_map(tp.Regression(formula, family), d).predict() for d in (data, moved))
    pd.testing.assert_frame_equal(one, other, rtol=1e-5)


@pytest.mark.parametrize("terms", ["x + g", "scale(x)", "bs(x, df=4)", "x + (1 + x | g)"])
def test_an_update_is_a_refit(terms):
    data = line(90).sort_values("x")
    data.loc[data.index[20:], "y"] *= 1000
    model = tp.Regression(f"y ~ {terms}")
    updated, whole = tp.fit_map(model, data[:20]).update(data[20:]), tp.fit_map(model, data)
    pd.testing.assert_frame_equal(updated.summary(), whole.summary(), rtol=1e-6)


def test_an_update_keeps_a_stated_prior_and_its_units():
    data = line(90).sort_values("x")
    first = tp.fit_map(tp.Regression("y ~ scale(x)", priors={"scale(x)": normal()}), data[:20])
    updated = first.update(data[20:])
    assert updated.priors["scale(x)"] == normal()
    [rise] = np.diff(updated.predict({"x": [0, data["x"][:20].std()]})["mean"])
    assert rise == pytest.approx(estimates(updated)["scale(x)"])
