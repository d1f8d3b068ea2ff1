"""What the compiler is told about the arguments of a call from Python."""

from dataclasses import dataclass

from tc.ir.dtypes import DType


@dataclass(frozen=True)
class ArrayArgument:
    """An array of any rank, 0 included. It becomes a `Tensor` parameter."""

    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class NumberArgument:
    """A Python or NumPy number. It becomes a `Var` parameter, unless the program needs it as a constant."""

    value: bool | int | float | complex
