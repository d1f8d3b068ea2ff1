"""Which elements an update writes: whether any of them is also read, and whether it leaves any alone."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import takewhile

import islpy as isl

from tc.ir import build, walk
from tc.ir.expr import Load, axis
from tc.ir.program import Map, Range, Statement, Update, domain, twins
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
        over = [*loops, *update.ranges]
        points = model.where(over, [update.predicate, *map(build.eq, update.subscripts, element)])
        written = model.as_set(points, [*element, *(r.index for r in over)], "S")
        parts.append(written.project_out(isl.dim_type.set, len(element), len(over)).set_tuple_name("S"))
    everything = model.as_set(model.where(map(Range.of, element), needed), element, "S")
    if model.opaque:
        return False
    return bool(everything.is_subset(functools.reduce(isl.Set.union, parts)))


def overwrites(steps: Range, update: Update, reader: Statement, load: Load, pending: bool) -> bool:
    """Whether the update may write what the load has read. `pending` says that it comes after it in an iteration."""
    inside = [c for r in (steps, *update.ranges) for c in r.conditions]
    later = twins([steps, *update.ranges])
    written = walk.rewrite_all(update.subscripts, given=later)
    meeting = [build.eq(a, b) for a, b in zip(written, load.subscripts)]
    order = build.op("le" if pending else "lt", steps.index, later[steps.index])
    reading = [c for r in domain(reader) for c in r.conditions]
    conditions = [*walk.rewrite_all(inside, given=later), *reading, *meeting, order]
    return not Model().where([steps], (c for c in conditions if not walk.reads_or_checks(c))).is_empty()
