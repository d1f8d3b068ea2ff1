"""A nest on a GPU: tiles to blocks, points to threads, barriers between steps, footprints in shared memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tc.ir import build, walk
from tc.ir.dtypes import I32
from tc.ir.expr import Expr, Tensor, axis
from tc.ir.program import Loop, Range, Reduce, Update, dense_strides, identity
from tc.loops import Barrier, Element, Intrinsic, Nest, Primitive
from tc.options import Gpu
from tc.poly.tree import Band, Launch, Run, Tree
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.gpu.warps import WARP, shuffled
from tc.schedule.memory import Placement
from tc.schedule.polyhedral.lowering import Lowering, lane_accesses, parallel_bands, terms, tile_counts, volume_of
from tc.schedule.rounding import power_of_two

_MOST_BLOCKS = 1 << 30
_TERMS_EACH = 4  # of a reduction, for each thread of a team at least
_BANKS = 32
_ANY = Primitive("__syncthreads_or", "cuda/base.cuh")


def lower(launch: Launch, context: Context[Gpu], mapping: str) -> Nest:
    body = launch.body
    counts = tile_counts(body, _MOST_BLOCKS)
    wanted = max((volume_of(band.lines) * _largest_team(band) for band in parallel_bands(body)), default=1)
    most = 1024 if math.prod(counts) <= context.target.multiprocessors else 256
    blocks = _Blocks(context, launch, counts, context.options.threads or max(WARP, min(power_of_two(wanted), most)))
    blocks.sequence(body, {})
    return Nest("nest", blocks.block, blocks.thread, blocks.emitter.finish(), mapping)


def _is_copy(node: Tree) -> bool:
    return isinstance(node, Band) and node.is_copy


def _largest_team(band: Band) -> int:
    """How many threads could share each of the band's points, by sharing the terms of its reductions."""
    match band.body:
        case (Run(actions, private),) if reductions := [a for a in actions if isinstance(a, Reduce)]:
            early = actions[: actions.index(reductions[-1])]
            if any(isinstance(a, Loop) or (isinstance(a, Update) and a.target not in private) for a in early):
                return 1
            for r in reductions:
                last = r.ranges[-1]
                if r.gives_position or any(walk.mentions(e, [x.index for x in r.ranges]) for e in (last.lo, last.hi)):
                    return 1
            most = power_of_two(max(terms(r.ranges[-1]) for r in reductions) / _TERMS_EACH)
            return most if volume_of(band.lines) == 1 else min(most, WARP)
    return 1


class _Blocks(Lowering):
    def __init__(self, context: Context[Gpu], launch: Launch, counts: Sequence[int], threads: int) -> None:
        super().__init__(Emitter(context.memory, vector=1), launch, counts)
        self.thread = axis("thread", threads)
        self.is_spread = False  # inside a band of points, where the threads have gone their own ways

    def sequence(self, body: Sequence[Tree], at: Point) -> None:
        for node, following in itertools.zip_longest(body, body[1:]):
            self.node(node, at)
            ends_step = isinstance(node, Band) and node.role == "points" and not self.is_spread
            if ends_step and not (following and _is_copy(node) and _is_copy(following)):
                self.emitter.emit(Barrier())

    def anywhere(self, going: Element) -> None:
        self.emitter.assign(going, build.cast(Intrinsic(_ANY, (build.cast(going, I32),), I32), going.dtype))

    def footprint(self, tensor: Tensor, users: Sequence[Tree]) -> Placement:
        """Rows are padded by an element if that spreads a warp's accesses over more banks."""
        *rows, columns = tensor.shape or (1,)
        pairs = list(lane_accesses(users, tensor))

        def conflicts(pitch: int) -> int:
            strides = dense_strides([*rows, pitch])
            offsets = ((build.add(*map(build.mul, a.subscripts, strides)), lane) for a, lane in pairs)
            return sum(math.gcd(build.linear(offset).terms.get(lane, 1), _BANKS) for offset, lane in offsets)

        shape = [*rows, min(columns, columns + 1, key=conflicts)]
        return Placement(self.emitter.shared(tensor.name, tensor.dtype, math.prod(shape)), dense_strides(shape))

    def points(self, band: Band, at: Point) -> None:
        threads = self.thread.extent
        team = min(_largest_team(band), max(1, threads // power_of_two(volume_of(band.lines))))
        counts: list[int] = []
        room = threads // team
        for line in reversed(band.lines):
            counts.insert(0, max(1, min(volume_of([line]), room)))
            room //= counts[0]
        self.is_spread = True
        if team > 1 and all(line.width is not None for line in band.lines):
            self._in_teams(band, at, team, counts)
        else:
            with self.emitter.when(build.lt(self.thread, math.prod(counts))):
                unroll = 8 if _is_copy(band) else None
                with self.dealt(band.lines, self.thread, counts, at, unroll) as inside:
                    self.sequence(band.body, inside)
        self.is_spread = False

    def _in_teams(self, band: Band, at: Point, team: int, counts: Sequence[int]) -> None:
        """There is a team for every point. All threads join in the exchanges, also those that have none."""
        emitter, inside, (run,) = self.emitter, dict(at), band.body
        assert isinstance(run, Run)
        number, rank = build.div(self.thread, team), emitter.let(build.mod(self.thread, team), "rank")
        conditions = [build.lt(number, math.prod(counts))]
        for line, own in zip(band.lines, build.unflatten(number, counts)):
            guard, lo, hi = self.ends(line, inside)
            inside[line.index] = emitter.let(build.add(lo, own), line.index.name)
            conditions += [guard, build.lt(inside[line.index], hi)]
        live = emitter.let(build.both(*conditions, walk.substitute(run.guard, inside)), "live")
        point = self.begin(run, inside)
        count = 1 + max(n for n, action in enumerate(run.actions) if isinstance(action, Reduce))
        for action in run.actions[:count]:
            if isinstance(action, Reduce):
                self._reduce_together(action, point, team, rank, live)
                continue
            with emitter.when(live):
                self.actions([action], point)
        read = walk.tensors(*(e for a in run.actions[:count] if not isinstance(a, Loop) for e in a.expressions))
        if any(isinstance(a, Loop) or (a.target in read and a.target not in run.private) for a in run.actions[count:]):
            emitter.emit(Barrier())
        with emitter.when(build.both(live, build.eq(rank, 0))):
            self.actions(run.actions[count:], point)
            self.signal(run, point)

    def _reduce_together(self, reduction: Reduce, point: Point, team: int, rank: Expr, live: Expr) -> None:
        emitter, last, dtype = self.emitter, reduction.ranges[-1], reduction.target.dtype
        total = element(emitter.place(reduction.target).array)
        emitter.assign(total, identity(reduction.op, dtype))
        with emitter.when(build.both(live, walk.substitute(reduction.needed, point))):
            lo, hi = emitter.values(walk.rewrite_all([last.lo, last.hi], given=point))
            first = emitter.let(build.add(lo, rank), "first")
            own = Range.between(last.index.name, build.const(0), emitter.let(build.div_up(build.sub(hi, first), team)))
            part = replace(reduction, ranges=(*reduction.ranges[:-1], own))
            self.reduce(part.rewritten(given={last.index: build.add(first, build.mul(own.index, team))}), point)
        for step in range(min(team, WARP).bit_length() - 1):
            emitter.assign(total, build.op(reduction.op, total, emitter.let(shuffled(total, 1 << step), "other")))
        if team > WARP:  # one point, and so one team
            parts = emitter.shared("parts", dtype, self.thread.extent // WARP)
            with emitter.when(build.eq(build.mod(self.thread, WARP), 0)):
                emitter.assign(element(parts, build.div(self.thread, WARP)), total)
            emitter.emit(Barrier())
            merge = functools.partial(build.op, reduction.op)
            found: list[Expr] = [element(parts, n) for n in range(team // WARP)]
            emitter.assign(total, functools.reduce(merge, found))
