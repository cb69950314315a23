"""Reading a saved fit, in this format or an earlier one."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from triptych.errors import Finding, ModelError, StorageError, TriptychError
from triptych.files import migrations
from triptych.files.atomic import as_path
from triptych.files.format import FORMAT, MODELS, STORED_CHECKS, Datasets, checksum
from triptych.inference.exact import ExactEstimate, ExactPosterior
from triptych.inference.optimising.point import PointEstimate
from triptych.inference.optimising.satterthwaite import Satterthwaite
from triptych.inference.result import Result
from triptych.inference.sampling.idata import from_dataset
from triptych.inference.sampling.sample import Sample
from triptych.inference.sampling.settings import Sampling
from triptych.models.conjugate.shares import DirichletMultinomial
from triptych.models.custom.building import Build
from triptych.models.custom.model import Custom
from triptych.models.distributions.priors import Priors
from triptych.models.protocol.density import ResidualTheory
from triptych.models.protocol.problem import Model, Problem
from triptych.models.regression.model import Regression
from triptych.results.fits import Fit
from triptych.results.side_by_side import Triptych
from triptych.runtime import exclusive, numerics
from triptych.workflows.averaging import Average


def _findings(stored: list[dict[str, str]]) -> tuple[Finding, ...]:
    return tuple(Finding(finding["code"], finding["message"]) for finding in stored)


def _model(stored: Mapping[str, Any], build: Build | None) -> Model:
    kind, arguments = MODELS[stored["model"]], dict(stored["arguments"])
    if kind is Regression:
        arguments["priors"] = Priors.from_json(arguments["priors"])
    elif kind is DirichletMultinomial and isinstance(arguments["alpha"], list):
        arguments["alpha"] = dict(arguments["alpha"])
    elif kind is Custom:
        if build is None:
            raise StorageError(
                "This file holds a Custom model, and code is never saved. "
                "Use tp.load(path, build=...)."
            )
        arguments["build"] = build
    model: Model = kind(**arguments)
    return model


def _result(
    problem: Problem,
    method: Any,
    stored: Mapping[str, Any],
    home: str,
    groups: Datasets,
    order: Any,
) -> Result:
    """`order` has the place in the file of each of θ's elements."""
    if f"{home}/{method}" not in groups:
        if method != "bayes":
            return ExactEstimate(problem, method)
        return ExactPosterior(problem, stored["seed"])
    arrays = {name: x.to_numpy()[order] for name, x in groups[f"{home}/{method}"].items()}
    values, findings = stored["values"], _findings(stored["findings"])
    if method == "bayes":
        return Sample(
            problem,
            from_dataset(problem.layout, groups[f"{home}/posterior"]),
            values["sampler"],
            {str(name): x.to_numpy() for name, x in groups[f"{home}/sample_stats"].items()},
            np.array([arrays[name] for name in STORED_CHECKS]),
            arrays["by_median"],
            findings,
        )
    names, noise = problem.layout.names.tolist(), values["noise"]
    satterthwaite = None
    if (own := groups.get(f"{home}/{method}_satterthwaite")) is not None:
        shown = np.arange(len(names))[order][: own.sizes["shown"]]
        shift, root = (own[name].to_numpy()[shown] for name in ("shift", "covariance_root"))
        satterthwaite = Satterthwaite(shift, root, own["changes"].to_numpy())
    return PointEstimate(
        problem,
        method,
        arrays["finite_estimate"],
        arrays["estimate"],
        arrays["has_sd"],
        arrays["covariance_root"],
        arrays["null_space"].T,
        values["log_likelihood"],
        values["free_parameters"],
        noise
        and ResidualTheory(
            values["residual_df"], names.index(noise), values.get("divisor", problem.count)
        ),
        findings,
        satterthwaite,
        values["before_format_3"],
    )


def _fits(
    stored: dict[str, Any], home: str, groups: Datasets, build: Build | None, format: int
) -> dict[Any, Fit]:
    table = pd.read_feather(io.BytesIO(groups[f"{home}/data"]["arrow"].to_numpy().tobytes()))
    if format == 1:
        migrations.from_format_1(stored, table, home, groups)
    if format <= 2:
        migrations.from_format_2(stored)
    try:
        problem, names = _model(stored, build).restore(table, stored["state"]), stored["parameters"]
        order: Any = slice(None)
        if names and names != problem.layout.names.tolist():
            order = pd.Index(names).get_indexer(problem.layout.names)
            if len(order) != len(names) or np.min(order) < 0:
                raise ModelError(f"Its parameters were {names[:20]}.")
    except ModelError as error:
        if stored["model"] != "Custom":
            raise
        raise StorageError(f"`build` no longer makes the model that was saved. {error}") from error
    problem.findings, problem.dropped = _findings(stored["findings"]), tuple(stored["dropped"])
    results = {
        method: _result(problem, method, own, home, groups, order)
        for method, own in stored["results"].items()
    }
    return {
        method: Fit(results[method], Sampling(**own["sampling"]), own["seed"])
        for method, own in stored["results"].items()
    }


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Datasets]:
    name = repr(str(as_path(path)))
    try:
        with (
            Path(path).open("rb") as file,
            exclusive(),
            xr.open_datatree(file, engine="h5netcdf", decode_times=False) as tree,
        ):
            attributes = dict(tree.attrs)
            ours = attributes.get("triptych_format") in range(1, FORMAT + 1)
            groups = {
                node.path: node.to_dataset(inherit=False).load()
                for node in tree.descendants
                if ours
            }
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise StorageError(f"{name} could not be read: {error.strerror}.") from error
    except Exception as error:  # HDF5 reports damage in many ways
        raise StorageError(f"{name} is not a saved fit, or it is cut short or damaged.") from error
    if "triptych_format" not in attributes:
        raise StorageError(f"{name} is a NetCDF file, but not a fit saved by triptych.")
    if not ours:
        raise StorageError(
            f"{name} is in format {attributes['triptych_format']}, from a newer triptych, and this "
            f"release reads formats up to {FORMAT}. Upgrade triptych."
        )
    if attributes.get("sha256") != checksum(str(attributes.get("triptych")), groups):
        raise StorageError(f"{name} is damaged or has been edited: its checksum does not match.")
    return json.loads(attributes["triptych"]) | {"format": attributes["triptych_format"]}, groups


@numerics()
def load(
    path: str | os.PathLike[str], build: Build | Mapping[str, Build] | None = None
) -> Fit | Triptych | Average:
    """Open what `save` wrote. No code is run from the file.

    Parameters
    ----------
    build
        The function of a `Custom` model; for an average, a dict of them by the fits' names.

    Examples
    --------
    >>> tp.fit_bayes(tp.BetaBinomial(2, 2), [1, 1, 0]).save(tmp_path / "coin.nc")
    >>> tp.load(tmp_path / "coin.nc").update([1]).posterior
    beta(5, 3)
    """
    stored, groups = _read(path)
    if stored["format"] == 1:
        migrations.name_fields(stored)

    def build_of(name: str | None) -> Build | None:
        return build.get(str(name)) if isinstance(build, Mapping) else build

    try:
        if stored["kind"] == "Average":
            fits = {
                name: _fits(own, f"/model_{i}", groups, build_of(name), stored["format"])["bayes"]
                for i, (name, own) in enumerate(stored["members"])
            }
            return Average(
                fits, tuple(stored["weights"]), stored["method"], _findings(stored["findings"])
            )
        fits = _fits(stored, "", groups, build_of(None), stored["format"])
        if stored["kind"] == "Triptych":
            return Triptych(fits, stored["missing"], Sampling(**stored["sampling"]), stored["seed"])
        return next(iter(fits.values()))
    except StorageError:
        raise
    except (TriptychError, LookupError, TypeError, ValueError) as error:
        raise StorageError(f"{os.fspath(path)!r} does not describe a sound fit: {error}") from error
