"""Every two features of a regression work together, in every public call.

`AXES` lists the features, and `CELLS` is a covering array: any two values that can meet do so in
some cell. A cell's data are drawn from its own model, which SciPy writes a second time. A new
feature joins as one more value in `TERMS`, `PRIORS`, `SLOW_CHECKS` or the family cases.
"""

import html
import random
import re
import warnings
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytensor
import pytest
from family_cases import USUAL_LINKS, censor, distribution
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import interpolate, special, stats
from shared import FLAT, codes, estimates, normal

import triptych as tp
from triptych.models.families import FAMILIES

ROWS, GROUPS, DRAWS, CHAINS = 300, 15, 1000, 2
CASE_OF = {case.family: case for case in USUAL_LINKS}
SPLINE = "bs(z, knots=[0], degree=2, lower_bound=-2, upper_bound=2)"


# The features


def plain_columns(data):
    return {"x": data["x"], "z": data["z"]}


def factor_columns(data):
    second = 1.0 * (data["f"] == "b")
    return {"x": data["x"], "f[T.b]": second, "x:f[T.b]": data["x"] * second}


def spline_columns(data):
    basis = interpolate.BSpline.design_matrix(data["z"], [-2, -2, -2, 0, 2, 2, 2], 2).toarray()
    return {"x": data["x"]} | {f"{SPLINE}[{j}]": basis[:, j] for j in (1, 2, 3)}


@dataclass(frozen=True)
class Term:
    formula: str
    columns: object = plain_columns
    offset: object = lambda data: 0.0
    varying: dict = field(default_factory=dict)  # the sd of each effect that varies by g


TERMS = {
    "plain": Term("x + z"),
    "factor": Term("x * f", factor_columns),
    "spline": Term(f"x + {SPLINE}", spline_columns),
    "offset": Term("x + z + offset(log(t))", offset=lambda data: np.log(data["t"].to_numpy())),
    "intercepts": Term("x + z + (1 | g)", varying={"Intercept": 0.7}),
    "slopes": Term("x + z + (1 + x | g)", varying={"Intercept": 0.7, "x": 0.6}),
    "other": Term("x + z; {other} ~ z"),
}
PRIORS = {
    "default": lambda truth: {},
    "normal": lambda truth: {"coefficients": normal(0.1, 2)},
    "laplace": lambda truth: {"coefficients": tp.Prior("Laplace", mu=0, b=1.5)},
    "fixed": lambda truth: {name: truth[name] for name in ("x", "x[1]") if name in truth},
    "flat": lambda truth: {"coefficients": FLAT},
    "horseshoe": lambda truth: {"coefficients": tp.Prior("Horseshoe")},
}


class Cell(NamedTuple):
    family: str
    term: str
    prior: str
    weighted: bool
    censored: bool
    transformed: bool
    slow_check: str | None

    def __str__(self):
        words = (name if value is True else value for name, value in self._asdict().items())
        return "-".join(filter(None, words))


# What may be refused. Anything else that raises fails its cell.

DURATIONS = {"lognormal", "exponential", "weibull"}
GROUPED = DURATIONS | {"gaussian", "bernoulli", "binomial", "poisson", "negativebinomial", "gamma"}


def refusal(family, term="plain", censored=False, **_):
    """The words in which the model itself is refused, if it is."""
    if censored and family not in DURATIONS:
        return "`event` is for"
    if TERMS[term].varying and family not in GROUPED:
        return "takes no group terms"
    if term == "other" and not CASE_OF[family].others:
        return "none besides the mean"
    return "takes no offset" if (family, term) == ("categorical", "offset") else None


REFUSED_CALLS = {
    ("flat", "evidence"): (tp.ModelError, "improper"),
    ("flat", "prior_predictive"): (tp.ModelError, "improper"),
    ("flat", "regularisation_path"): (tp.ModelError, "proper prior"),
    ("horseshoe", "fit_map"): (tp.NoEstimateError, "no MAP"),
    ("horseshoe", "regularisation_path"): (tp.NoEstimateError, "no MAP"),
}


@contextmanager
def warning_of(*expected, perhaps=()):
    """The findings warned of are those expected, and nothing else warns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tp.TriptychWarning)
        warnings.simplefilter("always", RuntimeWarning)
        yield
    found = {re.match(r"\W*(\w+)", str(w.message))[1]: str(w.message) for w in caught}
    assert set(found) - set(perhaps) == set(expected) - set(perhaps), found


# A cell's model, its data and its fits


class Study:
    def __init__(self, cell, directory=None):
        self.cell, self.term, self.directory = cell, TERMS[cell.term], directory
        case = CASE_OF[cell.family]
        options = {key: value for key, value in case.options.items() if key != "event"}
        case = replace(case, options=options | ({"event": "seen"} if cell.censored else {}))
        if cell.term == "other" and case.others:
            case = case.with_formula("psi" if "psi" in case.others else case.others[0])
        self.case, self.discrete = case, case.grid.dtype.kind == "i"
        self.has_classes = cell.family in ("ordinal", "categorical")
        self.outcome, self.to_raw = "y", lambda y: y
        if cell.transformed and self.discrete:
            self.outcome, self.to_raw = "raw - 1", lambda y: y + 1
        elif cell.transformed:
            positive = case.grid[0] > 0
            self.outcome, self.to_raw = (
                ("sqrt(raw)", np.square) if positive else ("log(raw)", np.exp)
            )

    @cached_property
    def model(self):
        right = self.term.formula.format(other=self.case.modelled or "sigma")
        return tp.Regression(
            f"{self.outcome} ~ {right}",
            self.cell.family,
            priors=PRIORS[self.cell.prior](self.case.truth),
            weights="w" if self.cell.weighted else None,
            **self.case.options,
        )

    @cached_property
    def truth(self):
        suffixes = ["[1]", "[2]"] if self.cell.family == "categorical" else [""]
        names = [name + end for name in self.term.columns(self.predictors) for end in suffixes]
        truth = dict(zip(names, np.resize([0.3, -0.3, 0.4], len(names)), strict=True))
        truth |= {f"sd({name} | g)": sd for name, sd in self.term.varying.items()}
        truth |= {f"cor({a}, {b} | g)": 0.0 for a, b in combinations(self.term.varying, 2)}
        return truth | self.case.truth

    def stream(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.cell} {purpose}".encode()))

    @cached_property
    def predictors(self):
        rng = self.stream("predictors")
        return pd.DataFrame(
            {
                "x": rng.uniform(-1.2, 1.8, ROWS),
                "z": rng.uniform(-2, 2, ROWS),
                "f": rng.choice(["a", "b"], ROWS),
                "t": rng.uniform(0.5, 2, ROWS),
                "g": np.arange(ROWS) % GROUPS,
                "n": rng.integers(3, 10, ROWS),
                "w": rng.choice(3, ROWS, p=[0.1, 0.6, 0.3]) if self.cell.weighted else 1,
                "seen": 1,
            }
        )

    @cached_property
    def data(self):
        rng, data = self.stream("outcome"), self.predictors
        effects = {name: rng.normal(0, sd, GROUPS) for name, sd in self.term.varying.items()}
        data = data.assign(y=self.law(self.truth, data, effects).draw(ROWS, rng))
        data = censor(data, rng) if self.cell.censored else data
        return data.assign(raw=self.to_raw(data["y"]))

    @cached_property
    def rows(self):
        """Those that count."""
        return self.data[self.data["w"] > 0]

    def law(self, theta, data, effects):
        shift = self.term.offset(data)
        for name, values in effects.items():
            column = 1.0 if name == "Intercept" else data[name].to_numpy()
            shift = shift + np.asarray(values)[data["g"]] * column
        return distribution(self.case, theta, data, self.term.columns(data), shift)

    def log_densities(self, theta, effects):
        return self.law(theta, self.rows, effects).log_density(self.rows)

    def covariance(self, theta):
        sds = np.array([theta[f"sd({name} | g)"] for name in self.term.varying])
        rho = np.nan_to_num(theta.get("cor(Intercept, x | g)", 0.0))
        return np.outer(sds, sds) * np.where(np.eye(len(sds)), 1, rho)

    def effects_of(self, fit):
        if not self.term.varying:
            return {}
        table = fit.group_effects()["estimate"]["g"].unstack("term")
        return {name: table[name].loc[range(GROUPS)].to_numpy() for name in self.term.varying}

    def unpack(self, values):
        """Arrays named as in `idata`, as parameters named as in `summary`, and group effects."""
        theta = {name: value for name, value in values.items() if name != "cutpoints"}
        if "cutpoints" in values:
            theta |= zip(self.case.extra, values["cutpoints"], strict=True)
        return theta, dict(zip(self.term.varying, values.get("effects(g)", ()), strict=True))

    @property
    def sampled(self):
        """A horseshoe is compiled for each fit, so only the cells in `HORSESHOES` sample one."""
        return self.cell.prior != "horseshoe" or self.cell in HORSESHOES

    @cached_property
    def fits(self):
        return tp.fit(self.model, self.data, seed=1, draws=DRAWS, chains=CHAINS)

    @cached_property
    def ml(self):
        return self.fits.ml if self.sampled else tp.fit_ml(self.model, self.data)

    @property
    def points(self):
        return [self.ml] if self.cell.prior == "horseshoe" else [self.ml, self.fits.map]

    @property
    def whole(self):
        return self.fits if self.sampled else self.ml

    def refuses(self, call, *arguments):
        """Whether the cell may refuse `call`, in which case it has to."""
        if stated := REFUSED_CALLS.get((self.cell.prior, call.__name__)):
            with pytest.raises(stated[0], match=stated[1]):
                call(*arguments)
        return bool(stated)


FIT = {"ml": tp.fit_ml, "map": tp.fit_map}


def assert_same_estimates(first, second):
    assert_frame_equal(first.summary(), second.summary(), rtol=1e-3, atol=1e-4)
    assert first.log_likelihood == pytest.approx(second.log_likelihood, abs=1e-3)


# The checks of every cell


def check_fit(s):
    with warning_of(*(expected := ["no_estimate"] * (s.cell in HORSESHOES))):
        assert codes(s.whole) == set(expected)
    assert s.ml.observations == s.data["w"].sum()
    if s.sampled:
        assert set(s.fits.missing) == ({"map"} if s.cell.prior == "horseshoe" else set())
    s.refuses(tp.fit_map, s.model, s.data)
    text = repr(s.whole)
    for fit in [*s.points, *([s.fits.bayes] if s.sampled else [])]:
        table = fit.summary()
        assert set(table.index) == set(s.truth)
        assert all(name[:20] in text for name in table.index)
        assert table["estimate"].between(table["lower"], table["upper"]).all()
    # Wilks: a weight repeats a row without adding information, and so scales the statistic.
    excess = 2 * (s.ml.log_likelihood - s.ml.log_likelihood_at(s.truth))
    assert 0 < excess < s.data["w"].max() * stats.chi2.isf(1e-5, len(s.truth))


def check_likelihood(s):
    for fit in s.points:
        assert fit.log_likelihood_at(estimates(fit)) == pytest.approx(fit.log_likelihood)
        assert fit.log_likelihood <= s.ml.log_likelihood + 1e-6
        if not s.term.varying:
            expected = s.log_densities(estimates(fit), {})
            assert_allclose(fit.log_predictive(), expected, rtol=1e-7, atol=1e-9)
            assert fit.log_predictive() @ s.rows["w"] == pytest.approx(fit.log_likelihood)
    if s.term.varying:
        assert s.ml.log_likelihood_at(s.truth) == pytest.approx(laplace(s, s.truth), abs=1e-3)


def laplace(s, theta):
    """The marginal log likelihood, by Newton's method on differences of SciPy's densities."""
    k, h = len(s.term.varying), 1e-3
    prior, steps = stats.multivariate_normal(cov=s.covariance(theta)), h * np.eye(k)

    def height(b):
        rows = s.log_densities(theta, dict(zip(s.term.varying, b.T, strict=True)))
        return np.bincount(s.rows["g"], rows * s.rows["w"]) + prior.logpdf(b)

    def slope(f, b):
        return np.stack([f(b + step) - f(b - step) for step in steps], axis=-1) / (2 * h)

    b = np.column_stack([*s.effects_of(s.ml).values()])
    for _ in range(6):
        bend = -slope(lambda b: slope(height, b), b)
        b = b + np.linalg.solve(bend, slope(height, b)[..., None])[..., 0]
    return (height(b) - np.linalg.slogdet(bend / (2 * np.pi))[1] / 2).sum()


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


def check_effects(s):
    fit, h = s.points[-1], 1e-4
    up, down = (
        s.law(estimates(fit), s.rows.assign(x=s.rows["x"] + step), s.effects_of(fit)).mean()
        for step in (h, -h)
    )
    expected = np.average((up - down) / (2 * h), axis=0, weights=s.rows["w"])
    assert_allclose(fit.effects("x")["estimate"], expected, rtol=1e-4, atol=1e-7)
    if s.term.varying:
        assert len(fit.group_effects()) == GROUPS * len(s.term.varying)
    else:
        with pytest.raises(tp.ModelError, match="no group effects"):
            fit.group_effects()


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
    if s.term.varying:
        covariance, effects = s.covariance(values), values["effects(g)"]
        below -= np.sum(effects * np.linalg.solve(covariance, effects)) / 2
        if centre := priors["sd(Intercept | g)"].centre:
            move = np.array([[1, centre["x"]], [0, 1]])
            (a, b), (_, c) = move @ covariance @ move.T
            centred |= {"sd(Intercept | g)": a**0.5, "cor(Intercept, x | g)": b / (a * c) ** 0.5}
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
    check_effects,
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
    heights = problem.log_likelihood(theta) + problem.prior.log_density(theta)
    if s.cell.term == "slopes":  # the prior is of the covariance about the slope's mean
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
    assert 0 < own["p_loo"] < 2 * (len(s.truth) + GROUPS * len(s.term.varying))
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


# The grid

AXES = {
    "family": [*CASE_OF],
    "term": [*TERMS],
    "prior": [*PRIORS],
    "weighted": [False, True],
    "censored": [False, True],
    "transformed": [False, True],
    "slow_check": [*SLOW_CHECKS],
}
HORSESHOES = [
    Cell("poisson", "intercepts", "horseshoe", True, False, False, None),
    Cell("weibull", "other", "horseshoe", False, True, True, None),
]
POSSIBLE = [
    cell
    for cell in map(Cell._make, product(*AXES.values()))
    if not refusal(**cell._asdict()) and (cell.prior == "horseshoe") == (cell.slow_check is None)
]


def pairs_of(cell):
    return frozenset(combinations(enumerate(cell), 2))


def covering(candidates, chosen):
    """Add, for one missing pair at a time, the cell with it that holds the most missing pairs."""
    holders, chosen = {}, list(chosen)
    for cell in random.Random(0).sample(candidates, len(candidates)):
        for pair in (pairs := pairs_of(cell)):
            holders.setdefault(pair, []).append((cell, pairs))
    missing = set(holders).difference(*map(pairs_of, chosen))
    for pair in sorted(holders, key=lambda pair: (len(holders[pair]), str(pair))):
        if pair in missing:
            cell, pairs = max(holders[pair], key=lambda holder: len(holder[1] & missing))
            chosen.append(cell)
            missing -= pairs
    return chosen


CELLS = covering(POSSIBLE, HORSESHOES)
CHEAP = [c for c in CELLS if c.term != "slopes" or c.family == "gaussian"]  # others may need NUTS
QUICK = [  # the last cell of each term, and of each slow check
    *{cell.term: cell for cell in CHEAP}.values(),
    *{cell.slow_check: cell for cell in CHEAP}.values(),
]
REPORTED = [*{c.term: c for c in CELLS if c.slow_check == "pictures"}.values(), HORSESHOES[1]]


def test_every_possible_pair_is_in_some_cell():
    assert set(CASE_OF) == set(FAMILIES)
    assert set().union(*map(pairs_of, CELLS)) == set().union(*map(pairs_of, POSSIBLE))


def test_impossible_pairs_are_refused_with_the_reason():
    for family, term, censored in product(CASE_OF, TERMS, [False, True]):
        study = Study(Cell(family, term, "default", False, censored, False, None))
        if reason := refusal(family, term, censored):
            with pytest.raises(tp.ModelError, match=reason):
                _ = study.model
        else:
            assert study.model.family == family


@pytest.mark.parametrize(
    "cell",
    [pytest.param(cell, marks=[pytest.mark.slow] * (cell not in QUICK)) for cell in CELLS],
    ids=str,
)
def test_cell(cell, tmp_path, subtests):
    study, checks = Study(cell, tmp_path), CHECKS + SLOW_CHECKS[cell.slow_check]
    checks += [check_evidence, check_comparison] * (cell in HORSESHOES)
    checks += [check_report] * (cell in REPORTED)
    for check in checks:
        with subtests.test(check.__name__), warning_of():
            check(study)
