"""Correct kernels give their values in the simulator, and no fault."""

import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tc.plan import STATUS, Buffer, Launch, Pointer, Repeat, Scalar
from tc.runtime.simulator import SimulatorExecutor
from tests.simulator import kit

ROW_SUMS = """
KERNEL k(const float* __restrict__ X, float* __restrict__ O) {
  float* partial = (float*)tc_shared_memory();
  __align__(16) float four[4];
  tc_copy<16>(four, X + (blockIdx.x * blockDim.x + T) * 4);
  float sum = four[0] + four[1] + four[2] + four[3];
  for (int distance = 16; distance; distance /= 2) sum += tc_shuffle_xor(sum, distance);
  if (T % 32 == 0) partial[T / 32] = sum;
  __syncthreads();
  if (T == 0) {
    for (int warp = 1; warp < blockDim.x / 32; warp++) sum += partial[warp];
    O[blockIdx.x] = sum;
  }
}"""


def row_sums(threads, seed=0):
    x = np.random.default_rng(seed).integers(-9, 9, (5, 4 * threads)).astype(np.float32)
    launch = kit.launch("X", "O", blocks=5, threads=threads, shared=128)
    return kit.plan(ROW_SUMS, [kit.given("X", x), kit.output("O", 5)], launch), x


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_barriers_and_shuffles(threads, reverse):
    plan, x = row_sums(threads)
    np.testing.assert_array_equal(kit.run(plan, x, reverse=reverse)[0], x.sum(1))


def test_one_executor_serves_many_python_threads():
    plan, _ = row_sums(256)
    executor = SimulatorExecutor(plan)
    inputs = [row_sums(256, seed)[1] for seed in range(64)]
    with ThreadPoolExecutor(8) as pool:
        sums = list(pool.map(lambda x: kit.run(plan, x, executor=executor)[0], inputs))
    np.testing.assert_array_equal(sums, np.sum(inputs, 2))


def test_reverse_runs_blocks_and_threads_backwards():
    source = """
    KERNEL k(unsigned* count, int* order) {
      unsigned turn = 0;
      tc_atomic_update(count, [&](unsigned old) { return (turn = old) + 1; });
      order[turn] = (blockIdx.y * gridDim.x + blockIdx.x) * 6 + threadIdx.z * blockDim.x + T;
    }"""
    buffers = [Buffer("count", "scratch", "uint32", (), zeroed=True), kit.output("order", 24, dtype="int32")]
    plan = kit.plan(source, buffers, Launch("k", (2, 2, 1), (2, 1, 3), 0, (Pointer("count"), Pointer("order"))))
    assert kit.run(plan)[0].tolist() == list(range(24))
    assert kit.run(plan, reverse=True)[0].tolist() == list(range(24))[::-1]


def test_repeats_and_scalars():
    source = (
        "KERNEL k(double* S, long long i, int j, float a, double b, bool on) { if (on) *S += (10 * i + j) * a + b; }"
    )
    scalars = [Scalar("n", "int32"), Scalar("a", "float32"), Scalar("b", "float64"), Scalar("on", "bool")]
    step = kit.launch("S", Scalar("i", "int64"), Scalar("j", "int32"), *scalars[1:], threads=1)
    loops = Repeat("i", 1, {"n": 2, "1": -1}, (Repeat("j", {"i": 1}, 4, (step,)),))
    total = np.array(100.0)
    kit.run(
        kit.plan(source, [kit.given("S", total, "inout")], loops, scalars=scalars), total, scalars=[3, 0.5, 0.25, 1]
    )
    assert total == 100 + sum((10 * i + j) * 0.5 + 0.25 for i in range(1, 5) for j in range(i, 4))


def test_strided_arguments_change_only_their_elements():
    source = "KERNEL k(const short* X, short* Y) { Y[T / 4 * -16 + T % 4 * 2] += X[T % 4]; }"
    x, whole = np.arange(4, dtype=np.int16), np.arange(48, dtype=np.int16).reshape(6, 8)
    expected = whole.copy()
    expected[::-2, 1::2] += x
    buffers = [
        Buffer("X", "input", "int16", (3, 4), strides=(0, 1)),
        Buffer("Y", "inout", "int16", (3, 4), strides=(-16, 2)),
    ]
    kit.run(kit.plan(source, buffers, kit.launch("X", "Y", threads=12)), x, whole[::-2, 1::2])
    np.testing.assert_array_equal(whole, expected)


def test_neighbouring_bytes_and_atomics_do_not_race():
    source = """
    KERNEL k(int* O) {
      int* total = (int*)tc_shared_memory();
      unsigned char* bytes = tc_shared_memory() + 4;
      if (T == 0) *total = 0;
      __syncthreads();
      bytes[T] = T;
      __syncwarp();
      tc_atomic_add(total, (int)bytes[T ^ 1] * T);
      __syncthreads();
      if (T == 5) *O = *total;
    }"""
    plan = kit.plan(source, [kit.output("O", dtype="int32")], kit.launch("O", threads=64, shared=68))
    assert kit.run(plan)[0] == sum((t ^ 1) * t for t in range(64))


def test_blocks_may_update_neighbouring_bytes_and_read_what_an_earlier_launch_wrote():
    source = "KERNEL k(unsigned char* Y, int turn) { Y[(blockIdx.x + turn) % 8] += turn; }"
    y, step = np.arange(8, dtype=np.uint8), kit.launch("Y", Scalar("turn", "int32"), blocks=8, threads=1)
    kit.run(kit.plan(source, [kit.given("Y", y, "inout")], Repeat("turn", 0, 4, (step,))), y)
    assert y.tolist() == list(range(6, 14))


def test_a_failed_bounds_check_excuses_the_writes_that_it_skipped():
    source = "KERNEL k(float* O, unsigned long long* status) { if (tc_check(status, 0, T, 30)) O[T] = 1; }"
    buffers = [kit.output("O", 32), kit.output(STATUS, 1, dtype="uint64", zeroed=True)]
    assert kit.run(kit.plan(source, buffers, kit.launch("O", STATUS)))[1] == 1 << 32 | 31


def test_what_the_host_compiler_leaves_to_its_support_library():
    plan = kit.plan(
        "KERNEL k(int* O) { O[T] = tc_popcount(T); }", [kit.output("O", 32, dtype="int32")], kit.launch("O")
    )
    assert kit.run(plan)[0].tolist() == [n.bit_count() for n in range(32)]


def test_empty_buffers_and_plans():
    plan, x = row_sums(32)
    buffers = (Buffer("X", "input", "float32", (0, 3)), kit.output("O", 0), kit.output("Z", 2, zeroed=True))
    _, zeros = kit.run(replace(plan, buffers=buffers, launches=()), x[:0])
    assert zeros.tolist() == [0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_executor_takes_its_library_with_it():
    def mapped():
        return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line}

    kit.run(*row_sums(32))
    before = mapped()
    plan = kit.plan("KERNEL only_here(float* O) { *O = 1; }", [kit.output("O")], kit.launch("O", kernel="only_here"))
    executor = SimulatorExecutor(plan)
    assert kit.run(plan, executor=executor) == [1] and mapped() - before
    del executor
    gc.collect()
    assert not mapped() - before


@pytest.mark.slow
def test_clang_serves_as_well():
    clang = next(filter(shutil.which, ["clang++", *(f"clang++-{n}" for n in range(22, 13, -1))]), None)
    if clang is None:
        pytest.skip("no clang")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", os.path.dirname(__file__)]
    done = subprocess.run(command, env={**os.environ, "CXX": clang}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
