"""Operations in vectors give the bits that they give one element at a time, and our own functions are accurate."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import tc
from tc.ir.dtypes import DType

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": scipy.special.erf}
EXACT |= {"expm1": np.expm1, "log1p": np.log1p, "sin": np.sin, "cos": np.cos, "rsqrt": lambda x: 1 / np.sqrt(x)}
EXACT |= {name: getattr(np, name) for name in ("exp2", "log2", "log10", "cbrt", "cosh", "sinh", "tan")}
EXACT |= {f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
EXACT |= {"exp10": lambda x: 10**x}
SPECIAL = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, -1e-40]
SPECIAL += [0.5, -2.5, 0.49999997, 8388607.5, 88.72283, 88.72284, -87.4, -103.9, -104.1, 3e38, 2**31, 65520]


def floats(step):
    """Every `step`th float, and those at the edges."""
    spread = np.arange(0, 1 << 32, step, dtype=np.int64).astype(np.uint32).view(np.float32)
    return np.concatenate([np.float32(SPECIAL), spread, np.linspace(-12, 12, len(spread) // 4, dtype=np.float32)])


def units_in_last_place(name, x):
    got = tc.define(f"def f<T>(T(N) X) -> (Y) {{ Y(i) = {name}(X(i)) }}").f(x, backend="cpu")
    return error(got, EXACT[name], x)


def error(got, function, x, *others):
    with np.errstate(all="ignore"):
        exact = function(*(a.astype(np.float64 if x.itemsize == 4 else np.longdouble) for a in (x, *others)))
        rounded = exact.astype(x.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
    return (
        np.abs(got[finite] - exact[finite]) / np.spacing(np.minimum(np.abs(rounded[finite]), np.finfo(x.dtype).max / 2))
    ).max()


@pytest.mark.parametrize("step", [4099, pytest.param(199, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EXACT)
def test_own_functions_are_within_four_units(name, step):
    assert units_in_last_place(name, floats(step)) < 4


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="needs a type that is more precise than double")
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sin", "cos", "atan"])
def test_own_functions_of_doubles_are_too(name):
    spread = np.random.default_rng(0).integers(0, 1 << 64, 100_000, np.uint64).view(np.float64)
    near = [np.linspace(-edge, edge, 100_000) for edge in (2, 25, 750)]
    assert units_in_last_place(name, np.concatenate([SPECIAL, [5e-324, 709.78271289, -745.1], spread, *near])) < 4


@pytest.mark.parametrize(
    ("name", "exact", "dtype"),
    [("pow", np.power, "f4"), ("hypot", np.hypot, "f4"), ("atan2", np.arctan2, "f4"), ("atan2", np.arctan2, "f8")],
)
def test_functions_of_two_arguments(name, exact, dtype):
    with np.errstate(invalid="ignore"):
        values = np.concatenate([floats(1 << 23), np.arange(-9, 10)]).astype(dtype)
    x, y = np.repeat(values, len(values)), np.tile(values, len(values))
    got = tc.define(f"def f<T>(T(N) X, T(N) Y) -> (Z) {{ Z(i) = {name}(X(i), Y(i)) }}").f(x, y, backend="cpu")
    assert error(got, exact, x, y) < 4


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_constant_exponents(dtype):
    exponents = [-63.5, -7, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 4, 6, 63]
    statements = "  ".join(f"R{n}(i) = pow(X(i), {exponent})" for n, exponent in enumerate(exponents))
    names = ", ".join(f"R{n}" for n in range(len(exponents)))
    with np.errstate(invalid="ignore"):
        x = floats(40009).astype(dtype)
    compiled = tc.define(f"def f<T>(T(N) X) -> ({names}) {{ {statements} }}").f.compile(x, backend="cpu")
    assert "tc_vpower" in compiled.source[compiled.source.index("f_kernel0") :]
    for got, exponent in zip(compiled(x), exponents):
        assert error(got, np.power, x, np.full_like(x, exponent)) < 4, exponent


def test_the_cube_of_a_reciprocal_root():
    """It is as good as three products of a root that is within 2 units."""
    x = floats(4099)
    got = tc.define("def f(float(N) X) -> (Y) { Y(i) = pow(rsqrt(X(i)), 3) }").f(x, backend="cpu")
    assert error(got, lambda x: (1 / np.sqrt(x)) ** 3, x) < 8


def bits(array):
    """With every NaN alike."""
    return np.where(array != array, array.dtype.type(1), array).view(f"u{array.itemsize}"), array != array


def assert_lanes_match_scalars(types, expressions, x, y):
    names = ", ".join(f"R{n}" for n in range(len(expressions)))
    statements = "\n".join(f"R{n}(i) = {e} where x = X(i), y = Y(i), exists X(i)" for n, e in enumerate(expressions))
    function = tc.define(f"def f({types}(N) X, {types}(N) Y) -> ({names}) {{ {statements} }}").f
    scalars = function(x, y, backend="cpu", options=tc.Options(vector=1))
    for expression, vector, scalar in zip(expressions, function(x, y, backend="cpu"), scalars, strict=True):
        np.testing.assert_array_equal(bits(vector), bits(scalar), expression)


@pytest.mark.parametrize("name", ["float", "double", "half", "bfloat16"])
def test_floats(name):
    dtype = {"float": np.float32, "double": np.float64, "half": np.float16, "bfloat16": ml_dtypes.bfloat16}[name]
    with np.errstate(all="ignore"):
        values = floats(1 << 26).astype(dtype)
    unary = [f"{f}(x)" for f in (*EXACT, "sqrt", "fabs", "isnan", "isinf", "half", "bfloat16", "bool")]
    unary += [f"{f}(x)" for f in ("floor", "ceil", "trunc", "round")]
    binary = [f"{f}(x, y)" for f in ("min", "max", "fmin", "fmax", "copysign")]
    others = ["int32(x)", "uint8(x)", "int16(x)", "int64(x)", "x / y", "-x", "x < y ? x : y * i", "fma(x, y, x)"]
    others += ["pow(x, 3)", "x < 0 && i > 0 ? Y(i - 1) : atan(x)"]
    assert_lanes_match_scalars(
        name, unary + binary + others, np.repeat(values, len(values))[1:], np.tile(values, len(values))[1:]
    )


@pytest.mark.parametrize("name", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers(name):
    limits = np.iinfo(name)
    values = np.array([limits.min, limits.min + 1, 0, 1, 2, 7, 31, 33, 100, limits.max - 6, limits.max], name)
    values = np.concatenate([values, ~values[2:]])
    operators = [f"x {symbol} y" for symbol in ("+", "-", "*", "/", "&", "^", "<", "==", ">>")]
    others = ["x / 4", "x % 8", "i % 7", "x << 3", "x >> 2", "-x", "~x", "abs(x)", "min(x, y)", "max(x, y)"]
    casts = ["int8(x)", "uint16(x)", "uint32(x)", "int64(x)", "float(x)", "(x < y) + (x > 1 && y > 1)"]
    assert_lanes_match_scalars(
        name, operators + others + casts, np.repeat(values, len(values))[1:], np.tile(values, len(values))[1:]
    )


@pytest.mark.parametrize("working", ["float32", "float64"])
def test_a_guarded_read_of_every_type(agrees, working):
    types = [dtype.value for dtype in DType if not dtype.is_complex]
    parameters = ", ".join(f"{name}(N) A{n}" for n, name in enumerate(types))
    by_lane = " + ".join(f"(i > 0 ? T(A{n}(i - 1)) : 2)" for n in range(len(types)))
    at_once = "(at > 0 ? A0(i) : X(i) > 0) ? 1 : 3"
    source = f"def f<T>(T(N) X, int at, {parameters}) -> (Y) {{ Y(i) = {by_lane} + ({at_once}) where i in 0:N }}"
    assert types[0] == "bool"
    agrees(source, (67, working), 1, *((67, name) for name in types))
