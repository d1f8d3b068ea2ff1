"""Prints scalar expressions for the CPU, with the functions of `kernels/cpu/` where the C library's are slower."""

from __future__ import annotations

from tc.codegen.c_lanes import Lanes
from tc.codegen.expressions import ATOM, Code, ExpressionPrinter, machine_type
from tc.ir.dtypes import BOOL, F32, F64, DType
from tc.ir.expr import Const, Expr, Op
from tc.loops import Element

_ANGLES = ("cpu/math.h", "cpu/math64.h", "cpu/angles.h")
BY_DOUBLES = (*_ANGLES, "cpu/by_doubles.h")
_WIDENED = "exp2 exp10 log2 log10 cbrt cosh sinh asinh acosh atanh tan asin acos hypot pow"
# Twice the constant exponents that products and a root serve within 4 units in the last place.
_HALVES = {F32: range(-127, 128), F64: (*range(-4, 7), 8)}

# The functions that we define ourselves, and the headers that each needs.
OWN_MATH: dict[tuple[str, DType], tuple[str, ...]] = {
    **{(name, F32): ("cpu/math.h",) for name in ("exp", "log", "tanh", "erf")},
    **{(name, F32): ("cpu/math.h", "cpu/more_math.h") for name in ("expm1", "log1p", "sin", "cos")},
    **{(name, F64): ("cpu/math.h", "cpu/math64.h") for name in ("exp", "log", "tanh")},
    **{(name, dtype): _ANGLES for name in ("atan", "atan2") for dtype in (F32, F64)},
    **{(name, F64): _ANGLES for name in ("sin", "cos")},
    **{(name, F32): BY_DOUBLES for name in _WIDENED.split()},
    ("rsqrt", F32): (),
}


def as_product(e: Expr) -> Expr | None:
    """A square or a cube, for which a call to `pow` would cost more than the rest of most kernels."""
    match e:
        case Op("pow", (x, Const(2 | 3 as exponent))):
            return Op("mul", (Op("mul", (x, x)), x)) if exponent == 3 else Op("mul", (x, x))
    return None


def cubed_root_of(e: Expr) -> Expr | None:
    """The `x` of a float's `pow(rsqrt(x), 3)`."""
    match e:
        case Op("pow", (Op("rsqrt", (x,)), Const(3))) if e.dtype is F32:
            return x
    return None


def halves_of(e: Expr) -> int | None:
    """Twice the exponent of a power that needs no logarithm."""
    match e:
        case Op("pow", (_, Const(exponent))) if 2 * exponent in _HALVES.get(e.dtype, ()):
            return int(2 * exponent)
    return None


class ScalarPrinter(ExpressionPrinter):
    vector_bytes: int
    lanes: Lanes | None = None  # inside such a loop, a symbol that varies stands for its current lane

    def need_vectors(self, *headers: str) -> None:
        self.headers.update(dict.fromkeys([f"cpu/vector{self.vector_bytes}.h", "cpu/vector.h", *headers]))

    def math_function(self, name: str, dtype: DType) -> str:
        if (name, dtype) in OWN_MATH:
            self.need_vectors(*OWN_MATH[name, dtype])
        elif name not in ("fmin", "fmax"):
            return super().math_function(name, dtype)
        return f"tc_{name}_{dtype.value}"

    def code(self, e: Expr) -> Code:
        if x := cubed_root_of(e):
            self.need_vectors()
            return Code(f"tc_rsqrt_cubed_float32({self.text(x)})", ATOM, F32)
        if product := as_product(e):
            return self.code(product)
        if (halves := halves_of(e)) is not None:
            self.need_vectors(*BY_DOUBLES)
            return Code(f"tc_power_{e.dtype.value}({self.text(e.children[0])}, {halves})", ATOM, e.dtype)
        lanes = self.lanes
        if lanes is None or e is lanes.lane or (e.array if isinstance(e, Element) else e) not in lanes.varying:
            return super().code(e)
        dtype = machine_type(e.dtype, e.bounds)
        code = Code(self.element(e.array, e.offset), ATOM, dtype) if isinstance(e, Element) else super().code(e)
        text = f"{code.text}[{self.text(lanes.lane)}]"
        return Code(f"({text} != 0)" if e.dtype is BOOL else text, ATOM, code.dtype)
