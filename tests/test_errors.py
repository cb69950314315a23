"""Mistaken calls get an error that names the cause, and extreme fits still print sense."""

import io

import numpy as np
import pandas as pd
import pytest
from shared import codes, line

import triptych as tp


@pytest.fixture(scope="module")
def fits():
    return tp.fit(tp.Regression("y ~ x"), line(), seed=1, draws=200)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda fits: fits.effects(["x"]), "not a predictor's name"),
        (lambda fits: fits["ML"], "Did you mean 'ml'"),
        (lambda fits: fits[0], "no method 0"),
        (lambda fits: tp.Prior("Normal", 0, 1), "by name"),
        (lambda fits: fits.save(io.BytesIO()), "name of a file"),
        (lambda fits: fits.report(io.StringIO()), "name of a file"),
        (lambda fits: tp.load(io.BytesIO()), "name of a file"),
    ],
)
def test_a_mistaken_call_is_explained(fits, call, words):
    with pytest.raises(tp.ModelError, match=words):
        call(fits)


@pytest.mark.parametrize(
    ("family", "name", "limit"), [("weibull", "alpha", np.inf), ("lognormal", "sigma", 0)]
)
def test_a_last_time_that_is_the_only_event_is_a_boundary(family, name, limit):
    data = {"t": [5200, 6100, 9400, 10300, 11000], "e": [0, 0, 0, 0, 1]}
    fit = tp.fit_ml(tp.Regression("t ~ 1", family, event="e"), data)
    assert codes(fit) == {"boundary"}
    assert fit.summary()["estimate"].to_dict() == pytest.approx(
        {"Intercept": np.log(11000), name: limit}
    )


def test_a_sign_that_separation_leaves_open_is_not_reported():
    """The rows stay separated with a's slope of either sign, but not with x's."""
    x = np.array([-3, -2, -1, -0.1, 0.1, 1, 2, 3])
    data = {"y": x > 0, "x": x, "a": [0, 1, 0, -0.5, 0.5, 0, -1, 0]}
    found = tp.fit_ml(tp.Regression("y ~ 0 + x + a", "bernoulli"), data).summary()["estimate"]
    assert found["x"] == np.inf
    assert np.isnan(found["a"])


def test_numbers_are_not_compared_with_text():
    with pytest.raises(tp.DataError, match="quotes"):
        tp.fit_ml(tp.Regression("y ~ I(x == '5')"), line())


def test_a_group_key_with_spare_zeros_is_warned_of():
    fit = tp.fit_ml(tp.Regression("y ~ x + (1 | g)"), line().assign(g=np.arange(60) % 6))
    with pytest.warns(tp.TriptychWarning, match="similar_levels.*'01', '2.0'"):
        fit.predict({"x": [0, 0], "g": ["01", "2.0"]})


def test_without_data_the_three_do_not_agree():
    assert "no data" in tp.fit(tp.BetaBinomial(2, 2), []).verdict()


def test_a_fit_with_every_variance_at_zero_prints():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(60) % 10, "x": rng.normal(size=60)})
    data["y"] = rng.poisson(np.exp(0.5 + 0.3 * data["x"]))
    fit = tp.fit_ml(tp.Regression("y ~ x + (1 + x | g)", "poisson"), data)
    assert "boundary" in repr(fit)
    assert (fit.summary().filter(like="sd(", axis=0).eval("lower < upper < 3")).all()


def test_a_path_draws_the_slopes_alone():
    path = tp.regularisation_path(tp.Regression("y ~ x + z + (1 | g)"), line(), [0.1, 1])
    assert {text.get_text() for text in tp.plot_path(path).legends[0].get_texts()} == {"x", "z"}
