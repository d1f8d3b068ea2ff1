"""The mbarriers by which a ring of stages in shared memory is filled and emptied."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tc.ir import build
from tc.ir.dtypes import I32, I64, U64
from tc.ir.expr import Expr
from tc.loops import Address, Barrier
from tc.schedule.emitter import Emitter
from tc.schedule.matrix.product import BlockWork, Shares
from tc.schedule.matrix.warpgroup_tiles import PUBLISH, invoke

BARRIER_BYTES = 16  # for each stage


class Ring:
    """Steps count from 0 in each tile."""

    def __init__(self, emitter: Emitter, thread: Expr, stages: int, fillers: int, emptiers: int) -> None:
        """With no `emptiers`, the block's own barriers must free the stages."""
        self.emitter, self.stages = emitter, stages
        self._done: Expr = build.const(0)
        self._full, self._empty = emitter.shared("full", U64, stages, 8), emitter.shared("empty", U64, stages, 8)
        with emitter.when(build.eq(thread, 0)):
            with emitter.loop("stage", 0, stages, unroll=0) as stage:
                invoke(emitter, "mbarrier_init", self.full(stage), fillers)
                if emptiers:
                    invoke(emitter, "mbarrier_init", self.empty(stage), emptiers)
            emitter.emit(PUBLISH)
        emitter.emit(Barrier())

    @contextmanager
    def over(self, shares: Shares) -> Iterator[BlockWork]:
        """The block's tiles in turn. Of the steps that went before, only the place in a pair of laps matters."""
        emitter, period = self.emitter, 2 * self.stages
        done = emitter.mutable("done", build.const(0, I32))
        with shares() as share:
            self._done = emitter.narrowed("before", build.cast(done, I64), period)
            yield share
            emitter.assign(done, build.cast(build.mod(build.add(self._done, share.steps.count), period), I32))

    def stage(self, step: Expr) -> Expr:
        return build.mod(build.add(self._done, step), self.stages)

    def _lap(self, step: Expr) -> Expr:
        return build.div(build.add(self._done, step), self.stages)

    def full(self, step: Expr) -> Expr:
        return Address(self._full, self.stage(step), True)

    def empty(self, step: Expr) -> Expr:
        return Address(self._empty, self.stage(step), True)

    def wait_until_full(self, step: Expr) -> None:
        invoke(self.emitter, "mbarrier_wait", self.full(step), build.mod(self._lap(step), 2))

    def wait_until_empty(self, step: Expr) -> None:
        """On the first lap this waits for the phase before the first, which is over."""
        invoke(self.emitter, "mbarrier_wait", self.empty(step), build.mod(build.add(self._lap(step), 1), 2))
