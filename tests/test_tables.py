"""Untidy tables give the clean table's fit, or a message that names the cause."""

import decimal
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from shared import codes, estimates, line

import triptych as tp

MODEL = tp.Regression("y ~ x + g + flag + k")


def clean():
    return line().assign(
        x=lambda d: (d["x"] * 64).round() / 64, flag=lambda d: d["z"] > 2, k=np.arange(60) % 7
    )


def with_blank_rows(data):
    return data.reindex(np.r_[0:30, -1, -2, 30:60, -3])


HOLDERS = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "decimals": lambda d: d.assign(x=d["x"].map(decimal.Decimal)),
    "unused levels": lambda d: d.assign(g=pd.Categorical(d["g"], ["", "_", "a", "b", "c", "d"])),
    "float32": lambda d: d.astype({"x": "float32", "k": "uint8"}),
    "duplicated index": lambda d: d.set_axis([7] * 60),
    "two-level index": lambda d: d.set_index(["z", "g"], drop=False),
    "blank rows": with_blank_rows,
    "blank text": lambda d: pd.concat([d, d.head(2).assign(g=[" ", ""])]),
    "padded header": lambda d: d.rename(columns=" {} ".format),
    "polars": pl.from_pandas,
    "dict": lambda d: d.to_dict("list"),
    "junk elsewhere": lambda d: pd.concat([d, d[["z"]]], axis=1).assign(
        when=pd.NaT, note=[[1]] * 60
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_same_fit_however_the_table_is_held(name):
    expected, held = tp.fit_map(MODEL, clean()), HOLDERS[name](clean())
    fit = tp.fit_map(MODEL, held)
    pd.testing.assert_frame_equal(fit.summary(), expected.summary(), rtol=1e-9)
    assert_allclose(expected.predict(held).dropna(), expected.predict(clean()))
    assert codes(fit) == ({"rows_dropped"} if "blank" in name else set())


@pytest.mark.parametrize(
    "name",
    [
        "my x",
        "Sepal.Length",
        "km/h",
        "身高",
        "sigma",
        "Intercept",
        "log",
        "C",
        "draw",
        "a:b",
        "1",
        "it's",
        "lambda",
        "$<b>",
    ],
)
def test_awkward_column_names(name, tmp_path):
    data = line().rename(columns={"z": name})
    fit = tp.fit_bayes(
        tp.Regression(f"y ~ `{name}` + log(`{name}`) + C(g)"), data, seed=1, draws=50
    )
    expected = tp.fit_bayes(tp.Regression("y ~ z + log(z) + C(g)"), line(), seed=1, draws=50)
    assert_allclose(fit.summary(), expected.summary())
    assert fit.summary().index[1] == (
        f"`{name}`" if name in ("sigma", "Intercept", "draw", "1") else name
    )
    assert len(fit.idata.posterior.data_vars) == len(fit.pymc_model.free_RVs) == 6
    fit.save(tmp_path / "fit")
    assert tp.load(tmp_path / "fit").summary().equals(fit.summary())


def test_missing_values_drop_rows_of_used_columns_only():
    data = line()
    data.loc[[3, 5], "x"], data.loc[9, "y"], data.loc[20:, "z"] = np.nan, np.nan, np.nan
    with pytest.warns(tp.TriptychWarning, match="3 of 60 rows"):
        fit = tp.fit_ml(tp.Regression("y ~ scale(x)"), data)
    assert fit.summary().equals(tp.fit_ml(fit.model, data.drop([3, 5, 9])).summary())
    predicted = fit.predict(data)
    assert predicted.index[predicted["mean"].isna()].tolist() == [3, 5]
    assert fit.log_predictive(data).isna().sum() == 3


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (["1,5", "2,25", "3,0"], "1,5"),
        (["12 %", "3 %", "7 %"], "12 %"),
        (["1.5", "n/a", "2"], "n/a"),
        (["1", "2", "3"], "'1'"),
        (["１．５", "２．５"], "１．５"),
        (["$1,200", "$30", "$7"], r"\$1,200"),
        ([*map(str, range(19)), "oops"], "oops"),
        ([*range(19), "oops"], "oops"),
        (["2024-01-02", "2024-02-03"], "2024-01-02"),
    ],
)
def test_ambiguous_columns_are_shown(values, shown):
    data = line().assign(v=list(values) * (60 // len(values)))
    with pytest.raises(tp.DataError, match=f"'v'.*{shown}"):
        tp.fit_ml(tp.Regression("y ~ v"), data)
    assert len(tp.fit_ml(tp.Regression("y ~ C(v)"), data).summary()) == len(values) + 1


def test_ranges_and_underscores_are_ordinary_levels():
    fit = tp.fit_ml(
        tp.Regression("y ~ v"), line().assign(v=["1", "2", "3+", "<25", "__other__"] * 12)
    )
    assert fit.summary().index[1:-1].tolist() == ["v[T.2]", "v[T.3+]", "v[T.<25]", "v[T.__other__]"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d.rename(columns={"x": "X "}), "no column 'x'. Did you mean 'X '"),
        (lambda d: d.rename(columns={"z": "x"}), "2 columns are named 'x'"),
        (lambda d: d.set_index("x"), "reset_index"),
        (lambda d: pd.read_csv(io.StringIO(d.to_csv(sep=";"))), "separator"),
        (lambda d: pd.read_csv(io.StringIO("Sales,,,,\n" + d.to_csv())), "skiprows"),
        (lambda d: d.assign(x=np.inf), "'x' has inf in row 0"),
        (lambda d: d.assign(y=d["g"]), "'y' has 'a' in row 0"),
        (lambda d: d.assign(x=np.nan), "no rows.*'x'"),
        (lambda d: d.head(0), "no rows"),
        (lambda d: d.to_numpy(), "must be a DataFrame"),
    ],
)
def test_bad_tables_are_explained(change, words):
    with pytest.raises(tp.DataError, match=words):
        tp.fit_ml(tp.Regression("y ~ x"), change(line()))


@pytest.mark.parametrize(
    "twin", ["Orléans", "orléans ", "orléans.", "orle\u0301ans", "ｏｒｌéａｎｓ"]
)
def test_similar_levels_get_a_finding(twin):
    fit = tp.fit_ml(tp.Regression("y ~ g"), line().assign(g=["orléans", twin] * 30))
    assert codes(fit) == {"similar_levels"}


@pytest.mark.parametrize(
    ("failure", "success"),
    [(False, True), ("no", "yes"), ("N", "Y"), ("no", "Yes"), ("alive", "Dead")],
)
def test_two_level_outcomes(failure, success):
    data, model = line().assign(y=lambda d: (d["y"] > 1) * 1), tp.Regression("y ~ z", "bernoulli")
    labelled = data.assign(y=np.where(data["y"], success, failure))
    fit = tp.fit_ml(model, labelled)
    assert_allclose(fit.summary(), tp.fit_ml(model, data).summary())
    assert f"success is y = {success!r}" in repr(fit)
    transposed = labelled.assign(y=pd.Categorical(labelled["y"], [success, failure]))
    assert_allclose(
        estimates(tp.fit_ml(model, transposed)), estimates(fit) * (1 if success is True else -1)
    )
    assert_allclose(fit.log_predictive(transposed.head(1)), fit.log_predictive(labelled).head(1))


@pytest.mark.parametrize(("column", "value"), [("w", -1), ("n", 2.5), ("n", -1)])
def test_bad_weights_and_trials_name_the_row(column, value):
    data = pd.DataFrame({"y": [0, 1, 2], "n": 3.0, "w": 1.0}, index=list("pqr"))
    data.loc["q", column] = value
    with pytest.raises(tp.DataError, match=f"'{column}' has {value} in row 'q'"):
        tp.fit_ml(tp.Regression("y ~ 1", "binomial", trials="n", weights="w"), data)


def test_limits_are_refused_before_any_allocation():
    data = pd.DataFrame(
        {
            "y": np.arange(200_000.0),
            "id": np.arange(200_000),
            "a": np.arange(200_000) % 300,
            "b": np.arange(200_000) % 301,
        }
    )
    for formula, words in [
        ("y ~ C(id)", "only identifies"),
        ("y ~ C(id // 2):a", "in no interaction"),
        ("y ~ C(a):C(b)", "Columns of the design"),
        ("y ~ poly(a, 100000)", "limit"),
        ("y ~ " + "*".join(f"x{i}" for i in range(40)), "Terms in the formula"),
        ("y ~ (a + b + id)**50", "Terms in the formula"),
        ("y ~ a" + " + a" * 50_000, "Characters"),
    ]:
        with pytest.raises(tp.TriptychError, match=words):
            tp.fit_ml(tp.Regression(formula), data)
    with pytest.raises(tp.DataError, match="only identifies"):
        tp.fit_ml(
            tp.Regression("y ~ name"),
            data.head(500).assign(name=lambda d: "p" + d["id"].astype(str)),
        )
