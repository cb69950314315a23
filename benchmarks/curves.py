"""Two smooths and a slope, by triptych and by its peers; and long series."""

import subprocess
import tempfile
import time

import numpy as np
import pandas as pd
from scipy import signal, special

FORMULA = "y ~ s(x0) + s(x1) + x2"


def table(family, rows, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(-2, 2, (rows, 3))).add_prefix("x")
    eta = np.sin(2 * data["x0"]) + np.exp(-(data["x1"] ** 2)) + data["x2"] / 4
    if family == "gaussian":
        return data.assign(y=rng.normal(eta))
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, special.expit(eta))
    return data.assign(y=y)


def _timed(work):
    start = time.perf_counter()
    found = work()
    return found, time.perf_counter() - start


def _fit(method, family, data, *seed):
    import triptych as tp

    return _timed(lambda: getattr(tp, method)(tp.Regression(FORMULA, family), data, *seed))


def triptych(family, data):
    return _fit("fit_ml", family, data)[1]


def gamfit(family, data):
    import gamfit

    formula = "y ~ s(x0, k=20) + s(x1, k=20) + x2"
    return _timed(lambda: gamfit.fit(data, formula, family=family))[1]


def mgcv(family, data):
    """`gam`, or on many rows `bam` with discretised columns. R times its second fit."""
    call, option = ("gam", "method = 'REML'") if len(data) < 10_000 else ("bam", "discrete = TRUE")
    formula = "y ~ s(x0, bs = 'cr', k = 20) + s(x1, bs = 'cr', k = 20) + x2"
    fit = f"mgcv::{call}({formula}, {family.replace('bernoulli', 'binomial')}, d, {option})"
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        data.to_csv(file.name)
        script = f"d <- read.csv('{file.name}'); f <- {fit}; cat(system.time({fit})[3])"
        return float(subprocess.check_output(["Rscript", "-e", script]))


def triptych_per_draw(family, data):
    fit, seconds = _fit("fit_bayes", family, data, 1)
    return seconds / fit.summary()["ess_bulk"].min()


def nutpie_per_draw(family, data):
    """On our own PyMC model, which has the same basis and is already well scaled."""
    import arviz as az
    import nutpie

    model = _fit("fit_ml", family, data)[0].pymc_model
    idata, seconds = _timed(
        lambda: nutpie.sample(nutpie.compile_pymc_model(model), chains=4, progress_bar=False)
    )
    names = [name for name in idata.posterior if name.startswith(("sd(", "x2", "Intercept"))]
    return seconds / min(float(x.min()) for x in az.ess(idata, var_names=names).data_vars.values())


def series(family, steps):
    rng = np.random.default_rng(0)
    u = signal.lfilter([0.6], [1, -0.8], rng.normal(size=steps))
    y = rng.normal(u, 0.5) if family == "gaussian" else rng.poisson(np.exp(u + 2))
    return pd.DataFrame({"t": np.arange(steps), "y": y})
