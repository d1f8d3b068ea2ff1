"""The end of a warm call: allocate what a plan needs, execute it, and read its verdict."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tc.diagnostics import ArgumentError, BackendError, BoundsError
from tc.ir.dtypes import F32, F64, I64, U8, DType
from tc.plan import SCRATCH, STATUS, Buffer, Plan, Scalar
from tc.runtime import driver
from tc.runtime.executor import Executor
from tc.runtime.places import HOST, Allocator, Place
from tc.runtime.sizes import format_bytes, nbytes, require_room, too_large

# Takes the arguments followed by any outputs; the address or number that each holds; and `unchecked`. Gives results.
Runner = Callable[[Sequence[Any], list[Any], bool], list[Any]]

_OVERFLOWS = {F32: 2.0**128 - 2.0**103, F64: 2**1024 - 2**970}  # the least that rounds to infinity
_NO_MEMORY = re.compile("(out of|allocate|not enough) memory")  # in a RuntimeError; "illegal memory access" is not
_HOST_ALIGNMENT = 128  # of scratch; NumPy promises only 16, and vectors should not straddle cache lines


def result_buffers(plan: Plan) -> list[Buffer]:
    return [buffer for buffer in plan.buffers if buffer.role == "output" and buffer.name != STATUS]


def _allocator(plan: Plan, buffer: Buffer, place: Place) -> Allocator:
    size = nbytes(buffer)
    what = f"the result {buffer.name}, of shape {buffer.shape}"
    if buffer.name == SCRATCH:
        name, largest = max(plan.temporaries, key=lambda temporary: temporary[1], default=("", 0))
        what = f"scratch, in which the largest temporary is {name}, of {format_bytes(largest)}"
    require_room(what, size, place)
    padded = buffer.name == SCRATCH and place.device is None
    if padded:
        allocate = HOST.allocator((size + _HOST_ALIGNMENT,), U8, buffer.zeroed)
    else:  # PyTorch has few kernels for uint64, and the status is never negative
        allocate = place.allocator(buffer.shape, I64 if buffer.name == STATUS else DType(buffer.dtype), buffer.zeroed)

    def guarded() -> tuple[Any, int]:
        try:
            array, address = allocate()
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
                raise too_large(what, size, place) from error
            raise driver.failure(f"allocate {what}, on {place}", error) from error
        return array, address + -address % _HOST_ALIGNMENT if padded else address

    return guarded


def converter(name: str, dtype: DType) -> Callable[[Any], Any]:
    """Makes a Python number fit to be passed as a scalar of this type."""
    if dtype.is_complex:
        part = converter(name, dtype.real)
        return lambda value: complex(part(value.real), part(value.imag))
    least, most = dtype.limits
    overflow = _OVERFLOWS.get(dtype, math.inf)

    def to_float(value: float) -> float:
        if overflow <= abs(value) < math.inf:
            raise ArgumentError(f"{name} is too large for its type, {dtype}; pass inf if that is meant")
        return float(value)

    def to_integer(value: int) -> int:
        if not least <= value <= most:
            raise ArgumentError(f"{name} is {value}, but its type, {dtype}, holds only {least} to {most}")
        return value

    return to_float if dtype.is_float else to_integer


def _reader(scalar: Scalar, positions: Mapping[str, int]) -> tuple[int, Callable[[Any], Any]]:
    """Where its number is among the values, and its converter. A complex `z` has `z.real` and `z.imag`."""
    name, _, part = scalar.scalar.partition(".")
    convert = converter(name, DType(scalar.dtype))
    return positions[name], (lambda value: convert(getattr(value, part))) if part else convert


def launcher(
    plan: Plan, execute: Executor, place: Place, positions: Mapping[str, int], first_output: int | None = None
) -> Runner:
    """`positions` places each parameter among the values. With `first_output`, the results are among them too."""
    results = result_buffers(plan)
    given = [positions[buffer.name] for buffer in plan.buffers if buffer.role in ("input", "inout")]
    if first_output is not None:
        given += range(first_output, first_output + len(results))
    allocators = [_allocator(plan, buffer, place) for buffer in plan.buffers[len(given) :]]
    kept = len(results) if first_output is None else 0
    scalars = [_reader(s, positions) for s in plan.scalars if s.scalar not in plan.values]
    sizes = list(plan.values.values())
    names = [buffer.name for buffer in plan.buffers[len(given) :]]
    status = names.index(STATUS) if STATUS in names else None
    on_gpu, has_temporaries = place.device is not None, len(allocators) > kept

    def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        waits = status is not None and not unchecked
        if waits and place.capturing():
            raise BackendError("a call that waits for its bounds checks cannot be captured; pass unchecked=True")
        addresses, arrays = [], []
        for n in given:  # in Python 3.11, a comprehension costs a call
            addresses.append(words[n])
        for allocate in allocators:
            array, address = allocate()
            arrays.append(array)
            addresses.append(address)
        numbers = [convert(words[n]) for n, convert in scalars] + sizes if scalars else sizes
        execute(addresses, numbers, place.stream() if on_gpu else 0)
        if not has_temporaries:
            return arrays
        if waits and (verdict := arrays[status].item()):  # type: ignore[index]
            raise BoundsError(plan.failure(verdict))
        return arrays[:kept]

    return run
