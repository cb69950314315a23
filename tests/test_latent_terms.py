"""Smooths and series in every family and public call."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pair_cells import CASE_OF, Cell, Study
from pandas.testing import assert_frame_equal
from scipy import signal
from shared import codes, estimates

import triptych as tp

pytestmark = pytest.mark.filterwarnings("ignore::triptych.TriptychWarning")


def study(family, term):
    """The true effect of z is a sine, or else a series along `step` with five rows to a state."""
    s = Study(Cell(family, "plain", "default", True, False, False, None))
    data, rng = s.predictors.assign(step=lambda d: d.index // 5), s.stream(term)
    path = signal.lfilter([1.0], [1, -0.7], rng.normal(size=60))[data["step"]]
    hidden = data.assign(z=2.5 * np.sin(2 * data["z"]) if term == "s(z)" else 1.5 * path)
    data["y"] = s.law(s.truth, hidden, {}).draw(len(data), rng)
    return s, tp.Regression(f"y ~ x + {term}", family, weights="w", **s.case.options), data


@pytest.mark.parametrize("term", ["s(z)", "ar1(step)"])
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(f, marks=[pytest.mark.slow] * (f not in ("gaussian", "poisson")))
        for f in CASE_OF
    ],
)
def test_in_every_family(family, term, tmp_path):
    s, model, data = study(family, term)
    fit, new = tp.fit_map(model, data), data.tail(8).assign(step=lambda d: d["step"] + 1)
    assert not codes(fit) & {"not_converged", "aliased"}
    for name in {"x", "x[1]"} & {*s.truth}:
        row = fit.summary().loc[name]
        assert abs(row["estimate"] - s.truth[name]) < 4 * np.sqrt(2) * row["sd"]
    repeated = tp.fit_map(
        tp.Regression(model.formula, family, **s.case.options),
        data.loc[data.index.repeat(data["w"])],
    )
    assert_allclose(repeated.predict(new), fit.predict(new), 0.03, 0.01)
    fit.save(tmp_path / "fit")
    assert_frame_equal(tp.load(tmp_path / "fit").predict(new), fit.predict(new))
    assert np.isfinite(fit.log_predictive(new)).all()
    assert np.isfinite(fit.effects("x")["sd"]).all()
    assert np.isfinite(fit.simulate(new, 20, seed=1, of="mean")).all(axis=None)


@pytest.mark.slow
@pytest.mark.parametrize("term", ["s(z)", "ar1(step)", "s(z) + ar1(step | f) + (1 | g)"])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_in_every_call(family, term, tmp_path):
    _, model, data = study(family, term)
    fits, new = tp.fit(model, data, seed=1, draws=1000), data.tail(4)
    assert "not_converged" not in codes(fits)
    slopes = fits.summary().loc["x"].unstack()
    assert np.ptp(slopes["estimate"]) < 0.5 * slopes.at["bayes", "sd"]
    fits.save(tmp_path / "fit")
    assert_frame_equal(tp.load(tmp_path / "fit").predict(new), fits.predict(new))
    updated = tp.fit_ml(model, data.iloc[:-30]).update(data.iloc[-30:])
    assert_allclose(estimates(updated), estimates(fits.ml), 1e-2, 1e-3)
    assert fits.evidence().error < 0.3
    assert not tp.prior_predictive(model, data, draws=20, seed=1).isna().any(axis=None)
    assert np.isfinite(list(fits.pymc_model.point_logps().values())).all()
    assert fits.ml.test().at["x", "p_value"] == pytest.approx(slopes.at["ml", "p_value"], abs=1e-6)
    fits.report(tmp_path / "report.html")
    assert ("The curves" in (tmp_path / "report.html").read_text("utf-8")) == ("s(z)" in term)
