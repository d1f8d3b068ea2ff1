"""Prints an extreme and the statement that continues it as the one `max=` that they came from.

Apart, they compute the same, but their gradient would share a tie between the two and not among all the terms.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tc.ir import build, walk
from tc.ir.expr import Cast, Expr, Load, Op, Select, axes_for
from tc.ir.program import Map, Node, Range, Reduce, Update, bounds_of, continued, domain, identity, reads


def rejoined(body: Sequence[Node]) -> list[Node]:
    """For statements that are printable already."""
    readers = Counter(tensor for node in body for tensor in reads(node))
    reductions = {node.target: node for node in body if isinstance(node, Reduce) and readers[node.target] == 1}
    made: dict[Node, Sequence[Node]] = {}
    for node in body:
        made[node] = [node]
        if isinstance(node, Map) or (isinstance(node, Update) and not node.op):
            for reduction in (reductions[t] for t in reads(node) if t in reductions and t.dtype.is_float):
                if continued(reduction, node) and (joined := _joined(reduction, node)):
                    made[reduction], made[node] = [], joined
    return [new for nodes in made.values() for new in nodes]


def _joined(reduction: Reduce, statement: Map | Update) -> list[Node] | None:
    node, guard, origin = statement.value, build.TRUE, statement.origin
    while isinstance(node, Cast | Select):
        guard, node = (guard, node.value) if isinstance(node, Cast) else (build.both(guard, node.condition), node.then)
    match node:
        case Op("min" | "max" as op, (old, Load(reduction.target, at))) if op == reduction.op:
            terms = reduction.rewritten(given=dict(zip(reduction.axes, at)))
        case _:
            return None
    if guard is not build.TRUE and not walk.is_harmless(*bounds_of(terms.ranges)):
        return None
    start = replace(statement.target, dtype=node.dtype)
    if isinstance(statement, Map):
        place: tuple[Expr, ...] = tuple(map(build.subscript, statement.axes))
        first = Map(start, statement.axes, build.select(guard, old, 0), origin)
    else:
        place, axes = statement.subscripts, axes_for(start.shape)
        if old is not build.cast(build.load(statement.base, place), node.dtype):
            return None
        first = Map(start, axes, build.cast(build.load(statement.base, axes), node.dtype), origin)
    ranges: tuple[Range, ...] = (*domain(statement), *terms.ranges)
    value = build.select(guard, terms.value, identity(op, node.dtype))
    if node is statement.value:
        return [first, Update(statement.target, start, ranges, place, value, origin, op=op)]
    scatter = Update(replace(start), start, ranges, place, value, origin, op=op)
    given: dict[Expr, Expr] = {node: build.load(scatter.target, place)}
    return [first, scatter, statement.rewritten(given=given)]
