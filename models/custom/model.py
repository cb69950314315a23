"""The public description of a user's own PyMC model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm

from triptych.errors import DataError, ModelError
from triptych.models.custom import building
from triptych.models.custom.built_model import Specification
from triptych.models.custom.checks import check_model
from triptych.models.custom.problem import CustomProblem
from triptych.models.data import tables
from triptych.models.protocol.problem import Model


@dataclass(frozen=True, repr=False)
class Custom(Model):
    """Any PyMC model with observed variables.

    Parameters
    ----------
    build
        Takes a DataFrame and returns a new ``pm.Model``. It is called again for new rows, folds
        and updates, so it must read its data from that argument alone.
    outcome
        The columns that new rows may lack; by default those named like the observed variables.
    integrate
        Continuous latent variables, such as group effects, that ML and MAP integrate out.
    potentials
        For each ``pm.Potential`` by name, whether it belongs to the ``"prior"`` or to the
        ``"likelihood"``. ML and evidence need to know.

    Examples
    --------
    >>> def build(data):
    ...     with pm.Model() as model:
    ...         pm.Bernoulli("heads", pm.Beta("p", 2, 2), observed=data["heads"])
    ...     return model
    >>> fit = tp.fit_map(tp.Custom(build), pd.DataFrame({"heads": [1] * 6 + [0] * 4}))
    >>> round(fit.summary().at["p", "estimate"].item(), 6)
    0.583333
    """

    build: Callable[[pd.DataFrame], pm.Model]
    outcome: str | Sequence[str] | None = None
    integrate: str | Sequence[str] = ()
    potentials: Mapping[str, Literal["prior", "likelihood"]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.build):
            raise ModelError(
                "Custom takes a function from a DataFrame to a pm.Model, not a "
                f"{type(self.build).__name__}, so that it can build the model for other rows."
            )
        for name in ("outcome", "integrate"):
            value = getattr(self, name)
            object.__setattr__(
                self, name, (value,) if isinstance(value, str) else tuple(value or ())
            )
        sides = self.potentials.values() if isinstance(self.potentials, Mapping) else [None]
        if any(side not in ("prior", "likelihood") for side in sides):
            raise ModelError('`potentials` must be a dict from names to "prior" or "likelihood".')
        object.__setattr__(self, "potentials", dict(self.potentials))

    def clean(self, data: Any, columns: Sequence[Any] | None = None) -> tables.Table:
        return building.clean(self.build, data, columns)

    def bind(self, data: Any, state: Mapping[str, Any] | None = None) -> CustomProblem:
        table = self.clean(data, state["columns"] if state else None)
        if not len(table.frame):
            raise DataError(f"There are no rows to fit. {table.findings[0].message}")
        check_model((problem := CustomProblem(self, Specification(**vars(self)), table)).built)
        return problem

    def restore(self, data: pd.DataFrame, state: Mapping[str, Any]) -> CustomProblem:
        """Whatever was once fitted opens, so the model is not checked again."""
        table, theta = self.clean(data, state["columns"]), np.array(state["theta"])
        problem = CustomProblem(self, Specification(**vars(self)), table)
        if theta.shape[1] != problem.layout.size or not np.allclose(
            problem.reference_values(theta), state["values"], 1e-9, 0, equal_nan=True
        ):
            raise ModelError("Its variables, priors or likelihood have changed.")
        return problem

    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "build"}

    def __repr__(self) -> str:
        options = [f"{key}={value!r}" for key, value in self.arguments().items() if value]
        return f"Custom({', '.join([getattr(self.build, '__name__', 'build'), *options])})"
