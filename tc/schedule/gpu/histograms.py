"""Scatters into few elements: each block combines into private copies in shared memory, and merges them once."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tc.analysis.scatters import CROWD, PRIVATE_BYTES, crowd
from tc.ir import build, walk
from tc.ir.expr import Expr, axis
from tc.ir.factors import accumulate
from tc.ir.kernel import Output
from tc.ir.program import Update, dense_strides, identity
from tc.loops import Barrier, Nest
from tc.options import Gpu
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.accesses import heavy, in_memory_order, widest_vector
from tc.schedule.gpu.pointwise import RESIDENT_THREADS
from tc.schedule.gpu.tiling import Tiling
from tc.schedule.gpu.warps import WARP
from tc.schedule.gpu.work import Work
from tc.schedule.memory import Placement
from tc.schedule.rounding import ceiling

_THREADS = 256
_LEAST_CROWD = 16  # in one block, for its copies to repay their merging
_FEWEST_POINTS = 1 << 14
_LARGEST_UNROLLED = 2000  # nodes


@dataclass(frozen=True)
class Histogram:
    work: Work
    context: Context[Gpu]
    update: Update
    tiling: Tiling
    threads: int
    blocks: int
    copies: int  # of each element, side by side, so that the lanes of a warp mostly meet different banks

    def lower(self) -> list[Nest]:
        emitter, target, op = (
            Emitter(self.context.memory, self.context.options.vector),
            self.update.target,
            self.update.op,
        )
        assert op is not None
        block, thread = axis("block", self.blocks), axis("thread", self.threads)
        neutral, private = identity(op, target.dtype), replace(target, shape=(*target.shape, self.copies))
        array = emitter.shared(f"{target.name}_own", target.dtype, private.size)
        emitter.local[private] = Placement(array, dense_strides(private.shape))
        with emitter.loop("cell", thread, private.size, self.threads) as cell:
            emitter.assign(element(array, cell), neutral)
        emitter.emit(Barrier())

        emitter.comment(self.work.origins)
        (output,) = self.work.outputs
        copy = emitter.let(build.mod(thread, self.copies), "copy")
        output = replace(output, statement=replace(self.update, target=private), subscripts=(*output.subscripts, copy))
        first = build.add(build.mul(block, self.threads), thread)
        with emitter.loop("tile", first, self.tiling.count, self.blocks * self.threads, unroll=2) as tile:
            emitter.store([output.at(point) for point in self.tiling.points(tile)])
        with emitter.when(build.eq(first, 0)):
            emitter.store([output.at(point) for point in self.tiling.leftovers()])
        emitter.emit(Barrier())

        with emitter.loop("bin", thread, target.size, self.threads) as place:
            total = emitter.mutable("total", neutral)
            with emitter.loop("n", 0, self.copies) as n:
                rotated = build.add(build.mul(place, self.copies), build.mod(build.add(n, thread), self.copies))
                emitter.assign(total, accumulate(op, total, element(array, rotated)))
            with emitter.when(build.op("not", build.eq(total, neutral))):
                subscripts: list[Expr] = build.unflatten(place, target.shape)
                emitter.store([Output(self.update, (), tuple(subscripts), total)])
        mapping = f"histogram: {self.copies} copies in each block's shared memory; a thread takes {self.tiling}"
        return [Nest("map", block, thread, emitter.finish(), mapping)]


def choose(work: Work, context: Context[Gpu]) -> Histogram | None:
    update, memory, options = (
        work.outputs[0].statement if len(work.outputs) == 1 else None,
        context.memory,
        context.options,
    )
    if not isinstance(update, Update) or not update.op or update.target.nbytes > PRIVATE_BYTES:
        return None
    if crowd(update) < 8 * _LEAST_CROWD or (work.points < _FEWEST_POINTS and crowd(update) < CROWD):
        return None
    expressions = work.outputs[0].expressions
    reads = heavy(work.reads(*expressions))
    reads = [load for load in reads if not walk.loads(*load.subscripts)]
    axes = in_memory_order(memory, reads, work.outer)
    most = min(options.vector or 16, max(1, _LARGEST_UNROLLED // walk.count(*expressions)))
    tiling, threads = Tiling.of(axes, widest_vector(memory, reads, axes, most)), options.threads or _THREADS
    resident = RESIDENT_THREADS * context.target.multiprocessors // threads
    blocks = max(1, min(resident, ceiling(tiling.count, 2 * threads), crowd(update) // _LEAST_CROWD))
    room = min(PRIVATE_BYTES // update.target.nbytes, WARP, max(1, crowd(update) // blocks // _LEAST_CROWD))
    copies = 1 << room.bit_length() - 1
    if update.target.dtype.is_float:
        blocks = max(blocks, ceiling(crowd(update), copies * CROWD))
    return Histogram(work, context, update, tiling, threads, blocks, copies)
