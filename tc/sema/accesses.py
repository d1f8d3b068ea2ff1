"""What a bounds proof needs to know of an access: its guards, what it reaches, and what is left in doubt."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tc.diagnostics import CallSite, Origin, Span
from tc.ir import build
from tc.ir.expr import Expr, Site
from tc.ir.program import Range
from tc.sema.values import Axis, Scalar, Uses, shifted


@dataclass(frozen=True, eq=False)
class Guard:
    """The conditions under which part of an expression is evaluated."""

    outer: Guard | None = None
    condition: Expr = build.TRUE
    tested: frozenset[str] = frozenset()

    def under(self, condition: Expr, uses: Uses) -> Guard:
        return Guard(self, condition, self.tested | uses.tested)

    def chain(self) -> Iterator[Guard]:
        guard: Guard | None = self
        while guard:
            yield guard
            guard = guard.outer

    @property
    def conditions(self) -> list[Expr]:
        """The conditions, outermost first, which is the order in which it is safe to evaluate them."""
        return [part for guard in list(self.chain())[::-1] for part in build.conjuncts(guard.condition)]


ALWAYS = Guard()


@dataclass(frozen=True)
class Reach:
    """`length` elements from `value`, on one axis of a tensor."""

    value: Scalar
    length: int
    tensor: str
    number: int
    axis: Axis
    span: Span
    bare: bool
    guard: Guard

    @property
    def position(self) -> Expr:
        return shifted(self.value.index, -self.axis.start)

    @property
    def site(self) -> Site:
        return Site(Origin(self.span), self.tensor, self.number, self.axis.start)


@dataclass(frozen=True, eq=False)
class Doubt:
    """An access that may leave `0:extent`. If that depends on its def's integer parameters, a caller may tell."""

    reach: Reach
    position: Expr
    extent: int
    ranges: tuple[Range, ...]
    conditions: tuple[Expr, ...]
    calls: tuple[CallSite, ...] = ()
