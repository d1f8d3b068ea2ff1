"""Builds the runner for one signature, out of only the steps that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tc.api import backends, interpreter, writes
from tc.api.backends import Backend
from tc.api.binding import Binding, is_written
from tc.api.values import READERS, number
from tc.diagnostics import ArgumentError
from tc.ir.arguments import ArrayArgument
from tc.ir.dtypes import DType
from tc.pipeline.plans import Checked, Planned
from tc.runtime import cuda, devices
from tc.runtime.launch import Runner, launcher, result_buffers
from tc.runtime.places import HOST, CupyPlace, Place


def result_types(found: Checked | Planned) -> list[ArrayArgument]:
    if isinstance(found, Checked):
        return [ArrayArgument(tensor.dtype, tensor.shape) for _, tensor in found.program.results]
    return [ArrayArgument(DType(buffer.dtype), buffer.shape) for buffer in result_buffers(found.plan)]


def unusable(binding: Binding, backend: Backend) -> list[int]:
    """The positions of the arguments that this back end cannot use where they are."""

    def suits(place: Place) -> bool:
        return place == HOST if backend.name == "reference" else (place.device is not None) == (backend.name == "cuda")

    arguments = [(n, array) for n, array in binding.arrays.items() if n < len(binding.unit.parameters)]
    return [n for n, a in arguments if not (a.addressable and suits(a.place)) or (backend.only_dense and a.layout)]


def build(found: Checked | Planned, binding: Binding, backend: Backend) -> Runner:
    writes.require_outputs(binding, results := result_types(found))
    for name, dtype in zip(binding.unit.results, (result.dtype for result in results)):
        if binding.home.stored_as(dtype) is not dtype:
            remedy = "Cast it in the def, or pass NumPy or PyTorch arrays"
            raise ArgumentError(f"{binding.unit.name}: the result {name} is {dtype}, which CuPy cannot hold. {remedy}")
    read = [binding.positions[name] for name in found.read]
    binding = replace(binding, arrays={n: array for n, array in binding.arrays.items() if n not in read})
    count, stage = len(binding.unit.parameters), _stage(binding.home, backend)
    moved = unusable(binding, backend)
    if isinstance(found, Checked):
        run = interpreter.runner(found.program, binding.positions)
    else:
        with stage.current("load the kernels"):  # CuPy alone would switch back to GPU 0, and so give it a context
            execute = backends.executor(backend, found.plan, stage.device)
        run = launcher(found.plan, execute, stage, binding.positions)
    in_place = not moved and stage == binding.home
    if not in_place:
        run = _staged(run, binding, stage, moved, [result.dtype for result in results])
    if any(n >= count for n in binding.arrays):
        run = writes.copied_out(run, binding)
        if in_place and isinstance(found, Planned):
            direct = launcher(found.plan, execute, stage, binding.positions, first_output=count)
            run = writes.written_directly(direct, run, binding)
    if stage.device is not None:
        run = devices.on_device(run, stage, {array.place for array in binding.arrays.values()})
    return writes.protected(_reading(run, read) if read else run, binding)


def _reading(inner: Runner, read: Sequence[int]) -> Runner:
    """Passes on the values of some arrays of rank 0, in the place of their addresses."""

    def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        return inner(values, [number(values[n]) if n in read else word for n, word in enumerate(words)], unchecked)

    return run


def _stage(home: Place, backend: Backend) -> Place:
    """Where the work is done."""
    if backend.name == "cuda":
        return home if home.device is not None else CupyPlace(cuda.current_device())
    return home if home.device is None and backend.name != "reference" else HOST


def _staged(inner: Runner, binding: Binding, stage: Place, moved: Sequence[int], types: Sequence[DType]) -> Runner:
    """Runs on dense copies of some arguments, and brings the results home."""
    unit, arrays, home = binding.unit, binding.arrays, binding.home

    def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        copies, addresses = list(values), list(words)
        for n in moved:
            place = arrays[n].place
            travels_as_it_is = place.device != stage.device and arrays[n].addressable and not arrays[n].layout
            copies[n] = stage.fetch(values[n] if travels_as_it_is else place.plain_copy(values[n]), place)
            addresses[n] = READERS[type(copies[n])](copies[n])[1]
        results = inner(copies, addresses, unchecked)
        for n in moved:
            if is_written(unit, n):
                arrays[n].place.assign(values[n], arrays[n].place.fetch(copies[n], stage, arrays[n].dtype))
        return [home.fetch(result, stage, dtype) for result, dtype in zip(results, types)]

    return run
