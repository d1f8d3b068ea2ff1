"""From an inlined program to a plan: rewrites, fusion, mapping and code generation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tc import fuse
from tc.codegen import Dialect, assemble, c, cuda
from tc.codegen.expressions import ExpressionPrinter
from tc.codegen.names import Names
from tc.fuse import in_place
from tc.ir.expr import Tensor
from tc.ir.kernel import Kernel
from tc.ir.program import Layout, Program
from tc.loops import HostLoop, Instance
from tc.options import Cpu, Gpu, Options
from tc.pipeline import lowering, passes
from tc.pipeline.guards import verify
from tc.plan import Plan
from tc.rewrite.device import Device
from tc.schedule import devices, polyhedral
from tc.schedule.outline import outline
from tc.schedule.ragged import Ragged, strided
from tc.sizes.call import Call, General
from tc.sizes.trim import trim
from tc.sizes.widen import widen


def _schedule(
    program: Program, layouts: Mapping[str, Layout], ragged: Mapping[Tensor, Ragged], device: Device
) -> list[Instance | HostLoop]:
    target, options = device.target, device.options

    def accepts(kernel: Kernel) -> bool:
        return all(devices.accepts(part, target, options) for part in passes.rewrite_kernel(kernel, device))

    fused = fuse.group(program, accepts, lambda loop: polyhedral.rule(loop, target), options.fuse)
    return lowering.schedule(fused, layouts, ragged, target, options)


def _plan(program: Program, layouts: Mapping[str, Layout], ragged: Mapping[Tensor, Ragged], device: Device) -> Plan:
    if isinstance(device.target, Gpu):
        dialect = Dialect(device.target.arch, cuda.CudaPrinter, cuda.HEADERS, cuda.compiler_options(device.options))
    else:
        dialect = Dialect("cpu", c.CPrinter, c.HEADERS, c.compiler_options(device.options))
    return assemble(program, _schedule(program, layouts, ragged, device), layouts, dialect)


def compile_plan(flat: Program, layouts: Mapping[str, Layout], target: Gpu | Cpu, options: Options) -> Plan:
    """`layouts` has the arguments that are not dense, row-major and aligned to 16 bytes."""
    device = Device(target, options)
    return _plan(passes.rewrite_program(flat, device), layouts, {}, device)


def compile_class(call: Call, target: Gpu | Cpu, options: Options) -> General:
    """For all the calls that have this one's key."""
    device, widened = Device(target, options), widen(call.template, call.pattern, call.sizes)
    verify(widened.program)
    program = passes.rewrite_program(widened.program, device)
    program, lengths = trim(program, widened, in_place.storage(program))
    ragged = {tensor: Ragged(own) for tensor, own in lengths.items()}
    for p in program.parameters:
        if isinstance(p, Tensor) and p.name in call.arrangements:
            ragged[p] = strided(p.name, lengths[p], call.arrangements[p.name].order, call.arrangements[p.name].limits)
            program = replace(program, parameters=(*program.parameters, *ragged[p].scalars))
    return General(_plan(program, call.fixed_layouts, ragged, device), widened.checks)


def describe_schedule(flat: Program, layouts: Mapping[str, Layout], target: Gpu | Cpu, options: Options) -> str:
    printer = ExpressionPrinter(Names(), lambda check: 0)
    device = Device(target, options)
    return outline(_schedule(passes.rewrite_program(flat, device), layouts, {}, device), printer.text)
