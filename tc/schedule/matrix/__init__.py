"""The GPU mappings for kernels that reuse what they load: contractions, chains of them, and attention."""

from __future__ import annotations

from collections.abc import Callable

from tc.analysis.contraction import recognise
from tc.analysis.flash import flash_of
from tc.ir.kernel import Kernel
from tc.options import Gpu, Options
from tc.schedule.context import Context, Mapping
from tc.schedule.matrix import block_local_sizes, flash_sizes, hopper, sizes
from tc.schedule.matrix.block_local import BlockLocal
from tc.schedule.matrix.flash_mapping import FlashMapping
from tc.schedule.matrix.problem import Problem
from tc.schedule.matrix.tiled import Tiled


def choose(kernel: Kernel, context: Context[Gpu]) -> Mapping | None:
    """`None` leaves the kernel to the memory-bound mappings."""
    if composite := _composite(kernel, context.target, context.options):
        return composite(context)
    return tiled(kernel, context)


def tiled(kernel: Kernel, context: Context[Gpu], may_split: bool = False) -> Tiled | None:
    """With `may_split`, as it would be if its depth were cut as it asks."""
    contraction = recognise(kernel)
    if contraction is None:
        return None
    outputs = kernel.substituted()[1]
    matrix = sizes.matrix_type(contraction, kernel, context.target, context.options)
    if not outputs or any(output.ranges for output in outputs) or not sizes.has_reuse(contraction, matrix):
        return None
    problem = Problem.of(contraction, outputs, context.memory, may_split)
    chosen = hopper.choose_product(problem, matrix, context) or sizes.choose_product(problem, matrix, context)
    if chosen is None:
        return None
    product, parts = chosen
    return Tiled(kernel, context, problem, product, parts, matrix, sizes.may_overflow(contraction, matrix))


def accepts(kernel: Kernel, target: Gpu, options: Options) -> bool:
    """Whether a kernel whose reductions have inner axes is better than its parts. If so, `choose` maps it."""
    return _composite(kernel, target, options) is not None


def _composite(kernel: Kernel, target: Gpu, options: Options) -> Callable[[Context[Gpu]], Mapping] | None:
    if kernel.has_loop or not any(map(kernel.inner, kernel.reductions)):
        return None
    if (flash := flash_of(kernel)) and (tiles := flash_sizes.choose_sizes(flash, kernel, target, options)):
        return lambda context: FlashMapping(kernel, context, flash, tiles)
    if any(r.recomputed for r in kernel.reductions) or not block_local_sizes.is_promising(kernel):
        return None  # the copies of a product must agree to the bit, so they all have one mapping
    uniform = block_local_sizes.with_uniform_ranges(kernel)
    found = block_local_sizes.choose_sizes(uniform, target, options)
    return (lambda context: BlockLocal(uniform, context, found)) if found else None
