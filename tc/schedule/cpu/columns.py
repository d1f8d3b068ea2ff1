"""Reductions with the lanes along an outer axis, so that each lane runs one point from start to end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.analysis.costs import expression_work, likely_volume, point_work
from tc.analysis.monoids import Monoid, Plain, State, Sums
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Op, Tensor, Var
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Range, Reduce, bounds_of, origins, reads
from tc.loops import Element, Nest
from tc.options import Cpu
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.cpu import tiles
from tc.schedule.cpu.positions import monoid_for
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import VectorEmitter, may_repeat
from tc.schedule.emitter import Point
from tc.schedule.rounding import ceiling
from tc.schedule.spans import Span, each_block, each_point, narrowed, span_of
from tc.schedule.totals import Accumulator, in_blocks

_STRIP = 1024  # points
_STREAMS = 8  # rows that a strip reads at once
_SHORT = 32  # terms, whose rows the processor can follow all at once
_UNROLLED_WORK = 768
_REGISTERS = {8: 6, 4: 40, 2: 200}  # and the most operations that a kernel with so many can have, of 16 registers


@dataclass(frozen=True)
class Columns:
    """The totals are kept in `registers` for each, or with `strips` in a buffer as wide as the task's box.

    A strip reads whole rows in turn, where registers would read a few lines from each of many.
    """

    kernel: Kernel
    context: Context[Cpu]
    tiling: Tiling  # the lanes lie along its last axis
    registers: int
    strips: bool

    def lower(self) -> list[Nest]:
        emitter, task = VectorEmitter(self.kernel, self.context), self.tiling.task()
        spans = tiles.live_box(emitter, self.kernel, self.tiling, task)
        _Reductions(self, emitter, spans).emit()
        kept = "a strip of memory" if self.strips else f"{self.registers} vectors"
        return [emitter.nest(task, f"columns: a task takes {self.tiling}, in {kept} along {spans[-1].index.name}")]


def accesses_of(kernel: Kernel) -> list[Expr]:
    """What the kernel computes and writes, with a variable standing for each of its reductions' results."""
    reductions, outputs = kernel.substituted()
    results = placeholders(reductions)
    terms = [e for r in reductions for e in r.expressions]
    ends = [end for o in outputs for r in o.ranges for end in (r.lo, r.hi)]
    computed = [e for o in outputs for e in (o.value, o.predicate)]
    stores = [Load(o.tensor, tuple(walk.rewrite_all(o.subscripts, given=results))) for o in outputs]
    return [*walk.rewrite_all([*terms, *ends, *computed], given=results), *stores]


def placeholders(reductions: Sequence[Reduce]) -> Point:
    return {r.element: Var(r.target.name, r.target.dtype) for r in reductions}


def _sweeps(reductions: Sequence[Reduce]) -> list[Monoid]:
    """Independent sums over the same ranges share one, and with it what their terms have in common."""
    found: list[Monoid] = []
    for own in reductions:
        last = found[-1].reductions if found else ()
        alike = last and own.op == last[0].op == "add" and bounds_of(own.ranges) == bounds_of(last[0].ranges)
        if alike and set(reads(own)).isdisjoint(found[-1].targets):
            moved = own.rewritten(given={a.index: b.index for a, b in zip(own.ranges, last[0].ranges)})
            found[-1] = Sums((*last, replace(moved, ranges=last[0].ranges)))
        else:
            found.append(monoid_for(own))
    return found


class _Reductions:
    def __init__(self, mapping: Columns, emitter: VectorEmitter, spans: Sequence[Span]) -> None:
        self.mapping, self.emitter = mapping, emitter
        self.reductions, self.outputs = mapping.kernel.substituted()
        self.roots = accesses_of(mapping.kernel)
        serial_spans = [span for span in spans if span.index in tiles.colliding_axes(mapping.kernel)]
        joined, self.values = emitter.joined(spans[len(serial_spans) :], self.roots)
        *self.loops, self.along = serial_spans + joined

    def emit(self) -> None:
        emitter = self.emitter
        with each_point(emitter, self.loops) as looped:
            point = {**self.values, **looped}
            if self.mapping.strips:
                self._in_strips(point)
                return
            with emitter.side_by_side(self.mapping.registers) as lane:
                work, repeatable = point_work(self.mapping.kernel), may_repeat(emitter, self.mapping.kernel)
                emitter.sweep(self.along, lane, lambda i: self._point({**point, self.along.index: i}), work, repeatable)

    def _spans(self, reduction: Reduce, point: Point) -> list[Span]:
        spans = [span_of(self.emitter, r, point) for r in reduction.ranges]
        return self.emitter.in_memory_order(spans, tiles.largest_first(walk.loads(reduction.value)))

    def _point(self, point: Point) -> None:
        emitter = self.emitter
        for monoid in _sweeps(self.reductions):
            emitter.comment(monoid.origins)
            state = self._reduce(monoid, self._spans(monoid.reductions[0], point), point | self._fixed(monoid, point))
            for reduction, result in zip(monoid.reductions, monoid.finish(state)):
                point[reduction.element] = emitter.let(result, reduction.target.name)
        self._store(point, lambda outputs, at: emitter.store([output.at(at) for output in outputs]))

    def _fixed(self, monoid: Monoid, point: Point) -> Point:
        """Reads now what is the same for every term. Under a mask, the C compiler would not move it out of the loop."""

        def is_fixed(load: Load) -> bool:
            is_scattered = self.emitter.stride(load, self.along.index) not in (0, 1)
            return is_scattered and not walk.mentions(load, [r.index for r in monoid.ranges])

        return self._early(monoid.terms, point, is_fixed)

    def _early(self, terms: Sequence[Expr], point: Point, wanted: Callable[[Load], bool]) -> Point:
        """Reads what is safe to read outside its guards."""
        emitter, made = self.emitter, {r.target for r in self.reductions}
        loads = [
            load
            for load in walk.loads(*terms)
            if load.tensor not in made and wanted(load)
            if emitter.may_speculate(load) and not any(map(walk.reads_or_checks, load.subscripts))
        ]
        return dict(zip(loads, map(emitter.let, emitter.values(walk.rewrite_all(loads, given=point)))))

    def _window(
        self, monoid: Plain, block: Sequence[Span], point: Point, unrolled: int
    ) -> tuple[list[Span], State] | None:
        """A padded window's rows are cut short rather than masked, so that the masks along a row are made once."""
        (term,), (nothing,), spans = monoid.terms, monoid.identity, list(block)
        guards, value = bounds.guarded(term, nothing)
        if not guards or len(block) < 2 or any(map(walk.reads_or_checks, guards)):
            return None
        unknown = [self.along.index, *(r.index for r in monoid.ranges)]
        for n, span in enumerate(block[:-1]):
            if math.prod(s.most for s in block[n:]) > unrolled:
                least, most = span.index.bounds
                whole = Range(span.index, build.const(least), build.const(most + 1))
                live, guards = bounds.clipped(whole, guards, unknown)
                if live != whole:
                    ends = walk.rewrite_all([live.lo, live.hi], given=point)
                    spans[n] = narrowed(self.emitter, span, Range(span.index, *ends))
        inside = build.both(*guards)
        if monoid.reductions[0].op == "add" and isinstance(value, Op) and value.name == "mul":
            # With both factors masked it is still a multiply-add, and an infinite one gives no NaN.
            return spans, (build.op("mul", *(build.select(inside, factor, nothing) for factor in value.args)),)
        return spans, (build.select(inside, value, nothing),)

    def _store(self, point: Point, store: Callable[[Sequence[Output], Point], None]) -> None:
        emitter = self.emitter
        emitter.comment(origins(self.mapping.kernel.maps_and_updates))
        if single := [output for output in self.outputs if not output.ranges]:
            store(single, point)
        for output in (output for output in self.outputs if output.ranges):
            with each_point(emitter, [span_of(emitter, r, point) for r in output.ranges]) as inner:
                store([output], {**point, **inner})

    def _reduce(self, monoid: Monoid, spans: Sequence[Span], point: Point) -> State:
        emitter = self.emitter
        unrolled = min(9, _UNROLLED_WORK // (expression_work(*monoid.terms) * self.mapping.registers))

        def absorb(total: Accumulator, block: Sequence[Span], terms: State, point: Point) -> None:
            with each_point(emitter, block, unrolled) as at:
                given = {**point, **at}
                given |= self._early(terms, given, lambda load: emitter.stride(load, self.along.index) == 0)
                total.set(monoid.absorb(total.cells, [tuple(walk.rewrite_all(terms, given=given))]))

        def take(total: Accumulator, block: Sequence[Span]) -> None:
            if not isinstance(monoid, Plain) or not (window := self._window(monoid, block, point, unrolled)):
                return absorb(total, block, monoid.terms, point)
            (*rows, row), terms = window
            with each_point(emitter, rows) as at:  # a total for each row, so that rows overlap in the processor
                part = Accumulator(emitter, monoid)
                absorb(part, [row], terms, {**point, **at})
                total.merge(part)

        return in_blocks(
            emitter, spans, monoid.block, lambda: Accumulator(emitter, monoid), take, Accumulator.merge
        ).cells

    def _in_strips(self, point: Point) -> None:
        results: Point = {}
        for reduction in self.reductions:
            self.emitter.comment(origins([reduction]))
            monoid = monoid_for(reduction)
            results[reduction.element] = self._strip(monoid, self._spans(reduction, point), point, results)

        def store(outputs: Sequence[Output], at: Point) -> None:
            self._sweep(at, results, lambda here: self.emitter.store([output.at(here) for output in outputs]))

        self._store(point, store)

    def _sweep(self, point: Point, results: Point, body: Callable[[Point], None]) -> None:
        def run(index: Expr) -> None:
            at = {**point, self.along.index: index}
            body({**at, **{result: walk.substitute(value, at) for result, value in results.items()}})

        with self.emitter.side_by_side(self.mapping.registers) as lane:
            self.emitter.sweep(self.along, lane, run, point_work(self.mapping.kernel))

    def _strip(self, monoid: Monoid, spans: Sequence[Span], point: Point, results: Point) -> Expr:
        """Returns the result, in terms of the lanes' axis."""
        emitter, along = self.emitter, self.along

        def cells(strip: Sequence[Tensor], at: Point) -> tuple[Element, ...]:
            return tuple(element(emitter.place(t).array, walk.substitute(along.position, at)) for t in strip)

        def combine(strip: Sequence[Tensor], at: Point, state: State) -> None:
            merged = monoid.merge(cells(strip, at), state)
            for cell, value in zip(cells(strip, at), emitter.values(merged, keep=merged)):
                emitter.assign(cell, value)

        def start() -> list[Tensor]:
            strip = [emitter.buffer(monoid.targets[0].name, e.dtype, [], [along.most]) for e in monoid.identity]

            def clear(at: Point) -> None:
                for cell, value in zip(cells(strip, at), monoid.identity):
                    emitter.assign(cell, value)

            self._sweep(point, {}, clear)
            return strip

        def take(strip: list[Tensor], block: Sequence[Span]) -> None:
            with each_block(emitter, block, _STREAMS) as rows:
                self._sweep(point, results, lambda at: combine(strip, at, self._reduce(monoid, rows, at)))

        def merge(strip: list[Tensor], part: list[Tensor]) -> None:
            self._sweep(point, {}, lambda at: combine(strip, at, cells(part, at)))

        total = in_blocks(emitter, spans, monoid.block, start, take, merge, _STREAMS)
        return monoid.finish(cells(total, {}))[0]


def best_axis(emitter: VectorEmitter, kernel: Kernel, terms: Sequence[Expr]) -> tuple[list[Var], float]:
    """The outer axes with the best one for the lanes last, and what a term then costs; infinity if none will do."""
    roots = accesses_of(kernel)
    ordered = emitter.in_memory_order(map(Span.whole, kernel.outer), tiles.largest_first(walk.loads(*roots)))
    bounding = walk.variables(*bounds_of(tiles.inner_ranges(kernel)))
    spans = [s for s in emitter.joined(ordered, roots)[0] if s.index not in (*bounding, *tiles.colliding_axes(kernel))]
    cycles, along = min(((emitter.cycles(s, terms), s) for s in reversed(spans)), key=lambda c: c[0], default=(0, None))
    if along is None:
        return [s.index for s in ordered], math.inf
    return sorted((s.index for s in ordered), key=lambda index: index is along.index), cycles


def _streams(emitter: VectorEmitter, load: Load, along: Var, reduction: Reduce) -> bool:
    """Whether it reads new rows for new terms, unlike a window that slides along them."""
    slides = any(0 < abs(emitter.stride(load, r.index) or 0) < emitter.lanes for r in reduction.ranges)
    return emitter.stride(load, along) == 1 and not slides


def choose(kernel: Kernel, context: Context[Cpu], axes: Sequence[Var]) -> Columns:
    emitter = VectorEmitter(kernel, context)
    width = emitter.joined(list(map(Span.whole, axes)), accesses_of(kernel))[0][-1].most
    length = max((likely_volume(r.ranges) for r in kernel.reductions), default=1)
    size = expression_work(*(s.value for s in kernel.statements))
    # More registers hide latency, where there is a long chain of steps and room for them.
    most = next(
        (
            n
            for n, largest in _REGISTERS.items()
            if 16 * size <= largest * context.target.vector_registers and length > 9
        ),
        1,
    )
    vectors = ceiling(width, emitter.lanes)
    registers = tiles.even_share(vectors, context.options.unroll or most)
    large = max((t.nbytes for t in kernel.inputs), default=0) > 1 << 18
    streamed = any(_streams(emitter, load, axes[-1], r) for r in kernel.reductions for load in walk.loads(r.value))
    strips = large and streamed and length > _SHORT and vectors > 2 * registers
    least = step = registers * emitter.lanes
    if strips:
        least, registers = min(width, _STRIP), min(registers, 2)
    return Columns(kernel, context, tiles.task_tiling(kernel, axes, least, step), registers, strips)
