"""Exchanges between the lanes of a warp."""

from __future__ import annotations

from tc.ir import build
from tc.ir.dtypes import BOOL, I32
from tc.ir.expr import Expr
from tc.loops import Intrinsic, Primitive

WARP = 32
_SHUFFLE_XOR = Primitive("tc_shuffle_xor", "cuda/base.cuh")


def shuffled(value: Expr, mask: Expr | int) -> Expr:
    """`value` in the lane whose number differs from this one's in `mask`."""
    carried = build.cast(value, I32) if value.dtype is BOOL else value
    lanes = build.const(mask, I32) if isinstance(mask, int) else mask
    return build.cast(Intrinsic(_SHUFFLE_XOR, (carried, lanes), carried.dtype), value.dtype)
