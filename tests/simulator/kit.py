"""Makes and runs plans around hand-written kernels."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tc import resources
from tc.ir.dtypes import DType
from tc.options import Gpu
from tc.plan import Buffer, Launch, Plan, Pointer
from tc.runtime import cuda
from tc.runtime.places import CupyPlace
from tc.runtime.simulator import SimulatorExecutor


def prelude(*headers):
    names = ["scalar.h", "cuda/base.cuh", "cuda/atomics.cuh", *(f"cuda/{header}.cuh" for header in headers)]
    return "\n".join((resources.folder("kernels") / name).read_text() for name in names)


def given(name, array, role="input"):
    return Buffer(name, role, array.dtype.name, array.shape)


def output(name, *shape, dtype="float32", **settings):
    return Buffer(name, "output", dtype, shape, **settings)


def launch(*args, kernel="k", blocks=1, threads=32, shared=0):
    """A string is a pointer to that buffer."""
    args = tuple(Pointer(arg) if isinstance(arg, str) else arg for arg in args)
    return Launch(kernel, (blocks, 1, 1), (threads, 1, 1), shared, args)


def plan(source, buffers, *launches, headers=(), scalars=(), arch="sm_90"):
    """In the source, KERNEL starts a kernel and T is the thread's index."""
    source = re.sub(r"\bT\b", "((int)threadIdx.x)", source)
    helpers, *texts = source.split("KERNEL ")
    kernels = tuple((re.search(r"\b([a-z]\w*)\(", text)[1], f'extern "C" __global__ void {text}') for text in texts)
    options = ("--std=c++17", "--fmad=false")
    return Plan(arch, prelude(*headers) + helpers, kernels, options, tuple(buffers), tuple(scalars), launches)


def run(plan, *inputs, scalars=(), reverse=False, executor=None, backend="simulator"):
    """`inputs` are the first buffers. Returns the outputs."""
    made = [np.full(buffer.shape, 77, DType(buffer.dtype).numpy) for buffer in plan.buffers[len(inputs) :]]
    arrays = [*inputs, *made]
    if backend == "cuda":
        arrays = _run_on_a_gpu(plan, arrays, scalars)
    else:
        (executor or SimulatorExecutor(plan, reverse))([array.ctypes.data for array in arrays], scalars)
    return [array for array, buffer in zip(arrays, plan.buffers) if buffer.role == "output"]


def _run_on_a_gpu(plan, arrays, scalars):
    """Holds the hardware to what the twins are held to."""
    gpu, place = cuda.target(None), CupyPlace(cuda.current_device())
    special = plan.arch.endswith("a")
    if gpu.capability < Gpu(plan.arch).capability or (special and f"{gpu.arch}a" != plan.arch):
        pytest.skip(f"needs {plan.arch}")
    copies = [place.from_numpy(array) for array in arrays]
    execute = cuda.CudaExecutor(plan if special else replace(plan, arch=gpu.arch), place.device)
    execute([copy.data.ptr for copy in copies], scalars)
    return [copy.get() for copy in copies]
