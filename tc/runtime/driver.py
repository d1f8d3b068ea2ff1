"""The CUDA driver, as CuPy shows it: streams by their handles, and its failures as tc's errors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from tc import forks
from tc.diagnostics import BackendError, Error
from tc.runtime.nvrtc import INSTALL

_LEGACY_STREAM = 1  # the other handle of stream 0
_DEVICE_TO_HOST = 2  # a cudaMemcpyKind

# By what the runtime, the driver or PyTorch calls the failure.
_REMEDIES = {
    "InitializationError|NOT_INITIALIZED|forked subprocess": (
        "CUDA does not survive a fork: start worker processes with the 'spawn' method."
    ),
    "InsufficientDriver|NoDevice": (
        "It needs an NVIDIA GPU, and a driver as new as CuPy's CUDA (see `nvidia-smi`). "
        'Use backend="simulator" to run the same kernels on the host, or compile with arch="sm_90".'
    ),
    "NO_BINARY_FOR_GPU": "It was compiled for another architecture: leave out arch=.",
    "INVALID_IMAGE|INVALID_SOURCE": f"NVRTC may be newer than the driver (see `nvidia-smi`). Change it: {INSTALL}",
    "illegal|misaligned.?address|launch.?fail|assert": (
        "Some kernel of this process faulted, perhaps well before this call, and the GPU is lost until it restarts. "
        "CUDA_LAUNCH_BLOCKING=1 shows which."
    ),
    "captur": (
        "To capture a call in a CUDA graph, make it once beforehand, keep its arrays on the GPU, "
        "and let the first be of the library that captures."
    ),
}


@functools.cache
def cupy() -> Any:
    try:
        return forks.imported("cupy")
    except ImportError as error:
        reason = str(error).strip().partition("\n")[0]
        raise BackendError(f"the cuda back end needs CuPy ({reason}). Install it: {INSTALL}") from None


@functools.cache
def library() -> ctypes.CDLL:
    """For the few calls that CuPy does not have."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def failure(doing: str, error: Exception) -> BackendError:
    reason = str(error).strip().partition("\n")[0].rstrip(".")  # PyTorch goes on with advice on other faults
    remedies = (remedy for names, remedy in _REMEDIES.items() if re.search(names, reason, re.IGNORECASE))
    return BackendError(f"cannot {doing}: {reason}. {next(remedies, '`tc doctor` checks the installation.')}")


@contextlib.contextmanager
def attempt(doing: str) -> Iterator[None]:
    """Around calls to CuPy or PyTorch, whose errors have no base class of their own."""
    try:
        yield
    except (Error, Warning):
        raise
    except Exception as error:
        raise failure(doing, error) from error


@functools.lru_cache(maxsize=64)
def stream(handle: int) -> Any:
    """A CuPy stream that owns nothing and knows no device, so it stays right when a handle is used again."""
    return cupy().cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


def capturing(handle: int) -> bool:
    """Whether the stream is recording a CUDA graph, which the legacy one never does."""
    return handle > _LEGACY_STREAM and stream(handle).is_capturing()


def is_set(address: int, queue: Any) -> bool:
    """Whether a byte on the GPU is not 0, once the stream has done all that it has queued."""
    byte = ctypes.c_ubyte()
    with attempt("see whether a loop has ended"):
        cupy().cuda.runtime.memcpyAsync(ctypes.addressof(byte), address, 1, _DEVICE_TO_HOST, queue.ptr)
        queue.synchronize()
    return bool(byte.value)


def mark(handle: int) -> Any:
    """An event that follows what the stream has queued. Its device must be current."""
    return stream(handle).record(cupy().cuda.Event(disable_timing=True))


def follow(follower: int, leader: int) -> None:
    """Makes one stream wait for what another has queued, and the host for neither. Their device must be current."""
    if (follower or _LEGACY_STREAM) != (leader or _LEGACY_STREAM):
        stream(follower).wait_event(mark(leader))
