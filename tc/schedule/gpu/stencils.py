"""Lays a block's threads over the footprints of a stencil pipeline. A thread takes a strip, which shares loads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tc.analysis.overlap import Tiles
from tc.ir import build, walk
from tc.ir.expr import Expr, Tensor, Var, axis
from tc.loops import Barrier, Nest
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.warps import WARP
from tc.schedule.rounding import ceiling
from tc.schedule.stencils import Footprint, Tile

_THREADS = 256
_LONGEST_STRIP = 6
_LARGEST_STRIP = 600  # nodes


@dataclass(frozen=True)
class BlockTiles:
    tiles: Tiles
    context: Context[Gpu]

    def lower(self) -> list[Nest]:
        emitter = Emitter(self.context.memory, self.context.options.vector)
        thread = axis("thread", self.context.options.threads or _THREADS)
        tile, slots = Tile(emitter, self.tiles), self.tiles.slots
        with tile.slices() as front:
            unseen: set[Tensor] = set()  # what has been written since the last barrier
            for n, stage in enumerate(self.tiles.pipeline.stages):
                if (stage.kept and slots[n] in slots[:n]) or unseen.intersection(
                    walk.tensors(*stage.output.expressions)
                ):
                    emitter.emit(Barrier())
                    unseen.clear()
                unseen.add(stage.output.tensor)
                emitter.comment(stage.origins)
                footprint = tile.footprint(stage, front)
                with emitter.when(footprint.needed):
                    _sweep(emitter, thread, footprint)
            if self.tiles.sliding is not None:
                emitter.emit(Barrier())
        return [Nest("stencils", tile.axis, thread, emitter.finish(), f"stencils: {self.tiles} in shared memory")]


def _strip(footprint: Footprint, threads: int) -> tuple[int, int]:
    """Its axis, which leaves a warp neighbours to read, and its length."""
    shape = footprint.shape
    along = [n for n, size in enumerate(shape) if size > 1 and math.prod(shape[n + 1 :]) >= WARP // 2]
    most = min(_LONGEST_STRIP, _LARGEST_STRIP // walk.count(footprint.inner_output.value))
    if not along or most < 2:
        return 0, 1
    rows, rest = shape[along[-1]], math.prod(shape) // shape[along[-1]]

    def cost(length: int) -> int:
        """A strip that is cut short goes a point at a time."""
        return ceiling(ceiling(rows, length) * rest, threads) * threads * (length + 2) + 3 * (rows % length) * rest

    return along[-1], min(range(1, min(most, rows) + 1), key=cost)


def _sweep(emitter: Emitter, thread: Var, footprint: Footprint) -> None:
    sides, shape = footprint.stage.sides, footprint.shape
    along, length = _strip(footprint, thread.extent)
    lengths = [length if n == along else 1 for n in range(len(shape))]
    counts = list(map(ceiling, shape, lengths))
    with emitter.loop("round", 0, ceiling(math.prod(counts), thread.extent), unroll=1) as turn:
        position = build.add(build.mul(turn, thread.extent), thread)
        with emitter.when(build.lt(position, math.prod(counts))):
            strip = build.unflatten(emitter.narrowed("strip", position, math.prod(counts)), counts)
            first = [build.mul(emitter.let(at, f"{s.index.name}_at"), n) for s, at, n in zip(sides, strip, lengths)]

            def point(step: Expr) -> tuple[list[Expr], list[Expr]]:
                """Its coordinates, and the conditions for it to be in the footprint."""
                own = [build.add(at, step) if n == along else at for n, at in enumerate(first)]
                return list(map(build.add, footprint.corner, own)), list(map(build.lt, own, shape))

            points = [point(build.const(step)) for step in range(length)]
            tests = [build.le(s.interior[0], at) for s, at in zip(sides, points[0][0])]
            tests += [*(build.lt(at, s.interior[1]) for s, at in zip(sides, points[-1][0])), *points[-1][1]]
            inner = emitter.let(emitter.value(build.both(*tests)), "interior")
            with emitter.when(inner):
                emitter.store(
                    [footprint.inner_output.at(dict(zip(footprint.stage.inner_indices, at))) for at, _ in points]
                )
            with emitter.when(build.op("not", inner)), emitter.loop("step", 0, length, unroll=1) as step:
                at, tests = point(step)
                tests += [c for s, x in zip(sides, at) for c in build.within(x, s.index.bounds[0], s.index.extent)]
                with emitter.when(build.both(*tests)):
                    emitter.store([footprint.output.at({s.index: x for s, x in zip(sides, at)})])
