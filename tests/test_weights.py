"""Frequencies, precisions, sampling weights and robust errors, each for what it is."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from family_cases import CASES, distribution, simulate
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from shared import FLAT, codes, dataset, estimates, line, normal

import triptych as tp
from triptych.models.regression.reading import Recipe

FOUR = ["estimate", "sd", "lower", "upper"]


def table_of(peer):
    return np.column_stack([peer.params, peer.bse, peer.conf_int(), peer.pvalues])


def panel(firms=40, years=5, seed=0):
    rng = np.random.default_rng(seed)
    firm = np.arange(firms).repeat(years)
    x = rng.normal(size=firms)[firm] + rng.normal(size=len(firm))
    noise = rng.normal(size=firms)[firm] * (1 + x / 2) + rng.normal(size=len(firm))
    return pd.DataFrame({"firm": firm, "x": x, "y": 1 + x + noise, "w": rng.uniform(1, 9, len(x))})


# Frequencies


def test_fractional_frequencies_are_refused_with_the_alternatives():
    with pytest.raises(tp.DataError, match=r"row 0.*sampling_weights=.*precision="):
        tp.fit_ml(tp.Regression("y ~ x", weights="z"), line())
    fit = tp.fit_ml(tp.Regression("y ~ x", weights="w"), line().assign(w=2))
    assert "120 observations in 60 rows" in repr(fit) and "precision=" in repr(fit)
    with pytest.raises(tp.DataError, match="whole numbers"):
        fit.update(line().assign(w=0.5))


def test_a_saved_fit_with_fractional_frequencies_opens_and_only_its_update_is_refused(
    tmp_path, monkeypatch
):
    with monkeypatch.context() as before:
        before.setattr(Recipe, "refuse_fractions", lambda *_: None)
        fits = tp.fit(tp.Regression("y ~ x", weights="z"), line(), seed=1, draws=500)
        fits.save(tmp_path / "old")
    loaded = tp.load(tmp_path / "old")
    assert loaded.summary().equals(fits.summary()) and loaded.test().notna().all(axis=None)
    assert tp.compare({"old": loaded}).notna().all(axis=None)
    with pytest.raises(tp.DataError, match="sampling_weights="):
        loaded.update(line().assign(z=1))


# Precisions


def test_precision_is_weighted_least_squares():
    data = panel()
    fit, peer = (
        tp.fit_ml(tp.Regression("y ~ x", precision="w"), data),
        smf.wls("y ~ x", data, weights=data["w"]).fit(),
    )
    assert_allclose(fit.summary()[:2], table_of(peer), 1e-7)
    assert fit.log_likelihood == pytest.approx(peer.llf)
    new = pd.DataFrame({"x": 0, "w": [1, 4]})
    widths = fit.predict(new).eval("upper - lower")
    assert widths[0] == pytest.approx(2 * widths[1])
    with pytest.warns(tp.TriptychWarning, match="unit_precision"):
        assert_allclose(fit.predict(new[["x"]]).iloc[1], fit.predict(new).iloc[0])


def test_precision_with_groups_is_lmers_and_a_meta_analysis_metafors():
    """lmerTest's summary, and rma(method="ML"), in R 4.2.2."""
    sleep = dataset("lme4/sleepstudy").eval("w = 1 / (1 + Days)")
    model = tp.Regression("Reaction ~ Days + (Days | Subject)", precision="w", reml=True)
    fit = tp.fit_ml(model, sleep)
    peer = stats.t(16.9996036, 9.84392504, 1.58691968)
    assert_allclose(fit.summary().loc["Days", ["lower", "upper"]], peer.interval(0.95), 1e-4)
    assert fit.log_likelihood == pytest.approx(-869.893987, abs=1e-5)
    trials = dataset("HSAUR/BCG").eval(
        """y = log(BCGTB / BCGVacc * NoVacc / NoVaccTB)
        w = 1 / (1 / BCGTB - 1 / BCGVacc + 1 / NoVaccTB - 1 / NoVacc)"""
    )
    fit = tp.fit_ml(tp.Regression("y ~ (1 | Study)", precision="w", priors={"sigma": 1}), trials)
    assert_allclose(
        [*estimates(fit), fit.log_likelihood], [-0.711199135, 1, 0.529176849, -12.66507635], 1e-6
    )
    with pytest.raises(tp.NoEstimateError, match="cannot tell"):
        tp.fit_ml(tp.Regression("y ~ (1 | Study)", precision="w"), trials.assign(w=2))


TAKERS = [c for c in CASES if c.family in ("gaussian", "student_t", "gamma", "lognormal")]


@pytest.mark.parametrize("case", [*TAKERS, *(c.with_formula(c.others[0]) for c in TAKERS)], ids=str)
def test_precision_divides_the_variance_and_its_unit_does_not_matter(case):
    data = simulate(case, 200).assign(p=np.random.default_rng(1).uniform(0.5, 4, 200))
    name, power = ("alpha", 1) if case.family == "gamma" else ("sigma", -0.5)
    fits = tp.fit(case.model(precision="p"), data, seed=1)

    def law(theta):
        key, factor = f"{name}~Intercept" if case.modelled else name, data["p"].to_numpy() ** power
        return distribution(
            case,
            dict(theta)
            | {key: theta[key] + np.log(factor) if case.modelled else theta[key] * factor},
            data,
        )

    own = law(estimates(fits.ml))
    assert fits.ml.log_likelihood == pytest.approx(own.log_density(data).sum())
    assert_allclose(fits.ml.log_predictive(), own.log_density(data))
    assert_allclose(fits.ml.predict()[["mean", "upper"]].T, [own.mean(), own.ppf(0.975)], 1e-7)
    assert fits.ml.means()["estimate"].item() == pytest.approx(own.mean().mean())
    other = tp.fit(case.model(precision="p"), data.eval("p = p * 1e6"), seed=1)
    assert_allclose(other.map.predict(), fits.map.predict(), 1e-5, 1e-6)
    assert other.evidence().log_evidence == pytest.approx(fits.evidence().log_evidence, abs=0.05)
    at = {key: np.array(value) for key, value in estimates(fits.ml).items()}
    model = fits.pymc_model
    point = {
        v.name: np.log(at[r.name]) if v.name != r.name else at[r.name]
        for r, v in model.rvs_to_values.items()
        if r in model.free_RVs
    }
    assert model.compile_logp(model.observed_RVs, mode="FAST_COMPILE")(point) == pytest.approx(
        fits.ml.log_likelihood
    )


def test_the_posterior_under_precisions_is_the_closed_form():
    data = panel(4)
    priors = {"Intercept": FLAT, "x": FLAT, "sigma": FLAT}
    row = (
        tp.fit_bayes(tp.Regression("y ~ x", precision="w", priors=priors), data, 1)
        .summary()
        .loc["x"]
    )
    peer = smf.wls("y ~ x", data, weights=data["w"]).fit()
    law = stats.t(17, peer.params["x"], peer.bse["x"] * np.sqrt(18 / 17))
    assert_allclose(row[FOUR], [law.mean(), law.std(), *law.interval(0.95)], atol=0.12 * law.std())


# Robust errors


def test_least_squares_errors_are_statsmodels():
    data = panel()
    ols, wls = smf.ols("y ~ x", data), smf.wls("y ~ x", data, weights=data["w"])
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": data["firm"]}, "use_t": True}
    for options, peer in (
        ({"cluster": "firm"}, ols.fit(**clustered)),
        ({"cluster": "firm", "precision": "w"}, wls.fit(**clustered)),
        ({"cluster": "firm", "sampling_weights": "w", "reml": True}, wls.fit(**clustered)),
    ):
        fit = tp.fit_ml(tp.Regression("y ~ x", **options), data)
        assert_allclose(fit.summary()[:2], table_of(peer), 1e-6)
        assert_allclose(fit.effects("x").iloc[0], table_of(peer)[1], 1e-6)
        assert fit.test()["p_value"].item() == pytest.approx(peer.pvalues["x"], rel=1e-5)
    fit = tp.fit_ml(tp.Regression("y ~ x", robust=True), data)
    assert_allclose(fit.summary()["sd"][:2], ols.fit(cov_type="HC1").bse)


def test_frequencies_are_repeated_rows_under_robust_errors():
    data = panel().assign(n=lambda d: d["w"].astype(int))
    for options in ({"robust": True}, {"cluster": "firm"}, {"sampling_weights": "w"}):
        model = tp.Regression("y ~ x", **options)
        repeated = tp.fit_ml(model, data.loc[data.index.repeat(data["n"])]).summary()
        assert_allclose(tp.fit_ml(replace(model, weights="n"), data).summary(), repeated, 1e-6)


def sandwich_by_differences(fit, by_cluster):
    """From the fit's own inverse curvature, and scores that SciPy's densities give."""
    theta, bread = estimates(fit), fit.covariance().to_numpy()
    steps = 1e-4 * np.diag(np.diag(bread) ** 0.5)
    scores = np.array(
        [(by_cluster(theta + h) - by_cluster(theta - h)) / (2 * h.max()) for h in steps]
    )
    return np.diag(bread @ scores @ scores.T @ bread) * scores.shape[1] / (scores.shape[1] - 1)


@pytest.mark.parametrize("case", [*CASES[1:], CASES[0].with_formula("sigma")], ids=str)
def test_every_familys_clustered_errors(case):
    data = simulate(case, 400).assign(g=np.arange(400) // 8)
    expected = sandwich_by_differences(
        tp.fit_ml(case.model(), data),
        lambda theta: np.bincount(data["g"], distribution(case, theta, data).log_density(data)),
    )
    assert_allclose(tp.fit_ml(case.model(cluster="g"), data).summary()["sd"] ** 2, expected, 1e-4)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_group_effects_inside_clusters(family):
    data = panel(60, 4).assign(town=lambda d: d["firm"] // 2)
    data["y"] = np.floor(np.exp(data["y"] / 4)) if family == "poisson" else data["y"]
    model, z = tp.Regression("y ~ x + (1 | firm)", family), np.linspace(-7, 7, 301)

    def by_town(t):
        eta = (t["Intercept"] + t["x"] * data["x"].to_numpy())[:, None] + t.iloc[-1] * z
        y = data[["y"]].to_numpy()
        rows = (
            stats.norm.logpdf(y, eta, t["sigma"])
            if "sigma" in t
            else stats.poisson.logpmf(y, np.exp(eta))
        )
        return special.logsumexp(rows.reshape(60, 4, -1).sum(1) - z**2 / 2, 1).reshape(30, 2).sum(1)

    fit = tp.fit_ml(replace(model, cluster="town"), data)
    theta = estimates(fit)
    bread = np.linalg.inv(
        -optimize.approx_fprime(
            theta,
            lambda t: optimize.approx_fprime(
                t, lambda u: by_town(pd.Series(u, theta.index)).sum(), 1e-5
            ),
            1e-4,
        )
    )
    scores = optimize.approx_fprime(theta, lambda t: by_town(pd.Series(t, theta.index)))
    assert_allclose(
        fit.summary()["sd"] ** 2, np.diag(bread @ scores.T @ scores @ bread) * 30 / 29, 5e-3
    )
    with pytest.raises(tp.ModelError, match="reach across"):
        tp.fit_ml(replace(model, cluster="year"), data.assign(year=data.index % 4))


def test_an_absorbed_factor_gives_the_errors_of_its_columns(monkeypatch):
    data = panel(60).assign(k=lambda d: np.ceil(np.exp(d["y"] / 4)), town=lambda d: d["firm"] // 2)
    models = [
        tp.Regression("y ~ x + C(firm)", cluster="town", precision="w"),
        tp.Regression("k ~ x + C(firm)", "poisson", sampling_weights="w"),
    ]
    expected = [tp.fit_ml(model, data).summary().loc["x"] for model in models]
    monkeypatch.setattr(tp.limits, "LEVELS", 50)
    for model, row in zip(models, expected, strict=True):
        fits = tp.fit(model, data, seed=1)
        assert_allclose(fits.ml.summary().loc["x"], row, 1e-5)
        assert fits.bayes.summary().loc["x", "sd"] == pytest.approx(row["sd"], rel=0.06)


def test_clustered_intervals_cover_under_every_method():
    covered = []
    for seed in range(150):
        table = tp.fit(
            tp.Regression("y ~ x", cluster="firm"), panel(60, seed=seed), seed, 250
        ).summary()
        covered.append(
            [
                table.loc["x", (m, "lower")] < 1 < table.loc["x", (m, "upper")]
                for m in ("ml", "map", "bayes")
            ]
        )
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.05)


def test_a_firm_prior_keeps_its_width():
    model = tp.Regression("y ~ x", cluster="firm", priors={"x": normal(1, 0.001)})
    sds = tp.fit(model, panel(), seed=1).summary().loc["x", (["map", "bayes"], "sd")]
    assert_allclose(sds, 0.001, 0.04)


def test_the_scale_of_sampling_weights_does_not_matter(tmp_path):
    data, model = panel(), tp.Regression("y ~ .", sampling_weights="w", cluster="firm")
    small, large = (tp.fit(model, data.assign(w=data["w"] * c), seed=1) for c in (1e-4, 1e4))
    assert (
        list(small.summary().index) == ["Intercept", "x", "sigma"] and small.ml.observations == 200
    )
    assert_allclose(small.summary()[["ml", "map"]], large.summary()[["ml", "map"]], 1e-6)
    assert small.ml.means()["estimate"].item() == pytest.approx(
        np.average(data["y"], weights=data["w"])
    )
    small.save(tmp_path / "fit")
    assert tp.load(tmp_path / "fit").effects("x").equals(small.effects("x"))
    assert_allclose(
        tp.fit_ml(model, data[:100]).update(data[100:]).summary(), small.ml.summary(), 1e-6
    )
    small.report(tmp_path / "report.html")
    assert "Errors are robust" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_cross_validation_holds_out_clusters_and_weighs_the_scores():
    data, model = panel(6, 10), tp.Regression("y ~ x", sampling_weights="w", cluster="firm")
    scores = pd.concat(
        tp.fit_ml(model, data[data["firm"] != k]).log_predictive(data[data["firm"] == k])
        for k in range(6)
    )
    expected = 60 * np.average(scores, weights=data["w"])
    assert tp.cross_validate(model, data, 6, seed=1).loc["ml", "elpd"] == pytest.approx(expected)


def test_too_few_clusters_is_a_finding():
    model = tp.Regression("y ~ x + treated", cluster="firm")
    for firms, treated, found in ((40, 20, False), (12, 6, True), (40, 2, True)):
        fit = tp.fit_ml(model, panel(firms).assign(treated=lambda d, t=treated: d["firm"] < t))
        assert codes(fit) == ({"few_clusters"} if found else set())
    assert fit.diagnostics[0].message.startswith("'treated' rest")


def test_a_working_likelihood_has_no_evidence():
    fits = tp.fit(tp.Regression("y ~ x", cluster="firm"), panel(), seed=1)
    for call in (fits.evidence, fits.sensitivity, fits.bayes.test, lambda: tp.average({"a": fits})):
        with pytest.raises(tp.ModelError, match="robust errors"):
            call()
    with pytest.warns(tp.TriptychWarning, match="no_evidence"):
        row = tp.compare({"a": fits}).iloc[0]
    assert row[["log_evidence", "elpd_loo"]].isna().all() and np.isfinite(row["aic"])
    with pytest.raises(tp.ModelError, match="sampling weights"):
        tp.compare({"a": tp.fit_ml(tp.Regression("y ~ x", sampling_weights="w"), panel())})


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("y ~ x", {"family": "poisson", "precision": "w"}, "offset"),
        ("y ~ x + (1 | firm)", {"sampling_weights": "w"}, "cluster='firm'"),
        ("y ~ x + (1 | firm) + (1 | year)", {"robust": True}, "Crossed"),
        ("y ~ x", {"cluster": "one"}, "two clusters"),
        ("y ~ x", {"cluster": ["firm", "year"]}, "a column's name"),
        ("y ~ x", {"precision": "x"}, "cannot be negative"),
        ("y ~ x", {"robust": "HC3"}, "True or False"),
    ],
)
def test_what_has_no_meaning_is_refused(formula, options, words):
    with pytest.raises(tp.TriptychError, match=words):
        tp.fit_ml(
            tp.Regression(formula, **options), panel().assign(one=1, year=lambda d: d.index % 5)
        )


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_means_over_an_absorbed_factor_are_robust_too(family, monkeypatch):
    rng = np.random.default_rng(0)
    data = panel(300, 4).assign(day=rng.integers(0, 50, 1200))
    data["y"] = rng.poisson(np.exp(1.5 + rng.normal(0, 0.5, 50)[data["day"]]))
    model = tp.Regression("y ~ x + C(firm)", family, cluster="day")
    expected = tp.fit_ml(model, data).means()["sd"].item()
    monkeypatch.setattr(tp.limits, "LEVELS", 50)
    table = tp.fit(model, data, seed=1, draws=500).means()
    assert_allclose(table.xs("sd", axis=1, level=1), expected, 0.2)
    assert_allclose(table.xs("estimate", axis=1, level=1), data["y"].mean(), 0.01)


def test_robust_errors_do_not_narrow_an_arm_without_events():
    data = pd.DataFrame({"arm": ["a"] * 40 + ["b"] * 40, "y": [1] * 8 + [0] * 72})
    usual, robust = (
        tp.fit(tp.Regression("y ~ arm", "bernoulli", robust=flag), data, seed=1).means("arm")
        for flag in (False, True)
    )
    ends = ("b", (["map", "bayes"], "upper"))
    assert_allclose(robust.loc[ends], usual.loc[ends], 0.15)
