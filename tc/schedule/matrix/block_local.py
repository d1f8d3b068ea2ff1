"""Block-local fusion, for any small run of reductions: a block owns a few outer points, and runs the phases in turn.

What one phase makes for another stays in shared memory. The block's points share each load of a common operand.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.analysis.monoids import monoid_of
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var, axis
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Range, Reduce, Statement, Update, dense_strides, origins, reads
from tc.loops import Barrier, Nest
from tc.options import Gpu
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.evaluation import Known
from tc.schedule.gpu.accesses import distance, heavy, in_memory_order, widest_vector
from tc.schedule.gpu.warps import WARP
from tc.schedule.matrix.block_local_sizes import WIDEST_RUN, BlockLocalSizes
from tc.schedule.matrix.problem import Flat
from tc.schedule.matrix.tiles import assign_all, merge_lanes
from tc.schedule.memory import Placement
from tc.schedule.rounding import power_of_two

_LINE_BYTES = 128  # that neighbouring threads should read together
_IN_FLIGHT = 4


@dataclass(frozen=True)
class BlockLocal:
    kernel: Kernel
    context: Context[Gpu]
    sizes: BlockLocalSizes

    def lower(self) -> Sequence[Nest]:
        return [_Lowering(self).nest()]


@dataclass(frozen=True)
class _Teams:
    """How a reduction is dealt out: `size` threads share a run of results, and each takes runs of terms."""

    results: Flat
    indices: tuple[Var, ...]
    along_terms: bool  # neighbouring threads take neighbouring terms, rather than neighbouring results
    size: int
    result_run: int
    term_run: int


class _Lowering:
    def __init__(self, mapping: BlockLocal) -> None:
        self.kernel, self.context, self.sizes = mapping.kernel, mapping.context, mapping.sizes
        self.emitter = Emitter(self.context.memory, self.context.options.vector)
        self.outer = Flat(self.kernel.outer)
        self.block, self.thread = axis("block", self.outer.tiles(self.sizes.points)), axis("thread", self.sizes.threads)
        self.seat = axis("seat", self.sizes.points)  # which of the block's points
        self.kept: dict[Tensor, tuple[Statement, Tensor]] = {}

    def nest(self) -> Nest:
        statements = self.kernel.statements
        read = {tensor for s in statements for tensor in reads(s)}
        sizes = [scalar for scalar in self.kernel.scalars if scalar.within]
        for original in statements:
            self.emitter.comment(origins([original]))
            s = original.rewritten(self._from_shared)
            if s.target in read:
                self.kept[s.target] = s, self._shared(s.target, self.kernel.inner(s))
                if not isinstance(s, Update) and walk.mentions(s.needed, sizes):
                    self._clear(self.kept[s.target][1])
            self._finish(s, self._reduce(s) if isinstance(s, Reduce) else s.value)
            if s.target in read:
                self.emitter.emit(Barrier())
        points = f"{self.sizes.points} point{'s' * (self.sizes.points > 1)}"
        description = (
            f"block-local: a block owns {points}, and keeps the values of {len(statements)} phases in shared memory"
        )
        return Nest("block_local", self.block, self.thread, self.emitter.finish(), description)

    def _shared(self, like: Tensor, axes: Sequence[Var]) -> Tensor:
        tensor = replace(like, shape=(self.sizes.points, *(a.extent for a in axes)))
        array = self.emitter.shared(tensor.name, tensor.dtype, tensor.size)
        self.emitter.local[tensor] = Placement(array, dense_strides(tensor.shape))
        return tensor

    def _clear(self, tensor: Tensor) -> None:
        """A reduction runs at the points beyond a length too, and reads what was not needed there."""
        array = self.emitter.place(tensor).array
        with self.emitter.loop("n", self.thread, array.size, self.sizes.threads) as n:
            self.emitter.assign(element(array, n), build.const(0, array.dtype))
        self.emitter.emit(Barrier())

    def _from_shared(self, node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in self.kept:
            return None
        maker, tensor = self.kept[node.tensor]
        return build.load(
            tensor, [self.seat, *(node.subscripts[maker.axes.index(a)] for a in self.kernel.inner(maker))]
        )

    def _position(self, seat: Expr | int) -> Expr:
        return build.add(build.mul(self.block, self.sizes.points), seat)

    def _point(self, seat: Expr | int) -> Point:
        """A seat past the last point repeats it, and stores nothing."""
        return {**self.outer.point(self.outer.clamped(self._position(seat))), self.seat: build.subscript(seat)}

    def _end(self, statement: Statement, results: Flat) -> Expr:
        """How many of a point's results are needed."""
        if isinstance(statement, Update) or len(results.axes) != 1 or self.sizes.points > 1:
            return build.const(results.extent)
        live = bounds.clipped(Range.of(results.axes[0]), build.conjuncts(statement.needed))[0]
        return self.emitter.let(self.emitter.value(walk.substitute(live.hi, self._point(0))), "needed")

    def _finish(self, statement: Statement, value: Expr) -> None:
        """Puts `value`, of the statement's axes, where it is wanted."""
        emitter, inner = self.emitter, Flat(self.kernel.inner(statement))
        count = build.mul(self._end(statement, inner), self.sizes.points)
        with emitter.loop("n", self.thread, count, self.sizes.threads) as n:
            seat, position = build.unflatten(n, [self.sizes.points, inner.extent])
            point, outputs = self._point(seat) | inner.point(position), []
            if statement.target in self.kept:
                outputs.append(
                    Output.of(self.kept[statement.target][1], (self.seat, *inner.axes), value, statement.origin)
                )
            if statement.target in self.kernel.stored:
                output = self.kernel.output(statement)
                is_real = build.lt(self._position(self.seat), self.outer.extent)
                outputs.append(replace(output, value=value, predicate=build.both(is_real, output.predicate)))
            known = Known()
            with emitter.when(
                build.TRUE if isinstance(statement, Update) else walk.substitute(statement.needed, point)
            ):
                if not isinstance(statement, Update):
                    once = [walk.substitute(value, point)]
                    emitter.values(once, known, keep=once)
                emitter.store([output.at(point) for output in outputs], known)

    def _teams(self, statement: Reduce) -> _Teams:
        memory, threads, is_fixed = self.context.memory, self.sizes.threads, statement.ranges[0].constant
        accesses = heavy([load for load in walk.loads(statement.value) if load.tensor not in self.emitter.local])
        results = Flat(in_memory_order(memory, accesses, self.kernel.inner(statement)))
        indices = in_memory_order(memory, accesses, [r.index for r in statement.ranges])
        nearest = [
            [distance(memory, a, axes[-1]) for a in accesses] if axes else None for axes in (indices, results.axes)
        ]
        along_terms = nearest[1] is None or (nearest[0] or []) <= nearest[1]
        along, run = Flat(indices if along_terms else results.axes), 1
        if accesses and (is_fixed or not along_terms):
            run = widest_vector(memory, accesses[:1], along.axes, min(WIDEST_RUN, self.context.options.vector or 16))
            run = run if along.extent % run == 0 else 1
        if not along_terms:
            return _Teams(results, indices, False, max(1, threads // power_of_two(results.extent // run)), run, 1)
        line = min(WARP, _LINE_BYTES // (run * accesses[0].dtype.bytes)) if accesses else 1
        size = max(line, threads // power_of_two(results.extent))
        if not is_fixed:
            return _Teams(results, indices, True, size, 1, 1)
        size = min(size, power_of_two(along.extent // run))
        # Few terms for each thread: it takes several results at once, to have enough loads in flight.
        wanted = 2 * _IN_FLIGHT * size * run // max(1, self.sizes.points * along.extent)
        most = min(wanted, _IN_FLIGHT, results.extent * size // threads)
        return _Teams(results, indices, True, size, math.gcd(results.extent, power_of_two(most)), run)

    def _reduce(self, statement: Reduce) -> Expr:
        """Leaves the state of each warp of a team in shared memory, and returns the value that they merge to."""
        emitter, teams, monoid = self.emitter, self._teams(statement), monoid_of(statement)
        count, results = self.sizes.threads // teams.size, teams.results
        stride = 1 if teams.along_terms else count
        member = build.mod(build.div(self.thread, stride), teams.size)
        team = build.div(self.thread, teams.size) if teams.along_terms else build.mod(self.thread, count)
        in_warp = max(1, min(teams.size, WARP // stride))
        warp = axis("warp", teams.size // in_warp)
        boards = [
            self._shared(Tensor(f"{statement.target.name}_parts", e.dtype, ()), (warp, *results.axes))
            for e in monoid.identity
        ]
        runs = emitter.let(build.div_up(self._end(statement, results), teams.result_run))
        rounds = build.div_up(runs, count)
        with emitter.loop("round", 0, rounds, unroll=_IN_FLIGHT // 2) as round_:
            run = build.add(build.mul(round_, count), team)
            last = build.op("max", build.sub(runs, 1), 0)  # a team with nothing to do repeats it
            first = build.mul(build.op("min", run, last), teams.result_run)
            points = [
                self._point(seat) | results.point(build.add(first, lane))
                for seat in range(self.sizes.points)
                for lane in range(teams.result_run)
            ]
            states = [tuple(emitter.mutable(statement.target.name, e) for e in monoid.identity) for _ in points]

            def absorb(places: Sequence[Point]) -> None:
                batches = [[tuple(walk.rewrite_all(monoid.terms, given=p | at)) for at in places] for p in points]
                values = [e for state, batch in zip(states, batches) for e in monoid.absorb(state, batch)]
                assign_all(emitter, [cell for state in states for cell in state], values)

            self._each_run_of_terms(statement, teams, member, absorb)
            for state in states:
                merge_lanes(emitter, monoid, state, [stride << step for step in range(in_warp.bit_length() - 1)])
            with emitter.when(build.both(build.lt(run, runs), build.eq(build.mod(member, in_warp), 0))):
                axes, own = (self.seat, warp, *results.axes), {warp: build.div(member, in_warp)}
                cells = [(p, board, cell) for p, state in zip(points, states) for board, cell in zip(boards, state)]
                emitter.store([Output.of(board, axes, cell, statement.origin).at(p | own) for p, board, cell in cells])
        emitter.emit(Barrier())
        parts = [tuple(build.load(b, (self.seat, n, *results.axes)) for b in boards) for n in range(warp.extent)]
        return monoid.finish(functools.reduce(monoid.merge, parts))[0]

    def _each_run_of_terms(
        self, statement: Reduce, teams: _Teams, member: Expr, absorb: Callable[[Sequence[Point]], None]
    ) -> None:
        emitter, first = self.emitter, statement.ranges[0]
        if not first.constant:
            lo, hi = walk.rewrite_all([first.lo, first.hi], given=self._point(0))
            with emitter.loop(first.index.name, build.add(lo, member), hi, teams.size, _IN_FLIGHT) as index:
                absorb([{first.index: index}])
            return
        terms = Flat(teams.indices)
        runs = terms.extent // teams.term_run

        def take(run: Expr) -> None:
            absorb([terms.point(build.add(build.mul(run, teams.term_run), n)) for n in range(teams.term_run)])

        whole = runs // teams.size
        with emitter.loop("k", 0, whole, unroll=0 if whole <= 2 * _IN_FLIGHT else _IN_FLIGHT) as k:
            take(build.add(build.mul(k, teams.size), member))
        last = build.add(whole * teams.size, member)
        if runs % teams.size:
            with emitter.when(build.lt(last, runs)):
                take(emitter.narrowed("last", last, runs))
