"""Runs any kernel for one outer point, one step at a time. This is the lowering that is always right."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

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
    steps,
    volume,
    writes,
)
from tc.loops import Element, Instruction, Store
from tc.poly import nests
from tc.poly.model import follows
from tc.schedule.builder import element
from tc.schedule.emitter import Emitter, Point
from tc.schedule.evaluation import Known
from tc.schedule.memory import Placement
from tc.schedule.monoids import Monoid, State, monoid_of

BLOCK = 256  # terms that a sum takes in before it starts a new partial sum
_MOST_REGISTERS = 64  # elements of a value that one point keeps to itself


def emit_point(emitter: Emitter, kernel: Kernel, point: Mapping[Var, Expr]) -> None:
    """`point` has a coordinate, with no `Load`, for each outer axis."""
    at: Point = dict(point.items())
    if kernel.has_loop or any(map(kernel.inner, kernel.reductions)):
        _Phases(emitter, kernel, at).run()
        return
    reductions, outputs = kernel.substituted()
    for reduction in reductions:
        emitter.comment([reduction.origin])
        at[reduction.element] = reduce(emitter, reduction, at)
    emitter.comment(s.origin for s in kernel.maps_and_updates)
    emitter.store([output.at(at) for output in outputs if not output.ranges])
    for output in outputs:
        if output.ranges:
            store_all(emitter, output, at)


def store_all(emitter: Emitter, output: Output, point: Point) -> None:
    for_each(emitter, output.ranges, point, lambda at: emitter.store([output.at(at)]), output.predicate)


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


class Accumulator:
    """A monoid's state, in registers."""

    def __init__(self, emitter: Emitter, monoid: Monoid) -> None:
        self.emitter, self.monoid = emitter, monoid
        names = itertools.cycle(target.name for target in monoid.targets)
        self.cells: tuple[Element, ...] = tuple(map(emitter.mutable, names, monoid.identity))

    def set(self, state: State, known: Known | None = None) -> None:
        """The new state may be in terms of the old one."""
        values = self.emitter.values(state, known, keep=state if len(state) > 1 else ())
        for cell, value in zip(self.cells, values):
            self.emitter.assign(cell, value)


def reduce(emitter: Emitter, reduction: Reduce, point: Point) -> Expr:
    """Emits the reduction at one point of its axes, and returns its value."""
    monoid = monoid_of(reduction)
    total = _accumulate(emitter, monoid, reduction.ranges, point)
    return emitter.let(monoid.finish(total.cells)[0], reduction.target.name)


def _accumulate(emitter: Emitter, monoid: Monoid, ranges: Sequence[Range], point: Point) -> Accumulator:
    total = Accumulator(emitter, monoid)

    def take(at: Point) -> None:
        total.set(monoid.absorb(total.cells, [tuple(walk.rewrite_all(monoid.terms, given=at))]))

    def take_block(inner: Sequence[Range], at: Point) -> None:
        total.set(monoid.merge(total.cells, _accumulate(emitter, monoid, inner, at).cells))

    if not monoid.drifts or volume(ranges) <= BLOCK:
        for_each(emitter, ranges, point, take, _guard(monoid))
    elif (length := volume(ranges[:1])) <= BLOCK:
        for_each(emitter, ranges[:1], point, lambda at: take_block(ranges[1:], at))
    else:
        first, step = ranges[0], BLOCK if length <= BLOCK**2 else BLOCK**2
        ends = emitter.values(walk.rewrite_all([first.lo, first.hi], given=point))
        lo, hi = (emitter.let(end, "bound") for end in ends)
        with emitter.loop("start", lo, hi, step) as start:
            even = first.constant and length % step == 0
            count = build.const(step) if even else emitter.let(build.op("min", build.sub(hi, start), step), "count")
            part = Range.between(first.index.name, build.const(0), count)
            take_block([part, *ranges[1:]], _extended(point, {first.index: build.add(start, part.index)}))
    return total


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
                with emitter.loop(phase.range.index.name, lo, hi, unroll=8 if light else None) as index:
                    self.point[phase.range.index] = index
                    self._region(phase.body)
                continue
            emitter.comment([phase.origin])
            output = self.kernel.output(phase)
            if isinstance(phase, Reduce):
                self._reduce(phase, output)
            else:
                store_all(emitter, output, self.point)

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
