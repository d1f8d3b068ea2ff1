"""Stores the few elements that a point makes from long reductions one by one, so that they are a plain epilogue.

The two parts of a complex product and the components of a force are the usual cases.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tc.analysis.costs import has_short_epilogue
from tc.ir import build
from tc.ir.expr import Tensor
from tc.ir.kernel import Kernel, written_out
from tc.ir.program import Map, Range, Statement, Update
from tc.rewrite.device import Device


def unroll_outputs(kernel: Kernel, device: Device) -> list[Kernel]:
    if not has_short_epilogue(kernel):
        return [kernel]
    short: dict[Tensor, Map] = {}
    phases: list[Statement] = []
    for s in (s.rewritten(written_out(short)) for s in kernel.statements):
        if not (isinstance(s, Map) and (inner := kernel.inner(s))):
            phases.append(s)
            continue
        short[s.target] = s
        ranges, subscripts = tuple(map(Range.of, kernel.outer)), tuple(map(build.subscript, s.axes))
        whole = Update(s.target, s.target, ranges, subscripts, s.value, s.origin, s.needed, absorbed=s.absorbed)
        for point in itertools.product(*(map(build.const, range(a.extent)) for a in inner)):
            phases += [whole.rewritten(given=dict(zip(inner, point)))] * (s.target in kernel.stored)
    return [replace(kernel, phases=tuple(phases))]
