// The 8-bit floats, which are only ever stored, as their bits. Valid as C, C++ and CUDA.
// A cast to one rounds to nearest, and takes anything too large, infinity included, to the greatest finite value.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define TC_FLOAT8(name, ptx, ...) \
  TC_FUNCTION float tc_##name##_to_float(unsigned char b) { \
    unsigned pair; \
    asm("cvt.rn.f16x2." ptx " %0, %1;" : "=r"(pair) : "h"((unsigned short)b)); \
    return tc_half_to_float((tc_half)pair); \
  } \
  TC_FUNCTION unsigned char tc_float_to_##name(float x) { \
    unsigned short pair; \
    asm("cvt.rn.satfinite." ptx ".f32 %0, %1, %1;" : "=h"(pair) : "f"(x)); \
    return (unsigned char)pair; \
  }
#else
// No step has a subnormal `float`, which would be slow on a CPU and flushed by fast_math.
#define TC_FLOAT8(name, ptx, fraction, bias, greatest) \
  TC_FUNCTION float tc_##name##_to_float(unsigned char b) { \
    unsigned magnitude = b & 0x7fu, moved = magnitude << (23 - fraction); \
    unsigned normal = magnitude > greatest ? moved | 0x7f800000u : moved + ((127u - bias) << 23); \
    unsigned subnormal = tc_bits_of_float((float)magnitude * (1.0f / (1 << (bias + fraction - 1)))); \
    return tc_float_from_bits((b & 0x80u) << 24 | (magnitude >> fraction ? normal : subnormal)); \
  } \
  TC_FUNCTION unsigned char tc_float_to_##name(float x) { \
    const unsigned bits = tc_bits_of_float(x), magnitude = bits & 0x7fffffffu, coarse = (151u - bias - fraction) << 23; \
    unsigned rounded = magnitude + (1u << (22 - fraction)) - 1 + (magnitude >> (23 - fraction) & 1); \
    unsigned normal = tc_min_uint32((rounded - ((127u - bias) << 23)) >> (23 - fraction), greatest); \
    unsigned subnormal = tc_bits_of_float(tc_float_from_bits(magnitude) + tc_float_from_bits(coarse)) - coarse; \
    return (bits >> 24 & 0x80u) | (magnitude > 0x7f800000u ? 0x7fu : magnitude < (128u - bias) << 23 ? subnormal : normal); \
  }
#endif
TC_FLOAT8(float8_e4m3fn, "e4m3x2", 3, 7, 0x7e)
TC_FLOAT8(float8_e5m2, "e5m2x2", 2, 15, 0x7b)
