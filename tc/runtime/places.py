"""Where arrays live: a library and a device. Each library is imported only by somebody who holds one of its arrays."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tc.ir.dtypes import BF16, DType
from tc.ir.program import dense_strides

Allocator = Callable[[], tuple[Any, int]]  # gives a new dense array, and its address

# NumPy's C ABI puts the data pointer right after the object header. Reading it there is ten times quicker than
# `array.ctypes.data`, which alone would cost more than a whole call to a small kernel.
_pointer_at = ctypes.c_size_t.from_address
_HEADER = object.__basicsize__


def numpy_address(array: np.ndarray[Any, Any]) -> int:
    return _pointer_at(id(array) + _HEADER).value


@dataclass(frozen=True)
class Place:
    """NumPy's host memory, and the base of the others."""

    device: int | None = None  # the number of a GPU

    def __str__(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"

    def allocator(self, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Allocator:
        make, kind = np.zeros if zeroed else np.empty, dtype.numpy

        def allocate() -> tuple[Any, int]:
            array = make(shape, kind)
            return array, _pointer_at(id(array) + _HEADER).value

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

    def fetch(self, array: Any, source: Place) -> Any:
        """`array`, which lives in `source`, as one that lives here."""
        if source == self:
            return array
        if source.device is not None and source.device == self.device:
            return self.from_dlpack(array)
        return self.from_numpy(source.to_numpy(array))

    def assign(self, array: Any, value: Any) -> None:
        array[...] = value

    def claim(self, array: Any) -> bool:
        """Announces that a kernel will write to the array, and says whether it may."""
        return bool(array.flags.writeable)

    def stream(self) -> int:
        return 0

    def capturing(self) -> bool:
        """Whether the current stream is recording a CUDA graph."""
        return False

    def release(self, temporaries: list[Any]) -> None:
        """Told of arrays that are about to be dropped, while queued work may still use them."""


HOST = Place()


@dataclass(frozen=True)
class TorchPlace(Place):
    @functools.cached_property
    def _torch(self) -> Any:
        return importlib.import_module("torch")

    @functools.cached_property
    def _device(self) -> Any:
        return self._torch.device("cpu") if self.device is None else self._torch.device("cuda", self.device)

    def allocator(self, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Allocator:
        # `empty_strided` parses its arguments faster than `empty`.
        make, kind, device = self._torch.empty_strided, getattr(self._torch, dtype.value), self._device
        strides = dense_strides([max(length, 1) for length in shape])

        def allocate() -> tuple[Any, int]:
            tensor = make(shape, strides, dtype=kind, device=device)
            return tensor.zero_() if zeroed else tensor, tensor.data_ptr()

        return allocate

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        tensor = array.detach().resolve_neg().cpu()
        if tensor.dtype is self._torch.bfloat16:
            return np.asarray(tensor.view(self._torch.int16).numpy()).view(BF16.numpy)
        return np.asarray(tensor.numpy())

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Any:
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"])
        if array.dtype.name == BF16.value:
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16).to(self._device)
        return self._torch.from_numpy(array).to(self._device)

    def from_dlpack(self, array: Any) -> Any:
        return self._torch.from_dlpack(array)

    def plain_copy(self, array: Any) -> Any:
        return array.detach().clone(memory_format=self._torch.contiguous_format)

    def claim(self, array: Any) -> bool:
        self._torch.autograd.graph.increment_version(array)  # so that autograd notices if it had saved the old value
        return True

    @functools.cached_property
    def _current_stream(self) -> Callable[[int], int]:
        # The public way builds a Stream object on each call; this is the one that PyTorch's own compiler uses.
        raw = getattr(self._torch._C, "_cuda_getCurrentRawStream", None)
        return raw or (lambda device: self._torch.cuda.current_stream(device).cuda_stream)

    def stream(self) -> int:
        return 0 if self.device is None else self._current_stream(self.device)

    def capturing(self) -> bool:
        return self.device is not None and bool(self._torch.cuda.is_current_stream_capturing())


_held_by_graphs: list[Any] = []


@dataclass(frozen=True)
class CupyPlace(Place):
    """`allocator`, `stream` and `capturing` need the device to be current."""

    @functools.cached_property
    def _cupy(self) -> Any:
        return importlib.import_module("cupy")

    def allocator(self, shape: tuple[int, ...], dtype: DType, zeroed: bool) -> Allocator:
        make, kind = self._cupy.zeros if zeroed else self._cupy.ndarray, dtype.numpy

        def allocate() -> tuple[Any, int]:
            array = make(shape, kind)
            return array, array.data.ptr

        return allocate

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        with array.device:
            return np.asarray(array.get())

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Any:
        with self._cupy.cuda.Device(self.device):
            return self._cupy.asarray(np.require(array, array.dtype.newbyteorder("="), ["C", "A"]), blocking=True)

    def from_dlpack(self, array: Any) -> Any:
        with self._cupy.cuda.Device(self.device):
            return self._cupy.from_dlpack(array)

    def plain_copy(self, array: Any) -> Any:
        with array.device:
            if not any(n % array.itemsize for n in (array.data.ptr, *array.strides)):
                return array.copy(order="C")
            # CuPy's own kernels fault on elements that are not aligned, so the bytes are moved one by one.
            shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
            raw = self._cupy.ndarray(shape, np.uint8, array.data, strides)
            return raw.copy(order="C").view(array.dtype).reshape(array.shape)

    def assign(self, array: Any, value: Any) -> None:
        with array.device:
            array[...] = value

    def claim(self, array: Any) -> bool:
        return True

    def stream(self) -> int:
        pointer: int = self._cupy.cuda.get_current_stream(self.device).ptr
        return pointer

    def capturing(self) -> bool:
        stream = self._cupy.cuda.get_current_stream(self.device)
        return bool(stream.ptr and stream.is_capturing())

    def release(self, temporaries: list[Any]) -> None:
        # Unlike PyTorch's, CuPy's pool would hand out memory that a graph uses each time it is replayed.
        if self.capturing():
            _held_by_graphs.extend(temporaries)
