// Registers of 16 bytes: NEON and SSE. vector.h says what each of these macros is, and has a portable default for most.
#define TC_LANES 4
#define TC_EVENS 0, 2, 5, 7
#define TC_SPREAD_LOW 0, 4, 1, 4
#define TC_SPREAD_HIGH 4, 2, 4, 3
#define TC_EACH_QUAD(pick) pick(0, 4)

#if defined(__aarch64__)
#define TC_REGISTER "w"
#elif defined(__x86_64__)
#define TC_REGISTER "x"
#define TC_SIGNS(m) __builtin_ia32_movmskps((tc_floats)(m))
#endif
#if defined(__x86_64__) && defined(__FMA__)
#define TC_FMA_FLOAT32 __builtin_ia32_vfmaddps
#define TC_FMA_FLOAT64 __builtin_ia32_vfmaddpd
#endif
