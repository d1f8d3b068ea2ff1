"""A signal handler that raises, as Ctrl-C's does, ends a long call."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest

import tc

LONG = 2_000_000_000
# Each takes an array and a number of steps. The length of the array decides whether the pool has a part in it.
BODIES = {
    "host_loop": (8, "Y = X  for t in 0:steps { Y(i) = Y(N - 1 - i) + 1 }"),
    "host_loop_on_the_pool": (1 << 19, "Y = X  for t in 0:steps { Y(i) = Y(N - 1 - i) + 1 }"),
    "host_loop_of_nothing": (4096, "Y = X  for t in 0:4 * steps { for s in steps:0 { Y(i) = Y(N - 1 - i) + 1 } }"),
    "kernel_loop": (8, "Y = X  for t in 0:steps { Y(i) = sin(Y(i)) + 1 }"),
    "kernel_loop_on_the_pool": (1 << 16, "Y = X  for t in 0:steps { Y(i) = lgamma(Y(i) + 2) }"),
    "short_loop_in_a_long_one": (8, "Y = X  for t in 0:steps { for s in steps - 2:steps { Y(i) = sin(Y(i)) + 1 } }"),
    "reduction": (64, "Y(i) +=! sin(X(i) + k) where k in 0:steps"),
    "range_from_data": (64, "n(i) = i == N - 1 ? steps : 0 where i in 0:N  Y(i) +=! j0(X(i) + k) where k in 0:n(i)"),
}


def define(body):
    return tc.define(f"def f(float(N) X, int64 steps) -> (Y) {{ {body} }}").f


@contextlib.contextmanager
def signalled(handler, after):
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, before)


def assert_interrupted(function, *arguments):
    start = time.monotonic()
    with signalled(signal.default_int_handler, 0.15), pytest.raises(KeyboardInterrupt):
        function(*arguments)
    assert time.monotonic() - start < 1.15


@pytest.mark.parametrize("name", BODIES)
def test_ctrl_c_ends_a_call_and_the_next_one_works(monkeypatch, name):
    monkeypatch.setenv("TC_NUM_THREADS", "3")
    length, body = BODIES[name]
    function, x = define(body), np.linspace(0, 1, length, dtype=np.float32)
    before = function(x, 3)
    assert_interrupted(function, x, LONG)
    assert function(x, 3).tobytes() == before.tobytes()
    np.testing.assert_allclose(before, function(x, 3, backend="reference"), atol=1e-5)


def test_ctrl_c_ends_a_kernel_that_is_long_by_its_shapes():
    function = tc.define("def f(float(N) X) -> (Y) { Y(i) +=! sin(X(i) + X(j) * X(k)) }").f
    x = np.ones(1 << 13, np.float32)
    function.compile(x)
    assert_interrupted(function, x)


def test_a_handler_that_returns_may_make_calls_and_changes_no_result():
    """Both products pack their operands in the memory that a thread has for its tasks."""
    program = tc.define("""
    def square(float(N,N) A) -> (Y) { Y(i,j) +=! A(i,k) * A(k,j) }
    def power(float(N,N) A, inout int done, int steps) -> (Y) {
        Y = A
        for t in 0:steps { Y(i,j) +=! Y(i,k) * A(k,j)  done = done + 1 }
    }""")
    shift, ones = np.roll(np.eye(128, dtype=np.float32), 1, 0), np.ones((300, 300), np.float32)
    done, steps, seen = np.zeros((), np.int32), 512, []
    program.square.compile(ones)
    while not any(0 < at < steps for at, _ in seen):
        steps, done[...] = steps * 2, 0
        assert steps < 1 << 20
        program.power(shift, done, 0)
        with signalled(lambda *_: seen.append((int(done), program.square(ones))), 0.01):
            assert (program.power(shift, done, steps) == shift).all()
    assert all((product == 300).all() for _, product in seen)


def test_a_loop_in_pieces_takes_each_step_once():
    function = tc.define("def f(int64 first, int64 end) -> (total) { total +=! k % 1000 where k in first:end }").f
    for first in (-5_000_000, 2**40):
        assert function(first, first + 9_000_003) == (np.arange(first, first + 9_000_003) % 1000).sum()


def test_a_short_kernel_never_asks():
    function = tc.define("def f(float(N,D) X) -> (Y) { Y(n) +=! X(n,d) where d in 0:n }").f
    assert "tc_interrupted(tc_work" not in function.compile(tc.Spec((100, 100)), backend="cpu").source
