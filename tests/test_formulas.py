"""Formulas, and the predictions that replay them on new rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from shared import dataset, estimates, line

import triptych as tp


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x * g",
        "y ~ 0 + g + g:x",
        "y ~ g/x - 1",
        "y ~ (x + z + g)**2 - x:z",
        "y ~ C(g, Treatment(reference='b')) + np.log(z) + I(x ** 2)",
        "y ~ C(g, Sum) + center(x) + standardize(z)",
        "y ~ bs(x, df=5) + cr(z, df=3, constraints='center')",
        "np.sqrt(z) ~ I(x > 0) + I(g == 'a') + I(1e-3 * x)",
    ],
)
def test_formulas_mean_what_they_do_in_statsmodels(formula):
    data = line()
    fit, peer = tp.fit_ml(tp.Regression(formula), data), smf.ols(formula, data).fit()
    assert len(fit.summary()) == len(peer.params) + 1
    assert_allclose(fit.predict(data.tail(7))["mean"], peer.fittedvalues.tail(7), rtol=1e-7)


def test_a_caret_is_a_power_and_a_dot_is_the_other_columns():
    data = line()
    assert_allclose(
        *(
            estimates(tp.fit_ml(tp.Regression(f), data))
            for f in ("y ~ I(x^2 + 1)", "y ~ {x**2 + 1}")
        )
    )
    assert estimates(tp.fit_ml(tp.Regression("y ~ . - z"), data)).index.tolist() == [
        "Intercept",
        "x",
        "g[T.b]",
        "g[T.c]",
        "sigma",
    ]


@pytest.mark.parametrize(
    "term",
    [
        "open('{}', 'w')",
        "I(open('{}', 'w'))",
        "np.save('{}', x)",
        "I(x.tofile('{}'))",
        "I([x for x in x])",
        "I((lambda: x)())",
        "I(x[0])",
        "I(x - x.mean())",
        "log(x, out=x)",
        "scale(x, _state=1)",
    ],
)
def test_a_formula_is_not_code(term, tmp_path):
    with pytest.raises(tp.ModelError):
        tp.fit_ml(tp.Regression(f"y ~ {term.format(tmp_path / 'made')}"), line())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "formula",
    [
        "y",
        "y ~",
        "~ x",
        "y ~ x ~ z",
        "y + ~ x",
        "2 ~ x",
        "y ~ 1:g",
        "my y ~ x",
        "y ~ I(0 < x < 1)",
        "y ~ I(x, ",
        "y ~ I(007 * x)",
        "y ~ x +",
        "y ~ (x",
        "y ~ my x",
        "y ~ x | g",
        "y ~ 2 * x",
        "y ~ x:offset(z)",
        "y ~ (1 | )",
        "y ~ log()",
        "y ~ x %in% g",
    ],
)
def test_malformed_formulas_are_refused_at_once(formula):
    with pytest.raises(tp.ModelError):
        tp.Regression(formula)


def test_a_list_is_not_a_term():
    with pytest.raises(tp.DataError, match="is a list"):
        tp.fit_ml(tp.Regression("y ~ I([x, z])"), line())


def test_a_transform_that_fails_names_the_row():
    with pytest.raises(tp.DataError, match=r"'x' has -0.13.* in row 1.*log\(x\)"):
        tp.fit_ml(tp.Regression("y ~ log(x)"), line())


@pytest.fixture(scope="module")
def fits():
    return tp.fit(tp.Regression("y ~ g + scale(x) + bs(z, df=4) + poly(x, 2):g"), line(), seed=1)


def test_the_same_row_gets_the_same_prediction(fits):
    data = line()
    whole = fits.predict(data)
    reordered = data.assign(g=pd.Categorical(data["g"], ["c", "b", "a"])).iloc[::-1, ::-1]
    for new in (data.iloc[[17]], data[data["g"] == "c"].drop(columns="y"), reordered):
        pd.testing.assert_frame_equal(fits.predict(new), whole.loc[new.index], rtol=1e-6)
    assert fits.predict(data.head(0)).shape == (0, 15)


def test_an_unseen_level_is_nan_with_a_warning(fits):
    with pytest.warns(tp.TriptychWarning, match="'g'.*'d'") as caught:
        predicted = fits.predict(line(3).assign(g=["a", "d", None], z=2))
    assert predicted.isna().all(axis=1).tolist() == [False, True, True]
    assert len(caught) == 1


def test_splines_predict_past_their_range(fits):
    assert np.isfinite(fits.predict({"g": ["a"], "x": [0], "z": [3.2]})).all(axis=None)


def test_doubling_the_exposure_doubles_the_mean():
    data = dataset("MASS/Insurance")
    fits = tp.fit(tp.Regression("Claims ~ Age + offset(log(Holders))", "poisson"), data, seed=1)
    once, twice = (
        fits.predict(data.assign(Holders=k * data["Holders"])).xs("mean", axis=1, level=1)
        for k in (1, 2)
    )
    assert_allclose(twice, 2 * once)


def test_count_intervals_are_quantiles_of_the_mixture():
    data = pd.DataFrame({"y": [3, 9, 40], "t": [1, 2, 10]})
    priors = {"Intercept": tp.Prior("Flat")}
    fit = tp.fit_bayes(tp.Regression("y ~ offset(log(t))", "poisson", priors=priors), data, seed=1)
    t = np.array([0.1, 1, 30, 1e4])
    exact = stats.nbinom(52, 13 / (13 + t))
    assert (
        np.abs(fit.predict({"t": t})[["lower", "upper"]].T.to_numpy() - exact.interval(0.95))
        <= 0.12 * exact.std()
    ).all(axis=None)


def test_a_transformed_outcome_is_predicted_as_transformed():
    data = line()
    fit = tp.fit_ml(tp.Regression("log(z) ~ x"), data)
    assert fit.predict(data)["mean"].mean() == pytest.approx(np.log(data["z"]).mean())
    assert "of log(z)" in repr(fit)


def test_a_fit_never_changes():
    data = line()
    fit = tp.fit_bayes(tp.Regression("y ~ x + g"), data, seed=1)
    before = fit.summary(), fit.predict()
    data.loc[:, "x"] = 0.0
    fit.idata.posterior["x"].values[:] = 0
    fit.predict(line(5, seed=9))
    fit.update(line(5, seed=9))
    assert fit.summary().equals(before[0])
    assert fit.predict().equals(before[1])
    with pytest.raises(AttributeError):
        fit.seed = 2


def test_update_is_a_refit():
    old, new = line(30), line(40, seed=1)
    first = tp.fit(tp.Regression("y ~ x * g"), old, seed=1)
    updated = first.update(new)
    direct = tp.fit(tp.Regression("y ~ x * g"), pd.concat([old, new]), seed=1)
    assert updated.priors == direct.priors
    assert_allclose(updated.summary(), direct.summary(), rtol=1e-7)
    assert first.update(new.head(0)) is first
    grown = first.map.update(new.replace({"g": {"a": "A first"}}))
    assert "g[T.A first]" in grown.priors
    assert "g[T.b]" in grown.priors  # the reference level stays


def test_the_printout_measures_disagreement():
    priors = {"x": tp.Prior("Normal", mu=0, sigma=0.1), "sigma": 1}
    fits = tp.fit(tp.Regression("y ~ 0 + x", priors=priors), line(), seed=1)
    x, y = line()["x"], line()["y"]
    gap = (x @ y / (x @ x) - x @ y / (x @ x + 100)) * np.sqrt(x @ x + 100)
    words = fits.verdict().split()
    assert "disagree most on x, where ML is" in fits.verdict()
    assert float(words[words.index("is") + 1]) == pytest.approx(gap, rel=0.05)
    assert fits.verdict()[:40] in repr(fits)


def test_names_stay_text_in_a_notebook():
    fits = tp.fit(
        tp.Regression("y ~ `<script>`"),
        line().assign(**{"<script>": ["<b>", "<B>"] * 30}),
        seed=1,
        draws=50,
    )
    for page in (fits._repr_html_(), fits.ml._repr_html_()):
        assert "&lt;script&gt;" in page
        assert "<script" not in page
        assert "<b>" not in page
