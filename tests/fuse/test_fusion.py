"""What fuses, what must not, and what is updated in place: launches, scratch, and the values that result."""

import re

import numpy as np
import pytest

import tc
from tests.agreement import assert_agrees, for_gpu, last_def, random

APPEND = "def put(inout float(L, D) cache, float(D) row, int at) -> () { cache(at, *) = row }\n"
VECTOR, MATRIX, SQUARE = random(300), random(20, 36), random(24, 24)

# source, arguments, launches (those in a loop counted once), whether there is scratch
CASES = {
    "a chain of maps": (
        "def f(float(N) X) -> (O) { A(i) = exp(X(i))  B(i) = A(i) + 1  O(i) = A(i) / B(i) }",
        [VECTOR],
        1,
        False,
    ),
    "a view into a reduction": (
        "def f(float(N, D) X) -> (s) { T(d, n) = X(n, d)  s(d) +=! T(d, n) }",
        [MATRIX],
        1,
        False,
    ),
    "a normalisation": (
        """def f(float(N, D) X, float(N, D) R) -> (O) { S(n, d) = X(n, d) + R(n, d)  mu(n) +=! S(n, d) / D
            v(n) +=! (S(n, d) - mu(n)) * (S(n, d) - mu(n)) / D  O(n, d) = (S(n, d) - mu(n)) * rsqrt(v(n)) }""",
        [MATRIX, MATRIX + 1],
        1,
        False,
    ),
    "rows then columns": (
        "def f(float(N, N) X) -> (O) { r(i) +=! X(i, j)  O(i, j) = X(i, j) * r(j) }",
        [SQUARE],
        2,
        True,
    ),
    "a costly value under a stencil": (
        "def f(float(N) X) -> (O) { E(i) = exp(X(i))  O(i) = E(i - 1) + E(i + 1) }",
        [VECTOR],
        2,
        True,
    ),
    "independent statements": (
        "def f(float(N) X, float(A, B) Y) -> (s, O) { s +=! X(i)  O(a, b) = -Y(a, b) }",
        [VECTOR, MATRIX],
        1,
        False,
    ),
    "one value computed twice": (
        "def f(float(N, D) X) -> (O) { a(d) +=! X(n, d)  b(e) +=! X(m, e)  O(d) = a(d) * b(d) }",
        [MATRIX],
        1,
        False,
    ),
    "pieces of a declared result": (
        "def f(float(N) X) -> (float(2 * N + 1) O) { O(2 * i) = X(i)  O(2 * i + 1) = -X(i) }",
        [VECTOR],
        1,
        False,
    ),
    "a result that is a parameter": ("def f(float(N) X) -> (A, B) { A = X  B = A }", [VECTOR], 1, False),
    "an optimiser's step": (
        "def f(inout float(N) w, inout float(N) m, float(N) g) -> () { m(i) = 0.9 * m(i) + g(i)  w(i) += -0.1 * m(i) }",
        [VECTOR, VECTOR + 1, VECTOR * 2],
        1,
        False,
    ),
    "a swap": (
        "def f(inout float(N) a, inout float(N) b) -> () { t = a  a(i) = b(i)  b(i) = t(i) }",
        [VECTOR, -VECTOR],
        3,
        True,
    ),
    "a transpose in place": ("def f(inout float(N, N) A) -> () { A(i, j) = A(j, i) }", [SQUARE], 2, True),
    "a shift in place": ("def f(inout float(N) A) -> () { A(i) = A(i + 1) }", [VECTOR], 2, True),
    "one half from the other": (
        "def f(inout float(N) A) -> () { A(i) = A(i + N / 2) where i in 0:N / 2 }",
        [VECTOR],
        1,
        False,
    ),
    "a count of elements": (
        "def f(float(...) X) -> (O) { one(...) = 1 where exists X(...)  n +=! one(...)  O(...) = X(...) / n }",
        [MATRIX],
        1,
        False,
    ),
    "a reshape by scatter, into a reduction": (
        """def flat(float(A, B) X) -> (float(A * B + 2) Y) { Y(A * B - a * B - b) = X(a, b) }
        def f(float(A, B) X) -> (s) { s +=! flat(X)(i) * i }""",
        [MATRIX],
        1,
        False,
    ),
    "rows written out by scatter": (
        "def f(float(A, B) X) -> (float(A * B) O) { m(a) max=! X(a, b)  O(a * B + b) = X(a, b) - m(a) }",
        [MATRIX],
        1,
        False,
    ),
    "a reshaped product": (
        """def f(float(G, K, X) A, float(G, F, K) B) -> (Y) {
            S(g, j, x) +=! A(g, k, x) * B(g, j, k)  Y(m, x) = S(m / F, m % F, x) where m in 0:G * F }""",
        [random(3, 20, 36), random(3, 24, 20)],
        1,
        False,
    ),
    "statistics of groups of channels": (
        """def f(float(C, S) X) -> (O) {
            m(g) max=! X(4 * g + d, s) where d in 0:4  O(c, s) = X(c, s) - m(c / 4) }""",
        [MATRIX],
        1,
        False,
    ),
    "an append": (APPEND, [MATRIX, MATRIX[0] + 1, 3], 1, False),
    "the old row of a cache": (
        APPEND
        + """def f(inout float(L, D) C, float(D) x, int at) -> (O) {
            old = C(at, *)  put(C, x, at)  O(d) = old(d) - C(at, d) }""",
        [MATRIX, MATRIX[0] + 1, 3],
        3,
        True,
    ),
    "a recurrence": (
        """def f(float(L, D) a) -> (float(L, D) H) { h(d) = 0.0 where d in 0:D
            for t in 0:L { h(d) = 0.5 * h(d) + a(t, d)  H(t, *) = h } }""",
        [random(100, 4096)],
        1,
        False,
    ),
    "a recurrence with a vector of state": (
        """def f(float(L, D) u, float(D, S) A) -> (float(L, D) Y) { h(d, s) = 0.0 where d in 0:D, s in 0:S
            for t in 0:L { h(d, s) = tanh(A(d, s)) * h(d, s) + u(t, d)  Y(t, d) +=! h(d, s) } }""",
        [MATRIX, random(36, 8)],
        1,
        False,
    ),
    "a loop that leaves part of its result": (
        "def f(float(L, D) a, int n) -> (float(L, D) H) { for t in 1:n { H(t, d) = tanh(H(t - 1, d)) + a(t, d) } }",
        [MATRIX, 7],
        1,
        False,
    ),
    "carried values that swap": (
        "def f(float(N) X, int n) -> (a, b) { a = X  b(i) = -X(i)  for t in 0:n { c = a  a = b  b(i) = c(i) + b(i) } }",
        [VECTOR, 5],
        1,
        False,
    ),
}


def launches(entries):
    return sum(launches(entry["launches"]) if "repeat" in entry else 1 for entry in entries)


@pytest.mark.parametrize("name", CASES)
def test_launches_and_scratch(name):
    source, args, count, scratch = CASES[name]
    compiled = for_gpu(last_def(source), args)
    assert (launches(compiled.plan["launches"]), compiled.scratch_bytes > 0) == (count, scratch)
    assert "repeat" not in str(compiled.plan["launches"])


@pytest.mark.parametrize("backend", ["simulator", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_values(name, backend):
    source, args, *_ = CASES[name]
    assert_agrees(last_def(source), args, backend)


@pytest.mark.parametrize("name", ["a normalisation", "an optimiser's step", "carried values that swap"])
def test_values_without_fusion(name):
    source, args, count, _ = CASES[name]
    unfused = tc.Options(fuse=False)
    assert launches(for_gpu(last_def(source), args, options=unfused).plan["launches"]) > count
    assert_agrees(last_def(source), args, "simulator", unfused)


def test_a_large_loop_whose_points_depend_on_each_other_repeats_its_launches():
    relax = last_def("def f(float(N) X, int n) -> (U) { U = X  for s in 0:2 * n { U(i) = (U(i - 1) + U(i + 1)) / 2 } }")
    launches = for_gpu(relax, [tc.Spec((1 << 20,), "float32"), 3]).plan["launches"]
    (repeat,) = (entry for entry in launches if "repeat" in entry)
    assert repeat["to"] == {"n": 2, "1": 0}
    assert_agrees(relax, [random(1000), 3], "simulator")


def test_an_append_moves_only_its_row():
    plan = for_gpu(last_def(APPEND), [tc.Spec((1 << 20, 64), "float32"), tc.Spec((64,), "float32"), 5]).plan
    assert [launch["grid"] for launch in plan["launches"]] == [[1, 1, 1]]


def test_composing_costs_nothing():
    signature = "def f(float(B, K) X, float(N, K) W, float(N) b) -> (O) "
    composed = signature + "{ O = relu(linear(X, W, b)) }"
    written = signature + "{ O(i, n) +=! X(i, k) * W(n, k)  O(i, n) = O(i, n) + b(n)  O(i, n) = max(O(i, n), 0) }"

    def shape_of_code(source):
        compiled = for_gpu(last_def(source), [tc.Spec(s, "float32") for s in ((512, 256), (1024, 256), (1024,))])
        assert (len(compiled.plan["launches"]), compiled.scratch_bytes) == (1, 0)
        code, numbers = re.sub(r" *//.*\n", "", compiled.source), {}
        return re.sub(r"\b[A-Za-z_]\w*", lambda name: f"v{numbers.setdefault(name[0], len(numbers))}", code)

    assert shape_of_code(composed) == shape_of_code(written)


def test_scratch_is_reused_and_equal_kernels_are_compiled_once():
    steps = "  U(i) = exp(U((i + 1) % N)) + exp(U((i + 2) % N)) where i in 0:N\n" * 12
    compiled = for_gpu(last_def(f"def f(float(N) X) -> (U) {{ U = X\n{steps} }}"), [tc.Spec((1024,), "float32")])
    assert len(compiled.plan["launches"]) == 12
    assert compiled.scratch_bytes == 2 * 4096
    assert compiled.source.count("__global__") == 1


@pytest.mark.parametrize("backend", ["simulator", "cpu"])
@pytest.mark.parametrize("rest", ["O = T(0)", "O = E(0)", "O +=! i > 5 ? T(i) * T(i) : 0"])
def test_fusion_loses_no_bounds_check(rest, backend):
    function = last_def(f"def f(float(V) E, int32(N) ids) -> (O) {{ T(i) = E(ids(i))  {rest} }}")
    with pytest.raises(tc.BoundsError, match="subscript is 7"):
        function(random(4), np.int32([0, 7, 1]), backend=backend)


@pytest.mark.parametrize("backend", ["simulator", "cpu"])
def test_a_crowded_scatter_does_not_drift(backend):
    function = last_def("def f(uint8(N) bin) -> (float(2) H) { H(bin(i)) +=! 0.1 }")
    np.testing.assert_allclose(function(np.ones(400_000, np.uint8), backend=backend), [0, 40_000], rtol=2e-5)


@pytest.mark.parametrize("backend", ["simulator", "cpu"])
def test_an_axis_of_length_one_read_at_a_subscript_from_data(backend):
    function = last_def("""def f(float(N, U, D) X, int32(K) ids) -> (O) {
        T(n, u) +=! X(n, u, d)  O(n, k) = T(n, ids(ids(k))) }""")
    assert_agrees(function, [random(5, 1, 4), np.zeros(4, np.int32)], backend)
    with pytest.raises(tc.BoundsError):
        function(random(5, 1, 4), np.int32([0, 0, 9, 0]), backend=backend)
