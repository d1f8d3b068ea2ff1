"""Finds, with isl, the tiles of scores that a mask on indices rules out, and those that it leaves whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tc.ir import build, walk
from tc.ir.expr import Cast, Const, Expr, Op, Select, Tensor, Var, axis
from tc.ir.kernel import Kernel
from tc.ir.program import Reduce, identity
from tc.poly import nests
from tc.poly.model import Model
from tc.schedule.matrix.chain import Chain
from tc.schedule.matrix.problem import Point, Problem
from tc.schedule.matrix.softmaxes import is_positive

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


def _equals(e: Expr, neutral: float) -> Expr:
    """A condition under which `e` is `neutral`, as long as the scores are finite."""
    match e:
        case Const(value):
            return build.const(value == neutral, build.TRUE.dtype)
        case Select(condition, then, otherwise):
            return build.select(condition, _equals(then, neutral), _equals(otherwise, neutral))
        case Cast(value) if value.dtype.is_float and e.dtype.is_float:
            return _equals(value, neutral)
        case Op("add", (a, b)) if math.isinf(neutral):
            return build.either(_equals(a, neutral), _equals(b, neutral))
        case Op("sub", (a, _)) if math.isinf(neutral):
            return _equals(a, neutral)
        case Op("exp", (a,)) if neutral == 0:
            return _equals(a, -math.inf)
        case Op("div", (a, _)) if neutral == 0:
            return _equals(a, neutral)
        case Op("mul", (a, b)) if neutral == 0:
            return build.either(_equals(a, neutral), _equals(b, neutral))
        case Op("mul" | "div", (a, b)) if math.isinf(neutral) and is_positive(b):
            return _equals(a, neutral)
        case Op("mul", (a, b)) if math.isinf(neutral) and is_positive(a):
            return _equals(b, neutral)
    return build.FALSE


def _dead(chain: Chain, given: Point) -> Expr:
    """Where a score adds nothing to anything, once the nodes in `given` are replaced."""
    terms = [(r.monoid.reductions[0].op, r.monoid.terms[0]) for r in chain.reductions]
    terms += [("add", chain.second.left)] if chain.second else []
    conditions = [_equals(walk.substitute(chain.softmax.argument, given), -math.inf)] if chain.softmax else []
    for op, term in terms:
        if not chain.is_weighted(term) and not op.startswith("arg"):
            conditions.append(_equals(walk.substitute(term, given), identity(op, term.dtype).value))
        elif not chain.is_weighted(term) or walk.mentions(term, chain.scores):
            return build.FALSE
    return build.both(*conditions)


def masks_of(chain: Chain, problem: Problem, rows: int, columns: int) -> Masks:
    tiles = problem.columns.tiles(columns)
    tile_row, tile_column = axis("tile_row", problem.rows.tiles(rows)), axis("tile_column", tiles)
    i, j = axis("i", rows), axis("j", columns)
    row, column = build.add(build.mul(tile_row, rows), i), build.add(build.mul(tile_column, columns), j)
    point = problem.rows.point(row) | problem.columns.point(column)
    is_row, is_column = build.lt(row, problem.rows.extent), build.lt(column, problem.columns.extent)
    whole = build.lt(tile_column, problem.columns.extent // columns)
    dead = _dead(chain, {})
    if dead is build.FALSE or walk.has_checks(*chain.expressions):  # a tile that is skipped would check nothing
        return Masks(tile_row, tile_column, build.const(0), build.const(tiles), whole, {})

    inside = (i, j, *chain.scores, tile_row, tile_column)
    live = _Points(inside, [is_row, is_column, build.op("not", walk.substitute(dead, point))])
    first, last = live.extremes(tile_column, (i, j))
    assumed: Point = {}
    for condition in _conditions(chain):
        for value in (build.TRUE, build.FALSE):
            is_needed = _dead(chain, {condition: build.op("not", value)}) is build.TRUE
            if is_needed and _Points(inside, [walk.substitute(condition, point)]).is_exact:
                assumed[condition] = value
    holds = build.both(*(c if value is build.TRUE else build.op("not", c) for c, value in assumed.items()))
    broken = _Points(inside, [is_row, is_column, build.op("not", walk.substitute(holds, point))])
    count = build.op("max", build.add(build.sub(last, first), 1), 1)
    return Masks(tile_row, tile_column, first, count, build.both(whole, broken.is_empty((i, j))), assumed)


def trimmed(kernel: Kernel) -> Kernel:
    """With each reduction stopping where a mask rules out the rest of its terms: at a position in a cache, say."""
    ends: dict[Tensor, Expr] = {}
    for r in kernel.substituted()[0]:
        if len(r.ranges) == 1 and r.ranges[0].constant and not r.gives_position and not walk.has_checks(r.value):
            dead, index = _equals(r.value, identity(r.op, r.value.dtype).value), r.ranges[0].index
            if walk.mentions(dead, [index]) and index.extent:
                live = _Points((index, *kernel.inner(r)), [build.op("not", dead)])
                # The first term stays, so that a softmax of nothing but -inf is still NaN.
                end = build.add(live.extremes(index, kernel.inner(r))[1], 1)
                if not isinstance(end, Const) and set(walk.tensors(end)) <= set(kernel.inputs):
                    ends[r.target] = end
    phases = [
        replace(s, ranges=(replace(s.ranges[0], hi=ends[s.target]),))
        if isinstance(s, Reduce) and s.target in ends
        else s
        for s in kernel.statements
    ]
    return replace(kernel, phases=tuple(phases))


def _conditions(chain: Chain) -> list[Expr]:
    selects = [e for e in walk.nodes(chain.softmax.argument) if isinstance(e, Select)] if chain.softmax else []
    parts = [part for select in selects for part in build.conjuncts(select.condition)]
    return list(dict.fromkeys(parts))[:_MOST_CONDITIONS]


class _Points:
    """Where conditions may hold. What isl cannot follow may have any value, unless it is one value in a block."""

    def __init__(self, varying: Sequence[Var], conditions: Sequence[Expr]) -> None:
        self.model = Model()
        self.points = self.model.where((), conditions)
        self.unknown = [e for e in self.model.opaque if walk.mentions(e, varying) or not walk.stays_in_bounds(e)]

    @property
    def is_exact(self) -> bool:
        return not self.unknown

    def _without(self, points: isl.Set, hidden: Sequence[Expr]) -> isl.Set:
        for name in (self.model.symbols[e] for e in (*hidden, *self.unknown) if e in self.model.symbols):
            at = points.find_dim_by_name(isl.dim_type.param, name)
            points = points.project_out(isl.dim_type.param, at, 1)
        return points.coalesce()

    def extremes(self, index: Var, hidden: Sequence[Var]) -> tuple[Expr, Expr]:
        """The least and greatest value of an axis at any of the points; its last and first if there is none."""
        points = self._without(self.model.as_set(self.points, [index], "tile"), hidden)
        given = self._without(self.model.context, (*hidden, index))
        last, first = (self.model.value(build.const(n)).intersect_params(given) for n in (index.extent - 1, 0))
        ends = points.dim_min(0).union_min(last), points.dim_max(0).union_max(first)
        lo, hi = (nests.expression(self.model, end.coalesce(), given) for end in ends)
        return lo, hi

    def is_empty(self, hidden: Sequence[Var]) -> Expr:
        given = self._without(self.model.context, hidden)
        return nests.expression(self.model, given.subtract(self._without(self.points, hidden)).coalesce(), given)
