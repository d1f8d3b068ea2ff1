// Registers of 64 bytes: AVX-512. vector.h says what each of these macros is, and has a portable default for most.
#define TC_LANES 16
#define TC_EVENS 0, 2, 4, 6, 8, 10, 12, 14, 17, 19, 21, 23, 25, 27, 29, 31
#define TC_SPREAD_LOW 0, 16, 1, 16, 2, 16, 3, 16, 4, 16, 5, 16, 6, 16, 7, 16
#define TC_SPREAD_HIGH 16, 8, 16, 9, 16, 10, 16, 11, 16, 12, 16, 13, 16, 14, 16, 15
#define TC_EACH_QUAD(pick) pick(0, 16), pick(4, 20), pick(8, 24), pick(12, 28)

#if defined(__AVX512DQ__)
#define TC_REGISTER "v"
#define TC_SIGNS(m) __builtin_ia32_cvtd2mask512(m)
#define TC_FMA_FLOAT32(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)  // all lanes, the current rounding
#define TC_FMA_FLOAT64(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4)
#define TC_LOAD_MASKED(at, m) ((tc_ints)__builtin_ia32_loadups512_mask((const float*)(at), (tc_floats){0}, TC_SIGNS(m)))
#define TC_INSERT_QUAD(x, at, n) \
  __asm__("vinsertf32x4 $" #n ", %1, %0, %0" : "+v"(x) : "m"(*(const tc_float32x4_at*)(at)))
#define TC_LOAD_QUADS(at, step) ({ \
  tc_floats joined; \
  __asm__("vbroadcastf32x4 %1, %0" : "=v"(joined) : "m"(*(const tc_float32x4_at*)(at))); \
  TC_INSERT_QUAD(joined, (at) + (step), 1); \
  TC_INSERT_QUAD(joined, (at) + 2 * (step), 2); \
  TC_INSERT_QUAD(joined, (at) + 3 * (step), 3); \
  joined; \
})
#if !defined(__clang__)
#define TC_WIDEN(x) ((tc_words)__builtin_ia32_pmovzxwd512_mask((tc_int16x16)(x), (tc_ints){0}, -1))
#define TC_NARROW(x) ((tc_shorts)__builtin_ia32_pmovdw512_mask((tc_ints)(x), (tc_int16x16){0}, -1))
#endif
#define TC_STORE_MASKED(at, m, x) __builtin_ia32_storeups512_mask((float*)(at), (tc_floats)(x), TC_SIGNS(m))
#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define TC_LOAD_BYTES_MASKED(at, m) __builtin_ia32_loaddquqi128_mask(at, (tc_bytes){0}, TC_SIGNS(m))
#define TC_LOAD_SHORTS_MASKED(at, m) __builtin_ia32_loaddquhi256_mask(at, (tc_int16x16){0}, TC_SIGNS(m))
typedef short tc_int16x32 __attribute__((vector_size(64)));
#define TC_LOAD_EVEN_SHORTS(at) __builtin_ia32_loaddquhi512_mask((const void*)(at), (tc_int16x32){0}, 0x55555555)
#endif
#endif
