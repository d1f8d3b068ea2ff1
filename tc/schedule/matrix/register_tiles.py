"""Multiplies on the ordinary units: a thread holds a small tile, and takes an outer product at each depth."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tc.analysis.contraction import Accumulation
from tc.ir import build
from tc.ir.dtypes import DType
from tc.ir.expr import Expr
from tc.loops import Address, Array, Barrier, Invoke, Primitive
from tc.schedule.builder import element
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.warps import WARP
from tc.schedule.matrix.multiplier import Source, Step
from tc.schedule.matrix.problem import operations
from tc.schedule.matrix.tiles import CHUNK_BYTES, Fragment, SharedTile, Strip, TileLayout, pointer

_PADDING = 4  # keeps lines aligned for vectors, and starts 8 successive ones in different banks
MOST_UNROLLED = 1200  # operations in the body of the loop over the depth
_MOST_READ = 440  # values in that body; the assembler would try to hold them all


@dataclass(frozen=True)
class RegisterTiles:
    rows: int
    columns: int
    threads: int
    lanes_across: int
    warps_across: int
    dtype: DType  # the widest accumulator's

    @classmethod
    def arrangements(cls, rows: int, columns: int, threads: int, dtype: DType) -> Iterator[RegisterTiles]:
        for lanes in (8, 4, 16, 2, 32, 1):
            for warps in (n for n in (1, 2, 4, 8, 16, 32) if n * WARP <= threads):
                if columns % (lanes * warps) == 0 and rows % (threads // (lanes * warps)) == 0:
                    yield cls(rows, columns, threads, lanes, warps, dtype)

    def __str__(self) -> str:
        return f"{self.down}x{self.across} in each thread's registers"

    @property
    def across(self) -> int:
        return self.columns // (self.lanes_across * self.warps_across)

    @property
    def down(self) -> int:
        return self.rows * self.lanes_across * self.warps_across // self.threads

    @property
    def operand_registers(self) -> int:
        return (self.down + self.across) * (3 if self.dtype.bytes > 4 else 1)

    def _run(self, count: int) -> int:
        return math.gcd(count, CHUNK_BYTES // max(4, self.dtype.bytes))

    def cycles(self, products: int) -> float:
        """A warp's read costs an issue slot, and a cycle of shared memory for each 128 bytes."""
        reads = [(self.down, WARP // self.lanes_across), (self.across, self.lanes_across)]
        shared = sum(count // self._run(count) * max(1, self._run(count) * lanes / WARP) for count, lanes in reads)
        return self.threads // WARP * (self.down * self.across * products / 4 + shared)

    def stored(self, operand: Expr) -> Expr:
        return operand

    def lay_out(self, length: int, depth: int, dtype: DType, along_depth: bool) -> TileLayout:
        padded = -length % 8 + _PADDING if along_depth else -length % 4
        return TileLayout(dtype, length, depth, False, padded)

    def fragment(self, emitter: Emitter, thread: Expr) -> Fragment:
        def strip(name: str, warp: Expr, lane: Expr, lanes: int, count: int) -> Strip:
            run = self._run(count)
            first = emitter.let(build.add(build.mul(warp, lanes * count // run), lane), name)
            return Strip(build.mul(first, run), count, run, lanes * run)

        lanes_down = WARP // self.lanes_across
        shape = [self.threads // WARP // self.warps_across, self.warps_across, lanes_down, self.lanes_across]
        warp_row, warp_column, lane_row, lane_column = build.unflatten(thread, shape)
        rows = strip("own_rows", warp_row, lane_row, lanes_down, self.down)
        columns = strip("own_columns", warp_column, lane_column, self.lanes_across, self.across)
        return Fragment(rows, columns, self.lanes_across, quads=False)

    def multiply(
        self, emitter: Emitter, thread: Expr, accumulations: Sequence[Accumulation], totals: Fragment, step: Step
    ) -> None:
        if step.is_whole is None or all(a.products for a in accumulations):
            self._terms(emitter, accumulations, totals, step, 0, step.depth)
            return
        # Zeros do nothing only to a sum of products.
        self._terms(emitter, accumulations, totals, step, 0, step.tail)
        with emitter.when(step.is_whole):
            self._terms(emitter, accumulations, totals, step, step.tail, step.depth)

    def _terms(
        self, emitter: Emitter, accumulations: Sequence[Accumulation], totals: Fragment, step: Step, lo: int, hi: int
    ) -> None:
        lengthwise = any(isinstance(t, SharedTile) and t.layout.along_depth for t in step.left.values())
        together = math.gcd(lo, hi, self._run(4)) if lengthwise else 1
        groups = (hi - lo) // together
        work = totals.size * together * operations(accumulations)
        read = together * (self.down * len(step.left) + self.across * len(step.right))
        most = max(1, min(MOST_UNROLLED // work, _MOST_READ // (read * len(accumulations))))
        unroll = max(n for n in range(1, most + 1) if groups % n == 0)
        with emitter.loop("k", lo // together, hi // together, unroll=0 if unroll == groups else unroll) as group:
            first = build.mul(group, together)
            left = _read(emitter, step.left, totals.rows, first, together)
            with emitter.loop("kk", 0, together, unroll=0) as k:
                right = _read(emitter, step.right, totals.columns, build.add(first, k), 1)
                with emitter.loop("i", 0, self.down, unroll=0) as i, emitter.loop("j", 0, self.across, unroll=0) as j:
                    operands = {e: element(a, build.add(build.mul(i, together), k)) for e, a in left.items()}
                    operands |= {e: element(a, j) for e, a in right.items()}
                    for accumulation, array in zip(accumulations, totals.arrays):
                        total = totals.cell(array, i, j)
                        emitter.assign(total, emitter.value(accumulation.step(total, {**step.batch, **operands})))

    def _left_layout(self, dtype: DType) -> TileLayout:
        return TileLayout(dtype, self.rows, self.columns, True, _PADDING)

    def left_bytes(self, dtype: DType) -> int:
        return self._left_layout(dtype).size * dtype.bytes

    def as_left(self, emitter: Emitter, fragment: Fragment, values: Array) -> Source:
        layout = self._left_layout(values.dtype)
        tile = SharedTile(emitter.shared(f"{values.name}_tile", values.dtype, layout.size), layout)
        with emitter.loop("i", 0, self.down, unroll=0) as i:
            offsets = [tile.offset(fragment.rows.at(i), fragment.columns.at(j)) for j in range(self.across)]
            emitter.write(tile.array, offsets, [fragment.cell(values, i, j) for j in range(self.across)])
        emitter.emit(Barrier())
        return tile


def _read(emitter: Emitter, tiles: Mapping[Expr, Source], strip: Strip, k: Expr, depth: int) -> dict[Expr, Array]:
    """Each operand over the strip and `depth` values from `k`, the latter fastest."""
    found = {}
    for operand, tile in tiles.items():
        assert isinstance(tile, SharedTile)
        offsets = [tile.offset(strip.at(n), build.add(k, d)) for n in range(strip.count) for d in range(depth)]
        part = found[operand] = emitter.registers(f"{tile.array.name}_part", operand.dtype, len(offsets))
        for run in emitter.runs(tile.array, offsets):
            if len(run) > 1 and run[0] % len(run) == 0 and run == list(range(run[0], run[0] + len(run))):
                copy = Primitive(f"tc_copy<{len(run) * operand.dtype.bytes}>", "cuda/base.cuh")
                source = pointer(emitter, tile.array, offsets[run[0]], is_generic=True)
                emitter.emit(Invoke(copy, (Address(part, build.const(run[0]), True), source)))
            else:
                for n in run:
                    emitter.assign(element(part, n), element(tile.array, offsets[n].expr()))
    return found
