"""Hopper's way to compute a tile of a contraction: one warpgroup loads the operands, and the others multiply them.

They meet in a ring of stages in shared memory. Each stage has two mbarriers, which take turns:

    producer    wait(empty)   TMA or cp.async   arrive(full)
    consumers   wait(full)    wgmma             arrive(empty)

Blocks are persistent: each takes tile after tile, so the producer fills the ring while the consumers store a result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from tc.analysis import bounds
from tc.ir import build, walk
from tc.ir.dtypes import DType
from tc.ir.expr import Expr
from tc.loops import If, Invoke, Primitive
from tc.options import Gpu, Options
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.warps import WARP
from tc.schedule.matrix import patches, sizes
from tc.schedule.matrix.boxes import Boxes
from tc.schedule.matrix.live import unit_of
from tc.schedule.matrix.multiplier import Step
from tc.schedule.matrix.pipeline import load_now
from tc.schedule.matrix.problem import Problem, words
from tc.schedule.matrix.product import (
    BlockWork,
    Product,
    Shares,
    both_sides,
    register_limit,
    stagers,
    starting_totals,
    tiles_of,
)
from tc.schedule.matrix.rings import BARRIER_BYTES, Ring
from tc.schedule.matrix.staging import ASYNC_HEADER, Stager, Staging
from tc.schedule.matrix.tiles import CHUNK_BYTES, Fragment
from tc.schedule.matrix.warpgroup_tiles import (
    COLUMNS,
    PANEL,
    PUBLISH,
    ROWS,
    WARPGROUP,
    WarpgroupTiles,
    invoke,
    is_wanted,
    own_warpgroup,
)
from tc.schedule.rounding import ceiling

_DEPTHS = (64, 128)
_MOST_TOTALS = 128  # registers in a consumer's thread
_STAGES = 4
_TMA_REGISTERS, _COPYING_REGISTERS = 40, 88  # that a producer's thread keeps
_MOST_PADDING = 4  # times the work that the smallest tile may do, over what a small product needs


@dataclass(frozen=True)
class SpecialisedProduct(Product[WarpgroupTiles]):
    """The consumers are the first threads of the block, and the producer is its last warpgroup."""

    boxes: Mapping[Staging, Boxes]  # the other operands come by cp.async
    has_patches: bool  # whether the ring leaves room for them; otherwise totals are turned by shuffles
    needs_arch_features: ClassVar[bool] = True

    def __str__(self) -> str:
        ways = " and ".join(["TMA"] * bool(self.boxes) + ["cp.async"] * self._copies)
        return f"{self.multiplier}, {self.stages} stage{'s' * (self.stages > 1)}, by {ways} in a warpgroup of its own"

    @property
    def threads(self) -> int:
        return self.multiplier.threads + WARPGROUP

    @property
    def _copies(self) -> bool:
        return any(staging not in self.boxes for staging in self.stagings)

    def blocks(self, tiles: int, target: Gpu) -> int:
        return min(tiles, target.multiprocessors)

    def for_storing(self, emitter: Emitter, thread: Expr, totals: Fragment, run: int) -> Fragment:
        if not self.has_patches:
            return totals
        consumers = self.multiplier.threads
        return patches.turned(emitter, emitter.narrowed("consumer", thread, consumers), consumers, totals, run)

    @contextmanager
    def each_tile(self, emitter: Emitter, thread: Expr, shares: Shares) -> Iterator[tuple[BlockWork, Fragment]]:
        consumers, lane = self.multiplier.threads, build.mod(thread, WARPGROUP)
        left, right = (stagers(emitter, side, lane, WARPGROUP, self.stages) for side in (self.left, self.right))
        fillers = bool(self.boxes) + self._copies * WARPGROUP
        ring = Ring(emitter, thread, self.stages, fillers, consumers // WARP)
        warpgroup = own_warpgroup(emitter, self.threads)
        kept, claimed = self._register_shares()
        with emitter.block() as producer:
            if kept:
                invoke(emitter, f"shrink_registers<{kept}>")
            with emitter.when(build.TRUE if self._copies else build.eq(lane, 0)), ring.over(shares) as share:
                sides = ((left, share.row), (right, share.column))
                self._produce(emitter, ring, lane, share, [(s, at) for side, at in sides for s in side.values()])
        with emitter.block() as consumer:
            if claimed:
                invoke(emitter, f"grow_registers<{claimed}>")
            own = emitter.narrowed("consumer", thread, consumers)
            group = emitter.narrowed("own_warpgroup", warpgroup, consumers // WARPGROUP)
            fragment = self.multiplier.fragment(emitter, own)
            with ring.over(shares) as share:
                totals = starting_totals(emitter, self.problem, fragment)
                self._consume(emitter, ring, (own, group), share, (left, right), totals)
                yield share, totals
        emitter.emit(If(build.eq(warpgroup, consumers // WARPGROUP), tuple(producer), tuple(consumer)))

    def _register_shares(self) -> tuple[int, int]:
        """For a producer's thread and a consumer's; zeros where an even share is enough."""
        totals = words(self.problem.contraction) * self.multiplier.columns // 2
        even = register_limit(self.threads) // 8 * 8
        if even >= totals + 64:
            return 0, 0
        kept = _COPYING_REGISTERS if self._copies else _TMA_REGISTERS
        return kept, (even * self.threads - kept * WARPGROUP) // self.multiplier.threads // 8 * 8

    def _produce(
        self, emitter: Emitter, ring: Ring, lane: Expr, share: BlockWork, operands: list[tuple[Stager, Expr]]
    ) -> None:
        boxed = [(stager, first) for stager, first in operands if stager.staging in self.boxes]
        copied = [(stager, first) for stager, first in operands if stager.staging not in self.boxes]
        leader = build.eq(lane, 0)

        def fill(step: Expr, starts_boxes: Expr) -> None:
            ring.wait_until_empty(step)
            number = emitter.narrowed("next", build.add(share.steps.first, step), self.problem.depth.tiles(self.depth))
            k, stage = build.mul(number, self.depth), ring.stage(step)
            with emitter.when(starts_boxes):
                invoke(emitter, "mbarrier_arrive_expect", ring.full(step), sum(s.staging.nbytes for s, _ in boxed))
                for stager, first in boxed:
                    boxes = self.boxes[stager.staging]
                    boxes.load(emitter, stager.tile(stage), share.batch, (first, k), ring.full(step))
            load_now([stager.transfer(share.batch, first, k, stage, share.steps.inside) for stager, first in copied])

        if not copied:
            with emitter.loop("step", 0, share.steps.count, unroll=1) as step:
                fill(step, build.TRUE)
            return
        # A thread can announce its copies only when they have landed, so it does that some steps late.
        lag = max(1, self.stages - 2)
        with emitter.loop("step", 0, build.add(share.steps.count, lag), unroll=1) as step:
            with emitter.when(build.le(lag, step)):
                emitter.emit(Invoke(Primitive(f"tc_copy_async_wait<{lag - 1}>", ASYNC_HEADER)), PUBLISH)
                invoke(emitter, "mbarrier_arrive", ring.full(build.sub(step, lag)))
            with emitter.when(build.lt(step, share.steps.count)):
                fill(step, leader if boxed else build.FALSE)
            emitter.emit(Invoke(Primitive("tc_copy_async_commit", ASYNC_HEADER)))

    def _consume(
        self,
        emitter: Emitter,
        ring: Ring,
        who: tuple[Expr, Expr],
        share: BlockWork,
        sides: tuple[dict[Expr, Stager], dict[Expr, Stager]],
        totals: Fragment,
    ) -> None:
        """Starts a step before it waits for the one before, so that the tensor cores never idle."""
        thread, warpgroup = who
        pending = min(1, self.stages - 1)

        def release(step: Expr) -> None:
            with emitter.when(build.both(build.le(0, step), build.eq(build.mod(thread, WARP), 0))):
                invoke(emitter, "mbarrier_arrive", ring.empty(step))

        with emitter.loop("step", 0, share.steps.count, unroll=1) as step:
            ring.wait_until_full(step)
            left, right = (tiles_of(side, ring.stage(step)) for side in sides)
            tiles = Step(left, right, share.batch, self.depth)
            self.multiplier.start(emitter, warpgroup, self.problem.contraction.accumulations, totals, tiles)
            self.multiplier.wait(emitter, totals, pending)
            release(build.sub(step, pending))
        if pending:
            self.multiplier.wait(emitter, totals, 0)
            release(build.sub(share.steps.count, 1))


def choose_product(
    problem: Problem, matrix: DType | None, context: Context[Gpu]
) -> tuple[SpecialisedProduct, int] | None:
    """With the number of parts. `None` leaves the contraction to `mma.sync`."""
    options = context.options
    if matrix is None or not is_wanted(matrix, context.target, options):
        return None
    used = math.prod(min(flat.extent, PANEL) for flat in (problem.rows, problem.columns, problem.depth))
    if used * _MOST_PADDING < PANEL**3 and not options.tile:
        return None
    depth = options.tile[2] if options.tile else _DEPTHS[0]
    if depth not in _DEPTHS:
        return None
    for multiplier, split in sizes.ranked(problem, _candidates(problem, matrix, options), matrix, context):
        steps = problem.depth.tiles(depth)
        each = ceiling(steps, split)
        tiles = split * sizes.tile_count(problem, multiplier)
        if product := _fitted(
            problem, multiplier, depth, each * ceiling(tiles, context.target.multiprocessors), context
        ):
            return product, ceiling(steps, each)
    return None


def _candidates(problem: Problem, matrix: DType, options: Options) -> Iterator[WarpgroupTiles]:
    for rows in ROWS:
        for columns in COLUMNS:
            fits = words(problem.contraction) * columns // 2 <= _MOST_TOTALS
            if fits and (not options.tile or options.tile[:2] == (rows, columns)):
                yield WarpgroupTiles.of(rows, columns, matrix)


def _ends_with_tiles(problem: Problem, depth: int) -> bool:
    """TMA fills in zeros only past the end of a tensor, so no other end that all rows share may cut a tile."""
    shared = [c for c in problem.contraction.live if not walk.mentions(c, (*problem.rows.axes, *problem.columns.axes))]
    if not shared or len(problem.depth.axes) > 1:
        return not shared
    live = bounds.hull(problem.depth.axes[0], shared)
    return all(unit_of(end, live.index) % depth == 0 for end in (live.lo, live.hi))


def _fitted(
    problem: Problem, by: WarpgroupTiles, depth: int, steps: int, context: Context[Gpu]
) -> SpecialisedProduct | None:
    """`None` if an operand has to be computed or moves in small pieces, which one warpgroup would do too slowly."""
    left, right = both_sides(problem, by, depth, context)
    operands = [*left.values(), *right.values()]
    boxed = operands if _ends_with_tiles(problem, depth) else []
    boxes = {staging: found for staging in boxed if (found := Boxes.of(staging, context.memory))}
    if not all(s in boxes or (s.asynchronous and s.width * by.dtype.bytes == CHUNK_BYTES) for s in operands):
        return None
    stage_bytes = sum(staging.nbytes for staging in operands) + BARRIER_BYTES
    room = context.target.shared_bytes // stage_bytes
    stages = min(context.options.stages or max(2, min(_STAGES, room)), steps)
    has_patches = stages * stage_bytes + patches.shared_bytes(by.threads) <= context.target.shared_bytes
    return SpecialisedProduct(problem, by, depth, stages, left, right, boxes, has_patches) if stages <= room else None
