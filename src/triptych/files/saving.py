"""Writing a fit: NetCDF for the arrays, JSON for the rest, and no pickle."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from triptych.errors import Finding, StorageError
from triptych.files.atomic import write_atomically
from triptych.files.format import FORMAT, STORED_CHECKS, Datasets, checksum
from triptych.inference.exact import ExactPosterior
from triptych.inference.optimising.point import PointEstimate
from triptych.inference.result import Result
from triptych.inference.sampling.idata import as_dataset, sample_stats
from triptych.inference.sampling.sample import Sample
from triptych.inference.sampling.settings import Sampling
from triptych.results.fits import Fit
from triptych.results.side_by_side import Triptych
from triptych.runtime import exclusive, numerics
from triptych.workflows.averaging import Average


def _table_bytes(table: pd.DataFrame) -> Any:
    """Arrow keeps every dtype but a mix of numbers and text, which we match as text anyway."""
    table = table.copy(deep=False)
    for name, values in table.items():
        if isinstance(values.dtype, pd.CategoricalDtype):
            levels = (
                values.cat.remove_unused_categories().cat.categories
                if len(values.cat.categories) > 2
                else values.cat.categories
            )
            mixed = len({isinstance(level, str) for level in levels}) > 1
            table[name] = values.cat.set_categories(levels).cat.rename_categories(
                [str(v) if mixed else v for v in levels]
            )
    table.attrs, buffer = {}, io.BytesIO()
    try:
        table.to_feather(buffer)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise StorageError(
            f"A column of the data cannot be stored; give it one plain type. {error}"
        ) from error
    return np.frombuffer(buffer.getbuffer(), np.uint8)


def _listed(findings: Iterable[Finding]) -> list[dict[str, str]]:
    return [{"code": finding.code, "message": finding.message} for finding in findings]


def _settings(sampling: Sampling) -> dict[str, Any]:
    return {"draws": sampling.draws, "chains": sampling.chains, "sampler": sampling.sampler}


def _stored(result: Result, home: str, groups: Datasets) -> dict[str, Any]:
    """A result's scalars. Its arrays go into `groups`, by the parameters' names."""
    layout, path = result.problem.layout, f"{home}/{result.method}"
    if isinstance(result, PointEstimate):
        groups[path] = xr.Dataset(
            {
                "estimate": ("parameter", result.reported),
                "finite_estimate": ("parameter", result.theta),
                "has_sd": ("parameter", result.known),
                "covariance_root": (("parameter", "column"), result.root),
                "null_space": (("parameter", "direction"), result.null_space.T),
            }
        )
        if (own := result.satterthwaite) is not None:
            groups[f"{path}_satterthwaite"] = xr.Dataset(
                {
                    "shift": ("shown", own.shift),
                    "covariance_root": (("shown", "column"), own.root),
                    "changes": (("step", "row", "column"), own.changes),
                }
            )
        theory = result.residual_theory
        return {
            "log_likelihood": result.log_likelihood,
            "free_parameters": result.free_parameters,
            "residual_df": theory and theory.df,
            "divisor": theory and theory.divisor,
            "before_format_3": result.before_format_3,
            "noise": theory and layout.names[theory.sigma],
        }
    if isinstance(result, Sample):
        columns = dict(zip(STORED_CHECKS, result.checks, strict=True)) | {
            "by_median": result.medians
        }
        groups[path] = xr.Dataset({name: ("parameter", x) for name, x in columns.items()})
        groups[f"{home}/posterior"] = as_dataset(layout, result.chains)
        groups[f"{home}/sample_stats"] = sample_stats(result)
        return {"sampler": result.sampler}
    if isinstance(result, ExactPosterior) and 0 < layout.size <= 100:
        groups[f"{home}/posterior"] = as_dataset(layout, result.draws())
    return {}


def _describe(fits: Mapping[str, Fit], home: str, groups: Datasets) -> dict[str, Any]:
    """Fits of one problem. Their arrays go into `groups`, under `home`."""
    problem = next(iter(fits.values()))._problem
    groups[f"{home}/data"] = xr.Dataset({"arrow": ("byte", _table_bytes(problem.shareable()))})
    return {
        "model": type(problem.model).__name__,
        "arguments": problem.model.arguments(),
        "state": problem.state(),
        "parameters": problem.layout.names.tolist() if problem.data is not None else None,
        "findings": _listed(problem.findings),
        "dropped": problem.dropped,
        "results": {
            method: {
                "values": _stored(fit._result, home, groups),
                "findings": _listed(fit._result.findings),
                "sampling": _settings(fit._sampling),
                "seed": fit.seed,
            }
            for method, fit in fits.items()
        },
    }


@numerics()
def save(saved: Fit | Triptych | Average, path: str | os.PathLike[str]) -> None:
    groups: Datasets = {}
    description: dict[str, Any] = {"kind": type(saved).__name__}
    if isinstance(saved, Fit):
        description |= _describe({saved.method: saved}, "", groups)
    elif isinstance(saved, Triptych):
        description |= _describe({method: saved[method] for method in saved.methods}, "", groups)
        description |= {
            "missing": saved.missing,
            "sampling": _settings(saved._sampling),
            "seed": saved.seed,
        }
    else:
        members = [
            [name, _describe({"bayes": fit}, f"/model_{i}", groups)]
            for i, (name, fit) in enumerate(saved.fits.items())
        ]
        description |= {
            "members": members,
            "weights": saved._weights,
            "method": saved.method,
            "findings": _listed(saved.diagnostics),
        }
    text = json.dumps(description, default=lambda value: value.item())
    attributes = {
        "triptych_format": FORMAT,
        "triptych_version": version("triptych"),
        "triptych": text,
        "sha256": checksum(text, groups),
    }
    with exclusive():
        content = xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), **groups}).to_netcdf(
            engine="h5netcdf"
        )
    write_atomically(path, content)
