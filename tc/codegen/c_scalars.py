"""Prints scalar expressions for the CPU, with the functions of `kernels/cpu/` where the C library's are slower."""

from __future__ import annotations

from tc.codegen.c_lanes import Lanes
from tc.codegen.expressions import ATOM, Code, ExpressionPrinter, machine_type
from tc.ir.dtypes import BOOL, F32, F64, DType
from tc.ir.expr import Const, Expr, Op
from tc.loops import Element

# The functions that we define ourselves, and the headers that each needs.
OWN_MATH: dict[tuple[str, DType], tuple[str, ...]] = {
    **{(name, F32): ("cpu/math.h",) for name in ("exp", "log", "tanh", "erf")},
    **{(name, F32): ("cpu/math.h", "cpu/more_math.h") for name in ("expm1", "log1p", "sin", "cos")},
    **{(name, F64): ("cpu/math.h", "cpu/math64.h") for name in ("exp", "log", "tanh")},
    ("rsqrt", F32): (),
}


def as_product(e: Expr) -> Expr | None:
    """A square or a cube, for which a call to `pow` would cost more than the rest of most kernels."""
    match e:
        case Op("pow", (x, Const(2 | 3 as exponent))):
            return Op("mul", (Op("mul", (x, x)), x)) if exponent == 3 else Op("mul", (x, x))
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
        if product := as_product(e):
            return self.code(product)
        lanes = self.lanes
        if lanes is None or e is lanes.lane or (e.array if isinstance(e, Element) else e) not in lanes.varying:
            return super().code(e)
        dtype = machine_type(e.dtype, e.bounds)
        code = Code(self.element(e.array, e.offset), ATOM, dtype) if isinstance(e, Element) else super().code(e)
        text = f"{code.text}[{self.text(lanes.lane)}]"
        return Code(f"({text} != 0)" if e.dtype is BOOL else text, ATOM, code.dtype)
