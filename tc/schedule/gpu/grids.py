"""Cuts a grid that is too large for one launch into slices. Blocks are independent, so this suits every mapping."""

from __future__ import annotations

from dataclasses import replace

from tc.ir import build
from tc.ir.expr import axis
from tc.ir.program import Range
from tc.loops import HostLoop, If, Instance, Let
from tc.schedule.rounding import ceiling

MOST_BLOCKS = 2**31 - 1


def launchable(step: Instance | HostLoop) -> Instance | HostLoop:
    if isinstance(step, HostLoop) or step.nest.block.extent <= MOST_BLOCKS:
        return step
    nest = step.nest
    count = nest.block.extent
    part = axis("slice", ceiling(count, MOST_BLOCKS))
    block = axis("block", ceiling(count, part.extent))
    position = build.add(build.mul(part, block.extent), block)
    body = If(build.lt(position, count), (Let(nest.block, position), *nest.body))
    sliced = replace(nest, block=block, body=(body,), mapping=f"{nest.mapping}; launched in {part.extent} slices")
    return HostLoop(Range.of(part), (replace(step, nest=sliced),))
