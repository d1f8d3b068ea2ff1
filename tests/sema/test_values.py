"""What programs mean: types, statements, ranges and loops. Each answer is checked for its element type too."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import float16 as f16
from numpy import float32 as f32
from numpy import float64 as f64
from numpy import int8 as i8
from numpy import int32 as i32
from numpy import int64 as i64
from numpy import uint8 as u8
from numpy import uint32 as u32
from numpy import uint64 as u64

X = f32([1, 2, 4, 8, 16])
M = f32([[1, 2, 3], [4, 5, 6]])
VECTOR = "def f(float(N) X) -> (O) "
MATRIX = "def f(float(R, C) M) -> (O) "
INF = np.inf


def same(got, wanted):
    for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, wanted)), strict=True):
        b = np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=4 * np.finfo(b.dtype).eps)
        else:
            np.testing.assert_array_equal(a, b)


OPERANDS = {
    "b": np.bool_(True),
    "s8": i8(-100),
    "u8": u8(200),
    "u32": u32(3_000_000_001),
    "s64": i64(5),
    "u64": u64(2**63 + 1),
    "h": f16(3),
    "bf": bfloat16(2),
    "x": f32(0.5),
}
EXPRESSIONS = {
    "b + b": i32(2),
    "b & b": np.True_,
    "b ^ b": np.False_,
    "max(b, false)": np.True_,
    "b ? b : false": np.True_,
    "-b": i32(-1),
    "b + u8": u8(201),
    "u8 + u8": u8(144),
    "(u8 + u8) / 2": i32(200),
    "wide(u8 + u8)": i32(400),
    "uint8(u8 + u8) + 0": i32(144),
    "s8 + u8": i8(100),
    "u8 + 1": i32(201),
    "u8 << 4": i32(3200),
    "b << 40": i32(0),
    "s8 >> -1": i32(-1),
    "1 << s64": i32(32),
    "u32 / 2": u32(1_500_000_000),
    "u32 & 0xFFFFFFFF": u32(3_000_000_001),
    "u32 - (1 << 31)": u32(852_516_353),
    "u32 > 7": np.True_,
    "u32 + -1": i32(3_000_000_000 - 2**32),
    "u32 + s64": i64(3_000_000_006),
    "u64 % 10": u64(9),
    "u64 == 9223372036854775809": np.True_,
    "max(u32, 4)": u32(3_000_000_001),
    "h + s64": f16(8),
    "h * 0.5": f16(1.5),
    "h + bf": f32(5),
    "h * x": f32(1.5),
    "h * 30000 / 60000": f16(1.5),
    "wide(h)": f32(3),
    "float(0.5) * h": f32(1.5),
    "s64 * 0.5": f32(2.5),
    "sqrt(s64 - 1) * h": f16(6),
    "(b ? 0.5 : 1) * h": f16(1.5),
    "double(0.1)": f64(0.1),
    "double(x) * 0.1": f64(0.05),
    "-7 / 2": i32(-4),
    "-7 % 2": i32(1),
    "7 / 0 + 7 % 0": i32(0),
    "-7.5 % 2": f32(0.5),
    "2147483647 + 1": i32(-(2**31)),
    "-2147483648": i32(-(2**31)),
    "2147483648": i64(2**31),
    "x * (65536 * 65536)": f32(2**31),
    "s64 + 65536 * 65536": i64(2**32 + 5),
    "int8(300.7)": i8(127),
    "int(nan)": i32(0),
    "bool(x)": np.True_,
    "abs(s8)": i8(100),
    "popcount(u32)": i32((3_000_000_001).bit_count()),
    "popcount(255)": i32(8),
    "isinf(x / 0) && !isnan(s8)": np.True_,
    "detach(x) + detach(1)": f32(1.5),
    "1 | 2 ^ 3 & 4 << 1 + 1 * 2": i32(3),
    "6 & 3 == 2": np.True_,
    "0 ? 1 : 0 ? 2 : 3": i32(3),
    "010 + 0x1F + 1. + .5 + 1e1 + 2.0f": f32(54.5),
}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(run, expression):
    parameters = ", ".join(f"{value.dtype}(1) {name}_" for name, value in OPERANDS.items())
    names = ", ".join(f"{name} = {name}_(0)" for name in OPERANDS)
    got = run(f"def f({parameters}) -> y {{ y = {expression} where {names} }}", *map(np.atleast_1d, OPERANDS.values()))
    same(got, EXPRESSIONS[expression])


ON_A_VECTOR = {
    "O(i) = X(i + 3)": f32([8, 16]),
    "O(i) = X(i + 5)": f32([]),
    "O(i) = X(-2 * i + 4)": f32([16, 4, 1]),
    "O(i) = X((i + 1) / 2)": f32([1, 2, 2, 4, 4, 8, 8, 16, 16]),
    "O(i) = X(4 - i / 2) where exists X(i)": f32([16, 16, 8, 8, 4]),
    "O(i) = X(i * i) where i in 0:3": f32([1, 2, 16]),
    "O(i) = X(i) > 2 ? X(i + 1) : 0": f32([0, 0, 8, 16]),
    "O(i) = i % 2 ? X(i) : 0": f32([0, 2, 0, 8, 0]),
    "O(i) = i == 0 || X(i - 1) > 3 where i in 0:N": np.array([1, 0, 0, 1, 1], bool),
    "O(i) = N > 9 ? X(9) : X(i)": X,
    "O(i) +=! X(j - i) where i in 0:2, j in i:i + 2": f32([3, 3]),
    "O(i) +=! X(i + k) where k in 0:0": f32([0] * 6),
    "O(i) = 1 where exists X(i + k), k in 0:2": i32([1] * 4),
    "O +=! 1 where k in -2:3": i32(5),
    "O argmax=! X(k) where k in 1:3": i32(2),
    "O argmin=! X(k) where k in 3:3": i32(-1),
    "O(i) argmin=! X(k) where i in 0:3, k in 1:i + 1": i32([-1, 1, 1]),
    "O min=! int8(X(k)) where k in 2:2": i8(127),
    "O max=! uint8(X(k))": u8(16),
    "O *=! X(k) > 0": i32(1),
    "S(i) = X(i - 1)  T = S  O(i) = T(i) + 0 * X(i)": f32([1, 2, 4, 8]),
    "S(i) = X(i - 1)  T = S(*)  O = T(1)": f32(1),
    "S(i) = X(i - 1)  T = S(2:4)  O = T(0)": f32(2),
    "O = X(1:4)(1:3)": f32([4, 8]),
    "O(i, *) = X(i:i + 4)": f32([[1, 2, 4, 8], [2, 4, 8, 16]]),
    "O = X  O(1:3) = X(3:5)": f32([1, 8, 16, 8, 16]),
    "O = X  O(1:3) +=! X(k:k + 2) where k in 0:2": f32([1, 3, 6, 8, 16]),
    "O = X  O(i) max=! X(i) where i in 1:3": f32([-INF, 2, 4, -INF, -INF]),
    "O = X  O(2) *=! X(k) where k in 0:0": f32([1, 2, 1, 8, 16]),
    "O = X  O(i / 2) += X(i)": f32([4, 14, 20, 8, 16]),
    "O = X  O(N - 1 - i) = O(i)": X[::-1],
    "O = X  O((i + 2) % N) = X(i)": np.roll(X, 2),
    "O = X  O += X": 2 * X,
    "O(i) = uint8(X(i))  O(0) = 255  O(i) += 1": u8([0, 3, 5, 9, 17]),
    "O(i) = uint8(X(i))  O(0) = -1": i32([-1, 2, 4, 8, 16]),
    "O(i) = half(X(i))  O(0) = 0.5": f16([0.5, 2, 4, 8, 16]),
    "O(i) = X(i) > 3  O(i) += X(i) > 5": i32([0, 0, 1, 2, 2]),
    "O(i) = half(0) where i in 0:2  O(k % 2) += half(X(k))": f16([21, 10]),
    "O(i) = false where i in 0:2  O(k % 2) max= X(k) > 9": np.array([True, False]),
    "T(i) = i where i in 0:N  U(i) = T(i) / 2  T(i) = T(i) + 0.5  O(i) = U(i) + T(i)": f32([0.5, 1.5, 3.5, 4.5, 6.5]),
    "E = N / 2  F = E > 1 ? E + 1 : 0  O(i) = X(i) * rsqrt(2 * E) where i in 0:F": f32([0.5, 1, 2]),
    "O(i) = u where u = t * t, t = X(j), j = i": X * X,
    "O(i) = T(i) where T = relu(X)": X,
    "O(relu) = X(relu)": X,
    "relu = relu(X)  O(i) = relu(i)": X,
    "O(i) = X(i) <=> O(i)": X,
    "min = X(0)  max= X(1);; O max=! min + max": f32(3),
    "O = X  for t in 1:N { O(t) += O(t - 1) }": X.cumsum(),
    "O = 0.0  for t in 0:N { O = t > 0 ? O + X(t - 1) : 0 }": f32(15),
    "O = X  for t in 0:2 { at = 2 * t  O(at:at + 2) = X(0:2) }": f32([1, 2, 1, 2, 16]),
    "O = X  for t in 0:3 { O(i) += 1 where i in 0:t }": f32([3, 3, 4, 8, 16]),
    "O = X  for t in 0:3 { O(i) +=! X(k) where i in t:N, k in 0:2 }": f32([0, 0, 3, 3, 3]),
    "O = X  for t in 9:9 { O(t) = 0 }  O(t) += X(t)": 2 * X,
}


@pytest.mark.parametrize("body", ON_A_VECTOR)
def test_statements(run, body):
    same(run(f"{VECTOR}{{ {body} }}", X), ON_A_VECTOR[body])


@pytest.mark.parametrize(
    ("source", "arguments", "wanted"),
    [
        ("def f(float(N) X) -> (float(2 * N) O) { O(2 * i) += X(i) }", [X[:2]], f32([1, 0, 2, 0])),
        ("def f(float(N) X) -> (float(E) O) { E = N / 2  O(i) = X(2 * i) where i in 0:E }", [X], f32([1, 4])),
        ("def f(float(N) X) -> (half O) { O +=! X(i) * 10000 - X(i) * 9999 }", [X], f16(31)),
        ("def f(float(N) X) -> (int8(2) O) { O(i) max=! int(X(k)) where k in 0:i }", [X], i8([-128, 1])),
        ("def f(float(N) X) -> (int64(2) O) { O(0) argmax=! X(k) }", [X], i64([4, 0])),
        (
            "def f(float(R, C) M) -> (float(R, C) O) { O = M  O(1, c) +=! 1 where c in 0:1 }",
            [M],
            f32([[1, 2, 3], [1, 0, 0]]),
        ),
        ("def f(float(N) X, int n, float(n + 1) Y) -> O { O = Y }", [X, 4, X], X),
        ("def f(float(N) X, int n) -> O { O(i) = X(i + n) }", [X, 3], f32([8, 16])),
        ("def f(float(N) X, int n) -> O { O = X(n:n + 2) }", [X, 3], f32([8, 16])),
        ("def f(float(N) X, int n) -> O { O = X(1:n) }", [X, np.array(3, i32)], f32([2, 4])),
        ("def f(float(N) X, int n) -> O { O = 0.0  for t in 0:n { O += X(t) } }", [X, np.array(3, i32)], f32(7)),
        (
            "def f(float(N) X, int n) -> (float(N) O) { O(i) +=! X(i) * k where i in 0:n, k in 0:3 }",
            [X, 2],
            f32([3, 6, 0, 0, 0]),
        ),
        ("def f(float(N) X, int s) -> (float(9) O) { O(s * i) = X(i) }", [X[:2], 8], f32([1, *[0] * 7, 2])),
        ("def f(float(N) X) -> y { y = 1.0 / (N * N * N * N * N * N) }", [np.zeros(2048, f32)], f32(2.0**-66)),
        ("def f(double x) -> (y, z) { y = 0.1  z = int(16777217.0) }", [1.0], (f64(0.1), i32(16777217))),
        ("def f<T>(T x, T z = 2) -> y { y = T(x * z) }", [3], i32(6)),
        ("def f<T>(T x, T z) -> y { y = x * z }", [3, 0.5], f32(1.5)),
        ("def f<T>(T(N) X, T eps = 1e-12) -> y { y = wide(X(0)) + eps }", [f16([0])], f32(1e-12)),
        ("def f(float(...) X) -> (float(..., 2) O) { O(..., 1) = X(...) }", [X[:2]], f32([[0, 1], [0, 2]])),
        ("def f(float(...) X) -> O { O(...) = X(...) + X(...) }", [2.0], f32(4)),
        ("def f(float(N) X, bool first) -> O { O = first ? X(0) : X(1) }", [X, False], f32(2)),
        ("def f(float(N) X) -> (m, s) { m max=! X(i)  s +=! X(i) }", [f32([])], (f32(-INF), f32(0))),
    ],
)
def test_signatures(run, source, arguments, wanted):
    same(run(source, *arguments), wanted)


LIBRARY = """
def inner(float(N) u, float(N) v) -> s { s +=! u(i) * v(i) }
def mv(float(R, C) A, float(C) x) -> y { y(r) +=! A(r, c) * x(c) }
def both(float(R, C) A) -> (rows, columns) { rows(r) +=! A(r, c)  columns(c) +=! A(r, c) }
def at(float(N) X, int n) -> y { y = X(n) }
def twice(float x) -> y { y = 2 * x }
def share(float(...) X) -> Y { Y = softmax(X) }
def hot(int n) -> (float(3) y) { y(n) = 1 }
def smooth(float(N) X) -> Y { Y(i) = X(i - 1) + X(i) + X(i + 1) }
def bump(inout float(N) X) -> old { old = X(0)  X(i) += 1 }
def exchange(inout float(N) A, inout float(N) B) -> () { T = A  A = B  B = T }
def double_it(inout float x) -> () { x *= 2 }
def on(float(N) X, def g) -> Y { Y(i) = g(X(i)) }
"""
ON_A_MATRIX = {
    "O(b, r) = mv(M(r, c), M(b, *))": M @ M.T,
    "O(b) = inner(twice(mv(M(r, c), M(b, *))), M(*, 0))": 2 * M @ M.T @ M[:, 0],
    "O(r) = mv(fabs(M(r, c)), M(0, *))": M @ M[0],
    "O(r) = mv(max(M(r, c), 4), M(0, *))": np.maximum(M, 4) @ M[0],
    "a(r), b(c) = both(M(r, c))  O(r, c) = a(r) * b(c)": np.outer(M.sum(1), M.sum(0)),
    "_, O(c) = both(M(r, c))": M.sum(0),
    "a = 0.0  b = 0.0\n(a, b) max= both(M(r, c))  O = a + b": f32(24),
    "O(r, c) = share(M(r, c))": np.exp(M) / np.exp(M).sum(1, keepdims=True),
    "x = M(1, *)  S(i) = x(i - 1)  O(i) = smooth(S(i)) + i": f32([17]),
    "O(r, *) = hot(r + 1) where r in 0:2": f32([[0, 1, 0], [0, 0, 1]]),
    "O = C > 7 ? at(M(0, *), 7) : 1": f32(1),
    "O(i) = i < C ? at(M(0, *), i) : 0 where i in 0:C + 1": f32([1, 2, 3, 0]),
    "O(r) +=! r + k < R - 1 ? inner(M(r + 1, *), M(0, *)) : 0 where r in 0:R, k in 0:2": f32([32, 0]),
    "O(r) = r > 5 ? at(M(0, *), int(M(1, 2))) : 0 where r in 0:R": f32([0, 0]),
    "O(r) +=! twice(M(r, c)) where c in 0:r + 1": f32([2, 18]),
    "O(r) +=! inner(M(k, *), M(r, *)) where k in 0:r + 1": f32([14, 109]),
    "O(r) +=! inner(M(k, *), M(0, *)) where k in 0:int(M(r, 0)) / 2": f32([0, 46]),
    "O = M  first = bump(O(1, *))  O(0, 0) = first": f32([[4, 2, 3], [5, 6, 7]]),
    "O = M  exchange(O(0, *), O(1, *))": M[::-1],
    "O = M  for t in 0:C { double_it(O(0, t)) }": f32([[2, 4, 6], [4, 5, 6]]),
    "O = M(0, *)  for t in 0:3 { _ = bump(O) }": f32([4, 5, 6]),
    "O(r) = inner(M(r, *), M(r, *)) where r in 0:1": f32([14]),
    "O(r) = inner(M(r, *), M(r, *)) where r in 0:0": f32([]),
    "O = on(g=twice, X=M(0, *))": 2 * M[0],
}


@pytest.mark.parametrize("body", ON_A_MATRIX)
def test_calls(function, run, body):
    source = f"{LIBRARY}{MATRIX}{{ {body} }}"
    same(run(source, M), ON_A_MATRIX[body])
    same(function(function(source).inlined(M))(M, backend="reference"), ON_A_MATRIX[body])


def test_each_row_is_written_from_its_own_position(run):
    text = "def f(float(R, C) M, int32(R) start) -> (float(R, 4) O) { O(r, start(r) + c) = M(r, c) }"
    same(run(text, M, i32([1, 0])), f32([[0, 1, 2, 3], [4, 5, 6, 0]]))


def test_an_access_in_the_callee_limits_an_index_whose_range_is_read(run):
    text = "def f(float(N) X, int32(K) ends) -> O { O(k) +=! at(X, j) where j in 0:ends(k) }"
    same(run(LIBRARY + text, X, i32([0, 3, 5])), f32([0, 7, 31]))


def test_each_row_is_a_ring_with_its_own_position(run):
    text = "def f(float(R, C) M, int32(R) start) -> (float(R, 4) O) { O(r, (int64(start(r)) + c) % 4) = M(r, c) }"
    same(run(text, M, i32([3, 0])), f32([[2, 3, 0, 1], [4, 5, 6, 0]]))
