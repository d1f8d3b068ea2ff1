"""Constructors for expressions. They fold constants and keep `int64` arithmetic in one normal form, a sum of terms.

Nothing here changes a value: floats are never reassociated, and no multiply-add is formed.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tc.ir.dtypes import BOOL, E5M2, I64, DType
from tc.ir.expr import COMPARISONS, Cast, Check, Const, Expr, Load, Op, Select, Site, Tensor, Var

Operand = Expr | int | float
_MOST_TERMS = 32  # a longer sum is data arithmetic, which would take quadratic time to keep normal
_WIDENING = frozenset({"add", "sub", "mul", "div", "mod", "neg", "min", "max"})


def const(value: int | float, dtype: DType = I64) -> Const:
    """`value` converted as a `Cast` would."""
    return _recent(value, dtype) if type(value) is int else _converted(value, dtype)


def _converted(value: int | float, dtype: DType) -> Const:
    if dtype is BOOL:
        return Const(bool(value), dtype)
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return Const(float(dtype.real.rounded(np.asarray(float(value)))), dtype)
    least, most = dtype.limits
    if isinstance(value, float):
        return Const(0 if math.isnan(value) else int(min(max(value, least), most)), dtype)
    return Const((int(value) - least) % (1 << dtype.bits) + least, dtype)


_recent = functools.lru_cache(512)(_converted)  # most of the compiler's time goes on making nodes, and most are these
TRUE: Expr = const(True, BOOL)
FALSE: Expr = const(False, BOOL)


def as_expr(value: Operand, dtype: DType = I64) -> Expr:
    return value if isinstance(value, Expr) else const(value, dtype)


def _alike(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    """Python numbers take the type of the first expression."""
    dtype = I64
    for x in operands:
        if isinstance(x, Expr):
            dtype = x.dtype
            break
    return tuple([x if isinstance(x, Expr) else const(x, dtype) for x in operands])


def known(e: Expr) -> int | None:
    """The value of an integer constant."""
    return int(e.value) if isinstance(e, Const) and not e.dtype.is_float else None


@dataclass(frozen=True)
class Linear:
    """`constant` plus the sum of `factor * term`. A term is any `int64` expression that is not itself such a sum."""

    terms: Mapping[Expr, int]
    constant: int = 0

    def __add__(self, other: Linear) -> Linear:
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Linear({t: f for t, f in terms.items() if f}, self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear:
        return Linear({t: f * factor for t, f in self.terms.items() if factor}, self.constant * factor)

    def __sub__(self, other: Linear) -> Linear:
        return self + other * -1

    def expr(self) -> Expr:
        total: Expr | None = None
        for term, factor in sorted(self.terms.items(), key=lambda item: (item[1] < 0, -abs(item[1]), item[0].serial)):
            if total is None:
                total = term if factor == 1 else Op("mul", (term, const(factor)))
            else:
                scaled = term if abs(factor) == 1 else Op("mul", (term, const(abs(factor))))
                total = Op("add" if factor > 0 else "sub", (total, scaled))
        if total is None:
            return const(self.constant)
        if self.constant:
            total = Op("add" if self.constant > 0 else "sub", (total, const(abs(self.constant))))
        return total


def linear(e: Operand) -> Linear:
    root = as_expr(e)
    if not isinstance(root, Op):
        return Linear({}, int(root.value)) if isinstance(root, Const) else Linear({root: 1})
    memo = root.__dict__
    if "_linear" not in memo:
        form = _expanded(root)
        memo["_linear"] = None if form is None or root in form.terms else form  # a node must not hold itself
    return memo["_linear"] or Linear({root: 1})


def _expanded(root: Op) -> Linear | None:
    terms: dict[Expr, int] = {}
    constant = 0
    pending: list[tuple[Expr, int]] = [(root, 1)]
    for _ in range(8 * _MOST_TERMS):
        if not pending:
            return Linear({t: f for t, f in terms.items() if f}, constant)
        node, factor = pending.pop()
        if type(node) is Const:
            constant += factor * int(node.value)
        elif type(node) is Op and node.name in ("add", "sub"):
            pending += [(node.args[1], factor if node.name == "add" else -factor), (node.args[0], factor)]
        elif type(node) is Op and node.name == "mul" and type(scale := node.args[1]) is Const:
            pending.append((node.args[0], factor * int(scale.value)))
        else:
            terms[node] = terms.get(node, 0) + factor
    return None


def _exact(e: Expr) -> bool:
    """No step of this sum overflows, so the laws of division hold for it."""
    return e.bounds != I64.limits


def _split(e: Expr, divisor: int) -> tuple[Linear, Linear]:
    """`e` as `divisor * whole + rest`."""
    form = linear(e)
    whole = {t: f // divisor for t, f in form.terms.items() if f % divisor == 0}
    rest = {t: f for t, f in form.terms.items() if f % divisor}
    # Moving a negative constant out would trade one subtraction for two.
    carried = form.constant // divisor if form.constant >= 0 or whole or not rest else 0
    return Linear(whole, carried), Linear(rest, form.constant - carried * divisor)


@functools.lru_cache(512)
def _divide(e: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Quotient and remainder by a positive constant."""
    whole, form = _split(e, divisor)
    rest = form.expr()
    least, most = rest.bounds
    if least // divisor == most // divisor:
        steps = least // divisor
        return (whole + Linear({}, steps)).expr(), (form + Linear({}, -steps * divisor)).expr()
    for unit in sorted({math.gcd(f, divisor) for f in form.terms.values()} - {1}, reverse=True):
        coarse, fine = _split(rest, unit)
        low, high = fine.expr().bounds
        if low >= 0 and high < unit:  # (4 * q + lane) / 64 is q / 16
            quotient, remainder = _divide(coarse.expr(), divisor // unit)
            return (whole + linear(quotient)).expr(), (linear(remainder) * unit + fine).expr()
    quotient, remainder = Op("div", (rest, const(divisor))), Op("mod", (rest, const(divisor)))
    match rest:
        case Op("div", (inner, Const(first))) if first > 0 and first * divisor <= I64.limits[1]:
            quotient = div(inner, int(first) * divisor)
        case Op("mod", (inner, Const(first))) if first > 0 and first % divisor == 0:
            remainder = mod(inner, divisor)
    return (whole + linear(quotient)).expr(), remainder


def _compared(name: str, difference: Linear) -> Expr | None:
    """A simpler form of `difference` compared with 0, if there is one."""
    least, most = Op(name, (difference.expr(), const(0))).bounds
    if least == most:
        return const(most, BOOL)
    unit = math.gcd(*difference.terms.values())
    if unit < 2 or name not in ("lt", "le"):
        return None
    # 4 * q + lane < 1000 is q < 250, so the lanes of a vector share their guard.
    left = Linear({t: f // unit for t, f in difference.terms.items() if f > 0})
    right = Linear({t: -f // unit for t, f in difference.terms.items() if f < 0})
    limit = (-difference.constant - (name == "lt")) // unit + 1
    return Op("lt", (left.expr(), (right + Linear({}, limit)).expr()))


def _index_op(name: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    factor = known(b)
    if name in ("add", "sub", "neg"):
        form = linear(a) * -1 if name == "neg" else linear(a) + linear(b) * (1 if name == "add" else -1)
        return form.expr() if len(form.terms) <= _MOST_TERMS else None
    if name == "mul" and factor is not None:
        return (linear(a) * factor).expr()
    if name == "mul" and isinstance(a, Const):
        return mul(b, a)
    if name in ("div", "mod") and factor is not None and factor > 0 and _exact(a):
        return _divide(a, factor)[name == "mod"]
    if name in COMPARISONS and _exact(a) and _exact(b):
        return _compared(name, linear(a) - linear(b))
    return None


_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne")},
    "div": operator.truediv,
}
INTEGER_FOLDS: dict[str, Callable[..., Any]] = {
    **_FOLDS,
    "div": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "not": operator.not_,
}


def _folded(node: Op) -> Expr | None:
    values = [a.value for a in node.args if isinstance(a, Const)]
    dtype = node.args[0].dtype
    fold = (_FOLDS if dtype.is_float else INTEGER_FOLDS).get(node.name)
    if fold is None or len(values) < len(node.args):
        return None
    if not dtype.is_float:
        return const(int(fold(*values)), node.dtype)
    with np.errstate(all="ignore"):
        return const(float(fold(*map(dtype.numpy.type, values))), node.dtype)


def _simplified(node: Op) -> Expr | None:
    name, args = node.name, node.args
    a, b = args[0], args[-1]
    if a.dtype.is_float:
        return a if name in ("mul", "div") and b is const(1, b.dtype) else None
    if node.bounds[0] == node.bounds[1]:
        return const(node.bounds[0], node.dtype)
    if name in ("min", "max") and (a is b or a.bounds[1] <= b.bounds[0] or b.bounds[1] <= a.bounds[0]):
        return a if (a.bounds[1] <= b.bounds[0]) == (name == "min") else b
    if name == "not" and isinstance(a, Op) and a.name == "not":
        return a.args[0]
    if name == "not" and isinstance(a, Op) and a.name in COMPARISONS and not a.args[0].dtype.is_float:
        return op({"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}[a.name], *reversed(a.args))
    if name in COMPARISONS and a.dtype.is_signed and a.dtype is not I64:
        return op(name, cast(a, I64), cast(b, I64))  # so that a guard has the form of the subscript it guards
    return _index_op(name, args) if a.dtype is I64 else None


def op(name: str, *operands: Operand) -> Expr:
    """See `Op` for the names. `gt` and `ge` are accepted, and become `lt` and `le`."""
    if name in ("gt", "ge"):
        return op("l" + name[1], *reversed(operands))
    return _applied(name, _alike(operands))


@functools.lru_cache(1024)  # the points of a tile repeat most of each other's index arithmetic
def _applied(name: str, args: tuple[Expr, ...]) -> Expr:
    if name in ("add", "sub", "mul") and args[0].dtype is I64 and not (args[0].checked or args[1].checked):
        return _index_op(name, args) or Op(name, args)
    node = Op(name, args)
    simpler = _folded(node) or _simplified(node)
    if simpler is None or (isinstance(simpler, Const) and node.checked):
        return node
    return simpler


def add(*operands: Operand) -> Expr:
    return functools.reduce(lambda a, b: op("add", a, b), _alike(operands or (0,)))


def sub(a: Operand, b: Operand) -> Expr:
    return op("sub", a, b)


def mul(a: Operand, b: Operand) -> Expr:
    return op("mul", a, b)


def div(a: Operand, b: Operand) -> Expr:
    return op("div", a, b)


def div_up(a: Operand, b: int) -> Expr:
    return div(add(a, b - 1), b)


def mod(a: Operand, b: Operand) -> Expr:
    return op("mod", a, b)


def lt(a: Operand, b: Operand) -> Expr:
    return op("lt", a, b)


def le(a: Operand, b: Operand) -> Expr:
    return op("le", a, b)


def eq(a: Operand, b: Operand) -> Expr:
    return op("eq", a, b)


def within(value: Expr, lo: Operand, hi: Operand) -> list[Expr]:
    """The two conditions for `lo <= value < hi`."""
    return [le(lo, value), lt(value, hi)]


def _keeps(e: Cast) -> bool:
    """Whether the cast leaves every value as it is."""
    source = e.value.dtype
    if source.is_float:
        return e.dtype.is_float and e.dtype.bits > source.bits
    return source.is_integer and e.dtype.is_integer and not e.wraps


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if dtype.is_complex:
        halves = [part(name, value) for name in ("real", "imag")] if value.dtype.is_complex else [value, const(0)]
        return paired(*(cast(half, dtype.real) for half in halves))
    if isinstance(value, Const) and (value.dtype.is_float or abs(value.value) < 1 << 53 or not dtype.is_float):
        return const(value.value, dtype)
    if isinstance(value, Cast) and _keeps(value) and not (dtype is value.value.dtype is E5M2):  # infinity saturates
        return cast(value.value, dtype)
    return _widened(value, 8) if dtype is I64 and value.dtype.is_integer else Cast(value, dtype)


def part(name: str, z: Expr) -> Expr:
    """The `real` or the `imag` one. A complex `Const` is real."""
    found: dict[Expr, Expr] = {}
    pending = [z]
    while pending:
        match node := pending.pop():
            case Select(_, then, otherwise) if then not in found or otherwise not in found:
                pending += (node, then, otherwise)
            case Select(condition, then, otherwise):
                found[node] = select(condition, found[then], found[otherwise])
            case Op(_, halves):
                own, other = halves if name == "real" else halves[::-1]
                # The checks of the part that is dropped must still be made.
                found[node] = select(op("isnan", other), own, own) if other.checked and not own.checked else own
            case Const(value):
                found[node] = const(value if name == "real" else 0, z.dtype.real)
            case _:
                found[node] = Op(name, (node,))
    return found[z]


def paired(re: Expr, im: Expr) -> Expr:
    if isinstance(re, Op) and re.name == "real" and im is Op("imag", re.args):
        return re.args[0]
    return (
        Const(re.value, re.dtype.complex)
        if isinstance(re, Const) and im is const(0, im.dtype)
        else Op("complex", (re, im))
    )


def _widened(e: Expr, depth: int) -> Expr:
    """Redoes in 64 bits the top few levels of narrower arithmetic that cannot overflow."""
    if not isinstance(e, Op):
        return cast(e, I64) if isinstance(e, Const) or (isinstance(e, Cast) and _keeps(e)) else Cast(e, I64)
    if depth and not e.wraps and e.dtype.bits < 64 and e.name in _WIDENING:
        return op(e.name, *(_widened(arg, depth - 1) for arg in e.args))
    return Cast(e, I64)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    a, b = _alike((then, otherwise))
    if isinstance(condition, Const):
        return a if condition.value else b
    if isinstance(a, Select) and a.condition is condition:
        a = a.then
    if isinstance(b, Select) and b.condition is condition:
        b = b.otherwise
    if a is TRUE and b is FALSE:
        return condition
    return a if a is b and not condition.checked else Select(condition, a, b)


def both(*conditions: Expr) -> Expr:
    """`&&`, from the left."""
    return functools.reduce(lambda a, b: select(a, b, FALSE), dict.fromkeys(conditions), TRUE)


def either(*conditions: Expr) -> Expr:
    """`||`, from the left."""
    return functools.reduce(lambda a, b: select(a, TRUE, b), dict.fromkeys(conditions), FALSE)


def conjuncts(condition: Expr) -> list[Expr]:
    """The inverse of `both`."""
    found, pending = [], [condition]
    while pending:
        node = pending.pop()
        if isinstance(node, Select) and node.otherwise is FALSE:
            pending += [node.then, node.condition]
        elif node is not TRUE:
            found.append(node)
    return found


def subscript(value: Operand) -> Expr:
    """An axis of length 1 can only be 0, and saying so spares every analysis a case."""
    if isinstance(value, Var) and value.bounds == (0, 0):
        return const(0)
    return value if isinstance(value, Expr) and value.dtype is I64 else cast(as_expr(value), I64)


def in_bounds(subscripts: Sequence[Expr], shape: Sequence[int]) -> bool:
    """Whether their intervals alone show it, so that they need no guard."""
    return all(s.bounds[0] >= 0 and s.bounds[1] < length for s, length in zip(subscripts, shape))


def load(tensor: Tensor, subscripts: Iterable[Operand]) -> Expr:
    return Load(tensor, tuple(map(subscript, subscripts)))


def check(value: Expr, extent: int, site: Site) -> Expr:
    value = cast(value, I64)
    return TRUE if in_bounds([value], [extent]) and not value.checked else Check(value, extent, site)


def remake(node: Expr, children: Sequence[Expr]) -> Expr:
    """`node` over other children, folded."""
    match node:
        case Op("real" | "imag" as name):
            return part(name, children[0])
        case Op("complex"):
            return paired(*children)
        case Op(name):
            return op(name, *children)
        case Cast(_, dtype):
            return cast(children[0], dtype)
        case Select():
            return select(*children)
        case Load(tensor):
            return load(tensor, children)
        case Check(_, extent, site):
            return check(children[0], extent, site)
    return node.rebuilt(children)


def unflatten(position: Expr, extents: Sequence[int]) -> list[Expr]:
    """The coordinates of a row-major position. The first is not wrapped, so it shows a position past the end."""
    strides = [max(1, math.prod(extents[n + 1 :])) for n in range(len(extents))]
    quotients = [div(position, stride) for stride in strides]
    return [mod(q, max(1, extent)) if n else q for n, (q, extent) in enumerate(zip(quotients, extents))]
