"""Warns where a value that has overflowed, or lost digits, goes on to be used as if it had not."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tc.diagnostics import Span
from tc.ir import build, walk
from tc.ir.dtypes import F32, F64, I32, DType
from tc.ir.expr import Const, Expr, Op, Select
from tc.sema.accesses import Guard
from tc.sema.context import Frame
from tc.sema.spaces import Domain
from tc.sema.values import Scalar
from tc.sema.wording import quoted

_EXACT = frozenset({"add", "sub", "mul", "neg", "abs", "fabs", "min", "max", "fmin", "fmax", "complex"})
_WHOLE = frozenset({"floor", "ceil", "round", "trunc"})


def warn_of_conversion(frame: Frame, value: Scalar, dtype: DType) -> None:
    if value.wrapped and dtype.is_float:
        problem = f"{quoted(value.wrapped)} wraps round in 32 bits before it is used as a float"
        remedy = "widen an operand, as in `int64(i) * i`, or keep the wrapping with a cast, as in `int(i * i)`"
        frame.warn(value.wrapped, "wrapped", f"{problem}; {remedy}")
    if value.rounded and dtype.real is F64:
        problem = f"{quoted(value.rounded)} is kept as float, so it has lost digits by the time that it meets a double"
        frame.warn(value.rounded, "rounded", f"{problem}; write its value as `double(...)`, or as `float(...)`")


def wraps(domain: Domain, guard: Guard, op: str, left: Scalar, right: Scalar, result: Scalar) -> bool:
    """Whether `left op right` is `int32` arithmetic on indices that overflows at some point of the statement."""
    if result.dtype is not I32 or result.wrapped or result.uses.opaque or not result.uses.indices:
        return False
    if op == "<<" and left.constant:
        escape = domain.escape(right.index, I32.bits - left.constant.bit_length(), guard)
    elif op in ("+", "-", "*"):
        escape = domain.escape(build.sub(result.index, I32.limits[0]), 1 << I32.bits, guard)
    else:
        return False
    return escape is not None and escape.certain


def loses_digits(value: Scalar) -> bool:
    """Whether it is a float with no width that `float` cannot hold. Whole numbers are taken to be small."""

    def operands(node: Expr) -> Sequence[Expr]:
        if isinstance(node, Op) and node.name in _WHOLE:
            return ()
        return [child for child in node.children[isinstance(node, Select) :] if child.dtype.is_float]

    def is_exact(node: Expr) -> bool:
        match node:
            case Const(number):
                return build.const(number, F32).value == number or math.isnan(number)
            case Op("div", (_, Const(divisor))):
                return abs(math.frexp(divisor)[0]) == 0.5
            case Op(name):
                return name in _EXACT or name in _WHOLE
        return True

    return value.double is not None and not all(map(is_exact, walk.nodes(value.double, children=operands)))


def rounded_source(operands: Sequence[Scalar]) -> Span | None:
    """The rounding that limits their result, which none does if an operand is a `float` in its own right."""
    firm = [x for x in operands if x.dtype.is_float and not x.is_loose]
    return firm[0].rounded if firm and all(x.rounded for x in firm) else None
