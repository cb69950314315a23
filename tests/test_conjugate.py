"""Every closed form against quadrature, find_MAP and MCMC; and updating in any order."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats
from shared import codes, estimates

import triptych as tp

DATA = pd.DataFrame(
    {
        "k": [3, 0, 5, 2, 4, 1, 6, 2],
        "n": [8, 4, 9, 5, 7, 6, 9, 3],
        "t": [0.5, 2.1, 1.3, 0.2, 3.3, 0.9, 1.7, 0.4],
        "seen": [1, 0, 1, 1, 0, 1, 1, 1],
        "c": list("abacaabc"),
        "s": list("xyxyzzxy"),
    }
)
K, N, T, SEEN = (DATA[name].to_numpy()[:, None] for name in ("k", "n", "t", "seen"))


def midpoints(low, high, count):
    return low + (np.arange(count) + 0.5) * (high - low) / count, (high - low) / count


def plane(first, second):
    (a, da), (b, db) = first, second
    return np.array([*map(np.ravel, np.meshgrid(a, b))]), da * db


def simplex():
    (u, v), area = plane(midpoints(0, 1, 700), midpoints(0, 1, 700))
    return np.array([u, (1 - u) * v, (1 - u) * (1 - v)]), area * (1 - u)


def mean_and_variance():
    (z, log_variance), area = plane(midpoints(-3, 3, 500), midpoints(-4, 8, 1000))
    sd = np.exp(log_variance / 2)
    return np.array([1 + z * sd, sd**2]), area * sd**3


# How to make each model, a grid of θ with its cell sizes, the log prior, and each row's density.
PAIRS = {
    "beta": (
        lambda **o: tp.BetaBinomial(2, 3, "k", "n", **o),
        lambda: midpoints(0, 1, 10**5),
        stats.beta(2, 3).logpdf,
        lambda p: stats.binom.logpmf(K, N, p),
    ),
    "dirichlet": (
        lambda **o: tp.DirichletMultinomial({"a": 2, "b": 1.5, "c": 3}, "c", "n", **o),
        simplex,
        stats.dirichlet([2, 1.5, 3]).logpdf,
        lambda p: N * np.log(p[DATA["c"].map("abc".index)]),
    ),
    "poisson": (
        lambda **o: tp.GammaPoisson(2, 0.5, "k", "t", **o),
        lambda: midpoints(0, 12, 10**5),
        stats.gamma(2, scale=2).logpdf,
        lambda r: stats.poisson.logpmf(K, r * T),
    ),
    "exponential": (
        lambda **o: tp.GammaExponential(2, 0.5, "t", "seen", **o),
        lambda: midpoints(0, 8, 10**5),
        stats.gamma(2, scale=2).logpdf,
        lambda r: SEEN * np.log(r) - r * T,
    ),
    "normal": (
        lambda **o: tp.NormalNormal(3, 0.7, 1.2, "t", **o),
        lambda: midpoints(-3, 7, 10**5),
        stats.norm(3, 0.7).logpdf,
        lambda m: stats.norm.logpdf(T, m, 1.2),
    ),
    "inverse gamma": (
        lambda **o: tp.NormalInverseGamma(0.5, 2, 3, 2, "t", **o),
        mean_and_variance,
        lambda t: (
            stats.norm.logpdf(t[0], 0.5, np.sqrt(t[1] / 2))
            + stats.invgamma.logpdf(t[1], 3, scale=2)
        ),
        lambda t: stats.norm.logpdf(T, t[0], np.sqrt(t[1])),
    ),
}
each_pair = pytest.mark.parametrize("name", PAIRS)


@each_pair
def test_closed_forms_against_quadrature(name):
    make, grid, log_prior, by_row = PAIRS[name]
    fits, (theta, cell) = tp.fit(make(), DATA), grid()
    rows = by_row(theta)
    joint = np.exp(rows.sum(axis=0) + log_prior(theta))
    weights, theta = joint * cell / (joint * cell).sum(), np.atleast_2d(theta)
    table, mean = fits.bayes.summary(0.9), theta @ weights
    assert fits.evidence().log_evidence == pytest.approx(np.log((joint * cell).sum()), abs=1e-5)
    assert_allclose(
        table[["estimate", "sd"]].T,
        [mean, np.sqrt((theta - mean[:, None]) ** 2 @ weights)],
        rtol=1e-4,
    )
    assert_allclose((theta < table[["upper"]].to_numpy()) @ weights, 0.95, atol=2e-3)
    assert_allclose(estimates(fits.map), theta[:, joint.argmax()], rtol=0.012)
    assert_allclose(estimates(fits.ml), theta[:, rows.sum(axis=0).argmax()], rtol=0.012)
    assert fits.ml.log_likelihood == pytest.approx(rows.sum(axis=0).max(), abs=1e-3)
    single = rows / N if name == "dirichlet" else rows
    assert_allclose(fits.bayes.log_predictive(DATA), np.log(np.exp(single) @ weights), rtol=1e-4)
    left_out = -np.log(np.exp(-single) @ weights) * (N[:, 0] if name == "dirichlet" else 1)
    assert tp.compare({"only": fits.bayes}, data=DATA).at["only", "elpd_loo"] == pytest.approx(
        left_out.sum(), rel=1e-3
    )


@each_pair
def test_map_is_what_pymc_finds(name):
    fit = tp.fit_map(PAIRS[name][0](), DATA)
    found = pm.find_MAP(
        model=fit.pymc_model,
        jitter=False,
        progressbar=False,
        return_inferencedata=True,
        compile_kwargs={"mode": "FAST_COMPILE"},
        tol=1e-12,
    )
    for variable, values in fit.idata.posterior.items():
        assert_allclose(found.posterior[variable], values, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("by", [None, "s"])
@each_pair
def test_nuts_samples_the_same_posterior(name, by):
    model = PAIRS[name][0](by=by)
    exact, sampled = tp.fit_bayes(model, DATA), tp.fit_bayes(model, DATA, seed=1, sampler="nuts")
    assert (exact.sampler, sampled.sampler) == ("exact", "nuts")
    for label, row in exact.summary().iterrows():
        assert (
            abs(sampled.summary().at[label, "estimate"] - row["estimate"])
            < 5 * sampled.summary().at[label, "mcse"]
        )
        assert sampled.summary().at[label, "lower"] == pytest.approx(
            row["lower"], abs=0.4 * row["sd"]
        )
    bridge = sampled.evidence("bridge")
    assert bridge.log_evidence == pytest.approx(exact.evidence().log_evidence, abs=4 * bridge.error)
    assert_allclose(sampled.log_predictive(DATA), exact.log_predictive(DATA), atol=0.1)


@each_pair
def test_predictions_match_simulation(name):
    fit = tp.fit_bayes(PAIRS[name][0](by="s"), DATA)
    predicted, draws = fit.predict(DATA, level=0.8), fit.simulate(DATA, 40_000, seed=1)
    if name == "dirichlet":
        assert_allclose((draws == "b").mean(axis=1), predicted["b"], atol=0.01)
        return
    assert_allclose(draws.mean(axis=1), predicted["mean"], rtol=0.05, atol=0.03)
    assert (draws.le(predicted["upper"], axis=0).mean(axis=1) > 0.893).all()
    assert (draws.lt(predicted["upper"], axis=0).mean(axis=1) < 0.907).all()


def test_values_to_hold():
    fits = tp.fit(tp.BetaBinomial(2, 2), [1] * 6 + [0] * 4)
    assert_allclose([estimates(fits[m])["p"] for m in fits.methods], [0.6, 7 / 12, 8 / 14])
    assert (fits.posterior.args, repr(fits.posterior)) == ((8, 6), "beta(8, 6)")
    assert fits.bayes.predict()["mean"].item() == pytest.approx(8 / 14)
    assert tp.fit_ml(tp.BetaBinomial(1, 1), [1] * 6 + [0] * 3).summary().at[
        "p", "sd"
    ] == pytest.approx(0.15713, abs=1e-5)
    heads = tp.fit(tp.BetaBinomial(1, 1), [True] * 3)
    assert_allclose(np.exp(heads.log_predictive([0])), [[0, 0, 1 / 5]])
    assert codes(heads.ml) == {"boundary"}
    assert_allclose(
        heads.ml.summary().loc["p", ["lower", "upper"]], [np.exp(-3.841459 / 6), 1], rtol=1e-6
    )
    counted = tp.fit_bayes(tp.BetaBinomial(1, 1, trials="n"), {"k": [2], "n": [10]})
    assert np.exp(counted.evidence().log_evidence) == pytest.approx(1 / 11)
    assert np.exp(
        tp.fit_bayes(tp.BetaBinomial(1, 1), [1, 1] + [0] * 8).evidence().log_evidence
    ) == pytest.approx(1 / 495)


def test_modes_on_the_boundary_and_moments_that_do_not_exist():
    edge = tp.fit_map(tp.GammaPoisson(0.5, 1), [0, 0])
    assert (estimates(edge)["rate"], codes(edge)) == (0, {"boundary"})
    fits = tp.fit(tp.NormalInverseGamma(0, 1, 0.4, 1), [2.0])
    assert "undefined_moment" in codes(fits.bayes)
    assert estimates(fits.bayes)["variance"] == np.inf
    assert (estimates(fits.ml)["variance"], codes(fits.ml)) == (0, {"boundary"})


def blamed(fit):
    """The parameters that the data are said to have hardly informed."""
    message = "".join(f.message for f in fit.diagnostics if f.code == "wide_posterior")
    return [name for name in fit.summary().index if repr(name) in message]


MANY = 20_000
MEASURED = stats.norm.ppf(midpoints(0, 1, MANY)[0])


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (tp.NormalInverseGamma(0, 1, 2, 1), 1e3 * MEASURED),
        (tp.NormalInverseGamma(0, 1, 2, 1), 141 * MEASURED),  # mu ends as wide as it began
        (tp.NormalInverseGamma(0, 1e-3, 1e-3, 1e-3), 1e9 * MEASURED),
        (tp.NormalInverseGamma(0, 1e-6, 1e-6, 1e-6), MEASURED),
        (tp.NormalNormal(0, 1, 1), 1e3 + MEASURED),
        (tp.GammaPoisson(1, 100), np.full(MANY, 1e5)),
        (tp.GammaPoisson(1e-3, 1e-3), np.full(MANY, 3)),
        (tp.GammaPoisson(1e-6, 1e-6), np.full(MANY, 3)),
        (tp.GammaPoisson(1, 1), np.zeros(MANY)),  # as wide as ever in its logarithm
        (tp.GammaExponential(1e-3, 1e-3), np.ones(MANY)),
        (tp.BetaBinomial(1e-3, 1), np.arange(MANY) % 2),
        (tp.BetaBinomial(1, 1e4), np.arange(MANY) % 2),
        (tp.BetaBinomial(1, 1), np.zeros(MANY)),
        (tp.DirichletMultinomial({0: 1e-3, 1: 1e-3, 2: 1}), np.arange(MANY) % 3),
    ],
    ids=lambda value: "rows" if isinstance(value, np.ndarray) else repr(value),
)
def test_many_rows_inform_a_parameter_whatever_its_prior_expected(model, data):
    assert "wide_posterior" not in codes(tp.fit_bayes(model, data))


@pytest.mark.parametrize(
    ("model", "data", "names"),
    [
        (tp.NormalInverseGamma(0, 1e4, 1, 1), MEASURED[50::100], ["mu"]),
        (tp.NormalInverseGamma(0, 1, 1e4, 1e4), MEASURED[50::100], ["variance"]),
        (tp.NormalInverseGamma(0, 1, 1e-3, 1e-3), [], ["mu", "variance"]),
        (tp.NormalNormal(0, 1, 100), [1.0, 2.0], ["mu"]),
        (tp.GammaPoisson(100, 100), [1, 2], ["rate"]),
        (tp.GammaPoisson(1e-3, 1e-3), [], ["rate"]),
        (tp.GammaExponential(2, 100, "t", "seen"), {"t": [1, 2], "seen": [0, 0]}, ["rate"]),
        (tp.BetaBinomial(50, 50), [1, 0, 1], ["p"]),
        (tp.DirichletMultinomial(50), list("aab"), ["p[a]", "p[b]"]),
    ],
)
def test_a_parameter_that_rests_on_its_prior_is_named(model, data, names):
    assert blamed(tp.fit_bayes(model, data)) == names


def test_contraction_compares_the_intervals_as_they_stand():
    fit = tp.fit_bayes(tp.NormalInverseGamma(0, 4, 3, 2), 1e3 * MEASURED)
    table, priors = fit.summary(), [stats.t(6, 0, (2 / 12) ** 0.5), stats.invgamma(3, scale=2)]
    widths = [np.ptp(prior.interval(0.95)) for prior in priors]
    assert_allclose(table["contraction"], 1 - (table["upper"] - table["lower"]) / widths)


def test_a_sampled_scale_far_above_its_prior_was_informed():
    priors = {"sigma": tp.Prior("InverseGamma", alpha=3, beta=1)}
    fit = tp.fit_bayes(tp.Regression("y ~ 1", priors=priors), {"y": 1e3 * MEASURED}, seed=1)
    assert fit.summary().at["sigma", "contraction"] < 0
    assert blamed(fit) == []


@pytest.mark.slow
def test_nuts_judges_the_location_given_the_variance_too():
    model = tp.NormalInverseGamma(0, 1, 2, 1)
    assert blamed(tp.fit_bayes(model, 1e3 * MEASURED, seed=1, sampler="nuts")) == []


@pytest.mark.parametrize("by", [None, "s", ["s", "seen"]])
@each_pair
@given(order=st.permutations(range(8)), cuts=st.lists(st.integers(0, 8), max_size=4))
def test_any_split_in_any_order_gives_the_one_shot_result(name, by, order, cuts):
    model = PAIRS[name][0](by=by and (["s", "c"] if name == "exponential" and by != "s" else by))
    first, *rest = (DATA.iloc[rows] for rows in np.split(np.array(order), sorted(cuts)))
    fits, whole = tp.fit(model, first), tp.fit(model, DATA)
    for batch in rest:
        fits = fits.update(batch)
    pd.testing.assert_frame_equal(fits.summary(), whole.summary(), rtol=1e-9)
    assert fits.evidence().log_evidence == pytest.approx(whole.evidence().log_evidence, rel=1e-12)
    assert fits.ml.log_likelihood == pytest.approx(whole.ml.log_likelihood, rel=1e-9)
    assert fits._problem.outcome == whole._problem.outcome


def test_levels_may_arrive_in_later_batches():
    model = tp.DirichletMultinomial(0.5)
    fit = tp.fit_bayes(model, ["m", "m"]).update(["z", "a"]).update([])
    assert fit.summary().equals(tp.fit_bayes(model, list("amzm")).summary())
    assert repr(fit.posterior) == "dirichlet([1.5, 2.5, 1.5])"
    assert tp.fit_bayes(tp.BetaBinomial(1, 1), ["no", "no"]).update(["yes"]).posterior.args == (
        2,
        3,
    )


def test_values_near_a_billion_lose_no_digits():
    values = 1e9 + np.random.default_rng(0).normal(0, 1e-3, 300)
    fit = tp.fit_ml(tp.NormalInverseGamma(1e9, 1, 1, 1), values[:1])
    for batch in np.split(values[1:], 23):
        fit = fit.update(batch)
    exact = [*map(Fraction, values)]
    mean = sum(exact) / 300
    assert estimates(fit).tolist() == pytest.approx(
        [float(mean), float(sum((v - mean) ** 2 for v in exact) / 300)], rel=1e-13
    )


def test_a_fit_keeps_no_rows():
    sizes = [
        len(pickle.dumps(tp.fit_bayes(tp.GammaPoisson(1, 1), np.ones(n)))) for n in (10, 100_000)
    ]
    assert sizes[1] < sizes[0] + 20


@pytest.mark.parametrize(
    ("name", "column", "value"),
    [
        ("beta", "k", 12),
        ("beta", "n", 2.5),
        ("poisson", "k", 0.5),
        ("poisson", "t", -1),
        ("exponential", "t", -1),
        ("exponential", "seen", 2),
        ("normal", "t", np.inf),
        ("dirichlet", "c", "d"),
    ],
)
def test_impossible_data_name_the_row_and_leave_the_fit_usable(name, column, value):
    fit = tp.fit_bayes(PAIRS[name][0](), DATA)
    before, bad = fit.summary(), DATA.astype(object)
    bad.loc[5, column] = value
    with pytest.raises(tp.DataError, match=f"'{column}'.*row 5"):
        fit.update(bad)
    assert fit.summary().equals(before)
    assert fit.update(DATA).observations == 2 * fit.observations


def test_segments_come_and_go():
    model = tp.GammaPoisson(1, 1, "k", by="s")
    fit = tp.fit_bayes(model, {"k": [3, 4], "s": ["b", "c"]}).update({"k": [1, 2], "s": ["a", "c"]})
    assert estimates(fit).to_dict() == pytest.approx(
        {("a", "rate"): 1, ("b", "rate"): 2, ("c", "rate"): 7 / 3}
    )
    with pytest.warns(tp.TriptychWarning, match="'d'"):
        assert_allclose(fit.predict({"s": ["c", "d", None]})["mean"], [7 / 3, np.nan, np.nan])
    with pytest.raises(tp.DataError, match="one type"):
        fit.update({"k": [1], "s": [7]})


@pytest.mark.parametrize(
    ("prior", "successes", "trials"),
    [
        (1, [40, 55, 47], [500, 500, 520]),
        (0.5, [0, 0, 1], [3, 40, 2]),
        (1, [1, 50_000, 0], [3, 100_000, 0]),
        (0.5, [9, 200], [9, 200]),
    ],
)
def test_best_against_quadrature(prior, successes, trials):
    data = pd.DataFrame({"k": successes, "n": trials}).rename_axis("arm").reset_index()
    found = tp.fit_bayes(tp.BetaBinomial(prior, prior, "k", "n", by="arm"), data).best()
    arms = [stats.beta(prior + k, prior + n - k) for k, n in zip(successes, trials, strict=True)]
    q = midpoints(0, 1, 20_000)[0]
    for i, arm in enumerate(arms):
        chance = np.prod(
            [other.cdf(arm.ppf(q)) for other in arms if other is not arm], axis=0
        ).mean()
        assert found.at[i, "probability"] == pytest.approx(chance, abs=1e-3)
    top = integrate.quad(
        lambda x: 1 - np.prod([arm.cdf(x) for arm in arms]),
        0,
        1,
        points=[a.ppf(p) for a in arms for p in (0.001, 0.999)],
        limit=200,
    )[0]
    assert_allclose(
        found["expected_loss"], [top - arm.mean() for arm in arms], rtol=5e-3, atol=1e-5
    )


def test_best_within_and_among_many():
    data = pd.DataFrame(
        {"test": [1, 1, 2, 3, 3], "arm": list("abaab"), "y": [0.0, 1.0, 5.0, 2.0, 2.0]}
    )
    found = tp.fit_bayes(tp.NormalNormal(0, 1e6, 1, "y", by=["test", "arm"]), data).best(
        within="test"
    )
    chance = stats.norm.cdf(2**-0.5)
    assert_allclose(found["probability"], [1 - chance, chance, 1, 0.5, 0.5], atol=2e-4)
    assert_allclose(found["expected_loss"].loc[[2, 3]], [0, np.pi**-0.5, np.pi**-0.5], atol=1e-3)
    many = tp.fit_bayes(
        tp.NormalNormal(0, 1e6, 1, by="arm"), {"arm": range(1000), "y": np.zeros(1000)}
    ).best()
    assert_allclose(
        many, np.tile([1e-3, 3.24144], (1000, 1)), rtol=1e-3
    )  # Tippett's table of expected maxima


def test_awkward_segment_labels(tmp_path):
    model, base = tp.GammaPoisson(1, 1, "k", by="s"), pd.DataFrame({"k": [1, 5]})
    assert (
        len(
            tp.fit_bayes(model, base.assign(s=np.float32([0.1, 0.2])))
            .update(base.assign(s=[0.1, 0.2]))
            .summary()
        )
        == 2
    )
    with pytest.raises(tp.DataError, match="one type"):
        tp.fit_bayes(model, base.assign(s=[False, True])).update(base.assign(s=[0, 1]))
    dated = tp.fit_bayes(model, base.assign(s=pd.date_range("2024-01-01", periods=2, tz="UTC")))
    dated.save(tmp_path / "fit")
    assert tp.load(tmp_path / "fit").summary().equals(dated.summary())
