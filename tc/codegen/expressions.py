"""Prints expressions in the subset that C and CUDA share, over the functions of `kernels/scalar.h`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tc.codegen.names import Names
from tc.ir import build, draws
from tc.ir.dtypes import BF16, BOOL, E4M3, E5M2, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, DType
from tc.ir.expr import COMPARISONS, Cast, Check, Const, Expr, Op, Select, Var
from tc.loops import Address, Array, Descriptor, Element, Intrinsic

C_TYPES = {
    BOOL: "bool",
    I8: "signed char",
    I16: "short",
    I32: "int",
    I64: "long long",
    U8: "unsigned char",
    U16: "unsigned short",
    U32: "unsigned",
    U64: "unsigned long long",
    F16: "tc_half",
    BF16: "tc_bfloat16",
    F32: "float",
    F64: "double",
    E4M3: "unsigned char",
    E5M2: "unsigned char",
}
AS_BITS = {F16: U16, BF16: U16, E4M3: U8, E5M2: U8}  # the floats that are only ever stored
STATUS_NAME = "tc_status"

# C's precedences, tightest last. The bitwise operators share one level, and always bracket each other.
TERNARY, LOGICAL, BITWISE, COMPARE, SUM, PRODUCT, UNARY, ATOM = range(8)
INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "mod": ("%", PRODUCT),
    "and": ("&", BITWISE),
    "or": ("|", BITWISE),
    "xor": ("^", BITWISE),
    "lt": ("<", COMPARE),
    "le": ("<=", COMPARE),
    "eq": ("==", COMPARE),
    "ne": ("!=", COMPARE),
}


class Code(NamedTuple):
    """Text, how tightly it binds, and the C type that it has."""

    text: str
    level: int
    dtype: DType

    def at(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"

    def to(self, dtype: DType) -> Code:
        return self if self.dtype is dtype else Code(f"({C_TYPES[dtype]}){self.at(UNARY)}", UNARY, dtype)


def machine_type(dtype: DType, *bounds: tuple[int, int]) -> DType:
    """An `int64` whose values all fit is held in 32 bits."""
    small = dtype is I64 and all(I32.limits[0] < least and most <= I32.limits[1] for least, most in bounds)
    return I32 if small else dtype


def _is_variable(array: Array) -> bool:
    return array.space == "register" and array.size == 1


def _holds_bytes(array: Array) -> bool:
    """Any byte but 0 in an array is true, whereas a compiler may assume that a `bool` is 0 or 1."""
    return array.dtype is BOOL and not _is_variable(array)


def element_type(array: Array) -> str:
    return C_TYPES[U8 if _holds_bytes(array) else array.dtype]


def _call(name: str, dtype: DType, *args: Code) -> Code:
    return Code(f"{name}({', '.join(arg.text for arg in args)})", ATOM, dtype)


def infix(name: str, a: Code, b: Code) -> Code:
    symbol, level = INFIX[name]
    left, right = {BITWISE: (PRODUCT, PRODUCT), COMPARE: (SUM, SUM)}.get(level, (level, level + 1))
    return Code(f"{a.at(left)} {symbol} {b.at(right)}", level, BOOL if level == COMPARE else a.dtype)


def constant(value: int | float, dtype: DType) -> Code:
    if dtype is BOOL:
        return Code(str(bool(value)).lower(), ATOM, dtype)
    if dtype in AS_BITS:
        bits = int(np.asarray(value, dtype.numpy).view(AS_BITS[dtype].numpy))
        return Code(f"({C_TYPES[dtype]}){bits:#06x}", UNARY, dtype)
    if dtype.is_float and not math.isfinite(value):
        return Code("TC_NAN" if math.isnan(value) else "-TC_INFINITY"[value > 0 :], UNARY, F32).to(dtype)
    if dtype.is_float:
        text = f"{np.float32(value)!s}f" if dtype is F32 else repr(float(value))
    elif dtype.bits < 32:
        return constant(value, I32).to(dtype)
    elif dtype.is_signed and value == dtype.limits[0]:
        return infix("sub", constant(value + 1, dtype), constant(1, dtype))
    else:
        text = f"{value}{'' if dtype.is_signed else 'u'}{'ll' if dtype.bits == 64 else ''}"
    return Code(text, UNARY if text.startswith("-") else ATOM, dtype)


class ExpressionPrinter:
    def __init__(self, names: Names, number_check: Callable[[Check], int]) -> None:
        self.names = names
        self.number_check = number_check
        self.held: dict[Var, DType] = {}  # variables whose C type is not the one that their bounds suggest
        self.headers: dict[str, None] = {}  # under kernels/, in order of first use

    def text(self, e: Expr) -> str:
        """In whatever integer type holds it."""
        return self.code(e).text

    def typed(self, e: Expr, dtype: DType) -> Code:
        if isinstance(e, Const) and e.dtype.is_integer and dtype.is_integer:
            return constant(build.const(e.value, dtype).value, dtype)
        return self.code(e).to(dtype)

    def array(self, array: Array) -> str:
        return self.names.of(array, array.name)

    def element(self, array: Array, offset: Expr) -> str:
        return self.array(array) if _is_variable(array) else f"{self.array(array)}[{self.text(offset)}]"

    def math_function(self, name: str, dtype: DType) -> str:
        return f"{name}f" if dtype is F32 else name

    def key(self, seed: Expr, pairs: Sequence[tuple[Expr, Expr]]) -> Code:
        """Of the block of Philox that follows those of these pairs of coordinates."""
        self.headers["random.h"] = None
        key = self.code(seed)
        for pair in pairs:
            key = _call("tc_next_key", I64, key, *map(self.code, pair))
        return key

    def code(self, e: Expr) -> Code:
        dtype = machine_type(e.dtype, e.bounds)
        match e:
            case Const(value):
                return constant(value, dtype)
            case Var(name):
                return Code(self.names.of(e, name), ATOM, self.held.get(e, dtype))
            case Element(array, offset):
                stored = Code(self.element(array, offset), ATOM, dtype)
                return infix("ne", stored, constant(0, I32)) if _holds_bytes(array) else stored
            case Address(array, offset):
                return Code(f"&{self.element(array, offset)}", UNARY, dtype)
            case Descriptor(array):
                return Code(f"&{self.names.of(e, f'{array.name}_map')}", UNARY, dtype)
            case Intrinsic(primitive, args):
                self.headers[primitive.header] = None
                return _call(primitive.name, dtype, *map(self.code, args))
            case Check(value, extent):
                return Code(
                    f"tc_check({STATUS_NAME}, {self.number_check(e)}, {self.text(value)}, {extent})", ATOM, BOOL
                )
            case Select():
                return self._select(e, dtype)
            case Cast(value):
                return self._cast(self.code(value), dtype)
            case Op("uniform", (seed, *coordinates)):
                *earlier, last = draws.pairs(coordinates, build.const(draws.ABSENT))
                return _call("tc_uniform", F32, self.key(seed, earlier), *map(self.code, last))
            case Op():
                return self._float_op(e) if e.args[0].dtype.is_float else self._integer_op(e)
        raise AssertionError(f"a {type(e).__name__} was left in the loop IR")

    def _select(self, e: Select, dtype: DType) -> Code:
        condition = self.code(e.condition)
        if e.otherwise is build.FALSE:
            return Code(f"{condition.at(COMPARE)} && {self.code(e.then).at(COMPARE)}", LOGICAL, BOOL)
        if e.then is build.TRUE:
            return Code(f"{condition.at(COMPARE)} || {self.code(e.otherwise).at(COMPARE)}", LOGICAL, BOOL)
        then, otherwise = (self.typed(side, dtype).at(LOGICAL) for side in (e.then, e.otherwise))
        return Code(f"{condition.at(LOGICAL)} ? {then} : {otherwise}", TERNARY, dtype)

    def _cast(self, value: Code, dtype: DType) -> Code:
        if value.dtype is dtype:
            return value
        if value.dtype.is_float8 or dtype.is_float8:
            self.headers["float8.h"] = None
        if value.dtype in AS_BITS:
            return self._cast(_call(f"tc_{value.dtype}_to_float", F32, value), dtype)
        if dtype in AS_BITS:
            single = _call("tc_double_to_odd_float", F32, value) if value.dtype is F64 else value.to(F32)
            return _call(f"tc_float_to_{dtype}", dtype, single)
        if dtype is BOOL:
            return infix("ne", value, constant(0, value.dtype))
        if value.dtype.is_float and dtype.is_integer:
            return _call(f"tc_{value.dtype.value}_to_{dtype.value}", dtype, value)
        return value.to(dtype)

    def _float_op(self, e: Op) -> Code:
        args = [self.code(arg) for arg in e.args]
        dtype = args[0].dtype
        match e.name:
            case "detach":
                return args[0]
            case "neg":
                return Code(f"-{args[0].at(ATOM)}", UNARY, dtype)
            case "min" | "max" | "mod":
                return _call(f"tc_{e.name}_{dtype.value}", dtype, *args)
            case "isnan":
                return infix("ne", args[0], args[0])
            case "isinf":
                return infix("eq", _call(self.math_function("fabs", dtype), dtype, *args), constant(math.inf, dtype))
            case name if name in INFIX:
                return infix(name, *args)
        return _call(self.math_function("fabs" if e.name == "abs" else e.name, dtype), dtype, *args)

    def _integer_op(self, e: Op) -> Code:
        name, first = e.name, e.args[0]
        if name in ("isnan", "isinf", "not", "detach"):
            value = self.code(first)
            negated = Code(f"!{value.at(UNARY)}", UNARY, BOOL)
            return {"not": negated, "detach": value}.get(name) or constant(False, BOOL)
        if name in ("shl", "shr"):
            return _call(f"tc_{name}_{e.dtype.value}", e.dtype, *map(self.code, e.args))
        unsigned = U64 if first.dtype.bits == 64 else U32
        if name == "popcount":
            return _call("tc_popcount", I32, self.code(first).to(unsigned)).to(machine_type(e.dtype, e.bounds))
        if first.dtype is BOOL:
            name = {"min": "and", "max": "or"}.get(name, name)
            return infix(name, *map(self.code, e.args)) if name in INFIX else self.code(first)
        dtype = machine_type(first.dtype, *(x.bounds for x in (e, *e.args)))
        unsigned = U64 if dtype.bits == 64 else U32
        if name in ("div", "mod"):
            return self._division(e, dtype, unsigned)
        if name in ("min", "max", "abs"):
            return _call(f"tc_{name}_{dtype.value}", dtype, *(self.typed(arg, dtype) for arg in e.args))
        # Signed overflow is undefined in C, and wraps in TC.
        args = [self.typed(arg, unsigned if e.wraps else dtype) for arg in e.args]
        if name in ("neg", "invert"):
            return Code(f"{'-' if name == 'neg' else '~'}{args[0].at(ATOM)}", UNARY, args[0].dtype).to(dtype)
        return infix(name, *args) if name in COMPARISONS else infix(name, *args).to(dtype)

    def _division(self, e: Op, dtype: DType, unsigned: DType) -> Code:
        a, b = e.args
        divisor = build.known(b) or 0
        if divisor > 0 and divisor & (divisor - 1) == 0:
            value = self.typed(a, dtype)
            if e.name == "mod":
                return infix("and", value, constant(divisor - 1, dtype))
            return Code(f"{value.at(UNARY)} >> {divisor.bit_length() - 1}", BITWISE, dtype)
        if a.bounds[0] >= 0 and b.bounds[0] > 0:  # unsigned division by a constant is the cheaper
            return infix(e.name, self.typed(a, unsigned), self.typed(b, unsigned)).to(dtype)
        return _call(f"tc_{e.name}_{dtype.value}", dtype, self.typed(a, dtype), self.typed(b, dtype))
