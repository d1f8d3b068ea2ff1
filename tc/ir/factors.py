"""Products as lists of factors, and the step of a reduction: the only algebra that is done on floats."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from tc.ir import build
from tc.ir.expr import Cast, Const, Expr, Op, Select

Factor = tuple[str, Expr]  # "mul" or "div", and by what


def accumulate(op: str, total: Expr, term: Expr) -> Expr:
    """One step of a reduction. Only here may a product and a sum become a multiply-add."""
    if op == "add" and isinstance(term, Op) and term.name == "mul":
        return multiply_add(term.args[0], term.args[1], total)
    if op == "add" and isinstance(term, Op) and term.name == "pow" and term.args[1] is build.const(2, term.dtype):
        return multiply_add(term.args[0], term.args[0], total)
    return build.op(op, total, term)


def multiply_add(a: Expr, b: Expr, total: Expr) -> Expr:
    return build.op("fma", a, b, total) if total.dtype.is_float else build.add(total, build.mul(a, b))


def scaled(value: Expr, factors: Iterable[Factor]) -> Expr:
    return functools.reduce(lambda product, factor: build.op(factor[0], product, factor[1]), factors, value)


def factors_of(value: Expr) -> list[Factor]:
    """`value` is 1 `scaled` by these."""
    match value:
        case Op("mul", (a, b)):
            return [*factors_of(a), *factors_of(b)] if a is not b else [("mul", a), ("mul", b)]
        case Op("div", (a, b)) if value.dtype.is_float:
            return [*factors_of(a), ("div", b)]
        case Op("neg", (a,)):
            return [*factors_of(a), ("mul", build.const(-1, value.dtype))]
    return [("mul", value)]


def product_of(factors: Sequence[Factor], like: Expr) -> Expr:
    if factors and factors[0][0] == "mul":
        return scaled(factors[0][1], factors[1:])
    return scaled(build.const(1, like.dtype), factors)


def is_positive(e: Expr) -> bool:
    """Whether it is a constant above 0, of a moderate size."""
    match e:
        case Const(value):
            return 1e-9 < value < 1e9
        case Op("sqrt" | "rsqrt" | "mul" | "div", args):
            return all(map(is_positive, args))
    return False


def unrounded(e: Expr) -> Expr:
    """What a value was before it was stored in 16 bits and read back; any other value as it is."""
    match e:
        case Cast(narrow, wide) if narrow.dtype.is_float and narrow.dtype.bits == 16 and wide.is_float:
            match narrow:
                case Cast(value) if value.dtype is wide:
                    return value
                case Select(condition, then, otherwise):
                    return build.select(condition, *(unrounded(build.cast(side, wide)) for side in (then, otherwise)))
    return e


def poisoned(probe: Expr, values: Iterable[Expr]) -> Expr:
    """`probe`, or NaN if any of the values is not finite."""
    return functools.reduce(
        lambda so_far, value: multiply_add(value, build.const(0, value.dtype), so_far), values, probe
    )
