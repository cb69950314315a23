"""The public description of a regression."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from triptych.errors import DataError, ModelError, choices
from triptych.models.data import tables
from triptych.models.distributions.priors import Prior, Priors
from triptych.models.families import FAMILIES
from triptych.models.formula.design import Coding
from triptych.models.formula.syntax import Formula, expand_dot, has_dot, parse
from triptych.models.protocol.problem import Model, Problem
from triptych.models.regression.problem import RegressionProblem
from triptych.models.regression.reading import SEEN, Recipe
from triptych.models.regression.structure import Structure
from triptych.models.terms.grouping import refuse_twins

_COLUMNS = ("trials", "event", "weights", "precision", "sampling_weights", "cluster")


@dataclass(frozen=True, repr=False)
class Regression(Model):
    """An outcome that depends on predictors through a linear formula.

    Parameters
    ----------
    formula
        Such as ``"y ~ x + C(site) + offset(log(days)) + (1 | patient)"``. Any other parameter of
        the family may have a formula too: ``"y ~ x; sigma ~ z"``.
    family
        The outcome's distribution: ``"gaussian"``, ``"bernoulli"``, ``"poisson"`` and others.
    link
        By default the family's usual one.
    priors
        A `Prior`, or a number that fixes the parameter, by term or parameter name.
        ``"coefficients"`` covers every slope not named. The rest get weak defaults.
    trials, weights, event
        Columns that hold a binomial's trials, how often each row is repeated, and 1 for an event
        seen or 0 for a right-censored duration.
    reml
        For a Gaussian outcome: restricted maximum likelihood takes the place of ML.
    laplace
        ML and MAP integrate group effects out by the plain Laplace approximation, as lme4 and
        glmmTMB do, and not accurately.
    precision
        A column that divides each row's variance, as R's `weights` do.
    sampling_weights
        A column of survey or inverse-probability weights, of any scale. Errors are then robust.
    robust, cluster
        Sandwich errors: by row, or by the values of a column.

    Examples
    --------
    >>> tp.Regression("low ~ age + smoke", family="bernoulli")
    Regression('low ~ age + smoke', family='bernoulli', link='logit')
    """

    formula: str
    family: str = "gaussian"
    link: str | None = None
    priors: Mapping[str, Prior | float] = field(default_factory=Priors)
    trials: str | None = None
    weights: str | None = None
    event: str | None = None
    reml: bool = False
    laplace: bool = False
    precision: str | None = None
    sampling_weights: str | None = None
    robust: bool = False
    cluster: str | None = None

    def __post_init__(self) -> None:
        for name in ("reml", "laplace", "robust"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise ModelError(f"`{name}` must be True or False, not {value!r}.")
            object.__setattr__(self, name, bool(value))
        for name in ("formula", "family", "link", *_COLUMNS):
            value = getattr(self, name)
            if not isinstance(value, str) and (value is not None or name in ("formula", "family")):
                what = "a column's name" if name in _COLUMNS else "text"
                raise ModelError(f"`{name}` must be {what}, not a {type(value).__name__}.")
        if self.family not in FAMILIES:
            raise ModelError(
                f"There is no family {self.family!r}. {choices(self.family, FAMILIES)}"
            )
        family = FAMILIES[self.family]
        object.__setattr__(self, "link", self.link or family.links[0])
        object.__setattr__(self, "priors", Priors(self.priors))
        if self.link not in family.links:
            valid = choices(self.link, family.links)
            raise ModelError(f"The {self.family} family has no link {self.link!r}. {valid}")
        formula = self._parse([])
        for role in ("trials", "event"):
            if getattr(self, role) is not None and family.size_from != role:
                takers = ", ".join(name for name, f in FAMILIES.items() if f.size_from == role)
                raise ModelError(f"`{role}` is for the families {takers}, not {self.family}.")
        if family.size_from == "trials" and self.trials is None:
            raise ModelError(
                f"The {self.family} family needs `trials`, the column with each row's number of "
                'trials. For one trial a row, use family="bernoulli".'
            )
        if self.precision and not any(own.power for own in family.auxiliaries):
            takers = ", ".join(
                n for n, f in FAMILIES.items() if any(a.power for a in f.auxiliaries)
            )
            raise ModelError(
                f"`precision` is for the families {takers}, not {self.family}. Give a "
                "count's exposure as offset(log(...)), a share's trials as trials=, repeated rows "
                "as weights=, and survey weights as sampling_weights=."
            )
        if self.sampling_weights and formula.groupings:
            raise ModelError(
                "Group effects would need sampling weights of their own, and depend on how the "
                f"rows' are scaled. Drop the group terms, and use cluster={formula.groupings[0]!r}."
            )
        names = [auxiliary.name for auxiliary in family.auxiliaries]
        for name in formula.others:
            if name not in names:
                raise ModelError(
                    f"The {self.family} family has no parameter {name!r} to give a formula. "
                    + (choices(name, names) if names else "None besides the mean can have one.")
                )
        if self.reml and self.family != "gaussian":
            raise ModelError(f"`reml` is for the gaussian family, not {self.family}.")
        if self.reml and any(side.groups for side in formula.others.values()):
            raise ModelError("`reml` needs a normal outcome, which group effects on sigma undo.")
        if formula.mean.offsets and family.reads == "classes":
            raise ModelError("A categorical outcome takes no offset: it would cancel out.")

    def _parse(self, others: list[str]) -> Formula:
        family = FAMILIES[self.family]
        reserved = {"Intercept", "coefficients", "chain", "draw", "observation"}
        reserved |= {"group_sd", "group_cor"} if "|" in self.formula else set()
        reserved |= {"smooth_sd"}
        reserved |= {auxiliary.name for auxiliary in family.auxiliaries}
        reserved |= {"cutpoints"} if family.reads == "ordered" else set()
        return parse(expand_dot(self.formula, others), frozenset(reserved))

    def _recipe(self, frame: pd.DataFrame) -> Recipe:
        formula, size = self._parse([]), self.trials or self.event
        if has_dot(self.formula):
            taken = {*formula.outcome.columns, *(getattr(self, role) for role in _COLUMNS)}
            taken |= {
                c for side in formula.sides for offset in side.offsets for c in offset.columns
            }
            taken |= {*formula.groupings}
            written = {name.strip(): name for name in formula.named}  # so `- x` removes " x "
            others = [c for c in map(str, frame.columns) if not {c, c.strip()} & taken]
            formula = self._parse([written.get(c.strip(), c) for c in others])
        return Recipe(
            formula,
            self.family,
            FAMILIES[self.family](
                str(self.link), 0, tuple(sorted(formula.others)), bool(self.precision)
            ),
            size,
            self.weights,
            self.reml,
            self.laplace,
            self.precision,
            self.sampling_weights,
            self.cluster,
            self.robust or bool(self.cluster or self.sampling_weights),
        )

    def clean(self, data: Any) -> tables.Table:
        frame = tables.as_frame(data)
        recipe = self._recipe(frame)
        table = tables.drop_missing(recipe.read(frame))
        if not recipe.weighing:
            return table
        counted = np.all([table.frame[name].to_numpy() > 0 for name in recipe.weighing], axis=0)
        kept = table.kept.copy()
        kept[np.flatnonzero(kept)[~counted]] = False
        return replace(table, frame=table.frame[counted], kept=kept)

    def bind(self, data: Any, state: Mapping[str, Any] | None = None) -> Problem:
        if state:  # the first fit has checked the names
            data = tables.as_frame(data).copy(deep=False)
            data.attrs[SEEN] = self._parse([]).named
        table = self.clean(data)
        if table.frame.empty:
            cause = "".join(f" {finding.message}" for finding in table.findings)
            raise DataError(f"There are no rows to fit.{cause}")
        coding = Coding.from_json(state["coding"]) if state else Coding()
        inherited = Priors.from_json(state["priors"]) if state else Priors()
        recipe, stated = self._recipe(table.frame), Priors(self.priors)
        if not state:
            recipe.refuse_fractions(table.frame)
        structure = Structure(recipe, table.frame, coding, stated, inherited)
        if not state:
            refuse_twins([term.grouping for term in structure.grouped])
        return RegressionProblem(self, structure, table)

    def arguments(self) -> dict[str, Any]:
        return vars(self) | {"priors": Priors(self.priors).to_json()}

    def __repr__(self) -> str:
        shown = vars(self) | {"priors": dict(self.priors)}
        options = [f"{key}={value!r}" for key, value in shown.items() if value and key != "formula"]
        return f"Regression({', '.join([repr(self.formula), *options])})"
