"""What sorting has in common between the devices.

A first launch turns each span of a row into a sorted run of entries, and keeps no more of them than there are places.
Later launches merge the runs, and the last one stores the positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tc.analysis import costs
from tc.ir import build, walk
from tc.ir.build import Operand
from tc.ir.dtypes import F32, F64, I32, I64, U32, U64
from tc.ir.expr import Expr, Var, extent
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Range, Reduce, is_sort, volume
from tc.loops import Address, Array, Element
from tc.schedule.emitter import Emitter, Point
from tc.schedule.rounding import ceiling
from tc.schedule.spans import Span, span_of

_FAR = 1 << 31  # keys in a row


@dataclass(frozen=True)
class Sort:
    """A kernel whose only statement is an `argsort`. Positions count from the start of its range."""

    kernel: Kernel
    statement: Reduce

    @classmethod
    def of(cls, kernel: Kernel) -> Sort | None:
        return cls(kernel, kernel.reductions[0]) if any(map(is_sort, kernel.phases)) else None

    @property
    def batch(self) -> list[Var]:
        return [a for a in self.statement.axes[:-1] if a.extent != 1]

    @property
    def rows(self) -> int:
        return extent(self.batch)

    @property
    def place(self) -> Var:
        return self.statement.axes[-1]

    @property
    def over(self) -> Range:
        return self.statement.ranges[0]

    @property
    def longest(self) -> int:
        least, most = self.over.index.bounds
        return max(1, min(volume([self.over]), most + 1 - least, 1 << 61))

    @property
    def keep(self) -> int:
        return min(self.place.extent, self.longest)

    @property
    def fills_rows(self) -> bool:
        """Whether rows are likely to be about as long as they can be. If not, runs would waste blocks and memory."""
        return self.over.constant or 8 * costs.likely_length(self.over) >= self.longest

    @property
    def words(self) -> int:
        """Of 64 bits, in an entry."""
        return 1 if self.statement.value.dtype.bits <= 32 and self.longest < _FAR else 2

    @property
    def key(self) -> Expr:
        """A float or a signed integer, half as wide as an entry."""
        key = self.statement.value
        signed = (I32, I64)[self.words - 1]
        if key.dtype.is_float:
            return build.cast(key, (F32, F64)[self.words - 1])
        if key.dtype is (U32, U64)[self.words - 1]:
            key = build.op("xor", key, build.const(1 << signed.bits - 1, key.dtype))
        return build.cast(key, signed)

    def row(self, emitter: Emitter, point: Point) -> Span:
        """The keys of the row at `point`."""
        span = span_of(emitter, self.over, point)
        return Span(span.index, span.start, emitter.let(build.op("min", span.count, self.longest), "keys"))

    def number(self, point: Point) -> Expr:
        """Of the row."""
        total: Expr = build.const(0)
        for a in self.batch:
            total = build.add(build.mul(total, a.extent), point[a])
        return total

    def position(self, entries: Array, slot: Operand) -> Expr:
        word = Element(entries, build.add(build.mul(slot, self.words), self.words - 1))
        return word if self.words == 2 else build.cast(build.cast(word, I32), I64)

    def result(self, point: Point, place: Expr, index: Expr) -> Output:
        """The store of one place."""
        output = self.kernel.output(self.statement)
        subscripts = [*walk.rewrite_all(output.subscripts[:-1], given=point), place]
        needed = walk.substitute(output.predicate, {**point, self.place: place})
        return output.with_expressions([index, needed, *subscripts])

    def describe(self) -> str:
        kept = "" if self.keep == self.longest else f"the least {self.keep} of "
        return f"{kept}{self.longest} keys" if self.over.constant else f"{kept}each row's keys"


@dataclass(frozen=True)
class Runs:
    """For each `span` keys of each row, the least in order. They lie in `array`, unless a row is a single run."""

    sort: Sort
    span: int
    array: Array | None

    @classmethod
    def of(cls, sort: Sort, span: int) -> Runs:
        plain = cls(sort, min(span, sort.longest), None)
        if plain.count == 1:
            return plain
        size = sort.rows * plain.pitch * sort.words
        return cls(sort, span, Array(f"{sort.statement.target.name}_runs", I64, size, "global"))

    @property
    def count(self) -> int:
        return ceiling(self.sort.longest, self.span)

    @property
    def width(self) -> int:
        return min(self.sort.keep, self.span)

    @property
    def places(self) -> int:
        """That a launch writes for each run. The last one fills those past the end too."""
        return self.width if self.array else self.sort.place.extent

    @property
    def pitch(self) -> int:
        before = self.count - 1
        return before * self.width + min(self.width, self.sort.longest - before * self.span)

    def covered(self, row: Span, run: Operand) -> Expr:
        """How many keys the run is made from."""
        return clamped(build.sub(row.count, build.mul(run, self.span)), self.span)

    def length(self, row: Span, run: Operand) -> Expr:
        return build.op("min", self.covered(row, run), self.width)

    def address(self, point: Point, run: Operand, place: Operand = 0, written: bool = False) -> Address:
        assert self.array is not None
        slot = build.add(build.mul(self.sort.number(point), self.pitch), build.mul(run, self.width), place)
        return Address(self.array, build.mul(slot, self.sort.words), written)

    def pair(self, point: Point, row: Span, merged: Expr) -> Sequence[Expr]:
        """The address and length of each of the two runs that become the run `merged`."""
        runs = [build.add(build.mul(merged, 2), n) for n in range(2)]
        return [e for run in runs for e in (self.address(point, run), self.length(row, run))]


def clamped(value: Expr, most: Operand) -> Expr:
    return build.op("min", build.op("max", value, 0), most)
