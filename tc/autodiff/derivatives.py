"""The derivative of each operator and built-in.

Each is written in the language's own operations, so that it prints as TC and can be differentiated again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from tc.ir.build import TRUE, add, both, conjuncts, const, div, either, eq, le, lt, mul, op, select, sub
from tc.ir.dtypes import F64
from tc.ir.expr import Const, Expr, Op, Select

# These pass no gradient on. All but `detach` are constant between their steps.
FLAT = frozenset({"detach", "ceil", "floor", "round", "trunc", "logb"})
# The slope of these is infinite at an end of their domain, where it must not turn a factor of 0 into NaN.
_SINGULAR = frozenset(
    [
        "sqrt",
        "rsqrt",
        "cbrt",
        "rcbrt",
        "pow",
        "log",
        "log2",
        "log10",
        "log1p",
        "asin",
        "acos",
        "acosh",
        "atanh",
        "erfinv",
        "erfcinv",
        "normcdfinv",
        "atan2",
    ]
)

_ROOT_PI = math.sqrt(math.pi)
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)  # B(2n) / 2n


def neg(x: Expr) -> Expr:
    return x.args[0] if isinstance(x, Op) and x.name == "neg" else op("neg", x)


def plus(a: Expr, b: Expr) -> Expr:
    if a is b:
        return mul(2, a)
    for first, second in ((a, b), (b, a)):
        if isinstance(second, Op) and second.name == "neg":
            return sub(first, second.args[0])
    return add(a, b)


def strong_zero(factor: Expr, product: Expr) -> Expr:
    """A multiple of `factor` that is 0 where `factor` is, even if the slope is infinite or NaN.

    Testing for the 0 alone would lose the next derivative wherever the factor merely happens to be 0.
    """
    if factor_of_strong_zero(product) is factor:
        return product
    return select(both(eq(factor, 0), op("isnan", product)), 0, product)


def factor_of_strong_zero(node: Expr) -> Expr | None:
    if isinstance(node, Select) and node.then is const(0, node.dtype):
        match conjuncts(node.condition):
            case [Op("eq", (factor, Const(0))), Op("isnan", (product,))] if product is node.otherwise:
                return factor
    return None


def _square(x: Expr) -> Expr:
    return mul(x, x)


def _one_minus_square(x: Expr) -> Expr:
    return mul(sub(1, x), add(1, x))  # keeps its digits near 1


def _bell(x: Expr) -> Expr:
    return op("exp", neg(_square(x)))


def _digamma(x: Expr) -> Expr:
    """Reflects to the right of 0, steps up to where the asymptotic series is exact, and sums that."""
    steps, terms = (10, 7) if x.dtype is F64 else (5, 4)
    left = le(x, 0)
    near = select(left, sub(1, x), x)
    far = add(near, steps)
    small, series = div(1, _square(far)), _DIGAMMA_SERIES[:terms]
    start: Expr = const(series[-1], x.dtype)
    tail = mul(small, functools.reduce(lambda total, c: add(c, mul(small, total)), series[-2::-1], start))
    stepped = add(div(1, near), *(div(1, add(near, k)) for k in range(1, steps)))
    right = sub(op("log", far), add(div(0.5, far), tail, stepped))
    return select(left, sub(right, div(mul(math.pi, op("cospi", x)), op("sinpi", x))), right)


def _bessel_one(order_zero: str, x: Expr, y: Expr) -> Expr:
    slope = sub(op(order_zero, x), div(y, x))
    return slope if order_zero == "y0" else select(eq(x, 0), 0.5, slope)


# For y = f(x), the tangent of y when that of x is g.
_UNARY: dict[str, Callable[[Expr, Expr, Expr], Expr]] = {
    "neg": lambda g, x, y: neg(g),
    "acos": lambda g, x, y: neg(mul(g, op("rsqrt", _one_minus_square(x)))),
    "acosh": lambda g, x, y: mul(g, mul(op("rsqrt", sub(x, 1)), op("rsqrt", add(x, 1)))),
    "asin": lambda g, x, y: mul(g, op("rsqrt", _one_minus_square(x))),
    "asinh": lambda g, x, y: mul(g, op("rhypot", x, 1)),
    "atan": lambda g, x, y: div(g, add(1, _square(x))),
    "atanh": lambda g, x, y: div(g, _one_minus_square(x)),
    "cbrt": lambda g, x, y: div(g, mul(3, _square(y))),
    "cos": lambda g, x, y: neg(mul(g, op("sin", x))),
    "cosh": lambda g, x, y: mul(g, op("sinh", x)),
    "cospi": lambda g, x, y: mul(g, mul(-math.pi, op("sinpi", x))),
    "cyl_bessel_i0": lambda g, x, y: mul(g, op("cyl_bessel_i1", x)),
    "cyl_bessel_i1": lambda g, x, y: mul(g, _bessel_one("cyl_bessel_i0", x, y)),
    "erf": lambda g, x, y: mul(g, mul(2 / _ROOT_PI, _bell(x))),
    "erfc": lambda g, x, y: mul(g, mul(-2 / _ROOT_PI, _bell(x))),
    "erfcinv": lambda g, x, y: mul(g, mul(-_ROOT_PI / 2, op("exp", _square(y)))),
    "erfcx": lambda g, x, y: mul(g, sub(mul(2, mul(x, y)), 2 / _ROOT_PI)),
    "erfinv": lambda g, x, y: mul(g, mul(_ROOT_PI / 2, op("exp", _square(y)))),
    "exp": lambda g, x, y: mul(g, y),
    "exp10": lambda g, x, y: mul(g, mul(math.log(10), y)),
    "exp2": lambda g, x, y: mul(g, mul(math.log(2), y)),
    "expm1": lambda g, x, y: mul(g, op("exp", x)),
    "j0": lambda g, x, y: neg(mul(g, op("j1", x))),
    "j1": lambda g, x, y: mul(g, _bessel_one("j0", x, y)),
    "lgamma": lambda g, x, y: mul(g, _digamma(x)),
    "log": lambda g, x, y: div(g, x),
    "log10": lambda g, x, y: div(g, mul(math.log(10), x)),
    "log1p": lambda g, x, y: div(g, add(1, x)),
    "log2": lambda g, x, y: div(g, mul(math.log(2), x)),
    "normcdf": lambda g, x, y: mul(g, mul(1 / math.sqrt(math.tau), op("exp", mul(-0.5, _square(x))))),
    "normcdfinv": lambda g, x, y: mul(g, mul(math.sqrt(math.tau), op("exp", mul(0.5, _square(y))))),
    "rcbrt": lambda g, x, y: mul(g, mul(-1 / 3, _square(_square(y)))),
    "rsqrt": lambda g, x, y: mul(g, mul(-0.5, mul(y, _square(y)))),
    "sin": lambda g, x, y: mul(g, op("cos", x)),
    "sinh": lambda g, x, y: mul(g, op("cosh", x)),
    "sinpi": lambda g, x, y: mul(g, mul(math.pi, op("cospi", x))),
    "sqrt": lambda g, x, y: div(g, mul(2, y)),
    "tan": lambda g, x, y: mul(g, add(1, _square(y))),
    "tanh": lambda g, x, y: mul(g, sub(1, _square(y))),
    "tgamma": lambda g, x, y: mul(g, mul(y, _digamma(x))),
    "y0": lambda g, x, y: neg(mul(g, op("y1", x))),
    "y1": lambda g, x, y: mul(g, _bessel_one("y0", x, y)),
}


def reaches(name: str, a: Expr, b: Expr) -> Expr:
    """Whether `a` is at least as far as `b` in the direction of `min` or `max`. NaN is the furthest, as it wins."""
    return op("or", le(a, b) if name == "min" else le(b, a), op("isnan", a))


def pushed(node: Op, position: int, tangent: Expr, y: Expr, ties: Mapping[Expr, Expr]) -> Expr | None:
    """What one operand's tangent adds to the node's. `y` stands for the node's value.

    `ties` has, for an operand of `min` or `max` that is itself an extreme, how many terms attain it.
    """
    found = _scaled(node, position, tangent, y, ties)
    if found is None:
        return None
    where, term = found
    is_smooth = node.name == "pow" and position == 0 and isinstance(power := node.args[1], Const) and power.value >= 1
    return select(where, strong_zero(tangent, term) if node.name in _SINGULAR and not is_smooth else term, 0)


def _scaled(node: Op, position: int, g: Expr, y: Expr, ties: Mapping[Expr, Expr]) -> tuple[Expr, Expr] | None:
    """Where the operand counts, and `g` times the slope there."""
    name, x = node.name, node.args[position]
    if name in _UNARY:
        return TRUE, _UNARY[name](g, x, y)
    other = node.args[1 - position] if len(node.args) == 2 else x
    match name, position:
        case ("add", _) | ("sub" | "mod" | "fmod" | "remainder" | "nextafter", 0) | ("fma", 2):
            return TRUE, g
        case "sub", 1:
            return TRUE, neg(g)
        case "mul" | "fma", _:
            return TRUE, mul(g, node.args[1 - position])
        case "div" | "fdivide", _:
            return TRUE, neg(mul(div(g, x), y)) if position else div(g, other)
        case "mod" | "fmod" | "remainder", 1:
            return TRUE, neg(mul(g, op("round", div(sub(other, y), x))))
        case "abs" | "fabs", _:
            return op("ne", x, 0), mul(g, select(lt(x, 0), const(-1, g.dtype), 1))
        case "copysign", 0:
            return op("ne", x, 0), mul(g, select(eq(x, y), const(1, g.dtype), -1))
        case "min" | "max" | "fmin" | "fmax", _:
            return _extreme(name, x, other, g, y, ties)
        case "fdim", _:
            return op("not", le(y, 0)), neg(g) if position else g
        case "atan2", _:
            scale = op("rhypot", *node.args)
            term = mul(mul(g, mul(other, scale)), scale)
            return TRUE, neg(term) if position else term
        case "pow", 0:
            defined = op("ne", other, 0)  # the slope of pow(x, 0) is 0 even at 0
            defined = defined if isinstance(other, Const) else either(defined, op("ne", x, 0))
            return defined, mul(g, mul(other, op("pow", x, sub(other, 1))))
        case "pow", 1:
            return op("not", both(eq(other, 0), le(0, x))), mul(g, mul(y, op("log", other)))
        case "hypot" | "norm3d" | "norm4d", _:
            return op("ne", y, 0), mul(g, div(x, y))
        case "rhypot" | "rnorm3d" | "rnorm4d", _:
            return TRUE, neg(mul(mul(g, mul(x, y)), _square(y)))
    assert name in ("copysign", "nextafter"), f"{name} has no derivative"
    return None


def _extreme(name: str, x: Expr, other: Expr, g: Expr, y: Expr, ties: Mapping[Expr, Expr]) -> tuple[Expr, Expr]:
    """A tie is shared, except that a constant wins it: `max(x, 0)` has no slope at 0."""
    if isinstance(other, Const) and not math.isnan(other.value):
        return op("ne", y, other), g
    own, rival = (ties.get(operand, const(1, g.dtype)) for operand in (x, other))
    share = div(own, add(own, rival))
    if name.startswith("f"):  # `fmin` and `fmax` pass over NaN
        return eq(x, y), mul(g, select(eq(x, other), share, 1))
    return reaches(name, x, other), mul(g, select(reaches(name, other, x), share, 1))
