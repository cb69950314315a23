"""PyTensor graphs run as plain NumPy calls, with no compiler to wait for.

The functions made here hold no state, so threads can share them. A graph written on scalars
broadcasts over arrays as its ufuncs do, which is how one density serves every row and draw.
"""

import importlib
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.traversal import ancestors
from pytensor.scalar.loop import ScalarLoop
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import Subtensor, unflatten_index_variables
from scipy import special

from triptych import costs
from triptych.models.numerics.arrays import Array, Tensor
from triptych.models.numerics.batches import Function, over_batch


def softplus(x: Array) -> Array:
    """log(1 + eˣ), several times faster than `np.logaddexp`.

    The last term is what rounding took from the sum. Most machines are far slower at `np.log1p`.
    """
    if np.size(x) > 500 and np.max(x) < 700:
        lost = np.exp(x)
        whole = lost + 1
        lost -= whole - 1
        lost /= whole
        lost += np.log(whole, out=whole)
        return np.asarray(lost)
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


def sigmoid(x: Array) -> Array:
    """1 / (1 + e⁻ˣ), several times faster than `scipy.special.expit`."""
    found = np.asarray(np.negative(x, dtype=np.result_type(x, 1.0)))
    np.exp(found, out=found)
    found += 1
    return np.divide(1, found, out=found)


def _log1mexp(x: Array) -> Array:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


_BY_OP: dict[type, Callable[..., Any]] = {
    ps.Softplus: softplus,
    ps.Sigmoid: sigmoid,
    ps.Log1mexp: _log1mexp,
    ps.TriGamma: partial(special.zeta, 2),
    ps.PolyGamma: special.polygamma,
    ps.Identity: lambda x: x,
    ps.Switch: np.where,
    ps.Clip: np.clip,
}


def _is_second(node: Any) -> bool:
    return isinstance(getattr(node.op, "scalar_op", node.op), ps.Second)


def _elementwise(node: Any) -> Callable[..., Any] | None:
    op, dtype = getattr(node.op, "scalar_op", node.op), node.outputs[0].dtype
    if isinstance(op, ps.Cast):
        return partial(np.asarray, dtype=dtype)
    if isinstance(op, ps.Second):
        return lambda like, value: np.full(np.broadcast(like, value).shape, value, dtype)
    function = _BY_OP.get(type(op))
    if function is None:
        if getattr(op, "nfunc_spec", None) is None:
            return None if op.nout > 1 else np.vectorize(op.impl, otypes=[dtype])
        path, arity, _ = op.nfunc_spec
        module, _, name = path.rpartition(".")
        function = getattr(importlib.import_module(module or "numpy"), name)
        shape: Any = getattr(node.outputs[0].type, "shape", ())
        if isinstance(function, np.ufunc) and len(shape) > 2 and 1 < (shape[-1] or 9) < 9:
            function = partial(function, order="F")  # NumPy's loops are slow along a short axis
        if len(node.inputs) != arity:
            function = partial(lambda pair, *values: reduce(pair, values), function)
    if dtype == "bool" or any(variable.dtype == dtype for variable in node.inputs):
        return function
    # NumPy would take the log of an int8 in half precision, and add booleans as a logical or.
    return lambda *values: function(*(np.asarray(value, dtype) for value in values))


class _Thunk:
    """Any other operation, through its own Python implementation."""

    def __init__(self, node: Any) -> None:
        self._node, self._lock = node, threading.Lock()
        self._cells: dict[Any, list[Any]] = {v: [None] for v in node.inputs + node.outputs}
        ready = {variable: [True] for variable in self._cells}
        self._run = node.op.make_thunk(node, self._cells, ready, [], impl="py")

    def __call__(self, *values: Any) -> list[Any]:
        cells = self._cells
        with self._lock:
            for variable, value in zip(self._node.inputs, values, strict=True):
                is_tensor = isinstance(variable.type, pt.TensorType)
                cells[variable][0] = np.asarray(value) if is_tensor else value
            self._run()
            results = [cells[variable][0] for variable in self._node.outputs]
            for cell in cells.values():
                cell[0] = None
            return results


def _series(op: ScalarLoop) -> Function:
    """A loop on scalars, as in the derivative of an incomplete gamma, on all elements at once."""
    inner, carried = op.fgraph.unfreeze(), len(op.outputs) - op.is_while
    update = Program(inner.inputs, inner.outputs)

    def call(steps: Array, *values: Array) -> list[Any]:
        steps, *arrays = np.broadcast_arrays(steps, *values)
        state, constants, done = arrays[:carried], arrays[carried:], np.zeros(steps.shape, bool)
        for step in range(steps.max(initial=0)):
            if not (running := ~done & (step < steps)).any():
                break
            new = update(*state, *constants)
            done = done | (running & new.pop()) if op.is_while else done
            state = [np.where(running, *pair) for pair in zip(new, state, strict=True)]
        return [*state, done] if op.is_while else state

    return call


def _step(node: Any) -> tuple[Callable[..., Any], bool]:
    """A node's function, and whether that returns a list of outputs."""
    op = node.op
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, ScalarLoop):
        return _series(op.scalar_op), True
    if isinstance(op, Elemwise | ps.ScalarOp) and (function := _elementwise(node)):
        return function, False
    if isinstance(op, DimShuffle):
        axes = tuple(op.shuffle + op.drop)
        index = (*(None if a == "x" else slice(None) for a in op.new_order), *[0] * len(op.drop))
        return lambda x: np.asarray(x).transpose(axes)[index], False
    if isinstance(op, Sum) and node.inputs[0].dtype == node.outputs[0].dtype == "float64":
        return partial(np.add.reduce, axis=op.axis), False
    if isinstance(op, Subtensor):
        return lambda x, *at: np.asarray(x)[unflatten_index_variables(at, op.idx_list)], False
    if isinstance(op, Alloc) and node.outputs[0].ndim == 0:
        return lambda x: x, False
    if isinstance(op, Blockwise | Scan) and (function := over_batch(node, Program)):
        return function, True
    if isinstance(op, OpFromGraph):
        inner = op.fgraph.unfreeze()
        return Program(inner.inputs, inner.outputs), True
    return _Thunk(node), True


class Work(NamedTuple):
    """Of one call, in the nanoseconds of `triptych.costs`."""

    overhead: float
    elements: float
    largest: int
    """The size of the largest array."""


class Program:
    """A function from the values of `inputs` to those of `outputs`, computed as written."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        outputs, known = list(outputs), set(inputs)
        shared = [
            v for v in ancestors(outputs, inputs) if hasattr(v, "get_value") and v not in known
        ]
        graph = FunctionGraph([*inputs, *shared], outputs, clone=True)
        for node in graph.toposort():  # a gradient of scalars needs no value for its shape
            if _is_second(node) and not node.outputs[0].ndim and node in graph.apply_nodes:
                graph.replace(node.outputs[0], node.inputs[1])
        MergeOptimizer().rewrite(graph)
        self._nodes = nodes = graph.toposort()
        variables = [*graph.inputs, *(v for node in nodes for v in node.inputs + node.outputs)]
        slot = {v: i for i, v in enumerate(dict.fromkeys(variables + graph.outputs))}
        self._initial = [getattr(variable, "data", None) for variable in slot]
        self._initial[len(inputs) : len(graph.inputs)] = [v.get_value() for v in shared]
        last_use = {variable: node for node in nodes for variable in node.inputs}
        self._steps = [
            (
                *_step(node),
                [slot[v] for v in node.inputs],
                [slot[v] for v in node.outputs],
                [slot[v] for v in node.inputs if last_use[v] is node and v not in graph.outputs],
            )
            for node in nodes
        ]
        self._results = [slot[variable] for variable in graph.outputs]

    def __call__(self, *arguments: Any, shapes: list[Any] | None = None) -> list[Any]:
        """`shapes` is filled with that of each step's first result."""
        values: list[Any] = self._initial.copy()
        values[: len(arguments)] = arguments
        for function, many, reads, writes, spent in self._steps:
            result = function(*[values[i] for i in reads])
            if many:
                for i, value in zip(writes, result, strict=True):
                    values[i] = value
            else:
                values[writes[0]] = result
            if shapes is not None:
                shapes.append(np.shape(values[writes[0]]))
            for i in spent:  # freed at once, so that the next array lands in the same cache lines
                values[i] = None
        return [values[i] for i in self._results]

    def work(self, *arguments: Any) -> Work:
        """Counted from the sizes of its arrays, and never timed."""
        self(*arguments, shapes=(shapes := list[Any]()))
        overhead, elements = costs.NUMPY_CALL * len(shapes), 0.0
        for node, shape, (function, *_) in zip(self._nodes, shapes, self._steps, strict=True):
            op, size = getattr(node.op, "core_op", node.op), math.prod(shape)
            leading = 0 if op is node.op else node.op.batch_ndim(node)
            if isinstance(op, Scan):
                inner = len(op.fgraph.apply_nodes)
                overhead += costs.NUMPY_CALL * inner * shape[leading]
                size *= inner
            if leading and isinstance(function, _Thunk):
                elements += 10 * costs.NUMPY_CALL * math.prod(shape[:leading])
            elements += size * (not isinstance(op, DimShuffle)) * (8 if leading else 0.7)
        return Work(overhead, elements, max(map(math.prod, shapes), default=1))


def partials(value: Tensor, variables: Sequence[Tensor]) -> list[Tensor]:
    """The derivatives of a scalar, zero for variables that it does not depend on."""
    return list(pt.grad(value, list(variables), disconnected_inputs="ignore"))


def depends_on(value: Tensor, variables: Sequence[Tensor], blockers: Sequence[Tensor] = ()) -> bool:
    return not set(variables).isdisjoint(ancestors([value], blockers))


def addends(value: Tensor) -> list[tuple[int, Tensor]]:
    """A sum taken apart into signed terms."""
    op = getattr(value.owner.op, "scalar_op", None) if value.owner else None
    if not isinstance(op, ps.Add | ps.Sub):
        return [(1, value)]
    signs = [1, -1] if isinstance(op, ps.Sub) else [1] * len(value.owner.inputs)
    return [
        (sign * inner, term)
        for sign, operand in zip(signs, value.owner.inputs, strict=True)
        for inner, term in addends(operand)
    ]
