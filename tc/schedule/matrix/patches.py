"""Turns a warp's totals through its own patch of shared memory, so that 8 lanes store 128 contiguous bytes of a row.

The tensor cores leave a lane 2 neighbours in each of 8 rows. A patch takes those rows for 8 runs of columns at a
time. It has a plane for each 4 places of a run, so that no access has a bank conflict.
"""

from __future__ import annotations

from tc.ir import build
from tc.ir.build import Linear, Operand
from tc.ir.dtypes import F32
from tc.ir.expr import Expr
from tc.loops import Invoke, Primitive
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.warps import WARP
from tc.schedule.matrix.tiles import Fragment, Strip

_ROWS = _LANES = 8  # of a patch, and across one of its rows afterwards
_WORD_RUN = 4  # totals in the widest access
_LONGEST_RUN = 8
_PLANE = 304  # totals: 8 rows of 36, and then half of the banks
_PATCH = 2 * _PLANE
_SYNC_WARP = Invoke(Primitive("__syncwarp", "cuda/base.cuh"))


def shared_bytes(threads: int) -> int:
    return threads // WARP * _PATCH * F32.bytes


def turned(emitter: Emitter, thread: Expr, threads: int, totals: Fragment, run: int) -> Fragment:
    """Of warps that each have 16 whole rows of `float` totals. A lane then has up to `run` neighbours."""
    run = min(run, _LONGEST_RUN)
    if run < _WORD_RUN:
        return totals
    width, pitch, down = _LANES * run, WARP + WARP // run, WARP // _LANES
    patches = emitter.shared("patches", F32, threads // WARP * _PATCH)
    warp, lane = build.div(thread, WARP), build.mod(thread, WARP)

    def place(row: Operand, column: Operand) -> Expr:
        plane, word = build.div(build.mod(column, run), _WORD_RUN), build.div(column, run)
        start = build.add(build.mul(plane, _PLANE), build.mul(row, pitch))
        return build.add(start, build.mul(word, _WORD_RUN), build.mod(column, _WORD_RUN))

    def own(row: Expr, column: Expr, unit: int) -> Linear:
        """Where a lane's accesses start, as a multiple of their length."""
        offset = build.add(build.mul(warp, _PATCH), place(row, column))
        return build.linear(emitter.let(build.div(offset, unit), "patch")) * unit

    row, column = build.div(lane, _LANES), build.mul(build.mod(lane, _LANES), run)
    to, of = own(build.div(lane, 4), build.mul(build.mod(lane, 4), 2), 2), own(row, column, _WORD_RUN)
    rows = Strip(build.add(build.mul(warp, 2 * _ROWS), row), 2 * _ROWS // down, 1, down)
    arrays = tuple(emitter.registers(array.name, F32, array.size) for array in totals.arrays)
    result = Fragment(rows, Strip(column, totals.columns.count // 2, run, width), _LANES, False, arrays)
    given = [(8 * (j // 2) + j % 2, j) for j in range(2 * run)]
    taken = [(i, j) for i in range(_ROWS // down) for j in range(run)]
    for old, new in zip(totals.arrays, arrays):
        with (
            emitter.loop("half", 0, 2, unroll=0) as half,
            emitter.loop("runs", 0, result.columns.count // run, unroll=0) as n,
        ):
            cells = [totals.cell(old, half, build.add(build.mul(n, 2 * run), j)) for _, j in given]
            emitter.write(patches, [to + build.linear(place(0, x)) for x, _ in given], cells)
            emitter.emit(_SYNC_WARP)
            values = emitter.read(patches, [of + build.linear(place(i * down, j)) for i, j in taken])
            for (i, j), value in zip(taken, values):
                at = build.add(build.mul(half, _ROWS // down), i), build.add(build.mul(n, run), j)
                emitter.assign(result.cell(new, *at), value)
            emitter.emit(_SYNC_WARP)
    return result
