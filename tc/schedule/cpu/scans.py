"""Lays a scan over vector registers. Their lanes take whichever lie closer in memory, steps or columns."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tc.analysis.scans import Scan
from tc.ir import build
from tc.ir.expr import Expr, axis, extent
from tc.ir.kernel import Kernel
from tc.loops import EXCHANGE, Intrinsic, Nest
from tc.options import Cpu
from tc.schedule import scans
from tc.schedule.context import Context
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import VectorEmitter
from tc.schedule.rounding import ceiling
from tc.schedule.scans import Lane, Pass, Team
from tc.schedule.spans import Span, each_point

_TASK_STEPS = 1 << 15  # of single columns
_ENOUGH_TASKS = 4
_MOST_CHUNKS = 64
_SHORTEST_CUT = 32  # tasks' worth of steps, to pay for a second reading
_REGISTERS = 4  # of neighbouring columns


@dataclass(frozen=True)
class VectorScan:
    scan: Scan
    kernel: Kernel
    context: Context[Cpu]
    chunks: int
    contiguous: bool  # the lanes take steps

    def lower(self) -> list[Nest]:
        return [self._nest(work) for work in scans.passes(self.scan, self.chunks, self.contiguous)]

    def tiling(self, work: Pass, lanes: int) -> Tiling:
        columns = ceiling(_TASK_STEPS * work.chunks, work.scan.likely_length)
        width = 1 if self.contiguous else _REGISTERS * lanes
        return Tiling.of(work.scan.columns, max(columns, width), width)

    def _nest(self, work: Pass) -> Nest:
        emitter, scan = VectorEmitter(self.kernel, self.context), work.scan
        tiling = self.tiling(work, emitter.lanes)
        task = axis("task", work.chunks * tiling.count)
        chunk, box = build.unflatten(task, [work.chunks, tiling.count])
        spans = tiling.box(emitter, box)
        chosen = {work.chunk: emitter.let(chunk, "chunk")} if work.chunks > 1 else {}
        if self.contiguous:
            team = Team(emitter.lanes, 1, 4 if scan.likely_length >= 16 * emitter.lanes else 1)
            backwards = any(emitter.stride(access, scan.range.index) == -1 for access in scan.accesses[:1])
            with each_point(emitter, spans) as point, emitter.side_by_side() as lane:
                rank = build.sub(team.size - 1, lane) if backwards else lane
                Lane(emitter, work, team, rank, _exchanged).emit(point | chosen)
        else:
            team, last = Team(1, 4), spans[-1]
            registers = min(_REGISTERS, ceiling(last.most, emitter.lanes))
            with each_point(emitter, spans[:-1]) as point, emitter.side_by_side(registers) as lane:
                column = Lane(emitter, work, team, build.const(0), _exchanged)
                emitter.sweep(last, lane, lambda at: column.emit(point | chosen | {last.index: at}), _TASK_STEPS)
        return emitter.nest(task, f"{work}; a task takes {tiling}; {team}")


def _exchanged(value: Expr, bit: int) -> Expr:
    return Intrinsic(EXCHANGE, (value, build.const(bit)), value.dtype)


def choose(scan: Scan, kernel: Kernel, context: Context[Cpu]) -> VectorScan | None:
    """`None` where a lane for each column, as any loop has, is as good."""
    emitter = VectorEmitter(kernel, context)
    ordered = emitter.in_memory_order(map(Span.whole, scan.columns), scan.accesses)
    scan = replace(scan, columns=tuple(span.index for span in ordered))
    contiguous = scans.is_contiguous(scan, context.memory) or 2 * scan.columns[-1].extent <= emitter.lanes
    whole = VectorScan(scan, kernel, context, 1, contiguous)
    tasks = whole.tiling(Pass(scan, build.const(0)), emitter.lanes).count
    worth = extent(scan.columns) * scan.likely_length // _TASK_STEPS
    chunks = min(_MOST_CHUNKS, worth) // tasks if tasks < _ENOUGH_TASKS and worth > _SHORTEST_CUT else 1
    chunks = min(context.options.split or chunks, scan.likely_length)
    if chunks == 1 and not contiguous and not any(r.drifts for r in scan.recurrences):
        return None
    return replace(whole, chunks=chunks)
