"""Gives a loop that reads what its last step stored a carried value instead, if that makes it a scan.

for t { S(t) = S(t - 1) + X(t) }        =>        h = S(0)  for t { h = h + X(t)  S(t) = h }
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tc.analysis.scans import SHORTEST, recurrence
from tc.ir import build, walk
from tc.ir.expr import Tensor, Var, extents
from tc.ir.program import Carry, Loop, Map, Program, Step, Update, steps, volume


def carry_lags(program: Program) -> Program:
    return replace(program, body=tuple(new for step in steps(program.body) for new in _carried(step)))


def _carried(loop: Step) -> Iterator[Step]:
    if (
        not isinstance(loop, Loop)
        or volume([loop.range]) < SHORTEST
        or not all(isinstance(s, Update) for s in loop.body)
    ):
        yield loop
        return
    carries = list(loop.carries)
    body: list[Step] = []
    index, lo = loop.range.index, loop.range.lo
    for update in steps(loop.body):
        assert isinstance(update, Update)
        owner = next((c for c in loop.carries if (c.current, c.next) == (update.base, update.target)), None)
        last = build.load(update.base, walk.rewrite_all(update.subscripts, given={index: build.sub(index, 1)}))
        value = (
            build.op(update.op, build.load(update.base, update.subscripts), update.value) if update.op else update.value
        )
        state = Var("state", value.dtype)
        if not (owner and _is_whole_slice(update, index) and recurrence(state, walk.substitute(value, {last: state}))):
            body.append(update)
            continue
        axes, origin = update.axes, update.origin
        start = walk.rewrite(walk.substitute(last, {index: lo}), walk.loading({owner.current: owner.initial}))
        carry = Carry(*(Tensor(update.target.name, value.dtype, extents(axes)) for _ in range(4)))
        stepped = Map(
            replace(carry.next), axes, walk.substitute(value, {last: build.load(carry.current, axes)}), origin
        )
        yield Map(carry.initial, axes, build.select(build.lt(lo, loop.range.hi), start, 0), origin)
        carries.append(carry)
        body += [
            replace(stepped, absorbed=update.absorbed),
            replace(update, value=stepped.element, op=None),
            Update(carry.next, carry.current, update.ranges, axes, stepped.element, origin),
        ]
    yield replace(loop, carries=tuple(carries), body=tuple(body))


def _is_whole_slice(update: Update, index: Var) -> bool:
    """Whether each step certainly writes another slice, an element for each point, and reads the slice before it."""
    forms = [build.linear(s).terms.keys() for s in update.subscripts]
    distinct = all({variable} in forms for variable in (index, *update.axes))
    simple = all(form <= {index, *update.axes} for form in forms) and all(r.constant for r in update.ranges)
    last = build.load(update.base, walk.rewrite_all(update.subscripts, given={index: build.sub(index, 1)}))
    certain = last in walk.nodes(update.value, children=walk.always_evaluated)
    return distinct and simple and certain and update.predicate is build.TRUE
