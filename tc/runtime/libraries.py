"""Recognises the arrays of NumPy, CuPy and PyTorch.

A *reader* is all that a warm call does with an array. It gives the address, and a key that is equal only for arrays
that `describe` would describe alike.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from sys import modules
from typing import Any

import numpy as np

from tc.diagnostics import ArgumentError, BackendError
from tc.ir.dtypes import DType
from tc.runtime.arrays import Array
from tc.runtime.places import DATA_OFFSET, HOST, CupyPlace, Place, TorchPlace, pointer_at

Reader = Callable[[Any], tuple[Hashable, Any]]


def _read_numpy(array: Any) -> tuple[Hashable, int]:
    address = pointer_at(id(array) + DATA_OFFSET).value
    return (array.dtype, array.shape, array.strides, address & 15), address


def _read_cupy(array: Any) -> tuple[Hashable, int]:
    data = array.data
    address = data.ptr
    return (array.dtype, array.shape, array.strides, address & 15, data.device_id), address


def _read_torch(tensor: Any) -> tuple[Hashable, int]:
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError:  # sparse, nested or fake
        return None, 0
    if not address and tensor.numel():
        return None, 0
    tracked = tensor.requires_grad and modules["torch"].is_grad_enabled()
    device = tensor.is_cpu or tensor.device  # which is slow to make and to compare
    dtype = tensor.dtype
    lazy = tensor.is_neg() or (dtype.is_complex and tensor.is_conj())
    return (dtype, tensor.shape, strides, address & 15, device, tracked, lazy), address


def _read_fake(tensor: Any) -> tuple[Hashable, int]:
    return None, 0


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(modules.get("torch"), "Tensor", ()))


def reader(kind: type) -> Reader | None:
    """For the array types of NumPy, CuPy and PyTorch."""
    for module, name, found in (
        ("numpy.ma", "MaskedArray", None),
        ("numpy", "ndarray", _read_numpy),
        ("cupy", "ndarray", _read_cupy),
        ("torch._subclasses.fake_tensor", "FakeTensor", _read_fake),  # asking for its address would warn
        ("torch._subclasses.functional_tensor", "FunctionalTensor", _read_fake),
        ("torch", "Tensor", _read_torch),
    ):
        if issubclass(kind, getattr(modules.get(module), name, ())):
            return found
    return None


def element_type(name: str, what: str) -> DType:
    try:
        return DType(name.removeprefix("torch."))
    except ValueError:
        known = ", ".join(dtype.value for dtype in DType)
        raise ArgumentError(f"{what} has elements of type {name}; convert it to one of {known}") from None


def describe(array: Any, what: str) -> Array:
    """Of an array that has a reader. `what` names it in errors."""
    read = reader(type(array))
    assert read is not None
    key, address = read(array)
    if not is_tensor(array):
        dtype = element_type(array.dtype.name, what)
        return Array(dtype, array.shape, array.strides, address & 15, place_of(array), array.dtype.isnative)
    if key is None or array.device.type not in ("cpu", "cuda"):
        found = f"its layout is {array.layout} and its device {array.device}"
        if array.layout is modules["torch"].strided and array.device.type in ("cpu", "cuda"):
            kind = "nested tensor" if array.is_nested else type(array).__name__
            found = f"this {kind} has no memory of its own, as under a tracer or a torch.func transform"
        raise ArgumentError(f"{what} must be a dense tensor in the memory of the CPU or a CUDA device, but {found}")
    dtype = element_type(str(array.dtype), what)
    strides = tuple(stride * dtype.bytes for stride in array.stride())
    tracked = array.requires_grad and modules["torch"].is_grad_enabled()
    plain = not (array.is_neg() or array.is_conj())
    return Array(dtype, tuple(array.shape), strides, address & 15, place_of(array), plain, tracked)


def place_of(array: Any) -> Place:
    """Of an array that has a reader."""
    read = reader(type(array))
    if read is _read_torch:
        return TorchPlace(array.device.index if array.is_cuda else None)
    return CupyPlace(array.data.device_id) if read is _read_cupy else HOST


def item(array: Any) -> Any:
    """The element of an array of rank 0, as a Python number."""
    if isinstance(array, np.ndarray) or (place := place_of(array)).device is None:
        return array.item()
    with place.current("read a number"):  # CuPy reads on the stream of the current device, whichever the array is on
        if place.capturing():
            raise BackendError("a call that reads a number from the GPU cannot be captured; pass a Python number")
        return array.item()
