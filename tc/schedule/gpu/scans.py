"""Lays a scan over warps. Neighbouring lanes take whichever lie closer in memory, steps or columns."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tc.analysis.scans import Scan
from tc.ir import build, walk
from tc.ir.expr import Expr, axis, extent
from tc.loops import Nest
from tc.options import Gpu
from tc.schedule import scans
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.accesses import coordinates, heavy, in_memory_order
from tc.schedule.gpu.warps import WARP, shuffled
from tc.schedule.memory import aligned
from tc.schedule.rounding import ceiling
from tc.schedule.scans import Lane, Pass, Team

_BUSY_WARPS = 8  # on each multiprocessor; with fewer, a second reading of the operands costs less than waiting
_RESIDENT_WARPS = 32
_SHORTEST_CHUNK = 128  # steps
_SHORTEST_CUT = 8  # chunks, to pay for two more launches


@dataclass(frozen=True)
class WarpScan:
    scan: Scan
    context: Context[Gpu]
    chunks: int
    contiguous: bool

    def lower(self) -> list[Nest]:
        return [self._nest(work) for work in scans.passes(self.scan, self.chunks, self.contiguous)]

    def _nest(self, work: Pass) -> Nest:
        emitter = Emitter(self.context.memory, self.context.options.vector)
        team = _team(work.scan if work.chunks == 1 else self.scan, self.context, self.contiguous)
        columns, across = extent(work.scan.columns), WARP // team.size
        groups = ceiling(columns, across)
        warps = groups * work.chunks
        threads = self.context.options.threads or (128 if warps >= 4 * self.context.target.multiprocessors else WARP)
        block, thread = axis("block", ceiling(warps * WARP, threads)), axis("thread", threads)
        position = build.add(build.mul(block, threads // WARP), build.div(thread, WARP))
        with emitter.when(build.lt(position, warps)):
            warp, lane = emitter.narrowed("warp", position, warps), build.mod(thread, WARP)
            if self.contiguous:
                (group, chunk), (own, rank) = build.unflatten(warp, [groups, work.chunks]), _digits(lane, team.size)
            else:
                (chunk, group), (rank, own) = build.unflatten(warp, [work.chunks, groups]), _digits(lane, across)
            column = emitter.let(build.add(build.mul(group, across), own), "column")
            # A lane past the last column has to join in the exchanges.
            at = coordinates(build.op("min", column, columns - 1), work.scan.columns)
            point = {index: emitter.let(e, "at") for index, e in at.items()}
            point |= {work.chunk: emitter.let(chunk, "chunk")} if work.chunks > 1 else {}
            apart = 1 if self.contiguous else across
            live = build.lt(column, columns)
            Lane(emitter, work, team, emitter.let(rank, "rank"), lambda e, n: _from(e, n * apart), live).emit(point)
        return Nest("scan", block, thread, emitter.finish(), f"{work}; {team}")


def _digits(lane: Expr, base: int) -> list[Expr]:
    return build.unflatten(lane, [WARP // base, base])


def _from(value: Expr, mask: int) -> Expr:
    return build.cast(shuffled(build.cast(value, value.dtype.wide), mask), value.dtype)


def _lanes(count: int) -> int:
    return min(WARP, 1 << (count - 1).bit_length())


def _team(scan: Scan, context: Context[Gpu], contiguous: bool) -> Team:
    if contiguous:
        run = next(n for n in (8, 4, 2, 1) if n == 1 or _is_vector(scan, context, n))
        size, unroll = _lanes(ceiling(scan.likely_length, run)), 4 if run < 8 else 2
    else:
        size = WARP // _lanes(scan.columns[-1].extent)
        run, unroll = (8, 1) if size == 1 else (1, 4)
    return Team(size, run, min(context.options.unroll or unroll, ceiling(scan.likely_length, size * run)))


def _is_vector(scan: Scan, context: Context[Gpu], run: int) -> bool:
    """Whether a lane's steps are one access to each operand. Otherwise a warp's requests would be spread out."""
    first = build.add(scan.range.lo, build.mul(axis("run", 1 << 20), run))
    for access in heavy(scan.accesses):
        placement, stride = context.memory.place(access.tensor), context.memory.stride(access, scan.range.index)
        lowest = {scan.range.index: build.add(first, run - 1 if stride == -1 else 0)}
        offset = placement.offset(walk.rewrite_all(access.subscripts, given=lowest))
        if stride in (1, -1) and (run * access.dtype.bytes > 16 or not aligned(placement.array, offset, run)):
            return False
    return run <= (context.options.vector or run)


def choose(scan: Scan, context: Context[Gpu]) -> WarpScan | None:
    """`None` where a thread for each column is as good."""
    scan = replace(scan, columns=in_memory_order(context.memory, scan.accesses, scan.columns))
    contiguous = scans.is_contiguous(scan, context.memory)
    team, multiprocessors = _team(scan, context, contiguous), context.target.multiprocessors
    warps = ceiling(extent(scan.columns) * team.size, WARP)
    strides = ceiling(scan.likely_length, team.stride)
    each = max(ceiling(strides * warps, _RESIDENT_WARPS * multiprocessors), ceiling(_SHORTEST_CHUNK, team.stride))
    chunks = ceiling(strides, each) if warps < _BUSY_WARPS * multiprocessors and strides >= _SHORTEST_CUT * each else 1
    chunks = min(context.options.split or chunks, strides)
    if chunks == team.size == 1 and not any(r.drifts for r in scan.recurrences):
        return None
    return WarpScan(scan, context, chunks, contiguous)
