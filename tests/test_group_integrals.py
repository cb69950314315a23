"""The marginal likelihood of group effects, against integrals found by brute force."""

import numpy as np
import pandas as pd
import pytest
from family_cases import USUAL_LINKS, distribution, simulate
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from shared import assert_posterior, codes, dataset, estimates, normal

import triptych as tp

GRID = np.linspace(-7, 7, 141)
LOG_WEIGHTS = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])


def summed(heights, groups):
    """Over each group's rows, and then over the grid along the last axis."""
    totals = np.zeros((groups.max() + 1, *heights.shape[1:]))
    np.add.at(totals, groups, heights)
    return special.logsumexp(totals + LOG_WEIGHTS, axis=-1)


def logistic(y, eta):
    y = np.reshape(y, (-1, *[1] * (eta.ndim - 1)))
    return y * eta - np.logaddexp(0, eta)


def assert_is_the_maximum(fit, log_likelihood, within=0.01):
    """Its height, its place to so many standard errors, and those errors."""
    table = fit.summary()
    theta, sd = table["estimate"].to_numpy(), table["sd"].to_numpy()

    def height(step):
        return log_likelihood(dict(zip(table.index, theta + step * sd, strict=True)))

    axes = 0.02 * np.eye(len(theta))
    top, ahead, behind = height(0), *np.array([[height(s * a) for a in axes] for s in (1, -1)])
    both = np.array([[height(a + b) if a @ b == 0 else 0 for a in axes] for b in axes])
    second = both - ahead[:, None] - ahead + top
    np.fill_diagonal(second, ahead + behind - 2 * top)
    covariance = np.linalg.inv(-second / 0.02**2)
    assert fit.log_likelihood == pytest.approx(top, abs=within)
    assert np.abs(covariance @ (ahead - behind) / 0.04).max() < within
    assert_allclose(np.diag(covariance) ** 0.5, 1, atol=0.03)


@pytest.mark.parametrize("case", [c for c in USUAL_LINKS if c.family != "categorical"], ids=str)
@np.errstate(divide="ignore")
def test_small_groups_in_each_family(case):
    rng, data = np.random.default_rng(0), simulate(case, 150).assign(g=np.arange(150) // 3)
    effects = rng.normal(0, 1.0, 50)[data["g"]]
    data["y"] = distribution(case, case.truth, data, shift=effects).draw(150, rng)
    wide = data.loc[data.index.repeat(len(GRID))]

    def log_likelihood(t):
        shift = np.tile(GRID, 150) * t["sd(Intercept | g)"]
        heights = distribution(case, t, wide, shift=shift).log_density(wide)
        return summed(np.reshape(heights, (150, -1)), data["g"]).sum()

    model = tp.Regression(
        "y ~ x + (1 | g)",
        case.family,
        priors=case.extra if case.family == "student_t" else {},
        **case.options,
    )
    fit = tp.fit_ml(model, data)
    theta = estimates(fit)
    assert fit.log_likelihood == pytest.approx(log_likelihood(theta), abs=2e-3)
    for name in ("x", "sd(Intercept | g)"):
        step = (theta.index == name) * 0.05 * fit.summary()["sd"].fillna(0)
        assert abs(log_likelihood(theta + step) - log_likelihood(theta - step)) < 0.1 * 0.01


def binary(groups, sds, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=len(groups[0]))
    eta = 0.7 * x + sum(
        rng.normal(0, sd, g.max() + 1)[g] for g, sd in zip(groups, sds, strict=True)
    )
    return pd.DataFrame(
        {"y": 1 * (eta > rng.logistic(size=len(x))), "x": x, "a": groups[0], "b": groups[1]}
    )


def test_nested_groups():
    data = binary([np.arange(240) // 2, np.arange(240) // 8], [2, 1.5])

    def log_likelihood(t):
        eta = (t["Intercept"] + t["x"] * data["x"]).to_numpy()[:, None, None]
        eta = eta + t["sd(Intercept | b)"] * GRID[::5, None] + t["sd(Intercept | a)"] * GRID
        by_b = summed(logistic(data["y"], eta), data["a"]).reshape(30, 4, -1).sum(axis=1)
        return special.logsumexp(by_b + LOG_WEIGHTS[::5] + np.log(5), axis=1).sum()

    fit = tp.fit_ml(tp.Regression("y ~ x + (1 | a) + (1 | b)", "bernoulli"), data)
    assert_is_the_maximum(fit, log_likelihood)


def test_crossed_groups():
    """Pairs, and two raters: few enough to put both raters' effects on a grid."""
    data = binary([np.arange(200) // 2, np.arange(200) // 3 % 2], [2.5, 1], seed=1)

    def log_likelihood(t):
        means = np.linspace(-2.5, 2.5, 21)
        raters = np.stack(np.meshgrid(means, means), axis=0).reshape(2, -1)
        eta = (t["x"] * data["x"]).to_numpy()[:, None] + raters[data["b"]]
        eta = eta[..., None] + t["sd(Intercept | a)"] * GRID[::4]
        by_pair = logistic(data["y"], eta).reshape(100, 2, *eta.shape[1:]).sum(axis=1)
        heights = special.logsumexp(by_pair + LOG_WEIGHTS[::4] + np.log(4), axis=-1).sum(axis=0)
        return special.logsumexp(heights + stats.norm.logpdf(raters).sum(axis=0)) + 2 * np.log(0.25)

    priors = {"Intercept": 0, "sd(Intercept | b)": 1}
    fit = tp.fit_ml(tp.Regression("y ~ x + (1 | a) + (1 | b)", "bernoulli", priors=priors), data)
    table = fit.summary().loc[["x", "sd(Intercept | a)"]]
    best = optimize.minimize(
        lambda x: -log_likelihood(dict(zip(table.index, x, strict=True))),
        table["estimate"],
        tol=1e-3,
    )
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=0.02)
    assert (abs(table["estimate"] - best.x) < 0.02 * table["sd"]).all()


@pytest.mark.slow
def test_the_correction_leaves_a_boundary_that_only_laplace_has():
    data, formula = dataset("geepack/ohio"), "resp ~ smoke + (1 | id)"
    without, rough, fit = (
        tp.fit_ml(tp.Regression(own, "bernoulli", laplace=flag), data)
        for own, flag in [(formula, False), *((f"{formula} + (1 | age)", x) for x in (True, False))]
    )
    assert (codes(rough), codes(fit)) == ({"boundary"}, set())
    assert fit.log_likelihood > without.log_likelihood + 1


@pytest.mark.slow
def test_sparse_crossed_groups_leave_under_a_tenth_of_a_standard_error():
    """The true score is the posterior mean of that given the effects, found here by Metropolis."""
    rng = np.random.default_rng(0)
    data = binary([np.arange(900) // 5, rng.permutation(900) // 5], [1.5, 1.5])
    model = tp.Regression("y ~ 0 + x + (1 | a) + (1 | b)", "bernoulli", priors={"x": 0.7})
    fit, y = tp.fit_ml(model, data), data["y"].to_numpy()
    sds, groups = estimates(fit).to_numpy()[1:], [data["a"].to_numpy(), data["b"].to_numpy()]
    effects, eta, scores = np.zeros((2, 180)), 0.7 * data["x"].to_numpy(), []
    for _ in range(30_000):
        for b, g, sd in zip(effects, groups, sds, strict=True):
            step = rng.normal(0, 2.2, 180)
            gain = np.bincount(g, logistic(y, eta + step[g]) - logistic(y, eta))
            step *= gain - ((b + step) ** 2 - b**2) / (2 * sd**2) > -rng.exponential(size=180)
            b += step
            eta = eta + step[g]
        slopes = [(y - special.expit(eta)) @ b[g] for b, g in zip(effects, groups, strict=True)]
        scores.append(np.array([((effects / sds[:, None]) ** 2 - 1).sum(axis=1), slopes]) / sds)
    # Holding b fixed and holding b / sd fixed give the same mean, so their gap is a control.
    centred, gaps = np.array(scores[500:])[:, 0], np.diff(scores[500:], axis=1)[:, 0]
    means = [x.reshape(59, -1, 2).mean(axis=1) for x in (centred, gaps)]
    score = np.linalg.lstsq(np.column_stack([np.ones(59), means[1]]), means[0])[0][0]
    root, errors = fit._result.root[1:3], fit.summary()["sd"].to_numpy()[1:]
    assert (abs(root @ root.T @ score) < 0.1 * errors).all()
    rough = tp.fit_ml(tp.Regression(**model.__dict__ | {"laplace": True}), data)
    assert (abs(estimates(rough)[1:] - sds) > 0.5 * errors).all()


def test_effects_on_the_mean_and_on_the_spread():
    rng, g = np.random.default_rng(0), np.arange(200) // 5
    y = rng.normal(rng.normal(size=40)[g], np.exp(rng.normal(0, 0.5, 40))[g])

    def log_likelihood(t):  # given the spread, the mean's effect has a closed form
        sigma = np.exp(t["sigma~Intercept"] + t["sd(sigma~Intercept | g)"] * GRID)
        rows, total = (
            y.reshape(40, 5, 1) - t["Intercept"],
            sigma**2 + 5 * t["sd(Intercept | g)"] ** 2,
        )
        heights = -5 * rows.var(axis=1) / (2 * sigma**2) - 5 * rows.mean(axis=1) ** 2 / (2 * total)
        heights -= 4 * np.log(sigma) + np.log(total) / 2 + 2.5 * np.log(2 * np.pi)
        return summed(heights, np.arange(40)).sum()

    fit = tp.fit_ml(tp.Regression("y ~ (1 | g); sigma ~ (1 | g)"), {"y": y, "g": g})
    assert_is_the_maximum(fit, log_likelihood)


def test_classes_do_not_depend_on_which_comes_first():
    rng, g = np.random.default_rng(0), np.arange(400) // 8
    y = (rng.normal(size=(50, 3))[g] + rng.gumbel(size=(400, 3))).argmax(axis=1)
    model = tp.Regression("y ~ (1 | g)", "categorical")
    first, second = (tp.fit_ml(model, {"y": labels, "g": g}) for labels in (y, (y + 1) % 3))
    assert first.log_likelihood == pytest.approx(second.log_likelihood, abs=1e-3)
    shares = [fit.predict({"g": [0]}, groups="population").to_numpy()[0] for fit in (first, second)]
    assert_allclose(np.roll(shares[0], 1), shares[1], atol=1e-4)


# ordinal 2022.11's clmm with nAGQ=25, and glmmTMB 1.1.5, whose psi has the other sign.
@pytest.mark.parametrize(
    ("name", "model", "log_likelihood", "expected"),
    [
        (
            "ordinal/wine",
            tp.Regression("rating ~ temp + contact + (1 | judge)", "ordinal"),
            -81.53246,
            {"temp[T.warm]": 3.061891, "sd(Intercept | judge)": 1.134783},
        ),
        (
            "lme4/grouseticks",
            tp.Regression(
                "TICKS ~ cHEIGHT + (1 | BROOD); psi ~ cHEIGHT",
                "zero_inflated_poisson",
                laplace=True,
            ),
            -1011.56071,
            {"cHEIGHT": -0.02479156, "psi~cHEIGHT": -0.01046359},
        ),
    ],
)
def test_figures_from_r(name, model, log_likelihood, expected):
    fit = tp.fit_ml(model, dataset(name))
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-4)
    assert_allclose(estimates(fit)[list(expected)], list(expected.values()), rtol=1e-3)


def test_the_verdict_sets_an_approximation_aside():
    data = binary([np.arange(400) // 2] * 2, [2.5, 0])
    model = tp.Regression("y ~ x + (1 | a)", "bernoulli", laplace=True)
    fits = tp.fit(model, data, seed=1, draws=250)
    sd = fits.summary().loc["sd(Intercept | a)"]
    assert sd["bayes", "estimate"] - sd["ml", "estimate"] > sd["bayes", "sd"]
    assert fits.verdict().startswith("The three agree")
    assert "laplace=True" in fits.verdict()


@pytest.mark.parametrize("sampler", ["independence", "hmc"])
def test_samplers_of_nested_groups_are_exact(sampler):
    data = binary([np.arange(96) // 2, np.arange(96) // 8], [3, 2])
    priors = {"Intercept": normal(0, 1), "sd(Intercept | a)": 3, "sd(Intercept | b)": 2}
    fit = tp.fit_bayes(
        tp.Regression("y ~ (1 | a) + (1 | b)", "bernoulli", priors=priors),
        data,
        1,
        1000,
        4,
        sampler,
    )
    mu, outer = np.linspace(-4, 4, 33), GRID[::2]
    eta = (mu[:, None] + 2 * outer)[None, :, :, None] + 3 * GRID[::2]
    by_pair = (
        logistic(data["y"], eta + np.zeros((96, 1, 1, 1)))
        .reshape(48, 2, *eta.shape[1:])
        .sum(axis=1)
    )
    weights = LOG_WEIGHTS[::2] + np.log(2)
    by_b = (
        special.logsumexp(by_pair + weights, axis=-1).reshape(12, 4, 33, -1).sum(axis=1) + weights
    )
    heights = special.logsumexp(by_b, axis=-1).sum(axis=0) + stats.norm.logpdf(mu) + np.log(0.25)
    shares = special.softmax(heights)
    assert (fit.sampler, codes(fit) - {"wide_posterior"}) == (sampler, set())
    assert_posterior(fit, "Intercept", shares @ mu, np.sqrt(shares @ (mu - shares @ mu) ** 2))
    evidence = fit.evidence()
    assert evidence.log_evidence == pytest.approx(
        special.logsumexp(heights), abs=4 * evidence.error
    )
    first, second = (shares @ special.softmax(by_b, axis=-1) @ (2 * outer) ** k for k in (1, 2))
    effects = fit.group_effects().loc["b"]
    assert_allclose(effects["estimate"], first, atol=5 * np.sqrt(second - first**2).max() / 40)
    assert_allclose(effects["sd"], np.sqrt(second - first**2), rtol=0.1)
