"""Runs any kernel for one outer point, one step at a time. This is the lowering that is always right."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tc.analysis.monoids import Monoid, Sums, monoid_of
from tc.ir import build, walk
from tc.ir.expr import Expr, Select, Tensor, Var
from tc.ir.kernel import Kernel, Output
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Range,
    Reduce,
    Statement,
    Update,
    bounds_of,
    dense_strides,
    statements,
    steps,
    volume,
    writes,
)
from tc.loops import Instruction, Store
from tc.poly import nests
from tc.poly.model import follows
from tc.schedule.builder import element
from tc.schedule.emitter import Emitter, Point
from tc.schedule.memory import Placement
from tc.schedule.spans import Span, each_block, each_point, span_of
from tc.schedule.totals import Accumulator, in_blocks

Nested = Mapping[Tensor, Reduce]  # reductions that are computed where they are read
Share = Callable[[Output], Expr]  # the condition for an element to be stored

_RUN = 16  # results that a repair finds together
_MOST_REGISTERS = 64  # elements of a value that one point keeps to itself


def emit_point(emitter: Emitter, kernel: Kernel, point: Mapping[Var, Expr]) -> None:
    """`point` has a coordinate, with no `Load`, for each outer axis."""
    if kernel.has_loop or any(map(kernel.inner, kernel.reductions)):
        _Phases(emitter, kernel, dict(point.items())).run()
    else:
        _substituted(emitter, kernel, dict(point.items()), None)


def repair_point(emitter: Emitter, kernel: Kernel, point: Point, only: Share | None = None) -> None:
    """Evaluates a point term by term, with no memory of its own, after a faster way has given NaN or infinity.

    A reduction with inner axes is read only within them, and is computed again wherever it is.
    """
    _substituted(emitter, kernel, dict(point), {r.target: r for r in kernel.substituted()[0] if kernel.inner(r)}, only)


def _substituted(emitter: Emitter, kernel: Kernel, at: Point, nested: Nested | None, only: Share | None = None) -> None:
    reductions, outputs = kernel.substituted()
    outputs = [replace(o, predicate=build.both(only(o), o.predicate)) if only else o for o in outputs]
    for reduction in (r for r in reductions if not kernel.inner(r)):
        emitter.comment([reduction.origin])
        at[reduction.element] = reduce(emitter, reduction, at, nested)
    emitter.comment(s.origin for s in kernel.maps_and_updates)
    emitter.store([output.at(at) for output in outputs if not output.ranges])
    for output in outputs:
        if output.ranges and not (nested and _store_in_runs(emitter, output, at, nested)):
            store_all(emitter, output, at, nested)


def _store_in_runs(emitter: Emitter, output: Output, point: Point, nested: Nested) -> bool:
    """Neighbours in a row of a second product share its left operand, which is what costs most. False if it is none."""
    reads = [load for load in walk.loads(*output.expressions) if load.tensor in nested]
    *slow, fast = output.ranges
    if len(reads) != 1 or not fast.constant:
        return False
    maker, length = nested[reads[0].tensor], fast.index.extent
    whole = maker.rewritten(given=dict(zip(maker.axes, reads[0].subscripts)))
    if maker.op != "add" or any(walk.mentions(end, [fast.index]) for end in bounds_of(whole.ranges)):
        return False

    def store(at: Point) -> None:
        with emitter.loop(fast.index.name, 0, length, _RUN, unroll=1) as first:
            run = (emitter.let(build.op("min", build.add(first, n), length - 1)) for n in range(min(_RUN, length)))
            places: list[Point] = [{fast.index: position} for position in run]
            totals = _reduced(emitter, Sums(tuple(whole.rewritten(given=place) for place in places)), at, nested)
            for place, total in zip(places, totals):
                emitter.store([output.at({**at, **place, reads[0]: total})])

    for_each(emitter, slow, point, store)
    return True


def store_all(emitter: Emitter, output: Output, point: Point, nested: Nested | None = None) -> None:
    def store(at: Point) -> None:
        emitter.store([output.at(_with_nested(emitter, output.expressions, at, nested))])

    for_each(emitter, output.ranges, point, store, output.predicate)


def for_each(
    emitter: Emitter, ranges: Sequence[Range], point: Point, body: Callable[[Point], None], guard: Expr = build.TRUE
) -> None:
    """Emits `body` for the points of `ranges`, perhaps leaving out some where `guard` is false."""
    if not ranges:
        body(point)
        return
    indices = [r.index for r in ranges]
    ends = walk.rewrite_all(bounds_of(ranges), given=point)
    count = 1  # isl takes the ranges up to the first whose bounds it cannot follow
    while count < len(ranges) and _is_affine(ends[2 * count : 2 * count + 2], indices):
        count += 1
    ends[:2] = [emitter.let(end, "bound") for end in emitter.values(ends[:2])]
    box = [Range(index, lo, hi) for index, lo, hi in zip(indices[:count], ends[::2], ends[1::2])]
    conditions = walk.rewrite_all(_unchecked(build.conjuncts(guard)), given=point) if count == len(ranges) else []
    tests = [c for c in conditions if _is_affine([c], indices)]

    def visit(coordinates: Sequence[Expr]) -> list[Instruction]:
        with emitter.block() as code:
            for_each(emitter, ranges[count:], _extended(point, dict(zip(indices, coordinates))), body)
        return code

    emitter.emit(*nests.scan(box, tests, visit))


def _extended(point: Point, more: Point) -> Point:
    """The coordinates in `point` may be in terms of the indices in `more`."""
    return dict(zip(point, walk.rewrite_all(point.values(), given=more))) | more


def _unchecked(conditions: Iterable[Expr]) -> Iterator[Expr]:
    """Those before the first check, which has to be made even where a later condition is false."""
    for condition in conditions:
        if walk.has_checks(condition):
            return
        yield condition


def _is_affine(expressions: Sequence[Expr], indices: Sequence[Var]) -> bool:
    return not any(map(walk.reads_or_checks, expressions)) and follows(expressions, indices)


def reduce(emitter: Emitter, reduction: Reduce, point: Point, nested: Nested | None = None) -> Expr:
    """Emits the reduction at one point of its axes, and returns its value."""
    return emitter.let(_reduced(emitter, monoid_of(reduction), point, nested)[0], reduction.target.name)


def _reduced(emitter: Emitter, monoid: Monoid, point: Point, nested: Nested | None) -> Sequence[Expr]:
    reduction = monoid.reductions[0]

    def is_open(total: Accumulator) -> Expr:
        """Only a repair has `nested`. It may meet nothing but NaN, and no later term can change that."""
        settles = nested is not None and not reduction.gives_position and reduction.target.dtype.is_float
        return build.either(*(build.eq(cell, cell) for cell in total.cells)) if settles else build.TRUE

    def take(total: Accumulator, at: Point) -> None:
        with emitter.when(is_open(total)):
            terms = walk.rewrite_all(monoid.terms, given=_with_nested(emitter, monoid.terms, at, nested))
            total.set(monoid.absorb(total.cells, [tuple(terms)]))

    def over(ranges: Sequence[Range], at: Point) -> Accumulator:
        def take_block(total: Accumulator, block: Sequence[Span]) -> None:
            with each_point(emitter, block) as first:
                if ranges[1:]:
                    total.merge(over(ranges[1:], _extended(at, first)))
                else:
                    take(total, _extended(at, first))

        start = functools.partial(Accumulator, emitter, monoid)
        if monoid.block and volume(ranges) > monoid.block:
            spans = [span_of(emitter, ranges[0], at)]
            if isinstance(monoid, Sums):
                total = start()
                with each_block(emitter, spans, monoid.block) as part, emitter.when(is_open(total)):
                    take_block(partial := start(), part)
                    total.merge(partial)
                return total
            return in_blocks(emitter, spans, monoid.block, start, take_block, Accumulator.merge)
        total = start()
        for_each(emitter, ranges, at, functools.partial(take, total), _guard(monoid))
        return total

    return monoid.finish(over(reduction.ranges, point).cells)


def _with_nested(emitter: Emitter, roots: Sequence[Expr], point: Point, nested: Nested | None) -> Point:
    """The point, with the value of each element that `roots` read of the nested reductions."""
    found = dict(point)
    for load in walk.loads(*roots):
        if nested and (maker := nested.get(load.tensor)):
            own = zip(maker.axes, walk.rewrite_all(load.subscripts, given=point))
            found[load] = reduce(emitter, maker, {**point, **{a: emitter.let(e, a.name) for a, e in own}}, nested)
    return found


def _guard(monoid: Monoid) -> Expr:
    """Where this is false the term is the identity, and may be skipped."""
    match monoid.terms:
        case (Select(condition, _, otherwise),) if otherwise is monoid.identity[0]:
            return condition
    return build.TRUE


class _Phases:
    """Runs each phase over its inner axes in turn. What one point alone sees stays in registers, if it is small."""

    def __init__(self, emitter: Emitter, kernel: Kernel, point: Point) -> None:
        self.emitter, self.kernel, self.point = emitter, kernel, point

    def run(self) -> None:
        emitter, kernel = self.emitter, self.kernel
        before = dict(emitter.local)
        sharing: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in (*kernel.inputs, *_made(kernel.phases)):
            sharing[emitter.memory.root(tensor)].append(tensor)
        writers = {emitter.memory.root(s.target): s for s in kernel.statements}
        spills = [spill for root, writer in writers.items() for spill in self._keep(sharing[root], writer)]
        self._region(kernel.phases)
        emitter.emit(*spills)
        emitter.local = before

    def _keep(self, tensors: Sequence[Tensor], writer: Statement) -> list[Store]:
        """Gives registers to tensors that share memory, and returns the store that must end the kernel."""
        emitter, kernel, first = self.emitter, self.kernel, tensors[0]
        subscripts = writer.subscripts if isinstance(writer, Update) else writer.axes
        # An outer variable may also subscript an axis of another length, as in `T(i, i)`, all of which the point has.
        dealt = [isinstance(s, Var) and s in kernel.outer and s.extent == n for s, n in zip(subscripts, first.shape)]
        own = [1 if is_dealt else n for is_dealt, n in zip(dealt, first.shape)]
        size = math.prod(own)
        given = first in kernel.inputs
        stored = not kernel.stored.isdisjoint(tensors)
        scatters = any(isinstance(s, Update) and s.op and s.target in tensors for s in kernel.statements)
        if scatters or not 0 < size <= (1 if given or stored else _MOST_REGISTERS):
            return []
        spills = []
        array = emitter.registers(first.name, first.dtype, size)
        if given or stored:
            home = emitter.memory.place(first)
            offset = home.offset([self.point[s] if d else build.const(0) for s, d in zip(subscripts, dealt)]).expr()
            if given:
                emitter.assign(element(array), element(home.array, offset))
            spills = [Store(home.array, offset, element(array))] if stored else []
        strides = tuple(stride * (n > 1) for stride, n in zip(dense_strides(own), own))
        emitter.local.update(dict.fromkeys(tensors, Placement(array, strides)))
        return spills

    def _region(self, body: Iterable[Node]) -> None:
        emitter = self.emitter
        for phase in steps(body):
            if isinstance(phase, Loop):
                lo, hi = walk.rewrite_all([phase.range.lo, phase.range.hi], given=self.point)
                # Unrolled, the loads of later steps go out while the recurrence waits for this one.
                light = all(isinstance(s, Map | Update) and not self.kernel.inner(s) for s in phase.body)
                going = emitter.mutable("goes_on", build.TRUE) if phase.flag else None
                unroll = 8 if light and not going else None
                with emitter.loop(phase.range.index.name, lo, hi, unroll=unroll, going=going) as index:
                    self.point[phase.range.index] = index
                    self._region(phase.body)
                    if going:
                        emitter.assign(going, self._is_going(phase))
                continue
            emitter.comment([phase.origin])
            output = self.kernel.output(phase)
            if isinstance(phase, Reduce):
                self._reduce(phase, output)
            else:
                store_all(emitter, output, self.point)

    def _is_going(self, loop: Loop) -> Expr:
        """Whether the loop's flag is still true anywhere in this point."""
        assert loop.flag is not None
        root, tensor = self.emitter.memory.root, loop.flag.next
        for writer in statements(loop.body):
            if root(writer.target) is root(tensor):
                written = self.kernel.output(writer)
                value = build.load(tensor, written.subscripts)
                some = Reduce(Tensor("going", value.dtype, ()), (), "max", written.ranges, value, loop.origin)
                return reduce(self.emitter, some, self.point)
        return build.TRUE

    def _reduce(self, reduction: Reduce, output: Output) -> None:
        def store(at: Point) -> None:
            self.emitter.store([output.at({**at, output.value: reduce(self.emitter, reduction, at)})])

        for_each(self.emitter, output.ranges, self.point, store)


def _made(body: Iterable[Node]) -> Iterator[Tensor]:
    for node in body:
        if isinstance(node, Loop):
            yield from (carry.current for carry in node.carries)
            yield from _made(node.body)
        yield from writes(node)
