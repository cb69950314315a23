"""Levels that may not be what they seem."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from shared import codes, dataset, line

import triptych as tp


def fit_to(levels, formula="y ~ v", **options):
    return tp.fit_ml(tp.Regression(formula, **options), line().assign(v=np.resize(levels, 60)))


@pytest.mark.parametrize("call", ["predict", "simulate", "log_predictive"])
@pytest.mark.parametrize(
    ("change", "known"),
    [({"batch": "a "}, "'A:b'"), ({"cask": " B"}, "'A:b'"), ({"batch": "a"}, "'A'")],
)
def test_a_mistyped_group_names_the_known_one(call, change, known):
    pastes = dataset("lme4/Pastes")
    fit = tp.fit_ml(tp.Regression("strength ~ (1 | batch/cask)"), pastes)
    with pytest.warns(tp.TriptychWarning) as caught:
        getattr(fit, call)(pastes.iloc[[2]].assign(**change))
    assert any("similar_levels" in str(w.message) and known in str(w.message) for w in caught)


@pytest.mark.filterwarnings("error::triptych.TriptychWarning")
def test_a_group_that_is_really_new_is_not_warned():
    fit = tp.fit_ml(tp.Regression("Yield ~ (1 | Batch)"), dataset("lme4/Dyestuff"))
    assert np.isfinite(fit.predict({"Batch": ["Z"]})).all(axis=None)


def test_a_mistyped_level_names_the_known_one():
    with pytest.warns(
        tp.TriptychWarning, match="unseen_level.*'newyork ' from the fit's 'New York'"
    ):
        fit_to(["New York", "Oslo"]).predict({"v": ["newyork "]})


@pytest.mark.parametrize("words", [["unknown"], ["don't know", "refused"]])
def test_words_among_numbers_are_ambiguous(words):
    levels = [*"1234", *words]
    with pytest.raises(tp.DataError, match=f"{words[0]}.*C\\(v\\)"):
        fit_to(levels)
    declared = line().assign(v=pd.Categorical(np.resize(levels, 60)))
    assert_allclose(
        tp.fit_ml(tp.Regression("y ~ v"), declared).summary(), fit_to(levels, "y ~ C(v)").summary()
    )


@pytest.mark.parametrize("levels", [["1", "2", "3+", "unknown"], ["1", "other"], ["1", "a", "b"]])
def test_ranges_and_codes_stay_levels(levels):
    assert len(fit_to(levels).summary()) == len(levels) + 1


@pytest.mark.parametrize("mark", ["-", "n/a", "N/A ", "?", "#DIV/0!", "nan"])
def test_a_mark_for_none_is_found_and_is_not_the_reference(mark):
    fit = fit_to([mark, "red", "white"])
    assert codes(fit) == {"missing_mark"}
    assert list(fit.summary().index[1:-1]) == ["v[T.white]", f"v[T.{mark}]"]
    assert fit.effects("v").index[0] == "white - red"
    assert "with 'red'" in repr(fit_to([mark, "red", "white"], "v ~ x", family="categorical"))


@pytest.mark.parametrize("levels", [["NA", "SA"], ["none", "some"], ["#1", "#2"], ["+", "-"]])
def test_ordinary_levels_are_not_marks(levels):
    fit = fit_to(levels)
    assert not codes(fit)
    assert fit.summary().index[1] == f"v[T.{levels[1]}]"


def test_a_mark_does_not_flip_a_binary_outcome():
    fit = fit_to(["-", "yes"], "v ~ x", family="bernoulli")
    assert "success is v = 'yes'" in repr(fit)
    assert codes(fit) == {"missing_mark"}
