"""Reductions with the lanes along what is reduced, and the kernels that make several passes over each row."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.analysis.costs import expression_work, likely_volume
from tc.analysis.monoids import Monoid, State
from tc.ir import build, walk
from tc.ir.expr import Check, Const, Expr, Load, Tensor, Var
from tc.ir.kernel import Kernel, Output, written_out
from tc.ir.program import Map, Range, Reduce, Statement, dense_strides, expressions, origins
from tc.loops import EXCHANGE, Address, Array, Intrinsic, Nest
from tc.options import Cpu
from tc.poly.passes import Nested, passes
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.cpu import maps, tiles
from tc.schedule.cpu.positions import monoid_for
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import LINE_BYTES, SMALLEST_STREAMED, VectorEmitter, may_repeat
from tc.schedule.emitter import Point
from tc.schedule.memory import Placement
from tc.schedule.rounding import ceiling
from tc.schedule.spans import Span, each_point, span_of
from tc.schedule.totals import Accumulator, in_blocks

_LARGEST_KEPT = 1 << 20  # bytes of a row that is kept for later passes; a longer one is computed again
_REGISTERS = {4: 14, 2: 60}  # and the most operations that a pass with so many can have
_LONGEST_PREFETCHED = 64 << 10  # bytes of a row
_MERGE_CYCLES = 12.0  # to merge the lanes of a total


@dataclass(frozen=True)
class Rows:
    kernel: Kernel
    context: Context[Cpu]
    tiling: Tiling
    passes: tuple[tuple[Statement, ...], ...]  # the statements of a pass have the same inner indices

    def lower(self) -> list[Nest]:
        emitter, task = VectorEmitter(self.kernel, self.context), self.tiling.task()
        self.emit(emitter, task, may_repeat(emitter, self.kernel))
        return [emitter.nest(task, self.describe())]

    def describe(self) -> str:
        return f"rows: a task takes {self.tiling}, in {len(self.passes)} passes over each"

    def emit(self, emitter: VectorEmitter, task: Var, repeatable: bool) -> None:
        kernel = self.kernel
        for statement in (s for group in self.passes for s in group if _is_kept(kernel, s)):
            assert isinstance(statement, Map)
            shape = [1 if a in kernel.outer else a.extent for a in statement.axes]
            array = emitter.shared(statement.target.name, statement.target.dtype, math.prod(shape), LINE_BYTES)
            strides = tuple(stride * (n > 1) for stride, n in zip(dense_strides(shape), shape))
            emitter.local[statement.target] = Placement(array, strides)
        for group in self.passes:
            if len(ranges := _ranges(kernel, group[0])) == 1 and ranges[0].constant:
                emitter.bypass_cache(kernel, _outputs(kernel, group)[0], Span.whole(ranges[0].index))
        with each_point(emitter, tiles.live_box(emitter, kernel, self.tiling, task)) as point:
            for group, ahead in zip(self.passes, _ahead(emitter, kernel, self.passes, point)):
                emitter.ahead = ahead
                emitter.comment(origins(group))
                if any(isinstance(s, Reduce) for s in group):
                    point.update(_Pass(emitter, kernel, group, point).emit())
                else:
                    _store(emitter, kernel, group, point, repeatable)
        emitter.ahead = []


def _ahead(
    emitter: VectorEmitter, kernel: Kernel, groups: Sequence[Sequence[Statement]], point: Point
) -> list[list[Address]]:
    """For each pass, the rows to prefetch. Otherwise memory would idle in the passes that find their row in cache.

    A row is fetched in another pass than the one that first touches it, a point early if need be: the heaviest of
    those that fetch the fewest rows, since a core can wait for only so many lines at once.
    """
    ahead: list[list[Address]] = [[] for _ in groups]
    ranges = [_ranges(kernel, group[0]) for group in groups]
    sweeps = {n: own[0].index for n, own in enumerate(ranges) if len(own) == 1 and own[0].constant}
    work = {n: expression_work(*(s.value for s in groups[n])) for n in sweeps}
    seen: set[Tensor] = set(emitter.local).union(s.target for group in groups for s in group if isinstance(s, Reduce))
    for n, index in sweeps.items() if kernel.outer else ():
        written = [output.written for output in _outputs(kernel, groups[n])[0]]
        written = [access for access in written if emitter.place(access.tensor).array not in emitter.uncached]
        others = [m for m in sweeps if m != n and sweeps[m].extent == index.extent]
        for access in (*written, *walk.loads(*expressions(groups[n]))) if others else ():
            streams = access.tensor.nbytes >= SMALLEST_STREAMED and walk.mentions(access, kernel.outer[-1:])
            if access.tensor in seen or not streams or walk.reads_or_checks(build.add(*access.subscripts, 0)):
                continue
            seen.add(access.tensor)
            if emitter.stride(access, index) == 1 and index.extent * access.dtype.bytes <= _LONGEST_PREFETCHED:
                early, last = min(others, key=lambda m: (len(ahead[m]), -work[m])), kernel.outer[-1]
                row = point[last] if early < n else build.op("min", build.add(point[last], 1), last.extent - 1)
                at = walk.rewrite_all(access.subscripts, given={**point, last: row, index: build.const(0)})
                placement = emitter.place(access.tensor)
                ahead[early].append(Address(placement.array, emitter.let(placement.offset(at).expr(), "ahead"), False))
    return ahead


def _is_kept(kernel: Kernel, statement: Statement) -> bool:
    return isinstance(statement, Map) and statement.target not in kernel.stored and bool(kernel.inner(statement))


def _ranges(kernel: Kernel, statement: Statement) -> list[Range]:
    return list(statement.ranges if isinstance(statement, Reduce) else _output(kernel, statement).ranges)


def _output(kernel: Kernel, statement: Statement) -> Output:
    """A map runs over just the part of the row that is needed, and so can share a pass with its readers."""
    output = kernel.output(statement)
    if not isinstance(statement, Map) or len(output.ranges) != 1:
        return output
    live, rest = bounds.clipped(output.ranges[0], build.conjuncts(output.predicate))
    return replace(output, ranges=(live,), predicate=build.both(*rest))


def _outputs(kernel: Kernel, group: Sequence[Statement]) -> tuple[list[Output], Point]:
    """The stores of a pass, and for each element that it stores the value, which its own statements use instead."""
    outputs: list[Output] = []
    values: Point = {}
    for statement in (s for s in group if not isinstance(s, Reduce)):
        outputs.append(_output(kernel, statement).at(values))
        if isinstance(statement, Map):
            values[outputs[-1].written] = outputs[-1].value
    return outputs, values


def _hoisted(emitter: VectorEmitter, roots: Sequence[Expr], spans: Sequence[Span]) -> Point:
    """Computes now the floats that are the same all along the row."""
    moving: set[Expr] = {span.index for span in spans}
    found: Point = {}
    for node in walk.nodes(*roots):
        if isinstance(node, Load | Check):
            moving.add(node)
        if not moving.isdisjoint(node.children):
            moving.add(node)
            fixed = (
                c for c in node.children if c not in moving and c.dtype.is_float and not isinstance(c, Var | Const)
            )
            found.update({child: emitter.let(emitter.value(child)) for child in fixed if child not in found})
    return found


def _store(emitter: VectorEmitter, kernel: Kernel, group: Sequence[Statement], point: Point, repeatable: bool) -> None:
    outputs = [output.at(point) for output in _outputs(kernel, group)[0]]
    spans = [span_of(emitter, r, point) for r in _ranges(kernel, group[0])]
    fixed = _hoisted(emitter, [output.value for output in outputs], spans)
    maps.BoxMap.of(emitter, spans, [output.at(fixed) for output in outputs]).emit(emitter, repeatable)


class _Pass:
    """One sweep of a row by some reductions, and by the maps that share it."""

    def __init__(self, emitter: VectorEmitter, kernel: Kernel, group: Sequence[Statement], point: Point) -> None:
        self.emitter = emitter
        self.monoids = [monoid_for(s) for s in group if isinstance(s, Reduce)]
        spans = [span_of(emitter, r, point) for r in _ranges(kernel, group[0])]
        self.outputs, values = _outputs(kernel, group)
        self.terms = [tuple(walk.rewrite_all(monoid.terms, given=values)) for monoid in self.monoids]
        self._substitute(point)
        self._substitute(_hoisted(emitter, self.roots, spans))
        self.spans, joined = _along_a_row(emitter, spans, self.roots)
        self._substitute(joined)
        self.work = expression_work(*self.roots)

    @property
    def roots(self) -> list[Expr]:
        return [*(term for terms in self.terms for term in terms), *maps.roots_of(self.outputs)]

    def _substitute(self, point: Point) -> None:
        self.outputs = [output.at(point) for output in self.outputs]
        self.terms = [tuple(walk.rewrite_all(terms, given=point)) for terms in self.terms]

    def emit(self) -> Point:
        """Returns the value of each reduction's target."""
        emitter, results = self.emitter, {}
        for monoid, state in zip(self.monoids, self._states() if self.spans else self._single()):
            (reduction,) = monoid.reductions
            result = emitter.let(monoid.finish(state)[0], reduction.target.name)
            results[reduction.element] = result
        return results

    def _single(self) -> list[State]:
        totals = self._start()
        self._absorb(totals, {})
        return [total.cells for total in totals]

    def _states(self) -> list[State]:
        emitter = self.emitter
        vectors = max(1, ceiling(self.spans[-1].most, emitter.lanes))
        # Several totals hide the latency of an addition, unless the terms are enough work to do that.
        work = self.work + expression_work(*(e for m in self.monoids for e in m.merge(_some_state(m), _some_state(m))))
        work *= 1 if build.known(self.spans[-1].count) else 2  # each register then has its own copy for the end
        wanted = next((n for n, most in _REGISTERS.items() if work <= most and vectors >= 8), 1)
        registers = min(emitter.options.unroll or wanted, vectors)
        size = registers * emitter.lanes
        saved = [[emitter.registers("lanes", e.dtype, size) for e in monoid.identity] for monoid in self.monoids]
        with emitter.side_by_side(registers) as lane:
            block = min((monoid.block for monoid in self.monoids if monoid.block), default=None)
            take = functools.partial(self._take, lane)
            totals = in_blocks(emitter, self.spans, block, self._start, take, self._merge, size)
            for arrays, total in zip(saved, totals):
                for array, cell in zip(arrays, total.cells):
                    emitter.assign(element(array, lane), cell)
        return [self._across(monoid, arrays) for monoid, arrays in zip(self.monoids, saved)]

    def _start(self) -> list[Accumulator]:
        return [Accumulator(self.emitter, monoid) for monoid in self.monoids]

    def _take(self, lane: Var, totals: list[Accumulator], block: Sequence[Span]) -> None:
        *slower, along = block
        with each_point(self.emitter, slower) as at:
            self.emitter.sweep(along, lane, lambda index: self._absorb(totals, {**at, along.index: index}), self.work)

    def _absorb(self, totals: Sequence[Accumulator], at: Point) -> None:
        outputs = [output.at(at) for output in self.outputs]
        states = [
            total.monoid.absorb(total.cells, [tuple(walk.rewrite_all(terms, given=at))])
            for total, terms in zip(totals, self.terms)
        ]
        known: Point = {}
        roots = [*(e for state in states for e in state), *(o.value for o in outputs if o.predicate is build.TRUE)]
        self.emitter.values(roots, known, keep=roots)
        for total, state in zip(totals, states):
            total.set(state, known)
        self.emitter.store(outputs, known)

    def _merge(self, totals: list[Accumulator], parts: list[Accumulator]) -> None:
        for total, part in zip(totals, parts):
            total.merge(part)

    def _across(self, monoid: Monoid, arrays: Sequence[Array]) -> State:
        """Merges the registers, and then the lanes of the one that is left."""
        emitter = self.emitter

        def merge(a: State, b: State) -> State:
            merged = monoid.merge(a, b)
            return tuple(emitter.values(merged, keep=merged))

        with emitter.side_by_side() as lane:
            firsts = range(0, arrays[0].size, emitter.lanes)
            registers: list[State] = [
                tuple(emitter.let(element(a, build.add(lane, n))) for a in arrays) for n in firsts
            ]
            state = functools.reduce(merge, registers)
            for level in range(emitter.lanes.bit_length() - 1):
                others = (Intrinsic(EXCHANGE, (e, build.const(1 << level)), e.dtype) for e in state)
                state = merge(state, tuple(map(emitter.let, others)))
            for array, value in zip(arrays, state):
                emitter.assign(element(array, lane), value)
        return tuple(element(array) for array in arrays)


def _some_state(monoid: Monoid) -> State:
    return tuple(Var("state", e.dtype) for e in monoid.identity)


def _along_a_row(emitter: VectorEmitter, spans: Sequence[Span], roots: Sequence[Expr]) -> tuple[list[Span], Point]:
    """As `joined`, in the order of memory but with the best span for the lanes last."""
    joined, values = emitter.joined(emitter.in_memory_order(spans, tiles.largest_first(walk.loads(*roots))), roots)
    best = min(reversed(joined), key=lambda span: emitter.cycles(span, roots), default=None)
    return sorted(joined, key=lambda span: span is best), values


def cycles(emitter: VectorEmitter, reduction: Reduce, value: Expr) -> float:
    """What one term of the reduction costs."""
    spans = [Span(r.index, build.const(0), build.const(likely_volume([r]))) for r in reduction.ranges]
    joined = _along_a_row(emitter, spans, [value])[0]
    if not joined:
        return math.inf
    return emitter.cycles(joined[-1], [value]) + _MERGE_CYCLES / max(1, likely_volume(reduction.ranges))


def _statements(kernel: Kernel) -> list[Statement]:
    """With the maps written out that are not worth keeping, and a statement to store each result that is needed."""
    inlined: dict[Tensor, Map] = {}
    statements: list[Statement] = []
    for original in kernel.statements:
        statement = original.rewritten(written_out(inlined))
        target, stored = statement.target, statement.target in kernel.stored
        if isinstance(statement, Map):
            row_bytes = target.nbytes // kernel.points
            if not kernel.inner(statement) or (row_bytes > _LARGEST_KEPT and not stored):
                inlined[target] = statement
                if not stored:
                    continue
        elif isinstance(statement, Reduce) and stored:
            private = replace(statement, target=replace(target))
            statements.append(private)
            value = build.load(private.target, statement.axes)
            statement = inlined[target] = Map(target, statement.axes, value, statement.origin)
        statements.append(statement)
    return statements


def choose(kernel: Kernel, context: Context[Cpu]) -> Rows:
    statements = _statements(kernel)
    nested = [Nested(s, tuple(_ranges(kernel, s))) for s in statements]
    return Rows(kernel, context, tiles.task_tiling(kernel, kernel.outer), tuple(map(tuple, passes(nested))))
