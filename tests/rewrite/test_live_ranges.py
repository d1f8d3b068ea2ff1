"""A guard and a range leave out the same terms, NaN or not, and work follows what is left."""

import random

import ml_dtypes
import numpy as np
import pytest

import tc
from tests.programs.running import assert_agree

BACKENDS = ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)]
TYPES = {"float": (np.float32, 2e-5), "half": (np.float16, 1e-2), "bfloat16": (ml_dtypes.bfloat16, 4e-2)}

# The same terms, as a range of k and as a guard. They may use the row m, the column n, the batch b and a scalar.
ENDS = [
    ("0", "min(m + 1, K)", "k <= m"),
    ("min(m, K)", "K", "k >= m"),
    ("0", "used", "k < used"),
    ("used", "K", "!(k < used)"),
    ("max(m - 20, 0)", "min(m + 1, K)", "!(k > m || m - k > 20)"),
    ("max(m - 9, 0)", "min(m + 10, K)", "abs(k - m) < 10"),
    ("min(n, K)", "min(m + 1, K)", "k >= n && k <= m"),
    ("0", "min(min(m + 1, K), used)", "k <= m && k < used"),
    ("start(b)", "start(b + 1)", "k >= start(b) && k < start(b + 1)"),
    ("min(m / 16 * 16, K)", "min(m / 16 * 16 + 16, K)", "k / 16 == m / 16"),
]
HEAD = "def f({T}(B,M,K) X, {T}(B,K,N) Y, {T}(B,N,K) Z, int32(S) start, int used) -> ({T}(B,M,N) O)"
STATEMENTS = [  # what the guard is put around, and the identity
    ("O(b,m,n) +=! {}", "X(b,m,k) * Y(b,k,n)", "0"),
    ("O(b,m,n) +=! {}", "X(b,m,k) * Z(b,n,k) * 0.5", "0"),
    ("O(b,m,n) +=! {}", "X(b,m,k) * Y(b,k,n) / X(b,m,0)", "0"),
    ("O(b,m,n) max=! {}", "X(b,m,k) + Y(b,k,n)", "-inf"),
    ("O(b,m,n) +=! {}", "Y(b,k,n)", "0"),
    ("O(b,m,n) min=! {}", "X(b,m,k) * (n + 1)", "inf"),
]


def spoiled(rng, array, chance):
    """With NaN or infinity in a few places."""
    for _ in range(rng.integers(1, 4) * (rng.random() < chance)):
        array[tuple(rng.integers(0, n) for n in array.shape)] = rng.choice([np.nan, np.inf])
    return array


def check(source, arguments, backend, tolerance, **options):
    f = tc.define(source).f
    with np.errstate(all="ignore"):
        wanted = f(*arguments, backend="reference")
    got = f(*arguments, backend=backend, options=tc.Options(**options))
    for a, b in zip(*(r if isinstance(r, tuple) else (r,) for r in (got, wanted)), strict=True):
        assert_agree(a, b, tolerance, source)


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", seeds(7, 120))
def test_a_term_that_is_left_out_adds_nothing(seed, backend):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    element = choose.choice(["float", "float", "half"])
    (lo, hi, guard), (statement, term, neutral) = ENDS[seed % len(ENDS)], choose.choice(STATEMENTS)
    by_range = statement.format(f"{term} where k in {lo}:{hi}, m in 0:M, b in 0:B, n in 0:N")
    by_guard = statement.format(f"{guard} ? {term} : {neutral} where k in 0:K, m in 0:M, b in 0:B, n in 0:N")
    source = f"{HEAD.format(T=element)} {{ {choose.choice([by_range, by_guard])} }}"
    b, m, n, k = (
        choose.choice([1, 3]),
        choose.choice([5, 70, 136]),
        choose.choice([3, 40, 72]),
        choose.choice([12, 77, 200]),
    )
    dtype, tolerance = TYPES[element]
    x, y, z = (
        spoiled(rng, rng.uniform(0.5, 1, shape).astype(dtype), 0.7) for shape in ((b, m, k), (b, k, n), (b, n, k))
    )
    x[:, :, 0] = 1
    start = rng.integers(0, k + 1, b + 1, dtype=np.int32)
    split = choose.choice([None, None, 3])
    check(source, [x, y, z, start, choose.choice([0, 1, k // 2, k - 3, k])], backend, tolerance, split=split)


ATTENTIONS = [
    """top(h,m) max=! S(h,m,k) where k in {lo}:{hi}, m in 0:M
       z(h,m) +=! exp(S(h,m,k) - top(h,m)) where k in {lo}:{hi}
       O(h,m,e) +=! exp(S(h,m,k) - top(h,m)) / z(h,m) * V(h,k,e) where k in {lo}:{hi}""",
    """top(h,m) max=! {guard} ? S(h,m,k) : -inf where k in 0:K
       z(h,m) +=! {guard} ? exp2((S(h,m,k) - top(h,m)) / t) : 0 where k in 0:K
       O(h,m,e) +=! {guard} ? exp2((S(h,m,k) - top(h,m)) / t) * V(h,k,e) / z(h,m) : 0 where k in 0:K""",
    """top(h,m) max=! S(h,m,k) where k in {lo}:{hi}, m in 0:M
       z(h,m) +=! exp(S(h,m,k) - top(h,m)) where k in {lo}:{hi}
       O(h,m,e) +=! exp(S(h,m,k) - (top(h,m) + log(z(h,m)))) * V(h,k,e) where k in {lo}:{hi}""",
    "O(h,m,e) +=! {guard} ? tanh(S(h,m,k)) * V(h,k,e) : 0 where k in 0:K",
    """S(h,m,k) = {guard} ? S(h,m,k) : -inf where m in 0:M, k in 0:K
       O(h,m,e) +=! softmax(S)(h,m,k) * V(h,k,e)""",
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", seeds(5, 80))
def test_attention_leaves_out_what_its_mask_does(seed, backend):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    element, body = choose.choice(["float", "half"]), ATTENTIONS[seed % len(ATTENTIONS)]
    lo, hi, guard = (text.replace("(b", "(h") for text in choose.choice([e for e in ENDS if "n" not in e[2].split()]))
    source = f"""def f({element}(H,M,D) Q, {element}(H,K,D) W, {element}(H,K,E) V, int32(R) start, int used, float t)
        -> ({element}(H,M,E) O) {{ S(h,m,k) +=! wide(Q(h,m,d)) * W(h,k,d)
        {body.format(lo=lo, hi=hi, guard=guard)} }}"""
    h, m, k = 2, choose.choice([1, 40, 150]), choose.choice([70, 150])
    dtype, tolerance = TYPES[element]
    q, w, v = (rng.uniform(-1, 1, shape).astype(dtype) for shape in ((h, m, 16), (h, k, 16), (h, k, 24)))
    spoiled(rng, v, 0.7 * ("softmax" not in body))  # a weight of 0 may be skipped, or not
    start, t = np.int32([0, k // 3, k]), choose.choice([0.7, 0.7, -3.0])
    check(source, [q, w, v, start, choose.choice([0, 33, k - 3]), t], backend, 5 * tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [4, 130])
def test_a_guard_on_data_keeps_out_a_logarithm_of_zero(size, backend):
    source = "def f(float(M,K) P, float(N,K) Q) -> (O) { O(m,n) +=! P(m,k) > 0 ? P(m,k) * log(Q(n,k)) : 0.0 }"
    p = np.full((size, size), 0.5, np.float32)
    p[:, -1] = 0
    assert_agree(tc.define(source).f(p, p, backend=backend), p[:, :-1] @ np.log(p[:, :-1]).T, 1e-5)


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
@pytest.mark.parametrize(
    "body",
    [
        "O(m,n) +=! k <= m ? A(m,k) * B(k,n) : 0.0",
        "O(m,n) +=! A(m,k) * B(k,n) where k in 0:m + 1",
        "T = matmul(A, B)  O(m,n) = n < 10 ? T(m,n) : 0",
    ],
)
def test_a_gradient_takes_no_nan_from_a_term_that_is_left_out(body, backend):
    f = tc.define(f"def f(float(M,K) A, float(K,N) B) -> (O) {{ {body} }}").f
    a, b, cotangent = np.ones((3, 70, 70), np.float32)
    clean = f.grad(["A"])(a, b, cotangent, backend="reference")
    b[-1, -1] = np.nan
    clean[-1, -1] = clean[-1, -1] if "matmul" in body else np.nan
    assert_agree(f.grad(["A"])(a, b, cotangent, backend=backend), clean, 1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("queries", "length"), [(1, 24), (1, 100), (1, 5000), (70, 600)])
def test_decoding_reads_nothing_that_the_cache_has_not_filled(queries, length, backend):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, n, 16)).astype(np.float32) for n in (queries, length, length))
    wanted = tc.stdlib.causal_attention(q, k, v, 21, backend="reference")
    k[:, 21 + queries :] = v[:, 21 + queries :] = np.nan
    assert_agree(tc.stdlib.causal_attention(q, k, v, 21, backend=backend), wanted, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("guard", ["j <= i", "j >= i", "abs(i - j) < 9", "i < used && j < used"])
@pytest.mark.parametrize(
    "statements", ["C(i,j) +=! {} ? A(i,k) * A(j,k) : 0", "S(i,j) +=! A(i,k) * A(j,k)  C(i,j) = {} ? S(i,j) : 0"]
)
def test_part_of_a_product_is_computed_alone(statements, guard, backend):
    source = (
        f"def f(float(N,K) A, int used) -> (float(N,N) C) {{ {statements.format(guard)} where i in 0:N, j in 0:N }}"
    )
    check(source, [np.random.default_rng(0).standard_normal((300, 20)).astype(np.float32), 77], backend, 1e-5)
    if backend == "simulator":
        compiled = tc.define(source).f.compile(tc.Spec((4096, 512), "float32"), 1, backend="cuda", arch="sm_90")
        assert "over its live part" in compiled.source


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("first", [0, 1, 1234, 4999, 5000, 7000])
def test_an_update_from_a_scalar_touches_only_its_range(first, backend):
    f = tc.define("def f(inout float(N) a, int k) -> () { a(i) = 2 * a(i) where i in k:N }").f
    a = np.ones(5000, np.float32)
    f(a, first, backend=backend)
    np.testing.assert_array_equal(a, 1 + (np.arange(5000) >= first))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_greatest_integer_is_no_limit(backend):
    f = tc.define("def f(float(N) X, int64 last) -> (s) { s +=! k <= last ? X(k) : 0 }").f
    assert [f(np.ones(300, np.float32), last, backend=backend) for last in (2**63 - 1, -(2**63), 7)] == [300, 0, 8]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("guard", ["k - m < window", "abs(k - m) <= window"])
def test_a_window_may_be_as_wide_as_the_greatest_integer(guard, backend):
    source = f"def f(float(M,K) X, float(K,N) Y, int64 window) -> (O) {{ O(m,n) +=! {guard} ? X(m,k) * Y(k,n) : 0 }}"
    x = np.random.default_rng(0).random((70, 70), np.float32)
    for window in (2**63 - 1, 9, -(2**63)):
        check(source, [x, x, window], backend, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_guard_may_bound_one_index_by_another_that_is_cut_short(backend):
    source = "def f(float(K,J) X) -> (s) { s +=! k >= 40 && k < 80 && j <= k ? X(k,j) : 0 }"
    check(source, [np.random.default_rng(0).random((200, 200), np.float32)], backend, 1e-5)


def test_a_product_that_nothing_reads_still_makes_its_checks():
    f = tc.define("""def f(float(N,N) A, int lo, int hi) -> (O) {
        top(i) max=! A(i,k) where k in lo:hi
        T(i,j) +=! exp(A(i,k) - top(i)) * A(k,j) where k in lo:hi
        O(i) = A(i,0) }""").f
    a = np.ones((70, 70), np.float32)
    np.testing.assert_array_equal(f(a, 0, 70, backend="cpu"), a[:, 0])
    with pytest.raises(tc.BoundsError):
        f(a, 0, 71, backend="cpu")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ranges", ["k in 0:length(m)", "d in 0:2, k in 0:used", "k in used - 30:m + used"])
def test_a_guarded_product_costs_its_range_and_not_every_integer(ranges, backend):
    scalar = "int64" if "m + used" in ranges else "int"
    source = f"""def f(float(M,K) X, float(K,N) Y, int32(M) length, {scalar} used) -> (O) {{
        O(m,n) +=! m < used ? X(m,k) * Y(k,n) : 0 where {ranges} }}"""
    x = np.random.default_rng(0).random((70, 70), np.float32)
    check(source, [x, x, np.arange(70, dtype=np.int32), 30], backend, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_guards_that_leave_no_term_give_the_identity(backend):
    source = """def f(float(K) X, int first) -> (a, b) {
        a min=! k > 20 ? X(k) : inf where k in first:K
        b +=! k < 13 && k > 20 ? X(k) : 0 }"""
    check(source, [np.ones(40, np.float32), 13], backend, 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_passes_may_run_over_a_range_that_nothing_limits(backend):
    source = """def f(float(M,K) X, int64 n) -> (O) {
        top(m) max=! X(m,k % K) where k in -n:n
        O(m) +=! exp(X(m,k % K) - top(m)) where k in -n:n }"""
    check(source, [np.random.default_rng(0).random((5, 70), np.float32), 30], backend, 1e-5)


def test_conditions_too_hard_for_isl_still_compile():
    f = tc.define("""def f(float(M,K) X, float(K,N) Y, int32(B) first, int used) -> (O) {
        O(m,n) +=! k < used - 2 * m && k >= first(0) ? X(m,k) * Y(k,n) : 0 where k in min(2 * m, K):K }""").f
    x, y = np.random.default_rng(0).random((2, 136, 300), np.float32)
    arguments = x, y.T[:, :8].repeat(5, 1), np.int32([5]), 200
    wanted = f(*arguments, backend="reference")
    assert_agree(f(*arguments, backend="simulator", options=tc.Options(split=7)), wanted, 1e-5)
