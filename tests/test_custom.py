"""Users' own PyMC models. Sampling one compiles it, so those tests are slow."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from shared import FLAT, assert_posterior, codes, dataset, estimates, line, normal

import triptych as tp

SCHOOLS = pd.DataFrame(
    {
        "school": list("ABCDEFGH"),
        "y": [28.0, 8, -3, 7, -1, 1, 18, 12],
        "se": [15.0, 10, 16, 11, 9, 11, 10, 18],
    }
)


def custom(body, **options):
    def build(data):
        with pm.Model() as model:
            body(data)
        return model

    return tp.Custom(build, **options)


def straight(data):
    mean = pm.Normal("Intercept", 0, 3) + pm.Normal("x", 0, 0.5) * data["x"].to_numpy()
    pm.Normal("y", pm.Deterministic("mu", mean), pm.HalfNormal("sigma", 2), observed=data["y"])


STRAIGHT = tp.Regression(
    "y ~ x",
    priors={
        "Intercept": normal(0, 3),
        "x": normal(0, 0.5),
        "sigma": tp.Prior("HalfNormal", sigma=2),
    },
)


def test_a_regression_written_by_hand_has_the_same_modes():
    data, new = line().assign(z=np.nan), line(4, seed=1)
    mine, theirs = tp.fit_map(custom(straight), data), tp.fit_map(STRAIGHT, data)
    pd.testing.assert_frame_equal(mine.summary(), theirs.summary(), rtol=1e-7)
    pd.testing.assert_frame_equal(mine.predict(new[["x"]]), theirs.predict(new), rtol=1e-5)
    assert_allclose(mine.log_predictive(new), theirs.log_predictive(new))
    assert_allclose(mine.update(new).summary(), theirs.update(new).summary(), rtol=1e-7)
    assert (
        stats.kstest(
            mine.simulate(new, 500, seed=1).iloc[0], theirs.simulate(new, 500, seed=2).iloc[0]
        ).pvalue
        > 1e-3
    )
    assert not mine.diagnostics
    mine, theirs = tp.fit_ml(custom(straight), data), tp.fit_ml(STRAIGHT, data)
    assert_allclose(estimates(mine), estimates(theirs), rtol=1e-9)
    assert mine.log_likelihood_at(estimates(theirs)) == pytest.approx(theirs.log_likelihood)
    assert mine.predict(new.assign(x=[1, np.nan, 2, 3]))["mean"].isna().tolist() == [
        False,
        True,
        False,
        False,
    ]


@pytest.mark.slow
def test_a_regression_written_by_hand_has_the_same_posterior():
    data, new = line(), line(4, seed=1)
    mine, theirs = (tp.fit_bayes(model, data, seed=1) for model in (custom(straight), STRAIGHT))
    for name, row in theirs.summary().iterrows():
        assert_posterior(mine, name, row["estimate"], row["sd"])
    assert_allclose(mine.predict(new), theirs.predict(new), atol=0.08)
    table = tp.compare({"mine": mine, "theirs": theirs})
    assert_allclose(*table[["log_evidence", "elpd_loo"]].to_numpy(), atol=0.15)
    assert_allclose(mine.sensitivity()["prior"], theirs.sensitivity()["prior"], rtol=0.3, atol=0.01)
    scores = [
        tp.cross_validate(model, data, folds=2, seed=1)["elpd"] for model in (mine.model, STRAIGHT)
    ]
    assert_allclose(*scores, atol=0.5)
    assert_allclose(
        tp.average({"mine": mine, "theirs": theirs}).predict(new), theirs.predict(new), atol=0.08
    )


def test_the_jacobian_stays_out_of_the_mode():
    model, data = (
        custom(lambda d: pm.Bernoulli("y", pm.Beta("p", 2, 2), observed=d["y"])),
        {"y": [1] * 6 + [0] * 3},
    )
    assert_allclose(tp.fit_ml(model, data).summary().loc["p"][:2], [2 / 3, 0.157135], rtol=1e-5)
    assert estimates(tp.fit_map(model, data))["p"] == pytest.approx(7 / 11)
    heads = tp.fit_ml(model, {"y": [1] * 10})
    assert codes(heads) == {"boundary"}
    assert_allclose(
        heads.summary().loc["p", ["estimate", "lower", "upper"]],
        [1, np.exp(-3.841459 / 20), 1],
        rtol=1e-5,
    )


def test_nist_misra1a_spans_six_powers_of_ten():
    x = [
        77.6,
        114.9,
        141.1,
        190.8,
        239.9,
        289.0,
        332.8,
        378.4,
        434.8,
        477.3,
        536.8,
        593.1,
        689.1,
        760.0,
    ]
    y = [
        10.07,
        14.73,
        17.94,
        23.93,
        29.61,
        35.18,
        40.02,
        44.82,
        50.76,
        55.05,
        61.01,
        66.4,
        75.47,
        81.78,
    ]

    def body(data):
        mean = pm.Normal("b1", 500, 500) * (
            1 - pm.math.exp(-pm.Normal("b2", 1e-4, 1e-4) * data["x"].to_numpy())
        )
        pm.Normal("y", mean, pm.HalfNormal("sigma", 100, initval=5), observed=data["y"])

    assert_allclose(
        estimates(tp.fit_ml(custom(body), {"x": x, "y": y}))[:2],
        [238.94212918, 5.5015643181e-4],
        rtol=1e-8,
    )


def test_a_simplex_with_labels_and_an_empty_class():
    def build(data):
        with pm.Model(coords={"colour": ["red", "green", "blue"]}) as model:
            p = pm.Dirichlet("p", [2, 2, 2], dims="colour")
            pm.Deterministic("odds", p[0] / (1 - p[0]))
            pm.Categorical("y", p, observed=data["y"])
        return model

    fit = tp.fit_ml(tp.Custom(build), {"y": [0] * 5 + [1] * 3 + [2] * 2})
    assert estimates(fit).to_dict() == pytest.approx(
        {"p[red]": 0.5, "p[green]": 0.3, "p[blue]": 0.2, "odds": 1}
    )
    assert_allclose(fit.summary()["sd"][:3], np.sqrt([0.025, 0.021, 0.016]), rtol=1e-6)
    assert_allclose(fit.predict(pd.DataFrame(index=[0])), [[0.5, 0.3, 0.2]])
    assert fit.summary().at["odds", "lower"] > 0
    edge = tp.fit_ml(tp.Custom(build), {"y": [0] * 6 + [1] * 4})
    assert_allclose(estimates(edge)[:3], [0.6, 0.4, 0], rtol=1e-6)
    assert codes(edge) == {"boundary"}


def two_measures(data):
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal(
        "both", pm.Normal("mu", 0, 5, shape=2), chol=chol, observed=data[["x", "y"]].to_numpy()
    )


def test_a_cholesky_factor():
    data = line()
    fit, values = tp.fit_ml(custom(two_measures, outcome=["x", "y"]), data), data[["x", "y"]]
    expected = [*values.mean(), *values.std(ddof=0), values.corr().iloc[0, 1]]
    assert_allclose(
        estimates(fit)[["mu[0]", "mu[1]", "chol_stds[0]", "chol_stds[1]", "chol_corr[0, 1]"]],
        expected,
        rtol=1e-7,
    )
    assert_allclose(
        fit.log_predictive(data.head(3)),
        stats.multivariate_normal(values.mean(), values.cov(ddof=0)).logpdf(values.head(3)),
    )
    table = fit.summary()
    assert_allclose(table.loc["chol_corr[0, 1]"], table.loc["chol_corr[1, 0]"])
    assert_allclose(table.loc["chol_corr[0, 0]"], [1, 0, 1, 1, np.nan], atol=1e-9)
    predicted = fit.predict(pd.DataFrame(index=[0]))
    assert predicted["both[1]", "upper"].item() == pytest.approx(
        expected[1] + 1.96 * expected[3], rel=0.05
    )


@pytest.mark.slow
def test_compiled_nuts_and_the_batched_graph_give_one_posterior():
    nuts, walkers = (
        tp.fit_bayes(custom(straight), line(), 1, sampler=s).summary() for s in ("nuts", "hmc")
    )
    errors = np.hypot(nuts["mcse"], walkers["mcse"])
    assert (abs(nuts["estimate"] - walkers["estimate"]) <= 4.5 * errors).all()
    assert_allclose(nuts["sd"], walkers["sd"], rtol=0.1)


def mixture(ordered):
    def body(data):
        options = (
            {"transform": pm.distributions.transforms.ordered, "initval": [-1, 1]}
            if ordered
            else {}
        )
        mu = pm.Normal("mu", 0, 5, shape=2, **options)
        pm.NormalMixture(
            "y",
            pm.Dirichlet("w", [1, 1]),
            mu,
            pm.HalfNormal("sigma", 2, shape=2),
            observed=data["y"],
        )

    return custom(body)


def test_a_mixture_leaves_its_saddle_and_reports_its_twin():
    data = dataset("datasets/faithful").assign(y=lambda d: d["eruptions"])
    free, ordered = tp.fit_ml(mixture(False), data), tp.fit_ml(mixture(True), data)
    assert free.log_likelihood == pytest.approx(-276.36, abs=0.005)  # mixtools::normalmixEM
    assert_allclose(
        estimates(ordered)[["mu[0]", "mu[1]", "w[0]"]], [2.0186, 4.2733, 0.3484], atol=1e-4
    )
    assert ("multimodal" in codes(free), "multimodal" in codes(ordered)) == (True, False)


@pytest.mark.slow
def test_evidence_counts_only_the_ordered_half_of_the_prior():
    def body(data):
        mu = pm.Normal(
            "mu", 0, 1, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
        )
        pm.Normal("y", mu[data["g"].to_numpy()], 1, observed=data["y"])

    found = tp.fit_bayes(custom(body), {"y": [-1.0, 2.0], "g": [0, 1]}, seed=1).evidence()
    exact = stats.norm.logpdf([-1, 2], 0, 2**0.5).sum() + np.log(2 * special.ndtr(1.5))
    assert found.log_evidence == pytest.approx(exact, abs=4 * found.error)


def test_a_nan_gradient_at_the_start():
    def body(data):
        a = pm.Normal("a", 0, 3, shape=2)
        pm.Normal(
            "y", pm.math.sqrt((a**2).sum()) + a[0] * data["x"].to_numpy(), 1, observed=data["y"]
        )

    fit = tp.fit_ml(custom(body), {"x": [-1.0, 1.0], "y": [2.0, 8.0]})
    assert_allclose(estimates(fit).abs(), [3, 4], rtol=1e-7)


def test_several_observed_variables():
    def body(data):
        rate = pm.HalfFlat("rate")
        pm.Poisson("k", rate, observed=data["k"])
        pm.Exponential("t", rate, observed=data["t"])

    data = pd.DataFrame({"k": [2, 4, 3], "t": [0.2, 0.5, 0.3]})
    fit = tp.fit_ml(custom(body), data)
    assert estimates(fit)["rate"] == pytest.approx(3)
    assert_allclose(
        fit.log_predictive(data),
        stats.poisson.logpmf(data["k"], 3) + stats.expon.logpdf(data["t"], scale=1 / 3),
    )
    predicted = fit.predict(pd.DataFrame(index=["new"])).iloc[0]
    assert_allclose(
        predicted[[("k", "upper"), ("t", "upper")]],
        [stats.poisson.ppf(0.975, 3), -np.log(0.025) / 3],
        rtol=1e-6,
    )


def test_a_potential_must_be_labelled():
    def body(data):
        mu = pm.Flat("mu")
        pm.Potential("pull", -(mu**2))
        pm.Normal("y", mu, 1, observed=data["y"])

    data = {"y": [3.0, 5.0]}
    assert estimates(tp.fit_map(custom(body), data))["mu"] == pytest.approx(2)
    with pytest.raises(tp.TriptychError, match="'pull'"):
        tp.fit_ml(custom(body), data)
    for side, expected in (("prior", 4), ("likelihood", 2)):
        assert estimates(tp.fit_ml(custom(body, potentials={"pull": side}), data))[
            "mu"
        ] == pytest.approx(expected)


def test_a_laplace_prior_gives_exact_zeros():
    def body(data):
        pm.Normal(
            "y",
            pm.Flat("a") + data[["x", "z"]].to_numpy() @ pm.Laplace("b", 0, 0.05, shape=2),
            1,
            observed=data["y"],
        )

    priors = {"Intercept": FLAT, "coefficients": tp.Prior("Laplace", mu=0, b=0.05), "sigma": 1}
    mine, theirs = (
        tp.fit_map(custom(body), line()),
        tp.fit_map(tp.Regression("y ~ x + z", priors=priors), line()),
    )
    assert_allclose(mine.summary(), theirs.summary()[:3], rtol=1e-7)
    assert estimates(mine)["b[1]"] == 0


def test_what_the_data_cannot_identify_is_not_estimated():
    product = custom(
        lambda d: pm.Normal(
            "y", pm.Normal("a", 1) * pm.Normal("b", 1), pm.HalfNormal("s"), observed=d["y"]
        )
    )
    fit = tp.fit_ml(product, line())
    assert "aliased" in codes(fit)
    assert_allclose(estimates(fit), [np.nan, np.nan, line()["y"].std(ddof=0)], rtol=1e-6)
    logistic = custom(
        lambda d: pm.Bernoulli(
            "y", logit_p=pm.Normal("a") + pm.Normal("b") * d["x"].to_numpy(), observed=d["y"]
        )
    )
    separated = tp.fit_ml(logistic, {"y": [0, 0, 0, 1, 1, 1], "x": [1, 2, 3, 4, 5, 6]})
    assert estimates(separated).tolist() == [-np.inf, np.inf]
    exact = tp.fit_ml(custom(straight), line().assign(y=lambda d: 1 + d["x"]))
    assert (estimates(exact)["sigma"], codes(exact)) == (0, {"boundary"})


def centred(data):
    codes_, names = pd.factorize(data["school"])
    pm.modelcontext(None).add_coord("school", names)
    theta = pm.Normal("theta", pm.Normal("mu", 0, 10), pm.HalfCauchy("tau", 5), dims="school")
    pm.Normal("y", theta[codes_], data["se"].to_numpy(), observed=data["y"])


def non_centred(data):
    effects = pm.Normal("mu", 0, 10) + pm.HalfCauchy("tau", 5) * pm.Normal("theta", shape=len(data))
    pm.Normal("y", effects, data["se"].to_numpy(), observed=data["y"])


@pytest.mark.parametrize("body", [centred, non_centred])
def test_the_eight_schools(body):
    for method in (tp.fit_ml, tp.fit_map):
        with pytest.raises(tp.NoEstimateError, match=r"integrate=\['theta'\]"):
            method(custom(body), SCHOOLS)
    fit, precision = tp.fit_ml(custom(body, integrate=["theta"]), SCHOOLS), SCHOOLS["se"] ** -2
    assert_allclose(estimates(fit), [np.average(SCHOOLS["y"], weights=precision), 0], rtol=1e-6)
    assert fit.summary().at["mu", "sd"] == pytest.approx(precision.sum() ** -0.5, rel=1e-4)
    assert codes(fit) == {"boundary"}
    expected = stats.norm.logpdf(SCHOOLS["y"], 5, np.hypot(SCHOOLS["se"], 7)).sum()
    assert fit.log_likelihood_at({"mu": 5, "tau": 7}) == pytest.approx(expected)


def test_integrating_matches_the_formula():
    def body(data):
        herd, names = pd.factorize(data["herd"])
        effect = pm.Normal("effect", 0, pm.HalfNormal("sd"), shape=len(names))
        pm.Binomial(
            "incidence",
            data["size"].to_numpy(),
            logit_p=pm.Normal("a") + effect[herd],
            observed=data["incidence"],
        )

    data, new = dataset("lme4/cbpp"), pd.DataFrame({"herd": [3, 99], "size": 20})
    mine = tp.fit_ml(custom(body, integrate="effect"), data)
    theirs = tp.fit_ml(
        tp.Regression("incidence ~ (1 | herd)", "binomial", trials="size", laplace=True), data
    )
    assert mine.log_likelihood == pytest.approx(theirs.log_likelihood, abs=1e-7)
    assert_allclose(mine.summary().loc[["a", "sd"]].iloc[:, :2], theirs.summary().iloc[:, :2], 1e-4)
    assert_allclose(mine.group_effects(), theirs.group_effects(), rtol=1e-3)
    assert_allclose(mine.predict(new), theirs.predict(new), rtol=0.01)


@pytest.mark.slow
def test_fit_returns_the_methods_that_exist():
    fits = tp.fit(custom(non_centred), SCHOOLS, seed=1)
    assert fits.methods == ("bayes",)
    assert "integrate=" in repr(fits)
    tau = np.geomspace(1e-3, 300, 3000)
    heights = [
        stats.multivariate_normal(cov=np.diag(SCHOOLS["se"] ** 2 + t**2) + 100).pdf(SCHOOLS["y"])
        for t in tau
    ]
    weights = heights * stats.halfcauchy.pdf(tau, scale=5) * tau
    assert (
        abs(estimates(fits.bayes)["tau"] - np.average(tau, weights=weights))
        < 5 * fits.bayes.summary().at["tau", "mcse"]
    )
    draws = fits.bayes.simulate({"se": [1e-3, 1e-3]}, seed=1)
    assert (draws.iloc[0] - draws.iloc[1]).std() > 3


@pytest.mark.slow
def test_discrete_latent_variables():
    model = custom(lambda d: pm.Normal("y", 2.0 * pm.Bernoulli("on", 0.3), 2, observed=d["y"]))
    fits = tp.fit(model, {"y": [1.0, 2.0, 2.5]}, seed=1)
    assert "discrete 'on'" in fits.missing["map"]
    chance = special.expit(
        special.logit(0.3)
        + (stats.norm.logpdf([1, 2, 2.5], 2, 2) - stats.norm.logpdf([1, 2, 2.5], 0, 2)).sum()
    )
    assert abs(estimates(fits.bayes)["on"] - chance) < 5 * fits.bayes.summary().at["on", "mcse"]


@pytest.mark.slow
def test_nuts_starts_in_every_mode():
    fit = tp.fit_bayes(
        custom(lambda d: pm.Normal("y", pm.Normal("a", 0, 3) ** 2, 0.3, observed=d["y"])),
        {"y": [4.0, 4.2]},
        seed=1,
    )
    assert {"multimodal", "not_converged"} <= codes(fit)


def test_new_rows_that_would_change_the_model_are_refused():
    def body(data):
        x = data["x"].to_numpy()
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * (x - x.mean()), 1, observed=data["y"])

    fit = tp.fit_ml(custom(body), line())
    assert fit.predict(line())["mean"].mean() == pytest.approx(line()["y"].mean())
    with pytest.raises(tp.ModelError, match="learns from its rows"):
        fit.predict({"x": [3.0]})


def test_levels_keep_their_codes_and_unseen_ones_are_nan():
    def body(data):
        names, codes_ = np.unique(data["g"], return_inverse=True)
        pm.modelcontext(None).add_coord("g", names)
        pm.Normal("y", pm.Normal("mean", dims="g")[codes_], 1, observed=data["y"])

    with pytest.warns(tp.TriptychWarning, match="unseen_level"):
        predicted = tp.fit_ml(custom(body), line()).predict({"g": ["c", "aa"]})
    assert_allclose(predicted["mean"], [line().groupby("g")["y"].mean()["c"], np.nan])


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (tp.Custom(lambda data: None), "must return"),
        (custom(lambda d: pm.Normal("a")), "no observed"),
        (custom(lambda d: pm.Normal("y", pm.Normal("a"), observed=d["why"])), "KeyError.*'why'"),
        (custom(straight, integrate=["thta"]), "'thta'"),
        (
            custom(lambda d: pm.Gamma("y", pm.HalfNormal("a"), 1, observed=d["y"])),
            "zero probability",
        ),
    ],
)
def test_bad_models_are_explained(model, words):
    with pytest.raises(tp.TriptychError, match=words):
        tp.fit_ml(model, line())


def test_fractional_counts_are_not_truncated():
    model = custom(lambda d: pm.Poisson("k", pm.HalfNormal("rate", 5), observed=d["k"]))
    with pytest.raises(tp.DataError, match=r"'k' has 1.9 in row 1"):
        tp.fit_ml(model, {"k": [1, 1.9]})
    with pytest.raises(tp.DataError, match=r"'k' has 2.7"):
        tp.fit_ml(model, {"k": [1, 2]}).log_predictive({"k": [2.7]})


def test_a_build_that_sorts_cannot_predict():
    fit = tp.fit_ml(custom(lambda data: straight(data.sort_values("x"))), line().sort_values("x"))
    with pytest.raises(tp.ModelError, match="reorders"):
        fit.predict({"x": [100.0, 50.0]})


def test_an_observed_predictor_is_taken_as_given():
    def body(data):
        x = pm.Normal("x", pm.Flat("centre"), 1, observed=data["x"])
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, 1, observed=data["y"])

    predicted = tp.fit_ml(custom(body, outcome="y"), line()).predict({"x": [10.0]})
    assert predicted["mean"].item() == pytest.approx(
        np.polyval(np.polyfit(line()["x"], line()["y"], 1), 10)
    )


def test_a_column_of_indices_with_gaps():
    model = custom(
        lambda d: pm.Normal("y", pm.Flat("a", shape=2)[d["i"].to_numpy()], 1, observed=d["y"])
    )
    fit = tp.fit_ml(model, {"i": [0, 1, np.nan, 1], "y": [1.0, 4.0, 9.0, 6.0]})
    assert_allclose(fit.predict({"i": [1, np.nan, 0]})["mean"], [5, np.nan, 1])
    with pytest.raises(tp.DataError, match="index 5"):
        fit.predict({"i": [5]})


def test_an_unseen_level_does_not_wrap_round_to_the_last():
    def body(data):
        places = pd.Index(["a", "b", "c"]).get_indexer(data["g"])
        pm.Normal("y", pm.Flat("mean", shape=3)[places], 1, observed=data["y"])

    assert tp.fit_ml(custom(body), line()).predict({"g": ["z", "c"]})["mean"].isna().tolist() == [
        True,
        False,
    ]


def test_random_folds_are_refused_where_order_matters():
    trend = custom(lambda d: pm.Normal("y", pm.Flat("b") * np.arange(len(d)), 1, observed=d["y"]))
    with pytest.raises(tp.ModelError, match="order of its rows"):
        tp.cross_validate(trend, line())
