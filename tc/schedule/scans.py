"""Work-efficient parallel scans, for both devices.

A team of lanes takes a column a tile at a time. Each lane summarises its own few steps, the lanes exchange summaries,
and each then runs its steps again from the state that really enters them. Where there are too few columns, three
launches share each out in chunks, so that no block waits for another:

    summarise each chunk  ->  scan the summaries  ->  scan each chunk from the state that enters it
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tc.analysis.scans import Recurrence, Scan, Summary, product
from tc.ir import build, walk
from tc.ir.expr import Expr, Tensor, axis, extents
from tc.ir.kernel import Output
from tc.ir.program import Range
from tc.schedule.emitter import Emitter, Point
from tc.schedule.evaluation import Known
from tc.schedule.memory import Memory


@dataclass(frozen=True)
class Pass:
    """One launch. With `summaries`, it stores those of each chunk there, and nothing else."""

    scan: Scan
    chunk: Expr  # an axis, which `scan.initial` and `summaries` may use; or 0
    summaries: tuple[tuple[Output, ...], ...] = ()

    @property
    def chunks(self) -> int:
        return self.chunk.bounds[1] + 1

    def __str__(self) -> str:
        ops = ", ".join("a * h + b" if r.slope else r.op for r in self.scan.recurrences)
        work = "" if self.chunks == 1 else f", {'summarising' if self.summaries else 'in'} {self.chunks} chunks"
        return f"scan: by {ops} along {self.scan.range.index.name}{work}"


@dataclass(frozen=True)
class Team:
    """A tile is `run` steps for each of `size` lanes, and the loads of `unroll` tiles go out together."""

    size: int
    run: int
    unroll: int = 1

    @property
    def tile(self) -> int:
        return self.size * self.run

    @property
    def stride(self) -> int:
        return self.tile * self.unroll

    def __str__(self) -> str:
        lanes = f"{self.size} lanes to a column" if self.size > 1 else "a lane to a column"
        return f"{lanes}, each taking {self.unroll} x {self.run} steps at a time"


def is_contiguous(scan: Scan, memory: Memory) -> bool:
    """Whether steps lie closer together in memory than columns do."""
    for access in scan.accesses[:1]:
        step, *others = (abs(memory.stride(access, index) or 1 << 62) for index in (scan.range.index, *scan.columns))
        return all(step <= other for other in others)
    return True


def passes(scan: Scan, chunks: int, contiguous: bool) -> list[Pass]:
    if chunks == 1:
        return [Pass(scan, build.const(0))]
    chunk, origin = axis("chunk", chunks), scan.origins[-1]
    axes = (*scan.columns, chunk) if contiguous else (chunk, *scan.columns)

    def slot(role: str, value: Expr, r: Recurrence) -> Output:
        return Output.of(Tensor(f"{r.state.name}_{role}", value.dtype, extents(axes)), axes, value, origin)

    summaries = tuple(
        tuple(slot(role, value, r) for role, value in zip(("totals", "slopes"), r.identity)) for r in scan.recurrences
    )
    entering = tuple(slot("entering", r.state, r) for r in scan.recurrences)
    across = tuple(
        replace(r, step=r.then((r.state,), tuple(o.written for o in s))[0], slope=r.slope and s[1].written)
        for r, s in zip(scan.recurrences, summaries)
    )
    return [
        Pass(replace(scan, outputs=(), finals=()), chunk, summaries),
        Pass(replace(scan, range=Range.of(chunk), recurrences=across, outputs=entering, finals=()), build.const(0)),
        Pass(replace(scan, initial=tuple(o.written for o in entering)), chunk),
    ]


@dataclass(frozen=True)
class Lane:
    """Emits a pass for one lane, which comes `rank`-th in its team and stores only if it is `live`.

    `exchange(value, n)` gives the value in the lane whose rank differs in the bit `n`.
    """

    emitter: Emitter
    work: Pass
    team: Team
    rank: Expr
    exchange: Callable[[Expr, int], Expr]
    live: Expr = build.TRUE

    def emit(self, point: Point) -> None:
        """`point` has the column and the chunk."""
        emitter, work, scan, team = self.emitter, self.work, self.work.scan, self.team
        emitter.comment(scan.origins)
        length = emitter.let(scan.length, "length")
        each = build.mul(emitter.let(build.div_up(length, work.chunks * team.stride), "tiles"), team.stride)
        first = build.mul(point.get(work.chunk, work.chunk), each)
        left = build.op("max", build.sub(length, first), 0)
        count = emitter.let(length if work.chunks == 1 else build.op("min", left, each), "count")
        if not (scan.outputs or work.summaries or work.chunks == 1):  # only the last step stores
            count = emitter.let(build.select(build.le(left, each), count, 0), "count")
        starts = [r.identity for r in scan.recurrences] if work.summaries else [(e,) for e in scan.initial]
        totals = [
            tuple(emitter.mutable(r.state.name, emitter.value(walk.substitute(e, point))) for e in start)
            + tuple(emitter.mutable("lost", e) for e in r.identity if r.drifts)
            for r, start in zip(scan.recurrences, starts)
        ]

        def take(firsts: Sequence[Expr], ragged: bool) -> None:
            after = self._tiles(point, [build.add(scan.range.lo, first, at) for at in firsts], list(totals), ragged)
            for cells, values in zip(totals, after):
                for cell, value in zip(cells, values):
                    emitter.assign(cell, value)

        unguarded = build.op("min", count, build.op("max", build.sub(left, 1), 0)) if scan.finals else count
        whole = emitter.let(build.div(unguarded, team.stride), "whole")
        if whole.bounds[1]:
            with emitter.loop("tile", 0, whole, unroll=1) as n:
                take([build.add(build.mul(n, team.stride), k * team.tile) for k in range(team.unroll)], False)
        done, tiles = build.mul(whole, team.unroll), build.div_up(count, team.tile)
        if done is not tiles:
            with emitter.loop("tile", done, tiles, unroll=1) as n:
                take([build.mul(n, team.tile)], True)
        stores = build.both(self.live, build.eq(self.rank, 0))
        for slots, cells in zip(work.summaries, totals):
            emitter.store([replace(o.at(point), value=cell, predicate=stores) for o, cell in zip(slots, cells)])

    def _tiles(self, point: Point, firsts: Sequence[Expr], totals: list[Summary], ragged: bool) -> list[Summary]:
        """Takes in some tiles, and returns the new totals. A `ragged` tile may pass the end of the loop."""
        scan, run = self.work.scan, self.team.run
        tiles = [
            [{**point, scan.range.index: build.add(first, build.mul(self.rank, run), k)} for k in range(run)]
            for first in firsts
        ]
        known: Known = {}
        if not ragged:
            terms = _terms(scan)
            early = [e for steps in tiles for at in steps for e in walk.rewrite_all(terms, given=at)]
            self.emitter.values(early, known, keep=early)
        added: dict[int, Summary] = {}  # to each sum that could drift, which takes in all the tiles at once
        for steps in tiles:
            inside = [build.lt(at[scan.range.index], scan.range.hi) if ragged else build.TRUE for at in steps]
            for n, r in enumerate(scan.recurrences):
                if self.team.size == 1 and not (r.drifts or self.work.summaries):
                    totals[n] = (self._run(r, totals[n][0], steps, inside, known),)
                    continue
                before, whole = self._exchanged(r, self._summary(r, steps, inside, known))
                if not self.work.summaries:
                    state = functools.reduce(r.then, filter(None, (totals[n][:1], added.get(n), before)))[0]
                    self._run(r, state, steps, inside, known)
                if r.drifts:
                    added[n] = self._named(r.then(added[n], whole)) if n in added else whole
                else:
                    totals[n] = self._named(r.then(totals[n], whole))
            outputs = [(o, at, test) for o in scan.outputs for at, test in zip(steps, inside)]
            for at in steps if ragged else ():
                outputs += [(o, at, build.eq(build.add(at[scan.range.index], 1), scan.range.hi)) for o in scan.finals]
            guarded = (replace(o, predicate=build.both(self.live, test, o.predicate)).at(at) for o, at, test in outputs)
            self.emitter.store(list(guarded), known)
        return [self._named(_compensated(*total, *added[n])) if n in added else total for n, total in enumerate(totals)]

    def _named(self, values: Sequence[Expr], known: Known | None = None) -> Summary:
        return tuple(self.emitter.let(e) for e in self.emitter.values(values, known, keep=values if known else ()))

    def _run(self, r: Recurrence, state: Expr, steps: Sequence[Point], inside: Sequence[Expr], known: Known) -> Expr:
        """Notes the state before each step in its point, and returns the state after the last."""
        (state,) = self._named([state])
        for at, test in zip(steps, inside):
            at[r.state] = state
            (state,) = self._named([build.select(test, walk.substitute(r.step, at), state)], known)
        return state

    def _summary(self, r: Recurrence, steps: Sequence[Point], inside: Sequence[Expr], known: Known) -> Summary:
        value = self._run(r, r.identity[0], [dict(at) for at in steps], inside, known)
        if r.slope is None:
            return (value,)
        first, *rest = self._named(
            [build.select(t, walk.substitute(r.slope, at), 1) for at, t in zip(steps, inside)], known
        )
        for slope in rest:
            (first,) = self._named([product(first, slope)])
        return value, first

    def _exchanged(self, r: Recurrence, whole: Summary) -> tuple[Summary, Summary]:
        """The summaries of the lanes before this one, and of all the lanes, by a butterfly."""
        before: Summary = ()
        for bit in (1 << n for n in range(self.team.size.bit_length() - 1)):
            other = tuple(self.emitter.let(self.exchange(e, bit)) for e in whole)
            upper = self.emitter.let(build.eq(build.mod(build.div(self.rank, bit), 2), 1), "upper")
            if not self.work.summaries:
                before = self._named(_chosen(upper, r.then(other, before) if before else other, before or r.identity))
            earlier, later = (_chosen(upper, other, whole), _chosen(upper, whole, other)) if r.slope else (whole, other)
            whole = self._named(r.then(earlier, later))
        return before, whole


def _compensated(total: Expr, lost: Expr, term: Expr) -> Summary:
    """Kahan's step: the new total, and what rounding took from it. An infinite total has lost nothing."""
    owed = build.add(term, lost)
    new = build.add(total, owed)
    return new, build.select(build.eq(build.sub(new, new), 0), build.sub(owed, build.sub(new, total)), 0)


def _chosen(condition: Expr, then: Summary, otherwise: Summary) -> Summary:
    return tuple(build.select(condition, a, b) for a, b in zip(then, otherwise))


def _terms(scan: Scan) -> list[Expr]:
    """The largest parts of a step that read memory, are sure to be evaluated, and depend on no state."""
    states = [r.state for r in scan.recurrences]
    roots = [*(r.step for r in scan.recurrences), *(o.value for o in scan.outputs if o.predicate is build.TRUE)]

    def parts(node: Expr) -> Sequence[Expr]:
        return walk.always_evaluated(node) if walk.mentions(node, states) else ()

    return [e for e in walk.nodes(*roots, children=parts) if not walk.mentions(e, states) and walk.loads(e)]
