"""The running states of reductions, and the nest of partial sums that `blocked_summation` asks for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from tc.analysis.monoids import Monoid, State
from tc.loops import Element
from tc.schedule.emitter import Emitter
from tc.schedule.evaluation import Known
from tc.schedule.spans import Span, each_block

Total = TypeVar("Total")


class Accumulator:
    """A monoid's state, in registers."""

    def __init__(self, emitter: Emitter, monoid: Monoid) -> None:
        self.emitter, self.monoid = emitter, monoid
        names = itertools.cycle(target.name for target in monoid.targets)
        self.cells: tuple[Element, ...] = tuple(map(emitter.mutable, names, monoid.identity))

    def set(self, state: State, known: Known | None = None) -> None:
        """The new state may be in terms of the old one."""
        values = self.emitter.values(state, known, keep=state if len(state) > 1 else ())
        for cell, value in zip(self.cells, values):
            self.emitter.assign(cell, value)

    def merge(self, part: Accumulator) -> None:
        self.set(self.monoid.merge(self.cells, part.cells))


def in_blocks(
    emitter: Emitter,
    spans: Sequence[Span],
    block: int | None,
    start: Callable[[], Total],
    take: Callable[[Total, Sequence[Span]], None],
    merge: Callable[[Total, Total], None],
    unit: int = 1,
) -> Total:
    """Reduces over a box, with about `block` steps to a running total. One step covers `unit` points."""
    total = start()
    points = math.prod(span.most for span in spans)
    capacities = [n for n in (unit * block**2, unit * block) if 2 * n < points] if block else []
    if not capacities:
        take(total, spans)
        return total
    with each_block(emitter, spans, capacities[0]) as part:
        merge(total, in_blocks(emitter, part, block, start, take, merge, unit))
    return total
