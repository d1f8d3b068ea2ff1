"""Runs each footprint of a stencil pipeline in one task: its interior in vectors, and its edges a point at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tc.analysis.overlap import Tiles
from tc.analysis.stencils import Stage
from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, Select, Var
from tc.ir.kernel import Kernel, Output
from tc.loops import Address, Array, Let, Nest
from tc.options import Cpu
from tc.schedule.context import Context
from tc.schedule.cpu.maps import BoxMap, roots_of
from tc.schedule.cpu.vectors import SMALLEST_STREAMED, VectorEmitter
from tc.schedule.emitter import Point
from tc.schedule.spans import Span, each_point
from tc.schedule.stencils import Footprint, Tile

Ends = tuple[Expr, Expr]

_PAGE = 4096
_LONG_ROW = 512


@dataclass(frozen=True)
class TaskTiles:
    tiles: Tiles
    kernel: Kernel
    context: Context[Cpu]

    def lower(self) -> list[Nest]:
        emitter = VectorEmitter(self.kernel, self.context)
        tile, stages = Tile(emitter, self.tiles), list(self.tiles.pipeline.stages)
        with tile.slices() as front:
            while stages:
                jammed = _jammed(self.tiles, *stages[:2]) if len(stages) > 1 else ()
                run, stages = stages[: len(jammed) or 1], stages[len(jammed) or 1 :]
                emitter.comment(origin for stage in run for origin in stage.origins)
                boxes = [_Box.of(emitter, tile.footprint(stage, front), run, self.tiles.sliding) for stage in run]
                together = emitter.let(build.both(*(box.runs for box in boxes)), "together") if jammed else build.FALSE
                if jammed:
                    boxes[-1].interior(together, list(map(tile.placed, jammed)))
                for box in boxes:
                    box.interior(build.both(box.runs, build.op("not", together)), [box.footprint.inner_output])
                    box.edges()
        return [emitter.nest(tile.axis, f"stencils: {self.tiles} in cache")]


def _jammed(tiles: Tiles, producer: Stage, reader: Stage) -> Sequence[Output]:
    """Both interiors as one loop over the reader's, if it reads only across slices, as in a separable filter.

    Memory is then read and written at the same time, rather than in turns.
    """
    if tiles.sliding is None or [s.dimension for s in producer.sides] != [s.dimension for s in reader.sides]:
        return ()
    loads = [e for e in walk.loads(*reader.inner_output.expressions) if e.tensor is producer.output.tensor]
    newest: Point = {}
    for n, (theirs, own) in enumerate(zip(producer.sides, reader.sides)):
        index = build.subscript(reader.inner_indices[n])
        distances = {build.known(build.sub(load.subscripts[n], index)) for load in loads}
        alike = (theirs.halo, theirs.index.bounds) == (own.halo, own.index.bounds) and distances == {0}
        if not (alike or (own.dimension == tiles.sliding and None not in distances)):
            return ()
        newest[producer.inner_indices[n]] = build.add(index, theirs.halo[1] - own.halo[1])
    first = producer.inner_output.at(newest)
    return first, reader.inner_output.at({first.written: first.value})


def _clamped(value: Expr | int, lo: Expr | int, hi: Expr | int) -> Expr:
    return build.op("min", build.op("max", value, lo), hi)


@dataclass(frozen=True)
class _Box:
    """The part of a footprint that lies in its stage. Its `inner` part goes in vectors, if that `runs` at all."""

    emitter: VectorEmitter
    footprint: Footprint
    whole: Sequence[Ends]
    inner: Sequence[Ends]
    fewest: Sequence[int]  # points along each axis of an inner part that runs
    runs: Expr

    @classmethod
    def of(cls, emitter: VectorEmitter, footprint: Footprint, run: Sequence[Stage], sliding: int | None) -> _Box:
        """The stages of a `run` have one interior in each slice."""
        whole, inner = [], []
        for n, (side, corner, size) in enumerate(zip(footprint.stage.sides, footprint.corner, footprint.shape)):
            name, least, most = side.index.name, side.index.bounds[0], side.index.extent
            end = build.select(
                footprint.needed if side.dimension == sliding else build.TRUE, build.add(corner, size), corner
            )
            lo, hi = (emitter.let(_clamped(e, least, most), name) for e in (corner, end))
            starts, stops = zip(*([side.interior] if side.dimension == sliding else (s.sides[n].interior for s in run)))
            first = emitter.let(_clamped(max(starts), lo, hi), name) if max(starts) > least else lo
            whole.append((lo, hi))
            inner.append((first, emitter.let(_clamped(min(stops), first, hi), name) if min(stops) < most else hi))
        # A row that is known to fill a register ends with an overlapping vector, rather than a masked one.
        counts = [build.sub(hi, lo) for lo, hi in inner]
        varying = [n for n, count in enumerate(counts) if build.known(count) is None]
        long = [n for n in varying[-1:] if footprint.shape[n] >= 4 * emitter.lanes]
        fewest = [emitter.lanes if n in long else 1 for n in range(len(counts))]
        runs = emitter.let(emitter.value(build.both(*map(build.le, fewest, counts))), "has_interior")
        return cls(emitter, footprint, whole, inner, fewest, runs)

    def interior(self, condition: Expr, outputs: Sequence[Output]) -> None:
        emitter, indices = self.emitter, self.footprint.stage.inner_indices
        with emitter.when(condition):
            spans = []
            for index, (lo, hi), fewest, most in zip(indices, self.inner, self.fewest, self.footprint.shape):
                count = build.const(1) if most == 1 else build.sub(hi, lo)
                if build.known(count) is None:
                    emitter.emit(Let(named := Var("count", I64, (fewest, most + 1)), count))
                    count = named
                spans.append(Span(index, lo, count))
            # A choice that is the same all over the box, as for a step past the end of a loop, is made outside it.
            choices = [o.value.condition for o in outputs[-1:] if isinstance(o.value, Select)]
            choice = next((c for c in choices if not walk.mentions(c, indices) and not walk.loads(c)), build.TRUE)
            emitter.ahead = _ahead(emitter, spans, outputs)
            for test, value in ((choice, build.TRUE), (build.op("not", choice), build.FALSE)):
                if test is not build.FALSE:
                    with emitter.when(test):
                        BoxMap.of(emitter, spans, [o.at({choice: value}) for o in outputs]).emit(emitter)
            emitter.ahead = []

    def edges(self) -> None:
        inner = list(self.inner)
        if edged := [n for n, ends in enumerate(self.whole) if inner[n] != ends or self.fewest[n] > 1]:
            first, last = inner[edged[0]]
            inner[edged[0]] = first, self.emitter.let(build.select(self.runs, last, first), "last")
            _slabs(self.emitter, self.footprint, self.whole, inner, edged)


def _ahead(emitter: VectorEmitter, spans: Sequence[Span], outputs: Sequence[Output]) -> list[Address]:
    """For one long row, a page past the foremost access to each large tensor: the hardware stops at a page's end."""
    *slow, along = spans
    if any(span.most > 1 for span in slow) or along.most < _LONG_ROW:
        return []
    starts: Point = {span.index: span.start for span in spans}
    foremost: dict[Array, Linear] = {}
    for access in walk.loads(*roots_of(outputs)):
        place = emitter.place(access.tensor)
        streams = place.array.space == "global" and access.tensor.nbytes >= SMALLEST_STREAMED
        if streams and emitter.stride(access, along.index) == 1 and not walk.loads(*access.subscripts):
            offset = place.offset(walk.rewrite_all(access.subscripts, given=starts))
            foremost[place.array] = max(foremost.get(place.array, offset), offset, key=lambda form: form.constant)
    return [Address(a, build.add(offset.expr(), _PAGE // a.dtype.bytes), False) for a, offset in foremost.items()]


def _slabs(
    emitter: VectorEmitter, footprint: Footprint, whole: Sequence[Ends], inner: Sequence[Ends], edged: Sequence[int]
) -> None:
    """What lies round the interior is two slabs for each axis, which share one copy of the code."""
    with emitter.loop("slab", 0, 2 * len(edged), unroll=1) as slab:
        spans, filled = [], []
        for n, side in enumerate(footprint.stage.sides):
            lo, hi = whole[n]
            if n in edged:
                before, after = (build.lt(slab, 2 * edged.index(n) + k) for k in (1, 2))
                earlier = build.lt(slab, 2 * edged.index(n))
                lo = build.select(before, lo, build.select(after, inner[n][1], inner[n][0]))
                hi = build.select(earlier, hi, build.select(before, inner[n][0], build.select(after, hi, inner[n][1])))
            lo = emitter.let(lo, side.index.name)
            spans.append(Span(side.index, lo, emitter.let(build.sub(hi, lo), "count")))
            filled.append(build.lt(0, spans[-1].count))
        with emitter.when(build.both(*filled)), each_point(emitter, spans) as point:
            emitter.store([footprint.output.at(point)])
