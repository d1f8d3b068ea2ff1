"""Encodes the descriptors that Hopper's bulk copies read. CuPy has no encoder, so this calls the driver."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from tc.diagnostics import BackendError
from tc.ir.dtypes import DType
from tc.plan import TensorMap
from tc.runtime import driver

_BYTES = 128  # the size of a CUtensorMap, and its alignment
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}  # CUtensorMapDataType
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}  # by size, for the types that it lacks: a copy only moves bits
_NOT_INTERLEAVED, _PROMOTE_128_BYTES, _ZERO_FILL = 0, 2, 0


@functools.cache
def _encoder() -> Any:
    try:
        encode = driver.library().cuTensorMapEncodeTiled
    except (OSError, AttributeError) as error:
        raise BackendError(f"this driver has no tensor maps ({error}); update it, or leave wgmma off") from None
    encode.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, *[ctypes.c_void_p] * 5, *[ctypes.c_int] * 4]
    return encode


def encode(description: TensorMap, address: int) -> np.ndarray[Any, Any]:
    """One element of 128 bytes, which CuPy passes by value. `address` is that of the buffer's first element."""
    room = np.zeros(2 * _BYTES, np.uint8)
    start = -room.ctypes.data % _BYTES
    encoded = room[start : start + _BYTES].view(f"V{_BYTES}")
    rank = len(description.dims)
    status = _encoder()(
        encoded.ctypes.data,
        _TYPES.get(description.dtype, _UNSIGNED[DType(description.dtype).bytes]),
        rank,
        address + description.offset,
        (ctypes.c_uint64 * rank)(*description.dims),
        (ctypes.c_uint64 * rank)(*description.strides),
        (ctypes.c_uint32 * rank)(*description.box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        _NOT_INTERLEAVED,
        _SWIZZLES[description.swizzle],
        _PROMOTE_128_BYTES,
        _ZERO_FILL,
    )
    if status:
        raise BackendError(f"the driver refused a tensor map with error {status}; leave wgmma off. {description}")
    return encoded
