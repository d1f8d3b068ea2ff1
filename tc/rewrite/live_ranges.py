"""Gives a range and a guard one normal form, so that work follows the live part however that was spelled.

A reduction's long range is cut to where its terms are not the identity, through masks of 0 and of -inf, and the guards
that it then implies are dropped. A range that saves little becomes a box with a guard, and so does an update's.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from tc.analysis import bounds, costs
from tc.analysis.contraction import is_contraction
from tc.analysis.masks import Masks
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Const, Expr, Tensor, Var, axis, extents
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Range,
    Reduce,
    Step,
    Update,
    bounds_of,
    domain,
    identity,
    needed_for,
    steps,
    volume,
)
from tc.rewrite.device import Device

_Ranged = TypeVar("_Ranged", Reduce, Update)
_WORTHWHILE = 0.8  # of a box; a range that is likely to keep more, as a padded filter's does, is better as a guard


def live_ranges(program: Program, device: Device) -> Program:
    return replace(program, body=tuple(_region(program.body, Masks())))


def _region(body: Iterable[Node], masks: Masks) -> Iterator[Step]:
    checks: list[Map] = []
    for step in steps(body):
        if isinstance(step, Loop):
            yield replace(step, body=tuple(_region(step.body, masks)))
        elif isinstance(step, Map):
            masks.learn(step)
            yield step
        elif isinstance(step, Update):
            yield _update(step, checks)
        else:
            yield from _reduction(step, masks, checks)
    # They come last, so as not to stand between statements that could share a kernel.
    if scalar := [check for check in checks if not check.axes]:
        yield replace(scalar[0], value=build.add(*(check.value for check in scalar)))
    yield from (check for check in checks if check.axes)


def _reduction(statement: Reduce, masks: Masks, checks: list[Map]) -> Iterator[Step]:
    if is_contraction(statement) or not _varies_with_every_axis(statement):
        own, statement = _checks_apart(statement)
        checks += own
    if statement.gives_position or walk.has_checks(*bounds_of(statement.ranges)):
        yield statement  # an argmax tells a term of -inf from none at all
        return
    neutral = identity(statement.op, statement.value.dtype)
    indices = [r.index for r in statement.ranges]
    guards = bounds.guarded(statement.value, neutral)[0]
    live = masks.live(statement)
    # However short a cache is, what lies past a position in it may be anything, so a weight of 0 is not enough.
    always = any(c not in guards and not all(v.within for v in walk.variables(c)) for c in live)
    for position, r in enumerate(statement.ranges):
        # A mask of -inf keeps one term, so that a softmax of nothing else is still NaN.
        keeps_one = neutral.dtype.is_float and (statement.op != "add" or not set(live) <= set(guards))
        is_long = always or volume([r]) >= costs.SHORT_RANGE
        tighter = _tightened(r, live, indices[position + 1 :], keeps_one) if is_long else r
        if tighter != r and (always or _pays(tighter)):
            statement = _with_range(statement, position, tighter)
    statement = _from_zero(statement)
    if volume(statement.ranges) == 0:
        yield Map(statement.target, statement.axes, neutral, statement.origin)
        return
    if not all(r.constant for r in statement.ranges) and not _any_pays(statement.ranges):
        statement = bounds.as_box(statement)
    outside = [g for g in guards if g in live and not walk.mentions(g, indices)]
    if outside and is_contraction(statement) and walk.is_harmless(*statement.expressions):
        yield from _guarded_afterwards(statement, outside, neutral)
    else:
        yield statement


def _tightened(over: Range, live: Sequence[Expr], later: Sequence[Var], keeps_one: bool) -> Range:
    index = over.index
    own = [c for c in live if walk.mentions(c, [index]) and not walk.mentions(c, later)]
    if not own:
        return over
    tighter, rest = bounds.clipped(over, own)
    if rest and over.constant:
        hull = bounds.hull(index, rest)
        tighter = bounds.clipped(tighter, hull.conditions)[0]
    may_be_empty = not bounds.implies((), build.lt(tighter.lo, tighter.hi))
    if not keeps_one or not may_be_empty:
        return tighter
    if not over.constant:
        return over
    lo = build.op("min", tighter.lo, index.extent - 1)
    return Range(index, lo, build.op("max", tighter.hi, build.add(lo, 1)))


def _pays(over: Range) -> bool:
    """Whether it is better as a range than as a guard on its box."""
    box = bounds.box_length(over)
    if over.constant or box < costs.SHORT_RANGE:
        return False
    unknown = walk.loads(over.lo, over.hi) or not all(v.within for v in walk.variables(over.lo, over.hi))
    return bool(unknown) or costs.likely_length(over) <= _WORTHWHILE * box


def _any_pays(ranges: Sequence[Range]) -> bool:
    """However short, a range that is read from data does if each of its values is a long reduction."""
    return any(
        _pays(r) or (walk.loads(r.lo, r.hi) and volume(ranges[n + 1 :]) >= costs.SHORT_RANGE)
        for n, r in enumerate(ranges)
    )


def _with_range(statement: Reduce, position: int, tighter: Range) -> Reduce:
    ranges = list(statement.ranges)
    ranges[position] = tighter
    return replace(statement, ranges=tuple(ranges), value=bounds.assuming(tighter.conditions, statement.value))


def _from_zero(statement: Reduce) -> Reduce:
    """With an axis for each range whose ends have become known."""
    for position in range(len(statement.ranges)):
        ranges = list(statement.ranges)
        over = ranges[position]
        first, end = build.known(over.lo), build.known(over.hi)
        if not over.constant and first is not None and end is not None and first < end:
            index = axis(over.index.name, end - first)
            ranges[position] = Range.of(index)
            statement = replace(statement, ranges=tuple(ranges)).rewritten(given={over.index: build.add(index, first)})
    return statement


def _guarded_afterwards(statement: Reduce, guards: Sequence[Expr], neutral: Const) -> list[Step]:
    """A guard on the result's indices alone, as for a triangle of it, selects from a plain contraction."""
    whole = replace(statement, target=replace(statement.target), value=bounds.assuming(guards, statement.value))
    value = build.select(build.both(*guards), whole.element, neutral)
    return [whole, Map(statement.target, statement.axes, value, statement.origin)]


def _update(update: Update, checks: list[Map]) -> Update:
    """Points that do not depend on data are a box with a predicate, which any map's mapping runs in parallel."""
    varying = [r for r in update.ranges if not r.constant]
    ends = walk.rewrite_all(bounds_of(varying), walk.unchecked)
    largest = max(tensor.size for tensor in (update.target, *walk.tensors(*update.expressions)))
    is_sparse = math.prod(map(bounds.box_length, update.ranges)) > largest * (costs.SHORT_RANGE if update.op else 4)
    own, plain = _checks_apart(update)
    if (
        not varying
        or is_sparse
        or walk.has_checks(*bounds_of(plain.ranges))
        or any(map(walk.variables, walk.loads(*ends)))
    ):
        return update
    checks += own
    axes, given, conditions = bounds.box_of(plain.ranges)
    moved = plain.rewritten(given=given)
    return replace(moved, ranges=tuple(map(Range.of, axes)), predicate=build.both(*conditions, moved.predicate))


def _varies_with_every_axis(statement: Reduce) -> bool:
    used = walk.variables(*bounds_of(statement.ranges))
    return bool(statement.axes) and all(a in used or a.extent == 1 for a in statement.axes)


def _checks_apart(statement: _Ranged) -> tuple[list[Map], _Ranged]:
    """A statement that makes the bounds checks in the ends of the ranges, and the statement without them."""
    ends = [end for end in bounds_of(statement.ranges) if end.checked]
    over = needed_for(ends, domain(statement))
    if not ends or not all(r.constant for r in over):
        return [], statement
    axes = tuple(r.index for r in over)
    checks = Map(Tensor("ends", I64, extents(axes)), axes, build.add(*ends), statement.origin)
    ranges = tuple(Range(r.index, *walk.rewrite_all([r.lo, r.hi], walk.unchecked)) for r in statement.ranges)
    return [checks], replace(statement, ranges=ranges)
