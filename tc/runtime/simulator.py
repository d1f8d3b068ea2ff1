"""Runs a plan's CUDA source on the host, and checks what a GPU would let pass. See `kernels/simulator/`."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tc.diagnostics import InternalError
from tc.ir.dtypes import DType
from tc.options import Gpu
from tc.plan import STATUS, Argument, Launch, Plan, Pointer, Repeat, Scalar, TensorMap, launches_of
from tc.runtime import simulator_abi as abi
from tc.runtime.executor import trips
from tc.runtime.simulator_memory import Mirror

_Scalars = Mapping[str, int | float]


class SimulatorFault(InternalError):
    """A kernel did what is wrong on a GPU. `block` and `thread` are flat indices, where one thread is to blame."""

    def __init__(
        self, message: str, kind: str = "", kernel: str = "", block: int | None = None, thread: int | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.kernel = kernel
        self.block = block
        self.thread = thread


def _fault(kind: str, kernel: str, text: str, block: int | None = None, thread: int | None = None) -> SimulatorFault:
    place = f"kernel {kernel}" if block is None else f"kernel {kernel}, block {block}, thread {thread}"
    return SimulatorFault(f"simulator fault ({kind}): {place}: {text}", kind, kernel, block, thread)


class SimulatorExecutor:
    """An `Executor` over host addresses. With `reverse`, blocks and threads run from the last to the first."""

    def __init__(self, plan: Plan, reverse: bool = False) -> None:
        self._plan = plan
        self._reverse = reverse
        self._kernels = abi.Kernels(plan.source, [name for name, _ in plan.kernels])
        for launch in launches_of(plan.launches):
            if problem := _launch_problem(launch, self._kernels.signature(launch.kernel), Gpu(plan.arch)):
                raise _fault("launch", launch.kernel, problem)

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], stream: int = 0) -> None:
        plan = self._plan
        memory = {buffer.name: Mirror(buffer, at) for buffer, at in zip(plan.buffers, addresses, strict=True)}
        values = {scalar.scalar: value for scalar, value in zip(plan.scalars, scalars, strict=True)}
        first_serial = 1
        try:
            for launch, visible in _unrolled(plan.launches, values, memory):
                self._launch(launch, memory, visible, first_serial)
                first_serial += math.prod(launch.grid)
            self._require_outputs(memory)
        except SimulatorFault as fault:
            # A failed bounds check skips writes, and the caller will report that instead.
            check_failed = STATUS in memory and memory[STATUS].values.any()
            if not (check_failed and fault.kind in ("uninitialised", "unwritten")):
                raise
        for mirror in memory.values():
            if mirror.buffer.role in ("inout", "output"):
                mirror.publish()

    def _launch(self, launch: Launch, memory: Mapping[str, Mirror], scalars: _Scalars, first_serial: int) -> None:
        packed = b"".join(_packed(arg, memory, scalars).ljust(abi.ARGUMENT_BYTES, b"\0") for arg in launch.args)
        arguments = ctypes.create_string_buffer(packed)
        states = ctypes.create_string_buffer(bytes([abi.READABLE]) * len(packed))
        regions = [memory[name].region for name in _buffers_of(launch)]
        regions.append(
            abi.Region(ctypes.addressof(arguments), len(packed), ctypes.addressof(states), name=b"arguments")
        )
        request = abi.Launch(
            self._kernels.entry(launch.kernel),
            ctypes.addressof(arguments),
            (abi.Region * len(regions))(*regions),
            len(regions),
            launch.shared_bytes,
            self._reverse,
            first_serial,
            tuple(launch.grid),
            tuple(launch.block),
        )
        if fault := abi.runtime().run(request):
            text = fault.message.decode(errors="replace")
            raise _fault(fault.kind.decode(), launch.kernel, text, fault.block, fault.thread)

    def _require_outputs(self, memory: Mapping[str, Mirror]) -> None:
        for name, mirror in memory.items():
            if mirror.buffer.role == "output" and (element := mirror.first_unwritten()) is not None:
                users = [launch.kernel for launch in launches_of(self._plan.launches) if name in _buffers_of(launch)]
                text = f"element {list(element)} of the output {name} was never written"
                raise _fault("unwritten", users[-1] if users else "(none)", text)


def _buffers_of(launch: Launch) -> list[str]:
    return list(dict.fromkeys(arg.buffer for arg in launch.args if not isinstance(arg, Scalar)))


def _unrolled(
    entries: Sequence[Launch | Repeat], scalars: _Scalars, memory: Mapping[str, Mirror], around: Sequence[Pointer] = ()
) -> Iterator[tuple[Launch, _Scalars]]:
    for entry in entries:
        if isinstance(entry, Launch):
            yield entry, scalars
            continue
        flags = [*around, entry.flag] if entry.flag else around
        for value in trips(entry, scalars):
            is_over = any(not memory[flag.buffer].values[flag.offset] for flag in flags)
            yield from _unrolled(entry.launches, {**scalars, entry.variable: value}, memory, flags)
            if is_over:  # one iteration late, as a GPU's host is, to check that its launches do nothing
                break


def _packed(arg: Argument, memory: Mapping[str, Mirror], scalars: _Scalars) -> bytes:
    match arg:
        case Pointer(buffer, offset):
            return struct.pack("P", memory[buffer].address + offset)
        case Scalar(name, dtype):
            with np.errstate(over="ignore"):
                return np.array(scalars[name]).astype(DType(dtype).numpy).tobytes()
        case TensorMap(buffer, offset, dtype, dims, strides, box, swizzle):
            padding = (1,) * (5 - len(dims))
            axes = (DType(dtype).bytes, *strides, *padding, *dims, *padding, *box, *padding)
            return struct.pack("P10Q5I2I", memory[buffer].address + offset, *axes, len(dims), swizzle)


def _letter(arg: Argument) -> str:
    if isinstance(arg, Scalar):
        return {"float32": "f", "float64": "d"}.get(arg.dtype, str(DType(arg.dtype).bytes))
    return "P" if isinstance(arg, Pointer) else "T"


def _launch_problem(launch: Launch, signature: str, gpu: Gpu) -> str | None:
    """Why the driver would refuse the launch, or worse, would not."""
    given = "".join(map(_letter, launch.args))
    if given != signature:
        key = "P is a pointer, T a tensor map, f a float, d a double, a digit the bytes of another scalar"
        return f"its parameters are {signature!r} but its arguments {given!r} ({key})"
    if min(*launch.grid, *launch.block) < 1 or launch.grid[0] >= 1 << 31 or max(launch.grid[1:]) >= 1 << 16:
        return f"a grid of {launch.grid} blocks of {launch.block} threads cannot be launched"
    if math.prod(launch.block) > 1024:
        return f"a block has at most 1024 threads, not {launch.block}"
    if launch.shared_bytes > gpu.shared_bytes:
        return f"a block on {gpu.arch} has at most {gpu.shared_bytes} bytes of shared memory, not {launch.shared_bytes}"
    maps = [arg for arg in launch.args if isinstance(arg, TensorMap)]
    return next((f"the tensor map of {arg.buffer} {why}" for arg in maps if (why := _map_problem(arg))), None)


def _map_problem(arg: TensorMap) -> str | None:
    """The rules of `cuTensorMapEncodeTiled`, and one of the twin's: a swizzled box is as wide as its swizzle."""
    rank = len(arg.dims)
    if not 1 <= rank <= 5 or len(arg.box) != rank or len(arg.strides) != rank - 1:
        return "needs 1 to 5 axes, a box of as many, and one stride fewer"
    if not all(1 <= n <= 1 << 32 for n in arg.dims) or not all(1 <= n <= 256 for n in arg.box):
        return f"has the extents {arg.dims} and the box {arg.box}, whose limits are 2**32 and 256"
    if any(n % 16 or not 0 <= n < 1 << 40 for n in arg.strides):
        return f"has the strides {arg.strides}, which must be multiples of 16 below 2**40"
    row = arg.box[0] * DType(arg.dtype).bytes
    if row % 16 or arg.swizzle not in (0, 32, 64, 128) or arg.swizzle not in (0, row):
        return f"has rows of {row} bytes and a swizzle of {arg.swizzle}"
    return None
