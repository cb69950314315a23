"""One suite that every family passes, then figures from R and statsmodels."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.formula.api as smf
from family_cases import CASES, FORMULA_CASES, censor, distribution, simulate
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from shared import assert_posterior, codes, dataset, estimates

import triptych as tp
from triptych.models.families import FAMILIES

each_case = pytest.mark.parametrize("case", CASES, ids=str)


def test_every_family_and_link_has_a_case():
    covered = {(case.family, case.model().link) for case in CASES}
    assert covered == {(name, link) for name, family in FAMILIES.items() for link in family.links}


def test_every_other_parameter_has_a_case_with_a_formula():
    covered = {(case.family, case.modelled) for case in FORMULA_CASES}
    assert covered == {(name, a.name) for name, f in FAMILIES.items() for a in f.auxiliaries}


@pytest.mark.parametrize("case", CASES + FORMULA_CASES, ids=str)
def test_density_equals_scipy(case):
    data = simulate(case, 150)
    fit = tp.fit_ml(case.model(), data)
    expected = distribution(case, estimates(fit), data).log_density(data)
    assert_allclose(fit.log_predictive(data), expected, rtol=1e-8, atol=1e-10)
    assert fit.log_likelihood == pytest.approx(expected.sum(), rel=1e-9)
    assert fit.log_likelihood_at(case.truth) == pytest.approx(
        distribution(case, case.truth, data).log_density(data).sum()
    )


@each_case
def test_density_sums_to_one_and_gives_the_mean_and_interval(case):
    fit, row = tp.fit_ml(case.model(), simulate(case, 300)), {"x": 0.4, "n": 9, "seen": 1}
    predicted = fit.predict(pd.DataFrame([row])).iloc[0]
    y = case.grid
    mass = np.exp(fit.log_predictive(pd.DataFrame({"y": y, **row}))).to_numpy()
    cdf = (
        mass.cumsum() if y.dtype.kind == "i" else integrate.cumulative_trapezoid(mass, y, initial=0)
    )
    assert cdf[-1] == pytest.approx(1, abs=2e-4)
    if case.family in ("ordinal", "categorical"):
        assert_allclose(predicted, mass)
        return
    assert predicted["mean"] == pytest.approx(
        mass @ y if y.dtype.kind == "i" else np.trapezoid(mass * y, y), rel=3e-3
    )
    assert predicted["mean_lower"] < predicted["mean"] < predicted["mean_upper"]
    assert_allclose(
        predicted[["lower", "upper"]], y[np.searchsorted(cdf, [0.025, 0.975])], rtol=0.01, atol=0.01
    )


@pytest.mark.parametrize("case", CASES + FORMULA_CASES, ids=str)
@np.errstate(all="ignore")
def test_derivatives_match_finite_differences(case):
    density = case.model().bind(simulate(case, 40)).density("bayes")
    point = density.start + np.random.default_rng(0).normal(0, 0.2, density.size)
    _, gradient, hessian = density.curvature(point)
    steps = 1e-5 * np.eye(density.size)
    assert_allclose(
        gradient,
        (density.value(point + steps) - density.value(point - steps)) / 2e-5,
        rtol=1e-5,
        atol=1e-6,
    )
    bends = (density.gradient(point - steps)[1] - density.gradient(point + steps)[1]) / 2e-5
    assert_allclose(hessian, bends, rtol=1e-5, atol=1e-6)


@each_case
def test_simulation_matches_the_density(case):
    fit, row = tp.fit_ml(case.model(), simulate(case, 150)), pd.DataFrame({"x": [0.4], "n": 9})
    draws = np.sort(fit.simulate(row, draws=20_000, seed=1).to_numpy(float)[0])
    points = np.unique(draws[::400])
    expected = distribution(case, estimates(fit), row).cdf(points)
    assert_allclose(
        np.searchsorted(draws, points, "right") / 20_000, expected, atol=0.014
    )  # Kolmogorov, 0.1%


@each_case
def test_a_weight_equals_repeated_rows(case):
    data = simulate(case, 80).assign(w=np.resize([1, 3, 0, 2], 80))
    for method in (tp.fit_ml, tp.fit_map):
        weighted, repeated = (
            method(case.model(weights="w"), data),
            method(case.model(), data.loc[data.index.repeat(data["w"])]),
        )
        assert_allclose(weighted.summary(), repeated.summary(), rtol=1e-5, atol=1e-8)
        assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood)


@each_case
def test_values_outside_the_support_are_named(case):
    for value in (np.inf, *case.impossible):
        data = simulate(case, 20).astype({"y": float}).set_axis(range(100, 120))
        data.loc[107, "y"] = value
        with pytest.raises(tp.DataError, match=r"'y'.*row 107"):
            tp.fit_ml(case.model(), data)


@each_case
def test_the_pymc_model_is_the_same_model(case):
    data = simulate(case, 40)
    fit = tp.fit_bayes(case.model(), data, seed=1, draws=20)
    model, idata = fit.pymc_model, fit.idata
    pointwise = pm.compute_log_likelihood(
        idata,
        model=model,
        extend_inferencedata=False,
        progressbar=False,
        compile_kwargs={"mode": "FAST_COMPILE"},
    )
    assert_allclose(pointwise["y"], idata.log_likelihood["y"], rtol=1e-8, atol=1e-10)
    assert pm.draw(model["y"], random_seed=1, mode="FAST_COMPILE").shape == (40,)


@each_case
def test_everything_built_on_a_fit_works(case):
    data = simulate(case, 400)
    fits = tp.fit(case.model(), data, seed=1)
    table = fits.bayes.summary()
    assert fits.bayes.sampler == "independence"
    assert table["ess_bulk"].min() > 2000
    assert (abs(table["estimate"] - pd.Series(case.truth)) < 4 * table["sd"]).all()
    predicted = fits.predict(data.head(5))
    assert_allclose(predicted["bayes"].iloc[:, 0], predicted["ml"].iloc[:, 0], rtol=0.1, atol=0.03)
    effects = fits.effects("x")
    assert_allclose(effects["bayes", "sd"], effects["ml", "sd"], rtol=0.2)
    bridge, laplace = fits.evidence(), fits.evidence("laplace")
    assert abs(bridge.log_evidence - laplace.log_evidence) < laplace.error + 3 * bridge.error
    assert laplace.error < 0.05  # a wrong estimate would be excused by its own large error
    scores = tp.cross_validate(case.model(), data, folds=3, seed=1)
    assert (abs(scores["elpd"] - fits.ml.log_likelihood) < 20).all()


@pytest.mark.parametrize("case", FORMULA_CASES, ids=str)
def test_a_formula_for_another_parameter_predicts_as_scipy(case):
    fit = tp.fit_map(case.model(), simulate(case, 200))
    new = pd.DataFrame({"x": [0.4, 0.4, -1.0], "z": [-1.4, 1.4, 0.3], "n": 9})
    law = distribution(case, estimates(fit), new)
    for level in (0.5, 0.95):
        expected = [law.mean(), law.ppf((1 - level) / 2), law.ppf((1 + level) / 2)]
        assert_allclose(fit.predict(new, level)[["mean", "lower", "upper"]].T, expected, rtol=1e-6)
    draws = fit.simulate(new, draws=20_000, seed=1).to_numpy(float).T
    points = np.sort(draws, axis=0)[200::400]
    shares = (draws <= points[:, None]).mean(axis=1)
    assert_allclose(shares, law.cdf(points), atol=stats.kstwo.isf(1e-4, len(draws)))


@pytest.mark.parametrize(
    "case",
    [  # log Γ in every row makes a precision's formula slow to sample
        pytest.param(case, marks=[pytest.mark.slow] * (case.modelled in ("nu", "alpha")))
        for case in FORMULA_CASES
    ],
    ids=str,
)
def test_a_formula_for_another_parameter_is_recovered(case):
    fits = tp.fit(case.model(), simulate(case, 1500), seed=1, draws=1000, chains=2)
    assert fits.diagnostics == ()
    for fit in (fits.ml, fits.map, fits.bayes):
        table = fit.summary()
        assert set(table.index) == set(case.truth)
        assert (abs(table["estimate"] - pd.Series(case.truth)[table.index]) < 4 * table["sd"]).all()
        assert table.at[f"{case.modelled}~z", "sd"] < 0.25  # so that the wrong sign would fail


@pytest.mark.parametrize("case", [c for c in CASES if "event" in c.options], ids=str)
def test_censored_durations_in_groups_against_quadrature(case):
    rng, groups = np.random.default_rng(0), 6
    data = simulate(case, 120).assign(g=np.arange(120) % groups)
    shift = rng.normal(0, 0.6, groups)[data["g"]]
    data = censor(
        data.assign(y=distribution(case, case.truth, data, shift=shift).draw(120, rng)), rng
    )
    effects, sds = np.linspace(-5, 5, 1001), np.linspace(0.02, 3, 300)
    rows = distribution(case, case.truth, data, shift=effects[:, None]).log_density(data)
    by_group = rows @ np.eye(groups)[data["g"]]
    terms = by_group + stats.norm.logpdf(effects, 0, sds[:, None])[..., None]
    marginal = special.logsumexp(terms, axis=1, b=effects[1] - effects[0]).sum(axis=1)

    priors = case.truth | {"group_sd": tp.Prior("Gamma", alpha=4, beta=8)}
    model = tp.Regression("y ~ x + (1 | g)", case.family, priors=priors, event="seen")
    fits = tp.fit(model, data, seed=1)
    assert fits.diagnostics == ()
    # Laplace's method errs as Stirling's formula does, by up to 1 / (12 events) in each group.
    slack = (1 / (12 * data.groupby("g")["seen"].sum())).sum()
    assert_allclose(fits.log_likelihood_at({"sd(Intercept | g)": sds}), marginal, 0, slack)
    assert fits.ml.log_likelihood == pytest.approx(marginal.max(), abs=slack)

    heights = marginal + stats.gamma.logpdf(sds, 4, scale=1 / 8)
    mean = (shares := special.softmax(heights)) @ sds
    assert_posterior(fits.bayes, "sd(Intercept | g)", mean, np.sqrt(shares @ (sds - mean) ** 2))
    evidence, expected = fits.evidence(), special.logsumexp(heights, b=sds[1] - sds[0])
    assert abs(evidence.log_evidence - expected) < 4 * evidence.error < 0.1


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_links_far_into_the_tails(link):
    fit = tp.fit_ml(
        tp.Regression("y ~ 0 + x", "bernoulli", link, priors={"x": 1}),
        {"y": [0, 1], "x": [0.1, 0.2]},
    )
    eta = np.array([-600, -40, -5, 5, 40, 600.0])
    law = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}[link]
    assert_allclose(
        fit.log_predictive({"y": [1] * 6, "x": eta}), law.logcdf(eta), rtol=1e-10, atol=1e-60
    )
    assert_allclose(fit.log_predictive({"y": [0] * 6, "x": eta}), law.logsf(eta), rtol=1e-10)


# R 4.2: the formula with glm, glm.nb, polr, multinom, pscl::zeroinfl and survreg.
@pytest.mark.parametrize(
    ("name", "model", "log_likelihood", "expected"),
    [
        (
            "MASS/birthwt",
            tp.Regression("low ~ age + lwt + C(race) + smoke", "bernoulli"),
            -107.288617267,
            {"smoke": 1.05443864782},
        ),
        (
            "lme4/cbpp",
            tp.Regression("incidence ~ C(period)", "binomial", trials="size"),
            -99.0291994894,
            {},
        ),
        (
            "MASS/Insurance",
            tp.Regression("Claims ~ C(District) + Group + Age + offset(log(Holders))", "poisson"),
            -184.370776999,
            {},
        ),
        (
            "carData/Mroz",
            tp.Regression("lfp ~ k5 + age + inc + wc", "bernoulli", "probit"),
            -462.360622424,
            {"k5": -0.861636053756},
        ),
        (
            "datasets/warpbreaks",
            tp.Regression("breaks ~ wool + tension", "negativebinomial"),
            -199.3819039,
            {"alpha": 9.944385},
        ),
        (
            "datasets/trees",
            tp.Regression("Volume ~ Girth + Height", "gamma"),
            -71.504024423,
            {"Girth": 0.145281241107},
        ),
        (
            "MASS/housing",
            tp.Regression(
                "C(Sat, levels=['Low', 'Medium', 'High']) ~ Infl + Type + Cont",
                "ordinal",
                weights="Freq",
            ),
            -1739.57464953,
            {"Cont[T.Low]": -0.360284},
        ),
        (
            "carData/Womenlf",
            tp.Regression("partic ~ hincome + children", "categorical"),
            -211.440962897,
            {},
        ),
        (
            "pscl/bioChemists",
            tp.Regression("art ~ fem + kid5 + ment", "zero_inflated_poisson"),
            -1622.78568421,
            {},
        ),
        (
            "survival/veteran",
            tp.Regression("time ~ karno + age + celltype", "weibull", event="status"),
            -716.393095345,
            {"karno": 0.0298362080565},
        ),
    ],
)
def test_figures_from_r(name, model, log_likelihood, expected):
    fit = tp.fit_ml(model, dataset(name))
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-6)
    assert_allclose(estimates(fit)[list(expected)], list(expected.values()), rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "limit", "limiting"),
    [
        ("negativebinomial", {"alpha": np.inf}, "poisson"),
        ("zero_inflated_poisson", {"psi": 1}, "poisson"),
        ("zero_inflated_negativebinomial", {"alpha": np.inf, "psi": 1}, "poisson"),
        ("student_t", {"nu": np.inf}, "gaussian"),
    ],
)
def test_a_parameter_at_its_limit(family, limit, limiting):
    data = pd.DataFrame({"y": np.resize([2, 3, 4, 3, 2, 4, 5], 42), "x": np.linspace(0, 1, 42)})
    fit, simpler = (tp.fit_ml(tp.Regression("y ~ x", f), data) for f in (family, limiting))
    assert codes(fit) == {"boundary"}
    assert estimates(fit)[list(limit)].to_dict() == limit
    assert_allclose(estimates(fit).drop(list(limit)), estimates(simpler), rtol=1e-6)
    assert fit.log_likelihood == pytest.approx(simpler.log_likelihood, abs=1e-7)
    assert_allclose(
        fit.predict(data)[["mean", "lower", "upper"]],
        simpler.predict(data)[["mean", "lower", "upper"]],
        rtol=1e-5,
    )
    for name, value in limit.items():
        assert 0 < fit.summary().at[name, "lower"] < value


def test_an_ordinal_order_never_comes_from_the_alphabet():
    with pytest.raises(tp.DataError, match="has no order"):
        tp.fit_ml(tp.Regression("Sat ~ Cont", "ordinal"), dataset("MASS/housing"))


@pytest.mark.parametrize("family", ["ordinal", "categorical"])
def test_separation_of_classes(family):
    data = pd.DataFrame({"y": [0, 1, 2] * 6 + [0, 0, 1, 0, 1], "g": ["a"] * 18 + ["b"] * 5})
    data.loc[18:, "y"] *= family == "categorical"
    fit = tp.fit_ml(tp.Regression("y ~ g", family), data)
    assert codes(fit) == {"separation"}
    assert np.isinf(estimates(fit)).sum() == 1
    assert_allclose(
        fit.predict({"g": ["a", "b"]}),
        pd.crosstab(data["g"], data["y"], normalize="index"),
        atol=1e-8,
    )


def test_effects_match_statsmodels():
    data = dataset("MASS/birthwt")
    fit = tp.fit_ml(tp.Regression("low ~ age + C(smoke)", "bernoulli"), data)
    peer = smf.logit("low ~ age + smoke", data).fit(disp=0).get_margeff(dummy=True)
    mine = pd.concat([fit.effects("age"), fit.effects("smoke")])
    assert mine.index.tolist() == ["age", "1 - 0"]
    assert_allclose(
        mine,
        np.column_stack([peer.margeff, peer.margeff_se, peer.conf_int(), peer.pvalues]),
        rtol=1e-5,
    )
    ratios = fit.summary(exponentiate=True)[["estimate", "lower", "upper"]]
    assert_allclose(ratios, np.exp(fit.summary()[["estimate", "lower", "upper"]]))
    with pytest.raises(tp.ModelError, match="ratios"):
        tp.fit_ml(tp.Regression("bwt ~ age"), data).summary(exponentiate=True)


@pytest.mark.parametrize("term", ["I(k >= 1)", "floor(k / 2)", "sqrt(k)"])
def test_there_is_no_effect_where_there_is_no_slope(term):
    fit = tp.fit_ml(tp.Regression(f"y ~ {term}"), {"k": [0, 1, 2, 3], "y": [1, 3, 4, 7]})
    with pytest.raises(tp.TriptychError, match="no slope"):
        fit.effects("k")
