"""The kernels that are loaded on GPUs.

`cupy.RawModule` keeps every module for ever, and a bare `Module` is unloaded whenever it is collected: perhaps with its
launches still queued, or in the middle of a capture. So they are held here, and let go only where that is safe.
"""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from tc.runtime import driver, places

MOST_IDLE = 64  # on each device. Unloading waits for the device, so it is done in batches
_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


@dataclass(frozen=True)
class _Kernel:
    function: Any  # which holds its module
    users: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)


_loaded: dict[int, dict[bytes, _Kernel]] = {}  # by device and cubin
_lock = threading.Lock()


def kernel(device: int, cubin: bytes, name: str, shared_bytes: int, user: object) -> Any:
    """The one function of a cubin, which stays loaded while `user` lives. The device's context must be current."""
    cuda = driver.cupy().cuda
    with _lock:
        kernels = _loaded.setdefault(device, {})
        if cubin not in kernels:
            _unload_idle(device, kernels)
            module = cuda.Module()
            module.load(cubin)
            kernels[cubin] = _Kernel(module.get_function(name))
        found = kernels[cubin]
        found.users.add(user)
        # Never lowered, since another user may need more.
        if shared_bytes > cuda.driver.funcGetAttribute(_DYNAMIC_SHARED_BYTES, found.function.ptr):
            cuda.driver.funcSetAttribute(found.function.ptr, _DYNAMIC_SHARED_BYTES, shared_bytes)
        return found.function


def _unload_idle(device: int, kernels: dict[bytes, _Kernel]) -> None:
    idle = [cubin for cubin, loaded in kernels.items() if not loaded.users]
    if len(idle) >= MOST_IDLE and not places.capturing_on(device):
        driver.cupy().cuda.Device(device).synchronize()
        for cubin in idle:
            del kernels[cubin]
