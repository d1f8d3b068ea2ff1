"""The chain rule within one expression.

A gradient travels with the guards under which it was reached. So the side of a select that is not taken is never
evaluated: it reads nothing out of bounds, and contributes no NaN.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tc.autodiff import derivatives
from tc.autodiff.derivatives import plus
from tc.autodiff.flow import smooth_operands
from tc.ir import build, walk
from tc.ir.expr import Cast, Expr, Load, Op, Select, Tensor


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


@dataclass(frozen=True)
class ChainRule:
    active: Container[Tensor]
    stored: Mapping[Expr, Expr] = field(default_factory=dict)  # reads that give the values of nodes
    ties: Callable[[Op, Expr], Expr | None] = lambda node, operand: None  # its part of a tie, if that is not half
    keep: Callable[[Guarded], Guarded] | None = None  # stores a gradient that several shifted reads will share

    def pull(self, root: Expr, seed: Guarded) -> Iterator[tuple[Load, Guarded]]:
        """The gradient of each read of an active tensor, given that of `root`."""
        order = list(walk.nodes(root, children=smooth_operands))
        shifted: dict[Expr, int] = {}  # for each node that varies, how many such reads lie below it, up to 2
        for node in order:
            if isinstance(node, Load) and node.tensor in self.active:
                shifted[node] = int(any(subscript.children for subscript in node.subscripts))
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
            if self.keep and shifted[node] > 1 and isinstance(node, Op) and node.name in ("add", "sub"):
                gradient = self.keep(gradient)
            for position, operand in enumerate(node.children):
                part = self._step(node, position, gradient) if operand in shifted else None
                if part and build.FALSE not in part.guards:
                    arriving[operand].append(part)

    def _step(self, node: Expr, position: int, gradient: Guarded) -> Guarded | None:
        g = gradient.value
        match node:
            case Cast(value):
                return Guarded(gradient.guards, build.cast(g, value.dtype.wide))
            case Select(condition):
                return gradient.under(condition if position == 1 else build.op("not", condition), g)
        assert isinstance(node, Op)
        found = derivatives.pulled(node, position, g, self.stored.get(node, node), {})
        if found is None:
            return None
        if part := self.ties(node, node.args[position]):
            tied = derivatives.reaches(node.name, node.args[1 - position], node.args[position])
            return gradient.under(found[0], build.select(tied, build.mul(g, part), g))
        return gradient.under(*found)
