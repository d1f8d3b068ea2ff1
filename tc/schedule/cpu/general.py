"""The mapping that is always right: a task runs its points one after another, with no vectors."""

from __future__ import annotations

from dataclasses import dataclass

from tc.ir.kernel import Kernel
from tc.loops import Nest
from tc.options import Cpu
from tc.schedule import serial
from tc.schedule.context import Context
from tc.schedule.cpu import tiles
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import VectorEmitter
from tc.schedule.spans import each_point


@dataclass(frozen=True)
class General:
    kernel: Kernel
    context: Context[Cpu]
    tiling: Tiling

    def lower(self) -> list[Nest]:
        emitter, task = VectorEmitter(self.kernel, self.context), self.tiling.task()
        with each_point(emitter, tiles.live_box(emitter, self.kernel, self.tiling, task)) as point:
            serial.emit_point(emitter, self.kernel, {a: point[a] for a in self.kernel.outer})
        return [emitter.nest(task, f"general: a task takes {self.tiling}")]


def choose(kernel: Kernel, context: Context[Cpu]) -> General:
    return General(kernel, context, tiles.task_tiling(kernel, kernel.outer))
