"""Each library's whole call, at its own defaults. Imports are local, so that none pays for another.

A Bayesian contender returns a function that gives the smallest bulk ESS, which is not timed.
"""

import numpy as np


def triptych(case, data, seed):
    import triptych as tp

    fit = tp.fit_bayes(tp.Regression(case.formula, case.family, **case.options), data, seed=seed)
    return lambda: fit.summary()["ess_bulk"].min()


def triptych_ml(case, data):
    import triptych as tp

    return tp.fit_ml(tp.Regression(case.formula, case.family, **case.options), data).summary()


def _smallest_ess(idata):
    import arviz as az

    names = [
        name
        for name, x in idata.posterior.items()
        if not any("factor_dim" in dim for dim in x.dims)
    ]
    return min(float(x.min()) for x in az.ess(idata, var_names=names).data_vars.values())


def bambi(case, data, seed):
    import bambi as bmb

    formula, family = (
        case.formula,
        {"student_t": "t", "ordinal": "cumulative"}.get(case.family, case.family),
    )
    if "event" in case.options:
        data = data.assign(censoring=np.where(data[case.options["event"]], "none", "right"))
        formula = formula.replace("y", "censored(y, censoring)", 1)
    formula = bmb.Formula(*formula.replace("; nu ~", "; kappa ~").split("; "))
    model = bmb.Model(formula, data, family=family, link="log" if family == "gamma" else None)
    idata = model.fit(chains=4, cores=2, random_seed=seed, progressbar=False)
    return lambda: _smallest_ess(idata)


def _design(terms, data):
    """Standardised, and without the intercept."""
    import formulaic

    x = formulaic.model_matrix(terms, data).to_numpy()[:, 1:]
    return (x - x.mean(axis=0)) / x.std(axis=0)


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
    eta = x @ pm.Normal("b", 0, 2.5, shape=x.shape[1])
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


def pymc(case, data, seed):
    """Written by hand on standardised predictors, with nutpie's low-rank adaptation."""
    import nutpie
    import pymc as pm

    with pm.Model() as model:
        _likelihood(case, data, _design(case.formula.split(";")[0].removeprefix("y ~"), data))
    compiled = nutpie.compile_pymc_model(model)
    idata = nutpie.sample(
        compiled, chains=4, cores=2, seed=seed, adaptation="low_rank", progress_bar=False
    )
    return lambda: _smallest_ess(idata)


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
