"""Spreads a crowded scatter over several copies of its target, which are then summed.

Without that, a float sum into one element would drift as a single running total does, and on a GPU every thread would
queue for the same few addresses.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tc.ir import build
from tc.ir.expr import Tensor, axis, numbered_axes
from tc.ir.program import Loop, Map, Node, Program, Range, Reduce, Step, Update, identity, steps, volume

_CROWD = 4096  # terms for each element of the target


def spread_scatters(program: Program) -> Program:
    return replace(program, body=tuple(_region(program.body)))


def _region(body: Iterable[Node]) -> Iterator[Step]:
    for step in steps(body):
        if isinstance(step, Loop):
            yield replace(step, body=tuple(_region(step.body)))
        elif isinstance(step, Update):
            yield from _spread(step)
        else:
            yield step


def _spread(update: Update) -> list[Step]:
    target, origin = update.target, update.origin
    crowd = volume(map(Range.of, update.axes)) // target.size if target.size else 0
    free = [a for a in update.axes if a not in update.subscripts]
    if update.op != "add" or crowd < _CROWD or not free:
        return [update]
    index = max(free, key=lambda a: a.extent)
    copy = axis("copy", min(index.extent, 1 << math.isqrt(crowd).bit_length()))
    axes = numbered_axes(target.shape)
    empty, filled = (Tensor(f"{target.name}_copies", target.dtype, (copy.extent, *target.shape)) for _ in range(2))
    total = replace(target)
    subscripts = (build.mod(index, copy.extent), *update.subscripts)
    return [
        Map(empty, (copy, *axes), identity("add", target.dtype), origin),
        replace(update, target=filled, base=empty, subscripts=subscripts),
        Reduce(total, axes, "add", (Range.of(copy),), build.load(filled, (copy, *axes)), origin),
        Map(target, axes, build.add(build.load(update.base, axes), build.load(total, axes)), origin),
    ]
