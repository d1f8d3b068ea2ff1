"""Multiplies on the tensor cores: a warp holds a tile, reads operands by `ldmatrix` and accumulates by `mma.sync`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tc.analysis.contraction import Accumulation, unwidened
from tc.ir import build
from tc.ir.dtypes import BF16, F16, F32, I8, U8, U32, DType
from tc.ir.expr import Expr
from tc.loops import Address, Array, Intrinsic, Invoke, Primitive
from tc.schedule.builder import element
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.warps import WARP
from tc.schedule.matrix.multiplier import Source, Step
from tc.schedule.matrix.tiles import CHUNK_BYTES, Fragment, SharedTile, Strip, TileLayout, pointer

MMA_HEADER = "cuda/mma.cuh"
SIDE = 16  # rows of one instruction, and columns of two
_SUFFIXES = {F16: "f16", BF16: "bf16", F32: "tf32", I8: "s8", U8: "u8"}
_SWIZZLED_ADDRESSES = 12  # registers; the chunks of a line are no constant distance apart
_MULTIPLY_ADDS_A_CYCLE = 1280  # of 16 bits, on one multiprocessor


def instruction_depth(dtype: DType) -> int:
    return 2 * CHUNK_BYTES // dtype.bytes


@dataclass(frozen=True)
class WarpTiles:
    rows: int
    columns: int
    threads: int
    warps_across: int
    dtype: DType  # of the operands; `float` is rounded to tf32, and `int8` stands for `uint8` too

    @classmethod
    def arrangements(cls, rows: int, columns: int, threads: int, dtype: DType) -> Iterator[WarpTiles]:
        for warps in (n for n in (1, 2, 4, 8, 16, 32) if n * WARP <= threads):
            if columns % (warps * SIDE) == 0 and rows % (threads // WARP // warps * SIDE) == 0:
                yield cls(rows, columns, threads, warps, dtype)

    def __str__(self) -> str:
        return f"{self.down}x{self.across} in each warp by mma.sync on {_SUFFIXES[self.dtype]}"

    @property
    def across(self) -> int:
        return self.columns // self.warps_across

    @property
    def down(self) -> int:
        return self.rows * self.warps_across * WARP // self.threads

    @property
    def operand_registers(self) -> int:
        return (self.down + self.across) // 4 + _SWIZZLED_ADDRESSES

    def cycles(self, products: int) -> float:
        arithmetic = self.rows * self.columns * products * self.dtype.bytes / 2 / _MULTIPLY_ADDS_A_CYCLE
        shared = self.threads // WARP * (self.down + self.across) * self.dtype.bytes / 128
        return max(arithmetic, shared) + min(arithmetic, shared) / 4

    def stored(self, operand: Expr) -> Expr:
        if self.dtype is I8:
            return unwidened(operand)
        return operand if self.dtype is F32 else build.cast(unwidened(operand, self.dtype), self.dtype)

    def lay_out(self, length: int, depth: int, dtype: DType, along_depth: bool) -> TileLayout:
        if dtype is F32 and not along_depth:  # read by single words: 8 neighbours from each of 4 lines
            return TileLayout(dtype, length, depth, along_depth, padding=8)
        if dtype.bytes == 1 and not along_depth:  # `ldmatrix` cannot transpose bytes
            return TileLayout(dtype, length, depth, True, padding=CHUNK_BYTES)
        chunks = (depth if along_depth else length) * dtype.bytes // CHUNK_BYTES
        if chunks in (2, 4) or chunks % 8 == 0:
            return TileLayout(dtype, length, depth, along_depth, swizzled=True)
        return TileLayout(dtype, length, depth, along_depth, padding=CHUNK_BYTES // dtype.bytes)

    def _corner(self, thread: Expr) -> tuple[Expr, Expr]:
        """The first row and column of the thread's warp."""
        warp = build.div(thread, WARP)
        row, column = build.div(warp, self.warps_across), build.mod(warp, self.warps_across)
        return build.mul(row, self.down), build.mul(column, self.across)

    def fragment(self, emitter: Emitter, thread: Expr) -> Fragment:
        row, column = self._corner(thread)
        row = emitter.let(build.add(row, build.mod(build.div(thread, 4), 8)), "own_rows")
        pair = emitter.let(build.add(build.div(column, 2), build.mod(thread, 4)), "own_columns")
        rows, columns = Strip(row, self.down // 8, 1, 8), Strip(build.mul(pair, 2), self.across // 4, 2, 8)
        return Fragment(rows, columns, lanes_across=4, quads=True)

    def multiply(
        self, emitter: Emitter, thread: Expr, accumulations: Sequence[Accumulation], totals: Fragment, step: Step
    ) -> None:
        row, column = self._corner(thread)
        slices = step.depth // instruction_depth(self.dtype)
        with emitter.loop("k", 0, slices, unroll=0) as k:
            left = {e: self._read(emitter, thread, tile, row, k, True) for e, tile in step.left.items()}
            right = {e: self._read(emitter, thread, tile, column, k, False) for e, tile in step.right.items()}
            with (
                emitter.loop("i", 0, self.down // SIDE, unroll=0) as i,
                emitter.loop("j", 0, self.across // 8, unroll=0) as j,
            ):
                for accumulation, array in zip(accumulations, totals.arrays):
                    total = Address(array, totals.cell(array, build.mul(i, 2), build.mul(j, 2)).offset, True)
                    for a, b in accumulation.products:
                        square = i if isinstance(step.left[a], SharedTile) else build.add(build.mul(i, slices), k)
                        first = Address(left[a], build.mul(square, 4), False)
                        second = Address(right[b], build.mul(j, 2), False)
                        emitter.emit(Invoke(self._instruction(a, b), (total, first, second)))

    def _instruction(self, left: Expr, right: Expr) -> Primitive:
        types = [self.stored(left).dtype, self.stored(right).dtype] if self.dtype is I8 else [self.dtype]
        return Primitive("_".join(["tc_mma", *(_SUFFIXES[dtype] for dtype in types)]), MMA_HEADER)

    def _read(self, emitter: Emitter, thread: Expr, tile: Source, first: Expr, slice_: Expr, is_left: bool) -> Array:
        """Four registers for each 16 rows or columns. They are quarters: two halves of the side by two of the depth."""
        if isinstance(tile, Array):
            return tile
        count, half = (self.down if is_left else self.across) // SIDE, instruction_depth(self.dtype) // 2
        part = emitter.registers(f"{tile.array.name}_part", U32, 4 * count)

        def corner(n: Expr, quarter: Expr) -> tuple[Expr, Expr]:
            low, high = build.mod(quarter, 2), build.div(quarter, 2)
            side, depth = (low, high) if is_left else (high, low)
            position = build.add(first, build.mul(n, SIDE), build.mul(side, 8))
            return position, build.mul(build.add(build.mul(slice_, 2), depth), half)

        by_words = self.dtype is F32 and not tile.layout.along_depth
        if not by_words:
            with emitter.loop("n", 0, count, unroll=0) as n:
                position, k = corner(n, build.mod(build.div(thread, 8), 4))
                line = build.mod(thread, 8)
                at = (build.add(position, line), k) if tile.layout.along_depth else (position, build.add(k, line))
                load = Primitive(f"tc_ldmatrix{'' if tile.layout.along_depth else '_trans'}<4>", MMA_HEADER)
                source = pointer(emitter, tile.array, tile.offset(*at))
                emitter.emit(Invoke(load, (Address(part, build.mul(n, 4), True), source)))
        if self.dtype is F32:
            with emitter.loop("n", 0, 4 * count, unroll=0) as n:
                value: Expr = Intrinsic(Primitive("tc_float_from_bits", "scalar.h"), (element(part, n),), F32)
                if by_words:
                    position, k = corner(build.div(n, 4), build.mod(n, 4))
                    at = build.add(position, build.mod(build.div(thread, 4), 8)), build.add(k, build.mod(thread, 4))
                    value = element(tile.array, tile.offset(*at).expr())
                emitter.assign(element(part, n), Intrinsic(Primitive("tc_to_tf32", MMA_HEADER), (value,), U32))
        return part

    def left_bytes(self, dtype: DType) -> int:
        return 0

    def as_left(self, emitter: Emitter, fragment: Fragment, values: Array) -> Source:
        """For 16 bits, where two tiles of results side by side have the very layout of a left operand."""
        packed = emitter.registers(f"{values.name}_packed", U32, values.size // 2)
        pack = Primitive(f"tc_pack_{_SUFFIXES[self.dtype]}", MMA_HEADER)
        with emitter.loop("n", 0, packed.size, unroll=0) as n:
            pair = element(values, build.mul(n, 2)), element(values, build.add(build.mul(n, 2), 1))
            emitter.assign(element(packed, n), Intrinsic(pack, pair, U32))
        return packed
