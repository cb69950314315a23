"""Each library's whole call, at its own defaults. Imports are local, so that none pays for another.

A Bayesian contender returns a `Run`.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Run(NamedTuple):
    smallest_ess: Callable[[], float]
    """Of the bulk, found after the clock has stopped."""
    sampling: float = np.nan
    """The seconds that were not spent on building and compiling."""
    converged: bool = True


def triptych_model(case):
    import triptych as tp

    if hasattr(case, "build"):
        return tp.Custom(case.build)
    priors = {"coefficients": tp.Prior("Horseshoe")} if case.horseshoe else {}
    return tp.Regression(case.formula, case.family, priors=priors, **case.options)


def triptych(case, data, seed):
    import triptych as tp

    fit = tp.fit_bayes(triptych_model(case), data, seed=seed)
    faults = {"not_converged", "low_ess", "divergences"} & {f.code for f in fit.diagnostics}
    return Run(lambda: fit.summary()["ess_bulk"].min(), converged=not faults)


def triptych_ml(case, data, **options):
    import triptych as tp

    model = tp.Regression(case.formula, case.family, **case.options, **options)
    return tp.fit_ml(model, data).summary()


def triptych_laplace(case, data):
    return triptych_ml(case, data, laplace=True)


def glmm(case, data):
    import glmm

    if case.family == "gaussian":
        return glmm.fit(data, case.formula, "gaussian", reml=False)
    return glmm.fit(data, case.formula, case.family.replace("bernoulli", "binomial"))


def _smallest_ess(idata):
    import arviz as az

    names = [
        name for name, x in idata.posterior.items() if "|" not in name or name.endswith("sigma")
    ]
    return min(float(x.min()) for x in az.ess(idata, var_names=names).data_vars.values())


def _nutpie(model, seed, adaptation, **compiling):
    import nutpie

    compiled, start = nutpie.compile_pymc_model(model, **compiling), time.perf_counter()
    idata = nutpie.sample(compiled, chains=4, seed=seed, adaptation=adaptation, progress_bar=False)
    return Run(lambda: _smallest_ess(idata), time.perf_counter() - start)


def _bambi_model(case, data):
    import bambi as bmb

    formula, family = (
        case.formula,
        {"student_t": "t", "ordinal": "cumulative"}.get(case.family, case.family),
    )
    if "event" in case.options:
        data = data.assign(censoring=np.where(data[case.options["event"]], "none", "right"))
        formula = formula.replace("y", "censored(y, censoring)", 1)
    if "trials" in case.options:
        formula = formula.replace("y", f"p(y, {case.options['trials']})", 1)
    formula = bmb.Formula(*formula.replace("; nu ~", "; kappa ~").split("; "))
    return bmb.Model(formula, data, family=family, link="log" if family == "gamma" else None)


def bambi(case, data, seed):
    """nutpie on Bambi's model.

    Only group terms start jittered: a move of ±1 in the slope of a column in the thousands strands
    a chain, for an ESS near 1. Values for each row are not kept: an ordinal model's would fail.
    """
    model = _bambi_model(case, data)
    model.build()
    built = model.backend.model
    kept = [rv.name for rv in built.free_RVs]
    jittered = {rv for rv in built.free_RVs if "|" in rv.name}
    return _nutpie(built, seed, "diag", jitter_rvs=jittered, var_names=kept)


def _design(terms, data):
    """Standardised, and without the intercept."""
    import formulaic

    x = formulaic.model_matrix(terms, data).to_numpy()[:, 1:]
    return (x - x.mean(axis=0)) / x.std(axis=0)


def _horseshoe(rows, columns):
    """Non-centred, with triptych's default arguments. Its scales' ESS does not count."""
    import pymc as pm

    tau = pm.HalfCauchy("|tau", 1 / 9 / np.sqrt(rows))
    local, slab = pm.HalfCauchy("|local", 1, shape=columns), pm.InverseGamma("|slab", 2, 12.5)
    z = pm.Normal("|z", shape=columns)
    return pm.Deterministic("b", z * ((tau * local) ** -2 + 1 / slab) ** -0.5)


def _likelihood(case, data, x):
    import pandas as pd
    import pymc as pm

    family, y = case.family, data["y"]
    if family in ("ordinal", "categorical"):
        y = pd.Categorical(y).codes
    if family == "categorical":
        eta = pm.Normal("a", 0, 2.5, shape=2) + x @ pm.Normal("b", 0, 2.5, shape=(x.shape[1], 2))
        return pm.Categorical(
            "y", logit_p=pm.math.concatenate([np.zeros((len(y), 1)), eta], axis=1), observed=y
        )
    eta = x @ (_horseshoe(*x.shape) if case.horseshoe else pm.Normal("b", 0, 2.5, shape=x.shape[1]))
    if family == "ordinal":
        cuts = pm.Normal("cuts", [-1, 1], 5, transform=pm.distributions.transforms.ordered)
        return pm.OrderedLogistic("y", eta, cuts, compute_p=False, observed=y)
    if family in ("gaussian", "student_t"):
        y = (y - y.mean()) / y.std()
    elif family in ("exponential", "weibull", "lognormal", "gamma"):
        y = y / y.mean()
    eta += pm.Normal("a", 0, 2.5)

    def other(name, plain):
        if name not in case.others:
            return plain()
        z = _design(case.others[name], data)
        own = pm.Normal(f"{name}_a", 0, 2.5) + z @ pm.Normal(f"{name}_b", 0, 1, shape=z.shape[1])
        return pm.math.sigmoid(own) if name == "psi" else np.exp(own)

    def sigma():
        return other("sigma", lambda: pm.Exponential("sigma", 1))

    def shape(name="alpha", mu=2, sd=2.5):
        return other(name, lambda: pm.LogNormal(name, mu, sd))

    def psi():
        return other("psi", lambda: pm.Beta("psi", 1, 1))

    laws = {
        "gaussian": lambda: (pm.Normal, {"mu": eta, "sigma": sigma()}),
        "student_t": lambda: (
            pm.StudentT,
            {"mu": eta, "sigma": sigma(), "nu": pm.Gamma("nu", 2, 0.1)},
        ),
        "bernoulli": lambda: (pm.Bernoulli, {"logit_p": eta}),
        "poisson": lambda: (pm.Poisson, {"mu": np.exp(eta)}),
        "negativebinomial": lambda: (pm.NegativeBinomial, {"mu": np.exp(eta), "alpha": shape()}),
        "zero_inflated_poisson": lambda: (
            pm.ZeroInflatedPoisson,
            {"mu": np.exp(eta), "psi": psi()},
        ),
        "zero_inflated_negativebinomial": lambda: (
            pm.ZeroInflatedNegativeBinomial,
            {"mu": np.exp(eta), "alpha": shape(), "psi": psi()},
        ),
        "gamma": lambda: (pm.Gamma, {"alpha": (alpha := shape()), "beta": alpha / np.exp(eta)}),
        "beta": lambda: (pm.Beta, {"mu": pm.math.sigmoid(eta), "nu": shape("nu")}),
        "exponential": lambda: (pm.Exponential, {"lam": np.exp(-eta)}),
        "weibull": lambda: (pm.Weibull, {"alpha": shape("alpha", 0.5, 1.5), "beta": np.exp(eta)}),
        "lognormal": lambda: (pm.LogNormal, {"mu": eta, "sigma": sigma()}),
    }
    law, arguments = laws[family]()
    if "event" not in case.options:
        return law("y", **arguments, observed=y)
    upper = np.where(data[case.options["event"]], np.inf, y)
    return pm.Censored("y", law.dist(**arguments), lower=None, upper=upper, observed=y)


def pymc_diag(case, data, seed):
    return pymc(case, data, seed, "diag")


def pymc(case, data, seed, adaptation="low_rank"):
    """Written by hand on standardised predictors."""
    import pymc as pm

    if hasattr(case, "build"):
        return _nutpie(case.build(data), seed, adaptation)
    with pm.Model() as model:
        _likelihood(case, data, _design(case.formula.split(";")[0].removeprefix("y ~"), data))
    return _nutpie(model, seed, adaptation)


def statsmodels(case, data):
    """ML with standard errors. Raises KeyError for a family that it lacks."""
    import statsmodels.api as sm
    import statsmodels.formula.api as smf
    from statsmodels.miscmodels.ordinal_model import OrderedModel
    from statsmodels.miscmodels.tmodel import TLinearModel
    from statsmodels.othermod.betareg import BetaModel

    make = {
        "gaussian": smf.ols,
        "bernoulli": smf.logit,
        "poisson": smf.poisson,
        "student_t": TLinearModel.from_formula,
        "negativebinomial": smf.negativebinomial,
        "zero_inflated_poisson": sm.ZeroInflatedPoisson.from_formula,
        "zero_inflated_negativebinomial": sm.ZeroInflatedNegativeBinomialP.from_formula,
        "gamma": lambda f, d: smf.glm(f, d, family=sm.families.Gamma(sm.families.links.Log())),
        "beta": BetaModel.from_formula,
        "ordinal": lambda f, d: OrderedModel.from_formula(f, d, distr="logit"),
        "categorical": lambda f, d: smf.mnlogit(f, d.assign(y=d["y"].factorize()[0])),
    }[case.family]
    return make(case.formula, data).fit(**{} if case.family == "gaussian" else {"disp": 0}).bse


def scikit_learn(case, data):
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=np.inf, solver="newton-cholesky").fit(
        data.drop(columns="y"), data["y"]
    )
