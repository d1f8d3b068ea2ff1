// exp, log and tanh of doubles, by the methods of math.h. The polynomials are Taylor series.

#define TC_ALL64(x) tc_splat(tc_doubles, x)
#define TC_POLYNOMIAL64(x, ...) TC_HORNER(tc_doubles, double, TC_MAD64, x, __VA_ARGS__)
#define TC_LN2_HIGH64 0x1.62e42feep-1
#define TC_LN2_LOW64 0x1.a39ef35793c76p-33
typedef unsigned long long tc_long_words __attribute__((vector_size(4 * TC_LANES)));

TC_FUNCTION tc_doubles tc_exp_parts64(tc_doubles x, tc_long_words* power) {
  tc_doubles rounded = TC_MAD64(x, TC_ALL64(1.4426950408889634), TC_ALL64(0x1.8p52)), n = rounded - 0x1.8p52;
  tc_doubles r = TC_MAD64(n, TC_ALL64(-TC_LN2_LOW64), TC_MAD64(n, TC_ALL64(-TC_LN2_HIGH64), x));
  tc_doubles p = TC_POLYNOMIAL64(r, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880,
                                 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2);
  *power = (tc_long_words)rounded << 52;
  return TC_MAD64(p, r * r, r);
}

TC_FUNCTION tc_doubles tc_vexp_float64(tc_doubles x) {
  tc_long_words power;
  tc_doubles fraction = tc_exp_parts64(x, &power) + 1, normal = (tc_doubles)((tc_long_words)fraction + power);
  if (__builtin_expect(tc_all((tc_ints)(tc_vfabs_float64(x) < 708)), 1)) return normal;
  tc_long_words up = tc_splat(tc_long_words, 512ull << 52), shift = tc_blend(tc_long_words, x < 0, up, -up);
  tc_long_words inside = (tc_long_words)((x > -746) & (x < 710));
  tc_doubles near = (tc_doubles)(((tc_long_words)normal + shift) & inside) * (tc_doubles)((1023ull << 52) - shift);
  return tc_blend(tc_doubles, inside, near, (tc_longs)(x + TC_INFINITY) & ~(tc_longs)(x < 0));
}

TC_FUNCTION tc_doubles tc_vtanh_float64(tc_doubles x) {
  tc_long_words power;
  tc_doubles p = tc_exp_parts64(2 * tc_smaller_float64(TC_ALL64(20.0), tc_vfabs_float64(x)), &power);
  tc_doubles scale = (tc_doubles)(power + (1023ull << 52)), t = TC_MAD64(p, scale, scale - 1);
  return tc_vcopysign_float64(t / (t + 2), x);
}

// log(1 + f) is 2 atanh(s), where s = f / (2 + f) and so 2 s = f - s f.
TC_FUNCTION tc_doubles tc_vlog_float64(tc_doubles x) {
  const unsigned long long root = 0x3fe6a09e667f3bcdull;  // of 1/2
  tc_longs subnormal = (tc_longs)(x < 0x1p-1022);
  tc_long_words above = tc_blend(tc_long_words, subnormal, x * 0x1p52, x) - root + (1024ull << 52);
  tc_doubles n = (tc_doubles)((above >> 52) - ((tc_long_words)subnormal & 52) + 0x4338000000000000ull) - (0x1.8p52 + 1024);
  tc_doubles f = (tc_doubles)((above & 0xfffffffffffffull) + root) - 1, s = f / (2 + f), z = s * s;
  tc_doubles p = TC_POLYNOMIAL64(z, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3);
  tc_doubles finite = TC_MAD64(n, TC_ALL64(TC_LN2_HIGH64), TC_MAD64(s, p * z - f, n * TC_LN2_LOW64) + f);
  tc_doubles other = tc_blend(tc_doubles, x == 0, TC_ALL64(-TC_INFINITY), tc_blend(tc_doubles, x < 0, TC_ALL64(TC_NAN), x));
  return tc_blend(tc_doubles, (x > 0) & (x < TC_INFINITY), finite, other);
}

#define TC_ONE_LANE64(name) TC_FUNCTION double tc_##name##_float64(double x) { return tc_v##name##_float64(TC_ALL64(x))[0]; }
TC_ONE_LANE64(exp) TC_ONE_LANE64(log) TC_ONE_LANE64(tanh)
