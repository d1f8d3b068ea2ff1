"""Runs a checked program on the reference back end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tc import forks
from tc.api.binding import Binding
from tc.api.values import number
from tc.diagnostics import BackendError
from tc.ir.expr import Tensor, Var
from tc.ir.program import Call, Loop, Program, writes
from tc.pipeline.guards import guarded
from tc.runtime.launch import Runner, converter
from tc.runtime.places import HOST
from tc.runtime.sizes import format_bytes, require_room


def _inputs(program: Program, positions: Mapping[str, int], values: Sequence[Any]) -> dict[str, Any]:
    inputs = {parameter.name: values[positions[parameter.name]] for parameter in program.parameters}
    scalars = [parameter for parameter in program.parameters if isinstance(parameter, Var)]
    return inputs | {
        scalar.name: converter(scalar.name, scalar.dtype)(number(inputs[scalar.name])) for scalar in scalars
    }


@contextlib.contextmanager
def _evaluating(program: Program) -> Iterator[None]:
    for name, tensor in program.results:
        require_room(f"the result {name}, of shape {tensor.shape}", tensor.nbytes, HOST)
    try:
        with guarded("the reference back end", program.name):
            yield
    except MemoryError:
        largest = max(_tensors(program), key=lambda tensor: tensor.nbytes)
        raise BackendError(
            f"{program.name} ran out of memory on the reference back end, which fuses nothing. The largest temporary "
            f"is {largest.name}, of {format_bytes(largest.nbytes)}. Use smaller arguments, or another back end."
        ) from None


def _tensors(program: Program) -> Iterator[Tensor]:
    """The tensors of a program, those of its loops and callees too."""
    yield from program.outputs
    pending, seen = list(program.body), {program}
    while pending:
        node = pending.pop()
        yield from writes(node)
        if isinstance(node, Loop):
            pending += node.body
        elif isinstance(node, Call) and node.callee not in seen:
            seen.add(node.callee)
            pending += node.callee.body


def runner(program: Program, positions: Mapping[str, int]) -> Runner:
    """A runner that evaluates the program on NumPy arrays."""
    with forks.postponed():
        from tc import reference

    def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        with _evaluating(program):
            return list(reference.evaluate(program, _inputs(program, positions, values)))

    return run


def trace(program: Program, binding: Binding, values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Works on copies, so that looking inside a call changes no `inout` argument."""
    with forks.postponed():
        from tc import reference

    copies = list(values)
    for n, array in binding.arrays.items():
        copies[n] = HOST.fetch(array.place.plain_copy(values[n]), array.place)
    inputs = _inputs(program, binding.positions, copies)

    def steps() -> Iterator[tuple[str, Any]]:
        with _evaluating(program):
            for path, array in reference.trace(program, inputs):
                yield path, binding.home.fetch(array, HOST)

    return steps()
