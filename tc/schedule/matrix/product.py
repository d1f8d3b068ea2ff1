"""How a block computes one tile of a contraction."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

from tc.ir import build
from tc.ir.expr import Expr
from tc.ir.program import identity
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter
from tc.schedule.matrix.multiplier import Multiplier, Source, Step
from tc.schedule.matrix.pipeline import pipelined
from tc.schedule.matrix.problem import Flat, Point, Problem
from tc.schedule.matrix.staging import Stager, Staging, Transfer
from tc.schedule.matrix.tiles import Fragment

_REGISTER_FILE = 65536
_MOST_REGISTERS = 255
_TEMPORARIES = 16  # registers for terms that take more than one instruction
_BOOKKEEPING = 31  # registers for addresses and counters


@dataclass(frozen=True)
class Share:
    """A block's share of the work: the tile from `row` and `column`, over `steps` tiles of depth from `first_step`."""

    batch: Point
    row: Expr
    column: Expr
    first_step: Expr
    steps: Expr  # at least 1


class Product(Protocol):
    """What differs between generations of hardware. `str` describes it to a person."""

    @property
    def tile(self) -> tuple[int, int, int]:
        """Rows, columns and depth. What lies beyond the rows or columns may come out as anything."""

    @property
    def threads(self) -> int: ...

    @property
    def resident_blocks(self) -> int: ...

    @property
    def needs_arch_features(self) -> bool: ...

    def compute(self, emitter: Emitter, thread: Expr, share: Share) -> AbstractContextManager[Fragment]:
        """Yields the totals, an array for each accumulation. What is emitted inside runs where they are held."""


def stagings(
    operands: Sequence[Expr], side: Flat, depth: Flat, tile: tuple[int, int], by: Multiplier, context: Context[Gpu]
) -> dict[Expr, Staging]:
    lay_out = functools.partial(by.lay_out, *tile)
    return {e: Staging.of(by.stored(e), side, depth, lay_out, context) for e in operands}


def register_limit(threads: int, blocks: int = 1) -> int:
    return min(_MOST_REGISTERS, _REGISTER_FILE // (threads * blocks))


def starting_totals(emitter: Emitter, problem: Problem, fragment: Fragment) -> Fragment:
    statements = [a.statement for a in problem.contraction.accumulations]
    return fragment.holding(emitter, [(f"{s.target.name}_total", identity(s.op, s.target.dtype)) for s in statements])


def tiles_of(stagers: Mapping[Expr, Stager], stage: Expr) -> dict[Expr, Source]:
    return {operand: stager.tile(stage) for operand, stager in stagers.items()}


def step_of(
    problem: Problem, left: Mapping[Expr, Source], right: Mapping[Expr, Source], batch: Point, step: Expr, depth: int
) -> Step:
    whole, tail = divmod(problem.depth.extent, depth)
    return Step(left, right, batch, depth, tail, build.lt(step, whole) if tail else None)


@dataclass(frozen=True)
class StagedProduct:
    """All the threads stage the operands in shared memory, and all multiply."""

    problem: Problem
    multiplier: Multiplier
    depth: int
    stages: int
    left: Mapping[Expr, Staging]
    right: Mapping[Expr, Staging]
    needs_arch_features: bool = False

    @classmethod
    def of(cls, problem: Problem, by: Multiplier, depth: int, stages: int, context: Context[Gpu]) -> StagedProduct:
        left = stagings(problem.contraction.left, problem.rows, problem.depth, (by.rows, depth), by, context)
        right = stagings(problem.contraction.right, problem.columns, problem.depth, (by.columns, depth), by, context)
        return cls(problem, by, depth, stages, left, right)

    def __str__(self) -> str:
        copied = ", by cp.async" if any(s.asynchronous for s in self.stagings) else ""
        return f"{self.multiplier}, {self.stages} stage{'s' * (self.stages > 1)}{copied}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.multiplier.rows, self.multiplier.columns, self.depth

    @property
    def threads(self) -> int:
        return self.multiplier.threads

    @property
    def stagings(self) -> list[Staging]:
        return [*self.left.values(), *self.right.values()]

    @property
    def shared_bytes(self) -> int:
        return sum(self.stages * staging.nbytes + 128 for staging in self.stagings)

    @property
    def total_registers(self) -> int:
        words = sum(max(1, a.statement.target.dtype.bytes // 4) for a in self.problem.contraction.accumulations)
        return words * self.multiplier.rows * self.multiplier.columns // self.threads

    @property
    def registers(self) -> int:
        """A guess at what a thread needs."""
        operands = self.multiplier.operand_registers * len(self.stagings) // 2
        operands += _TEMPORARIES * sum(not a.products for a in self.problem.contraction.accumulations)
        return self.total_registers + operands + sum(s.registers(self.threads) for s in self.stagings) + _BOOKKEEPING

    @property
    def resident_blocks(self) -> int:
        """A second block works while the first waits at a barrier."""
        return 2 if self.registers <= register_limit(self.threads, 2) else 1

    @contextmanager
    def compute(self, emitter: Emitter, thread: Expr, share: Share) -> Iterator[Fragment]:
        left, right = (
            {e: Stager(emitter, staging, thread, self.threads, self.stages) for e, staging in side.items()}
            for side in (self.left, self.right)
        )
        totals = starting_totals(emitter, self.problem, self.multiplier.fragment(emitter, thread))

        def transfers(step: Expr, stage: Expr) -> list[Transfer]:
            sides, k = ((left, share.row), (right, share.column)), build.mul(step, self.depth)
            return [stager.transfer(share.batch, first, k, stage) for side, first in sides for stager in side.values()]

        limit, asynchronous = self.problem.depth.tiles(self.depth), any(s.asynchronous for s in self.stagings)
        steps = pipelined(emitter, share.first_step, share.steps, limit, self.stages, asynchronous, transfers)
        with steps as (number, stage):
            step = step_of(self.problem, tiles_of(left, stage), tiles_of(right, stage), share.batch, number, self.depth)
            self.multiplier.multiply(emitter, thread, self.problem.contraction.accumulations, totals, step)
        yield totals
