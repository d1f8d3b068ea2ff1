"""The CPU mappings. A task is a box of a kernel's outer points, and no choice depends on the number of threads."""

from __future__ import annotations

import functools
import math

from tc.analysis.column_sums import ColumnSums
from tc.analysis.contraction import recognise
from tc.analysis.costs import expression_work, likely_volume, point_work
from tc.ir import walk
from tc.ir.kernel import Kernel, Split
from tc.ir.program import Update, bounds_of
from tc.options import Cpu
from tc.schedule.context import Context, Mapping
from tc.schedule.cpu import blocking, column_sums, columns, general, maps, rows, sparse, task_local, tiles
from tc.schedule.cpu.columns import Columns
from tc.schedule.cpu.contractions import Packed
from tc.schedule.cpu.general import General
from tc.schedule.cpu.maps import Pointwise
from tc.schedule.cpu.rows import Rows
from tc.schedule.cpu.tiles import TASK_WORK
from tc.schedule.cpu.vectors import VectorEmitter

_ENOUGH_TASKS = 8
_MOST_PARTS = 64
_SHORTEST_PART = 64  # terms, so that the partial results are much less than what is read
_SHORTEST_PACKED_PART = 512
_LONGEST_PACKED_PART = 1 << 17
_MOST_PARTIALS = 1 << 24
_LARGEST_VECTOR_BODY = 1500  # operations

_Reducing = Columns | General | Packed | Rows | sparse.SparseRows


def choose(kernel: Kernel, context: Context[Cpu]) -> Mapping:
    if tiling := task_local.tiling_of(kernel):
        return task_local.TaskLocal(kernel, context, tiling, functools.partial(_whole, parallel=False))
    return _whole(kernel, context)


def split(kernel: Kernel, context: Context[Cpu]) -> Split | None:
    # Parts of a long depth make tasks too, and none of them packs an operand that another has packed.
    is_deep = any(likely_volume(r.ranges) >= _ENOUGH_TASKS * _SHORTEST_PACKED_PART for r in kernel.reductions)
    whole = _whole(kernel, context, parallel=not is_deep)
    if isinstance(whole, Pointwise) or any(map(kernel.inner, kernel.statements)) or (parts := _parts(whole)) < 2:
        return None
    main = kernel.substituted()[0][0]
    accesses = tiles.largest_first(walk.loads(main.value))
    strides = [[-abs(context.memory.stride(access, r.index) or 0) for access in accesses] for r in main.ranges]
    return Split(parts, tuple(sorted(range(len(strides)), key=strides.__getitem__)), fewest=parts // 2 + 1)


def accepts(kernel: Kernel) -> bool:
    return task_local.tiling_of(kernel) is not None


def summed_rows(found: ColumnSums, context: Context[Cpu]) -> column_sums.SummedRows | None:
    return column_sums.choose(found, context) if context.options.vector != 1 and _is_small(found.rows) else None


def _whole(kernel: Kernel, context: Context[Cpu], parallel: bool = True) -> _Reducing | Pointwise:
    """A mapping with one launch."""
    if context.options.vector == 1 or not _has_vector_form(kernel):
        return general.choose(kernel, context)
    if not kernel.reductions and not any(kernel.output(s).ranges for s in kernel.statements):
        return maps.choose(kernel, context)
    return _cheapest(kernel, context, parallel)


def _is_small(kernel: Kernel) -> bool:
    return sum(expression_work(s.value) for s in kernel.statements) <= _LARGEST_VECTOR_BODY


def _has_vector_form(kernel: Kernel) -> bool:
    if kernel.has_loop or not _is_small(kernel):
        return False
    inner = tiles.inner_ranges(kernel)
    dependent = not {r.index for r in inner}.isdisjoint(walk.variables(*bounds_of(inner)))
    scatters = any(isinstance(s, Update) and s.op and kernel.output(s).ranges for s in kernel.statements)
    return not (dependent or scatters or any(map(kernel.inner, kernel.reductions)))


def _cheapest(kernel: Kernel, context: Context[Cpu], parallel: bool) -> _Reducing:
    """Puts the lanes where a term of the longest reduction costs least."""
    emitter = VectorEmitter(kernel, context)
    reductions = kernel.substituted()[0]
    if not reductions:
        return rows.choose(kernel, context)
    main = max(reductions, key=lambda r: likely_volume(r.ranges))
    term = walk.substitute(main.value, columns.placeholders(reductions))
    axes, across = columns.best_axis(emitter, kernel, [term])
    along = rows.cycles(emitter, main, term)
    wanted = context.options.mapping
    contraction = None if wanted in ("rows", "columns") else recognise(kernel)
    if contraction and not tiles.colliding_axes(kernel) and not any(o.ranges for o in kernel.substituted()[1]):
        packed, cycles = blocking.choose(kernel, context, contraction, parallel)
        if wanted or cycles < len(reductions) * min(across, along):
            return packed
    if wanted == "rows" and along < math.inf:
        return rows.choose(kernel, context)
    if across < (math.inf if wanted == "columns" else along):
        return columns.choose(kernel, context, axes)
    return sparse.choose(kernel, context) or rows.choose(kernel, context)


def _parts(mapping: _Reducing) -> int:
    """How many parts to cut the reductions into."""
    kernel = mapping.kernel
    length = likely_volume(kernel.reductions[0].ranges)
    if mapping.context.options.split:
        return max(1, min(mapping.context.options.split, length, _MOST_PARTIALS // kernel.points))
    packed = isinstance(mapping, Packed)
    tasks = (mapping.tasks if isinstance(mapping, Packed) else mapping.tiling).count
    # A contraction adds its blocks one after another, which would drift over too many.
    least = max(1, min(length // _LONGEST_PACKED_PART, _MOST_PARTIALS // kernel.points)) if packed else 1
    if tasks >= (_ENOUGH_TASKS // 2 if packed else _ENOUGH_TASKS):
        return least
    affordable = kernel.points * point_work(kernel) // (TASK_WORK * tasks * (16 if packed else 1))
    most = _ENOUGH_TASKS if packed else _MOST_PARTS
    return max(least, min(most // tasks, affordable, length // (_SHORTEST_PACKED_PART if packed else _SHORTEST_PART)))
