import math

import numpy as np
import pytest
from scipy import special

from tc.ir.dtypes import F32, F64
from tc.reference.operators import apply

RANDOM = np.random.default_rng(0)
X = np.r_[RANDOM.uniform(-1, 2, 600), RANDOM.uniform(-26, 40, 600), 10 ** RANDOM.uniform(-300, 1, 300)]
INF, NAN = math.inf, math.nan


def call(name, *operands, dtype=F64):
    with np.errstate(all="ignore"):
        return apply(name, [np.asarray(operand, dtype.numpy) for operand in operands], dtype)


@pytest.mark.parametrize(
    ("name", "answer", "relative", "absolute"),
    [
        ("erfinv", special.erfinv, 2e-15, 0),
        ("erfcinv", special.erfcinv, 2e-15, 0),
        ("normcdfinv", special.ndtri, 2e-15, 0),
        ("erfcx", special.erfcx, 1e-13, 0),  # SciPy squares its argument inexactly in these two
        ("normcdf", special.ndtr, 3e-13, 0),
        ("cyl_bessel_i0", special.i0, 4e-15, 0),
        ("cyl_bessel_i1", special.i1, 4e-15, 0),
        *[(name, getattr(special, name), 4e-15, 2e-15) for name in ("j0", "j1", "y0", "y1")],
    ],
)
def test_accurate_in_double(name, answer, relative, absolute):
    np.testing.assert_allclose(call(name, X), answer(X), rtol=relative, atol=absolute)


@pytest.mark.parametrize(
    ("name", "operands", "answers"),
    [
        ("erfinv", [-1, 1, 1.5, -0.0], [-INF, INF, NAN, -0.0]),
        ("erfcinv", [0, 2, -1], [INF, -INF, NAN]),
        ("erfcx", [INF, -INF, -30], [0, INF, INF]),
        ("normcdf", [-INF, INF, NAN], [0, 1, NAN]),
        ("tgamma", [0, -0.0, -3, 200, -INF], [INF, -INF, NAN, INF, NAN]),
        ("lgamma", [0, -2, -INF], [INF, INF, INF]),
        ("y0", [0, -1, INF], [-INF, NAN, 0]),
        ("cyl_bessel_i1", [-INF, 0], [-INF, 0]),
        ("sinpi", [1e300, -0.0, 2.5, INF], [0, -0.0, 1, NAN]),
        ("cospi", [0.5, 1e300, 3], [0, 1, -1]),
        ("logb", [0, -INF, 5e-324, -8], [-INF, INF, -1074, 3]),
        ("round", [0.49999999999999994, -0.5, -0.2, INF], [0, -1, -0.0, INF]),
    ],
)
def test_poles_and_edges(name, operands, answers):
    assert list(map(repr, call(name, operands).tolist())) == [repr(float(answer)) for answer in answers]


def test_fma_rounds_once():
    assert call("fma", 1 + 2**-30, 1 - 2**-30, -1) == -(2.0**-60)
    # In double the sum would land exactly between two floats, and then round to even.
    assert call("fma", 1 + 2**-12, 1 + 2**-12, 2**-80, dtype=F32) == np.float32(1 + 2**-11 + 2**-23)
