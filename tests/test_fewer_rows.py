"""Shortcuts that shrink a problem, against the whole problem worked out directly."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from shared import assert_posterior, estimates, normal

import triptych as tp


@np.errstate(all="ignore")
def test_rotated_rows_have_the_normal_likelihood():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.integers(0, 8, 300), "b": rng.integers(0, 4, 300)})
    data = data.assign(x=rng.normal(size=300), z=rng.normal(size=300), o=rng.normal(size=300))
    data["x"] = data["x"].where(data["a"] > 0, 2.0)  # a group in which the slope is not seen
    data["y"] = rng.normal(size=300) + rng.normal(size=(8, 2))[data["a"]].T[0] * data["x"]
    problem = tp.Regression("y ~ x + z + offset(o) + (1 + x | a) + (1 | b)").bind(data)
    assert len(problem._integration._conditional.response.y) < 100
    theta = {"Intercept": 0.1, "x": 0.2, "z": -0.3, "sigma": 1.2, "sd(Intercept | b)": 0.4}
    theta |= {"sd(Intercept | a)": 0.5, "sd(x | a)": 0.8, "cor(Intercept, x | a)": -0.3}
    a, b, x, z, o, y = data.to_numpy().T
    V = (a[:, None] == a) * (0.25 - 0.12 * (x[:, None] + x) + 0.64 * np.outer(x, x))
    V += 0.16 * (b[:, None] == b) + 1.44 * np.eye(300)
    point = [theta.get(name, 0.0) for name in problem.layout.names]
    expected = stats.multivariate_normal.logpdf(y, 0.1 + 0.2 * x - 0.3 * z + o, V)
    assert_allclose(problem.log_likelihood(np.array([point])), expected, rtol=1e-10)


def test_merged_rows_give_the_binomial_fit():
    rng = np.random.default_rng(0)
    cells = pd.DataFrame({"g": np.arange(24) // 2, "x": np.arange(24) % 2, "n": 15})
    cells["k"] = rng.binomial(15, special.expit(rng.normal(size=12)[cells["g"]] + cells["x"]))
    rows = cells.loc[cells.index.repeat(15)].assign(place=np.arange(360) % 15).eval("y = place < k")
    long = tp.fit_ml(tp.Regression("y ~ x + (1 | g)", "bernoulli"), rows)
    short = tp.fit_ml(tp.Regression("k ~ x + (1 | g)", "binomial", trials="n"), cells)
    assert_allclose(estimates(long), estimates(short), atol=1e-4)
    orders = np.log(special.binom(15, cells["k"])).sum()
    assert long.log_likelihood == pytest.approx(short.log_likelihood - orders, abs=1e-3)


def test_a_wide_model_has_the_posterior_and_evidence_of_all_its_columns():
    """One binary row tells only of its own η, and the slopes follow that by regression."""
    x = np.random.default_rng(0).normal(size=(2, 20))
    data = pd.DataFrame(x).add_prefix("x").assign(y=[1, 0])
    priors = {"coefficients": normal(0.1, 0.7)}
    fit = tp.fit_bayes(tp.Regression("y ~ 0 + .", "bernoulli", priors=priors), data, seed=1)
    nodes, masses = special.roots_hermitenorm(120)
    mean, V = 0.1 * x.sum(axis=1), 0.49 * x @ x.T
    moves = np.linalg.cholesky(V) @ np.reshape(np.meshgrid(nodes, nodes), (2, -1))
    weights = np.outer(masses, masses).ravel() / (2 * np.pi)
    weights *= special.expit((mean[:, None] + moves) * [[1], [-1]]).prod(axis=0)
    gain = 0.49 * x.T @ np.linalg.inv(V)
    means = 0.1 + gain @ np.average(moves, 1, weights)
    variances = 0.49 + np.diag(gain @ (np.cov(moves, aweights=weights, ddof=0) - V) @ gain.T)
    for j in range(20):
        assert_posterior(fit, f"x{j}", means[j], np.sqrt(variances[j]))
    evidence = fit.evidence()
    assert evidence.log_evidence == pytest.approx(np.log(weights.sum()), abs=4 * evidence.error)
