"""Cuts long reductions into parts, for kernels that have too few outer points to make several tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.ir import build, walk
from tc.ir.expr import Tensor, Var, axis, extents
from tc.ir.kernel import Kernel
from tc.ir.program import Range, Reduce, identity
from tc.loops import Nest
from tc.schedule.context import Mapping
from tc.schedule.cpu.tiles import largest_first
from tc.schedule.memory import Memory
from tc.schedule.rounding import ceiling


@dataclass(frozen=True)
class Split:
    parts: Mapping
    merging: Mapping

    def lower(self) -> list[Nest]:
        return [*self.parts.lower(), *self.merging.lower()]


def can_split(kernel: Kernel) -> bool:
    if kernel.has_loop or not kernel.reductions or any(map(kernel.inner, kernel.statements)):
        return False
    reductions = kernel.substituted()[0]
    plain = all(r.ranges and all(k.constant for k in r.ranges) and not r.gives_position for r in reductions)
    return plain and {r.target for r in reductions}.isdisjoint(walk.tensors(*(r.value for r in reductions)))


def split(kernel: Kernel, memory: Memory, most: int, guarded: bool) -> tuple[Kernel, Kernel] | None:
    """A kernel with the part as one more outer axis, and one that merges the parts and does all the rest.

    A last part that is shorter gets a range of its own, or if `guarded` the same range with a guard.
    """
    reductions = kernel.substituted()[0]
    cuts = [_cut_range(reduction, memory, most) for reduction in reductions]
    length = cuts[0].index.extent
    even = [n for n in range(most, most // 2, -1) if length % n == 0]
    count = even[0] if even else ceiling(length, ceiling(length, most))
    if count < 2:
        return None
    part = axis("part", count)
    partial = {r.target: _partial(r, cut, kernel.outer, part, guarded) for r, cut in zip(reductions, cuts)}

    def merging(original: Reduce) -> Reduce:
        value = build.load(partial[original.target].target, (part, *kernel.outer))
        return replace(original, ranges=(Range.of(part),), value=value)

    first = Kernel((part, *kernel.outer), tuple(partial.values()), frozenset(r.target for r in partial.values()))
    return first, replace(kernel, phases=tuple(merging(s) if isinstance(s, Reduce) else s for s in kernel.statements))


def _cut_range(reduction: Reduce, memory: Memory, parts: int) -> Range:
    """The slowest in memory of those that are long enough, or else the longest."""
    loads = largest_first(walk.loads(reduction.value))

    def merit(r: Range) -> tuple[int, list[int]]:
        length = r.index.extent
        strides = [abs(memory.stride(x, r.index) or 0) for x in loads]
        return min(length, 4 * parts) if length % parts else 4 * parts, strides

    return max(reduction.ranges, key=merit)


def _partial(reduction: Reduce, cut: Range, outer: Sequence[Var], part: Var, guarded: bool) -> Reduce:
    length = cut.index.extent
    size = ceiling(length, part.extent)
    first = build.mul(part, size)
    own = Range.of(axis(cut.index.name, size))
    if length % part.extent and not guarded:
        own = Range.between(cut.index.name, build.const(0), build.op("min", build.sub(length, first), size))
    position = build.add(first, build.subscript(own.index))
    value = walk.substitute(reduction.value, {cut.index: position})
    if guarded:
        value = build.select(build.lt(position, length), value, identity(reduction.op, value.dtype))
    axes = (part, *outer)
    target = Tensor(f"{reduction.target.name}_parts", reduction.target.dtype, extents(axes))
    ranges = tuple(own if r is cut else r for r in reduction.ranges)
    return replace(reduction, target=target, axes=axes, ranges=ranges, value=value)
