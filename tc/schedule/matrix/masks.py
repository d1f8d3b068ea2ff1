"""Finds the tiles of scores that a mask on indices rules out, and those that it leaves whole."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Expr, Select, Var, axis
from tc.ir.program import identity
from tc.poly.extremes import Points
from tc.schedule.emitter import Point
from tc.schedule.masking import equals
from tc.schedule.matrix.flash import Flash
from tc.schedule.matrix.problem import Problem

_MOST_CONDITIONS = 8


@dataclass(frozen=True)
class Masks:
    """Over the batch axes, `tile_row` and, for `is_plain`, `tile_column`."""

    tile_row: Var
    tile_column: Var
    first: Expr  # the tiles of columns that a row of tiles needs
    count: Expr  # at least 1
    is_plain: Expr  # whether a tile has no padding columns, and `assumed` holds all over it
    assumed: Point  # conditions, and the value that each has wherever a score counts


def _dead(flash: Flash, given: Point) -> Expr:
    """Where a score adds nothing to anything, once the nodes in `given` are replaced."""
    terms = [(r.monoid.reductions[0].op, r.monoid.terms[0]) for r in flash.reductions]
    terms += [("add", flash.second.left)] if flash.second else []
    conditions = [equals(walk.substitute(flash.softmax.argument, given), -math.inf)] if flash.softmax else []
    for op, term in terms:
        if not flash.is_weighted(term) and not op.startswith("arg"):
            conditions.append(equals(walk.substitute(term, given), identity(op, term.dtype).value))
        elif not flash.is_weighted(term) or walk.mentions(term, flash.scores):
            return build.FALSE
    return build.both(*conditions)


def masks_of(flash: Flash, problem: Problem, rows: int, columns: int) -> Masks:
    tiles = problem.columns.tiles(columns)
    tile_row, tile_column = axis("tile_row", problem.rows.tiles(rows)), axis("tile_column", tiles)
    i, j = axis("i", rows), axis("j", columns)
    row, column = build.add(build.mul(tile_row, rows), i), build.add(build.mul(tile_column, columns), j)
    point = problem.rows.point(row) | problem.columns.point(column)
    is_row, is_column = build.lt(row, problem.rows.extent), build.lt(column, problem.columns.extent)
    whole = build.lt(tile_column, problem.columns.extent // columns)
    dead = _dead(flash, {})
    if dead is build.FALSE or walk.has_checks(*flash.expressions):  # a tile that is skipped would check nothing
        return Masks(tile_row, tile_column, build.const(0), build.const(tiles), whole, {})

    inside = (i, j, *flash.scores, tile_row, tile_column)
    live = Points(inside, [is_row, is_column, build.op("not", walk.substitute(dead, point))])
    first, last = live.extremes(tile_column, (i, j))
    assumed: Point = {}
    for condition in _conditions(flash):
        for value in (build.TRUE, build.FALSE):
            is_needed = _dead(flash, {condition: build.op("not", value)}) is build.TRUE
            if is_needed and Points(inside, [walk.substitute(condition, point)]).is_exact:
                assumed[condition] = value
    holds = build.both(*(c if value is build.TRUE else build.op("not", c) for c, value in assumed.items()))
    broken = Points(inside, [is_row, is_column, build.op("not", walk.substitute(holds, point))])
    count = build.op("max", build.add(build.sub(last, first), 1), 1)
    return Masks(tile_row, tile_column, first, count, build.both(whole, broken.is_empty((i, j))), assumed)


def _conditions(flash: Flash) -> list[Expr]:
    selects = [e for e in walk.nodes(flash.softmax.argument) if isinstance(e, Select)] if flash.softmax else []
    parts = [part for select in selects for part in build.conjuncts(select.condition)]
    return list(dict.fromkeys(parts))[:_MOST_CONDITIONS]
