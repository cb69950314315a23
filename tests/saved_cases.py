"""One small fit of each kind that a file can hold."""

import numpy as np
import pandas as pd
import pymc as pm

import triptych as tp

DATA = pd.DataFrame(
    {
        "y": [1.2, 0.4, 2.9, 3.1, 2.2, 4.8, 3.9, 5.5, 6.1, 5.2, 7.7, 6.9],
        "x": np.arange(12) / 2 + 1,
        "k": [0, 1, 0, 2, 1, 1, 2, 0, 2, 2, 1, 2],
        "g": list("abc") * 4,
        "secret": "never used",
    },
    index=[f"person {i}" for i in range(12)],
)
FEW = {"seed": 1, "draws": 20, "chains": 2}


def build(data):
    with pm.Model() as model:
        pm.Normal(
            "y",
            pm.Normal("slope", 0, 2) * data["x"].to_numpy(),
            pm.HalfNormal("sigma"),
            observed=data["y"],
        )
    return model


def _average():
    fits = {
        "line": tp.fit_bayes(tp.Regression("y ~ x"), DATA, **FEW),
        "level": tp.fit_bayes(tp.NormalNormal(4, 2, 2, "y"), DATA),
    }
    return tp.average(fits, {"line": 3, "level": 1})


CASES = {
    "regression": lambda: tp.fit(
        tp.Regression("log(y) ~ g + poly(x, 2) + bs(k, df=3)"), DATA, **FEW
    ),
    "ordinal": lambda: tp.fit(tp.Regression("k ~ scale(x)", "ordinal"), DATA, **FEW),
    "multilevel": lambda: tp.fit(tp.Regression("y ~ x + (x | g)"), DATA, **FEW),
    "distributional": lambda: tp.fit(tp.Regression("y ~ x + (1 | g); sigma ~ x"), DATA, **FEW),
    "logistic_groups": lambda: tp.fit_map(
        tp.Regression("I(k > 0) ~ x + (1 | g)", "bernoulli"), DATA
    ),
    "restricted": lambda: tp.fit_ml(tp.Regression("y ~ x + (1 | g)", reml=True), DATA),
    "separated": lambda: tp.fit_ml(
        tp.Regression("I(y > 3.5) ~ x + cr(k, df=3, constraints='center')", "bernoulli"), DATA
    ),
    "conjugate": lambda: tp.fit(tp.NormalInverseGamma(0, 1, 2, 2, "y", by=["g", "k"]), DATA),
    "classes": lambda: tp.fit_map(tp.DirichletMultinomial({0: 2, 1: 2, 2: 3}, "k"), DATA),
    "custom": lambda: tp.fit_map(tp.Custom(build), DATA),
    "average": _average,
}
