// Hopper's matrix path, for sm_90a: mbarriers, tensor copies (TMA) and warpgroup products (wgmma). A warpgroup is
// 128 threads, starting at a multiple of 128.
//
// A swizzled tile starts at a multiple of 8 * SWIZZLE bytes and has rows of SWIZZLE bytes: 32, 64 or 128. Its 16-byte
// chunks are permuted: the byte that would be at `offset` is at offset ^ (offset / 128 % (SWIZZLE / 16) * 16). For
// rows of 128 bytes, chunk c of row r lies at place c ^ (r % 8). TMA writes this layout, and wgmma reads it.
//
// An operand of wgmma is MN x 16, where MN is 64 for A and N for B. With SWIZZLE = 128 a row has 64 elements, and:
//
//   K-major       a row holds 64 consecutive k of one mn. `stride` is the distance between groups of 8 rows, 1024 if
//                 they are packed, and `leading` is not used. The next 16 k start 32 bytes on.
//   transposed    a row holds 64 consecutive mn of one k. `stride` is again the distance between groups of 8 rows, and
//                 `leading` that between the panels of successive 64 mn. The next 16 k start 16 rows on.
//
// Of the 64 x N result, lane l of warp w of the warpgroup holds in d[r], for r < N / 2, the element in
//
//   row 16 * w + l / 4 + r / 2 % 2 * 8,   column r / 4 * 8 + l % 4 * 2 + r % 2.

struct alignas(64) tc_tensor_map {  // the host encodes it
  unsigned long long opaque[16];
};

#ifndef TC_SIMULATOR
#define TC_SHARED(pointer) "r"((unsigned)__cvta_generic_to_shared(pointer))

// The thread's warpgroup. A whole warp calls it: the shuffle shows the assembler that its lanes agree, so that what
// follows from the result can stay in the uniform registers from which wgmma takes its descriptors.
__device__ __forceinline__ int tc_warpgroup() { return __shfl_sync(0xffffffffu, threadIdx.x / 128, 0); }

// An mbarrier's phase ends when `count` threads have arrived and all the bytes that they announced have landed. After
// initialising, call tc_fence_async_proxy and __syncthreads.
__device__ __forceinline__ void tc_mbarrier_init(unsigned long long* barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::TC_SHARED(barrier), "r"(count) : "memory");
}

__device__ __forceinline__ void tc_mbarrier_arrive(unsigned long long* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::TC_SHARED(barrier) : "memory");
}

__device__ __forceinline__ void tc_mbarrier_arrive_expect(unsigned long long* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::TC_SHARED(barrier), "r"(bytes) : "memory");
}

// Waits until the current phase is not of this parity. Phases count from 0, so at first a wait for 1 returns at once.
__device__ __forceinline__ void tc_mbarrier_wait(unsigned long long* barrier, int parity) {
  asm volatile("{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra AGAIN; }"
               ::TC_SHARED(barrier), "r"(parity) : "memory");
}

// Lets TMA and wgmma see what this thread stored in shared memory, or copied there and waited for.
__device__ __forceinline__ void tc_fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// One thread starts to copy the map's box at these coordinates, innermost first, of which the first is a multiple of
// 16 bytes. What lies outside the tensor reads as zero, and the whole box counts as landed bytes of the barrier.
#define TC_TMA(rank, coordinates, ...)                                                                         \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.tile.mbarrier::complete_tx::bytes "       \
               "[%0], [%1, {" coordinates "}], [%2];" ::TC_SHARED(to), "l"(map), TC_SHARED(barrier), __VA_ARGS__ \
               : "memory")
template <class... Coordinates>
__device__ __forceinline__ void tc_tma_load(void* to, const tc_tensor_map* map, unsigned long long* barrier,
                                            Coordinates... at) {
  constexpr int rank = sizeof...(at);
  const int c[5] = {(int)at...};
  static_assert(rank >= 2);
  if constexpr (rank == 2) TC_TMA("2d", "%3, %4", "r"(c[0]), "r"(c[1]));
  if constexpr (rank == 3) TC_TMA("3d", "%3, %4, %5", "r"(c[0]), "r"(c[1]), "r"(c[2]));
  if constexpr (rank == 4) TC_TMA("4d", "%3, %4, %5, %6", "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]));
  if constexpr (rank == 5) TC_TMA("5d", "%3, %4, %5, %6, %7", "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]));
}

// A barrier for `threads` threads, which are whole warps. `name` is from 1 to 15.
__device__ __forceinline__ void tc_named_barrier(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// A warpgroup gives up or claims registers, to have COUNT a thread: a multiple of 8 from 24 to 256. A claim waits
// until other warpgroups have given up as many. The kernel's __launch_bounds__ must give its blocks too.
template <int COUNT> __device__ __forceinline__ void tc_shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> __device__ __forceinline__ void tc_grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A whole warpgroup calls each of these together: tc_wgmma_fence, some products, tc_wgmma_commit, and later
// tc_wgmma_wait. Until that wait, only further products may touch the COUNT accumulators, and nothing may overwrite
// the operands. The empty statements keep the compiler from moving uses of the accumulators past the call.
template <int COUNT>
__device__ __forceinline__ void tc_pin_registers(float* d) {
#pragma unroll
  for (int r = 0; r < COUNT; r++) asm volatile("" : "+f"(d[r])::"memory");
}
template <int COUNT>
__device__ __forceinline__ void tc_pin_registers(unsigned* a) {
#pragma unroll
  for (int r = 0; r < COUNT; r++) asm volatile("" : "+r"(a[r])::"memory");
}

// For the accumulators, and for an A that is in registers.
template <int COUNT, class Register>
__device__ __forceinline__ void tc_wgmma_fence(Register* registers) {
  tc_pin_registers<COUNT>(registers);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void tc_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all the committed groups but the latest PENDING.
template <int PENDING, int COUNT>
__device__ __forceinline__ void tc_wgmma_wait(float* d) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  tc_pin_registers<COUNT>(d);
}

#define TC_REGISTERS_0 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TC_REGISTERS_32 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TC_REGISTERS_64 "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TC_REGISTERS_96 "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define TC_4(r) "+f"(d[r]), "+f"(d[r + 1]), "+f"(d[r + 2]), "+f"(d[r + 3])
#define TC_32(r) TC_4(r), TC_4(r + 4), TC_4(r + 8), TC_4(r + 12), TC_4(r + 16), TC_4(r + 20), TC_4(r + 24), TC_4(r + 28)
#define TC_WGMMA_OF_SIZE(n, type, registers, rest)                                                             \
  "wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type "." type " {" registers "}, " rest ";"
#define TC_WGMMA(type, rest_64, rest_128, rest_256, ...)                                                       \
  static_assert(N == 64 || N == 128 || N == 256);                                                              \
  if constexpr (N == 64) asm volatile(TC_WGMMA_OF_SIZE("64", type, TC_REGISTERS_0, rest_64) : TC_32(0) : __VA_ARGS__); \
  if constexpr (N == 128)                                                                                      \
    asm volatile(TC_WGMMA_OF_SIZE("128", type, TC_REGISTERS_0 "," TC_REGISTERS_32, rest_128)                   \
                 : TC_32(0), TC_32(32) : __VA_ARGS__);                                                         \
  if constexpr (N == 256)                                                                                      \
    asm volatile(TC_WGMMA_OF_SIZE("256", type, TC_REGISTERS_0 "," TC_REGISTERS_32 "," TC_REGISTERS_64 ","      \
                                  TC_REGISTERS_96, rest_256)                                                   \
                 : TC_32(0), TC_32(32), TC_32(64), TC_32(96) : __VA_ARGS__)

// Starts d += A times B, given their descriptors. N is 64, 128 or 256. In the second form A is in registers, and each
// warp holds its 16 rows as it would for tc_mma_f16.
#define TC_WGMMA_OF(type)                                                                                      \
  template <int N, bool A_TRANSPOSED, bool B_TRANSPOSED>                                                       \
  __device__ __forceinline__ void tc_wgmma_##type(float* d, unsigned long long a, unsigned long long b) {      \
    TC_WGMMA(#type, "%32, %33, 1, 1, 1, %34, %35", "%64, %65, 1, 1, 1, %66, %67",                              \
             "%128, %129, 1, 1, 1, %130, %131", "l"(a), "l"(b), "n"((int)A_TRANSPOSED), "n"((int)B_TRANSPOSED)); \
  }                                                                                                            \
  template <int N, bool B_TRANSPOSED>                                                                          \
  __device__ __forceinline__ void tc_wgmma_##type(float* d, const unsigned* a, unsigned long long b) {         \
    TC_WGMMA(#type, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", "{%64, %65, %66, %67}, %68, 1, 1, 1, %69",      \
             "{%128, %129, %130, %131}, %132, 1, 1, 1, %133",                                                  \
             "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)B_TRANSPOSED));                      \
  }
TC_WGMMA_OF(f16)
TC_WGMMA_OF(bf16)

__device__ __forceinline__ unsigned tc_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
#endif

// Describes the operand whose first element would be at `start` if its tile were not swizzled. Distances are in bytes.
template <int SWIZZLE>
__device__ __forceinline__ unsigned long long
tc_matrix_descriptor(const void* start, unsigned leading, unsigned stride) {
  static_assert(SWIZZLE == 32 || SWIZZLE == 64 || SWIZZLE == 128);
  constexpr unsigned mode = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
  const unsigned low = (tc_shared_address(start) & 0x3ffff) >> 4 | leading >> 4 << 16, high = stride >> 4 | mode << 30;
  return (unsigned long long)high << 32 | low;
}
