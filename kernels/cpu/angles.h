// Arc tangents at both widths, and the waves of doubles. The arc tangent's polynomials are Chebyshev fits.

TC_FUNCTION tc_floats tc_atan_series_float32(tc_floats z) {
  return TC_POLYNOMIAL(z, -0.0645037735f, 0.107432634f, -0.142639123f, 0.199995392f, -0.333333318f);
}
TC_FUNCTION tc_doubles tc_atan_series_float64(tc_doubles z) {
  return TC_POLYNOMIAL64(z,
    -0.019165906506304207, 0.039222688823476237, -0.050851391487066348, 0.058580895386102026,
    -0.066645046100326483, 0.076921827052463199, -0.090909045572142674, 0.11111111014741562, -0.14285714284660139,
    0.19999999999995491, -0.33333333333333331);
}

// The lesser side over the greater is at most 1, and a turn by pi / 4 brings that down to tan(pi / 8).
// `eighth` is pi / 4 rounded, and `rest` what that lacks.
#define TC_ATAN2(name, V, M, T, mad, eighth, rest) \
  TC_FUNCTION V tc_vatan2_##name(V y, V x) { \
    V a = tc_vfabs_##name(y), b = tc_vfabs_##name(x), one = tc_splat(V, (T)1), zero = {0}; \
    V least = tc_smaller_##name(a, b), most = tc_larger_##name(a, b); \
    M endless = (M)(least == TC_INFINITY); \
    least = tc_blend(V, endless, one, least), most = tc_blend(V, endless | (M)(most == 0), one, most); \
    M turned = (M)(least > most * (T)0.41421356); \
    V scale = tc_blend(V, most > 1, one / 2, one), p = least * scale, q = most * scale; \
    V t = tc_blend(V, turned, p - q, least) / tc_blend(V, turned, p + q, most), z = t * t; \
    V angle = mad(tc_atan_series_##name(z), z * t, t), turns = tc_blend(V, turned, one, zero); \
    M steep = (M)(a > b), behind = (M)x < 0; \
    turns = tc_blend(V, steep, 2 - turns, turns), turns = tc_blend(V, behind, 4 - turns, turns); \
    angle = tc_blend(V, steep ^ behind, -angle, angle); \
    angle = mad(turns, tc_splat(V, eighth), mad(turns, tc_splat(V, rest), angle)); \
    return tc_blend(V, (x != x) | (y != y), x + y, tc_vcopysign_##name(angle, y)); \
  } \
  TC_FUNCTION V tc_vatan_##name(V x) { return tc_vatan2_##name(x, tc_splat(V, (T)1)); } \
  TC_FUNCTION T tc_atan2_##name(T y, T x) { return tc_vatan2_##name(tc_splat(V, y), tc_splat(V, x))[0]; }
TC_ATAN2(float32, tc_floats, tc_ints, float, TC_MAD, 0x1.921fb6p-1f, -0x1.777a5cp-26f)
TC_ATAN2(float64, tc_doubles, tc_longs, double, TC_MAD64, 0x1.921fb54442d18p-1, 0x1.1a62633145c07p-55)

// As `tc_wave`, by Taylor series.
TC_FUNCTION tc_doubles tc_wave64(tc_doubles x, int quarters, double (*library)(double)) {
  tc_doubles rounded = TC_MAD64(x, TC_ALL64(0.6366197723675814), TC_ALL64(0x1.8p52)), n = rounded - 0x1.8p52;
  tc_doubles r = tc_vfma_float64(n, TC_ALL64(-0x1.921fb54442d18p+0), x);
  r = tc_vfma_float64(n, TC_ALL64(0x1.f1976b7ed8fbcp-110), tc_vfma_float64(n, TC_ALL64(-0x1.1a62633145c07p-54), r));
  tc_doubles z = r * r;
  tc_doubles odd = TC_POLYNOMIAL64(z, 1. / 355687428096000, -1. / 1307674368000, 1. / 6227020800, -1. / 39916800,
                                   1. / 362880, -1. / 5040, 1. / 120, -1. / 6);
  tc_doubles cosine = TC_POLYNOMIAL64(z, 1. / 20922789888000, -1. / 87178291200, 1. / 479001600, -1. / 3628800,
                                      1. / 40320, -1. / 720, 1. / 24, -1. / 2, 1.);
  tc_long_words quadrant = (tc_long_words)rounded + quarters;
  tc_doubles y = (tc_doubles)(tc_blend(tc_long_words, -(quadrant & 1), cosine, TC_MAD64(odd, z * r, r)) ^ (quadrant & 2) << 62);
  tc_longs large = (tc_longs)(tc_vfabs_float64(x) > 1e9);
  if (__builtin_expect(tc_any((tc_ints)large), 0)) {
    for (int lane = 0; lane < TC_LANES / 2; lane++) y[lane] = large[lane] ? library(x[lane]) : y[lane];
  }
  return y;
}

TC_FUNCTION tc_doubles tc_vsin_float64(tc_doubles x) { return tc_blend(tc_doubles, x == 0, x, tc_wave64(x, 0, sin)); }
TC_FUNCTION tc_doubles tc_vcos_float64(tc_doubles x) { return tc_wave64(x, 1, cos); }

TC_ONE_LANE(atan) TC_ONE_LANE64(atan) TC_ONE_LANE64(sin) TC_ONE_LANE64(cos)
