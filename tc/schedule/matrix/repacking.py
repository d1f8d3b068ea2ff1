"""Decides which operands of a product on tensor cores are worth copying, so that their tiles load wide."""

from __future__ import annotations

from collections.abc import Sequence

from tc.ir.expr import Load, Tensor, Var
from tc.schedule.matrix.problem import main_access
from tc.schedule.matrix.staging import Staging
from tc.schedule.matrix.tiled import Tiled
from tc.schedule.matrix.tiles import CHUNK_BYTES
from tc.schedule.matrix.warp_tiles import WarpTiles

_LEAST_WORK = 1 << 28  # multiply-adds; fewer take about as long as the launch of a copy
_LEAST_READS = 4  # of each element


def innermost(tiled: Tiled) -> dict[Tensor, int]:
    """The axis that each should have innermost: one of the depth that all have, or failing that one of its side."""
    problem, product, memory = tiled.problem, tiled.product, tiled.context.memory
    accesses = {staging: access for staging in product.stagings if (access := main_access(staging.value))}
    if not isinstance(product.multiplier, WarpTiles) or problem.points * problem.contraction.length < _LEAST_WORK:
        return {}
    rows, columns, _ = product.tile

    def is_worthwhile(staging: Staging, access: Load) -> bool:
        across = problem.columns.tiles(columns) if staging.side is problem.rows else problem.rows.tiles(rows)
        reads = problem.batch.extent * staging.side.extent * problem.contraction.length * across
        is_narrow = staging.turned or staging.width * access.dtype.bytes < CHUNK_BYTES // 2
        return is_narrow and reads >= _LEAST_READS * access.tensor.size

    if not any(is_worthwhile(*pair) for pair in accesses.items()):
        return {}
    shared = _longest(problem.depth.axes, list(accesses.values()))
    found = {}
    for staging, access in accesses.items():
        index = shared or (_longest(staging.side.axes, [access]) if is_worthwhile(staging, access) else None)
        if index is not None and memory.stride(access, index) != 1:
            found[access.tensor] = access.subscripts.index(index)
    is_whole = not any(memory.is_partial(t) or memory.is_updated(t) or memory.place(t).array.packing for t in found)
    limit = tiled.context.options.scratch_limit
    return found if is_whole and (limit is None or 2 * sum(t.nbytes for t in found) <= limit) else {}


def _longest(indices: Sequence[Var], accesses: Sequence[Load]) -> Var | None:
    """Of those that are a whole subscript of each access, and a whole number of vectors long."""

    def fits(index: Var, access: Load) -> bool:
        lengths = [n for s, n in zip(access.subscripts, access.tensor.shape) if s is index]
        return len(lengths) == 1 and all(n * access.dtype.bytes % CHUNK_BYTES == 0 for n in (*lengths, index.extent))

    return max((i for i in indices if all(fits(i, a) for a in accesses)), key=lambda i: i.extent, default=None)
