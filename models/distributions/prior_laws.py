"""PyMC's continuous distributions as NumPy functions of a value and their arguments.

Each is derived from PyMC's own density once per process, and then serves any arguments.
"""

import inspect
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import continuous
from pymc.distributions.transforms import _default_transform
from pymc.logprob.utils import ParameterValueError, local_remove_check_parameter
from pytensor.compile.mode import Mode
from pytensor.graph import FunctionGraph, graph_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.utils import MethodNotDefined

from triptych.errors import ModelError, choices
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.numerics.batches import Function
from triptych.models.numerics.graphs import Program, partials
from triptych.runtime import exclusive

UNCOMPILED = Mode("py", None)
LKJ = "LKJCorr"
_SUPPORTS = {"VonMises": (-np.pi, np.pi), "LogitNormal": (0, 1)}  # that no transform tells


def distribution_names() -> tuple[str, ...]:
    return (*sorted(continuous.__all__), LKJ)


def _unchecked(inputs: list[Tensor], value: Tensor) -> Tensor:
    """Without the checks of the arguments, which `check` has passed and which do not broadcast."""
    graph = FunctionGraph(inputs, [value], clone=True, copy_inputs=False)
    in2out(local_remove_check_parameter).rewrite(graph)
    return graph.outputs[0]


class PriorLaw:
    """One distribution, with the names of its scalar arguments settled but not their values.

    An LKJ prior stands for one partial correlation, which is Beta(eta, eta) stretched to (−1, 1).
    """

    def __init__(self, name: str, keys: tuple[str, ...], tables: dict[str, Array]) -> None:
        self.name, self.keys, self._tables = name, keys, tables
        self._x = pt.dscalar("x")
        self._arguments = [pt.dscalar(key) for key in keys]
        self._stretch, self._shift = (2.0, -1.0) if name == LKJ else (1.0, 0.0)
        signature = inspect.signature(getattr(pm, name).dist).parameters.values()
        valid = [p.name for p in signature if p.name not in ("size", "args", "kwargs")]
        for key in (
            key for key in (*keys, *tables) if key not in (["eta"] if name == LKJ else valid)
        ):
            raise ModelError(
                f"A {name} prior has no argument {key!r}. "
                f"{choices(key, ['eta'] if name == LKJ else valid)}"
            )
        try:
            with exclusive():
                self._variable = self.distribution(self._arguments)
                unit = (self._x - self._shift) / self._stretch if name == LKJ else self._x
                self._checked = pm.logp(self._variable, unit)
        except (TypeError, ValueError, KeyError, NotImplementedError) as error:
            given = ", ".join([*keys, *tables]) or "no arguments"
            raise ModelError(f"PyMC cannot make a {name} prior from {given}: {error}") from error

    def distribution(self, values: Any, **options: Any) -> Tensor:
        arguments = dict(zip(self.keys, values, strict=True)) | self._tables
        if self.name == LKJ:
            eta = arguments.pop("eta")
            return pm.Beta.dist(eta, eta, **arguments, **options)
        return getattr(pm, self.name).dist(**arguments, **options)

    def _function(self, *outputs: Tensor) -> Function:
        return Program([self._x, *self._arguments], outputs)

    @cached_property
    def _checked_density(self) -> Function:
        with exclusive():
            return self._function(self._checked)

    def check(self, values: tuple[float, ...], written: str) -> None:
        try:
            with np.errstate(all="ignore"):
                lower, upper = self.bounds(values)
                inside = np.clip(0.0, np.nextafter(lower, upper), np.nextafter(upper, lower))
                [density] = self._checked_density(inside, *map(np.float64, values))
        except (ParameterValueError, AssertionError) as error:
            raise ModelError(f"{written} is not a distribution: it needs {error}.") from error
        unbounded = self.name != "TruncatedNormal" and not np.isfinite(values).all()
        if unbounded or not lower < upper or (np.isnan(density) and inside == 0):
            raise ModelError(f"{written} is not a distribution: check its arguments.")

    @cached_property
    def _graph(self) -> Tensor:
        density = _unchecked([self._x, *self._arguments], self._checked)
        return density - np.log(self._stretch) if self.name == LKJ else density

    @cache  # noqa: B019  (laws live as long as the process)
    def derivatives(self, order: int) -> Function:
        """A function of (x, *values) that gives the log density and `order` derivatives."""
        with exclusive():
            terms = [self._graph]
            try:
                for _ in range(order):
                    terms += partials(terms[-1], [self._x])
            except (MethodNotDefined, NotImplementedError, ValueError):  # no second derivative
                step = 1e-6 * (abs(self._x) + 1e-3)
                ahead, behind = (
                    graph_replace(terms[1], {self._x: self._x + h}) for h in (step, -step)
                )
                terms.append((ahead - behind) / (2 * step))
            return self._function(*terms)

    @cached_property
    def _edge(self) -> Function:
        with exclusive():
            transform = _default_transform(self._variable.owner.op, self._variable)
            if self.name in _SUPPORTS:
                return self._function(pt.clip(self._x, *map(np.float64, _SUPPORTS[self.name])))
            if transform is None:
                return self._function(self._x)
            return self._function(transform.backward(self._x, *self._variable.owner.inputs))

    def bounds(self, values: tuple[float, ...]) -> tuple[float, float]:
        """The support, as the two ends of PyMC's default transform."""
        with np.errstate(all="ignore"):
            ends = np.sort(self._edge(np.array([-np.inf, np.inf]), *values)[0])
        lower, upper = ends * self._stretch + self._shift
        return float(lower), float(upper)

    @cached_property
    def _inverse_cdf(self) -> Function | None:
        with exclusive():
            try:
                quantile = pm.icdf(self._variable, self._x)
            except NotImplementedError:
                return None
            return self._function(_unchecked([self._x, *self._arguments], quantile))

    def quantiles(self, q: Array, values: Sequence[Any]) -> Array:
        """`q` is a column, and each of `values` a row with an entry for each distribution."""
        if self._inverse_cdf is None:
            each = list(zip(*values, strict=True)) or [()]
            return np.hstack([np.quantile(self._reference_sample(own), q) for own in each])
        return np.asarray(self._inverse_cdf(q, *values)[0] * self._stretch + self._shift)

    @lru_cache(maxsize=64)  # noqa: B019
    def _reference_sample(self, values: tuple[float, ...]) -> Array:
        return np.sort(self.sample(100_000, values, np.random.default_rng(0)))

    def sample(self, count: int, values: tuple[float, ...], rng: Random) -> Array:
        if self._inverse_cdf is not None:
            return self.quantiles(rng.random(count), values)
        with exclusive():
            draws = pm.draw(self.distribution(values, size=count), random_seed=rng, mode=UNCOMPILED)
        return np.asarray(draws * self._stretch + self._shift)


@cache
def prior_law(name: str, keys: tuple[str, ...], tables: tuple[tuple[str, Any], ...]) -> PriorLaw:
    return PriorLaw(name, keys, {key: np.array(values) for key, values in tables})
