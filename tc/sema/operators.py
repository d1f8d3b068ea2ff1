"""The types and values of operators and casts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from tc.diagnostics import Span
from tc.ir import build, complexes
from tc.ir.dtypes import BOOL, C64, F32, F64, I32, I64, U32, U64, DType
from tc.ir.expr import Expr
from tc.sema import precision, types
from tc.sema.context import Frame
from tc.sema.values import FLOAT, MOST_BITS, Scalar, Uses, union
from tc.sema.wording import quoted

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod"}
_BITWISE = {"&": "and", "|": "or", "^": "xor"}
_SHIFTS = {"<<": "shl", ">>": "shr"}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_LINEAR = ("add", "sub", "neg")

_UNBOUNDED: dict[str, Callable[..., int]] = {
    **build.INTEGER_FOLDS,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> b if b >= 0 else -(a < 0),
    "abs": abs,
    "min": min,
    "max": max,
}


def common_type(operands: Sequence[Scalar]) -> DType | None:
    """The type that the operands promote to; `None` for a float with no width of its own."""
    firm = [x.dtype for x in operands if not x.is_loose]
    if len(firm) < len(operands) and not any(dtype.is_float for dtype in firm):
        return None
    firm += [C64 for x in operands if x.dtype.is_complex]
    fixed = functools.reduce(types.mixed, [x.dtype for x in operands if not x.is_loose and not x.adapts], BOOL)
    if fixed in (U32, U64) and all(x.fits(fixed) for x in operands if x.adapts):
        return fixed
    return functools.reduce(types.mixed, firm)


def loose_type(operands: Sequence[Scalar], width: DType) -> DType:
    return width.complex if any(x.dtype.is_complex for x in operands) else width


def require_real(frame: Frame, operands: Sequence[Scalar], user: str, span: Span, ordered: bool = False) -> None:
    if any(x.dtype.is_complex for x in operands):
        problem = f"complex numbers have no order, which {user} needs" if ordered else f"{user} takes no complex number"
        raise frame.error(span, f"{problem}; {types.TO_REAL}")


def as_float(frame: Frame, value: Scalar, dtype: DType) -> Expr:
    """An implicit conversion."""
    is_guess = frame.session.probing and frame.types  # with the real types there may be no float
    if value.quotient and dtype.is_float and not is_guess:
        problem = f"{quoted(value.quotient)} divides integers, so it rounds down before it is used as a float"
        remedy = "make one side a float, as in `1.0 / N`, or keep the rounding with a cast, as in `float(i / 2)`"
        frame.warn(value.quotient, "quotient", f"{problem}; {remedy}")
    precision.warn_of_conversion(frame, value, dtype)
    return value.to(dtype)


def floating(frame: Frame, operands: Sequence[Scalar], make: Callable[..., Expr], uses: Uses = FLOAT) -> Scalar:
    """`make` over operands converted to their float type, which has no width if none of them has."""
    dtype = common_type(operands)
    uses = union(x.uses for x in operands) | uses | FLOAT
    if dtype is not None and dtype.is_float:
        expr = make(*[as_float(frame, x, dtype.wide) for x in operands])
        dtype = expr.dtype if expr.dtype.is_complex else dtype.real
        return Scalar(expr, dtype, uses, rounded=precision.rounded_source(operands))
    single, double = (make(*[as_float(frame, x, loose_type(operands, t)) for x in operands]) for t in (F32, F64))
    return Scalar(single, frame.loose.complex if single.dtype.is_complex else frame.loose, uses, double)


def _operand(value: Scalar, dtype: DType) -> Expr:
    if value.adapts and dtype in (U32, U64):
        return build.cast(value.index, dtype) if value.constant is None else build.const(value.constant, dtype)
    return value.to(dtype.wide)


def _uses(frame: Frame, name: str, operands: Sequence[Scalar]) -> Uses:
    uses = union(x.uses for x in operands)
    if name in _LINEAR or not uses.indices:
        return uses
    a, b = operands[0].uses, operands[-1].uses
    if name == "mul" and not a.indices:
        a, b = b, a
    if name not in ("mul", "div", "mod") or b.indices:
        return uses.bent()
    if not a.opaque and b.is_size and not b.loops:
        frame.wanted |= b.launch
    return replace(uses, shifted=a.shifted, curved=uses.curved or name == "mod")


def integer(frame: Frame, name: str, operands: Sequence[Scalar], dtype: DType, span: Span) -> Scalar:
    uses = _uses(frame, name, operands)
    if name in ("shl", "shr"):
        count = operands[1]
        expr = build.op(name, _operand(operands[0], dtype), count.to(count.dtype.numeric))
    else:
        expr = build.op(name, *[_operand(x, dtype) for x in operands])
    quotients = [x.quotient for x in operands if x.quotient and name in (*_LINEAR, "mul")]
    result = Scalar(expr, dtype, uses, quotient=span if name == "div" else next(iter(quotients), None))
    if name in (*_LINEAR, "mul", "div", "min", "max", "abs"):  # a hash takes a remainder or some bits of what wraps
        result = replace(result, wrapped=operands[0].wrapped or operands[-1].wrapped)
    constants = [x.constant for x in operands if x.constant is not None]
    if dtype in (U32, U64) and len(constants) == len(operands) and build.known(expr) is not None:
        return replace(result, constant=build.known(expr))
    if len(constants) == len(operands):
        value = _UNBOUNDED[name](*constants)
        if value.bit_length() > MOST_BITS:
            raise frame.misfit(span, f"{quoted(span)} is too large, even for a double")
        known = Scalar.integer(value)
        if name in ("shl", "shr"):  # the only operators that `build` does not fold
            a, b = build.known(_operand(operands[0], dtype)) or 0, constants[1]
            result = replace(result, expr=build.const(_UNBOUNDED[name](a, b), dtype.wide))
        return replace(result, exact=known.exact, constant=value, adapts=all(x.adapts for x in operands))
    if dtype in (U32, U64) or dtype is BOOL or (uses.opaque and name not in (*_LINEAR, "mul")):
        return result
    exact = build.op(name, *[x.index for x in operands])
    faithful = not uses.opaque and all(x.fits(dtype.wide) and _is_faithful(x) for x in operands)
    if faithful and exact.bounds != I64.limits and dtype.wide.holds(*exact.bounds):
        result = replace(result, expr=build.cast(exact, dtype.wide))
    return replace(result, exact=exact)


def _is_faithful(value: Scalar) -> bool:
    return value.exact is None or value.expr is build.cast(value.exact, value.expr.dtype)


def arithmetic(frame: Frame, name: str, operands: Sequence[Scalar], span: Span) -> Scalar:
    dtype = common_type(operands)
    if dtype is None or dtype.is_float:
        if name not in complexes.OPERATIONS:
            require_real(frame, operands, "`%`" if name == "mod" else f"`{name}`", span, ordered=name != "mod")
        return floating(frame, operands, functools.partial(complexes.apply, name))
    if dtype is BOOL and name in ("min", "max"):
        return integer(frame, "and" if name == "min" else "or", operands, BOOL, span)
    return integer(frame, name, operands, I32 if dtype is BOOL else dtype, span)


def _compare(frame: Frame, name: str, a: Scalar, b: Scalar) -> Scalar:
    uses = (a.uses | b.uses).bent()
    dtype = common_type((a, b)) or loose_type((a, b), frame.loose)
    if dtype.is_float:
        return Scalar(complexes.apply(name, *(as_float(frame, x, dtype.wide) for x in (a, b))), BOOL, uses)
    dtype = I32 if dtype is BOOL else dtype

    def side(x: Scalar) -> Expr:
        """Affine arithmetic is compared as a subscript computes it, so that a guard means what it seems to."""
        if dtype in (U32, U64):
            return _operand(x, dtype)
        return x.index if x.uses.is_affine and x.dtype.is_signed else build.cast(x.to(dtype.wide), I64)

    if a.constant is not None and b.constant is not None and a.dtype.is_signed and b.dtype.is_signed:
        return Scalar.integer(int(getattr(operator, name)(a.constant, b.constant)), BOOL, uses)
    sides = side(a), side(b)
    if uses.indices and not a.uses.opaque and not b.uses.opaque and any(x.wraps and x.dtype is I64 for x in sides):
        sides = _without_far_constant(*sides)
    return truth_value(build.op(name, *sides), uses)


def _without_far_constant(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Proofs take `i + c < n` to be exact, so a `c` that would wrap is brought nearer, where it decides the same."""
    form = build.linear(a) - build.linear(b)
    rest = replace(form, constant=0).expr()
    if rest.bounds == I64.limits:
        return a, b
    return rest, build.const(max(rest.bounds[0] - 1, min(-form.constant, rest.bounds[1] + 1)))


def truth_value(expr: Expr, uses: Uses) -> Scalar:
    known = build.known(expr) if uses.is_size else None
    return Scalar(expr, BOOL, uses.bent(), constant=known)


def binary(frame: Frame, op: str, a: Scalar, b: Scalar, span: Span) -> Scalar:
    if op in _ARITHMETIC:
        return arithmetic(frame, _ARITHMETIC[op], (a, b), span)
    if op in _COMPARISONS:
        if op not in ("==", "!="):
            require_real(frame, (a, b), f"`{op}`", span, ordered=True)
        return _compare(frame, _COMPARISONS[op], a, b)
    dtype = common_type((a, b))
    if dtype is None or dtype.is_float:
        advice = {"^": "; for a power write `pow(a, b)`", "&": "; for conditions write `(a < b) && c`"}.get(op, "")
        raise frame.error(span, f"`{op}` works on integers, and {quoted(span)} has a float{advice}")
    if op in _SHIFTS:
        return integer(frame, _SHIFTS[op], (a, b), a.dtype.numeric, span)
    return integer(frame, _BITWISE[op], (a, b), dtype, span)


def condition(frame: Frame, value: Scalar, span: Span) -> Expr:
    if value.dtype.is_float:
        raise frame.error(
            span, f"a condition is a bool or an integer, and {quoted(span)} is a float; compare it with 0"
        )
    if value.constant is not None:
        return build.const(value.constant != 0, BOOL)
    return value.expr if value.dtype is BOOL else _compare(frame, "ne", value, Scalar.integer(0)).expr


def unary(frame: Frame, op: str, value: Scalar, span: Span) -> Scalar:
    if op == "!":
        return truth_value(build.op("not", condition(frame, value, span)), value.uses)
    if op == "+":
        return convert(value, I32) if value.dtype is BOOL else value
    if op == "-":
        return arithmetic(frame, "neg", (value,), span)
    if not value.dtype.is_integer:
        advice = "; to negate a condition write `!`" if value.dtype is BOOL else ""
        raise frame.error(span, f"`~` works on integers, not on {value.dtype}{advice}")
    return integer(frame, "invert", (value,), value.dtype, span)


def select(frame: Frame, test: Expr, tested: Scalar, a: Scalar, b: Scalar) -> Scalar:
    dtype = common_type((a, b))
    if dtype is None or dtype.is_float:
        return floating(frame, (a, b), functools.partial(build.select, test), tested.uses)
    uses = tested.uses | a.uses | b.uses
    expr = build.select(test, _operand(a, dtype), _operand(b, dtype))
    result = Scalar(expr, dtype, uses.bent(), quotient=a.quotient or b.quotient, wrapped=a.wrapped or b.wrapped)
    if dtype in (U32, U64):
        return replace(result, constant=build.known(expr) if uses.is_size else None)
    if tested.constant is not None and uses.is_size:
        result = replace(result, constant=(a if tested.constant else b).constant)
        result = replace(result, adapts=all(x.adapts or x.dtype is BOOL for x in (tested, a, b)) and dtype is not BOOL)
    return replace(result, exact=build.select(test, a.index, b.index)) if a.exact or b.exact else result


def convert(value: Scalar, dtype: DType) -> Scalar:
    """An explicit cast."""
    expr = value.to(dtype)
    if dtype.is_float:
        return Scalar(expr, dtype, value.uses | FLOAT)
    if (
        not value.uses.opaque
        and value.fits(dtype)
        and ((dtype.bits == 64 and value.uses.is_size) or _is_faithful(value))
    ):
        return Scalar(expr, dtype, value.uses, exact=value.index, constant=value.constant)
    uses = value.uses.bent()
    return Scalar(expr, dtype, uses, constant=build.known(expr) if uses.is_size else None)
