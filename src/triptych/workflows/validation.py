"""The three methods, scored on rows that they have not seen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triptych import limits, seeds
from triptych.errors import DataError, Finding, ModelError, TriptychError, warn
from triptych.fitting import checked
from triptych.inference.comparing.loo import summed
from triptych.inference.predicting import prediction
from triptych.inference.sampling.settings import Sampling
from triptych.models.data import tables
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.problem import Model
from triptych.results.side_by_side import METHODS, Triptych, learn_all
from triptych.runtime import numerics
from triptych.workflows.jobs import run_jobs

type Split = tuple[Array, Array]

_SAMPLING = Sampling(draws=1000)
_SERIOUS = ("not_converged", "divergences", "low_ess", "multimodal", "separation", "unreliable")


@dataclass(frozen=True, eq=False)
class _Scores:
    """By method and row. NaN where a method could not score the row."""

    log_density: Array
    squared_error: Array
    weights: Array
    sampling_weights: Array
    loss: str
    findings: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, fits: Triptych, new: pd.DataFrame) -> _Scores:
        rows, findings = fits._problem.rows(new, scored=True), list[Finding]()
        log_density, squared_error = np.full((2, len(METHODS), len(new)), np.nan)
        outcome = fits._problem.outcome
        weights = [
            tables.numbers_or_ones(new, x) for x in (outcome.weights, outcome.sampling_weights)
        ]
        for m, method in enumerate(METHODS):
            if method in fits.methods and rows.usable.any():
                forecast = fits[method]._result.forecast(rows)
                log_density[m], doubts = fits[method]._scores(rows)
                findings += [f for f in doubts if f.code == "unreliable"]
                errors = (prediction.means(forecast)[rows.usable].T - rows.observed) ** 2
                squared_error[m, rows.usable] = (
                    errors.sum(axis=0) if rows.classes else errors.mean(axis=0)
                )
        loss = "brier" if rows.classes or rows.binary else "rmse"
        return cls(log_density, squared_error, weights[0], weights[1], loss, tuple(findings))

    @classmethod
    def joined(cls, parts: Sequence[_Scores]) -> _Scores:
        arrays = (
            np.concatenate([getattr(p, name) for p in parts], axis=-1)
            for name in ("log_density", "squared_error", "weights", "sampling_weights")
        )
        log_density, squared_error, weights, sampling_weights = arrays
        return cls(log_density, squared_error, weights, sampling_weights, parts[0].loss)

    def table(self) -> pd.DataFrame:
        """Over the rows that all methods could score. One that misses most of them is left out."""
        scored = ~np.isnan(self.log_density) & (self.weights > 0)
        live = scored.sum(axis=1) > scored.any(axis=0).sum() / 2
        common = scored[live].all(axis=0) & live.any()
        log_density, weights = self.log_density[:, common], self.weights[common]
        log_density[~live] = np.nan
        shares = self.sampling_weights[common]
        shares = shares * (weights.sum() / (weights @ shares))
        totals = np.array([summed(row, weights, shares) for row in log_density])
        best = log_density[np.argmax(np.nan_to_num(totals[:, 0], nan=-np.inf))]
        differences = np.array([summed(row - best, weights, shares) for row in log_density])
        seen = ~np.isnan(errors := self.squared_error[:, common]) * weights * shares
        loss = np.where(
            live,
            (np.nan_to_num(errors, posinf=np.inf) * seen).sum(axis=1) / seen.sum(axis=1),
            np.nan,
        )
        columns = {
            "elpd": np.where(live, totals[:, 0], np.nan),
            "se": totals[:, 1],
            "elpd_diff": np.where(live, differences[:, 0], np.nan),
            "diff_se": differences[:, 1],
            self.loss: np.sqrt(loss) if self.loss == "rmse" else loss,
            "scored": weights.sum(),
            "skipped": self.weights[~common].sum(),
        }
        return pd.DataFrame(columns, pd.Index(METHODS, name="method"))


def _score_split(
    model: Model, train: pd.DataFrame, tests: list[pd.DataFrame], seed: int
) -> tuple[list[_Scores], tuple[Finding, ...]]:
    """Everything that is learned, codings and default priors too, comes from `train` alone."""
    try:
        fits = learn_all(model.bind(train), _SAMPLING, seed, inner=True)
        scores = [_Scores.of(fits, test) for test in tests]
        return scores, (*fits.diagnostics, *scores[0].findings)
    except TriptychError as error:
        raise type(error)(f"With {len(train):,} of the rows for training: {error}") from error


def _findings(by_job: Sequence[tuple[Finding, ...]], table: pd.DataFrame) -> list[Finding]:
    every = [
        {f.code: f for f in reversed(own) if f.code in (*_SERIOUS, "no_estimate")} for own in by_job
    ]
    counts, examples = (
        Counter(code for own in every for code in own),
        {c: f for own in every for c, f in own.items()},
    )
    found = [
        Finding(code, f"In {n} of {len(by_job)} fits. {examples[code].message}")
        for code, n in counts.items()
    ]
    if table["skipped"].any():
        message = (
            "Some held-out rows could not be predicted, as their level was not in the training "
            "rows. They are left out for all methods alike, and counted in `skipped`."
        )
        found.append(Finding("unseen_level", message))
    return found


def _group_codes(data: Any, groups: Any, table: tables.Table) -> Array | None:
    if groups is None:
        return None
    values = (
        tables.column(tables.as_frame(data), groups)
        if isinstance(groups, str)
        else pd.Series(groups, name="groups")
    )
    if len(values) != len(table.kept):
        raise DataError(f"`groups` has {len(values):,} values for {len(table.kept):,} rows.")
    values = tables.as_factor(values[table.kept])
    tables.refuse_rows(values.isna().to_numpy(), values, "every row needs a group")
    return np.asarray(values.cat.codes)


def _splits(
    folds: Any, frame: pd.DataFrame, outcome: Sequence[str], codes: Array | None, rng: Random
) -> list[Split]:
    if hasattr(folds, "split") and not isinstance(folds, str):
        y = tables.as_factor(frame[outcome[0]]).cat.codes.to_numpy() if outcome else None
        try:
            return list(folds.split(frame, y, **({} if codes is None else {"groups": codes})))
        except ValueError as error:
            raise ModelError(
                f"The splitter {type(folds).__name__} refused these rows: {error}"
            ) from error
    units = np.arange(len(frame)) if codes is None else np.unique(codes, return_inverse=True)[1]
    count, available = limits.whole(folds, "folds", 2), units.max() + 1
    if count > available:
        kind = "rows" if codes is None else "groups"
        raise ModelError(
            f"`folds` is {count}, but there are only {available} {kind}. Use fewer folds."
        )
    fold = rng.permutation(available)[units] % count
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(count)]


def _prepare(
    model: Model, data: Any, folds: Any, groups: Any, rng: Random
) -> tuple[pd.DataFrame, list[Split]]:
    table = checked(model).clean(data)
    if table.frame.empty:
        raise DataError("There are no rows to fit.")
    problem = model.bind(table.frame)  # bad input fails here, in its own words, and not in a fold
    if not hasattr(folds, "split") and problem.covariates.depends_on_order:
        raise ModelError(
            "This model depends on the order of its rows, which random folds would break. Put "
            "positions and lags in columns, or use scikit-learn's TimeSeriesSplit as `folds`."
        )
    warn((*table.findings, *problem.findings))
    codes = _group_codes(data, problem.outcome.cluster if groups is None else groups, table)
    return table.frame, _splits(folds, table.frame, problem.outcome.columns, codes, rng)


@numerics()
def cross_validate(
    model: Model,
    data: Any,
    folds: Any = 10,
    groups: Any = None,
    seed: seeds.Seed = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """How well ML, MAP and Bayes predict held-out rows.

    Parameters
    ----------
    folds
        A number of random folds, or a scikit-learn splitter.
    groups
        A column's name, or a value for each row. Each group is held out whole. By default, the
        model's `cluster`.
    n_jobs
        Workers, as joblib counts them. The results do not depend on it.

    Returns
    -------
    pandas.DataFrame
        By method: `elpd`, the summed log predictive density, and its `se`; `elpd_diff` from the
        best method and its paired `diff_se`; `rmse` or `brier`; and how many observations were
        `scored` and `skipped`.

    Examples
    --------
    >>> scores = tp.cross_validate(tp.BetaBinomial(1, 1), [1] * 9 + [0], folds=10)
    >>> scores["elpd"].round(2).to_dict()
    {'ml': -inf, 'map': -inf, 'bayes': -4.2}
    """
    rng = seeds.generator(seed)
    frame, splits = _prepare(model, data, folds, groups, rng)
    jobs = (
        (model, frame.iloc[a], [frame.iloc[b]], own)
        for (a, b), own in zip(splits, seeds.children(rng, len(splits)), strict=True)
    )
    scores, findings = zip(*run_jobs("Folds", _score_split, jobs, len(splits), n_jobs), strict=True)
    table = _Scores.joined([held_out for [held_out] in scores]).table()
    warn(_findings(findings, table))
    return table


@numerics()
def learning_curve(
    model: Model,
    data: Any,
    sizes: Sequence[int] | None = None,
    folds: Any = 5,
    groups: Any = None,
    seed: seeds.Seed = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """The scores of `cross_validate`, in and out of sample, as the training rows grow.

    Parameters
    ----------
    sizes
        Numbers of training rows, taken at random from each fold's. By default six, up to them all.
    folds, groups, seed, n_jobs
        As in `cross_validate`.

    Returns
    -------
    pandas.DataFrame
        By number of `rows` and method, all for one observation so that sizes compare: `elpd` held
        out, with `se`, `elpd_diff` and `diff_se`; `train_elpd`; and the loss, out and in.

    Examples
    --------
    >>> curve = tp.learning_curve(tp.GammaPoisson(1, 1), [3, 1, 4, 1, 5] * 8, [4, 32], seed=1)
    >>> curve["elpd"].unstack().shape
    (2, 3)
    """
    rng = seeds.generator(seed)
    frame, splits = _prepare(model, data, folds, groups, rng)
    most = min(len(train) for train, _ in splits)
    if sizes is None:
        least = min(max(10, 2 * int(model.bind(frame).layout.shown.sum())), most // 2 + 1)
        sizes = np.geomspace(least, most, 6).round().astype(int).tolist()
    sizes = sorted({limits.whole(size, "sizes", 1) for size in sizes})
    if not sizes or sizes[-1] > most:
        raise ModelError(
            f"`sizes` must be numbers of training rows, of which the folds have {most:,}."
        )
    shuffled = [(rng.permutation(train), test) for train, test in splits]
    cuts = [(np.sort(train[:size]), test) for size in sizes for train, test in shuffled]
    jobs = (
        (model, frame.iloc[a], [frame.iloc[b], frame.iloc[a]], own)
        for (a, b), own in zip(cuts, seeds.children(rng, len(cuts)), strict=True)
    )
    scores, findings = zip(*run_jobs("Fits", _score_split, jobs, len(cuts), n_jobs), strict=True)
    by_size = {}
    for i, size in enumerate(sizes):
        parts = zip(*scores[i * len(splits) : (i + 1) * len(splits)], strict=True)
        held_out, train = (_Scores.joined(part).table() for part in parts)
        held_out.iloc[:, :4] = held_out.iloc[:, :4].div(held_out["scored"], axis=0)
        held_out.insert(4, "train_elpd", train["elpd"] / train["scored"])
        held_out.insert(6, f"train_{train.columns[4]}", train.iloc[:, 4])
        by_size[size] = held_out
    table = pd.concat(by_size, names=["rows"])
    warn(_findings(findings, table))
    return table
