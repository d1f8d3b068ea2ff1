"""Lowers reductions in which a team of threads shares each tile of outer points.

Along rows, a team is neighbouring threads. Along columns, neighbouring threads take neighbouring tiles, and a team is
spread across the block. A team of one is a thread that reduces alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.analysis.monoids import Monoid, State
from tc.ir import build, walk
from tc.ir.dtypes import I32
from tc.ir.expr import Const, Expr, Load, Op, Var, axis
from tc.ir.kernel import Output
from tc.ir.program import Range, volume
from tc.loops import Barrier, Nest
from tc.options import Gpu
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.evaluation import Known
from tc.schedule.gpu.accesses import coordinates, heavy, in_memory_order
from tc.schedule.gpu.sweeps import LiveSweep, Slot, Sweep
from tc.schedule.gpu.tiling import Tiling
from tc.schedule.gpu.warps import WARP, shuffled
from tc.schedule.gpu.work import Work
from tc.schedule.rounding import ceiling
from tc.schedule.spans import Span
from tc.schedule.totals import Accumulator, in_blocks

Totals = list[list[Accumulator]]  # for each monoid of a pass, and each point of the tile

_IN_FLIGHT = 4  # runs of a range that is not constant, whose loads go out together


@dataclass(frozen=True)
class Teams:
    work: Work
    context: Context[Gpu]
    tiling: Tiling
    along_rows: bool
    threads: int
    team: int
    run: int  # neighbouring positions of the row that a thread takes together
    unroll: int | None  # runs in flight; None keeps the whole row in registers from one pass to the next
    peeled: Load | None = None  # an access whose rows start off alignment, and are swept from their aligned part
    together: int = 1  # see `Sweep`

    @property
    def tiles_per_block(self) -> int:
        return self.threads // self.team

    def describe(self) -> str:
        kind = "row" if self.along_rows else "column" if self.team > 1 else "direct"
        passes = len(self.work.passes) + any(output.ranges for output in self.work.outputs)
        notes = [
            f"{self.team} thread{'s' * (self.team > 1)} to {self.tiling}, runs of {self.run}",
            "kept in registers" if self.unroll is None else f"{passes} pass{'es' * (passes > 1)}",
            *(["peeled to alignment"] if self.peeled else []),
        ]
        return f"{kind} reduction: {', '.join(notes)}"

    def lower(self) -> list[Nest]:
        return [Lowering(self, self.tiling.count).run()]


class Lowering:
    def __init__(self, teams: Teams, count: int) -> None:
        """The grid has `count` teams."""
        self.teams, self.work = teams, teams.work
        self.emitter = emitter = Emitter(teams.context.memory, teams.context.options.vector)
        per_block = teams.tiles_per_block
        self.block, self.thread = axis("block", ceiling(count, per_block)), axis("thread", teams.threads)
        slow, fast = build.unflatten(self.thread, [per_block, teams.team][:: 1 if teams.along_rows else -1])
        self.seat, member = (slow, fast) if teams.along_rows else (fast, slow)
        self.member = emitter.let(member, "member")
        self.number = build.add(build.mul(build.subscript(self.block), per_block), self.seat)
        self.spans: dict[Var, tuple[Expr, Expr]] = {}  # start and length, in a pass whose ranges are not constant
        self.sweeps: dict[int, tuple[Sweep, list[Slot]]] = {}

    def take(self, wanted: Expr) -> None:
        """Threads past the last tile repeat it, and store nothing: all must reach the shuffles and barriers."""
        tiling = self.teams.tiling
        self.active = build.lt(wanted, tiling.count)
        self.points = tiling.points(self.emitter.let(build.op("min", wanted, tiling.count - 1), "tile"))
        self.known: Known = {}

    def run(self) -> Nest:
        emitter, teams = self.emitter, self.teams
        self.take(self.number)
        with emitter.when(self.active if teams.team == 1 else build.TRUE):
            if teams.team == 1:
                self.active = build.TRUE
            self.reduce()
            self._outputs()
        return Nest("reduce", self.block, self.thread, emitter.finish(), teams.describe())

    def reduce(self) -> None:
        for number, monoids in enumerate(self.work.passes):
            self.emitter.comment(origin for monoid in monoids for origin in monoid.origins)
            totals = self._reduce(monoids, self._later(number + 1))
            self._combine(totals)
            self._finish(totals)

    # Dealing out the row

    def _order(self, ranges: Sequence[Range], accesses: Sequence[Load]) -> tuple[Var, ...]:
        indices = [r.index for r in ranges]
        moving = [access for access in accesses if walk.mentions(access, indices)]
        return in_memory_order(self.teams.context.memory, heavy(moving), indices)

    def _sweep(self, ranges: Sequence[Range]) -> tuple[Sweep, list[Slot]]:
        """Rows of one length are dealt out alike, so that what one pass has loaded serves the next."""
        teams, length = self.teams, volume(ranges)
        if length not in self.sweeps:
            head = self._head(length)
            sweep = Sweep(length, teams.team, self.member, teams.run, teams.unroll, head, teams.together)
            self.sweeps[length] = sweep, sweep.rest(self.emitter)
        return self.sweeps[length]

    def _row_start(self) -> Expr | None:
        """Where the peeled access's row starts, in elements from an aligned address."""
        access = self.teams.peeled
        if access is None:
            return None
        placement = self.emitter.place(access.tensor)
        origin: Point = {index: build.const(0) for index in walk.variables(access) if index in self.work.indices}
        start = placement.offset(walk.rewrite_all(access.subscripts, given=origin | self.points[0])).expr()
        return build.add(start, placement.array.misalignment // access.dtype.bytes)

    def _head(self, length: int) -> Expr | None:
        """Written so that the peeled access's address comes out as a plain multiple of the run."""
        start, run = self._row_start(), self.teams.run
        if start is None or length < 2 * run:
            return None
        return build.sub(build.mul(self.emitter.let(build.div_up(start, run), "aligned"), run), start)

    def _ends(self, over: Range) -> list[Expr]:
        ends = self.emitter.values(walk.rewrite_all([over.lo, over.hi], given=self.points[0]), dict(self.known))
        return [self.emitter.let(end, name) for end, name in zip(ends, ("start", "end"))]

    def _live_sweep(self, over: Range, inner: int) -> LiveSweep:
        """Over the flat positions of a row whose slowest range is `over`, and has `inner` for each of its values."""
        begin, end = (build.mul(at, inner) for at in self._ends(over))
        least, most = over.index.bounds
        within, teams = (least * inner, (most + 1) * inner), self.teams
        return LiveSweep(self.emitter, begin, end, within, teams.team, self.member, teams.run, self._row_start())

    def _at(self, indices: Sequence[Var], slot: Slot, point: Point) -> Iterator[Point]:
        for position in slot.positions:
            yield point | (self._spanned(position, indices) if self.spans else coordinates(position, indices))

    def _spanned(self, position: Expr, indices: Sequence[Var]) -> Point:
        at: Point = {}
        for index in reversed(indices):
            start, length = self.spans[index]
            at[index] = build.add(start, position if index is indices[0] else build.mod(position, length))
            position = build.div(position, length)
        return at

    def _terms(self, monoid: Monoid, slots: Sequence[Slot], point: Point) -> list[list[State]]:
        """For each slot, the terms at each of its positions."""
        indices = self._order(monoid.ranges, self.work.streamed)
        return [[tuple(walk.rewrite_all(monoid.terms, given=at)) for at in self._at(indices, s, point)] for s in slots]

    def _stores(self, outputs: Sequence[Output], slots: Sequence[Slot]) -> list[Output]:
        stores = []
        for output in outputs:
            indices = self._order(output.ranges, self.work.accesses([output]))
            stores += [output.at(at) for s in slots for point in self.points for at in self._at(indices, s, point)]
        return stores

    def _later(self, number: int) -> list[Expr]:
        """All that the passes from `number` on, and the stores, will evaluate of a row that is kept."""
        if self.teams.unroll is not None:
            return []
        later = []
        for monoid in (m for monoids in self.work.passes[number:] for m in monoids):
            slots = self._sweep(monoid.ranges)[1]
            later += [e for p in self.points for slot in self._terms(monoid, slots, p) for terms in slot for e in terms]
        for output in (o for o in self.work.outputs if o.ranges):
            later += [e for store in self._stores([output], self._sweep(output.ranges)[1]) for e in store.expressions]
        return later

    # Reducing

    def _accumulators(self, monoids: Sequence[Monoid]) -> Totals:
        return [[Accumulator(self.emitter, monoid) for _ in self.points] for monoid in monoids]

    def _reduce(self, monoids: Sequence[Monoid], later: Sequence[Expr]) -> Totals:
        ranges, emitter = monoids[0].ranges, self.emitter
        is_constant = all(r.constant for r in ranges)
        if is_constant:
            sweep, rest = self._sweep(ranges)
        if self.teams.unroll is None:
            totals = self._accumulators(monoids)
            self._absorb(totals, rest, self.known, later)
            return totals
        totals, needed = self._accumulators(monoids), build.both(*self.work.needed)
        with emitter.when(build.either(*(walk.substitute(needed, point) for point in self.points))):
            if is_constant:
                self._repeat(totals, build.const(sweep.rounds), lambda into, n: self._absorb(into, sweep.round(n)))
                self._absorb(totals, rest)
            else:
                self._reduce_live_part(totals, ranges)
        return totals

    def _reduce_live_part(self, totals: Totals, ranges: Sequence[Range]) -> None:
        emitter, teams = self.emitter, self.teams
        slowest = self._order(ranges, self.work.streamed)[0]
        others = [r for r in ranges if r.index is not slowest]
        if all(r.constant for r in others):
            sweep = self._live_sweep(next(r for r in ranges if r.index is slowest), volume(others))
        else:
            for r in ranges:
                lo, hi = self._ends(r)
                self.spans[r.index] = lo, emitter.let(build.op("max", build.sub(hi, lo), 0), "length")
            length = functools.reduce(build.mul, (self.spans[r.index][1] for r in ranges))
            sweep = LiveSweep(emitter, build.const(0), length, (0, length.bounds[1]), teams.team, self.member, 1, None)
        self._repeat(totals, sweep.rounds, lambda into, n: self._absorb(into, [sweep.round(n)]))
        sweep.edges(lambda slot: self._absorb(totals, [slot]))
        self.spans.clear()

    def _repeat(self, totals: Totals, rounds: Expr, body: Callable[[Totals, Expr], None]) -> None:
        emitter, monoids = self.emitter, [row[0].monoid for row in totals]
        is_constant, unused = isinstance(rounds, Const), [totals]
        terms = self.teams.run * (self.teams.unroll or 1 if is_constant else 1)
        # A round's terms are added in a tree, or are few, so a running total may take more of them.
        block = min((max(2, 4 * monoid.block // terms) for monoid in monoids if monoid.block), default=None)

        def start() -> Totals:
            return unused.pop() if unused else self._accumulators(monoids)

        def take(into: Totals, spans: Sequence[Span]) -> None:
            with emitter.loop("round", 0, spans[0].count, unroll=1 if is_constant else _IN_FLIGHT) as n:
                body(into, build.add(spans[0].start, n))

        def merge(into: Totals, parts: Totals) -> None:
            for total, part in zip(_flat(into), _flat(parts)):
                total.merge(part)

        if rounds.bounds[1] > 0:
            in_blocks(
                emitter, [Span(axis("round", rounds.bounds[1]), build.const(0), rounds)], block, start, take, merge
            )

    def _absorb(
        self, totals: Totals, slots: Sequence[Slot], known: Known | None = None, later: Sequence[Expr] = ()
    ) -> None:
        known = dict(self.known) if known is None else known
        work = [(t, self._terms(t.monoid, slots, point)) for row in totals for t, point in zip(row, self.points)]
        roots = [e for _, by_slot in work for slot in by_slot for terms in slot for e in terms]
        # The multiplication of a sum's term is left to the monoid, which fuses it with the addition.
        operands = [e for root in roots for e in (root.children if _is_product(root) else (root,))]
        self.emitter.values(operands, known, keep=[*operands, *kept(operands, later)])
        for active in dict.fromkeys(slot.active for slot in slots):
            with self.emitter.when(active):
                for total, by_slot in work:
                    batch = [terms for slot, own in zip(slots, by_slot) if slot.active is active for terms in own]
                    total.set(total.monoid.absorb(total.cells, batch), dict(known))

    # Combining the team's states

    def _combine(self, totals: Totals) -> None:
        """Leaves every member with the whole team's state."""
        teams, emitter = self.teams, self.emitter
        stride = 1 if teams.along_rows else teams.tiles_per_block
        in_warp = max(1, min(teams.team, WARP // stride))
        warps = teams.team // in_warp
        self._butterfly(totals, stride, in_warp)
        if warps == 1:
            return

        def slot(warp: Expr) -> Expr:
            if teams.along_rows:
                return build.add(build.mul(self.seat, warps), warp)
            return build.add(build.mul(warp, stride), self.seat)

        size = warps * teams.tiles_per_block
        boards = [[emitter.shared(cell.array.name, cell.dtype, size) for cell in t.cells] for t in _flat(totals)]
        with emitter.when(build.eq(build.mod(self.member, in_warp), 0)):
            for total, arrays in zip(_flat(totals), boards):
                for cell, board in zip(total.cells, arrays):
                    emitter.assign(element(board, slot(build.div(self.member, in_warp))), cell)
        emitter.emit(Barrier())
        first = build.mod(self.member, warps) if teams.along_rows else build.const(0)
        for total, arrays in zip(_flat(totals), boards):
            total.set(tuple(element(board, slot(first)) for board in arrays))
        if teams.along_rows:
            self._butterfly(totals, 1, warps)
            return
        with emitter.loop("warp", 1, warps) as warp:
            for total, arrays in zip(_flat(totals), boards):
                total.set(total.monoid.merge(total.cells, tuple(element(board, slot(warp)) for board in arrays)))

    def _butterfly(self, totals: Totals, stride: int, members: int) -> None:
        if members == 1:
            return
        with self.emitter.loop("step", 0, int(math.log2(members)), unroll=0) as step:
            mask = build.op("shl", build.const(stride, I32), step)
            for total in _flat(totals):
                other = tuple(self.emitter.let(shuffled(cell, mask), "other") for cell in total.cells)
                total.set(total.monoid.merge(total.cells, other))

    def _finish(self, totals: Totals) -> None:
        for row in totals:
            for total, point in zip(row, self.points):
                finished = walk.rewrite_all(total.monoid.finish(total.cells), given=point)
                for reduction, value in zip(total.monoid.reductions, finished):
                    result = walk.substitute(reduction.element, point)
                    self.known[result] = self.emitter.let(self.emitter.value(value, self.known), reduction.target.name)

    # Storing

    def _outputs(self) -> None:
        emitter, outputs = self.emitter, self.work.outputs
        emitter.comment(self.work.origins)
        with emitter.when(build.both(self.active, build.eq(self.member, 0))):
            emitter.store([o.at(point) for o in outputs if not o.ranges for point in self.points], self.known)
        for length in dict.fromkeys(volume(o.ranges) for o in outputs if o.ranges):
            alike = [o for o in outputs if o.ranges and volume(o.ranges) == length]
            if self._store_live_part(alike):
                continue
            sweep, rest = self._sweep(alike[0].ranges)
            if sweep.rounds:
                with emitter.when(self.active), emitter.loop("round", 0, sweep.rounds, unroll=1) as n:
                    emitter.store(self._stores(alike, sweep.round(n)), self.known)
            for slot in rest:
                with emitter.when(build.both(self.active, slot.active)):
                    emitter.store(self._stores(alike, [slot]), self.known)

    def _store_live_part(self, outputs: Sequence[Output]) -> bool:
        """If the outputs are needed in one interval of a row that is not kept, sweeps just that."""
        if self.teams.unroll is None or len(self.points) > 1 or any(len(o.ranges) != 1 for o in outputs):
            return False
        clipped = [bounds.clipped(o.ranges[0], build.conjuncts(o.predicate)) for o in outputs]
        live = clipped[0][0]
        if live.constant or walk.has_checks(*(o.predicate for o in outputs)):
            return False
        if any((own.lo, own.hi) != (live.lo, live.hi) for own, _ in clipped):
            return False
        inside = [replace(o, predicate=build.both(*rest)) for o, (_, rest) in zip(outputs, clipped)]

        def store(slot: Slot) -> None:
            self.emitter.store(self._stores(inside, [slot]), self.known)

        with self.emitter.when(self.active):
            sweep = self._live_sweep(live, 1)
            with self.emitter.loop("round", 0, sweep.rounds, unroll=_IN_FLIGHT) as n:
                store(sweep.round(n))
            sweep.edges(store)
        return True


def _flat(totals: Totals) -> list[Accumulator]:
    return [total for row in totals for total in row]


def _is_product(e: Expr) -> bool:
    return isinstance(e, Op) and e.name == "mul" and e.dtype.is_float


def kept(now: Sequence[Expr], later: Sequence[Expr]) -> list[Expr]:
    """The largest data-dependent parts of `now` that `later` has too."""
    data: set[Expr] = set()
    for node in walk.nodes(*now) if later else ():
        if isinstance(node, Load) or not data.isdisjoint(node.children):
            data.add(node)
    return [node for node in walk.nodes(*later, children=lambda e: () if e in data else e.children) if node in data]
