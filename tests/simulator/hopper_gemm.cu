// O = A times B by TMA and wgmma, with a producer warpgroup and two consumers. A block makes 128 x N of O.
// The test defines the sizes, STAGES, WGMMA, and for each operand whether it is TRANSPOSED, with k not contiguous.
constexpr int PANEL = 64 * 128;  // bytes in a box: 64 rows of 64 elements
constexpr int A_BYTES = 2 * PANEL, STAGE_BYTES = A_BYTES + N / 64 * PANEL;

template <bool TRANSPOSED>
__device__ void load(unsigned char* to, int panels, const tc_tensor_map* map, unsigned long long* full, int mn, int k) {
  for (int n = 0; n < panels; n++, mn += 64)
    tc_tma_load(to + n * PANEL, map, full, TRANSPOSED ? mn : k, TRANSPOSED ? k : mn);
}

template <bool TRANSPOSED>
__device__ unsigned long long operand(const unsigned char* tile, int k) {
  return tc_matrix_descriptor<128>(tile + k * (TRANSPOSED ? 128 : 2), PANEL, 1024);
}

extern "C" __global__ void __launch_bounds__(384, 1) gemm(
    const __grid_constant__ tc_tensor_map A, const __grid_constant__ tc_tensor_map B, float* O) {
  unsigned char* tiles = tc_shared_memory();
  unsigned long long *full = (unsigned long long*)(tiles + STAGES * STAGE_BYTES), *empty = full + STAGES;
  const int thread = threadIdx.x, steps = (DEPTH + 63) / 64, across = (COLUMNS + N - 1) / N;
  const int top = blockIdx.x / across * 128, left = blockIdx.x % across * N;
  if (thread == 0) {
    for (int stage = 0; stage < STAGES; stage++) tc_mbarrier_init(full + stage, 1), tc_mbarrier_init(empty + stage, 8);
    tc_fence_async_proxy();
  }
  __syncthreads();

  if (thread >= 256) {
    tc_shrink_registers<40>();
    for (int step = 0; thread == 256 && step < steps; step++) {
      const int stage = step % STAGES;
      tc_mbarrier_wait(empty + stage, (step / STAGES + 1) % 2);
      tc_mbarrier_arrive_expect(full + stage, STAGE_BYTES);
      load<A_TRANSPOSED>(tiles + stage * STAGE_BYTES, 2, &A, full + stage, top, 64 * step);
      load<B_TRANSPOSED>(tiles + stage * STAGE_BYTES + A_BYTES, N / 64, &B, full + stage, left, 64 * step);
    }
    return;
  }

  tc_grow_registers<232>();
  float d[N / 2] = {};
  for (int step = 0; step < steps; step++) {
    const unsigned char* tile = tiles + step % STAGES * STAGE_BYTES;
    tc_mbarrier_wait(full + step % STAGES, step / STAGES % 2);
    tc_wgmma_fence<N / 2>(d);
#pragma unroll
    for (int k = 0; k < 64; k += 16)
      WGMMA<N, A_TRANSPOSED, B_TRANSPOSED>(
          d, operand<A_TRANSPOSED>(tile + thread / 128 * PANEL, k), operand<B_TRANSPOSED>(tile + A_BYTES, k));
    tc_wgmma_commit();
    tc_wgmma_wait<1, N / 2>(d);  // the step before is over, so each warp gives its stage back
    if (step > 0 && thread % 32 == 0) tc_mbarrier_arrive(empty + (step - 1) % STAGES);
  }
  tc_wgmma_wait<0, N / 2>(d);
#pragma unroll
  for (int r = 0; r < N / 2; r++) {
    const int row = top + thread / 32 * 16 + thread % 32 / 4 + r / 2 % 2 * 8;
    const int column = left + r / 4 * 8 + thread % 4 * 2 + r % 2;
    if (row < ROWS && column < COLUMNS) O[row * COLUMNS + column] = d[r];
  }
}
