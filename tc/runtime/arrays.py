"""An array reduced to what a kernel needs to know of it, and whether two of them share memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tc.ir.dtypes import DType
from tc.ir.program import Layout, dense_strides
from tc.runtime.places import Place

_MOST_WORK = 1_000_000  # exact overlap is NP-complete; past this many steps, we assume it


@dataclass(frozen=True)
class Array:
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    misalignment: int
    place: Place
    plain: bool = True  # its bytes are its values: not swapped, not lazily negated or conjugated
    needs_gradient: bool = False

    @classmethod
    def dense(cls, dtype: DType, shape: tuple[int, ...], place: Place) -> Array:
        return cls(dtype, shape, tuple(stride * dtype.bytes for stride in dense_strides(shape)), 0, place)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bytes

    @property
    def addressable(self) -> bool:
        """Whether a kernel can use it where it lies."""
        steps = [stride for stride, length in zip(self.strides, self.shape) if length > 1]
        return self.plain and not any(n % self.dtype.bytes for n in (self.misalignment, *steps))

    @property
    def layout(self) -> Layout | None:
        """`None` if it is dense and aligned, or is copied to be so. The stride of an axis of length 1 means nothing."""
        if not self.addressable or 0 in self.shape:
            return None
        dense = dense_strides(self.shape)
        axes = zip(self.shape, self.strides, dense)
        strides = tuple(stride // self.dtype.bytes if length > 1 else usual for length, stride, usual in axes)
        return None if strides == dense and not self.misalignment else Layout(strides, self.misalignment)

    @property
    def reach(self) -> tuple[int, int]:
        """The bytes that it spans, counted from its first element."""
        ends = [stride * (length - 1) for stride, length in zip(self.strides, self.shape)]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + self.dtype.bytes

    def _outline(self, address: int) -> np.ndarray[Any, Any]:
        """A NumPy array that lies where this does, on whatever device, and is never read."""
        interface = {"data": (address, True), "shape": self.shape, "strides": self.strides}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "typestr": f"|V{self.dtype.bytes}"}))

    def overlaps_itself(self) -> bool:
        """If two elements coincide, so do two that differ first along some axis, at 0 and beyond it."""
        if 0 in self.shape:
            return False
        rest = self._outline(1 << 62)
        for _ in self.shape:
            if _share(rest[:1], rest[1:]):
                return True
            rest = rest[0, ...]
        return False


def _share(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlap_test(a: Array, b: Array) -> Callable[[int, int], bool]:
    """Whether such arrays, at two addresses, have a byte in common. Quick when they are apart."""
    if 0 in a.shape or 0 in b.shape:
        return lambda first, second: False
    least, most = b.reach[0] - a.reach[1], b.reach[1] - a.reach[0]
    return lambda first, second: least < first - second < most and _share(a._outline(first), b._outline(second))
