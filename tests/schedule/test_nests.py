"""Loop nests that people write: their values across tiles, and the plans that they get at full size."""

import islpy as isl
import numpy as np
import pytest

import tc
from tc.plan import Repeat
from tc.poly import budget, solver, tiling
from tests.agreement import assert_agrees, assert_agrees_in_any_order, for_gpu, last_def, random

BACKENDS = ["cpu", "simulator", "reversed", pytest.param("cuda", marks=pytest.mark.gpu)]


def definite(*shape):
    a = random(*shape, dtype="double")
    return a @ a.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])


def floats(*shape, dtype="float32"):
    return tc.Spec(shape, dtype)


SEIDEL = """def f(inout float(N, M) A) -> () { for i in 1:N - 1 { for j in 1:M - 1 {
    A(i, j) = 0.25 * (A(i - 1, j) + A(i, j - 1) + A(i, j + 1) + A(i + 1, j)) } } }"""
WARPING = """def f(float(N) a, float(M) c) -> (d) {
    T(i, j) = i == 0 && j == 0 ? 0.0 : inf where i in 0:N + 1, j in 0:M + 1
    for i in 0:N { for j in 0:M { T(i + 1, j + 1) = fabs(a(i) - c(j)) + min(T(i, j), min(T(i, j + 1), T(i + 1, j))) } }
    d = T(N, M) }"""
ALIGNMENT = """def f(int32(N) a, int32(M) c) -> (best) { H(i, j) = 0 where i in 0:N + 1, j in 0:M + 1  E = H  best = 0
    for i in 1:N + 1 { for j in 1:M + 1 { E(i, j) = max(E(i, j - 1) - 1, H(i, j - 1) - 3)
        H(i, j) = max(max(0, H(i - 1, j - 1) + (a(i - 1) == c(j - 1) ? 2 : -1)), max(E(i, j), H(i - 1, j) - 2))
        best = max(best, H(i, j)) } } }"""
PATHS = """def f(int32(N, M) w) -> (last) { T = w
    for i in 1:N { T(i, j) = w(i, j) + min(T(i - 1, j - 1), T(i - 1, j + 1)) where j in 1:M - 1 }
    last(j) = T(N - 1, j) where j in 1:M - 1 }"""
KNAPSACK = """def f(int32(N) v) -> (best) { T(i, c) = 0 where i in 0:N + 1, c in 0:40
    for i in 0:N { T(i + 1, c) = c > 2 ? max(T(i, c), T(i, c - 3) + v(i)) : T(i, c) }  best = T(N, 39) }"""
LU = """def f(inout double(N, N) A) -> () { for k in 0:N { A(i, k) = A(i, k) / A(k, k) where i in k + 1:N
    A(i, j) = A(i, j) - A(i, k) * A(k, j) where i in k + 1:N, j in k + 1:N } }"""
CHOLESKY = """def f(inout double(N, N) A) -> () { for i in 0:N {
    for j in 0:i { s +=! A(i, k) * A(j, k) where k in 0:j  A(i, j) = (A(i, j) - s) / A(j, j) }
    q +=! A(i, k) * A(i, k) where k in 0:i  A(i, i) = sqrt(A(i, i) - q) } }"""
SOLVE = """def f(double(N, N) A, double(N) b) -> (double(N) x) {
    for r in 0:N { s +=! A(r, k) * x(k) where k in 0:r  x(r) = (b(r) - s) / A(r, r) } }"""
VITERBI = """def f(float(B, L, S) E, float(S, S) T) -> (v, int64(B, L, S) back) { v(b, s) = E(b, 0, s)
    for t in 1:L { w(b, s) max=! v(b, r) + T(r, s)  back(b, t, s) argmax=! v(b, r) + T(r, s)
        v(b, s) = w(b, s) + E(b, t, s) } }"""
SELECTIVE = """def f(float(L, D) u, float(D, N) A, float(L, N) C) -> (float(L, D) Y) {
    h(d, n) = 0.0 where d in 0:D, n in 0:N
    for t in 0:L { h(d, n) = tanh(A(d, n) * h(d, n)) + u(t, d)  Y(t, d) +=! h(d, n) * C(t, n) } }"""
PLAIN = """def f(float(N, M) A) -> (float(N, M) C) { for j in 0:M { for i in 0:N {
    s = A(i, j)  for k in 0:3 { s = s * s - 1 }  C(i, j) = s } } }"""
RECURRENT = """def f(float(L, B, H) X, float(G, H) U, float(G, H) W) -> (h, float(L, B, H) Y) { h(b, k) = X(0, b, k)
    for t in 0:L { p(b, g) +=! X(t, b, k) * U(g, k) / H  q(b, g) +=! h(b, k) * W(g, k) / H
        h(b, k) = tanh(p(b, k) + q(b, k)) * sigmoid(p(b, H + k) + q(b, H + k)) where k in 0:H
        Y(t, b, k) = h(b, k) } }"""

SHORTEST = "def f(int32(N, N) X) -> (D) { D = X  for k in 0:N { D(i, j) = min(D(i, j), D(i, k) + D(k, j)) } }"
LAUNCHED = WARPING.replace("c)", "c, int n, int m)").replace("0:N {", "0:n {").replace("0:M {", "0:m {")
COUNTS = """def f(int32(L, N) k) -> (h) { h(i) = 0 where i in 0:8
    for t in 0:L { g(i) = h(i) % 7  h(k(t, n)) += g(k(t, n)) + 1 } }"""
TAKEN = """def f(float(N) X) -> (int64(4) top) { Y = X
    for k in 0:4 { at argmax=! Y(i)  top(k) = at  Y(i) = i == at ? -inf : Y(i) } }"""

CASES = {
    "shortest paths of odd order": (SHORTEST, [random(183, 183, dtype="int32", below=999)]),
    "lengths at launch": (LAUNCHED, [random(8), random(300), 7, 290]),
    "a small scatter": (COUNTS, [random(6, 20, dtype="int32", below=8)]),
    "Gauss-Seidel": (SEIDEL, [random(67, 12)]),
    "time warping": (WARPING, [random(21), random(37)]),
    "alignment with a running best": (
        ALIGNMENT,
        [random(30, dtype="int32", below=4), random(41, dtype="int32", below=4)],
    ),
    "a table whose edges stay": (PATHS, [random(40, 30, dtype="int32")]),
    "a table of rows": (KNAPSACK, [random(50, dtype="int32")]),
    "LU": (LU, [definite(131, 131)]),
    "Cholesky": (CHOLESKY, [definite(35, 35)]),
    "a triangular solve": (SOLVE, [definite(300, 300), random(300, dtype="double")]),
    "Viterbi": (VITERBI, [random(5, 9, 37), random(37, 37)]),
    "a selective state": (SELECTIVE, [random(9, 21), random(21, 16), random(9, 16)]),
    "parallel loops": (PLAIN, [random(9, 21)]),
    "a gated layer of odd length": (RECURRENT, [random(5, 4, 192), random(384, 192), random(384, 192)]),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_values(name, backend):
    source, arguments = CASES[name]
    assert_agrees_in_any_order(lambda: last_def(source), arguments, backend)


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
@pytest.mark.parametrize("name", ["time warping", "a selective state", "a triangular solve"])
def test_gradients(name, backend):
    source, arguments = CASES[name]
    arguments = [a[tuple(slice(12) for _ in a.shape)] for a in arguments]
    function = last_def(source)
    cotangent = np.ones_like(function(*arguments, backend="reference"))
    assert_agrees(function.grad(), [*arguments, cotangent], backend)


def launches(entries):
    return sum((e["to"] - e["from"]) * launches(e["launches"]) if "repeat" in e else 1 for e in entries)


PLANS = {
    "shortest paths": (SHORTEST, [floats(512, 512, dtype="int32")], 513, 1 << 20),
    "Gauss-Seidel": (SEIDEL, [floats(1024, 1024)], 31, 0),
    "time warping": (WARPING, [floats(1000), floats(1000)], 3, 9000),
    "alignment": (ALIGNMENT, [floats(1000, dtype="int32")] * 2, 6, 20_000),
    "a table of rows": (KNAPSACK, [floats(1000, dtype="int32")], 2, 1000),
    "LU": (LU, [floats(1024, 1024, dtype="float64")], 94, 0),
    "Cholesky": (CHOLESKY, [floats(512, 512, dtype="float64")], 63, 0),
    "a triangular solve": (SOLVE, [floats(2048, 2048, dtype="float64"), floats(2048, dtype="float64")], 1, 0),
    "Viterbi": (VITERBI, [floats(128, 1024, 64), floats(64, 64)], 2, 0),
    "parallel loops": (PLAIN, [floats(1024, 1024)], 3, 4 << 20),
    "a gated layer": (RECURRENT, [floats(100, 64, 512), floats(1024, 512), floats(1024, 512)], 103, 27 << 20),
}


@pytest.mark.parametrize("name", PLANS)
def test_launches_and_scratch(name):
    source, specs, most_launches, most_scratch = PLANS[name]
    compiled = for_gpu(last_def(source), specs)
    assert launches(compiled.plan["launches"]) <= most_launches
    assert compiled.scratch_bytes <= most_scratch


@pytest.mark.parametrize(("source", "spec"), [(COUNTS, floats(9, 50_000, dtype="int32")), (TAKEN, floats(20_000))])
def test_what_one_thread_would_have_to_do_stays_out_of_a_block(source, spec):
    assert "polyhedral" not in for_gpu(last_def(source), [spec]).explain()


def test_a_count_of_wavefronts_from_launch_scalars_is_not_rounded_up():
    plan = for_gpu(last_def(LAUNCHED), [floats(4096), floats(4096), 4096, 4096])._plan()
    (repeat,) = (entry for entry in plan.launches if isinstance(entry, Repeat))
    assert repeat.stop["n"] == repeat.stop["m"] == 1 and repeat.period >= 64


def test_explain_names_the_dependences_and_the_schedule_is_isls_tree():
    compiled = last_def(SEIDEL).compile(floats(1024, 1024), backend="cpu")
    assert "i is in order" in compiled.explain() and "distance (0, 1) in (i, j)" in compiled.explain()
    assert all(f'mark: "{mark}"' in compiled.schedule for mark in ("wavefront", "tiles", "steps", "points"))


def test_explain_says_why_launches_repeat():
    source = "def f(float(N) X) -> (U) { U = X  for s in 0:9 { U(i) = sin(U(i)) + U((7 * i) % N) } }"
    assert "s is in order" in last_def(source).compile(floats(1 << 22), backend="cpu").explain()


@pytest.mark.parametrize("operations", [10, 3_000, 20_000])
@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_past_the_bound_on_isl_the_source_order_is_kept(operations, backend, monkeypatch):
    monkeypatch.setattr(budget, "MOST_OPERATIONS", operations)
    function, matrix = last_def(f"{CHOLESKY}  # {operations}"), definite(40, 40)
    assert_agrees(function, [matrix], backend)
    assert (
        "the source order is kept, since isl reached the bound" in function.compile(matrix, backend=backend).explain()
    )


def test_past_the_bound_on_the_schedulers_time_the_source_order_is_kept(monkeypatch):
    monkeypatch.setattr(solver, "MOST_SECONDS", 0.001)
    function, arguments = last_def(f"{VITERBI}  # in no time"), CASES["Viterbi"][1]
    assert_agrees(function, arguments, "simulator")
    assert "isl reached the bound" in function.compile(*arguments, backend="simulator").explain()


def test_a_schedule_that_breaks_a_dependence_is_caught(monkeypatch):
    monkeypatch.setattr(tiling, "_sum", lambda rows: rows[0])  # a wavefront along one loop alone
    with pytest.raises(tc.Error, match="carries the dependences"):
        for_gpu(last_def(SEIDEL), [floats(999, 999)]).plan  # noqa: B018


def test_isl_is_left_as_it_was():
    for_gpu(last_def(SEIDEL), [floats(998, 998)]).plan  # noqa: B018
    assert isl.DEFAULT_CONTEXT.get_max_operations() == 0
