"""One model, fitted to each segment of a table."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triptych import seeds
from triptych.errors import DataError, Finding, TriptychError, listing, warn
from triptych.fitting import checked
from triptych.inference.sampling.settings import Sampling
from triptych.models.data import tables
from triptych.models.protocol.problem import Model
from triptych.results.side_by_side import Triptych, learn_all
from triptych.runtime import numerics
from triptych.workflows.jobs import run_jobs

_STATISTICS = ["estimate", "sd", "lower", "upper"]


class Segments(NamedTuple):
    """What `fit_each` returns."""

    table: pd.DataFrame
    """A row for each segment, method and parameter. A segment that failed has one row, with its
    `error`; `findings` holds the codes of the rest."""
    fits: dict[Hashable, Triptych]


def _fit_segment(
    model: Model, rows: pd.DataFrame, sampling: Sampling, seed: int
) -> tuple[Triptych | None, list[tuple[Any, ...]]]:
    try:
        fits = learn_all(model.bind(rows), sampling, seed, inner=True)
        lines = [
            (method, None, *[np.nan] * 4, "no_estimate", why)
            for method, why in fits.missing.items()
        ]
        for method in fits.methods:
            codes = ", ".join(dict.fromkeys(finding.code for finding in fits[method].diagnostics))
            lines += [
                (method, *line, codes, None)
                for line in fits[method].summary()[_STATISTICS].itertuples()
            ]
    except TriptychError as error:
        return None, [(None, None, *[np.nan] * 4, "", str(error))]
    return fits, lines


@numerics()
def fit_each(
    model: Model,
    data: Any,
    by: str | Sequence[str],
    n_jobs: int | None = None,
    seed: seeds.Seed = None,
    draws: int | None = None,
    chains: int = 4,
    sampler: str = "auto",
) -> Segments:
    """Fit all three methods to each segment on its own. One bad segment does not lose the others.

    Parameters
    ----------
    by
        The column, or columns, whose values mark the segments.
    n_jobs
        Workers, as joblib counts them. The results do not depend on it.
    seed, draws, chains, sampler
        As in `fit_bayes`, but with 4,000 draws in all by default, as there are many fits to hold.

    Examples
    --------
    >>> data = pd.DataFrame({"shop": list("aaabbb"), "sales": [2, 3, 1, 9, 7, 8]})
    >>> table, fits = tp.fit_each(tp.Regression("sales ~ 1", "poisson"), data, by="shop", seed=1)
    >>> np.exp(table.query("method == 'ml'").set_index("shop")["estimate"]).round(6).to_dict()
    {'a': 2.0, 'b': 8.0}
    """
    checked(model)
    sampling = Sampling(draws or Sampling(None, chains).length(False, 1), chains, sampler)
    frame, names = tables.as_frame(data), [by] if isinstance(by, str) else list(by)
    keys = tables.drop_missing(
        pd.DataFrame({name: tables.key_column(frame, name) for name in names})
    )
    groups = (
        keys.frame.reset_index(drop=True)
        .groupby(names[0] if len(names) == 1 else names, observed=True)
        .indices
    )
    if not groups:
        raise DataError(f"There are no rows with a value in {listing(names)}.")
    frame = frame[keys.kept]
    labels = [key.item() if isinstance(key, np.generic) else key for key in groups]
    jobs = [
        (model, frame.iloc[rows], sampling, own)
        for rows, own in zip(groups.values(), seeds.children(seed, len(groups)), strict=True)
    ]
    results = dict(
        zip(labels, run_jobs("Segments", _fit_segment, jobs, len(jobs), n_jobs), strict=True)
    )
    fits = {key: found for key, (found, _) in results.items() if found is not None}
    failures = {key: lines[0][-1] for key, (found, lines) in results.items() if found is None}
    if not fits:
        raise DataError(
            f"No segment could be fitted. The first said: {next(iter(failures.values()))}"
        )
    findings = list(keys.findings)
    if failures:
        message = (
            f"The segments {listing(failures)} failed; see `error`. "
            f"The first said: {next(iter(failures.values()))}"
        )
        findings.append(Finding("segment_failed", message))
    counts = Counter(
        code for found in fits.values() for code in dict.fromkeys(f.code for f in found.diagnostics)
    )
    findings += [
        Finding(code, f"In {n:,} of {len(fits):,} segments; see `findings` and those fits.")
        for code, n in counts.items()
    ]
    warn(findings)
    lines = [
        (*(key if len(names) > 1 else [key]), *line)
        for key, (_, own) in results.items()
        for line in own
    ]
    fixed = ["method", "parameter", *_STATISTICS, "findings", "error"]
    return Segments(
        pd.DataFrame(lines, columns=[*(f"`{n}`" if n in fixed else n for n in names), *fixed]), fits
    )
