"""Threads, forks, many processes, long runs, huge tensors and missing tools."""

import contextlib
import gc
import multiprocessing
import sys
import threading
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tc
from tc.api import dispatch

ROWS = "def rows(float(R, C) X, float a) -> (S) { S(r) +=! a * X(r, c) }"
CALL = f"""
    import sys, time, numpy as np, tc
    rows, x = tc.define({ROWS!r}).rows, np.ones((3, 5), np.float32)
"""


def test_sixteen_threads_compile_and_call():
    shared, barrier = tc.define(ROWS).rows, threading.Barrier(16)

    def work(n):
        barrier.wait()
        rows = tc.define(ROWS).rows if n % 2 else shared
        x = np.full((n % 4 + 1, 3), n, np.float32)
        return {float(v) for k in range(200) for v in rows(x, 2.0, backend="reference" if k == 7 else "cpu")}

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(16))) == [{6.0 * n} for n in range(16)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_call_and_compile_though_a_thread_was_compiling_at_the_fork(monkeypatch):
    from tc.pipeline import back

    rows, large = tc.define(ROWS).rows, np.ones((2048, 512), np.float32)
    rows(large, 1.0)
    compiling, compile_plan = threading.Event(), back.compile_plan
    monkeypatch.setattr(back, "compile_plan", lambda *args: (compiling.set(), time.sleep(0.2), compile_plan(*args))[2])
    thread = threading.Thread(target=rows, args=(large[:7], 1.0))
    thread.start()
    assert compiling.wait(60)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(rows(large, 1.0).sum() + rows(large[:7], 1.0).sum() != 2055 * 512))
    )
    child.start()
    child.join(60)
    child.kill()
    thread.join()
    assert child.exitcode == 0


def blocks():
    gc.collect()
    return sys.getallocatedblocks()


def test_memory_is_flat_over_100000_calls():
    rows, x = tc.define(ROWS).rows, np.ones((3, 5), np.float32)
    rows(x, 0.5)
    before = blocks()
    for n in range(100_000):
        rows(x, n + 0.5)
    assert blocks() - before < 100


def test_1000_shapes_warn_once_and_are_not_all_kept(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_RUNNERS", 16)
    rows = tc.define(ROWS).rows

    def call(lengths):
        for length in lengths:
            assert rows(np.ones((1, length), np.float32), 1.0, backend="reference") == length

    with pytest.warns(tc.TCWarning, match="rows has been compiled 32 times.*the shape of X keeps changing") as caught:
        call(range(1, 401))
    assert len(caught) == 1
    before = blocks()
    call(range(401, 1001))
    assert blocks() - before < 600 * 25  # keeping each runner would take over 60; NumPy's own caches take some


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_code_of_a_dropped_signature_is_unloaded_and_comes_back(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_RUNNERS", 2)
    rows = tc.define(ROWS.replace("rows", "unloaded")).unloaded

    def libraries_after(lengths):
        for length in lengths:
            assert rows(np.ones((1, length), np.float32), 1.0, backend="cpu") == length
        gc.collect()
        with open("/proc/self/maps") as maps:
            return len({line.split()[-1] for line in maps if "/compiled/" in line})

    assert libraries_after([1, 2]) == libraries_after([3, 4, 1, 5])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore:.*has been compiled")
def test_memory_is_flat_over_1000_compiled_shapes():
    rows = tc.define(ROWS).rows

    def held_after(lengths):
        for length in lengths:
            assert rows(np.ones((1, length), np.float32), 1.0, backend="cpu") == length
        return np.array([blocks(), len(Path("/proc/self/maps").read_text().splitlines())])

    assert dispatch.MOST_RUNNERS < 500
    full = held_after(range(1, 501))
    more_blocks, more_mappings = held_after(range(501, 1001)) - full  # resident size wanders by megabytes either way
    assert more_blocks < 500
    assert more_mappings < 50


def test_the_warning_names_a_constant_that_keeps_changing():
    ramp = tc.define("def ramp(float(N) X, int count) -> (Y) { Y(i) = X(0) + i where i in 0:count }").ramp
    with pytest.warns(tc.TCWarning, match="the value of count keeps changing"):
        for count in range(40):
            ramp(np.ones(1 + count % 2, np.float32), count, backend="reference")


def test_a_tensor_of_more_than_2_to_the_31_elements():
    find = tc.define("def find(uint8(R, C) X) -> (S) { S(r) +=! X(r, c) }").find
    x = np.zeros((33, 2**26), np.uint8)  # pages that are never written take no memory
    x[32, -1], x[0, 5] = 7, 3
    assert_array_equal(find(x), [3, *[0] * 31, 7])
    assert "long long" in find.compile(x, arch="sm_90").source


@pytest.mark.parametrize("library", [np, torch])
def test_a_result_too_large_is_refused_with_its_size(library, backend):
    cube = tc.define("def cube(float(N) X) -> (Huge) { Huge(i, j, k) = X(i) * X(j) * X(k) }").cube
    with pytest.raises(tc.BackendError, match=r"cannot allocate 128.0 TiB .* for the result Huge"):
        cube(library.ones(2**15, dtype=library.float32), backend=backend)
    with pytest.raises(tc.Error, match="Huge"):
        cube(library.ones(2**21, dtype=library.float32), backend=backend)


def test_scratch_too_large_is_refused_with_the_temporarys_name(backend):
    f = tc.define("""def f(float(N) X) -> (s) {
        Huge(i, j, k) = X(i) * X(j) * X(k)  s max=! Huge(i, j, k) - Huge(j, k, i) }""").f
    refused = pytest.raises(tc.BackendError, match=r"largest temporary is Huge, of 128.0 TiB")
    warned = pytest.warns(tc.TCWarning, match="could not compute `Huge`")
    with contextlib.nullcontext() if backend == "reference" else warned, refused:
        f(np.ones(2**15, np.float32), options=tc.Options(fuse=False), backend=backend)


def test_with_no_compiler_the_reference_steps_in(monkeypatch):
    monkeypatch.setenv("PATH", "")
    for variable in ("CC", "CXX"):
        monkeypatch.delenv(variable, raising=False)
    rows, x = tc.define(ROWS).rows, np.ones((3, 5), np.float32)
    with pytest.warns(tc.TCWarning, match="reference.*no C compiler"):
        assert_array_equal(rows(x, 1.0), [5, 5, 5])
    for name in ("cpu", "simulator"):
        with pytest.raises(tc.BackendError, match="Install one"):
            rows(x, 1.0, backend=name)


@pytest.mark.parametrize(
    ("hide", "remedy"),
    [("sys.modules.update(cupy=None, cuda=None)", "pip install"), ("pass", "NVIDIA GPU|pip install")],
    ids=["no CuPy or NVRTC", "no driver"],
)
def test_cuda_that_cannot_run_names_the_remedy_and_still_compiles(python, hide, remedy):
    script = f"""{CALL}
    import pytest
    {hide}
    with pytest.raises(tc.BackendError, match={remedy!r}):
        rows(x, 1.0, backend="cuda")
    print(rows.compile(x, 1.0, arch="sm_90").explain())
    """
    assert "registers" in python(script, CUDA_VISIBLE_DEVICES="")


def test_eight_processes_share_an_empty_cache_and_one_is_killed(start, python, tmp_path):
    folder = tmp_path / "une caché à moi"
    script = CALL + "    print(rows(x, 2.0))"
    killed = CALL + "    import os; os.replace = lambda *paths: os.kill(os.getpid(), 9); rows(x, 3)"
    processes = [start(text, TC_CACHE_DIR=folder) for text in [killed] + [script] * 7]
    outcomes = [(*process.communicate(timeout=300), process.returncode) for process in processes]
    assert outcomes == [("", "", -9)] + [("[10. 10. 10.]\n", "", 0)] * 7
    for path in folder.rglob("*.*"):
        path.write_bytes(path.read_bytes()[:100])
    assert python(script, TC_CACHE_DIR=folder) == "[10. 10. 10.]\n"


def test_a_warm_start_runs_no_pass_and_no_compiler_and_is_five_times_faster(python, tmp_path):
    timed = """
    import os
    def clock():  # processor time, compilers included, so that a busy machine does not decide the test
        return time.process_time() + sum(os.times()[2:4])
    began = clock()
    assert rows(x, 2.0)[0] == 10
    print(clock() - began)
    """
    disarmed = "    import subprocess, tc.sema; subprocess.Popen = tc.sema.check = sys.modules['islpy'] = None"
    cold = float(python(CALL + timed, TC_CACHE_DIR=tmp_path))
    warm = min(float(python(CALL + disarmed + timed, TC_CACHE_DIR=tmp_path)) for _ in range(2))
    assert cold > 5 * warm


def test_a_warm_call_costs_at_most_five_times_torch_add():
    add = tc.define("def add(float(N) X, float(N) Y) -> (Z) { Z(i) = X(i) + Y(i) }").add
    x, t = np.ones(8, np.float32), torch.ones(8)
    add(x, x)
    # The best of many short turns, taken alternately, is steady even on a busy machine.
    turns = [
        [timeit.timeit(call, number=100) for call in (lambda: add(x, x), lambda: torch.add(t, t))] for _ in range(200)
    ]
    ours, theirs = np.min(turns, axis=0)
    assert ours < 5 * theirs
