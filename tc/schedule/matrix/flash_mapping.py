"""The mapping of FlashAttention-style fusion: a block owns a tile of rows, and the columns stream through it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.analysis.bounds import Tile
from tc.analysis.contraction import unwidened
from tc.analysis.flash import Flash, SecondProduct
from tc.ir import build, walk
from tc.ir.dtypes import F16
from tc.ir.expr import Expr, axis
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Range, origins
from tc.loops import Array, Barrier, Nest
from tc.options import Gpu
from tc.schedule import serial
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.matrix.data_masks import narrowed_by_data
from tc.schedule.matrix.epilogue import Window, each_inside, store_tile
from tc.schedule.matrix.flash_hopper import Overlapped
from tc.schedule.matrix.flash_rows import Rows
from tc.schedule.matrix.flash_sizes import FlashSizes, twin_of
from tc.schedule.matrix.live import LiveTiles, is_suspect, live_tiles
from tc.schedule.matrix.multiplier import Source, Step
from tc.schedule.matrix.pipeline import load_now, pipelined
from tc.schedule.matrix.problem import Flat, Problem
from tc.schedule.matrix.product import BlockWork, StagedProduct, stagers, stagings, starting_totals, step_of, tiles_of
from tc.schedule.matrix.staging import Stager, Staging, Transfer
from tc.schedule.matrix.tiles import Fragment, SharedTile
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
        self.problem = problem = Problem(
            first, Flat(first.batch), Flat(first.rows), Flat(first.columns), Flat(first.depth)
        )
        self.product = StagedProduct.of(problem, by, self.sizes.depth, self.sizes.stages, self.context)
        self.emitter = emitter = Emitter(self.context.memory, self.context.options.vector)
        down = problem.rows.tiles(by.rows)
        grid = [problem.batch.extent, down, self.sizes.parts]
        self.block, self.thread = axis("block", math.prod(grid)), axis("thread", by.threads)
        batch, tile_row, part = build.unflatten(self.block, grid)
        self.batch, self.part = problem.batch.named(emitter, batch), emitter.let(part, "part")
        # The rows with the most to do start first: under a causal mask the last queries, but the first keys.
        self.tile_row = emitter.let(tile_row if self._shrinks() else build.sub(down - 1, tile_row), "tile_row")
        self.row = build.mul(self.tile_row, by.rows)
        self.area = Tile(self.batch).along(problem.rows.axes, self.row, by.rows, problem.rows.extent)
        tiles = live_tiles(emitter, problem.columns, by.columns, self.flash.live, self.area, least=1)
        window = Window(self.batch, problem.rows, problem.columns, self.row, build.const(0))
        self.tiles = narrowed_by_data(emitter, self.thread, self.flash.data_masks, window, (by.rows, by.columns), tiles)
        self.limit = problem.columns.tiles(by.columns)

    def _shrinks(self) -> bool:
        """Whether the live columns start later in later rows, and end at the same place."""
        live, _ = bounds.clipped(Range.of(self.flash.first.columns[-1]), self.flash.live)
        return [walk.mentions(end, self.flash.first.rows) for end in (live.lo, live.hi)] == [True, False]

    def nest(self) -> Nest:
        emitter, sizes, seconds = self.emitter, self.sizes, self.flash.seconds
        emitter.comment(origins(self.kernel.statements))
        layout = sizes.first.fragment(emitter, self.thread)
        totals = [
            by.fragment(emitter, self.thread).holding(emitter, [(s.result.name, build.const(0, s.result.dtype))])
            for s, by in zip(seconds, sizes.seconds)
        ]
        rough = sizes.is_narrow and (bool(seconds) or self.flash.is_recomputed)
        rows = Rows(emitter, self.flash, layout, totals, self.batch, rough)

        def take(scores: Fragment, tile: Expr) -> list[Array]:
            window = Window(self.batch, self.problem.rows, self.problem.columns, self.row, self._column(tile))
            return rows.take(scores, window, *self._plain(tile))

        if overlapped := Overlapped.of(self.flash, sizes, self.product, self.tiles, self.context):
            overlapped.emit(emitter, self.thread, (self.batch, self.row, self.tiles), rows, take)
        else:
            self._in_step(rows, take)
        rows.finish()
        self._store(rows, layout, totals)
        skips = ", skipping masked tiles" * (build.known(self.tiles.count) != self.limit)
        tiles = f"{sizes.first.rows}x{sizes.first.columns}"
        description = f"{self.flash} streamed in tiles of {tiles}{skips}: {overlapped or self.product}"
        body, features = emitter.finish(), sizes.by_warpgroups
        return Nest("flash", self.block, self.thread, body, description, 1, features)

    def _in_step(self, rows: Rows, take: Callable[[Fragment, Expr], list[Array]]) -> None:
        """Each tile goes through the first product, the rows and the second products in turn."""
        emitter, sizes = self.emitter, self.sizes
        stream = self._with_rows_resident if sizes.is_resident else self._with_a_product_each
        with stream(rows.layout, self.tiles.first, self.tiles.count) as (tile, scores, rights):
            lefts = [sizes.first.as_left(emitter, scores, own) for own in take(scores, tile)]
            for second, by, own, left, right in zip(self.flash.seconds, sizes.seconds, rows.seconds, lefts, rights):
                step = Step({second.left: left}, {second.right: right}, self.batch, sizes.first.columns)
                by.multiply(emitter, self.thread, [second.accumulation], own, step)

    def _plain(self, tile: Expr) -> tuple[Expr, Point]:
        """Whether the tile has no padding and no mask, and what the masks' conditions then are."""
        columns, width = self.problem.columns, self.sizes.first.columns
        holds, assumed = self.flash.unmasked(self.area.along(columns.axes, self._column(tile), width, columns.extent))
        return build.both(build.lt(tile, columns.extent // width), *holds), assumed

    def _column(self, tile: Expr) -> Expr:
        return build.mul(tile, self.sizes.first.columns)

    @property
    def _first_result(self) -> Expr:
        """Of a second product, in this block."""
        return build.mul(self.part, self.sizes.seconds[0].columns)

    def _stagers(self, side: Mapping[Expr, Staging], stages: int) -> dict[Expr, Stager]:
        return stagers(self.emitter, side, self.thread, self.thread.extent, stages)

    @contextmanager
    def _with_rows_resident(
        self, layout: Fragment, first: Expr, count: Expr
    ) -> Iterator[tuple[Expr, Fragment, list[Source]]]:
        """Yields each tile's number, its scores and the second products' right operands. The depth is one tile."""
        emitter, sizes, zero = self.emitter, self.sizes, build.const(0)
        left, right = self._stagers(self.product.left, 1), self._stagers(self.product.right, sizes.stages)
        last: dict[SecondProduct, Stager] = {}
        twins = {second: right[twin] for second in self.flash.seconds if (twin := twin_of(self.flash, second, sizes))}
        for second, by in zip(self.flash.seconds, sizes.seconds):
            if second not in twins:
                shape = by.columns, sizes.first.columns
                side = stagings([second.right], Flat(second.axes), self.problem.columns, shape, by, self.context)
                last[second] = self._stagers(side, sizes.stages)[second.right]
        load_now([stager.transfer(self.batch, self.row, zero, 0) for stager in left.values()])

        def transfers(tile: Expr, stage: Expr) -> list[Transfer]:
            live = self.tiles.inside
            keys = [stager.transfer(self.batch, self._column(tile), zero, stage, live) for stager in right.values()]
            return keys + [
                stager.transfer(self.batch, self._first_result, self._column(tile), stage, live)
                for stager in last.values()
            ]

        asynchronous = any(s.staging.asynchronous for s in (*left.values(), *right.values(), *last.values()))
        publish = [PUBLISH] * sizes.by_warpgroups
        with pipelined(emitter, first, count, self.limit, sizes.stages, asynchronous, transfers, publish) as (
            tile,
            stage,
        ):
            scores = starting_totals(emitter, self.problem, layout)
            step = step_of(self.problem, tiles_of(left, zero), tiles_of(right, stage), self.batch, zero, sizes.depth)
            sizes.first.multiply(emitter, self.thread, self.flash.first.accumulations, scores, step)
            yield (
                tile,
                scores,
                [last[s].tile(stage) if s in last else _transposed(twins[s].tile(stage)) for s in self.flash.seconds],
            )

    @contextmanager
    def _with_a_product_each(
        self, layout: Fragment, first: Expr, count: Expr
    ) -> Iterator[tuple[Expr, Fragment, list[Source]]]:
        emitter, steps = self.emitter, build.const(self.problem.depth.tiles(self.sizes.depth))
        with emitter.loop("tile", 0, count, unroll=1) as n:
            tile = emitter.narrowed("tile_column", build.add(first, n), self.limit)
            share = BlockWork(self.batch, self.row, self._column(tile), LiveTiles(build.const(0), steps))
            with self.product.compute(emitter, self.thread, share) as scores:
                yield tile, scores, []
            emitter.emit(Barrier())

    def _may_overflow(self, second: SecondProduct) -> bool:
        """Whether its left operand is rounded to `half` or has a reciprocal, and is more than a weight of at most 1."""
        softmax = self.flash.softmax
        if not self.sizes.is_narrow or (softmax and second.left is softmax.weight):
            return False
        if self.flash.is_recomputed:
            return True
        return unwidened(second.right).dtype is F16 and unwidened(second.left).dtype is not F16

    def _store(self, rows: Rows, layout: Fragment, totals: Sequence[Fragment]) -> None:
        emitter, problem, seconds = self.emitter, self.problem, self.flash.seconds
        leads = build.eq(build.mod(self.thread, layout.lanes_across), 0)
        is_exact = self.flash.is_exact and not any(map(self._may_overflow, seconds))
        suspect = build.FALSE if is_exact else is_suspect(emitter, layout, rows.totals)
        if single := [output for output in self.flash.outputs if not output.ranges]:
            with (
                emitter.when(build.both(leads, build.eq(self.part, 0), build.op("not", suspect))),
                emitter.loop("i", 0, layout.rows.count, unroll=0) as i,
            ):
                row = build.add(self.row, layout.rows.at(i))
                with emitter.when(build.lt(row, problem.rows.extent)):
                    point = problem.rows.point(emitter.narrowed("row", row, problem.rows.extent))
                    emitter.store([output.at(self.batch | point | rows.results(i)) for output in single])
        for second, own in zip(seconds, totals):
            if wide := self.flash.outputs_of(second):
                window = Window(self.batch, problem.rows, Flat(second.axes), self.row, self._first_result)
                store_tile(emitter, wide, own, window, functools.partial(_held, rows, second, own), unless=suspect)
        if not is_exact:
            with (
                emitter.when(build.both(leads, suspect)),
                each_inside(emitter, layout.rows, problem.rows, self.row) as at,
            ):
                serial.repair_point(emitter, self.kernel, self.batch | at, self._is_own)

    def _is_own(self, output: Output) -> Expr:
        """Of the blocks that share a row, only one may store each element."""
        if self.sizes.parts == 1:
            return build.TRUE
        if not output.ranges:
            return build.eq(self.part, 0)
        product = self.flash.seconds[0].accumulation.statement
        (read,) = (load for load in walk.loads(*output.expressions) if load.tensor is product.target)
        position: Expr = build.const(0)
        for index in self.flash.seconds[0].axes:
            position = build.add(build.mul(position, index.extent), read.subscripts[product.axes.index(index)])
        return build.eq(build.div(position, self.sizes.seconds[0].columns), self.part)


def _held(rows: Rows, second: SecondProduct, totals: Fragment, i: Expr, j: Expr) -> Point:
    return {**rows.results(i), second.result: totals.cell(totals.arrays[0], i, j)}


def _transposed(tile: SharedTile) -> SharedTile:
    """The same memory, with its side for the depth."""
    old = tile.layout
    return replace(tile, layout=replace(old, length=old.depth, depth=old.length, along_depth=not old.along_depth))
