"""Attention's loop on Hopper: TMA brings the tiles, and each softmax runs beside the previous tile's second product.

step n:  start S(n)   start O += P(n - 1) V(n - 1)   wait for S   softmax   wait for O   rescale O

So a stage holds one tile's keys and the previous tile's values. Those before the first lie past the end: zeros.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tc.analysis.flash import Flash
from tc.ir import build
from tc.ir.dtypes import F32, U32
from tc.ir.expr import Expr, Var
from tc.loops import Array, Barrier
from tc.options import Gpu
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.matrix.boxes import Boxes
from tc.schedule.matrix.flash_rows import Rows
from tc.schedule.matrix.flash_sizes import FlashSizes
from tc.schedule.matrix.live import LiveTiles
from tc.schedule.matrix.multiplier import Step
from tc.schedule.matrix.problem import Flat
from tc.schedule.matrix.product import StagedProduct, stagings, starting_totals
from tc.schedule.matrix.rings import Ring
from tc.schedule.matrix.staging import Stager, Staging
from tc.schedule.matrix.tiles import Fragment, filled
from tc.schedule.matrix.warpgroup_tiles import WarpgroupTiles, invoke, own_warpgroup

_STAGES = 2


@dataclass(frozen=True)
class Overlapped:
    flash: Flash
    product: StagedProduct
    first: WarpgroupTiles
    second: WarpgroupTiles
    boxes: tuple[tuple[Staging, Boxes], ...]  # of the queries, the keys and the values

    @classmethod
    def of(
        cls, flash: Flash, sizes: FlashSizes, product: StagedProduct, tiles: LiveTiles, context: Context[Gpu]
    ) -> Overlapped | None:
        """TMA fills in zeros only past the end of a tensor, so no range may cut a tile."""
        first, second, columns = sizes.first, next(iter(sizes.seconds), None), product.problem.columns
        if not isinstance(first, WarpgroupTiles) or not isinstance(second, WarpgroupTiles) or sizes.stages != _STAGES:
            return None
        if tiles.inside is not build.TRUE or len(product.stagings) != 2 or len(columns.axes) != 1:
            return None
        (values,), shape = flash.seconds, (second.columns, first.columns)
        operands = [
            *product.stagings,
            *stagings([values.right], Flat(values.axes), columns, shape, second, context).values(),
        ]
        boxes = tuple((staging, found) for staging in operands if (found := Boxes.of(staging, context.memory)))
        return cls(flash, product, first, second, boxes) if len(boxes) == len(operands) else None

    def __str__(self) -> str:
        return f"{self.first}, {_STAGES} stages, by TMA, with each softmax beside a product"

    def emit(
        self,
        emitter: Emitter,
        thread: Var,
        where: tuple[Point, Expr, LiveTiles],
        rows: Rows,
        take: Callable[[Fragment, Expr], list[Array]],
    ) -> None:
        """`where` is the block's batch, first row and tiles. `take` gives the weights for a tile's scores."""
        (batch, row, tiles), width, zero = where, self.first.columns, build.const(0)
        (second,), (totals,), limit = self.flash.seconds, rows.seconds, self.product.problem.columns.tiles(width)
        counts = (1, _STAGES, _STAGES)
        queries, keys, values = (Stager(emitter, s, thread, thread.extent, n) for (s, _), n in zip(self.boxes, counts))
        ring, warpgroup = Ring(emitter, thread, _STAGES, 1, 0), own_warpgroup(emitter, thread.extent)
        weights = filled(emitter, "earlier_weights", rows.layout.size // 2, build.const(0, U32))
        rows.owed = emitter.registers("owed", F32, rows.layout.rows.count)

        def fill(step: Expr) -> None:
            """After the last tile, keys come from past the end too."""
            tile = build.add(tiles.first, step)
            now = build.select(build.lt(step, tiles.count), tile, limit)
            before = build.const(limit) if step is zero else build.sub(tile, 1)
            loads: list[tuple[Stager, Expr, tuple[Expr, Expr]]] = [
                (keys, ring.stage(step), (build.mul(now, width), zero))
            ]
            loads += [(values, ring.stage(step), (zero, build.mul(before, width)))]
            loads += [(queries, zero, (row, zero))] * (step is zero)
            with emitter.when(build.eq(thread, 0)):
                invoke(emitter, "mbarrier_arrive_expect", ring.full(step), sum(s.staging.nbytes for s, *_ in loads))
                for stager, stage, first in loads:
                    boxes = self.boxes[[queries, keys, values].index(stager)][1]
                    boxes.load(emitter, stager.tile(stage), batch, first, ring.full(step))

        def start_second(step: Expr) -> None:
            operands = Step({second.left: weights}, {second.right: values.tile(ring.stage(step))}, batch, width)
            self.second.start(emitter, warpgroup, [second.accumulation], totals, operands)

        fill(zero)
        with emitter.loop("step", 0, tiles.count, unroll=1) as step:
            emitter.emit(Barrier())
            fill(build.add(step, 1))
            ring.wait_until_full(step)
            scores = starting_totals(emitter, self.product.problem, rows.layout)
            left, right = dict.fromkeys(self.product.left, queries.tile(0)), keys.tile(ring.stage(step))
            operands = Step(left, dict.fromkeys(self.product.right, right), batch, self.product.depth)
            self.first.start(emitter, warpgroup, self.flash.first.accumulations, scores, operands)
            start_second(step)
            self.first.wait(emitter, scores, 1)
            (own,) = take(scores, emitter.narrowed("current", build.add(tiles.first, step), limit))
            self.second.wait(emitter, totals, 0)
            rows.settle()
            packed = self.first.as_left(emitter, scores, own)
            assert isinstance(packed, Array)
            with emitter.loop("n", 0, packed.size, unroll=0) as n:
                emitter.assign(element(weights, n), element(packed, n))
        ring.wait_until_full(tiles.count)
        start_second(tiles.count)
        self.second.wait(emitter, totals, 0)
