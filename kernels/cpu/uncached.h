// Non-temporal stores, which write lines of memory without reading them first. They need a fence before another
// thread looks. Where there is no such instruction, or the address does not suit it, they are ordinary stores.
#if defined(__x86_64__)
#if defined(__AVX__)
#define TC_MOVNTPS "vmovntps %1, %0"
#else
#define TC_MOVNTPS "movntps %1, %0"
#endif

TC_FUNCTION void tc_store_uncached(void* at, tc_ints x) {
  const unsigned long address = (unsigned long)at;
#if TC_LANES > 4 && defined(TC_REGISTER)
  if (address % sizeof x == 0) {
    __asm__(TC_MOVNTPS : "=m"(*(tc_ints_at*)at) : TC_REGISTER(x));
    return;
  }
#endif
  if (address % 16 == 0) {  // as NumPy's arrays are. The processor joins the pieces again
    _Pragma("GCC unroll 4") for (int n = 0; n < TC_LANES; n += 4) {
      const union { tc_ints whole; tc_int32x4 pieces[TC_LANES / 4]; } cut = {x};
      __asm__(TC_MOVNTPS : "=m"(*(tc_int32x4_at*)((int*)at + n)) : "x"(cut.pieces[n / 4]));
    }
    return;
  }
  *(tc_ints_at*)at = x;
}

TC_FUNCTION void tc_fence_uncached(void) { __asm__ volatile("sfence" ::: "memory"); }
#else
TC_FUNCTION void tc_store_uncached(void* at, tc_ints x) { *(tc_ints_at*)at = x; }
TC_FUNCTION void tc_fence_uncached(void) {}
#endif
