"""Deals the points of a row out among the threads of a team."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tc.ir import build
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, Var
from tc.loops import Let
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.warps import WARP
from tc.schedule.rounding import ceiling


@dataclass(frozen=True)
class Slot:
    """Flat positions in the row. They are real even where `active` is false, so they can be loaded unguarded."""

    positions: tuple[Expr, ...]
    active: Expr = build.TRUE


@dataclass(frozen=True)
class Sweep:
    """Member `m` takes the runs `m`, `m + team` and so on: `unroll` of them in each round, and then the rest.

    With a `head`, the runs start that far into the row, which is where it becomes aligned. With `together`, a warp
    takes up to that many of its turns in a row, so that each thread stays within one line of a row of several axes and
    loads what is broadcast along that line once.
    """

    length: int
    team: int
    member: Expr
    run: int
    unroll: int | None  # None for no rounds at all, so that the whole row is in registers at once
    head: Expr | None = None
    together: int = 1

    @property
    def runs(self) -> int:
        return (self.length - (self.run - 1 if self.head else 0)) // self.run

    @property
    def rounds(self) -> int:
        return self.runs // (self.team * self.unroll) if self.unroll else 0

    def _positions(self, run: Expr) -> tuple[Expr, ...]:
        return tuple(build.add(self.head or 0, build.mul(run, self.run), lane) for lane in range(self.run))

    def _whole(self, start: Expr, count: int) -> list[Slot]:
        """`count` runs for every member."""
        group = math.gcd(count, self.together)
        warp, lane = (build.div(self.member, WARP), build.mod(self.member, WARP))
        own = build.add(build.mul(warp, WARP * group), lane) if group > 1 else self.member
        steps = (n // group * group * self.team + n % group * WARP for n in range(count))
        return [Slot(self._positions(build.add(start, own, step))) for step in steps]

    def round(self, number: Expr) -> list[Slot]:
        count = self.unroll or 0
        return self._whole(build.mul(number, count * self.team), count)

    def rest(self, emitter: Emitter) -> list[Slot]:
        done = self.rounds * self.team * (self.unroll or 0)
        count = (self.runs - done) // self.team
        slots = self._whole(build.const(done), count)
        ragged = self._deal(emitter, done + count * self.team, self.runs)
        slots += [Slot(self._positions(run), active) for run, active in ragged]
        covered = self.runs * self.run
        for extra, active in self._deal(emitter, 0, self.length - covered):
            before = build.lt(extra, self.head or 0)
            slots.append(Slot((emitter.let(build.select(before, extra, build.add(extra, covered)), "edge"),), active))
        return slots

    def _deal(self, emitter: Emitter, start: int, end: int) -> Sequence[tuple[Expr, Expr]]:
        dealt = []
        for n in range(ceiling(end - start, self.team)):
            wanted = build.add(self.member, start + n * self.team)
            active = build.lt(wanted, end)
            taken = wanted if active is build.TRUE else emitter.let(build.op("min", wanted, end - 1), "last")
            dealt.append((taken, active))
        return dealt


class LiveSweep:
    """Deals out the positions from `begin` to `end`, which lie `within` a box: first whole runs, and then the edges.

    With a `start`, runs are aligned from there rather than from position 0.
    """

    def __init__(
        self,
        emitter: Emitter,
        begin: Expr,
        end: Expr,
        within: tuple[int, int],
        team: int,
        member: Expr,
        run: int,
        start: Expr | None,
    ) -> None:
        self.emitter, self.begin, self.end, self.within = emitter, begin, end, within
        self.team, self.member, self.run, self.start = team, member, run, start or build.const(0)
        self.first = emitter.let(build.div_up(build.add(begin, self.start), run), "first_run")
        self.last = emitter.let(build.div(build.add(end, self.start), run), "last_run")
        own = build.sub(build.sub(self.last, self.first), member)
        self.rounds = emitter.let(build.op("max", build.div_up(own, team), 0), "rounds")

    def _named(self, value: Expr, lo: int, hi: int) -> Expr:
        """With its limits, so that folding knows that what it subscripts is in bounds."""
        name = Var("at", I64, (lo, hi))
        self.emitter.emit(Let(name, value))
        return name

    def _position(self, run: Expr) -> Expr:
        return build.sub(build.mul(run, self.run), self.start)

    def round(self, number: Expr) -> Slot:
        run = build.add(self.first, self.member, build.mul(number, self.team))
        least, most = self.start.bounds
        run = self._named(run, ceiling(self.within[0] + least, self.run), (self.within[1] + most) // self.run)
        return Slot(tuple(build.add(self._position(run), lane) for lane in range(self.run)))

    def edges(self, body: Callable[[Slot], None]) -> None:
        if self.run == 1:
            return
        head = self.emitter.let(build.op("min", self._position(self.first), self.end), "head_end")
        tail = self.emitter.let(build.op("max", self._position(self.last), head), "tail_start")
        before = self.emitter.let(build.op("max", build.sub(head, self.begin), 0), "head")
        count = build.op("min", build.add(before, build.sub(self.end, tail)), 2 * self.run)
        with self.emitter.loop("edge", self.member, count, self.team, unroll=1) as n:
            position = build.select(
                build.lt(n, before), build.add(self.begin, n), build.add(tail, build.sub(n, before))
            )
            body(Slot((self._named(position, *self.within),)))
