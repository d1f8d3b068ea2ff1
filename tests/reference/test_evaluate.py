import tracemalloc

import numpy as np
import pytest

import tc
from tc.reference import domain, run
from tests.programs.running import assert_agree
from tests.programs.table import CASES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::tc.TCWarning")


def call(source, *arguments):
    return tc.define(source).f(*arguments, backend="reference")


@pytest.mark.parametrize("name", CASES)
def test_small_blocks_and_batches_change_nothing(name, monkeypatch):
    monkeypatch.setattr(domain, "BLOCK", 3)
    monkeypatch.setattr(run, "_BATCH_ELEMENTS", 11)
    case = CASES[name]
    given, expected = ([np.copy(a) if isinstance(a, np.ndarray) else a for a in case.arguments] for _ in range(2))
    results = call(case.source, *given)
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    for result, answer in zip(results, case.answer(*expected), strict=True):
        assert_agree(result, answer, 2e-6)


def test_a_big_reduction_needs_little_memory():
    f = tc.define("def f(float(M, K) A, float(K, N) B) -> (C) { C(m, n) min=! A(m, k) + B(k, n) }").f
    a = np.random.default_rng(0).random((256, 256), np.float32)
    f.compile(a, a, backend="reference")
    tracemalloc.start()
    c = f(a, a, backend="reference")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6  # the terms come to 67 MB
    np.testing.assert_array_equal(c[7], (a[7][:, None] + a).min(0))


def test_only_the_side_taken_can_fail():
    source = "def f(float(N) X, int32(B) ids, int n) -> (O) { O(b) = ids(b) < n ? X(ids(b)) : log(-X(0)) }"
    x, ids = np.float32([-1, 2]), np.int32([1, 9, 5])
    assert call(source, x, ids, 2).tolist() == [2, 0, 0]
    with pytest.raises(tc.BoundsError, match="subscript is 5"):
        call(source, x, ids, 6)


def test_a_bounds_error_has_the_authors_coordinates_and_the_calls():
    source = """def g(float(N) X, int at) -> (y) { S(i) = X(i - 1) + X(i + 1)  y = S(at) }
    def f(float(N) X, int at) -> (y) { y = g(X, at) }"""
    with pytest.raises(tc.BoundsError, match=r"(?s)subscript is 0, but axis 0 of S covers 1:4.*in g, called from f"):
        call(source, np.ones(5, np.float32), 0)


def test_a_failed_call_leaves_inout_arguments_alone():
    x = np.zeros(3, np.float32)
    with pytest.raises(tc.BoundsError):
        call("def f(inout float(N) X, int at) -> () { X(0) = 1  X(at) = 2 }", x, 3)
    assert not x.any()


TRACED = """
def twice(float(N) x) -> (y) { y(i) = 2 * x(i) }
def layer(float(N) x) -> (O) { T = twice(x)  O(i) = T(i) + 1 }
def f(float(R, N) X) -> (Y, s) {
    H = layer(X(0, *))
    Y(r) = r > 0 ? layer(X(r, *))(1) : 0 where r in 0:R
    s = 0.0
    for t in 0:2 { s += H(t) }
}"""


def test_trace_gives_each_statement_by_its_path():
    steps = [(path, value.tolist()) for path, value in tc.define(TRACED).f.trace(np.float32([[1, 2], [3, 4]]))]
    assert steps == [
        ("f/layer/twice/y", [2, 4]),
        ("f/layer/T", [2, 4]),
        ("f/layer/O", [3, 5]),
        ("f/H", [3, 5]),
        ("f/layer#2/twice/y", [[0, 0], [6, 8]]),
        ("f/layer#2/T", [[0, 0], [6, 8]]),
        ("f/layer#2/O", [[0, 0], [7, 9]]),
        ("f/Y", [0, 9]),
        ("f/s", 0),
        ("f/s", 3),
        ("f/s", 8),
    ]


def test_trace_yields_what_came_before_an_error_and_hands_out_copies():
    f = tc.define("def f(float(N) X, int at) -> (y) { T(i) = X(i) + 1  U(i) = T(i)  y = U(at) }").f
    steps = f.trace(np.zeros(2, np.float32), 2)
    next(steps)[1][:] = -1
    assert next(steps)[1].tolist() == [1, 1]
    with pytest.raises(tc.BoundsError):
        next(steps)
