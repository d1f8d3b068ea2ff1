"""Filters with too few channels for a contraction: a block stages its tile of each operand, halo included.

Padding is staged as zeros, so the window's loop tests nothing, and a thread reads aligned vectors along the rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.expr import Cast, Const, Expr, Load, Select, Var, axis, extent
from tc.ir.factors import factors_of
from tc.ir.program import dense_strides, volume
from tc.loops import Barrier, Nest
from tc.options import Gpu
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.evaluation import Known
from tc.schedule.gpu.accesses import heavy, in_memory_order
from tc.schedule.gpu.tiling import Tiling
from tc.schedule.gpu.warps import WARP
from tc.schedule.gpu.work import Work
from tc.schedule.memory import Placement
from tc.schedule.rounding import ceiling, rounded_up
from tc.schedule.totals import Accumulator

_THREADS = (256, 128, 64)  # fewer if their footprints would not fit
_ROOM = 40 << 10  # bytes of shared memory
_FEWEST_POINTS = 1 << 14
_LEAST_READS = 6  # of each staged element of the image
_SMALL_WINDOW = 9  # positions, whose reads a thread's own tile shares with fewer instructions
_LONGEST_ROW = 16  # of a window, which is unrolled
_LARGEST_TILE = 16  # points in a thread
_LARGEST_TERM = 80  # nodes


@dataclass(frozen=True)
class _Footprint:
    """The box of a tensor that one load covers in a block."""

    load: Load
    fixed: tuple[Expr, ...]  # the first element, over the block's first point
    moving: tuple[Linear, ...]  # from there, over a point's place in the block and the reduction's indices
    shape: tuple[int, ...]

    @classmethod
    def of(cls, load: Load, box: Mapping[Var, int], outer: Sequence[Var]) -> _Footprint | None:
        fixed, moving, shape = [], [], []
        for subscript in load.subscripts:
            form = build.linear(subscript)
            own = {term: f for term, f in form.terms.items() if isinstance(term, Var) and box.get(term, 1) > 1}
            rest = form - Linear({term: f for term, f in own.items() if term not in outer})
            if any(walk.mentions(term, [i for i in box if box[i] > 1]) for term in form.terms if term not in own):
                return None
            least = sum(min(0, f * (box[index] - 1)) for index, f in own.items())
            fixed.append(build.add(rest.expr(), least))
            moving.append(Linear(dict(own.items()), -least))
            shape.append(1 + sum(abs(f) * (box[index] - 1) for index, f in own.items()))
        return cls(load, tuple(fixed), tuple(moving), tuple(shape))

    @property
    def padded(self) -> tuple[int, ...]:
        """With rows of whole vectors."""
        last = max((n for n, length in enumerate(self.shape) if length > 1), default=0)
        unit = 16 // self.load.dtype.bytes
        return tuple(rounded_up(length, unit) if n == last else length for n, length in enumerate(self.shape))


@dataclass(frozen=True)
class HaloTiles:
    work: Work
    context: Context[Gpu]
    tiling: Tiling  # a thread's
    counts: tuple[int, ...]  # of threads' tiles in a block, along each axis
    window: tuple[Var, ...]  # slowest first
    footprints: tuple[_Footprint, ...]

    @property
    def sides(self) -> list[int]:
        return [side * count for side, count in zip(self.tiling.box, self.counts)]

    def lower(self) -> list[Nest]:
        emitter, axes = Emitter(self.context.memory, self.context.options.vector), self.tiling.axes
        grid = [ceiling(a.extent, side) for a, side in zip(axes, self.sides)]
        block, thread = axis("block", math.prod(grid)), axis("thread", rounded_up(math.prod(self.counts), WARP))
        places = zip(axes, build.unflatten(block, grid), self.sides)
        corner: Point = {a: build.mul(emitter.let(at, f"{a.name}_tile"), side) for a, at, side in places}
        staged = {footprint.load: _stage(emitter, footprint, corner, thread) for footprint in self.footprints}
        emitter.emit(Barrier())
        with emitter.when(build.lt(thread, math.prod(self.counts))):
            seat = build.unflatten(emitter.narrowed("seat", thread, math.prod(self.counts)), self.counts)
            first = [build.mul(emitter.let(at, a.name), side) for a, at, side in zip(axes, seat, self.tiling.box)]
            steps = itertools.product(*map(range, self.tiling.box))
            offsets: list[Point] = [dict(zip(axes, map(build.add, first, step))) for step in steps]
            points: list[Point] = [{a: build.add(corner[a], own[a]) for a in axes} for own in offsets]
            self._store(emitter, points, self._reduce(emitter, staged, offsets, points))
        tile = " x ".join(f"{side} {a.name}" for a, side in zip(axes, self.sides) if side > 1)
        mapping = f"filter: tiles of {tile} in shared memory with their halos; each thread takes {self.tiling}"
        return [Nest("reduce", block, thread, emitter.finish(), mapping, resident_blocks=2)]

    def _reduce(
        self, emitter: Emitter, staged: Mapping[Load, Expr], offsets: Sequence[Point], points: Sequence[Point]
    ) -> list[Accumulator]:
        (monoid,) = self.work.monoids
        emitter.comment(monoid.origins)
        terms = walk.rewrite_all(monoid.terms, _without_padding)
        totals, row = [Accumulator(emitter, monoid) for _ in points], self.window[-1]
        with ExitStack() as loops:
            at: Point = {i: loops.enter_context(emitter.loop(i.name, 0, i.extent, unroll=1)) for i in self.window[:-1]}

            def term(offset: Point, point: Point, n: int) -> tuple[Expr, ...]:
                here = at | {row: build.const(n)}
                reads: Point = {load: walk.substitute(own, here | offset) for load, own in staged.items()}
                return tuple(walk.rewrite_all(terms, given=here | point | reads))

            batches = [[term(offset, point, n) for n in range(row.extent)] for offset, point in zip(offsets, points)]
            known, loads = Known(), walk.loads(*(e for batch in batches for own in batch for e in own))
            widened = [
                e for b in batches for own in b for e in walk.nodes(*own) if isinstance(e, Cast) and e.value in loads
            ]
            emitter.values([*loads, *widened], known, keep=[*loads, *widened])
            for total, batch in zip(totals, batches):
                total.set(monoid.absorb(total.cells, batch), dict(known))
        return totals

    def _store(self, emitter: Emitter, points: Sequence[Point], totals: Sequence[Accumulator]) -> None:
        (monoid,) = self.work.monoids
        emitter.comment(self.work.origins)
        stores = []
        for point, total in zip(points, totals):
            inside = build.both(*(build.lt(point[a], a.extent) for a in self.tiling.axes))
            finished = dict(zip(monoid.targets, monoid.finish(total.cells)))
            for output in (output.reading(finished).at(point) for output in self.work.outputs):
                stores.append(replace(output, predicate=build.both(inside, output.predicate)))
        emitter.store(stores)


def _stage(emitter: Emitter, footprint: _Footprint, corner: Point, thread: Var) -> Expr:
    """Copies it to shared memory, and returns a load from there."""
    tensor, count = footprint.load.tensor, math.prod(footprint.shape)
    own = replace(tensor, shape=footprint.padded)
    place = Placement(emitter.shared(f"{tensor.name}_tile", own.dtype, own.size), dense_strides(own.shape))
    emitter.local[own] = place
    first = [emitter.let(walk.substitute(at, corner), "first") for at in footprint.fixed]
    with emitter.loop("element", thread, count, thread.extent, unroll=4) as position:
        at = [emitter.let(coordinate, "at") for coordinate in build.unflatten(position, footprint.shape)]
        load = Load(tensor, tuple(map(build.add, first, at)))
        value = build.select(build.both(*bounds.load_limits(load)), build.load(tensor, load.subscripts), 0)
        emitter.assign(element(place.array, place.offset(at).expr()), emitter.value(value))
    return Load(own, tuple(form.expr() for form in footprint.moving))


def _without_padding(node: Expr) -> Expr | None:
    """A guard that only keeps a factor's subscripts in bounds has nothing to do once zeros are staged."""
    guards, value = bounds.guarded(node, build.const(0, node.dtype)) if isinstance(node, Select) else ([], node)
    factors = [(name, e.value if isinstance(e, Cast) else e) for name, e in factors_of(value)]
    if not guards or not all(isinstance(e, Const) or (isinstance(e, Load) and name == "mul") for name, e in factors):
        return None  # a function of the padding might be NaN
    limits = tuple(limit for _, e in factors if isinstance(e, Load) for limit in bounds.load_limits(e))
    kept = [guard for guard in guards if not bounds.implies(limits, guard)]
    return build.select(build.both(*kept), value, 0) if len(kept) < len(guards) else None


def choose(work: Work, context: Context[Gpu]) -> HaloTiles | None:
    """For one short reduction of a product, whose largest operand slides along its rows in memory."""
    memory, options, monoid = context.memory, context.options, work.monoids[0]
    if len(work.monoids) > 1 or monoid.block or work.points < _FEWEST_POINTS or options.threads or options.vector:
        return None
    if work.needed or any(o.ranges for o in work.outputs) or not all(r.constant for r in monoid.ranges):
        return None
    loads = walk.loads(*monoid.terms)
    if len(loads) < 2 or walk.has_checks(*monoid.terms) or any(walk.loads(*load.subscripts) for load in loads):
        return None
    if any(memory.is_partial(load.tensor) or memory.is_updated(load.tensor) for load in loads):
        return None
    image = heavy(loads)[0]
    window = in_memory_order(memory, [image], [r.index for r in monoid.ranges])
    axes = in_memory_order(memory, [work.outputs[0].written], work.outer)
    if not axes or not window:
        return None
    slides = memory.stride(image, axes[-1]) in (1, 2) and memory.stride(image, window[-1]) in (1, -1)
    if not slides or window[-1].extent > _LONGEST_ROW or walk.count(*monoid.terms) > _LARGEST_TERM:
        return None
    sliding = [i for i in window if any(walk.mentions(s, [i]) and walk.mentions(s, axes) for s in image.subscripts)]
    if extent(sliding) <= _SMALL_WINDOW:
        return None
    run = min(16 // image.dtype.bytes, 8)
    tiling = Tiling(axes, (*(1 for _ in axes[1:]), run))
    tiling = tiling.grown(memory, loads, {window[-1]: window[-1].extent}, _LARGEST_TILE, fixed=axes[-1:])
    for threads in _THREADS:
        counts = _counts(tiling, threads)
        box = {a: side * n for a, side, n in zip(axes, tiling.box, counts)} | {i: i.extent for i in window}
        found = [footprint for load in loads if (footprint := _Footprint.of(load, box, axes))]
        if len(found) == len(loads) and sum(math.prod(f.padded) * f.load.dtype.bytes for f in found) <= _ROOM:
            break
    else:
        return None
    reads = math.prod(counts) * tiling.size * volume(monoid.ranges)
    if reads < _LEAST_READS * sum(math.prod(footprint.shape) for footprint in found):
        return None
    return HaloTiles(work, context, tiling, counts, window, tuple(found))


def _counts(tiling: Tiling, threads: int) -> tuple[int, ...]:
    """Fills a block from the innermost axis, with even cuts, and no more than a warp along that one."""
    counts: list[int] = []
    for a, side in zip(tiling.axes[::-1], tiling.box[::-1]):
        tiles, room = ceiling(a.extent, side), threads // math.prod(counts) if counts else WARP
        counts.append(ceiling(tiles, ceiling(tiles, room)))
    return tuple(counts[::-1])
