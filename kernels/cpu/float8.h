// The vector forms of float8.h, over bits in lanes of 32.
#define TC_VECTOR_FLOAT8(name, fraction, bias, greatest) \
  TC_FUNCTION tc_floats tc_v##name##_to_float(tc_words b) { \
    tc_ints magnitude = (tc_ints)b & 0x7f, moved = magnitude << (23 - fraction); \
    tc_ints normal = (moved + ((127 - bias) << 23)) | (magnitude > greatest & 0x7f800000); \
    tc_floats subnormal = tc_convert(tc_floats, magnitude) * (1.0f / (1 << (bias + fraction - 1))); \
    return (tc_floats)((b & 0x80u) << 24 | tc_blend(tc_words, magnitude < 1 << fraction, subnormal, normal)); \
  } \
  TC_FUNCTION tc_words tc_vfloat_to_##name(tc_floats x) { \
    const tc_ints coarse = tc_splat(tc_ints, (151 - bias - fraction) << 23); \
    const tc_floats top = (tc_floats)tc_splat(tc_ints, (greatest << (23 - fraction)) + ((127 - bias) << 23)); \
    tc_ints magnitude = (tc_ints)tc_smaller_float32(tc_vfabs_float32(x), top); \
    tc_ints rounded = magnitude + ((1 << (22 - fraction)) - 1 - ((127 - bias) << 23)) + (magnitude >> (23 - fraction) & 1); \
    tc_ints subnormal = (tc_ints)((tc_floats)magnitude + (tc_floats)coarse) - coarse; \
    tc_ints finite = tc_blend_bits(magnitude < (128 - bias) << 23, subnormal, rounded >> (23 - fraction)); \
    return ((tc_words)x >> 24 & 0x80u) | (tc_words)(finite | (x != x & 0x7f)); \
  }
TC_VECTOR_FLOAT8(float8_e4m3fn, 3, 7, 0x7e)
TC_VECTOR_FLOAT8(float8_e5m2, 2, 15, 0x7b)
