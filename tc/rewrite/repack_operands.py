"""Copies an operand with another axis innermost, where a contraction would read it many times in small pieces.

O(n,m,y,x) +=! X(n,c,y+p,x+q) * ...     =>      X'(n,h,w,c) = X(n,c,h,w)
                                                O(n,m,y,x) +=! X'(n,y+p,x+q,c) * ...
"""

from __future__ import annotations

from dataclasses import replace

from tc.ir import build
from tc.ir.expr import Expr, Load, Tensor, numbered_axes
from tc.ir.kernel import Kernel
from tc.ir.program import Map
from tc.rewrite.device import Device


def repack_operands(kernel: Kernel, device: Device) -> list[Kernel]:
    innermost = device.innermost(kernel)
    if not innermost:
        return [kernel]
    orders = {t: [*(n for n in range(len(t.shape)) if n != last), last] for t, last in innermost.items()}
    copies = {t: Tensor(f"{t.name}_packed", t.dtype, tuple(t.shape[n] for n in order)) for t, order in orders.items()}

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in copies:
            return None
        return build.load(copies[node.tensor], [node.subscripts[n] for n in orders[node.tensor]])

    def copying(tensor: Tensor) -> Kernel:
        axes = numbered_axes(tensor.shape)
        own = tuple(axes[n] for n in orders[tensor])
        copy = Map(copies[tensor], own, build.load(tensor, axes), kernel.reductions[0].origin)
        return Kernel(tuple(a for a in own if a.extent != 1), (copy,), frozenset([copy.target]))

    return [*map(copying, copies), replace(kernel, phases=tuple(s.rewritten(rule) for s in kernel.statements))]
