"""The host's versions of CUDA's math functions, against SciPy and NumPy."""

import ctypes
import functools

import numpy as np
import pytest
from scipy import special

from tc import resources
from tc.ir.words import MATH
from tc.runtime import toolchain

TYPES = {"": ("double", np.float64, 2e-14), "f": ("float", np.float32, 4e-7)}


def norm(*parts):
    return functools.reduce(np.hypot, (part.astype(np.longdouble) for part in parts))


def bessel(order, x):
    """By the scaled function, as SciPy's unscaled one overflows early."""
    scaled = (special.i1e if order else special.i0e)(x) * np.exp(np.abs(x).astype(np.longdouble))
    return np.where(np.isinf(x), x if order else np.inf, scaled)


def erfcinv(y):
    """SciPy's own halves its argument, which loses the smallest numbers."""
    return np.where((y > 0) & (y < 1e-300), -special.ndtri_exp(np.log(y) - np.log(2)) / np.sqrt(2), special.erfcinv(y))


def sinpi(x):
    r = np.fmod(x, 2)
    nearest = np.round(r)
    return np.sin(np.pi * (r - nearest)) * np.where(nearest % 2, -1, 1)


EXPECTED = {
    "cospi": lambda x: sinpi(0.5 - np.abs(np.fmod(x, 2)).astype(np.longdouble)),
    "cyl_bessel_i0": functools.partial(bessel, 0),
    "cyl_bessel_i1": functools.partial(bessel, 1),
    "erfcinv": erfcinv,
    "erfcx": special.erfcx,
    "erfinv": special.erfinv,
    "exp10": special.exp10,
    "fdivide": np.divide,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, np.where(abs(x) < 1e-300, -np.log(abs(x)), special.gammaln(x))),
    "norm3d": norm,
    "norm4d": norm,
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda *parts: 1 / norm(*parts),
    "rnorm3d": lambda *parts: 1 / norm(*parts),
    "rnorm4d": lambda *parts: 1 / norm(*parts),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sinpi": sinpi,
}
LOOSER = {"normcdf": 20, "erfcx": 10}  # where SciPy is the less exact


@functools.cache
def library(language):
    """Has every built-in, so that one the header lacks fails to build."""
    lines = [(resources.folder("kernels") / "host_math.h").read_text()]
    for name, arity in MATH.items():
        for suffix, (scalar, _, _) in TYPES.items():
            call = f"{name}{suffix}({', '.join(f'x[{k} * n + i]' for k in range(arity))})"
            linkage = 'extern "C" ' if language == "c++" else ""
            head = f"{linkage}void map_{name}{suffix}(const {scalar}* x, {scalar}* y, int n)"
            lines.append(f"{head} {{ for (int i = 0; i < n; i++) y[i] = {call}; }}")
    return toolchain.load_library("\n".join(lines), language, ["-O1", "-Wall", "-Werror", "-lm"])


def samples(arity, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    ends = np.array([0, 0.5, 1, 1.5, 2, 3, 25, 26.5, 38, 713, 2.0**52, 1 - info.epsneg, 2 - info.eps, np.inf, np.nan])
    ends = np.append(ends, [info.max, info.tiny, info.smallest_subnormal])
    spread = [rng.uniform(-2, 2, 500), rng.uniform(-40, 40, 500), 10 ** rng.uniform(np.log10(info.tiny), 0, 200)]
    pool = np.concatenate([ends, -ends])
    rows = [np.concatenate([pool, rng.choice(pool, 300), *map(rng.permutation, spread)]) for _ in range(arity)]
    return np.array(rows, dtype)


def evaluate(name, x, language="c"):
    y = np.empty_like(x[0])
    library(language)[f"map_{name}"](ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data), y.size)
    return y


@pytest.mark.parametrize("suffix", TYPES)
@pytest.mark.parametrize("name", EXPECTED)
def test_agrees_with_scipy(name, suffix):
    _, dtype, tolerance = TYPES[suffix]
    x = samples(MATH[name], dtype)
    with np.errstate(all="ignore"):
        expected = EXPECTED[name](*x.astype(np.float64)).astype(dtype)
    got = evaluate(name + suffix, x)
    least = 1e-15 if name == "lgamma" else np.finfo(dtype).tiny / 4  # SciPy has no correct digit at lgamma's roots
    np.testing.assert_allclose(got, expected, rtol=tolerance * LOOSER.get(name, 1), atol=least)
    np.testing.assert_array_equal(evaluate(name + suffix, x, "c++"), got)


def test_odd_functions_keep_the_sign_of_zero():
    for name in ("erfinv", "sinpi", "cyl_bessel_i1"):
        assert np.signbit(evaluate(name, np.array([[0.0, -0.0]]))).tolist() == [False, True]
