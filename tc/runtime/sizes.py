"""How much memory a call needs, and what it is told when that is too much."""

from __future__ import annotations

import math
import os

from tc.diagnostics import BackendError
from tc.ir.dtypes import DType
from tc.plan import Buffer, Plan
from tc.runtime.places import Place


def nbytes(buffer: Buffer) -> int:
    return math.prod(buffer.shape) * DType(buffer.dtype).bytes


def scratch_bytes(plan: Plan) -> int:
    return sum(nbytes(buffer) for buffer in plan.buffers if buffer.role == "scratch")


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 6)
    return f"{count / 1024**power:.1f} {'KMGTPE'[power - 1]}iB ({count:,} bytes)" if power else f"{count} bytes"


def too_large(what: str, size: int, place: Place) -> BackendError:
    return BackendError(
        f"cannot allocate {format_bytes(size)} on {place} for {what}. "
        "Call it on smaller parts of the data, or check that its ranges are the ones you meant."
    )


def require_room(what: str, size: int, place: Place) -> None:
    """The host would promise more memory than it has, and kill the process when that was used."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 1 << 62
    if size > (memory if place.device is None else 1 << 62):
        raise too_large(what, size, place)
