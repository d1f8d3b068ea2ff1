// More functions of floats, built on math.h and as accurate.

TC_FUNCTION tc_floats tc_vexpm1_float32(tc_floats x) {
  tc_floats y = tc_vcopysign_float32(tc_expm1_inside(tc_larger_float32(TC_ALL(-80.0f), x)), x);
  return __builtin_expect(tc_any(x > 80), 0) ? tc_blend(tc_floats, x > 80, tc_vexp_float32(x), y) : y;
}

// The quotient takes back the rounding of 1 + x.
TC_FUNCTION tc_floats tc_vlog1p_float32(tc_floats x) {
  tc_floats u = 1 + x, lost = (tc_floats)((tc_ints)((x - (u - 1)) / u) & (u > 0) & (u < 0x1p24f));
  return tc_blend(tc_floats, u == 1, x, tc_vlog_float32(u) + lost);
}

// sin(x + quarters * pi / 2). Three floats' worth of pi reduce an argument up to 10^5; the C library takes the rest.
TC_FUNCTION tc_floats tc_wave(tc_floats x, int quarters, float (*library)(float)) {
  tc_floats rounded = TC_MAD(x, TC_ALL(0.63661977f), TC_ALL(0x1.8p23f)), n = rounded - 0x1.8p23f;
  tc_floats r = tc_vfma_float32(n, TC_ALL(-0x1.921fb6p+0f), x);
  r = tc_vfma_float32(n, TC_ALL(0x1.ee59dap-50f), tc_vfma_float32(n, TC_ALL(0x1.777a5cp-25f), r));
  tc_floats z = r * r, sine = TC_MAD(TC_POLYNOMIAL(z, -0.00019505536f, 0.008332095f, -0.16666654f), z * r, r);
  tc_floats cosine = TC_POLYNOMIAL(z, 2.441208e-05f, -0.001388713f, 0.04166664f, -0.5f, 1.0f);
  tc_words quadrant = (tc_words)rounded + quarters;
  tc_floats y = (tc_floats)(tc_blend(tc_words, (quadrant & 1) != 0, cosine, sine) ^ (quadrant & 2) << 30);
  tc_ints large = tc_vfabs_float32(x) > 1e5f;
  if (__builtin_expect(tc_any(large), 0)) {
    for (int lane = 0; lane < TC_LANES; lane++) y[lane] = large[lane] ? library(x[lane]) : y[lane];
  }
  return y;
}

TC_FUNCTION tc_floats tc_vsin_float32(tc_floats x) { return tc_blend(tc_floats, x == 0, x, tc_wave(x, 0, sinf)); }
TC_FUNCTION tc_floats tc_vcos_float32(tc_floats x) { return tc_wave(x, 1, cosf); }

TC_ONE_LANE(expm1) TC_ONE_LANE(log1p) TC_ONE_LANE(sin) TC_ONE_LANE(cos)
