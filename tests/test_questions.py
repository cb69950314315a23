"""Means, effects, derived quantities, tests and residuals of regressions."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from family_cases import USUAL_LINKS, distribution, simulate
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import integrate, special, stats
from shared import dataset, estimates, line, normal

import triptych as tp

FOUR = ["estimate", "sd", "lower", "upper"]


@pytest.fixture(scope="module")
def births():
    data = dataset("MASS/birthwt")
    return data, tp.fit(tp.Regression("low ~ age + lwt + C(race) + smoke", "bernoulli"), data, 1)


@pytest.fixture(scope="module")
def chicks():
    model = tp.Regression("weight ~ Time * C(Diet) + (Time | Chick)", reml=True)
    return tp.fit_ml(model, dataset("datasets/ChickWeight"))


def test_slopes_and_contrasts_by_subgroup_are_emmeans(chicks):
    """emtrends and contrast(emmeans(...), "trt.vs.ctrl") of lmer's fit, in R 4.2.2."""
    slopes = chicks.effects("Time", by="Diet")
    assert_allclose(slopes["estimate"], [6.276995, 8.609136, 11.422871, 9.531971], 1e-4)
    assert slopes["lower"].iloc[0] == pytest.approx(4.745363, rel=2e-3)
    contrasts = chicks.effects("Diet", at={"Time": [10, 20]})
    assert contrasts.index.names == ["Time", "effect"]
    assert_allclose(contrasts.loc[(20, "2 - 1")][:2], [41.61516, 21.796707], 1e-3)


@pytest.mark.parametrize(
    ("scale", "linked", "back"),
    [
        ("difference", lambda m: m, lambda x: x),
        ("ratio", np.log, np.exp),
        ("lift", np.log, np.expm1),
        ("odds_ratio", special.logit, np.exp),
    ],
)
def test_each_scale_by_hand(births, scale, linked, back):
    data, fits = births
    peer = smf.logit("low ~ age + lwt + C(race) + smoke", data).fit(disp=0)
    X, own = peer.model.exog.copy(), (data["race"] == 3).to_numpy()

    def contrast(beta):
        risks = [special.expit(np.c_[X[own, :-1], np.full(own.sum(), v)] @ beta.T) for v in (0, 1)]
        return linked(risks[1].mean(axis=0)) - linked(risks[0].mean(axis=0))

    value = contrast(peer.params.to_numpy())
    gradient = sm.tools.numdiff.approx_fprime(peer.params.to_numpy(), contrast, centered=True)
    sd = np.sqrt(gradient @ peer.cov_params() @ gradient)
    table = fits.effects("smoke", by="race", between=(0, 1), scale=scale, above=back(0.2)).loc[3]
    expected = back(value + stats.norm.ppf([0.5, 0.025, 0.975]) * sd)
    assert_allclose(table["ml"][["estimate", "lower", "upper"]].iloc[0], expected, 1e-5)
    assert table["ml", "p_value"].item() == pytest.approx(2 * stats.norm.sf(value / sd), rel=1e-4)
    draws = fits.idata.posterior.to_dataset()[list(peer.params.index)].to_dataframe()
    effect = contrast(draws.to_numpy())
    by_draws = [
        back(effect).mean(),
        *np.quantile(back(effect), [0.025, 0.975]),
        (effect > 0.2).mean(),
    ]
    assert_allclose(table["bayes"].drop(columns="sd").iloc[0], by_draws, 1e-9)
    assert table["map", "probability"].item() == pytest.approx(by_draws[-1], abs=0.03)
    assert "probability" not in table["ml"]


def test_a_slopes_ratio_under_a_log_link_is_its_coefficients():
    data = dataset("MASS/epil")
    fit = tp.fit_ml(tp.Regression("y ~ age + trt", "negativebinomial"), data)
    row = fit.summary(exponentiate=True).loc["age"]
    assert row["ratio_of"] == "rates"
    assert_allclose(fit.effects("age", scale="ratio").iloc[0], row.iloc[:5].astype(float), 1e-5)


@pytest.mark.parametrize("case", USUAL_LINKS, ids=str)
def test_one_rows_mean_is_its_prediction_and_its_draws_agree(case):
    data = simulate(case, 200)
    fits, row = tp.fit(case.model(), data, seed=1, draws=500), data.iloc[[3]]
    for fit in (fits.ml, fits.bayes):
        means, predicted = fit.means(data=row), fit.predict(row)
        classes = case.family in ("ordinal", "categorical")
        assert_allclose(means["estimate"], predicted.iloc[0, : len(means)], 1e-9)
        assert_allclose(fit.predict(row, intervals=False), predicted.iloc[:, : len(means)], 1e-9)
        if not classes:
            assert_allclose(
                means[["lower", "upper"]], predicted[["mean_lower", "mean_upper"]], 1e-5
            )
        draws = fit.simulate(row, 4000, seed=1, of="mean").to_numpy().reshape(len(means), -1)
        inside = (draws > means[["lower"]].to_numpy()) & (draws < means[["upper"]].to_numpy())
        assert_allclose(inside.mean(axis=1), 0.95, atol=0.015)


@pytest.mark.parametrize("case", USUAL_LINKS, ids=str)
def test_residuals_of_a_right_model_are_standard_normal(case):
    data = simulate(case, 1500)
    fit = tp.fit_ml(case.model(), data)
    found = fit.residuals(seed=2)
    assert found.index.equals(data.index)
    assert stats.kstest(found, "norm").pvalue > 1e-3
    if case.grid.dtype.kind == "f":
        seen, law = data["seen"] == 1, distribution(case, estimates(fit), data)
        assert_allclose(found[seen], special.ndtri(law.cdf(data["y"]))[seen], atol=1e-7)


def test_residuals_keep_their_digits_far_out():
    fit = tp.fit_ml(tp.Regression("y ~ 1", priors={"Intercept": 0, "sigma": 1}), line())
    assert_allclose(fit.residuals({"y": [-30, 12, np.nan]}), [-30, 12, np.nan])


def test_intervals_of_a_risk_ratio_cover():
    rng, model, covered = np.random.default_rng(0), tp.Regression("y ~ x + arm", "bernoulli"), []
    data = pd.DataFrame({"x": rng.normal(size=300), "arm": rng.integers(0, 2, 300)})
    truth = np.divide(*(special.expit(data["x"] - 1 + arm).mean() for arm in (1, 0)))
    for _ in range(200):
        y = rng.random(300) < special.expit(data["x"] - 1 + data["arm"])
        row = tp.fit_ml(model, data.assign(y=y)).effects("arm", between=(0, 1), scale="ratio")
        covered.append(row["lower"].item() < truth < row["upper"].item())
    assert np.mean(covered) == pytest.approx(0.95, abs=0.04)


def test_means_by_a_grouping_are_of_its_groups(chicks):
    data = dataset("datasets/ChickWeight")
    own = chicks.predict()["mean"].groupby(data["Chick"]).mean()
    assert_allclose(chicks.means(by="Chick")["estimate"], own)
    row = data.iloc[[5]]
    ends = chicks.means(data=row, groups="fitted")[["lower", "upper"]]
    assert_allclose(ends, chicks.predict(row)[["mean_lower", "mean_upper"]], 1e-6)
    draws = chicks.simulate(data[data["Chick"] == 1], 8000, seed=1, of="mean").mean()
    assert draws.std() == pytest.approx(chicks.means(by="Chick").loc[1, "sd"], rel=0.04)


def test_a_new_group_counts_as_the_population():
    data = dataset("lme4/cbpp")
    fit = tp.fit_ml(
        tp.Regression("incidence ~ period + (1 | herd)", "binomial", trials="size"), data
    )
    new = data.head(4).assign(herd=[1, 1, 98, 99])
    parts = fit.means(data=new[:2], groups="fitted"), fit.means(data=new[2:])
    expected = np.mean([own["estimate"].item() for own in parts])
    assert fit.means(data=new, groups="fitted")["estimate"].item() == pytest.approx(expected)
    draws = fit.simulate(new.assign(period=1, size=1), 4000, seed=1, of="mean").to_numpy()
    assert np.corrcoef(draws)[0, 1] > 0.999 and np.corrcoef(draws)[2, 3] < 0.3


def test_untidy_rows_give_the_clean_rows_answer(births):
    data, fits = births
    untidy = pd.concat([data, data.head(3).assign(age=np.nan)]).rename(columns={"lwt": " lwt"})
    untidy = untidy.sample(frac=1, random_state=0).astype({"race": str}).drop(columns="smoke")
    with pytest.warns(tp.TriptychWarning, match="rows_dropped"):
        found = fits.ml.effects("smoke", between=(0, 1), data=untidy, by="ht")
    assert_frame_equal(found, fits.ml.effects("smoke", between=(0, 1), data=data, by="ht"))
    with pytest.warns(tp.TriptychWarning, match="unseen_level"):
        found = fits.ml.means(
            by="ht", data=data.assign(race=data["race"].where(data["ht"] == 0, 9))
        )
    assert found["estimate"].isna().tolist() == [False, True]


def test_many_cells_are_each_rows_prediction():
    data = line(1200).assign(id=np.arange(1200)[::-1])
    fit = tp.fit_ml(tp.Regression("I(y > 1) ~ x + g", "bernoulli"), data)
    assert_allclose(fit.means(by="id", data=data)["estimate"], fit.predict()["mean"][::-1])


def test_memory_does_not_grow_with_rows_times_draws():
    data = line(40_000)
    fit = tp.fit_bayes(tp.Regression("I(y > 1) ~ x + g", "bernoulli"), data[:500], seed=1)
    tracemalloc.start()
    try:
        fit.effects("x", by="g", data=data)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(data) * 1000 / 8
    finally:
        tracemalloc.stop()


def test_derive_is_the_delta_method_or_the_draws(births):
    """The first figures are MASS::dose.p's, in R 4.2.2."""
    model = tp.Regression("Menarche ~ Age", "binomial", trials="Total")
    dose = tp.fit_ml(model, dataset("MASS/menarche")).derive(lambda p: -p["Intercept"] / p["Age"])
    assert_allclose(dose.iloc[0, :2], [13.006622, 0.038665845], 1e-6)
    _, fits = births
    both = fits.derive(lambda p: {name: p[name] for name in p})
    for method in fits.methods:
        assert_allclose(both[method], fits[method].summary()[FOUR], 1e-6)
    chance = fits.bayes.derive(lambda p: p["smoke"] > p["C(race)[T.2]"])["estimate"].item()
    gap = fits.bayes.derive(lambda p: p["smoke"] - p["C(race)[T.2]"], above=0)
    assert chance == gap["probability"].item()


def test_derive_takes_small_sample_theory_and_group_effects(chicks):
    assert_allclose(chicks.derive(lambda p: p["Time"]).iloc[0], chicks.summary().loc["Time", FOUR])
    own = chicks.derive(lambda p: p["effects(Chick)"][:, 1, :3])
    assert_allclose(own, chicks.group_effects().xs("Time", level="term").head(3), 1e-6)


def test_covariance(births, chicks):
    data, fits = births
    peer = smf.logit("low ~ age + lwt + C(race) + smoke", data).fit(disp=0).cov_params()
    assert_frame_equal(
        fits.ml.covariance(),
        peer,
        check_like=True,
        check_names=False,
        check_index_type=False,
        check_column_type=False,
    )
    for fit in (fits.map, fits.bayes, chicks):
        assert_allclose(np.diag(fit.covariance()) ** 0.5, fit.summary()["sd"])
    aliased = tp.fit_ml(tp.Regression("y ~ x + I(2 * x)"), line()).covariance()
    assert aliased.isna().all().tolist() == [False, False, True, False]


def test_terms_by_f_respect_marginality():
    cars, formula = dataset("datasets/mtcars"), "mpg ~ wt * C(cyl) + hp"
    fit, peer = tp.fit_ml(tp.Regression(formula), cars), smf.ols(formula, cars).fit()
    assert fit.test().index.tolist() == ["hp", "wt:C(cyl)"]
    for term, smaller in (
        (["wt:C(cyl)"], "wt + C(cyl) + hp"),
        (["C(cyl)", "wt : C(cyl)"], "wt + hp"),
    ):
        F, p, df = peer.compare_f_test(smf.ols(f"mpg ~ {smaller}", cars).fit())
        assert_allclose(fit.test(term).iloc[0], [F, df, peer.df_resid, p], 1e-7)


def test_terms_are_tested_as_far_as_the_data_see_them():
    data = line().assign(b=lambda d: 1.0 * (d["g"] == "b"))
    whole, smaller = (smf.ols(f"y ~ {terms}", data).fit() for terms in ("x + g", "x + b"))
    table = tp.fit_ml(tp.Regression("y ~ x + g + b"), data).test()
    assert table["df"].tolist() == [1, 1, 0]
    assert table.loc["g", "p_value"] == pytest.approx(whole.compare_f_test(smaller)[1])


def test_terms_with_groups_are_lmertests_and_of_classes_polrs(chicks):
    """drop1, in R 4.2.2."""
    assert_allclose(chicks.test().iloc[0], [5.6963, 3, 45.54099, 0.0021271], 2e-4)
    housing = dataset("MASS/housing")
    formula = "C(Sat, levels=['Low', 'Medium', 'High']) ~ Infl + Type + Cont"
    table = tp.fit_ml(tp.Regression(formula, "ordinal", weights="Freq"), housing).test()
    assert_allclose(table["statistic"], [108.2392048, 55.9100771, 14.3062061], 1e-7)
    assert_allclose(table["p_value"], [3.13440652e-24, 4.39071694e-12, 1.55351861e-04], 1e-5)


def test_the_bayes_factor_is_a_ratio_of_integrals():
    data = line(20, seed=3)
    priors = {"Intercept": normal(0, 3), "x": normal(0, 2), "z": normal(0.3, 0.5)}
    fit = tp.fit_bayes(
        tp.Regression("y ~ x + z", priors=priors | {"sigma": tp.Prior("Exponential", lam=1)}),
        data,
        seed=1,
    )

    def evidence(names):
        X = data.assign(Intercept=1)[names].to_numpy()
        mu, sd = np.transpose([[*priors[name].arguments.values()] for name in names])

        def joint(sigma):
            covariance = X * sd**2 @ X.T + sigma**2 * np.eye(20)
            return stats.multivariate_normal.pdf(data["y"], X @ mu, covariance) * np.exp(-sigma)

        return integrate.quad(joint, 0.2, 8, epsabs=0)[0]

    expected = evidence([*priors]) / np.array([evidence(["Intercept", c]) for c in "zx"])
    assert_allclose(fit.test()["bayes_factor"], expected, 0.03)


def test_an_average_mixes_its_models_answers():
    data = line(40)
    fits = {f: tp.fit_bayes(tp.Regression(f"y ~ {f}"), data, seed=1) for f in ("x + z", "x + g")}
    both = tp.average(fits, {"x + z": 0.3, "x + g": 0.7})
    own = fits["x + z"].effects("z", above=1e-6).iloc[0]
    mixed = both.effects("z", above=1e-6).iloc[0]  # the other model holds that it is zero
    assert mixed["probability"] == pytest.approx(0.3 * own["probability"], abs=0.005)
    assert mixed["estimate"] == pytest.approx(0.3 * own["estimate"], abs=0.005)
    assert_allclose(
        both.means("g")["estimate"], both.predict()["mean"].groupby(data["g"]).mean(), atol=0.005
    )
    slopes = [fit.summary().loc["x", "estimate"] for fit in fits.values()]
    assert both.derive(lambda p: p["x"])["estimate"].item() == pytest.approx(
        np.dot([0.3, 0.7], slopes), abs=0.003
    )
    total = both.simulate(draws=4000, seed=1, of="mean").mean()
    assert total.std() == pytest.approx(both.means()["sd"].item(), rel=0.05)
    chances = [special.ndtr(fit.residuals()) for fit in fits.values()]
    assert_allclose(special.ndtr(both.residuals()), np.dot([0.3, 0.7], chances))
    with pytest.raises(tp.ModelError, match="no terms"):
        both.test()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda f: f.means(by="ht"), "Pass the table as data="),
        (lambda f: f.means(at={"ag": 20}), "Did you mean 'age'"),
        (lambda f: f.means(at={"race": 4}), "no level 4"),
        (lambda f: f.means(at={"age": "old"}), "holds numbers"),
        (lambda f: f.means(at={"age": []}), "no values"),
        (lambda f: f.means(at=[20]), "maps columns"),
        (lambda f: f.means(by="race", at={"race": 1}), "in `by` or in `at`"),
        (lambda f: f.means(at={"age": range(2000), "lwt": range(2000)}), "past the limit"),
        (lambda f: f.means(data={"age": [20]}), "no column 'lwt'"),
        (lambda f: f.ml.means(above=0.3), "ML does not have"),
        (lambda f: f.means(above=[1, 2]), "one number"),
        (lambda f: f.effects("race", at={"race": 1}), "between="),
        (lambda f: f.effects("age", between=20), "two different values"),
        (lambda f: f.effects("age", scale="risk"), "odds_ratio"),
        (lambda f: f.simulate(of="median"), "'outcome', 'mean'"),
        (lambda f: f.derive(lambda p: p["Age"]), "Did you mean 'age'"),
        (lambda f: f.derive(lambda p: p["age"].mean()), "for each draw"),
        (lambda f: f.derive(lambda p: max(p["age"], 0)), "np.where"),
        (lambda f: f.derive(lambda p: p["age"] > 0), "smooth function"),
        (lambda f: f.derive("age"), "takes a function"),
        (lambda f: f.test("race"), r"C\(race\)"),
        (lambda f: f.map.test(), "Use ML or Bayes"),
    ],
)
def test_a_mistaken_question_is_explained(births, call, words):
    with pytest.raises(tp.TriptychError, match=words):
        call(births[1])


def test_questions_without_meaning_are_refused(chicks):
    with pytest.raises(tp.ModelError, match="Only a probability has odds"):
        chicks.effects("Diet", scale="odds_ratio")
    with pytest.raises(tp.ModelError, match=r"test\(\['Time', 'Time:C\(Diet\)'\]\)"):
        chicks.test("Time")


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("Surv(time, status) ~ x", "'time ~ x' with family='weibull' and event='status'"),
        ("cbind(k, n - k) ~ x", "'k ~ x' with family='binomial' and trials='n'"),
        ("cbind(won, lost) ~ x", "a column that holds won + lost"),
        ("k | trials(n) ~ x", "trials='n'"),
        ("y ~ x | z", "'y ~ x; psi ~ z'"),
        ("y | se(s) ~ 1", "1 / s**2"),
        ("y ~ factor(x)", "C(x)"),
        ("y ~ x + cluster(id)", "cluster="),
    ],
)
def test_habits_from_elsewhere_are_shown_our_spelling(formula, words):
    with pytest.raises(tp.ModelError) as caught:
        tp.Regression(formula)
    assert words in str(caught.value)


@pytest.mark.parametrize(("name", "factor"), [("x", 1), ("long" * 15, 1), ("x", 1e-9), ("x", 1e13)])
def test_the_printout_has_every_interval_within_100_columns(name, factor):
    data = line().rename(columns={"x": name}).eval(f"y = (y + 1000) * {factor}")
    fits = tp.fit(tp.Regression(f"y ~ {name} * g"), data, seed=1, draws=500)
    text = repr(fits)
    assert max(map(len, text.splitlines())) <= 100
    written = [own.split(")")[0].split(", ") for own in text.split("The three")[0].split(" (")]
    ends = [[*map(float, own)] for own in written if len(own) == 2 and own[0][-1].isdigit()]
    table = fits.summary().loc[:, (slice(None), ["lower", "upper"])].stack("method")
    assert (np.ptp(table.to_numpy(), axis=1) / 50 > abs(ends - table.to_numpy()).T).all()


def test_totals_of_many_uncertain_means_are_centred_on_the_estimate():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": rng.poisson(2, 400), "f": np.arange(400) // 4})
    data.loc[data["f"] == 0, "y"] = 0  # a separated level, which stays at its limit
    draws = tp.fit_ml(tp.Regression("y ~ C(f)", "poisson"), data).simulate(
        draws=4000, seed=1, of="mean"
    )
    assert (draws[:4] == 0).all(axis=None)
    total = data["y"].sum()
    assert_allclose([draws.sum().mean(), draws.sum().std()], [total, total**0.5], atol=2.5)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_an_effect_held_at_a_bound_is_not_certain(family):
    data = line().assign(y=lambda d: np.floor(np.exp(-d["y"] / 3)))
    model = tp.Regression("y ~ x + z", family, priors={"x": tp.Prior("HalfNormal", sigma=1)})
    fit = tp.fit_ml(model, data)
    assert fit.effects("x").iloc[0, 1:].isna().all() and fit.effects("z").notna().all(axis=None)
    assert fit.test().loc["x", "p_value"] == pytest.approx(1, abs=1e-3)


def test_a_column_may_be_called_effect():
    fit = tp.fit_ml(tp.Regression("y ~ x + effect"), line().rename(columns={"g": "effect"}))
    assert fit.effects("x", by="effect").index.names == ["`effect`", "effect"]
    assert len(fit.plot_effects("x", by="effect").axes[0].get_yticks()) == 3
