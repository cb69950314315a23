"""Each of PyMC's distributions, observed in a Custom model, gives the right numbers.

Those that must be refused are in test_custom_faults.py.
"""

import re

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from distribution_cases import MULTIVARIATE, UNIVARIATE, law
from numpy.testing import assert_allclose
from scipy import optimize, stats
from shared import assert_posterior

import triptych as tp
from triptych.inference.predicting import forecast
from triptych.models.distributions.prior_laws import UNCOMPILED
from triptych.runtime import exclusive

pytestmark = pytest.mark.slow

X = np.linspace(0.8, 1.25, 30)
NEW = pd.DataFrame({"x": [1.1]})
PRIOR = stats.lognorm(0.3, scale=2)
DRAWS = 200
SIMULATED_INTERVAL = re.compile(
    r"AsymmetricLaplace|HalfStudentT|LogitNormal|Rice|Skew|VonMises|Hurdle[GL]|Censored (?!Poisson)"
)


def simulated(declare):
    with exclusive(), pm.Model():
        return pm.draw(declare(pt.constant(2 * X))("y"), random_seed=0, mode=UNCOMPILED)


def model_and_data(declare, y):
    """The rows' parameter is s = a x, and each cell of an outcome is a column."""
    columns = [f"y{j}" for j in range(y[0].size)]

    def build(data):
        with pm.Model() as model:
            s = pm.LogNormal("a", np.log(2), 0.3) * data["x"].to_numpy()
            declare(s)("y", observed=data[columns].to_numpy().reshape(-1, *y.shape[1:]))
        return model

    data = pd.DataFrame(y.reshape(len(y), -1), columns=columns).assign(x=X)
    return tp.Custom(build, outcome=columns), data


def checked_fit(model, data, log_densities):
    """The MAP fit and its estimate, once it and ML have been held to a search on the reference."""
    for method, log_prior in ((tp.fit_ml, lambda a: 0), (tp.fit_map, PRIOR.logpdf)):

        def loss(a, log_prior=log_prior):
            return -np.maximum(log_densities(a).sum(), -1e9 / a) - log_prior(a)

        best = optimize.minimize_scalar(loss, bounds=(0.1, 12), options={"xatol": 1e-8}).x
        curvature = (loss(best + 1e-4) - 2 * loss(best) + loss(best - 1e-4)) / 1e-8
        fit = method(model, data)
        a, sd = fit.summary().loc["a", ["estimate", "sd"]]
        assert a == pytest.approx(best, rel=1e-5)
        assert sd == pytest.approx(curvature**-0.5, rel=1e-3)
    assert_allclose(fit.log_predictive(data), log_densities(a), rtol=1e-7)
    return fit, a


@pytest.mark.parametrize("name", UNIVARIATE)
@np.errstate(all="ignore")
def test_a_number_in_each_row(name, monkeypatch):
    count = 2000 if SIMULATED_INTERVAL.match(name) else DRAWS
    monkeypatch.setattr(forecast, "_SIMULATED", count)
    declare, reference = UNIVARIATE[name]
    y = simulated(declare)
    model, data = model_and_data(declare, y)
    fit, a = checked_fit(model, data, lambda a: law(reference(a * X)).log_density(y))
    truth, predicted = law(reference(a * 1.1)), fit.predict(NEW).iloc[0]

    draws = fit.simulate(data[:1].assign(**NEW), DRAWS, seed=1).to_numpy(float)
    for point in np.quantile(y, [0.25, 0.75], method="lower"):
        assert (
            stats.binomtest((draws <= point).sum(), DRAWS, min(truth.cdf(point), 1)).pvalue > 1e-5
        )

    if "mean" not in predicted:
        assert_allclose(predicted, np.exp(truth.log_density(np.arange(3))))
        return
    error = 5 * np.sqrt(0.025 * 0.975 / count) if SIMULATED_INTERVAL.match(name) else 1e-6
    for end, q in (("lower", 0.025), ("upper", 0.975)):
        assert truth.cdf(predicted[end] - 1e-9) - error < q < truth.cdf(predicted[end]) + error
    if "Cauchy" in name:
        assert np.isnan(predicted["mean"])
        return
    mean = truth.expect(lambda y: y)
    sd = truth.expect(lambda y: (y - mean) ** 2) ** 0.5
    error = 5 * sd / np.sqrt(count) if np.isnan(predicted["mean_lower"]) else 1e-6
    assert predicted["mean"] == pytest.approx(mean, abs=error)


@pytest.mark.parametrize("name", MULTIVARIATE)
def test_an_array_in_each_row(name, monkeypatch):
    monkeypatch.setattr(forecast, "_SIMULATED", DRAWS)
    declare, log_density, mean = MULTIVARIATE[name]
    y = simulated(declare)
    model, data = model_and_data(declare, y)
    fit, a = checked_fit(model, data, lambda a: np.array([*map(log_density, y, a * X)]))
    if name.startswith("Mv") and name.endswith("Walk"):  # PyMC miscounts the steps, once observed
        with pytest.raises(tp.ModelError, match="cannot simulate 'y'"):
            fit.predict(NEW)
        return
    draws = fit.simulate(data[:1].assign(**NEW), DRAWS, seed=1).to_numpy().reshape(-1, DRAWS)
    expected, sd = np.ravel(mean(a * 1.1)), draws.std(axis=1)
    assert (abs(draws.mean(axis=1) - expected) <= 5 * sd / np.sqrt(DRAWS)).all()
    predicted = fit.predict(NEW).iloc[0].xs("mean", level=1)
    assert (abs(predicted - expected) <= 5 * sd / np.sqrt(DRAWS)).all()


@pytest.mark.parametrize("name", ["VonMises", "BetaBinomial", "HurdlePoisson", "Censored Gamma"])
@np.errstate(all="ignore")
def test_the_posterior_matches_quadrature(name):
    declare, reference = UNIVARIATE[name]
    y, grid = simulated(declare), np.linspace(0.3, 7, 1000)
    model, data = model_and_data(declare, y)
    fit = tp.fit_bayes(model, data, seed=1, draws=400, chains=2)
    weights = PRIOR.pdf(grid) * np.exp(law(reference(grid[:, None] * X)).log_density(y).sum(axis=1))
    mean = np.average(grid, weights=weights)
    assert_posterior(fit, "a", mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5)
    chances = np.exp(law(reference(grid * X[0])).log_density(y[0]))
    expected = np.average(chances, weights=weights)
    sd = np.average((chances - expected) ** 2, weights=weights) ** 0.5
    found = np.exp(fit.log_predictive(data.head(1)).item())
    assert abs(found - expected) < 5 * sd / np.sqrt(fit.summary().at["a", "ess_bulk"])
