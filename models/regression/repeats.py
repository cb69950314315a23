"""Fewer rows that have the same likelihood."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from triptych.models.numerics.arrays import Array
from triptych.models.regression.response import Response
from triptych.models.terms.grouping import Grouping
from triptych.models.terms.predictor import Linear, Predictor


def distinct(keys: Array) -> tuple[Array, Array]:
    """A code for each key, and one row that stands for each code."""
    codes, values = pd.factorize(keys)
    example = np.empty(len(values), dtype=np.intp)
    example[codes] = np.arange(len(codes))
    return codes, example


def merged(
    predictors: list[Predictor], rows: Response, groupings: Sequence[Grouping] = ()
) -> tuple[list[Predictor], Response, list[Grouping]]:
    """Identical rows as one with their total weight, if many repeat. A sample may tell that."""
    same = predictors, rows, list(groupings)
    linear = {id(own.matrix): own for own in predictors if isinstance(own, Linear)}.values()
    if not all(isinstance(own.matrix, np.ndarray) for own in linear):
        return same
    columns = [rows.y, rows.size, *(column for own in linear for column in own.matrix)]
    columns += [np.clip(own.offset, -1e3, 1e3) for own in linear if own.offset is not None]
    columns += [column for own in groupings for column in (own.codes, *own.design)]
    mix = np.random.default_rng(0).uniform(1, 2, len(columns))

    def keys(chosen: slice) -> Array:
        return np.asarray(sum(x * column[chosen] for x, column in zip(mix, columns, strict=True)))

    sample = keys(slice(None, None, 1 if groupings else max(1, len(rows.y) // 4000)))
    if len(pd.unique(sample)) > 0.8 * len(sample):
        return same
    codes, example = distinct(keys(slice(None)))
    columns += [own.offset for own in linear if own.offset is not None]
    if not all((column[example][codes] == column).all() for column in columns):
        return same
    return (
        [own.take(example) for own in predictors],
        rows.take(example, np.bincount(codes, rows.weights)),
        [own.take(example) for own in groupings],
    )


def rotated(
    predictors: list[Predictor], rows: Response, groupings: Sequence[Grouping]
) -> tuple[list[Predictor], Response, list[Grouping]]:
    """For least squares with one sigma, which no rotation of the rows changes.

    By Gram–Schmidt, the rows that share all their groups become one for each distinct column of Z.
    What is left has no Z, and becomes one triangle. Weights keep the count of observations, and
    precisions are taken into the rows.
    """
    (mean, *others), cells = predictors, np.zeros(len(rows.y), dtype=np.intp)
    for grouping in groupings:
        cells, example = distinct(cells * len(grouping.levels) + grouping.codes)
    designs = [column for grouping in groupings for column in grouping.design]
    firsts = [next(i for i, x in enumerate(designs) if np.array_equal(x, z)) for z in designs]
    kept, places = np.unique(firsts, return_inverse=True)
    assert isinstance(mean, Linear)
    if not isinstance(mean.matrix, np.ndarray) or len(kept) * len(example) > 0.8 * len(cells):
        return merged(predictors, rows, groupings)
    y = rows.y if mean.offset is None else rows.y - mean.offset
    table = np.vstack([*(designs[i] for i in kept), mean.matrix, y])
    table *= np.sqrt(rows.weights * rows.size)
    floors, parts, owners = [1e-22 * np.bincount(cells, z * z) for z in table[: len(kept)]], [], []
    for z, floor in zip(table, floors, strict=False):
        squares = np.bincount(cells, z * z)
        unit = z * np.where(live := squares > floor, squares**-0.5, 0)[cells]
        along = np.array([np.bincount(cells, unit * column) for column in table])
        for column, own in zip(table, along, strict=True):
            column -= own[cells] * unit
        parts.append(along[:, live])
        owners.append(example[live])
    rest = np.linalg.qr(table[len(kept) :].T, "r").T
    table = np.hstack([*parts, np.pad(rest, ((len(kept), 0), (0, 0)))])
    owner = np.concatenate([*owners, np.zeros(rest.shape[1], dtype=np.intp)])
    weights = np.full(len(owner), rows.weights.sum() / len(owner))
    table /= np.sqrt(weights)
    Z = np.split(table[places], np.cumsum([len(grouping.design) for grouping in groupings])[:-1])
    return (
        [Linear(table[len(kept) : -1], mean.places), *others],
        Response(table[-1], np.ones(len(owner)), weights),
        [replace(g, codes=g.codes[owner], design=z) for g, z in zip(groupings, Z, strict=True)],
    )
