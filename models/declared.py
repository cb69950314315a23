"""The density of any PyMC model, over its unconstrained value variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph import FunctionGraph, graph_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.utils import MethodNotDefined

from triptych import costs
from triptych.models.distributions.prior_laws import UNCOMPILED
from triptych.models.numerics.arrays import Array, Tensor
from triptych.models.numerics.batches import Function
from triptych.models.numerics.graphs import Program, Work
from triptych.models.numerics.pointwise import Pointwise, batched
from triptych.models.protocol.density import Density, differences, second_differences
from triptych.runtime import exclusive, slices

NO_DERIVATIVE = (NotImplementedError, NullTypeGradError, MethodNotDefined)


def is_discrete(rv: Tensor) -> bool:
    return not rv.dtype.startswith("float")


def stable(value: Tensor) -> Tensor:
    """A PyMC density with its checks turned into −∞, in the stable forms that PyTensor knows."""
    graph = FunctionGraph(outputs=[value], clone=True, copy_inputs=False, copy_orphans=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    return rewrite_pregrad(graph.outputs[0])


def measured_units(density: Density, point: Array) -> Array:
    """For each unbounded coordinate, ten times the move that changes the density by about one."""
    units, [level] = density.units.copy(), density.value(point[None])
    places = np.flatnonzero(~density.curved & np.isfinite(level))
    lengths, was_steep = units[places] / 10, None
    for _ in range(40):
        if not len(places):
            break
        changes = np.empty(len(places))
        for part in slices(len(places), 2**18 / density.size):
            moves = lengths[part, None] * (places[part, None] == np.arange(density.size))
            gaps = density.value(point + np.vstack([moves, -moves])) - level
            changes[part] = np.abs(gaps).reshape(2, -1).max(axis=0)
        steep = ~(changes < 1)
        done = ((changes > 0.3) & (changes < 3)) | (was_steep is not None and was_steep != steep)
        units[places[done]] = 10 * lengths[done]
        places, was_steep = places[~done], steep[~done]
        lengths = lengths[~done] * np.where(was_steep, 0.25, 4)
    return units


class Flattened:
    """A model's value variables as slices of one vector."""

    def __init__(self, model: pm.Model) -> None:
        self.model, self.vector = model, pt.dvector("u")
        initial = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=model.rvs_to_initial_values,
            return_transformed=True,
        )
        values = pm.draw(initial, random_seed=0, mode=UNCOMPILED)
        ends = np.cumsum([np.size(value) for value in values]).tolist()
        self.start = np.concatenate([np.ravel(value) for value in values]).astype(float)
        self.spans = {
            rv: slice(end - np.size(value), end)
            for rv, value, end in zip(model.free_RVs, values, ends, strict=True)
        }
        self.shapes = dict(zip(model.free_RVs, map(np.shape, values), strict=True))
        self.transformed = self.flags(lambda rv: model.rvs_to_transforms[rv] is not None)
        self._slices = {}
        for rv, span in self.spans.items():
            value, shape = model.rvs_to_values[rv], self.shapes[rv]
            piece = self.vector[span].reshape(shape) if shape else self.vector[span.start]
            self._slices[value] = value.type.filter_variable(pt.cast(piece, value.dtype))

    def flags(self, chosen: Callable[[Tensor], bool]) -> Array:
        """For each coordinate, whether its variable is chosen."""
        sizes = [span.stop - span.start for span in self.spans.values()]
        return np.repeat(np.array([chosen(rv) for rv in self.spans], dtype=bool), sizes)

    @property
    def leading(self) -> Array:
        """The coordinates of the smallest variables, as many as are worth turning together."""
        spans = sorted(self.spans.values(), key=lambda span: span.stop - span.start)
        ends = np.cumsum([span.stop - span.start for span in spans])
        chosen = spans[: max(1, int(np.searchsorted(ends, costs.LEADING, "right")))]
        return np.asarray(np.sort(np.r_[*chosen])[: costs.LEADING])

    def of_vector(self, graph: Tensor) -> Tensor:
        """A graph of value variables, as one of the vector."""
        return graph_replace([pt.identity(graph)], self._slices, strict=False)[0]

    def joined(self, outputs: Sequence[Tensor]) -> Tensor:
        """Graphs of random variables, end to end, as a function of the vector."""
        graphs = self.model.replace_rvs_by_values([pt.identity(output) for output in outputs])
        return self.of_vector(pt.concatenate([pt.cast(g, "float64").ravel() for g in graphs]))

    @cached_property
    def _forward(self) -> Function:
        model = self.model
        with exclusive():
            given = {rv: rv.type() for rv in model.free_RVs}
            values = []
            for rv in model.free_RVs:
                transform = model.rvs_to_transforms[rv]
                value = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
                values.append(pt.cast(value, "float64").ravel())
            [joined] = graph_replace([pt.concatenate(values)], given, strict=False)
            return batched(list(given.values()), [joined])

    def unconstrain(self, values: dict[str, Array]) -> Array:
        """Points from draws of the free variables, by name."""
        return np.array(self._forward(*(values[rv.name] for rv in self.model.free_RVs))[0])


class DeclaredDensity(Density):
    """`outputs` are the graphs that make up θ, and `recover` finds the free variables in θ.

    `log_density` is a graph of value variables; by default the posterior, with its Jacobian.
    """

    cost = costs.DECLARED_POINT

    def __init__(
        self,
        model: pm.Model,
        outputs: Sequence[Tensor] | None,
        recover: Callable[[Array], dict[str, Array]] | None = None,
        log_density: Tensor | None = None,
        flat: Flattened | None = None,
    ) -> None:
        self.pymc_model, self._recover = model, recover
        with exclusive():
            self.flat = flat = flat or Flattened(model)
            self._graph = stable(
                flat.of_vector(model.logp() if log_density is None else log_density)
            )
            if outputs is not None:
                self._parameters = batched([flat.vector], [flat.joined(outputs)])
        self.start, self.units = flat.start, np.ones(len(flat.start))
        self.curved = flat.transformed

    @cached_property
    def _slope(self) -> Tensor:
        return pt.grad(self._graph, self.flat.vector, disconnected_inputs="ignore")

    @cached_property
    def _value(self) -> Pointwise:
        return Pointwise(self.flat.vector, [self._graph])

    @cached_property
    def _gradient(self) -> Pointwise:
        with exclusive():
            return Pointwise(self.flat.vector, [self._graph, self._slope])

    @cached_property
    def _wide_gradient(self) -> Pointwise:
        self._gradient.widen(self.start)
        return self._gradient

    @cached_property
    def _hessian_times(self) -> Function | None:
        """From a point and rows of directions to the Hessian's products, if PyTensor can."""
        with exclusive():
            direction = pt.dvector()
            try:
                along = (self._slope * direction).sum()
                product = pt.grad(along, self.flat.vector, disconnected_inputs="ignore")
            except (*NO_DERIVATIVE, TypeError):
                return None
            directions = pt.dmatrix()
            products = vectorize_graph(product, {direction: directions})
            return Program([self.flat.vector, directions], [products])

    def batch(self) -> Work | None:
        """Take points in batches from now on. The work of each, if the graph allows that."""
        if (work := self._value.widen(self.start)) is not None:
            self.cost, self.blur = work.elements, 1e-4
            self.gradient_work = 3.5 * work.overhead, 3 * work.elements
        return work

    def value(self, points: Array) -> Array:
        return self._value(points)[0]

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, slopes = (self._wide_gradient if self.blur else self._gradient)(points)
        return values, slopes

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        if self.blur:  # in a batch, differences take one call and no further graph
            few = self.size <= costs.DIFFERENCED
            return second_differences(self, point) if few else super().curvature(point)
        [value], [slope] = self.gradient(point[None])
        hessian = self.curvature_among(point, np.arange(self.size)) if np.isfinite(value) else None
        return super().curvature(point) if hessian is None else (float(value), slope, hessian)

    def curvature_among(self, point: Array, chosen: Array) -> Array | None:
        """The negative Hessian among some coordinates, or None if it is not finite."""
        rows = []
        for part in slices(len(chosen), 32):
            directions = 1.0 * (chosen[part, None] == np.arange(self.size))
            rows.append(self._gradient_changes(point, directions)[:, chosen])
        hessian = -np.vstack(rows)
        return (hessian + hessian.T) / 2 if np.isfinite(hessian).all() else None

    def _gradient_changes(self, point: Array, directions: Array) -> Array:
        """The Hessian times each row of `directions`, by differences if PyTensor has none."""
        if self._hessian_times is not None:
            return np.broadcast_to(self._hessian_times(point, directions)[0], directions.shape)
        steps = directions * self.units
        changes = differences(lambda points: self.gradient(points)[1], point, steps, self.cost)
        return np.asarray(changes / steps.sum(axis=1, keepdims=True))

    def rescale(self, point: Array) -> None:
        self.units = measured_units(self, point)

    def parameters(self, points: Array) -> Array:
        return np.vstack([self._parameters(points[part])[0] for part in slices(len(points), 500)])

    def locate(self, theta: Array) -> Array:
        assert self._recover is not None
        return self.flat.unconstrain(self._recover(theta))

    def graph(self, point: Tensor) -> Tensor:
        return graph_replace(
            self._graph, {self.flat.vector: self.flat.vector.type.filter_variable(point)}
        )
