"""A contraction as a batch of matrix products: each group of axes is flattened, in the order that memory favours."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tc.analysis.contraction import Accumulation, Contraction
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Op, Var, extent, extents
from tc.ir.kernel import Output
from tc.schedule.emitter import Emitter, Point
from tc.schedule.memory import Memory
from tc.schedule.rounding import ceiling

_DEEP = 64  # from this depth on, reading an operand costs more than writing the result


@dataclass(frozen=True)
class Flat:
    """Axes taken as one, the last fastest."""

    axes: tuple[Var, ...]

    @property
    def extent(self) -> int:
        return extent(self.axes)

    def tiles(self, length: int) -> int:
        return ceiling(self.extent, length)

    def point(self, position: Expr) -> Point:
        return dict(zip(self.axes, build.unflatten(position, extents(self.axes))))

    def named(self, emitter: Emitter, position: Expr) -> Point:
        return {axis: emitter.let(at, axis.name) for axis, at in zip(self.axes, self.point(position).values())}

    def clamped(self, position: Expr, run: int = 1) -> Expr:
        """For the start of an aligned run. Padding repeats the last run, so it reads only what the program reads."""
        return build.mul(build.op("min", build.div(position, run), self.extent // run - 1), run)


@dataclass(frozen=True)
class Problem:
    contraction: Contraction
    batch: Flat
    rows: Flat
    columns: Flat
    depth: Flat
    may_split: bool = False  # whether split-K is still to be decided

    @classmethod
    def of(cls, contraction: Contraction, outputs: Sequence[Output], memory: Memory, may_split: bool) -> Problem:
        """The columns are the side along which the result is contiguous."""
        largest = max(outputs, key=lambda output: output.tensor.nbytes)
        written = _spacing(largest.written, memory)
        if min(map(written, contraction.rows)) < min(map(written, contraction.columns)):
            contraction = contraction.transposed()

        def side(axes: Sequence[Var], operands: Sequence[Expr]) -> Flat:
            read = _spacing(main_access(*operands), memory)
            order = sorted(axes, key=written, reverse=True)
            if written(order[-1]) > 1 or extent(contraction.depth) >= _DEEP:
                order.sort(key=lambda axis: read(axis) == 1)
            return Flat(tuple(order))

        rows, columns = side(contraction.rows, contraction.left), side(contraction.columns, contraction.right)
        return cls(contraction, Flat(contraction.batch), rows, columns, _depth_order(contraction, memory), may_split)

    @property
    def points(self) -> int:
        return self.batch.extent * self.rows.extent * self.columns.extent


def operations(accumulations: Sequence[Accumulation]) -> int:
    """For each term of each result."""
    return sum(len(a.products) or 2 for a in accumulations)


def words(contraction: Contraction) -> int:
    """Registers for each point of the result."""
    return sum(max(1, a.statement.target.dtype.bytes // 4) for a in contraction.accumulations)


def main_access(*operands: Expr) -> Load | None:
    """The load that varies over the most points."""

    def reach(load: Load) -> tuple[int, int]:
        ranges = [var.within for var in walk.variables(load) if var.within]
        return math.prod(hi - lo for lo, hi in ranges), load.tensor.size

    return max(walk.loads(*operands), key=reach, default=None)


def spacing(access: Load | None, axis: Var, memory: Memory) -> float:
    """Elements between neighbours along `axis`; infinite if they are not evenly spaced, or are one element."""
    if access and access.subscripts and isinstance(last := access.subscripts[-1], Op) and last.name == "div":
        numerator, count = last.args[0], build.known(last.args[1])
        if numerator is axis and count:  # several are packed in one element
            return abs(memory.place(access.tensor).strides[-1] / count)
    return abs((access and memory.stride(access, axis)) or math.inf)


def _spacing(access: Load | None, memory: Memory) -> Callable[[Var], float]:
    return lambda axis: spacing(access, axis, memory)


def _depth_order(contraction: Contraction, memory: Memory) -> Flat:
    """Follows an operand that is contiguous along the depth, and of two the larger."""

    def claim(access: Load | None) -> tuple[bool, int]:
        contiguous = any(spacing(access, axis, memory) == 1 for axis in contraction.depth)
        return contiguous, access.tensor.nbytes if access else 0

    leader = max((main_access(*contraction.left), main_access(*contraction.right)), key=claim)
    return Flat(tuple(sorted(contraction.depth, key=_spacing(leader, memory), reverse=True)))
