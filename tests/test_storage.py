"""Saved fits."""

import io
import os
import subprocess
import sys
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from saved_cases import CASES, DATA, FEW, build
from scipy import optimize
from shared import without_p_values

import triptych as tp
from triptych.files.format import FORMAT

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_fit_is_the_saved_one(name, tmp_path):
    saved = CASES[name]()
    saved.save(tmp_path / "fit")
    loaded = tp.load(tmp_path / "fit", build=build)
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]
    assert repr(loaded) == repr(saved)
    assert loaded.diagnostics == saved.diagnostics
    pd.testing.assert_frame_equal(loaded.predict(DATA), saved.predict(DATA), rtol=1e-12)
    if name != "average":
        assert loaded.summary().equals(saved.summary())
        pd.testing.assert_frame_equal(
            loaded.update(DATA[:5]).summary(), saved.update(DATA[:5]).summary()
        )


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format_*/*.nc")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_files_from_every_release_open_whole(path):
    loaded = tp.load(path, build=build)
    assert_allclose(
        loaded.predict(DATA), np.loadtxt(path.with_suffix(".predictions.txt")), rtol=1e-6
    )
    if path.stem != "average":
        expected = np.loadtxt(path.with_suffix(".summary.txt"))
        if path.match("format_1/separated.nc"):
            # Profiles are not in the file. This end was a search that failed: see the next test.
            expected[2, 3] = np.inf
        assert_allclose(without_p_values(loaded.summary()), expected, rtol=1e-5)
        assert not loaded.update(DATA[:5]).summary().equals(loaded.summary())


def test_an_older_fit_with_groups_keeps_the_approximation_that_it_was_found_by():
    old, new = (tp.load(FIXTURES / f"format_{n}/logistic_groups.nc") for n in (2, 3))
    assert (old.model.laplace, new.model.laplace) == (True, False)
    assert old.log_likelihood_at(old.summary()["estimate"]) == pytest.approx(old.log_likelihood)


def test_the_separated_fixture_stays_separated_with_its_third_coefficient_large():
    design = tp.load(FIXTURES / "format_1/separated.nc")._problem.rows(None).predictors[0].matrix
    margins = design.T * np.where(DATA["y"] > 3.5, 1, -1)[:, None]
    bounds = [(1000, 1000) if j == 2 else (None, None) for j in range(len(design))]
    assert optimize.linprog(0 * design[:, 0], -margins, np.full(12, -20), bounds=bounds).success


def test_the_current_format_has_a_fixture_of_each_kind():
    assert {path.stem for path in (FIXTURES / f"format_{FORMAT}").glob("*.nc")} == set(CASES)


@pytest.fixture
def saved(tmp_path):
    fits = CASES["regression"]()
    fits.save(tmp_path / "fit.nc")
    return fits, tmp_path / "fit.nc"


def test_a_new_process_and_arviz_can_open_it(saved):
    fits, path = saved
    code = f"import triptych as tp; print(tp.load({str(path)!r}).bayes.predict()['mean'].sum())"
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert float(printed) == pytest.approx(fits.bayes.predict()["mean"].sum(), rel=1e-12)
    assert_allclose(
        az.summary(az.from_netcdf(path), round_to="none")["mean"], fits.bayes.summary()["estimate"]
    )


@pytest.mark.parametrize("name", ["regression", "custom"])
def test_unused_columns_and_row_labels_stay_out(name, tmp_path):
    CASES[name]().save(tmp_path / "fit")
    with xr.open_datatree(tmp_path / "fit", engine="h5netcdf") as tree:
        table = pd.read_feather(io.BytesIO(tree["data"]["arrow"].to_numpy().tobytes()))
    assert set(table.columns) == {"regression": {"y", "x", "g", "k"}, "custom": {"y", "x"}}[name]
    assert table.index.tolist() == list(range(12))
    assert b"secret" not in (tmp_path / "fit").read_bytes()


def test_bad_files_are_explained(saved, tmp_path):
    fits, path = saved
    whole, draw = path.read_bytes(), fits.idata.posterior["sigma"].to_numpy()[0, :1].tobytes()
    with xr.open_datatree(path) as tree:
        tree.attrs["triptych_format"] = 99
        newer = bytes(tree.to_netcdf(engine="h5netcdf"))
    for content, words in [
        (whole[: len(whole) // 2], "cut short"),
        (b"", "not a saved fit"),
        (b"y,x\n1,2\n", "not a saved fit"),
        (bytes(fits.idata.to_netcdf(engine="h5netcdf")), "not a fit saved by triptych"),
        (newer, "format 99.*Upgrade"),
        (whole.replace(draw, bytes(8)), "damaged"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(tp.StorageError, match=words):
            tp.load(tmp_path / "bad")
    with pytest.raises(tp.StorageError, match="No such file"):
        tp.load(tmp_path / "absent")
    with pytest.raises(tp.StorageError, match="No such file"):
        fits.save(tmp_path / "absent" / "fit")


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(OSError(28, "No space left"), tp.StorageError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch, raised, seen):
    _, path = saved
    before = path.read_bytes()

    def fail(descriptor):
        raise raised

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(seen):
        CASES["classes"]().save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_arrays_are_matched_to_parameters_by_name(tmp_path, monkeypatch):
    saved = tp.fit(tp.Regression("y ~ x + k"), DATA, **FEW)
    with monkeypatch.context() as patch:  # as if a later release held θ in another order
        swapped = saved.model.arguments() | {"formula": "y ~ k + x"}
        patch.setattr(tp.Regression, "arguments", lambda _: swapped)
        saved.save(tmp_path / "fit")
    loaded = tp.load(tmp_path / "fit")
    assert list(loaded.summary().index) == ["Intercept", "k", "x", "sigma"]
    pd.testing.assert_frame_equal(loaded.summary(), saved.summary(), check_like=True)
    pd.testing.assert_frame_equal(loaded.predict(DATA), saved.predict(DATA))


def test_a_custom_model_needs_the_same_build(tmp_path):
    CASES["custom"]().save(tmp_path / "fit")

    def variant(scale=2, power=1, name="slope"):
        def other(data):
            with pm.Model() as model:
                pm.Normal(
                    "y",
                    pm.Normal(name, 0, scale) * data["x"].to_numpy() ** power,
                    pm.HalfNormal("sigma"),
                    observed=data["y"],
                )
            return model

        return other

    assert tp.load(tmp_path / "fit", build=variant()).method == "map"
    for changed in (variant(scale=2.1), variant(power=2), variant(name="b")):
        with pytest.raises(tp.StorageError, match="no longer"):
            tp.load(tmp_path / "fit", build=changed)
    with pytest.raises(tp.StorageError, match="build="):
        tp.load(tmp_path / "fit")
