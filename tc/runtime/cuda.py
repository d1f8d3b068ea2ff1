"""Executes a plan on a GPU, through CuPy, which is imported on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tc.diagnostics import BackendError, InternalError
from tc.ir.dtypes import BF16, DType
from tc.options import Gpu
from tc.plan import Launch, Plan, Pointer, Repeat, Scalar, TensorMap, launches_of
from tc.runtime import driver, modules, nvrtc, tensor_maps
from tc.runtime.executor import trips

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_ATTRIBUTES = (75, 76, 16)  # cudaDevAttr: ComputeCapabilityMajor, ComputeCapabilityMinor, MultiProcessorCount
_FIRST_LOOK = 32  # iterations of a `while` loop
_QUEUED = 1024  # launches, about as many as the driver takes before it makes the host wait
_MOST_CAPTURED = 1 << 20  # launches

# These take the addresses of the buffers, and the scalars followed by the variables of the enclosing repeats.
_Getter = Callable[[Sequence[int], Sequence[Any]], Any]
_Step = Callable[[Sequence[int], Sequence[Any], Any], None]  # also takes the stream
_Flags = Sequence[tuple[int, int]]  # the number of a buffer, and an offset

_captured: set[CudaExecutor] = set()  # a graph may be replayed at any time, and does not keep its kernels loaded


def current_device() -> int:
    with driver.attempt("find a GPU for the cuda back end"):
        return int(driver.cupy().cuda.runtime.getDevice())


def target(device: int | None) -> Gpu:
    """Of a device, by default the current one."""
    number = current_device() if device is None else device
    with driver.attempt(f"query GPU {number}"):
        major, minor, count = (driver.cupy().cuda.runtime.deviceGetAttribute(code, number) for code in _ATTRIBUTES)
    if (major, minor) < (7, 5):
        raise BackendError(f'GPU {number} is sm_{major}{minor}, and tc needs sm_75 or later. Use backend="cpu".')
    return Gpu(f"sm_{major}{minor}", count)


class CudaExecutor:
    """Launches on `device`, which must be current when it is called."""

    def __init__(self, plan: Plan, device: int) -> None:
        images = plan.images or {name: cubin.image for name, cubin in nvrtc.cubins(plan).items()}
        self._buffers = {buffer.name: n for n, buffer in enumerate(plan.buffers)}
        self._kernels = {}
        with driver.attempt(f"load the kernels on GPU {device}"), driver.cupy().cuda.Device(device):
            _bind_context()
            for name, image in images.items():
                shared = max((l.shared_bytes for l in launches_of(plan.launches) if l.kernel == name), default=0)
                self._kernels[name] = modules.kernel(device, image, name, shared, self)
        self._steps = self._steps_of(plan.launches, [scalar.scalar for scalar in plan.scalars])

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], stream: int = 0) -> None:
        if stream and driver.capturing(stream):
            _captured.add(self)
        queue = driver.stream(stream)
        for step in self._steps:
            step(addresses, scalars, queue)

    def _steps_of(self, entries: Sequence[Launch | Repeat], names: Sequence[str], flags: _Flags = ()) -> list[_Step]:
        slots = {name: n for n, name in enumerate(names)}
        return [self._loop(e, names, flags) if isinstance(e, Repeat) else self._launch(e, slots) for e in entries]

    def _loop(self, repeat: Repeat, names: Sequence[str], flags: _Flags) -> _Step:
        flags = [*flags, (self._buffers[repeat.flag.buffer], repeat.flag.offset)] if repeat.flag else flags
        body = self._steps_of(repeat.launches, [*names, repeat.variable], flags)
        return _repeat(repeat, body, names, flags if repeat.flag else ())

    def _launch(self, launch: Launch, slots: Mapping[str, int]) -> _Step:
        kernel, grid, block, shared = self._kernels[launch.kernel], launch.grid, launch.block, launch.shared_bytes
        if not all(0 < count <= most for count, most in zip(grid, _MOST_BLOCKS)):  # CuPy would run 0 blocks as 1
            raise InternalError(f"a bug in tc: scheduling gave {launch.kernel} the grid {grid}. Please report it.")
        # Most arguments are pointers, which are worth sparing a call each.
        pointers = [(k, self._buffers[a.buffer], a.offset) for k, a in enumerate(launch.args) if isinstance(a, Pointer)]
        others = [(k, self._getter(a, slots)) for k, a in enumerate(launch.args) if not isinstance(a, Pointer)]
        blank = [0] * len(launch.args)

        def step(addresses: Sequence[int], scalars: Sequence[Any], stream: Any) -> None:
            arguments = blank.copy()
            for k, n, offset in pointers:
                arguments[k] = addresses[n] + offset
            for k, get in others:
                arguments[k] = get(addresses, scalars)
            kernel(grid, block, arguments, shared, stream)

        return step

    def _getter(self, argument: Scalar | TensorMap, slots: Mapping[str, int]) -> _Getter:
        """CuPy checks nothing: an `int` goes as 64 bits, and a NumPy scalar or one-element array at its own width."""
        match argument:
            case Scalar(name, dtype):
                n, pack = slots[name], _packer(DType(dtype))
                return lambda addresses, scalars: pack(scalars[n])
            case TensorMap(buffer):
                n = self._buffers[buffer]
                return lambda addresses, scalars: _tensor_map(argument, addresses[n])


def _bind_context() -> None:
    """A new thread, such as autograd's, has a current device but no context, and calls to the driver need one."""
    driver.cupy().cuda.Device().use()


@functools.lru_cache(maxsize=1024)  # pools hand out the same few addresses again and again
def _tensor_map(description: TensorMap, address: int) -> Any:
    _bind_context()
    return tensor_maps.encode(description, address)


def _packer(dtype: DType) -> Callable[[Any], Any]:
    make = dtype.numpy.type
    if not dtype.is_float:
        return make
    safe = 65504.0 if dtype.bits == 16 else 3e38

    def pack(value: float) -> Any:
        if -safe <= value <= safe:
            rounded = make(value)
        else:
            with np.errstate(over="ignore"):  # it rounds to infinity, as a cast does
                rounded = make(value)
        return rounded.view(np.uint16) if dtype is BF16 else rounded

    return pack


def _count(entries: Sequence[Launch | Repeat]) -> int:
    """About how many launches they make; a loop among them is taken to be as long as the wait for a first look."""
    return sum(_FIRST_LOOK * _count(entry.launches) if isinstance(entry, Repeat) else 1 for entry in entries)


def _until_over(values: range, each: int, flags: Sequence[int], stream: Any) -> Iterator[int]:
    """Looks at the flags ever more rarely, and only while so many launches are left that the host would wait anyway."""
    if driver.capturing(stream.ptr):
        if len(values) * each > _MOST_CAPTURED:
            problem = (
                f"a CUDA graph holds every iteration that a `while` loop may take, and here that is {len(values):,}"
            )
            raise BackendError(f"{problem}; give the loop a lower limit")
        yield from values
        return
    look = _FIRST_LOOK
    for done, value in enumerate(values):
        if done == look and (len(values) - done) * each > _QUEUED:
            if not all(driver.is_set(flag, stream) for flag in flags):
                return
            look += max(_FIRST_LOOK, done // 4)
        yield value


def _repeat(repeat: Repeat, body: Sequence[_Step], names: Sequence[str], flags: _Flags) -> _Step:
    """`flags` are its own and those of the loops around it, if it may end early."""
    each = _count(repeat.launches)

    def step(addresses: Sequence[int], scalars: Sequence[Any], stream: Any) -> None:
        values = trips(repeat, dict(zip(names, scalars)))
        for variable in _until_over(values, each, [addresses[n] + at for n, at in flags], stream) if flags else values:
            inner = [*scalars, variable]
            for inner_step in body:
                inner_step(addresses, inner, stream)

    return step
