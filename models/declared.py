"""The density of any PyMC model, over its unconstrained value variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import Mode
from pytensor.gradient import NullTypeGradError
from pytensor.graph import FunctionGraph, graph_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.utils import MethodNotDefined

from triptych import costs
from triptych.models.distributions.prior_laws import UNCOMPILED
from triptych.models.numerics.arrays import Array, Tensor
from triptych.models.numerics.graphs import Function, broadcast_batch, numpy_function
from triptych.models.protocol.density import Density, differences
from triptych.models.protocol.plans import Gradient
from triptych.runtime import exclusive, slices

NO_DERIVATIVE = (NotImplementedError, NullTypeGradError, MethodNotDefined)


def is_discrete(rv: Tensor) -> bool:
    return not rv.dtype.startswith("float")


def stable(value: Tensor) -> Tensor:
    """A PyMC density with its checks turned into −∞, in the stable forms that PyTensor knows."""
    graph = FunctionGraph(outputs=[value], clone=True, copy_inputs=False, copy_orphans=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    return rewrite_pregrad(graph.outputs[0])


def batched(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], others: Sequence[Tensor] = ()
) -> Function:
    """A function whose `inputs` and results, but not `others`, have a leading axis of draws."""
    wide = [pt.tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in inputs]
    results = vectorize_graph(list(outputs), dict(zip(inputs, wide, strict=True)))
    function = numpy_function([*wide, *others], results)

    return lambda *arguments: broadcast_batch(function(*arguments), (len(arguments[0]),), outputs)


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
    def _value(self) -> Function:
        with exclusive():
            return numpy_function([self.flat.vector], [self._graph])

    @cached_property
    def _gradient(self) -> Function:
        with exclusive():
            return numpy_function([self.flat.vector], [self._graph, self._slope])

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
            return numpy_function([self.flat.vector, directions], [products])

    def _guarded(self, function: Function, point: Array) -> list[Any]:
        try:
            results = function(point)
        except (np.linalg.LinAlgError, ValueError):  # such as a factorisation of overflowed numbers
            return [-np.inf, np.zeros(self.size)]
        return [-np.inf, *results[1:]] if np.isnan(results[0]) else results

    def value(self, points: Array) -> Array:
        return np.array([self._guarded(self._value, point)[0] for point in points], dtype=float)

    def gradient(self, points: Array) -> tuple[Array, Array]:
        values, slopes = zip(*(self._guarded(self._gradient, p) for p in points), strict=True)
        return np.array(values, dtype=float), np.array(slopes)

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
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

    def parameters(self, points: Array) -> Array:
        return np.vstack([self._parameters(points[part])[0] for part in slices(len(points), 500)])

    def locate(self, theta: Array) -> Array:
        assert self._recover is not None
        return self.flat.unconstrain(self._recover(theta))

    def compiled_gradient(self) -> Gradient:
        with exclusive():
            mode = Mode("numba", "fast_run").including("numba")
            compiled = pytensor.function([self.flat.vector], [self._graph, self._slope], mode=mode)
            compiled.trust_input = True
            compiled(self.start)
        return lambda point: tuple(self._guarded(compiled, point))
