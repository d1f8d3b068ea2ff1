"""An emitter that lays the lanes of vector registers along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tc.analysis.costs import data_nodes, expression_work, has_slow_operation, likely_evaluations
from tc.ir import build, walk
from tc.ir.dtypes import F64, DType
from tc.ir.expr import Expr, Load, Tensor, Var, axis
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Map, Update, dense_strides, expressions
from tc.loops import Address, Array, For, Invoke, Nest, Primitive
from tc.options import Cpu
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.memory import Placement
from tc.schedule.rounding import ceiling, rounded_up
from tc.schedule.spans import Span

LINE_BYTES = 64
SMALLEST_STREAMED = 2 << 20  # bytes of a tensor that is unlikely to be in a core's own cache
_SMALLEST_UNCACHED = 8 << 20  # bytes of a result that would mostly have left the last cache before it is read
_SHORTEST_UNCACHED = 1024  # bytes of a run; the lines at its ends are written in parts
_PREFETCH = Primitive("__builtin_prefetch", "cpu/base.h")
_LONG_BODY = 48  # operations; such a body is not written out a second time for the end of an axis
_MOST_UNROLLED = 8


class VectorEmitter(Emitter):
    """A register has `lanes` elements of the kernel's widest type."""

    def __init__(self, kernel: Kernel, context: Context[Cpu]) -> None:
        super().__init__(context.memory, vector=1)
        self.options = context.options
        self.ahead: list[Address] = []  # rows that a sweep asks the cache for, in step with its own
        self.uncached: list[Array] = []
        self.vector_bytes = max(16, min(context.target.vector_bytes, 4 * (context.options.vector or 16)))
        nodes = list(data_nodes(*(s.value for s in kernel.statements)))
        sizes = {node.dtype.bytes for node in nodes if isinstance(node, Load)}
        wide = sizes == {8} or any(node.dtype is F64 for node in nodes)
        self.lanes = self.vector_bytes // (8 if wide else 4)

    def nest(self, task: Var, mapping: str) -> Nest:
        kind = mapping.partition(":")[0]
        nest = Nest(kind, task, axis("thread", 1), self.finish(), mapping)
        return replace(nest, vector_bytes=self.vector_bytes, uncached=tuple(self.uncached))

    def bypass_cache(self, kernel: Kernel, outputs: Iterable[Output], along: Span) -> None:
        """For the large results that a sweep fills. An ordinary store would first read each line from memory.

        Slow arithmetic hides that read, and then the ordinary store is the quicker.
        """
        read = walk.tensors(*expressions(kernel.statements))
        for output in outputs:
            tensor, array = output.tensor, self.place(output.tensor).array
            is_last_use = array.buffer and tensor not in read and not self.memory.is_updated(tensor)
            is_filled = isinstance(output.statement, Map) and output.predicate is build.TRUE and not array.packing
            is_whole = (
                tensor.dtype.bytes * self.lanes == self.vector_bytes and self.stride(output.written, along.index) == 1
            )
            run = along.most * tensor.dtype.bytes
            is_long = tensor.nbytes >= _SMALLEST_UNCACHED and run >= _SHORTEST_UNCACHED and run % LINE_BYTES == 0
            for_each = [s.value for s in kernel.statements if likely_evaluations(s) >= tensor.size]
            if is_last_use and is_filled and is_whole and is_long and not has_slow_operation(*for_each):
                self.uncached.append(array)

    @contextmanager
    def side_by_side(self, registers: int = 1) -> Iterator[Var]:
        """What is emitted inside runs for each value of the lane, and what it declares belongs to one lane."""
        lane = axis("lane", registers * self.lanes)
        with self.block() as body:
            yield lane
        self.emit(For(lane, build.const(0), build.const(lane.extent), 1, tuple(body), lanes=self.lanes))

    def sweep(self, span: Span, lane: Var, body: Callable[[Expr], None], work: int, repeatable: bool = False) -> None:
        """Emits `body` for each value of the span, a vector at a time. `work` is how many operations it is.

        If running it twice for one value is harmless, the last vector overlaps the one before; otherwise it is masked.
        """
        step, name = lane.extent, span.index.name
        rest = build.mod(span.count, step)
        overlaps = repeatable and span.count.bounds[0] >= step and (build.known(rest) or 1) % self.lanes != 0

        def at(first: Expr) -> Expr:
            return build.add(span.start, first, lane)

        if overlaps and work > _LONG_BODY and build.known(rest) != 0:
            with self.loop(name, 0, build.div_up(span.count, step)) as n:
                body(at(self.let(build.op("min", build.mul(n, step), build.sub(span.count, step)), f"{name}_first")))
            return
        whole = build.div(span.count, step)
        short = (build.known(whole) or math.inf) <= _MOST_UNROLLED and work * span.most <= _LONG_BODY * self.lanes
        with self.loop(name, 0, whole, unroll=0 if short else None) as n:
            self._prefetch(build.mul(n, step), step)
            body(at(build.mul(n, step)))
        if overlaps:
            with self.when(build.lt(0, rest)):
                body(at(build.sub(span.count, step)))
        elif build.known(rest) != 0:
            with self.when(build.lt(lane, self.let(rest, f"{name}_rest"))):
                body(at(build.mul(self.let(whole, f"{name}_done"), step)))

    def _prefetch(self, first: Expr, count: int) -> None:
        for row in self.ahead:
            for n in range(0, count, LINE_BYTES // row.array.dtype.bytes):
                self.emit(Invoke(_PREFETCH, (Address(row.array, build.add(row.offset, first, n), False),)))

    def buffer(self, name: str, dtype: DType, rows: Sequence[int], columns: Sequence[int], pitch: int = 0) -> Tensor:
        """Memory of the task's own, whose axes are `rows` and then `columns`. A row has `pitch` elements at least."""
        line = LINE_BYTES // dtype.bytes
        pitch = max(pitch, math.prod(columns))
        if rows and pitch >= line:
            pitch = (ceiling(pitch, line) | 1) * line  # an odd number of lines, so that rows share no cache sets
        array = self.shared(name, dtype, rounded_up(math.prod(rows) * pitch, line), LINE_BYTES)
        strides = (*(stride * pitch for stride in dense_strides(rows)), *dense_strides(columns))
        return self.view(Placement(array, strides), (*rows, *columns))

    def view(self, placement: Placement, shape: Sequence[int]) -> Tensor:
        tensor = Tensor(placement.array.name, placement.array.dtype, tuple(shape))
        self.local[tensor] = placement
        return tensor

    def may_speculate(self, load: Load) -> bool:
        own = self.place(load.tensor).array.space == "shared"
        inside = build.in_bounds(load.subscripts, load.tensor.shape)
        return (own and inside) or super().may_speculate(load)

    def stride(self, access: Load, index: Var) -> int | None:
        return self.place(access.tensor).stride(access.subscripts, index)

    def in_memory_order(self, spans: Iterable[Span], accesses: Sequence[Load]) -> list[Span]:
        """The slowest first, as the first access that tells them apart has them."""

        def distances(span: Span) -> list[float]:
            return [-abs(self.stride(access, span.index) or math.inf) for access in accesses]

        return sorted(spans, key=distances)

    def joined(self, spans: Sequence[Span], roots: Sequence[Expr]) -> tuple[list[Span], Point]:
        """Fewer and longer spans, where every access runs on from one axis into the next, and the old indices' values.

        The faster index of such a pair runs past its extent, and the slower one stays at 0.
        """
        accesses, plain = walk.loads(*roots), set(data_nodes(*roots))
        kept: list[Span] = []
        values: Point = {}
        for span in reversed(spans):
            last, length = (kept[-1], build.known(kept[-1].count)) if kept else (span, None)
            if build.known(span.count) == 1:
                values[span.index] = span.start
            elif length and plain.isdisjoint((span.index, last.index)) and self._runs_on(accesses, last, span, length):
                start = build.add(last.start, build.mul(span.start, length))
                kept[-1], values[span.index] = Span(last.index, start, build.mul(span.count, length)), build.const(0)
            else:
                kept.append(span)
        return kept[::-1], values

    def _runs_on(self, accesses: Sequence[Load], fast: Span, slow: Span, length: int) -> bool:
        strides = ((self.stride(access, fast.index), self.stride(access, slow.index)) for access in accesses)
        return all(step is not None and step * length == jump for step, jump in strides)

    def cycles(self, span: Span, roots: Sequence[Expr], known: Mapping[Expr, float] | None = None) -> float:
        """Roughly what one point costs with the lanes along `span`. `known` overrides the cost of some accesses."""
        total = expression_work(*roots) / 3
        for access in walk.loads(*roots):
            stride = self.stride(access, span.index)
            scattered = self.lanes * (1.0 if stride is not None and abs(stride) < 16 else 2.0)
            total += (known or {}).get(access, {0: 0.25, 1: 0.5, 2: 2.0}.get(stride or -(stride is None), scattered))
        length = max(1, min(span.most, 1024))
        return (total * ceiling(length, self.lanes) + 2 + 4 * (length < self.lanes)) / length


def may_repeat(emitter: Emitter, kernel: Kernel) -> bool:
    """Whether running a point twice gives what running it once does."""
    written = {emitter.memory.root(s.target) for s in kernel.statements}
    read = walk.tensors(*expressions(kernel.statements))
    own = {s.target for s in kernel.statements}
    combines = any(isinstance(s, Update) and s.op for s in kernel.statements)
    rereads = not written.isdisjoint(emitter.memory.root(t) for t in read if t not in own)
    return not (kernel.has_loop or combines or rereads)
