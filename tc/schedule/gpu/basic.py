"""Picks the mapping for a kernel that is not a contraction."""

from __future__ import annotations

from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Load, Var, axis, extents
from tc.ir.kernel import Kernel
from tc.ir.program import origins
from tc.loops import Nest
from tc.options import Gpu
from tc.schedule import serial
from tc.schedule.context import Context, Mapping
from tc.schedule.emitter import Emitter
from tc.schedule.gpu import pointwise, reductions, transposes
from tc.schedule.gpu.tiling import narrowed
from tc.schedule.gpu.work import Work, heavy, in_memory_order
from tc.schedule.monoids import monoid_of


@dataclass(frozen=True)
class General:
    """A thread for each outer point, which does all that there is to do there."""

    kernel: Kernel
    context: Context[Gpu]
    axes: tuple[Var, ...]
    threads: int

    def lower(self) -> list[Nest]:
        emitter, points = Emitter(self.context.memory, self.context.options.vector), self.kernel.points
        block, thread = axis("block", -(-points // self.threads)), axis("thread", self.threads)
        position = build.add(build.mul(block, self.threads), thread)
        with emitter.when(build.lt(position, points)):
            at = build.unflatten(narrowed(emitter, "point", position, points), extents(self.axes))
            serial.emit_point(emitter, self.kernel, {a: emitter.let(e, a.name) for a, e in zip(self.axes, at)})
        kind = "loop" if self.kernel.has_loop else "general"
        return [Nest(kind, block, thread, emitter.finish(), f"{kind}: a thread for each of {points} points")]


def _work(kernel: Kernel) -> Work | None:
    if kernel.has_loop or any(map(kernel.inner, kernel.reductions)):
        return None
    reduces, outputs = kernel.substituted()
    return Work(kernel.outer, tuple(map(monoid_of, reduces)), tuple(outputs), tuple(origins(kernel.maps_and_updates)))


def accepts(kernel: Kernel) -> bool:
    """Reductions that wait for each other can be split over the device only if one running pass does them all."""
    work = _work(kernel)
    if work is None or len(work.passes) < 2 or any(output.ranges for output in work.outputs):
        return False
    return len(work.running().passes) == 1


def choose(kernel: Kernel, context: Context[Gpu], may_split: bool = True) -> Mapping:
    work = _work(kernel)
    if work and work.monoids and reductions.supports(work):
        return reductions.choose(work, context, may_split)
    if work and not work.monoids and not any(output.ranges for output in work.outputs):
        return transposes.choose(work, context) or pointwise.choose(work, context)
    return _general(kernel, context)


def _general(kernel: Kernel, context: Context[Gpu]) -> General:
    inputs = set(kernel.inputs)
    accesses: list[Load] = [e for s in kernel.statements for e in walk.loads(*s.expressions) if e.tensor in inputs]
    axes = in_memory_order(context.memory, heavy(accesses), kernel.outer)
    spread = kernel.points < 128 * context.target.multiprocessors  # long serial work wants every multiprocessor
    return General(kernel, context, axes, context.options.threads or (32 if spread else 128))
