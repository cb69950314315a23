"""The invariants that every cell of the test of pairs must hold, one for each public call."""

import html
import re
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytensor
import pytest
from numpy.testing import assert_allclose
from pair_cells import (
    CHAINS,
    DRAWS,
    FIT,
    GROUPS,
    HORSESHOES,
    assert_same_estimates,
    warning_of,
)
from pandas.testing import assert_frame_equal
from scipy import special, stats
from shared import estimates

import triptych as tp
from triptych.inference.likelihood import log_likelihood_at
from triptych.runtime import numerics

# The checks of every cell


def check_fit(s):
    expected = ["no_estimate"] * (s.cell in HORSESHOES)
    with warning_of(*expected, perhaps=["wide_posterior"]):
        # So few groups say little of a correlation, which rightly is on the edge of that finding.
        vague = re.compile(r"informed '?cor\([^)]*\)'?:")
        assert {f.code for f in s.whole.diagnostics if not vague.search(f.message)} == set(expected)
    assert s.ml.observations == s.data["w"].sum()
    if s.sampled:
        assert set(s.fits.missing) == ({"map"} if s.cell.prior == "horseshoe" else set())
    s.refuses(tp.fit_map, s.model, s.data)
    text = repr(s.whole)
    for fit in [*s.points, *([s.fits.bayes] if s.sampled else [])]:
        table = fit.summary()
        assert set(table.index) == set(s.truth)
        assert all(name[:20] in text for name in table.index)
        exact_zeros = (table["estimate"] == 0) & (s.cell.prior == "laplace")  # they have no sd
        assert (table["estimate"].between(table["lower"], table["upper"]) | exact_zeros).all()
    # Wilks: a weight repeats a row without adding information, and so scales the statistic.
    excess = 2 * (s.ml.log_likelihood - s.ml.log_likelihood_at(s.truth))
    assert 0 < excess < s.data["w"].max() * stats.chi2.isf(1e-5, len(s.truth))


def check_likelihood(s):
    for fit in s.points:
        assert fit.log_likelihood_at(estimates(fit)) == pytest.approx(fit.log_likelihood)
        assert fit.log_likelihood <= s.ml.log_likelihood + 1e-6
        if not s.varying:
            expected = s.log_densities(estimates(fit), {})
            assert_allclose(fit.log_predictive(), expected, rtol=1e-7, atol=1e-9)
            assert fit.log_predictive() @ s.rows["w"] == pytest.approx(fit.log_likelihood)
    if s.varying:
        rough, exact = marginal_likelihoods(s, s.truth)
        assert s.ml.log_likelihood_at(s.truth) == pytest.approx(exact, abs=1e-2)
        with numerics():
            ours = log_likelihood_at(replace(s.model, laplace=True).bind(s.data), s.truth)
        assert ours == pytest.approx(rough, abs=1e-3)


@np.errstate(all="ignore")
def marginal_likelihoods(s, theta):
    """Laplace's, by Newton's method on differences of SciPy's densities; and by quadrature."""
    k, h = len(s.varying), 1e-3
    prior, steps = stats.multivariate_normal(cov=s.covariance(theta)), h * np.eye(k)

    def height(b):
        rows = s.log_densities(theta, dict(zip(s.varying, b.T, strict=True)))
        return np.bincount(s.rows["g"], rows * s.rows["w"]) + prior.logpdf(b)

    def slope(f, b):
        return np.stack([f(b + step) - f(b - step) for step in steps], axis=-1) / (2 * h)

    b = np.column_stack([*s.effects_of(s.ml).values()])
    for _ in range(6):
        bend = -slope(lambda b: slope(height, b), b)
        b = b + np.linalg.solve(bend, slope(height, b)[..., None])[..., 0]
    roots, volume = np.linalg.cholesky(np.linalg.inv(bend)), np.linalg.slogdet(bend)[1] / -2
    nodes = np.transpose(special.roots_hermitenorm({1: 21, 2: 9, 4: 4}[k]))
    heights = [
        height(b + roots @ z) + z @ z / 2 + np.log(weights).sum()
        for z, weights in map(np.transpose, product(nodes, repeat=k))
    ]
    rough = height(b) + k * np.log(2 * np.pi) / 2
    return (rough + volume).sum(), (special.logsumexp(heights, axis=0) + volume).sum()


def check_prediction(s):
    new, fit = s.rows.head(6), s.points[-1]
    predicted, law = fit.predict(new), s.law(estimates(fit), new, s.effects_of(fit))
    assert predicted.index.equals(new.index)
    assert_allclose(predicted if s.has_classes else predicted["mean"], law.mean(), rtol=1e-6)
    if not s.has_classes:
        assert_allclose(predicted[["lower", "upper"]].T, [law.ppf(0.025), law.ppf(0.975)], 1e-5)
    draws = fit.simulate(new, draws=4000, seed=1).to_numpy(float)
    middle = np.median(draws, axis=1)
    chance = law.law.below[range(6), middle.astype(int)] if s.has_classes else law.cdf(middle)
    assert_allclose((draws <= middle[:, None]).mean(axis=1), chance, atol=5 * 0.5 / 4000**0.5)


def check_population(s):
    fit, new = s.points[-1], s.rows.head(3)
    theta, k = estimates(fit), len(s.varying)
    if not k or s.has_no_population_mean:
        return
    typical = fit.predict(new, groups="typical")
    assert_allclose(typical if s.has_classes else typical["mean"], s.law(theta, new, {}).mean())
    z = special.ndtri(stats.qmc.Sobol(k, rng=0).random(2**14))
    values, vectors = np.linalg.eigh(s.covariance(theta))
    effects = dict(zip(s.varying, vectors * np.sqrt(np.abs(values)) @ z.T, strict=True))
    wide = new.loc[new.index.repeat(len(z))].assign(g=np.tile(np.arange(len(z)), 3))
    means = np.reshape(s.law(theta, wide, effects).mean(), (3, len(z), -1)).mean(axis=1)
    population = fit.predict(new.drop(columns="g"))
    assert_allclose(population if s.has_classes else population[["mean"]], means, 5e-3, 1e-3)


def check_effects(s):
    fit, h = s.points[-1], 1e-4
    up, down = (
        s.law(estimates(fit), s.rows.assign(x=s.rows["x"] + step), s.effects_of(fit)).mean()
        for step in (h, -h)
    )
    expected = np.average((up - down) / (2 * h), axis=0, weights=s.rows["w"])
    assert_allclose(fit.effects("x", groups="fitted")["estimate"], expected, rtol=1e-4, atol=1e-7)
    if s.varying:
        assert len(fit.group_effects()) == GROUPS * len(s.varying)
    else:
        with pytest.raises(tp.ModelError, match="no group effects"):
            fit.group_effects()


def check_questions(s):
    fit, rows = s.points[-1], s.rows
    theta, effects = estimates(fit), s.effects_of(fit)
    low, high = (
        np.average(s.law(theta, rows.assign(x=x), effects).mean(), axis=0, weights=rows["w"])
        for x in (0, 1)
    )
    assert_allclose(fit.means(at={"x": 0}, groups="fitted")["estimate"], low, 1e-6)
    ratios = fit.effects("x", between=(0, 1), scale="ratio", groups="fitted")
    assert_allclose(ratios["estimate"], high / low, 1e-6)
    assert_allclose(np.diag(fit.covariance()), fit.summary()["sd"] ** 2, 1e-6)
    assert stats.kstest(fit.residuals(), "norm").pvalue > 1e-4
    assert np.isfinite(s.whole.simulate(rows.head(3), 50, seed=1, of="mean")).all(axis=None)


def check_robust_errors(s):
    """The model is right, so they are about the usual ones."""
    model = replace(s.model, cluster="g" if s.varying else None, robust=True)
    with warning_of(perhaps=("few_clusters", *(f.code for f in s.ml.diagnostics))):
        table, usual = tp.fit_ml(model, s.data).summary(), s.ml.summary()
    assert_allclose(table["estimate"], usual["estimate"], 1e-4, 1e-5)
    slopes = usual.index.str.match("x|z") & (usual["sd"] > 0)
    assert_allclose(np.log(table["sd"] / usual["sd"])[slopes], 0, atol=0.9 if s.varying else 0.3)


def check_weights(s):
    repeated = s.data.loc[s.data.index.repeat(s.data["w"])]
    for fit in s.points if s.cell.weighted else ():
        assert_same_estimates(fit, FIT[fit.method](replace(s.model, weights=None), repeated))


SCIPY = {
    "Normal": lambda x, mu, sigma: stats.norm.logpdf(x, mu, sigma),
    "Laplace": lambda x, mu, b: stats.laplace.logpdf(x, mu, b),
    "Exponential": lambda x, lam: stats.expon.logpdf(x, scale=1 / lam),
    "Gamma": lambda x, alpha, beta: stats.gamma.logpdf(x, alpha, scale=1 / beta),
    "LogNormal": lambda x, mu, sigma: stats.lognorm.logpdf(x, sigma, scale=np.exp(mu)),
    "Beta": lambda x, alpha, beta: stats.beta.logpdf(x, alpha, beta),
    "LKJCorr": lambda x, eta: stats.beta.logpdf(x, eta, eta, -1, 2),
    "Flat": lambda x: 0.0,
}


def printed_prior(s, values):
    """The log density of `fit.priors`; and of the standardised variables under them."""
    priors, top, below = s.ml.priors, 0.0, 0.0
    centred = dict(values)
    if s.varying:
        covariance, effects = s.covariance(values), values["effects(g)"]
        below -= np.sum(effects * np.linalg.solve(covariance, effects)) / 2
        centres = [priors[f"sd({name} | g)"].centre for name in s.varying]
        move = np.eye(len(centres)) + [[own.get(name, 0) for name in s.varying] for own in centres]
        moved = pd.DataFrame(move @ covariance @ move.T, [*s.varying], [*s.varying])
        centred |= {f"sd({a} | g)": moved.at[a, a] ** 0.5 for a in s.varying}
        # LKJ's density is of the correlations, and PyMC's variables are the partial ones.
        factor = np.linalg.cholesky(moved / np.sqrt(np.outer(np.diag(moved), np.diag(moved))))
        for (i, a), (j, b) in combinations(enumerate(s.varying), 2):
            partial = centred[f"cor({a}, {b} | g)"] = factor[j, i] / np.linalg.norm(factor[j, i:])
            below += (len(factor) - 2 - i) / 2 * np.log(1 - partial**2)
    shrunk = [name for name, p in priors.items() if getattr(p, "name", "") == "Horseshoe"]
    for name, prior in priors.items():
        if isinstance(prior, tp.Prior) and name not in shrunk:
            shift = sum(w * values[other] for other, w in prior.centre.items()) * ("|" not in name)
            top += np.sum(SCIPY[prior.name](centred[name] + shift, **prior.arguments))
    if shrunk:
        given = priors[shrunk[0]].arguments
        tau, slab, local = (values[f"horseshoe_{x}"] for x in ("tau", "slab_variance", "local"))
        half = given["slab_df"] / 2
        top += stats.halfcauchy.logpdf(tau, scale=given["tau"])
        top += stats.invgamma.logpdf(slab, half, scale=half * given["slab_scale"] ** 2)
        variance = slab * (tau * local) ** 2 / (slab + (tau * local) ** 2)
        below -= np.sum(np.square([values[name] for name in shrunk]) / variance) / 2
        below += stats.halfcauchy.logpdf(local).sum()
    return top, below


def check_pymc_model(s):
    """At random points: PyMC's likelihood and prior are SciPy's, and that prior is ours."""
    model, rng, problem = s.ml.pymc_model, s.stream("points"), s.ml._problem
    fixed = {name: x for name, x in s.ml.priors.items() if isinstance(x, float)}
    names = [name for name in s.ml.idata.posterior.data_vars if name not in fixed]
    outputs = model.logp(model.observed_RVs + model.free_RVs, jacobian=False, sum=False)
    named = model.replace_rvs_by_values([model[name] for name in names])
    evaluate = pytensor.function(model.value_vars, outputs + named, mode="FAST_COMPILE")
    dims = [model.named_vars_to_dims.get(rv.name, ()) for rv in model.free_RVs]
    gaps = []
    for _ in range(3):
        found = evaluate(*(rng.normal(0, 0.3, [len(model.coords[d]) for d in own]) for own in dims))
        values = fixed | dict(zip(names, found[len(outputs) :], strict=True))
        assert_allclose(found[0], s.rows["w"] * s.log_densities(*s.unpack(values)), 1e-7, 1e-9)
        top, below = printed_prior(s, values)
        theta = np.concatenate([np.ravel(values[block.name]) for block in problem.layout.blocks])
        theirs = sum(part.sum() for part in found[1 : len(outputs)])
        gaps.append([theirs - top - below, problem.prior.log_density(theta[None])[0] - top])
    assert_allclose(np.ptp(gaps, axis=0), 0, atol=1e-7)  # an ordering or a scaling adds a constant


def check_prior_predictive(s):
    if s.refuses(tp.prior_predictive, s.model, s.data):
        return
    draws = tp.prior_predictive(s.model, s.data, draws=200, seed=1)
    assert draws.index.equals(s.rows.index)
    values, observed = draws.to_numpy(float), s.rows["y"].median()
    assert not np.isnan(values).any()
    assert min((values <= observed).mean(), (values >= observed).mean()) > 0.05


def check_regularisation_path(s):
    if s.refuses(tp.regularisation_path, s.model, s.data, [1]):
        return
    own = {"normal": 2, "laplace": 1.5}.get(s.cell.prior, 1)
    path = tp.regularisation_path(s.model, s.data, [own, np.inf])
    assert_allclose(path, [estimates(s.fits.map), estimates(s.ml)], rtol=1e-3, atol=1e-4)


def check_posterior(s):
    """`idata` holds the draws that the summary and the predictions come from."""
    if not s.sampled:
        return
    bayes, new = s.fits.bayes, s.rows.head(3)
    idata, table = bayes.idata, bayes.summary()
    arrays = {name: x.to_numpy() for name, x in idata.posterior.data_vars.items()}
    means, _ = s.unpack({name: x.mean(axis=(0, 1)) for name, x in arrays.items()})
    assert_allclose([means[name] for name in table.index], table["estimate"], atol=1e-12)
    pointwise = idata.log_likelihood.to_dataset().to_dataarray().to_numpy()[0]
    last = s.log_densities(*s.unpack({name: x[-1, -1] for name, x in arrays.items()}))
    assert_allclose(pointwise[-1, -1], np.repeat(last, s.rows["w"]), rtol=1e-7, atol=1e-9)
    first = pointwise[..., new["w"].cumsum() - 1].reshape(-1, len(new))
    assert_allclose(bayes.log_predictive(new), special.logsumexp(first, 0, 1 / len(first)), 1e-6)
    reach = 5 * np.sqrt(s.data["w"].max()) * table["sd"] + 1e-12
    assert (abs(table["estimate"] - pd.Series(s.truth)[table.index]) < reach).all()
    if s.has_no_population_mean:  # a group's own is then too heavy-tailed to average
        return
    predicted = bayes.predict(new)
    if s.has_classes:
        chosen = predicted.to_numpy()[range(3), new["y"].astype(int)]
        assert_allclose(np.log(chosen), bayes.log_predictive(new))
    else:
        draws = bayes.simulate(new, draws=4000, seed=1)
        assert (abs(draws.mean(axis=1) - predicted["mean"]) < 5 * draws.sem(axis=1)).all()


CHECKS = [
    check_fit,
    check_likelihood,
    check_prediction,
    check_population,
    check_effects,
    check_questions,
    check_robust_errors,
    check_weights,
    check_pymc_model,
    check_prior_predictive,
    check_regularisation_path,
    check_posterior,
]


# The slow checks, which are an axis of their own


def check_update(s):
    first = tp.fit_ml(s.model, s.data.iloc[:-30])
    assert_same_estimates(first.update(s.data.iloc[-30:]), s.ml)


def check_saving(s):
    s.whole.save(s.directory / "fit")
    loaded, new = tp.load(s.directory / "fit"), s.rows.head(2)
    assert (loaded.model, loaded.priors) == (s.model, s.whole.priors)
    assert_frame_equal(loaded.summary(), s.whole.summary())
    assert_allclose(loaded.log_predictive(new), s.whole.log_predictive(new))


def check_evidence(s):
    if not s.refuses(s.fits.evidence):
        bridge = s.fits.evidence()
        assert bridge.error < 0.2
        assert bridge.log_evidence < s.ml.log_likelihood
        if s.cell.prior != "horseshoe":
            assert bridge.log_evidence == pytest.approx(importance_evidence(s), abs=0.3)
    with warning_of(perhaps=["prior_conflict", "prior_driven"]):
        table = s.fits.sensitivity()
    assert (table[["prior", "likelihood"]] >= 0).all(axis=None)
    slopes = table[table.index.str.match(r"[xz]\b")]
    assert len(slopes)
    if s.cell.prior != "horseshoe":  # the others are weak beside so many rows
        assert (slopes["prior"] < 0.05).all()


@numerics()
def importance_evidence(s):
    """From a Student-t law like the posterior, and the densities that other checks vouch for."""
    problem, rng = s.ml._problem, s.stream("evidence")
    layout, draws = problem.layout, s.fits.bayes._result.flat
    free = layout.shown & ~layout.fixed
    law = stats.multivariate_t(draws[:, free].mean(axis=0), np.cov(draws[:, free].T), df=6)
    theta = np.tile(draws[0], (3000, 1))
    theta[:, free] = law.rvs(len(theta), rng)
    inside = ((layout.lower <= theta) & (theta <= layout.upper)).all(axis=1)
    if s.cell.family == "ordinal":
        inside &= (np.diff(theta[:, layout.spans["cutpoints"]]) > 0).all(axis=1)
    theta = theta[inside]
    heights = problem.rough_log_likelihood(theta) + problem.prior.log_density(theta)
    if len(s.varying) > 1:  # the prior is of the covariance about the slope's mean
        heights += log_jacobian(problem.structure.working, theta, np.flatnonzero(free))
    return special.logsumexp(heights - law.logpdf(theta[:, free])) - np.log(len(inside))


def log_jacobian(function, theta, places):
    steps = 1e-7 * np.eye(theta.shape[1])[places]
    slopes = [(function(theta + step) - function(theta))[:, places] / 1e-7 for step in steps]
    return np.linalg.slogdet(np.stack(slopes, axis=1))[1]


def check_comparison(s):
    null = replace(s.model, formula=f"{s.outcome} ~ 1", priors={})
    with warning_of(perhaps=["overdispersion"]):  # it lacks terms that matter
        fits = {"own": s.fits, "null": tp.fit(null, s.data, seed=1, draws=DRAWS, chains=CHAINS)}
    expected = ["default_priors", *["no_evidence"] * (s.cell.prior == "flat")]
    with warning_of(*expected):
        table = tp.compare(fits)
    own = table.loc["own"]
    assert own["log_likelihood"] - table.at["null", "log_likelihood"] == pytest.approx(
        s.ml.log_likelihood - fits["null"].ml.log_likelihood
    )
    assert own["parameters"] == len(s.truth) - (s.cell.prior == "fixed")
    assert own["elpd_loo"] > table.at["null", "elpd_loo"]
    assert 0 < own["p_loo"] < 2 * (len(s.truth) + GROUPS * len(s.varying))
    assert np.isnan(own["log_evidence"]) == (s.cell.prior == "flat")
    both, new = tp.average(fits), s.rows.head(4)
    assert both.weights["own"] == pytest.approx(own["stacking_weight"], abs=1e-4)
    mixed = sum(both.weights[k] * np.exp(fit.bayes.log_predictive(new)) for k, fit in fits.items())
    assert_allclose(np.exp(both.log_predictive(new)), mixed)


class LastRows:
    """A splitter with one split."""

    def split(self, X, y=None, groups=None):
        yield np.arange(len(X) - 20), np.arange(len(X) - 20, len(X))


def check_cross_validation(s):
    scores = tp.cross_validate(s.model, s.rows, folds=LastRows(), seed=1)
    train, test = s.rows.iloc[:-20], s.rows.iloc[-20:]
    assert (scores["scored"] == test["w"].sum()).all()
    for method, fit in FIT.items():
        expected = fit(s.model, train).log_predictive(test) @ test["w"]
        assert scores.at[method, "elpd"] == pytest.approx(expected, abs=1e-3)
    assert scores.at["bayes", "elpd"] == pytest.approx(expected, abs=0.1 * test["w"].sum())


def check_refitting(s):
    """A fit by `fit_each`, updated with the other rows, is the fit of them all."""
    first = s.data.iloc[:-30].assign(site="a")
    table, fits = tp.fit_each(s.model, first, "site", seed=1, draws=DRAWS, chains=CHAINS)
    assert_allclose(table.query("method == 'map'")["estimate"], estimates(fits["a"].map))
    updated, ours = fits["a"].update(s.data.iloc[-30:]), s.fits.bayes.summary()
    for fit in s.points:
        assert_same_estimates(updated[fit.method], fit)
    theirs = updated.bayes.summary()
    error = np.hypot(ours["mcse"], theirs["mcse"]).fillna(0)
    assert (abs(theirs["estimate"] - ours["estimate"]) <= 5 * error).all()


def check_pictures(s):
    name = "x[2]" if s.cell.family == "categorical" else [*s.term.columns(s.rows)][-1]
    fits = s.fits
    for figure in (fits.plot([name]), fits.plot_predictions("x"), fits.plot_check()):
        drawn = [line.get_ydata() for axes in figure.axes for line in axes.lines]
        assert any(np.isfinite(np.asarray(y, float)).any() for y in drawn)
    paths = [line.get_ydata() for axes in fits.plot_trace([name]).axes for line in axes.lines]
    assert any(np.isin(y, fits.idata.posterior[name]).all() for y in paths if len(y) > 100)


def check_report(s):
    s.fits.report(s.directory / "report.html")
    page = html.unescape((s.directory / "report.html").read_text(encoding="utf-8"))
    assert all(name in page for name in s.truth)
    assert s.fits.verdict() in page
    assert page.count("<img") + page.count("<svg") >= 3


SLOW_CHECKS = {
    "evidence": [check_evidence, check_saving],
    "comparison": [check_comparison],
    "validation": [check_cross_validation],
    "refitting": [check_refitting],
    "pictures": [check_pictures],
    None: [check_update, check_saving],  # for a horseshoe, as they need no new posterior
}
