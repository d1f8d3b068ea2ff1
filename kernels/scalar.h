// The scalar operations that TC defines and C leaves undefined, or defines otherwise. Valid as C, C++ and CUDA.
#ifdef __CUDACC__
#define TC_FUNCTION static __device__ __forceinline__
#else
#define TC_FUNCTION static inline __attribute__((always_inline, unused))
#endif

typedef unsigned short tc_half;  // the 16-bit floats are only ever stored, so they are kept as their bits
typedef unsigned short tc_bfloat16;

#ifdef __CUDACC__
TC_FUNCTION float tc_float_from_bits(unsigned bits) { return __uint_as_float(bits); }
TC_FUNCTION unsigned tc_bits_of_float(float x) { return __float_as_uint(x); }
TC_FUNCTION int tc_popcount(unsigned long long x) { return __popcll(x); }
TC_FUNCTION float tc_half_to_float(tc_half h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
TC_FUNCTION tc_half tc_float_to_half(float x) { tc_half h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
#else
TC_FUNCTION float tc_float_from_bits(unsigned bits) { union { unsigned bits; float x; } u = {bits}; return u.x; }
TC_FUNCTION unsigned tc_bits_of_float(float x) { union { float x; unsigned bits; } u = {x}; return u.bits; }
TC_FUNCTION int tc_popcount(unsigned long long x) { return __builtin_popcountll(x); }
TC_FUNCTION float tc_half_to_float(tc_half h) {
  unsigned magnitude = (h & 0x7fffu) << 13;  // scaling moves the exponent's bias, and normalises a subnormal
  unsigned finite = tc_bits_of_float(tc_float_from_bits(magnitude) * 5.192296858534828e33f);
  return tc_float_from_bits((h & 0x8000u) << 16 | (magnitude >= 0x0f800000u ? magnitude | 0x7f800000u : finite));
}
TC_FUNCTION tc_half tc_float_to_half(float x) {
  unsigned bits = tc_bits_of_float(x), magnitude = bits & 0x7fffffffu;
  unsigned normal = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  unsigned subnormal = tc_bits_of_float(tc_float_from_bits(magnitude) + 0.5f) - 0x3f000000u;  // the addition rounds
  unsigned large = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  return (bits >> 16 & 0x8000u) | (magnitude >= 0x47800000u ? large : magnitude < 0x38800000u ? subnormal : normal);
}
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
TC_FUNCTION tc_bfloat16 tc_float_to_bfloat16(float x) { tc_bfloat16 h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
TC_FUNCTION float tc_min_float32(float a, float b) { float x; asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x; }
TC_FUNCTION float tc_max_float32(float a, float b) { float x; asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x; }
#else
TC_FUNCTION tc_bfloat16 tc_float_to_bfloat16(float x) {
  unsigned bits = tc_bits_of_float(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
TC_FUNCTION float tc_min_float32(float a, float b) { return a < b || a != a ? a : b; }
TC_FUNCTION float tc_max_float32(float a, float b) { return a > b || a != a ? a : b; }
#endif
TC_FUNCTION double tc_min_float64(double a, double b) { return a < b || a != a ? a : b; }
TC_FUNCTION double tc_max_float64(double a, double b) { return a > b || a != a ? a : b; }
TC_FUNCTION float tc_bfloat16_to_float(tc_bfloat16 h) { return tc_float_from_bits((unsigned)h << 16); }

// Rounds to odd, so that rounding the result again to 16 bits is the same as rounding once.
TC_FUNCTION float tc_double_to_odd_float(double x) {
  float near = (float)x;
  unsigned bits = tc_bits_of_float(near), step = (x < 0 ? x < near : x > near) ? 1u : ~0u;
  return near == x || x != x || (bits & 1) ? near : tc_float_from_bits(bits + step);
}

// A cast to an integer truncates and saturates, and NaN gives 0.
#define TC_SATURATE(from, F, to, T, least, most) \
  TC_FUNCTION T tc_##from##_to_##to(F x) { return x != x ? 0 : x <= (F)(least) ? (least) : x >= (F)(most) ? (most) : (T)x; }
#define TC_FLOAT_OPS(name, T, f) \
  TC_SATURATE(name, T, int8, signed char, -128, 127) \
  TC_SATURATE(name, T, int16, short, -32768, 32767) \
  TC_SATURATE(name, T, int32, int, -2147483647 - 1, 2147483647) \
  TC_SATURATE(name, T, int64, long long, -9223372036854775807ll - 1, 9223372036854775807ll) \
  TC_SATURATE(name, T, uint8, unsigned char, 0, 255) \
  TC_SATURATE(name, T, uint16, unsigned short, 0, 65535) \
  TC_SATURATE(name, T, uint32, unsigned, 0, 4294967295u) \
  TC_SATURATE(name, T, uint64, unsigned long long, 0, 18446744073709551615ull) \
  TC_FUNCTION T tc_mod_##name(T a, T b) { \
    T r = fmod##f(a, b); \
    return r == 0 ? copysign##f((T)0, b) : (r < 0) != (b < 0) ? r + b : r; \
  }
TC_FLOAT_OPS(float32, float, f)
TC_FLOAT_OPS(float64, double, )

// Division rounds down and gives 0 for a zero divisor; shifts by too much, or by less than 0, shift everything out.
#define TC_INTEGER_OPS(name, T, U, is_signed) \
  TC_FUNCTION T tc_min_##name(T a, T b) { return a < b ? a : b; } \
  TC_FUNCTION T tc_max_##name(T a, T b) { return a > b ? a : b; } \
  TC_FUNCTION bool tc_negative_##name(T a) { return is_signed && (U)a >> (8 * sizeof(T) - 1); } \
  TC_FUNCTION T tc_abs_##name(T a) { return tc_negative_##name(a) ? (T)(0 - (U)a) : a; } \
  TC_FUNCTION T tc_div_##name(T a, T b) { \
    if (b == 0 || (is_signed && b == (T)-1)) return b ? (T)(0 - (U)a) : 0; \
    return a / b - (a % b != 0 && tc_negative_##name(a ^ b)); \
  } \
  TC_FUNCTION T tc_mod_##name(T a, T b) { return b ? (T)((U)a - (U)tc_div_##name(a, b) * (U)b) : 0; } \
  TC_FUNCTION T tc_shl_##name(T a, unsigned long long n) { return n < 8 * sizeof(T) ? (T)((U)a << n) : 0; } \
  TC_FUNCTION T tc_shr_##name(T a, unsigned long long n) { return n < 8 * sizeof(T) ? a >> n : (T)0 - tc_negative_##name(a); }
TC_INTEGER_OPS(int32, int, unsigned, 1)
TC_INTEGER_OPS(uint32, unsigned, unsigned, 0)
TC_INTEGER_OPS(int64, long long, unsigned long long, 1)
TC_INTEGER_OPS(uint64, unsigned long long, unsigned long long, 0)

// The word that reports a failed bounds check: its number from 1, over the subscript.
TC_FUNCTION unsigned long long tc_status_word(int check, long long value) {
  long long clamped = tc_max_int64(tc_min_int64(value, 2147483647), -2147483647 - 1);
  return (unsigned long long)(check + 1) << 32 | (unsigned)clamped;
}
