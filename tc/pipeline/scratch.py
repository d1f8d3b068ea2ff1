"""How much scratch a program may have, how much it takes as it is fused, and what to say if that is more."""

from __future__ import annotations

import math

from tc.ir.dtypes import DType
from tc.ir.expr import Tensor
from tc.ir.kernel import Fused, kernels
from tc.ir.program import Program, statements
from tc.options import Options
from tc.plan import Plan

_DEFAULT_LIMIT = 256 << 20


def _limit(data: int, options: Options) -> int:
    return max(_DEFAULT_LIMIT, data) if options.scratch_limit is None else options.scratch_limit


def limit(program: Program, options: Options) -> int:
    data = (*program.parameters, *(tensor for _, tensor in program.results))
    return _limit(sum(t.nbytes for t in data if isinstance(t, Tensor)), options)


def _bytes(plan: Plan, *roles: str) -> int:
    return sum(math.prod(b.shape) * DType(b.dtype).bytes for b in plan.buffers if b.role in roles)


def is_over(plan: Plan, options: Options) -> bool:
    return _bytes(plan, "scratch") > _limit(_bytes(plan, "input", "inout", "output"), options)


def stored(fused: Fused) -> list[Tensor]:
    """The values that pass between kernels through scratch."""
    program = fused.program
    given = {fused.storage.get(t, t) for t in (*program.parameters, *program.outputs) if isinstance(t, Tensor)}
    values = (s.target for kernel in kernels(fused.body) for s in kernel.statements if s.target in kernel.stored)
    return [tensor for tensor in values if fused.storage.get(tensor, tensor) not in given]


def peak(fused: Fused) -> int:
    """The most bytes of those that are alive at once. Mappings may add some of their own."""
    temporary = {fused.storage.get(tensor, tensor) for tensor in stored(fused)}
    uses = [
        temporary.intersection(fused.storage.get(t, t) for t in (*k.inputs, *k.stored)) for k in kernels(fused.body)
    ]
    last = {tensor: position for position, used in enumerate(uses) for tensor in used}
    alive: set[Tensor] = set()
    most = 0
    for position, used in enumerate(uses):
        most = max(most, sum(tensor.nbytes for tensor in alive | used))
        alive = {tensor for tensor in alive | used if last[tensor] > position}
    return most


def warnings(fused: Fused, plan: Plan, options: Options) -> list[str]:
    if not is_over(plan, options):
        return []
    program, taken, most = fused.program, _bytes(plan, "scratch"), limit(fused.program, options)
    given = {fused.storage.get(t, t) for t in program.outputs}
    made = [s for s in statements(program.body) if fused.storage.get(s.target, s.target) not in given]
    kept = set(stored(fused))
    text = f"this call takes {taken:,} bytes of scratch, over its limit of {most:,}"
    remedy = "Call it on less at a time, or allow more with tc.Options(scratch_limit=...)."
    if not made:
        return [program.origin.describe(f"{text}. {remedy}")]
    largest = max(made, key=lambda s: (s.target.nbytes * 8 > taken and s.target in kept, s.target.nbytes))
    name, shape = largest.target.name, largest.target.shape
    cause = f"could not compute `{name}`, of shape {shape}, in smaller pieces"
    return [largest.origin.describe(f"{text}, and {cause}. {remedy}")]
