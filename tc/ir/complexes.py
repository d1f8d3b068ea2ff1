"""Complex arithmetic, written out over real parts. So the IR has only `real`, `imag` and `complex`.

A part that is the constant 0 is absent: a real or imaginary operand costs no more than it should, and makes no NaN.
"""

from __future__ import annotations

from collections.abc import Callable

from tc.ir import build
from tc.ir.expr import Const, Expr

Parts = tuple[Expr, Expr]


def parts(z: Expr) -> Parts:
    return build.part("real", z), build.part("imag", z)


def _is_absent(x: Expr) -> bool:
    return isinstance(x, Const) and x.value == 0


def _plus(a: Expr, b: Expr) -> Expr:
    return a if _is_absent(b) else b if _is_absent(a) else build.add(a, b)


def _negated(x: Expr) -> Expr:
    return x if _is_absent(x) else build.op("neg", x)


def _minus(a: Expr, b: Expr) -> Expr:
    return a if _is_absent(b) else _negated(b) if _is_absent(a) else build.sub(a, b)


def _times(a: Expr, b: Expr) -> Expr:
    vanishes = (_is_absent(a) or _is_absent(b)) and not (a.checked or b.checked)
    return build.const(0, a.dtype) if vanishes else build.mul(a, b)


def _product(a: Expr, b: Expr, c: Expr, d: Expr) -> Parts:
    return _minus(_times(a, c), _times(b, d)), _plus(_times(a, d), _times(b, c))


def _quotient(a: Expr, b: Expr, c: Expr, d: Expr) -> Parts:
    """The divisor is scaled first, so that its square neither overflows nor vanishes."""
    if _is_absent(d):
        return a if _is_absent(a) and not _is_absent(b) else build.div(a, c), b if _is_absent(b) else build.div(b, c)
    scale = build.op("detach", build.op("max", build.op("fabs", c), build.op("fabs", d)))
    u, v = build.div(c, scale), build.div(d, scale)
    norm = _plus(_times(c, u), _times(d, v))
    re, im = _product(a, b, u, _negated(v))
    return build.div(re, norm), build.div(im, norm)


def _exp(a: Expr, b: Expr) -> Parts:
    size = build.const(1, a.dtype) if _is_absent(a) else build.op("exp", a)
    return build.mul(build.op("cos", b), size), build.mul(build.op("sin", b), size)


def _sqrt(a: Expr, b: Expr) -> Parts:
    """The larger part comes from a sum that cannot cancel, and the other from that."""
    is_left = build.lt(a, 0)
    halves = (build.mul(x, 0.5) for x in (build.op("hypot", a, b), build.select(is_left, build.op("neg", a), a)))
    root = build.op("sqrt", build.add(*halves))
    large = build.select(is_left, build.op("copysign", root, b), root)
    small = build.select(build.eq(root, 0), b, build.div(b, build.mul(large, 2)))
    return build.select(is_left, small, large), build.select(is_left, large, small)


# Each takes the two parts of each operand in turn.
_TO_COMPLEX: dict[str, Callable[..., Parts]] = {
    "add": lambda a, b, c, d: (_plus(a, c), _plus(b, d)),
    "sub": lambda a, b, c, d: (_minus(a, c), _minus(b, d)),
    "mul": _product,
    "div": _quotient,
    "neg": lambda a, b: (_negated(a), _negated(b)),
    "conj": lambda a, b: (a, _negated(b)),
    "detach": lambda a, b: (build.op("detach", a), build.op("detach", b)),
    "exp": _exp,
    "log": lambda a, b: (build.op("log", build.op("hypot", a, b)), build.op("atan2", b, a)),
    "sqrt": _sqrt,
}
_TO_REAL: dict[str, Callable[..., Expr]] = {
    "real": lambda a, b: a,
    "imag": lambda a, b: b,
    "abs": lambda a, b: build.op("hypot", a, b),
    "arg": lambda a, b: build.op("atan2", b, a),
    "isnan": lambda a, b: build.op("or", build.op("isnan", a), build.op("isnan", b)),
    "isinf": lambda a, b: build.op("or", build.op("isinf", a), build.op("isinf", b)),
    "eq": lambda a, b, c, d: build.op("and", build.eq(a, c), build.eq(b, d)),
    "ne": lambda a, b, c, d: build.op("or", build.op("ne", a, c), build.op("ne", b, d)),
}
OPERATIONS = frozenset({*_TO_COMPLEX, *_TO_REAL})


def apply(name: str, *operands: Expr) -> Expr:
    """As `build.op`, for operands that may be complex."""
    if not operands[0].dtype.is_complex:
        return build.op(name, *operands)
    given = [part for operand in operands for part in parts(operand)]
    return _TO_REAL[name](*given) if name in _TO_REAL else build.paired(*_TO_COMPLEX[name](*given))
