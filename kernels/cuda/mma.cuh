// A warp's matrix instructions. All 32 lanes must make each call together. Below, g = lane / 4 and t = lane % 4, and
// a register that holds two 16-bit numbers has the first in its low half.
//
// tc_mma_*(d, a, b) adds A (16 x K) times B (K x 8) to D (16 x 8). A lane's registers hold, as (row, column):
//
//               16 bits, K = 16                          tf32, K = 8
//   a[0] a[1]   (g, 2t..2t+1)    (g+8, 2t..2t+1)         (g, t)    (g+8, t)
//   a[2] a[3]   (g, 2t+8..2t+9)  (g+8, 2t+8..2t+9)       (g, t+4)  (g+8, t+4)
//   b[0] b[1]   (2t..2t+1, g)    (2t+8..2t+9, g)         (t, g)    (t+4, g)
//   d[0..3]     (g, 2t)  (g, 2t+1)  (g+8, 2t)  (g+8, 2t+1)
//
// With bytes K is 32, a register holds 4t..4t+3 or the same 16 further on, and D is of integers, which wrap.
//
// tc_ldmatrix<COUNT>(to, row) loads 1, 2 or 4 matrices of 8 x 8 16-bit numbers from shared memory. Lane 8n + r names
// row r of matrix n, which is 16 aligned bytes; the other lanes' addresses are not used. to[n] gets (g, 2t..2t+1) of
// matrix n, or with tc_ldmatrix_trans (2t..2t+1, g). Read as 8 x 4 floats, the untransposed form gives (g, t).
#ifndef TC_SIMULATOR

#define TC_LDMATRIX(name, form)                                                                       \
  template <int COUNT>                                                                                \
  __device__ __forceinline__ void name(unsigned* to, const void* row) {                               \
    const unsigned from = (unsigned)__cvta_generic_to_shared(row);                                    \
    if constexpr (COUNT == 1)                                                                         \
      asm volatile("ldmatrix.sync.aligned.m8n8.x1" form ".shared.b16 {%0}, [%1];"                     \
                   : "=r"(to[0]) : "r"(from) : "memory");                                             \
    else if constexpr (COUNT == 2)                                                                    \
      asm volatile("ldmatrix.sync.aligned.m8n8.x2" form ".shared.b16 {%0, %1}, [%2];"                 \
                   : "=r"(to[0]), "=r"(to[1]) : "r"(from) : "memory");                                \
    else                                                                                              \
      asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"         \
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from) : "memory");      \
  }
TC_LDMATRIX(tc_ldmatrix, "")
TC_LDMATRIX(tc_ldmatrix_trans, ".trans")

#define TC_MMA(shape, type)                                                                           \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                        \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

__device__ __forceinline__ void tc_mma_f16(float* d, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 800
  TC_MMA("m16n8k16", "f16");
#else
#pragma unroll
  for (int n = 0; n < 2; n++)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[2 * n]), "r"(a[2 * n + 1]), "r"(b[n]));
#endif
}

// Two floats, rounded to nearest, in one register.
__device__ __forceinline__ unsigned tc_pack_f16(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

// Within 2 units in the last place; what would be subnormal is 0.
__device__ __forceinline__ float tc_fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The rest need sm_80.

__device__ __forceinline__ void tc_mma_bf16(float* d, const unsigned* a, const unsigned* b) {
  TC_MMA("m16n8k16", "bf16");
}

#define TC_MMA_BYTES(left, right)                                                                      \
  __device__ __forceinline__ void tc_mma_##left##_##right(int* d, const unsigned* a, const unsigned* b) { \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." #left "." #right ".s32 "                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                 \
  }
TC_MMA_BYTES(s8, s8) TC_MMA_BYTES(s8, u8) TC_MMA_BYTES(u8, s8) TC_MMA_BYTES(u8, u8)

// Ignores the low 13 bits of each operand; tc_to_tf32 rounds instead.
__device__ __forceinline__ void tc_mma_tf32(float* d, const unsigned* a, const unsigned* b) {
  TC_MMA("m16n8k8", "tf32");
}

__device__ __forceinline__ unsigned tc_to_tf32(float x) {
  unsigned rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

__device__ __forceinline__ unsigned tc_pack_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

#endif
