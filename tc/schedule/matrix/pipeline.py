"""The loop that loads later tiles while it uses an earlier one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tc.ir import build
from tc.ir.dtypes import I32, I64
from tc.ir.expr import Expr
from tc.loops import Barrier, Invoke, Primitive
from tc.schedule.emitter import Emitter
from tc.schedule.matrix.staging import ASYNC_HEADER, Transfer

Transfers = Callable[[Expr, Expr], Sequence[Transfer]]  # of a step, into a stage


def load_now(transfers: Sequence[Transfer]) -> None:
    """Asynchronous ones join the next group that is committed."""
    for transfer in transfers:
        transfer.start()
    for transfer in transfers:
        transfer.finish()


@contextmanager
def pipelined(
    emitter: Emitter,
    first: Expr,
    count: Expr,
    limit: int,
    stages: int,
    asynchronous: bool,
    transfers: Transfers,
    publish: Sequence[Invoke] = (),
) -> Iterator[tuple[Expr, Expr]]:
    """Yields each of `count` steps from `first`, all below `limit`, and the stage in which its tiles are ready.

    With two stages or more there is one barrier a step: it publishes this step's tiles, and frees the last step's.
    Each thread does `publish` just before it.
    """
    ahead = stages - 1

    def copies(name: str) -> None:
        if asynchronous:
            emitter.emit(Invoke(Primitive(f"tc_copy_async_{name}", ASYNC_HEADER)))

    def step(n: Expr, name: str) -> Expr:
        return emitter.narrowed(name, build.add(first, n), limit)

    with emitter.loop("early", 0, ahead, unroll=0) as n:
        with emitter.when(build.lt(n, count)):
            load_now(transfers(step(n, "next"), n))
        copies("commit")
    # Two registers go round the stages, since a remainder by 3 takes a dozen instructions.
    ready, free = emitter.mutable("ready", build.const(0, I32)), emitter.mutable("free", build.const(ahead, I32))
    with emitter.loop("step", 0, count, unroll=1) as n:
        stage, vacant = (emitter.narrowed("stage", build.cast(cell, I64), stages) for cell in (ready, free))
        emitter.stages.update((stage, vacant))
        if not ahead:
            load_now(transfers(step(n, "next"), build.const(0)))
            copies("commit")
        copies(f"wait<{max(0, ahead - 1)}>")
        emitter.emit(*publish, Barrier())
        later = build.add(n, ahead)
        coming = transfers(step(later, "next"), vacant) if ahead else ()
        with emitter.when(build.lt(later, count)):
            for transfer in coming:
                transfer.start()
        if ahead:
            copies("commit")
        yield step(n, "current"), stage
        emitter.assign(free, ready)
        emitter.assign(ready, build.select(build.eq(ready, ahead), 0, build.add(ready, 1)))
        with emitter.when(build.lt(later, count)):
            for transfer in coming:
                transfer.finish()
        if not ahead and count.bounds[1] > 1:
            emitter.emit(Barrier())
