"""Streams reductions over pairs: a large temporary that is made from small operands is computed where it is read.

Distances between points are the usual case. Their short sum is written out, so that they are a map like any other.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tc.analysis import costs
from tc.ir import build, walk
from tc.ir.expr import Const, Expr, Op, Tensor
from tc.ir.factors import accumulate, is_positive
from tc.ir.kernel import written_out
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Reduce,
    Step,
    Update,
    loops,
    origins,
    reads,
    statements,
    steps,
    volume,
)
from tc.rewrite.device import Device

_SHORT = 8  # terms; a longer sum is better as a contraction, which shares its operands in tiles
_MOST_NODES = 300
_SMALLEST = 1 << 20  # bytes; less than this stays in cache
_TIMES_THE_DATA = 4  # that a temporary must be, and that its operands must be less than it


def stream_pairs(program: Program, device: Device) -> Program:
    data = sum(t.nbytes for t in (*program.parameters, *program.outputs) if isinstance(t, Tensor))
    large = {s.target for s in statements(program.body) if s.target.nbytes > max(_SMALLEST, _TIMES_THE_DATA * data)}
    if not large:
        return program
    large.difference_update(program.outputs)
    large.difference_update(t for loop in loops(program.body) for c in loop.carries for t in (c.initial, c.next))
    changing = {s.base for s in statements(program.body) if isinstance(s, Update)}
    changing.update(c.initial for loop in loops(program.body) for c in loop.carries)
    # An operand that is read once for each row or column of a product would be computed that often too.
    reread = {
        load.tensor
        for s in statements(program.body)
        for load in walk.loads(*s.expressions)
        if isinstance(s, Reduce) and costs.likely_evaluations(s) > _SHORT * load.tensor.size
    }
    return replace(program, body=tuple(_region(program.body, large - changing - reread, {})))


def _region(body: Iterable[Node], large: set[Tensor], inlined: dict[Tensor, Map]) -> Iterator[Step]:
    for step in steps(body):
        if isinstance(step, Loop):
            yield replace(step, body=tuple(_region(step.body, large, inlined)))
            continue
        if absorbed := [inlined[t] for t in reads(step) if t in inlined]:
            sources = tuple(dict.fromkeys((*origins(absorbed), *step.absorbed)))
            step = replace(step.rewritten(written_out(inlined)).rewritten(_softened), absorbed=sources)
        small = all(t.nbytes * _TIMES_THE_DATA <= step.target.nbytes for t in reads(step))
        plain = (_unrolled(step) if isinstance(step, Reduce) else step) if step.target in large and small else None
        if isinstance(plain, Map) and not plain.value.checked and walk.count(plain.value) <= _MOST_NODES:
            inlined[step.target] = plain
        else:
            yield step


def _softened(node: Expr) -> Expr | None:
    """A sum of squares starts from a positive constant that is added to it, which saves a step and cancels nothing."""

    def starting(total: Expr, start: Expr) -> Expr | None:
        match total:
            case Op("fma", (a, b, earlier)) if a is b and (inner := starting(earlier, start)):
                return accumulate("add", inner, build.mul(a, a))
            case Op("mul", (a, b)) if a is b:
                return accumulate("add", start, total)
            case Op("pow", (_, Const(2))):
                return accumulate("add", start, total)
        return None

    match node:
        case Op("add", (Op("fma") as total, start) | (start, Op("fma") as total)) if is_positive(start):
            return starting(total, start)
    return None


def _unrolled(statement: Reduce) -> Map | None:
    if statement.gives_position or not all(r.constant for r in statement.ranges) or volume(statement.ranges) > _SHORT:
        return None
    indices = [r.index for r in statement.ranges]
    points = itertools.product(*(map(build.const, range(index.extent)) for index in indices))
    terms: list[Expr] = [walk.substitute(statement.value, dict(zip(indices, point))) for point in points]
    value = functools.reduce(functools.partial(accumulate, statement.op), terms)
    return Map(statement.target, statement.axes, value, statement.origin, statement.absorbed)
