// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". Valid as C, C++ and CUDA.
// docs/language.md promises these bits, so they never change.
#define TC_PHILOX_FACTOR_0 0xd2511f53u
#define TC_PHILOX_FACTOR_1 0xcd9e8d57u
#define TC_PHILOX_STEP_0 0x9e3779b9u
#define TC_PHILOX_STEP_1 0xbb67ae85u

typedef struct { unsigned a, b, c, d; } tc_philox_block;

TC_FUNCTION tc_philox_block tc_philox(unsigned long long key, unsigned long long first, unsigned long long second) {
  tc_philox_block x = {(unsigned)first, (unsigned)(first >> 32), (unsigned)second, (unsigned)(second >> 32)};
  unsigned low = (unsigned)key, high = (unsigned)(key >> 32);
#ifdef __CUDACC__
#pragma unroll
#else
#pragma GCC unroll 10
#endif
  for (int turn = 0; turn < 10; turn++, low += TC_PHILOX_STEP_0, high += TC_PHILOX_STEP_1) {
    unsigned long long p = (unsigned long long)x.a * TC_PHILOX_FACTOR_0, q = (unsigned long long)x.c * TC_PHILOX_FACTOR_1;
    tc_philox_block next = {(unsigned)(q >> 32) ^ x.b ^ low, (unsigned)q, (unsigned)(p >> 32) ^ x.d ^ high, (unsigned)p};
    x = next;
  }
  return x;
}

// The key for the coordinates that follow these two.
TC_FUNCTION long long tc_next_key(long long key, long long first, long long second) {
  tc_philox_block x = tc_philox(key, first, second);
  return (long long)((unsigned long long)x.b << 32 | x.a);
}

// Four neighbours share a block, which the compiler computes once for a thread that takes them all.
TC_FUNCTION float tc_uniform(long long key, long long first, long long last) {
  tc_philox_block x = tc_philox(key, first, last >> 2);
  unsigned word = last & 2 ? (last & 1 ? x.d : x.c) : last & 1 ? x.b : x.a;
  return (float)(word >> 8) * (1.0f / 16777216);
}
