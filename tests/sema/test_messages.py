"""Each refusal and warning: when it comes, and what it says."""

import re
import warnings

import numpy as np
import pytest

import tc

X = np.float32([1, 2, 4, 8, 16])
M = np.ones((2, 3), np.float32)
LIBRARY = """
def mm(float(M, K) A, float(K, N) B) -> C { C(m, n) +=! A(m, k) * B(k, n) }
def inner(float(N) u, float(N) v) -> s { s +=! u(i) * v(i) }
def both(float(N) X) -> (lo, hi) { lo min=! X(i)  hi max=! X(i) }
def head(float(N) X, int n) -> Y { Y(i) = X(i) where i in 0:n }
def at(float(N) X, int n) -> y { y = X(n) }
def total(float(...) X) -> s { s +=! X(...) }
def put(inout float(N) A, float(N) B) -> () { A = B }
def next(inout float x) -> y { x += 1  y = x }
def on(float x, def g) -> y { y = g(x) }
"""


def source(body):
    return f"{LIBRARY}def f(float(N) X, float(R, C) M, int n) -> (O) {{ {body} }}"


NEED_NO_SHAPES = {
    "O = relux(X)": "did you mean `relu`",
    "O = Missing": "`Missing` is not a tensor, a scalar or a size",
    "O = M(r, c)": r"`O\(r, c\) = ...` to keep it",
    "O(*) = M(0, *) * 2": r"M\(0, i\)",
    "O(i, j) = mm(M, M)": r"mm\(M, M\)\(i, j\)",
    "O = M  O(0, *) = 1": "an index in place of each `\\*`",
    "O = inner(M(0, c), X)": r"`M\(0, c\)` is a scalar.*a view",
    "T(i) = exp(X(i))  exp = T  O = exp": "hides the built-in",
    "E = 1  E = 2  O(i) = X(i) where i in 0:E": "written more than once",
    "T = X(0:N - 9000)  U = T  O(i) = X(k)": "`k` is not on the left",
    "O(i) = sqrtf(X(i))": "did you mean `sqrt`",
    "scale = 2.0  O(i) = X(i) * scael": "did you mean `scale`",
    "O(row) = M(row, col)": r"`col` is not on the left.*O\(row\) \+=!",
    "O(i) = X(i) where k in 0:2": "`k` is not on the left",
    "O(i) = X(i % N)": "none of its subscripts is affine",
    "O(i) = X(i, 0)": "1 axis, so it takes 1 subscript, not 2",
    "O(i) = X(i) * N(i)": "`N` is a size",
    "O = X.1": "1 axis",
    "O(i) = X(...)": "no parameter of f has `...`",
    "N = 3  O = X": "`N` is already a size",
    "O(i) = X(i) where n in 0:2": "`n` is already a parameter",
    "O(i) = X(i) where i in 0:1, i in 0:2": "two `where` clauses for `i`",
    "O = a where a = b, b = a": "in terms of itself",
    "O = X  for t in 0:2 { for t in 0:2 { } }": "already a loop variable",
    "n = 2  O = X": "`n` is immutable",
    "O(i) = X(i) * s  s = 2": "`s` is read before",
    "for t in 0:2 { O = X }": "belongs to one iteration",
    "O = X + X": r"scalars only.*X\(i\)",
    "O = X  O += 1": r"O\(i\) \+= ",
    "O = X  O = 0": r"O\(i\) = ",
    "O(*) = M": "2 axes.*1 starred axis",
    "O(i, i) = X(i)": "distinct bare indices",
    "O(i) = X(i) ? 1 : 0": "condition is a bool or an integer",
    "O(i) = ~(X(i) > 0)": "write `!`",
    "O(i) = X(i) ^ 2": "pow",
    "O(i) = X(i > 0) where i in 0:N": "must be an integer",
    "O = max(X(0))": "max=!",
    "O argmax=! M(r, c)": "exactly one reduction index.*2: r, c",
    "O(i, j) = 1 where i in 0:N, j in 0:i": "`j` decides the shape",
    "O +=! 1 where i in 0:j, j in 0:i": "itself: . -> . -> .",
    "O(i) = X(i) where i in 0:int(X(0))": "size expressions",
    "O = X  require X(0) > 0": "size expression",
    "O = X  for t in 0:2 { require t < 1 }": "loop variable `t`",
    "O = X  for t in 0:2 { T(i) = X(i + t) }": "loop variable `t`",
    "O = X  for t in 0:2 { T = X(0:t) }": "loop variable `t`",
    "O = X  for t in 0:2 { T = head(X, t) }": "`n` decides the shape of `Y`.*loop variable `t`",
    "O = 0  for t in 0:N { O += X(t) }": "`O` exists before the loop.*from int32 to float",
    "O(i) +=! head(X, i)(k) where i in 0:2": "index `i`, which maps the call",
    "O = head(X, count=2)": "no parameter `count`",
    "O = head(X, n=1, n=2)": "given twice",
    "O = head(n=1, X)": "follows a named one",
    "O = head(X)": "no argument for `n`",
    "O = head(M, 1)": "1 axis, but its argument has 2 axes",
    "O = both(X)": "lo, hi = both",
    "O = X  both(X)": "as many targets, not 0",
    "O, O = both(X)": "two results",
    "O, P = X": "several targets",
    "O = put(X, X)": "no results",
    "O = on(1.0, X)": "name of a def or a built-in",
    "O = on(1.0, pow)": r"(?s)takes 2 arguments.*in on, called from f",
    "O = on(1.0, both)": "as many targets",
    "O(i) = total(X(i))": "consumes the label `i`",
    "O(r, c) = mm(M(r, k), M)": "has no label",
    "O(r) = inner(M(r, c), X)": r"M\(r, \*\)",
    "O +=! inner(X(r), M(r, *))": "also maps the same call",
    "O = X  put(O, O)": "may overlap",
    "O = M  put(O(r, *), X)": "cannot map its call",
    "O = X  put(relu(O), X)": "written in place",
    "s = 0.0  O = 1 + next(s)": "whole statement",
}


@pytest.mark.parametrize("body", NEED_NO_SHAPES)
def test_define_refuses(body):
    with pytest.raises(tc.CompileError, match=NEED_NO_SHAPES[body]):
        tc.define(source(body))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def f(float x, float x) -> y { y = x }", "already a parameter"),
        ("def f(float x) -> (y, y) { y = x }", "already a result"),
        ("def f(float x) -> x { }", "already a parameter"),
        ("def f<N>(N(N) X) -> y { y = X }", "already a type variable"),
        ("def f(T x) -> y { y = x }", "def f<T>"),
        ("def f<T>(float x) -> y { y = x }", "nothing decides it"),
        ("def f(float(2 * N) X) -> y { y = X }", "`N` does not appear bare"),
        ("def f(float(N) X) -> (float(Q) y) { y = X }", "`Q` does not appear bare"),
        ("def f(float(..., ...) X) -> y { y = X }", "only once"),
        ("def f(float(N) X, int n = N) -> y { y = X }", "a default is a constant"),
        ("def f(float(N) X = 0) -> y { y = X }", "cannot have a default"),
        ("def f(float x) -> (float y) { }", "never written"),
        ("def f(float x) -> (float y) { y *= x }", r"\*=!"),
        ("def f<T>(T(..., K) X) -> Y { Y(...) = X(..., k) }", "`k` is not on the left"),
        ("def a(float x) -> y { y = b(x, a) }\ndef b(float x, def g) -> y { y = x }", "a -> a"),
        ("def a() -> y { y = b() }\ndef b() -> y { y = c() }\ndef c() -> y { y = a() }", "a -> b -> c -> a"),
    ],
)
def test_define_refuses_a_header(text, words):
    with pytest.raises(tc.CompileError, match=words):
        tc.define(text)


NEED_SHAPES = {
    "O = M  O(r, (int(M(r, 0)) + c) % 2) = M(r, c)": "no element twice",
    "O(i) +=! at(X, j % N) where j in 0:int(X(i))": r"is read from data.*min\(int",
    "O(i) = at(X, i + 1) where i in 0:N": "`n` of `X` reaches 5 when i = 4(.|\\n)*in at, called from f",
    "O = 0.0  for t in 0:N { O += at(X, t - 1) }": "reaches -1 when t = 0",
    "O(i) +=! M(0, i + k) * X(k)": "0:3 for `M`, with `k` in 0:5",
    "O = X(5)": "`5` of `X` reaches 5.*covers 0:5",
    "O(i) = i > 1 ? X(i + 1) : 0 where i in 1:N": "reaches 5 when i = 4",
    "O(i) = X(i - 1) where i in 0:N": "reaches -1 when i = 0",
    "O = X  for t in 0:N { O(t + 1) = 0 }": "reaches 5 when t = 4",
    "O(i) = X(i * i) where i in 0:N": "reaches 16 when i = 4",
    "O = X(3:7)": "reaches 6",
    "O = X(9:9)": "reaches 9",
    "O = X(3:1)": "ends before it starts",
    "O = at(X, N)": "(?s)reaches 5.*in at, called from f",
    "O(i) = X(i + 6)": "0:-1, ends before it starts",
    "O = inner(X, M(0, *))": "`N` is 5 in `u`, but 3",
    "O = X  O(*) = M(0, *)": r"float\(3\).*\(5\)",
    "O = X  require N == n + M.1 + 1": "N = 5, n = 2, M.1 = 3",
    "O = X  O(i % 2) = X(i)": "writes no element twice",
    "S(i) = X(i - 1)  O = inner(S(i), X(i))": "first coordinates are 1 and 0",
    "O = M  put(O(n, *), O(0, *))": "may overlap",
    "O(i, j) = 0 where i in 0:1 << 40, j in 0:1 << 40": "too large",
}


@pytest.mark.parametrize("body", NEED_SHAPES)
def test_the_call_refuses(body):
    program = tc.define(source(body))
    with pytest.raises(tc.CompileError, match=NEED_SHAPES[body]):
        program.f(X, M, 2, backend="reference")


@pytest.mark.parametrize(
    "body",
    [
        "O = X(n + 3)",
        "O = X(n:n + 4)",
        "O = at(X, n - 3)",
        "O = X(0) > 0 ? X(7) : 0",
        "O = X(0) > 0 ? at(X, 7) : 0",
        "O +=! X(k) where k in 0:n + 4",
        "O +=! inner(M(k, *), M(0, *)) where k in 0:n + 1",
        "O = X  O(i) +=! X(k) where i in 0:n + 4",
        "O = X  O(n + 3) +=! X(k) where k in 0:0",
    ],
)
def test_what_cannot_be_decided_is_checked_as_it_runs(run, body):
    with pytest.raises(tc.BoundsError):
        run(source(body), X, M, 2)


@pytest.mark.parametrize(
    ("header", "arguments", "words"),
    [
        ("int n", [2.5], "takes an integer"),
        ("uint8 n", [300], "300 does not fit"),
        ("float n", [1e300], "does not fit"),
        ("float(N) n", [1.0], "scalar"),
        ("inout float n", [1.0], "array"),
        ("float(N) X, float(N + 1) n", [X, X], "6 as N = 5"),
        ("float(4) n", [X], r"\(5\)"),
        ("float(...) X, float(...) n", [X, M], r"\(5\).*\(2, 3\)"),
        ("def n", ["tanhh"], "tanh"),
    ],
)
def test_python_arguments_must_fit(run, header, arguments, words):
    with pytest.raises(tc.ArgumentError, match=words):
        run(f"def f({header}) -> y {{ y = 0 }}", *arguments)


def test_an_error_has_its_position_and_its_calls(run):
    text = "def a(float(N) X) -> y {\n  y = X(7)\n}\n"
    text += "def b(float(N) X) -> y { y = a(X) }\ndef c(float(N) X) -> y { y = b(X) }"
    with pytest.raises(tc.CompileError) as caught:
        run(text, X)
    assert (caught.value.line, caught.value.column) == (2, 9)
    assert re.search(r"y = X\(7\)\n {12}\^\n.*in a, called from b .*:4:30\n.*in b, called from c", str(caught.value))


def test_define_looks_past_a_call_that_it_cannot_follow():
    text = "def f(float(N) X, def g) -> (O, P) {{ P = g(X)  for t in 0:P.0 {{ }}  require P.0 > 1  {} }}"
    tc.define(text.format("O(i, j) = P(i, j)"))
    with pytest.raises(tc.CompileError, match="`k` is not on the left"):
        tc.define(text.format("O(i) = X(k)"))


def test_a_generic_def_is_warned_of_only_for_its_real_types(run):
    text = "def f<T>(T(N) X) -> O { O(i) = X(i) * (N / 2) }"
    assert run(text, np.int32([1, 2])).tolist() == [1, 2]
    with pytest.raises(tc.TCWarning, match="divides integers"):
        run(text, X)


@pytest.mark.parametrize("call", ["at(X(0:2), p(0))", "at(X(p(0):p(0) + 3), 0)"])
def test_inlined_source_keeps_the_checks_of_a_view(function, run, call):
    text = function(f"{LIBRARY}def f(float(N) X, int32(1) p) -> O {{ O = {call} }}").inlined(X, np.int32([0]))
    assert run(text, X, np.int32([1])) == 2
    with pytest.raises(tc.BoundsError):
        run(text, X, np.int32([3]))


LONG = "where i in 1:50000"


def given_warnings(body):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = tc.define(source(body))
        early = len(caught)
        for x in (X, X[:4]):
            program.f(x, M, 2, backend="reference")
    return [str(warning.message) for warning in caught], early


@pytest.mark.parametrize(
    ("body", "words", "remedied", "needs_shapes"),
    [
        ("O(r) += M(r, c)", r"write `\+=!`", "O(r) +=! M(r, c)", False),
        (
            "O(i) = X(i) + M(0, i)",
            "3 in `M` and 5 in `X`.*where i in 0:3",
            "O(i) = X(i) + M(0, i) where i in 0:3",
            True,
        ),
        ("O(i) = X(i) * (1 - 1 / N)", "`1 / N` divides integers", "O(i) = X(i) * (1 - float(1 / N))", False),
        ("O = sqrt(N / 2)", "divides integers", "E = N / 2  O = sqrt(E)", False),
        ("O(r) +=! M(r, c) - M(r, 0)", r"`M\(r, 0\)` has no reduction", "O(r) +=! M(r, c)  O(r) += -M(r, 0)", False),
        ("O = X  O(t) = O(t - 1) + X(t)", "`for` loop", "O = X  P = O  O(t) = P(t - 1) + X(t)", False),
        ("O = X  O(t) = relu(O(t - 1))", "`for` loop", "O = X  O(t) = relu(O(t - 1)) + total(O)", False),
        ("O = M  O(r, c) = O(r - 1, c) + O(r, c - 1)", "`for` loop", "O = M  O(r, c) = O(r + 1, c)", False),
        ("O = X  O(t) += O(t - 1)", "`for` loop", "O = X  P = O  O(t) += P(t - 1)", False),
        ("O = X  O(t) max= O(t - 1)", "`for` loop", "O = X  O(t) max= O(t + 1)", False),
        ("O = X  O(t) = O(t) + O(t - 1)", "`for` loop", "O = X  O(t) = O(t) + O(t)", False),
        ("O = X  O(t) += O(t - k) where k in 1:3", "`for` loop", "O = X  O(t) += O(t - k) where k in -1:2", False),
        (f"O +=! 1.0 / (i * i) {LONG}", r"`i \* i` wraps.*int64", f"O +=! 1.0 / (int64(i) * i) {LONG}", True),
        (f"O +=! float(1 + i * i * i / 2) {LONG}", r"`i \* i` wraps", f"O +=! float(int(i * i)) {LONG}", True),
        ("O +=! sqrt(1 << i) where i in 0:32", "`1 << i` wraps", "O +=! sqrt(1 << i) where i in 0:31", True),
        ("h = 1.0 / n  O = h * double(X(0))", "`h` is kept as float", "h = double(1.0 / n)  O = h * double(n)", True),
        ("h = 0.1  g = 2 * h  O = double(g)", "`h` is kept as float", "h = float(0.1)  O = double(h)", True),
        ("h = 0.1  O = h  O += double(X(0))", "`h` is kept as float", "h = 0.5  O = h  O += double(X(0))", True),
        (
            "T(i) = 0.1 * i where i in 0:3  O +=! double(n) * T(i)",
            "`T` is kept as float",
            "T(i) = i > 1 ? i / 4.0 : -1.0 where i in 0:3  O +=! double(n) * T(i)",
            True,
        ),
        ("O(row) +=! M(row, c) * X(rwo)", "did you mean `row`", "O(row) +=! M(row, c) * X(k)", False),
    ],
)
def test_a_warning_is_given_once_and_can_be_remedied(body, words, remedied, needs_shapes):
    (message,), early = given_warnings(body)
    assert re.search(words, message)
    assert early == (not needs_shapes)
    assert given_warnings(remedied) == ([], 0)


@pytest.mark.parametrize(
    "body",
    [
        "O = X  O(i) = O(i - 1) + O(i + 1)",
        "O = M  O(1, c) = O(0, c - 1)",
        f"O +=! 1.0 * ((i * 1103515245 + 12345) % 100) + ((i * i) & 255) {LONG}",
        f"O +=! i < 1000 ? 1.0 / (i * i) : 0 {LONG}",
        "O +=! 1.0 / (i * i) where i in 1:n",
        "h = 0.1  O = double(X(0) * h)",
        "O(r) +=! M(r, c) + 1",
        "O(r) +=! (M(r, c) + M(r, 0)) * 2",
        "O +=! M(row, rows)",
        "O(i) = i < C ? M(0, i) : 0 where exists X(i)",
    ],
)
def test_no_warning(body):
    assert given_warnings(body) == ([], 0)
