"""`ar1` and dates, against dense normal laws, statsmodels and backtests."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from pandas.tseries.holiday import USFederalHolidayCalendar
from scipy import signal, special, stats
from shared import assert_posterior, codes, dataset, estimates
from statsmodels.tsa.arima.model import ARIMA

import triptych as tp

MAJOR = "New Year|Memorial|Independence Day|Labor|Thanksgiving|Christmas"
SD, RHO = "sd(ar1(t))", "rho(ar1(t))"


def series(rows=120, rho=0.8, seed=0):
    rng = np.random.default_rng(seed)
    u = signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.normal(size=rows + 200))[200:]
    y = u + rng.normal(0, 0.6, rows)
    return pd.DataFrame({"t": np.arange(rows), "y": y, "u": u, "g": rng.choice(["a", "b"], rows)})


def dense(t, sigma, sd, rho):
    return sd**2 * rho ** np.abs(np.subtract.outer(t, t)) + sigma**2 * np.eye(len(t))


@pytest.mark.parametrize("rho", [0.8, -0.7])
def test_the_likelihood_with_gaps_repeats_and_several_series(rho):
    data = series(rho=rho).sample(100, replace=True, random_state=0)
    data["y"] = data["u"] + np.random.default_rng(0).normal(0, 0.5, len(data))
    fit = tp.fit_ml(tp.Regression("y ~ ar1(t | g)"), data)
    mean, sigma, sd, found = estimates(fit)
    same = np.equal.outer(*[data["g"].to_numpy(str)] * 2)
    law = stats.multivariate_normal(cov=dense(data["t"].to_numpy(), sigma, sd, found) * same)
    assert fit.log_likelihood == pytest.approx(law.logpdf(data["y"] - mean), abs=1e-6)
    assert found == pytest.approx(rho, abs=0.3)


def test_without_noise_it_is_an_ordinary_autoregression():
    data = dataset("datasets/LakeHuron").rename(columns={"time": "t"})
    with pytest.warns(tp.TriptychWarning, match="boundary"):
        fit = tp.fit_ml(tp.Regression("value ~ ar1(t)"), data)
    theirs = ARIMA(data["value"], order=(1, 0, 0)).fit(method="innovations_mle")
    assert fit.log_likelihood == pytest.approx(theirs.llf, abs=1e-3)
    new, forecast = {"t": [1973, 1974, 1975], "value": [579, 580, 578]}, theirs.get_forecast(3)
    ours, sd = fit.predict(new), forecast.se_mean
    assert_allclose(ours["mean"], forecast.predicted_mean, atol=0.01)
    assert_allclose(ours[["lower", "upper"]], forecast.conf_int(), atol=0.03)
    expected = stats.norm.logpdf(new["value"], forecast.predicted_mean, sd)
    assert_allclose(fit.log_predictive(new), expected, atol=0.01)


def test_forecasts_and_gaps_are_jointly_normal_given_the_data():
    data, t = series().query("not 50 <= t < 55"), np.array([-2, 51, 52, 120, 121, 125])
    fit = tp.fit_ml(tp.Regression("y ~ ar1(t)"), data)
    mean, *variances = estimates(fit)
    K, n = dense(np.append(t, data["t"]), *variances), len(t)
    gain = np.linalg.solve(K[n:, n:], K[n:, :n]).T
    centre, covariance = mean + gain @ (data["y"] - mean), K[:n, :n] - gain @ K[n:, :n]
    assert_allclose(fit.predict({"t": t})["mean"], centre, atol=1e-6)
    expected = stats.norm.logpdf(0, centre, np.sqrt(np.diag(covariance)))
    assert_allclose(fit.log_predictive({"t": t, "y": 0 * t}), expected, atol=1e-6)
    assert_allclose(np.cov(fit.simulate({"t": t}, 40_000, seed=1)), covariance, atol=0.04)


def test_the_posterior_is_that_of_quadrature():
    data, half = series(40), tp.Prior("HalfNormal", sigma=1)
    model = tp.Regression("y ~ 0 + ar1(t)", priors={"sigma": half, SD: half})
    fit, middles = tp.fit_bayes(model, data, 1), (np.arange(60) + 0.5) / 60
    sigma, sd, rho = np.meshgrid(2 * middles, 3.5 * middles, 2 * middles - 1, indexing="ij")
    heights = -(sigma**2 + sd**2) / 2
    for k, own in enumerate(rho[0, 0]):
        values, vectors = np.linalg.eigh(dense(data["t"].to_numpy(), 0, 1, own))
        v = sigma[..., k, None] ** 2 + sd[..., k, None] ** 2 * values
        heights[..., k] -= (np.log(v) + (data["y"].to_numpy() @ vectors) ** 2 / v).sum(-1) / 2
    shares = special.softmax(heights)
    assert fit.sampler == "independence"
    for name, x in ("sigma", sigma), (SD, sd), (RHO, rho):
        mean = np.sum(shares * x)
        assert_posterior(fit, name, mean, np.sqrt(np.sum(shares * (x - mean) ** 2)))


def test_leaving_one_out_is_exact_for_known_variances():
    data, known = series(60), {"sigma": 0.05, SD: 1.0, RHO: 0.6}
    model = tp.Regression(
        "y ~ ar1(t)", priors=known | {"Intercept": tp.Prior("Normal", mu=0, sigma=1)}
    )
    other = tp.Regression("y ~ 1", priors={"sigma": 1.0, "Intercept": model.priors["Intercept"]})
    table = tp.compare({"a": tp.fit_bayes(model, data, 1), "b": tp.fit_bayes(other, data, 1)})
    K = dense(data["t"].to_numpy(), *known.values()) + 1
    P = np.linalg.inv(K)
    exact = stats.norm.logpdf(P @ data["y"] / P.diagonal(), 0, P.diagonal() ** -0.5).sum()
    assert table.at["a", "elpd_loo"] == pytest.approx(exact, abs=0.3)
    assert table.at["a", "refits"] == 0
    evidence = stats.multivariate_normal(cov=K).logpdf(data["y"])
    assert table.at["a", "log_evidence"] == pytest.approx(evidence, abs=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::triptych.TriptychWarning")
def test_a_months_births_are_inside_their_interval():
    """From all the years before: over only three, the series misses the slow swings."""
    births = dataset("mosaicData/Births").assign(date=lambda d: pd.to_datetime(d["date"]))
    holidays = USFederalHolidayCalendar().holidays("1969", "1989", return_name=True)
    births["holiday"] = births["date"].map(holidays).where(lambda x: x.str.match(MAJOR), "(none)")
    right = "date + holiday + weekday(date) + fourier(date, 365.25, 3)"
    inside = {"": 0, " + ar1(date)": 0}
    for start in pd.date_range("1972-02", periods=40, freq="5MS"):
        month = births[births["date"].between(start, start + pd.DateOffset(months=1), "left")]
        for term in inside:
            fit = tp.fit_ml(
                tp.Regression(f"births ~ {right}{term}"), births[births["date"] < start]
            )
            low, high = fit.simulate(month, 2000, seed=1).sum().quantile([0.025, 0.975])
            inside[term] += low < month["births"].sum() < high
    assert inside[""] < stats.binom.ppf(0.005, 40, 0.95) <= inside[" + ar1(date)"]


def test_a_smooth_beside_a_series_that_takes_all_the_noise():
    data = dataset("datasets/LakeHuron")
    with pytest.warns(tp.TriptychWarning, match="lies on a boundary: sigma"):
        table = tp.fit_ml(tp.Regression("value ~ s(time) + ar1(time)"), data).summary()
    assert table.drop(["sigma", "sd(s(time))"])["sd"].gt(0).all()


def test_dates_of_any_kind_give_one_fit():
    data = series().assign(t=pd.date_range("2024-02-20", periods=120))
    model, days = tp.Regression("y ~ t + weekday(t) + ar1(t)"), data.assign(t=data["t"].dt.date)
    zoned = data.assign(t=data["t"].dt.tz_localize("Europe/Paris"))  # the clocks change in March
    expected = tp.fit_ml(model, data)
    for other in days, zoned, pl.from_pandas(zoned), pa.Table.from_pandas(days):
        fit = tp.fit_ml(model, other)
        assert_frame_equal(fit.summary(), expected.summary(), rtol=1e-4)
        assert_allclose(fit.predict(other), expected.predict(data), atol=1e-4)
    assert tp.fit(model, data, seed=1).plot_predictions("t").axes[0].get_xlabel() == "t"
    with pytest.raises(tp.DataError, match="to_datetime"):
        tp.fit_ml(model, data.astype({"t": str}))


def test_mistakes_about_time_are_refused():
    fit = tp.fit_ml(tp.Regression("y ~ ar1(t)"), data := series())
    with pytest.raises(tp.DataError, match="'t'"):
        fit.predict({"T": [5]})
    with pytest.raises(tp.ModelError, match="forecasts"):
        fit.means(at={"t": 125})
    assert fit.means(at={"t": 5})["estimate"].item() == pytest.approx(fit.predict(data)["mean"][5])
    monthly = data.assign(t=pd.date_range("2000", periods=120, freq="MS"))
    with pytest.raises(tp.DataError, match="a year is 365"):
        tp.fit_ml(tp.Regression("y ~ fourier(t, 12)"), monthly)


def test_months_are_whole_steps_and_other_gaps_are_refused():
    data, model = series(), tp.Regression("y ~ ar1(t)")
    fit = tp.fit_ml(model, data.assign(t=pd.date_range("2000-01", periods=120, freq="BME")))
    assert not codes(fit)
    assert fit.log_likelihood == pytest.approx(tp.fit_ml(model, data).log_likelihood)
    with pytest.raises(tp.DataError, match="whole steps"):
        tp.fit_ml(model, data.assign(t=data["t"] + 0.4 * (data["t"] > 60)))
