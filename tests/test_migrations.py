"""Files whose formulas are read differently today still give the numbers they were saved with."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from shared import without_p_values

import triptych as tp

FIXTURES = Path(__file__).parent / "fixtures"
DATA = pd.read_csv(FIXTURES / "formulas" / "table.csv").head(48)
NUMBERS = json.loads((FIXTURES / "migrations" / "numbers.json").read_text())
RENAMED = {"steps", "flags"}


def load(name):
    return tp.load(FIXTURES / "migrations" / f"{name}.nc")


@pytest.mark.parametrize("name", NUMBERS)
def test_a_format_1_file_keeps_its_numbers_and_saves_again(name, tmp_path):
    saved, loaded = NUMBERS[name], load(name)
    new = DATA.head(6).assign(g="-", h="unknown") if name == "untidy" else DATA.head(6)
    loaded.save(tmp_path / "again")
    for fit in (loaded, tp.load(tmp_path / "again")):
        assert_allclose(fit.predict(new), saved["predictions"], rtol=1e-6)
        if name != "average":
            assert_allclose(without_p_values(fit.summary()), np.array(saved["summary"]), rtol=1e-6)
            assert (list(fit.summary().index) == saved["names"]) == (name not in RENAMED)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("difference", "y ~ . - rowname - g"),
        ("nested_flag", "k ~ mark + flag/x"),
        ("steps", "y ~ (0 + I(1 * (x / z > 0)) + mark | g) + z:I(1 * (x > 0))"),
        ("precedence", "y ~ I(k == (1 & flag)) + scale((~mark) * x) + I(((x > 0) | flag))"),
    ],
)
def test_the_model_is_restated(name, formula):
    assert load(name).model.formula == formula


@pytest.mark.parametrize("name", ["difference", "flags", "nested_flag", "splines", "margins"])
def test_a_migrated_fit_updates(name):
    fit = load(name)
    updated = fit.update(DATA.tail(12))
    assert updated.observations == fit.observations + 12
    if name == "splines":  # their knots and columns are learned anew, as in a refit
        fit = tp.fit_map(fit.model, pd.concat([DATA.head(48), DATA.tail(12)]))
    assert updated.summary().index.equals(fit.summary().index)
