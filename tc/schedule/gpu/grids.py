"""Cuts a grid that is too large for one launch into slices. Blocks are independent, so this suits every mapping."""

from __future__ import annotations

from dataclasses import replace

from tc.ir import build
from tc.ir.expr import axis
from tc.ir.program import Range
from tc.loops import HostLoop, If, Let, Nest
from tc.schedule.rounding import ceiling

MOST_BLOCKS = 2**31 - 1


def launchable(step: Nest | HostLoop) -> Nest | HostLoop:
    if isinstance(step, HostLoop) or step.block.extent <= MOST_BLOCKS:
        return step
    count = step.block.extent
    part = axis("slice", ceiling(count, MOST_BLOCKS))
    block = axis("block", ceiling(count, part.extent))
    position = build.add(build.mul(part, block.extent), block)
    body = If(build.lt(position, count), (Let(step.block, position), *step.body))
    sliced = replace(step, block=block, body=(body,), mapping=f"{step.mapping}; launched in {part.extent} slices")
    return HostLoop(Range.of(part), (sliced,))
