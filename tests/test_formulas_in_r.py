"""Formulas mean what they do in R. The figures come from fixtures/formulas/generate.py."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from shared import codes, dataset, estimates, normal

import triptych as tp

FIXTURES = Path(__file__).parent / "fixtures" / "formulas"
DATA = pd.read_csv(FIXTURES / "table.csv")
LM = pd.read_csv(FIXTURES / "lm.csv", skiprows=1)
REFUSED = {
    "y / w ~ (x + h):z": "Add the term z",
    "y ~ z:x + z:C(k)": "Add the term z",
    "y ~ (abs(x) + g):z": "Add the term z",
    "y ~ (w + I(x > 0)):h": "Add the term h",
    "(y) ~ 0 + (I(z^.5) + I(x > 0)):h": "Add the term h",
    "y ~ x + (z - 1)": "within brackets",
    "y ~ x - (z - 1)": "within brackets",
}


def ml(formula, data=DATA, **options):
    return tp.fit_ml(tp.Regression(formula, **options), data)


@pytest.mark.parametrize(("formula", "log_likelihood", "rank"), LM.to_numpy().tolist())
def test_a_formula_agrees_with_lm_or_is_refused(formula, log_likelihood, rank):
    if formula in REFUSED:
        with pytest.raises(tp.ModelError, match=REFUSED[formula]):
            ml(formula)
        return
    fit = ml(formula)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-6)
    assert estimates(fit).count() == rank + 1


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("x * flag", ["Intercept", "x", "flag", "x:flag"]),
        ("x:flag", ["Intercept", "x:flag[False]", "x:flag[True]"]),
        ("0 + flag + mark", ["flag[False]", "flag[True]", "mark"]),
        ("flag/x", ["Intercept", "flag", "flag[False]:x", "flag[True]:x"]),
        ("0 + I(x > 0)", ["I(x > 0)[False]", "I(x > 0)[True]"]),
    ],
)
def test_a_flag_is_a_factor_under_its_own_name(terms, names):
    fit = ml(f"y ~ {terms}")
    assert list(fit.summary().index) == [*names, "sigma"]
    rows = DATA[DATA["flag"] & (DATA["x"] > 0)]
    for new in (rows, rows.assign(flag=1)):
        assert_allclose(fit.predict(new), fit.predict(DATA).loc[rows.index])


def test_a_flag_has_effects_priors_and_group_terms():
    means = DATA.groupby("flag")["y"].mean()
    assert_allclose(ml("y ~ 0 + flag").effects("flag")["estimate"], means[True] - means[False])
    priors = {"flag": normal(8), "flag[True]": normal(9)}
    fit = tp.fit_map(tp.Regression("y ~ 0 + flag", priors=priors), DATA)
    assert [fit.priors["flag[False]"], fit.priors["flag[True]"]] == [normal(8), normal(9)]
    sleep = dataset("lme4/sleepstudy").assign(late=lambda d: d["Days"] > 4)
    flag, factor = (
        ml(f"Reaction ~ late + (0 + {f} | Subject)", sleep) for f in ("late", "C(late)")
    )
    assert_allclose(estimates(flag), estimates(factor))


@pytest.mark.parametrize(
    "terms",
    ["cr(z, df=5)", "cc(z, df=5)", "g * cr(z, df=4)", "0 + g + cc(z, df=4)", "g:cr(z, df=4)",
     "0 + cr(z, df=4) + cr(w, df=4)", "cr(z, df=3) * cc(w, df=3)", "x + x:cr(z, df=4)"],
)  # fmt: skip
def test_cubic_splines_are_not_aliased(terms):
    assert not codes(ml(f"y ~ {terms}"))


def test_a_knot_outside_the_data_is_refused():
    with pytest.raises(tp.DataError, match="knot lies outside"):
        ml("y ~ bs(z, knots=[2, 7])")


@pytest.mark.parametrize("terms", [". - zz", "x + z - zz", "x - log(zz)", "x + (x - zz | g)"])
def test_removing_a_misspelt_column_is_refused(terms):
    with pytest.raises(tp.DataError, match="no column 'zz'"):
        ml(f"y ~ {terms}")


def test_a_removed_column_is_not_needed_again(tmp_path):
    model, data = tp.Regression("y ~ . - z"), DATA[["y", "x", "z"]].rename(columns={"z": " z "})
    tp.fit_ml(model, data[:200]).save(tmp_path / "fit")
    updated = tp.load(tmp_path / "fit").update(DATA[["y", "x"]][200:])
    assert_allclose(updated.summary(), ml("y ~ x").summary())
    assert_allclose(
        *(tp.cross_validate(m, data, 2, seed=1) for m in (model, tp.Regression("y ~ x")))
    )


@pytest.mark.parametrize(
    ("outcome", "slope"),
    [
        ("y * 100", lambda y: 100 + 0 * y),
        ("-y", np.ones_like),
        ("1 / y", lambda y: y**-2),
        ("(y^.3 - 1) / .3", lambda y: y**-0.7),
        ("log(y / (20 - y))", lambda y: 20 / y / (20 - y)),
        ("log1p(sqrt(y))", lambda y: 0.5 / (y + np.sqrt(y))),
    ],
)
def test_the_jacobian_of_monotone_arithmetic(outcome, slope):
    fit = ml(f"{outcome} ~ x")
    table = tp.compare({"raw": ml("y ~ x"), "changed": fit})
    expected = fit.log_likelihood + np.log(slope(DATA["y"])).sum()
    assert table.loc["changed", "log_likelihood"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("outcome", ["(k - 1.2)^2", "abs(k)", "floor(k)", "sqrt(k)", "k + !k"])
def test_no_jacobian_is_guessed(outcome):
    with pytest.raises(tp.ModelError, match="Jacobian"):
        tp.compare({"raw": ml("k ~ x"), "changed": ml(f"{outcome} ~ x")})


def test_probabilities_take_no_jacobian():
    fits = {y: ml(f"{y} ~ x", family="weibull", event="flag") for y in ("w", "sqrt(w)", "1 / w")}
    with pytest.raises(tp.ModelError, match="increasing"):
        tp.compare(fits)
    del fits["1 / w"]
    assert_allclose(tp.compare(fits)["log_likelihood"], fits["w"].log_likelihood)
    counts = {y: ml(f"{y} ~ x", family="poisson") for y in ("k", "2 * k")}
    assert tp.compare(counts).loc["2 * k", "log_likelihood"] == counts["2 * k"].log_likelihood
