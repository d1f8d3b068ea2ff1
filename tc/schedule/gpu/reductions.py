"""Chooses how threads share a kernel's reductions, from the direction in which their operands lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tc.analysis import bounds, costs
from tc.analysis.monoids import monoid_of
from tc.ir import walk
from tc.ir.expr import Load, Var
from tc.ir.kernel import Split
from tc.ir.program import bounds_of, volume
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.gpu.accesses import distance, heavy, in_memory_order, widest_vector
from tc.schedule.gpu.pointwise import RESIDENT_THREADS
from tc.schedule.gpu.teams import Teams
from tc.schedule.gpu.tiling import Tiling
from tc.schedule.gpu.warps import WARP
from tc.schedule.gpu.work import Work
from tc.schedule.rounding import ceiling, power_of_two

_KEPT_WORDS = 64  # registers that a thread can give to its share of a row
_USUAL_WORDS = 32
_USUAL_THREADS = 256
_IN_FLIGHT = 4  # vectors that a thread loads before it uses any
_LARGEST_WINDOW = 25  # positions of a small reduction, such as a filter's, that are unrolled together
_LARGEST_TILE = 32  # points that one team reduces together
_LARGEST_UNROLLED = 4000  # nodes in a thread's code for one pass
_LONGEST_BOX = 1 << 20  # no block's registers hold more, and the box of an `int64` range is too long to be an axis
_NEAR = 4  # threads whose elements are no further apart than this still share their sectors
_SHORTEST_VECTORS = 128  # terms of a range that is not constant; with fewer, its ragged ends are most of it


def supports(work: Work) -> bool:
    """No range depends on another, and what is stored has constant ranges."""
    indices = {r.index for monoid in work.monoids for r in monoid.ranges}
    ends = [end for monoid in work.monoids for r in monoid.ranges for end in (r.lo, r.hi)]
    return indices.isdisjoint(walk.variables(*ends)) and all(r.constant for o in work.outputs for r in o.ranges)


def choose(work: Work, context: Context[Gpu]) -> Teams:
    shape = _Shape(work, context)
    if shape.revisits and (boxed := _boxed(work, context)):
        whole = shape if boxed is work else _Shape(boxed, context, shape.usual_length)
        if whole.can_keep(teams := whole.teams()):
            return replace(teams, unroll=None)
    return replace(shape.teams(), work=work.online())


def _boxed(work: Work, context: Context[Gpu]) -> Work | None:
    """With guards for ranges: a row that is kept in registers is read whole, and just once."""
    reductions = [r for monoid in work.monoids for r in monoid.reductions]
    ranges = [r for reduction in reductions for r in reduction.ranges if not r.constant]
    if not ranges:
        return work
    partial = any(context.memory.is_partial(load.tensor) for load in work.streamed)
    ragged = any(map(walk.variables, walk.loads(*(r.lo for r in ranges)))) or walk.has_checks(*bounds_of(ranges))
    if (
        partial
        or ragged
        or max(map(bounds.box_length, ranges)) > _LONGEST_BOX
        or any(r.gives_position for r in reductions)
    ):
        return None
    return replace(work, monoids=tuple(monoid_of(bounds.as_box(r)) for r in reductions))


def split(work: Work, context: Context[Gpu]) -> Split | None:
    """Spreads each reduction over several blocks, if there are too few to fill the device."""
    shape, teams = _Shape(work, context), choose(work, context)
    multiprocessors, blocks = context.target.multiprocessors, ceiling(teams.tiling.count, teams.tiles_per_block)
    rounds = shape.length // (teams.team * teams.run * (teams.unroll or 1))
    if context.options.split:
        parts = min(context.options.split, rounds)
    elif blocks >= 2 * multiprocessors or rounds < 8 or (shape.is_wide and blocks >= costs.ENOUGH_ROWS):
        return None
    else:
        narrower = max(1, teams.team // _USUAL_THREADS)  # a part does not need so large a team
        parts = narrower * min(shape.device_threads // (blocks * teams.threads), rounds // 2)
    if parts < 2 or teams.unroll is None:
        return None
    order = tuple([r.index for r in shape.main.ranges].index(index) for index in shape.indices)
    return Split(parts, order, teams.run * WARP if teams.along_rows else 1, fewest=ceiling(parts * 24, 25))


class _Shape:
    def __init__(self, work: Work, context: Context[Gpu], usual_length: int | None = None) -> None:
        self.work, self.context, self.memory, self.options = work, context, context.memory, context.options
        self.main = max(work.monoids, key=lambda m: volume(m.ranges))
        varying = [r for monoid in work.monoids for r in monoid.ranges if not r.constant]
        self.constant = not varying
        self.bounding = walk.variables(*bounds_of(varying))  # a tile's points share their ranges
        row = self.main.ranges
        self.streamed = [load for load in work.streamed if walk.mentions(load, [r.index for r in row])]
        self.is_wide = any(output.ranges for output in work.outputs)
        widest = max(work.outputs, key=lambda output: volume(output.ranges), default=None)
        if (
            widest and widest.ranges and volume(widest.ranges) > 2 * volume(row)
        ):  # as when the parts of a split row are merged
            row = widest.ranges
            self.streamed = [a for a in work.accesses([widest]) if walk.mentions(a, [r.index for r in row])]
        self.operands = heavy(self.streamed)
        self.length = max(1, costs.likely_volume(row))
        # Over a class of sizes, a team as large as the longest row would mostly idle.
        is_class = bool(varying) and all(v.within and v not in work.outer for v in self.bounding)
        self.usual_length = usual_length or (self.length if is_class and self.bounding else None)
        self.indices = in_memory_order(self.memory, self.operands, [r.index for r in row])
        self.axes = in_memory_order(self.memory, [*self.operands, *work.accesses(work.outputs)[:1]], work.outer)
        self.revisits = len(work.passes) > 1 or self.is_wide
        self.device_threads = RESIDENT_THREADS * context.target.multiprocessors
        roots = [*(t for m in work.monoids for t in m.terms), *(o.value for o in work.outputs if o.ranges)]
        self.affordable = max(1, _LARGEST_UNROLLED // walk.count(*roots))
        # Registers for one position of the row: what is loaded there may all be needed again.
        self.words = max(1, sum(max(1, load.dtype.bytes // 4) for load in self.operands))
        # A row that is written out again would have to be read twice, which is worth a few more registers.
        self.most_words = _KEPT_WORDS + 16 * self.is_wide

    def teams(self) -> Teams:
        return self.rows() if self.lies_along_rows() else self.columns()

    def lies_along_rows(self) -> bool:
        if not self.axes or not self.operands:
            return self.work.points < self.device_threads
        if 8 * self.work.points >= self.device_threads and not any(walk.mentions(x, self.axes) for x in self.streamed):
            return False  # as for pairs of points: one load then serves a whole warp
        nearest = [distance(self.memory, self.operands[0], indices[-1]) for indices in (self.indices, self.axes)]
        return nearest[1] > max(nearest[0], _NEAR)

    def can_keep(self, teams: Teams) -> bool:
        share = ceiling(self.length, teams.team) * teams.tiling.size
        limit = self.most_words if teams.threads <= 512 else _KEPT_WORDS // 3
        return self.constant and share * self.words <= limit and share <= max(teams.run, self.affordable)

    def _unroll(self, elements: int) -> int:
        wanted = min(16 * _IN_FLIGHT // (elements * self.words * 4), self.affordable // elements, 8)
        return self.options.unroll or max(wanted, 2 if elements * self.words <= 16 <= self.affordable else 1)

    def rows(self) -> Teams:
        run, peeled = self._row_run()
        runs, tiling = ceiling(self.usual_length or self.length, run), Tiling.of(self.axes)
        if not self.revisits and not peeled and self.work.points * WARP >= self.device_threads:
            most = min(_LARGEST_TILE, max(8, self.work.points * 128 // self.device_threads), self.affordable // run)
            tiling = tiling.grown(self.memory, self.streamed, {}, most, fixed=self.bounding)
        share = _USUAL_WORDS * max(1, tiling.size // 8)  # many totals take long to combine
        team = max(power_of_two(self.length * self.words / share), min(16 if peeled else 8, power_of_two(runs / 2)))
        team = min(team, 512 if self.revisits and self.length * self.words <= 512 * self.most_words else 256)
        # Half a warp has all of a short row in flight at once, and needs no barrier to combine it.
        largest = WARP // 2 if runs <= _IN_FLIGHT * WARP // 2 else 256 if runs < 4096 else 1024
        while tiling.count * team < self.device_threads and 2 * team <= runs and team < largest:
            team *= 2
        threads = self.options.threads or max(team, 128)
        unroll = self._unroll(run * tiling.size)
        teams = Teams(self.work, self.context, tiling, True, threads, min(team, threads), run, unroll, peeled=peeled)
        line = self.indices[-1].bounds[1] + 1
        in_step = (
            self.constant and len(self.indices) > 1 and not peeled and teams.team >= WARP and line % (WARP * run) == 0
        )
        return replace(teams, together=line // (WARP * run)) if in_step else teams

    def _row_run(self) -> tuple[int, Load | None]:
        """The vector width along a row, and the access to peel if its rows do not start aligned."""
        sweeps = all(r.constant or (r.index is self.indices[0] and r.index.bounds[0] >= 0) for r in self.main.ranges)
        if not self.operands or not (self.constant or (sweeps and self.length >= _SHORTEST_VECTORS)):
            return 1, None
        most = min(self.options.vector or 16, self.affordable)
        run = widest_vector(self.memory, self.operands, self.indices, most)
        first = self.operands[0]
        full = min(16 // max(load.dtype.bytes for load in self.operands), 1 << int(math.log2(most)))
        plain = all(self.memory.stride(first, a) is not None for a in self.axes) and not walk.loads(*first.subscripts)
        if run < full and self.length >= 32 * full and plain and self._is_contiguous(first, self.indices):
            return full, first
        return run, None

    def _is_contiguous(self, access: Load, indices: Sequence[Var]) -> bool:
        steps = [math.prod(i.extent for i in indices[n + 1 :]) for n in range(len(indices))]
        return [self.memory.stride(access, index) for index in indices] == steps

    def columns(self) -> Teams:
        work, tiling, window = self.work, Tiling.of(self.axes), self._window()
        if self.axes and self.axes[-1] not in self.bounding:
            most = min(self.options.vector or 16, self.affordable, 4 if self.revisits else 16)
            vector = widest_vector(self.memory, self.operands, self.axes[-1:], most) if self.operands else 1
            tiling = Tiling.of(self.axes, math.gcd(vector, self.axes[-1].extent))
            # The lanes of a vector share their subscripts and guards, which are most of the code.
            affordable = self.affordable * max(1, tiling.size // 2) // math.prod(window.values())
            spare = min(_LARGEST_TILE, 2 * work.points // self.device_threads, affordable)
            tiling = tiling.grown(
                self.memory, self.streamed, window, 0 if self.revisits else spare, fixed=[*self.bounding, self.axes[-1]]
            )
        run, threads, team = math.prod(window.values()), self.options.threads or 256, 1
        # A team may narrow the block to a sector or so of each row, but only when there are too few columns anyway.
        lanes = min(power_of_two(tiling.count), WARP if tiling.count >= 8 * WARP else 8)
        while (
            team * lanes < threads
            and 2 * team * run <= self.length / 2
            and 2 * tiling.count * team <= self.device_threads
        ):
            team *= 2
        while self.revisits and team * 8 < threads and self.length * tiling.size * self.words > team * _KEPT_WORDS:
            team *= 2
        return Teams(work, self.context, tiling, False, threads, team, run, 1 if window else self._unroll(tiling.size))

    def _window(self) -> dict[Var, int]:
        """The innermost ranges, if they are short: unrolled, their loads overlap with those of neighbouring points."""
        window: dict[Var, int] = {}
        for index in reversed(self.indices if self.constant else ()):
            if math.prod(window.values()) * index.extent > min(_LARGEST_WINDOW, self.affordable):
                break
            window[index] = index.extent
        return window
