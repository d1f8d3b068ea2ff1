"""Maps, stencils, gathers, scatters and transposes: stores for each point of a box, with no reduction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from tc.analysis import bounds
from tc.analysis.costs import expression_work, point_work
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Cast, Expr, Load, Op, Var, axis
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Range, origins
from tc.loops import Address, Invoke, Nest, Primitive
from tc.options import Cpu
from tc.schedule.context import Context
from tc.schedule.cpu import tiles
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import VectorEmitter, may_repeat
from tc.schedule.emitter import Point
from tc.schedule.rounding import ceiling
from tc.schedule.spans import Span, each_block, each_point, narrowed

_TRANSPOSE = Primitive("tc_transpose", "cpu/transpose.h")
_TRANSPOSE_CYCLES = 3.0  # for a vector
_SIDE = 64  # of a tile that is transposed
_RUN = 256  # narrow elements of each of a few rows, which stay in the first cache once widened
_LARGEST_TRANSPOSED = 1 << 16


def roots_of(outputs: Sequence[Output]) -> list[Expr]:
    """All that the outputs access and compute, with what they write first."""
    return [*(o.written for o in outputs), *(e for output in outputs for e in (output.value, output.predicate))]


@dataclass(frozen=True)
class BoxMap:
    """The lanes lie `along` one span. The `turned` loads are contiguous `across` another, and are transposed first."""

    outputs: tuple[Output, ...]
    loops: tuple[Span, ...]
    along: Span | None = None
    across: Span | None = None
    turned: tuple[Expr, ...] = ()  # loads of 32 bits, or of fewer that are widened to 32
    cycles: float = 1.0  # for each point

    @classmethod
    def of(
        cls, emitter: VectorEmitter, spans: Sequence[Span], outputs: Sequence[Output], serial: Sequence[Var] = ()
    ) -> BoxMap:
        """The points of the `serial` axes are run in order."""
        roots = roots_of(outputs)
        ordered = emitter.in_memory_order(spans, [*(o.written for o in outputs), *walk.loads(*roots)])
        free, values = emitter.joined([s for s in ordered if s.index not in serial], roots)
        loops = [*(s for s in spans if s.index in serial), *free]
        placed = tuple(output.at(values) for output in outputs)
        choices = [cls._along(emitter, loops, span, placed) for span in reversed(free)]
        for span in free:
            if period := _period(span, placed):  # as in upsampling: for each residue, the reads are contiguous
                slow = Span.whole(axis(f"{span.index.name} / {period}", span.index.extent // period))
                first = build.mul(slow.index, period)
                copies = tuple(o.at({span.index: build.add(first, n)}) for o in placed for n in range(period))
                choice = cls._along(emitter, [slow if s is span else s for s in loops], slow, copies)
                choices.append(replace(choice, cycles=choice.cycles / period))
        return min(choices, key=lambda choice: choice.cycles, default=cls(placed, tuple(loops)))

    @classmethod
    def _along(cls, emitter: VectorEmitter, loops: Sequence[Span], along: Span, outputs: tuple[Output, ...]) -> BoxMap:
        roots = roots_of(outputs)
        unguarded = [o.value for o in outputs if o.predicate is build.TRUE]
        scattered = [
            (node, load)
            for node in walk.nodes(*unguarded, children=walk.always_evaluated)
            if (load := _in_words(node))
            and along.most >= emitter.lanes
            and not walk.loads(*load.subscripts)
            and not walk.has_checks(load)
            and not emitter.memory.is_updated(load.tensor)
            and abs(emitter.stride(load, along.index) or 0) >= 4
        ]
        groups = [
            (span, tuple(node for node, load in scattered if emitter.stride(load, span.index) == 1))
            for span in loops
            if span.most >= 4
        ]
        across, turned = max([(None, ()), *groups], key=lambda group: len(group[1]))
        known: dict[Expr, float] = {walk.loads(e)[0]: _TRANSPOSE_CYCLES + isinstance(e, Cast) for e in turned}
        known.update({o.written: 3.0 * emitter.lanes for o in outputs if emitter.stride(o.written, along.index) != 1})
        rest = tuple(span for span in loops if span is not along and span is not across)
        return cls(outputs, rest, along, across, turned, emitter.cycles(along, roots, known))

    def emit(self, emitter: VectorEmitter, repeatable: bool = True) -> None:
        if not self.outputs:  # as after a reduction that is there only for its checks
            return
        with each_point(emitter, self.loops) as point:
            outputs = [output.at(point) for output in self.outputs]
            if self.along is None:
                emitter.store(outputs)
            elif self.across is None:
                _sweep(emitter, self.along, outputs, repeatable)
            else:
                self._transposed(emitter, point, self.along, self.across, repeatable)

    def _transposed(self, emitter: VectorEmitter, point: Point, along: Span, across: Span, repeatable: bool) -> None:
        def widen(target: Load, source: Expr, along: Span, across: Span) -> None:
            with each_block(emitter, [along], emitter.lanes) as (few,), each_block(emitter, [across], _RUN) as (run,):
                wide = Load(emitter.buffer("wide", source.dtype, [few.most], [run.most]), (few.position, run.position))
                copy = Output.of(wide.tensor, wide.subscripts, source, self.outputs[0].statement.origin)
                with each_point(emitter, [few]) as row:
                    _sweep(emitter, run, [copy.at({**point, **row})], True)
                transpose(target, wide, few, run)

        def transpose(target: Load, source: Expr, along: Span, across: Span) -> None:
            if not isinstance(source, Load):
                return widen(target, source, along, across)
            corner = {**point, along.index: along.start, across.index: across.start}
            arguments: list[Expr] = []
            for access, slow in ((target, across), (source, along)):
                placement = emitter.place(access.tensor)
                offset = placement.offset(walk.rewrite_all(access.subscripts, given=corner)).expr()
                stride = build.const(emitter.stride(access, slow.index) or 0)
                arguments += [Address(placement.array, offset, access is target), stride]
            emitter.emit(Invoke(_TRANSPOSE, (*arguments, along.count, across.count)))

        first = self.outputs[0]
        is_copy = len(self.outputs) == 1 and first.value in self.turned and first.tensor in emitter.local
        if is_copy and first.predicate is build.TRUE and emitter.stride(first.written, along.index) == 1:
            transpose(first.written, self.turned[0], along, across)
            return
        with each_block(emitter, [across, along], _LARGEST_TRANSPOSED) as (rows, columns):
            staged: Point = {}
            for load in self.turned:
                tile = emitter.buffer("turned", load.dtype, [rows.most], [columns.most])
                staged[load] = copy = Load(tile, (rows.position, columns.position))
                transpose(copy, load, columns, rows)
            with each_point(emitter, [rows]) as row:
                _sweep(emitter, columns, [o.at(staged).at({**point, **row}) for o in self.outputs], repeatable)


def _in_words(node: Expr) -> Load | None:
    """The load whose value this is, in 32 bits."""
    load = node.value if isinstance(node, Cast) and node.value.dtype.bytes < 4 else node
    return load if isinstance(load, Load) and node.dtype.bytes == 4 else None


def _period(span: Span, outputs: Sequence[Output]) -> int | None:
    """A small number that the index of a whole axis is divided by, and that divides its length."""
    if build.known(span.start) != 0 or span.index.within != (0, build.known(span.count)):
        return None
    divisions = (e for e in walk.nodes(*roots_of(outputs)) if isinstance(e, Op) and e.name in ("div", "mod"))
    divisors = {
        build.known(e.args[1]) for e in divisions if e.dtype is I64 and span.index in build.linear(e.args[0]).terms
    }
    length = span.index.extent
    return next((n for n in (4, 3, 2) if n in divisors and length % n == 0 and length > n), None)


def _sweep(emitter: VectorEmitter, span: Span, outputs: Sequence[Output], repeatable: bool) -> None:
    lists = [list(takewhile(lambda c: not c.checked, build.conjuncts(o.predicate))) for o in outputs]
    common = [c for c in lists[0] if all(c in own for own in lists)]
    live, rest = bounds.clipped(Range.of(span.index), common) if span.index.bounds[0] == 0 else (None, common)
    if live and len(rest) < len(common):
        span = narrowed(emitter, span, live)
        outputs = [output.at({c: build.TRUE for c in common if c not in rest}) for output in outputs]

    def store(index: Expr) -> None:
        emitter.store([output.at({span.index: index}) for output in outputs])

    registers = min(emitter.options.unroll or 1, ceiling(span.most, emitter.lanes))
    with emitter.side_by_side(registers) as lane:
        emitter.sweep(span, lane, store, expression_work(*roots_of(outputs)), repeatable)


@dataclass(frozen=True)
class Pointwise:
    kernel: Kernel
    context: Context[Cpu]
    tiling: Tiling

    def lower(self) -> list[Nest]:
        kernel, emitter, task = self.kernel, VectorEmitter(self.kernel, self.context), self.tiling.task()
        emitter.comment(origins(kernel.statements))
        spans = tiles.live_box(emitter, self.kernel, self.tiling, task)
        box = BoxMap.of(emitter, spans, kernel.substituted()[1], tiles.colliding_axes(kernel))
        if box.along and not box.turned:
            emitter.bypass_cache(kernel, box.outputs, box.along)
        box.emit(emitter, may_repeat(emitter, kernel))
        along = f", in vectors along {box.along.index.name}" if box.along else ""
        return [emitter.nest(task, f"{'transpose' if box.turned else 'map'}: a task takes {self.tiling}{along}")]


def choose(kernel: Kernel, context: Context[Cpu]) -> Pointwise:
    """For a kernel with no reduction and no inner axes."""
    emitter, outputs = VectorEmitter(kernel, context), kernel.substituted()[1]
    accesses = [*(o.written for o in outputs), *walk.loads(*roots_of(outputs))]
    fixed = Tiling({a: a.extent for a in tiles.colliding_axes(kernel)})
    axes = [
        s.index for s in emitter.in_memory_order(map(Span.whole, kernel.outer), accesses) if s.index not in fixed.sizes
    ]
    capacity = tiles.task_points(kernel.points, point_work(kernel))
    crossing = [a for a in axes[:-1] for x in accesses if emitter.stride(x, a) == 1 and emitter.stride(x, axes[-1])]
    if crossing:  # what is read down its columns is read a few lines at a time
        fixed |= Tiling.of(crossing[:1], _SIDE, 16)
        capacity = max(capacity, _SIDE * fixed.size)
    free = [a for a in axes if a not in fixed.sizes]
    return Pointwise(kernel, context, fixed | Tiling.of(free, max(_SIDE, capacity // fixed.size), 16))
