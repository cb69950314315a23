"""The observed variables of a user's model, built for some rows, as functions of the fitted θ."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import HalfCauchyRV
from pymc.distributions.mixture import _HurdleRV
from pymc.distributions.moments.means import mean as closed_mean
from pymc.distributions.multivariate import LKJCorrRV
from pymc.exceptions import UndefinedMomentException
from pytensor.graph import graph_replace
from pytensor.tensor.random.basic import BetaBinomialRV

from triptych.errors import ModelError, listing
from triptych.models.custom.building import explained, run_build
from triptych.models.custom.built_model import BuiltModel
from triptych.models.custom.hierarchy import population
from triptych.models.data import tables
from triptych.models.declared import Flattened, is_discrete, stable
from triptych.models.distributions.laws import BetaBinomialLaw
from triptych.models.distributions.prior_laws import UNCOMPILED
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.numerics.graphs import Program, depends_on
from triptych.models.numerics.pointwise import batched
from triptych.runtime import exclusive, slices


def observed_values(model: pm.Model) -> list[Array]:
    with exclusive():
        values = [pt.identity(model.rvs_to_values[rv]) for rv in model.observed_RVs]
        return Program([], values)()


def _sources(
    frame: pd.DataFrame, value: Array, cast: Callable[[Array], Array] = np.asarray
) -> set[Any]:
    """The columns that an observed value, or one of its own columns, is a copy of."""
    if np.shape(value)[:1] != (len(frame),):
        return set()
    own = np.reshape(value, (len(frame), -1)).T
    numbers = {name: x.to_numpy(float) for name, x in frame.items() if x.dtype.kind in "iufb"}
    return {name for name, x in numbers.items() if (cast(x) == own).all(axis=1).any()}


def refuse_fractions(model: pm.Model, frame: pd.DataFrame) -> None:
    """PyMC would cut the fractions off a discrete variable's observations without a word."""
    for rv, value in zip(model.observed_RVs, observed_values(model), strict=True):
        if is_discrete(rv) and not _sources(frame, value):
            for name in _sources(frame, value, np.trunc):
                bad = frame[name].to_numpy() % 1 != 0
                tables.refuse_rows(bad, frame[name], f"{rv.name!r} takes whole numbers only")


def _mean(rv: Tensor) -> Tensor:
    """NaN where there is none, as the simulations of a Cauchy would average to anything."""
    if isinstance(rv.owner.op, LKJCorrRV):
        raise NotImplementedError("PyMC gives the mean of the matrix, not that of its factor.")
    try:
        return pt.constant(np.nan) if isinstance(rv.owner.op, HalfCauchyRV) else closed_mean(rv)
    except UndefinedMomentException:
        if is_discrete(rv):  # class codes have an average
            raise
        return pt.constant(np.nan)


class Observables:
    """θ is the fit's, followed by `unseen` standard normal draws for new groups' effects.

    A new element of any other variable is `unknown`: NaN, and so is whatever depends on it.
    """

    def __init__(self, built: BuiltModel, frame: pd.DataFrame) -> None:
        model = built.model if frame is built.data else run_build(built.specification.build, frame)
        self.built, self._model, self._rows = built, model, (rows := len(frame))
        self._functions: dict[tuple[str, int], Callable[..., Array] | None] = {}
        refuse_fractions(model, frame)
        self._theta, self._unknown, self.unseen = pt.dvector("theta"), pt.dscalar("unknown"), 0
        self._given: dict[Tensor, Tensor] = {}
        if [rv.name for rv in model.basic_RVs] != [rv.name for rv in built.model.basic_RVs]:
            raise ModelError(
                "`build` declares other variables for these rows than it did in fitting."
            )
        with exclusive():
            flat = built.flat if model is built.model else Flattened(model)
            shapes = Program([flat.vector], [flat.joined([rv.shape]) for rv in model.free_RVs])(
                flat.start
            )
            for rv, shape in zip(model.free_RVs, shapes, strict=True):
                self._given[rv] = self._value_of(rv, tuple(map(int, shape)))
            observed = dict(zip(model.observed_RVs, observed_values(model), strict=True))
            self._data = {
                rv: rv.type.filter_variable(pt.cast(model.rvs_to_values[rv], rv.dtype))
                for rv in observed
            }
        # An observed variable that is not an outcome, and that others depend on, is a predictor.
        for rv, value in observed.items():
            parent = any(other is not rv and depends_on(other, [rv]) for other in observed)
            outcomes = built.outcome_columns
            if parent and outcomes and _sources(frame, value).isdisjoint(outcomes):
                self._given[rv] = self._data[rv]
        self.variables = [rv for rv in observed if rv not in self._given]
        self.values = [observed[rv] for rv in self.variables]
        for rv, value in observed.items():
            if np.shape(value)[:1] != (rows,):
                raise ModelError(
                    f"The observed variable {rv.name!r} has shape {np.shape(value)}. To predict or "
                    f"score rows, its first axis must have an entry for each of the {rows:,} rows."
                )

    @property
    def reference_theta(self) -> Array:
        return np.pad(self.built.reference_theta, ((0, 0), (0, self.unseen)), constant_values=0.3)

    def _value_of(self, rv: Tensor, shape: tuple[int, ...]) -> Tensor:
        layout = self.built.layout
        block = next(block for block in layout.blocks if block.name == rv.name)
        own = self._theta[layout.spans[rv.name]]
        dims = self._model.named_vars_to_dims.get(rv.name) or (None,) * len(shape)
        axes = []
        for dim, length, labels in zip(dims, shape, block.coords.values(), strict=True):
            now = self._model.coords.get(dim)
            unique = (
                now is not None and len(set(now)) == len(now) == length and set(labels) <= set(now)
            )
            axes.append(pd.Index(now).get_indexer(labels) if unique else np.arange(len(labels)))
        if any(len(axis) > length for axis, length in zip(axes, shape, strict=True)):
            raise ModelError(
                f"{rv.name!r} has fewer elements for these rows than it had in fitting."
            )
        source = np.full(shape, -1)
        source[np.ix_(*axes)] = np.arange(block.size).reshape(block.shape)
        value, new = own[np.maximum(source, 0)], source < 0
        if new.any():
            drawn = self._unknown
            if self.built.model[rv.name] in population(self.built):
                noise = self._theta[layout.size + self.unseen + np.cumsum(new).reshape(shape) - 1]
                self.unseen += int(new.sum())
                remedy = "Give it a prior that pm.icdf has quantiles for."
                with explained(f"New elements of {rv.name!r} cannot be drawn", remedy):
                    share = pt.erfc(-noise / np.sqrt(2)) / 2
                    drawn = pm.icdf(self._conditional(rv), share, warn_rvs=False)
            value = pt.switch(new, drawn, value)
        return rv.type.filter_variable(pt.cast(value, rv.dtype))

    def _conditional(self, rv: Tensor, also: dict[Tensor, Tensor] | None = None) -> Tensor:
        """The variable with its parents set to their values."""
        known = {k: v for k, v in (self._given | (also or {})).items() if k is not rv}
        return graph_replace([rv], known, strict=False)[0]

    def _over_draws(self, output: Tensor, *others: Tensor) -> Callable[..., Array]:
        """From rows of θ, and `others` that do not vary by draw, to (draws, rows, ...)."""
        function = batched([self._theta], [stable(output)], [self._unknown, *others])

        def call(
            theta: Array, *values: Array, rows: Any = slice(None), unknown: float = np.nan
        ) -> Array:
            parts, values = slices(len(theta), 2**18 / self._rows), (np.array(unknown), *values)
            return np.concatenate([function(theta[part], *values)[0][:, rows] for part in parts])

        return call

    @cached_property
    def log_density(self) -> Callable[..., Array]:
        data, remedy = self._data, "To predict or score rows, choose another distribution."
        with exclusive(), explained("PyMC cannot compute the density row by row", remedy):
            terms = {
                rv: pm.logp(self._conditional(rv, data), data[rv], warn_rvs=False) for rv in data
            }
            for potential in self.built.potentials("likelihood"):
                terms[potential] = self._conditional(self._model[potential.name], data)
            if joint := [variable.name for variable, term in terms.items() if term.ndim == 0]:
                raise ModelError(
                    f"{listing(joint)} has one density for all rows together, as a time series "
                    "does. To predict or score rows, write each row's own, given lagged columns."
                )
            by_row = [term.sum(axis=tuple(range(1, term.ndim))) for term in terms.values()]
            return self._over_draws(pt.add(*by_row))

    def function(self, kind: str, v: int) -> Callable[..., Array] | None:
        """Observed variable `v`'s "mean", or its "cdf" or "log_mass" at x, if PyMC has one."""
        if (kind, v) not in self._functions:
            self._functions[kind, v] = self._function(kind, v)
        return self._functions[kind, v]

    def _function(self, kind: str, v: int) -> Callable[..., Array] | None:
        rv = self.variables[v]
        if depends_on(rv, [other for other in self.variables if other is not rv]):
            return None
        with exclusive():
            law, x = self._conditional(rv), pt.tensor(dtype="float64", shape=(None,) * rv.ndim)
            try:
                if kind == "mean":
                    mean = pt.cast(_mean(law), "float64")
                    return self._over_draws(pt.broadcast_to(mean, np.shape(self.values[v])))
                if kind == "log_mass":
                    return self._over_draws(pm.logp(law, pt.cast(x, rv.dtype), warn_rvs=False), x)
                if isinstance(law.owner.op, CensoredRV | _HurdleRV) and not is_discrete(rv):
                    return None  # simulation lands on a point mass, and root finding only near it
                if isinstance(law.owner.op, BetaBinomialRV):
                    return self._beta_binomial_cdf(v)
                return self._over_draws(pt.exp(pm.logcdf(law, x, warn_rvs=False)), x)
            except (NotImplementedError, UndefinedMomentException, TypeError, ValueError):
                return None  # the last two, from formulas that take only scalars

    def _beta_binomial_cdf(self, v: int) -> Callable[..., Array]:
        """PyMC's takes one value at a time."""
        law, shape = self._conditional(self.variables[v]), np.shape(self.values[v])
        parameters = [
            self._over_draws(pt.broadcast_to(parameter, shape))
            for parameter in law.owner.op.dist_params(law.owner)
        ]
        return lambda theta, x, rows: BetaBinomialLaw(
            *(parameter(theta, rows=rows) for parameter in parameters)
        ).cdf(x[rows])

    def parameter(self, v: int, place: int) -> Array:
        """One of an observed variable's own parameters, at a reference θ."""
        with exclusive():
            node = self._conditional(self.variables[v]).owner
            parameter = 1.0 * node.op.dist_params(node)[place]
            function = Program([self._theta, self._unknown], [parameter])
            return np.asarray(function(self.reference_theta[0], np.array(np.nan))[0])

    def sample(self, theta: Array, rng: Random, rows: Array) -> list[Array]:
        failure = f"PyMC cannot simulate {listing(rv.name for rv in self.variables)}"
        remedy = "Predictions need a distribution that pm.draw can draw from; scores do not."
        with exclusive(), explained(failure, remedy):
            draw = pm.compile(
                [self._theta, self._unknown],
                [rv[rows] for rv in graph_replace(self.variables, self._given, strict=False)],
                mode=UNCOMPILED,
                random_seed=int(rng.integers(2**32)),
                on_unused_input="ignore",
            )
            draws = [draw(point, 1.0) for point in theta]  # samplers refuse an unknown of NaN
            return [np.array(values, dtype=float) for values in zip(*draws, strict=True)]
