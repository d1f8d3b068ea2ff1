// exp, log, tanh and erf of floats, within 4 units in the last place. The polynomials are minimax fits.
// The scalar forms take one lane of the vector forms, so a value does not depend on where it is computed.

#define TC_ALL(x) tc_splat(tc_floats, x)
#if defined(__x86_64__) && !defined(__FMA__)
#define TC_MAD(a, b, c) ((a) * (b) + (c))
#define TC_MAD64 TC_MAD
#else
#define TC_MAD tc_vfma_float32
#define TC_MAD64 tc_vfma_float64
#endif
#define TC_HORNER(V, T, mad, x, ...) ({ \
  static const T highest_first[] = {__VA_ARGS__}; \
  V sum = tc_splat(V, highest_first[0]); \
  TC_EACH(k, highest_first) if (k) sum = mad(sum, x, tc_splat(V, highest_first[k])); \
  sum; \
})
#define TC_POLYNOMIAL(x, ...) TC_HORNER(tc_floats, float, TC_MAD, x, __VA_ARGS__)
#define TC_LN2_HIGH 0.693359375f  // so short that a product with an exponent is exact
#define TC_LN2_LOW -2.12194440e-4f

// Gives p, and sets `power` to n << 23, such that exp(x) = 2^n (1 + p).
TC_FUNCTION tc_floats tc_exp_parts(tc_floats x, tc_words* power) {
  tc_floats rounded = TC_MAD(x, TC_ALL(1.44269504f), TC_ALL(0x1.8p23f)), n = rounded - 0x1.8p23f;
  tc_floats r = TC_MAD(n, TC_ALL(-TC_LN2_LOW), TC_MAD(n, TC_ALL(-TC_LN2_HIGH), x));
  *power = (tc_words)rounded << 23;
  return TC_MAD(TC_POLYNOMIAL(r, 0.001387106f, 0.0083662635f, 0.04166743f, 0.16666546f, 0.49999997f), r * r, r);
}

TC_FUNCTION tc_floats tc_vexp_float32(tc_floats x) {
  tc_words power;
  tc_floats fraction = tc_exp_parts(x, &power) + 1, normal = (tc_floats)((tc_words)fraction + power);
  if (__builtin_expect(tc_all(tc_vfabs_float32(x) < 87), 1)) return normal;
  // Near the ends of the range the exponent is off by 64 until a last product, which rounds or overflows.
  tc_words shift = tc_blend(tc_words, x < 0, tc_splat(tc_words, 64u << 23), tc_splat(tc_words, -(64u << 23)));
  tc_ints inside = (x > -104) & (x < 89);
  tc_floats near = (tc_floats)(((tc_words)normal + shift) & (tc_words)inside) * (tc_floats)(0x3f800000u - shift);
  return tc_blend(tc_floats, inside, near, (tc_ints)(x + TC_INFINITY) & ~(x < 0));
}

// exp(x) - 1, for NaN and for x between -87 and 87.
TC_FUNCTION tc_floats tc_expm1_inside(tc_floats x) {
  tc_words power;
  tc_floats p = tc_exp_parts(x, &power), scale = (tc_floats)(power + 0x3f800000u);
  return TC_MAD(p, scale, scale - 1);
}

TC_FUNCTION tc_floats tc_vtanh_float32(tc_floats x) {
  tc_floats a = tc_smaller_float32(TC_ALL(10.0f), tc_vfabs_float32(x)), t = tc_expm1_inside(a + a);
  return tc_vcopysign_float32(t / (t + 2), x);
}

// erf(a) = 1 - exp(a * P(a)), where P fits log(erfc(a)) / a.
TC_FUNCTION tc_floats tc_verf_float32(tc_floats x) {
  tc_floats a = tc_smaller_float32(TC_ALL(4.0f), tc_vfabs_float32(x));
  tc_floats p = TC_POLYNOMIAL(a, -3.4820823e-05f, 0.00034351993f, -0.001161465f, -0.00030921266f, 0.01937993f,
                              -0.10282924f, -0.63661516f, -1.1283792f);
  return tc_vcopysign_float32(tc_expm1_inside(a * p), x);
}

// x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
TC_FUNCTION tc_floats tc_vlog_float32(tc_floats x) {
  tc_ints subnormal = x < 0x1p-126f;
  tc_words above = tc_blend(tc_words, subnormal, x * 0x1p23f, x) - 0x3f3504f3u;
  tc_floats n = tc_convert(tc_floats, ((tc_ints)above >> 23) - (subnormal & 23));
  tc_floats f = (tc_floats)((above & 0x7fffffu) + 0x3f3504f3u) - 1;
  tc_floats p = TC_POLYNOMIAL(f, 0.087403044f, -0.14310166f, 0.14916934f, -0.16570012f, 0.19962147f, -0.25001785f,
                              0.33333948f, -0.4999999f);
  tc_floats finite = TC_MAD(n, TC_ALL(TC_LN2_HIGH), TC_MAD(p, f * f, n * TC_LN2_LOW) + f);
  tc_floats other = tc_blend(tc_floats, x == 0, TC_ALL(-TC_INFINITY), tc_blend(tc_floats, x < 0, TC_ALL(TC_NAN), x));
  return tc_blend(tc_floats, (x > 0) & (x < TC_INFINITY), finite, other);
}

#define TC_ONE_LANE(name) TC_FUNCTION float tc_##name##_float32(float x) { return tc_v##name##_float32(TC_ALL(x))[0]; }
TC_ONE_LANE(exp) TC_ONE_LANE(log) TC_ONE_LANE(tanh) TC_ONE_LANE(erf)
