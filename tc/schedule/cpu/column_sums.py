"""Rows whose columns are summed too. A task keeps its sums in cache, and writes them out when its rows are done."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tc.analysis.column_sums import ColumnSums
from tc.ir import build
from tc.ir.expr import Tensor
from tc.ir.kernel import Output
from tc.ir.program import Map
from tc.loops import Nest
from tc.options import Cpu
from tc.schedule.context import Context
from tc.schedule.cpu import maps, rows
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import LINE_BYTES, VectorEmitter
from tc.schedule.memory import Placement
from tc.schedule.spans import Span

_TASKS = 16
_FEWEST_ROWS, _MOST_ROWS = 16, 256  # of a task: its sums are then much less than it reads, and do not drift
_CACHED_BYTES = 256 << 10  # of the sums


@dataclass(frozen=True)
class SummedRows:
    found: ColumnSums
    context: Context[Cpu]
    tiling: Tiling
    partials: list[Tensor]

    def lower(self) -> list[Nest]:
        kernel, task, (column,) = self.found.rows, self.tiling.task(), self.found.sums.outer
        emitter = VectorEmitter(kernel, self.context)
        totals = {term: Tensor(term.name, term.dtype, (column.extent,)) for term in self.found.terms}
        for term, total in totals.items():  # each row's term is written over the total that it includes
            array = emitter.shared(total.name, total.dtype, total.size, LINE_BYTES)
            emitter.local[total] = Placement(array, (1,))
            emitter.local[term] = Placement(array, (*(0 for _ in kernel.outer), 1))
        phases = [
            replace(s, value=build.add(build.load(totals[s.target], [column]), s.value))
            if isinstance(s, Map) and s.target in totals
            else s
            for s in kernel.statements
        ]

        def store(outputs: list[Output]) -> None:
            maps.BoxMap.of(emitter, [Span.whole(column)], outputs).emit(emitter, True)

        origin = phases[-1].origin
        store([Output.of(total, [column], build.const(0, total.dtype), origin) for total in totals.values()])
        sweep = replace(rows.choose(replace(kernel, phases=tuple(phases)), self.context), tiling=self.tiling)
        sweep.emit(emitter, task, repeatable=False)
        at, pairs = [build.subscript(task), column], zip(self.partials, totals.values())
        store([Output.of(parts, at, build.load(total, [column]), origin) for parts, total in pairs])
        return [emitter.nest(task, f"{sweep.describe()}, and sums their columns")]


def choose(found: ColumnSums, context: Context[Cpu]) -> SummedRows | None:
    count, parts = found.rows.points, context.options.split
    if sum(term.dtype.bytes for term in found.terms) * found.width > _CACHED_BYTES:
        return None
    if not parts and count < _FEWEST_ROWS * _TASKS // 2:
        return None
    share = -(-count // parts) if parts else max(count // _TASKS, _FEWEST_ROWS)
    tiling = Tiling.of(found.rows.outer, min(share, _MOST_ROWS))
    return SummedRows(found, context, tiling, found.partials(tiling.count))
