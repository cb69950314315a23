"""Predicted means averaged over rows, and a predictor's effect on those averages."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triptych import limits
from triptych.errors import DataError, Finding, ModelError, choices
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.predicting.uncertain import Range, Uncertain
from triptych.inference.questions.answers import Answer, Asking
from triptych.inference.questions.cells import Cells, knowing, listed
from triptych.inference.result import Result
from triptych.models.data import tables
from triptych.models.distributions.links import LINKS
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.covariates import Averaging, Population
from triptych.models.protocol.rows import Groups

_LABELS = {
    "difference": "{1} - {0}",
    "ratio": "{1} / {0}",
    "lift": "{1} / {0} - 1",
    "odds_ratio": "odds({1}) / odds({0})",
}


class _Means(NamedTuple):
    """Of some cells, for one observed variable or class. `lost` ones cannot be predicted."""

    values: Uncertain
    within: Range
    lost: Array


type _ByName = dict[Any, _Means]


class _Averager:
    """One fit's means. It keeps its forecast for as long as the rows take the same θ."""

    def __init__(self, result: Result, cells: Cells, groups: Groups) -> None:
        self._result, self._times, self.findings = result, len(cells.blocks), list[Finding]()
        self.covariates, self._forecast = result.problem.covariates, list[Forecast]()
        self._groups, self._idle = self.covariates.whom(groups, cells.named)

    def _of(self, averaging: Averaging) -> _ByName:
        rows, found = averaging.rows, {}
        self.findings += rows.findings
        if not rows.usable.any():
            return {}
        if not (self._forecast and self._forecast[0].serves(rows)):
            self._forecast = [self._result.forecast(rows)]
        [forecast] = self._forecast
        rows.check_means()
        unknown = forecast.cannot_tell(rows)
        lost = averaging.lost | np.isin(np.arange(averaging.count), averaging.cells[unknown])
        if unknown.any():
            message = "An aliased coefficient would decide some answers, which are NaN under ML."
            self.findings.append(Finding("aliased", message))
        for k, name in enumerate(rows.names):
            link, top = rows.range(k)
            within = Range(link, 1.0 if top is None else averaging.sums(top * averaging.weights))
            found[name] = _Means(forecast.averages(averaging, k, self._times), within, lost)
        return found

    def means(self, population: Population) -> _ByName:
        return self._of(self.covariates.averaging(population.without(self._idle), self._groups))

    def contrasts(
        self, population: Population, column: str, values: Sequence[Any], scale: str
    ) -> Iterator[_ByName]:
        averagings = self.covariates.at_values(
            population.without(self._idle), self._groups, column, values, scale == "difference"
        )
        low = self._of(next(averagings))
        for high in map(self._of, averagings):
            yield _joined(high, low, scale, _contrast)

    def slopes(self, population: Population, column: str, scale: str) -> Iterator[_ByName]:
        ends = self.covariates.nudged(population.without(self._idle), self._groups, column)
        slopes = _joined(self._of(ends[0]), self._of(ends[1]), "difference", _contrast)
        yield (
            slopes
            if scale == "difference"
            else _joined(slopes, self.means(population), scale, _growth)
        )


def _contrast(scale: str, tops: Sequence[Array]) -> Callable[[Array, Array], Array]:
    if scale == "odds_ratio":
        return lambda high, low: high / (tops[0] - high) * (tops[1] - low) / low
    return np.subtract if scale == "difference" else np.divide


def _growth(scale: str, tops: Sequence[Array]) -> Callable[[Array, Array], Array]:
    """The factor for one unit more, at the present rate: exp(d log m / dx), or of the log odds."""
    if scale == "odds_ratio":
        return lambda slope, mean: np.exp(slope / mean / (1 - mean / tops[1]))
    return lambda slope, mean: np.exp(slope / mean)


def _joined(first: _ByName, second: _ByName, scale: str, formula: Callable[..., Any]) -> _ByName:
    found = {}
    for name in (name for name in first if name in second):
        a, b = first[name], second[name]
        if scale == "odds_ratio" and not b.within.link.of_probability:
            raise ModelError('Only a probability has odds. Use scale="ratio" for this outcome.')
        tops = [np.reshape(own.within.top, (-1, 1)) for own in (a, b)]
        within = Range(LINKS["identity" if scale == "difference" else "log"])
        values = a.values.combined(b.values, formula(scale, tops))
        found[name] = _Means(values, within, a.lost | b.lost)
    return found


def _answer(
    asking: Asking,
    cells: Cells,
    groups: Groups,
    ask: Callable[[_Averager, Population], Iterator[_ByName]],
    labels: Sequence[str] = (),
    scale: str | None = None,
) -> Answer:
    """`ask` yields once for each of the `labels` of effects, or once if there are none."""
    fits = [_Averager(result, cells, groups) for result in asking.results]
    columns, null = asking.columns(bool(scale)), float(scale != "difference") if scale else None
    inner: dict[str, Sequence[Any]] = {"effect": labels} if labels else {}
    by_name: dict[Any, Array] = {}
    shape = cells.count, len(cells.settings), max(len(labels), 1), len(columns)
    limits.at_most(math.prod(shape[:3]), limits.ANSWERS, "Rows of the answer", "Ask for fewer.")
    for block in cells:
        each = zip(*(ask(fit, block.population) for fit in fits), strict=True)
        for place, found in enumerate(each):
            for k, name in enumerate(found[0]) if all(found) else ():
                parts = [own.get(name) or [*own.values()][k] for own in found]
                values = asking.summarise(
                    [part.values for part in parts], parts[0].within, null, scale == "lift"
                )
                values[np.any([part.lost for part in parts], axis=0)] = np.nan
                if name not in by_name:
                    by_name[name] = np.full(shape, np.nan)
                by_name[name][block.cells, block.setting, place] = values
    findings = [*cells.findings, *(finding for fit in fits for finding in fit.findings)]
    if not by_name:
        causes = dict.fromkeys(finding.message for finding in findings)
        raise DataError(" ".join(["None of these rows can be predicted.", *causes]))
    if len(by_name) > 1 or not (inner or cells.named):
        inner["outcome"] = list(by_name)
    values = np.stack([*by_name.values()], axis=-2).reshape(-1, len(columns))
    table = pd.DataFrame(values, cells.index(inner), columns)
    return table, findings + asking.findings(table)


def means(asking: Asking, data: Any, by: Any, at: Any, groups: Groups) -> Answer:
    cells = Cells(asking.problems, data, by, at)
    return _answer(asking, cells, groups, lambda fit, rows: iter([fit.means(rows)]))


def effects(
    asking: Asking,
    data: Any,
    by: Any,
    at: Any,
    groups: Groups,
    column: str,
    between: Any,
    scale: str,
) -> Answer:
    """A number's slope, or each level against the first, unless it is `between` two values."""
    if not isinstance(scale, str) or scale not in _LABELS:
        raise ModelError(f"`scale` cannot be {scale!r}. {choices(scale, _LABELS)}")
    covariates = knowing(asking.problems, column)
    covariates.check_effect(column, groups, between is not None)
    if between is None and covariates.numeric[column]:
        cells = Cells(asking.problems, data, by, at)
        return _answer(
            asking,
            cells,
            groups,
            lambda fit, rows: fit.slopes(rows, column, scale),
            [column],
            scale,
        )
    cells = Cells(asking.problems, data, by, at, column)
    if column in (at or {}):
        raise ModelError(
            f"{column!r} is what changes, so it cannot be in `at`. Use between=(a, b)."
        )
    values = (
        covariates.levels(column)
        if between is None
        else covariates.checked(column, listed(between))
    )
    if between is not None and (len(values) != 2 or values[0] == values[1]):
        raise ModelError(f"`between` must be two different values, from and to; got {between!r}.")
    if len(values) < 2:
        raise DataError(f"{column!r} has one level only, so it has no effect.")
    first, *others = map(tables.plain, values)
    labels = [_LABELS[scale].format(first, other) for other in others]
    return _answer(
        asking,
        cells,
        groups,
        lambda fit, rows: fit.contrasts(rows, column, values, scale),
        labels,
        scale,
    )
