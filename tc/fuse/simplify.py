"""Puts statements in their simplest form, so that later passes meet fewer cases.

Afterwards no index has just one value, no statement has an empty constant range, nothing is a plain copy of
something else, and no value is computed twice or for nothing.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

from tc.fuse import graph
from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.expr import Const, Expr, Load, Op, Tensor, Var, axis
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Reduce,
    Statement,
    Step,
    Update,
    copied,
    domain,
    identity,
    reads,
    steps,
    volume,
)


def simplify(program: Program) -> Program:
    state = _Simplifier(program)
    body = list(state.region(graph.without_dead(program.body, program.outputs), {}))
    program = graph.with_body(program, body, state.same)
    return replace(program, body=tuple(graph.without_dead(body, program.outputs)))


def _all_reads(body: Iterable[Node]) -> Iterator[Tensor]:
    for step in steps(body):
        yield from reads(step)
        if isinstance(step, Loop):
            yield from (carry.next for carry in step.carries)
            yield from _all_reads(step.body)


class _Simplifier:
    def __init__(self, program: Program) -> None:
        self.same: dict[Tensor, Tensor] = {}
        self.filled: dict[Tensor, Expr] = {}  # with one constant
        self.readers = Counter([*_all_reads(program.body), *program.outputs])
        inout = {parameter for parameter, _ in program.updates}
        self.constant = {p for p in program.parameters if isinstance(p, Tensor) and p not in inout}
        self.standard_axis = functools.cache(lambda position, extent: axis("i", extent))

    def region(self, body: Iterable[Node], computed: dict[Hashable, Statement]) -> Iterator[Step]:
        maps: set[Tensor] = set()
        for step in steps(body):
            step = graph.reading(step, self.same)
            if isinstance(step, Loop):
                yield from self._loop(step, computed)
                continue
            step = _simplest(step, self.filled)
            if isinstance(step, Update):
                # The base has to be written or copied anyway, so one pass can write all of the target.
                fresh = step.base in self.constant or (step.base in maps and self.readers[step.base] == 1)
                step = _as_map(step, partial=fresh) or step
            if original := _renamed(step) or self._earlier(step, computed):
                self.same[step.target] = original
                self.readers[original] += self.readers[step.target] - (original in reads(step))
                continue
            if isinstance(step, Map):
                maps.add(step.target)
                if isinstance(step.value, Const):
                    self.filled[step.target] = step.value
            yield step

    def _loop(self, loop: Loop, computed: dict[Hashable, Statement]) -> Iterator[Step]:
        if volume([loop.range]) == 0:
            self.same.update({carry.final: carry.initial for carry in loop.carries})
            return
        body = tuple(self.region(loop.body, dict(computed)))
        carries = tuple(replace(carry, next=self.same.get(carry.next, carry.next)) for carry in loop.carries)
        yield replace(loop, carries=carries, body=body)

    def _earlier(self, statement: Statement, computed: dict[Hashable, Statement]) -> Tensor | None:
        """An earlier tensor with the same definition. Filling a tensor twice is cheaper than copying it."""
        if isinstance(statement, Update) or not reads(statement):
            return None
        first = computed.setdefault(frozenset(reads(statement)), statement)
        if first is statement:  # as most are, which spares spelling them out
            return None
        computed.setdefault(self._definition(first), first)
        found = computed.setdefault(self._definition(statement), statement)
        return None if found is statement else found.target

    def _definition(self, statement: Statement) -> Hashable:
        indices = [r.index for r in domain(statement) if r.constant]
        standard: dict[Expr, Expr] = {index: self.standard_axis(n, index.extent) for n, index in enumerate(indices)}
        op = statement.op if isinstance(statement, Reduce) else None
        return (
            op,
            statement.target.shape,
            *standard.values(),
            *walk.rewrite_all(statement.expressions, given=standard),
        )


def _renamed(statement: Statement) -> Tensor | None:
    """The tensor that the statement only gives another name."""
    if isinstance(statement, Update):
        return statement.base if statement.predicate is build.FALSE else None
    return copied(statement)


def _simplest(statement: Statement, filled: Mapping[Tensor, Expr]) -> Statement:
    target, over = statement.target, domain(statement)
    if volume(r for r in over if not walk.has_checks(r.lo, r.hi)) == 0:  # the checks in an end must still be made
        if isinstance(statement, Update):
            return replace(statement, predicate=build.FALSE)
        value = build.const(0, target.dtype)
        if isinstance(statement, Reduce):
            value = build.const(-1) if statement.gives_position else identity(statement.op, target.dtype)
        return Map(target, statement.axes, value, statement.origin)

    single: dict[Expr, Expr] = {r.index: build.const(0) for r in over if r.constant and r.index.extent == 1}
    statement = statement.rewritten(functools.partial(_known, filled), single)
    if isinstance(statement, Map) or (isinstance(statement, Reduce) and statement.gives_position):
        return statement
    statement = replace(statement, ranges=tuple(r for r in statement.ranges if r.index not in single))
    if isinstance(statement, Reduce):
        if not statement.ranges:
            return Map(target, statement.axes, statement.value, statement.origin)
        if statement.op == "add" and isinstance(statement.value, Const) and all(r.constant for r in over):
            return Map(target, statement.axes, build.mul(statement.value, volume(statement.ranges)), statement.origin)
        return replace(statement, value=_scaled(statement.value)) if statement.op == "add" else statement
    return statement


def _known(filled: Mapping[Tensor, Expr], e: Expr) -> Expr | None:
    """A load is in bounds wherever it is evaluated: so never in an empty tensor, and at 0 on an axis of length 1."""
    if isinstance(e, Op) and e.name == "detach":  # gradients have been taken by now
        return e.args[0]
    if not isinstance(e, Load):
        return None
    tensor = e.tensor
    value = filled.get(tensor) if tensor.size else build.const(0, e.dtype)
    if value is None:
        subscripts = (0 if n == 1 else s for s, n in zip(e.subscripts, tensor.shape))
        value = build.load(tensor, subscripts) if 1 in tensor.shape else e
    if value is e or not e.checked:
        return value
    # The subscripts' own checks must still be made.
    return build.select(build.both(*(build.le(0, s) for s in e.subscripts if s.checked)), value, 0)


def _scaled(term: Expr) -> Expr:
    """A mean's `x / N` as `x * (1 / N)`, which the language allows in a sum and which costs no division."""
    match term:
        case Op("div", (value, Const(divisor))) if term.dtype.is_float and 1 <= abs(divisor) < math.ldexp(1, 64):
            return build.mul(value, 1 / divisor)
    return term


def _as_map(update: Update, partial: bool) -> Map | None:
    """The update as a definition of all of its target, if it is one or, with `partial`, if it can be inverted."""
    if update.op or not all(r.constant for r in update.ranges) or walk.has_checks(update.predicate):
        return None
    indices = {r.index for r in update.ranges}
    names = [s.name if isinstance(s, Var) else f"i{n}" for n, s in enumerate(update.subscripts)]
    axes = tuple(map(axis, names, update.target.shape))
    solved: dict[Expr, Expr] = {}
    conditions, equations = [], []
    # A reshape is best as a view for its readers. Anything more is best left in the axes that it was computed in.
    most = len(indices) if isinstance(update.value, Load) else 1
    for subscript, position in zip(update.subscripts, map(build.subscript, axes)):
        form = build.linear(subscript)
        moving = {term: f for term, f in form.terms.items() if walk.mentions(term, indices)}
        distance = build.sub(position, (form - Linear(moving)).expr())
        fresh = 0 < len(moving) <= most and moving.keys() <= indices - solved.keys()
        if fresh and (digits := _digits(distance, moving)):
            solved.update(digits[0])
            conditions += digits[1]
        else:
            equations.append(build.eq(subscript, position))
    if len(solved) < len(indices):
        return None
    value, *rest = walk.rewrite_all([update.value, update.predicate, *equations], given=solved)
    written = build.both(*conditions, *rest)
    if written is not build.TRUE and (not partial or walk.has_checks(*conditions, *rest)):
        return None
    return Map(update.target, axes, build.select(written, value, build.load(update.base, axes)), update.origin)


def _digits(total: Expr, factors: Mapping[Expr, int]) -> tuple[dict[Expr, Expr], list[Expr]] | None:
    """The indices whose multiples add up to `total`, and the conditions for there to be such; if they are unique."""
    sign = -1 if max(factors.values()) < 0 else 1
    rest, ordered = build.mul(total, sign), sorted(factors, key=lambda index: -sign * factors[index])
    digits, conditions = {}, [build.le(0, rest)]
    for n, index in enumerate(ordered):
        factor = sign * factors[index]
        if factor <= sum(abs(factors[finer]) * finer.bounds[1] for finer in ordered[n + 1 :]):
            return None
        digits[index] = build.div(rest, factor)
        conditions.append(build.lt(rest, (index.bounds[1] + 1) * factor))
        rest = build.mod(rest, factor)
    return digits, [*conditions, build.eq(rest, 0)]
