"""Cuts axes into boxes, and loops over them. Nothing here depends on the number of threads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Var, axis
from tc.ir.kernel import Kernel
from tc.ir.program import Range, Update, domain
from tc.schedule.cpu.costs import point_work, task_points
from tc.schedule.emitter import Emitter, Point
from tc.schedule.rounding import ceiling, rounded_up


@dataclass(frozen=True, eq=False)
class Stopped(Var):
    """An axis whose values from `end`, which is 1 at least, are not needed. A reduction must leave them out."""

    end: Expr = field(kw_only=True)


@dataclass(frozen=True)
class Span:
    """`index` runs over `count` values from `start`. Neither has a `Load`."""

    index: Var
    start: Expr
    count: Expr

    @classmethod
    def whole(cls, index: Var) -> Span:
        return cls(index, build.const(0), build.const(index.extent))

    @property
    def most(self) -> int:
        return self.count.bounds[1]

    @property
    def position(self) -> Expr:
        """Of the index in the span."""
        return build.sub(self.index, self.start)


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


def clipped(emitter: Emitter, span: Span) -> Span:
    """Without the values that are not needed, which may be all of them."""
    if not isinstance(span.index, Stopped):
        return span
    count = build.op("min", span.count, build.op("max", build.sub(span.index.end, span.start), 0))
    return Span(span.index, span.start, emitter.let(count, f"{span.index.name}_live"))


def span_of(emitter: Emitter, over: Range, point: Point) -> Span:
    """The range's bounds may mention only what `point` has."""
    lo, hi = (emitter.let(end, "bound") for end in emitter.values(walk.rewrite_all([over.lo, over.hi], given=point)))
    count = emitter.let(build.op("max", build.sub(hi, lo), 0), f"{over.index.name}_count")
    return clipped(emitter, Span(over.index, lo, count))


@contextmanager
def each_point(emitter: Emitter, spans: Sequence[Span], unrolled: int = 0) -> Iterator[Point]:
    """Serial loops over a box. The innermost are unrolled, as far as `unrolled` points."""
    point: Point = {}
    with ExitStack() as loops:
        for n, span in enumerate(spans):
            inside = math.prod(build.known(s.count) or math.inf for s in spans[n:])
            position = emitter.loop(span.index.name, 0, span.count, unroll=0 if inside <= unrolled else None)
            point[span.index] = build.add(span.start, loops.enter_context(position))
        yield point


@contextmanager
def each_block(emitter: Emitter, spans: Sequence[Span], capacity: int) -> Iterator[list[Span]]:
    """Serial loops over parts of a box, each of `capacity` points at most."""
    sizes: list[int] = []
    for span in reversed(spans):
        sizes.insert(0, max(1, min(span.most, capacity)))
        capacity //= max(1, span.most)
    block = []
    with ExitStack() as loops:
        for span, size in zip(spans, sizes):
            if size >= span.most:
                block.append(span)
                continue
            parts = build.div_up(span.count, size)
            first = build.mul(loops.enter_context(emitter.loop(f"{span.index.name}_block", 0, parts)), size)
            count = build.const(1) if size == 1 else build.op("min", build.sub(span.count, first), size)
            block.append(Span(span.index, build.add(span.start, first), emitter.let(count, f"{span.index.name}_count")))
        yield block


def largest_first(accesses: Iterable[Load]) -> list[Load]:
    return sorted(accesses, key=lambda access: -access.tensor.size)


def inner_ranges(kernel: Kernel) -> list[Range]:
    return [r for s in kernel.statements for r in domain(s) if r.index not in kernel.outer]


def colliding_axes(kernel: Kernel) -> list[Var]:
    """The outer axes along which two points may combine into one element. One task runs all of each, in order."""
    scatters = [s for s in kernel.statements if isinstance(s, Update) and s.op]
    apart = [{next(iter(t)) for s in u.subscripts if len(t := build.linear(s).terms) == 1} for u in scatters]
    return [index for index in kernel.outer if any(index not in own for own in apart)]


def task_tiling(kernel: Kernel, axes: Sequence[Var], least: int = 1, multiple: int = 1) -> Tiling:
    """Boxes of the outer `axes` that are enough work for a task, and have `least` points that do not collide."""
    whole = Tiling({index: index.extent for index in colliding_axes(kernel)})
    capacity = max(least, task_points(kernel.points, point_work(kernel)) // whole.size)
    return whole | Tiling.of([index for index in axes if index not in whole.sizes], capacity, multiple)
