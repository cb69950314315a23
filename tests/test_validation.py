"""Cross-validation, learning curves, and fits by segment."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from shared import estimates, line
from sklearn import model_selection

import triptych as tp


@pytest.mark.parametrize("splitter", [model_selection.KFold(4), model_selection.TimeSeriesSplit(3)])
def test_scores_are_those_of_fits_that_never_saw_the_fold(splitter):
    data, model = line(), tp.Regression("y ~ scale(x) + poly(z, 2)")
    table, by_hand, errors, penalised = tp.cross_validate(model, data, splitter, seed=1), [], [], []
    for train, test in splitter.split(data):
        peer = smf.ols("y ~ x + z + I(z**2)", data.iloc[train]).fit()
        errors += list(data["y"][test] - peer.predict(data.iloc[test]))
        by_hand += list(stats.norm.logpdf(errors[-len(test) :], 0, np.sqrt(peer.ssr / len(train))))
        penalised += list(tp.fit_map(model, data.iloc[train]).log_predictive(data.iloc[test]))
    expected = [
        sum(by_hand),
        np.std(by_hand, ddof=1) * len(by_hand) ** 0.5,
        np.sqrt(np.mean(np.square(errors))),
        len(errors),
    ]
    assert_allclose(table.loc["ml", ["elpd", "se", "rmse", "scored"]], expected)
    assert table.at["map", "elpd"] == pytest.approx(sum(penalised))
    assert_allclose(table["elpd_diff"], table["elpd"] - table["elpd"].max(), atol=1e-9)


def test_leave_one_out_of_a_coin():
    table = tp.cross_validate(tp.BetaBinomial(1, 1), [1] * 7 + [0] * 3, folds=10)
    assert_allclose(
        table["elpd"][["ml", "bayes"]],
        [7 * np.log(6 / 9) + 3 * np.log(2 / 9), 7 * np.log(7 / 11) + 3 * np.log(3 / 11)],
    )
    assert table.at["ml", "brier"] == pytest.approx((7 * (3 / 9) ** 2 + 3 * (7 / 9) ** 2) / 10)
    paired = np.repeat([np.log(6 / 9 * 11 / 7), np.log(2 / 9 * 11 / 3)], [7, 3])
    assert table.at["ml", "diff_se"] == pytest.approx(paired.std(ddof=1) * 10**0.5)


def test_an_unseen_level_is_skipped_for_all_and_counted():
    data = line()
    data.loc[7, "g"], data.loc[9, "x"] = "rare", np.nan
    with pytest.warns(tp.TriptychWarning, match="unseen_level: Some held-out rows"):
        table = tp.cross_validate(tp.Regression("y ~ x + g"), data, folds=5, seed=1)
    assert table[["scored", "skipped"]].to_numpy().tolist() == [[58, 1]] * 3


def test_bayes_beats_ml_where_ml_overfits_and_they_meet_with_more_rows():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 11))).add_prefix("x")
    curve = tp.learning_curve(tp.Regression("x0 ~ ."), data, [16, 400], seed=1)
    few, many = curve.loc[16], curve.loc[400]
    assert few.at["bayes", "elpd"] > few.at["ml", "elpd"] + 1
    assert few.at["ml", "train_elpd"] > few.at["bayes", "train_elpd"]
    assert np.ptp(many["elpd"]) < 0.01
    assert_allclose(many[["elpd", "train_elpd"]], -stats.norm.entropy(), atol=0.08)


@pytest.mark.parametrize(
    "options",
    [
        {"folds": 1},
        {"folds": 61},
        {"folds": "ten"},
        {"groups": "gg"},
        {"groups": [1, 2]},
        {"groups": "g"},
        {"n_jobs": 0},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(tp.TriptychError):
        tp.cross_validate(tp.Regression("y ~ x"), line(), **options)


def segmented():
    data = line(90).assign(y=lambda d: (d["y"] > 1) * 1)
    data.loc[4, "y"] = 7
    return tp.Regression("y ~ x", "bernoulli"), data


def test_one_bad_segment_does_not_lose_the_others():
    model, data = segmented()
    with pytest.warns(tp.TriptychWarning, match="segment_failed.*'b'"):
        table, fits = tp.fit_each(model, data, by="g", seed=1)
    assert list(fits) == ["a", "c"]
    assert "row 4" in table.loc[table["g"] == "b", "error"].item()
    assert_allclose(
        table.query("g == 'c' and method == 'map'")["estimate"],
        estimates(tp.fit_map(model, data[data["g"] == "c"])),
    )
    assert len(table) == 2 * 3 * 2 + 1


def test_results_do_not_depend_on_the_worker_count():
    model, data = segmented()
    serial, parallel = (tp.fit_each(model, data, by="g", seed=1, n_jobs=n) for n in (1, 2))
    assert serial.table.equals(parallel.table)
    assert serial.fits["a"].predict(data).equals(parallel.fits["a"].predict(data))
    assert tp.cross_validate(model, data.drop(4), 4, seed=1).equals(
        tp.cross_validate(model, data.drop(4), 4, seed=1, n_jobs=2)
    )
