"""Splits the index of a long sum where its subscripts divide it, as those of packed weights and their scales do.

y +=! x(k) * f(W(k / 2), k % 2) * s(k / 64)
    =>   y +=! (x(64 * g + 2 * j) * f(W(32 * g + j), 0) + x(64 * g + 2 * j + 1) * f(W(32 * g + j), 1)) * s(g)

Every subscript is then affine, so the words load in vectors and the shifts are constants. A contraction is left to its
tiles, which unpack each element once for many products.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tc.analysis import costs
from tc.analysis.contraction import is_contraction
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Op, Var, axis
from tc.ir.factors import factors_of, product_of
from tc.ir.program import Loop, Node, Program, Range, Reduce, Step, bounds_of, steps

_MOST_UNROLLED = 16  # as many as a word has fields of two bits
_SHORTEST_RUN = 16


def split_divided_ranges(program: Program) -> Program:
    return replace(program, body=tuple(_region(program.body)))


def _region(body: Iterable[Node]) -> Iterator[Step]:
    for step in steps(body):
        if isinstance(step, Loop):
            yield replace(step, body=tuple(_region(step.body)))
        elif isinstance(step, Reduce) and step.op == "add" and step.ranges:
            yield _split(step)
        else:
            yield step


def _divisors(total: Reduce, index: Var) -> list[int]:
    subscripts = walk.nodes(*(s for load in walk.loads(total.value) for s in load.subscripts))
    divisions = (e for e in subscripts if isinstance(e, Op) and e.name == "div" and e.dtype is I64)
    return sorted({n for e in divisions if e.args[0] is index and (n := build.known(e.args[1]) or 0) > 1})


def _split(total: Reduce) -> Reduce:
    *others, last = total.ranges
    index, length = last.index, build.known(last.hi) or 0
    if build.known(last.lo) != 0 or length < costs.SHORT_RANGE or not (divisors := _divisors(total, index)):
        return total
    if total.value.checked or index in walk.variables(*bounds_of(others)) or is_contraction(total):
        return total
    fields = max((n for n in divisors if n <= _MOST_UNROLLED and length % n == 0), default=1)
    group = next((n for n in divisors if n >= _SHORTEST_RUN * fields and length % n == n % fields == 0), length)
    if fields == 1 and group == length:
        return total
    outer, inner = axis(f"{index.name}_group", length // group), axis(index.name, group // fields)
    first = build.add(build.mul(build.subscript(outer), group), build.mul(inner, fields))
    terms = [factors_of(walk.substitute(total.value, {index: build.add(first, n)})) for n in range(fields)]
    common = [factor for factor in terms[0] if all(own.count(factor) == 1 for own in terms)]
    sums = build.add(*(product_of([f for f in own if f not in common], total.value) for own in terms))
    value = product_of([("mul", sums), *common], total.value)
    return replace(total, ranges=(*others, *(Range.of(i) for i in (outer, inner) if i.extent > 1)), value=value)
