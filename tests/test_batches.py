"""Graphs run on many points at once, against PyTensor's own evaluation of each point."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from triptych.models.numerics.pointwise import Pointwise, batched

RNG = np.random.default_rng(0)
X, SERIES, CODES = RNG.normal(size=(7, 4)), RNG.normal(size=9), np.array([0, 2, 2, 1, 0, 2])


def covariance(v):
    return pt.exp(v[0]) * np.eye(4) + pt.outer(v, v)


def scan(step, **arguments):
    return pytensor.scan(step, sequences=[pt.as_tensor(SERIES)], return_updates=False, **arguments)


GRAPHS = {
    "product": lambda v: X @ v,
    "product from the left": lambda v: v @ X.T,
    "repeated index": lambda v: v[CODES] * SERIES[:6],
    "set": lambda v: pt.set_subtensor(v[1:3], v[0] ** 2),
    "join": lambda v: pt.concatenate([[1.0], v, pt.stack([v[0], v[1] * v[2]])]),
    "Cholesky": lambda v: pt.linalg.cholesky(covariance(v)),
    "triangular solve": lambda v: pt.linalg.solve_triangular(covariance(v), X.T, lower=False),
    "shared triangle": lambda v: pt.linalg.solve_triangular(X.T @ X, v, lower=True),
    "Cholesky solve": lambda v: pt.linalg.cho_solve((pt.linalg.cholesky(covariance(v)), True), v),
    "recurrence": lambda v: scan(
        lambda x, last, v: v[0] * x + pt.tanh(v[1] * last), outputs_info=[v[2]], non_sequences=[v]
    ),
    "two lags and a plain output": lambda v: pt.mul(
        *scan(
            lambda x, older, last, v: [pt.tanh(v[0] * older + v[1] * last + x), x * last],
            outputs_info=[{"initial": v[2:], "taps": [-2, -1]}, None],
            non_sequences=[v],
        )
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_values_and_gradients_of_a_batch(name):
    v, points = pt.vector(shape=(4,)), np.random.default_rng(1).normal(size=(5, 4))
    value = pt.sin(GRAPHS[name](v)).sum()
    outputs = [value, pt.grad(value, v)]
    with pytensor.config.change_flags(cxx=""):
        alone = pytensor.function([v], outputs, mode=pytensor.compile.Mode("py", None))
        expected, found = zip(*map(alone, points), strict=True), batched([v], outputs)(points)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


@np.errstate(all="ignore")
def test_a_point_without_a_density_spoils_no_other():
    v = pt.vector(shape=(1,))
    density = Pointwise(v, [pt.log(pt.linalg.cholesky(v[0] * np.eye(2))).diagonal().sum()])
    assert density.widen(np.ones(1)) is not None
    assert_allclose(density(np.array([[2.0], [-1], [3]]))[0], [np.log(2), -np.inf, np.log(3)])
