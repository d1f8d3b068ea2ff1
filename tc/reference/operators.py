"""Operators, built-ins and casts on arrays. Call them with NumPy's warnings off."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tc.ir.dtypes import BOOL, F32, DType
from tc.reference import philox, special

Array = NDArray[Any]


def _shift(function: np.ufunc, value: Array, count: Array) -> Array:
    """NumPy shifts everything out for a count of the type's width, but wants both operands in one type."""
    width = 8 * value.dtype.itemsize
    shifted: Array = function(value, np.where((count >= 0) & (count < width), count, width).astype(value.dtype))
    return shifted


def _popcount(value: Array) -> Array:
    return np.asarray(np.bitwise_count(value.astype(f"u{value.dtype.itemsize}")), value.dtype)


def _paired(re: Array, im: Array) -> Array:
    """`re + 1j * im` would turn an infinite part into NaN."""
    pairs: Array = np.stack(np.broadcast_arrays(re, im), -1)
    return pairs.view(np.result_type(re, np.complex64))[..., 0]


def _norm(*sides: Array) -> Array:
    return reduce(np.hypot, sides)


def _reciprocal_norm(*sides: Array) -> Array:
    return 1 / _norm(*sides)


# Exact, or correctly rounded, in the operands' own type.
_DIRECT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else a // b,
    "mod": np.mod,
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": partial(_shift, np.left_shift),
    "shr": partial(_shift, np.right_shift),
    "popcount": _popcount,
    "uniform": philox.uniform,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "not": np.logical_not,
    "detach": lambda a: a,
    "real": np.real,
    "imag": np.imag,
    "complex": _paired,
    "fdim": lambda a, b: np.where(a <= b, 0, a - b),
    "fdivide": np.divide,
    "round": special.round_away,
    **{name: getattr(np, name) for name in ("abs", "invert", "isnan", "isinf", "ceil", "floor", "trunc", "fabs")},
    **{name: getattr(np, name) for name in ("copysign", "fmax", "fmin", "fmod", "nextafter", "sqrt")},
}

# Worked out in double, and then rounded.
_IN_DOUBLE: dict[str, Callable[..., Any]] = {
    **{"a" + name: getattr(np, "arc" + name) for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2")},
    **{name: getattr(np, name) for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "cbrt", "hypot")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log10", "log1p", "log2")},
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfcinv", "erfcx", "erfinv", "normcdf", "normcdfinv")},
    **{name: getattr(special, name) for name in ("cospi", "sinpi", "lgamma", "tgamma", "logb", "remainder", "fma")},
    **{f"cyl_bessel_i{order}": partial(special.bessel_i, order) for order in (0, 1)},
    **{f"j{order}": partial(special.bessel_j, order) for order in (0, 1)},
    **{f"y{order}": partial(special.bessel_y, order) for order in (0, 1)},
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), _reciprocal_norm),
    "exp10": lambda a: np.power(10.0, a),
    "pow": np.float_power,
    "rcbrt": lambda a: 1 / np.cbrt(a),
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def apply(name: str, operands: Sequence[Array], dtype: DType) -> Array:
    if name in _DIRECT:
        return np.asarray(_DIRECT[name](*operands))
    function = special.fma_of_floats if name == "fma" and dtype is F32 else _IN_DOUBLE[name]
    return np.asarray(function(*(a.astype(np.float64) for a in operands)), dtype.numpy)


def _saturated(value: Array, dtype: DType) -> Array:
    least, most = dtype.limits
    value = value.astype(np.float64)
    above = value >= float(most + 1)  # `most` itself may not be a double
    inside = np.where(above | np.isnan(value), 0, np.maximum(value, least)).astype(dtype.numpy)
    return np.where(above, dtype.numpy.type(most), inside)


def convert(value: Array, source: DType, dtype: DType) -> Array:
    if source.is_float and dtype.is_integer:
        return _saturated(value, dtype)
    if dtype.is_float:
        return dtype.rounded(value)
    return np.asarray(value != 0) if dtype is BOOL else value.astype(dtype.numpy)
