"""Sums of products are regrouped where that pays, and keep their values, guards and checks."""

import itertools

import numpy as np
import pytest

import tc
from tc.ir.program import domain, statements, volume
from tc.pipeline import passes
from tests.agreement import assert_agrees, last_def, random

N = 40
SQUARE, VECTOR = random(N, N), random(N)
OTHER = SQUARE[::-1] * 0.5
CHAIN = "def f(float(N,N) A, float(N,N) B, float(N) x{}) -> (y) {{ y(i) +=! {} }}"


@pytest.fixture
def rewritten(monkeypatch):
    """The statements that a function has after the pass."""

    def of(function, *args):
        found, order = [], passes.PROGRAM_PASSES["order_contractions"]

        def spy(program, device):
            found.extend(statements(order(program, device).body))
            raise MemoryError  # nothing later is needed

        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setitem(passes.PROGRAM_PASSES, "order_contractions", spy)
            function.compile(*args, backend="cpu", options=tc.Options(unroll=3))  # not a plan that is cached
        return found

    return of


def points(members):
    return max(volume(domain(statement)) for statement in members)


def chain(value, more=""):
    return last_def(CHAIN.format(more, value))


@pytest.mark.parametrize(
    ("source", "args", "most"),
    [
        (CHAIN.format("", "A(i,j) * B(j,k) * x(k)"), [SQUARE, OTHER, VECTOR], N**2),
        (CHAIN.format("", "-exp(A(i,j)) * x(k) / (2 + B(j,k) * B(j,k)) / 3"), [SQUARE, OTHER, VECTOR], N**2),
        (CHAIN.format("", "A(i,j) * B(j,k) * x(k) - B(i,j) * A(k,j) * x(k)"), [SQUARE, OTHER, VECTOR], N**2),
        (CHAIN.format("", "A(i,j) * (B(j,k) + x(j) * x(k)) * x(k)"), [SQUARE, OTHER, VECTOR], N**2),
        (CHAIN.format("", "A(i,j) * B(j,k)"), [SQUARE, OTHER, VECTOR], N**2),
        (
            "def f(float(N,K) A, float(N,K) B, float(K) w) -> (S) { S(i,j) +=! (A(i,k) + B(j,k)) * w(k) }",
            [SQUARE, OTHER, VECTOR],
            N**2,
        ),
        (
            "def f(int32(N,N) A, int8(N,N) B, int32(N) x) -> (int64(N) y) { y(i) +=! A(i,j) * int64(B(j,k)) * x(k) }",
            [random(N, N, dtype="int32"), random(N, N, dtype="int8"), random(N, dtype="int32", below=1 << 30)],
            N**2,
        ),
        (
            "def f(float(N,N) A, float(N,N) B, float(N) x) -> (double(N) y) { y(i) +=! A(i,j) * B(j,k) * x(k) }",
            [a.round() for a in (SQUARE, OTHER, VECTOR)],
            N**2,
        ),
        (
            "def f(float(N,N) A, float(N,N) B) -> (s) { s +=! A(i,j) * B(j,k) * A(k,l) * B(l,i) }",
            [SQUARE, OTHER],
            N**3,
        ),
        (
            "def f(float(L,D) Q, float(L,D) K, float(L,D) V) -> (O) { O(t,e) +=! Q(t,d) * K(u,d) * V(u,e) }",
            [random(90, 12), random(90, 12)[::-1], random(90, 12) + 1],
            90 * 12 * 12,
        ),
        (
            "def f(float(R,R,R) G, float(N,R) U) -> (O) { O(i,j,k) +=! U(i,a) * U(j,b) * U(k,c) * G(a,b,c) }",
            [random(6, 6, 6), random(11, 6)],
            11**3 * 6,
        ),
        (
            """def f(float(R,N,R) G, float(N) x) -> (s) {
                s +=! G(0,i,a) * x(i) * G(a,j,b) * x(j) * G(b,k,c) * x(k) * G(c,l,0) * x(l) }""",
            [random(5, 7, 5), random(7)],
            5 * 7 * 5,
        ),
    ],
)
def test_the_cheapest_order_gives_the_same_values(rewritten, source, args, most):
    f = last_def(source)
    assert points(rewritten(f, *args)) <= most
    assert_agrees(f, args, "cpu")


def test_gradients_are_regrouped_too(rewritten, gpu_backend):
    f = last_def("def f(float(N,N,N) G, float(N,N) C) -> (O) { O(p,q,r) +=! C(i,p) * C(j,q) * C(k,r) * G(i,j,k) }")
    args = [random(9, 9, 9), random(9, 9), random(9, 9, 9) + 1]
    assert points(rewritten(f.grad(["G", "C"]), *args)) <= 9**4
    assert_agrees(f.grad(["G", "C"]), args, gpu_backend)


def test_a_gradient_that_is_0_in_part_is_regrouped_and_makes_no_nan(rewritten):
    source = """def f(float(N,N) A, float(N,N) B, float(N) x) -> (z) {
        y(i) +=! A(i,j) * B(j,k) * x(k)  z(i) = y(i) where i in 0:N / 2 }"""
    gradient, a = last_def(source).grad(["B", "x"]), SQUARE.copy()
    a[-1] = np.inf
    args = [a, OTHER, VECTOR, random(N // 2)]
    assert points(rewritten(gradient, *args)) <= N**2
    assert all(np.isfinite(result).all() for result in gradient(*args, backend="cpu"))
    assert_agrees(gradient, args, "cpu")


@pytest.mark.parametrize(
    "value",
    [
        "k < j ? A(i,j) * B(j,k) * x(k) : 0",
        "k < j ? A(i,j) * B(j,k) * x(k) : 0 where j in 0:i",
        "j > 0 && k < j ? A(i,j) * B(j - 1,k + 1) * x(k) : 0 where j in 0:N, k in 0:N",
        "k < j && x(k) > B(j,0) ? A(i,j) * B(j,k) * x(k) : 0",
    ],
)
def test_a_term_that_is_left_out_adds_nothing(rewritten, value):
    n = 72
    a, b = random(n, n), random(n, n)[::-1].copy()
    a[:, 0] = np.nan  # it meets only an empty sum
    b[np.triu_indices(n, 2)] = np.inf
    args = [a, b, random(n)]
    assert points(rewritten(chain(value), *args)) <= n**2
    assert np.isfinite(chain(value)(*args, backend="cpu")).all()
    assert_agrees(chain(value), args, "cpu")


@pytest.mark.parametrize("index", ["j", "k"])
def test_a_range_passed_at_launch_keeps_its_check(rewritten, index, gpu_backend):
    f = chain(f"A(i,j) * B(j,k) * x(k) where {index} in 0:used", ", int used")
    assert len(rewritten(f, SQUARE, OTHER, VECTOR, 5)) > 1
    for backend in ("cpu", gpu_backend):
        for used in (7, N):
            assert_agrees(f, [SQUARE, OTHER, VECTOR, used], backend)
        assert not f(SQUARE * np.nan, OTHER * np.nan, VECTOR * np.nan, 0, backend=backend).any()
        with pytest.raises(tc.BoundsError):
            f(SQUARE, OTHER, VECTOR, N + 1, backend=backend)


@pytest.mark.parametrize(("guard", "fails"), [("true", True), ("k != 3", False), ("k != 4", True)])
def test_a_gather_fails_only_where_it_is_made(rewritten, guard, fails):
    f = chain(f"{guard} ? A(i,j) * B(j,ids(k)) * x(k) : 0 where k in 0:N", ", int32(N) ids")
    ids = np.arange(N, dtype=np.int32)[::-1].copy()
    args = [SQUARE, OTHER, VECTOR, ids]
    assert points(rewritten(f, *args)) <= N**2
    assert_agrees(f, args, "cpu")
    ids[3] = N
    if fails:
        with pytest.raises(tc.BoundsError):
            f(*args, backend="cpu")
    else:
        assert_agrees(f, args, "cpu")


@pytest.mark.parametrize(
    ("statement", "size"),
    [
        ("O(i,j) +=! A(i,k) * A(0,k) * A(k,j) / A(1,j)", 512),  # a product already
        ("O(i,j) +=! (A(i,k) - A(j,k)) * (A(i,k) - A(j,k))", 512),  # these two would lose their digits
        ("O(i,j) +=! (A(i,k) - A(j,k)) * A(0,k)", 512),
        ("O(i) +=! A(i,j) * A(j,k) * A(0,k)", 8),  # too small to gain
        ("O(i) +=! A(i,j) * A(j,k) * A(0,k) where j in max(0, i - 2):i + 1, k in max(0, i - 2):i + 1", 512),
    ],
)
def test_what_would_not_gain_is_left(rewritten, statement, size):
    f = last_def(f"def f(float(N,N) A) -> (O) {{ {statement} }}")
    assert len(rewritten(f, tc.Spec((size, size), "float32"))) == 1


def test_no_intermediate_is_far_larger_than_the_operands(rewritten):
    f = last_def("def f(float(L,D) Q, float(L,D) K) -> (O) { O(t,e) +=! u <= t ? Q(t,d) * K(u,d) * K(u,e) : 0 }")
    for length, count in ((256, 2), (1 << 16, 1)):
        assert len(rewritten(f, *[tc.Spec((length, 64), "float32")] * 2)) == count


def test_a_long_chain_is_searched_quickly(rewritten):
    links = " * ".join(f"A({a},{b})" for a, b in itertools.pairwise("abcdeghijklmnopqrstuvwxz"))
    f = last_def(f"def f(float(N,N) A) -> (y) {{ y(a) +=! {links} }}")
    assert points(rewritten(f, SQUARE[:3, :3])) == 9
