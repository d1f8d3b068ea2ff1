"""The mapping of FlashAttention-style fusion: a block owns a tile of rows, and the columns stream through it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tc.analysis import bounds
from tc.analysis.bounds import Tile
from tc.analysis.contraction import unwidened
from tc.analysis.flash import Flash
from tc.ir import build, walk
from tc.ir.dtypes import F16
from tc.ir.expr import Expr, Select, axis
from tc.ir.kernel import Kernel
from tc.ir.program import origins
from tc.loops import Barrier, Nest
from tc.options import Gpu
from tc.schedule import serial
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.matrix.epilogue import Window, each_inside, store_tile
from tc.schedule.matrix.flash_rows import Rows
from tc.schedule.matrix.flash_sizes import FlashSizes
from tc.schedule.matrix.live import LiveTiles, is_suspect, live_tiles
from tc.schedule.matrix.multiplier import Source, Step
from tc.schedule.matrix.pipeline import load_now, pipelined
from tc.schedule.matrix.problem import Flat, Problem
from tc.schedule.matrix.product import BlockWork, StagedProduct, stagers, stagings, starting_totals, step_of, tiles_of
from tc.schedule.matrix.staging import Stager, Staging, Transfer
from tc.schedule.matrix.tiles import Fragment
from tc.schedule.matrix.warpgroup_tiles import PUBLISH

_MOST_MASKS = 8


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
        self.block, self.thread = axis("block", problem.batch.extent * down), axis("thread", by.threads)
        batch, tile_row = build.unflatten(self.block, [problem.batch.extent, down])
        self.batch = problem.batch.named(emitter, batch)
        # Under a causal mask the last rows have the most to do, so they start first.
        self.tile_row = emitter.let(build.sub(down - 1, tile_row), "tile_row")
        self.row = build.mul(self.tile_row, by.rows)
        self.area = Tile(self.batch).along(problem.rows.axes, self.row, by.rows, problem.rows.extent)
        self.tiles = live_tiles(emitter, problem.columns, by.columns, self.flash.live, self.area, least=1)
        self.limit = problem.columns.tiles(by.columns)

    def nest(self) -> Nest:
        emitter, sizes, second = self.emitter, self.sizes, self.flash.second
        emitter.comment(origins(self.kernel.statements))
        layout, totals = sizes.first.fragment(emitter, self.thread), None
        if second and sizes.second:
            zero = build.const(0, second.result.dtype)
            totals = sizes.second.fragment(emitter, self.thread).holding(emitter, [(second.result.name, zero)])
        rows = Rows(emitter, self.flash, layout, totals, self.batch, rough=sizes.is_narrow and second is not None)
        stream = self._with_rows_resident if sizes.is_resident else self._with_a_product_each
        with stream(layout, self.tiles.first, self.tiles.count) as (tile, scores, right):
            window = Window(self.batch, self.problem.rows, self.problem.columns, self.row, self._column(tile))
            values = rows.take(scores, window, *self._plain(tile))
            if second and sizes.second and totals and values:
                left = sizes.first.as_left(emitter, scores, values)
                step = Step({second.left: left}, right, self.batch, sizes.first.columns)
                sizes.second.multiply(emitter, self.thread, [second.accumulation], totals, step)
        rows.finish()
        self._store(rows, layout, totals)
        name = "attention" if self.flash.softmax and second else "two products" if second else "reduced contraction"
        skips = ", skipping masked tiles" * (build.known(self.tiles.count) != self.limit)
        tiles = f"{sizes.first.rows}x{sizes.first.columns}"
        description = f"{name} streamed in tiles of {tiles}{skips}: {self.product}"
        body, features = emitter.finish(), sizes.by_warpgroups
        return Nest("flash", self.block, self.thread, body, description, 1, features)

    def _plain(self, tile: Expr) -> tuple[Expr, Point]:
        """Whether the tile has no padding and no mask, and what the masks' conditions then are."""
        columns, width = self.problem.columns, self.sizes.first.columns
        area, assumed = self.area.along(columns.axes, self._column(tile), width, columns.extent), Point()
        for condition, value in _masks(self.flash.softmax.argument) if self.flash.softmax else ():
            if bounds.is_positional(condition) and area.points([condition]).is_exact:
                assumed[condition] = value
        holds = [c if value is build.TRUE else build.op("not", c) for c, value in assumed.items()]
        broken = (area.nowhere([build.op("not", c)]) for c in holds)
        return build.both(build.lt(tile, columns.extent // width), *broken), assumed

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
            live = self.tiles.inside
            keys = [stager.transfer(self.batch, self._column(tile), zero, stage, live) for stager in right.values()]
            return keys + [
                stager.transfer(self.batch, zero, self._column(tile), stage, live) for stager in last.values()
            ]

        asynchronous = any(s.staging.asynchronous for side in (left, right, last) for s in side.values())
        publish = [PUBLISH] * sizes.by_warpgroups
        with pipelined(emitter, first, count, self.limit, sizes.stages, asynchronous, transfers, publish) as (
            tile,
            stage,
        ):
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
            tile = emitter.narrowed("tile_column", build.add(first, n), self.limit)
            share = BlockWork(self.batch, self.row, self._column(tile), LiveTiles(build.const(0), steps))
            with self.product.compute(emitter, self.thread, share) as scores:
                yield tile, scores, {}
            emitter.emit(Barrier())

    def _may_overflow(self) -> bool:
        """Whether the second product's left operand is rounded to `half`, and is more than a weight of at most 1."""
        second, softmax = self.flash.second, self.flash.softmax
        if not second or not self.sizes.is_narrow or (softmax and second.left is softmax.weight):
            return False
        return unwidened(second.right).dtype is F16 and unwidened(second.left).dtype is not F16

    def _store(self, rows: Rows, layout: Fragment, totals: Fragment | None) -> None:
        emitter, problem, second = self.emitter, self.problem, self.flash.second
        leads = build.eq(build.mod(self.thread, layout.lanes_across), 0)
        is_exact = self.flash.is_exact and not self._may_overflow()
        suspect = build.FALSE if is_exact else is_suspect(emitter, layout, rows.totals)
        if single := [output for output in self.flash.outputs if not output.ranges]:
            with (
                emitter.when(build.both(leads, build.op("not", suspect))),
                emitter.loop("i", 0, layout.rows.count, unroll=0) as i,
            ):
                row = build.add(self.row, layout.rows.at(i))
                with emitter.when(build.lt(row, problem.rows.extent)):
                    point = problem.rows.point(emitter.narrowed("row", row, problem.rows.extent))
                    emitter.store([output.at(self.batch | point | rows.results(i)) for output in single])
        wide = [output for output in self.flash.outputs if output.ranges]
        if second and totals and wide:

            def held(i: Expr, j: Expr) -> Point:
                return {**rows.results(i), second.result: totals.cell(totals.arrays[0], i, j)}

            window = Window(self.batch, problem.rows, Flat(second.axes), self.row, build.const(0))
            store_tile(emitter, wide, totals, window, held, unless=suspect)
        if not is_exact:
            with (
                emitter.when(build.both(leads, suspect)),
                each_inside(emitter, layout.rows, problem.rows, self.row) as at,
            ):
                serial.repair_point(emitter, self.kernel, self.batch | at)


def _masks(argument: Expr) -> list[tuple[Expr, Expr]]:
    """The conditions that choose -inf, each with the value that does not."""
    found: dict[Expr, Expr] = {}
    for node in (node for node in walk.nodes(argument) if isinstance(node, Select) and node.dtype.is_float):
        masked = build.const(-math.inf, node.dtype)
        if node.otherwise is masked:
            found.update(dict.fromkeys(build.conjuncts(node.condition), build.TRUE))
        elif node.then is masked:
            found[node.condition] = build.FALSE
    return list(found.items())[:_MOST_MASKS]
