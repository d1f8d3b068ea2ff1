"""Picks the mapping for a kernel that is not a contraction."""

from __future__ import annotations

from tc.analysis.splitting import can_split
from tc.ir import walk
from tc.ir.kernel import Kernel, Output, Split
from tc.ir.program import volume
from tc.options import Gpu
from tc.schedule.context import Context, Mapping
from tc.schedule.gpu import general, halos, histograms, pointwise, reductions, transposes
from tc.schedule.gpu.work import Work


def accepts(kernel: Kernel) -> bool:
    """Reductions that wait for each other can be spread over the device only if they can be split."""
    work = Work.of(kernel)
    if work is None or not can_split(kernel) or not reductions.supports(work):
        return False
    wide = [output for output in work.outputs if output.ranges]
    return (len(work.passes) > 1 or bool(wide)) and all(_is_a_row(output, work) for output in wide)


def _is_a_row(output: Output, work: Work) -> bool:
    """Whether it is about as long as the reductions, and contiguous."""
    last = [s for s in output.subscripts if s.bounds[0] != s.bounds[1]][-1]
    fits = volume(output.ranges) <= 2 * volume(work.monoids[0].ranges)
    return fits and walk.mentions(last, [r.index for r in output.ranges])


def split(kernel: Kernel, context: Context[Gpu]) -> Split | None:
    work = Work.of(kernel)
    return reductions.split(work, context) if work and reductions.supports(work) else None


def choose(kernel: Kernel, context: Context[Gpu]) -> Mapping:
    work = Work.of(kernel)
    if work and work.monoids and reductions.supports(work):
        return halos.choose(work, context) or reductions.choose(work, context)
    if work and not work.monoids and not any(output.ranges for output in work.outputs):
        return histograms.choose(work, context) or transposes.choose(work, context) or pointwise.choose(work, context)
    return general.choose(kernel, context)
