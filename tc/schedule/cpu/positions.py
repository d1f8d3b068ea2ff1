"""The state of an `argmin` or `argmax` in the lanes of a vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tc.analysis.monoids import Monoid, Position, State, monoid_of
from tc.ir import build
from tc.ir.dtypes import I32, I64
from tc.ir.expr import Expr
from tc.ir.program import Reduce


@dataclass(frozen=True)
class _NarrowPosition(Position):
    """With an index of 32 bits, which has as many lanes as the values do."""

    @property
    def terms(self) -> tuple[Expr, ...]:
        return self.reductions[0].value, build.cast(self.ranges[0].index, I32)

    @property
    def identity(self) -> State:
        return super().identity[0], build.const(I32.limits[1], I32)

    def absorb(self, state: State, batch: Sequence[tuple[Expr, ...]]) -> State:
        """A lane meets its terms in order, so it never has a tie to settle."""
        for value, index in batch:
            best, position = state
            behind = build.le(best, value) if self.reductions[0].op == "argmin" else build.le(value, best)
            ahead = build.op("and", build.op("not", behind), build.eq(best, best))
            take = build.op("or", ahead, build.eq(position, self.identity[1]))
            state = build.select(take, value, best), build.select(take, index, position)
        return state

    def finish(self, state: State) -> Sequence[Expr]:
        return [build.cast(position, I64) for position in super().finish(state)]


def monoid_for(reduction: Reduce) -> Monoid:
    monoid = monoid_of(reduction)
    if not isinstance(monoid, Position):
        return monoid
    least, most = reduction.ranges[0].index.bounds
    return _NarrowPosition((reduction,)) if I32.limits[0] <= least and most < I32.limits[1] else monoid
