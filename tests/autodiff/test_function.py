"""`Function.grad`: its signature, and what it refuses."""

import pickle

import numpy as np
import pytest

import tc

SOURCE = """
def scaled(float(N) X, float(N) W, float gain = 2.0) -> (O) { O(i) = gain * X(i) * W(i) }
def best<T, I>(T(N) X, I(N) weight) -> (at, count, top) { at argmax=! X(i)  count +=! weight(i)  top max=! X(i) }
def through(float(N) X, def act) -> (O) { O(i) = act(X(i)) }
def cube(float x) -> (y) { y = x * x * x }
def push(inout float(N) state, float(N) X) -> () { state(i) += X(i) }
def repeat(float(N) X, int times) -> (O) { O = X  for step in 0:times { O(i) = sin(O(i)) } }
def beside(float(N) X, float(N) Y, int times) -> (O) { R = repeat(Y, times)  O(i) = X(i) * R(i) }
"""
X, W, G = np.float32([1, 2, 3]), np.float32([4, 5, 6]), np.float32([1, 0, -1])


@pytest.fixture(scope="module")
def program():
    return tc.define(SOURCE)


def call(f, *args, **named):
    results = f(*args, backend="reference", **named)
    return [result.tolist() for result in results] if isinstance(results, tuple) else results.tolist()


def test_the_signature(program):
    gradient = program.scaled.grad()
    assert (gradient.parameters, gradient.results) == (("X", "W", "gain", "dO"), ("dX", "dW"))
    assert program.scaled.grad(["W", "X"]).results == ("dW", "dX")
    assert gradient.grad().parameters == ("X", "W", "gain", "dO", "ddX", "ddW")
    assert program.scaled.grad() is gradient


def test_cotangents_follow_defaults_that_are_left_out(program):
    gradient = program.scaled.grad("X")
    for _ in ("cold", "warm"):
        assert call(gradient, X, W, G) == call(gradient, X, W, dO=G) == [8, 0, -12]
        assert call(gradient, X, W, 1.0, G) == call(gradient, X, W, G, gain=1.0) == [4, 0, -6]
    assert gradient.compile(X, W, G, backend="reference")(X, W, G).tolist() == [8, 0, -12]


def test_scalars(program):
    assert call(program.scaled.grad("gain"), X, W, 3.0, G) == -14
    assert call(program.cube.grad("x"), 2.0, 1.0) == 12
    assert call(program.cube.grad("x").grad("x").grad("x"), 2.0, 1.0, 1.0, 1.0) == 6
    with pytest.raises(tc.ArgumentError, match="gain has no gradient, because it was left at its default"):
        call(program.scaled.grad("gain"), X, W, G)


def test_only_floats_take_part(program):
    assert call(program.best.grad(), X, np.int32([1, 1, 1]), 5.0) == [0, 0, 5]
    assert call(program.best.grad(), X, W, 2.0, 5.0) == [[0, 0, 5], [2, 2, 2]]
    with pytest.raises(tc.ArgumentError, match="weight has no gradient, because it is int32"):
        call(program.best.grad("weight"), X, np.int32([1, 1, 1]), 5.0)


def test_defs_as_arguments(program):
    assert call(program.through.grad(), X, program.cube, G) == [3, 0, -27]
    np.testing.assert_allclose(call(program.through.grad(), X, "sin", G), np.cos(X) * G, rtol=1e-6)


def test_forward_mode(program):
    forward = program.scaled.jvp()
    assert (forward.parameters, forward.results) == (("X", "W", "gain", "dX", "dW"), ("dO",))
    assert call(forward, X, W, G, 2 * G) == [12, 0, -24]
    assert call(pickle.loads(pickle.dumps(program.scaled.jvp("gain"))), X, W, 3.0, 2.0) == [8, 20, 36]
    assert call(program.best.jvp(), X, np.int32([1, 1, 1]), G) == -1
    assert call(program.best.jvp("X"), X, W, G) == [0, -1]
    assert call(program.cube.grad("x").jvp("x"), 2.0, 1.0, 1.0) == call(program.cube.jvp("x").grad("x"), 2, 1, 1) == 12
    np.testing.assert_allclose(program.repeat.jvp()(X, 2, G), np.cos(np.sin(X)) * np.cos(X) * G, rtol=1e-6)
    with pytest.raises(tc.ArgumentError, match=r"one tangent for each float parameter \(X, W\)"):
        call(forward, X, W, dX=G)
    with pytest.raises(tc.ArgumentError, match=r"the tangent dW must be float\(3,?\), like the parameter W"):
        call(forward, X, W, G, G[:2])


def test_a_trace_shows_the_backward_statements():
    source = """def root(double(N) X) -> (R) { R(i) = sqrt(X(i)) }
    def f(double(N) X) -> (s) { T(i) = X(i) - 1  R = root(T)  s +=! R(i) * R(i) }"""
    steps = dict(tc.define(source).f.grad().trace(np.array([5.0, 0.0]), 1.0))
    assert list(steps) == ["f_grad/T", "f_grad/root/R", "f_grad/ds", "f_grad/root/dR", "f_grad/dT"]
    np.testing.assert_array_equal([steps["f_grad/root/dR"], steps["f_grad/dT"]], [[4, np.nan], [1, np.nan]])


def test_it_pickles(program):
    assert call(pickle.loads(pickle.dumps(program.scaled.grad("W"))), X, W, G) == [2, 0, -6]


@pytest.mark.parametrize(
    ("name", "wrt", "words"),
    [
        ("scaled", "Y", "'Y' is not a float parameter; it has X, W, gain"),
        ("scaled", 0, "'0' is not a float parameter"),
        ("repeat", "times", "'times' is not a float parameter"),
        ("scaled", ["X", "X"], "names X twice"),
        ("cube", None, "no float tensor"),
    ],
)
def test_bad_wrt(program, name, wrt, words):
    with pytest.raises(tc.ArgumentError, match=words):
        program[name].grad(wrt)


def test_bad_cotangents(program):
    with pytest.raises(tc.ArgumentError, match=r"one cotangent for each float result \(O\)"):
        call(program.scaled.grad(), X, W)
    for wrong in (G[:2], G.astype(float), 1.0):
        with pytest.raises(tc.ArgumentError, match=r"the cotangent dO must be float\(3,?\), like the result O"):
            call(program.scaled.grad(), X, W, wrong)


def test_what_cannot_be_differentiated_is_named(program):
    with pytest.raises(tc.CompileError, match="push cannot be differentiated: it updates its inout parameter state"):
        program.push.grad()


def test_only_a_loop_that_the_gradient_passes_through_is_run_backwards(program):
    np.testing.assert_allclose(call(program.beside.grad("X"), X, W, 1, G), np.sin(W) * G, rtol=1e-6)
