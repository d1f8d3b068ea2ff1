"""Sorting and top-k on the CPU: keys are made a block at a time in vectors, and offered to `kernels/cpu/sort.h`."""

from __future__ import annotations

from dataclasses import dataclass

from tc.analysis.costs import expression_work, likely_length
from tc.ir import build, walk
from tc.ir.dtypes import BOOL, I64
from tc.ir.expr import Expr, Load, axis
from tc.ir.kernel import Output
from tc.loops import Address, Array, Element, Invoke, Nest, Primitive, Store
from tc.options import Cpu
from tc.schedule.context import Context
from tc.schedule.cpu import tiles
from tc.schedule.cpu.maps import BoxMap
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import VectorEmitter
from tc.schedule.emitter import Point
from tc.schedule.rounding import ceiling, rounded_up
from tc.schedule.sorts import Runs, Sort, clamped
from tc.schedule.spans import Span, each_block, each_point, live_part

_OFFER, _SETTLE, _MERGE = (Primitive(f"tc_{name}", "cpu/sort.h") for name in ("offer", "settle", "merge"))
_STATE = 3  # words in a `tc_selection`
_VECTOR = 16  # the most elements in one, which the primitives may read or write beyond an end
_BLOCK = 256  # keys of one row that are made at once
_TILE = 4096  # and of all the rows
_FEWEST_CANDIDATES = 24  # that are worth sorting
_RUN = 1 << 16  # words, which are sorted within the second-level cache
_SHORTEST_RUN = 1 << 13
_SELECTED_RUN = 1 << 17  # keys, of which only the first and a few more become candidates
_MERGED = 1 << 15  # entries in a task
_SORT_WORK = 64  # for each entry
_ENOUGH_TASKS = 8
_MOST_PARTS = 64
_LARGEST_VECTOR_BODY = 1500


@dataclass(frozen=True)
class Sorting:
    sort: Sort
    context: Context[Cpu]
    span: int

    def lower(self) -> list[Nest]:
        runs = Runs.of(self.sort, self.span)
        nests = [self._first(runs)]
        while runs.array:
            nests.append(self._merge(runs, runs := Runs.of(self.sort, 2 * runs.span)))
        return nests

    def _first(self, runs: Runs) -> Nest:
        sort, emitter = self.sort, VectorEmitter(self.sort.kernel, self.context)
        length = min(runs.span, likely_length(sort.over))
        work = length * expression_work(sort.key) + min(length, 8 * runs.width) * _SORT_WORK + runs.places
        most = min(runs.span, runs.width + max(runs.width, _FEWEST_CANDIDATES))
        # Rows are taken together to share operands, and to use whole cache lines if the keys run down columns.
        shared = sort.batch and sort.batch[-1] not in walk.variables(sort.over.lo, sort.over.hi)
        together = max(1, min(_TILE // min(runs.span, _BLOCK), _RUN // (most * sort.words))) if shared else 1
        each = max(tiles.task_points(sort.rows, work), min(together, sort.rows * runs.count // _ENOUGH_TASKS))
        tiling = Tiling.of(sort.batch, each)
        task = axis("task", tiling.count * runs.count)
        tile, run = (emitter.let(e, "part") for e in build.unflatten(task, [tiling.count, runs.count]))
        emitter.comment([*sort.statement.absorbed, sort.statement.origin])
        box = tiling.box(emitter, tile)
        box = [live_part(emitter, span, self._needed_rows(), box) for span in box] or [Span.whole(axis("row", 1))]
        with each_point(emitter, box[:-1]) as point, each_block(emitter, box[-1:], together) as (rows,):
            self._select(emitter, runs, run, point, rows, most)
        parts = f", in {runs.count} runs" if runs.array else ""
        return emitter.nest(task, f"sort: {sort.describe()}{parts}; a task takes {tiling}")

    def _needed_rows(self) -> list[Expr]:
        return [c for c in self.sort.kernel.needed if not walk.mentions(c, [self.sort.place])]

    def _select(self, emitter: VectorEmitter, runs: Runs, run: Expr, point: Point, rows: Span, most: int) -> None:
        sort, words = self.sort, self.sort.words
        pitch = (most + 2 * _VECTOR) * words
        states, entries = (
            emitter.shared(n, I64, rows.most * size) for n, size in (("states", _STATE), ("entries", pitch))
        )
        spare = emitter.shared("spare", I64, pitch)
        row = sort.row(emitter, {**point, rows.index: rows.start})
        first = build.mul(run, runs.span)
        part = Span(row.index, build.add(row.start, first), emitter.let(runs.covered(row, run), "covered"))

        def own(n: Expr) -> tuple[Expr, ...]:
            at = (states, build.mul(n, _STATE)), (entries, build.mul(n, pitch)), (spare, build.const(0))
            return *(Address(array, offset, True) for array, offset in at), build.const(runs.width)

        with emitter.loop("word", 0, build.mul(rows.count, _STATE)) as word:
            emitter.emit(Store(states, word, build.const(0)))
        with each_block(emitter, [part], _BLOCK) as (block,):
            keys = self._keys(emitter, point, rows, block)
            with emitter.loop(rows.index.name, 0, rows.count) as n:
                place = emitter.place(keys.tensor)
                made = Address(place.array, place.offset([n, build.const(0)]).expr(), False)
                given = made, build.const(keys.dtype.is_float, BOOL), build.sub(block.start, row.start), block.count
                emitter.emit(Invoke(_OFFER, (*own(n), build.const(most), *given, build.const(words))))
        length = emitter.let(runs.length(row, run), "length")
        with emitter.loop(rows.index.name, 0, rows.count) as n:
            emitter.emit(Invoke(_SETTLE, (*own(n), build.const(words))))
            at, slot = {**point, rows.index: build.add(rows.start, n)}, build.mul(n, pitch // words)
            if runs.array is None:
                self._store(emitter, at, row, entries, slot, Span(sort.place, build.const(0), length), runs.places)
            else:
                to = runs.address(at, run)
                with emitter.loop("word", 0, build.mul(length, words)) as word:
                    value = Element(entries, build.add(build.mul(n, pitch), word))
                    emitter.emit(Store(to.array, build.add(to.offset, word), value))

    def _keys(self, emitter: VectorEmitter, point: Point, rows: Span, block: Span) -> Load:
        """Makes a tile of keys. An operand that the rows share is first made contiguous, if it is not."""
        key, origin = walk.substitute(self.sort.key, point), self.sort.statement.origin
        vectors = self.context.options.vector != 1 and expression_work(key) <= _LARGEST_VECTOR_BODY

        def fill(name: str, value: Expr, spans: list[Span]) -> Load:
            tile = emitter.buffer(name, value.dtype, [s.most for s in spans[:-1]], [rounded_up(block.most, _VECTOR)])
            output = Output.of(tile, [s.position for s in spans], value, origin)
            (BoxMap.of(emitter, spans, [output]) if vectors else BoxMap((output,), tuple(spans))).emit(emitter)
            return output.written

        packed = {
            load: fill(f"{load.tensor.name}_packed", load, [block])
            for load in walk.nodes(key, children=walk.outside_subscripts)
            if isinstance(load, Load) and vectors and rows.most > 1
            if emitter.stride(load, block.index) not in (0, 1) and not walk.mentions(load, [rows.index])
            if walk.is_harmless(load)
        }
        return fill("keys", walk.substitute(key, dict[Expr, Expr](packed.items())), [rows, block])

    def _store(
        self, emitter: VectorEmitter, point: Point, row: Span, entries: Array, slot: Expr, found: Span, places: int
    ) -> None:
        """Stores `places` places from the start of `found`, which has those that the entries from `slot` fill."""
        sort = self.sort
        with emitter.loop(sort.place.name, 0, found.count) as n:
            index = build.add(row.start, sort.position(entries, build.add(slot, n)))
            emitter.store([sort.result(point, build.add(found.start, n), index)])
        end = build.op("min", build.add(found.start, places), sort.place.extent)
        with emitter.loop(sort.place.name, build.add(found.start, found.count), end) as place:
            emitter.store([sort.result(point, place, build.const(-1))])

    def _merge(self, runs: Runs, merged: Runs) -> Nest:
        sort, emitter = self.sort, VectorEmitter(self.sort.kernel, self.context)
        size = tiles.even_share(merged.places, _MERGED)
        counts = [*(a.extent for a in sort.batch), merged.count, ceiling(merged.places, size)]
        task = axis("task", sort.rows * counts[-2] * counts[-1])
        *at, run, tile = (emitter.let(e, "part") for e in build.unflatten(task, counts))
        point: Point = dict(zip(sort.batch, at))
        with emitter.when(walk.substitute(build.both(*self._needed_rows()), point)):
            row, first = sort.row(emitter, point), build.mul(tile, size)
            length = emitter.let(clamped(build.sub(merged.length(row, run), first), size), "length")
            if merged.array:
                to = merged.address(point, run, first, written=True)
            else:
                to = Address(emitter.shared("entries", I64, size * sort.words), build.const(0), True)
            with emitter.when(build.lt(0, length)):
                emitter.emit(Invoke(_MERGE, (to, *runs.pair(point, row, run), first, length, build.const(sort.words))))
            if not merged.array:
                self._store(emitter, point, row, to.array, to.offset, Span(sort.place, first, length), size)
        return emitter.nest(task, f"sort: merges {runs.count} runs in pairs; a task takes {size} places")


def choose(sort: Sort, context: Context[Cpu]) -> Sorting:
    if not sort.fills_rows:
        return Sorting(sort, context, sort.longest)
    if context.options.split:
        return Sorting(sort, context, ceiling(sort.longest, context.options.split))
    if 16 * sort.keep <= sort.longest:  # few keys get past the limit, and fewer the longer the run
        parts = min(_MOST_PARTS // sort.rows, sort.longest // max(_SELECTED_RUN, 16 * sort.keep))
        return Sorting(sort, context, ceiling(sort.longest, max(1, parts) if sort.rows < _ENOUGH_TASKS else 1))
    parts = min(ceiling(_ENOUGH_TASKS, sort.rows), sort.longest // _SHORTEST_RUN)
    return Sorting(sort, context, ceiling(sort.longest, max(parts, ceiling(sort.longest * sort.words, _RUN))))
