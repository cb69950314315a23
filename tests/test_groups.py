"""Group effects, against lme4 and against the dense algebra that they avoid."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from shared import assert_posterior, codes, dataset, estimates, normal

import triptych as tp

SLEEP = tp.Regression("Reaction ~ Days + (1 + Days | Subject)")


# lme4 1.1-31 with REML=FALSE; the binomial figure is glmmTMB's, whose inner search is tighter.
@pytest.mark.parametrize(
    ("name", "model", "log_likelihood", "expected"),
    [
        (
            "sleepstudy",
            SLEEP,
            -875.969672,
            {"sigma": 25.5918, "sd(Intercept | Subject)": 23.7806, "sd(Days | Subject)": 5.71683},
        ),
        (
            "sleepstudy",
            tp.Regression("Reaction ~ Days + (1 + Days || Subject)"),
            -876.001628,
            {"sd(Days | Subject)": 5.79937},
        ),
        (
            "Penicillin",
            tp.Regression("diameter ~ (1 | plate) + (1 | sample)"),
            -166.094174,
            {"sd(Intercept | sample)": 1.77064},
        ),
        (
            "Pastes",
            tp.Regression("strength ~ (1 | batch/cask)"),
            -123.997233,
            {"sd(Intercept | batch:cask)": 2.90408},
        ),
        (
            "cbpp",
            tp.Regression(
                "incidence ~ C(period) + (1 | herd)", "binomial", trials="size", laplace=True
            ),
            -92.026282,
            {},
        ),
    ],
)
def test_figures_from_lme4(name, model, log_likelihood, expected):
    fit = tp.fit_ml(model, dataset(f"lme4/{name}"))
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=2e-6)
    assert_allclose(estimates(fit)[list(expected)], list(expected.values()), rtol=1e-4)
    assert not codes(fit) - {"overdispersion"}


def crossed(family="gaussian", rows=90):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {name: rng.integers(0, count, rows) for name, count in (("a", 9), ("b", 5), ("c", 4))}
    )
    data = data.assign(
        x=rng.normal(1, 1, rows), z=rng.normal(size=rows), w=rng.integers(1, 3, rows)
    )
    eta = rng.normal(0, 0.7, 9)[data["a"]] + rng.normal(0, 0.4, 5)[data["b"]] * data["x"]
    y = {
        "gaussian": rng.normal(eta),
        "bernoulli": eta > rng.logistic(size=rows),
        "gamma": rng.gamma(3, np.exp(eta)),
    }
    return data.assign(y=y.get(family, rng.negative_binomial(3, special.expit(1 - eta))))


EVERYTHING = "y ~ x + (1 + x + z | a) + (1 + x | b) + (1 | c)"


def test_the_marginal_likelihood_is_the_dense_normal():
    data = crossed()
    fit = tp.fit_map(tp.Regression(EVERYTHING), data)
    t, columns = estimates(fit), data.assign(Intercept=1.0)
    covariance = t["sigma"] ** 2 * np.eye(len(data))
    for unit, names in (
        ("a", ["Intercept", "x", "z"]),
        ("b", ["Intercept", "x"]),
        ("c", ["Intercept"]),
    ):
        sd = np.array([t[f"sd({name} | {unit})"] for name in names])
        cor = [
            [t.get(f"cor({p}, {q} | {unit})", t.get(f"cor({q}, {p} | {unit})", 1)) for p in names]
            for q in names
        ]
        z, same = columns[names].to_numpy(), data[unit].to_numpy()[:, None] == data[unit].to_numpy()
        covariance += same * (z @ (np.outer(sd, sd) * cor) @ z.T)
    mean = t["Intercept"] + t["x"] * data["x"]
    assert fit.log_likelihood == pytest.approx(
        stats.multivariate_normal(mean, covariance).logpdf(data["y"])
    )
    fitted = data["y"] - t["sigma"] ** 2 * np.linalg.solve(covariance, data["y"] - mean)
    assert_allclose(fit.predict(data)["mean"], fitted, atol=1e-8)
    assert not fit.diagnostics


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        (EVERYTHING + "; sigma ~ x", "gaussian"),
        (EVERYTHING, "bernoulli"),
        (EVERYTHING + "; alpha ~ x + (1 | b)", "gamma"),
        ("y ~ x + (1 + x | a); sigma ~ (1 | a)", "student_t"),
        ("y ~ x + (1 | a/c); psi ~ z", "zero_inflated_negativebinomial"),
        ("minimum(y, 2) ~ x + (1 | a) + (1 | b)", "categorical"),
        ("minimum(y, 2) ~ x + (1 + x | a)", "ordinal"),
    ],
)
@np.errstate(all="ignore")
def test_the_gradient_matches_finite_differences(formula, family):
    data = crossed("gaussian" if family == "student_t" else family)
    plan = tp.Regression(formula, family, weights="w", laplace=True).bind(data).sampling_plan()
    density = plan.target.density
    point = density.start + np.random.default_rng(1).normal(0, 0.3, density.size)
    joint = plan.fallback([(point, 0.1 * np.eye(density.size))]).density
    for own, at in ((density, point), (joint, np.random.default_rng(2).normal(size=joint.size))):
        steps = 1e-5 * np.eye(own.size)
        expected = (own.value(at + steps) - own.value(at - steps)) / 2e-5
        assert_allclose(own.gradient(at[None])[1][0], expected, rtol=1e-5, atol=1e-5)


def test_a_variance_of_zero():
    data = dataset("lme4/Dyestuff2")
    fits = tp.fit(tp.Regression("Yield ~ (1 | Batch)"), data, seed=1)
    assert_allclose(
        estimates(fits.ml), [data["Yield"].mean(), data["Yield"].std(ddof=0), 0], rtol=1e-7
    )
    assert fits.ml.summary()["upper"].iloc[-1] == pytest.approx(2.084, abs=1e-3)  # lme4's confint
    assert (codes(fits.ml), codes(fits.map)) == ({"boundary"}, set())
    assert estimates(fits.map).iloc[-1] > 0.1


def test_a_correlation_of_one():
    data = pd.DataFrame({"g": np.arange(8).repeat(4), "x": np.tile([0, 1, 2, 3], 8)})
    data["y"] = (data["g"] - 3.5) * (1 + data["x"]) + np.tile([0.3, -0.3, -0.3, 0.3], 8)
    fits = tp.fit(tp.Regression("y ~ x + (x | g)"), data, seed=1, draws=100)
    assert (estimates(fits.ml).iloc[-1], codes(fits.ml)) == (1, {"boundary"})
    assert estimates(fits.map).iloc[-1] < 1


def test_a_change_of_origin_changes_no_prediction():
    data = dataset("lme4/sleepstudy")
    moved = data.assign(Days=2000 + data["Days"] / 7)
    for method in (tp.fit_ml, tp.fit_map):
        assert_allclose(
            method(SLEEP, moved).predict(moved), method(SLEEP, data).predict(data), rtol=1e-3
        )
    first = tp.fit_map(SLEEP, moved)
    assert_allclose(
        estimates(tp.fit_map(tp.Regression(SLEEP.formula, priors=first.priors), moved)),
        estimates(first),
        rtol=1e-6,
    )


@pytest.fixture(scope="module")
def sleep():
    return tp.fit(SLEEP, dataset("lme4/sleepstudy"), seed=1)


def test_known_and_new_groups(sleep):
    assert_allclose(
        sleep.ml.group_effects().loc[("Subject", 308), "estimate"], [2.8158, 9.0755], atol=1e-3
    )  # ranef
    new = pd.DataFrame({"Days": 9, "Subject": [308, "new", "other", "new"]})
    predicted = sleep.predict(new)
    for method in sleep.methods:
        width = predicted[method, "upper"] - predicted[method, "lower"]
        assert width[1] > 1.8 * width[0]
        assert predicted.loc[1, method].equals(predicted.loc[2, method])
        draws = sleep[method].simulate(new, 4000, seed=1)
        correlations = np.corrcoef(draws)
        assert abs(correlations[1, 2]) < 0.15
        assert correlations[1, 3] > 0.75
        assert draws.equals(sleep[method].simulate(new, 4000, seed=1))
    t = estimates(sleep.ml).to_numpy()
    sd = np.sqrt(t[2] ** 2 + t[3] ** 2 + 81 * t[4] ** 2 + 18 * t[3] * t[4] * t[5])
    assert_allclose(
        predicted.loc[1, "ml"][["mean", "upper"]],
        t[0] + 9 * t[1] + np.array([0, 1.959964 * sd]),
        rtol=2e-3,
    )


def test_the_rest_of_the_library(sleep):
    data = dataset("lme4/sleepstudy")
    simpler = tp.fit(tp.Regression("Reaction ~ Days + (1 | Subject)"), data, seed=1)
    table = tp.compare({"slopes": sleep, "intercepts": simpler})
    assert_allclose(table["aic"], [1763.939, 1802.079], atol=1e-3)  # lme4
    assert table.at["slopes", "probability"] > 0.99
    by_group, by_row = (
        tp.cross_validate(SLEEP, data, 3, groups, seed=1) for groups in ("Subject", None)
    )
    assert (by_group["rmse"] > 1.4 * by_row["rmse"]).all()
    assert not by_group["skipped"].any()
    first = tp.fit_ml(SLEEP, data[data["Subject"] > 332])
    assert_allclose(
        estimates(first.update(data[data["Subject"] <= 332])), estimates(sleep.ml), rtol=1e-5
    )
    assert_allclose(sleep.effects("Days").xs("estimate", axis=1, level=1), 10.467, atol=0.05)
    assert tp.prior_predictive(SLEEP, data, 10, seed=1).shape == (180, 10)
    assert "prior_conflict" not in set(sleep.sensitivity()["diagnosis"][:2])
    assert np.isfinite(
        pm.draw(sleep.pymc_model["Reaction"], random_seed=1, mode="FAST_COMPILE")
    ).all()


LOGISTIC = tp.Regression(
    "y ~ (1 | g)",
    "bernoulli",
    priors={"Intercept": normal(0, 1.5), "group_sd": tp.Prior("HalfNormal", sigma=2)},
)


@pytest.mark.parametrize(
    "sampler", ["independence", "hmc", pytest.param("nuts", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("size", [2, 200])
def test_the_posterior_is_exact_and_not_laplace(size, sampler):
    rng = np.random.default_rng(size)
    successes = rng.binomial(size, special.expit(rng.normal(0, 1.5, 12)))
    data = pd.DataFrame(
        {"g": np.arange(12).repeat(size), "y": (np.arange(size) < successes[:, None]).ravel()}
    )
    mu, tau, eta = np.linspace(-5, 5, 151), np.linspace(0.04, 10, 125), np.linspace(-30, 30, 2401)
    by_group = stats.binom.pmf(successes[:, None], size, special.expit(eta))
    orders = np.log(special.binom(size, successes)).sum()
    joint = np.array(
        [(stats.norm.pdf(eta, mu[:, None], t) @ by_group.T * 0.025).prod(axis=1) for t in tau]
    )
    joint *= (
        stats.norm.pdf(mu, 0, 1.5)
        * stats.halfnorm.pdf(tau[:, None], scale=2)
        * (mu[1] - mu[0])
        * (tau[1] - tau[0])
    )
    mean = np.average(tau, weights=joint.sum(axis=1))
    fit = tp.fit_bayes(LOGISTIC, data, 1, 500 if sampler == "nuts" else None, sampler=sampler)
    assert_posterior(
        fit,
        "sd(Intercept | g)",
        mean,
        np.sqrt(np.average((tau - mean) ** 2, weights=joint.sum(axis=1))),
    )
    assert not codes(fit) - {"wide_posterior"}
    assert fit.evidence().log_evidence == pytest.approx(
        np.log(joint.sum()) - orders, abs=4 * fit.evidence().error
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_both_samplers_agree_on_crossed_correlated_effects(family):
    spread = "; alpha ~ (1 | c)" * (family == "gamma")
    model, data = (
        tp.Regression(f"y ~ x + (1 + x | a) + (1 | c){spread}", family),
        crossed(family, 150),
    )
    nuts, chain = (
        tp.fit_bayes(model, data, 1, draws, 2, s).summary()
        for s, draws in (("nuts", 400), ("independence", 1500))
    )
    assert min(nuts["ess_bulk"].min(), chain["ess_bulk"].min()) > 200
    assert (
        abs(nuts["estimate"] - chain["estimate"]) < 4.5 * np.hypot(nuts["mcse"], chain["mcse"])
    ).all()


@pytest.mark.parametrize(
    ("formula", "family", "words"),
    [
        ("y ~ (1 | a) + (1 | I(a + 1))", "gaussian", "same 9 groups"),
        ("y ~ (1 | a) + (x | a)", "gaussian", r"0 \+ x"),
        ("y ~ (1 | x)", "gaussian", "each row"),
    ],
)
def test_what_cannot_be_fitted_is_explained(formula, family, words):
    with pytest.raises(tp.TriptychError, match=words):
        tp.fit_ml(tp.Regression(formula, family), crossed())


def test_a_group_is_known_however_its_label_is_typed():
    days, y = pd.to_datetime(["2024-01-01", "2024-01-02"]), [1, 5, 2, 6, 1.5, 5.2]
    for fitted, asked in (
        (days, days.date),
        (days, ["2024-01-01", "2024-01-02"]),
        ([0.1, 0.2], np.float32([0.1, 0.2])),
    ):
        fit = tp.fit_ml(tp.Regression("y ~ (1 | g)"), {"y": y, "g": list(fitted) * 3})
        assert_allclose(fit.predict({"g": asked}), fit.predict()[:2])


def test_an_outcome_that_is_constant_within_groups():
    with pytest.raises(tp.NoEstimateError, match="constant within each 'a'"):
        tp.fit(tp.Regression("y ~ x + (1 | a)"), crossed().assign(y=lambda d: d["a"] ** 2))


@pytest.mark.parametrize("family", ["bernoulli", "ordinal"])
def test_groups_that_are_each_of_one_class(family):
    data = crossed().assign(y=lambda d: d["a"] % (2 if family == "bernoulli" else 3))
    model = tp.Regression("y ~ x + (1 | a)", family)
    ml, table = (fit := tp.fit_ml(model, data)), fit.summary()
    assert table["estimate"].iloc[-1] == np.inf
    assert table["estimate"].iloc[:-1].isna().all()
    assert codes(ml) == {"separation", "boundary"}
    assert "constant within each 'a'" in str(tp.fit_map(model, data).diagnostics)


@pytest.mark.parametrize(
    ("right", "words"),
    [
        ("age + (Sex | Subject)", "cannot tell 'sd.*apart"),
        ("age + (C(age) | Subject)", "cannot tell.*apart"),
        ("age + Subject + (age | Subject)", "already give each 'Subject' its own 'Intercept'"),
    ],
)
def test_ml_refuses_variances_that_the_design_cannot_tell_apart(right, words):
    with pytest.raises(tp.NoEstimateError, match=words):
        tp.fit_ml(tp.Regression(f"distance ~ {right}"), dataset("nlme/Orthodont"))


@pytest.mark.parametrize(
    ("right", "priors", "same"),
    [
        ("(1 | Subject) + (1 | Sex)", {}, "(1 | Subject)"),
        ("(0 + Sex | Subject)", {}, "(0 + Sex || Subject)"),
        ("(age | Subject)", {"sd(age | Subject)": 0}, "(1 | Subject)"),
    ],
)
def test_a_variance_parameter_that_changes_nothing(right, priors, same):
    data = dataset("nlme/Orthodont")
    fit = tp.fit_ml(tp.Regression(f"distance ~ age + Sex + {right}", priors=priors), data)
    expected = tp.fit_ml(tp.Regression(f"distance ~ age + Sex + {same}"), data).summary()
    assert_allclose(fit.summary().loc[expected.index], expected, rtol=1e-4)
    assert (codes(fit), estimates(fit).isna().sum()) == ({"aliased"}, 1)
