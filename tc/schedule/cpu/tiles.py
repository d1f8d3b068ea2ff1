"""Cuts axes into boxes, and loops over them. Nothing here depends on the number of threads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tc.analysis.costs import point_work
from tc.ir import build
from tc.ir.expr import Expr, Load, Var, axis
from tc.ir.kernel import Kernel
from tc.ir.program import Range, Update, domain
from tc.schedule.emitter import Emitter
from tc.schedule.rounding import ceiling, rounded_up
from tc.schedule.spans import Span, live_part

TASK_WORK = 1 << 17  # operations on single elements, some microseconds' worth: less does not pay for a second thread
_MOST_TASKS = 4096


@dataclass(frozen=True)
class Tiling:
    """The size of a box along each axis, the slowest first."""

    sizes: Mapping[Var, int]

    @classmethod
    def of(cls, axes: Sequence[Var], capacity: int, multiple: int = 1) -> Tiling:
        """Boxes of about `capacity` points, with the last axes whole. The very last is cut at a `multiple`."""
        sizes = {}
        for index in reversed(axes):
            sizes[index] = even_share(index.extent, max(1, capacity), multiple)
            capacity, multiple = capacity // index.extent, 1
        return cls({index: sizes[index] for index in axes})

    def __or__(self, other: Tiling) -> Tiling:
        return Tiling({**self.sizes, **other.sizes})

    def __str__(self) -> str:
        return " x ".join(f"{size} {index.name}" for index, size in self.sizes.items()) or "1 point"

    @property
    def counts(self) -> list[int]:
        return [ceiling(index.extent, size) for index, size in self.sizes.items()]

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    def task(self) -> Var:
        return axis("task", self.count)

    def box(self, emitter: Emitter, position: Expr) -> list[Span]:
        spans = []
        for (index, size), tile in zip(self.sizes.items(), build.unflatten(position, self.counts)):
            start = build.mul(emitter.let(tile, f"{index.name}_tile"), size)
            count = emitter.let(build.op("min", build.sub(index.extent, start), size), f"{index.name}_count")
            spans.append(Span(index, start, count))
        return spans


def even_share(extent: int, most: int, multiple: int = 1) -> int:
    """The size that cuts `extent` into the fewest parts of about `most`, as equal as they can be."""
    return min(extent, rounded_up(ceiling(extent, ceiling(extent, rounded_up(most, multiple))), multiple))


def largest_first(accesses: Iterable[Load]) -> list[Load]:
    return sorted(accesses, key=lambda access: -access.tensor.size)


def inner_ranges(kernel: Kernel) -> list[Range]:
    return [r for s in kernel.statements for r in domain(s) if r.index not in kernel.outer]


def colliding_axes(kernel: Kernel) -> list[Var]:
    """The outer axes along which two points may combine into one element. One task runs all of each, in order."""
    scatters = [s for s in kernel.statements if isinstance(s, Update) and s.op]
    apart = [{next(iter(t)) for s in u.subscripts if len(t := build.linear(s).terms) == 1} for u in scatters]
    return [index for index in kernel.outer if any(index not in own for own in apart)]


def live_box(emitter: Emitter, kernel: Kernel, tiling: Tiling, task: Var) -> list[Span]:
    """A task's box, without the ends at which the kernel has nothing to do."""
    box, needed = tiling.box(emitter, task), kernel.needed
    return [live_part(emitter, span, needed, box) for span in box]


def task_points(points: int, work: int) -> int:
    """How many of the points, each `work` operations, make one task."""
    return max(ceiling(TASK_WORK, work), ceiling(points, _MOST_TASKS))


def task_tiling(kernel: Kernel, axes: Sequence[Var], least: int = 1, multiple: int = 1) -> Tiling:
    """Boxes of the outer `axes` that are enough work for a task, and have `least` points that do not collide."""
    whole = Tiling({index: index.extent for index in colliding_axes(kernel)})
    capacity = max(least, task_points(kernel.points, point_work(kernel)) // whole.size)
    return whole | Tiling.of([index for index in axes if index not in whole.sizes], capacity, multiple)
