"""Effects of a factor, against the average of predictions and at many levels."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import triptych as tp


def table(rows, levels):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "f": [f"level {i:04}" for i in np.arange(rows) % levels],
            "h": rng.choice(["u", "v"], rows),
            "g": rng.integers(0, 8, rows),
            "x": rng.uniform(1, 2, rows),
            "w": rng.integers(1, 4, rows),
        }
    )
    mean = np.exp(data["x"] + data["g"] / 8 + np.arange(rows) % levels % 3 / 4)
    return data.assign(y=rng.poisson(mean) * (rng.random(rows) < 0.9))


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ f * h + x", "gaussian"),
        ("y ~ f * x + h", "poisson"),
        ("y ~ f * bs(x, df=4) + f:h + h:x + offset(log(x))", "poisson"),
        ("y ~ C(f, Sum) + offset(x * (f == 'level 0001'))", "poisson"),
        ("y ~ f + x + (0 + x | g) + (1 | g:f)", "poisson"),
        ("y ~ x; psi ~ f + h", "zero_inflated_poisson"),
        ("minimum(y // 6, 2) ~ f + x", "ordinal"),
    ],
)
def test_an_effect_is_the_change_in_the_average_prediction(formula, family):
    data = table(400, 4)
    fit = tp.fit_map(tp.Regression(formula, family, weights="w"), data)
    for groups in ("fitted", "typical", "population"):
        tables = [fit.predict(data.assign(f=f), groups=groups) for f in sorted(set(data["f"]))]
        means = [data["w"] @ (own if family == "ordinal" else own[["mean"]]) for own in tables]
        expected = (np.array(means[1:]) - np.array(means[0])) / data["w"].sum()
        assert_allclose(fit.effects("f", groups=groups)["estimate"], expected.ravel(), 1e-8, 1e-12)


def test_an_additive_effect_has_its_coefficients_interval():
    fit = tp.fit_ml(tp.Regression("y ~ f + x + h"), table(600, 30))
    assert_allclose(fit.effects("f"), fit.summary().filter(like="f[", axis=0), rtol=1e-6)


@pytest.mark.parametrize(("terms", "family"), [("f + x", "gaussian"), ("f * x", "poisson")])
def test_many_levels_take_about_the_memory_of_the_fit(terms, family):
    data, model = table(6000, 150), tp.Regression(f"y ~ {terms}", family)
    tp.fit_ml(model, data[:900]).effects("f")  # whatever is made once in a process
    tracemalloc.start()
    try:
        fit = tp.fit_ml(model, data)
        fitting = tracemalloc.get_traced_memory()[1]
        assert len(fit.effects("f")) == 149
        assert tracemalloc.get_traced_memory()[1] < 2 * fitting
    finally:
        tracemalloc.stop()
