"""The arrays that a call writes to: `inout` arguments and `outputs=`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tc.api.binding import Binding, is_written, label
from tc.diagnostics import ArgumentError
from tc.ir.arguments import ArrayArgument
from tc.runtime.arrays import overlap_test
from tc.runtime.launch import Runner


def protected(run: Runner, binding: Binding) -> Runner:
    """Refuses, before anything is written, an array that is read-only or whose final contents would be ambiguous."""
    unit, arrays, count = binding.unit, binding.arrays, len(binding.unit.parameters)
    written = [(n, arrays[n].place.claim) for n in arrays if is_written(unit, n)]
    if not written:
        return run
    for n, _ in written:
        if arrays[n].overlaps_itself():
            reason = "some of its elements share memory, as in a broadcast view"
            raise ArgumentError(f"{unit.name}: {label(unit, n)} is written to, but {reason}; pass a copy")
    # An output may overlap an input.
    pairs = [(a, b) for a, _ in written for b in arrays if (b > a if is_written(unit, b) else a < count)]
    tests = [(a, b, overlap_test(arrays[a], arrays[b])) for a, b in pairs]

    def checked(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        for a, b, overlap in tests:
            if overlap(words[a], words[b]):
                both = f"{label(unit, a)} is written to, so it may not overlap {label(unit, b)}"
                raise ArgumentError(f"{unit.name}: {both}; pass a copy of one")
        for n, claim in written:
            if not claim(values[n]):
                raise ArgumentError(f"{unit.name}: {label(unit, n)} is written to, but is read-only; pass a copy")
        return run(values, words, unchecked)

    return checked


def require_outputs(binding: Binding, results: Sequence[ArrayArgument]) -> None:
    for n, result in enumerate(results, len(binding.unit.parameters)):
        given = binding.arrays.get(n)
        if given is not None and (given.dtype, given.shape) != (result.dtype, result.shape):
            raise ArgumentError(
                f"{binding.unit.name}: {label(binding.unit, n)} must have type {result.dtype.value} and shape "
                f"{result.shape}, not {given.dtype.value} and {given.shape}"
            )


def copied_out(fresh: Runner, binding: Binding) -> Runner:
    """Computes new results, and copies them to the outputs."""
    count, home = len(binding.unit.parameters), binding.home
    outputs = [(n, array) for n, array in binding.arrays.items() if n >= count]

    def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        results = fresh(values, words, unchecked)
        for (n, array), result in zip(outputs, results):
            array.place.assign(values[n], array.place.fetch(result, home))
        return list(values[count:])

    return run


def written_directly(direct: Runner, copying: Runner, binding: Binding) -> Runner:
    """Lets the kernels write to the outputs where they are dense, and no input is in the way."""
    count, arrays = len(binding.unit.parameters), binding.arrays
    outputs = [n for n in arrays if n >= count]
    if any(arrays[n].layout or not arrays[n].addressable or arrays[n].place != binding.home for n in outputs):
        return copying
    tests = [(a, b, overlap_test(arrays[a], arrays[b])) for a in outputs for b in arrays if b < count]

    def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        for a, b, overlap in tests:
            if overlap(words[a], words[b]):
                return copying(values, words, unchecked)
        direct(values, words, unchecked)
        return list(values[count:])

    return run
