"""Every element type, operator and built-in on every back end, against answers from Python's integers and SciPy."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import tc
from tc.ir.dtypes import BOOL, DType
from tc.ir.words import MATH
from tests.programs.running import BACKENDS, assert_agree, run

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

INTEGERS = [dtype for dtype in DType if dtype.is_integer]
REALS = [dtype for dtype in DType if not dtype.is_complex]
FLOATS = [dtype for dtype in REALS if dtype.is_float]


def wrapped(value, dtype):
    least, most = dtype.limits
    return (value - least) % (most - least + 1) + least


def stored(values, dtype):
    top = float(ml_dtypes.finfo(dtype.numpy).max) if dtype.is_float8 else np.inf
    return np.clip(values, -top, top).astype(dtype.numpy)


def edges(dtype):
    if dtype.is_float:
        with np.errstate(over="ignore"):
            values = [0, -0.0, 1, -2.5, 0.3, 7, -200.7, 6e4, 2.0**31, -3e19, 2e19, np.inf, -np.inf, np.nan]
            return stored(np.array(values), dtype)
    values = [0, 1, -1, 2, 7, -7, 31, 32, 64, 100, -100, 1 << 20, *dtype.limits]
    return np.array([wrapped(value, dtype) for value in values], dtype.numpy)


def tabulated(dtypes, rows, shape, backend, result=None):
    """For each type, an array with one of `rows` at each position of its first axis. `A` has that type's edges."""
    parameters = ", ".join(f"{dtype}(N) A{dtype}" for dtype in dtypes)
    results = ", ".join(f"{result or dtype}({len(rows)}, {', '.join('N' * len(shape))}) O{dtype}" for dtype in dtypes)
    lines = []
    for dtype in dtypes:
        choices = " : ".join(f"r == {n} ? {result or dtype}({row})" for n, row in enumerate(rows))
        lines.append(f"O{dtype}(r, {', '.join(shape)}) = {choices.replace('A(', f'A{dtype}(')} : 0")
    f = tc.define(f"def f({parameters}) -> ({results}) {{ {'  '.join(lines)} }}").f
    return dict(zip(dtypes, run(f, [edges(dtype) for dtype in dtypes], backend)))


INTEGER_RULES = {
    "A(i) + A(j)": lambda a, b, _: a + b,
    "A(i) - A(j)": lambda a, b, _: a - b,
    "A(i) * A(j)": lambda a, b, _: a * b,
    "A(i) / A(j)": lambda a, b, _: a // b if b else 0,
    "A(i) % A(j)": lambda a, b, _: a % b if b else 0,
    "A(i) << A(j)": lambda a, b, bits: a << b if 0 <= b < bits else 0,
    "A(i) >> A(j)": lambda a, b, bits: a >> (b if 0 <= b < bits else bits),
    "(A(i) & ~A(j)) ^ (A(i) | 5)": lambda a, b, _: (a & ~b) ^ (a | 5),
    "min(A(i), A(j))": lambda a, b, _: min(a, b),
    "max(A(i), A(j))": lambda a, b, _: max(a, b),
    "abs(A(i))": lambda a, b, _: abs(a),
    "-A(i)": lambda a, b, _: -a,
    "popcount(wide(A(i)))": lambda a, b, bits: (a % (1 << bits)).bit_count(),
    "A(i) < A(j) || !A(j)": lambda a, b, _: a < b or not b,
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_integer_arithmetic(backend):
    for dtype, table in tabulated(INTEGERS, INTEGER_RULES, "ij", backend).items():
        values = edges(dtype).tolist()
        for got, (text, rule) in zip(table, INTEGER_RULES.items()):
            wanted = [[wrapped(rule(a, b, dtype.wide.bits), dtype) for b in values] for a in values]
            assert got.tolist() == wanted, f"{text} on {dtype}"


FLOAT_RULES = {
    "A(i) + A(j)": operator.add,
    "A(i) * A(j) - A(j)": lambda a, b: a * b - b,
    "A(i) / A(j)": operator.truediv,
    "A(i) % A(j)": operator.mod,
    "min(A(i), A(j))": np.minimum,
    "max(A(i), -A(j))": lambda a, b: np.maximum(a, -b),
    "detach(abs(A(i)))": lambda a, b: abs(a) + np.zeros_like(b),
    "A(i) <= A(j)": operator.le,
    "A(i) != A(j)": operator.ne,
    "isnan(A(i)) | isinf(A(j))": lambda a, b: np.isnan(a) | np.isinf(b),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_float_arithmetic_is_done_wide_and_rounded_once(backend):
    for dtype, table in tabulated(FLOATS, FLOAT_RULES, "ij", backend).items():
        values = edges(dtype).astype(dtype.wide.numpy)
        for got, (text, rule) in zip(table, FLOAT_RULES.items()):
            with np.errstate(all="ignore"):
                wanted = stored(rule(values[:, None], values), dtype)
            assert_agree(got, wanted, 0, f"{text} on {dtype}")


def converted(value, dtype):
    if dtype is BOOL:
        return float(value != 0)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return float(stored(np.array(float(value)), dtype))
    if isinstance(value, float):
        return 0.0 if math.isnan(value) else float(int(min(max(value, dtype.limits[0]), dtype.limits[1])))
    return float(wrapped(value, dtype))


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_cast(backend):
    tables = tabulated(REALS, [f"{target}(A(i))" for target in REALS], "i", backend, "double")
    for source, table in tables.items():
        values = [float(value) if source.is_float else int(value) for value in edges(source)]
        for got, target in zip(table, REALS):
            assert_agree(got, [converted(value, target) for value in values], 0, f"{source} to {target}")


def norm(*sides):
    return np.sqrt(sum(side * side for side in sides))


def fused(a, b, c):
    return float(Fraction(a) * Fraction(b) + Fraction(c))


ANSWERS = {
    **{name: getattr(special, name) for name in "erf erfc erfcinv erfcx erfinv exp10 j0 j1 y0 y1".split()},  # noqa: SIM905
    "cospi": lambda x: special.cosdg(180 * x),
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
    "fdim": lambda a, b: np.maximum(a - b, 0),
    "fdivide": np.divide,
    "fma": np.vectorize(fused),
    "lgamma": special.gammaln,
    "logb": lambda x: np.floor(np.log2(abs(x))),
    "norm3d": norm,
    "norm4d": norm,
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": np.vectorize(math.remainder),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: 1 / norm(*sides)),
    "round": lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
    "rsqrt": lambda x: x**-0.5,
    "sinpi": lambda x: special.sindg(180 * x),
    "tgamma": special.gamma,
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_built_in(backend):
    x = np.array([-27.25, -2.5, -0.75, -0.125, 2.0**-12, 0.3125, 0.5, 0.9375, 1.25, 1.875, 4.5, 13.0, 30.5])
    calls = [f"{name}({', '.join(f'X((i + {3 * n}) % N)' for n in range(arity))})" for name, arity in MATH.items()]
    choices = " : ".join(f"r == {n} ? {call}" for n, call in enumerate(calls))
    f = tc.define(f"""
        def each<T>(T(N) X) -> (T({len(MATH)}, N) O) {{ O(r, i) = {choices} : 0 }}
        def f(float(N) X, double(N) Y) -> (P, Q) {{ P = each(X)  Q = each(Y) }}
    """).f
    tables = run(f, [x.astype(np.float32), x], backend)
    for (table, tolerance), (n, name) in itertools.product(zip(tables, (3e-6, 2e-13)), enumerate(MATH)):
        answer = ANSWERS.get(name) or getattr(np, name)
        with np.errstate(all="ignore"):
            operands = [
                np.roll(x, -3 * k).astype(table.dtype if name == "nextafter" else float) for k in range(MATH[name])
            ]
            wanted = answer(*operands).astype(table.dtype)
        slack = tolerance if name in ("j0", "j1", "y0", "y1", "lgamma") else np.finfo(table.dtype).tiny
        np.testing.assert_allclose(table[n], wanted, rtol=tolerance * (name != "nextafter"), atol=slack, err_msg=name)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_guard_on_an_index_does_not_wrap(backend):
    source = "def f(float(N) X, int n) -> (O) { O(i) = i + 9223372036854775807 < N ? X(i + n) : 7 where i in 0:N }"
    f = tc.define(source).f
    assert (f(np.zeros(5, np.float32), 3, backend=backend) == 7).all()
