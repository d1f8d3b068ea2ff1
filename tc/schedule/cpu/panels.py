"""Where a task packs an operand of a contraction. The windows of a convolution share their rows there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Var, axis
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import VectorEmitter
from tc.schedule.emitter import Point
from tc.schedule.spans import Span

_LEAST_SAVING = 1.5  # times fewer elements to pack, that pay for loads which cross cache lines


@dataclass(frozen=True)
class Overlap:
    """An operand sees two axes only through `run + step * shift`, so each `shift` reads the same line, further on."""

    run: Var  # the slowest along a line, so that the rest of the line stays flat
    shift: Var
    step: int

    @classmethod
    def of(cls, operand: Expr, lines: Tiling, line: Tiling, is_whole: bool) -> Overlap | None:
        """Unless the axes are run over whole, a short run may leave gaps in which the operand must not be read."""
        run = next((index for index, size in line.sizes.items() if size > 1), None)
        if run is None or walk.has_checks(operand):
            return None
        for found in cls._suggested(operand, run, lines):
            runs, shifts = line.sizes[run], lines.sizes[found.shift]
            is_safe = is_whole or abs(found.step) == 1
            pays = runs * shifts >= _LEAST_SAVING * (runs + found.reach(shifts))
            if is_safe and pays and not walk.mentions(found.over(operand, found.both()), [found.shift]):
                return found
        return None

    @classmethod
    def _suggested(cls, operand: Expr, run: Var, lines: Tiling) -> Iterator[Overlap]:
        for terms in (build.linear(s).terms for load in walk.loads(operand) for s in load.subscripts):
            for shift in lines.sizes:
                if run in terms and shift in terms and terms[shift] % terms[run] == 0:
                    yield cls(run, shift, terms[shift] // terms[run])

    def reach(self, shifts: int) -> int:
        return abs(self.step) * (shifts - 1)

    def distance(self, shift: Expr, shifts: int) -> Expr:
        """Along the run, from 0 to the `reach`."""
        return build.add(build.mul(shift, self.step), self.reach(shifts) * (self.step < 0))

    def both(self) -> Var:
        return axis(f"{self.run.name}_{self.shift.name}", self.run.extent + self.reach(self.shift.extent))

    def over(self, operand: Expr, both: Var) -> Expr:
        return walk.substitute(operand, {self.run: build.sub(both, self.distance(self.shift, self.shift.extent))})


class Panel:
    """Has a line for each point of `lines`, which holds the points of `line` and has room for `pitch`."""

    def __init__(
        self,
        emitter: VectorEmitter,
        name: str,
        operand: Expr,
        shape: tuple[Tiling, Tiling],
        pitch: int,
        overlap: Overlap | None,
    ) -> None:
        lines, line = shape
        self._operand, self._overlap, self._sizes = operand, overlap, (lines | line).sizes
        sizes = dict(self._sizes)
        if overlap:
            sizes[overlap.run] += overlap.reach(sizes[overlap.shift])
            sizes[overlap.shift] = 1
        slow, fast = ([sizes[index] for index in tiling.sizes] for tiling in shape)
        self.lines, self.halo = math.prod(slow), math.prod(fast) - line.size
        self.tensor = emitter.buffer(name, operand.dtype, slow, fast, pitch + self.halo)

    def at(self, positions: Sequence[Expr]) -> Load:
        """For a position along each axis of `lines`, and then of `line`."""
        own = dict(zip(self._sizes, positions, strict=True))
        if overlap := self._overlap:
            distance = overlap.distance(own[overlap.shift], self._sizes[overlap.shift])
            own |= {overlap.run: build.add(own[overlap.run], distance), overlap.shift: build.const(0)}
        return Load(self.tensor, tuple(own.values()))

    def filling(self, spans: Sequence[Span], point: Point) -> tuple[list[Span], Load, Expr]:
        """The box over which to store, the place and the value, to hold the operand over `spans`."""
        overlap, place = self._overlap, self.at([span.position for span in spans])
        if overlap is None:
            return list(spans), place, walk.substitute(self._operand, point)
        by_axis: Mapping[Var, Span] = {span.index: span for span in spans}
        run, shift, both = by_axis[overlap.run], by_axis[overlap.shift], overlap.both()
        further = build.sub(shift.count, 1)
        nearest = build.add(shift.start, further) if overlap.step < 0 else shift.start
        start = build.add(run.start, overlap.distance(nearest, overlap.shift.extent))
        joined = Span(both, start, build.add(run.count, build.mul(further, abs(overlap.step))))
        box = [joined if span is run else span for span in spans if span is not shift]
        subscripts = tuple(overlap.over(subscript, both) for subscript in place.subscripts)
        return box, Load(self.tensor, subscripts), walk.substitute(overlap.over(self._operand, both), point)
