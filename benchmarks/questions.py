"""The same questions put to a fitted logistic regression, by triptych and by its peers."""

import numpy as np
import pandas as pd
from scipy import special

FORMULA = "y ~ arm * x0 + x1 + x2 + x3 + region"
QUESTIONS = ("means by region", "slope", "risk ratio by region")


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, 4))).add_prefix("x")
    data["arm"] = pd.Categorical(rng.choice(["control", "treated"], rows))
    data["region"] = pd.Categorical(rng.choice(list("abcde"), rows))
    eta = (data["arm"] == "treated") * (0.5 + data["x0"] / 4) + data["x1"] / 2 - 1
    return data.assign(y=rng.binomial(1, special.expit(eta)))


def triptych(data, method):
    import triptych as tp

    model = tp.Regression(FORMULA, "bernoulli")
    fit = tp.fit_ml(model, data) if method == "ml" else tp.fit_bayes(model, data, 1, draws=1000)
    return (
        lambda: fit.means(by="region"),
        lambda: fit.effects("x0"),
        lambda: fit.effects("arm", by="region", scale="ratio"),
    )


def marginaleffects(data, method):
    import marginaleffects as me
    import statsmodels.formula.api as smf

    fit = smf.logit(FORMULA, data).fit(disp=0)
    return (
        lambda: me.avg_predictions(fit, by="region"),
        lambda: me.avg_slopes(fit, variables="x0"),
        lambda: me.avg_comparisons(fit, variables="arm", by="region", comparison="lnratioavg"),
    )


def bambi(data, method):
    """On 4,000 draws, as ours is. They come from a small fit, as their values change no time."""
    import bambi as bmb

    model = bmb.Model(FORMULA, data, family="bernoulli")
    idata = bmb.Model(FORMULA, table(1000), family="bernoulli").fit(
        1000, chains=4, progressbar=False
    )
    model.build()
    return (
        lambda: bmb.interpret.predictions(model, idata, average_by="region"),
        lambda: bmb.interpret.slopes(model, idata, wrt="x0", average_by="all"),
        lambda: bmb.interpret.comparisons(
            model, idata, contrast="arm", average_by="region", comparison="ratio"
        ),
    )
