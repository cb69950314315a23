"""The same questions, put to conjugate segments and to a user's own model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from shared import dataset, estimates, line, normal

import triptych as tp

ARMS = pd.DataFrame(
    {"arm": list("abab"), "land": list("uuvv"), "k": [30, 45, 200, 230], "n": [100, 110, 900, 890]}
)


def test_the_lift_of_an_arm_is_an_integral():
    fits = tp.fit(tp.BetaBinomial(1, 1, "k", "n", by="arm"), ARMS[:2], seed=1)
    a, b = stats.beta(31, 71), stats.beta(46, 66)
    row = fits.bayes.effects("arm", scale="lift", above=0.02).iloc[0]

    def chance(lift):
        return integrate.quad(lambda p: a.pdf(p) * b.sf(p * (1 + lift)), 0, 1)[0]

    assert_allclose(
        [*map(chance, [0.02, row.lower, row.upper])], [row.probability, 0.975, 0.025], atol=0.004
    )
    assert_allclose(fits.bayes.means("arm", above=0.35)["probability"], [a.sf(0.35), b.sf(0.35)])
    for method in fits.methods:
        assert_allclose(fits[method].means("arm"), fits[method].summary().iloc[:, :4], 1e-6)
    katz = np.sqrt(1 / 30 - 1 / 100 + 1 / 45 - 1 / 110) * stats.norm.ppf([0.025, 0.975])
    ends = fits.ml.effects("arm", scale="ratio")[["lower", "upper"]]
    assert_allclose(ends.iloc[0], 45 / 110 / 0.3 * np.exp(katz))


def test_segments_are_weighted_by_their_trials_as_rows_are():
    fits = tp.fit(tp.BetaBinomial(1, 1, "k", "n", by=["arm", "land"]), ARMS, seed=1)
    rows = ARMS.loc[ARMS.index.repeat(ARMS["n"])]
    rows = rows.assign(y=rows.groupby(level=0).cumcount() < rows["k"])
    saturated = tp.fit_ml(tp.Regression("y ~ arm * land", "bernoulli"), rows)
    for options in ({}, {"by": "land"}, {"scale": "odds_ratio"}):
        expected = saturated.effects("arm", **options)
        assert_allclose(fits.ml.effects("arm", **options), expected, 1e-5)
        assert_allclose(fits.bayes.effects("arm", **options)["sd"], expected["sd"], 0.03)
    assert_allclose(fits.ml.test("arm"), saturated.test(["arm", "arm:land"]), 1e-6)
    evidence = special.betaln(ARMS["k"] + 1, ARMS["n"] - ARMS["k"] + 1).sum()
    pooled = ARMS.groupby("land")[["k", "n"]].sum()
    evidence -= special.betaln(pooled["k"] + 1, pooled["n"] - pooled["k"] + 1).sum()
    assert fits.test().loc["arm", ("bayes", "log_bayes_factor")] == pytest.approx(evidence)
    for fit in (fits.ml, fits.bayes):
        total = fit.simulate(ARMS, 8000, seed=1, of="mean").mean()
        assert total.std() == pytest.approx(fit.means(data=ARMS)["sd"].item(), rel=0.04)


def test_an_arm_that_a_test_lacks_has_no_effect_there():
    fit = tp.fit_bayes(tp.BetaBinomial(1, 1, "k", "n", by=["arm", "land"]), ARMS[:3], seed=1)
    with pytest.warns(tp.TriptychWarning, match="unseen_level"):
        assert fit.effects("arm", by="land")["estimate"].isna().tolist() == [False, True]


def test_two_normal_arms_are_welchs_test_and_pool_exactly():
    data = dataset("datasets/chickwts")
    fits = tp.fit(tp.NormalInverseGamma(250, 0.1, 2, 3000, "weight", by="feed"), data, seed=1)
    weights = dict([*data.groupby("feed")["weight"]])
    peer = stats.ttest_ind(weights["linseed"], weights["casein"], equal_var=False)
    row = fits.ml.effects("feed", between=("casein", "linseed")).iloc[0]
    assert_allclose(row[["lower", "upper", "p_value"]], [*peer.confidence_interval(), peer.pvalue])
    gap = fits.ml.derive(lambda p: p["linseed", "mu"] - p["mu[casein]"]).iloc[0]
    assert_allclose(gap, row[:4])
    one = tp.fit(tp.NormalInverseGamma(250, 0.1, 2, 3000, "weight"), data)
    table = fits.test().loc["feed"]
    assert table["ml", "statistic"] == pytest.approx(
        2 * (fits.ml.log_likelihood - one.ml.log_likelihood)
    )
    assert table["bayes", "log_bayes_factor"] == pytest.approx(
        fits.evidence().log_evidence - one.evidence().log_evidence
    )
    assert one.ml.summary().loc["mu", "p_value"] == pytest.approx(
        stats.ttest_1samp(data["weight"], 0).pvalue
    )
    standard = data.groupby("feed")["weight"].transform(stats.zscore)
    assert_allclose(fits.residuals(data)["ml"], standard)


def test_shares_of_classes_are_correlated():
    fits = tp.fit(tp.DirichletMultinomial(1), list("aaaaabbbcc"), seed=1)
    assert_allclose(fits.bayes.covariance(), stats.dirichlet([6, 4, 3]).cov())
    assert_allclose(fits.ml.covariance(), stats.multinomial(10, [0.5, 0.3, 0.2]).cov() / 100)
    sds = fits.derive(lambda p: p["p"][:, 0] - p["p"][:, 1]).xs("sd", axis=1, level=1).iloc[0]
    for method, sd in sds.items():
        assert sd**2 == pytest.approx(
            [1, -1, 0] @ fits[method].covariance().to_numpy() @ [1, -1, 0], rel=0.02
        )


def test_the_mean_wait_and_censored_residuals():
    data = pd.DataFrame(
        {"t": [1.0, 2, 4, 3, 9, 6], "seen": [1, 1, 0, 1, 1, 1], "arm": list("aaabbb")}
    )
    fits = tp.fit(tp.GammaExponential(2, 1, "t", event="seen", by="arm"), data, seed=1)
    assert_allclose(
        fits.bayes.means("arm")["upper"], stats.invgamma([4, 5], scale=[8, 19]).ppf(0.975)
    )
    assert fits.ml.effects("arm", scale="ratio")["estimate"].item() == pytest.approx(6 / 3.5)
    floor = special.ndtri(stats.expon.cdf(4, scale=3.5))
    assert min(fits.ml.residuals(data, seed)[2] for seed in range(50)) == pytest.approx(
        floor + 0.1, abs=0.1
    )


def poisson(data):
    with pm.Model() as model:
        a, x, b = (pm.Normal(name, 0, 2, initval=0.1) for name in ("Intercept", "x", "b"))
        eta = a + x * data["x"].to_numpy() + b * (data["g"] == "b").to_numpy()
        pm.Poisson("k", pm.math.exp(eta), observed=data["k"])
    return model


def test_a_custom_model_answers_as_the_same_regression_does():
    data = line(80).assign(k=lambda d: np.floor(np.exp(d["y"] / 4)).astype(int))
    data = data[data["g"] != "c"]
    ours = tp.fit(tp.Custom(poisson), data, seed=1)
    priors = {"Intercept": normal(0, 2), "coefficients": normal(0, 2)}
    theirs = tp.fit(tp.Regression("k ~ x + g", "poisson", priors=priors), data, seed=1)
    for ask in (
        lambda fits: fits.means("g", at={"x": [0, 1.5]}),
        lambda fits: fits.effects("x", by="g"),
        lambda fits: fits.effects("g", scale="ratio"),
        lambda fits: fits.derive(lambda p: p["x"] / p["Intercept"].clip(-9, -1)),
    ):
        mine, expected = ask(ours), ask(theirs)
        assert mine.index.equals(expected.index)
        assert_allclose(mine[["ml", "map"]], expected[["ml", "map"]], 1e-4, 1e-9)
        assert (
            abs(mine["bayes"] - expected["bayes"]).max(axis=1) < 0.25 * expected["bayes", "sd"]
        ).all()
    assert_allclose(ours.test(["x"]).iloc[0, :4], theirs.test("x").iloc[0, :4], 1e-5)
    assert_allclose(
        ours.bayes.test("b")["bayes_factor"], theirs.bayes.test("g")["bayes_factor"], 0.05
    )
    assert stats.spearmanr(ours.residuals()["bayes"], theirs.residuals()["bayes"])[0] > 0.4
    total = ours.simulate(draws=4000, seed=1, of="mean").mean().groupby("method").std()
    assert total["bayes"] == pytest.approx(ours.bayes.means()["sd"].item(), rel=0.05)
    theta = stats.multivariate_normal(estimates(ours.ml), ours.ml.covariance(), seed=0).rvs(20_000)
    X = np.column_stack([np.ones(len(data)), data["x"], data["g"] == "b"])
    assert total["ml"] == pytest.approx(np.exp(theta @ X.T).mean(axis=1).std(), rel=0.05)


def test_a_custom_models_codes_and_order_are_respected():
    data = line(30).assign(code=np.arange(30) % 3)

    def coded(data):
        with pm.Model() as model:
            levels = pm.Normal("levels", 0, 5, shape=3)
            pm.Normal("y", levels[data["code"].to_numpy().astype(int)], 1, observed=data["y"])
        return model

    def accumulated(data):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("b") * data["x"].cumsum().to_numpy(), 1, observed=data["y"])
        return model

    fit = tp.fit_ml(tp.Custom(coded), data)
    gap = data.groupby("code")["y"].mean().diff()[2]
    assert fit.effects("code", between=(1, 2))["estimate"].item() == pytest.approx(gap)
    with pytest.raises(tp.ModelError, match="between="):
        fit.effects("code")
    series = tp.fit_ml(tp.Custom(accumulated), data)
    assert series.means()["estimate"].item() == pytest.approx(series.predict()["mean"].mean())
    with pytest.raises(tp.ModelError, match="order of its rows"):
        series.effects("x")
