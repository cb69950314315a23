"""The posterior against closed forms and quadrature, and the choice of sampler."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from shared import FLAT, assert_posterior, codes, dataset, line, normal

import triptych as tp
from triptych.inference.sampling import diagnostics

each_sampler = pytest.mark.parametrize(
    "sampler", ["independence", "hmc", pytest.param("nuts", marks=pytest.mark.slow)]
)


def logistic_moments(data, log_prior, reach):
    """The slope's posterior mean and sd on a grid that is finest near zero."""
    t = np.linspace(-1, 1, 901) * np.arcsinh(reach)
    a, b = np.meshgrid(np.sinh(t), np.sinh(t))
    eta = a[..., None] + b[..., None] * data["x"].to_numpy()
    height = special.log_expit(np.where(data["y"], eta, -eta)).sum(axis=2) + log_prior(a, b)
    weights = (np.exp(height - height.max()) * np.outer(np.cosh(t), np.cosh(t))).sum(axis=1)
    mean = np.average(np.sinh(t), weights=weights)
    return mean, np.sqrt(np.average((np.sinh(t) - mean) ** 2, weights=weights))


@each_sampler
def test_gaussian_posterior_is_student_t(sampler):
    data = line(14)
    priors = {"Intercept": FLAT, "x": FLAT, "sigma": tp.Prior("HalfFlat")}
    fit = tp.fit_bayes(tp.Regression("y ~ x", priors=priors), data, seed=1, sampler=sampler)
    line_ = stats.linregress(data["x"], data["y"])
    df, scale = 11, line_.stderr * np.sqrt(12 / 11)  # flat in sigma: n − p − 1 degrees of freedom
    assert fit.sampler == sampler
    assert_posterior(fit, "x", line_.slope, scale * np.sqrt(df / (df - 2)))
    x, squares = (
        np.column_stack([np.ones(14), data["x"]]),
        np.polyfit(data["x"], data["y"], 1, full=True)[1][0],
    )
    leverage = np.array([1, 4]) @ np.linalg.inv(x.T @ x) @ [1, 4]
    new = stats.t(df, line_.intercept + 4 * line_.slope, np.sqrt(squares / df * (1 + leverage)))
    predicted = fit.predict({"x": [4]}).iloc[0]
    assert_allclose(
        predicted[["mean", "lower", "upper"]],
        [new.mean(), *new.interval(0.95)],
        atol=0.1 * new.std(),
    )
    assert fit.log_predictive({"x": [4], "y": [8]}).item() == pytest.approx(new.logpdf(8), abs=0.05)
    assert stats.kstest(fit.simulate({"x": [4]}, 1000, seed=2).iloc[0], new.cdf).pvalue > 1e-3


@each_sampler
def test_a_skewed_posterior(sampler):
    model = tp.Regression(
        "am ~ wt", "bernoulli", priors={"Intercept": normal(0, 20), "wt": normal(0, 10)}
    )
    fit = tp.fit_bayes(model, dataset("datasets/mtcars"), seed=1, sampler=sampler)
    assert_posterior(fit, "wt", -4.454158, 1.453541)  # by quadrature
    assert fit.summary()["ess_bulk"].min() > 2000


HARD = {
    "separated": ([0, 0, 0, 1, 1, 1], normal(0, 30), stats.norm(0, 30)),
    "heavy-tailed prior": (
        [0, 0, 1, 0, 1, 1, 1],
        tp.Prior("StudentT", nu=3, mu=0, sigma=0.1),
        stats.t(3, 0, 0.1),
    ),
    "five rows": ([0, 1, 0, 1, 1], normal(0, 10), stats.norm(0, 10)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("heavy" in name)) for name in HARD]
)
def test_auto_is_right_where_the_laplace_approximation_is_not(name):
    y, prior, law = HARD[name]
    data = pd.DataFrame({"y": y, "x": np.arange(len(y)) - 2.0})
    fit = tp.fit_bayes(
        tp.Regression("y ~ x", "bernoulli", priors={"Intercept": normal(0, 10), "x": prior}),
        data,
        seed=1,
    )
    mean, sd = logistic_moments(data, lambda a, b: stats.norm.logpdf(a, 0, 10) + law.logpdf(b), 200)
    row = fit.summary().loc["x"]
    assert abs(row["estimate"] - mean) < 5 * row["mcse"]
    assert row["sd"] == pytest.approx(sd, rel=0.15)
    assert not codes(fit) & {"not_converged", "low_ess", "unreliable"}


def noise(rows, columns):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns))).add_prefix("x")


@pytest.mark.parametrize(
    ("model", "data"),
    [
        pytest.param(
            tp.Regression("y ~ .", "bernoulli", priors={"coefficients": normal(0, 100)}),
            noise(30, 14).assign(y=lambda d: d["x0"] > 0),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            tp.Regression(
                "x0 ~ .", priors={"coefficients": tp.Prior("Cauchy", alpha=0, beta=0.01)}
            ),
            noise(20, 16),
            marks=pytest.mark.slow,
        ),
        (
            tp.Regression("y ~ .", "poisson", priors={"coefficients": normal(0, 30)}),
            noise(5, 12).assign(y=[0, 0, 1, 0, 0]),
        ),
    ],
    ids=list(HARD),
)
def test_auto_leaves_the_fast_chain_where_it_would_mix_badly(model, data):
    assert tp.fit_bayes(model, data, seed=1, draws=100, chains=2).sampler in ("hmc", "nuts")
    insisted = tp.fit_bayes(model, data, seed=1, draws=500, sampler="independence")
    assert "unreliable" in codes(insisted)


def test_two_modes_are_not_hidden_by_one_proposal():
    data = pd.DataFrame({"y": np.r_[np.linspace(-0.3, 0.3, 8) - 3, np.linspace(-0.3, 0.3, 8) + 3]})
    fit = tp.fit_bayes(
        tp.Regression("y ~ 1", "student_t", priors={"sigma": 0.2, "nu": 2}), data, seed=1, draws=300
    )
    assert fit.sampler == "nuts"
    assert {"multimodal", "not_converged"} <= codes(fit)


def test_the_summary_is_arviz_on_separate_chains():
    fit = tp.fit_bayes(
        tp.Regression("low ~ age + C(race)", "bernoulli"), dataset("MASS/birthwt"), seed=1
    )
    draws = fit.idata.posterior["age"].to_numpy()
    assert draws.shape == (4, 2000)
    assert len(np.intersect1d(draws[0], draws[1])) == 0
    theirs = az.summary(fit.idata, ci_prob=0.95, ci_kind="eti", round_to="none")
    columns = ["mean", "sd", "eti95_lb", "eti95_ub", "r_hat", "ess_bulk", "mcse_mean"]
    assert_allclose(
        fit.summary().drop(columns=["ess_tail", "contraction"]), theirs[columns], rtol=1e-7
    )
    assert_allclose(
        fit.summary().at["age", "ess_tail"],
        az.ess(fit.idata, method="tail", prob=(0.05, 0.95))["age"],
        rtol=1e-3,
    )


def test_too_few_draws_are_reported():
    with pytest.warns(tp.TriptychWarning, match="low_ess|not_converged") as caught:
        fit = tp.fit_bayes(tp.Regression("y ~ x"), line(), seed=1, draws=20)
    assert [str(w.message) for w in caught] == [str(finding) for finding in fit.diagnostics]
    assert {w.filename for w in caught} == {__file__}
    assert "low_ess" in repr(fit)


def test_a_check_that_is_nan_has_not_passed():
    stuck = np.ones((4, 100, 1))
    with np.errstate(all="ignore"):
        checks = diagnostics.convergence(stuck, np.array([0]))
    found = diagnostics.sampling_findings(np.array(["a"]), checks, np.ones((4, 100), bool))
    assert [finding.code for finding in found] == ["not_converged", "divergences", "low_ess"]


@each_sampler
def test_a_seed_repeats_a_fit_and_no_global_state_is_touched(sampler):
    model, data, before = tp.Regression("y ~ x + g"), line(), np.random.get_state()[1].copy()  # noqa: NPY002
    first = tp.fit_bayes(model, data, draws=100, sampler=sampler)
    again, other = (
        tp.fit_bayes(model, data, seed=s, draws=100, sampler=sampler)
        for s in (first.seed, first.seed + 1)
    )
    assert first.summary().equals(again.summary())
    assert not first.summary().equals(other.summary())
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002
    assert data.equals(line())


@pytest.mark.parametrize(
    "options",
    [
        {"draws": 0},
        {"draws": 10**9},
        {"chains": 1.5},
        {"sampler": "gibbs"},
        {"seed": -1},
        {"seed": "a"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(tp.ModelError, match=next(iter(options))):
        tp.fit_bayes(tp.Regression("y ~ x"), line(), **options)


@pytest.mark.parametrize("seed", range(3))
def test_the_funnel_of_a_single_event(seed):
    """Given sigma, the mean is integrated on a grid of its own width."""
    t = np.log([5200, 6100, 9400, 10300, 11000])
    priors = {"Intercept": normal(9, 2.5), "sigma": tp.Prior("Exponential", lam=1)}
    model = tp.Regression("t ~ 1", "lognormal", event="e", priors=priors)
    fit = tp.fit_bayes(model, {"t": np.exp(t), "e": [0, 0, 0, 0, 1]}, seed=seed)
    sigma, z = np.linspace(1e-3, 15, 7500)[:, None], np.linspace(-8, 8, 161)
    mu = t[-1] + sigma * z
    weights = stats.norm.pdf(z) * stats.norm.pdf(mu, 9, 2.5) * stats.expon.pdf(sigma)
    for censored in t[:-1]:
        weights *= stats.norm.sf(censored, mu, sigma)
    assert fit.sampler == "independence"
    for name, values in (("Intercept", mu), ("sigma", sigma + 0 * z)):
        mean = np.average(values, weights=weights)
        assert_posterior(fit, name, mean, np.average((values - mean) ** 2, weights=weights) ** 0.5)


def test_repeated_rows_of_a_wide_table_collapse_sigma():
    spectra = dataset("modeldata/meats")[:60].filter(regex="x_|fat")
    with pytest.raises(tp.NoEstimateError, match="twice"):
        tp.fit_bayes(tp.Regression("fat ~ ."), spectra)
    assert not codes(tp.fit_bayes(tp.Regression("fat ~ ."), spectra.drop_duplicates(), 1)) & {
        "not_converged",
        "low_ess",
    }


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_a_large_table_is_predicted_as_its_rows_alone_are(family):
    fit, new = tp.fit_bayes(tp.Regression("z ~ x", family), line(200), 1), line(9000, seed=1)
    alone = fit.predict(new[:30])
    errors = (fit.predict(new)[:30] - alone).div(alone["upper"] - alone["lower"], axis=0)
    assert errors.abs().max(axis=None) < 0.005
