"""Computes a kernel's outputs from a tile of totals in registers, and stores them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Expr
from tc.ir.kernel import Output
from tc.schedule.emitter import Emitter, Point
from tc.schedule.evaluation import Known
from tc.schedule.matrix.problem import Flat
from tc.schedule.matrix.tiles import CHUNK_BYTES, Fragment, Strip

Held = Callable[[Expr, Expr], Point]  # the registers that stand for nodes, at a thread's row and column


@dataclass(frozen=True)
class Window:
    """Where a tile lies in the result."""

    batch: Point
    rows: Flat
    columns: Flat
    row: Expr
    column: Expr


@contextmanager
def each_inside(emitter: Emitter, strip: Strip, side: Flat, first: Expr) -> Iterator[Point]:
    """A loop over a thread's rows or columns, the padding apart."""
    with emitter.loop("n", 0, strip.count, unroll=1) as n:
        position = build.add(first, strip.at(n))
        with emitter.when(build.lt(position, side.extent)):
            yield side.named(emitter, emitter.narrowed("position", position, side.extent))


def widest_run(outputs: Sequence[Output], columns: Flat) -> int:
    return math.gcd(CHUNK_BYTES // min(output.tensor.dtype.bytes for output in outputs), columns.extent)


def store_tile(
    emitter: Emitter, outputs: Sequence[Output], totals: Fragment, window: Window, held: Held, unless: Expr
) -> None:
    """Padding stores nothing, and evaluates nothing."""
    columns = window.columns
    totals = totals.widened(emitter, widest_run(outputs, columns))
    run = math.gcd(totals.columns.run, columns.extent)
    with emitter.when(build.op("not", unless)), emitter.loop("j", 0, totals.columns.count // run, unroll=0) as group:
        j = build.mul(group, run)
        start = build.div(build.add(window.column, totals.columns.at(j)), run)
        with emitter.when(build.lt(start, columns.extent // run)):
            start = build.mul(emitter.narrowed("column", start, columns.extent // run), run)
            points = [window.batch | columns.point(build.add(start, n)) for n in range(run)]
            lanes = [[output.at(point) for output in outputs] for point in points]
            known = _read_once(emitter, [output for lane in lanes for output in lane], window.rows)
            with emitter.loop("i", 0, totals.rows.count, unroll=0) as i:
                row = build.add(window.row, totals.rows.at(i))
                with emitter.when(build.lt(row, window.rows.extent)):
                    point = window.rows.point(emitter.narrowed("row", row, window.rows.extent))
                    cells = [point | held(i, build.add(j, n)) for n in range(run)]
                    emitter.store([output.at(at) for lane, at in zip(lanes, cells) for output in lane], known)


def _read_once(emitter: Emitter, outputs: Sequence[Output], rows: Flat) -> Known:
    """Loads what all rows share, such as a bias."""
    loads = walk.loads(*(e for output in outputs for e in output.expressions))
    plain = [load for load in loads if not walk.loads(*load.subscripts) and not walk.has_checks(load)]
    shared = [load for load in plain if emitter.may_speculate(load) and not walk.mentions(load, rows.axes)]
    known = Known()
    emitter.values(shared, known, keep=shared)
    return known
