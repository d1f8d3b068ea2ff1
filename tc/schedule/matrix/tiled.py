"""The mapping of a contraction: a block for each tile of the result, and for each part of the depth if it is split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.analysis.contraction import Accumulation
from tc.ir import build
from tc.ir.expr import Expr, Tensor, Var, axis, extents
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Map, Range, Reduce, Step, origins
from tc.loops import Nest
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter
from tc.schedule.gpu import basic
from tc.schedule.matrix.epilogue import Window, reading, store_tile
from tc.schedule.matrix.multiplier import Multiplier
from tc.schedule.matrix.problem import Problem
from tc.schedule.matrix.product import BlockWork, Product
from tc.schedule.rounding import ceiling

_BAND = 8  # rows of tiles that neighbouring blocks sweep together, so that the L2 cache holds both their operands


@dataclass(frozen=True)
class Tiled:
    kernel: Kernel
    context: Context[Gpu]
    problem: Problem
    product: Product[Multiplier]
    split: int = 1  # every part has at least one step

    def lower(self) -> Sequence[Nest]:
        accumulations = self.problem.contraction.accumulations
        totals = [Var("total", a.statement.target.dtype) for a in accumulations]
        part = axis("part", self.split)
        if self.split == 1:
            finished = {a.statement.target: a.finish(total) for a, total in zip(accumulations, totals)}
            return [self._nest(reading(self.kernel.substituted()[1], finished), totals, part)]
        problem = self.problem
        axes = (part, *problem.batch.axes, *problem.rows.axes, *problem.columns.axes)
        shape = extents(axes)
        partials = [
            Map(Tensor(f"{a.statement.target.name}_parts", total.dtype, shape), axes, total, a.statement.origin)
            for a, total in zip(accumulations, totals)
        ]
        first = self._nest([Output(p, (), axes, p.value) for p in partials], totals, part)
        second = basic.choose(self._second_stage(partials, part), self.context, may_split=False)
        return [first, *second.lower()]

    def _second_stage(self, partials: Sequence[Map], part: Var) -> Kernel:
        """The kernel, with each reduction over the parts instead."""

        def combined(accumulation: Accumulation, partial: Map) -> list[Step]:
            statement = accumulation.statement
            gathered = replace(statement, ranges=(Range.of(part),), value=build.load(partial.target, partial.axes))
            if not accumulation.factors:
                return [gathered]
            unscaled = replace(statement.target, name=f"{statement.target.name}_sum")
            value = accumulation.finish(build.load(unscaled, statement.axes))
            return [replace(gathered, target=unscaled), Map(statement.target, statement.axes, value, statement.origin)]

        new = {a.statement.target: combined(a, p) for a, p in zip(self.problem.contraction.accumulations, partials)}
        phases = [p for s in self.kernel.statements for p in (new[s.target] if isinstance(s, Reduce) else [s])]
        return replace(self.kernel, phases=tuple(phases))

    def _nest(self, outputs: Sequence[Output], totals: Sequence[Var], part: Var) -> Nest:
        problem, product = self.problem, self.product
        rows, columns, depth = product.tile
        down, across = problem.rows.tiles(rows), problem.columns.tiles(columns)
        grid = [problem.batch.extent, self.split, down * across]
        block, thread = axis("block", grid[0] * grid[1] * grid[2]), axis("thread", product.threads)
        emitter = Emitter(self.context.memory, self.context.options.vector)
        batch, own_part, tile = build.unflatten(block, grid)
        point = problem.batch.named(emitter, batch)
        own_part = emitter.let(own_part, "part")
        tile_row, tile_column = _in_bands(emitter.let(tile, "tile"), down, across)
        row = build.mul(emitter.let(tile_row, "tile_row"), rows)
        column = build.mul(emitter.let(tile_column, "tile_column"), columns)
        every = problem.depth.tiles(depth)
        each = ceiling(every, self.split)
        first = build.mul(own_part, each)
        steps = emitter.let(build.op("min", each, build.sub(every, first)), "steps")
        emitter.comment(origins(self.kernel.reductions))
        with product.compute(emitter, thread, BlockWork(point, row, column, first, steps)) as fragment:
            if self.split == 1:
                emitter.comment(origins(self.kernel.maps_and_updates))

            def held(i: Expr, j: Expr) -> dict[Expr, Expr]:
                return {total: fragment.cell(array, i, j) for total, array in zip(totals, fragment.arrays)}

            window = Window({**point, part: own_part}, problem.rows, problem.columns, row, column)
            store_tile(emitter, outputs, fragment, window, held)
        parts = f", the depth in {self.split} parts" * (self.split > 1)
        description = f"contraction in tiles of {rows}x{columns}x{depth}{parts}: {product}"
        # Room for a block that never comes would only cost registers.
        resident = min(product.resident_blocks, ceiling(block.extent, self.context.target.multiprocessors))
        return Nest("contraction", block, thread, emitter.finish(), description, resident, product.needs_arch_features)


def _in_bands(tile: Expr, down: int, across: int) -> tuple[Expr, Expr]:
    """The row and column of a tile, when they are numbered down each column of a band."""
    if across <= _BAND:
        return build.div(tile, across), build.mod(tile, across)
    band, within = build.div(tile, _BAND * across), build.mod(tile, _BAND * across)
    is_whole, last = build.lt(band, down // _BAND), down % _BAND or _BAND
    row = build.select(is_whole, build.mod(within, _BAND), build.mod(within, last))
    column = build.select(is_whole, build.div(within, _BAND), build.div(within, last))
    return build.op("min", build.add(build.mul(band, _BAND), row), down - 1), build.op("min", column, across - 1)
