"""Memory for CuPy's arrays while a CUDA graph is being captured.

A graph writes to the same addresses at each replay, and CuPy's pool would hand them to others once their arrays were
dropped. So each capture has a pool of its own, as in PyTorch. Nothing says when a graph dies, so its pool never does.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from tc.diagnostics import BackendError
from tc.runtime import driver

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def allocating(stream: int) -> Any:
    """A context in which CuPy allocates for the graph that this stream is recording."""
    state, capture = ctypes.c_int(), ctypes.c_uint64()
    _call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), ctypes.byref(state), ctypes.byref(capture), *[None] * 3)
    return driver.cupy().cuda.using_allocator(_pool(capture.value).malloc)


@functools.cache
def _pool(capture: int) -> Any:
    cuda = driver.cupy().cuda
    blocks = []  # a pool that runs short frees those that it thinks unused

    def grow(size: int) -> Any:
        mode = ctypes.c_int(_RELAXED)  # in the stricter modes, `cudaMalloc` would end the capture
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            block = cuda.Memory(size)
        finally:
            _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        blocks.append(block)
        return cuda.MemoryPointer(block, 0)

    return cuda.MemoryPool(grow)


def _call(name: str, *arguments: object) -> None:
    if status := driver.library()[name](*arguments):
        raise BackendError(f"cannot allocate for a CUDA graph: {name} failed with error {status}")
