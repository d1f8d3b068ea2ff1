"""Unrolls a short axis of a long sum whose terms are mostly the same along it, so that they are computed once.

a(i,d) +=! f(i,j) * X(j,d)      =>      a0(i) +=! f(i,j) * X(j,0)    a1(i) +=! f(i,j) * X(j,1)    in one sweep
                                        a(i,d) = d == 0 ? a0(i) : a1(i)
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tc.analysis import costs
from tc.ir import build, walk
from tc.ir.expr import Expr, Op, Var, extents
from tc.ir.factors import factors_of, product_of
from tc.ir.program import Loop, Map, Node, Program, Reduce, Step, bounds_of, steps

_FEWEST_ROWS = 64  # or the axis is needed for its parallelism


def unroll_short_axes(program: Program) -> Program:
    return replace(program, body=tuple(_region(program.body)))


def _region(body: Iterable[Node]) -> Iterator[Step]:
    for step in steps(body):
        if isinstance(step, Loop):
            yield replace(step, body=tuple(_region(step.body)))
        elif isinstance(step, Reduce) and (short := next((a for a in step.axes if _pays(step, a)), None)):
            yield from _unrolled(step, short)
        else:
            yield step


def _pays(total: Reduce, short: Var) -> bool:
    if total.op != "add" or not 1 < short.extent <= costs.FEW or total.target.size < _FEWEST_ROWS * short.extent:
        return False
    if costs.likely_volume(total.ranges) < costs.SHORT_RANGE or short in walk.variables(*bounds_of(total.ranges)):
        return False
    indices = [r.index for r in total.ranges]
    same = [e for e in costs.data_nodes(total.value) if not walk.mentions(e, [short]) and walk.mentions(e, indices)]
    return costs.arithmetic(*same) >= max(costs.SLOW, costs.arithmetic(total.value) // 2)


def _term(value: Expr, short: Var, n: int) -> tuple[Expr, bool]:
    """With the common factors first, and whether it is negated to share a difference that they hold the other way."""
    common = [factor for factor in factors_of(value) if not walk.mentions(factor[1], [short])]
    known, own, negated = set(walk.nodes(*(e for _, e in common))), [], False
    for op, factor in factors_of(value):
        if walk.mentions(factor, [short]):
            e = walk.substitute(factor, {short: build.const(n)})
            if isinstance(e, Op) and e.name == "sub" and (turned := Op("sub", e.args[::-1])) in known:
                negated, e = not negated, turned
            own.append((op, e))
    return product_of([*common, *own], value), negated


def _unrolled(total: Reduce, short: Var) -> Iterator[Step]:
    axes = tuple(a for a in total.axes if a is not short)
    sums = []
    for n in range(short.extent):
        term, negated = _term(total.value, short, n)
        yield (part := replace(total, target=replace(total.target, shape=extents(axes)), axes=axes, value=term))
        sums.append(build.sub(0, part.element) if negated else part.element)
    value = sums[-1]
    for n, own in reversed(list(enumerate(sums[:-1]))):
        value = build.select(build.eq(short, n), own, value)
    yield Map(total.target, total.axes, value, total.origin)
