"""Small programs, one for each rule. Their gradients are checked, differentiated again, printed and compiled."""

import numpy as np
import pytest

from tests.autodiff import kit

IDS = np.array([2, 0, 2, 3, 1], np.int32)
STARTS = np.array([0, 2, 2, 6], np.int32)

# The parameters after the name, and any arguments that follow the random arrays.
AFFINE = {
    "matmul": "(double(3, 4) A, double(4, 5) B) -> (O) { O(i, j) +=! A(i, k) * B(k, j) }",
    "square": "(double(4, 4) A) -> (O) { O(i, j) +=! A(i, k) * A(k, j) }",
    "broadcast": "(double(3, 4) X, double(4) b, double(1, 1) c) -> (O) { O(i, j) = X(i, j) * b(j) + c(0, 0) }",
    "diagonal": "(double(4, 4) X) -> (s) { s +=! X(i, i) * X(i, 3 - i) }",
    "stencil": "(double(6, 5) U) -> (O) { O(y, x) = tanh(U(y - 1, x) + U(y + 1, x) - 2 * U(y, x - 1) + U(y, x + 1)) }",
    "strided": "(double(9) X) -> (O) { O(i) = X(2 * i + 1) * X(8 - 2 * i) }",
    "valid": "(double(2, 7) X, double(3, 2, 3) W) -> (O) { O(m, y) +=! X(c, y + p) * W(m, c, p) }",
    "flipped": "(double(2, 7) X, double(3, 2, 3) W) -> (O) { O(m, y) +=! X(c, y - p + 2) * W(m, c, p) }",
    "stride": "(double(2, 12) X, double(3, 2, 3) W) -> (O) { O(m, y) +=! X(c, 2 * y + p) * W(m, c, p) }",
    "dilated": "(double(2, 29) X, double(3, 2, 5) W) -> (O) { O(m, y) +=! X(c, 3 * y + 2 * p) * W(m, c, p) }",
    "sparse": "(double(2, 14) X, double(3, 2, 2) W) -> (O) { O(m, y) +=! X(c, 4 * y + p) * W(m, c, p) }",
    "padded": """(double(2, 7, 6) X, double(3, 2, 3, 3) W) -> (O) {
        O(m, y, x) +=! r >= 0 && r < 7 && s >= 0 && s < 6 ? X(c, r, s) * W(m, c, p, q) : 0
            where r = 2 * y + p - 1, s = x + q - 1, y in 0:4, x in 0:6 }""",
    "pool": "(double(7, 7) X) -> (O) { O(y, x) max=! X(2 * y + p, 2 * x + q) where p in 0:3, q in 0:3 }",
    "upsample": "(double(3, 2) X) -> (O) { O(y, x) = sin(X(y / 2, x / 3)) }",
    "upsampled": "(double(5) X, double(3) W) -> (O) { O(y) +=! X((y + p) / 2) * W(p) }",
    "tile": "(double(3) X) -> (O) { O(i) = X(i % 3) * i where i in 0:10 }",
    "reshape": "(double(3, 4) X) -> (O) { O(i) = X(i / 4, i % 4) * i where i in 0:12 }",
    "heads": "(double(3, 8) X) -> (O) { O(h, t, u) +=! X(t, 4 * h + e) * X(u, 4 * h + e) where e in 0:4 }",
    "circular": "(double(6) X, double(3) W) -> (O) { O(i) +=! X((i + k) % 6) * W(k) where i in 0:6 }",
    "clamped": "(double(6) X, double(5) W) -> (O) { O(i) +=! X(min(max(i + k - 2, 0), 5)) * W(k) where i in 0:6 }",
    "reflected": "(double(6) X) -> (O) { O(i) = X(abs(i - 2)) * i where i in 0:8 }",
    "edges": """(double(3, 4) X) -> (O) { O(y, x) = X(min(max(y - 2, 0), 2), x < 5 ? abs(x - 1) : 7 - x) * (y + x)
        where y in 0:7, x in 0:7 }""",
    "band": "(double(6, 6) X, double(3) W) -> (O) { O(i, j) +=! X(i + k, j + k) * W(k) }",
    "concat": "(double(3) A, double(4) B) -> (O) { O(i) = i < 3 ? A(i) : exp(B(i - 3)) where i in 0:7 }",
    "triangle": "(double(5) X, double(5, 5) W) -> (O) { O(i) +=! X(j) * W(i, j) where i in 0:5, j in 0:i + 1 }",
    "scaled_triangle": "(double(2) w, double(1) s) -> (O) { O(i, k) +=! w(k) * s(0) * j where i in 0:4, j in 0:i }",
    "window": "(double(9) X, double(7) w) -> (O) { O(i) max=! X(j) * w(i) where i in 0:7, j in i:i + 3 }",
    "shared": "(double(6) X) -> (O) { O(i) = i > 1 ? (i > 3 ? t : 2 * t) : 1 where t = exp(X(i - 2)), i in 0:8 }",
    "product": "(double(3, 4) X) -> (O) { O(i) *=! X(i, k) }",
    "continued": "(double(3) s, double(3, 4) X) -> (O) { O = s  O(i) *= X(i, k)  O(i) min= X(i, k)  O(i) += X(i, k) }",
    "partial": "(double(6) X) -> (O) { O(i) = exp(X(i))  O(2 * i + 1) = O(i) * X(i) where i in 0:3  O(0) = 1 }",
    "transposed": "(double(3, 3) X) -> (O) { O(i, j) = sin(X(i, j))  O(i, j) = O(j, i) * X(i, j) }",
    "overlap_add": "(double(4) X, double(3) W) -> (double(9) O) { O(2 * i + k) += X(i) * W(k) }",
    "results": "(double(4) X, double(2) idle) -> (A, at, B, C) { A(i) = X(i) * X(i)  at argmax=! X(i)  B = A  C = X }",
    "empty": "(double(0, 3) X, double(3) w) -> (O, P) { O(j) +=! X(i, j) * w(j)  P(i, j) = X(i, j) * w(j) }",
    "mapped": """(double(3, 4) X, double(4) w) -> (O) { O(b) = b > 0 ? length(X(b - 1, *)) : length(w)
        where b in 0:4 }""",
    "decay": """(double(5, 2) a, double(5, 2) u) -> (double(5, 2) H) { h(d) = 0.0 where d in 0:2
        for t in 0:5 { h(d) = a(t, d) * h(d) + u(t, d)  H(t, *) = h } }""",
    "history": """(double(5, 2) u, double(2, 2) W) -> (H) { H = u
        for t in 1:5 { s(n) +=! H(t - 1, k) * W(n, k)  H(t, n) = tanh(s(n) + u(t, n)) } }""",
    "rewritten": "(double(4) X) -> (O) { O = X  for t in 0:6 { O(t % 4) = sin(O((t + 1) % 4)) * O(t % 4) } }",
    "swap": "(double(2) X, double(2) Y) -> (a) { a = X  b = Y  for t in 0:3 { c = a  a(i) = b(i) * c(i)  b = c } }",
    "nested": """(double(4, 4) L, double(4) b) -> (x) { x = b
        for i in 0:4 { for j in 0:i { x(i) = x(i) - L(i, j) * x(j) }  x(i) = x(i) / (3 + L(i, i)) } }""",
    "substitution": """(double(4, 4) L, double(4) b) -> (double(4) x) {
        for i in 0:4 { s +=! L(i, j) * x(j) where j in 0:i  x(i) = sin(b(i) - s) } }""",
    "once": """(double(3) X) -> (s) { s = X(0)  for t in 2:3 { s += X(k) * X(t) where k in 0:t }
        for t in 0:0 { s = 1 } }""",
}
WITH_INTEGERS = {
    "pick": ("(double(5, 4) X, int(5) y) -> (O) { O(n) = exp(X(n, y(n))) }", IDS),
    "crop": ("(double(5, 6) X, int(5) at) -> (O) { O(n, i) = sin(X(n, at(n) + i)) where i in 0:3 }", IDS),
    "lookup": ("(double(4, 3) E, double(3, 2) W, int(5) ids) -> (O) { O(b, n) +=! E(ids(b), k) * W(k, n) }", IDS),
    "segment_sum": ("(double(5) X, int(5) ids) -> (double(4) O) { O(ids(i)) += X(i) * X(i) }", IDS),
    "segment_max": ("(double(5) X, double(4) s, int(5) ids) -> (O) { O = s  O(ids(i)) max= X(i) }", IDS),
    "segment_product": ("(double(5) X, double(4) s, int(5) ids) -> (O) { O = s  O(ids(i)) *= X(i) }", IDS),
    "ragged": (
        "(double(6) V, double(3) w, int(4) at) -> (O) { O(r) +=! V(p) * w(r) where p in at(r):at(r + 1) }",
        STARTS,
    ),
    "squares": ("(double(10) X) -> (O) { O(i, j) = exp(X(i * j)) where i in 0:4, j in 0:4 }",),
    "position": ("(double(8) X, double(3) w, int at) -> (O) { O(i) = X(at + i) * w(i) }", 4),
    "prefix": ("(double(8) X, double(2) w, int n) -> (O) { O(j) +=! X(k) * w(j) where k in 0:n }", 5),
    "placed": ("(double(8) X, double(3) w, int at) -> (O) { O = X  O(at + i) = w(i) * X(i) }", 4),
    "limited": ("(double(6) X, int n) -> (s) { s = X(0)  for t in 0:min(n, 6) { s = sin(s) * X(t) } }", 4),
    "from": ("(double(6) X, int at) -> (s) { s = X(0)  for t in at:at + 2 { s = sin(s) * X(t) } }", 3),
}
CASES = {name: (source,) for name, source in AFFINE.items()} | WITH_INTEGERS
ON_THE_SIMULATOR = ("stride", "lookup")
ON_THE_CPU = ("dilated", "history", "nested", "crop", "ragged", "segment_max")


def case(name):
    source, *rest = CASES[name]
    source = f"def length(double(N) X) -> (r) {{ s +=! X(i) * X(i)  r = sqrt(s) }}  def f{source}"
    return kit.function(source), [*kit.randoms(source), *rest]


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives_match_differences_and_print_as_tc(name):
    gradient, arguments, values = kit.check(*case(name))
    kit.check(gradient, arguments)
    kit.assert_same(kit.function(gradient.inlined(*arguments))(*arguments, backend="reference"), values)


def compiled_cases():
    for backend, quick in (("cpu", ON_THE_CPU), ("simulator", ON_THE_SIMULATOR)):
        yield from (pytest.param(name, backend, marks=() if name in quick else pytest.mark.slow) for name in CASES)
    yield from (pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in CASES)


@pytest.mark.parametrize(("name", "backend"), list(compiled_cases()))
def test_compiled_gradients_match_the_reference(name, backend):
    f, arguments = case(name)
    arguments += kit.cotangents(f, arguments)
    kit.assert_same(f.grad()(*arguments, backend=backend), f.grad()(*arguments, backend="reference"))
