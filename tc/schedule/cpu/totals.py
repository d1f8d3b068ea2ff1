"""The running states of reductions, and the blocks that keep long sums from drifting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tc.ir import build
from tc.ir.dtypes import I32, I64
from tc.ir.expr import Expr
from tc.ir.program import Reduce
from tc.schedule.cpu import tiles
from tc.schedule.cpu.tiles import Span
from tc.schedule.emitter import Emitter
from tc.schedule.monoids import Monoid, Position, State, monoid_of
from tc.schedule.serial import BLOCK

Total = TypeVar("Total")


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


def in_blocks(
    emitter: Emitter,
    spans: Sequence[Span],
    unit: int | None,
    start: Callable[[], Total],
    take: Callable[[Total, Sequence[Span]], None],
    merge: Callable[[Total, Total], None],
) -> Total:
    """Reduces over a box. One step of a running total covers `unit` points; with `None` the totals cannot drift."""
    total = start()
    points = math.prod(span.most for span in spans)
    capacities = [] if unit is None else [n for n in (unit * BLOCK**2, unit * BLOCK) if 2 * n < points]
    if not capacities:
        take(total, spans)
        return total
    with tiles.each_block(emitter, spans, capacities[0]) as block:
        merge(total, in_blocks(emitter, block, unit, start, take, merge))
    return total
