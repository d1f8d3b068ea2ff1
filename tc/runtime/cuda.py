"""Executes a plan on a GPU, through CuPy, which is imported on first use."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tc.diagnostics import BackendError, Error, InternalError
from tc.ir.dtypes import BF16, DType
from tc.options import Gpu
from tc.plan import Launch, Plan, Pointer, Repeat, Scalar, TensorMap, launches_of
from tc.runtime import nvrtc, tensor_maps
from tc.runtime.executor import trips
from tc.runtime.launch import Runner
from tc.runtime.places import Place

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_ATTRIBUTES = (75, 76, 16)  # cudaDevAttr: ComputeCapabilityMajor, ComputeCapabilityMinor, MultiProcessorCount
_NO_GPU = 'Use backend="simulator" to run the same kernels on the host, or compile with arch="sm_90".'

# These take the addresses of the buffers, and the scalars followed by the variables of the enclosing repeats.
_Getter = Callable[[Sequence[int], Sequence[Any]], Any]
_Step = Callable[[Sequence[int], Sequence[Any], Any], None]  # also takes the stream


@functools.cache
def _cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        reason = str(error).strip().partition("\n")[0]
        raise BackendError(f"the cuda back end needs CuPy ({reason}). Install it: {nvrtc.INSTALL}") from None


def _failure(doing: str, error: Exception) -> BackendError:
    remedy = "`tc doctor` checks the installation."
    if "InitializationError" in str(error) or "NOT_INITIALIZED" in str(error):
        remedy = "CUDA does not survive a fork: start worker processes with the 'spawn' method."
    elif "InsufficientDriver" in str(error) or "NoDevice" in str(error):
        remedy = f"It needs an NVIDIA GPU, and a driver as new as CuPy's CUDA (see `nvidia-smi`). {_NO_GPU}"
    elif "NO_BINARY_FOR_GPU" in str(error):
        remedy = "It was compiled for another architecture: leave out arch=."
    return BackendError(f"the cuda back end cannot {doing}: {str(error).rstrip('.')}. {remedy}")


@contextlib.contextmanager
def _asking(doing: str) -> Iterator[Any]:
    """Gives CuPy, and translates the errors of the driver."""
    cupy = _cupy()
    try:
        yield cupy
    except (RuntimeError, OSError) as error:
        raise _failure(doing, error) from None


def current_device() -> int:
    with _asking("find a GPU") as cupy:
        return int(cupy.cuda.runtime.getDevice())


def target(device: int | None) -> Gpu:
    """Of a device, by default the current one."""
    number = current_device() if device is None else device
    with _asking(f"query GPU {number}") as cupy:
        major, minor, count = (cupy.cuda.runtime.deviceGetAttribute(code, number) for code in _ATTRIBUTES)
    if (major, minor) < (7, 5):
        raise BackendError(f'GPU {number} is sm_{major}{minor}, and tc needs sm_75 or later. Use backend="cpu".')
    return Gpu(f"sm_{major}{minor}", count)


@functools.lru_cache(maxsize=64)
def _stream(pointer: int) -> Any:
    """A CuPy stream that does not own the one at `pointer`."""
    return _cupy().cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))


def on_device(inner: Runner, place: Place, places: Collection[Place]) -> Runner:
    """Runs with the device of `place` current, and its stream in order with those of other libraries in the call."""
    cupy = _cupy()
    device, get_device = place.device, cupy.cuda.runtime.getDevice
    others = [other for other in places if other != place and other.device is not None]

    def meet() -> None:
        ours = _stream(place.stream())
        for theirs in (_stream(other.stream()) for other in others):
            if theirs.ptr != ours.ptr:
                ours.wait_event(theirs.record())
                theirs.wait_event(ours.record())

    def joined(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        meet()
        try:
            return inner(values, words, unchecked)
        finally:
            meet()

    ordered = joined if others else inner

    def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        try:
            if get_device() == device:
                return ordered(values, words, unchecked)
            with cupy.cuda.Device(device):
                return ordered(values, words, unchecked)
        except Error:
            raise
        except (RuntimeError, MemoryError) as error:
            raise _failure("run the call", error) from error

    return run


class CudaExecutor:
    """Launches on `device`, which must be current when it is called."""

    def __init__(self, plan: Plan, device: int) -> None:
        cubins = nvrtc.cubins(plan)
        self._buffers = {buffer.name: n for n, buffer in enumerate(plan.buffers)}
        self._kernels = {}
        with _asking("load the kernels") as cupy, cupy.cuda.Device(device):
            for name, cubin in cubins.items():
                kernel = cupy.RawModule(path=str(cubin.path)).get_function(name)
                dynamic = max((l.shared_bytes for l in launches_of(plan.launches) if l.kernel == name), default=0)
                if dynamic > kernel.max_dynamic_shared_size_bytes:  # never lowered: another plan may share the module
                    kernel.max_dynamic_shared_size_bytes = dynamic
                self._kernels[name] = kernel.kernel  # for this device; unlike its wrapper, it takes a stream
        self._steps = self._steps_of(plan.launches, [scalar.scalar for scalar in plan.scalars])

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], stream: int = 0) -> None:
        queue = _stream(stream)
        for step in self._steps:
            step(addresses, scalars, queue)

    def _steps_of(self, entries: Sequence[Launch | Repeat], names: Sequence[str]) -> list[_Step]:
        slots = {name: n for n, name in enumerate(names)}
        return [
            _repeat(entry, self._steps_of(entry.launches, [*names, entry.variable]), names)
            if isinstance(entry, Repeat)
            else self._launch(entry, slots)
            for entry in entries
        ]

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


@functools.lru_cache(maxsize=1024)  # pools hand out the same few addresses again and again
def _tensor_map(description: TensorMap, address: int) -> Any:
    _cupy().cuda.Device().use()  # a new thread, such as autograd's, has no context yet, and the driver needs one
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


def _repeat(repeat: Repeat, body: Sequence[_Step], names: Sequence[str]) -> _Step:
    def step(addresses: Sequence[int], scalars: Sequence[Any], stream: Any) -> None:
        for variable in trips(repeat, dict(zip(names, scalars))):
            inner = [*scalars, variable]
            for inner_step in body:
                inner_step(addresses, inner, stream)

    return step
