"""Skips the tiles of scores that a mask read from data leaves dead, as for documents packed in one sequence.

A block finds the extremes of each row's side of a comparison, and then the first and last column that could meet them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tc.ir import build, walk
from tc.ir.dtypes import I32, I64
from tc.ir.expr import Expr, Op, Var
from tc.ir.program import Combiner, identity
from tc.loops import Barrier, Element
from tc.schedule.builder import element
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.warps import WARP, shuffled
from tc.schedule.matrix.epilogue import Window
from tc.schedule.matrix.live import LiveTiles

_FEWEST_TILES = 4


def narrowed_by_data(
    emitter: Emitter, thread: Var, masks: Sequence[Expr], window: Window, shape: tuple[int, int], tiles: LiveTiles
) -> LiveTiles:
    """One tile is left at least. `shape` is a tile's rows and columns."""
    columns, width = window.columns, shape[1]
    if columns.tiles(width) < _FEWEST_TILES:
        return tiles
    tests = [test for mask in masks if (test := _for_some_row(emitter, thread, mask, window, shape[0])) is not None]
    if not tests:
        return tiles
    first, last = emitter.mutable("first", identity("min", I32)), emitter.mutable("last", identity("max", I32))
    end = build.op("min", build.mul(build.add(tiles.first, tiles.count), width), columns.extent)
    with emitter.loop("column", build.add(build.mul(tiles.first, width), thread), end, thread.extent, unroll=4) as at:
        tile = build.cast(build.div(at, width), I32)
        with emitter.when(walk.substitute(build.both(*tests), window.batch | columns.point(at))):
            emitter.assign(first, build.op("min", first, tile))
            emitter.assign(last, tile)
    _in_block(emitter, thread, [(first, "min"), (last, "max")])
    is_found = build.le(first, last)
    start = emitter.narrowed("first_live", build.select(is_found, build.cast(first, I64), 0), columns.tiles(width))
    count = build.select(is_found, build.add(build.sub(build.cast(last, I64), start), 1), 1)
    return replace(tiles, first=start, count=emitter.narrowed("live_tiles", count, columns.tiles(width) + 1))


def _for_some_row(emitter: Emitter, thread: Var, mask: Expr, window: Window, rows: int) -> Expr | None:
    """A condition on the column that holds if the mask does in any of the block's rows."""
    if not walk.mentions(mask, window.rows.axes):
        return mask
    if not isinstance(mask, Op) or mask.name not in ("eq", "lt", "le") or not mask.args[0].dtype.is_integer:
        return None
    a, b = (build.cast(side, side.dtype.wide) for side in mask.args)
    own, other = (a, b) if walk.mentions(a, window.rows.axes) else (b, a)
    if walk.mentions(own, window.columns.axes) or walk.mentions(other, window.rows.axes):
        return None
    least, most = (emitter.mutable(op, identity(op, own.dtype)) for op in ("min", "max"))
    with emitter.loop("row", build.mod(thread, WARP), rows, WARP) as n:
        point = window.batch | window.rows.point(window.rows.clamped(build.add(window.row, n)))
        value = emitter.let(emitter.value(walk.substitute(own, point)), "own")
        emitter.assign(least, build.op("min", least, value))
        emitter.assign(most, build.op("max", most, value))
    _in_warp(emitter, [(least, "min"), (most, "max")])
    low, high = emitter.let(least, "least"), emitter.let(most, "most")
    if mask.name == "eq":
        return build.both(build.le(low, other), build.le(other, high))
    return build.op(mask.name, low, other) if own is a else build.op(mask.name, other, high)


def _in_warp(emitter: Emitter, cells: Sequence[tuple[Element, Combiner]]) -> None:
    for step in range(WARP.bit_length() - 1):
        for cell, op in cells:
            emitter.assign(cell, build.op(op, cell, emitter.let(shuffled(cell, 1 << step), "other")))


def _in_block(emitter: Emitter, thread: Var, cells: Sequence[tuple[Element, Combiner]]) -> None:
    _in_warp(emitter, cells)
    warps = thread.extent // WARP
    boards = [emitter.shared(f"{cell.array.name}_of_warp", cell.dtype, max(2, warps)) for cell, _ in cells]
    with emitter.when(build.eq(build.mod(thread, WARP), 0)):
        for board, (cell, _) in zip(boards, cells):
            emitter.assign(element(board, build.div(thread, WARP)), cell)
    emitter.emit(Barrier())
    with emitter.loop("warp", 0, warps, unroll=0) as warp:
        for board, (cell, op) in zip(boards, cells):
            emitter.assign(cell, build.op(op, cell, element(board, warp)))
