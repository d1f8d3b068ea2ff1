// What lets a host compiler build CUDA source: the language's keywords and built-ins, and the twins of the hardware
// primitives in ../cuda. It includes no system header, as those would take longer to compile than most kernels.
#pragma once
#include "../host_math.h"
#include "twins.h"

#define __global__ __attribute__((noinline))
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __restrict__  // on the host it would let an access move across a barrier

#define threadIdx (tc_sim_position(0))
#define blockIdx (tc_sim_position(1))
#define blockDim (tc_sim_position(2))
#define gridDim (tc_sim_position(3))
#define __syncthreads() tc_sim_sync_block(__LINE__)
#define __syncthreads_or(vote) tc_sim_vote(__LINE__, vote)
#define __syncwarp() tc_sim_sync_warp()

namespace tc_sim {

template <class To, class From>
inline To bits(From value) {
  To result = To();
  __builtin_memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

// No other thread runs between the two accesses, so the update is atomic.
template <class T, class Combine>
inline T atomic(T* address, Combine combine) {
  T old = bits<T>(tc_sim_atomic_load(address, sizeof(T)));
  tc_sim_atomic_store(address, sizeof(T), bits<unsigned long long>(T(combine(old))));
  return old;
}

// A letter for each kind of parameter, which the host compares with the launch's arguments.
template <class T> constexpr char letter = sizeof(T) == TC_SIM_ARGUMENT_BYTES ? 'T' : '0' + sizeof(T);
template <class T> constexpr char letter<T*> = 'P';
template <> constexpr char letter<float> = 'f';
template <> constexpr char letter<double> = 'd';

template <class... Parameters>
inline const char* signature(void (*)(Parameters...)) {
  static const char letters[] = {letter<Parameters>..., 0};
  return letters;
}

template <class... Parameters>
inline void enter(void (*kernel)(Parameters...), const char* arguments) {
  struct Call {  // braces, unlike a call, evaluate from left to right
    Call(void (*function)(Parameters...), Parameters... values) { function(values...); }
  };
  int n = 0;
  Call{kernel, *(const Parameters*)(arguments + TC_SIM_ARGUMENT_BYTES * n++)...};
}

}  // namespace tc_sim

#define TC_SIM_EXPORT(kernel)                                                                              \
  extern "C" __attribute__((visibility("default"))) void tc_enter_##kernel(const char* tc_arguments) {     \
    tc_sim::enter(kernel, tc_arguments);                                                                   \
  }                                                                                                        \
  extern "C" __attribute__((visibility("default"))) const char* tc_signature_##kernel() {                  \
    return tc_sim::signature(kernel);                                                                      \
  }

// Compilers turn some copies into these calls without announcing the accesses.
#ifdef __ELF__
extern "C" {
__attribute__((visibility("hidden"))) void* tc_memcpy(void*, const void*, __SIZE_TYPE__) __asm__("memcpy");
__attribute__((visibility("hidden"))) void* tc_memset(void*, int, __SIZE_TYPE__) __asm__("memset");
void* tc_memcpy(void* to, const void* from, __SIZE_TYPE__ bytes) { return __tsan_memcpy(to, from, bytes); }
void* tc_memset(void* to, int byte, __SIZE_TYPE__ bytes) { return __tsan_memset(to, byte, bytes); }
}
#endif

// ../cuda/base.cuh and ../cuda/atomics.cuh
#define TC_INFINITY __builtin_inff()
#define TC_NAN __builtin_nanf("")
template <int BYTES> inline void tc_copy(void* to, const void* from) { tc_sim_copy(to, from, BYTES); }
inline int tc_multiply(int a, int b) { return (int)((unsigned)a * (unsigned)b); }
template <class T> inline T tc_shuffle_xor(T value, int mask) {
  return tc_sim::bits<T>(tc_sim_shuffle_xor(tc_sim::bits<unsigned long long>(value), mask));
}
template <class T> inline void tc_atomic_add(T* at, T value) {
  tc_sim::atomic(at, [=](T old) { return old + value; });
}
template <class T> inline T tc_atomic_swap_if(T* at, T expected, T desired) {
  return tc_sim::atomic(at, [=](T old) { return old == expected ? desired : old; });
}

// ../cuda/async_copy.cuh
template <int BYTES>
inline void tc_copy_async(void* to, const void* from, bool wanted = true) {
  tc_sim_copy_async(to, from, BYTES, wanted);
}
template <int PENDING> inline void tc_copy_async_wait() { tc_sim_copy_async_wait(PENDING); }

// ../cuda/mma.cuh
template <int COUNT> inline void tc_ldmatrix(unsigned* to, const void* row) { tc_sim_ldmatrix(to, row, COUNT, false); }
template <int COUNT>
inline void tc_ldmatrix_trans(unsigned* to, const void* row) { tc_sim_ldmatrix(to, row, COUNT, true); }

// ../cuda/hopper.cuh
inline int tc_warpgroup() { return tc_shuffle_xor(threadIdx.x / 128, 0); }
template <class... Coordinates>
inline void tc_tma_load(void* to, const void* map, unsigned long long* barrier, Coordinates... at) {
  const int coordinates[] = {(int)at...};
  tc_sim_tma_load(to, map, barrier, coordinates, sizeof...(at));
}
template <int COUNT> inline void tc_shrink_registers() { tc_sim_set_registers(COUNT, false); }
template <int COUNT> inline void tc_grow_registers() { tc_sim_set_registers(COUNT, true); }
template <int COUNT> inline void tc_wgmma_fence(void*) { tc_sim_wgmma_fence(); }
template <int PENDING, int COUNT> inline void tc_wgmma_wait(float*) { tc_sim_wgmma_wait(PENDING); }
#define TC_SIM_WGMMA(name, bfloat16)                                            \
  template <int N, bool A_TRANSPOSED, bool B_TRANSPOSED>                        \
  inline void name(float* d, unsigned long long a, unsigned long long b) {      \
    tc_sim_wgmma(d, N, bfloat16, nullptr, a, A_TRANSPOSED, b, B_TRANSPOSED);    \
  }                                                                             \
  template <int N, bool B_TRANSPOSED>                                           \
  inline void name(float* d, const unsigned* a, unsigned long long b) {         \
    tc_sim_wgmma(d, N, bfloat16, a, 0, false, b, B_TRANSPOSED);                 \
  }
TC_SIM_WGMMA(tc_wgmma_f16, false)
TC_SIM_WGMMA(tc_wgmma_bf16, true)
