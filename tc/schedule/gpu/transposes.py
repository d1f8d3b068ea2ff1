"""Maps that read along one axis of memory and write along another, through a swizzled tile in shared memory.

A thread loads a square of `vector` by `vector` elements along the source's rows, and puts its columns in the tile as
vectors. A vector's place in its row is XORed with the square's number, so neither side has bank conflicts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.expr import Expr, Load, Var, axis, extent
from tc.loops import Array, Barrier, Nest
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.gpu.accesses import coordinates, distance, heavy, in_memory_order, widest_vector
from tc.schedule.gpu.work import Work
from tc.schedule.rounding import ceiling

_SHORTEST_SIDE = 16
_LONG_SIDE = 64
_SECTOR = 32  # bytes; neighbours closer than this are fetched together anyway
_MOST_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Transpose:
    work: Work
    context: Context[Gpu]
    staged: tuple[Load, ...]
    source: tuple[Var, ...]  # the axes along which the staged loads are contiguous, slowest first
    target: tuple[Var, ...]  # and the stores
    batch: tuple[Var, ...]
    vector: int
    squares: int  # along each side of a tile
    threads: int

    def lower(self) -> list[Nest]:
        emitter, side = Emitter(self.context.memory, self.context.options.vector), self.squares * self.vector
        grid = [extent(self.batch), *(ceiling(extent(axes), side) for axes in (self.source, self.target))]
        block, thread = axis("block", math.prod(grid)), axis("thread", self.threads)
        batch, *corner = (emitter.let(at, "tile") for at in build.unflatten(block, grid))
        tiles = [emitter.shared(f"{load.tensor.name}_tile", load.dtype, side * side) for load in self.staged]
        emitter.comment(self.work.origins)
        for loading in (True, False):
            with emitter.loop("n", 0, self.squares**2, self.threads, unroll=0) as first:
                slow, fast = build.unflatten(emitter.let(build.add(first, thread), "square"), [self.squares] * 2)
                square = (fast, slow) if loading else (slow, fast)
                with self._inside(emitter, corner, square) as points:
                    at = [{**coordinates(batch, self.batch), **point} for point in points]
                    (self._load if loading else self._store)(emitter, tiles, self._offsets(emitter, *square), at)
            if loading:
                emitter.emit(Barrier())
        mapping = f"transpose: {side} x {side} tiles in shared memory, vectors of {self.vector}"
        return [Nest("transpose", block, thread, emitter.finish(), mapping)]

    @contextmanager
    def _inside(self, emitter: Emitter, corner: Sequence[Expr], square: Sequence[Expr]) -> Iterator[list[Point]]:
        """Yields the square's points, source axis first, where it lies within the tensor."""
        starts = [build.add(build.mul(tile, self.squares), n) for tile, n in zip(corner, square)]
        ends = [extent(axes) // self.vector for axes in (self.source, self.target)]
        with emitter.when(build.both(*map(build.lt, starts, ends))):
            s, t = (build.mul(emitter.narrowed("at", start, end), self.vector) for start, end in zip(starts, ends))
            lanes = range(self.vector)
            yield [
                {**coordinates(build.add(s, i), self.source), **coordinates(build.add(t, j), self.target)}
                for i in lanes
                for j in lanes
            ]

    def _offsets(self, emitter: Emitter, row: Expr, column: Expr) -> list[Linear]:
        side = self.squares * self.vector
        swizzled = emitter.let(build.op("xor", row, column), "swizzled")
        start = (build.linear(row) * side + build.linear(swizzled)) * self.vector
        return [start + Linear({}, i * side + j) for i in range(self.vector) for j in range(self.vector)]

    def _load(self, emitter: Emitter, tiles: Sequence[Array], offsets: list[Linear], points: list[Point]) -> None:
        for load, tile in zip(self.staged, tiles):
            emitter.write(tile, offsets, emitter.values([walk.substitute(load, point) for point in points]))

    def _store(self, emitter: Emitter, tiles: Sequence[Array], offsets: list[Linear], points: list[Point]) -> None:
        for load, tile in zip(self.staged, tiles):
            for point, value in zip(points, emitter.read(tile, offsets)):
                point[load] = value
        emitter.store([output.at(point) for output in self.work.outputs for point in points])


def _fastest(order: Sequence[Var], taken: Sequence[Var]) -> tuple[Var, ...]:
    """The last few of `order`: enough for a long run, and none of `taken`."""
    count = 0
    while count < len(order) and order[-1 - count] not in taken and extent(order[len(order) - count :]) < _LONG_SIDE:
        count += 1
    return tuple(order[len(order) - count :])


def choose(work: Work, context: Context[Gpu]) -> Transpose | None:
    memory, options = context.memory, context.options
    accesses = heavy(work.accesses(work.outputs))
    if len(work.outer) < 2:
        return None
    first = work.accesses(work.outputs)[:1]
    order = in_memory_order(memory, first, work.outer)
    harmless = Emitter(memory).may_speculate
    across = [
        load
        for load in accesses
        if harmless(load)
        and not walk.loads(*load.subscripts)
        and load.tensor not in (output.tensor for output in work.outputs)
        and load.dtype.bytes * abs(memory.stride(load, order[-1]) or 0) >= _SECTOR
        and min(distance(memory, load, a) for a in order) == 1
    ]
    if not across:
        return None
    reading = in_memory_order(memory, across, work.outer)
    staged = tuple(load for load in across if distance(memory, load, reading[-1]) == 1)
    target = _fastest(order, reading[-1:])
    source = _fastest(reading, target)
    if min(extent(source), extent(target)) < _SHORTEST_SIDE:
        return None
    direct = [access for access in accesses if access not in staged]
    vector = widest_vector(memory, direct, target, widest_vector(memory, staged, source, options.vector))
    vector = math.gcd(vector, 8, extent(source), extent(target))
    squares = {1: 32, 8: 8}.get(vector, 16)
    threads = options.threads or min(256, squares**2)
    if threads > squares**2 or (squares * vector) ** 2 * sum(load.dtype.bytes for load in staged) > _MOST_SHARED_BYTES:
        return None
    batch = tuple(a for a in order if a not in (*source, *target))
    return Transpose(work, context, staged, source, target, batch, vector, squares, threads)
