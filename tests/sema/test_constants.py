"""Constants at the top of a file, `pi` and `sign`."""

import pickle

import numpy as np
import pytest

import tc
from tests.programs import running

X = np.array([0.5, -2.0, 0.0, 3.0])


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("B = A * 2; A = sqrt(0.1)\ndef f(double(N) X) -> (O) { O(i) = B * X(i) }", 2 * np.sqrt(0.1) * X),
        ("def f(double(N) X) -> (O) { O(i) +=! X(i + k) where k in 0:K }\nK = 2", X[1:] + X[:-1]),
        ("K = 4\ndef f(double(K) X, double s = K * pi) -> (double(K + 1) O) { O(K) = s }", [0, 0, 0, 0, 4 * np.pi]),
        ("k = 1\ndef f(double(N) X) -> (O) { O(k) = X(k) where k in 0:2 }", X[:2]),
        ("X = 7\ndef f(double(N) X) -> (O) { O = X }", X),
        ("s = 3\ndef f(double(N) X) -> (s) { s = s * X(0)  s = s + 1 }", 2.5),
        ("pi = 3\ndef f(double(N) X) -> (O) { O = X(pi) }", 3),
        ("def f(double(N) X) -> (O) { O(i) = relu(cos(pi * X(i))) }", np.maximum(0, np.cos(np.pi * X))),
        ("def f(double(N) X) -> (O) { O(pi) = X(pi) * pi  O(i) += pi }", X * np.arange(4) + np.pi),
        ("def f(double(N) X) -> (O) { O +=! pi * X(t) where t = pi }", X @ np.arange(4)),
        ("def f(double(N) X) -> (O) { O +=! pi where pi in 0:N }", 6),
        ("def f(double(pi) X) -> (O) { O = pi }", 4),
    ],
)
def test_constants_read_as_if_written_in_place(run, source, wanted):
    np.testing.assert_allclose(run(source, X), wanted, rtol=1e-15)


def test_a_def_keeps_the_constants_of_its_file_and_importers_see_them():
    library = tc.define("K = 2\nM = 5\ndef scale(float x) -> (y) { y = K * x }")
    program = tc.define("K = M * 2\ndef f(float x) -> (y) { y = scale(x) + K }", imports=[library])
    assert list(program) == ["f"]
    assert pickle.loads(pickle.dumps(program)).f(1.0, backend="reference") == 12


def test_constants_that_double_take_linear_time(run):
    chain = "".join(f"A{n + 1} = A{n} + A{n}\n" for n in range(100))
    assert run(f"A0 = 1.0\n{chain}def f() -> (y) {{ y = A100 }}") == 2.0**100


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("A = B + 1\nB = A", "1:1.*A -> B -> A"),
        ("A = relu(1.0)", "`relu` is a def"),
        ("TAPS = 1\nB = TAPZ", "2:5.*`TAPZ` is none; did you mean `TAPS`"),
        ("A = X.0", "no tensors"),
        ("A = 1.5 & 2", "works on integers"),
        ("A = 1\nA = 2", "already defined on line 1"),
        ("A = 1\ndef A() -> () {}", "already defined on line 1"),
        ("A = 2\ndef f(float x) -> (y) { y = A(x) }", "is a constant"),
        ("A = 0.5\ndef f(float(N) X) -> (y) { y = X(A) }", "2:34.*`A` is float"),
        ("A0 = 1\n" + "".join(f"A{n + 1} = A{n}\n" for n in range(300)), "200 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_constant_is_refused_by_define(source, message):
    with pytest.raises(tc.CompileError, match=message):
        tc.define(source)


@pytest.mark.parametrize("backend", running.BACKENDS)
def test_sign_keeps_the_type(function, backend):
    f = function("""def f(half(N) A, double(N) B, int8(N) C, uint64(N) D) -> (a, b, c, d) {
        a(i) = sign(A(i))  b(i) = sign(B(i))  c(i) = sign(C(i))  d(i) = sign(D(i)) }""")
    floats = np.array([-np.inf, -1e-4, 0, 3, np.nan])
    arguments = [floats.astype("f2"), floats, np.int8([-128, -1, 0, 1, 127]), np.uint64([0, 1, 2, 2**63, 2**64 - 1])]
    for got, given in zip(running.run(f, arguments, backend), arguments):
        np.testing.assert_array_equal(got, np.sign(given), strict=True)


def test_sign_is_flat(function):
    f = function("def f(double(N) X) -> (O) { O(i) = sign(X(i)) + X(i) }")
    np.testing.assert_array_equal(f.grad()(X, np.ones(4), backend="reference"), np.ones(4))
