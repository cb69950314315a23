"""Whom a mean is of, and how uncertain it is, in models with groups."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats
from shared import dataset, estimates

import triptych as tp

OATS = "`yield` ~ Variety + nitro + (1 | Block/Variety)"


@pytest.mark.parametrize("reml", [False, True])
def test_an_unbalanced_split_plot_has_lmertests_intervals(reml):
    """lmerTest 3.1-3 on nlme's Oats, less six rows."""
    data = dataset("nlme/Oats").drop([0, 1, 2, 16, 29, 54])
    fit = tp.fit_ml(tp.Regression(OATS, reml=reml), data)
    table = fit.summary()[:4]
    assert_allclose(table["sd"], [8.28386279, 7.72004490, 7.87011246, 6.85639659], rtol=1e-5)
    assert_allclose(table["lower"], [64.9838103, -12.6404248, -25.5380212, 58.1163027], rtol=1e-5)
    assert_allclose(fit.effects("Variety"), table[1:3], rtol=1e-6)
    assert_allclose(fit.effects("nitro", groups="fitted"), table[3:], rtol=1e-5)
    row = fit.predict({"Variety": ["Marvellous"], "nitro": [0.4]})
    assert_allclose(row[["mean_lower", "mean_upper"]], [[98.8546973, 135.11196]], rtol=1e-5)
    assert (fit.log_likelihood == pytest.approx(-263.854383, abs=1e-5)) == reml


def test_a_paired_design_gives_the_paired_t():
    data = dataset("datasets/sleep")
    row = tp.fit_ml(tp.Regression("extra ~ group + (1 | ID)"), data).summary(0.9).loc["group"]
    test = stats.ttest_rel(*(data.loc[data["group"] == g, "extra"] for g in (2, 1)))
    assert_allclose(row[["lower", "upper"]], test.confidence_interval(0.9), rtol=1e-6)


def test_reml_without_groups():
    data = dataset("datasets/cars")
    fit, theirs = (
        tp.fit_ml(tp.Regression("dist ~ speed", reml=True), data),
        smf.ols("dist ~ speed", data).fit(),
    )
    assert_allclose(
        fit.summary()[["lower", "upper"]],
        tp.fit_ml(tp.Regression("dist ~ speed"), data).summary()[["lower", "upper"]],
    )
    assert estimates(fit)["sigma"] == pytest.approx(theirs.scale**0.5)
    assert fit.log_likelihood == pytest.approx(-204.862317)  # R's logLik(REML=TRUE)
    spread = tp.fit_ml(tp.Regression("dist ~ speed; sigma ~ speed", reml=True), data)
    assert spread.log_likelihood == pytest.approx(-201.676734)  # nlme's gls with varExp
    assert estimates(spread)["speed"] == pytest.approx(3.53888979, rel=1e-5)


def test_reml_fits_compare_only_with_the_same_fixed_effects():
    data = dataset("lme4/sleepstudy")

    def fit(right, reml=True):
        return tp.fit_ml(tp.Regression(f"Reaction ~ {right}", reml=reml), data)

    own = fit("Days + (1 | Subject)")
    assert tp.compare({"a": own, "b": fit("Days + (Days | Subject)")})["aic"].idxmin() == "b"
    for other in (fit("1 + (1 | Subject)"), fit("Days + (1 | Subject)", reml=False)):
        with pytest.raises(tp.ModelError, match="same outcome and fixed effects"):
            tp.compare({"a": own, "b": other})
    with pytest.raises(tp.ModelError, match="gaussian"):
        tp.Regression("y ~ x", "poisson", reml=True)


def test_means_and_effects_carry_the_joint_covariance():
    """Henderson's equations give it whole, where the variances are known."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"a": rng.permutation(60) % 9, "b": np.arange(60) % 4, "x": rng.normal(size=60)}
    )
    data["y"] = rng.normal(size=60)
    priors = {"sigma": 1, "group_sd": 2, "group_cor": 0}
    fit = tp.fit_ml(tp.Regression("y ~ x + (1 + x | a) + (1 | b)", priors=priors), data)

    def columns(rows):
        a, b, x = np.eye(9)[rows["a"]], np.eye(4)[rows["b"]], rows[["x"]].to_numpy()
        return np.hstack([x**0, x, a, a * x, b])

    precision = columns(data).T @ columns(data) + np.diag([0, 0, *[0.25] * 22])
    covariance = np.linalg.inv(precision)
    new = pd.DataFrame({"a": np.arange(36) % 9, "b": np.arange(36) // 9, "x": 1.5})
    table, C = fit.predict(new), columns(new)
    errors = (table["mean_upper"] - table["mean"]) / stats.norm.ppf(0.975)
    assert_allclose(errors, np.diag(C @ covariance @ C.T) ** 0.5, rtol=1e-5)
    assert_allclose(fit.group_effects()["sd"], np.diag(covariance)[2:] ** 0.5, rtol=1e-5)
    change = (columns(data.assign(x=1)) - columns(data.assign(x=0))).mean(axis=0)
    assert fit.effects("x", groups="fitted")["sd"].item() == pytest.approx(
        (change @ covariance @ change) ** 0.5, rel=1e-5
    )


@pytest.mark.parametrize(
    ("formula", "family", "inverse"),
    [
        ("I(y > 1) ~ x + (1 + x | g)", "bernoulli", special.expit),
        ("y ~ x + (1 + x | g)", "poisson", np.exp),
    ],
)
def test_typical_and_population_means(formula, family, inverse):
    rng, g = (
        np.random.default_rng(0),
        np.arange(900) // 10,
    )  # groups enough for ML and Bayes to agree
    x = rng.normal(size=900)
    data = {
        "y": rng.poisson(np.exp(rng.normal(0, 0.8, 90)[g] + rng.normal(0.3, 0.4, 90)[g] * x)),
        "x": x,
        "g": g,
    }
    fits = tp.fit(tp.Regression(formula, family), data, seed=1, draws=250)

    def population(a, b, s, t, rho):
        z, weights = special.roots_hermitenorm(80)
        sd = np.sqrt(s**2 + 2 * s * t * rho + t**2)
        return (
            inverse(np.reshape(a + b, (-1, 1)) + np.reshape(sd, (-1, 1)) * z)
            @ weights
            / weights.sum()
        )

    theta, new = estimates(fits.ml), {"x": [1.0], "g": [3]}
    assert fits.ml.predict(new, groups="typical")["mean"].item() == pytest.approx(
        inverse(theta.iloc[:2].sum())
    )
    table = fits.predict(new, groups="population")
    assert table.equals(fits.predict({"x": [1.0]}))
    assert table["ml", "mean"].item() == pytest.approx(population(*theta).item(), rel=1e-6)
    draws = population(*fits.bayes._result.flat[:, :5].T)
    assert_allclose(
        table["bayes"].iloc[0, :3], [draws.mean(), *np.quantile(draws, [0.025, 0.975])], rtol=1e-3
    )
    assert_allclose(table["ml"].iloc[0, :3], table["bayes"].iloc[0, :3], rtol=0.15)
    simulated = fits.ml.simulate({"x": [1.0] * 3, "g": [3, 3, 4]}, 20_000, 1, "population")
    assert_allclose(
        simulated.mean(axis=1), table["ml", "mean"].item(), atol=5 * simulated.sem(axis=1).max()
    )
    correlations = np.corrcoef(simulated)
    assert correlations[0, 1] > 0.15 > 3 * abs(correlations[0, 2])
    line = fits.plot_predictions("x").axes[0].lines[0]
    assert_allclose(line.get_ydata(), fits.ml.predict({"x": line.get_xdata()})["mean"])
    with pytest.raises(tp.ModelError, match="Did you mean 'typical'"):
        fits.predict(new, groups="typicl")
    with pytest.raises(tp.DataError, match="'g'"):
        fits.predict({"x": [1.0]}, groups="fitted")


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("datasets/Loblolly", "height ~ age + (1 | Seed)"),
        ("lme4/Dyestuff", "Yield ~ (1 | Batch)"),
        ("nlme/Orthodont", "distance ~ age + (1 | Subject)"),
    ],
)
def test_an_sds_interval_follows_its_profile(name, formula):
    fit = tp.fit_ml(tp.Regression(formula), data := dataset(name))
    row = fit.summary().iloc[-1]
    for end in row[["lower", "upper"]]:
        fall = (
            fit.log_likelihood
            - tp.fit_ml(tp.Regression(formula, priors={row.name: end}), data).log_likelihood
        )
        level = stats.chi2.cdf(2 * fall, 1)
        assert 0.93 < level < 0.98 or (end == 0 and level < 0.98)


def test_predicting_a_few_rows_of_many_groups_takes_little_memory():
    rng, g = np.random.default_rng(0), np.arange(20_000) // 2
    data = {"y": rng.normal(size=10_000)[g] + rng.normal(size=20_000), "g": g}
    fits = tp.fit(tp.Regression("y ~ (1 | g)"), data, seed=1, draws=100)
    tracemalloc.start()
    try:
        assert fits.predict({"g": [*range(9), -1]}).notna().all(axis=None)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def split_plot(rng):
    block, whole, sub = np.indices((4, 3, 3)).reshape(3, -1)
    y = whole + 0.5 * sub + rng.normal(size=4)[block] + rng.normal(size=12)[3 * block + whole]
    data = {"y": rng.normal(y, 0.7), "block": block, "whole": whole, "sub": sub}
    model = tp.Regression("y ~ C(whole) + sub + (1 | block/whole)")
    return model, data, {"C(whole)[T.1]": 1, "sub": 0.5}, "whole", [1, 2]


def trial(rng):
    person, visit = np.indices((16, 4)).reshape(2, -1)[:, rng.random(64) < 0.9]
    level, slope = rng.normal(0, [[1], [0.5]], (2, 16))[:, person]
    y = level + (slope + 0.5 * (person % 2)) * visit
    data = {"y": rng.normal(y, 0.5), "person": person, "visit": visit, "arm": person % 2}
    model = tp.Regression("y ~ arm * visit + (1 + visit | person)")
    return model, data, {"arm": 0, "visit": 0, "arm:visit": 0.5}, "arm", [0.5 * visit.mean()]


def pairs(rng):
    pair, arm = np.indices((150, 2)).reshape(2, -1)
    y = arm + rng.normal(0, 2, 150)[pair] > rng.logistic(size=300)
    model = tp.Regression("y ~ C(arm) + (1 | pair)", "bernoulli")
    effect = stats.norm(1, 2).expect(special.expit) - 0.5
    return (
        model,
        {"y": y, "pair": pair, "arm": arm},
        {"Intercept": 0, "C(arm)[T.1]": 1},
        "arm",
        [effect],
    )


def coverage(design, runs):
    rng, covered = np.random.default_rng(0), []
    for _ in range(runs):
        model, data, truth, column, effects = design(rng)
        fit = tp.fit_ml(model, data)
        # No sd's interval is asked for, and the profile of one at zero would take most of the time.
        fit._result._profiles[0.95] = {}
        table = pd.concat([fit.summary().loc[list(truth)], fit.effects(column)])
        covered.append(
            pd.Series([*truth.values(), *effects], table.index).between(
                table["lower"], table["upper"]
            )
        )
    return np.sum(covered, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("design", [split_plot, trial, pairs])
def test_intervals_cover(design):
    counts, (least, most) = coverage(design, 100), stats.binom.interval(1 - 1e-3, 100, 0.95)
    assert ((least <= counts) & (counts <= most)).all(), counts
