"""The simulator's global memory: a private copy of each buffer, with the state of every byte."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tc.ir.dtypes import DType
from tc.ir.program import dense_strides
from tc.plan import Buffer
from tc.runtime.simulator_abi import READABLE, WRITABLE, Region

_MARGIN = 1 << 20  # never touched; keeps an access that overruns one buffer out of the next
_POISON = 0xFF  # NaN in every float type


class Mirror:
    """The caller's array changes only at `publish`, so a fault leaves it as it was."""

    def __init__(self, buffer: Buffer, address: int) -> None:
        self.buffer = buffer
        self._item = DType(buffer.dtype).bytes
        self._word = np.dtype(f"u{self._item}" if self._item <= 8 else "u8,u8")
        self._strides = [stride * self._item for stride in buffer.strides or dense_strides(buffer.shape)]
        self._shape = [extent if step else min(extent, 1) for extent, step in zip(buffer.shape, self._strides)]
        reaches = [(extent - 1) * step for extent, step in zip(self._shape, self._strides)]
        empty = 0 in buffer.shape
        self._origin = 0 if empty else -sum(reach for reach in reaches if reach < 0)
        size = 0 if empty else sum(map(abs, reaches)) + self._item

        self._room = np.empty(size + 2 * _MARGIN, np.uint8)
        start = _MARGIN + (address - self._origin - self._room.ctypes.data) % 16  # as misaligned as the caller's
        self.address = self._room.ctypes.data + start + self._origin
        self._states = np.zeros(size, np.uint8)
        self._visits = None if buffer.role == "input" else np.zeros(size // 4 + 1, np.uint64)
        self.region = Region(
            data=self.address - self._origin,
            bytes=size,
            states=self._states.ctypes.data,
            visits=None if self._visits is None else self._visits.ctypes.data,
            origin=self._origin,
            name=buffer.name.encode(),
        )
        self.values = self._elements(self._room[start : start + size])
        self._original = self._elements((ctypes.c_char * size).from_address(address - self._origin))

        given = buffer.role in ("input", "inout")
        self.values[...] = self._original if given else 0 if buffer.zeroed else self._repeated(_POISON)
        state = (READABLE if given or buffer.zeroed else 0) | (0 if buffer.role == "input" else WRITABLE)
        self._elements(self._states)[...] = self._repeated(state)

    def first_unwritten(self) -> tuple[int, ...] | None:
        unwritten = self._elements(self._states) != self._repeated(READABLE | WRITABLE)
        if not unwritten.any():
            return None
        return tuple(map(int, np.unravel_index(unwritten.argmax(), self._shape)))

    def publish(self) -> None:
        self._original[...] = self.values

    def _elements(self, memory: Any) -> NDArray[Any]:
        """Laid out as the buffer is, as unsigned integers, or pairs of them."""
        if 0 in self._shape:
            return np.empty(self._shape, self._word)
        return np.ndarray(self._shape, self._word, memory, self._origin, self._strides)

    def _repeated(self, byte: int) -> Any:
        return np.frombuffer(bytes([byte]) * self._item, self._word)[0]
