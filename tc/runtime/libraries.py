"""Recognises the arrays of each library.

A *reader* is all that a warm call does with an array. It gives the address, and a key that is equal only for arrays
that `describe` would describe alike.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tc.diagnostics import ArgumentError, BackendError
from tc.ir.dtypes import DType
from tc.runtime.arrays import Array
from tc.runtime.places import HOST, CupyPlace, TorchPlace, numpy_address

Reader = Callable[[Any], tuple[Hashable, Any]]

_DLPACK_GPU = (2, 13)  # kDLCUDA, kDLCUDAManaged
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__", "__array_struct__", "__array__")


def _read_numpy(array: Any) -> tuple[Hashable, int]:
    address = numpy_address(array)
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
    forward = sys.modules["torch.autograd.forward_ad"]
    if forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None:
        raise ArgumentError("a tensor has a forward-mode tangent, which tc would lose; use reverse mode, or detach it")
    tracked = tensor.requires_grad and sys.modules["torch"].is_grad_enabled()
    return (tensor.dtype, tensor.shape, strides, address & 15, tensor.device, tracked, tensor.is_neg()), address


def reader(kind: type) -> Reader | None:
    """For the array types of NumPy, CuPy and PyTorch."""
    for module, name, found in (
        ("numpy.ma", "MaskedArray", None),
        ("numpy", "ndarray", _read_numpy),
        ("cupy", "ndarray", _read_cupy),
        ("torch", "Tensor", _read_torch),
    ):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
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
    if read is not _read_torch:
        place = HOST if read is _read_numpy else CupyPlace(array.data.device_id)
        dtype = element_type(array.dtype.name, what)
        return Array(dtype, array.shape, array.strides, address & 15, place, array.dtype.isnative)
    if key is None or array.device.type not in ("cpu", "cuda"):
        found = f"its layout is {array.layout} and its device {array.device}"
        raise ArgumentError(f"{what} must be a dense tensor in the memory of the CPU or a CUDA device, but {found}")
    dtype = element_type(str(array.dtype), what)
    strides = tuple(stride * dtype.bytes for stride in array.stride())
    place = TorchPlace(array.device.index if array.is_cuda else None)
    tracked = array.requires_grad and sys.modules["torch"].is_grad_enabled()
    return Array(dtype, tuple(array.shape), strides, address & 15, place, not array.is_neg(), tracked)


def is_foreign(value: object) -> bool:
    """Whether it is an array of some other library, which `adopt` can view."""
    if isinstance(value, np.ndarray | np.generic | type) or reader(type(value)):
        return False
    return any(hasattr(value, protocol) for protocol in _PROTOCOLS)


def adopt(array: Any, what: str, writing: bool = False) -> Any:
    """A foreign array as a NumPy or CuPy array over the same memory."""
    try:
        view, writable = _view_on_gpu(array) if _on_gpu(array) else _view_on_host(array)
    except ImportError as error:
        remedy = "pip install 'tensor-comprehensions[cuda13]'"
        raise BackendError(f"{what} is on a GPU, which needs CuPy ({error}): {remedy}") from None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{what} cannot be read ({error}); convert it to a NumPy, CuPy or PyTorch array") from None
    # JAX's arrays are immutable, whatever they export.
    if writing and (not writable or type(array).__module__.startswith("jax")):
        raise ArgumentError(f"{what} is written to, and this {type(array).__name__} is read-only; pass a writable copy")
    return view


def _on_gpu(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_GPU
    return hasattr(array, "__cuda_array_interface__")


def _view_on_gpu(array: Any) -> tuple[Any, bool]:
    cupy = importlib.import_module("cupy")
    read_only = getattr(array, "__cuda_array_interface__", {"data": (0, False)})["data"][1]
    if not hasattr(array, "__dlpack__"):
        return cupy.asarray(array), not read_only
    return CupyPlace(array.__dlpack_device__()[1]).from_dlpack(array), not read_only


def _view_on_host(array: Any) -> tuple[Any, bool]:
    if hasattr(array, "__dlpack__"):
        try:
            return np.from_dlpack(array), True
        except (BufferError, RuntimeError):  # NumPy's DLPack has no bfloat16
            if not any(hasattr(array, protocol) for protocol in _PROTOCOLS[2:]):
                raise
    # `__array__` may make a copy, where writes would be lost.
    return np.asarray(array), hasattr(array, "__array_interface__") or hasattr(array, "__array_struct__")


def give_back(result: Any, like: Any) -> Any:
    """A NumPy or CuPy result in the library of the foreign array `like`, if that follows the array API standard."""
    if not hasattr(like, "__array_namespace__"):
        return result
    namespace = like.__array_namespace__()
    return namespace.asarray(result) if isinstance(result, np.ndarray) else namespace.from_dlpack(result)
