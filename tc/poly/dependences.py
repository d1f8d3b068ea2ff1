"""Which elements an update writes: whether any of them is also read, and whether it leaves any alone."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import takewhile

import islpy as isl

from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Var, axis
from tc.ir.program import Map, Range, Update, twins
from tc.poly.model import Model


def reads_what_another_writes(update: Update, load: Load) -> bool:
    """Whether the load, at one point of the update, may see an element that another point writes."""
    if load.subscripts == update.subscripts:
        return update.op is not None
    other = twins(update.ranges)
    inside = [c for r in update.ranges for c in r.conditions]
    writing = walk.rewrite_all([*inside, update.predicate], given=other)
    written = walk.rewrite_all(update.subscripts, given=other)
    distinct = build.either(*(build.op("ne", index, copy) for index, copy in other.items()))
    meeting = map(build.eq, load.subscripts, written)
    # The load may be part of the predicate, and is then made wherever the conditions before it hold.
    reading = takewhile(lambda c: load not in walk.loads(c), build.conjuncts(update.predicate))
    return not Model().where((), [*inside, *reading, *writing, *meeting, distinct]).is_empty()


def write_everything(updates: Sequence[tuple[Sequence[Range], Update]], start: Map | None = None) -> bool:
    """Whether the updates, each inside its loops, together write every element, whatever the scalars and data.

    Of a tensor that `start` defines, only the elements that are needed count.
    """
    model = Model()
    element = [axis("e", extent) for extent in updates[0][1].target.shape]
    needed = [walk.substitute(start.needed, dict(zip(start.axes, element)))] if start else []
    parts = []
    for loops, update in updates:
        conditions = [update.predicate, *map(build.eq, update.subscripts, element)]
        parts.append(_elements(model, [*loops, *update.ranges], conditions, element))
    everything = model.as_set(model.where(map(Range.of, element), needed), element, "S")
    if model.opaque:
        return False
    return bool(everything.is_subset(functools.reduce(isl.Set.union, parts)))


def meets_everything(ranges: Sequence[Range], subscripts: Sequence[Expr], shape: Sequence[int]) -> bool:
    """Whether the subscripts meet every element as the ranges run, whatever the scalars and data."""
    model, element = Model(), [axis("e", extent) for extent in shape]
    met = _elements(model, ranges, map(build.eq, subscripts, element), element)
    return not model.opaque and bool(model.as_set(model.where(map(Range.of, element)), element, "S").is_subset(met))


def _elements(model: Model, over: Sequence[Range], conditions: Iterable[Expr], element: Sequence[Var]) -> isl.Set:
    """The values of `element` for which the conditions hold at some point of `over`."""
    points = model.as_set(model.where(over, conditions), [*element, *(r.index for r in over)], "S")
    return points.project_out(isl.dim_type.set, len(element), len(over)).set_tuple_name("S")


def overwrites(
    clock: Sequence[Var],
    writing: Sequence[Range],
    written: Sequence[Expr],
    reading: Sequence[Range],
    read: Sequence[Expr],
    pending: bool,
) -> bool:
    """Whether a point of `writing` may write an element after a point of `reading` has met it.

    `clock` has the variables of the loops that both are in. `pending` says that the write is the later in an iteration.
    """
    later = twins(writing)
    order = build.TRUE if pending else build.FALSE
    for index in reversed(clock):
        order = build.either(build.lt(index, later[index]), build.both(build.eq(index, later[index]), order))
    inside = walk.rewrite_all([c for r in writing for c in r.conditions], given=later)
    meeting = map(build.eq, walk.rewrite_all(written, given=later), read)
    conditions = [*inside, *(c for r in reading for c in r.conditions), *meeting, order]
    return not Model().where((), (c for c in conditions if not walk.reads_or_checks(c))).is_empty()
