// Copies from global to shared memory that pass through no register (cp.async). Before sm_80 they are plain copies.
//
// A thread starts copies, commits them as a group, and later waits for its own groups. Until then nobody may touch the
// target, and another thread may read it only after a barrier that follows the wait.
#ifndef TC_SIMULATOR

// BYTES is 4, 8 or 16, and both addresses are multiples of it. Unless `wanted`, stores zeros and ignores `from`.
template <int BYTES>
__device__ __forceinline__ void tc_copy_async(void* to, const void* from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  const unsigned target = (unsigned)__cvta_generic_to_shared(to), taken = wanted ? BYTES : 0;
  if constexpr (BYTES == 16)  // only this size can bypass the L1 cache
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(from), "r"(taken) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(from), "n"(BYTES), "r"(taken)
                 : "memory");
#else
  struct alignas(BYTES) Words {
    unsigned words[BYTES / 4];
  };
  Words value = {};
  if (wanted) value = *(const Words*)from;
  *(Words*)to = value;
#endif
}

// A group may be empty.
__device__ __forceinline__ void tc_copy_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's committed groups but the latest PENDING.
template <int PENDING>
__device__ __forceinline__ void tc_copy_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#endif
