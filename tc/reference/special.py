"""The special functions that NumPy lacks, on arrays of doubles, with CUDA's values at poles and outside domains."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[Any]

_ROOT_PI = math.sqrt(math.pi)
_ROOT_HALF = math.sqrt(0.5)
_ROOT_HALF_REST = -4.833646656726457e-17  # what the double leaves out
_ASYMPTOTIC = 25.0  # from here the Bessel functions' expansions in 1 / x reach double precision


def _each(function: Callable[..., float], *operands: Doubles) -> Doubles:
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), np.float64)


def _halves(x: Doubles) -> tuple[Doubles, Doubles]:
    """Two numbers of 26 bits whose sum is `x`, so that products of them are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _product(a: Doubles, b: Doubles) -> tuple[Doubles, Doubles]:
    """The rounded product, and its rounding error where that is finite."""
    (a1, a2), (b1, b2), product = _halves(a), _halves(b), a * b
    error = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2
    return product, np.where(np.isfinite(error), error, 0.0)


def _sum(a: Doubles, b: Doubles) -> tuple[Doubles, Doubles]:
    """The rounded sum, and its rounding error where that is finite."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    return total, np.where(np.isfinite(error), error, 0.0)


def _odd_sum(a: Doubles, b: Doubles) -> Doubles:
    """An inexact sum goes to the neighbour whose last bit is set, which makes a second rounding harmless."""
    total, error = _sum(a, b)
    even = np.asarray(total).view(np.int64) & 1 == 0
    return np.where(even & (error != 0), np.nextafter(total, np.copysign(np.inf, error)), total)


def fma_of_floats(a: Doubles, b: Doubles, c: Doubles) -> Doubles:
    """For operands that were `float`: rounding this to `float` gives the fused result."""
    return _odd_sum(a * b, c)


def _fused(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    (p, q), (r, s), (t, u) = a.as_integer_ratio(), b.as_integer_ratio(), c.as_integer_ratio()
    numerator = p * r * u + t * q * s
    try:
        return numerator / (q * s * u)
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def fma(a: Doubles, b: Doubles, c: Doubles) -> Doubles:
    return _each(_fused, a, b, c)


def remainder(x: Doubles, y: Doubles) -> Doubles:
    return _each(lambda a, b: math.nan if b == 0 or math.isinf(a) else math.remainder(a, b), x, y)


def round_away(x: Doubles) -> Doubles:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def logb(x: Doubles) -> Doubles:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1.0, np.log(np.abs(x)))


def sinpi(x: Doubles) -> Doubles:
    turn = np.fmod(np.abs(x), 2)
    part = np.fmod(turn, 1)
    value = np.sin(np.pi * np.minimum(part, 1 - part))
    return np.asarray(np.where((turn > 1) != np.signbit(x), -value, value))


def cospi(x: Doubles) -> Doubles:
    turn = np.fmod(np.abs(x), 2)
    return sinpi(0.5 - np.minimum(turn, 2 - turn))


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def lgamma(x: Doubles) -> Doubles:
    return _each(_lgamma, x)


def _tgamma(x: float) -> float:
    try:
        return math.gamma(x)
    except ValueError:
        return math.copysign(math.inf, x) if x == 0 else math.nan
    except OverflowError:
        return math.copysign(math.inf, x)


def tgamma(x: Doubles) -> Doubles:
    return _each(_tgamma, x)


def erf(x: Doubles) -> Doubles:
    return _each(math.erf, x)


def erfc(x: Doubles) -> Doubles:
    return _each(math.erfc, x)


def erfcx(x: Doubles) -> Doubles:
    square, rest = _product(x, x)
    fraction = x
    for k in range(16, 0, -1):
        fraction = x + k / 2 / fraction
    near = np.exp(square) * erfc(x) * np.where(square < 1e3, 1 + rest, 1)
    return np.where(x > 12, 1 / _ROOT_PI / fraction, near)


def normcdf(x: Doubles) -> Doubles:
    """The tail is so steep that the rounding of `x / sqrt(2)` has to be put back."""
    z, rest = _product(-x, np.asarray(_ROOT_HALF))
    correction = (rest - x * _ROOT_HALF_REST) * 2 / _ROOT_PI * np.exp(-z * z)
    return np.where(np.abs(x) < 40, erfc(z) - correction, erfc(z)) / 2


def _inverse_middle(y: Doubles) -> Doubles:
    """`erfinv` for `|y| <= 1/2`, by Newton's method."""
    x = y * (_ROOT_PI / 2)
    for _ in range(4):
        x = x - (erf(x) - y) * (_ROOT_PI / 2) * np.exp(x * x)
    return np.copysign(x, y)


def _inverse_tail(y: Doubles) -> Doubles:
    """`erfcinv` for `y <= 1/2`, by Newton's method on the logarithm, which does not underflow."""
    goal = np.log(y)
    x = np.sqrt(-goal)
    for _ in range(6):
        scaled = erfcx(x)
        x = x + (np.log(scaled) - x * x - goal) * scaled * (_ROOT_PI / 2)
    return np.where(y == 0, np.inf, x)


def erfinv(y: Doubles) -> Doubles:
    return np.where(np.abs(y) <= 0.5, _inverse_middle(y), np.copysign(_inverse_tail(1 - np.abs(y)), y))


def erfcinv(y: Doubles) -> Doubles:
    tail = np.copysign(_inverse_tail(np.minimum(y, 2 - y)), 1 - y)
    return np.where(np.abs(1 - y) <= 0.5, _inverse_middle(1 - y), tail)


def normcdfinv(p: Doubles) -> Doubles:
    return 0 - math.sqrt(2) * erfcinv(2 * p)


def _expansion(order: int, x: Doubles) -> list[Doubles]:
    """The terms of Hankel's expansion."""
    terms = [np.ones_like(x)]
    for k in range(1, 24):
        terms.append(terms[-1] * (4 * order * order - (2 * k - 1) ** 2) / (8 * k * x))
    return terms


def bessel_i(order: int, x: Doubles) -> Doubles:
    size = np.abs(x)
    term = series = (size / 2) ** order
    for k in range(1, 50):
        term = term * size * size / (4 * k * (k + order))
        series = series + term
    half = np.exp(size / 2)  # the whole overflows a little before the answer does
    far = sum((-1) ** k * t for k, t in enumerate(_expansion(order, size))) / np.sqrt(2 * np.pi * size) * half * half
    value = np.where(size < _ASYMPTOTIC, series, np.where(np.isinf(size), np.inf, far))
    return np.copysign(value, x) if order else value


def _far_bessel(order: int, x: Doubles) -> Doubles:
    """`J + iY`, for large `x`."""
    amplitude = sum(1j**k * term for k, term in enumerate(_expansion(order, x)))
    phase = (np.cos(x) + 1j * np.sin(x)) * (1 - 1j) * (-1j) ** order
    return np.where(np.isinf(x), 0, amplitude * phase / _ROOT_PI / np.sqrt(x))


def _near_bessel(x: Doubles) -> list[Doubles]:
    """`J` of every order that matters, by the backward recurrence on ratios."""
    ratios = [np.zeros_like(x)]
    for n in range(71, 0, -1):
        below = 2 * n - x * ratios[-1]
        ratios.append(x / np.where(below == 0, 1e-17, below))
    orders = [np.ones_like(x)]
    for ratio in reversed(ratios[1:]):
        orders.append(orders[-1] * ratio)
    total = 1 + 2 * sum(orders[2::2])
    return [value / total for value in orders]


def bessel_j(order: int, x: Doubles) -> Doubles:
    size = np.abs(x)
    value = np.where(size < _ASYMPTOTIC, _near_bessel(size)[order], _far_bessel(order, size).real)
    return value * np.copysign(1, x) if order else value


def bessel_y(order: int, x: Doubles) -> Doubles:
    """By Neumann's series in `J`, and its derivative."""
    j = _near_bessel(x)
    log = np.log(x) - math.log(2) + np.euler_gamma
    ks = range(1, len(j) // 2)
    if order:
        near = log * j[1] - j[0] / x + sum((-1) ** k * (j[2 * k - 1] - j[2 * k + 1]) / k for k in ks)
    else:
        near = log * j[0] - 2 * sum((-1) ** k * j[2 * k] / k for k in ks)
    return np.where(x == 0, -np.inf, np.where(x < _ASYMPTOTIC, 2 / np.pi * near, _far_bessel(order, x).imag))
