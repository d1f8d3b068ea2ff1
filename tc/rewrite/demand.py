"""Computes only the elements that something reads: the scores up to a position in a cache, or a triangle of a product.

From the last statement back, a tensor is `needed` under the conditions that all of its readers have in common.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tc.analysis import bounds, costs
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var
from tc.ir.program import Loop, Map, Program, Reduce, Statement, Step, Update, domain, reads, steps, volume, writes
from tc.rewrite.device import Device

_Read = tuple[Statement, Load, Sequence[Expr]]  # and conditions that hold wherever it is made


def demand(program: Program, device: Device) -> Program:
    body = list(steps(program.body))
    made = {tensor: position for position, step in enumerate(body) for tensor in writes(step)}
    whole = set(program.outputs)
    uses: dict[Tensor, list[_Read]] = {}
    for position, step in reversed(list(enumerate(body))):
        if isinstance(step, Map | Reduce) and step.target not in whole and not walk.has_checks(*step.expressions):
            common = _common(step, uses.get(step.target, []))
            conditions = [c for c in common if all(made.get(t, -1) < position for t in walk.tensors(c))]
            body[position] = step = _restricted(step, conditions) if conditions else step
        for tensor, use in _reads(step):
            if use is None:
                whole.add(tensor)
            else:
                uses.setdefault(tensor, []).append(use)
    return replace(program, body=tuple(body))


def _restricted(statement: Map | Reduce, conditions: Sequence[Expr]) -> Map | Reduce:
    value = bounds.assuming(conditions, statement.value) if isinstance(statement, Map) else statement.value
    return replace(statement, value=value, needed=build.both(*conditions))


def _reads(step: Step) -> Iterator[tuple[Tensor, _Read | None]]:
    """`None` for a tensor that may be read anywhere."""
    if isinstance(step, Loop | Update):
        yield from ((tensor, None) for tensor in reads(step))
        return
    yield from ((tensor, None) for tensor in walk.tensors(*step.expressions[1:]))
    if isinstance(step, Reduce):  # a tile of it may be computed whole, and its guards moved: only its ranges are sure
        conditions = [c for r in step.ranges for c in bounds.limits(r.index, r)]
        yield from ((load.tensor, (step, load, conditions)) for load in walk.loads(step.value))
    else:
        for node, guards in bounds.guarded_nodes(step.value):
            if isinstance(node, Load):
                yield node.tensor, (step, node, build.conjuncts(step.needed) + guards)


def _common(producer: Map | Reduce, uses: Sequence[_Read]) -> list[Expr]:
    """Those that bound a long axis, over the producer's own axes."""
    long = [a for a in producer.axes if a.extent >= costs.SHORT_RANGE]
    common: list[Expr] | None = None
    for reader, load, conditions in uses:
        own = {at: a for at, a in zip(load.subscripts, producer.axes) if at.bounds[1] - at.bounds[0] + 1 == a.extent}
        foreign = [r.index for r in domain(reader) if r.index not in own]
        usable = (c for c in conditions if bounds.is_positional(c) and not walk.mentions(c, foreign))
        found = walk.rewrite_all(usable, given={at: a for at, a in own.items() if not at.children and at.bounds[1]})
        common = found if common is None else [c for c in common if found and bounds.implies(tuple(found), c)]
    return [c for c in common or () if any(_bounds(a, c) for a in long)]


def _bounds(index: Var, condition: Expr) -> bool:
    """Whether it leaves out an end of the axis: a checkerboard saves nothing."""
    live = bounds.hull(index, [condition])
    return bool(walk.variables(live.lo, live.hi) or walk.loads(live.lo, live.hi)) or 2 * volume([live]) <= index.extent
