"""A user's PyMC model bound to its data."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.distributions.continuous import FlatRV, HalfFlatRV

from triptych.errors import ModelError, NoEstimateError, choices, listing
from triptych.models import tables
from triptych.models.arrays import Array, Random, Tensor
from triptych.models.custom import hierarchy, parameters, prior_draws
from triptych.models.custom.building import builds_alike, built, signature
from triptych.models.custom.density import CustomDensity
from triptych.models.custom.integrated import IntegratedDensity
from triptych.models.custom.observables import Observables, observed_values, refuse_truncation
from triptych.models.custom.rows import CustomRows
from triptych.models.declared import Flattened, batched
from triptych.models.density import Density, Method
from triptych.models.digests import digest
from triptych.models.layout import Layout, variable_name
from triptych.models.priors import DescribedPriors
from triptych.models.protocol import Outcome, Problem, Rows, equal_tailed
from triptych.runtime import exclusive

if TYPE_CHECKING:
    from triptych.models.custom.model import Custom


class CustomProblem(Problem):
    """θ holds the free variables, then the Deterministics, then the integrated variables."""

    model: Custom
    data: pd.DataFrame

    def __init__(self, model: Custom, table: tables.Table) -> None:
        self.model, self.data, self.count = model, table.frame, len(table.frame)
        self.findings, self.dropped = table.findings, table.dropped
        declared = self.declared
        if not declared.free_RVs:
            raise ModelError("The model has no free variable to estimate.")
        if not declared.observed_RVs and "likelihood" not in model.potentials.values():
            raise ModelError("The model has no observed variable. Pass observed= to one.")
        refuse_truncation(declared, self.data)
        potentials = [potential.name for potential in declared.potentials]
        for given, valid, what in (
            (
                model.integrate,
                [rv.name for rv in declared.free_RVs if rv.dtype.startswith("float")],
                "continuous free variable",
            ),
            (model.potentials, potentials, "Potential"),
            (model.outcome or (), [*map(str, self.data.columns)], "column in use"),
        ):
            for name in (name for name in given if name not in valid):
                raise ModelError(f"The model has no {what} named {name!r}. {choices(name, valid)}")
        if unlabelled := [name for name in potentials if name not in model.potentials]:
            self.unsplit = (
                f"The Potential {listing(unlabelled)} could belong to the prior or "
                "to the likelihood. "
                f'Say which: tp.Custom(build, potentials={{{unlabelled[0]!r}: "prior"}}), '
                'or "likelihood".'
            )

    @cached_property
    def declared(self) -> pm.Model:
        return self.declare()

    def declare(self) -> pm.Model:
        return built(self.model.build, self.data)

    @cached_property
    def flat(self) -> Flattened:
        with exclusive():
            return Flattened(self.declared)

    def potentials(self, side: str) -> list[Tensor]:
        return [p for p in self.declared.potentials if self.model.potentials.get(p.name) == side]

    # Parameters

    @cached_property
    def shapes(self) -> dict[Tensor, tuple[int, ...]]:
        return parameters.shapes(self)

    @cached_property
    def to_theta(self) -> Any:
        with exclusive():
            return batched([self.flat.vector], [self.flat.joined(list(self.shapes))])

    @cached_property
    def layout(self) -> Layout:
        return parameters.layout(self)

    def group_labels(self) -> pd.MultiIndex:
        cells = [
            (block.name, label.removeprefix(block.name).strip("[]"), block.name)
            for block in self.layout.blocks
            if block.latent
            for label in block.labels
        ]
        if not cells:
            raise ModelError(
                "This model has no group effects. Name its latent variables in integrate=."
            )
        return pd.MultiIndex.from_tuples(cells, names=["factor", "level", "term"])

    # Densities

    def _density(self, method: Method) -> Density:
        model = self.declared
        if method == "bayes":
            return CustomDensity(self, None)
        latent = [rv for rv in model.free_RVs if rv.name in self.model.integrate]
        terms = [*model.observed_RVs, *self.potentials("likelihood")]
        if method == "map":
            terms = [v for v in (*model.basic_RVs, *model.potentials) if v not in latent]
        with exclusive():
            log_density = model.logp(terms, jacobian=False) + (
                model.logp(latent) if latent else 0.0
            )
        joint = CustomDensity(self, log_density, penalised=method == "map")
        return IntegratedDensity(joint, self.flat.flags(latent.__contains__)) if latent else joint

    def density(self, method: Method) -> Density:
        if method == "bayes":
            density = self._density(method)
            density.has_mode = density.smooth and not (self.model.integrate or self.population)
            return density
        if method == "ml" and self.unsplit:
            raise NoEstimateError(self.unsplit)
        density = self.likelihood if method == "ml" else self._density(method)
        if not density.smooth:
            rough = [rv.name for rv in self.declared.free_RVs if not rv.dtype.startswith("float")]
            cause = (
                f"the discrete {listing(rough)}" if rough else "an operation that has no gradient"
            )
            raise NoEstimateError(
                f"There is no mode to find by gradients, because of {cause}. Use Bayes, or sum "
                "discrete variables out, for instance with pm.Mixture."
            )
        hierarchy.vet(self, method, density)
        return density

    @cached_property
    def likelihood(self) -> Density:
        return self._density("ml")

    @cached_property
    def population(self) -> list[Tensor]:
        """The variables whose elements are draws from a population, as group effects are."""
        return hierarchy.population(self)

    def log_likelihood(self, theta: Array) -> Array:
        if self.unsplit:
            return np.full(len(theta), np.nan)
        return self.likelihood.value(self.likelihood.locate(theta))

    def log_prior(self, theta: Array) -> Array:
        model = self.declared
        terms = [rv for rv in model.free_RVs if rv.name not in self.model.integrate]
        with exclusive():
            density = CustomDensity(
                self, model.logp([*terms, *self.potentials("prior")], jacobian=False)
            )
        return density.value(density.locate(theta))

    # The prior

    @property
    def priors(self) -> Mapping[str, Any]:
        with exclusive():
            lines = {rv.name: pm.printing.str_for_dist(rv) for rv in self.declared.free_RVs}
        return DescribedPriors({name: line.partition(" ~ ")[2] for name, line in lines.items()})

    @property
    def improper(self) -> tuple[str, ...]:
        return tuple(
            rv.name for rv in self.declared.free_RVs if isinstance(rv.owner.op, FlatRV | HalfFlatRV)
        )

    def draw_prior(self, count: int, rng: Random) -> Array:
        return prior_draws.draw_prior(self, count, rng)

    @cached_property
    def prior_sample(self) -> Array:
        """NaN where the prior is improper, or PyMC has no way to draw from it."""
        try:
            return self.draw_prior(2000, np.random.default_rng(0))
        except NotImplementedError:
            return np.full((2000, self.layout.size), np.nan)

    def prior_interval(self, level: float) -> Array:
        return equal_tailed(self.prior_sample, level)

    def log_prior_mass(self, rng: Random) -> tuple[float, float]:
        return prior_draws.log_prior_mass(self, rng)

    # The data

    @cached_property
    def outcome_columns(self) -> tuple[str, ...]:
        named = [rv.name for rv in self.declared.observed_RVs if rv.name in self.data]
        return tuple(self.model.outcome or named)

    @cached_property
    def _observed_values(self) -> list[Array]:
        return observed_values(self.declared)

    @cached_property
    def outcome(self) -> Outcome:
        """Known only where the one observed variable is a column as it stands."""
        model, label = self.declared, ", ".join(rv.name for rv in self.declared.observed_RVs)
        discrete = all(not rv.dtype.startswith("float") for rv in model.observed_RVs)
        y = np.concatenate([np.zeros(0), *map(np.ravel, self._observed_values)]).astype(float)
        for name, column in self.data.items():
            for written, transform, slope in (
                ("{}", np.asarray, np.ones_like),
                ("log({})", np.log, np.reciprocal),
            ):
                if (
                    len(y) == len(column)
                    and column.dtype.kind in "iufb"
                    and np.allclose(transform(raw := column.to_numpy(float)), y, 1e-12, 0)
                ):
                    return Outcome(
                        written.format(name),
                        (name,),
                        discrete,
                        tables.fingerprint(raw),
                        np.log(slope(raw)),
                    )
        return Outcome(label, (), discrete, tables.fingerprint(y), 0.0 if discrete else None)

    @cached_property
    def observables(self) -> Observables:
        backward = observed_values(built(self.model.build, self.data.iloc[::-1]))
        observables = Observables(self, self.declared, self.data)
        for ahead, behind in zip(self._observed_values, backward, strict=True):
            if np.shape(ahead) != np.shape(behind) or not np.allclose(ahead, behind[::-1]):
                raise ModelError(
                    "`build` reorders its rows, so its predictions cannot be matched with them. "
                    "Sort the table before fitting, and not inside `build`."
                )
        return observables

    @cached_property
    def probe(self) -> Array:
        """Two unremarkable θ, no elements alike, at which to compare builds of the model."""
        flat = self.flat
        smooth = flat.flags(lambda rv: rv.dtype.startswith("float"))
        spread = np.where(
            flat.flags(lambda rv: self.declared.rvs_to_transforms[rv] is None),
            np.abs(flat.start),
            1,
        )
        nudges = np.random.default_rng(0).uniform(0.02, 0.2, (2, len(smooth))) * [[1], [1e-3]]
        return np.array(
            self.to_theta(flat.start + nudges * smooth * np.where(spread > 0, spread, 1))[0]
        )

    def depends_on_order(self) -> bool:
        start, backward = self.flat.start, self.data.iloc[::-1]
        smooth = self.flat.flags(lambda rv: rv.dtype.startswith("float"))
        [theta] = self.to_theta(
            (start + 0.1 * smooth)[None]
        )  # alike elements, whatever their codes
        ahead = self.observables.log_density(theta)
        behind = Observables(self, built(self.model.build, backward), backward).log_density(theta)
        return not np.allclose(ahead, behind[:, ::-1], equal_nan=True)

    def rows(self, new: Any, scored: bool = False) -> Rows:
        return CustomRows(self, None if new is None else tables.as_frame(new), scored)

    def state(self) -> dict[str, Any]:
        probe = self.probe.tolist()
        return {
            "columns": list(self.data.columns),
            "probe": probe,
            "witness": self.witness(self.probe),
        }

    def witness(self, theta: Array) -> list[float]:
        """Numbers that change if the model does: its density and its variables at some θ."""
        density = CustomDensity(self, None)
        points = density.locate(theta)
        return [*density.value(points).tolist(), *density.parameters(points).ravel().tolist()]

    def observed(self) -> tuple[dict[str, tuple[tuple[str, ...], Array]], Rows | None]:
        variables, model = {}, self.declared
        for rv, value in zip(model.observed_RVs, self._observed_values, strict=True):
            dims = model.named_vars_to_dims.get(rv.name) or (None,) * np.ndim(value)
            named = tuple(dim or f"{rv.name}_dim_{axis}" for axis, dim in enumerate(dims))
            variables[variable_name(rv.name)] = named, np.array(value)
        try:
            rows = self.rows(None, scored=True)
            rows.log_density(self.probe, np.arange(1))
        except ModelError:
            return variables, None
        return variables, rows if variables else None

    def extend(self, batch: Any) -> Problem:
        if not len(frame := tables.as_frame(batch)):
            return self
        return self.regrown(self.batch(frame), self.state())

    def batch(self, frame: pd.DataFrame) -> tables.Table:
        return self.model.clean(frame, list(self.data.columns))

    @cached_property
    def digest(self) -> int:
        return digest(
            {"names": self.layout.names.tolist(), "model": signature(self.declared)}, self.data
        )

    def shareable(self) -> pd.DataFrame:
        bare = super().shareable()
        return bare if builds_alike(self.model.build, bare, signature(self.declared)) else self.data
