"""Multiplies on Hopper's matrix units: a warpgroup holds 64 rows of a tile, and `wgmma` reads shared memory itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tc.ir import build
from tc.ir.build import Linear, Operand
from tc.ir.contraction import Accumulation
from tc.ir.dtypes import F16, U64, DType
from tc.ir.expr import Expr
from tc.loops import Address, Intrinsic, Invoke, Primitive
from tc.schedule.emitter import Emitter
from tc.schedule.matrix.tiles import CHUNK_BYTES, Fragment, SharedTile, TileLayout
from tc.schedule.matrix.warp_tiles import WarpTiles, instruction_depth

WARPGROUP = 128
PANEL = 64  # 16-bit elements in a line of a swizzled tile; also the rows of one instruction
SWIZZLE_BYTES = 128
COLUMNS = (64, 128, 256)  # that one instruction can have
_PATTERN_BYTES = 8 * SWIZZLE_BYTES  # after which the swizzle repeats
_MULTIPLY_ADDS_A_CYCLE = 2048  # on one multiprocessor
_SHARED_BYTES_A_CYCLE = 128


def hopper(name: str) -> Primitive:
    return Primitive(f"tc_{name}", "cuda/hopper.cuh")


def invoke(emitter: Emitter, name: str, *args: Operand) -> None:
    emitter.emit(Invoke(hopper(name), tuple(arg if isinstance(arg, Expr) else build.const(arg) for arg in args)))


@dataclass(frozen=True)
class PanelLayout(TileLayout):
    """The lines are cut into pieces of `PANEL`. The first pieces of all lines make one swizzled panel, and so on."""

    swizzled: bool = True
    alignment: int = _PATTERN_BYTES

    @property
    def lines(self) -> int:
        return self.length if self.along_depth else self.depth

    def offset(self, position: Operand, k: Operand) -> Linear:
        line, place = (position, k) if self.along_depth else (k, position)
        panel = TileLayout(self.dtype, self.lines, PANEL, along_depth=True, swizzled=True)
        return build.linear(build.div(place, PANEL)) * panel.size + panel.offset(line, build.mod(place, PANEL))

    def corner(self, position: Operand, k: Operand) -> Linear:
        """The `offset` of a point whose line is a multiple of 8, which the swizzle leaves in place."""
        line, place = (position, k) if self.along_depth else (k, position)
        panel = build.linear(build.div(place, PANEL)) * self.lines
        return (panel + build.linear(line)) * PANEL + build.linear(build.mod(place, PANEL))


@dataclass(frozen=True)
class WarpgroupTiles(WarpTiles):
    """The totals lie as `mma.sync` would leave them in warps that each span all the columns."""

    @classmethod
    def of(cls, rows: int, columns: int, dtype: DType) -> WarpgroupTiles:
        return cls(rows, columns, rows // PANEL * WARPGROUP, 1, dtype)

    def __str__(self) -> str:
        return f"{PANEL}x{self.columns} in each warpgroup by wgmma on {self.dtype}"

    def cycles(self, products: int) -> float:
        read = self.rows // PANEL * (PANEL + self.columns) * self.dtype.bytes
        return products * max(self.rows * self.columns / _MULTIPLY_ADDS_A_CYCLE, read / _SHARED_BYTES_A_CYCLE)

    def lay_out(self, length: int, depth: int, dtype: DType, along_depth: bool) -> TileLayout:
        return PanelLayout(dtype, length, depth, along_depth)

    def start(
        self,
        emitter: Emitter,
        warpgroup: Expr,
        accumulations: Sequence[Accumulation],
        totals: Fragment,
        tiles: tuple[dict[Expr, SharedTile], dict[Expr, SharedTile]],
    ) -> None:
        """Starts the products of one step's left and right tiles, as one group."""
        left = {e: _Operand.of(emitter, tile, build.mul(warpgroup, PANEL)) for e, tile in tiles[0].items()}
        right = {e: _Operand.of(emitter, tile, 0) for e, tile in tiles[1].items()}
        sums = [Address(array, build.const(0), True) for array in totals.arrays]
        for total in sums:
            invoke(emitter, f"wgmma_fence<{totals.size}>", total)
        name, unit = "wgmma_f16" if self.dtype is F16 else "wgmma_bf16", instruction_depth(self.dtype)
        for k in range(0, next(iter(left.values())).layout.depth, unit):
            for accumulation, total in zip(accumulations, sums):
                for a, b in accumulation.products:
                    form = f"{self.columns}, {left[a].transposed}, {right[b].transposed}"
                    invoke(emitter, f"{name}<{form}>", total, left[a].at(k), right[b].at(k))
        invoke(emitter, "wgmma_commit")

    def wait(self, emitter: Emitter, totals: Fragment, pending: int) -> None:
        """For all groups but the latest `pending`."""
        for array in totals.arrays:
            invoke(emitter, f"wgmma_wait<{pending}, {totals.size}>", Address(array, build.const(0), True))


@dataclass(frozen=True)
class _Operand:
    """A tile, from some row or column on, as `wgmma` is told of it."""

    layout: PanelLayout
    descriptor: Expr

    @classmethod
    def of(cls, emitter: Emitter, tile: SharedTile, first: Operand) -> _Operand:
        layout = tile.layout
        assert isinstance(layout, PanelLayout)
        start = Address(tile.array, (build.linear(tile.stage) * layout.size + layout.corner(first, 0)).expr(), False)
        distances = build.const(layout.lines * SWIZZLE_BYTES), build.const(_PATTERN_BYTES)
        descriptor = Intrinsic(hopper(f"matrix_descriptor<{SWIZZLE_BYTES}>"), (start, *distances), U64)
        return cls(layout, emitter.let(descriptor, f"{tile.array.name}_at"))

    @property
    def transposed(self) -> str:
        return "false" if self.layout.along_depth else "true"

    def at(self, k: int) -> Expr:
        """A descriptor's low bits are its address, in chunks."""
        return build.add(self.descriptor, self.layout.corner(0, k).constant * self.layout.dtype.bytes // CHUNK_BYTES)
