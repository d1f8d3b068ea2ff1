"""Chooses the units, tile and split of a contraction: those that `Options` fixes, and the rest by a guess at the time.

The guess only ranks the candidates. Its constants are an H100's published rates, and none was measured here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from tc.analysis.contraction import Contraction, unwidened
from tc.diagnostics import ArgumentError
from tc.ir import walk
from tc.ir.dtypes import BF16, E4M3, E5M2, F16, F32, I8, I32, U8, DType
from tc.ir.expr import Expr, extent
from tc.ir.kernel import Kernel
from tc.options import Gpu, Options
from tc.schedule.context import Context
from tc.schedule.gpu.warps import WARP
from tc.schedule.matrix.multiplier import Multiplier
from tc.schedule.matrix.problem import Problem, main_access, operations, words
from tc.schedule.matrix.product import StagedProduct, register_limit
from tc.schedule.matrix.register_tiles import MOST_UNROLLED, RegisterTiles
from tc.schedule.matrix.warp_tiles import WarpTiles, instruction_depth
from tc.schedule.rounding import ceiling

_LEAST_REUSE = 8  # with fewer rows or columns, a trip through shared memory costs more than it saves
_LARGE_SIDE = 512
_LENGTHS = (8, 16, 32, 64, 128, 256)
LOADED_BYTES_A_CYCLE = 64  # by one multiprocessor, as far as it fails to overlap with the arithmetic
DEVICE_BYTES_A_CYCLE = 2000
LATENCY = 600  # cycles for a load
LAUNCH = 4000
_RUNNERS_UP = 4  # tiles that are tried for one that leaves room for a second block
_SMALLEST_FED = 64 * 128  # results in a tile; the L2 cache cannot keep the tensor cores busy with fewer
_MOST_UNPACKED = 64  # quantised elements, for a thread in one step
_LONGEST_SUM = 16384  # additions to one running total

_Multiplier = TypeVar("_Multiplier", bound=Multiplier)


def matrix_type(contraction: Contraction, kernel: Kernel, target: Gpu, options: Options) -> DType | None:
    """The type in which the tensor cores may take the operands. `int8` stands for bytes of either sign."""
    totals = {a.statement.target.dtype if a.products else None for a in contraction.accumulations}
    operands = [*contraction.left, *contraction.right]
    if totals == {I32} and target.capability >= 80 and all(unwidened(e).dtype in (I8, U8) for e in operands):
        return I8
    if totals != {F32}:
        return None
    for dtype in (F16, BF16) if target.capability >= 80 else (F16,):
        exact = {unwidened(operand, dtype).dtype for operand in operands}
        is_allowed = all(a.statement.operands is dtype for a in contraction.accumulations)
        may_round = is_allowed or keeps_only(dtype, kernel, operands)
        if exact == {dtype} or (dtype in exact and may_round):
            return dtype
    return F32 if options.tf32 and target.capability >= 80 else None


def may_overflow(contraction: Contraction, matrix: DType | None) -> bool:
    """Whether an operand is rounded to a type of smaller range."""
    return matrix is F16 and any(unwidened(e).dtype is not F16 for e in (*contraction.left, *contraction.right))


def keeps_only(dtype: DType, kernel: Kernel, operands: Sequence[Expr]) -> bool:
    """Whether every float that they read or the kernel stores has this type or 8 bits, so they may round to it."""
    return {t.dtype for t in (*walk.tensors(*operands), *kernel.stored) if t.dtype.is_float} - {E4M3, E5M2} == {dtype}


def has_reuse(contraction: Contraction, matrix: DType | None) -> bool:
    """Whether tiles pay. A convolution with few channels does better to share its overlapping reads in registers."""
    subscripts = [s for load in walk.loads(*contraction.left, *contraction.right) for s in load.subscripts]
    slides = any(
        walk.mentions(s, contraction.depth) and walk.mentions(s, (*contraction.rows, *contraction.columns))
        for s in subscripts
    )
    short, long = sorted(map(extent, (contraction.rows, contraction.columns)))
    if not slides and short > 1 and min(long, extent(contraction.depth)) >= _LARGE_SIDE:
        return True  # the large operand is read just once, and that leaves time for the padding
    return short >= _LEAST_REUSE + (slides and not matrix)


def multipliers(
    contraction: Contraction, matrix: DType | None, rows: int, columns: int, threads: int
) -> Iterator[RegisterTiles | WarpTiles]:
    if matrix:
        return WarpTiles.arrangements(rows, columns, threads, matrix)
    widest = max((a.statement.target.dtype for a in contraction.accumulations), key=lambda dtype: dtype.bytes)
    return RegisterTiles.arrangements(rows, columns, threads, widest)


def choose_product(problem: Problem, matrix: DType | None, context: Context[Gpu]) -> tuple[StagedProduct, int] | None:
    """With the number of parts. `None` if nothing fits, unless the options are to blame."""
    options = context.options
    reasons = []
    fitting: list[tuple[StagedProduct, int]] = []
    for multiplier, split in ranked(problem, _candidates(problem, matrix, options), matrix, context):
        product = _fitted(problem, multiplier, matrix, split, context)
        if isinstance(product, str):
            reasons.append(product)
            continue
        steps = problem.depth.tiles(product.depth)
        fitting.append((product, ceiling(steps, ceiling(steps, split))))
        is_alone = tile_count(problem, multiplier) * fitting[-1][1] <= context.target.multiprocessors
        if is_alone or _leaves_room(product, context.target):
            return fitting[-1]
        if len(fitting) == _RUNNERS_UP:
            break
    if fitting:
        return fitting[0]
    if (options.tile, options.threads, options.stages) == (None, None, None):
        return None
    unit = "a 16x16 tile or more for each warp" if matrix else "a tile for each thread"
    reason = reasons[-1] if reasons else f"the tile cannot be cut evenly into {unit}"
    raise ArgumentError(f"{options} is impossible for a contraction: {reason}")


def ranked(
    problem: Problem, candidates: Iterable[_Multiplier], matrix: DType | None, context: Context[Gpu]
) -> list[tuple[_Multiplier, int]]:
    """Each candidate with its best number of parts, the quickest first."""

    def cycles(choice: tuple[_Multiplier, int]) -> float:
        return _cycles(problem, choice[0], matrix, choice[1], context.target)

    choices = ([(by, split) for split in _splits(problem, by, matrix, context)] for by in candidates)
    return sorted((min(splits, key=cycles) for splits in choices), key=cycles)


def _candidates(problem: Problem, matrix: DType | None, options: Options) -> Iterator[Multiplier]:
    contraction = problem.contraction
    most = 128 if matrix else 64  # registers of totals in a thread
    shapes = [options.tile[:2]] if options.tile else [(rows, columns) for rows in _LENGTHS for columns in _LENGTHS]
    for rows, columns in shapes:
        totals = rows * columns * words(contraction)
        if options.threads:
            counts = [options.threads]
        elif options.tile:
            counts = [n for n in (128, 256, 512, 64, 32) if totals <= n * most] or [256]
        else:
            counts = [n for n in (128, 256) if totals <= min(n * most, 128 * 128)]
        for threads in counts:
            arranged = list(multipliers(contraction, matrix, rows, columns, threads))
            if arranged and (options.tile or totals <= threads * most):
                yield min(arranged, key=lambda multiplier: multiplier.cycles(1))
                if options.tile:
                    break


def tile_count(problem: Problem, multiplier: Multiplier) -> int:
    return problem.batch.extent * problem.rows.tiles(multiplier.rows) * problem.columns.tiles(multiplier.columns)


def _splits(problem: Problem, multiplier: Multiplier, matrix: DType | None, context: Context[Gpu]) -> list[int]:
    if context.options.split or not problem.may_split:
        return [context.options.split if context.options.split and problem.may_split else 1]
    depth, blocks = problem.contraction.length, tile_count(problem, multiplier)
    least, most = (
        ceiling(depth, _LONGEST_SUM * (instruction_depth(matrix) if matrix else 1)),
        max(1, depth // (128 if matrix else 32)),
    )
    filling = [waves * context.target.multiprocessors // blocks for waves in (1, 2, 3)]
    return sorted({max(least, min(split, most)) for split in (1, *filling)})


def _cycles(problem: Problem, multiplier: Multiplier, matrix: DType | None, split: int, target: Gpu) -> float:
    contraction = problem.contraction
    depth = ceiling(contraction.length, split)
    blocks = ceiling(tile_count(problem, multiplier) * split, target.multiprocessors)  # on the busiest multiprocessor
    loaded = multiplier.rows * len(contraction.left) + multiplier.columns * len(contraction.right)
    loading = loaded * (matrix.bytes if matrix else 4) / LOADED_BYTES_A_CYCLE
    storing = multiplier.rows * multiplier.columns * words(contraction) / 16 + LATENCY / 4
    busy = blocks * (depth * (multiplier.cycles(operations(contraction.accumulations)) + loading) + storing)
    stalls = 1 + 2 / min(16, blocks * multiplier.threads // WARP)  # few warps hide little
    waiting = depth / (128 if matrix else 32) * LATENCY
    partials = 8 * split * problem.points * words(contraction) / DEVICE_BYTES_A_CYCLE
    is_idle = tile_count(problem, multiplier) * split < 0.95 * target.multiprocessors
    # A close call goes to one launch that fills the device, and that spares the cache.
    is_starved = matrix is not None and multiplier.rows * multiplier.columns * words(contraction) < _SMALLEST_FED
    doubt = 1 + 0.15 * (split > 1) + 0.2 * is_idle + 0.2 * is_starved
    return doubt * (max(busy * stalls, waiting) + (split > 1) * (LAUNCH + partials))


def _depths(problem: Problem, matrix: DType | None, split: int) -> Sequence[int]:
    """Tile depths, the best first."""
    depth = problem.depth
    length, inner = ceiling(problem.contraction.length, split), depth.axes[-1].extent
    unit = instruction_depth(matrix) if matrix else 8
    plain = [unit * n for n in ((4, 2, 1) if matrix else (4, 3, 2, 1))]
    if matrix and matrix.bytes > 1 and (least := _quantised_depth(problem)) and length >= 2 * least:
        return [least]
    if matrix is None and depth.extent < unit:
        return [depth.extent]
    if matrix is None and len(depth.axes) > 1 and inner % unit:
        # Whole windows of a convolution: then every step reads at the same offsets, and divides nothing.
        windows = {math.prod(a.extent for a in depth.axes[n:]) for n in range(1, len(depth.axes))}
        window = max((w for w in windows if w <= 40), default=0)
        fitting = [n for n in range(40, 5, -1) if window and n % window == 0 and n <= depth.extent]
        return sorted(fitting, key=lambda n: depth.extent % n > 0) or plain
    return sorted(plain, key=lambda n: ceiling(length, n) * (n + unit))  # a step costs about one unit more


def _quantised_depth(problem: Problem) -> int | None:
    """At which an operand of bytes, or of pairs packed in bytes, gives each line of a tile two sectors.

    One will do for pairs where arithmetic and not memory bounds the product.
    """
    for operands, side in ((problem.contraction.left, problem.rows), (problem.contraction.right, problem.columns)):
        access = main_access(*operands)
        if access and access.dtype in (I8, U8):
            is_packed = access.tensor.size < side.extent * problem.depth.extent
            return 128 if is_packed and min(problem.rows.extent, problem.columns.extent) <= 64 else 64
    return None


def _leaves_room(product: StagedProduct, target: Gpu) -> bool:
    return product.resident_blocks > 1 and 2 * (product.shared_bytes + 1024) <= target.shared_bytes


def _fitted(
    problem: Problem, multiplier: Multiplier, matrix: DType | None, split: int, context: Context[Gpu]
) -> StagedProduct | str:
    """The best depth and stages that leave room for a second block, or else that fit at all; or why none does."""
    options, room = context.options, context.target.shared_bytes
    depths = [options.tile[2]] if options.tile else _depths(problem, matrix, split)
    if matrix and depths[0] % instruction_depth(matrix):
        return f"the tensor cores need a tile whose depth is a multiple of {instruction_depth(matrix)}"
    if not matrix and not options.tile:  # a deeper tile would be a loop, which costs registers
        work = (
            multiplier.rows * multiplier.columns // multiplier.threads * operations(problem.contraction.accumulations)
        )
        depths = [n for n in depths if n * work <= MOST_UNROLLED] or [min(depths)]
    products = []
    for depth in depths:
        product = StagedProduct.of(problem, multiplier, depth, 1, context)
        unpacked = sum(s.layout.size for s in product.stagings if s.packed) // multiplier.threads
        if unpacked > _MOST_UNPACKED and not options.tile and not options.threads:
            return f"a thread would unpack {unpacked} elements in each step"
        steps = ceiling(problem.depth.tiles(depth), split)
        copied = matrix is not None and all(staging.asynchronous for staging in product.stagings)
        wanted = [options.stages] if options.stages else [4, 3] if copied else [2]
        for stages in wanted:
            products.append(replace(product, stages=min(stages, steps)))
            if _leaves_room(products[-1], context.target):
                return products[-1]
    limit = register_limit(multiplier.threads)
    fitting = (p for p in products if p.shared_bytes <= room and p.registers <= limit)
    if products[-1].registers > limit:
        return next(fitting, f"a thread would need about {products[-1].registers} registers, and can have {limit}")
    return next(fitting, f"it needs {products[-1].shared_bytes} bytes of shared memory, and a block can have {room}")
