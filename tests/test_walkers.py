"""Hamiltonian walkers: their moves, their coordinates, and their draws against quadrature."""

import os

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import differentiate, special, stats
from shared import codes, dataset, normal

import triptych as tp
from triptych.inference.sampling.metric import Metric
from triptych.inference.sampling.starting import weighty_frames
from triptych.inference.sampling.trajectories import Flow
from triptych.models.protocol.density import Density

LEVELS = np.array([0.005, 0.025, 0.25, 0.5, 0.75, 0.975, 0.995])


class Funnel(Density):
    """Neal's: v is normal with sd 1.5, and x normal with sd exp(v)."""

    start = np.zeros(2)

    def gradient(self, points):
        v, x = points.T
        squares = x * x * np.exp(-2 * v)
        slopes = [squares - 1 - v / 2.25, -x * np.exp(-2 * v)]
        return -v * v / 4.5 - v - squares / 2, np.column_stack(slopes)

    def value(self, points):
        return self.gradient(points)[0]

    def parameters(self, points):
        return points


def funnel_metric(stretch):
    columns = np.array([[1.2], [0.1]])
    return Metric(np.array([0.1, 0]), np.array([0, 0.8]), columns, np.array([0]), stretch)


@pytest.mark.parametrize("stretch", [None, np.array([[0.0], [0.5]])], ids=["linear", "stretched"])
@np.errstate(all="ignore")
def test_moves_leave_the_posterior_as_it_is_even_where_steps_fail(stretch):
    rng, count = np.random.default_rng(0), 40_000
    v = rng.normal(0, 1.5, count)
    flow = Flow(Funnel(), metric := funnel_metric(stretch))
    state = flow.at(metric.standardised(np.array([v, np.exp(v) * rng.normal(size=count)])))
    for _ in range(10):
        state = flow.move(state, np.full(count, 0.9), 2, rng, retry=True).state
    after, x = metric.points(state.z)
    assert np.mean(np.abs(after - v)[v < -3] > 1e-9) > 0.9  # the neck is not merely left alone
    assert stats.kstest(after / 1.5, "norm").pvalue > 1e-3
    assert stats.kstest(x / np.exp(after), "norm").pvalue > 1e-3
    assert stats.binomtest(int((after < -3).sum()), count, special.ndtr(-2)).pvalue > 1e-3


def test_the_metric_carries_gradients_over():
    flow, z = Flow(Funnel(), funnel_metric(np.array([[0.0], [0.5]]))), np.array([0.3, -1.1])
    expected = differentiate.jacobian(
        lambda z: flow.at(z.reshape(2, -1)).height.reshape(z.shape[1:]), z
    )
    assert_allclose(flow.at(z[:, None]).slope[:, 0], expected.df, rtol=1e-7)


def grouped(rows=120):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.integers(0, 15, rows), "b": rng.integers(0, 5, rows)})
    data["x"] = rng.normal(size=rows)
    eta = rng.normal(size=15)[data["a"]] + rng.normal(size=5)[data["b"]] + data["x"] / 2
    return data.assign(y=rng.normal(eta), count=rng.poisson(np.exp(eta)), up=eta > data["x"])


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("up ~ x + (1 | a) + (1 | b)", "bernoulli"),
        ("count ~ x + (1 + x | a) + (1 | b)", "negativebinomial"),
        ("y ~ x + (1 + x | a); sigma ~ x + (1 | a)", "gaussian"),
    ],
)
@np.errstate(all="ignore")
def test_the_gradient_of_parameters_and_effects_together(formula, family):
    problem = tp.Regression(formula, family).bind(grouped())
    plan, rng = problem.sampling_plan(), np.random.default_rng(0)
    joint = plan.fallback(weighty_frames(problem, plan.target.density, False)).density
    points = 0.5 * rng.normal(size=(3, joint.size))
    for point, slope in zip(points, joint.gradient(points)[1], strict=True):
        ahead, behind = (joint.value(point + h * np.eye(joint.size)) for h in (1e-5, -1e-5))
        assert_allclose(slope, (ahead - behind) / 2e-5, rtol=1e-5, atol=1e-6)


def assert_quantiles(draws, grid, weights, ess):
    """The share of draws under each true quantile, within 4.5 binomial errors."""
    quantiles = np.interp(LEVELS, (np.cumsum(weights) - weights / 2) / weights.sum(), grid)
    shares = (np.ravel(draws)[:, None] < quantiles).mean(axis=0)
    assert (np.abs(shares - LEVELS) < 4.5 * np.sqrt(LEVELS * (1 - LEVELS) / ess)).all(), shares


def test_both_tails_of_the_sd_of_sparse_binary_groups():
    pairs = np.repeat([[0, 0], [0, 1], [1, 1]], [11, 9, 5], axis=0)
    data = pd.DataFrame({"g": np.arange(25).repeat(2), "y": pairs.ravel()})
    priors = {"Intercept": normal(0, 1.5), "group_sd": tp.Prior("HalfNormal", sigma=2)}
    model = tp.Regression("y ~ (1 | g)", "bernoulli", priors=priors)
    fit = tp.fit_bayes(model, data, 1, 5000, sampler="hmc")
    mu, sd = np.linspace(-6, 5, 331), np.arange(0.005, 10, 0.01)
    nodes, masses = special.roots_hermitenorm(80)
    p = special.expit(mu[:, None, None] + sd[:, None] * nodes)
    joint = stats.norm.pdf(mu[:, None], 0, 1.5) * stats.halfnorm.pdf(sd, scale=2)
    for chance, count in (((1 - p) ** 2, 11), (p * (1 - p), 9), (p**2, 5)):
        joint *= (chance @ masses) ** count
    draws, ess = fit._result.flat, fit.summary()[["ess_bulk", "ess_tail"]].min(axis=None)
    assert ess > 4000
    assert_quantiles(draws[:, 0], mu, joint.sum(axis=1), ess)
    assert_quantiles(draws[:, 1], sd, joint.sum(axis=0), ess)


SCHOOLS = pd.DataFrame({"y": [28.0, 8, -3, 7, -1, 1, 18, 12], "s": [15, 10, 16, 11, 9, 11, 10, 18]})


def schools(data):
    with pm.Model() as model:
        effects = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=len(data))
        pm.Normal("y", effects, data["s"].to_numpy(), observed=data["y"].to_numpy())
    return model


@pytest.mark.parametrize("sampler", ["independence", "hmc"])
def test_both_tails_of_the_eight_schools(sampler):
    fit = tp.fit_bayes(tp.Custom(schools), SCHOOLS, 1, 4000, sampler=sampler)
    mu, tau = np.linspace(-15, 25, 401), np.arange(0.01, 60, 0.02)
    joint = stats.norm.pdf(mu[:, None], 0, 5) * stats.halfcauchy.pdf(tau, scale=5)
    for y, s in SCHOOLS.to_numpy():
        joint *= stats.norm.pdf(y, mu[:, None], np.hypot(s, tau))
    draws, ess = fit.idata.posterior, fit.summary()[["ess_bulk", "ess_tail"]].min(axis=None)
    assert ess > 4000
    assert not codes(fit) - {"wide_posterior"}
    assert_quantiles(draws["mu"], mu, joint.sum(axis=1), ess)
    assert_quantiles(draws["tau"], tau, joint.sum(axis=0), ess)


def test_the_number_of_cores_changes_no_draw(monkeypatch):
    model = tp.Regression("r2 ~ Anger + (1 | id) + (1 | item)", "bernoulli")
    data, found = dataset("lme4/VerbAgg").query("id < 100"), []
    for cores in (1, 5):
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        found.append(tp.fit_bayes(model, data, 1, 600, sampler="hmc")._result.chains)
    assert_array_equal(*found)
