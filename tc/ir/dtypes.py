"""Element types."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tc import forks


class DType(enum.Enum):
    """The value is NumPy's name for the type."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    E4M3 = "float8_e4m3fn"
    E5M2 = "float8_e5m2"
    C64 = "complex64"
    C128 = "complex128"

    def __init__(self, name: str) -> None:
        self.bits = 8 if name == "bool" else int(name.lstrip("bfloatuincmpex").partition("_")[0])
        self.bytes = self.bits // 8
        self.is_complex = name.startswith("complex")  # `pairing` removes these before any pass runs
        self.is_float = "float" in name or self.is_complex
        self.is_integer = "int" in name
        self.is_signed = name.startswith("int")
        self.is_float8 = name.startswith("float8")
        self.in_numpy = name != "bfloat16" and not self.is_float8  # the others come from ml_dtypes
        least = -(1 << self.bits - 1) if self.is_signed else 0
        self.limits = (0, 1) if name == "bool" else (least, least + (1 << self.bits) - 1)  # inclusive; not for floats

    __hash__ = object.__hash__  # Enum's own is slow, and every node's key has a type in it

    def __str__(self) -> str:
        """As TC spells it."""
        return {"float16": "half", "float32": "float", "float64": "double"}.get(self.value, self.value)

    @property
    def numpy(self) -> np.dtype[Any]:
        # ml_dtypes can take seconds to import, so only its types pay for it.
        kind = self.value if self.in_numpy else getattr(forks.imported("ml_dtypes"), self.value)
        dtype: np.dtype[Any] = np.dtype(kind)
        return dtype

    @property
    def wide(self) -> DType:
        """The type that arithmetic on this one is done in."""
        if self.bits >= 32 or self is DType.BOOL:
            return self
        return DType.F32 if self.is_float else DType.I32

    @property
    def numeric(self) -> DType:
        """As `wide`, but a `bool` counts as a number."""
        return DType.I32 if self is DType.BOOL else self.wide

    @property
    def real(self) -> DType:
        """That of a complex type's parts, and otherwise itself."""
        return DType(f"float{self.bits // 2}") if self.is_complex else self

    @property
    def complex(self) -> DType:
        return DType.C128 if self.real is DType.F64 else DType.C64

    def rounded(self, values: NDArray[Any]) -> NDArray[Any]:
        """Numbers as a cast to this float type leaves them. Call it with NumPy's warnings off."""
        if self.is_float8:  # ml_dtypes neither saturates, nor rounds a double just once
            format_ = forks.imported("ml_dtypes").finfo(self.numpy)
            values = np.clip(values.astype(np.float64), float(format_.min), float(format_.max))
            step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, format_.minexp) - format_.nmant)
            values = np.asarray(np.rint(values / step) * step)
        return values.astype(self.numpy)

    def holds(self, least: int, most: int) -> bool:
        """Whether these integers, and all between, are values of this type."""
        return self.limits[0] <= least and most <= self.limits[1]


BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, E4M3, E5M2, C64, C128 = DType
