"""How a block computes one tile of a contraction."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from tc.ir import build
from tc.ir.expr import Expr
from tc.ir.program import identity
from tc.options import Gpu
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.matrix.live import LiveTiles
from tc.schedule.matrix.multiplier import Multiplier, Source, Step
from tc.schedule.matrix.pipeline import pipelined
from tc.schedule.matrix.problem import Flat, Problem, words
from tc.schedule.matrix.staging import Stager, Staging, Transfer
from tc.schedule.matrix.tiles import Fragment

_REGISTER_FILE = 65536
_MOST_REGISTERS = 255
_TEMPORARIES = 16  # registers for terms that take more than one instruction
_BOOKKEEPING = 31  # registers for addresses and counters

By = TypeVar("By", bound=Multiplier, covariant=True)


@dataclass(frozen=True)
class BlockWork:
    """A block's share of the work: the tile from `row` and `column`, over some tiles of the depth."""

    batch: Point
    row: Expr
    column: Expr
    steps: LiveTiles


Shares = Callable[[], AbstractContextManager[BlockWork]]  # a loop over a block's tiles


@dataclass(frozen=True)
class Product(ABC, Generic[By]):
    """A subclass is one generation of hardware's way. `str` describes it to a person."""

    problem: Problem
    multiplier: By
    depth: int
    stages: int
    left: Mapping[Expr, Staging]
    right: Mapping[Expr, Staging]
    needs_arch_features: ClassVar[bool] = False

    @property
    def tile(self) -> tuple[int, int, int]:
        """Rows, columns and depth. What lies beyond the rows or columns may come out as anything."""
        return self.multiplier.rows, self.multiplier.columns, self.depth

    @property
    def stagings(self) -> list[Staging]:
        return [*self.left.values(), *self.right.values()]

    @property
    def threads(self) -> int:
        return self.multiplier.threads

    @property
    def resident_blocks(self) -> int:
        return 1

    def blocks(self, tiles: int, target: Gpu) -> int:
        return tiles

    def for_storing(self, emitter: Emitter, thread: Expr, totals: Fragment, run: int) -> Fragment:
        """The totals, spread to suit stores of `run` neighbours."""
        return totals

    @abstractmethod
    def each_tile(
        self, emitter: Emitter, thread: Expr, shares: Shares
    ) -> AbstractContextManager[tuple[BlockWork, Fragment]]:
        """Yields the totals, an array for each accumulation. What is emitted inside runs where they are held."""


def stagings(
    operands: Sequence[Expr], side: Flat, depth: Flat, tile: tuple[int, int], by: Multiplier, context: Context[Gpu]
) -> dict[Expr, Staging]:
    lay_out = functools.partial(by.lay_out, *tile)
    return {e: Staging.of(by.stored(e), side, depth, lay_out, context) for e in operands}


def both_sides(
    problem: Problem, by: Multiplier, depth: int, context: Context[Gpu]
) -> tuple[dict[Expr, Staging], dict[Expr, Staging]]:
    left = stagings(problem.contraction.left, problem.rows, problem.depth, (by.rows, depth), by, context)
    return left, stagings(problem.contraction.right, problem.columns, problem.depth, (by.columns, depth), by, context)


def stagers(
    emitter: Emitter, side: Mapping[Expr, Staging], thread: Expr, threads: int, stages: int
) -> dict[Expr, Stager]:
    return {operand: Stager(emitter, staging, thread, threads, stages) for operand, staging in side.items()}


def register_limit(threads: int, blocks: int = 1) -> int:
    return min(_MOST_REGISTERS, _REGISTER_FILE // (threads * blocks))


def starting_totals(emitter: Emitter, problem: Problem, fragment: Fragment) -> Fragment:
    statements = [a.statement for a in problem.contraction.accumulations]
    return fragment.holding(emitter, [(f"{s.target.name}_total", identity(s.op, s.target.dtype)) for s in statements])


def tiles_of(side: Mapping[Expr, Stager], stage: Expr) -> dict[Expr, Source]:
    return {operand: stager.tile(stage) for operand, stager in side.items()}


def step_of(
    problem: Problem, left: Mapping[Expr, Source], right: Mapping[Expr, Source], batch: Point, step: Expr, depth: int
) -> Step:
    whole, tail = divmod(problem.depth.extent, depth)
    return Step(left, right, batch, depth, tail, build.lt(step, whole) if tail else None)


@dataclass(frozen=True)
class StagedProduct(Product[Multiplier]):
    """All the threads stage the operands in shared memory, and all multiply."""

    @classmethod
    def of(cls, problem: Problem, by: Multiplier, depth: int, stages: int, context: Context[Gpu]) -> StagedProduct:
        return cls(problem, by, depth, stages, *both_sides(problem, by, depth, context))

    def __str__(self) -> str:
        copied = ", by cp.async" if any(s.asynchronous for s in self.stagings) else ""
        return f"{self.multiplier}, {self.stages} stage{'s' * (self.stages > 1)}{copied}"

    @property
    def shared_bytes(self) -> int:
        return sum(self.stages * staging.nbytes + 128 for staging in self.stagings)

    @property
    def total_registers(self) -> int:
        return words(self.problem.contraction) * self.multiplier.rows * self.multiplier.columns // self.threads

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
    def each_tile(self, emitter: Emitter, thread: Expr, shares: Shares) -> Iterator[tuple[BlockWork, Fragment]]:
        with shares() as share, self.compute(emitter, thread, share) as totals:
            yield share, totals

    @contextmanager
    def compute(self, emitter: Emitter, thread: Expr, share: BlockWork) -> Iterator[Fragment]:
        left, right = (stagers(emitter, side, thread, self.threads, self.stages) for side in (self.left, self.right))
        totals = starting_totals(emitter, self.problem, self.multiplier.fragment(emitter, thread))

        def transfers(step: Expr, stage: Expr) -> list[Transfer]:
            sides, k = ((left, share.row), (right, share.column)), build.mul(step, self.depth)
            return [
                stager.transfer(share.batch, first, k, stage, share.steps.inside)
                for side, first in sides
                for stager in side.values()
            ]

        limit, asynchronous = self.problem.depth.tiles(self.depth), any(s.asynchronous for s in self.stagings)
        steps = pipelined(emitter, share.steps.first, share.steps.count, limit, self.stages, asynchronous, transfers)
        with steps as (number, stage):
            step = step_of(self.problem, tiles_of(left, stage), tiles_of(right, stage), share.batch, number, self.depth)
            self.multiplier.multiply(emitter, thread, self.problem.contraction.accumulations, totals, step)
        yield totals
