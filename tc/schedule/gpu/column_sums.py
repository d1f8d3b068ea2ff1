"""Rows whose columns are summed too. A team takes row after row, and each thread keeps its sums in registers."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tc.analysis.column_sums import ColumnSums
from tc.ir import build, walk
from tc.ir.expr import Tensor
from tc.ir.kernel import Output
from tc.ir.program import expressions
from tc.loops import Barrier, Nest
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.gpu.accesses import heavy, widest_vector
from tc.schedule.gpu.teams import Lowering, Teams, kept
from tc.schedule.gpu.tiling import Tiling
from tc.schedule.gpu.warps import WARP
from tc.schedule.gpu.work import Work
from tc.schedule.rounding import ceiling, power_of_two

_USUAL_WORDS, _MOST_WORDS = 48, 96  # registers for a thread's share of a row, and its sums
_LARGEST_TEAM = 512
_RESIDENT_THREADS = 1024  # on a multiprocessor, when each has so many registers
_FEWEST_ROWS, _MOST_ROWS = 8, 256  # of a team: its sums are then much less than it reads, and do not drift
_LARGEST_UNROLLED = 8000  # nodes in a thread's code for one row


@dataclass(frozen=True)
class SummedRows:
    teams: Teams
    terms: tuple[Tensor, ...]
    partials: list[Tensor]  # a row for each team of the grid

    def lower(self) -> list[Nest]:
        return [_Summing(self).run()]


class _Summing(Lowering):
    def __init__(self, mapping: SummedRows) -> None:
        self.partials, self.parts = mapping.partials, mapping.partials[0].shape[0]
        super().__init__(mapping.teams, self.parts)
        self.terms = [output for output in self.work.outputs if output.tensor in mapping.terms]

    def run(self) -> Nest:
        emitter, teams, whole = self.emitter, self.teams, self.work
        stores = replace(whole, outputs=tuple(output for output in whole.outputs if output not in self.terms))
        slots = self._sweep(self.terms[0].ranges)[1]
        count = sum(len(slot.positions) for slot in slots)
        cells = [emitter.mutable("sum", build.const(0, t.tensor.dtype)) for t in self.terms for _ in range(count)]
        with emitter.loop("turn", 0, ceiling(teams.tiling.count, self.parts), unroll=1) as turn:
            self.take(build.add(self.number, build.mul(turn, self.parts)))
            self.reduce()
            self.work = stores
            terms = [store.value for store in self._stores(self.terms, slots)]
            later = self._later(len(whole.passes))
            for cell, term in zip(cells, emitter.values(terms, self.known, keep=[*terms, *kept(terms, later)])):
                emitter.assign(cell, build.select(self.active, build.add(cell, term), cell))
            self._outputs()
            if whole.monoids and teams.team > WARP:  # the next row's totals go where these are being read
                emitter.emit(Barrier())
        remaining = iter(cells)
        for output, parts in zip(self.terms, self.partials):
            origin = output.statement.origin
            for slot in slots:
                with emitter.when(slot.active):
                    emitter.store(
                        [Output.of(parts, (self.number, at), next(remaining), origin) for at in slot.positions]
                    )
        mapping = f"{teams.describe()}, and sums the columns of its rows"
        return Nest("reduce", self.block, self.thread, emitter.finish(), mapping)


def choose(found: ColumnSums, context: Context[Gpu]) -> SummedRows | None:
    work, options, (column,) = Work.of(found.rows), context.options, found.sums.outer
    assert work is not None
    terms = [output.value for output in work.outputs if output.tensor in found.terms]
    operands = [load for load in work.reads(*terms) if walk.mentions(load, [column])]
    run = widest_vector(context.memory, heavy(operands), [column], options.vector or 16) if operands else 1
    streamed = {load.tensor for load in (*work.streamed, *operands)}
    words = sum(max(1, tensor.dtype.bytes // 4) for tensor in (*streamed, *found.terms))
    team = min(power_of_two(found.width / max(run, _USUAL_WORDS // words)), options.threads or _LARGEST_TEAM)
    threads = options.threads or max(team, 128)
    share = run * ceiling(found.width, team * run)
    size = share * walk.count(*expressions(found.rows.statements))
    if share * words > _MOST_WORDS or size > _LARGEST_UNROLLED or threads > _LARGEST_TEAM or threads % team:
        return None
    seats, multiprocessors = threads // team, context.target.multiprocessors
    blocks = min(multiprocessors * _RESIDENT_THREADS // threads, work.points // (_FEWEST_ROWS * seats))
    if options.split:
        blocks = ceiling(min(options.split, work.points), seats)
    elif blocks < multiprocessors:
        return None
    blocks = max(blocks, ceiling(work.points, _MOST_ROWS * seats))
    teams = Teams(work, context, Tiling.of(work.outer), True, threads, team, run, None)
    return SummedRows(teams, found.terms, found.partials(blocks * seats))
