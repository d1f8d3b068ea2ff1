// Registers of 32 bytes: AVX2. vector.h says what each of these macros is, and has a portable default for most.
#define TC_LANES 8
#define TC_EVENS 0, 2, 4, 6, 9, 11, 13, 15
#define TC_SPREAD_LOW 0, 8, 1, 8, 2, 8, 3, 8
#define TC_SPREAD_HIGH 8, 4, 8, 5, 8, 6, 8, 7
#define TC_EACH_QUAD(pick) pick(0, 8), pick(4, 12)

#if defined(__AVX2__) && defined(__FMA__)
#define TC_REGISTER "v"
#define TC_SIGNS(m) __builtin_ia32_movmskps256((tc_floats)(m))
#define TC_FMA_FLOAT32 __builtin_ia32_vfmaddps256
#define TC_FMA_FLOAT64 __builtin_ia32_vfmaddpd256
#define TC_LOAD_MASKED(at, m) ((tc_ints)__builtin_ia32_maskloadps256((const tc_floats*)(at), m))
#define TC_STORE_MASKED(at, m, x) __builtin_ia32_maskstoreps256((tc_floats*)(at), m, (tc_floats)(x))
#define TC_LOAD_QUADS(at, step) \
  __builtin_ia32_vinsertf128_ps256(TC_LOW_QUAD(at), *(const tc_float32x4_at*)((at) + (step)), 1)
#if defined(__clang__)
#define TC_LOW_QUAD(at) __builtin_shufflevector(*(const tc_float32x4_at*)(at), (tc_float32x4){0}, 0, 1, 2, 3, 4, 5, 6, 7)
#else
#define TC_LOW_QUAD(at) __builtin_ia32_ps256_ps(*(const tc_float32x4_at*)(at))
#define TC_WIDEN(x) ((tc_words)__builtin_ia32_pmovzxwd256((tc_int16x8)(x)))
#define TC_NARROW(x) \
  ((tc_shorts)__builtin_ia32_packusdw128(__builtin_ia32_si_si256((tc_ints)(x)), __builtin_ia32_vextractf128_si256((tc_ints)(x), 1)))
#define TC_BLEND(m, a, b) ({ tc_ints x; __asm__("vblendvps %3, %2, %1, %0" : "=x"(x) : "x"(b), "x"(a), "x"(m)); x; })
#endif
#endif
