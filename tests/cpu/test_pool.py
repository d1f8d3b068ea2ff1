"""The thread pool and the executor."""

import ctypes.util
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tc
from tc.runtime import cpu

SOURCE = """def f(float(N,D) X, int(N) at) -> (total, S, G, float(7,D) H) {
    total +=! X(n,d)
    S(d) +=! X(n,d)
    G(d,e) +=! X(n,d) * X(n,e)
    H(at(n),d) += X(n,d)
}"""


@pytest.fixture
def arguments():
    rng = np.random.default_rng(0)
    return rng.standard_normal((5003, 160), np.float32), rng.integers(0, 7, 5003, np.int32)


def with_threads(monkeypatch, count, source=SOURCE):
    monkeypatch.setenv("TC_NUM_THREADS", str(count))
    return tc.define(source).f


def as_bytes(results):
    return [result.tobytes() for result in results]


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch, arguments):
    one, *others = (as_bytes(with_threads(monkeypatch, count)(*arguments)) for count in (1, 2, 7))
    assert others == [one, one]


def test_callers_at_once(monkeypatch, arguments):
    function = with_threads(monkeypatch, 3)
    x, at = arguments
    inputs = [x * np.float32(n) for n in range(4)]
    wanted = [as_bytes(function(x, at)) for x in inputs]
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(lambda x: as_bytes(function(x, at)), inputs * 5)) == wanted * 5


def test_python_runs_while_a_kernel_does():
    """The kernel's stores are seen half done, which takes both the GIL and a call that has not returned."""
    function = tc.define("def f(inout float(N) X, int steps) -> () { for t in 0:steps { X(i) = X(N - 1 - i) + 1 } }").f
    x, steps, seen = np.zeros(4096, np.float32), 50_000, set()
    function(x, 0)
    caller = threading.Thread(target=function, args=(x, steps))
    caller.start()
    while caller.is_alive():
        seen.add(float(x[0]))
    assert seen - {0, steps}
    assert (x == steps).all()


def run_script(script, threads):
    environment = {**os.environ, "TC_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    prologue = """
import os, numpy as np, tc
f = tc.define("def f(float(N) X) -> (Y) { Y(i) = 2 * X(i) }").f
x = np.arange(1 << 20, dtype=np.float32)
threads = lambda: len(os.listdir("/proc/self/task"))
"""
    done = subprocess.run([sys.executable, "-c", prologue + script], env=environment, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_small_work_starts_no_thread_and_a_forked_child_starts_its_own():
    script = """
before = threads()
f(x[:1000])
assert threads() == before
f(x)
assert threads() == before + 2
if os.fork() == 0:
    os._exit(0 if (f(x) == 2 * x).all() and threads() == 3 else 1)
assert os.wait()[1] == 0
"""
    run_script(script, 3)


def test_workers_round_as_the_caller_does(monkeypatch):
    function = with_threads(monkeypatch, 2, "def f(float(N) X) -> (Y) { Y(i) = X(i) / 3 }")
    x, libm = np.ones(1 << 22, np.float32), ctypes.CDLL(ctypes.util.find_library("m"))
    nearest = function(x)[0]
    libm.fesetround(0xC00) == 0 or libm.fesetround(0xC00000)  # towards zero, on x86 and on ARM
    try:
        results = [function(x) for _ in range(5)]
    finally:
        libm.fesetround(0)
    assert np.unique(results).tolist() == [np.nextafter(nearest, np.float32(0))]


def test_scalars_of_every_kind_and_nested_repeats():
    source = """def f(float(N) X, half h, double d, uint64 u, int8 small, bool flag, int steps) -> (Y, U) {
        Y(i) = X(i)
        for s in small:steps { for t in s:2 * steps { Y(i) = Y(N - 1 - i) + (flag ? float(h) + t : float(d)) } }
        U = u - 1
    }"""
    function, arguments = tc.define(source).f, (np.arange(5, dtype=np.float32), 0.1, 2.5, 2**64 - 1, -2, True, 3)
    assert as_bytes(function(*arguments, backend="cpu")) == as_bytes(function(*arguments, backend="reference"))


@pytest.mark.parametrize("text", ["0", "-1", "many", "1.5"])
def test_a_bad_thread_count_is_refused(monkeypatch, text):
    monkeypatch.setenv("TC_NUM_THREADS", text)
    with pytest.raises(tc.BackendError, match="TC_NUM_THREADS"):
        cpu.thread_count()


@pytest.mark.parametrize(
    ("ours", "openmp", "count"), [("", "1", 1), ("", " 37,2", 37), ("3", "1", 3), ("", "all", None)]
)
def test_openmp_sets_the_thread_count_if_nothing_else_does(monkeypatch, ours, openmp, count):
    monkeypatch.setenv("TC_NUM_THREADS", ours)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    processors = cpu.thread_count()
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert cpu.thread_count() == (count or processors)


def test_a_kernel_that_crashes_the_optimiser_still_runs(monkeypatch, tmp_path):
    fragile = tmp_path / "fragile"
    fragile.write_text('#!/bin/sh\ncase "$*" in *-O0*|*-O1*) exec cc "$@";; esac\necho internal compiler error; exit 1')
    fragile.chmod(0o755)
    monkeypatch.setenv("CC", str(fragile))
    function = tc.define("def f(float(M,K) A) -> (C) { C(m,n) +=! A(m,k) * A(n,k)  C(m,n) = exp(C(m,n)) }").f
    with pytest.warns(tc.TCWarning, match="crashed"):
        np.testing.assert_allclose(function(np.full((30, 32), 0.25, np.float32)), np.exp(2), rtol=1e-6)
