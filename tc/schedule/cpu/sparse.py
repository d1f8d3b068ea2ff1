"""Ragged rows that are short or gather their terms, whose lanes would be filled one by one or hardly at all.

One test admits a short row that lies in bounds to a plain loop. Any other takes the general way, with its checks,
clamps and partial sums, in a second loop over the task's rows, so that the first stays small.
"""

from __future__ import annotations

from dataclasses import dataclass

from tc.analysis import bounds, costs
from tc.analysis.monoids import monoid_of
from tc.ir import build, walk
from tc.ir.dtypes import BOOL, I64
from tc.ir.expr import Check, Const, Expr, Op, Select, Var
from tc.ir.kernel import Kernel
from tc.ir.program import Range
from tc.loops import For, If, Intrinsic, Nest, Primitive
from tc.options import Cpu
from tc.schedule import serial
from tc.schedule.context import Context
from tc.schedule.cpu import tiles
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import VectorEmitter
from tc.schedule.emitter import Emitter, Point
from tc.schedule.spans import each_point
from tc.schedule.totals import Accumulator

_FEWER_THAN_A_VECTOR = 16  # terms
_LONGEST_PLAIN = 64
_EXPECT = Primitive("__builtin_expect", "cpu/base.h")


@dataclass(frozen=True)
class SparseRows:
    kernel: Kernel
    context: Context[Cpu]
    tiling: Tiling
    plain: Range  # what the range is where `usual` holds
    usual: Expr

    def lower(self) -> list[Nest]:
        emitter, task = VectorEmitter(self.kernel, self.context), self.tiling.task()
        box, any_left = (
            tiles.live_box(emitter, self.kernel, self.tiling, task),
            emitter.mutable("any_left", build.FALSE),
        )
        with each_point(emitter, box) as point:
            is_usual = emitter.value(walk.substitute(self.usual, point))
            with emitter.block() as plain:
                self._plain_row(emitter, point)
            with emitter.block() as later:
                emitter.assign(any_left, build.TRUE)
            emitter.emit(If(Intrinsic(_EXPECT, (is_usual, build.TRUE), BOOL), tuple(plain), tuple(later)))
        with emitter.when(any_left), each_point(emitter, box) as point:
            is_left = build.op("not", emitter.value(walk.substitute(self.usual, point)))
            with emitter.when(is_left):
                serial.emit_point(emitter, self.kernel, {a: point[a] for a in self.kernel.outer})
        return [emitter.nest(task, f"sparse rows: a task takes {self.tiling}")]

    def _plain_row(self, emitter: Emitter, point: Point) -> None:
        (reduction,), outputs = self.kernel.substituted()
        index, total = self.plain.index, Accumulator(emitter, monoid := monoid_of(reduction))
        lo, hi = map(emitter.let, emitter.values(walk.rewrite_all([self.plain.lo, self.plain.hi], given=point)))
        at = Var(index.name, I64)  # in 64 bits, it is the address's own index
        with emitter.block() as body:
            terms = walk.rewrite_all(monoid.terms, given={**point, index: at})
            total.set(monoid.absorb(total.cells, [tuple(terms)]))
        emitter.emit(For(at, lo, hi, 1, tuple(body), most=_LONGEST_PLAIN))
        result = emitter.let(monoid.finish(total.cells)[0], reduction.target.name)
        emitter.store([output.at({**point, reduction.element: result}) for output in outputs])


def _unclamped(end: Expr) -> Expr:
    match end:
        case Select(_, inner, _) | Op("min" | "max", (inner, Const())):
            return _unclamped(inner)
    return end


def _checks_pass(usual: tuple[Expr, ...], *ends: Expr) -> bool:
    checks = [node for node in walk.nodes(*ends) if isinstance(node, Check)]
    return all(bounds.implies(usual, c) for check in checks for c in build.within(check.value, 0, check.extent))


def choose(kernel: Kernel, context: Context[Cpu]) -> SparseRows | None:
    if len(kernel.reductions) > 1 or any(map(kernel.inner, kernel.statements)) or tiles.colliding_axes(kernel):
        return None
    (reduction,), outputs = kernel.substituted()
    over = reduction.ranges[0]
    if (mean := costs.segment_length(over)) is None or reduction.ranges[1:] or any(o.ranges for o in outputs):
        return None
    subscripts = [s for load in walk.loads(reduction.value) for s in load.subscripts]
    if mean >= _FEWER_THAN_A_VECTOR and not any(walk.mentions(load, [over.index]) for load in walk.loads(*subscripts)):
        return None
    lo, hi, (least, most) = _unclamped(over.lo), _unclamped(over.hi), over.index.bounds
    # Each pair is one unsigned comparison. The price is that the last few rows take the general way.
    longest = min(_LONGEST_PLAIN, (most - least) // 4 + 1)
    usual = *build.within(lo, least, most + 2 - longest), *build.within(build.sub(hi, lo), 1, longest + 1)
    if not walk.is_harmless(lo, hi) or not _checks_pass(usual, over.lo, over.hi):
        return None
    if any(map(context.memory.is_updated, walk.tensors(lo, hi))):  # the second loop tests the rows again
        return None
    ends = walk.rewrite_all([over.lo, over.hi], walk.unchecked)
    if not all(bounds.implies(usual, build.eq(end, plain)) for end, plain in zip(ends, (lo, hi))):
        return None
    work = max(1, costs.point_work(kernel) * mean // costs.likely_length(over))
    tiling = Tiling.of(kernel.outer, tiles.task_points(kernel.points, work))
    return SparseRows(kernel, context, tiling, Range(over.index, lo, hi), build.both(*usual))
