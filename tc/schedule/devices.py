"""Sends a kernel to the mappings of its device."""

from __future__ import annotations

from tc.analysis import scans
from tc.analysis.column_sums import ColumnSums
from tc.analysis.contraction import is_contraction
from tc.ir import walk
from tc.ir.expr import Tensor
from tc.ir.kernel import Kernel, Split
from tc.ir.program import domain
from tc.options import Cpu, Gpu, Options
from tc.schedule import cpu, matrix, polyhedral, stencils
from tc.schedule.context import Context, InTurn, Mapping, Summing
from tc.schedule.cpu import scans as cpu_scans
from tc.schedule.cpu import sorts as cpu_sorts
from tc.schedule.cpu.stencils import TaskTiles
from tc.schedule.gpu import basic, column_sums
from tc.schedule.gpu import scans as gpu_scans
from tc.schedule.gpu import sorts as gpu_sorts
from tc.schedule.gpu.stencils import BlockTiles
from tc.schedule.matrix import repacking
from tc.schedule.memory import Memory
from tc.schedule.sorts import Sort


def accepts(kernel: Kernel, target: Gpu | Cpu, options: Options) -> bool:
    """Whether the device has a mapping for a kernel that fusion would not make by itself."""
    if stencils.tiles_of(kernel, target):
        return True
    if isinstance(target, Cpu):
        return cpu.accepts(kernel)
    return basic.accepts(kernel) or matrix.accepts(kernel, target, options)


def choose(kernel: Kernel, target: Gpu | Cpu, options: Options, memory: Memory) -> Mapping:
    if sort := Sort.of(kernel):
        if isinstance(target, Cpu):
            return cpu_sorts.choose(sort, Context(target, options, memory))
        return gpu_sorts.choose(sort, Context(target, options, memory))
    if tiles := stencils.tiles_of(kernel, target):
        if isinstance(target, Cpu):
            return TaskTiles(tiles, kernel, Context(target, options, memory))
        return BlockTiles(tiles, Context(target, options, memory))
    if scan := scans.recognise(kernel):
        parallel = (
            cpu_scans.choose(scan, kernel, Context(target, options, memory))
            if isinstance(target, Cpu)
            else gpu_scans.choose(scan, Context(target, options, memory))
        )
        if parallel:
            return InTurn((*(choose(start, target, options, memory) for start in scan.before), parallel))
    tuned = _tuned(kernel, target, options, memory)
    return polyhedral.choose(kernel, target, options, memory, tuned) if kernel.has_loop else tuned


def _tuned(kernel: Kernel, target: Gpu | Cpu, options: Options, memory: Memory) -> Mapping:
    if isinstance(target, Cpu):
        return cpu.choose(kernel, Context(target, options, memory))
    context = Context(target, options, memory)
    special = None if kernel.has_loop else matrix.choose(kernel, context)
    return special or basic.choose(kernel, context)


def summed_rows(found: ColumnSums, target: Gpu | Cpu, options: Options, memory: Memory) -> Summing | None:
    """The mapping that sums the columns while it sweeps the rows, if those lie along memory and are enough."""
    members = found.rows.statements
    for statement in members:
        along = [r.index for r in domain(statement) if r.index not in found.rows.outer]
        large = [load for load in walk.loads(statement.value) if load.tensor.size >= found.rows.points * found.width]
        if any(memory.stride(load, index) not in (-1, 0, 1) for load in large for index in along):
            return None
    if any(memory.is_updated(s.target) for s in (*members, *found.sums.statements)):
        return None
    if isinstance(target, Cpu):
        return cpu.summed_rows(found, Context(target, options, memory))
    return column_sums.choose(found, Context(target, options, memory))


def split(kernel: Kernel, target: Gpu | Cpu, options: Options, memory: Memory) -> Split | None:
    """How the kernel's mapping would like its reductions cut, if they have too few results to fill the device."""
    if isinstance(target, Cpu):
        return cpu.split(kernel, Context(target, options, memory))
    context = Context(target, options, memory)
    tiled = matrix.tiled(kernel, context, may_split=True)
    return tiled.split if tiled else basic.split(kernel, context)


def innermost(kernel: Kernel, target: Gpu | Cpu, options: Options, memory: Memory) -> dict[Tensor, int]:
    """The operands that the kernel's mapping would like copied, and the axis that each should then have innermost."""
    if isinstance(target, Cpu) or not options.fuse or not any(map(is_contraction, kernel.reductions)):
        return {}
    tiled = matrix.tiled(kernel, Context(target, options, memory), may_split=True)
    return repacking.innermost(tiled) if tiled else {}
