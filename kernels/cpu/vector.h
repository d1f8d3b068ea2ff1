// Vectors, in the types that gcc and clang both have. Each operation gives in every lane what scalar.h gives.
//
// A mask is a vector of integers that are 0 or -1. The header for the registers' width comes first, and defines:
//   TC_LANES                        floats in a register
//   TC_EVENS, TC_SPREAD_*           the shuffles of `tc_load_alternate`
//   TC_EACH_QUAD(pick)              `pick` for each group of four lanes, given where it starts in two operands
// It may also name the registers' constraint, and instructions, for the macros that are tested with #ifdef below.

#define TC_VECTOR(name, T, n) \
  typedef T tc_##name##x##n __attribute__((vector_size(n * sizeof(T)))); \
  typedef T tc_##name##x##n##_at __attribute__((vector_size(n * sizeof(T)), aligned(1), may_alias));
#define TC_VECTORS(name, T) TC_VECTOR(name, T, 2) TC_VECTOR(name, T, 4) TC_VECTOR(name, T, 8) TC_VECTOR(name, T, 16)
TC_VECTORS(int8, signed char) TC_VECTORS(int16, short) TC_VECTORS(int32, int) TC_VECTORS(int64, long long)
TC_VECTORS(uint8, unsigned char) TC_VECTORS(uint16, unsigned short) TC_VECTORS(uint32, unsigned)
TC_VECTORS(uint64, unsigned long long) TC_VECTORS(float32, float) TC_VECTORS(float64, double)

// The types that fill one register.
typedef float tc_floats __attribute__((vector_size(4 * TC_LANES)));
typedef double tc_doubles __attribute__((vector_size(4 * TC_LANES)));
typedef int tc_ints __attribute__((vector_size(4 * TC_LANES)));
typedef unsigned tc_words __attribute__((vector_size(4 * TC_LANES)));
typedef long long tc_longs __attribute__((vector_size(4 * TC_LANES)));
typedef int tc_ints_at __attribute__((vector_size(4 * TC_LANES), aligned(1), may_alias));
typedef int tc_int_at __attribute__((may_alias));

#define TC_LANES_OF(x) ((int)(sizeof(x) / sizeof((x)[0])))
#define TC_EACH(lane, x) _Pragma("GCC unroll 16") for (int lane = 0; lane < TC_LANES_OF(x); lane++)
#define tc_splat(V, x) ((x) - (V){0})  // subtracting keeps the sign of a zero
#define tc_convert(V, x) __builtin_convertvector(x, V)
#define tc_mix(m, a, b) (((m) & (a)) | (~(m) & (b)))  // for vectors that do not fill exactly one register
#if defined(__clang__)
#define tc_shuffle(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define tc_shuffle(a, b, ...) ({ \
  typedef __typeof__(((a) == (a))[0]) tc_sources __attribute__((vector_size(sizeof(a)))); \
  __builtin_shuffle(a, b, (tc_sources){__VA_ARGS__}); \
})
#endif

#ifdef TC_SIGNS
TC_FUNCTION bool tc_any(tc_ints m) { return TC_SIGNS(m) != 0; }
TC_FUNCTION bool tc_all(tc_ints m) { return TC_SIGNS(m) == (1 << TC_LANES) - 1; }
#else
TC_FUNCTION bool tc_any(tc_ints m) {
  tc_longs pairs = (tc_longs)m;
  long long any = 0;
  TC_EACH(lane, pairs) any |= pairs[lane];
  return any != 0;
}
TC_FUNCTION bool tc_all(tc_ints m) { return !tc_any(~m); }
#endif

// A value that fills a register, and that the compiler must keep in one and may assume nothing about.
#ifdef TC_REGISTER
#define tc_in_register(x) ({ __auto_type tc_held = (x); __asm__("" : "+" TC_REGISTER(tc_held)); tc_held; })
#else
#define tc_in_register(x) (x)
#endif

TC_FUNCTION tc_ints tc_blend_bits(tc_ints m, tc_ints a, tc_ints b) {
#if defined(TC_BLEND)
  return TC_BLEND(m, a, b);
#elif defined(__clang__)
  return tc_mix(m, a, b);
#else
  return tc_in_register(tc_mix(m, a, b));  // gcc takes exponential time over a chain of blends that it can see through
#endif
}
#define tc_blend(V, m, a, b) ((V)tc_blend_bits((tc_ints)(m), (tc_ints)(a), (tc_ints)(b)))

// Elements of 4 or 8 bytes. Memory is not touched in the lanes that are off, and a load gives 0 there.
TC_FUNCTION tc_ints tc_load_masked(const void* at, tc_ints m) {
#ifdef TC_LOAD_MASKED
  return TC_LOAD_MASKED(at, m);
#else
  if (tc_all(m)) return *(const tc_ints_at*)at;
  tc_ints x = {0};
  TC_EACH(lane, x) if (m[lane]) x[lane] = ((const tc_int_at*)at)[lane];
  return x;
#endif
}

TC_FUNCTION void tc_store_masked(void* at, tc_ints m, tc_ints x) {
#ifdef TC_STORE_MASKED
  TC_STORE_MASKED(at, m, x);
#else
  TC_EACH(lane, x) if (m[lane]) ((tc_int_at*)at)[lane] = x[lane];
#endif
}

// Every other element of 4 bytes. The second load starts one early, so that it ends at the last that is wanted.
TC_FUNCTION tc_ints tc_load_alternate(const void* at) {
  return tc_shuffle(*(const tc_ints_at*)at, *(const tc_ints_at*)((const int*)at + TC_LANES - 1), TC_EVENS);
}

TC_FUNCTION tc_ints tc_load_alternate_masked(const void* at, tc_ints m) {
  tc_ints low = tc_load_masked(at, tc_shuffle(m, (tc_ints){0}, TC_SPREAD_LOW));
  tc_ints high = tc_load_masked((const int*)at + TC_LANES - 1, tc_shuffle(m, (tc_ints){0}, TC_SPREAD_HIGH));
  return tc_shuffle(low, high, TC_EVENS);
}

// `tc_larger(a, b)` is `a > b ? a : b`, which is one instruction on x86.
#if defined(TC_REGISTER) && defined(__AVX__)
#define TC_PICK(instruction, V, test, a, b) \
  ({ V x; __asm__(instruction " %2, %1, %0" : "=" TC_REGISTER(x) : TC_REGISTER(a), TC_REGISTER(b)); x; })
#define TC_ROOT(instruction, f, a) __asm__(instruction " %0, %0" : "+" TC_REGISTER(a))
#else
#define TC_PICK(instruction, V, test, a, b) tc_blend(V, a test b, a, b)
#define TC_ROOT(instruction, f, a) TC_EACH(lane, a) a[lane] = __builtin_sqrt##f(a[lane])
#endif

#if defined(__clang__) && __clang_major__ >= 18 && defined(__FMA__)  // later ones drop x86's own built-ins
#undef TC_FMA_FLOAT32
#undef TC_FMA_FLOAT64
#define TC_FMA_FLOAT32 __builtin_elementwise_fma
#define TC_FMA_FLOAT64 __builtin_elementwise_fma
#elif defined(__aarch64__) && TC_LANES == 4 && !defined(__clang__)
#define TC_FMA_FLOAT32 __builtin_aarch64_fmav4sf
#define TC_FMA_FLOAT64 __builtin_aarch64_fmav2df
#elif defined(__aarch64__) && defined(__clang__)
#define TC_FMA_FLOAT32(a, b, c) ({ _Pragma("clang fp contract(on)") a * b + c; })
#define TC_FMA_FLOAT64 TC_FMA_FLOAT32
#elif !defined(TC_FMA_FLOAT32)
#define TC_FMA_FLOAT32(a, b, c) ({ TC_EACH(lane, a) a[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]); a; })
#define TC_FMA_FLOAT64(a, b, c) ({ TC_EACH(lane, a) a[lane] = __builtin_fma(a[lane], b[lane], c[lane]); a; })
#endif

// Every float from `whole` up is an integer, so adding it rounds.
#define TC_FLOAT_VECTOR_OPS(name, V, M, f, x86, fused, whole, below_half) \
  TC_FUNCTION V tc_larger_##name(V a, V b) { return TC_PICK("vmax" x86, V, >, a, b); } \
  TC_FUNCTION V tc_smaller_##name(V a, V b) { return TC_PICK("vmin" x86, V, <, a, b); } \
  TC_FUNCTION V tc_vmax_##name(V a, V b) { return tc_blend(V, a != a, a, tc_larger_##name(a, b)); } \
  TC_FUNCTION V tc_vmin_##name(V a, V b) { return tc_blend(V, a != a, a, tc_smaller_##name(a, b)); } \
  TC_FUNCTION V tc_vfmax_##name(V a, V b) { return tc_blend(V, b != b, a, tc_larger_##name(a, b)); } \
  TC_FUNCTION V tc_vfmin_##name(V a, V b) { return tc_blend(V, b != b, a, tc_smaller_##name(a, b)); } \
  TC_FUNCTION V tc_vfabs_##name(V a) { return (V)((M)a & ~(M)tc_splat(V, -0.0f)); } \
  TC_FUNCTION V tc_vcopysign_##name(V a, V b) { return (V)((M)tc_vfabs_##name(a) | ((M)b & (M)tc_splat(V, -0.0f))); } \
  TC_FUNCTION V tc_vsqrt_##name(V a) { TC_ROOT("vsqrt" x86, f, a); return a; } \
  TC_FUNCTION V tc_vtrunc_##name(V x) { \
    V a = tc_vfabs_##name(x), near = a + whole - whole; \
    return tc_vcopysign_##name(tc_blend(V, a < whole, tc_blend(V, near > a, near - 1, near), a), x); \
  } \
  TC_FUNCTION V tc_vfloor_##name(V x) { V t = tc_vtrunc_##name(x); return tc_blend(V, t > x, t - 1, t); } \
  TC_FUNCTION V tc_vceil_##name(V x) { return -tc_vfloor_##name(-x); } \
  TC_FUNCTION V tc_vround_##name(V x) { return tc_vcopysign_##name(tc_vtrunc_##name(tc_vfabs_##name(x) + below_half), x); } \
  TC_FUNCTION V tc_vnextafter_##name(V a, V b) { \
    V moved = (V)((M)a + (((M)(a < b) ^ (M)(a > 0)) | 1)), least = tc_vcopysign_##name((V)tc_splat(M, 1), b); \
    return tc_blend(V, (a < b) | (a > b), tc_blend(V, a == 0, least, moved), tc_blend(V, a != a, a, b)); \
  } \
  TC_FUNCTION V tc_vfma_##name(V a, V b, V c) { return fused(a, b, c); }
TC_FLOAT_VECTOR_OPS(float32, tc_floats, tc_ints, f, "ps", TC_FMA_FLOAT32, 0x1p23f, 0x1.fffffep-2f)
TC_FLOAT_VECTOR_OPS(float64, tc_doubles, tc_longs, , "pd", TC_FMA_FLOAT64, 0x1p52, 0x1.fffffffffffffp-2)

TC_FUNCTION tc_doubles tc_vrsqrt_float64(tc_doubles x) { return 1 / tc_vsqrt_float64(x); }

// Refines the processor's estimate, alike at every width. Where that is 0 or infinite it is exact, and its error NaN.
TC_FUNCTION tc_floats tc_vrsqrt_float32(tc_floats x) {
#if defined(__AVX512VL__)
  tc_floats y, one = tc_splat(tc_floats, 1.0f);
  __asm__("vrsqrt14ps %1, %0" : "=v"(y) : "v"(x));
  return tc_vfma_float32(y * 0.5f, tc_smaller_float32(tc_vfma_float32(-(x * y), y, one), one), y);
#elif defined(__FMA__) && defined(__x86_64__) && TC_LANES <= 8  // this one has 12 bits, and takes a subnormal for 0
  tc_floats one = tc_splat(tc_floats, 1.0f), scale = tc_blend(tc_floats, x < 0x1p-126f, one * 0x1p12f, one), y;
  __asm__("vrsqrtps %1, %0" : "=x"(y) : "x"(x * scale * scale));
  y *= scale;
  tc_floats error = tc_vfma_float32(-x * y, y, one), series = tc_vfma_float32(error, one * 0.375f, one * 0.5f);
  return tc_blend(tc_floats, error == error, tc_vfma_float32(y * error, series, y), y);
#else
  return 1 / tc_vsqrt_float32(x);
#endif
}
TC_FUNCTION float tc_rsqrt_float32(float x) {
  return tc_vrsqrt_float32(tc_splat(tc_floats, x))[0];
}

// The cube of that, as in an inverse-square force. Correcting the estimate's cube takes fewer steps.
TC_FUNCTION tc_floats tc_vrsqrt_cubed_float32(tc_floats x) {
#if defined(__AVX512VL__)
  tc_floats y, one = tc_splat(tc_floats, 1.0f);
  __asm__("vrsqrt14ps %1, %0" : "=v"(y) : "v"(x));
  tc_floats square = y * y, error = tc_larger_float32(tc_vfma_float32(-x, square, one), one * -0.5f);
  return square * y * tc_vfma_float32(error, one * 1.5f, one);
#else
  tc_floats y = tc_vrsqrt_float32(x);
  return y * y * y;
#endif
}
TC_FUNCTION float tc_rsqrt_cubed_float32(float x) { return tc_vrsqrt_cubed_float32(tc_splat(tc_floats, x))[0]; }

TC_FUNCTION tc_ints tc_vfloat32_to_int32(tc_floats x) {
  tc_ints inside = tc_vfabs_float32(x) < 0x1p31f, limit = (x > 0) & 0x7fffffff | (x < 0) & ~0x7fffffff;
  return tc_blend_bits(inside, tc_convert(tc_ints, (tc_floats)((tc_ints)x & inside)), limit);
}

// For bytes in memory, which gcc widens in several steps where x86 has one instruction.
// A macro that kernels call names its variables `tc_*`, so that they hide none of a program's.
#if defined(TC_REGISTER) && defined(__AVX2__)
#define TC_WIDEN_BYTES(instruction, x) \
  ({ tc_ints tc_wide; __asm__(instruction " %1, %0" : "=v"(tc_wide) : "m"(x)); tc_wide; })
#else
#define TC_WIDEN_BYTES(instruction, x) tc_convert(tc_ints, x)
#endif
#define tc_widen_int8(x) TC_WIDEN_BYTES("vpmovsxbd", x)
#define tc_widen_uint8(x) TC_WIDEN_BYTES("vpmovzxbd", x)

// The 16-bit floats, as their bits in lanes of 32.
typedef unsigned short tc_shorts __attribute__((vector_size(2 * TC_LANES)));
#ifndef TC_WIDEN
#define TC_WIDEN(x) tc_convert(tc_words, x)
#define TC_NARROW(x) tc_convert(tc_shorts, x)
#endif
TC_FUNCTION tc_words tc_widen(tc_shorts x) { return TC_WIDEN(x); }
TC_FUNCTION tc_shorts tc_narrow(tc_words x) { return TC_NARROW(x); }
TC_FUNCTION tc_words tc_load_alternate_shorts(const unsigned short* at) {
#ifdef TC_LOAD_EVEN_SHORTS
  return (tc_words)TC_LOAD_EVEN_SHORTS(at);
#else
  typedef tc_shorts unaligned __attribute__((aligned(1), may_alias));
  return tc_shuffle(tc_widen(*(const unaligned*)at), tc_widen(*(const unaligned*)(at + TC_LANES - 1)), TC_EVENS);
#endif
}

// As `tc_load_masked`, for narrower elements.
typedef char tc_bytes __attribute__((vector_size(TC_LANES)));
#ifndef TC_LOAD_BYTES_MASKED
#define TC_LOAD_EACH(V, at, m) ({ \
  V x = {0}; \
  if (tc_all(m)) __builtin_memcpy(&x, at, sizeof x); \
  else for (int n = 0, size = sizeof x[0]; n < TC_LANES; n++) \
    if (m[n]) __builtin_memcpy((char*)&x + n * size, (const char*)at + n * size, size); \
  x; \
})
#define TC_LOAD_BYTES_MASKED(at, m) TC_LOAD_EACH(tc_bytes, at, m)
#define TC_LOAD_SHORTS_MASKED(at, m) TC_LOAD_EACH(tc_shorts, at, m)
#endif
TC_FUNCTION tc_bytes tc_load_masked8(const void* at, tc_ints m) { return (tc_bytes)TC_LOAD_BYTES_MASKED(at, m); }
TC_FUNCTION tc_shorts tc_load_masked16(const void* at, tc_ints m) { return (tc_shorts)TC_LOAD_SHORTS_MASKED(at, m); }

TC_FUNCTION tc_floats tc_vbfloat16_to_float(tc_words h) { return (tc_floats)(h << 16); }
TC_FUNCTION tc_words tc_vfloat_to_bfloat16(tc_floats x) {
  tc_words bits = (tc_words)x;
  return tc_blend(tc_words, x != x, tc_splat(tc_words, 0x7fc0u), (bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
}
#if defined(TC_REGISTER) && defined(__F16C__) && TC_LANES >= 8
TC_FUNCTION tc_floats tc_vhalf_to_float(tc_words h) {
  tc_floats x;
  __asm__("vcvtph2ps %1, %0" : "=x"(x) : "x"(tc_narrow(h)));
  return x;
}
TC_FUNCTION tc_words tc_vfloat_to_half(tc_floats x) {
  tc_shorts h;
  __asm__("vcvtps2ph $0, %1, %0" : "=x"(h) : "x"(x));
  return tc_widen(h);
}
#else
TC_FUNCTION tc_floats tc_vhalf_to_float(tc_words h) {
  tc_ints magnitude = (tc_ints)(h & 0x7fffu) << 13, finite = (tc_ints)((tc_floats)magnitude * 0x1p112f);
  return (tc_floats)((h & 0x8000u) << 16 | tc_blend(tc_words, magnitude >= 0x0f800000, magnitude | 0x7f800000, finite));
}
TC_FUNCTION tc_words tc_vfloat_to_half(tc_floats x) {
  tc_ints magnitude = (tc_ints)x & 0x7fffffff, large = 0x7c00 | (magnitude > 0x7f800000 & 0x200);
  tc_ints normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  tc_ints finite = tc_blend_bits(magnitude < 0x38800000, (tc_ints)((tc_floats)magnitude + 0.5f) - 0x3f000000, normal);
  return ((tc_words)x >> 16 & 0x8000u) | tc_blend(tc_words, magnitude >= 0x47800000, large, finite);
}
#endif
