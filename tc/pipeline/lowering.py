"""Rewrites, maps and lowers a fused program, kernel by kernel."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tc.analysis import column_sums
from tc.diagnostics import ArgumentError, Error, InternalError
from tc.ir import walk
from tc.ir.expr import Tensor
from tc.ir.kernel import Fused, Kernel, Repeated
from tc.ir.program import Layout, Update, domain, origins, volume
from tc.loops import Array, HostLoop, If, Instance, Nest
from tc.options import Cpu, Gpu, Options
from tc.pipeline import passes, slow_paths
from tc.pipeline.guards import disabled
from tc.pipeline.sharing import SharedNests
from tc.rewrite.device import Device
from tc.schedule import devices
from tc.schedule.builder import element
from tc.schedule.context import Summing
from tc.schedule.gpu import grids, merging
from tc.schedule.memory import Memory
from tc.schedule.packing import pack
from tc.schedule.ragged import Ragged

_SPLIT = "the parts of a split reduction must all be done before they are merged"
_COPY = "repack"
_LONGEST_SWEEP = 3  # kernels: rows, and sums of columns before and after them
_FEW_PARTS = 1024  # that are merged sooner than another launch would start


class _Summed(NamedTuple):
    mapping: Summing
    merging: Kernel


def device_of(target: Gpu | Cpu, options: Options) -> Device:
    return Device(target, options, accepts=lambda kernel: devices.accepts(kernel, target, options))


def schedule(
    fused: Fused, layouts: Mapping[str, Layout], ragged: Mapping[Tensor, Ragged], target: Gpu | Cpu, options: Options
) -> list[Instance | HostLoop]:
    memory = Memory(fused, layouts, ragged)
    return _region(fused.body, target, options, memory, SharedNests(memory), itertools.count(1))


def _region(
    body: Sequence[Kernel | Repeated],
    target: Gpu | Cpu,
    given: Options,
    memory: Memory,
    shared: SharedNests,
    numbers: Iterator[int],
) -> list[Instance | HostLoop]:
    steps: list[Instance | HostLoop] = []
    common = replace(given, kernels=())
    for step, summed in _sharing_sweeps(body, target, common, memory):
        if isinstance(step, Repeated):
            loop = HostLoop(step.range, tuple(_region(step.body, target, given, memory, shared, numbers)), step.period)
            if step.test:
                flag = memory.place(step.test.statements[0].target).array
                first, again = (_launches(step.test, target, common, memory, shared) for _ in range(2))
                # The host of a GPU launches ahead of what it knows.
                inner = [_while_set(flag, s) for s in loop.body] if isinstance(target, Gpu) else loop.body
                steps += first
                loop = replace(loop, body=(*inner, *again), flag=flag)
            steps.append(loop)
            continue
        # The copies of a product must agree to the bit, so they all keep the same settings.
        number, is_copy = next(numbers), any(r.recomputed for r in step.reductions)
        options = common if is_copy else given.for_kernel(number)
        made = _launches(step, target, options, memory, shared, summed)
        previous = steps[-1] if steps and isinstance(target, Gpu) and options.fuse and not summed else None
        if isinstance(previous, Instance) and merging.can_merge(previous, made[0]):
            threads = previous.nest.thread.extent
            if made[0].nest.thread.extent != threads and options.threads is None:
                with contextlib.suppress(ArgumentError):
                    retried = _launches(step, target, replace(options, threads=threads), memory, shared)
                    made = retried if len(retried) <= len(made) and merging.can_merge(previous, retried[0]) else made
            if made[0].nest.thread.extent == threads:
                steps[-1] = replace(shared.merged(previous, made.pop(0)), numbers=(*previous.numbers, number))
        made = [replace(launch, numbers=(number,)) for launch in made]
        steps += (HostLoop(waves.ticks, (i,), waves.period) if (waves := i.nest.waves) else i for i in made)
    return [grids.launchable(step) for step in steps] if isinstance(target, Gpu) else steps


def _while_set(flag: Array, step: Instance | HostLoop) -> Instance | HostLoop:
    """The step, made to do nothing once the flag is false."""
    if isinstance(step, HostLoop):
        return replace(step, body=tuple(_while_set(flag, inner) for inner in step.body))
    formal = replace(flag)  # the nest may have been made for a kernel that uses the flag itself
    nest = replace(step.nest, body=(If(element(formal), step.nest.body),))
    return replace(step, nest=nest, actuals={**step.actuals, formal: flag})


def _sharing_sweeps(
    body: Sequence[Kernel | Repeated], target: Gpu | Cpu, options: Options, memory: Memory
) -> Iterator[tuple[Kernel | Repeated, _Summed | None]]:
    """The steps, with each run of kernels that one sweep of rows can serve as a single kernel."""
    position, enabled = 0, options.fuse and options.split != 1 and passes.COLUMN_SUMS not in disabled()
    while position < len(body):
        ahead = itertools.takewhile(
            lambda step: isinstance(step, Kernel), body[position : position + _LONGEST_SWEEP * enabled]
        )
        run, summed = [step for step in ahead if isinstance(step, Kernel)], None
        while run and not (summed := _summed(run, target, options, memory)):
            run.pop()
        if len(run) > 1:
            phases, stored = [s for k in run for s in k.phases], [t for k in run for t in k.stored]
            yield replace(run[-1], outer=(), phases=tuple(phases), stored=frozenset(stored)), summed
        else:
            yield body[position], summed
        position += max(1, len(run))


def _summed(run: Sequence[Kernel], target: Gpu | Cpu, options: Options, memory: Memory) -> _Summed | None:
    if not (found := column_sums.recognise(run)):
        return None
    (rows,) = passes.rewrite_kernel(found.rows, Device(target, options))
    mapping = devices.summed_rows(replace(found, rows=rows), target, options, memory)
    return _Summed(mapping, found.merging(mapping.partials)) if mapping else None


def _launches(
    kernel: Kernel,
    target: Gpu | Cpu,
    options: Options,
    memory: Memory,
    shared: SharedNests,
    summed: _Summed | None = None,
) -> list[Instance]:
    def lower() -> list[Nest]:
        if summed is None:
            return _lowered(kernel, target, options, memory)
        split = 1 if summed.mapping.partials[0].shape[0] <= _FEW_PARTS else None
        merging = _lowered(summed.merging, target, replace(options, split=split), memory)
        return [*summed.mapping.lower(), *(replace(nest, remarks=()) for nest in merging)]

    sources = tuple(dict.fromkeys(origins(kernel.statements)))
    try:
        first, *rest = shared.lowered(kernel, options, lower)
    except Error:
        raise
    except Exception as error:
        raise InternalError(sources[-1].describe(f"scheduling failed: {error!r}. This is a bug in tc")) from error
    launches = [replace(first, bytes_moved=_bytes_moved(kernel)), *rest]
    boundaries = [*(_why_another(launch.nest) for launch in launches[:-1]), kernel.boundary]
    launches = [replace(launch, origins=sources, boundary=why) for launch, why in zip(launches, boundaries)]
    cited = slow_paths.sources(kernel)
    return [
        replace(i, order=kernel.order, remarks=tuple((cited[r.position], r) for r in i.nest.remarks)) for i in launches
    ]


def _why_another(nest: Nest) -> str:
    """Why it is not its kernel's last launch."""
    if nest.name == _COPY:
        return "the product loads wide from a copy of this operand"
    return "isl runs its statements in separate nests" if nest.tree else _SPLIT


def _lowered(kernel: Kernel, target: Gpu | Cpu, options: Options, memory: Memory) -> list[Nest]:
    device = replace(
        device_of(target, options),
        split=lambda whole: devices.split(whole, target, options, memory),
        innermost=lambda whole: devices.innermost(whole, target, options, memory),
    )
    kernels, nests = passes.rewrite_kernel(kernel, device), list[Nest]()
    for part in kernels:
        first, *rest = slow_paths.remarked(devices.choose(part, target, options, memory).lower(), part, kernel, device)
        if part is not kernels[-1] and part.reductions:
            name = "split-K" if first.name == "contraction" else "split"
            first = replace(first, mapping=f"{first.mapping}; {name} in {part.points // kernel.points} parts")
        elif part is not kernels[-1]:
            first = replace(first, name=_COPY, mapping=f"{first.mapping}; it makes {part.statements[0].target.name}")
        nests += (first, *rest)
    return list(map(pack, nests))


def _bytes_moved(kernel: Kernel) -> int:
    """Each element that the kernel reads or writes, once."""
    inputs = set(kernel.inputs)
    read: dict[Tensor, int] = dict.fromkeys(inputs, 0)
    written = 0
    for s in kernel.statements:
        points = s.target.size if kernel.has_loop else volume(domain(s))
        for load in (load for load in walk.loads(*s.expressions) if load.tensor in inputs):
            used = set(walk.variables(load))
            read[load.tensor] += (
                load.tensor.size if kernel.has_loop else volume(r for r in domain(s) if r.index in used)
            )
        if s.target in kernel.stored or (kernel.has_loop and isinstance(s, Update) and s.target.size > kernel.points):
            written += min(points, s.target.size) * s.target.dtype.bytes
    return written + sum(min(count, tensor.size) * tensor.dtype.bytes for tensor, count in read.items())
