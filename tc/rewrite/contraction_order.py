"""Contracts each sum of products in the cheapest order, where that clearly pays."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tc.analysis.contraction import contraction_of
from tc.ir import build, walk
from tc.ir.dtypes import BOOL
from tc.ir.expr import Expr, Tensor, Var, axis, extent
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Range,
    Reduce,
    Statement,
    Step,
    domain,
    needed_for,
    reads,
    steps,
    volume,
)
from tc.rewrite.elimination import Elimination, Sum
from tc.rewrite.products import Product, checks_of, harmless, has_guards, is_sum, terms_of

# Costs are counted in the multiply-adds of a tiled product. They only have to tell a clear gain from none.
_UNTILED = 4  # for each operand that is read afresh for each term
_STORED = 32  # an element that is written and read again
_STATEMENT = 1 << 15
_GAIN = 1.5  # the least that is worth a different rounding

_GROWTH = 4  # an intermediate may be this much larger than the largest tensor of its statement,
_SMALL = 1 << 24  # or have this many elements
_LONGEST_AXIS = 1 << 30  # past this, only the limits of a type bound an index
_MOST_NODES = 400
_MOST_FACTORS = 48
_MOST_TERMS = 8

_standard_axis = functools.lru_cache(256)(lambda position, length: axis("i", length))


def order_contractions(program: Program) -> Program:
    return replace(program, body=tuple(_region(program.body)))


def _region(body: Iterable[Node]) -> Iterator[Step]:
    """An intermediate is made once, since the gradients of one statement need many of the same."""
    made: dict[Hashable, Tensor] = {}
    for step in steps(body):
        if isinstance(step, Loop):
            yield replace(step, body=tuple(_region(step.body)))
            continue
        *before, last = _regrouped(step) or [step]
        same: dict[Tensor, Tensor] = {}
        for statement in before:
            statement = statement.rewritten(walk.loading(same))
            standard = {
                r.index: _standard_axis(n, r.index.extent) for n, r in enumerate(domain(statement)) if r.constant
            }
            op = statement.op if isinstance(statement, Reduce) else None
            key = (op, len(statement.axes), *standard.values(), *statement.rewritten(given=standard).expressions)
            same[statement.target] = made.setdefault(key, statement.target)
            if same[statement.target] is statement.target:
                yield statement
        yield last.rewritten(walk.loading(same)) if before else last


def _regrouped(statement: Statement) -> list[Statement] | None:
    if not isinstance(statement, Reduce) or statement.op != "add" or not _may_gain(statement):
        return None
    box = _box(statement)
    if box is None:
        return None
    boxed, checks = statement, []
    if box or has_guards(statement.value):
        # Operands will be evaluated where the statement left them out, so its checks are made apart.
        boxed, checks = _boxed(statement, box), [_checking(statement)] * walk.has_checks(*statement.expressions)
    product = Product.of(boxed.value)
    if len(product.factors) + len(product.guards) > _MOST_FACTORS:
        return None
    largest = max(_SMALL, *(_GROWTH * tensor.size for tensor in (statement.target, *reads(statement))))
    sums = _cheapest(Elimination(boxed, largest), product, _MOST_TERMS)
    if len(sums) == 1 and not sums[0].before and len(sums[0].indices) == len(boxed.ranges):
        return None
    found = _statements(boxed, sums)
    cost = sum(map(_cost, [*found, *(_boxed(check, box) for check in checks)]))
    return [*checks, *found] if _GAIN * cost <= _cost(boxed) * _live_part(statement, box) else None


def _may_gain(statement: Reduce) -> bool:
    """Not if an operand has every index, since it takes as long to read that as to do the sum as written."""
    points = volume(domain(statement))
    if points * _UNTILED < _STATEMENT or walk.count(statement.value) > _MOST_NODES:
        return False
    indices = {r.index for r in domain(statement) if r.index.bounds != (0, 0)}
    return not any(indices <= set(walk.variables(load)) for load in walk.loads(statement.value))


def _box(statement: Reduce) -> dict[Var, Var] | None:
    """An axis that covers each index whose range varies. Segments are left, since any box is far longer than they."""
    varying = [r for r in statement.ranges if not r.constant]
    fits = all(r.index.bounds[0] >= 0 and 0 < r.index.bounds[1] < _LONGEST_AXIS for r in varying)
    if not fits or walk.loads(*(r.lo for r in varying)):
        return None
    return {r.index: axis(r.index.name, r.index.bounds[1] + 1) for r in varying}


def _boxed(statement: Reduce, box: Mapping[Var, Var]) -> Reduce:
    """With guards for the ranges that vary, and with a value whose parts may be evaluated anywhere."""
    inside = [
        end
        for r in statement.ranges
        if r.index in box
        for end in build.within(box[r.index], *walk.rewrite_all([r.lo, r.hi], given=box))
    ]
    value = harmless(build.select(build.both(*inside), walk.substitute(statement.value, box), 0))
    ranges = tuple(Range.of(box[r.index]) if r.index in box else r for r in statement.ranges)
    return replace(statement, ranges=ranges, value=value)


def _checking(statement: Reduce) -> Reduce:
    """A statement that only makes the checks. Every range that varies counts: it may be empty, or have its own."""
    checks, over = checks_of(statement.value), domain(statement)
    ranges = needed_for([checks, *(r.index for r in over if not r.constant)], over) or (Range.of(axis("i", 2)),)
    target = Tensor(f"{statement.target.name}_checks", BOOL, ())
    return Reduce(target, (), "min", ranges, checks, statement.origin)


def _live_part(statement: Reduce, box: Mapping[Var, Var]) -> float:
    """At most how much of the box the ranges take up, which for a band is little."""
    if not box:
        return 1
    from tc.poly import inverse

    varying = [r for r in statement.ranges if r.index in box]
    lengths = inverse.hull(domain(statement), [], [build.sub(r.hi, r.lo) for r in varying])
    return math.prod(min(1, most / box[r.index].extent) for r, (_, most) in zip(varying, lengths)) if lengths else 0


def _cheapest(elimination: Elimination, product: Product, most: int) -> list[Sum]:
    """At most `most` sums that add up to the product's."""
    choices = [[total] for total in elimination.candidates(product)]
    if 1 < len(parts := _distributed(elimination, product)) <= most:
        choices.append([total for part in parts for total in _cheapest(elimination, part, most // len(parts))])
    if len(choices) == 1:
        return choices[0]
    return min(choices, key=lambda sums: sum(map(_cost, _statements(elimination.statement, sums))))


def _distributed(elimination: Elimination, product: Product) -> list[Product]:
    """The product multiplied out over the sum among its factors that has the most points.

    A float difference is not multiplied out, nor a product of sums: `(x - y) * (x - y)` would lose its digits.
    """

    def points(e: Expr) -> int:
        return extent(elimination.indices_of(e))

    moving = [(how, factor) for how, factor in product.factors if walk.mentions(factor, elimination.summed)]
    is_exact = not elimination.statement.value.dtype.is_float
    sums = [
        (factor, terms)
        for how, factor in moving
        if how == "mul" and is_sum(factor)
        for terms in [[Product.of(term) for term in terms_of(factor, is_exact or len(moving) == 1)]]
        if len(terms) > 1 and any(points(f) < points(factor) for term in terms for _, f in term.factors)
    ]
    if not sums or (len(sums) > 1 and not is_exact):
        return []
    factor, terms = max(sums, key=lambda pair: points(pair[0]))
    others = list(product.factors)
    others.remove(("mul", factor))
    return [Product(product.guards, tuple(others)) * term for term in terms]


def _statements(statement: Reduce, sums: Sequence[Sum]) -> list[Statement]:
    """Those that make the statement's target, which is the last."""
    found: list[Statement] = [earlier for total in sums for earlier in total.before]
    terms = []
    for total in sums:
        term = total.product.expr(statement.value)
        if total.indices:
            last = replace(statement, ranges=tuple(map(Range.of, total.indices)), value=term)
            if len(sums) == 1:
                return [*found, last]
            found.append(replace(last, target=replace(statement.target, name=f"{statement.target.name}_term")))
            term = build.load(found[-1].target, statement.axes)
        terms.append(term)
    return [*found, Map(statement.target, statement.axes, build.add(*terms), statement.origin, statement.absorbed)]


def _cost(statement: Statement) -> float:
    each: float = _UNTILED * max(1, len(walk.loads(statement.value)))
    if isinstance(statement, Reduce) and (tiled := contraction_of([statement], statement.axes)):
        products = len(tiled.accumulations[0].products) or 2 * _UNTILED
        each = min(each, products + 4 * _UNTILED / min(extent(tiled.rows), extent(tiled.columns)))
    return each * volume(domain(statement)) + _STORED * statement.target.size + _STATEMENT
