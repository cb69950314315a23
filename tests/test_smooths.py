"""Smooths, against mgcv and against the curves that made the data."""

import io
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from shared import codes, dataset, estimates

import triptych as tp


def wavy(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-2, 2, (2, rows))
    f, g = np.sin(2 * x), rng.choice(["a", "b"], rows)
    y, k = f + rng.normal(0, 0.5, rows), rng.poisson(np.exp(1 + f))
    return pd.DataFrame({"x": x, "z": z, "g": g, "y": y, "k": k, "e": rng.normal(size=rows)})


def mgcv(formula, family, data, new, directory):
    data.to_csv(directory / "data.csv")
    new.to_csv(directory / "new.csv")
    script = f"""
        fit <- mgcv::gam({formula}, {family}, read.csv("data.csv"), method = "REML")
        p <- predict(fit, read.csv("new.csv"), se.fit = TRUE)
        write.csv(data.frame(p, edf = summary(fit)$edf, sigma = sqrt(fit$sig2)), "")"""
    run = subprocess.run(["Rscript", "-e", script], cwd=directory, capture_output=True, check=True)
    return pd.read_csv(io.BytesIO(run.stdout))


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
def test_a_normal_smooth_is_mgcvs_inside_and_beyond_the_data(tmp_path):
    data, new = dataset("MASS/mcycle"), pd.DataFrame({"times": [-5, 10, 20, 30, 40, 70]})
    theirs = mgcv('accel ~ s(times, bs = "cr", k = 20)', "gaussian", data, new, tmp_path)
    fit = tp.fit_ml(tp.Regression("accel ~ s(times)"), data)
    ours, edf = fit.predict(new), fit.summary().at["sd(s(times))", "edf"]
    assert edf == pytest.approx(theirs["edf"][0], abs=1e-3)
    assert_allclose(ours["mean"], theirs["fit"], atol=1e-2)
    known = tp.Regression("accel ~ s(times)", priors={"sigma": theirs["sigma"][0]})  # as mgcv's are
    ours = tp.fit_ml(known, data).predict(new)
    assert_allclose(
        ours["mean_upper"] - ours["mean"], special.ndtri(0.975) * theirs["se.fit"], 1e-3
    )


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
@pytest.mark.parametrize(("family", "link"), [("poisson", np.log), ("bernoulli", special.logit)])
def test_other_families_are_mgcvs_within_a_twentieth_of_an_error(family, link, tmp_path):
    data, new = wavy(2000), pd.DataFrame({"x": np.linspace(-2, 2, 9)})
    data["k"] = data["k"] if family == "poisson" else 1 * (data["e"] < np.sin(2 * data["x"]))
    name = family.replace("bernoulli", "binomial")
    theirs = mgcv('k ~ s(x, bs = "cr", k = 20)', name, data, new, tmp_path)
    ours = tp.fit_ml(tp.Regression("k ~ s(x)", family), data).predict(new)
    assert_allclose((link(ours["mean"]) - theirs["fit"]) / theirs["se.fit"], 0, atol=0.05)


@pytest.mark.parametrize(
    ("outcome", "family", "method"),
    [("y", "gaussian", tp.fit_ml), ("k", "poisson", tp.fit_ml)]
    + [
        pytest.param(*x, tp.fit_bayes, marks=pytest.mark.slow)
        for x in (("y", "gaussian"), ("k", "poisson"))
    ],
)
def test_intervals_cover_the_curve(outcome, family, method):
    new, model = (
        {"x": (x := np.linspace(-1.9, 1.9, 30))},
        tp.Regression(f"{outcome} ~ s(x)", family),
    )
    truth, covered = np.sin(2 * x) if outcome == "y" else np.exp(1 + np.sin(2 * x)), []
    for seed in range(40):
        fit = method(model, wavy(seed=seed), *[1] * (method is tp.fit_bayes))
        table = fit.predict(new, level=0.9)
        covered.append((table["mean_lower"] < truth) & (truth < table["mean_upper"]))
    assert 0.87 < np.mean(covered) < 0.97


@pytest.mark.slow
def test_the_test_of_a_smooth_holds_its_level_and_has_power():
    model = tp.Regression("y ~ s(x) + s(z)")
    p = pd.DataFrame([tp.fit_ml(model, wavy(seed=seed)).test()["p_value"] for seed in range(150)])
    assert (p["s(x)"] < 1e-6).all()
    assert (p["s(z)"] < 0.05).sum() <= stats.binom.ppf(0.999, len(p), 0.05)


def test_a_straight_line_is_the_limit():
    data = wavy()
    data["e"] -= (basis := np.vander(data["x"], 12)) @ np.linalg.lstsq(basis, data["e"])[0]
    data["y"] = 2 * data["x"] + data["e"]
    smooth, line = (tp.fit_ml(tp.Regression(f, reml=True), data) for f in ("y ~ s(x)", "y ~ x"))
    assert not codes(smooth) and estimates(smooth)["sd(s(x))"] == 0
    assert_allclose(smooth.predict(data), line.predict(data), atol=1e-3)


def test_cyclic_curves_curves_by_a_factor_and_surfaces():
    data = wavy(600).eval("u = sin(2 * x) * (2 * (g == 'a') - 1)\nv = sin(x) * cos(z)")
    data["w"] = np.cos(np.pi * data["x"] / 2)
    for truth, right in ("u", "s(x, by=g)"), ("v", "s(x, z)"), ("w", "s(x, period=4)"):
        fit = tp.fit_ml(tp.Regression(f"{truth} + e / 4 ~ {right}"), data)
        assert (fit.predict(data)["mean"] - data[truth]).std() < 0.08
        assert len(fit.plot_smooths().axes) >= 1 + (truth != "w")
    assert_allclose(*fit.predict({"x": [-1.5, 2.5]}).to_numpy())


def test_a_curve_of_the_spread():
    data = wavy(2000)
    spread = tp.fit_ml(tp.Regression("e * exp(sin(2 * x)) ~ 1; sigma ~ s(x)"), data)
    table = spread.predict({"x": (x := np.linspace(-1.5, 1.5, 7))})
    assert_allclose(np.log((table["upper"] - table["mean"]) / 1.96), np.sin(2 * x), atol=0.15)


def test_too_small_a_basis_and_too_few_values():
    data = wavy(1000).eval("y = sin(12 * x) + e / 2")
    with pytest.warns(tp.TriptychWarning, match="small_basis"):
        tp.fit_ml(tp.Regression("y ~ s(x, k=8)"), data)
    assert not codes(tp.fit_ml(tp.Regression("y ~ s(x, k=60)"), data))
    with pytest.raises(tp.DataError, match="3 distinct values"):
        tp.fit_ml(tp.Regression("y ~ s(x)"), data.assign(x=data.index % 3))


def test_a_bayes_factor_is_the_ratio_of_two_evidences():
    data, priors = (
        wavy(),
        {"sigma": tp.Prior("HalfNormal", sigma=1), "Intercept": tp.Prior("Normal", mu=0, sigma=1)},
    )
    with pytest.warns(tp.TriptychWarning, match="default_priors"):
        fits = [
            tp.fit_bayes(tp.Regression(f, priors=priors), data, 1) for f in ("y ~ s(x)", "y ~ 1")
        ]
        ratio = fits[0].evidence().log_evidence - fits[1].evidence().log_evidence
        assert fits[0].test().at["s(x)", "log_bayes_factor"] == pytest.approx(ratio, abs=0.1)
