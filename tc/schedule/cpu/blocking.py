"""Chooses a contraction's orientation, tiles and micro-kernel, by a rough count of cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tc.analysis.contraction import Contraction
from tc.analysis.costs import expression_work, live_share
from tc.ir import build, walk
from tc.ir.dtypes import DType
from tc.ir.expr import Expr, Load, Var, extent
from tc.ir.kernel import Kernel
from tc.options import Cpu
from tc.schedule.context import Context
from tc.schedule.cpu import pairs
from tc.schedule.cpu.contractions import Packed, finished, packing
from tc.schedule.cpu.maps import BoxMap
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import VectorEmitter
from tc.schedule.rounding import ceiling, rounded_up
from tc.schedule.spans import Span

# Sizes in bytes, for caches of 32 KiB and 512 KiB, which few processors fall short of.
_PANEL = 96 << 10  # of the right operands
_TOTALS = 144 << 10
_SHALLOW_TOTALS = 24 << 10  # where the depth is so small that writing the totals is much of the work
_SMALL_OPERAND = 32 << 10
_DEPTH = 256
_TASK_TERMS = 1 << 19
_WIDTHS = (32, 48, 64, 96, 128, 192, 256, 384, 768)
_ROW_CUTS = (1, 2, 4, 8)
_IDLE_WEIGHTS = {2: 0.4, 4: 0.1, 8: 0.03, 16: 0.01}  # how much it matters that so many processors all have work
_RUN_CYCLES = 24  # to start reading a run of memory that is not in cache

_Micro = tuple[float, int, int]  # a micro-kernel's cost, rows and vectors


def choose(kernel: Kernel, context: Context[Cpu], contraction: Contraction, parallel: bool) -> tuple[Packed, float]:
    """The mapping, and its cycles for each term."""
    ways = {"contraction": contraction, "transposed": contraction.transposed()}
    sides = (_Orientation(kernel, context, c) for name, c in ways.items() if context.options.mapping in (None, name))
    candidates = (found for side in sides for found in side.candidates())
    return min(candidates, key=lambda found: found[1] * (1 + parallel * _imbalance(found[0])))


def _imbalance(mapping: Packed) -> float:
    tasks, depth = mapping.tasks, mapping.contraction.length
    if mapping.kernel.points * depth < 2 * _TASK_TERMS:
        return tasks.count - 1
    busiest = {n: ceiling(tasks.count, n) * tasks.size / mapping.kernel.points for n in _IDLE_WEIGHTS}
    return sum(weight * (n * busiest[n] - 1) for n, weight in _IDLE_WEIGHTS.items())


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
        self.depth.sort(key=lambda k: k not in walk.variables(*contraction.live))  # whole blocks are then skipped
        self.in_place = frozenset(filter(self._serves_in_place, contraction.left))
        self.is_paired = pairs.applies(contraction, context.target, self.emitter)
        self.total_bytes = sum(a.statement.target.dtype.bytes for a in contraction.accumulations)
        shares = {index: live_share(index, kernel) for index in (*contraction.rows, *contraction.columns)}
        self.ragged = {index: share for index, share in shares.items() if share < 1}

    def _wanted(self, tiling: Tiling) -> float:
        """The points of a box that are likely to be needed, if any are."""
        points = extent(tiling.sizes) / tiling.count
        for index in self.ragged.keys() & tiling.sizes.keys():
            count, share = ceiling(index.extent, tiling.sizes[index]), self.ragged[index]
            points *= count * share / min(count, max(1, count * share + 0.5)) if tiling.sizes[index] > 1 else 1
        return points

    def _padding(self, tiling: Tiling, unit: int) -> float:
        """Only the first axis of a box that is longer than 1 stops at its length."""
        axes = [index for index, size in tiling.sizes.items() if size > 1]
        idle = 1 / math.prod([self.ragged.get(index, 1.0) for index in axes[1:]])
        if not axes or axes[0] not in self.ragged:
            return idle * _padded(tiling, unit)
        points = idle * self._wanted(tiling)
        return idle * max(unit, points + (unit - 1) / 2) / points

    def _ordered(self, axes: Sequence[Var], operands: Sequence[Expr]) -> list[Var]:
        return [span.index for span in self.emitter.in_memory_order(map(Span.whole, axes), walk.loads(*operands))]

    def _serves_in_place(self, operand: Expr) -> bool:
        if not isinstance(operand, Load) or walk.loads(*operand.subscripts) or walk.has_checks(operand):
            return False
        strides = [self.emitter.stride(operand, index) for index in self.depth]
        if None in strides:
            return False
        if (pack := self.context.options.pack) is not None:
            return not pack
        return abs(strides[-1] or 0) <= 16 or operand.tensor.nbytes <= _SMALL_OPERAND

    def _micro_kernels(self) -> Iterator[_Micro]:
        """With the cycles for one step of the depth."""
        c = self.contraction
        general = [a for a in c.accumulations if a.value is not None]
        stand_ins = {operand: Var("operand", operand.dtype) for operand in (*c.left, *c.right)}
        work: float = sum(len(a.products) for a in c.accumulations)
        work += sum(0.6 * (1 + expression_work(walk.substitute(a.value, stand_ins))) for a in general if a.value)
        spare = self.context.target.vector_registers - len(c.left) - 2 * bool(general)
        for height in range(1, 9):
            for registers in range(1, 5):
                if (height * len(c.accumulations) + len(c.right)) * registers <= spare or height == registers == 1:
                    loads = height * len(c.left) + registers * len(c.right)
                    cycles = max(height * registers * work / 2, loads / 2, 4.8) + 0.06 * loads + 0.3
                    yield cycles / (1 + self.is_paired), height, registers

    def candidates(self) -> Iterator[tuple[Packed, float]]:
        c, lanes, tile = self.contraction, self.emitter.lanes, self.context.options.tile
        micro_kernels = sorted(self._micro_kernels(), key=lambda m: m[0] / (m[1] * m[2]))
        widths = [min(tile[1], 1024)] if tile else _WIDTHS
        tilings = [Tiling.of(c.columns, width, 3 * lanes if width % 3 == 0 else 2 * lanes) for width in widths]
        tilings = list({t.size: t for t in tilings}.values())
        pack_left, pack_right, epilogue = self._map_cycles(tilings[len(tilings) // 2])
        for columns in tilings:
            depth, most = self._depth_and_rows(columns)
            packing = pack_right + self._streaming(columns, depth)
            cuts = [ceiling(extent(c.rows), n) for n in _ROW_CUTS]
            cuts += [extent(c.rows[n:]) for n, index in enumerate(c.rows) if index in self.ragged]
            for capacity in [most] if tile else dict.fromkeys(min(most, cut) for cut in cuts):
                cycles, height, registers = self._best(micro_kernels, capacity, columns, depth)
                rows = Tiling.of(c.rows, capacity, height)
                batch = Tiling.of(c.batch, _TASK_TERMS // (rows.size * columns.size * c.length))
                cycles += pack_left / self._wanted(columns) + packing / self._wanted(rows)
                tilings_of_task = (batch, rows, columns, depth)
                mapping = Packed(self.kernel, self.context, c, *tilings_of_task, self.in_place, height, registers)
                yield mapping, cycles + epilogue / c.length

    def _streaming(self, columns: Tiling, depth: Tiling) -> float:
        """What it adds to an element that a large right operand is read in short runs."""
        large = [load for load in walk.loads(*self.contraction.right) if load.tensor.nbytes > _PANEL * 8]
        runs = [columns if self.emitter.stride(load, self.contraction.columns[-1]) == 1 else depth for load in large]
        return sum(_RUN_CYCLES / run.size for run in runs)

    def _best(self, micro_kernels: Sequence[_Micro], capacity: int, columns: Tiling, depth: Tiling) -> _Micro:
        """They come fastest first, so most would lose even with no padding."""
        best: _Micro = (math.inf, 1, 1)
        for step, height, registers in micro_kernels:
            if step / (height * registers * self.emitter.lanes) < best[0]:
                best = min(best, self._cycles((step, height, registers), capacity, columns, depth))
        return best

    def _cycles(self, micro: _Micro, capacity: int, columns: Tiling, depth: Tiling) -> _Micro:
        """From the cycles for a step to those for each term that is wanted."""
        step, height, registers = micro
        width = registers * self.emitter.lanes
        rows = Tiling.of(self.contraction.rows, capacity, height)
        padding = self._padding(rows, height) * self._padding(columns, width)
        return padding * (step + (16 + 3 * height * registers) / depth.size) / (height * width), height, registers

    def _depth_and_rows(self, columns: Tiling) -> tuple[Tiling, int]:
        c, tile = self.contraction, self.context.options.tile
        if tile:
            return Tiling.of(self.depth, min(tile[2], 1024)), min(tile[0], 1024)
        width = rounded_up(columns.size, self.emitter.lanes)
        depth = Tiling.of(self.depth, min(_DEPTH, _PANEL // (width * sum(e.dtype.bytes for e in c.right))), 8)
        capacity = (_TOTALS if c.length > 48 else _SHALLOW_TOTALS) // (width * self.total_bytes)
        return depth, max(1, capacity)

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
            return BoxMap.of(emitter, _spans(slow, fast), [output]).cycles + self.is_paired * pairs.PAIRING_CYCLES

        totals = [buffer(a.statement.target.dtype, rows, columns) for a in c.accumulations]
        return (
            sum(0.15 if e in self.in_place else 0.1 + packed(e, rows, depth) for e in c.left),
            sum(0.1 + packed(e, depth, columns) for e in c.right),
            BoxMap.of(emitter, _spans(rows, columns), finished(self.kernel, c, totals)).cycles,
        )
