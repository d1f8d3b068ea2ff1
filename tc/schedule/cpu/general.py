"""The mapping that is always right: a task runs its points one after another, with no vectors."""

from __future__ import annotations

from dataclasses import dataclass

from tc.analysis import costs
from tc.ir import walk
from tc.ir.kernel import Kernel
from tc.ir.program import Reduce
from tc.loops import Nest
from tc.options import Cpu
from tc.schedule import serial
from tc.schedule.context import Context
from tc.schedule.cpu import tiles
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import VectorEmitter
from tc.schedule.spans import each_point

_SHORT_ROW = 16  # terms


@dataclass(frozen=True)
class General:
    kernel: Kernel
    context: Context[Cpu]
    tiling: Tiling
    name: str = "general"

    def lower(self) -> list[Nest]:
        emitter, task = VectorEmitter(self.kernel, self.context), self.tiling.task()
        with each_point(emitter, tiles.live_box(emitter, self.kernel, self.tiling, task)) as point:
            serial.emit_point(emitter, self.kernel, {a: point[a] for a in self.kernel.outer})
        return [emitter.nest(task, f"{self.name}: a task takes {self.tiling}")]


def choose(kernel: Kernel, context: Context[Cpu]) -> General:
    return General(kernel, context, tiles.task_tiling(kernel, kernel.outer))


def sparse_rows(kernel: Kernel, context: Context[Cpu], main: Reduce) -> General | None:
    """For ragged rows that are short or gather their terms, whose lanes would be filled one by one or hardly at all."""
    mean = costs.segment_length(main.ranges[0]) if len(main.ranges) == 1 else None
    if mean is None or len(kernel.reductions) > 1 or any(map(kernel.inner, kernel.statements)):
        return None
    subscripts = [s for load in walk.loads(main.value) for s in load.subscripts]
    gathers = any(walk.mentions(load, [main.ranges[0].index]) for load in walk.loads(*subscripts))
    if not gathers and mean >= _SHORT_ROW:
        return None
    work = max(1, costs.point_work(kernel) * mean // costs.likely_length(main.ranges[0]))
    if tiles.colliding_axes(kernel):
        return None
    return General(kernel, context, Tiling.of(kernel.outer, tiles.task_points(kernel.points, work)), "sparse rows")
