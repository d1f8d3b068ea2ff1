/* CUDA's math functions on the host, in C that is also C++. Including <math.h> would cost more than most kernels. */
#ifndef TC_HOST_MATH_H
#define TC_HOST_MATH_H

#ifdef __cplusplus
extern "C" {
#endif

#define TC_LIBM_1(name) double name(double); float name##f(float);
#define TC_LIBM_2(name) double name(double, double); float name##f(float, float);
TC_LIBM_1(acos) TC_LIBM_1(acosh) TC_LIBM_1(asin) TC_LIBM_1(asinh) TC_LIBM_1(atan) TC_LIBM_1(atanh)
TC_LIBM_1(cbrt) TC_LIBM_1(ceil) TC_LIBM_1(cos) TC_LIBM_1(cosh) TC_LIBM_1(erf) TC_LIBM_1(erfc)
TC_LIBM_1(exp) TC_LIBM_1(exp2) TC_LIBM_1(expm1) TC_LIBM_1(fabs) TC_LIBM_1(floor) TC_LIBM_1(log)
TC_LIBM_1(log10) TC_LIBM_1(log1p) TC_LIBM_1(log2) TC_LIBM_1(logb) TC_LIBM_1(rint) TC_LIBM_1(round)
TC_LIBM_1(sin) TC_LIBM_1(sinh) TC_LIBM_1(sqrt) TC_LIBM_1(tan) TC_LIBM_1(tanh) TC_LIBM_1(tgamma) TC_LIBM_1(trunc)
TC_LIBM_2(atan2) TC_LIBM_2(copysign) TC_LIBM_2(fdim) TC_LIBM_2(fmax) TC_LIBM_2(fmin) TC_LIBM_2(fmod)
TC_LIBM_2(hypot) TC_LIBM_2(nextafter) TC_LIBM_2(pow) TC_LIBM_2(remainder)
double fma(double, double, double);
float fmaf(float, float, float);
double j0(double), j1(double), y0(double), y1(double), lgamma_r(double, int*);

#ifdef __cplusplus
}
#endif

/* Only some C libraries have the rest, and compilers take those names for built-ins, so ours go by macro. */
#define cospi(x) tc_host_cospi(x)
#define cyl_bessel_i0(x) tc_host_bessel_i(0, x)
#define cyl_bessel_i1(x) tc_host_bessel_i(1, x)
#define erfcinv(x) tc_host_erfcinv(x)
#define erfcx(x) tc_host_erfcx(x)
#define erfinv(x) tc_host_erfinv(x)
#define exp10(x) pow(10.0, x)
#define fdivide(x, y) ((double)(x) / (double)(y))
#define lgamma(x) tc_host_lgamma(x)
#define norm3d(x, y, z) hypot(hypot(x, y), z)
#define norm4d(x, y, z, w) hypot(hypot(x, y), hypot(z, w))
#define normcdf(x) tc_host_normcdf(x)
#define normcdfinv(x) tc_host_normcdfinv(x)
#define rcbrt(x) (1.0 / cbrt(x))
#define rhypot(x, y) tc_host_rnorm(x, y, 0.0, 0.0)
#define rnorm3d(x, y, z) tc_host_rnorm(x, y, z, 0.0)
#define rnorm4d(x, y, z, w) tc_host_rnorm(x, y, z, w)
#define rsqrt(x) (1.0 / sqrt(x))
#define sinpi(x) tc_host_sinpi(x)

#define cospif(x) ((float)cospi(x))
#define cyl_bessel_i0f(x) ((float)cyl_bessel_i0(x))
#define cyl_bessel_i1f(x) ((float)cyl_bessel_i1(x))
#define erfcinvf(x) ((float)erfcinv(x))
#define erfcxf(x) ((float)erfcx(x))
#define erfinvf(x) ((float)erfinv(x))
#define exp10f(x) powf(10.0f, x)
#define fdividef(x, y) ((float)(x) / (float)(y))
#define j0f(x) ((float)j0(x))
#define j1f(x) ((float)j1(x))
#define lgammaf(x) ((float)lgamma(x))
#define norm3df(x, y, z) ((float)norm3d(x, y, z))
#define norm4df(x, y, z, w) ((float)norm4d(x, y, z, w))
#define normcdff(x) ((float)normcdf(x))
#define normcdfinvf(x) ((float)normcdfinv(x))
#define rcbrtf(x) ((float)rcbrt(x))
#define rhypotf(x, y) ((float)rhypot(x, y))
#define rnorm3df(x, y, z) ((float)rnorm3d(x, y, z))
#define rnorm4df(x, y, z, w) ((float)rnorm4d(x, y, z, w))
#define rsqrtf(x) (1.0f / sqrtf(x))
#define sinpif(x) ((float)sinpi(x))
#define y0f(x) ((float)y0(x))
#define y1f(x) ((float)y1(x))

#define TC_PI 3.14159265358979323846
#define TC_ROOT_PI 1.77245385090551602730
#define TC_ROOT_TWO 1.41421356237309504880

/* lgamma itself writes the global `signgam`. */
static inline double tc_host_lgamma(double x) {
  int sign;
  return lgamma_r(x, &sign);
}

/* The argument is reduced exactly, so whole and half numbers give exact results. */
static inline double tc_host_sinpi(double x) {
  double r = remainder(x, 2.0), a = fabs(r);
  if (a == 0 || a == 1) return copysign(0.0, x);
  return copysign(sin(TC_PI * (a > 0.5 ? 1 - a : a)), r);
}

static inline double tc_host_cospi(double x) {
  double a = fabs(remainder(x, 2.0));
  return a < 0.25 ? cos(TC_PI * a) : sin(TC_PI * (0.5 - a));
}

/* Scaled, so that the result is right where the norm itself would overflow. */
static inline double tc_host_rnorm(double x, double y, double z, double w) {
  double norm = norm4d(x, y, z, w);
  return norm < 1e300 ? 1 / norm : 0.25 / norm4d(x / 4, y / 4, z / 4, w / 4);
}

/* In the tail, erfc would magnify the rounding of x / sqrt(2); the second term takes it back. */
static inline double tc_host_normcdf(double x) {
  double t = -x * 0.70710678118654757, rest = fma(-x, 0.70710678118654757, -t) + x * 4.8336466567264567e-17;
  return x < -1 && x > -40 ? 0.5 * erfc(t) * (1 - 2 * t * rest) : 0.5 * erfc(t);
}

static inline double tc_host_erfcx(double x) {
  if (x < -27) return __builtin_inf();
  if (x < 25) {
    double square = x * x;
    return exp(square) * (erfc(x) * (1 + fma(x, x, -square)));
  }
  double term = 1, sum = 1; /* the asymptotic series */
  for (int k = 1; k < 9; k++) sum += term *= (0.5 - k) / (x * x);
  return sum / TC_ROOT_PI / x;
}

/* Newton's method on erf, for |y| <= 1/2. */
static inline double tc_host_erfinv_near_zero(double y) {
  double x = 0.5 * TC_ROOT_PI * y * (1 + TC_PI / 12 * y * y);
  for (int step = 0; step < 3; step++) x -= (erf(x) - y) * exp(x * x) * (0.5 * TC_ROOT_PI);
  return copysign(x, y);
}

/* Newton's method on the logarithm of erfc, which does not underflow, for y <= 1/2. */
static inline double tc_host_erfcinv_tail(double y) {
  if (!(y > 0)) return y == 0 ? __builtin_inf() : __builtin_nan("");
  double target = -log(y), x = sqrt(target - 0.5 * log(1 + TC_PI * target * 0.7));
  for (int step = 0; step < 5; step++) {
    double scaled = tc_host_erfcx(x);
    x += (log(scaled) - fma(x, x, -target)) * scaled * (0.5 * TC_ROOT_PI);
  }
  return x;
}

static inline double tc_host_erfinv(double y) {
  return fabs(y) <= 0.5 ? tc_host_erfinv_near_zero(y) : copysign(tc_host_erfcinv_tail(1 - fabs(y)), y);
}

static inline double tc_host_erfcinv(double y) { return y < 0.5 ? tc_host_erfcinv_tail(y) : tc_host_erfinv(1 - y); }

static inline double tc_host_normcdfinv(double p) { return 0 - TC_ROOT_TWO * tc_host_erfcinv(2 * p); }

/* The modified Bessel function of order 0 or 1: its power series, or far from 0 its asymptotic series. */
static inline double tc_host_bessel_i(int order, double x) {
  double a = fabs(x), term = 1, sum = 1;
  if (a < 25) {
    for (int k = 1; term > 1e-17 * sum; k++) sum += term *= a * a / (4 * k * (k + order));
    return order ? sum * (x / 2) : sum;
  }
  for (int k = 1; k < 22; k++) sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * a);
  double half = exp(a / 2), value = a > 720 ? __builtin_inf() : half * (sum / sqrt(2 * TC_PI * a)) * half;
  return order ? copysign(value, x) : value;
}

#endif
