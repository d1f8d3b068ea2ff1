"""The names that TC itself gives a meaning to."""

from __future__ import annotations

import math

from tc.ir.dtypes import I32, U8, DType

KEYWORDS = frozenset({"def", "where", "in", "exists", "for", "require", "inout"})
ELEMENTS: dict[str, DType] = {spelling: t for t in DType for spelling in (str(t), t.value)} | {"int": I32, "byte": U8}
# The later ones can be hidden.
RESERVED_ELEMENTS = frozenset(name for name, t in ELEMENTS.items() if not (t.is_float8 or t.is_complex))
CONSTANTS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}
PI = "pi"  # a constant too, except in a statement that uses it as an index
DISCARD = "_"

# The built-ins that take floats and have CUDA's meaning, with the number of arguments of each.
MATH: dict[str, int] = {
    name: arity
    for arity, names in {
        1: """acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf erfc erfcinv
              erfcx erfinv exp exp10 exp2 expm1 fabs floor j0 j1 lgamma log log10 log1p log2 logb normcdf normcdfinv
              rcbrt round rsqrt sin sinh sinpi sqrt tan tanh tgamma trunc y0 y1""",
        2: "atan2 copysign fdim fdivide fmax fmin fmod hypot nextafter pow remainder rhypot",
        3: "fma norm3d rnorm3d",
        4: "norm4d rnorm4d",
    }.items()
    for name in names.split()
}
DRAWS = frozenset({"uniform", "normal"})  # these take a seed, and then any number of coordinates
# Every built-in, with the same.
BUILT_INS = MATH | {"min": 2, "max": 2} | dict.fromkeys(("abs", "popcount", "isnan", "isinf", "wide", "detach"), 1)
BUILT_INS |= dict.fromkeys(("sign", *sorted(DRAWS)), 1)
OF_COMPLEX = {"real": 1, "imag": 1, "conj": 1, "arg": 1, "complex": 2}
BUILT_INS |= OF_COMPLEX
