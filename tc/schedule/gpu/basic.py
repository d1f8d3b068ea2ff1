"""Picks the mapping for a kernel that is not a contraction."""

from __future__ import annotations

from tc.ir.kernel import Kernel
from tc.ir.program import origins
from tc.options import Gpu
from tc.schedule.context import Context, Mapping
from tc.schedule.gpu import general, pointwise, reductions, transposes
from tc.schedule.gpu.work import Work
from tc.schedule.monoids import monoid_of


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
    return general.choose(kernel, context)
