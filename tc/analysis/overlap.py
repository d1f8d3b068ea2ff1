"""Sizes the overlapped tiles of a stencil pipeline, weighing what is computed again against what is not moved.

Costs only rank choices. Their unit is one operation on one element.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tc.analysis import stencils
from tc.analysis.costs import expression_work
from tc.analysis.stencils import Pipeline, Side, Stage
from tc.ir import walk
from tc.ir.expr import Expr, Tensor, extent
from tc.ir.program import Statement, domain, volume
from tc.options import Cpu, Gpu

_FEWEST_POINTS = 4096  # below this, tiles only make more code
_SHORTEST_SLICE = 256
_POINT = 3  # the cost of a point's addresses and its store


@dataclass(frozen=True)
class _Machine:
    room: int  # bytes for one tile
    byte: float  # the cost of moving one to or from memory
    row: int  # elements that a row is in effect longer by, for its ends
    burst: int  # the same, for a row that comes from memory or goes there
    launch: float
    tiles: int  # that keep it busy

    @classmethod
    def of(cls, target: Gpu | Cpu, data: int) -> _Machine:
        """For a kernel that touches so many bytes, which may stay in a cache between launches."""
        if isinstance(target, Gpu):
            return cls(44 << 10, 9 if data > 16 << 20 else 4, 12, 12, 6e7, 2 * target.multiprocessors)
        byte = 4 if data > 24 << 20 else 2 if data > 1 << 19 else 0.5
        return cls(256 << 10, byte, 96, 384, 5e4, min(32, data >> 18))

    def cost(self, work: float, moved: float, overlapping: bool) -> float:
        """Of a launch. It computes while it waits for memory only if it turns from one to the other often."""
        less, more = sorted((work, moved * self.byte))
        return more + less * (0.5 if overlapping else 1)


@dataclass(frozen=True)
class Tiles:
    pipeline: Pipeline
    sizes: tuple[int, ...]  # along each dimension
    slots: tuple[int | None, ...]  # for each stage that is kept, its buffer, which a later one takes over
    sliding: int | None = None  # a dimension that all the stages sweep together, each keeping only a window of it
    cost: float = math.inf

    @property
    def counts(self) -> list[int]:
        return [-(-length // size) for length, size in zip(self.pipeline.extents, self.sizes)]

    def is_cut(self, side: Side) -> bool:
        return self.sizes[side.dimension] < self.pipeline.extents[side.dimension]

    def shape(self, stage: Stage) -> list[int]:
        """Of the stage's footprint."""
        return [
            self.sizes[s.dimension] + s.halo[1] - s.halo[0] if self.is_cut(s) else s.index.extent - s.index.bounds[0]
            for s in stage.sides
        ]

    def kept_shape(self, stage: Stage) -> list[int]:
        return [s.window if s.dimension == self.sliding else n for s, n in zip(stage.sides, self.shape(stage))]

    @property
    def buffers(self) -> dict[int, Tensor]:
        """Each slot's type and size."""
        found: dict[int, Tensor] = {}
        for stage, slot in zip(self.pipeline.stages, self.slots):
            if slot is not None:
                first = found.get(slot, replace(stage.output.tensor, shape=(0,)))
                found[slot] = replace(first, shape=(max(first.size, math.prod(self.kept_shape(stage))),))
        return found

    def __str__(self) -> str:
        last, stages = self.pipeline.stages[-1], self.pipeline.stages
        tile = " x ".join(f"{size} {side.index.name}" for side, size in zip(last.sides, self.shape(last)))
        kept = {s.output.tensor.name: " x ".join(map(str, self.kept_shape(s))) for s in reversed(stages) if s.kept}
        footprints = ", ".join(f"{shape} of {name}" for name, shape in reversed(kept.items())) or "nothing"
        sliding = "".join(f", sliding along {s.index.name}" for s in last.sides if s.dimension == self.sliding)
        return f"{len(stages)} stages on overlapped tiles of {tile}{sliding}, which keep {footprints}"


def _slots(stages: Sequence[Stage]) -> tuple[int | None, ...]:
    last_read = {t: n for n, stage in enumerate(stages) for t in walk.tensors(*stage.output.expressions)}
    holding: dict[int, Tensor] = {}
    slots: list[int | None] = []
    for n, stage in enumerate(stages):
        tensor = stage.output.tensor
        free = (slot for slot, old in holding.items() if last_read.get(old, 0) < n and old.dtype is tensor.dtype)
        slots.append(slot := next(free, len(holding)) if stage.kept else None)
        if slot is not None:
            holding[slot] = tensor
    return tuple(slots)


def _work(value: Expr) -> int:
    return (expression_work(value) + _POINT) * max(1, value.dtype.bytes // 4)


def apart(members: Sequence[Statement], target: Gpu | Cpu) -> float:
    """The cost of a kernel for each statement."""
    cost = 0.0
    for s in members:
        points = volume(domain(s))
        moved = sum(min(t.size, points) * t.dtype.bytes for t in (s.target, *walk.tensors(s.value)))
        machine = _Machine.of(target, moved)
        guarded = isinstance(target, Cpu) and stencils.edges(s.value)  # its vectors are then masked, or gathered
        cost += machine.cost(points * _work(s.value) * (2 if guarded else 1), moved, overlapping=True) + machine.launch
    return cost


def _sliding(pipeline: Pipeline, target: Gpu | Cpu) -> int | None:
    """The slowest dimension with a halo, if a slice of it is a long row for a core, or a plane for a block."""
    stages = pipeline.stages
    overlapping = {s.dimension for stage in stages for s in stage.sides if s.window > 1}
    sides = stages[-1].sides
    found = [n for n, s in enumerate(sides) if s.dimension in overlapping]
    if not found or len(found) < (3 if isinstance(target, Gpu) else 1):
        return None
    dimension = sides[found[0]].dimension
    everywhere = all(any(s.dimension == dimension for s in stage.sides[:-1]) for stage in stages)
    return dimension if everywhere and extent(s.index for s in sides[found[0] + 1 :]) >= _SHORTEST_SLICE else None


def choose(pipeline: Pipeline, target: Gpu | Cpu) -> Tiles | None:
    """Doubles one side at a time, perhaps halving another, for as long as that gains and the tile fits."""
    stages = pipeline.stages
    made = {stage.output.tensor for stage in stages}
    moved = {t: stage for stage in reversed(stages) for t in walk.tensors(stage.output.value) if t not in made}
    moved |= {stage.output.tensor: stage for stage in stages if not stage.kept}
    machine = _Machine.of(target, sum(t.nbytes for t in moved))
    work = [_work(stage.inner_output.value) for stage in stages]
    if math.prod(pipeline.extents) < _FEWEST_POINTS:
        return None

    def costed(tiles: Tiles) -> Tiles:
        count = math.prod(tiles.counts)

        def points(stage: Stage, ends: int, more: int = 0) -> float:
            shape, row = tiles.shape(stage), 1
            while shape:  # a row runs on through the axes that are whole
                row *= shape.pop()
                if tiles.is_cut(stage.sides[len(shape)]) or (row >= ends and ends == machine.row):
                    break
            return count * math.prod(n + more * (n > 1) for n in shape) * (row + ends)

        computed = sum(points(stage, machine.row) * each for stage, each in zip(stages, work))
        share = {t: min(1, t.size / extent(side.index for side in stage.sides)) for t, stage in moved.items()}
        traffic = sum(
            points(stage, machine.burst, t not in made) * share[t] * t.dtype.bytes for t, stage in moved.items()
        )
        idle = max(1, machine.tiles / count)
        overlapping = isinstance(target, Gpu) or tiles.sliding is not None
        return replace(tiles, cost=machine.cost(computed, traffic, overlapping) * idle + machine.launch)

    def fits(tiles: Tiles) -> bool:
        return sum(buffer.nbytes for buffer in tiles.buffers.values()) <= machine.room

    def resized(tiles: Tiles, grown: int, shrunk: int | None = None) -> Tiles:
        sizes = list(tiles.sizes)
        sizes[grown] = min(pipeline.extents[grown], 2 * sizes[grown])
        if shrunk is not None:
            sizes[shrunk] = max(1, 1 << (sizes[shrunk] - 1).bit_length() >> 1)
        return replace(tiles, sizes=tuple(sizes))

    def cheapest(candidates: Iterable[Tiles]) -> Tiles | None:
        return min(map(costed, filter(fits, candidates)), key=lambda tiles: tiles.cost, default=None)

    free = [d for d, length in enumerate(pipeline.extents) if d not in pipeline.whole and length > 1]
    sizes = tuple(length if d in pipeline.whole else 1 for d, length in enumerate(pipeline.extents))
    starts = [Tiles(pipeline, sizes, _slots(stages))]
    if (sliding := _sliding(pipeline, target)) is not None:
        starts.append(Tiles(pipeline, sizes, tuple(n if s.kept else None for n, s in enumerate(stages)), sliding))
    found = []
    for start in starts:
        tiles = cheapest([start])
        while tiles:
            moves = (resized(tiles, a, b) for a in free for b in (None, *free) if a != b and tiles.counts[a] > 1)
            found.append(tiles)
            better = cheapest(moves)
            tiles = better if better and better.cost < tiles.cost else None
    best = min(found, key=lambda tiles: tiles.cost, default=None)
    if best and isinstance(target, Cpu):  # no sliver is left at the end; a block wants whole warps instead
        return replace(best, sizes=tuple(-(-length // count) for length, count in zip(pipeline.extents, best.counts)))
    return best
