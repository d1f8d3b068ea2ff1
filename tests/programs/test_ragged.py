"""Ranges that depend on other indices or on data, on either side, give what the same loops give in Python."""

import numpy as np
import pytest

import tc
from tests.agreement import for_gpu, last_def, random
from tests.autodiff import kit
from tests.programs.running import BACKENDS, assert_agree, run

GROUPED = """def f<T>(T(R, K) X, int32(S) start, T(E, N, K) W) -> (T(R, N) O) {
    O(t, n) += X(t, k) * W(e, n, k) where t in start(e):start(e + 1) }"""
START, COLUMN = np.int32([0, 2, 2, 5]), np.int32([0, 3, 1, 3, 0])


def grouped(x, start, w):
    total = np.zeros((len(x), w.shape[1]))
    for lo, hi, own in zip(start, start[1:], w):
        total[lo:hi] += x[lo:hi] @ own.T
    return total


def doubles(*shape):
    return random(*shape, dtype="double")


CASES = {
    "overlapping groups": (GROUPED, [doubles(75, 9), np.int32([3, 50, 10, 10, 70]), doubles(4, 20, 9)], grouped),
    "a transposed sparse product": (
        """def f(int32(R) start, int32(E) column, double(E) value, double(M) x) -> (double(4) y) {
            y(column(p)) += value(p) * x(r) where p in start(r):start(r + 1) }""",
        [START, COLUMN, doubles(5), doubles(3)],
        lambda start, column, value, x: np.bincount(column, value * np.repeat(x, np.diff(start)), 4),
    ),
    "a triangle of a product": (
        "def f(double(N, K) A) -> (double(N, N) C) { C(j, i) +=! A(i, k) * A(j, k) where j in 0:i + 1 }",
        [doubles(37, 5)],
        lambda a: np.triu(a @ a.T),
    ),
    "a chain of reduction indices": (
        "def f(double(N) X) -> (s) { s +=! X(i) * X(j) * X(k) where k in 0:j, j in 0:i, i in 0:N }",
        [doubles(9)],
        lambda x: -np.poly(x)[3],
    ),
    "an index that only a bound names": (
        "def f(int32(R) start, double(N) X) -> (Y) { Y = X  Y(p) *= 2 where p in 0:start(r) }",
        [START, doubles(6)],
        lambda start, x: x * 2.0 ** (np.arange(6) < start[:, None]).sum(0),
    ),
    "mapped": (
        GROUPED
        + """def g(double(B, R, K) X, int32(B, S) at, double(E, N, K) W) -> (O) {
            O(b, *, *) = f(X(b, *, *), at(b, *), W) }""",
        [doubles(2, 40, 9), np.int32([[0, 7, 40], [5, 30, 33]]), doubles(2, 20, 9)],
        lambda x, start, w: np.stack([grouped(*own, w) for own in zip(x, start)]),
    ),
}
NAMES = [name if n < 2 else pytest.param(name, marks=pytest.mark.slow) for n, name in enumerate(CASES)]


@pytest.mark.filterwarnings("error::tc.TCWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_values(name, backend):
    source, arguments, python = CASES[name]
    assert_agree(run(last_def(source), arguments, backend)[0], python(*arguments), 1e-13)


@pytest.mark.parametrize("name", NAMES)
def test_gradients(name):
    gradient, given, wanted = kit.check(last_def(CASES[name][0]), CASES[name][1])
    kit.assert_same(gradient(*given, backend="cpu"), wanted)


def test_a_group_never_meets_the_weights_or_rows_of_another():
    x, start, w = doubles(75, 9), np.int32([3, 20, 20, 50, 70]), doubles(4, 20, 9)
    w[1] = w[3, 0] = x[0] = np.nan
    assert_agree(last_def(GROUPED)(x, start, w), grouped(x, start, w), 1e-13)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_group_past_the_end_is_an_error(backend):
    with pytest.raises(tc.BoundsError, match="covers 0:75"):
        last_def(GROUPED)(doubles(75, 9), np.int32([3, 50, 76, 76, 76]), doubles(4, 20, 9), backend=backend)


@pytest.mark.slow
def test_one_compilation_serves_many_counts_of_rows():
    f = last_def(GROUPED)
    for rows in (300, 310, 420, 333):
        given = doubles(rows, 9), np.int32([0, 50, rows - 7, rows]), doubles(3, 20, 9)
        assert_agree(f(*given), grouped(*given), 1e-13)


def test_a_grouped_product_and_its_gradients_run_on_tensor_cores():
    x, w = tc.Spec((8000, 512), "bfloat16"), tc.Spec((64, 512, 512), "bfloat16")
    f, given = last_def(GROUPED), [x, tc.Spec((65,), "int32"), w]
    for compiled, products in ((for_gpu(f, given), 1), (for_gpu(f.grad(), [*given, x]), 2)):
        assert compiled.explain().count("mma.sync") == products
        assert compiled.scratch_bytes < 100_000


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("O(i) = X(j) where i in 0:j", "`j` is not on the left"),
        ("O(i) argmax=! X(j) where i in 0:j", "its bounds cannot use `j`"),
        ("O(i + j) = 1 where i in 0:2, j in 0:i + 2", "no element twice"),
        ("O(i) += 1 where i in 0:i", "depend on `i` itself"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(tc.CompileError, match=message):
        last_def(f"def f(float(N) X) -> (int64(N) O) {{ {body} }}")(random(5), backend="reference")
