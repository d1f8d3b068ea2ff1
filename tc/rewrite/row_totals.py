"""Gives each iteration of an outer loop its own copy of a total that an inner loop adds to, and merges them afterwards.

for i { for j { H(i, j) = ...  best = max(best, H(i, j)) } }

would otherwise have to run in source order, for `best` alone. It runs after `make_in_place`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tc.ir import build, walk
from tc.ir.dtypes import BOOL
from tc.ir.expr import Load, Op, Tensor, axis, numbered_axes
from tc.ir.program import (
    Carry,
    Combiner,
    Loop,
    Map,
    Node,
    Program,
    Range,
    Reduce,
    Step,
    Update,
    identity,
    loops,
    statements,
    steps,
)
from tc.rewrite.device import Device
from tc.rewrite.reshaping import Reshaping, values_of

_MOST_BYTES = 1 << 24
_FEWEST_ROWS = 8


def row_totals(program: Program, device: Device) -> Program:
    return replace(program, body=tuple(_region(program.body)))


def _region(body: Iterable[Node]) -> Iterator[Step]:
    for step in steps(body):
        if not isinstance(step, Loop):
            yield step
            continue
        loop: Step = step
        after: list[Step] = []
        rows = build.known(build.sub(step.range.hi, step.range.lo)) or 0
        for carry in () if step.on_host else step.carries:
            if rows >= _FEWEST_ROWS and rows * carry.final.nbytes <= _MOST_BYTES and (op := _combiner(step, carry)):
                first, loop, *merge = _spread(loop, carry, op, rows)
                yield first
                after += merge
        assert isinstance(loop, Loop)
        yield replace(loop, body=tuple(_region(loop.body)))
        yield from after


def _combiner(loop: Loop, carry: Carry) -> Combiner | None:
    """How one statement of an inner loop combines into the same elements each time, if nothing else looks at them."""
    values = set(values_of(carry.initial, [loop]))
    users = [s for s in statements([loop]) if s.target in values or not values.isdisjoint(walk.tensors(*s.expressions))]
    match users:
        case [
            Update(target, base, _, subscripts, Op("add" | "mul" | "min" | "max" as op, operands), op=None) as update
        ]:
            old = Load(base, subscripts)
            others = [e for e in (*operands, *update.expressions[1:]) if e is not old]
            alone = target in values and operands.count(old) == 1 and values.isdisjoint(walk.tensors(*others))
            fixed = set(walk.variables(*subscripts)) <= set(update.axes) and not walk.loads(*subscripts)
            nested = update not in loop.body and len(list(loops([loop]))) > 1
            return op if alone and fixed and nested and target.dtype is not BOOL else None
    return None


def _spread(loop: Step, carry: Carry, op: Combiner, rows: int) -> list[Step]:
    assert isinstance(loop, Loop)
    total, origin, own = carry.final, loop.origin, build.sub(loop.range.index, loop.range.lo)
    reshaping = Reshaping(values_of(carry.initial, [loop]), (rows, *total.shape), lambda at: (own, *at))
    row, axes = axis("row", rows), numbered_axes(total.shape)
    at = tuple(map(build.subscript, axes))
    first = Map(reshaping.new[carry.initial], (row, *axes), identity(op, total.dtype), origin)
    merged = Tensor(total.name, total.dtype, total.shape)
    merge = Reduce(merged, axes, op, (Range.of(row),), Load(reshaping.new[total], (row, *at)), origin)
    over = tuple(Range.of(a) for a in axes if a.extent != 1)
    value = build.op(op, Load(carry.initial, at), merge.element)
    return [first, reshaping.step(loop), merge, Update(total, carry.initial, over, at, value, origin)]
