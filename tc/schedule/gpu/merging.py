"""Puts small kernels that do not depend on each other into one launch, each on its own range of blocks."""

from __future__ import annotations

from dataclasses import replace

from tc.ir import build
from tc.ir.expr import axis
from tc.loops import Declare, If, Instance, Let, Nest, instructions

_MOST_BLOCKS = 2048  # beside a larger kernel, a launch costs nothing
_MOST_INSTRUCTIONS = 4000
_MOST_SHARED_BYTES = 48 * 1024


def can_merge(first: Instance, second: Instance) -> bool:
    """All but the numbers of threads, which a mapping may be asked to change."""
    a, b, later = first.nest, second.nest, second.arrays
    if a.block.extent + b.block.extent > _MOST_BLOCKS or a.needs_arch_features or b.needs_arch_features:
        return False
    if a.waves or b.waves:
        return False
    if any(written or later[array] for array, written in first.arrays.items() if array in later):
        return False
    body = list(instructions((*a.body, *b.body)))
    shared = [i.array for i in body if isinstance(i, Declare) and i.array.space == "shared"]
    return len(body) <= _MOST_INSTRUCTIONS and sum(s.size * s.dtype.bytes for s in shared) <= _MOST_SHARED_BYTES


def merge(a: Nest, b: Nest) -> Nest:
    """The two must have no local variable or array in common."""
    block = axis("block", a.block.extent + b.block.extent)
    first = (Let(a.block, block), *a.body)
    second = (Let(b.block, build.sub(block, a.block.extent)), Let(b.thread, a.thread), *b.body)
    return replace(
        b,
        block=block,
        thread=a.thread,
        body=(If(build.lt(block, a.block.extent), first, second),),
        mapping=f"{a.mapping}; beside it, {b.mapping}",
        tree="\n".join(filter(None, (a.tree, b.tree))),
        resident_blocks=min(filter(None, (a.resident_blocks, b.resident_blocks)), default=None),
    )
