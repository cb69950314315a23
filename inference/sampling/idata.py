"""Results as ArviZ's labelled arrays."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from triptych.inference.predicting.forecast import Mixture
from triptych.inference.result import Result
from triptych.inference.sampling.sample import Sample
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.layout import Layout, variable_name

_MOST_POINTWISE = 25_000_000  # rows times draws; past it the log likelihood is left out


def _label(label: Any) -> Any:
    if isinstance(label, tuple):
        return ", ".join(map(str, label))
    return label if isinstance(label, Real | np.bool_) else str(label)


def as_dataset(layout: Layout, draws: Array) -> xr.Dataset:
    """From θ by chain and draw."""
    values, variables = layout.split(draws), {}
    coords = {"chain": np.arange(len(draws)), "draw": np.arange(draws.shape[1])}
    for block in layout.blocks:
        dims = [variable_name(dim) for dim in block.coords]
        variables[variable_name(block.name)] = (("chain", "draw", *dims), values[block.name].copy())
        coords |= {
            dim: np.array([*map(_label, labels)])
            for dim, labels in zip(dims, block.coords.values(), strict=True)
        }
    return xr.Dataset(variables, coords)


def from_dataset(layout: Layout, dataset: xr.Dataset) -> Array:
    parts = [dataset[variable_name(block.name)].to_numpy() for block in layout.blocks]
    return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2)


def sample_stats(sample: Sample) -> xr.Dataset:
    variables = {
        name: (("chain", "draw"), values.copy()) for name, values in sample.recorded.items()
    }
    coords = {"chain": np.arange(len(sample.chains)), "draw": np.arange(sample.chains.shape[1])}
    return xr.Dataset(variables, coords, {"sampler": sample.sampler})


def inference_data(result: Result) -> xr.DataTree:
    problem, draws = result.problem, result.draws()
    groups = {"posterior": as_dataset(problem.layout, draws)}
    if isinstance(result, Sample):
        groups["sample_stats"] = sample_stats(result)
        groups["posterior"].attrs["sampler"] = result.sampler
    observed, rows = problem.observed()
    if observed:
        groups["observed_data"] = xr.Dataset(observed)
    if isinstance(result, Sample) and rows is not None:
        weights = np.ones(rows.usable.sum()) if rows.weights is None else rows.weights
        if weights.sum() * len(result.flat) <= _MOST_POINTWISE and not (weights % 1).any():
            # A frequency counts as equal rows, each of which ArviZ must leave out on its own.
            repeats = np.repeat(np.arange(len(weights)), weights.astype(int))
            forecast = Mixture(rows, result.flat)
            pointwise = forecast.by_block(partial(rows.log_density, forecast.draws))
            name, (dims, _) = next(iter(observed.items()))
            values = ("chain", "draw", dims[0]), pointwise[repeats].T.reshape(*draws.shape[:2], -1)
            variables = {name if len(observed) == 1 else "rows": values}
            groups["log_likelihood"] = xr.Dataset(variables, groups["sample_stats"].coords)
            groups["observed_data"] = groups["observed_data"].isel({dims[0]: repeats})
    return xr.DataTree.from_dict(groups)
