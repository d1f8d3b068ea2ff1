"""Each memory-bound mapping is chosen where it should be, and is right on and off its tiles, vectors and warps."""

import re

import numpy as np
import pytest

import tc
from tc.runtime import nvrtc
from tests.agreement import assert_agrees, for_gpu, last_def, random

SOFTMAX = """def f<T>(T(N, D) X) -> (O) {
    m(n) max=! X(n, d)  s(n) +=! exp(wide(X(n, d)) - m(n))  O(n, d) = T(exp(wide(X(n, d)) - m(n)) / s(n)) }"""
LOSS = """def f(float(N, V) X, int64(N) y) -> (loss) {
    m(n) max=! X(n, v)  s(n) +=! exp(X(n, v) - m(n))  loss(n) = log(s(n)) + m(n) - X(n, y(n)) }"""
MOMENTS = """def f(float(N, K) X) -> (mu, v) {
    mu(n) +=! X(n, k) / K  v(n) +=! (X(n, k) - mu(n)) * (X(n, k) - mu(n)) / K }"""
DOWN = "def f(float(N, D) X) -> (O) { m(d) max=! X(n, d)  s(d) +=! exp(X(n, d) - m(d))  O(n, d) = X(n, d) / s(d) }"
BIAS = "def f<T>(T(N, D) X, T(D) c) -> (O) { O(n, d) = tanh(X(n, d) + c(d)) }"
TRANSPOSE = "def f<T>(T(M, N) X) -> (O) { O(n, m) = X(m, n) }"
ROW_SUM = "def f<T>(T(N, D) X) -> (s) { s(n) +=! X(n, d) }"
COLUMN_SUM = "def f<T>(T(N, D) X) -> (s) { s(d) +=! X(n, d) }"
ARGMAX = "def f(float(N, D) X) -> (at) { at(n) argmax=! X(n, d) }"


def masked(rows, length):
    """Rows that start with -inf, that are all -inf, and that hold a NaN."""
    x = random(rows, length)
    x[0, : length // 2] = x[1] = -np.inf
    x[2, length // 3] = np.nan
    return x


CASES = {
    "map": (BIAS, lambda: [random(33, 64), random(64)], "map: .*4 along d"),
    "map of 16 bits": (BIAS, lambda: [random(9, 24, dtype="half"), random(24, dtype="half")], "8 along d"),
    "map across odd rows": (BIAS, lambda: [random(41, 27), random(27)], "4 neighbours"),
    "map with a ragged last block": (
        "def f(float(N) X) -> (O) { O(i) = 2 * X(i) }",
        lambda: [random(1_100_003)],
        r"2 x \(4 neighbours",
    ),
    "misaligned map": (BIAS, lambda: [random(257)[1:].reshape(8, 32), random(32)], "1 point"),
    "reversed and broadcast": (BIAS, lambda: [random(9, 16)[::-1, ::-2], np.broadcast_to(random(1), 8)], "map"),
    "stencil": (
        "def f(float(H, W) U) -> (O) { O(y, x) = U(y - 1, x) + U(y + 1, x) + U(y, x - 1) + U(y, x + 1) - U(y, x) }",
        lambda: [random(802, 701)],
        "4 along y",
    ),
    "gather": (
        "def f(float(V, D) E, int32(B) ids) -> (O) { O(b, d) = E(ids(b), d) }",
        lambda: [random(9, 32), random(50, dtype="int32")],
        "4 along d",
    ),
    "transpose": (TRANSPOSE, lambda: [random(132, 72)], "transpose.*vectors of 4"),
    "odd transpose": (TRANSPOSE, lambda: [random(33, 67)], "transpose.*vectors of 1"),
    "transpose of 16 bits": (TRANSPOSE, lambda: [random(72, 80, dtype="bfloat16")], "vectors of 8"),
    "transpose of doubles": (TRANSPOSE, lambda: [random(34, 70, dtype="double")], "vectors of 2"),
    "transposed argument": (BIAS, lambda: [random(64, 48).T, random(64)], "transpose"),
    "channels last": (
        "def f(float(N, C, H, W) X, float(N, H, W, C) Y) -> (O) { O(n, h, w, c) = X(n, c, h, w) + Y(n, h, w, c) }",
        lambda: [random(2, 40, 7, 7), random(2, 7, 7, 40)],
        "transpose",
    ),
    "short rows": (SOFTMAX, lambda: [random(301, 3)], "direct reduction.*kept"),
    "rows in a warp": (SOFTMAX, lambda: [masked(67, 36)], "row reduction.*kept"),
    "rows in a block": (SOFTMAX, lambda: [random(5, 2048, dtype="bfloat16")], "runs of 8, kept"),
    "rows of two axes": (
        "def f(float(N, C, S) X, float(C) w) -> (O) { m(n) max=! X(n, c, s)  O(n, c, s) = (X(n, c, s) - m(n)) * w(c) }",
        lambda: [random(2, 35, 768), random(35)],
        "row reduction",
    ),
    "odd rows": (SOFTMAX, lambda: [masked(6, 1001)], "kept.*peeled"),
    "odd misaligned rows": (SOFTMAX, lambda: [random(3 * 515 + 3)[3:].reshape(3, 515)], "peeled"),
    "rows too long to keep": (SOFTMAX, lambda: [masked(4, 50_001)], "2 passes"),
    "running softmax": (LOSS, lambda: [masked(5, 40_001), random(5, dtype="int64")], "1 pass"),
    "running variance": (MOMENTS, lambda: [random(3, 40_004) + np.float32(300)], "1 pass"),
    "running variance down columns": (
        "def f(float(N, D) X) -> (m, v) { m(d) +=! X(n, d) / N  v(d) +=! (X(n, d) - m(d)) * (X(n, d) - m(d)) }",
        lambda: [random(20_001, 8) + np.float32(30)],
        "column reduction.*1 pass; split",
    ),
    "softmax along a middle axis": (
        "def f(float(A, B, C) X) -> (O) { O(a, *, c) = softmax(X(a, *, c)) }",
        lambda: [random(3, 21, 40)],
        "column reduction.*kept",
    ),
    "several reductions": (
        "def f(float(N, D) X) -> (lo, hi, any) { lo(n) min=! X(n, d)  hi(n) max=! X(n, d)  any(n) max=! X(n, d) > 3 }",
        lambda: [random(7, 700)],
        "1 pass",
    ),
    "split row": (ROW_SUM, lambda: [random(2, 300_007, dtype="double")], "split"),
    "integer rows": (ROW_SUM, lambda: [random(9, 999, dtype="uint8", below=256)], "row reduction"),
    "argmax with ties": (ARGMAX, lambda: [np.round(masked(9, 777))], "row reduction"),
    "split argmax": (ARGMAX, lambda: [np.round(masked(3, 200_000))], "split"),
    "columns": (COLUMN_SUM, lambda: [random(100, 132)], "column reduction"),
    "few columns": (COLUMN_SUM, lambda: [random(40_001, 3)], "column reduction.*split"),
    "split columns": (COLUMN_SUM, lambda: [random(2051, 256)], "4 along d.*split"),
    "columns revisited": (DOWN, lambda: [random(70, 52)], "column reduction.*kept"),
    "long columns revisited": (DOWN, lambda: [random(3001, 9)], "column reduction"),
    "middle axis": (
        "def f(float(A, B, C) X) -> (s) { s(a, c) +=! X(a, b, c) }",
        lambda: [random(5, 37, 12)],
        "column reduction",
    ),
    "bags": (
        "def f(float(V, D) E, int32(B, L) ids) -> (O) { O(b, d) +=! E(ids(b, l), d) }",
        lambda: [random(9, 64), random(13, 50, dtype="int32")],
        "column reduction.*4 along d",
    ),
    "pooling": (
        """def f(float(C, H, W) X) -> (O) { O(c, y, x) max=! r >= 0 && s >= 0 ? X(c, r, s) : -inf
            where r = 2 * y + p - 1, s = 2 * x + q - 1, p in 0:3, q in 0:3, y in 0:H / 2, x in 0:W / 2 }""",
        lambda: [random(3, 12, 18)],
        "direct reduction",
    ),
    "ranges from data": (
        "def f(int32(R) at, float(E) v) -> (y) { y(r) +=! v(p) where r in 0:R - 1, p in at(r):at(r + 1) }",
        lambda: [np.int32([0, 5, 5, 2, 9000]), random(9000)],
        "row reduction",
    ),
    "two dependent ranges": (
        "def f(float(N, N) X) -> (s) { s(i) +=! X(j, k) where i in 0:N, j in 0:i, k in i:N }",
        lambda: [random(19, 19)],
        "row reduction",
    ),
    "a long sum inside a loop": (
        """def f(float(L, N) X, int n) -> (s) {
            s = 0.0  for t in 0:L { s = s / 2  s += X(t, j) where j in 0:n } }""",
        lambda: [random(3, 300), 290],
        "polyhedral",
    ),
    "a very long range beside another": (
        "def f(float(A, N) X, int n) -> (s) { s +=! X(a, j) where j in 0:n }",
        lambda: [random(2, 70_000), 66_001],
        "row reduction",
    ),
    "scatter": (
        "def f(int32(N) g, double(N) X) -> (double(9) lo, int64(9) n) { lo(g(i)) min=! X(i)  n(g(i)) +=! 1 }",
        lambda: [random(1000, dtype="int32"), random(1000, dtype="double")],
        "map",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_mapping(name, gpu_backend):
    source, arguments, mapping = CASES[name]
    function, args = last_def(source), arguments()
    assert re.search(mapping, for_gpu(function, args).source)
    assert_agrees(function, args, gpu_backend)


@pytest.mark.parametrize("options", [tc.Options(threads=32, unroll=3, split=5), tc.Options(threads=1024, vector=2)])
@pytest.mark.parametrize("name", ["map across odd rows", "transpose", "odd rows", "columns", "argmax with ties"])
def test_options_change_the_kernel_and_not_the_result(name, options, gpu_backend):
    source, arguments, _ = CASES[name]
    function, args = last_def(source), arguments()
    assert for_gpu(function, args, options=options).source != for_gpu(function, args).source
    assert_agrees(function, args, gpu_backend, options)


def test_a_long_sum_does_not_drift_even_in_few_threads(gpu_backend):
    x = np.full((1, 3_000_000), 0.1, np.float32)
    total = last_def(ROW_SUM)(x, backend=gpu_backend, options=tc.Options(threads=32, split=1))
    np.testing.assert_allclose(total, 300_000, rtol=2e-5)


def test_addresses_have_64_bits_only_where_they_must():
    def kernel(rows):
        source = for_gpu(last_def(BIAS), [tc.Spec((rows, 4096), "float32"), tc.Spec((4096,), "float32")]).source
        return source[source.index('extern "C"') :]

    assert "long long" not in kernel(2**18)
    assert "long long" in kernel(2**20)


def test_narrow_products_are_not_repacked(gpu_backend):
    function = last_def("def f(int8(M, K) A, int8(K) x) -> (y) { y(m) +=! A(m, k) * x(k) + 77 * A(m, k) }")
    args = [random(3, 9, dtype="int8", below=128) * np.int8(-1), random(9, dtype="int8", below=128)]
    assert_agrees(function, args, gpu_backend)
    if not nvrtc.available():
        pytest.skip("NVRTC is not installed")
    assert "dp2a" not in for_gpu(function, args).ptx
