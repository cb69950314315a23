"""Fits as text for a terminal, and as HTML for a notebook."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from triptych.errors import Finding
from triptych.models.protocol.problem import Problem

METHOD_NAMES = {"ml": "Maximum likelihood", "map": "Maximum a posteriori", "bayes": "Bayes"}
SHORT_NAMES = {"ml": "ML", "map": "MAP", "bayes": "Bayes"}
PLUG_IN = (
    "ML and MAP predict by plugging in the estimate, so their `lower` and `upper` leave out the "
    "uncertainty in the parameters."
)
_MOST_LINES = 60
_FORMATS = {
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
        name = values.name[-1] if isinstance(values.name, tuple) else values.name
        return values.map(_FORMATS[name].format if name in _FORMATS else number)

    return table.apply(column) if len(table) else table


@dataclass(frozen=True)
class Printout:
    title: str
    problem: Problem
    table: pd.DataFrame
    notes: Sequence[str]
    priors: Mapping[str, Any]
    findings: Sequence[Finding]

    def _heading(self) -> list[str]:
        return [
            f"{self.title}, on {self.problem.count:,.10g} observations",
            repr(self.problem.model),
        ]

    def _shown(self) -> tuple[pd.DataFrame, list[str]]:
        hidden = len(self.table) - _MOST_LINES
        notes = [f"{hidden:,} more rows are in `summary()`."] * (hidden > 0) + list(self.notes)
        table = formatted(self.table.head(_MOST_LINES))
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
            "\n".join(self._heading()),
            table.to_string(),
            "\n".join(textwrap.fill(note, 96) for note in notes),
            "\n  ".join(["Priors", *priors]) if priors else "",
            "\n".join(textwrap.fill(f"! {f}", 96, subsequent_indent="  ") for f in self.findings),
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
