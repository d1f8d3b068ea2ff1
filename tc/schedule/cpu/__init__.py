"""The CPU mappings. A task is a box of a kernel's outer points."""

from __future__ import annotations

from dataclasses import dataclass

from tc.ir.kernel import Kernel
from tc.loops import Nest
from tc.options import Cpu, Options
from tc.schedule import serial
from tc.schedule.context import Context, Mapping
from tc.schedule.cpu import tiles
from tc.schedule.emitter import Emitter


@dataclass(frozen=True)
class General:
    kernel: Kernel
    context: Context[Cpu]
    tiling: tiles.Tiling

    def lower(self) -> list[Nest]:
        emitter, task = Emitter(self.context.memory, 1), tiles.task_axis(self.tiling.count)
        with tiles.each_point(emitter, self.tiling.box(emitter, task).values()) as point:
            serial.emit_point(emitter, self.kernel, {a: point[a] for a in self.kernel.outer})
        return [tiles.nest(emitter, task, self.context.target, f"general: each task takes {self.tiling}")]


def choose(kernel: Kernel, context: Context[Cpu]) -> Mapping:
    whole = tiles.Tiling({a: a.extent for a in tiles.colliding_axes(kernel)})
    free = [a for a in kernel.outer if a not in whole.sizes]
    capacity = tiles.task_points(kernel.points, tiles.point_work(kernel)) // whole.size
    return General(kernel, context, whole | tiles.Tiling.of(free, capacity))


def accepts(kernel: Kernel, target: Cpu, options: Options) -> bool:
    return False
