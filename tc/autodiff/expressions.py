"""The transpose of one linear expression.

A gradient travels with the guards under which it was reached. So the side of a select that is not taken is never
evaluated: it reads nothing out of bounds, and contributes no NaN.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from tc.autodiff.derivatives import factor_of_strong_zero, neg, plus
from tc.autodiff.flow import smooth_operands
from tc.ir import build, walk
from tc.ir.expr import Cast, Expr, Load, Op, Select, Tensor, Var


@dataclass(frozen=True)
class Guarded:
    """`value` where all of `guards` hold, and nothing elsewhere. A guard is evaluated only after those before."""

    guards: tuple[Expr, ...]
    value: Expr

    @property
    def expr(self) -> Expr:
        return build.select(build.both(*self.guards), self.value, 0)

    def under(self, condition: Expr, value: Expr) -> Guarded:
        return Guarded(tuple(dict.fromkeys((*self.guards, *build.conjuncts(condition)))), value)


def _sum(parts: Sequence[Guarded]) -> Guarded:
    if len(parts) == 1:
        return parts[0]
    shared = 0
    while all(part.guards[shared : shared + 1] == parts[0].guards[shared : shared + 1] != () for part in parts):
        shared += 1
    grouped: dict[Expr, list[Expr]] = defaultdict(list)
    for part in parts:
        grouped[build.both(*part.guards[shared:])].append(part.value)
    terms = [build.select(rest, functools.reduce(plus, values), 0) for rest, values in grouped.items()]
    always = build.TRUE in grouped or any(build.op("not", rest) in grouped for rest in grouped)
    common = Guarded(parts[0].guards[:shared], functools.reduce(plus, terms))
    return common if always else common.under(build.either(*grouped), common.value)


def transposed(
    root: Expr, seed: Guarded, linear: Container[Tensor], axes: Sequence[Var], share: Callable[[Guarded], Guarded]
) -> Iterator[tuple[Load, Guarded]]:
    """The gradient of each read of a linear tensor, given that of `root`.

    `share` is offered a gradient that several reads will use which are shifted along `axes`.
    """
    order = list(walk.nodes(root, children=smooth_operands))
    shifted: dict[Expr, int] = {}  # for each linear node, how many such reads lie below it, up to 2
    for node in order:
        if isinstance(node, Load) and node.tensor in linear:
            shifted[node] = int(any(s.children and walk.mentions(s, axes) for s in node.subscripts))
        elif below := [shifted[operand] for operand in set(smooth_operands(node)) if operand in shifted]:
            shifted[node] = min(2, sum(below))
    arriving: dict[Expr, list[Guarded]] = defaultdict(list, {root: [seed]})
    for node in reversed(order):
        if node not in shifted or node not in arriving:
            continue
        gradient = _sum(arriving[node])
        if isinstance(node, Load):
            yield node, gradient
            continue
        if shifted[node] > 1 and isinstance(node, Op) and node.name in ("add", "sub"):
            gradient = share(gradient)
        for operand, condition, value in _step(node, gradient.value, shifted):
            if operand in shifted and condition is not build.FALSE:
                arriving[operand].append(gradient.under(condition, value))


def _step(node: Expr, g: Expr, linear: Container[Expr]) -> list[tuple[Expr, Expr, Expr]]:
    """Each operand, the condition for it to count, and its gradient."""
    always = build.TRUE
    match node:
        case Select() if (factor := factor_of_strong_zero(node)) is not None and factor in linear:
            return [(factor, always, walk.substitute(node, {factor: g}))]  # a multiple of a scalar is its own transpose
        case Select(condition, then, otherwise):
            return [(then, condition, g), (otherwise, build.op("not", condition), g)]
        case Cast(value):
            return [(value, always, build.cast(g, value.dtype.wide))]
        case Op("neg", (a,)):
            return [(a, always, neg(g))]
        case Op("add" | "sub" as name, (a, b)):
            return [(a, always, g), (b, always, g if name == "add" else neg(g))]
        case Op("mul" | "div" as name, (a, b)) if b not in linear:
            return [(a, always, _scaled(name, g, b))]
        case Op("mul", (a, b)) if a not in linear:
            return [(b, always, _scaled("mul", g, a))]
    raise AssertionError("a tangent is not linear")


def _scaled(name: str, g: Expr, by: Expr) -> Expr:
    """A sign moves outwards, where a sum can absorb it."""
    return neg(build.op(name, neg(g), by)) if isinstance(g, Op) and g.name == "neg" else build.op(name, g, by)
