"""Matrix products, convolutions and their kin: packed operands, a register micro-kernel and a fused epilogue.

A task has a box of the batch, the rows and the columns. Boxes keep the kernel's own axes, so packing and the epilogue
are ordinary maps; only the micro-kernel sees flat rows and columns. The lanes lie along the columns.

    for each block of the depth
        pack the right operands as [depth][columns], and the left ones as [rows][depth] unless they serve in place
        for each few rows, for each few vectors of columns
            totals[rows][columns] += the block's terms, summed in registers
    store the outputs, from the totals
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tc.analysis.contraction import Contraction
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor
from tc.ir.factors import poisoned
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Range, Reduce, identity, origins
from tc.loops import IN_REGISTER, Element, Intrinsic, Nest
from tc.options import Cpu
from tc.schedule import serial
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.cpu import pairs, tiles
from tc.schedule.cpu.maps import BoxMap
from tc.schedule.cpu.panels import Overlap, Panel
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import LINE_BYTES, VectorEmitter, may_repeat
from tc.schedule.emitter import Point
from tc.schedule.rounding import rounded_up
from tc.schedule.spans import Span, each_point, live_part, narrowed


@dataclass(frozen=True)
class Packed:
    kernel: Kernel
    context: Context[Cpu]
    contraction: Contraction
    batch: Tiling
    rows: Tiling
    columns: Tiling
    depth: Tiling
    in_place: frozenset[Expr]  # the left operands that are not packed
    height: int  # rows of the micro-kernel
    registers: int  # and its vectors of columns

    @property
    def tasks(self) -> Tiling:
        return self.batch | self.rows | self.columns

    def lower(self) -> list[Nest]:
        emitter, task = VectorEmitter(self.kernel, self.context), self.tasks.task()
        work = _Task(self, emitter, self.tasks.box(emitter, task))
        work.emit()
        micro = f"{self.height} rows x {self.registers} vectors in registers"
        micro += ", by pairs" * work.is_paired
        micro += "; windows share rows" * any(panel.halo for panel in (*work.left.values(), *work.right.values()))
        return [emitter.nest(task, f"contraction: a task takes {self.tasks}, {self.depth} at a time, {micro}")]


def _points(spans: Sequence[Span]) -> Expr:
    """Only the first span that is longer than 1 can be ragged, so a box's points are the first of a whole one's."""
    total: Expr = build.const(1)
    for span in spans:
        total = build.mul(total, span.count)
    return total


def _narrow(emitter: VectorEmitter, side: list[Span], conditions: Sequence[Expr], box: Sequence[Span]) -> Expr:
    """Keeps the live part of each span that may be ragged, and tells how many points now come before the side."""
    for n, whole in enumerate(side):
        side[n] = live_part(emitter, whole, conditions, box)
        if whole.most > 1:
            return build.mul(build.sub(side[n].start, whole.start), math.prod(span.most for span in side[n + 1 :]))
    return build.const(0)


def _is_dense(spans: Sequence[Span], tiling: Tiling) -> bool:
    """Whether their points are the first of a whole box's."""
    inner = [span for span in spans if tiling.sizes[span.index] > 1][1:]
    return all(build.known(span.count) == tiling.sizes[span.index] for span in inner)


def _second_row(panel: Tensor, axes: int) -> Load:
    """Where it starts, in a panel whose rows have so many axes."""
    return Load(panel, tuple(build.const(int(n == axes - 1)) for n in range(len(panel.shape))))


def _own(tensor: Tensor, spans: Sequence[Span]) -> Load:
    return Load(tensor, tuple(span.position for span in spans))


class _Task:
    def __init__(self, mapping: Packed, emitter: VectorEmitter, box: Sequence[Span]) -> None:
        self.mapping, self.emitter, self.contraction = mapping, emitter, mapping.contraction
        self.batch, self.rows, self.columns = (
            [span for span in box if span.index in tiling.sizes]
            for tiling in (mapping.batch, mapping.rows, mapping.columns)
        )
        for side in (self.rows, self.columns):
            _narrow(emitter, side, mapping.kernel.needed, box)
        self.is_paired = False
        self.stored = [*self.rows, *self.columns]
        # The totals may be needed in less than is stored, as under a triangle of zeros.
        needed = [c for c in self.contraction.needed if c not in mapping.kernel.needed]
        self.shifts = [_narrow(emitter, side, needed, box) for side in (self.rows, self.columns)]
        self.width = mapping.registers * emitter.lanes
        self.pitch = rounded_up(mapping.columns.size, self.width)
        rows, columns = (list(t.sizes.values()) for t in (mapping.rows, mapping.columns))
        spare = self.width * (build.known(self.shifts[1]) != 0)
        self.totals = [
            emitter.buffer(a.statement.target.name, a.statement.target.dtype, rows, columns, self.pitch + spare)
            for a in self.contraction.accumulations
        ]
        # Each lane becomes NaN if any total in it is not finite.
        inexact = [] if self.contraction.is_exact else [t.dtype for t in self.totals if t.dtype.is_float]
        self.probes = [emitter.shared("probe", dtype, self.width, LINE_BYTES) for dtype in dict.fromkeys(inexact)]
        packed = [operand for operand in self.contraction.left if operand not in mapping.in_place]
        self.left = {e: self._panel("left", e, mapping.rows, mapping.depth, mapping.depth.size) for e in packed}
        self.right = {
            e: self._panel("right", e, mapping.depth, mapping.columns, self.pitch) for e in self.contraction.right
        }

    def _panel(self, name: str, operand: Expr, lines: Tiling, line: Tiling, pitch: int) -> Panel:
        c, mapping = self.contraction, self.mapping
        overlap = Overlap.of(operand, lines, line, is_whole=not (c.live or c.needed or mapping.kernel.needed))
        is_paired = pairs.applies(c, mapping.context.target, self.emitter)  # pairs are made from every line
        return Panel(self.emitter, name, operand, (lines, line), pitch, None if is_paired else overlap)

    def emit(self) -> None:
        emitter, mapping = self.emitter, self.mapping
        self._clear_padding()
        with emitter.when(build.lt(0, _points(self.stored))), each_point(emitter, self.batch) as point:
            emitter.comment(origins(a.statement for a in self.contraction.accumulations))
            self._start()
            with emitter.when(build.lt(0, _points([*self.rows, *self.columns]))):
                self._blocks(point)
            emitter.comment(origins(mapping.kernel.maps_and_updates))
            self._finish(point)

    def _start(self) -> None:
        """A range may leave no block to write the totals first."""
        emitter = self.emitter
        for accumulation, totals in zip(self.contraction.accumulations, self.totals if self.contraction.live else ()):
            array, start = emitter.place(totals).array, identity(accumulation.statement.op, totals.dtype)
            with emitter.loop("n", 0, array.size // emitter.lanes) as n, emitter.side_by_side() as lane:
                emitter.assign(element(array, build.add(build.mul(n, emitter.lanes), lane)), start)
        for probe in self.probes:
            with emitter.side_by_side(self.mapping.registers) as lane:
                emitter.assign(element(probe, lane), build.const(0, probe.dtype))

    def _blocks(self, point: Point) -> None:
        emitter, tiling = self.emitter, self.mapping.depth
        box = [*self.rows, *self.columns]
        live = [live_part(emitter, Span.whole(k), self.contraction.live, box, point) for k in tiling.sizes]
        size, inner = tiling.sizes[live[0].index], math.prod(tiling.counts[1:])
        first, end = build.div(live[0].start, size), build.div_up(build.add(live[0].start, live[0].count), size)
        with emitter.loop(
            "block", build.mul(first, inner), build.mul(build.op("min", end, tiling.counts[0]), inner)
        ) as block:
            depth = [
                narrowed(emitter, span, Range(span.index, own.start, build.add(own.start, own.count)))
                if own != Span.whole(span.index)
                else span
                for span, own in zip(tiling.box(emitter, block), live)
            ]
            with emitter.when(build.lt(0, _points(depth))):
                for panel in self.right.values():
                    self._pack(panel, [*depth, *self.columns], point)
                for panel in self.left.values():
                    self._pack(panel, [*self.rows, *depth], point)
                self._block(point, depth, build.TRUE if self.contraction.live else build.lt(0, block))

    def _block(self, point: Point, depth: Sequence[Span], continues: Expr) -> None:
        emitter, mapping = self.emitter, self.mapping
        is_paired: Expr = build.FALSE
        applies = pairs.applies(self.contraction, mapping.context.target, emitter)
        self.is_paired = applies and _is_dense(depth, mapping.depth)
        if self.is_paired:
            words = pairs.Pairs(emitter, self.contraction, mapping.rows.size, self.pitch, mapping.depth.size)
            left = {e: _second_row(panel.tensor, len(self.rows)) for e, panel in self.left.items()}
            right = {e: _second_row(panel.tensor, len(depth)) for e, panel in self.right.items()}
            columns = build.mul(build.div_up(_points(self.columns), self.width), self.width)
            is_paired = words.fill(left, right, _points(self.rows), columns, _points(depth))
            with emitter.when(is_paired):
                self._multiply(point, depth, continues, words)
        with emitter.when(build.op("not", is_paired)):
            self._multiply(point, depth, continues)

    def _clear_padding(self) -> None:
        """The columns past the last are computed and ignored, and a subnormal left there could make that slow."""
        emitter, count = self.emitter, _points(self.columns)
        last = build.mul(build.div(count, self.width), self.width)
        with emitter.when(build.lt(0, build.mod(count, self.width))):
            for panel in self.right.values():
                placement, depth = emitter.place(panel.tensor), self.mapping.depth
                with emitter.loop("row", 0, panel.lines) as row, emitter.side_by_side(self.mapping.registers) as lane:
                    offset = build.add(build.mul(row, placement.strides[len(depth.sizes) - 1]), last, panel.halo, lane)
                    emitter.assign(element(placement.array, offset), build.const(0, panel.tensor.dtype))

    def _pack(self, panel: Panel, spans: Sequence[Span], point: Point) -> None:
        box, place, value = panel.filling(spans, point)
        BoxMap.of(self.emitter, box, [packing(self.contraction, place, value)]).emit(self.emitter)

    def _multiply(self, point: Point, depth: Sequence[Span], continues: Expr, words: pairs.Pairs | None = None) -> None:
        emitter, height = self.emitter, self.mapping.height
        statements = [a.statement for a in self.contraction.accumulations]
        count = _points(self.rows)
        with emitter.loop("rows", 0, build.div_up(count, height)) as group:
            # Past the last row, the micro-kernel repeats it.
            wanted = (build.add(build.mul(group, height), n) for n in range(height))
            rows = [emitter.coordinate(build.op("min", row, build.sub(count, 1)), "row") for row in wanted]
            points = [{**point, **self._row_point(row)} for row in rows]
            vectors = build.div_up(_points(self.columns), self.width)
            with emitter.loop("columns", 0, vectors) as n, emitter.side_by_side(self.mapping.registers) as lane:
                column = build.add(build.mul(n, self.width), lane)
                starts = [(s.target.name, identity(s.op, s.target.dtype)) for s in statements]
                cells = [[emitter.mutable(*start) for start in starts] for _ in rows]
                if words:
                    words.accumulate(cells, rows, column, _points(depth))
                else:
                    self._micro_kernel(cells, point, points, column, depth)
                self._keep(cells, rows, column, continues)
                for probe in self.probes:
                    own = (total for totals in cells for total in totals if total.dtype is probe.dtype)
                    emitter.assign(element(probe, lane), emitter.value(poisoned(element(probe, lane), own)))

    def _row_point(self, row: Expr) -> Point:
        positions = build.unflatten(row, list(self.mapping.rows.sizes.values()))
        return {s.index: build.add(s.start, self.emitter.let(p, s.index.name)) for s, p in zip(self.rows, positions)}

    def _micro_kernel(
        self,
        cells: Sequence[Sequence[Element]],
        point: Point,
        rows: Sequence[Point],
        column: Expr,
        depth: Sequence[Span],
    ) -> None:
        """Each row has a register among the `cells` for each accumulation."""
        emitter, contraction = self.emitter, self.contraction
        flat = [*[build.const(0)] * (len(self.columns) - 1), column]
        right = {e: panel.at([*(span.position for span in depth), *flat]) for e, panel in self.right.items()}
        positions = [span.position for span in (*self.rows, *depth)]
        left = {e: self.left[e].at(positions) if e in self.left else e for e in contraction.left}
        steps, joined = emitter.joined(depth, [*left.values(), *right.values()])
        with each_point(emitter, steps, self.mapping.context.options.unroll or 9) as step:
            at = {**joined, **step}
            vectors = emitter.values(walk.rewrite_all(right.values(), given=at))
            shared = {e: emitter.let(Intrinsic(IN_REGISTER, (v,), v.dtype), "right") for e, v in zip(right, vectors)}
            for row, totals in zip(rows, cells):
                own = dict(zip(left, emitter.values(walk.rewrite_all(left.values(), given={**row, **at}))))
                for accumulation, total in zip(contraction.accumulations, totals):
                    emitter.assign(total, emitter.value(accumulation.step(total, {**point, **shared, **own})))

    def _keep(self, cells: Sequence[Sequence[Element]], rows: Sequence[Expr], column: Expr, continues: Expr) -> None:
        """Everything is read before anything is written, because a row may be there twice."""
        emitter = self.emitter
        places: list[tuple[Reduce, Element, Element]] = []
        for row, totals in zip(rows, cells):
            for accumulation, tensor, total in zip(self.contraction.accumulations, self.totals, totals):
                placement = emitter.place(tensor)
                pitch = placement.strides[len(self.rows) - 1]
                offset = build.add(build.mul(build.add(row, self.shifts[0]), pitch), self.shifts[1], column)
                places.append((accumulation.statement, element(placement.array, offset), total))
        with emitter.when(continues):
            for statement, kept, total in places:
                emitter.assign(total, build.op(statement.op, kept, total))
        for _, kept, total in places:
            emitter.assign(kept, total)

    def _finish(self, point: Point) -> None:
        emitter, kernel = self.emitter, self.mapping.kernel
        totals = [_own(tensor, self.stored) for tensor in self.totals]
        outputs = [output.at(point) for output in finished(kernel, self.contraction, totals)]
        suspect = emitter.mutable("suspect", build.FALSE) if self.probes else build.FALSE
        for probe in self.probes:
            with emitter.loop("n", 0, probe.size) as n, emitter.when(build.op("isnan", element(probe, n))):
                emitter.assign(suspect, build.TRUE)  # type: ignore[arg-type]
        with emitter.when(build.op("not", suspect)):
            box = BoxMap.of(emitter, self.stored, outputs, tiles.colliding_axes(kernel))
            box.emit(emitter, may_repeat(emitter, kernel))
        if self.probes:
            with emitter.when(suspect), each_point(emitter, self.stored) as at:
                self._repair({**point, **at}, totals, outputs)

    def _repair(self, point: Point, totals: Sequence[Load], outputs: Sequence[Output]) -> None:
        emitter, kernel = self.emitter, self.mapping.kernel
        floats = [total for total in totals if total.dtype.is_float]
        wrong = [build.op("isnan", build.mul(total, 0)) for total in walk.rewrite_all(floats, given=point)]
        is_needed = walk.substitute(build.both(*self.contraction.needed), point)
        is_wrong = emitter.let(emitter.value(build.both(is_needed, build.either(*wrong))), "is_wrong")
        with emitter.when(is_wrong):
            serial.repair_point(emitter, kernel, {a: point[a] for a in kernel.outer})
        with emitter.when(build.op("not", is_wrong)):
            emitter.store([output.at(point) for output in outputs])


def finished(kernel: Kernel, contraction: Contraction, totals: Sequence[Expr]) -> list[Output]:
    """The kernel's outputs, in terms of the totals."""
    results: Point = {a.statement.element: a.finish(total) for a, total in zip(contraction.accumulations, totals)}
    return [output.at(results) for output in kernel.substituted()[1]]


def packing(contraction: Contraction, place: Load, operand: Expr) -> Output:
    return Output.of(place.tensor, place.subscripts, operand, contraction.accumulations[0].statement.origin)
