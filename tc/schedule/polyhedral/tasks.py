"""A scheduled nest on a CPU: tiles to tasks, points to the lanes of vectors, footprints in the task's own memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tc.analysis.costs import expression_work
from tc.ir import build, walk
from tc.ir.expr import Expr, Tensor
from tc.ir.kernel import Kernel
from tc.ir.program import Reduce, statements
from tc.loops import For, Nest
from tc.options import Cpu
from tc.poly.region import touched
from tc.poly.tree import Band, Launch, Run, Tree
from tc.schedule.context import Context
from tc.schedule.cpu import rows
from tc.schedule.cpu.vectors import VectorEmitter
from tc.schedule.emitter import Point
from tc.schedule.memory import Placement
from tc.schedule.polyhedral.lowering import Lowering, lane_accesses, runs, terms, tile_counts, volume_of
from tc.schedule.spans import Span

_MOST_TASKS = 1 << 16
_FEWEST_LANES = 3
_LARGEST_VECTOR_BODY = 1500  # operations
_SHORTEST_ROW = 16  # terms of a reduction that pay for merging the lanes


def lower(launch: Launch, kernel: Kernel, context: Context[Cpu], mapping: str) -> Nest:
    tasks = _Tasks(kernel, context, launch, tile_counts(launch.body, _MOST_TASKS))
    tasks.sequence(launch.body, {})
    return replace(tasks.emitter.nest(tasks.block, mapping), name="nest")


def _values(body: Iterable[Tree]) -> list[Expr]:
    return [walk.substitute(s.value, run.point) for run in runs(body) for s in statements(run.actions)]


class _Tasks(Lowering):
    emitter: VectorEmitter

    def __init__(self, kernel: Kernel, context: Context[Cpu], launch: Launch, counts: Sequence[int]) -> None:
        super().__init__(VectorEmitter(kernel, context), launch, counts)
        self.context = context
        self.in_lanes = False

    def footprint(self, tensor: Tensor, users: Sequence[Tree]) -> Placement:
        """It is transposed or skewed so that the lanes of the busiest access to it are neighbours."""
        directions = Counter(
            tuple(build.linear(subscript).terms.get(lane, 0) for subscript in access.subscripts)
            for access, lane in lane_accesses(users, tensor)
        )
        direction = max((d for d in directions if any(d)), key=directions.__getitem__, default=())
        unit = next((n for n, step in enumerate(direction) if abs(step) == 1), None)
        if unit is None or any(step * direction[unit] > 0 for step in direction[unit + 1 :] + direction[:unit]):
            unit, direction = len(tensor.shape) - 1, (0,) * len(tensor.shape)
        skews = [0 if n == unit else abs(step) for n, step in enumerate(direction)]
        rows = [length + skew * (tensor.shape[unit] - 1) for length, skew in zip(tensor.shape, skews)]
        others = [n for n in range(len(rows)) if n != unit]
        buffer = self.emitter.buffer(tensor.name, tensor.dtype, [rows[n] for n in others], tensor.shape[unit:][:1])
        array, given = self.emitter.place(buffer).array, dict(zip(others, self.emitter.place(buffer).strides))
        given[unit] = 1 + sum(skews[n] * given[n] for n in others)
        return Placement(array, tuple(given[n] for n in range(len(rows))))

    def points(self, band: Band, at: Point) -> None:
        emitter = self.emitter
        registers = self._registers(band)
        if not registers:
            with self.in_order(band.lines, at, 4 if band.is_copy else None) as inside:
                self.sequence(band.body, inside)
            return
        *outer, line = band.lines
        with self.in_order(outer, at) as inside:
            guard, lo, hi = self.ends(line, inside)
            with emitter.when(guard):
                start, count = emitter.coordinate(lo, f"{line.index.name}_first"), build.op("max", build.sub(hi, lo), 0)
                count = emitter.let(build.op("min", count, line.width) if line.width else count, "count")
                self.in_lanes = True
                with emitter.side_by_side(registers) as lane:

                    def run(index: Expr) -> None:
                        self.sequence(band.body, {**inside, line.index: index})

                    emitter.sweep(Span(line.index, start, count), lane, run, _LARGEST_VECTOR_BODY)
                self.in_lanes = False

    def _registers(self, band: Band) -> int:
        """How many vectors of points run side by side; 0 for no vectors."""
        work, width = expression_work(*_values(band.body)), volume_of(band.lines[-1:])
        if width < _FEWEST_LANES or work > _LARGEST_VECTOR_BODY or self.context.options.vector == 1:
            return 0
        if band.is_copy:
            moves = (a for run in runs(band.body) for a in touched(run.actions))
            return int(all(self.emitter.stride(access, band.lines[-1].index) == 1 for access in moves))
        reductions = [(run, a) for run in runs(band.body) for a in run.actions if isinstance(a, Reduce)]
        across = Span(band.lines[-1].index, build.const(0), build.const(width))
        for run, reduction in reductions:
            term, last = walk.substitute(reduction.value, run.point), reduction.ranges[-1]
            along = Span(last.index, build.const(0), build.const(terms(last)))
            if self._is_row(reduction) and self._cycles(along, term) < self._cycles(across, term):
                return 0
        if not reductions and all(isinstance(node, Run) for node in band.body):
            return 1
        most = self.context.options.unroll or (8 if work <= 8 else 4 if work <= 40 else 1)  # to hide a chain's latency
        return next(n for n in (8, 4, 2, 1) if n == 1 or (n <= most and width % (n * self.emitter.lanes) == 0))

    def _cycles(self, span: Span, term: Expr) -> float:
        scalars: dict[Expr, float] = {load: 0.0 for load in walk.loads(term) if not load.subscripts}
        return self.emitter.cycles(span, [term], scalars)

    def _is_row(self, reduction: Reduce) -> bool:
        """Whether the lanes could lie along its terms."""
        long = len(reduction.ranges) == 1 and terms(reduction.ranges[0]) >= _SHORTEST_ROW
        return long and self.context.options.vector != 1 and expression_work(reduction.value) <= _LARGEST_VECTOR_BODY

    def reduce(self, reduction: Reduce, point: Point) -> None:
        """With the lanes free, a reduction is a kernel for the mapping of rows, whose one task is written out here."""
        if self.in_lanes or not self._is_row(reduction):
            super().reduce(reduction, point)
            return
        emitter, moved = self.emitter, replace(reduction, needed=build.TRUE).rewritten(given=point)
        views = {t: Tensor(t.name, t.dtype, t.shape) for t in (reduction.target, *walk.tensors(*moved.expressions))}
        for tensor, view in views.items():
            emitter.memory.keep(view, emitter.place(tensor))
        moved = replace(moved.rewritten(walk.loading(views)), target=views[reduction.target])
        (nest,) = rows.choose(Kernel((), (moved,), frozenset({moved.target})), self.context).lower()
        emitter.emit(For(nest.block, build.const(0), build.const(nest.block.extent), 1, nest.body))
