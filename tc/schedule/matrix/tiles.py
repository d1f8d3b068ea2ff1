"""How a tile lies in shared memory, and how one is spread over the registers of a block's threads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tc.analysis.monoids import Monoid
from tc.ir import build, walk
from tc.ir.build import Linear, Operand
from tc.ir.dtypes import I64, DType
from tc.ir.expr import Expr
from tc.loops import Address, Array, Element, Intrinsic, Primitive
from tc.schedule.builder import element
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.warps import shuffled

CHUNK_BYTES = 16  # the widest access, and the unit of a swizzle
_CHUNKS_ACROSS_BANKS = 8
_BEYOND, _IN_STAGE = (Primitive(name, "cuda/pointers.cuh") for name in ("tc_beyond", "tc_in_stage"))


def pointer(emitter: Emitter, array: Array, offset: Linear, written: bool = False, is_generic: bool = False) -> Expr:
    """An address with its stage, and the part that unrolling makes constant, kept apart: accesses share the rest.

    A plain load takes a generic pointer, and for that the stage stays in the index.
    """
    fixed = Linear({t: f for t, f in offset.terms.items() if emitter.unrolled.issuperset(walk.variables(t))})
    fixed += Linear({}, offset.constant if fixed.terms else 0)
    stage = Linear({t: f for t, f in offset.terms.items() if t in emitter.stages and not is_generic})
    address = Address(array, (offset - fixed - stage).expr(), written)
    if stage.terms:
        return Intrinsic(_IN_STAGE, (address, stage.expr(), fixed.expr()), I64)
    return Intrinsic(_BEYOND, (address, fixed.expr()), I64) if fixed.terms else address


@dataclass(frozen=True)
class TileLayout:
    """`length` rows or columns by `depth`, as lines that run along one of the two."""

    dtype: DType
    length: int
    depth: int
    along_depth: bool
    padding: int = 0  # elements after each line
    swizzled: bool = False  # a line's chunks are permuted, so that one chunk of 8 successive lines covers every bank
    alignment: int = 128  # in bytes

    @property
    def pitch(self) -> int:
        return (self.depth if self.along_depth else self.length) + self.padding

    @property
    def size(self) -> int:
        return self.pitch * (self.length if self.along_depth else self.depth)

    def offset(self, position: Operand, k: Operand) -> Linear:
        line, place = (position, k) if self.along_depth else (k, position)
        if not self.swizzled:
            return build.linear(line) * self.pitch + build.linear(place)
        chunk = CHUNK_BYTES // self.dtype.bytes
        period = min(self.pitch // chunk, _CHUNKS_ACROSS_BANKS)
        key = build.mod(build.div(line, _CHUNKS_ACROSS_BANKS // period), period)
        moved = build.op("xor", build.mod(build.div(place, chunk), period), key)
        start = build.linear(build.div(place, chunk * period)) * period + build.linear(moved)
        return build.linear(line) * self.pitch + start * chunk + build.linear(build.mod(place, chunk))


@dataclass(frozen=True)
class SharedTile:
    """One stage of an array of tiles."""

    array: Array
    layout: TileLayout
    stage: Operand = 0

    def offset(self, position: Operand, k: Operand) -> Linear:
        return build.linear(self.stage) * self.layout.size + self.layout.offset(position, k)


@dataclass(frozen=True)
class Strip:
    """The `count` rows, or columns, of a tile that a thread holds: runs of `run` neighbours, `gap` apart."""

    first: Expr
    count: int
    run: int
    gap: int

    def at(self, n: Operand) -> Expr:
        return build.add(self.first, build.mul(build.div(n, self.run), self.gap), build.mod(n, self.run))


@dataclass(frozen=True)
class Fragment:
    """A thread's part of a tile of results, with an array of registers for each reduction."""

    rows: Strip
    columns: Strip
    lanes_across: int  # adjacent lanes that hold the same rows
    quads: bool  # registers come as the tensor cores give them: 2 rows by 2 columns at a time
    arrays: tuple[Array, ...] = ()

    @property
    def size(self) -> int:
        return self.rows.count * self.columns.count

    def cell(self, array: Array, i: Operand, j: Operand) -> Element:
        if not self.quads:
            return element(array, build.add(build.mul(i, self.columns.count), j))
        quad = build.add(build.mul(build.div(i, 2), self.columns.count // 2), build.div(j, 2))
        return element(array, build.add(build.mul(quad, 4), build.mul(build.mod(i, 2), 2), build.mod(j, 2)))

    def holding(self, emitter: Emitter, initial: list[tuple[str, Expr]]) -> Fragment:
        """With a new array for each name and value."""
        return replace(self, arrays=tuple(filled(emitter, name, self.size, value) for name, value in initial))

    def widened(self, emitter: Emitter, run: int) -> Fragment:
        """Has the lanes that share rows trade values, until each holds `run` neighbours, for wide stores."""
        columns, mask = self.columns, 1
        while self.quads and columns.run < run and mask < self.lanes_across and columns.count % (2 * columns.run) == 0:
            odd = emitter.let(build.mod(build.div(columns.first, columns.run), 2), "odd")
            self._trade(emitter, columns.run, build.eq(odd, 1), mask)
            moved = build.add(columns.first, build.mul(odd, columns.gap - columns.run))
            first = build.mul(emitter.let(build.div(moved, 2 * columns.run), "run"), 2 * columns.run)
            columns, mask = Strip(first, columns.count, 2 * columns.run, 2 * columns.gap), 2 * mask
        return replace(self, columns=columns)

    def _trade(self, emitter: Emitter, run: int, odd: Expr, mask: int) -> None:
        """Of each two runs, the even lane gives away its second and the odd lane its first."""
        with (
            emitter.loop("i", 0, self.rows.count, unroll=0) as i,
            emitter.loop("j", 0, self.columns.count // 2, unroll=0) as n,
        ):
            j = build.add(build.mul(build.div(n, run), 2 * run), build.mod(n, run))
            for array in self.arrays:
                first, second = self.cell(array, i, j), self.cell(array, i, build.add(j, run))
                received = emitter.let(shuffled(build.select(odd, first, second), mask), "received")
                emitter.assign(first, build.select(odd, received, first))
                emitter.assign(second, build.select(odd, second, received))


def filled(emitter: Emitter, name: str, size: int, value: Expr) -> Array:
    array = emitter.registers(name, value.dtype, size)
    with emitter.loop("i", 0, size, unroll=0) as i:
        emitter.assign(element(array, i), value)
    return array


def assign_all(emitter: Emitter, cells: Sequence[Element], values: Sequence[Expr]) -> None:
    """All at once: a value may read any of the cells."""
    values = emitter.values(values)
    for cell, value in zip(cells, [emitter.let(value, "next") for value in values] if cells[1:] else values):
        emitter.assign(cell, value)


def merge_lanes(emitter: Emitter, monoid: Monoid, cells: Sequence[Element], masks: Iterable[int]) -> None:
    """Leaves the lanes whose numbers differ only in `masks` with the state of them all."""
    for mask in masks:
        other = tuple(emitter.let(shuffled(cell, mask), "other") for cell in cells)
        assign_all(emitter, cells, monoid.merge(tuple(cells), other))
