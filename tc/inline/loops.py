"""Puts a loop into the flat program: one loop for all the mapped calls, with bounds that a host can evaluate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tc.diagnostics import CompileError, Origin
from tc.inline import failures, lineages
from tc.inline.scope import Scope, Window, fresh
from tc.inline.statements import define, solid, updatable, widened
from tc.ir import build, trips, walk
from tc.ir.descent import Descent
from tc.ir.expr import Expr, Op, Tensor, Var
from tc.ir.program import Carry, Flag, Loop, Node, Range, Update, domain, lineage, reads, steps, writes

_MOST_STEPS = 1 << 60  # of a `while` loop whose limit is read from data
_LOOSE = 8


def flatten_loop(scope: Scope, loop: Loop, expand: Callable[[Scope, Sequence[Node]], Descent[None]]) -> Descent[None]:
    origin, name = scope.origin(loop.origin), loop.range.index.name
    lo, hi = scope.flat([loop.range.lo, loop.range.hi], {})

    def on_host(scalar: Var) -> bool:
        return scalar not in scope.mapped

    exact = trips.is_linear(lo, on_host) and trips.is_linear(hi, on_host)
    if exact:
        steps = Range.between(name, lo, hi)
        index: Expr = steps.index
        guard = scope.guard
    else:  # count steps from 0, far enough for any call, and let each call sit out those past its own end
        length = build.sub(hi, lo)
        most = build.const(min(length.bounds[1], _MOST_STEPS)) if loop.condition else length
        steps = Range.between(name, build.const(0), trips.linear_limit(length, on_host) or most)
        index = build.add(lo, steps.index)
        guard = build.both(scope.guard, build.lt(steps.index, length))

    used = [e for tensor in reads(loop) for e in scope.windows[tensor].expressions] if scope.mapped else []
    mapped = scope.mapped_in(guard, *used, *scope.scalars.values())
    starts = [widened(scope, updatable(scope, c.initial, c.final, origin), origin, *mapped) for c in loop.carries]
    for carry, start in zip(loop.carries, starts):
        scope.windows[carry.current] = replace(start, tensor=replace(start.tensor))

    inner = replace(scope, body=[], guard=guard, scalars=scope.scalars | {loop.range.index: index})
    body, flags = loop.body, []
    changing = [scope.windows[carry.current].tensor for carry in loop.carries]
    if loop.condition or (trips.is_linear(steps.hi, on_host) and _is_loose(build.sub(hi, lo), steps.hi)):
        start = define(scope, "going", (), scope.guard, origin, *mapped)
        current = replace(start, tensor=replace(start.tensor))
        going = build.both(inner.read(current, ()), build.TRUE if exact else build.lt(steps.index, build.sub(hi, lo)))
        if loop.condition:
            tested = 1 + next(n for n, node in enumerate(body) if loop.condition in writes(node))
            yield expand(replace(inner, guard=going), body[:tested])
            going, body = build.both(going, inner.read(scope.windows[loop.condition], ())), body[tested:]
        after = define(inner, "going", (), going, origin, *mapped)
        inner, exact = replace(inner, guard=inner.read(after, ())), False
        flags.append(Flag(start.tensor, current.tensor, after.tensor, replace(start.tensor)))
    yield expand(inner, body)

    carries: list[Carry] = [*flags]
    if flags and (survives := failures.survives(inner, steps.index, changing, mapped)) is not build.TRUE:
        after = define(inner, "going", (), build.both(inner.guard, survives), origin)
        carries[0] = replace(carries[0], next=after.tensor)
    parent = {} if exact else lineages.parents(inner.body)
    for carry, start in zip(loop.carries, starts):
        current, after = scope.windows[carry.current], scope.windows[carry.next]
        if carry.final in scope.in_place:
            after = widened(inner, after, origin, *mapped)
        else:
            after = solid(inner, after if exact else _held(inner, current, after, parent, origin), origin, *mapped)
        kind = Carry if flags else type(carry)  # a gradient's loops come with their flags
        carries.append(kind(start.tensor, current.tensor, after.tensor, replace(current.tensor)))
        scope.windows[carry.final] = replace(current, tensor=carries[-1].final)
    if not trips.is_linear(steps.hi, on_host):
        steps = replace(steps, hi=build.const(_checked_limit(inner, steps.index, carries, origin)))
    scope.body.append(Loop(steps, tuple(carries), tuple(inner.body), origin))


def _is_loose(length: Expr, limit: Expr) -> bool:
    """Whether most steps up to the limit would be sat out, as when a long stride divides a launch scalar."""
    divisors = [build.known(t.args[1]) for t in build.linear(length).terms if isinstance(t, Op) and t.name == "div"]
    scalars = walk.variables(limit)
    return bool(scalars) and not any(s.within for s in scalars) and any((d or 0) >= _LOOSE for d in divisors)


def _held(inner: Scope, current: Window, after: Window, parent: dict[Tensor, Tensor], origin: Origin) -> Window:
    """The next value of a carried tensor, which is the current one in a step that is sat out."""
    if after.is_whole and current.tensor in lineage(after.tensor, parent):
        return after  # each update has the guard in its predicate
    axes = fresh(after.axes)
    value = build.select(inner.guard, inner.read(after, axes), inner.read(current, axes))
    return define(inner, current.tensor.name, axes, value, origin, *current.mapped)


def _certain(body: Sequence[Node], assumed: set[Expr]) -> Iterator[Expr]:
    """The expressions that are evaluated whenever `body` runs and the `assumed` conditions hold."""
    for node in steps(body):
        if isinstance(node, Loop):
            if node.range.lo.bounds[1] < node.range.hi.bounds[0]:
                yield from _certain(node.body, assumed)
            continue
        if not all(r.constant and r.index.extent for r in domain(node)):
            continue
        if isinstance(node, Update) and not assumed.issuperset(build.conjuncts(node.predicate)):
            yield node.predicate
        else:
            yield from node.expressions


def _checked_limit(inner: Scope, step: Var, carries: list[Carry], origin: Origin) -> int:
    """A loop that subscripts a tensor by its variable cannot get far past the end of it."""
    assumed = set(build.conjuncts(inner.guard))
    outside = set(reads(Loop(Range.of(step), tuple(carries), tuple(inner.body), origin)))

    def fixed(term: Expr) -> bool:
        return step not in walk.variables(term) and outside.issuperset(walk.tensors(term))

    limit = trips.checked_limit(step, _certain(inner.body, assumed), assumed, fixed)
    if limit is None:
        advice = f"give it a limit, as in `for {step.name} in 0:min(n, 1000)`"
        raise CompileError.at(origin, f"cannot tell, before the program runs, how long this loop may be; {advice}")
    return limit
