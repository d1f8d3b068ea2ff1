"""Sorting and top-k on the GPU, with the block-wide merge sort and selection of `kernels/cuda/sort.cuh`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.build import Operand
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, axis, extents
from tc.loops import Address, Array, Element, Invoke, Nest, Primitive, Store
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.gpu.warps import WARP
from tc.schedule.rounding import ceiling, power_of_two
from tc.schedule.sorts import Runs, Sort, clamped
from tc.schedule.spans import Span

_THREADS = 256
_EACH = 11  # the most entries that a thread sorts; a tile of them fits in 48 KB
_TILE = _THREADS * _EACH
_MOST_SELECTED = 1024  # in one sweep of a row
_QUEUE = 8  # candidates that a thread can hold
_IN_FLIGHT = 4  # keys that it makes between two votes
_SHORTEST_SELECTION = 512
_STATE = 5  # words in a `tc_selection::State`


def _call(name: str, *args: Operand) -> Invoke:
    return Invoke(Primitive(name, "cuda/sort.cuh"), tuple(map(build.as_expr, args)))


def _at(array: Array, offset: Operand = 0) -> Address:
    return Address(array, build.as_expr(offset), True)


@dataclass(frozen=True)
class _Run:
    """The one that a thread works on."""

    point: Point
    row: Span  # empty, if there is no such row or nothing needs it
    number: Expr
    exists: Expr


class _Launch:
    def __init__(self, made: Runs, context: Context[Gpu], blocks: int, threads: int, each: int) -> None:
        self.made, self.sort, self.each = made, made.sort, each
        self.emitter = Emitter(context.memory, context.options.vector)
        self.block, self.thread, self.threads = axis("block", blocks), axis("thread", threads), threads
        self.emitter.comment([*self.sort.statement.absorbed, self.sort.statement.origin])
        self.tile = self.emitter.shared("tile", I64, threads * each * self.sort.words)

    def nest(self, mapping: str) -> Nest:
        return Nest("sort", self.block, self.thread, self.emitter.finish(), f"sort: {mapping}")

    def run(self, position: Expr) -> _Run:
        """By its position among those of all the rows, which may be past the last."""
        emitter, sort, total = self.emitter, self.sort, self.sort.rows * self.made.count
        at = build.unflatten(build.op("min", position, total - 1), [*extents(sort.batch), self.made.count])
        point: Point = {a: emitter.let(e, a.name) for a, e in zip(sort.batch, at)}
        needed = (c for c in sort.kernel.needed if not walk.mentions(c, [sort.place]))
        exists = build.both(build.lt(position, total), *walk.rewrite_all(needed, given=point))
        exists, row = emitter.let(emitter.value(exists), "exists"), sort.row(emitter, point)
        count = emitter.let(build.select(exists, row.count, 0), "keys")
        return _Run(point, Span(row.index, row.start, count), emitter.let(at[-1], "run"), exists)

    def keys(self, run: _Run, offsets: Sequence[Expr], take: Callable[[Expr, Expr], Invoke]) -> None:
        """Makes the keys at those offsets that lie in the run, and hands over each with its position."""
        emitter, row, first = self.emitter, run.row, build.mul(run.number, self.made.span)
        positions = [emitter.let(build.add(first, offset), "at") for offset in offsets]
        covered = emitter.let(self.made.covered(row, run.number), "covered")
        inside = [emitter.let(build.lt(offset, covered), "inside") for offset in offsets]
        keys = [walk.substitute(self.sort.key, {**run.point, row.index: build.add(row.start, at)}) for at in positions]
        values = emitter.values([build.select(live, key, 0) for live, key in zip(inside, keys)])
        for live, key, at in zip(inside, [emitter.let(value, "key") for value in values], positions):
            with emitter.when(live):
                emitter.emit(take(key, at))

    def deliver(self, run: _Run, place: Expr, slot: Expr, sorted_places: Operand) -> None:
        """Passes on one place of the run, which is in the tile at `slot` if it is before `sorted_places`."""
        emitter, sort, made = self.emitter, self.sort, self.made
        length = build.op("min", made.length(run.row, run.number), sorted_places)
        if made.array:
            with emitter.when(build.lt(place, length)):
                for word in range(sort.words):
                    value = Element(self.tile, build.add(build.mul(slot, sort.words), word))
                    to = build.add(made.address(run.point, run.number, place).offset, word)
                    emitter.emit(Store(made.array, to, value))
            return
        with emitter.when(build.both(run.exists, build.lt(place, made.places))):
            index = emitter.mutable("index", build.const(-1))
            with emitter.when(build.lt(place, length)):
                emitter.assign(index, build.add(run.row.start, sort.position(self.tile, slot)))
            emitter.store([sort.result(run.point, place, index)])

    @contextmanager
    def strided(self, count: int) -> Iterator[Expr]:
        """The block's threads share `count` values."""
        with self.emitter.loop("slot", self.thread, count, self.threads) as slot:
            yield slot


@dataclass(frozen=True)
class Sorting:
    sort: Sort
    context: Context[Gpu]
    span: int
    selecting: int  # threads in a block that sweeps a run for its least keys; 0 if runs are sorted whole

    def lower(self) -> list[Nest]:
        runs = Runs.of(self.sort, self.span)
        nests = [self._select(runs) if self.selecting else self._sort_tiles(None, runs)]
        while runs.array:
            together = _TILE // runs.width
            merged = Runs.of(self.sort, runs.span * (together if together > 2 else 2))
            nests.append(self._sort_tiles(runs, merged) if together > 2 else self._merge(runs, merged))
            runs = merged
        return nests

    def _sort_tiles(self, source: Runs | None, made: Runs) -> Nest:
        """A team of threads sorts each run's keys, or the entries of the short runs that it takes in."""
        sort, words = self.sort, self.sort.words
        joined = ceiling(made.span, source.span) if source else 1
        length = joined * source.width if source else made.span
        team = power_of_two(ceiling(length, _EACH))
        each, total = ceiling(length, team) | 1, sort.rows * made.count
        threads = max(team, min(128, max(WARP, power_of_two(total * team))))
        teams = threads // team
        launch = _Launch(made, self.context, ceiling(total, teams), threads, each)
        emitter, first = launch.emitter, build.mul(launch.block, teams)
        run = launch.run(emitter.let(build.add(first, build.div(launch.thread, team)), "team"))
        own = emitter.registers("own", I64, max(2, each * words))
        with emitter.loop("entry", 0, each, unroll=0) as entry:
            offset = emitter.let(build.add(build.mul(entry, team), build.mod(launch.thread, team)), "offset")
            at = build.mul(entry, words)
            emitter.emit(_call(f"tc_put_no_entry<{words}>", _at(own, at)))
            if source is None:
                launch.keys(run, [offset], lambda key, n: _call(f"tc_put_entry<{words}>", _at(own, at), key, n))
            else:
                part = build.add(build.mul(run.number, joined), build.div(offset, source.width))
                place = build.mod(offset, source.width)
                with emitter.when(build.both(build.lt(offset, length), build.lt(place, source.length(run.row, part)))):
                    start = source.address(run.point, part, place)
                    for word in range(words):
                        value = Element(start.array, build.add(start.offset, word))
                        emitter.emit(Store(own, build.add(at, word), value))
        template = f"{words}, {each}, {team}, {made.width}"
        emitter.emit(_call(f"tc_sort_teams<{template}>", _at(own), _at(launch.tile), launch.thread))
        with launch.strided(teams * made.places) as slot:
            member, place = (emitter.let(e, "part") for e in build.unflatten(slot, [teams, made.places]))
            run = run if teams == 1 else launch.run(emitter.let(build.add(first, member), "team"))
            launch.deliver(run, place, build.add(build.mul(member, team * each), place), made.width)
        what = f"joins {source.count} runs {joined} at a time" if source else self._described(made)
        return launch.nest(f"{what}; {team} threads merge {each} entries each")

    def _select(self, made: Runs) -> Nest:
        """A block sweeps each run, and sorts only the keys that beat those that it has."""
        sort, threads, keep = self.sort, self.selecting, min(made.width, _MOST_SELECTED)
        each = (ceiling(keep, threads) + _QUEUE) | 1
        launch = _Launch(made, self.context, sort.rows * made.count, threads, each)
        emitter, run, thread = launch.emitter, launch.run(launch.block), launch.thread
        rounds = ceiling(made.width, keep)
        selection = f"tc_selection<{sort.words}, {each}, {threads}, {keep}, {str(rounds > 1).lower()}>"
        state = _at(emitter.registers("state", I64, _STATE)), _at(launch.tile)
        covered = emitter.let(made.covered(run.row, run.number), "covered")
        steps = emitter.let(build.div_up(covered, threads * _IN_FLIGHT), "steps")
        with emitter.loop("round", 0, rounds, unroll=1) as turn:
            done = build.mul(turn, keep)
            with emitter.when(build.lt(done, covered)):
                emitter.emit(_call(f"{selection}::start", *state, turn, thread))
                with emitter.loop("step", 0, steps, unroll=1) as step:
                    first = build.add(build.mul(step, threads * _IN_FLIGHT), thread)
                    offsets = [build.add(first, n * threads) for n in range(_IN_FLIGHT)]
                    launch.keys(
                        run, offsets, lambda key, at: _call(f"{selection}::offer", *state, turn, key, at, thread)
                    )
                    ends = build.eq(build.add(step, 1), steps)
                    emitter.emit(_call(f"{selection}::settle", *state, _IN_FLIGHT, ends, thread))
            with launch.strided(keep if rounds > 1 else made.places) as slot:
                launch.deliver(run, build.add(done, slot), slot, made.width)
        if rounds > 1 and made.places > rounds * keep:
            with launch.strided(made.places - rounds * keep) as slot:
                launch.deliver(run, build.add(slot, rounds * keep), slot, 0)
        sweeps = f" in {rounds} sweeps" if rounds > 1 else ""
        return launch.nest(f"{self._described(made)}; {threads} threads select them{sweeps}")

    def _merge(self, source: Runs, made: Runs) -> Nest:
        """A block takes a tile of the places of two merged runs."""
        sort, each = self.sort, min(_EACH, ceiling(made.width, _THREADS) | 1)
        size = each * _THREADS
        tiles = ceiling(made.places, size)
        launch = _Launch(made, self.context, sort.rows * made.count * tiles, _THREADS, each)
        emitter, run = launch.emitter, launch.run(build.div(launch.block, tiles))
        first = emitter.let(build.mul(build.mod(launch.block, tiles), size), "first")
        length = emitter.let(clamped(build.sub(made.length(run.row, run.number), first), size), "length")
        with emitter.when(build.lt(0, length)):
            given = *source.pair(run.point, run.row, run.number), first, length, launch.thread
            emitter.emit(_call(f"tc_merge_tile<{sort.words}, {each}, {_THREADS}>", _at(launch.tile), *given))
        with launch.strided(size) as slot:
            launch.deliver(run, build.add(first, slot), slot, made.width)
        return launch.nest(f"merges {source.count} runs in pairs; a block takes {size} places")

    def _described(self, made: Runs) -> str:
        return self.sort.describe() + (f", in {made.count} runs" if made.array else "")


def choose(sort: Sort, context: Context[Gpu]) -> Sorting:
    longest, keep, enough = sort.longest, sort.keep, 4 * context.target.multiprocessors
    few = keep <= _MOST_SELECTED and 8 * keep <= longest
    if longest <= _SHORTEST_SELECTION or (not few and (sort.fills_rows or longest <= _TILE)):
        return Sorting(sort, context, ceiling(longest, ceiling(longest, _TILE)), 0)
    parts = max(1, min(ceiling(enough, sort.rows), longest // max(2048, 8 * keep)))
    joined = _TILE // keep  # somewhat fewer blocks cost less than a third launch
    parts = context.options.split or (joined if joined < parts <= 2 * joined else parts)
    parts = parts if sort.fills_rows else 1
    least = WARP if sort.rows * parts >= 4 * enough else 128
    return Sorting(sort, context, ceiling(longest, parts), min(_THREADS, max(least, power_of_two(keep / 2))))
