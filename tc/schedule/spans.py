"""Boxes of indices whose ends are known as the kernel runs, and serial loops over them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tc.analysis import bounds
from tc.ir import build, walk
from tc.ir.expr import Expr, Var
from tc.ir.program import Range
from tc.schedule.emitter import Emitter, Point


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


def narrowed(emitter: Emitter, span: Span, over: Range) -> Span:
    """The part of the span that lies in the range."""
    lo, hi = emitter.values([over.lo, over.hi])
    start = emitter.coordinate(build.op("max", span.start, lo), f"{span.index.name}_from")
    length = build.sub(build.op("min", build.add(span.start, span.count), hi), start)
    count = build.op("min", build.op("max", length, 0), span.most)
    return Span(span.index, start, emitter.let(count, f"{span.index.name}_live"))


def live_part(
    emitter: Emitter, span: Span, conditions: Sequence[Expr], box: Sequence[Span], point: Point | None = None
) -> Span:
    """Without the values at which the conditions fail all over the rest of the box."""
    tile = bounds.Tile(point or {})
    for other in (s for s in box if s.index is not span.index and s.index in walk.variables(*conditions)):
        tile = tile.along([other.index], other.start, other.most, build.add(other.start, other.count))
    over = tile.hull(span.index, conditions)
    return span if over.constant else narrowed(emitter, span, over)


def span_of(emitter: Emitter, over: Range, point: Point) -> Span:
    """The range's bounds may mention only what `point` has."""
    lo, hi = (emitter.let(end, "bound") for end in emitter.values(walk.rewrite_all([over.lo, over.hi], given=point)))
    count = emitter.let(build.op("max", build.sub(hi, lo), 0), f"{over.index.name}_count")
    return Span(over.index, lo, count)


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
