"""The GPU mappings for kernels that reuse what they load: contractions, chains of them, and attention."""

from __future__ import annotations

from collections.abc import Callable

from tc.ir.contraction import recognise
from tc.ir.kernel import Kernel
from tc.options import Gpu, Options
from tc.schedule.context import Context, Mapping
from tc.schedule.masking import trimmed
from tc.schedule.matrix import chain_sizes, hopper, owned_sizes, sizes
from tc.schedule.matrix.chain import chain_of
from tc.schedule.matrix.owned import Owned
from tc.schedule.matrix.problem import Problem
from tc.schedule.matrix.streamed import Streamed
from tc.schedule.matrix.tiled import Tiled


def choose(kernel: Kernel, context: Context[Gpu]) -> Mapping | None:
    """`None` leaves the kernel to the memory-bound mappings."""
    if composite := _composite(kernel, context.target, context.options):
        return composite(context)
    contraction = recognise(kernel)
    if contraction is None:
        return None
    outputs = kernel.substituted()[1]
    matrix = sizes.matrix_type(contraction, kernel, context.target, context.options)
    if not outputs or any(output.ranges for output in outputs) or not sizes.has_reuse(contraction, matrix):
        return None
    problem = Problem.of(contraction, outputs, context.memory)
    chosen = hopper.choose_product(problem, matrix, context) or sizes.choose_product(problem, matrix, context)
    return Tiled(kernel, context, problem, *chosen) if chosen else None


def accepts(kernel: Kernel, target: Gpu, options: Options) -> bool:
    """Whether a kernel whose reductions have inner axes is better than its parts. If so, `choose` maps it."""
    return _composite(kernel, target, options) is not None


def _composite(kernel: Kernel, target: Gpu, options: Options) -> Callable[[Context[Gpu]], Mapping] | None:
    if kernel.has_loop or not any(map(kernel.inner, kernel.reductions)):
        return None
    if (chain := chain_of(kernel)) and (tiles := chain_sizes.choose_sizes(chain, kernel, target, options)):
        return lambda context: Streamed(kernel, context, chain, tiles)
    if not owned_sizes.is_promising(kernel):
        return None
    shorter = trimmed(kernel)
    owned = owned_sizes.choose_sizes(shorter, target, options)
    return (lambda context: Owned(shorter, context, owned)) if owned else None
