"""PyTensor graphs run as plain NumPy calls, with no compiler to wait for.

The functions made here hold no state, so threads can share them. A graph written on scalars
broadcasts over arrays as its ufuncs do, which is how one density serves every row and draw.
"""

import importlib
import threading
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import FunctionGraph, vectorize_graph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.traversal import ancestors
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from scipy import special

from triptych.models.numerics.arrays import Array, Tensor

type Function = Callable[..., list[Any]]


def softplus(x: Array) -> Array:
    """log(1 + eˣ), several times faster than `np.logaddexp`."""
    if np.size(x) and np.max(x) < 700:
        return np.asarray(np.log1p(np.exp(x)))
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


def sigmoid(x: Array) -> Array:
    """1 / (1 + e⁻ˣ), several times faster than `scipy.special.expit`."""
    return np.asarray(1 / (1 + np.exp(-x)))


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


def _elementwise(node: Any) -> Callable[..., Any] | None:
    op, dtype = getattr(node.op, "scalar_op", node.op), node.outputs[0].dtype
    if isinstance(op, ps.Cast):
        return partial(np.asarray, dtype=dtype)
    if isinstance(op, ps.Second):
        if node.outputs[0].ndim == 0:
            return lambda _, value: value
        return lambda like, value: np.broadcast_arrays(like, value)[1]
    function = _BY_OP.get(type(op))
    if function is None:
        if getattr(op, "nfunc_spec", None) is None:
            return None if op.nout > 1 else np.vectorize(op.impl, otypes=[dtype])
        path, arity, _ = op.nfunc_spec
        module, _, name = path.rpartition(".")
        function = getattr(importlib.import_module(module or "numpy"), name)
        if len(node.inputs) != arity:
            function = partial(lambda pair, *values: reduce(pair, values), function)
    if dtype == "bool" or any(variable.dtype == dtype for variable in node.inputs):
        return function
    # NumPy would take the log of an int8 in half precision, and add booleans as a logical or.
    return lambda *values: function(*(np.asarray(value, dtype) for value in values))


def _thunk(node: Any) -> Function:
    """Any other operation, through its own Python implementation."""
    cells: dict[Any, list[Any]] = {variable: [None] for variable in node.inputs + node.outputs}
    run = node.op.make_thunk(node, cells, {v: [True] for v in cells}, [], impl="py")
    lock = threading.Lock()

    def call(*values: Any) -> list[Any]:
        with lock:
            for variable, value in zip(node.inputs, values, strict=True):
                is_tensor = isinstance(variable.type, pt.TensorType)
                cells[variable][0] = np.asarray(value) if is_tensor else value
            run()
            results = [cells[variable][0] for variable in node.outputs]
            for cell in cells.values():
                cell[0] = None
            return results

    return call


def _series(op: ScalarLoop) -> Function:
    """A loop on scalars, as in the derivative of an incomplete gamma, on all elements at once."""
    inner, carried = op.fgraph.unfreeze(), len(op.outputs) - op.is_while
    update = numpy_function(inner.inputs, inner.outputs)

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


def _inlined_batch(node: Any) -> Function:
    """A subgraph applied over leading axes, which PyTensor would hand to Numba and loop over."""
    inner, wide = node.op.core_op.fgraph.unfreeze(), [variable.type() for variable in node.inputs]
    outputs = vectorize_graph(inner.outputs, dict(zip(inner.inputs, wide, strict=True)))
    function, leading = numpy_function(wide, outputs), node.op.batch_ndim(node)

    def call(*values: Any) -> list[Any]:
        batch = np.broadcast_shapes(*(np.shape(value)[:leading] for value in values))
        return broadcast_batch(function(*values), batch, inner.outputs)

    return call


def broadcast_batch(
    values: Sequence[Any], batch: tuple[int, ...], cores: Sequence[Tensor]
) -> list[Array]:
    """Each value with the leading axes `batch`, even if it does not vary along them."""
    return [
        np.broadcast_to(value, batch + np.shape(value)[np.ndim(value) - core.ndim :])
        for value, core in zip(values, cores, strict=True)
    ]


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
    if isinstance(op, Alloc) and node.outputs[0].ndim == 0:
        return lambda x: x, False
    if isinstance(op, Blockwise) and op.signature == "(m,k),(k,n)->(m,n)":
        return np.matmul, False
    if isinstance(op, Blockwise) and isinstance(op.core_op, OpFromGraph):
        return _inlined_batch(node), True
    if isinstance(op, OpFromGraph):
        inner = op.fgraph.unfreeze()
        return numpy_function(inner.inputs, inner.outputs), True
    return _thunk(node), True


def numpy_function(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Function:
    """A function from the values of `inputs` to those of `outputs`, computed as written."""
    outputs = list(outputs)
    known = set(inputs)
    shared = [v for v in ancestors(outputs, inputs) if hasattr(v, "get_value") and v not in known]
    graph = FunctionGraph([*inputs, *shared], outputs, clone=True)
    MergeOptimizer().rewrite(graph)
    nodes = graph.toposort()
    variables = [*graph.inputs, *(v for node in nodes for v in node.inputs + node.outputs)]
    slot = {v: i for i, v in enumerate(dict.fromkeys(variables + graph.outputs))}
    initial = [getattr(variable, "data", None) for variable in slot]
    initial[len(inputs) : len(graph.inputs)] = [variable.get_value() for variable in shared]
    last_use = {variable: node for node in nodes for variable in node.inputs}
    steps = [
        (
            *_step(node),
            [slot[v] for v in node.inputs],
            [slot[v] for v in node.outputs],
            [slot[v] for v in node.inputs if last_use[v] is node and v not in graph.outputs],
        )
        for node in nodes
    ]
    results = [slot[variable] for variable in graph.outputs]

    def call(*arguments: Any) -> list[Any]:
        values = initial.copy()
        values[: len(arguments)] = arguments
        for function, many, reads, writes, spent in steps:
            result = function(*[values[i] for i in reads])
            if many:
                for i, value in zip(writes, result, strict=True):
                    values[i] = value
            else:
                values[writes[0]] = result
            for i in spent:  # freed at once, so that the next array lands in the same cache lines
                values[i] = None
        return [values[i] for i in results]

    return call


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
