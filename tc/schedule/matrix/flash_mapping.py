"""The mapping of FlashAttention-style fusion: a block owns a tile of rows, and the columns stream through it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Expr, axis
from tc.ir.kernel import Kernel
from tc.ir.program import origins
from tc.loops import Barrier, Nest
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.matrix.epilogue import Window, store_tile
from tc.schedule.matrix.flash import Flash
from tc.schedule.matrix.flash_rows import Rows
from tc.schedule.matrix.flash_sizes import FlashSizes
from tc.schedule.matrix.masks import masks_of
from tc.schedule.matrix.multiplier import Source, Step
from tc.schedule.matrix.pipeline import load_now, pipelined
from tc.schedule.matrix.problem import Flat, Problem
from tc.schedule.matrix.product import BlockWork, StagedProduct, stagers, stagings, starting_totals, step_of, tiles_of
from tc.schedule.matrix.staging import Stager, Staging, Transfer
from tc.schedule.matrix.tiles import Fragment
from tc.schedule.matrix.warpgroup_tiles import PUBLISH


@dataclass(frozen=True)
class FlashMapping:
    kernel: Kernel
    context: Context[Gpu]
    flash: Flash
    sizes: FlashSizes

    def lower(self) -> Sequence[Nest]:
        return [_Lowering(self).nest()]


class _Lowering:
    def __init__(self, mapping: FlashMapping) -> None:
        self.kernel, self.context = mapping.kernel, mapping.context
        self.flash, self.sizes = mapping.flash, mapping.sizes
        first, by = self.flash.first, self.sizes.first
        self.problem = problem = Problem(first, *map(Flat, (first.batch, first.rows, first.columns, first.depth)))
        self.product = StagedProduct.of(problem, by, self.sizes.depth, self.sizes.stages, self.context)
        self.masks = masks_of(self.flash, problem, by.rows, by.columns)
        self.emitter = emitter = Emitter(self.context.memory, self.context.options.vector)
        down = problem.rows.tiles(by.rows)
        self.block, self.thread = axis("block", problem.batch.extent * down), axis("thread", by.threads)
        batch, tile_row = build.unflatten(self.block, [problem.batch.extent, down])
        self.batch = problem.batch.named(emitter, batch)
        # Under a causal mask the last rows have the most to do, so they start first.
        self.tile_row = emitter.let(build.sub(down - 1, tile_row), "tile_row")
        self.row = build.mul(self.tile_row, by.rows)
        self.place: Point = {**self.batch, self.masks.tile_row: self.tile_row}

    def nest(self) -> Nest:
        emitter, sizes, second = self.emitter, self.sizes, self.flash.second
        emitter.comment(origins(self.kernel.statements))
        layout, totals = sizes.first.fragment(emitter, self.thread), None
        if second and sizes.second:
            zero = build.const(0, second.result.dtype)
            totals = sizes.second.fragment(emitter, self.thread).holding(emitter, [(second.result.name, zero)])
        rows = Rows(emitter, self.flash, layout, totals, rough=sizes.is_narrow and second is not None)
        ends = emitter.values(walk.rewrite_all([self.masks.first, self.masks.count], given=self.place))
        first, count = emitter.let(ends[0], "first_tile"), emitter.let(ends[1], "tiles")
        stream = self._with_rows_resident if sizes.is_resident else self._with_a_product_each
        with stream(layout, first, count) as (tile, scores, right):
            window = Window(self.batch, self.problem.rows, self.problem.columns, self.row, self._column(tile))
            is_plain = walk.substitute(self.masks.is_plain, {**self.place, self.masks.tile_column: tile})
            values = rows.take(scores, window, is_plain, self.masks.assumed)
            if second and sizes.second and totals and values:
                left = sizes.first.as_left(emitter, scores, values)
                step = Step({second.left: left}, right, self.batch, sizes.first.columns)
                sizes.second.multiply(emitter, self.thread, [second.accumulation], totals, step)
        rows.finish()
        self._store(rows, layout, totals)
        name = "attention" if self.flash.softmax and second else "chain" if second else "reduced contraction"
        skips = ", skipping masked tiles" * (build.known(self.masks.count) != self.masks.tile_column.extent)
        description = f"{name} streamed in tiles of {sizes.first.rows}x{sizes.first.columns}{skips}: {self.product}"
        body, features = emitter.finish(), sizes.by_warpgroups
        return Nest("streamed", self.block, self.thread, body, description, 1, features)

    def _column(self, tile: Expr) -> Expr:
        return build.mul(tile, self.sizes.first.columns)

    def _stagers(self, side: Mapping[Expr, Staging], stages: int) -> dict[Expr, Stager]:
        return stagers(self.emitter, side, self.thread, self.thread.extent, stages)

    @contextmanager
    def _with_rows_resident(
        self, layout: Fragment, first: Expr, count: Expr
    ) -> Iterator[tuple[Expr, Fragment, Mapping[Expr, Source]]]:
        """Yields each tile's number, its scores and the second product's right operand. The depth is one tile."""
        emitter, sizes, zero = self.emitter, self.sizes, build.const(0)
        left, right = self._stagers(self.product.left, 1), self._stagers(self.product.right, sizes.stages)
        last: dict[Expr, Stager] = {}
        if self.flash.second and sizes.second:
            shape, axes = (sizes.second.columns, sizes.first.columns), Flat(self.flash.second.axes)
            side = stagings([self.flash.second.right], axes, self.problem.columns, shape, sizes.second, self.context)
            last = self._stagers(side, sizes.stages)
        load_now([stager.transfer(self.batch, self.row, zero, 0) for stager in left.values()])

        def transfers(tile: Expr, stage: Expr) -> list[Transfer]:
            keys = [stager.transfer(self.batch, self._column(tile), zero, stage) for stager in right.values()]
            return keys + [stager.transfer(self.batch, zero, self._column(tile), stage) for stager in last.values()]

        asynchronous = any(s.staging.asynchronous for side in (left, right, last) for s in side.values())
        limit = self.masks.tile_column.extent
        publish = [PUBLISH] * sizes.by_warpgroups
        with pipelined(emitter, first, count, limit, sizes.stages, asynchronous, transfers, publish) as (tile, stage):
            scores = starting_totals(emitter, self.problem, layout)
            step = step_of(self.problem, tiles_of(left, zero), tiles_of(right, stage), self.batch, zero, sizes.depth)
            sizes.first.multiply(emitter, self.thread, self.flash.first.accumulations, scores, step)
            yield tile, scores, tiles_of(last, stage)

    @contextmanager
    def _with_a_product_each(
        self, layout: Fragment, first: Expr, count: Expr
    ) -> Iterator[tuple[Expr, Fragment, Mapping[Expr, Source]]]:
        emitter, steps = self.emitter, build.const(self.problem.depth.tiles(self.sizes.depth))
        with emitter.loop("tile", 0, count, unroll=1) as n:
            tile = emitter.narrowed("tile_column", build.add(first, n), self.masks.tile_column.extent)
            share = BlockWork(self.batch, self.row, self._column(tile), build.const(0), steps)
            with self.product.compute(emitter, self.thread, share) as scores:
                yield tile, scores, {}
            emitter.emit(Barrier())

    def _store(self, rows: Rows, layout: Fragment, totals: Fragment | None) -> None:
        emitter, problem, second = self.emitter, self.problem, self.flash.second
        leads = build.eq(build.mod(self.thread, layout.lanes_across), 0)
        if single := [output for output in self.flash.outputs if not output.ranges]:
            with emitter.when(leads), emitter.loop("i", 0, layout.rows.count, unroll=0) as i:
                row = build.add(self.row, layout.rows.at(i))
                with emitter.when(build.lt(row, problem.rows.extent)):
                    point = problem.rows.point(emitter.narrowed("row", row, problem.rows.extent))
                    emitter.store([output.at(self.batch | point | rows.results(i)) for output in single])
        wide = [output for output in self.flash.outputs if output.ranges]
        if second and totals and wide:

            def held(i: Expr, j: Expr) -> Point:
                return {**rows.results(i), second.result: totals.cell(totals.arrays[0], i, j)}

            window = Window(self.batch, problem.rows, Flat(second.axes), self.row, build.const(0))
            store_tile(emitter, wide, totals, window, held)
