"""Finds where a mask makes the terms of a reduction its identity, so that they can be left out."""

from __future__ import annotations

import math
from dataclasses import replace

from tc.ir import build, walk
from tc.ir.dtypes import BOOL
from tc.ir.expr import Cast, Const, Expr, Op, Select, Tensor
from tc.ir.kernel import Kernel
from tc.ir.program import Reduce, identity
from tc.poly.extremes import Points


def is_positive(e: Expr) -> bool:
    """Whether it is a constant above 0, of a moderate size."""
    match e:
        case Const(value):
            return 1e-9 < value < 1e9
        case Op("sqrt" | "rsqrt" | "mul" | "div", args):
            return all(map(is_positive, args))
    return False


def equals(e: Expr, neutral: float) -> Expr:
    """A condition under which `e` is `neutral`, as long as the scores are finite."""
    match e:
        case Const(value):
            return build.const(value == neutral, BOOL)
        case Select(condition, then, otherwise):
            return build.select(condition, equals(then, neutral), equals(otherwise, neutral))
        case Cast(value) if value.dtype.is_float and e.dtype.is_float:
            return equals(value, neutral)
        case Op("add", (a, b)) if math.isinf(neutral):
            return build.either(equals(a, neutral), equals(b, neutral))
        case Op("sub", (a, _)) if math.isinf(neutral):
            return equals(a, neutral)
        case Op("exp", (a,)) if neutral == 0:
            return equals(a, -math.inf)
        case Op("div", (a, _)) if neutral == 0:
            return equals(a, neutral)
        case Op("mul", (a, b)) if neutral == 0:
            return build.either(equals(a, neutral), equals(b, neutral))
        case Op("mul" | "div", (a, b)) if math.isinf(neutral) and is_positive(b):
            return equals(a, neutral)
        case Op("mul", (a, b)) if math.isinf(neutral) and is_positive(a):
            return equals(b, neutral)
    return build.FALSE


def trimmed(kernel: Kernel) -> Kernel:
    """With each reduction stopping where a mask rules out the rest of its terms: at a position in a cache, say."""
    ends: dict[Tensor, Expr] = {}
    for r in kernel.substituted()[0]:
        if len(r.ranges) == 1 and r.ranges[0].constant and not r.gives_position and not walk.has_checks(r.value):
            dead, index = equals(r.value, identity(r.op, r.value.dtype).value), r.ranges[0].index
            if walk.mentions(dead, [index]) and index.extent:
                live = Points((index, *kernel.inner(r)), [build.op("not", dead)])
                # The first term stays, so that a softmax of nothing but -inf is still NaN.
                end = build.add(live.extremes(index, kernel.inner(r))[1], 1)
                if not isinstance(end, Const) and set(walk.tensors(end)) <= set(kernel.inputs):
                    ends[r.target] = end
    phases = [
        replace(s, ranges=(replace(s.ranges[0], hi=ends[s.target]),))
        if isinstance(s, Reduce) and s.target in ends
        else s
        for s in kernel.statements
    ]
    return replace(kernel, phases=tuple(phases))
