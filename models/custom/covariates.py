"""The columns of a user's model set to other values, as far as its rows allow that."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from triptych.errors import ModelError
from triptych.models.custom.built_model import BuiltModel
from triptych.models.custom.observables import Observables
from triptych.models.declared import is_discrete
from triptych.models.protocol.covariates import Averaging, Covariates, Population
from triptych.models.protocol.rows import Groups, Rows


class CustomCovariates(Covariates):
    divisible = False  # `build` may not work on a part of the rows

    def __init__(
        self,
        built: BuiltModel,
        observables: Callable[[], Observables],
        numeric: dict[str, bool],
        rows: Callable[[Any, bool, Groups], Rows],
    ) -> None:
        super().__init__(built.data, np.ones(len(built.data)), numeric, rows)
        self._built, self._observables = built, observables

    @cached_property
    def depends_on_order(self) -> bool:
        flat = self._built.flat
        point = flat.start + 0.1 * ~flat.flags(is_discrete)  # alike elements, whatever their codes
        [theta] = self._built.to_theta(point[None])
        ahead = self._observables().log_density(theta)
        behind = Observables(self._built, self.table.iloc[::-1]).log_density(theta)
        return not np.allclose(ahead, behind[:, ::-1], equal_nan=True)

    def averaging(self, population: Population, groups: Groups) -> Averaging:
        if not population.table.equals(self.table) and self.depends_on_order:
            raise ModelError(
                "This model depends on the order of its rows, so other rows would be taken for the "
                "future of the series, and not for a change to it. Use `derive`."
            )
        return super().averaging(population, groups)

    def nudged(self, population: Population, groups: Groups, column: str) -> list[Averaging]:
        """Only the means can tell whether `build` takes the column for a number, or for a code."""
        if column not in self.numeric:
            return super().nudged(population, groups, column)
        here, remedy = (
            self.averaging(population, groups),
            "Contrast two values with between=(a, b).",
        )
        try:
            ends = super().nudged(population, groups, column)
        except ModelError as error:
            raise ModelError(f"{column!r} has no slope. {remedy} {error}") from error
        if any((own.rows.usable != here.rows.usable).any() for own in ends):
            raise ModelError(f"{column!r} is a code, and has no slope. {remedy}")
        ahead, middle, behind = (self._reference(own.rows) for own in (ends[0], here, ends[1]))
        if np.abs(ahead + behind - 2 * middle).sum() > 0.1 * np.abs(ahead - behind).sum():
            raise ModelError(f"The mean jumps with {column!r}, so it has no slope. {remedy}")
        if (ahead == behind).all() and self.table[column].nunique() == 2:
            raise ModelError(f"The mean has no slope in {column!r}, which has two values. {remedy}")
        return ends

    def _reference(self, rows: Rows) -> Any:
        theta, which = self._built.reference_theta[:1], np.arange(rows.usable.sum())
        theta = rows.complete(theta, np.zeros((1, rows.unseen)))
        rows.check_means()
        return np.array([rows.means(theta, which, k) for k in range(len(rows.names))])
