"""Fits as text for a terminal, and as HTML for a notebook."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from triptych.errors import Finding
from triptych.inference.result import Estimate, Result
from triptych.models.protocol.problem import Problem

METHOD_NAMES = {"ml": "Maximum likelihood", "map": "Maximum a posteriori", "bayes": "Bayes"}
SHORT_NAMES = {"ml": "ML", "map": "MAP", "bayes": "Bayes"}
PLUG_IN = (
    "ML and MAP predict by plugging in the estimate, so their `lower` and `upper` leave out the "
    "uncertainty in the parameters."
)
_MOST_LINES, _WIDTH = 60, 100
_FORMATS = {
    "p_value": "{:.2g}",
    "edf": "{:.2f}",
    "r_hat": "{:.3f}",
    "ess_bulk": "{:.0f}",
    "ess_tail": "{:.0f}",
    "mcse": "{:.2g}",
    "contraction": "{:.2f}",
}


def number(value: float) -> str:
    """Four significant digits, and all the digits of a number in the thousands."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def formatted(table: pd.DataFrame) -> pd.DataFrame:
    def column(values: pd.Series) -> pd.Series:
        written = values.map(_FORMATS[values.name].format if values.name in _FORMATS else number)
        return written.mask(values.isna() & (values.name in ("p_value", "edf")), "")

    return table.apply(column) if len(table) else table


def _with_interval(estimate: float, lower: float, upper: float) -> str:
    """To about a hundredth of the interval's width, so that methods that differ print apart."""
    values, width = (estimate, lower, upper), upper - lower
    if width == 0:
        return number(estimate)
    written = [number(value) for value in values]
    if 0 < width < np.inf:
        last = int(np.floor(np.log10(width / 100)))
        size = int(np.floor(np.log10(np.nanmax(np.abs(values)))))
        if last >= -6 and size < 7:
            written = [f"{x:.{max(-last, 0)}f}" for x in values]
        else:
            written = [
                f"{x:.{min(max(size - last, 1), 14)}e}".replace("e-0", "e-").replace("e+0", "e")
                for x in values
            ]
    return "{} ({}, {})".format(*written)


def with_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """From the columns (method, statistic) to one of text for each method."""
    columns = {
        f"{SHORT_NAMES[method]} (95% interval)": [
            _with_interval(*row) for row in table[method][["estimate", "lower", "upper"]].to_numpy()
        ]
        for method in table.columns.unique("method")
    }
    return pd.DataFrame(columns, table.index)


def edf_notes(table: pd.DataFrame) -> list[str]:
    if "edf" not in table.columns.unique("statistic"):
        return []
    edf = table.xs("edf", axis=1, level="statistic").dropna(how="all").head(12)
    curves = (
        f"{name[3:-1]} {', '.join(map('{:.1f}'.format, row))}" for name, row in edf.iterrows()
    )
    return [f"Effective degrees of freedom, by method: {'; '.join(curves)}."]


def _within_width(table: pd.DataFrame) -> str:
    """Long names get a line of their own; and if need be, so does each column."""
    text: str = table.to_string()
    if max(map(len, text.splitlines())) <= _WIDTH:
        return text
    names = [", ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in table.index]
    head, *cells = table.to_string(index=False).splitlines()
    room = _WIDTH - len(head) - 2
    if room < 2:
        stacked = [row.to_string().replace("\n", "\n  ") for _, row in table.iterrows()]
        return "\n".join(
            f"{_wrapped(name)}\n  {own}" for name, own in zip(names, stacked, strict=True)
        )
    room = max((len(name) for name in names if len(name) <= room), default=0)
    lines = [
        f"{name:{room}}  {own}" if len(name) <= room else f"{_wrapped(name)}\n{'':{room}}  {own}"
        for name, own in zip(["", *names], [head, *cells], strict=True)
    ]
    return "\n".join(lines)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH - 4, subsequent_indent=indent, break_on_hyphens=False)


@dataclass(frozen=True)
class Printout:
    title: str
    problem: Problem
    table: pd.DataFrame
    notes: Sequence[str]
    priors: Mapping[str, Any]
    findings: Sequence[Finding]
    written: Callable[[pd.DataFrame], pd.DataFrame] = formatted

    def _heading(self) -> list[str]:
        problem = self.problem
        rows = (
            problem.data is not None
            and problem.outcome.weights
            and f" in {len(problem.data):,} rows"
        )
        return [
            f"{self.title}, on {problem.count:,.10g} observations{rows or ''}",
            repr(problem.model),
        ]

    def _shown(self) -> tuple[pd.DataFrame, list[str]]:
        hidden = len(self.table) - _MOST_LINES
        notes = [f"{hidden:,} more rows are in `summary()`."] * (hidden > 0) + list(self.notes)
        table = self.written(self.table.head(_MOST_LINES))
        return table.rename_axis(
            index=None if table.index.nlevels == 1 else table.index.names,
            columns=[None] * table.columns.nlevels,
        ), notes

    def _prior_lines(self) -> list[str]:
        lines = repr(self.priors).splitlines() if self.priors else []
        return lines[:_MOST_LINES] + ["... and more in `priors`"] * (len(lines) > _MOST_LINES)

    def text(self) -> str:
        table, notes = self._shown()
        priors = self._prior_lines()
        paragraphs = [
            "\n".join(_wrapped(line, "    ") for line in self._heading()),
            table.to_string() if self.written is formatted else _within_width(table),
            "\n".join(map(_wrapped, notes)),
            "\n  ".join(["Priors", *(_wrapped(x, "      ") for x in priors)]) if priors else "",
            "\n".join(_wrapped(f"! {finding}", "  ") for finding in self.findings),
        ]
        return "\n\n".join(filter(None, paragraphs))

    def html(self) -> str:
        (title, model), (table, notes), priors = self._heading(), self._shown(), self._prior_lines()
        parts = [
            f"<p><strong>{escape(title)}</strong><br><code>{escape(model)}</code></p>",
            table.to_html(escape=True, border=0),
            *(f"<p>{escape(note)}</p>" for note in notes),
            f"<p><strong>Priors</strong></p><pre>{escape('\n'.join(priors))}</pre>" * bool(priors),
            *(
                f"<p>⚠ <strong>{escape(f.code)}</strong>: {escape(f.message)}</p>"
                for f in self.findings
            ),
        ]
        # The classes keep a notebook from reading dollar signs in names as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def of_result(result: Result, table: pd.DataFrame, findings: Sequence[Finding]) -> Printout:
    problem, method, sampler = result.problem, result.method, getattr(result, "sampler", None)
    how = {None: "", "exact": ", exact"}.get(sampler)
    if how is None:
        chains, draws, _ = result.draws().shape
        how = f", {chains} chains of {draws:,} draws by the {sampler} sampler"
    reml = method == "ml" and bool(problem.model.arguments().get("reml"))
    notes = [*problem.outcome.notes, *[PLUG_IN] * (method != "bayes")]
    if isinstance(result, Estimate) and not problem.prior.ambiguity:
        kind = "Restricted log" if reml and problem.curves is None else "Log"
        notes.insert(0, f"{kind} likelihood {result.log_likelihood:.6g}.")
    title = "Restricted maximum likelihood" if reml else METHOD_NAMES[method] + how
    if "p_value" in table and table["p_value"].isna().all():
        table = table.drop(columns="p_value")
    priors = {} if method == "ml" else problem.prior.by_name
    return Printout(title, problem, table, notes, priors, findings)


def with_parameters(distribution: Any) -> Any:
    """A frozen SciPy distribution, or a list of them, that prints its parameters."""
    if isinstance(distribution, list):
        return [with_parameters(each) for each in distribution]

    def written(value: Any) -> str:
        return np.array2string(
            np.asarray(value), separator=", ", threshold=12, formatter={"all": "{:.6g}".format}
        )

    if hasattr(distribution, "args"):
        name, values, named = distribution.dist.name, distribution.args, distribution.kwds
    else:
        name, named = type(distribution).__name__.removesuffix("_frozen"), {}
        values = getattr(distribution, "_shapes", None) or (distribution.alpha,)
    arguments = [*map(written, values), *(f"{key}={written(v)}" for key, v in named.items())]
    text = f"{name}({', '.join(arguments)})"
    kind, state = type(distribution), vars(distribution)
    methods = {
        "__repr__": lambda _: text,
        "__reduce__": lambda _: (with_parameters, (distribution,)),
    }
    printable: Any = object.__new__(type(kind.__name__, (kind,), methods))
    vars(printable).update(state)
    return printable
