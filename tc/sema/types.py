"""How element types combine."""

from tc.ir.dtypes import BOOL, F32, I32, I64, U64, DType

TO_REAL = "take its `real`, `imag` or `abs`"


def mixed(a: DType, b: DType) -> DType:
    if a is b or b is BOOL:
        return a
    if a is BOOL:
        return b
    if a.is_complex or b.is_complex:
        return mixed(a.real, b.real).complex
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_float and a.bits == b.bits:
        return F32
    if a.is_signed != b.is_signed:
        return DType(f"int{max(a.bits, b.bits)}")
    return a if a.bits > b.bits else b


def widened(old: DType, new: DType) -> DType:
    """The type of an undeclared tensor after a statement of type `new` has updated it."""
    return old if old.is_integer and new.is_integer and new.bits <= old.bits else mixed(old, new)


def natural(least: int, most: int) -> DType:
    """The type of an index, a size or a literal with these values."""
    return I32 if I32.holds(least, most) else U64 if most > I64.limits[1] and least >= 0 else I64
