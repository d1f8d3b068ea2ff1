"""From an inlined program to a plan: rewrites, fusion, mapping and code generation."""

from __future__ import annotations

from collections.abc import Mapping

from tc import fuse
from tc.codegen import Dialect, assemble, c, cuda
from tc.codegen.expressions import ExpressionPrinter
from tc.codegen.names import Names
from tc.ir.kernel import Kernel
from tc.ir.program import Layout, Program
from tc.loops import HostLoop, Instance
from tc.options import Cpu, Gpu, Options
from tc.pipeline import lowering, passes
from tc.plan import Plan
from tc.rewrite.device import Device
from tc.schedule import devices, polyhedral
from tc.schedule.outline import outline


def _schedule(
    program: Program, layouts: Mapping[str, Layout], target: Gpu | Cpu, options: Options
) -> tuple[Program, list[Instance | HostLoop]]:
    device = Device(target, options)

    def accepts(kernel: Kernel) -> bool:
        return all(devices.accepts(part, target, options) for part in passes.rewrite_kernel(kernel, device))

    program = passes.rewrite_program(program, device)
    fused = fuse.group(program, accepts, lambda loop: polyhedral.rule(loop, target), options.fuse)
    return program, lowering.schedule(fused, layouts, target, options)


def compile_plan(flat: Program, layouts: Mapping[str, Layout], target: Gpu | Cpu, options: Options) -> Plan:
    """`layouts` has the arguments that are not dense, row-major and aligned to 16 bytes."""
    if isinstance(target, Gpu):
        dialect = Dialect(target.arch, cuda.CudaPrinter, cuda.HEADERS, cuda.compiler_options(options))
    else:
        dialect = Dialect("cpu", c.CPrinter, c.HEADERS, c.compiler_options(options))
    return assemble(*_schedule(flat, layouts, target, options), layouts, dialect)


def describe_schedule(flat: Program, layouts: Mapping[str, Layout], target: Gpu | Cpu, options: Options) -> str:
    printer = ExpressionPrinter(Names(), lambda check: 0)
    return outline(_schedule(flat, layouts, target, options)[1], printer.text)
