"""The proofs that checking a program needs: of bounds, of injectivity, and that two regions are apart."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tc.ir import build, walk
from tc.ir.expr import Expr, Var
from tc.ir.program import Range, needed_for, twins

if TYPE_CHECKING:
    import islpy as isl

    from tc.poly.model import Model

_MOST_CORNER_INDICES = 4


@dataclass(frozen=True)
class Escape:
    """A point at which a subscript may be out of bounds."""

    certain: bool  # it depends on the indices alone, so the point really occurs
    value: int
    point: Mapping[Var, int]


def _model() -> Model:
    from tc.poly.model import Model  # isl is slow to load, and most programs need no more than intervals

    return Model()


def escape(subscript: Expr, extent: int, ranges: Sequence[Range], guards: Sequence[Expr]) -> Escape | None:
    """`None` if `0 <= subscript < extent` wherever the guards hold. A range's bounds use only earlier indices."""
    model = _model()
    value = model.value(subscript)
    inside = value.ge_set(model.value(build.const(0))).intersect(value.lt_set(model.value(build.const(extent))))
    outside = model.where(needed_for([subscript, *guards], ranges), guards).subtract(inside)
    indices = {r.index for r in ranges}
    certain = all(symbol in indices for symbol in model.symbols)
    # The other ranges matter only in that they may be empty there.
    witness = model.witness(outside.intersect(model.where(ranges)))
    if witness is None:
        return None
    point = {symbol: at for symbol, at in witness.items() if isinstance(symbol, Var) and symbol in indices}
    found = walk.substitute(subscript, {var: build.const(at) for var, at in point.items()})
    if certain and found.bounds[0] == found.bounds[1]:
        return Escape(True, found.bounds[0], point)
    return _at_a_corner(subscript, extent, ranges, guards) or Escape(False, found.bounds[0], point)


def _at_a_corner(subscript: Expr, extent: int, ranges: Sequence[Range], guards: Sequence[Expr]) -> Escape | None:
    """isl cannot follow `i * i`, but the ends of the ranges can be tried."""
    needed = needed_for([subscript, *guards], ranges)
    if len(needed) > _MOST_CORNER_INDICES or not all(r.constant for r in ranges):
        return None
    for corner in itertools.product(*(r.index.bounds for r in needed)):
        point = {r.index: at for r, at in zip(needed, corner)}
        value, *tests = walk.rewrite_all([subscript, *guards], None, {v: build.const(at) for v, at in point.items()})
        known = build.known(value)
        if known is not None and not 0 <= known < extent and all(test is build.TRUE for test in tests):
            return Escape(True, known, point)
    return None


def injective(subscripts: Sequence[Expr], ranges: Sequence[Range], outer: Sequence[Range]) -> bool:
    """Whether different points of `ranges` give different subscripts, at any one point of `outer`."""
    other = twins(ranges)
    others = [Range(other[r.index], *walk.rewrite_all([r.lo, r.hi], given=other)) for r in ranges]
    model = _model()
    clashes = _meetings(model, subscripts, walk.rewrite_all(subscripts, given=other), [*outer, *ranges, *others])
    return all(clashes.intersect(model.value(a).ne_set(model.value(b))).is_empty() for a, b in other.items())


def disjoint(first: Sequence[Expr], second: Sequence[Expr], ranges: Sequence[Range]) -> bool:
    """Whether the two lists of subscripts differ at every point of `ranges`."""
    return bool(_meetings(_model(), first, second, ranges).is_empty())


def _meetings(model: Model, first: Sequence[Expr], second: Sequence[Expr], ranges: Sequence[Range]) -> isl.Set:
    same = [model.value(a).eq_set(model.value(b)) for a, b in zip(first, second)]
    return functools.reduce(lambda points, part: points.intersect(part), same, model.where(ranges))
