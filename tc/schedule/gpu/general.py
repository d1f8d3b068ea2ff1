"""The mapping that is always right: a thread for each outer point, which does all that there is to do there."""

from __future__ import annotations

from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Load, Var, axis, extents
from tc.ir.kernel import Kernel
from tc.loops import Nest
from tc.options import Gpu
from tc.schedule import serial
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.accesses import heavy, in_memory_order
from tc.schedule.rounding import ceiling


@dataclass(frozen=True)
class General:
    kernel: Kernel
    context: Context[Gpu]
    axes: tuple[Var, ...]
    threads: int

    def lower(self) -> list[Nest]:
        emitter, points = Emitter(self.context.memory, self.context.options.vector), self.kernel.points
        block, thread = axis("block", ceiling(points, self.threads)), axis("thread", self.threads)
        position = build.add(build.mul(block, self.threads), thread)
        with emitter.when(build.lt(position, points)):
            at = build.unflatten(emitter.narrowed("point", position, points), extents(self.axes))
            serial.emit_point(emitter, self.kernel, {a: emitter.let(e, a.name) for a, e in zip(self.axes, at)})
        kind = "loop" if self.kernel.has_loop else "general"
        return [Nest(kind, block, thread, emitter.finish(), f"{kind}: a thread for each of {points} points")]


def choose(kernel: Kernel, context: Context[Gpu]) -> General:
    inputs = set(kernel.inputs)
    accesses: list[Load] = [e for s in kernel.statements for e in walk.loads(*s.expressions) if e.tensor in inputs]
    axes = in_memory_order(context.memory, heavy(accesses), kernel.outer)
    spread = kernel.points < 128 * context.target.multiprocessors  # long serial work wants every multiprocessor
    return General(kernel, context, axes, context.options.threads or (32 if spread else 128))
