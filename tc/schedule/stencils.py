"""Runs a stencil pipeline on overlapped tiles, for both devices. A tile is a block or a task, and waits for no other.

for each tile:
    for each stage:  compute its footprint, into the tile's own memory unless it is a result

Where the tile slides, that is done for each slice of it in turn, and a stage's memory is a ring of a few slices.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tc.analysis import overlap, stencils
from tc.analysis.overlap import Tiles
from tc.analysis.stencils import Side, Stage
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, axis
from tc.ir.kernel import Kernel, Output
from tc.ir.program import dense_strides
from tc.options import Cpu, Gpu
from tc.schedule.emitter import Emitter
from tc.schedule.memory import Placement

_ALIGNMENT = 64


@dataclass(frozen=True)
class Footprint:
    """A box, which may pass the ends of the stage, and what to store at the points of it that do not."""

    stage: Stage
    corner: tuple[Expr, ...]
    shape: tuple[int, ...]
    needed: Expr  # false for the first few slices, unless the stage has the longest halo
    output: Output
    inner_output: Output  # the same for the interior, over `stage.inner_indices`


def tiles_of(kernel: Kernel, target: Gpu | Cpu) -> Tiles | None:
    """If the kernel is a pipeline that gains by them."""
    pipeline = None if kernel.has_loop else stencils.recognise(kernel.statements, kernel.stored)
    tiles = overlap.choose(pipeline, target) if pipeline else None
    return tiles if tiles and tiles.cost < overlap.apart(kernel.statements, target) else None


class Tile:
    """One block's or task's view of the pipeline: its memory, and its footprints."""

    def __init__(self, emitter: Emitter, tiles: Tiles) -> None:
        self.emitter, self.tiles = emitter, tiles
        stages, counts = tiles.pipeline.stages, tiles.counts
        self.axis = axis("tile", math.prod(counts))
        order = list(dict.fromkeys([*(side.dimension for side in stages[-1].sides), *range(len(counts))]))
        numbers = zip(order, build.unflatten(self.axis, [counts[d] for d in order]))
        self.starts = {d: build.mul(emitter.let(number, "tile"), tiles.sizes[d]) for d, number in numbers}
        self.shared = _shared_conditions([stage for stage in stages if not stage.kept])
        arrays = {slot: emitter.shared(t.name, t.dtype, t.size, _ALIGNMENT) for slot, t in tiles.buffers.items()}
        self.kept: dict[Tensor, tuple[Stage, Tensor]] = {}
        for stage, slot in zip(stages, tiles.slots):
            if slot is not None:
                own = replace(stage.output.tensor, shape=tuple(tiles.kept_shape(stage)))
                emitter.local[own] = Placement(arrays[slot], dense_strides(own.shape))
                self.kept[stage.output.tensor] = stage, own

    def first(self, side: Side) -> Expr:
        """The coordinate at which its footprint begins."""
        cut = self.tiles.is_cut(side)
        return build.add(self.starts[side.dimension], side.halo[0]) if cut else build.const(side.index.bounds[0])

    @contextmanager
    def slices(self) -> Iterator[Expr]:
        """Yields the slice of the results that is due. It starts early, to fill the windows."""
        tiles, d = self.tiles, self.tiles.sliding
        with self.emitter.when(build.both(*self.shared)):
            if d is None:
                yield build.const(0)
                return
            sides = [side for stage in tiles.pipeline.stages for side in stage.sides if side.dimension == d]
            earliest = min(build.sub(self.first(s), build.add(self.starts[d], s.halo[1])).bounds[0] for s in sides)
            with self.emitter.loop("slice", earliest, tiles.sizes[d], unroll=1) as position:
                yield build.add(self.starts[d], position)

    def footprint(self, stage: Stage, front: Expr) -> Footprint:
        """What to compute of the stage now."""
        corner, shape, needed = list(map(self.first, stage.sides)), self.tiles.shape(stage), build.TRUE
        for n, side in enumerate(stage.sides):
            if side.dimension == self.tiles.sliding:
                needed = build.le(corner[n], build.add(front, side.halo[1]))
                corner[n], shape[n] = build.add(front, side.halo[1]), 1
        return Footprint(
            stage, tuple(corner), tuple(shape), needed, *map(self.placed, (stage.output, stage.inner_output))
        )

    def placed(self, output: Output) -> Output:
        """With what is kept read from, and written to, the tile's own memory."""
        given = dict.fromkeys(self.shared, build.TRUE)
        output = output.with_expressions(walk.rewrite_all(output.expressions, self._in_tile, given))
        own = self._in_tile(output.written)
        if isinstance(own, Load):
            return Output.of(own.tensor, own.subscripts, output.value, output.statement.origin)
        return output

    def _in_tile(self, e: Expr) -> Expr | None:
        if not isinstance(e, Load) or e.tensor not in self.kept:
            return None
        stage, own = self.kept[e.tensor]
        subscripts = [
            build.mod(at, side.window) if side.dimension == self.tiles.sliding else build.sub(at, self.first(side))
            for side, at in zip(stage.sides, e.subscripts)
        ]
        return build.load(own, subscripts)


def _shared_conditions(stored: Sequence[Stage]) -> list[Expr]:
    """Those on scalars alone, without which nothing is stored."""
    first, *rest = (build.conjuncts(stage.output.predicate) for stage in stored)
    indices = [side.index for stage in stored for side in stage.sides]
    return [c for c in first if all(c in own for own in rest) and not walk.mentions(c, indices) and not walk.loads(c)]
