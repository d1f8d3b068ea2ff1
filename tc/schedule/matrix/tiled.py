"""The mapping of a contraction: a block for each tile of the result, or for several in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tc.analysis.bounds import Tile
from tc.ir import build, walk
from tc.ir.dtypes import DType
from tc.ir.expr import Expr, Var, axis
from tc.ir.kernel import Kernel, Split
from tc.ir.program import origins
from tc.loops import Nest
from tc.options import Gpu
from tc.schedule import serial
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter
from tc.schedule.matrix.epilogue import Window, each_inside, store_tile, widest_run
from tc.schedule.matrix.live import LiveTiles, is_suspect, live_tiles
from tc.schedule.matrix.multiplier import Multiplier
from tc.schedule.matrix.problem import Problem
from tc.schedule.matrix.product import BlockWork, Product
from tc.schedule.matrix.sizes import tile_count
from tc.schedule.matrix.tiles import Fragment
from tc.schedule.rounding import ceiling

_BAND = 8  # rows of tiles that neighbouring blocks sweep together, so that the L2 cache holds both their operands


@dataclass(frozen=True)
class Tiled:
    kernel: Kernel
    context: Context[Gpu]
    problem: Problem
    product: Product[Multiplier]
    parts: int  # that the depth would best be cut into
    matrix: DType | None  # in which the tensor cores take the operands
    is_rounded: bool  # a finite operand may have become infinite

    @property
    def split(self) -> Split | None:
        depth = self.problem.contraction.depth
        ranges = self.kernel.reductions[0].ranges
        order = tuple(map(depth.index, self.problem.depth.axes))
        wanted = Split(self.parts, order, self.product.depth, operands=self.matrix)
        return wanted if self.parts > 1 and len(depth) == len(ranges) else None

    def lower(self) -> Sequence[Nest]:
        problem, product, contraction = self.problem, self.product, self.problem.contraction
        rows, columns, depth = product.tile
        tiles = tile_count(problem, product.multiplier)
        block, thread = axis("block", product.blocks(tiles, self.context.target)), axis("thread", product.threads)
        emitter = Emitter(self.context.memory, self.context.options.vector)

        @contextmanager
        def shares() -> Iterator[BlockWork]:
            if block.extent == tiles:
                yield self._share(emitter, block)
                return
            with emitter.loop("job", block, tiles, block.extent, unroll=1) as number:
                yield self._share(emitter, number)

        outputs = self.kernel.substituted()[1]
        emitter.comment(origins(self.kernel.reductions))
        with product.each_tile(emitter, thread, shares) as (share, fragment):
            emitter.comment(origins(self.kernel.maps_and_updates))
            stored = product.for_storing(emitter, thread, fragment, widest_run(outputs, problem.columns))
            self._store(emitter, stored, Window(share.batch, problem.rows, problem.columns, share.row, share.column))
        live = ", over its live part" * bool(contraction.live or contraction.needed)
        description = f"contraction in tiles of {rows}x{columns}x{depth}{live}: {product}"
        # Room for a block that never comes would only cost registers.
        resident = min(product.resident_blocks, ceiling(block.extent, self.context.target.multiprocessors))
        return [
            Nest("contraction", block, thread, emitter.finish(), description, resident, product.needs_arch_features)
        ]

    def _share(self, emitter: Emitter, number: Expr) -> BlockWork:
        problem, (rows, columns, _) = self.problem, self.product.tile
        down, across = problem.rows.tiles(rows), problem.columns.tiles(columns)
        batch, tile = build.unflatten(number, [problem.batch.extent, down * across])
        point = problem.batch.named(emitter, batch)
        if any(walk.mentions(c, (*problem.rows.axes, *problem.columns.axes)) for c in problem.contraction.live):
            tile = build.sub(down * across - 1, tile)  # in a lower triangle the last have most to do, so they go first
        tile_row, tile_column = _in_bands(emitter.let(tile, "tile"), down, across)
        row = build.mul(emitter.let(tile_row, "tile_row"), rows)
        column = build.mul(emitter.let(tile_column, "tile_column"), columns)
        area = Tile(point).along(problem.rows.axes, row, rows, problem.rows.extent)
        steps = self._steps(emitter, area.along(problem.columns.axes, column, columns, problem.columns.extent))
        return BlockWork(point, row, column, steps)

    def _steps(self, emitter: Emitter, tile: Tile) -> LiveTiles:
        contraction = self.problem.contraction
        steps = live_tiles(emitter, self.problem.depth, self.product.depth, contraction.live, tile, least=0)
        if not contraction.needed:
            return steps
        is_dead = tile.nowhere(contraction.needed)
        return replace(steps, count=emitter.let(emitter.value(build.select(is_dead, 0, steps.count)), "steps"))

    def _store(self, emitter: Emitter, fragment: Fragment, window: Window) -> None:
        contraction = self.problem.contraction
        totals = [Var("total", a.statement.target.dtype) for a in contraction.accumulations]
        finished = {a.statement.target: a.finish(total) for a, total in zip(contraction.accumulations, totals)}

        def held(i: Expr, j: Expr) -> dict[Expr, Expr]:
            return {total: fragment.cell(array, i, j) for total, array in zip(totals, fragment.arrays)}

        outputs = [output.reading(finished) for output in self.kernel.substituted()[1]]
        is_exact = contraction.is_exact and not self.is_rounded
        suspect = build.FALSE if is_exact else is_suspect(emitter, fragment, fragment.arrays)
        store_tile(emitter, outputs, fragment, window, held, unless=suspect)
        if is_exact:
            return
        with (
            emitter.when(suspect),
            each_inside(emitter, fragment.rows, window.rows, window.row) as row,
            each_inside(emitter, fragment.columns, window.columns, window.column) as column,
        ):
            serial.repair_point(emitter, self.kernel, window.batch | row | column)


def _in_bands(tile: Expr, down: int, across: int) -> tuple[Expr, Expr]:
    """The row and column of a tile, when they are numbered down each column of a band."""
    if across <= _BAND:
        return build.div(tile, across), build.mod(tile, across)
    band, within = build.div(tile, _BAND * across), build.mod(tile, _BAND * across)
    is_whole, last = build.lt(band, down // _BAND), down % _BAND or _BAND
    row = build.select(is_whole, build.mod(within, _BAND), build.mod(within, last))
    column = build.select(is_whole, build.div(within, _BAND), build.div(within, last))
    return build.op("min", build.add(build.mul(band, _BAND), row), down - 1), build.op("min", column, across - 1)
