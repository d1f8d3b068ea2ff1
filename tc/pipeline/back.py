"""From an inlined program to a plan: rewrites, fusion, mapping and code generation."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from tc import fuse
from tc.codegen import Dialect, assemble, c, cuda
from tc.codegen.expressions import ExpressionPrinter
from tc.codegen.names import Names
from tc.fuse import in_place
from tc.ir import pairing
from tc.ir.expr import Tensor
from tc.ir.kernel import Fused, Kernel
from tc.ir.program import Layout, Program
from tc.options import Cpu, Gpu, Options
from tc.pipeline import lowering, passes, scratch
from tc.pipeline.complex_plans import layouts_of_pairs, with_complex_buffers
from tc.pipeline.guards import disabled, verify
from tc.plan import Plan
from tc.rewrite.device import Device
from tc.rewrite.pieces import in_pieces
from tc.schedule import polyhedral
from tc.schedule.outline import outline
from tc.schedule.ragged import Ragged, strided
from tc.sizes.call import Call, General
from tc.sizes.trim import trim
from tc.sizes.widen import Widened, widen

_MOST_ROUNDS = 3  # of cutting into pieces, each along one more axis


def _accepts(device: Device, kernel: Kernel) -> bool:
    return device.accepts(passes.rewrite_kernel(kernel, device)[0])  # any other only merges parts


def _grouped(program: Program, device: Device) -> Fused:
    accepts = functools.partial(_accepts, device)
    return fuse.group(program, accepts, lambda loop: polyhedral.rule(loop, device.target), device.options.fuse)


def _recomputed(program: Program, fused: Fused, device: Device) -> Program:
    """With copies of the large products that `fused` stores, if their readers can then stream."""
    if not device.options.fuse or passes.RECOMPUTE in disabled():
        return program
    accepts, same_bits = functools.partial(_accepts, device), isinstance(device.target, Gpu)
    program = fuse.recompute_products(program, set(scratch.stored(fused)), accepts, same_bits)
    verify(program)
    return program


def _within_limit(flat: Program, device: Device) -> Fused:
    """What is stored is known only after fusion, so a program that takes too much is cut up and fused again."""

    def grouped(rewritten: Program) -> Fused:
        return _grouped(passes.rewrite_program(rewritten, device, passes.STORAGE_PASSES), device)

    program, limit = passes.rewrite_program(flat, device), scratch.limit(flat, device.options)
    program = passes.rewrite_program(program, device, passes.EXACT_PASSES)
    best = fused = grouped(program)
    if (streamed := _recomputed(program, fused, device)) is not program:
        best = fused = grouped(program := streamed)
    for _ in range(_MOST_ROUNDS):
        cut = in_pieces(program, set(scratch.stored(fused)), limit) if scratch.peak(fused) > limit else program
        if cut is program:
            break
        verify(program := cut)
        best = min(best, fused := grouped(program), key=scratch.peak)
    return best


def _plan(fused: Fused, layouts: Mapping[str, Layout], ragged: Mapping[Tensor, Ragged], device: Device) -> Plan:
    target, options = device.target, device.options
    if isinstance(target, Gpu):
        dialect = Dialect(target.arch, cuda.CudaPrinter, cuda.HEADERS, cuda.compiler_options(options))
    else:
        dialect = Dialect("cpu", c.CPrinter, c.HEADERS, c.compiler_options(options))
    return assemble(fused.program, lowering.schedule(fused, layouts, ragged, target, options), layouts, dialect)


def compile_plan(flat: Program, layouts: Mapping[str, Layout], target: Gpu | Cpu, options: Options) -> Plan:
    """`layouts` has the arguments that are not dense, row-major and aligned to 16 bytes."""
    device = lowering.device_of(target, options)
    fused = _within_limit(pairing.for_kernels(flat), device)
    plan = with_complex_buffers(_plan(fused, layouts_of_pairs(flat, layouts), {}, device), flat)
    return replace(plan, warnings=(*plan.warnings, *scratch.warnings(fused, plan, options)))


def compile_class(call: Call, target: Gpu | Cpu, options: Options) -> General:
    """For all the calls that have this one's key."""
    device, widened = lowering.device_of(target, options), widen(call.template, call.pattern, call.sizes)
    verify(widened.program)
    program = passes.rewrite_program(widened.program, device)
    fused, ragged = _trimmed(program, widened, call, device)
    if (streamed := _recomputed(program, fused, device)) is not program:
        fused, ragged = _trimmed(streamed, widened, call, device)
    return General(_plan(fused, call.fixed_layouts, ragged, device), widened.checks)


def _trimmed(program: Program, widened: Widened, call: Call, device: Device) -> tuple[Fused, dict[Tensor, Ragged]]:
    program = passes.rewrite_program(program, device, passes.STORAGE_PASSES)
    program, lengths = trim(program, widened, in_place.storage(program))
    ragged = {tensor: Ragged(own) for tensor, own in lengths.items()}
    for p in program.parameters:
        if isinstance(p, Tensor) and p.name in call.arrangements:
            ragged[p] = strided(p.name, lengths[p], call.arrangements[p.name].order, call.arrangements[p.name].limits)
            program = replace(program, parameters=(*program.parameters, *ragged[p].scalars))
    return _grouped(program, device), ragged


def describe_schedule(flat: Program, layouts: Mapping[str, Layout], target: Gpu | Cpu, options: Options) -> str:
    printer = ExpressionPrinter(Names(), lambda check: 0)
    device = lowering.device_of(target, options)
    fused = _within_limit(pairing.for_kernels(flat), device)
    return outline(lowering.schedule(fused, layouts_of_pairs(flat, layouts), {}, target, options), printer.text)
