"""Spreads a crowded scatter over several copies of its target, which are then summed.

Without that, a float sum into one element would drift as a single running total does, and on a GPU every thread would
queue for the same few addresses. A GPU's blocks keep their own copies of a small target, so that is left to them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tc.analysis.scatters import CROWD, crowd, is_histogram
from tc.ir import build
from tc.ir.expr import Tensor, axis, numbered_axes
from tc.ir.program import Loop, Map, Node, Program, Range, Reduce, Step, Update, identity, steps


def spread_scatters(program: Program, on_gpu: bool) -> Program:
    return replace(program, body=tuple(_region(program.body, on_gpu)))


def _region(body: Iterable[Node], has_copies: bool = False) -> Iterator[Step]:
    for step in steps(body):
        if isinstance(step, Loop):
            yield replace(step, body=tuple(_region(step.body)))
        elif isinstance(step, Update) and not (has_copies and is_histogram(step)):
            yield from _spread(step)
        else:
            yield step


def _spread(update: Update) -> list[Step]:
    target, origin = update.target, update.origin
    free = [a for a in update.axes if a not in update.subscripts]
    if update.op != "add" or crowd(update) < CROWD or not free:
        return [update]
    index = max(free, key=lambda a: a.extent)
    copy = axis("copy", min(index.extent, 1 << math.isqrt(crowd(update)).bit_length()))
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
