"""Sends a kernel to the mappings of its device."""

from __future__ import annotations

from tc.analysis import scans
from tc.ir.kernel import Kernel, Split
from tc.options import Cpu, Gpu, Options
from tc.schedule import cpu, matrix, polyhedral, stencils
from tc.schedule.context import Context, InTurn, Mapping
from tc.schedule.cpu import scans as cpu_scans
from tc.schedule.cpu.stencils import TaskTiles
from tc.schedule.gpu import basic
from tc.schedule.gpu import scans as gpu_scans
from tc.schedule.gpu.stencils import BlockTiles
from tc.schedule.memory import Memory


def accepts(kernel: Kernel, target: Gpu | Cpu, options: Options) -> bool:
    """Whether the device has a mapping for a kernel that fusion would not make by itself."""
    if stencils.tiles_of(kernel, target):
        return True
    if isinstance(target, Cpu):
        return cpu.accepts(kernel)
    return basic.accepts(kernel) or matrix.accepts(kernel, target, options)


def choose(kernel: Kernel, target: Gpu | Cpu, options: Options, memory: Memory) -> Mapping:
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


def split(kernel: Kernel, target: Gpu | Cpu, options: Options, memory: Memory) -> Split | None:
    """How the kernel's mapping would like its reductions cut, if they have too few results to fill the device."""
    if isinstance(target, Cpu):
        return cpu.split(kernel, Context(target, options, memory))
    context = Context(target, options, memory)
    tiled = matrix.tiled(kernel, context, may_split=True)
    return tiled.split if tiled else basic.split(kernel, context)
