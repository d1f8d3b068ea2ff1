"""The built-in functions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tc.diagnostics import Span
from tc.ir import build, complexes, draws
from tc.ir.dtypes import BOOL, F32, I32
from tc.ir.expr import Expr
from tc.ir.words import BUILT_INS, DRAWS, MATH, OF_COMPLEX
from tc.sema import operators
from tc.sema.context import Frame
from tc.sema.matching import Complaint
from tc.sema.values import FLOAT, Scalar, union
from tc.sema.wording import count
from tc.syntax import tree


def check_arity(name: str, items: Sequence[tree.Node], span: Span, error: Complaint) -> None:
    for item in items:
        if isinstance(item, tree.Named):
            raise error(item.span, f"the arguments of the built-in `{name}` have no names")
    if name in DRAWS:
        if not items or isinstance(items[0], tree.Dots):
            raise error(span, f"`{name}` takes a seed and then its coordinates, as in `{name}(seed, i, j)`")
    elif len(items) != BUILT_INS[name]:
        advice = f"; to reduce write `m {name}=! X(i)`" if name in ("min", "max") and len(items) == 1 else ""
        raise error(span, f"`{name}` takes {count(BUILT_INS[name], 'argument')}, not {len(items)}{advice}")


def _draw(frame: Frame, name: str, operands: Sequence[Scalar], span: Span) -> Scalar:
    for number, operand in enumerate(operands):
        if not operand.dtype.is_integer:
            which = f"coordinate {number}" if number else "the seed"
            problem = f"`{name}` takes an integer seed and integer coordinates, and {which} is {operand.dtype}"
            raise frame.error(span, f"{problem}; for another range or spread, scale the result")
    integers = [x.index if x.constant is None else build.const(x.constant) for x in operands]
    expr = draws.normal(*integers) if name == "normal" else build.op(name, *integers)
    return Scalar(expr, F32, union(x.uses for x in operands) | FLOAT)


def _sign(frame: Frame, value: Scalar, span: Span) -> Scalar:
    def of_float(x: Expr) -> Expr:  # zeros and NaN are their own signs
        return build.select(build.lt(0, x), 1, build.select(build.lt(x, 0), -1, build.op("detach", x)))

    if value.dtype.is_float:
        return operators.floating(frame, [value], of_float)
    dtype = I32 if value.dtype is BOOL else value.dtype
    least, most = (Scalar.integer(end, dtype) for end in (-dtype.is_signed, 1))
    return operators.arithmetic(frame, "min", [operators.arithmetic(frame, "max", [value, least], span), most], span)


def apply(frame: Frame, name: str, operands: Sequence[Scalar], span: Span) -> Scalar:
    value = operands[0]
    if name in DRAWS:
        return _draw(frame, name, operands, span)
    if name == "complex":
        operators.require_real(frame, operands, "`complex`", span)
        return operators.floating(frame, operands, build.paired)
    if name in ("real", "conj") and not value.dtype.is_complex:
        return value
    if name in OF_COMPLEX:
        return operators.floating(frame, operands, lambda z: complexes.apply(name, build.cast(z, z.dtype.complex)))
    if name not in (*complexes.OPERATIONS, "wide"):
        operators.require_real(frame, operands, f"`{name}`", span, ordered=name in ("min", "max"))
    if name in MATH or (name == "detach" and value.dtype.is_float):
        return operators.floating(frame, operands, functools.partial(complexes.apply, name))
    if name in ("min", "max", "abs"):
        return operators.arithmetic(frame, name, operands, span)
    if name == "sign":
        return _sign(frame, value, span)
    if name in ("isnan", "isinf"):
        test = complexes.apply(name, value.to(value.dtype.wide)) if value.dtype.is_float else build.FALSE
        return operators.truth_value(test, value.uses)
    wide = value.dtype.numeric
    if name == "popcount":
        if value.dtype.is_float:
            raise frame.error(span, f"`popcount` works on integers, not on {value.dtype}")
        uses = value.uses.bent()
        if value.constant is not None:
            return Scalar.integer((value.constant % (1 << wide.bits)).bit_count(), I32, uses)
        return Scalar(build.cast(build.op(name, value.to(wide)), I32), I32, uses)
    return value if name == "detach" or wide is value.dtype else operators.convert(value, wide)
