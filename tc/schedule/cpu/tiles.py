"""Cuts axes into boxes, and estimates how much work a box is. Nothing here depends on the number of threads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import MATH, Expr, Load, Op, Var, axis
from tc.ir.kernel import Kernel
from tc.ir.program import Call, Loop, Node, Range, Update, domain, volume
from tc.loops import Nest
from tc.options import Cpu
from tc.schedule.emitter import Emitter

Point = dict[Expr, Expr]

TASK_WORK = 1 << 17  # operations on single elements, some microseconds' worth: less does not pay for a second thread
_MOST_TASKS = 4096
_MATH_WORK = 12
_UNKNOWN_LENGTH = 64  # assumed of a range that is read from data, or that a scalar leaves unbounded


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


@dataclass(frozen=True)
class Tiling:
    """The size of a box along each axis, the slowest first."""

    sizes: Mapping[Var, int]

    @classmethod
    def of(cls, axes: Sequence[Var], capacity: int, multiple: int = 1) -> Tiling:
        """Boxes of about `capacity` points, which take the last axes whole. A cut of the very last is at a `multiple`."""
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

    def box(self, emitter: Emitter, position: Expr) -> dict[Var, Span]:
        spans = {}
        for (index, size), tile in zip(self.sizes.items(), build.unflatten(position, self.counts)):
            start = build.mul(emitter.let(tile, f"{index.name}_tile"), size)
            count = emitter.let(build.op("min", build.sub(index.extent, start), size), f"{index.name}_count")
            spans[index] = Span(index, start, count)
        return spans


def ceiling(n: int, unit: int) -> int:
    return -(-n // unit)


def rounded_up(n: int, unit: int) -> int:
    return ceiling(n, unit) * unit


def even_share(extent: int, most: int, multiple: int = 1) -> int:
    """The size that cuts `extent` into the fewest parts of about `most`, as equal as they can be."""
    return min(extent, rounded_up(ceiling(extent, ceiling(extent, rounded_up(most, multiple))), multiple))


@contextmanager
def each_point(emitter: Emitter, spans: Iterable[Span]) -> Iterator[Point]:
    """Serial loops over a box."""
    with ExitStack() as loops:
        yield {s.index: build.add(s.start, loops.enter_context(emitter.loop(s.index.name, 0, s.count))) for s in spans}


def task_axis(count: int) -> Var:
    return axis("task", count)


def nest(emitter: Emitter, task: Var, target: Cpu, mapping: str) -> Nest:
    kind = mapping.partition(":")[0]
    return Nest(kind, task, axis("thread", 1), emitter.finish(), mapping, vector_bytes=target.vector_bytes)


def expression_work(*roots: Expr) -> int:
    """Index arithmetic is left out, since loops do most of it once."""
    costly = walk.nodes(*roots, children=lambda node: () if isinstance(node, Load) else node.children)
    return sum(_MATH_WORK if isinstance(n, Op) and n.name in MATH else 1 for n in costly)


def likely_volume(ranges: Iterable[Range]) -> int:
    def length(r: Range) -> int:
        most = volume([r])
        return most if r.constant or (most < 1 << 24 and not walk.loads(r.lo, r.hi)) else min(most, _UNKNOWN_LENGTH)

    return math.prod(map(length, ranges))


def point_work(kernel: Kernel) -> int:
    def work(body: Iterable[Node]) -> Iterator[int]:
        for node in body:
            assert not isinstance(node, Call)
            if isinstance(node, Loop):
                yield likely_volume([node.range]) * sum(work(node.body))
            else:
                inner = (r for r in domain(node) if r.index not in kernel.outer)
                yield likely_volume(inner) * (1 + expression_work(*node.expressions))

    return max(1, sum(work(kernel.phases)))


def task_points(points: int, work: int) -> int:
    """How many of the points, each `work` operations, make one task."""
    return max(ceiling(TASK_WORK, work), ceiling(points, _MOST_TASKS))


def colliding_axes(kernel: Kernel) -> list[Var]:
    """The outer axes along which two points may combine into one element. One task runs all of each, in order."""
    scatters = [s for s in kernel.statements if isinstance(s, Update) and s.op]
    apart = [{next(iter(t)) for s in u.subscripts if len(t := build.linear(s).terms) == 1} for u in scatters]
    return [index for index in kernel.outer if any(index not in own for own in apart)]
