"""Maps, stencils, gathers and scatters: each thread takes a few tiles of points, and shares nothing."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Expr, axis
from tc.loops import Nest
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.gpu.accesses import heavy, in_memory_order, widest_vector
from tc.schedule.gpu.tiling import Tiling
from tc.schedule.gpu.work import Work
from tc.schedule.rounding import ceiling

RESIDENT_THREADS = 1024  # for each multiprocessor; with fewer, a thread is given no more work than it must have
_BYTES_IN_FLIGHT = 32  # for each thread, to cover the latency of memory
_LARGEST_UNROLLED = 2000  # nodes in a thread's code


@dataclass(frozen=True)
class Pointwise:
    work: Work
    context: Context[Gpu]
    tiling: Tiling
    threads: int
    unroll: int  # tiles for each thread, a block's width apart

    def lower(self) -> list[Nest]:
        emitter = Emitter(self.context.memory, self.context.options.vector)
        count, span = self.tiling.count, self.threads * self.unroll
        block, thread = axis("block", ceiling(count, span)), axis("thread", self.threads)
        first = build.add(build.mul(block, span), thread)
        emitter.comment(self.work.origins)
        if self.unroll == 1:
            self._guarded(emitter, first)
        else:
            with emitter.when(build.lt(block, count // span)):
                tile = emitter.narrowed("tile", first, count - span + self.threads)
                tiles = [build.add(tile, n * self.threads) for n in range(self.unroll)]
                self._store(emitter, [point for t in tiles for point in self.tiling.points(t)])
            if count % span:
                with emitter.when(build.le(count // span, block)), emitter.loop("n", 0, self.unroll, unroll=1) as n:
                    self._guarded(emitter, build.add(first, build.mul(n, self.threads)))
        if leftovers := self.tiling.leftovers():
            with emitter.when(build.eq(first, 0)):
                self._store(emitter, leftovers)
        mapping = f"map: each thread takes {self.unroll} x ({self.tiling})"
        return [Nest("map", block, thread, emitter.finish(), mapping)]

    def _guarded(self, emitter: Emitter, tile: Expr) -> None:
        with emitter.when(build.lt(tile, self.tiling.count)):
            self._store(emitter, self.tiling.points(emitter.narrowed("tile", tile, self.tiling.count)))

    def _store(self, emitter: Emitter, points: list[Point]) -> None:
        emitter.store([output.at(point) for output in self.work.outputs for point in points])


def choose(work: Work, context: Context[Gpu]) -> Pointwise:
    memory, options = context.memory, context.options
    accesses = heavy(work.accesses(work.outputs))
    expressions = [e for output in work.outputs for e in output.expressions]
    affordable = max(1, _LARGEST_UNROLLED // walk.count(*expressions))
    axes = in_memory_order(memory, accesses, work.outer)
    tiling = Tiling.of(axes, widest_vector(memory, accesses, axes, min(options.vector or 16, affordable)))
    most = min(affordable, work.points // (RESIDENT_THREADS * context.target.multiprocessors))
    # Broadcast operands come from the cache, so only a stencil's overlap is worth a larger tile.
    counts = Counter(a.tensor for a in accesses)
    overlapping = [a for a in accesses if counts[a.tensor] > 1]
    tiling = tiling.grown(memory, overlapping, {}, min(16, most), fixed=axes[-1:])
    tile_bytes = tiling.size * max(a.tensor.dtype.bytes for a in accesses) * max(1, len(accesses) - 1)
    unroll = options.unroll or max(1, min(_BYTES_IN_FLIGHT // tile_bytes, most // tiling.size))
    threads = options.threads or (256 if tiling.count >= 256 * context.target.multiprocessors else 128)
    return Pointwise(work, context, tiling, threads, unroll if tiling.count >= threads * unroll else 1)
