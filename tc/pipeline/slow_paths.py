"""Says, once a kernel is lowered, what kept it from a better mapping, and whether it leaves the device idle.

Nothing here decides anything. The words name no tensor, because equal kernels share them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.analysis.contraction import is_contraction, recognise, unwidened
from tc.analysis.costs import expression_work, point_work
from tc.diagnostics import Origin
from tc.ir import walk
from tc.ir.dtypes import BF16, F16, F32
from tc.ir.expr import Var, extent
from tc.ir.kernel import Kernel
from tc.ir.program import Range, Reduce, Update, domain, loops
from tc.loops import Invoke, Nest, Remark, instructions
from tc.options import Cpu, Gpu
from tc.rewrite.device import Device
from tc.schedule.matrix import sizes

_UNTILED = ("general", "loop", "reduce", "rows", "columns")
_TENSOR_CORE_HEADERS = ("cuda/mma.cuh", "cuda/hopper.cuh")
_LARGE = 1 << 26  # operations in a kernel that may warn
_LONG = 1 << 20  # operations for one thread: some milliseconds
_ENOUGH_THREADS = {Gpu: 1024, Cpu: 2}

_MORE_POINTS = "Compute partial results along a new axis, and combine them in a second statement."
_BATCH = "Run independent sequences in one call, along an axis of their own."


@dataclass(frozen=True)
class _Finding:
    origin: Origin
    text: str
    advice: str = _MORE_POINTS
    warns: bool = False


def sources(kernel: Kernel) -> list[Origin]:
    """What a `Remark` points into. Those of equal kernels correspond."""
    return [step.origin for step in (*kernel.statements, *loops(kernel.phases))]


def remarked(nests: Sequence[Nest], kernel: Kernel, original: Kernel, device: Device) -> list[Nest]:
    """The nests of `kernel`, which rewrites made from `original`, with what there is to say about them."""
    positions = {origin: n for n, origin in enumerate(sources(original))}
    remarks = tuple(Remark(positions.get(f.origin, 0), f.text, f.warns) for f in _findings(kernel, nests, device))
    return [replace(nests[0], remarks=remarks), *nests[1:]]


def _findings(kernel: Kernel, nests: Sequence[Nest], device: Device) -> list[_Finding]:
    on_gpu, kind = isinstance(device.target, Gpu), nests[0].name
    if kind == "sort":  # its mapping spreads even one row over the device
        return []
    found = []
    is_general = kind == "general" or (on_gpu and kind == "loop")
    if is_general:
        obstacle = next(_obstacles(kernel, device))
        found.append(replace(obstacle, text=f"general mapping, because {obstacle.text}"))
    for product in filter(is_contraction, kernel.reductions):
        if kind in _UNTILED:
            found.append(_Finding(product.origin, f"not tiled, because {_why_untiled(kernel, product, device)}"))
        elif isinstance(device.target, Gpu) and not _uses_tensor_cores(nests):
            found.append(_Finding(product.origin, f"no tensor cores, because {_why_no_cores(product, device.target)}"))
    threads = kernel.points if is_general and on_gpu else max(n.block.extent * n.thread.extent for n in nests)
    return found + list(_idle(kernel, threads, device, is_general))


def _idle(kernel: Kernel, threads: int, device: Device, is_general: bool) -> Iterator[_Finding]:
    options, work = device.options, kernel.points * point_work(kernel)
    if threads >= _ENOUGH_THREADS[type(device.target)] or work <= max(_LARGE, _LONG * threads):
        return
    if options.split or options.tile or options.threads:  # the user or the tuner asked for it
        return
    last = (kernel.reductions or kernel.statements)[-1]
    cause = _Finding(last.origin, f"it has too few independent points ({kernel.points:,})")
    cause = next(_obstacles(kernel, device)) if is_general or kernel.has_loop else cause
    size = f"a kernel of about {round(work, 1 - len(str(work))):,} operations"
    text = f"{size} keeps only {threads} of the device's threads busy, because {cause.text}. {cause.advice}"
    yield replace(cause, text=text, warns=True)


def _names(indices: Sequence[Var]) -> str:
    return ", ".join(f"`{index.name}`" for index in indices)


def _varying(over: Range) -> str:
    """What a range that is not constant depends on."""
    ends = over.lo, over.hi
    named = [variable for variable in walk.variables(*ends) if variable.within]
    source = "data" if walk.loads(*ends) else _names(named) or "a scalar"
    return f"the range of `{over.index.name}` depends on {source}"


def _obstacles(kernel: Kernel, device: Device) -> Iterator[_Finding]:
    """The properties that the tuned mappings refuse, the likeliest first. There is always one."""
    heaviest = max(kernel.statements, key=lambda s: expression_work(s.value))
    if isinstance(device.target, Cpu) and device.options.vector == 1:
        yield _Finding(heaviest.origin, "the options have vector=1")
    for loop in loops(kernel.phases):
        yield _Finding(loop.origin, f"the iterations of `{loop.range.index.name}` must run in order", _BATCH)
    for s in kernel.statements:
        inner = [r for r in domain(s) if r.index not in kernel.outer]
        for over in (r for r in inner if not r.constant):
            nested = any(walk.mentions(end, (r.index for r in inner)) for end in (over.lo, over.hi))
            if nested or isinstance(s, Update):
                yield _Finding(s.origin, _varying(over))
    for s in kernel.statements:
        if kernel.inner(s) and (not kernel.reductions or isinstance(s, Reduce) or (isinstance(s, Update) and s.op)):
            yield _Finding(s.origin, f"the other statements of its kernel do not share {_names(kernel.inner(s))}")
    yield _Finding(
        heaviest.origin, "its expression is too large for a tuned mapping", "Cut it into several statements."
    )


def _why_untiled(kernel: Kernel, product: Reduce, device: Device) -> str:
    if kernel.has_loop:
        return "it lies in a loop that runs inside one kernel"
    if product.gives_position:
        return f"it is an {product.op}"
    if not bounds.are_independent(product.ranges):
        return "the range of one of its reduction indices depends on another"
    contraction = recognise(kernel)
    if contraction is None:
        if any(map(kernel.inner, kernel.statements)):
            return "it shares a kernel with statements over other axes"
        if walk.has_checks(product.value):
            return "a subscript is checked under a guard, or depends on both the row and the column"
        return "its term does not come apart into a few operands that each ignore the rows or the columns"
    rows, columns = extent(contraction.rows), extent(contraction.columns)
    if isinstance(device.target, Cpu):
        return f"another mapping looked cheaper for a result of {rows} x {columns}"
    if not sizes.has_reuse(contraction, sizes.matrix_type(contraction, kernel, device.target, device.options)):
        return f"a result of {rows} x {columns} reuses too little"
    return "no tile fits in registers and shared memory"


def _uses_tensor_cores(nests: Sequence[Nest]) -> bool:
    called = (i.primitive for nest in nests for i in instructions(nest.body) if isinstance(i, Invoke))
    return any(primitive.header in _TENSOR_CORE_HEADERS for primitive in called)


def _why_no_cores(product: Reduce, target: Gpu) -> str:
    alone = recognise(Kernel(product.axes, (product,), frozenset([product.target])))
    if product.op != "add" or (alone and not alone.accumulations[0].products):
        return "it is not a sum of products"
    if product.target.dtype is not F32:
        return f"it adds up in {product.target.dtype}"
    read = {load.dtype for load in walk.loads(product.value) if load.dtype.is_float}
    if BF16 in read and target.capability < 80:
        return "bfloat16 needs sm_80"
    remedy = "; tc.Options(tf32=True) allows rounding them" if target.capability >= 80 else ""
    if read not in ({F16}, {BF16}):
        return f"its operands are not all half or all bfloat16{remedy}"
    if alone and {unwidened(e).dtype for e in (*alone.left, *alone.right)} != read:
        return f"its operands are computed in float{remedy}"
    return "its sizes, or the statements that share its kernel, do not suit them"
