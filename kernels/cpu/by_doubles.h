// Functions of floats that are computed in double, whose spare bits and range make the plain formulas accurate.

typedef double tc_two_registers __attribute__((vector_size(8 * TC_LANES)));
typedef union { tc_two_registers whole; tc_doubles halves[2]; } tc_widened;

// `formula` is over the doubles x and y.
#define TC_IN_DOUBLE(first, second, formula) ({ \
  tc_widened xs = {tc_convert(tc_two_registers, first)}, ys = {tc_convert(tc_two_registers, second)}; \
  _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++) { \
    tc_doubles x = xs.halves[half], y = ys.halves[half]; \
    xs.halves[half] = formula; \
  } \
  tc_convert(tc_floats, xs.whole); \
})
#define TC_BY_DOUBLES(name, formula) \
  TC_FUNCTION tc_floats tc_v##name##_float32(tc_floats given) { return TC_IN_DOUBLE(given, given, formula); } \
  TC_ONE_LANE(name)

// Where the formula cancels, the function is x itself to a float's precision.
#define TC_ODD(formula) ({ \
  tc_doubles a = tc_vfabs_float64(x); \
  tc_blend(tc_doubles, a < 0x1p-14, x, tc_vcopysign_float64(formula, x)); \
})

TC_BY_DOUBLES(exp2, tc_vexp_float64(x * 0.6931471805599453))
TC_BY_DOUBLES(exp10, tc_vexp_float64(x * 2.302585092994046))
TC_BY_DOUBLES(log2, tc_vlog_float64(x) * 1.4426950408889634)
TC_BY_DOUBLES(log10, tc_vlog_float64(x) * 0.4342944819032518)
TC_BY_DOUBLES(cbrt, tc_vcopysign_float64(tc_vexp_float64(tc_vlog_float64(tc_vfabs_float64(x)) * (1. / 3)), x))
TC_BY_DOUBLES(cosh, ({ tc_doubles e = tc_vexp_float64(x); (e + 1 / e) / 2; }))
TC_BY_DOUBLES(sinh, TC_ODD(({ tc_doubles e = tc_vexp_float64(a); (e - 1 / e) / 2; })))
TC_BY_DOUBLES(asinh, TC_ODD(tc_vlog_float64(a + tc_vsqrt_float64(a * a + 1))))
TC_BY_DOUBLES(acosh, tc_vlog_float64(x + tc_vsqrt_float64(x - 1) * tc_vsqrt_float64(x + 1)))
TC_BY_DOUBLES(atanh, TC_ODD(tc_vlog_float64((1 + a) / (1 - a)) / 2))
TC_BY_DOUBLES(tan, tc_vsin_float64(x) / tc_vcos_float64(x))
TC_BY_DOUBLES(asin, tc_vatan2_float64(x, tc_vsqrt_float64(1 - x * x)))
TC_BY_DOUBLES(acos, tc_vatan2_float64(tc_vsqrt_float64(1 - x * x), x))

TC_FUNCTION tc_floats tc_vhypot_float32(tc_floats a, tc_floats b) {
  tc_ints endless = (tc_vfabs_float32(a) == TC_INFINITY) | (tc_vfabs_float32(b) == TC_INFINITY);
  return tc_blend(tc_floats, endless, TC_ALL(TC_INFINITY), TC_IN_DOUBLE(a, b, tc_vsqrt_float64(x * x + y * y)));
}

TC_FUNCTION tc_floats tc_vpow_float32(tc_floats base, tc_floats exponent) {
  tc_floats size = tc_vfabs_float32(base), halved = exponent / 2;
  tc_floats power = TC_IN_DOUBLE(size, exponent, tc_vexp_float64(y * tc_vlog_float64(x)));
  tc_ints whole = tc_vtrunc_float32(exponent) == exponent, odd = whole & (tc_vtrunc_float32(halved) != halved);
  power = tc_blend(tc_floats, (exponent == 0) | (base == 1) | ((size == 1) & whole), TC_ALL(1.0f), power);
  power = tc_blend(tc_floats, odd, tc_vcopysign_float32(power, base), power);
  return tc_blend(tc_floats, ~whole & (base < 0) & (size < TC_INFINITY), TC_ALL(TC_NAN), power);
}

#define TC_ONE_LANE_OF_TWO(name) \
  TC_FUNCTION float tc_##name##_float32(float a, float b) { return tc_v##name##_float32(TC_ALL(a), TC_ALL(b))[0]; }
TC_ONE_LANE_OF_TWO(hypot) TC_ONE_LANE_OF_TWO(pow)

// x to the power `halves` / 2, for a constant, by products and a root. A root's base has no sign at 0 or infinity.
#define TC_UNSIGNED_BASE(V, x) tc_blend(V, (x) == -TC_INFINITY, -(x), (x) + 0)

TC_FUNCTION tc_doubles tc_times_power(tc_doubles product, tc_doubles x, int n) {
  _Pragma("GCC unroll 6") for (int bit = 0; bit < 6; bit++, x *= x) if (n >> bit & 1) product *= x;
  return product;
}

TC_FUNCTION tc_doubles tc_vpower_float64(tc_doubles x, int halves) {
  x = halves % 2 ? TC_UNSIGNED_BASE(tc_doubles, x) : x;
  tc_doubles root = halves % 2 ? tc_vsqrt_float64(x) : TC_ALL64(1.0);
  return halves < 0 ? tc_times_power(1 / root, 1 / x, -halves / 2) : tc_times_power(root, x, halves / 2);
}

TC_FUNCTION tc_floats tc_vpower_float32(tc_floats base, int halves) {
  base = halves % 2 ? TC_UNSIGNED_BASE(tc_floats, base) : base;
  tc_floats root = halves % 2 ? tc_vsqrt_float32(base) : TC_ALL(1.0f);
  return TC_IN_DOUBLE(base, root, halves < 0 ? 1 / tc_times_power(y, x, -halves / 2) : tc_times_power(y, x, halves / 2));
}

TC_FUNCTION float tc_power_float32(float x, int halves) { return tc_vpower_float32(TC_ALL(x), halves)[0]; }
TC_FUNCTION double tc_power_float64(double x, int halves) { return tc_vpower_float64(TC_ALL64(x), halves)[0]; }
