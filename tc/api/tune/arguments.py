"""Copies of a call's arguments that travel to another process, and lie there as the originals do."""

from __future__ import annotations

import importlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tc.api.binding import Binding
from tc.api.values import number, number_type
from tc.runtime.arrays import Array
from tc.runtime.places import HOST, CupyPlace, Place

_ALIGNMENT = 64


@dataclass(frozen=True)
class Packed:
    content: np.ndarray[Any, Any]
    array: Array  # how it should lie

    def unpack(self, place: Place) -> Any:
        array, dtype = self.array, self.content.dtype
        if array.layout is None:
            return place.from_numpy(self.content.copy())
        low, high = array.reach
        raw = np.zeros(high - low + 2 * _ALIGNMENT, np.uint8)

        def start(address: int) -> int:
            return -low + (array.misalignment - address + low) % _ALIGNMENT

        if place.device is None:
            view = np.ndarray(array.shape, dtype, raw, start(raw.ctypes.data), array.strides)
            view[...] = self.content
            return view
        np.ndarray(array.shape, dtype, raw, start(0), array.strides)[...] = self.content  # allocations are aligned
        memory = place.from_numpy(raw).data + start(0)
        return importlib.import_module("cupy").ndarray(array.shape, dtype, memory, array.strides)


def pack(binding: Binding, values: Sequence[Any], copied: Container[int]) -> list[Any]:
    """The arrays at the positions `copied` are dense by the time a kernel sees them."""

    def packed(n: int, array: Array) -> Packed:
        content = HOST.plain_copy(array.place.to_numpy(array.place.plain_copy(values[n])))
        lying = Array.dense(array.dtype, array.shape, HOST) if n in copied else replace(array, place=HOST)
        return Packed(content, lying)

    plain = [number(value) if number_type(type(value)) else value for value in values]
    return [packed(n, binding.arrays[n]) if n in binding.arrays else value for n, value in enumerate(plain)]


def place_of(device: int | None) -> Place:
    return HOST if device is None else CupyPlace(device)
