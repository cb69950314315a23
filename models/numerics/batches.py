"""Operations over leading axes of draws, for which PyTensor would loop in Python or compile."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    IncSubtensor,
    unflatten_index_variables,
)
from scipy import linalg

from triptych.models.numerics.arrays import Array, Tensor

type Function = Callable[..., list[Any]]
type Builder = Callable[[Sequence[Tensor], Sequence[Tensor]], Function]


def vectorised(outputs: Sequence[Tensor], wide: dict[Tensor, Tensor]) -> list[Tensor]:
    """As `vectorize_graph`, which would give each draw a shape of its own, and so need loops."""
    found = dict(wide)
    for node in toposort(outputs, blockers=list(wide)):
        inputs = [found.get(v, v) for v in node.inputs]
        if inputs == node.inputs:
            continue
        if isinstance(node.op, Shape | Shape_i):
            shape = Shape()(*inputs)[inputs[0].ndim - node.inputs[0].ndim :]
            results = [shape[node.op.i] if isinstance(node.op, Shape_i) else shape]
        elif [v.type for v in inputs] == [v.type for v in node.inputs]:
            results = node.clone_with_new_inputs(inputs).outputs
        else:
            results = _vectorize_node(node.op, node, *inputs)
        for old, new in zip(node.outputs, getattr(results, "outputs", results), strict=True):
            found.setdefault(old, new)
    return [found.get(v, v) for v in outputs]


def broadcast_batch(
    values: Sequence[Any], batch: tuple[int, ...], cores: Sequence[Tensor]
) -> list[Array]:
    """Each value with the leading axes `batch`, even if it does not vary along them."""
    return [
        np.broadcast_to(value, batch + np.shape(value)[np.ndim(value) - core.ndim :])
        for value, core in zip(values, cores, strict=True)
    ]


def _batch(values: Sequence[Any], leading: int) -> tuple[int, ...]:
    return np.broadcast_shapes(*(np.shape(value)[:leading] for value in values))


def _matmul(left: Array, right: Array) -> list[Array]:
    """One product in place of one for each draw, where the draws share a matrix."""
    if right.shape[-1] == 1 and math.prod(left.shape[:-2]) == 1 < math.prod(right.shape[:-2]):
        return [(right[..., 0] @ left.reshape(left.shape[-2:]).T)[..., None]]
    if left.shape[-2] == 1 and math.prod(right.shape[:-2]) == 1 < math.prod(left.shape[:-2]):
        return [(left[..., 0, :] @ right.reshape(right.shape[-2:]))[..., None, :]]
    return [left @ right]


def _cholesky(matrices: Array, upper: bool) -> Array:
    """NaN where there is no factor, as PyTensor has it. NumPy would refuse the whole stack."""
    try:
        return np.linalg.cholesky(matrices, upper=upper)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full(matrices.shape, np.nan)
        parts = np.array_split(matrices, 2) if len(matrices) > 1 else [matrices[0]]
        return np.concatenate([_cholesky(x, upper) for x in parts]).reshape(matrices.shape)


def _substituted(A: Array, b: Array, lower: bool, unit: bool = False) -> Array:
    """A⁻¹b for triangular matrices, a row at a time for all of them."""
    size, batch = A.shape[-1], np.broadcast_shapes(A.shape[:-2], b.shape[:-2])
    if math.prod(A.shape[:-2]) == 1 and A.diagonal(0, -2, -1).all():
        columns, A = np.moveaxis(b, -2, 0), A.reshape(size, size)
        x = linalg.solve_triangular(A, columns.reshape(size, -1), 0, lower, unit, False, False)
        return np.asarray(np.moveaxis(x.reshape(columns.shape), 0, -2))
    x = np.empty((*batch, *b.shape[-2:]))
    for i in range(size) if lower else reversed(range(size)):
        known = slice(i) if lower else slice(i + 1, size)
        row = b[..., i, :] - np.einsum("...j,...jk->...k", A[..., i, known], x[..., known, :])
        x[..., i, :] = row if unit else row / A[..., i, i, None]
    return x


def _solve(op: SolveTriangular | CholeskySolve, A: Array, b: Array) -> list[Array]:
    b = b[..., None] if op.b_ndim == 1 else b
    if isinstance(op, SolveTriangular):
        x = _substituted(A, b, op.lower, op.unit_diagonal)
    else:
        L = A if op.lower else A.mT
        x = _substituted(L.mT, _substituted(L, b, True), False)
    return [x[..., 0] if op.b_ndim == 1 else x]


def _increment(op: Any, leading: int, x: Array, y: Array, *indices: Array) -> list[Array]:
    """The draws go last, so that the index means what it would of one draw."""

    def turned(array: Array) -> Array:
        return array.transpose(*range(leading, array.ndim), *range(leading))

    found = np.empty((*map(max, x.shape[:leading], y.shape), *x.shape[leading:]), x.dtype)
    found[...], view, y = x, turned(found), turned(y)
    index = unflatten_index_variables([i[(0,) * leading] for i in indices], op.idx_list)
    if op.set_instead_of_inc:
        view[index] = y
    elif isinstance(op, IncSubtensor) or op.ignore_duplicates:
        view[index] += y
    else:
        places = turned(np.arange(found.size).reshape(found.shape))[index]
        terms = np.broadcast_to(y, places.shape).ravel()
        found += np.bincount(places.ravel(), terms, found.size).reshape(found.shape).astype(x.dtype)
    return [found]


def _inlined(node: Any, leading: int, build: Builder) -> Function:
    inner, wide = node.op.core_op.fgraph.unfreeze(), [variable.type() for variable in node.inputs]
    function = build(wide, vectorised(inner.outputs, dict(zip(inner.inputs, wide, strict=True))))
    return lambda *values: broadcast_batch(
        function(*values), _batch(values, leading), inner.outputs
    )


def _scan(op: Scan, inputs: Sequence[Tensor], leading: int, build: Builder) -> Function:
    """Each step for all the draws at once. A recurrent state is a buffer that its taps read."""
    info, inner = op.info, op.fgraph.unfreeze()
    reads = [[tap - min(taps) for tap in taps] for taps in info.tap_array]
    writes = [[-min(taps)] for taps in info.tap_array]
    for i, taps in enumerate(info.mit_mot_out_slices):
        writes[i] = [tap + writes[i][0] for tap in taps]
    ends = np.cumsum([1, info.n_seqs, len(reads), info.n_nit_sot]).tolist()
    shapes = [v.type.shape[:leading] for v in inputs[1 : ends[1]]]
    shapes += [(None,) * leading] * sum(map(len, reads))
    shapes += [v.type.shape[:leading] for v in inputs[ends[3] :]]
    wide = {
        v: pt.tensor(dtype=v.dtype, shape=(*shape, *v.type.shape))
        for v, shape in zip(inner.inputs, shapes, strict=True)
    }
    step = build([*wide.values()], vectorised(inner.outputs, wide))
    plain = inner.outputs[len(inner.outputs) - info.n_nit_sot :]

    def call(*values: Any) -> list[Any]:
        batch, count = _batch(values, leading), int(np.ravel(values[0])[0])
        sequences = [np.moveaxis(x, leading, 0) for x in values[1 : ends[1]]]
        buffers = [
            np.moveaxis(np.broadcast_to(x, batch + x.shape[leading:]), leading, 0).copy()
            for x in values[ends[1] : ends[2]]
        ]
        sources = [(x, 0) for x in sequences]
        sources += [(x, tap) for x, taps in zip(buffers, reads, strict=True) for tap in taps]
        sinks = [(x, tap) for x, taps in zip(buffers, writes, strict=True) for tap in taps]
        constants, others = values[ends[3] :], []
        for t in range(count):
            found = step(*[x[t + tap] for x, tap in sources], *constants)
            if not t:
                lengths = (int(np.ravel(x)[0]) for x in values[ends[2] : ends[3]])
                firsts = broadcast_batch(found[len(sinks) :], batch, plain)
                others = [
                    np.zeros((n, *x.shape), x.dtype) for n, x in zip(lengths, firsts, strict=True)
                ]
                sinks += [(x, 0) for x in others]
            for (x, tap), value in zip(sinks, [np.array(x) for x in found], strict=True):
                x[t + tap] = value
        for x, [depth] in zip(buffers[info.n_mit_mot :], writes[info.n_mit_mot :], strict=True):
            x[count + depth :] = 0
        others = others or [np.zeros((0, *batch, *[0] * v.ndim), v.dtype) for v in plain]
        return [np.moveaxis(x, 0, leading) for x in buffers + others]

    return call


def over_batch(node: Any, build: Builder) -> Function | None:
    """For a `Blockwise` node or a scan, if there is a way. `build` runs inner graphs."""
    op = getattr(node.op, "core_op", node.op)
    leading = 0 if op is node.op else node.op.batch_ndim(node)

    def shared(variables: Sequence[Tensor]) -> bool:
        return all(all(v.type.broadcastable[:leading]) for v in variables)

    if isinstance(op, Scan):
        simple = not (op.info.as_while or op.info.n_untraced_sit_sot) and shared(node.inputs[:1])
        simple = simple and all(isinstance(v.type, pt.TensorType) for v in op.inner_inputs)
        return _scan(op, node.inputs, leading, build) if simple else None
    if isinstance(op, Dot) and [*map(len, node.op.inputs_sig)] == [2, 2]:
        return _matmul
    if isinstance(op, OpFromGraph):
        return _inlined(node, leading, build)
    if not leading:
        return None
    if isinstance(op, Cholesky):
        return lambda x: [_cholesky(x, not op.lower)]
    if isinstance(op, SolveTriangular | CholeskySolve):
        return partial(_solve, op)
    if isinstance(op, IncSubtensor | AdvancedIncSubtensor) and shared(node.inputs[2:]):
        return partial(_increment, op, leading)
    if isinstance(op, Join):
        cores = [v[(0,) * leading] for v in node.inputs]
        return lambda *values: [
            np.concatenate(
                broadcast_batch(values, _batch(values, leading), cores), leading + op.axis
            )
        ]
    if isinstance(op, MakeVector):
        return lambda *values: [np.stack(np.broadcast_arrays(*values), -1).astype(op.dtype)]
    return None
