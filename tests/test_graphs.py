"""PyTensor graphs run as NumPy calls, against SciPy and closed forms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import vectorize_graph
from scipy import differentiate, special, stats

from triptych.models.numerics.graphs import Program, addends, depends_on, partials

x, y = pt.dscalar("x"), pt.dscalar("y")
POINTS = np.array([0.05, 0.7, 2.5, 9.0])

FUNCTIONS = {
    "softplus": (pt.softplus, lambda v: np.logaddexp(0, v)),
    "sigmoid": (pt.sigmoid, special.expit),
    "log1mexp": (lambda v: pt.log1mexp(-v), stats.expon.logcdf),
    "gammaln": (pt.gammaln, special.gammaln),
    "psi": (pt.psi, special.digamma),
    "tri_gamma": (pt.tri_gamma, lambda v: special.polygamma(1, v)),
    "erfcx": (pt.erfcx, special.erfcx),
    "clip": (lambda v: pt.clip(v, 0.5, 3), lambda v: np.clip(v, 0.5, 3)),
    "switch": (lambda v: pt.switch(v > 1, v**2, -v), lambda v: np.where(v > 1, v**2, -v)),
    "three factors": (lambda v: pt.mul(v, v, v), lambda v: v**3),
    "gammainc": (lambda v: pt.gammainc(v, 2.0), lambda v: special.gammainc(v, 2)),
    "gammaincc": (lambda v: pt.gammaincc(v, 12.0), lambda v: special.gammaincc(v, 12)),
    "betainc": (lambda v: pt.betainc(v, 3.0, 0.4), lambda v: special.betainc(v, 3, 0.4)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_a_graph_of_scalars_gives_values_and_derivatives_for_an_array(name):
    graph, reference = FUNCTIONS[name]
    value, slope = Program([x], [graph(x), *partials(graph(x), [x])])(POINTS)
    assert_allclose(value, reference(POINTS), rtol=1e-13)
    expected = differentiate.derivative(reference, POINTS, initial_step=0.02).df
    assert_allclose(slope, expected, rtol=1e-7, atol=1e-9)


@np.errstate(all="ignore")
def test_the_tails_keep_their_digits():
    far = np.array([-800, -40, -1e-20, 40, 800])
    function = Program([x], [pt.softplus(x), pt.sigmoid(x), pt.log1mexp(-abs(x))])
    expected = np.logaddexp(0, far), special.expit(far), np.log1p(-np.exp(-abs(far)))
    expected[2][2] = np.log(1e-20)
    assert_allclose(function(far), expected, rtol=1e-14)


def test_scalars_broadcast_over_rows_and_draws():
    density = -((y - x) ** 2) / 2 - np.log(2 * np.pi) / 2
    rows, draws = POINTS[:, None], np.array([-1.0, 0.0, 3.0])
    function = Program([y, x], [density, *partials(density, [x]), *partials(y**2, [x])])
    value, slope, unrelated = function(rows, draws)
    assert_allclose(value, stats.norm.logpdf(rows, draws))
    assert_allclose(slope, rows - draws)
    assert np.all(unrelated == 0)
    assert function(rows[:0], draws)[0].shape == (0, 3)


def test_results_have_the_types_that_the_graph_declares():
    count = pt.lscalar()
    outputs = [(x > 0) + (x > 1) + 0, pt.cast(x, "int64"), x > 1, pt.log(count), count / 2]
    found = Program([x, count], outputs)(np.array([0.5, 2.7]), np.int8([3, 100]))
    assert [value.dtype.name for value in found] == [output.dtype for output in outputs]
    assert_array_equal(found[1], [0, 2])
    assert_allclose(found[3:], [np.log([3.0, 100.0]), [1.5, 50]], rtol=1e-15)


def test_linear_algebra_over_a_batch():
    matrix, batch = pt.dmatrix(), pt.dtensor3()
    factor = pt.linalg.cholesky(matrix @ matrix.T)
    log_determinant = OpFromGraph([matrix], [pt.log(pt.diagonal(factor)).sum()])(matrix)
    outputs = [log_determinant, pt.grad(log_determinant, matrix)]
    values = np.random.default_rng(0).normal(size=(5, 3, 3))
    expected = np.linalg.slogdet(values)[1], np.linalg.inv(values).mT
    together = Program([batch], vectorize_graph(outputs, {matrix: batch}))(values)
    alone = Program([matrix], outputs)(values[0])
    for all_of_them, first, right in zip(together, alone, expected, strict=True):
        assert_allclose(all_of_them, right)
        assert_allclose(first, right[0])


def test_a_function_changes_neither_its_arguments_nor_with_shared_values():
    vector, shift, given = pt.dvector(), pytensor.shared(1.0), POINTS.copy()
    function = Program([vector], [vector[0].set(0) + shift, vector])
    shift.set_value(5.0)
    assert_array_equal(function(given), [[1, *POINTS[1:] + 1], POINTS])
    assert_array_equal(given, POINTS)


def test_threads_share_a_function():
    matrix = pt.dmatrix()
    function = Program([matrix], [pt.linalg.inv(pt.exp(matrix)).sum(axis=0)])
    values = np.random.default_rng(0).normal(size=(400, 30, 30))
    with ThreadPoolExecutor(4) as pool:
        found = [result for [result] in pool.map(function, values)]
    assert_allclose(found, np.linalg.inv(np.exp(values)).sum(axis=1), rtol=1e-6)


def test_taking_a_graph_apart():
    product, logarithm = x * y, pt.log(y)
    total = product - (logarithm - x)
    assert addends(total) == [(1, product), (-1, logarithm), (1, x)]
    assert depends_on(total, [y])
    assert not depends_on(logarithm, [x])
    assert not depends_on(total, [y], blockers=[product, logarithm])
