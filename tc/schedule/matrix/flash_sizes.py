"""Chooses the tiles of FlashAttention-style fusion, if it beats its parts. Fusion asks before layouts are known."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tc.analysis.contraction import unwidened
from tc.analysis.flash import Flash, SecondProduct
from tc.ir import walk
from tc.ir.dtypes import F32, I8, DType
from tc.ir.expr import Expr, extent, extents
from tc.ir.kernel import Kernel
from tc.options import Gpu, Options
from tc.schedule.gpu.warps import WARP
from tc.schedule.matrix import sizes
from tc.schedule.matrix.multiplier import Multiplier
from tc.schedule.matrix.problem import operations, words
from tc.schedule.matrix.register_tiles import RegisterTiles
from tc.schedule.matrix.warp_tiles import SIDE, WarpTiles, instruction_depth
from tc.schedule.matrix.warpgroup_tiles import COLUMNS, PANEL, ROWS, WarpgroupTiles, is_wanted
from tc.schedule.rounding import ceiling, rounded_up

_LENGTHS = (128, 64, 32, 16)
_DEEPEST_RESIDENT = 256
_DEEPEST_RECOMPUTED = 512
_WIDEST_PART = 256  # of a second product, that a warp can hold on the tensor cores
_MOST_COLUMNS = 1 << 18  # a thread keeps one running total for its share of them
_SMALL_BLOCK = 1 << 14  # multiply-adds for each row, that take less time than a launch
_SHORT_SEQUENCE = 2048


@dataclass(frozen=True)
class FlashSizes:
    first: Multiplier
    seconds: tuple[Multiplier, ...]
    depth: int
    stages: int
    is_resident: bool  # the left operand stays in shared memory, and `depth` is all there is
    is_narrow: bool  # the operands have 16 bits
    parts: int = 1  # blocks that share a wide second product, each of which computes all the scores

    @property
    def by_warpgroups(self) -> bool:
        return isinstance(self.first, WarpgroupTiles)


def choose_sizes(flash: Flash, kernel: Kernel, target: Gpu, options: Options) -> FlashSizes | None:
    """`None` if the parts are better apart. Options that it cannot take are left to the other kernels."""
    first, seconds = flash.first, flash.seconds
    rows, columns, depth = extent(first.rows), extent(first.columns), extent(first.depth)
    matrix = sizes.matrix_type(first, kernel, target, options)
    if (seconds or flash.is_recomputed) and matrix in (F32, I8):
        matrix = None
    operands = [*first.left, *first.right]
    if matrix and sizes.may_overflow(first, matrix) and not sizes.keeps_only(matrix, kernel, operands):
        return None  # a row's reductions could hide an infinite score from the repair
    if matrix and not all(_takes_both(flash, second, kernel, matrix) for second in seconds):
        return None
    is_attention = bool(flash.softmax and seconds)
    fewest = 8 if is_attention else 2 if extent(first.batch) * columns >= _MOST_COLUMNS and not seconds else 32
    if rows < fewest or not 8 <= columns <= _MOST_COLUMNS:
        return None
    preferred = _on_warpgroups(flash, matrix, options) if matrix and is_wanted(matrix, target, options) else ()
    for candidates in (preferred, *(_candidates(flash, matrix, wanted) for wanted in (options, Options()))):
        fitting = [s for s in candidates if _shared_bytes(flash, s) <= target.shared_bytes]
        if fitting:
            break
    else:
        return None
    best = min(fitting, key=lambda candidate: _cycles(flash, candidate, target))
    busy = _blocks(flash, best) / target.multiprocessors
    if flash.is_recomputed:
        return best if columns <= max(_SHORT_SEQUENCE, 4 * rows) or busy >= 0.5 else None
    if is_attention:
        return best if rows >= 64 or columns <= _SHORT_SEQUENCE or busy >= 0.25 else None
    return best if busy >= 0.9 or columns * (depth + sum(extent(s.axes) for s in seconds)) <= _SMALL_BLOCK else None


def _takes_both(flash: Flash, second: SecondProduct, kernel: Kernel, matrix: DType) -> bool:
    """Whether the second product fits the first one's tensor cores. A softmax's weights may be rounded."""
    left, right = second.left, second.right
    may_round = (
        flash.is_weighted(left)
        or second.accumulation.statement.operands is matrix
        or sizes.keeps_only(matrix, kernel, [*flash.first.left, left])
    )
    return unwidened(right).dtype is matrix and (may_round or unwidened(left).dtype is matrix)


def _candidates(flash: Flash, matrix: DType | None, options: Options) -> Iterator[FlashSizes]:
    """A warp spans a tile's columns, so that rows are reduced by shuffles alone."""
    unit = instruction_depth(matrix) if matrix else 4
    whole = rounded_up(extent(flash.first.depth), unit)
    depths = [whole] if whole <= (_DEEPEST_RECOMPUTED if flash.is_recomputed else _DEEPEST_RESIDENT) else []
    parts = ceiling(extent(flash.seconds[0].axes), _WIDEST_PART) if matrix and len(flash.seconds) == 1 else 1
    if not flash.seconds and whole > 4 * unit:
        depths.append(4 * unit)
    shapes = [options.tile[:2]] if options.tile else itertools.product(_LENGTHS, _LENGTHS)
    counts = [options.threads] if options.threads else [128, 256, 64, 32]
    for (rows, columns), threads in itertools.product(shapes, counts):
        for first in sizes.multipliers(flash.first, matrix, rows, columns, threads):
            seconds = tuple(_second(ceiling(extent(second.axes), parts), first) for second in flash.seconds)
            totals = rows * (columns * words(flash.first) + sum(second.columns for second in seconds)) // threads
            most = (160 if matrix else 96) if seconds else 128 if matrix else 64
            if first.warps_across == 1 and totals <= most * min(1, 256 / threads):
                for depth, stages in itertools.product(depths, [options.stages] if options.stages else [2, 1]):
                    is_narrow = bool(matrix and matrix.bits == 16)
                    yield FlashSizes(first, seconds, depth, stages, depth == whole, is_narrow, parts)


def _on_warpgroups(flash: Flash, matrix: DType, options: Options) -> Iterator[FlashSizes]:
    """For two products whose depth and width come near the sizes that `wgmma` takes."""
    if flash.is_recomputed or len(flash.seconds) != 1 or words(flash.first) > 1 or extent(flash.first.rows) < PANEL:
        return
    lengths = extent(flash.first.depth), extent(flash.seconds[0].axes)
    depth, width = (next((n for n in COLUMNS[:2] if n // 2 < length <= n), 0) for length in lengths)
    for rows, columns in itertools.product(ROWS, COLUMNS[:2]):
        is_uncut = columns <= rows or not flash.live  # a causal mask then ends with a tile, as TMA needs
        if depth and width and (options.tile[:2] == (rows, columns) if options.tile else is_uncut):
            first, second = WarpgroupTiles.of(rows, columns, matrix), WarpgroupTiles.of(rows, width, matrix)
            yield FlashSizes(first, (second,), depth, options.stages or 2, is_resident=True, is_narrow=True)


def _second(width: int, first: RegisterTiles | WarpTiles) -> Multiplier:
    if isinstance(first, WarpTiles):
        return WarpTiles(first.rows, rounded_up(width, SIDE), first.threads, 1, first.dtype)
    across = ceiling(width, first.lanes_across)
    across += -across % 4 if across > 2 else 0  # whole vectors
    return RegisterTiles(first.rows, across * first.lanes_across, first.threads, first.lanes_across, 1, first.dtype)


def twin_of(flash: Flash, second: SecondProduct, chosen: FlashSizes) -> Expr | None:
    """A right operand of the first products whose tile is that of this one's too, transposed: the keys, for example."""
    if not chosen.is_narrow or chosen.parts > 1 or extents(second.axes) != extents(flash.first.depth):
        return None
    same = walk.substitute(second.right, dict(zip(second.axes, flash.first.depth)))
    return same if same in flash.first.right else None


def _shared_bytes(flash: Flash, chosen: FlashSizes) -> int:
    """For the worse of the layouts that each operand can have."""

    def tile(by: Multiplier, operands: tuple[Expr, ...], length: int, depth: int) -> int:
        dtypes = [by.stored(operand).dtype for operand in operands]
        return sum(max(by.lay_out(length, depth, t, way).size for way in (True, False)) * t.bytes + 128 for t in dtypes)

    first = chosen.first
    left = tile(first, flash.first.left, first.rows, chosen.depth)
    streamed = tile(first, flash.first.right, first.columns, chosen.depth)
    for second, by in zip(flash.seconds, chosen.seconds):
        streamed += 0 if twin_of(flash, second, chosen) else tile(by, (second.right,), by.columns, first.columns)
        left += first.left_bytes(second.left.dtype)
    return left * (1 if chosen.is_resident else chosen.stages) + streamed * chosen.stages


def _blocks(flash: Flash, chosen: FlashSizes) -> int:
    return extent(flash.first.batch) * ceiling(extent(flash.first.rows), chosen.first.rows) * chosen.parts


def _cycles(flash: Flash, chosen: FlashSizes, target: Gpu) -> float:
    first = chosen.first
    depth = rounded_up(extent(flash.first.depth), chosen.depth)
    loaded = depth * (first.columns + first.rows * (not chosen.is_resident))
    tile = depth * first.cycles(operations(flash.first.accumulations))
    for second in chosen.seconds:
        tile += first.columns * second.cycles(1) + first.rows * (second.columns + 64) / 128  # and the rescaling
        loaded += first.columns * second.columns
    tile += loaded * (2 if chosen.is_narrow else 4) / sizes.LOADED_BYTES_A_CYCLE + 30
    blocks = ceiling(_blocks(flash, chosen), target.multiprocessors)
    together = min(
        blocks, max(1, target.shared_bytes // (_shared_bytes(flash, chosen) + 1024)), 256 // first.threads or 1
    )
    waiting = sizes.LATENCY * (depth // chosen.depth) / together * (1 if chosen.stages == 1 else 0.1)
    tiles = ceiling(extent(flash.first.columns), first.columns)
    return blocks * tiles * (tile * (1 + 2 / (together * first.threads // WARP)) + waiting)
