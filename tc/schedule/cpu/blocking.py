"""Chooses a contraction's orientation, tiles and micro-kernel, by a rough count of cycles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tc.ir import build, walk
from tc.ir.contraction import Contraction, extent
from tc.ir.dtypes import DType
from tc.ir.expr import Expr, Load, Var
from tc.ir.kernel import Kernel
from tc.options import Cpu
from tc.schedule.context import Context
from tc.schedule.cpu import tiles
from tc.schedule.cpu.contractions import Packed, finished, packing
from tc.schedule.cpu.maps import BoxMap
from tc.schedule.cpu.tiles import Span, Tiling, ceiling, rounded_up
from tc.schedule.cpu.vectors import VectorEmitter

# Sizes in bytes, for caches of 32 KiB and 512 KiB, which few processors fall short of.
_PANEL = 96 << 10  # of the right operands
_TOTALS = 144 << 10
_SHALLOW_TOTALS = 24 << 10  # where the depth is so small that writing the totals is much of the work
_SMALL_OPERAND = 32 << 10
_DEPTH = 256
_TASK_TERMS = 1 << 19
_ENOUGH_TASKS = 16
_FEWEST_ROWS = 96  # that a box is cut down to for the sake of more tasks

_Micro = tuple[float, int, int]  # a micro-kernel's cost, rows and vectors


def choose(kernel: Kernel, context: Context[Cpu], contraction: Contraction) -> tuple[Packed, float]:
    """The mapping, and its cycles for each term."""
    sides = (_Orientation(kernel, context, c) for c in (contraction, contraction.transposed()))
    return min((found for side in sides for found in side.candidates()), key=lambda found: found[1])


def _spans(*tilings: Tiling) -> list[Span]:
    return [Span(index, build.const(0), build.const(size)) for t in tilings for index, size in t.sizes.items()]


def _padded(tiling: Tiling, unit: int) -> float:
    """The points computed for each that is wanted, when a box's are rounded up to a multiple of `unit`."""
    cut = [(index.extent, size) for index, size in tiling.sizes.items() if index.extent % size]
    length, size = cut[0] if cut else (1, 1)
    rest = tiling.size // size
    return (length // size * rounded_up(tiling.size, unit) + rounded_up(length % size * rest, unit)) / (length * rest)


class _Orientation:
    def __init__(self, kernel: Kernel, context: Context[Cpu], contraction: Contraction) -> None:
        self.kernel, self.context, self.contraction = kernel, context, contraction
        self.emitter = VectorEmitter(kernel, context)
        self.depth = self._ordered(contraction.depth, [*contraction.left, *contraction.right])
        self.in_place = frozenset(filter(self._serves_in_place, contraction.left))
        self.total_bytes = sum(a.statement.target.dtype.bytes for a in contraction.accumulations)

    def _ordered(self, axes: Sequence[Var], operands: Sequence[Expr]) -> list[Var]:
        return [span.index for span in self.emitter.in_memory_order(map(Span.whole, axes), walk.loads(*operands))]

    def _serves_in_place(self, operand: Expr) -> bool:
        if not isinstance(operand, Load) or walk.loads(*operand.subscripts) or walk.has_checks(operand):
            return False
        strides = [self.emitter.stride(operand, index) for index in self.depth]
        if None in strides:
            return False
        return abs(strides[-1] or 0) <= 16 or operand.tensor.nbytes <= _SMALL_OPERAND

    def _micro_kernels(self) -> Iterator[_Micro]:
        """With the cycles for one step of the depth."""
        c = self.contraction
        general = [a for a in c.accumulations if a.value is not None]
        stand_ins = {operand: Var("operand", operand.dtype) for operand in (*c.left, *c.right)}
        work: float = sum(len(a.products) for a in c.accumulations)
        work += sum(0.6 * (1 + tiles.expression_work(walk.substitute(a.value, stand_ins))) for a in general if a.value)
        spare = self.context.target.vector_registers - len(c.left) - 2 * bool(general)
        for height in range(1, 9):
            for registers in range(1, 5):
                if (height * len(c.accumulations) + len(c.right)) * registers <= spare or height == registers == 1:
                    loads = height * len(c.left) + registers * len(c.right)
                    yield max(height * registers * work / 2, loads / 2, 4.8) + 0.06 * loads, height, registers

    def candidates(self) -> Iterator[tuple[Packed, float]]:
        c, lanes, tile = self.contraction, self.emitter.lanes, self.context.options.tile
        micro_kernels = list(self._micro_kernels())
        widths = [min(tile[1], 1024)] if tile else [48, 64, 96, 128, 192, 256, 384]
        tilings = [Tiling.of(c.columns, width, 3 * lanes if width % 3 == 0 else 2 * lanes) for width in widths]
        tilings = list({t.size: t for t in tilings}.values())
        pack_left, pack_right, epilogue = self._map_cycles(tilings[len(tilings) // 2])
        for columns in tilings:
            depth, capacity = self._depth_and_rows(columns)
            cycles, height, registers = min(self._cycles(micro, capacity, columns, depth) for micro in micro_kernels)
            rows = Tiling.of(c.rows, capacity, height)
            batch = Tiling.of(c.batch, _TASK_TERMS // (rows.size * columns.size * extent(c.depth)))
            total = cycles + pack_left / columns.size + pack_right / rows.size + epilogue / extent(c.depth)
            mapping = Packed(
                self.kernel, self.context, c, batch, rows, columns, depth, self.in_place, height, registers
            )
            few = mapping.tasks.count < _ENOUGH_TASKS and self.kernel.points * extent(c.depth) > 2 * _TASK_TERMS
            yield mapping, total * (1 + few * 0.3 / mapping.tasks.count)

    def _cycles(self, micro: _Micro, capacity: int, columns: Tiling, depth: Tiling) -> _Micro:
        """From the cycles for a step to those for each term that is wanted."""
        step, height, registers = micro
        width = registers * self.emitter.lanes
        padding = _padded(Tiling.of(self.contraction.rows, capacity, height), height) * _padded(columns, width)
        return padding * (step + (12 + 2 * height * registers) / depth.size) / (height * width), height, registers

    def _depth_and_rows(self, columns: Tiling) -> tuple[Tiling, int]:
        c, tile = self.contraction, self.context.options.tile
        if tile:
            return Tiling.of(self.depth, min(tile[2], 1024)), min(tile[0], 1024)
        width = rounded_up(columns.size, self.emitter.lanes)
        depth = Tiling.of(self.depth, min(_DEPTH, _PANEL // (width * sum(e.dtype.bytes for e in c.right))), 8)
        capacity = (_TOTALS if extent(c.depth) > 48 else _SHALLOW_TOTALS) // (width * self.total_bytes)
        others = extent(c.batch) * columns.count
        for_tasks = ceiling(extent(c.rows), ceiling(_ENOUGH_TASKS, others))
        least = max(_FEWEST_ROWS, _TASK_TERMS // (columns.size * extent(c.depth)))
        return depth, max(1, min(capacity, max(for_tasks, least)))

    def _map_cycles(self, columns: Tiling) -> tuple[float, float, float]:
        """For one element: of the left operands, of the right ones, and of the result."""
        c, emitter = self.contraction, self.emitter
        depth, capacity = self._depth_and_rows(columns)
        rows = Tiling.of(c.rows, capacity)

        def buffer(dtype: DType, slow: Tiling, fast: Tiling) -> Load:
            tensor = emitter.buffer("trial", dtype, list(slow.sizes.values()), list(fast.sizes.values()))
            return Load(tensor, (*slow.sizes, *fast.sizes))

        def packed(operand: Expr, slow: Tiling, fast: Tiling) -> float:
            output = packing(c, buffer(operand.dtype, slow, fast), operand)
            return BoxMap.of(emitter, _spans(slow, fast), [output]).cycles

        totals = [buffer(a.statement.target.dtype, rows, columns) for a in c.accumulations]
        return (
            sum(0.1 if e in self.in_place else 0.1 + packed(e, rows, depth) for e in c.left),
            sum(0.1 + packed(e, depth, columns) for e in c.right),
            BoxMap.of(emitter, _spans(rows, columns), finished(self.kernel, c, totals)).cycles,
        )
