"""One self-contained HTML page, for a reader who has no Python."""

from __future__ import annotations

import base64
import hashlib
import io
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from os import PathLike
from typing import Any

import jinja2
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from triptych.errors import ModelError, TriptychError
from triptych.files.atomic import write_atomically
from triptych.models.distributions.priors import Prior
from triptych.models.protocol.problem import Problem
from triptych.plots.canvas import COLOURS
from triptych.results import printing
from triptych.results.side_by_side import Triptych
from triptych.runtime import exclusive, numerics

_MOST_ROWS, _MOST_PREDICTORS = 200, 3
_PACKAGES = ("triptych", "pymc", "pytensor", "arviz", "nutpie", "numpy", "scipy", "pandas")


def _prior_in_words(prior: Any) -> str:
    if isinstance(prior, str):
        return prior
    if not isinstance(prior, Prior):
        return f"Fixed at {prior:g}, and not estimated."
    if not prior.proper:
        return f"{prior.name}: no value is preferred to another."
    words = str(prior).removesuffix(", centred")
    if prior.name == "Normal" and "sigma" in prior.arguments:
        middle, reach = prior.arguments.get("mu", 0), 1.96 * prior.arguments["sigma"]
        low, high = (printing.number(middle + side * reach) for side in (-1, 1))
        words += f": 95% sure to lie between {low} and {high}"
    return words + ", at the predictors' centre" * bool(prior.centre) + "."


def _priors(problem: Problem) -> list[dict[str, Any]]:
    defaults = {*problem.prior.defaults}
    defaults |= {"cutpoints" for name in defaults if name.startswith("cutpoints[")}
    return [
        {"name": name, "words": _prior_in_words(prior), "default": name in defaults}
        for name, prior in problem.prior.by_name.items()
    ]


def _estimates(fits: Triptych, table: pd.DataFrame) -> Iterator[tuple[str, list[list[str]]]]:
    """Each parameter's name, with the estimate and its interval by each method."""

    def written(value: float) -> str:
        text = "none" if np.isnan(value) else printing.number(value)
        return text.replace("inf", "∞").replace("-", "−")

    for name, row in table.iterrows():
        cells = [[written(row[m, s]) for s in ("estimate", "lower", "upper")] for m in fits.methods]
        yield ", ".join(map(str, name)) if isinstance(name, tuple) else str(name), cells


def _fingerprint(problem: Problem) -> tuple[str, list[str]]:
    """SHA-256 of every column used, by name and in row order; or of the statistics kept."""
    frame = problem.shareable() if problem.data is None else problem.data
    names = [*map(str, frame.columns)]
    digest = hashlib.sha256(repr(names).encode())
    digest.update(pd.util.hash_pandas_object(frame, index=False).to_numpy().astype("<u8").tobytes())
    if problem.data is None:
        digest.update(repr((problem.count, problem.outcome.fingerprint)).encode())
    return digest.hexdigest(), [] if problem.data is None else names


def _embedded(figure: Figure) -> str:
    """As SVG whose text stays text, so that the reader's own fonts supply any script."""
    buffer = io.BytesIO()
    with exclusive(), matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "triptych"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _pictures(fits: Triptych) -> Iterator[dict[str, Any]]:
    problem = fits._problem
    wanted: dict[str, Callable[[], Figure]] = {"What the data and the priors say": fits.plot}
    for column in list(problem.covariates.numeric)[:_MOST_PREDICTORS]:
        wanted[f"Predictions against {column}"] = partial(fits.plot_predictions, column)
    if problem.curves is not None:
        wanted["The curves"] = fits.plot_smooths
    if problem.data is not None:
        wanted["Could the model have produced these data?"] = fits._last.plot_check
    if fits._last.sampler not in (None, "exact"):
        wanted["Did the sampler settle?"] = fits.plot_trace
    for heading, draw in wanted.items():
        try:
            figure = draw()
        except TriptychError as error:  # a Custom model may fit and yet refuse to predict
            yield {"heading": heading, "source": None, "reason": str(error)}
        else:
            width = round(96 * figure.get_figwidth())
            yield {"heading": heading, "source": _embedded(figure), "width": width}


def _sampling(fits: Triptych) -> str:
    if (sampler := fits._last.sampler) in (None, "exact"):
        return "Exact, in closed form" if sampler else "None"
    chains, draws, _ = fits.bayes._result.draws().shape
    return f"{chains} chains of {draws:,} draws, by the {sampler} sampler"


@numerics()
def write_report(fits: Triptych, path: str | PathLike[str], title: str | None = None) -> None:
    """The same fit gives the same bytes: the page holds no date."""
    if not isinstance(title, str | None):
        raise ModelError(f"`title` must be text, not a {type(title).__name__}.")
    problem, table = fits._problem, fits.summary()
    fingerprint, columns = _fingerprint(problem)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("triptych"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html").render(
        title=title or f"Three estimates of a model of {problem.outcome.label}",
        observations=f"{problem.count:,.10g}",
        verdict=fits._verdict(table),
        model=repr(problem.model),
        description=" ".join([problem.outcome.description, *problem.outcome.notes]),
        priors=_priors(problem),
        methods={method: printing.SHORT_NAMES[method] for method in fits.methods},
        colours=COLOURS,
        estimates=list(_estimates(fits, table.head(_MOST_ROWS))),
        parameters=len(table),
        most=_MOST_ROWS,
        findings=fits.diagnostics,
        pictures=list(_pictures(fits)),
        seed=fits.seed,
        sampling=_sampling(fits),
        fingerprint=fingerprint,
        columns=columns,
        versions={"Python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
    )
    write_atomically(path, page.encode(errors="replace"))
