"""Multiplies on Hopper's tensor cores: a warpgroup holds 64 rows of a tile, and `wgmma` reads shared memory itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tc.analysis.contraction import Accumulation
from tc.ir import build
from tc.ir.build import Linear, Operand
from tc.ir.dtypes import BF16, F16, I32, I64, U64, DType
from tc.ir.expr import Expr
from tc.loops import Address, Array, Intrinsic, Invoke, Primitive
from tc.options import Gpu, Options
from tc.schedule.emitter import Emitter
from tc.schedule.matrix.multiplier import Source, Step
from tc.schedule.matrix.tiles import CHUNK_BYTES, Fragment, TileLayout
from tc.schedule.matrix.warp_tiles import WarpTiles, instruction_depth

WARPGROUP = 128
PANEL = 64  # 16-bit elements in a line of a swizzled tile; also the rows of one instruction
SWIZZLE_BYTES = 128
ROWS = (64, 128)  # one warpgroup or two
COLUMNS = (64, 128, 256)  # that one instruction can have
_PATTERN_BYTES = 8 * SWIZZLE_BYTES  # after which the swizzle repeats
_MULTIPLY_ADDS_A_CYCLE = 2048  # on one multiprocessor
_SHARED_BYTES_A_CYCLE = 128


def is_wanted(matrix: DType | None, target: Gpu, options: Options) -> bool:
    return options.wgmma and target.capability == 90 and matrix in (F16, BF16)


def primitive(name: str) -> Primitive:
    return Primitive(f"tc_{name}", "cuda/hopper.cuh")


def invoke(emitter: Emitter, name: str, *args: Operand) -> None:
    emitter.emit(Invoke(primitive(name), tuple(map(build.as_expr, args))))


def own_warpgroup(emitter: Emitter, threads: int) -> Expr:
    """In a block of that many. All its threads ask together."""
    index = build.cast(Intrinsic(primitive("warpgroup"), (), I32), I64)
    return emitter.narrowed("warpgroup", index, threads // WARPGROUP)


PUBLISH = Invoke(primitive("fence_async_proxy"))  # after a thread's stores to a tile, and before the barrier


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

    def multiply(
        self, emitter: Emitter, thread: Expr, accumulations: Sequence[Accumulation], totals: Fragment, step: Step
    ) -> None:
        self.start(emitter, own_warpgroup(emitter, self.threads), accumulations, totals, step)
        self.wait(emitter, totals, 0)

    def start(
        self, emitter: Emitter, warpgroup: Expr, accumulations: Sequence[Accumulation], totals: Fragment, step: Step
    ) -> None:
        """Starts the products of a step, as one group."""
        left = {e: _operand(emitter, source, build.mul(warpgroup, PANEL)) for e, source in step.left.items()}
        right = {e: _operand(emitter, source, 0) for e, source in step.right.items()}
        for array in (*(source for source in step.left.values() if isinstance(source, Array)), *totals.arrays):
            invoke(emitter, f"wgmma_fence<{array.size}>", _whole(array))
        name = "wgmma_f16" if self.dtype is F16 else "wgmma_bf16"
        for k in range(0, step.depth, instruction_depth(self.dtype)):
            for accumulation, array in zip(accumulations, totals.arrays):
                for a, b in accumulation.products:
                    form = ", ".join([str(self.columns), *left[a].form, *right[b].form])
                    invoke(emitter, f"{name}<{form}>", _whole(array), left[a].at(k), right[b].at(k))
        invoke(emitter, "wgmma_commit")

    def wait(self, emitter: Emitter, totals: Fragment, pending: int) -> None:
        """For all groups but the latest `pending`."""
        for array in totals.arrays:
            invoke(emitter, f"wgmma_wait<{pending}, {totals.size}>", _whole(array))


def _whole(array: Array) -> Expr:
    return Address(array, build.const(0), True)


@dataclass(frozen=True)
class _Operand:
    """As `wgmma` is told of it."""

    form: tuple[str, ...]  # template arguments
    at: Callable[[int], Expr]  # the argument, for a depth


def _operand(emitter: Emitter, source: Source, first: Operand) -> _Operand:
    """From the row or column `first` on."""
    if isinstance(source, Array):
        return _Operand((), lambda k: Address(source, build.const(k // 4), False))  # 4 registers hold a depth of 16
    layout = source.layout
    assert isinstance(layout, PanelLayout)
    start = Address(source.array, (build.linear(source.stage) * layout.size + layout.corner(first, 0)).expr(), False)
    distances = build.const(layout.lines * SWIZZLE_BYTES), build.const(_PATTERN_BYTES)
    described = Intrinsic(primitive(f"matrix_descriptor<{SWIZZLE_BYTES}>"), (start, *distances), U64)
    descriptor = emitter.let(described, f"{source.array.name}_at")

    def at(k: int) -> Expr:
        """A descriptor's low bits are its address, in chunks."""
        return build.add(descriptor, layout.corner(0, k).constant * layout.dtype.bytes // CHUNK_BYTES)

    return _Operand(("false" if layout.along_depth else "true",), at)
