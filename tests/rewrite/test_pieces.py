"""Scratch stays under its limit, and the values stay the same."""

import numpy as np
import pytest

import tc
from tests.programs.running import assert_agree

BACKENDS = ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)]
TWO_WAYS = """def f(float(N,D) X) -> (a, b) { G(i,j) +=! X(i,d) * X(j,d)  P = softmax(G)
    a(j) +=! P(i,j) * P(i,j)  b(i) max=! P(i,j) * X(j,0) }"""
KERNEL_SUM = """def f(float(N,3) X, float(M,3) Y, float(M) w) -> (s) {
    R(i,j) +=! pow(X(i,d) - Y(j,d), 2)  s(i) +=! exp(-R(i,j)) * w(j) }"""
ATTENTION = "def f(float(H,L,D) Q, float(H,L,D) K, float(H,L,D) V) -> (O) { O = causal_attention(Q, K, V) }"
LOSS = (
    "def f(float(M,K) X, float(V,K) W, float(V) c, int64(M) y) -> (loss) { loss = cross_entropy(linear(X, W, c), y) }"
)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32) / 2


def as_tuple(results):
    return results if isinstance(results, tuple) else () if results is None else (results,)


def with_gradient(f, arguments):
    specs = [s for s in f.compile(*arguments, backend="reference").result_specs if "float" in str(s.dtype)]
    return f.grad(), [*arguments, *(random(*s.shape).astype(s.dtype) for s in specs)]


CASES = {
    "readers along both axes": lambda: (tc.define(TWO_WAYS).f, [random(301, 12)]),
    "their gradient": lambda: with_gradient(tc.define(TWO_WAYS).f, [random(301, 12)]),
    "attention's gradient": lambda: with_gradient(
        tc.define(ATTENTION).f, [random(2, 203, 8) + n / 9 for n in range(3)]
    ),
    "a loss's gradient": lambda: with_gradient(
        tc.define(LOSS).f, [random(150, 16), random(500, 16), random(500), np.arange(150)]
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_a_program_runs_in_pieces(name, backend):
    f, arguments = CASES[name]()
    compiled = f.compile(*arguments, backend=backend, options=tc.Options(scratch_limit=200_000))
    assert compiled.scratch_bytes <= 200_000
    for got, wanted in zip(as_tuple(compiled(*arguments)), as_tuple(f(*arguments, backend="reference")), strict=True):
        assert_agree(got, wanted, 2e-5)


@pytest.mark.parametrize("target", [{"backend": "cpu"}, {"backend": "cuda", "arch": "sm_90"}])
def test_the_limit_holds_at_full_size(target):
    f, points = tc.define(TWO_WAYS).f, tc.Spec((3001, 64), "float32")
    assert f.compile(points, options=tc.Options(scratch_limit=4 << 20), **target).scratch_bytes <= 4 << 20
    assert f.compile(tc.Spec((100_000, 64), "float32"), **target).scratch_bytes <= 256 << 20


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sum_over_pairs_stores_none(backend):
    for f, arguments in (
        pair := (tc.define(KERNEL_SUM).f, [random(700, 3), random(501, 3), random(501)]),
        with_gradient(*pair),
    ):
        compiled = f.compile(*arguments, backend=backend)
        assert compiled.scratch_bytes < 700 * 501  # a quarter of the pairs; the parts of split sums take some
        for got, wanted in zip(as_tuple(compiled(*arguments)), as_tuple(f(*arguments, backend="reference"))):
            assert_agree(got, wanted, 2e-5)


def test_a_size_that_changes_keeps_to_the_limit():
    f, options = tc.define(TWO_WAYS).f, tc.Options(scratch_limit=200_000)
    for n in (290, 300):
        assert_agree(f(random(n, 12), options=options)[0], f(random(n, 12), backend="reference")[0], 2e-5)
    general = f.compile(tc.Spec((290, 12)), options=options, dynamic={"N": 300})
    assert general.at(tc.Spec((280, 12))).scratch_bytes <= 200_000


def test_a_call_that_must_exceed_the_limit_names_the_tensor():
    f = tc.define("def f(float(N,N) X) -> (O) { T = matmul(X, X)  O = matmul(T, T) }").f
    with pytest.warns(tc.TCWarning, match=r"over its limit of 1,000, and could not compute `\w+`, of shape \(99, 99\)"):
        got = f(random(99, 99), options=tc.Options(scratch_limit=1000))
    assert_agree(got, np.linalg.matrix_power(random(99, 99), 4), 1e-5)


def test_readers_that_wait_for_whole_rows_get_their_own_product():
    """The weights' gradient would otherwise be summed over pieces of the rows, in a temporary of its own."""
    f, arguments = with_gradient(tc.define(LOSS).f, [random(200, 64), random(3000, 64), random(3000), np.arange(200)])
    arguments = [a.astype(np.float16) if a.dtype == np.float32 else a for a in arguments]
    f = tc.define(LOSS.replace("float", "half")).f.grad()
    compiled = f.compile(*arguments, options=tc.Options(scratch_limit=600_000))
    assert compiled.scratch_bytes <= 600_000 < 3000 * 64 * 4
    for got, wanted in zip(compiled(*arguments), f(*arguments, backend="reference")):
        assert_agree(got, wanted, 4e-3)


CONTRAST = """def f(float(N,D) X, float(N,D) Y) -> (loss) { S(i,j) +=! X(i,d) * Y(j,d)
    a(i) +=! exp(S(i,j))  b(j) +=! exp(S(i,j))  loss +=! log(a(i)) + log(b(i)) - 2 * dot(X(i,*), Y(i,*)) }"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_product_that_waits_for_rows_and_for_columns_is_formed_twice(backend):
    f, arguments = with_gradient(tc.define(CONTRAST).f, [random(300, 12), random(300, 12)[::-1]])
    compiled = f.compile(*arguments, backend=backend, options=tc.Options(scratch_limit=150_000))
    assert compiled.scratch_bytes <= 150_000
    for got, wanted in zip(compiled(*arguments), f(*arguments, backend="reference")):
        assert_agree(got, wanted, 2e-5)


def test_a_sum_that_is_compared_with_its_maximum_is_formed_once():
    f = tc.define("""def f(float(N,D) X) -> (count) { S(i,j) +=! X(i,d) * X(j,d)
        a(i) max=! S(i,j)  b(j) max=! S(i,j)  count +=! S(i,j) == a(i) && S(i,j) <= b(j) }""").f
    with pytest.warns(tc.TCWarning, match="could not compute `S`"):
        assert f(random(300, 40), options=tc.Options(scratch_limit=100_000)) == 300
