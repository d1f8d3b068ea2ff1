// What every CUDA kernel may use. Each function has a twin in the simulator.
#ifndef TC_SIMULATOR
#define TC_INFINITY __int_as_float(0x7f800000)
#define TC_NAN __int_as_float(0x7fc00000)

TC_FUNCTION unsigned char* tc_shared_memory() {
  extern __shared__ __align__(1024) unsigned char tc_shared[];
  return tc_shared;
}

// One access of 4, 8 or 16 bytes; both addresses are multiples of that.
template <int Bytes> TC_FUNCTION void tc_copy(void* to, const void* from) {
  if (Bytes == 16) *(uint4*)to = *(const uint4*)from;
  if (Bytes == 8) *(uint2*)to = *(const uint2*)from;
  if (Bytes == 4) *(unsigned*)to = *(const unsigned*)from;
}

// A plain product of small integers. Left to itself, NVRTC repacks such factors one by one to feed `dp2a`.
TC_FUNCTION int tc_multiply(int a, int b) { int x; asm("mul.lo.s32 %0, %1, %2;" : "=r"(x) : "r"(a), "r"(b)); return x; }

// The value that the lane `lane ^ mask` holds. The whole warp calls it. T has 32 or 64 bits.
template <class T> TC_FUNCTION T tc_shuffle_xor(T value, int mask) { return __shfl_xor_sync(0xffffffffu, value, mask); }
#endif
