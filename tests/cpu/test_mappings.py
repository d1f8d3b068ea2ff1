"""Each mapping against the reference, on sizes that leave ragged tiles and part vectors."""

import ml_dtypes
import numpy as np
import pytest

import tc
from tc.options import Cpu
from tc.runtime import cpu

BF16 = ml_dtypes.bfloat16
PRODUCT = "def f<T>(T(M,K) A, T(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"
LINEAR = """def f<T>(T(M,K) A, T(N,K) B, T(N) c) -> (C) {
    C(m,n) +=! A(m,k) * B(n,k)  C(m,n) = fmax(C(m,n) + c(n), 0) }"""
SOFTMAX = """def f<T>(T(N,D) X) -> (Y) {
    top(n) max=! X(n,d)  E(n,d) = exp(X(n,d) - top(n))  s(n) +=! E(n,d)  Y(n,d) = E(n,d) / s(n) }"""
CONVOLUTION = """def f(float(N,C,H,W) X, float(F,C,P,P) K, int step) -> (O) {
    O(n,m,y,x) +=! (r >= 0 && r < H && s >= 0 && s < W) ? X(n,c,r,s) * K(m,c,p,q) : 0
        where r = step * y + p - P / 2, s = step * x + q - P / 2,
            y in 0:(H + step - 1) / step, x in 0:(W + step - 1) / step
}"""
ATTENTION = """def f(float(H,L,D) Q, float(H,S,D) K, float(H,S,E) V, int at) -> (Y) {
    Y = causal_attention(Q, K, V, at) }"""
COLUMN_SUM = "def f<T>(T(N,D) X) -> (s) { s(d) +=! X(n,d) }"
DOT = "def f<T>(T(N) u, T(N) v) -> (s) { s +=! u(i) * v(i) }"
TRANSPOSE = "def f<T>(T(M,N) X) -> (O) { O(n,m) = X(m,n) }"
SCAN = """def f(float(L,D) a, float(L,D) u) -> (float(L,D) H) {
    h(d) = 0.0 where d in 0:D
    for t in 0:L { h(d) = tanh(a(t,d) * h(d)) + u(t,d)  H(t,*) = h } }"""

CASES = {
    "bias": ("map", "def f(float(N,D) X, float(D) c) -> (O) { O(n,d) = erf(X(n,d) + c(d)) }", (300, 131), (131,)),
    "short rows": ("map", "def f(float(N,D) X, float(N) c) -> (O) { O(n,d) = X(n,d) * c(n) }", (50, 3), (50,)),
    "joined axes": ("map", "def f(double(A,B,C) X) -> (O) { O(a,b,c) = sqrt(fabs(X(a,b,c))) }", (9, 5, 3, "f8")),
    "in place": ("map", "def f(inout float(N) X) -> () { X(i) = X(i) * 2 + 1 }", (43,)),
    "padded": (
        "map",
        "def f(half(N) X) -> (O) { O(i) = i > 2 && i < N + 3 ? X(i - 3) : 7 where i in 0:N + 9 }",
        (37, "f2"),
    ),
    "strided": ("map", "def f(float(N) X) -> (O, P) { O(i) = X(2 * i)  P(i) = X(N - 1 - i) }", (77,)),
    "gather": ("map", "def f(float(N) X, int64(M) at) -> (O) { O(i) = X(at(i)) }", (7,), (45, "i8")),
    "guard read from data": (
        "map",
        "def f(float(N) X, int(M) at) -> (O) { O(i) = at(i) < N ? X(at(i)) : -1 }",
        (3,),
        (45, "i4"),
    ),
    "scatter": (
        "map",
        "def f(float(N,D) X, int(N) at) -> (float(7,D) O) { O(at(n),d) += X(n,d) }",
        (90, 21),
        (90, "i4"),
    ),
    "transpose": ("transpose", TRANSPOSE, (203, 131)),
    "transpose of bytes": ("map", TRANSPOSE, (70, 67, "u1")),
    "channels last": ("transpose", "def f(float(N,C,H,W) X) -> (O) { O(n,y,x,c) = X(n,c,y,x) + c }", (2, 19, 5, 7)),
    "softmax": ("rows", SOFTMAX, (37, 203)),
    "softmax in 16 bits": ("rows", SOFTMAX, (5, 77, BF16)),
    "softmax in 64 bits": ("rows", SOFTMAX, (5, 77, "f8")),
    "split dot": ("rows", DOT, (300_007,), (300_007,)),
    "integer dot": ("rows", DOT, (1003, "i1"), (1003, "i1")),
    "moments": (
        "rows",
        """def f(float(N,C,S) X) -> (mu, v, Y) { mu(c) +=! X(n,c,s) / (N * S)
        v(c) +=! (X(n,c,s) - mu(c)) * (X(n,c,s) - mu(c))  Y(n,c,s) = (X(n,c,s) - mu(c)) * rsqrt(v(c)) }""",
        (5, 3, 43),
    ),
    "first of the greatest": (
        "rows",
        "def f(int(N,D) X) -> (i, m) { i(n) argmax=! X(n,d)  m(n) min=! X(n,d) }",
        (9, 131, "i4"),
    ),
    "triangle": ("rows", "def f(float(N,N) X) -> (s) { s(i) +=! X(i,j) where i in 0:N, j in 0:i + 1 }", (75, 75)),
    "ranges read from data": (
        "rows",
        "def f(float(P) X, int(R) at) -> (s) { s(r) +=! X(p) where r in 0:R - 1, p in at(r):at(r + 1) }",
        (90,),
        np.int32([0, 0, 3, 40, 38, 90]),
    ),
    "any": ("rows", "def f(bool(N,D) X) -> (a) { a(n) min=! X(n,d) || d > 1 }", (19, 35, "?")),
    "up to a position": (
        "rows",
        """def f(float(H,L) X, int at) -> (s) {
        top(h) max=! X(h,u) where u in 0:at + 1  s(h) +=! exp(X(h,u) - top(h)) where u in 0:at + 1 }""",
        (3, 100),
        42,
    ),
    "column sum": ("columns", COLUMN_SUM, (40, 37)),
    "column sum in strips": ("columns", COLUMN_SUM, (1031, 275)),
    "column softmax": ("columns", SOFTMAX.replace("(n,d)", "(d,n)"), (300, 275)),
    "column argmin": ("columns", "def f(int(N,D) X) -> (i) { i(d) argmin=! X(n,d) }", (300, 275, "i4")),
    "bags": ("columns", "def f(float(E,D) T, int(B,L) at) -> (O) { O(b,d) +=! T(at(b,l),d) }", (7, 45), (9, 11, "i4")),
    "padded pool": (
        "columns",
        """def f(float(C,H,H) X) -> (O) {
        O(c,y,x) max=! r >= 0 && r < H && s >= 0 && s < H ? X(c,r,s) : -inf
        where r = 2 * y + p - 1, s = 2 * x + q - 1, p in 0:3, q in 0:3, y in 0:H / 2, x in 0:H / 2 }""",
        (3, 38, 38),
    ),
    "scan": ("polyhedral", SCAN, (9, 75), (9, 75)),
    "product": ("contraction", PRODUCT, (131, 301), (301, 77)),
    "product in 64 bits": ("contraction", PRODUCT, (31, 40, "f8"), (40, 27, "f8")),
    "product of integers": ("contraction", PRODUCT, (31, 40, "i1"), (40, 27, "i1")),
    "split product": ("contraction", PRODUCT, (30, 9001), (9001, 33)),
    "linear": ("contraction", LINEAR, (53, 270), (203, 270), (203,)),
    "linear in 16 bits": ("contraction", LINEAR, (53, 70, BF16), (43, 70, BF16), (43, BF16)),
    "batched": (
        "contraction",
        "def f(float(B,K,M) X, float(B,N,K) Y) -> (Z) { Z(b,n,m) +=! X(b,k,m) * Y(b,n,k) }",
        (7, 18, 26),
        (7, 21, 18),
    ),
    "distances": (
        "contraction",
        "def f(float(N,D) X, float(C,D) Y) -> (S) { S(n,c) max=! fabs(X(n,d) - Y(c,d)) }",
        (45, 19),
        (51, 19),
    ),
    "convolution": ("contraction", CONVOLUTION, (2, 35, 13, 21), (19, 35, 3, 3), 1),
    "strided convolution": ("contraction", CONVOLUTION, (1, 3, 37, 37), (16, 3, 7, 7), 2),
    "convolution of small images": ("contraction", CONVOLUTION, (3, 9, 5, 5), (40, 9, 3, 3), 1),
    "attention": ("task-local", ATTENTION, (5, 211, 24), (5, 150, 24), (5, 150, 20), 7),
    "attention of one query": ("task-local", ATTENTION, (6, 1, 24), (6, 150, 24), (6, 150, 20), 70),
    "nearest": (
        "task-local",
        """def f(float(N,D) X, float(C,D) Y) -> (which, S) {
        G(n,c) +=! X(n,d) * Y(c,d)  H(n,c) = G(n,c) * G(n,c)  S(n) +=! H(n,c)  which(n) argmin=! H(n,c) }""",
        (1009, 19),
        (251, 19),
    ),
    "two layers": (
        "task-local",
        """def f(float(B,K) X, float(N,K) V, float(M,N) W) -> (H, Y) {
        H(b,n) +=! X(b,k) * V(n,k)  H(b,n) = tanh(H(b,n))  Y(m,b) +=! H(b,n) * W(m,n) }""",
        (1009, 19),
        (51, 19),
        (33, 51),
    ),
    "scan of one number": (
        "general",
        "def f(float(L) u) -> (h) { h = 0.0  for t in 0:L { h = 0.5 * h + u(t) } }",
        (19,),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_mapping(agrees, name):
    mapping, *case = CASES[name]
    assert f"{mapping}: " in agrees(*case)


OTHER_MACHINES = ["padded pool", "strided convolution", "softmax in 16 bits", "transpose", "product in 64 bits"]


@pytest.mark.parametrize("target", [Cpu(16, 32), Cpu(64, 32)], ids=["16 bytes", "64 bytes"])
@pytest.mark.parametrize("name", OTHER_MACHINES)
def test_other_widths_of_register(agrees, monkeypatch, name, target):
    monkeypatch.setattr(cpu, "host", lambda: target)
    agrees(*CASES[name][1:])


@pytest.mark.parametrize(
    ("name", "options", "shown"),
    [
        ("product", tc.Options(tile=(12, 16, 40), vector=4), "12 m x 16 n"),
        ("softmax", tc.Options(vector=1), "general: "),
        ("padded pool", tc.Options(unroll=3, vector=4), "3 vectors"),
        ("convolution", tc.Options(split=64), "part"),
        ("column sum", tc.Options(split=3), "part"),
    ],
)
def test_options(agrees, name, options, shown):
    assert shown in agrees(*CASES[name][1:], options=options)


def test_operands_in_any_layout(agrees):
    rng = np.random.default_rng(1)
    a, b = rng.standard_normal((90, 120), np.float32), rng.standard_normal((50, 45), np.float32)
    agrees(PRODUCT, a[::-2, 1::3].T, b.T)
    agrees(SOFTMAX, np.broadcast_to(a[0, ::-1], (5, 120)))


def test_a_task_local_kernel_is_not_made_of_boxes_that_would_each_pack_the_whole_image():
    function = tc.define("""def f(float(3,H,H) X, float(F,3,7,7) K) -> (O) {
        S(m,y,x) +=! X(c,y + p,x + q) * K(m,c,p,q)
        O(m,y,x) max=! S(m,2 * y + p,2 * x + q) where p in 0:3, q in 0:3 }""").f
    specs = tc.Spec((3, 118, 118), "float32"), tc.Spec((64, 3, 7, 7), "float32")
    assert "task-local" not in function.compile(*specs, backend="cpu").explain()


@pytest.mark.parametrize("queries", [1, 130])
def test_causal_attention_stops_at_the_last_key_that_a_box_sees(agrees, queries):
    shapes = (8, queries, 24), (8, 600, 24), (8, 600, 20)
    for position in (-3, 0, 300, 700):
        agrees(ATTENTION, *shapes, position)
    q, k, v = (np.ones(shape, np.float32) for shape in shapes)
    v[:, 300:] = np.nan
    np.testing.assert_allclose(tc.define(ATTENTION).f(q, k, v, 5), 1, rtol=1e-5)


@pytest.mark.parametrize("axes", ["n,d", "d,n"])
def test_positions_among_ties_infinities_and_nan(agrees, axes):
    x = np.random.default_rng(2).choice(np.float32([-np.inf, -1, 1, np.inf]), (43, 43))
    x[3], x[:, 5], x[7, [20, 11]], x[[30, 9], 13] = -np.inf, np.inf, np.nan, np.nan
    agrees(f"def f(float(N,N) X) -> (a, b) {{ a(n) argmax=! X({axes})  b(n) argmin=! X({axes}) }}", x)


def test_a_row_is_read_in_three_passes():
    assert "in 3 passes" in tc.define(SOFTMAX).f.compile(tc.Spec((8, 100), "float32"), backend="cpu").explain()


@pytest.mark.parametrize(
    ("source", "shapes"),
    [(DOT, [(1 << 22,)] * 2), (COLUMN_SUM, [(1 << 18, 16)]), (PRODUCT, [(8, 1 << 18), (1 << 18, 16)])],
)
def test_long_sums_do_not_drift(source, shapes):
    arrays = [np.full(shape, 0.1, np.float32) for shape in shapes]
    exact = max(shapes[0]) * float(np.float32(0.1)) ** len(shapes)
    np.testing.assert_allclose(
        tc.define(source).f(*arrays, backend="cpu", options=tc.Options(split=1)), exact, rtol=2e-5
    )


def test_a_bad_subscript_in_one_lane_is_reported():
    at = np.zeros(45, np.int64)
    at[43] = 7
    with pytest.raises(tc.BoundsError, match="subscript is 7"):
        tc.define(CASES["gather"][1]).f(np.zeros(7, np.float32), at, backend="cpu")


def test_an_operand_is_not_transposed_into_a_panel_whose_depth_is_interleaved(agrees):
    source = "def f(float(H,T,D) A, float(H,T,U) B) -> (C) { C(u,d) +=! A(h,t,d) * B(h,t,u) where t in u:T }"
    agrees(source, (2, 203, 24), (2, 203, 203))


@pytest.mark.parametrize("op", ["+=!", "argmax=!"])
def test_sparse_rows_of_every_length_and_with_wild_ends(op):
    f = tc.define(f"""def f(int32(R) start, int32(E) column, double(E) value, double(C) x) -> (y) {{
        y(r) {op} value(p) * x(column(p)) where p in start(r):start(r + 1) }}""").f
    rng, start = np.random.default_rng(0), np.cumsum([0, *range(10), 64, 65, 0, 700, 3], dtype=np.int32)
    column, value, x = rng.integers(0, 50, start[-1], np.int32), rng.normal(size=start[-1]), rng.normal(size=50)
    compiled = f.compile(start, column, value, x, backend="cpu")
    assert "sparse rows" in compiled.explain()
    np.testing.assert_allclose(compiled(start, column, value, x), f(start, column, value, x, backend="reference"))
    for array, at, wrong in ((start, -1, start[-1] + 1), (start, 0, -1), (column, 8, 50)):
        right, array[at] = array[at], wrong
        with pytest.raises(tc.BoundsError, match=f"subscript is {wrong - (wrong > 50)}"):
            compiled(start, column, value, x)
        array[at] = right
