"""The simulator can fail: each fault is planted in a small kernel, and must be named."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import tc.diagnostics
from tc.plan import Buffer, Scalar, TensorMap
from tc.runtime.simulator import SimulatorExecutor, SimulatorFault
from tests.simulator import kit

X = np.arange(64, dtype=np.float32)
BUFFERS = [kit.given("X", X), kit.output("O", 64), Buffer("W", "scratch", "float32", (64,))]
STAGE = "S[T] = X[T]; __syncthreads();"

# The body, the fault's kind, and its words. There are two blocks of 64 threads, and S has 64 floats.
FAULTS = {
    "none": (f"{STAGE} O[T] = S[63 - T];", None, None),
    "read_past_the_end": (
        "O[T] = X[T + blockIdx.x];",
        "out-of-bounds",
        "kernel k, block 1, thread 63: reads 4 bytes at byte 256 of X, which covers bytes 0:256",
    ),
    "write_before_the_start": ("O[T - 1] = 0;", "out-of-bounds", "thread 0: writes 4 bytes at byte -4 of O"),
    "wild_pointer": ("O[T] = X[(long long)T << 50];", "out-of-bounds", "thread 1: reads 4 bytes"),
    "shared_past_the_end": ("S[T + 1] = 0;", "out-of-bounds", "thread 63: writes 4 bytes at byte 256 of shared memory"),
    "register_array": ("float r[4] = {}; r[T] = 1; O[T] = r[0];", "out-of-bounds", "leaves a register array"),
    "write_to_an_input": ("((float*)X)[T] = 0;", "read-only", "of X, which is an input"),
    "misaligned_vector": (
        "__align__(16) float r[4]; tc_copy<16>(r, X + 2); O[T] = r[0];",
        "misaligned",
        "reads 16 bytes at byte 8 of X",
    ),
    "misaligned_shared_vector": ("tc_copy<8>(S + 1, X);", "misaligned", "8 bytes at byte 4 of shared memory"),
    "misaligned_scalar": ("O[T] = *(const float*)((const char*)X + T);", "misaligned", "thread 1: .* byte 1 of X"),
    "no_barrier_before_a_read": ("S[T] = X[T]; O[T] = S[T / 2];", "race", "thread 1: reads .* thread 0 wrote"),
    "no_barrier_before_a_write": (f"{STAGE} O[T] = S[0]; if (T == 9) S[0] = 1;", "race", "9: writes .* read"),
    "two_writers": ("S[T / 2] = X[T];", "race", "thread 1: writes byte 0 .* thread 0 wrote"),
    "a_warp_barrier_is_too_small": ("S[T] = X[T]; __syncwarp(); O[T] = S[T % 32];", "race", "thread (3[2-9]|[4-6].):"),
    "a_shuffle_is_no_barrier": ("S[T] = X[T]; tc_shuffle_xor(T, 1); O[T] = S[T ^ 1];", "race", "wrote"),
    "read_among_atomics": (f"{STAGE} tc_atomic_add(S, 1.0f); O[T] = S[0];", "race", "shared memory"),
    "read_of_another_blocks_store": (
        "W[T] = 1; __syncthreads(); O[T] = W[63 - T];",
        "race",
        "block 1, thread 0: writes byte 0 of W, which block 0 read in the same launch",
    ),
    "barrier_that_some_skip": (
        "if (T < 40) __syncthreads();",
        "divergence",
        "threads 0 to 39 are at __syncthreads; threads 40 to 63 have finished",
    ),
    "different_barriers": ("if (T < 32) __syncthreads();\nelse __syncthreads();", "divergence", "others are at"),
    "shuffle_that_some_skip": ("if (T != 7) O[T] = tc_shuffle_xor(X[T], 1);", "divergence", "at a shuffle"),
    "deadlock": ("if (T % 2) __syncthreads(); else __syncwarp();", "deadlock", "at __syncwarp; .* at __syncthreads"),
    "unwritten_scratch": ("if (T < 9) W[T] = 1; O[T] = W[T];", "uninitialised", "thread 9: .* byte 36 of W"),
    "unwritten_output_read": ("O[T] += 1;", "uninitialised", "of O, which nothing has written"),
    "shared_of_an_earlier_block": (
        "if (blockIdx.x == 0) S[T] = 1; __syncthreads(); O[T] = S[T];",
        "uninitialised",
        "block 1, .* shared memory",
    ),
    "unwritten_element": ("if (T != 17) O[T] = 0;", "unwritten", r"kernel k: element \[17\] of the output O"),
    "half_written_element": ("((short*)O)[2 * T] = 0;", "unwritten", r"element \[0\]"),
    "division_by_zero": ("O[T] = 5 / T;", "illegal", "by zero"),
}


@pytest.fixture(scope="module")
def plans():
    """One source for all, so that it is built once."""
    head = "(const float* X, float* O, float* W) { float* S = (float*)tc_shared_memory();"
    source = "\n".join(f"KERNEL k_{name}{head} {body} }}" for name, (body, _, _) in FAULTS.items())
    launches = {
        name: kit.launch("X", "O", "W", kernel=f"k_{name}", blocks=2, threads=64, shared=256) for name in FAULTS
    }
    return {name: kit.plan(source, BUFFERS, launch) for name, launch in launches.items()}


@pytest.mark.parametrize("name", list(FAULTS)[1:])
def test_a_fault_is_named_and_the_process_goes_on(plans, name):
    _, kind, words = FAULTS[name]
    with pytest.raises(tc.diagnostics.Error, match=words.replace("kernel k", f"kernel k_{name}")) as caught:
        kit.run(plans[name], X)
    assert (caught.value.kind, caught.value.kernel) == (kind, f"k_{name}")
    with pytest.raises(SimulatorFault):
        kit.run(plans[name], X, reverse=True)
    np.testing.assert_array_equal(kit.run(plans["none"], X)[0], X[::-1])


def test_the_gaps_of_a_strided_array_are_out_of_bounds(plans):
    plan = replace(plans["none"], buffers=(replace(BUFFERS[0], shape=(32,), strides=(2,)), *BUFFERS[1:]))
    with pytest.raises(SimulatorFault, match="byte 4 of X, between its elements"):
        kit.run(plan, X[::2])


def test_alignment_is_that_of_the_callers_array(plans):
    plan, room = plans["misaligned_vector"], np.arange(66, dtype=np.float32)
    assert (kit.run(plan, room[2:])[0] == 4).all()


def test_a_fault_leaves_the_callers_arrays_alone_and_can_be_pickled(plans):
    plan = plans["read_past_the_end"]
    plan, target = replace(plan, buffers=(BUFFERS[0], kit.given("O", X, "inout"), BUFFERS[2])), -X
    with pytest.raises(SimulatorFault) as caught:
        kit.run(plan, X, target)
    np.testing.assert_array_equal(target, -X)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.kind, copy.block, copy.thread) == ("out-of-bounds", 1, 63)


@pytest.mark.parametrize(
    "change, words",
    [
        ({"args": kit.launch("X", "O").args}, "parameters are 'PPP' but its arguments 'PP'"),
        ({"args": kit.launch("X", "O", Scalar("a", "float64")).args}, "arguments 'PPd'"),
        ({"args": kit.launch("X", "O", TensorMap("W", 0, "float32", (64,), (), (4,), 0)).args}, "arguments 'PPT'"),
        ({"grid": (0, 1, 1)}, "cannot be launched"),
        ({"block": (1025, 1, 1)}, "at most 1024 threads"),
        ({"shared_bytes": 228 << 10}, "at most 232448 bytes"),
    ],
)
def test_a_launch_that_the_driver_would_refuse(plans, change, words):
    plan = plans["none"]
    with pytest.raises(SimulatorFault, match=words):
        SimulatorExecutor(replace(plan, launches=(replace(plan.launches[0], **change),)))
