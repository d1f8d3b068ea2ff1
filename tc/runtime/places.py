"""Where arrays live: a library and a device. Each library is imported only by somebody who holds one of its arrays."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tc import forks
from tc.ir.dtypes import U8, DType
from tc.ir.program import dense_strides
from tc.runtime import driver, graph_pools

Allocator = Callable[[], tuple[Any, int]]  # gives a new dense array, and its address

# NumPy's C ABI puts the data pointer right after the object header. Reading it there is ten times quicker than
# `array.ctypes.data`, which alone would cost more than a whole call to a small kernel.
pointer_at = ctypes.c_size_t.from_address
DATA_OFFSET = object.__basicsize__

_COPY = "copy an array"


@dataclass(frozen=True)
class Place:
    """NumPy's host memory, and the base of the others."""

    device: int | None = None  # the number of a GPU

    def __str__(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"

    @contextlib.contextmanager
    def current(self, doing: str) -> Iterator[None]:
        """Makes a GPU the library's current one, and turns what fails there into a `BackendError`."""
        if self.device is None:
            yield
        else:
            with driver.attempt(f"{doing} on {self}"), self._switch():
                yield

    def _switch(self) -> Any:
        return contextlib.nullcontext()

    def is_current(self) -> bool:
        return True

    def allocator(self, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Allocator:
        """On a GPU, it needs the device to be current when it is called."""
        make, kind = np.zeros if zeroed else np.empty, dtype.numpy

        def allocate() -> tuple[Any, int]:
            array = make(shape, kind)
            return array, pointer_at(id(array) + DATA_OFFSET).value

        return allocate

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        """A view where that is possible."""
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Any:
        return array

    def from_dlpack(self, array: Any) -> Any:
        return np.from_dlpack(array)

    def plain_copy(self, array: Any) -> Any:
        return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")

    def stored_as(self, dtype: DType) -> DType:
        """The type of the library's arrays that hold such elements."""
        return dtype

    def fetch(self, array: Any, source: Place, dtype: DType | None = None) -> Any:
        """`array`, which lives in `source`, as one that lives here. `dtype` is what its elements stand for."""
        if source == self:
            return array
        if source.device is None or source.device != self.device:
            on_host = source.to_numpy(array)
            return self.from_numpy(on_host.view(dtype.numpy) if dtype and dtype.is_float8 else on_host)
        # A view would go back to the other library's pool while this one's stream was still using it.
        with self.current(_COPY), source.current(_COPY):
            copy = self.plain_copy(self.from_dlpack(array))
            driver.follow(source.stream(), self.stream())
        return copy

    def assign(self, array: Any, value: Any) -> None:
        with self.current(_COPY):
            array[...] = value

    def claim(self, array: Any) -> bool:
        """Announces that a kernel will write to the array, and says whether it may."""
        return bool(array.flags.writeable)

    def stream(self) -> int:
        return 0

    def capturing(self) -> bool:
        """Whether the current stream is recording a CUDA graph."""
        return False


HOST = Place()


@dataclass(frozen=True)
class TorchPlace(Place):
    @forks.cached_property
    def _torch(self) -> Any:
        return forks.imported("torch")

    @forks.cached_property
    def _device(self) -> Any:
        return self._torch.device("cpu") if self.device is None else self._torch.device("cuda", self.device)

    def _switch(self) -> Any:
        return self._torch.cuda.device(self.device)

    def is_current(self) -> bool:
        # PyTorch puts off switching to a device that has no context. Its next allocation may then switch after all.
        return bool(self._torch.cuda.current_device() == self.device == driver.cupy().cuda.runtime.getDevice())

    def allocator(self, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Allocator:
        # Of the ways to make a tensor, this has the arguments that are quickest to parse.
        make = self._torch.empty(0, dtype=getattr(self._torch, dtype.value), device=self._device).new_empty_strided
        strides = dense_strides([max(length, 1) for length in shape])

        def allocate() -> tuple[Any, int]:
            tensor = make(shape, strides)
            return tensor.zero_() if zeroed else tensor, tensor.data_ptr()

        return allocate

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        with self.current(_COPY):
            tensor = array.detach().resolve_neg().resolve_conj().cpu()
        if not (dtype := DType(str(tensor.dtype).removeprefix("torch."))).in_numpy:
            return np.asarray(tensor.view(getattr(self._torch, f"int{dtype.bits}")).numpy()).view(dtype.numpy)
        return np.asarray(tensor.numpy())

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Any:
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"])
        if not (dtype := DType(array.dtype.name)).in_numpy:
            tensor = self._torch.from_numpy(array.view(f"int{dtype.bits}")).view(getattr(self._torch, dtype.value))
        else:
            tensor = self._torch.from_numpy(array)
        with self.current(_COPY):
            return tensor.to(self._device)

    def from_dlpack(self, array: Any) -> Any:
        return self._torch.from_dlpack(array)

    def plain_copy(self, array: Any) -> Any:
        with self.current(_COPY):
            return array.detach().clone(memory_format=self._torch.contiguous_format)

    @forks.cached_property
    def _increment_version(self) -> Any:
        return self._torch.autograd.graph.increment_version

    def claim(self, array: Any) -> bool:
        self._increment_version(array)  # so that autograd notices if it had saved the old value
        return True

    @forks.cached_property
    def _current_stream(self) -> Callable[[int], int]:
        # The public way builds a Stream object on each call; this is the one that PyTorch's own compiler uses.
        raw = getattr(self._torch._C, "_cuda_getCurrentRawStream", None)
        return raw or (lambda device: self._torch.cuda.current_stream(device).cuda_stream)

    def stream(self) -> int:
        return 0 if self.device is None else self._current_stream(self.device)

    def capturing(self) -> bool:
        if not self.stream():
            return False
        with self._switch():
            return bool(self._torch.cuda.is_current_stream_capturing())


@dataclass(frozen=True)
class CupyPlace(Place):
    @forks.cached_property
    def _cupy(self) -> Any:
        return driver.cupy()

    def _switch(self) -> Any:
        return self._cupy.cuda.Device(self.device)

    def is_current(self) -> bool:
        return bool(self._cupy.cuda.runtime.getDevice() == self.device)

    def allocator(self, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Allocator:
        make, kind = self._cupy.zeros if zeroed else self._cupy.ndarray, self.stored_as(dtype).numpy

        def allocate() -> tuple[Any, int]:
            array = self._new(make, shape, kind)
            return array, array.data.ptr

        return allocate

    def stored_as(self, dtype: DType) -> DType:
        return U8 if dtype.is_float8 else dtype

    def _new(self, make: Callable[..., Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        stream = self.stream()
        if stream and driver.capturing(stream):
            with graph_pools.allocating(stream):
                return make(shape, dtype)
        return make(shape, dtype)

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        with self.current(_COPY):
            return np.asarray(array.get())

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Any:
        dense = np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
        dense = dense.view(self.stored_as(DType(dense.dtype.name)).numpy)
        with self.current(_COPY):  # at rank 0, CuPy would fill instead of copying, and lose the sign of -0.0
            return self._cupy.asarray(dense.reshape(-1), blocking=True).reshape(array.shape)

    def from_dlpack(self, array: Any) -> Any:
        return self._cupy.from_dlpack(array)

    def plain_copy(self, array: Any) -> Any:
        with self.current(_COPY):
            copy = self._new(self._cupy.ndarray, array.shape, array.dtype)
            self.assign(copy, array)
        return copy

    def assign(self, array: Any, value: Any) -> None:
        with self.current(_COPY):
            if isinstance(value, self._cupy.ndarray) and not (_aligned(array) and _aligned(value)):
                array, value = self._bytes_of(array), self._bytes_of(value)  # CuPy's own kernels would fault
            array[...] = value

    def _bytes_of(self, array: Any) -> Any:
        return self._cupy.ndarray((*array.shape, array.itemsize), np.uint8, array.data, (*array.strides, 1))

    def claim(self, array: Any) -> bool:
        return True

    def stream(self) -> int:
        handle: int = self._cupy.cuda.get_current_stream(self.device).ptr
        return handle

    def capturing(self) -> bool:
        return driver.capturing(self.stream())


def _aligned(array: Any) -> bool:
    return not any(n % array.itemsize for n in (array.data.ptr, *array.strides))


def capturing_on(device: int) -> bool:
    """Whether this thread is recording a CUDA graph there, through either library."""
    torch = sys.modules.get("torch")
    through_torch = torch is not None and torch.cuda.is_initialized() and TorchPlace(device).capturing()
    return through_torch or CupyPlace(device).capturing()
