"""A factor whose levels are eliminated, against the same model with a column for each."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special
from shared import FLAT, assert_posterior, codes, estimates

import triptych as tp
from triptych import limits


def panel(levels=30, rows=180):
    rng, item = np.random.default_rng(0), np.arange(rows) % levels
    quality = rng.normal(size=levels)[item]
    data = pd.DataFrame(
        {"item": item, "price": quality + rng.normal(0, 0.5, rows), "size": quality}
    )
    data = data.assign(
        f=rng.choice([*"abcdef"], rows),
        s=rng.integers(0, 6, rows),
        w=rng.integers(1, 3, rows),
        t=rng.uniform(1, 2, rows),
    )
    noise = rng.normal(size=rows) + rng.normal(size=6)[data["s"]]
    counts = rng.poisson(data["t"] * np.exp(1.5 + quality / 2 - data["price"] / 2))
    return data.assign(y=3 * quality - 1.5 * data["price"] + noise, k=counts)


@pytest.fixture
def absorbing(monkeypatch):
    """Calls a function with the limit on a factor's columns made low."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(limits, "LEVELS", 20)
            return function(*arguments, **options)

    return call


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ C(item) + price * f + offset(t)", {"weights": "w"}),
        ("y ~ C(item) + price + f + size", {}),
        ("y ~ C(item) + price + C(f, Sum)", {"reml": True}),
        ("k ~ C(item) + price + f + offset(log(t))", {"family": "poisson", "weights": "w"}),
        ("y ~ C(item) + price + f + (1 | s)", {"reml": True}),
        ("y ~ C(item) + price + f; sigma ~ t", {"reml": True}),
    ],
)
def test_ml_is_that_of_a_column_for_each_level(formula, options, absorbing, tmp_path):
    data, model = panel(), tp.Regression(formula, **options)
    ours, theirs = absorbing(tp.fit_ml, model, data), tp.fit_ml(model, data)
    table = ours.summary()
    assert "C(item) has 30 levels" in repr(ours)
    assert not table.index.str.contains("item").any()
    assert_allclose(table, theirs.summary().loc[table.index], rtol=1e-4, atol=1e-7)
    assert ours.log_likelihood == pytest.approx(theirs.log_likelihood, abs=1e-6)
    assert codes(ours) == codes(theirs)
    new = data[:12].assign(price=0.3, item=[*range(11), 99], size=[0, *data["size"][1:12]])
    ends = slice(None) if "sigma" not in formula and "|" not in formula else ["mean", "upper"]
    assert_allclose(ours.predict(new).loc[:, ends], theirs.predict(new).loc[:, ends], rtol=1e-4)
    for column in ("price", "f"):
        assert_allclose(ours.effects(column), theirs.effects(column), rtol=1e-4, atol=1e-6)
    ours.save(tmp_path / "fit")
    assert absorbing(tp.load, tmp_path / "fit").predict(new).equals(ours.predict(new))
    updated = absorbing(absorbing(tp.fit_ml, model, data[:150]).update, data[150:])
    assert_allclose(updated.summary(), table, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("formula", ["y ~ price + C(item)", "y ~ price + C(item); sigma ~ 1"])
def test_the_gaussian_posterior_is_student_t(formula, absorbing):
    data = panel()
    noise = {"sigma~Intercept": FLAT} if ";" in formula else {"sigma": tp.Prior("HalfFlat")}
    model = tp.Regression(formula, priors={"price": FLAT} | noise)
    fit, ols = (
        absorbing(tp.fit_bayes, model, data, seed=1),
        smf.ols("y ~ 0 + C(item) + price", data).fit(),
    )
    sds = ols.bse * np.sqrt(ols.df_resid / (ols.df_resid - 2 - (";" not in formula)))
    assert_posterior(fit, "price", ols.params["price"], sds["price"])
    assert_allclose(fit.group_effects()["estimate"], ols.params[:30], atol=5 * sds.max() / 50)
    assert_allclose(fit.group_effects()["sd"], sds[:30], rtol=0.08)
    with pytest.raises(tp.ModelError, match=r"C\(item\).*improper"):
        fit.evidence()


def test_the_poisson_posterior_is_the_conditional_one(absorbing):
    data = panel().assign(k=lambda d: d["k"] * (d["item"] > 2))
    model = tp.Regression("k ~ price + C(item)", "poisson", priors={"price": FLAT})
    fits, grid = absorbing(tp.fit, model, data, seed=1), np.linspace(-1.2, 0.2, 400)
    x, k = (data[name].to_numpy().reshape(6, 30, 1) for name in ("price", "k"))
    shares = special.softmax((k * special.log_softmax(x * grid, axis=0)).sum(axis=(0, 1)))
    assert_posterior(
        fits.bayes, "price", shares @ grid, np.sqrt(shares @ (grid - shares @ grid) ** 2)
    )
    assert (fits.ml.group_effects()["estimate"][:3] == -np.inf).all()
    assert (fits.ml.predict(data[:3])["mean"] == 0).all()
    totals = fits.predict(data).xs("mean", axis=1, level=1).sum()
    assert_allclose(totals, k.sum(), atol=0.2 * np.sqrt(k.sum()))


@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ price + f + C(item)", "gaussian"), ("k ~ price + C(item)", "poisson")],
)
def test_the_pymc_model_has_the_same_rows(formula, family, absorbing):
    fit = absorbing(tp.fit_map, tp.Regression(formula, family), panel())
    model, values = fit.pymc_model, estimates(fit).to_dict()
    values["effects(C(item))"] = fit.group_effects()["estimate"].to_numpy()[None]
    fixed = pm.do(model, values)
    [rows] = fixed.compile_fn(
        fixed.logp(fixed.observed_RVs, sum=False), inputs=[], mode="FAST_COMPILE"
    )({})
    assert_allclose(rows, fit.log_predictive())


def test_a_price_elasticity_among_thousands_of_items():
    data = panel(5000, 20_000)
    within = data[["y", "price"]] - data.groupby("item")[["y", "price"]].transform("mean")
    slope = within["price"] @ within["y"] / (within["price"] @ within["price"])
    fit = tp.fit_ml(
        tp.Regression("y ~ price + name"), data.assign(name="item " + data["item"].astype(str))
    )
    assert estimates(fit)["price"] == pytest.approx(slope)
    assert fit.predict({"price": [1], "name": ["new"]}).isna().all(axis=None)
    with pytest.raises(tp.ModelError, match="too many to contrast"):
        fit.effects("name")
    with pytest.raises(tp.ModelError, match="binary pairs"):
        tp.fit_ml(tp.Regression("I(y > 0) ~ price + C(item)", "bernoulli"), data)


def test_small_levels_are_refused_where_they_would_bias_the_rest():
    model = tp.Regression("I(y > 0) ~ price + C(item)", "bernoulli")
    with pytest.raises(tp.NoEstimateError, match="40 levels, with 2 observations"):
        tp.fit(model, panel(40, 80))
    assert "many_levels" in codes(tp.fit_map(model, panel(30, 450)))
    stated = tp.Regression(model.formula, "bernoulli", priors={"C(item)": tp.Prior("Normal")})
    assert not codes(tp.fit_map(stated, panel(40, 80)))
