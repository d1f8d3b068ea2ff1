// What the simulator's run time does for a kernel. A function without `sim` in its name is itself the twin of the
// primitive of that name in ../cuda, which says what it means.
#pragma once

#define TC_SIM_ARGUMENT_BYTES 128  // the room that each of a launch's arguments takes, enough for a tensor map

struct dim3 {
  unsigned x, y, z;
};

#pragma GCC visibility push(default)
extern "C" {

// threadIdx, blockIdx, blockDim and gridDim, for 0 to 3.
__attribute__((const)) dim3 tc_sim_position(int which);
__attribute__((const)) unsigned char* tc_shared_memory();

void tc_sim_sync_block(int line);
int tc_sim_vote(int line, int vote);
void tc_sim_sync_warp();
unsigned long long tc_sim_shuffle_xor(unsigned long long value, int mask);

void tc_sim_copy(void* to, const void* from, int bytes);
unsigned long long tc_sim_atomic_load(void* address, int bytes);
void tc_sim_atomic_store(void* address, int bytes, unsigned long long value);
void* __tsan_memcpy(void* to, const void* from, __SIZE_TYPE__ bytes);
void* __tsan_memset(void* to, int byte, __SIZE_TYPE__ bytes);

void tc_sim_copy_async(void* to, const void* from, int bytes, bool wanted);
void tc_copy_async_commit();
void tc_sim_copy_async_wait(int pending);

void tc_sim_ldmatrix(unsigned* to, const void* row, int count, bool transposed);
void tc_mma_f16(float* d, const unsigned* a, const unsigned* b);
void tc_mma_bf16(float* d, const unsigned* a, const unsigned* b);
void tc_mma_s8_s8(int* d, const unsigned* a, const unsigned* b);
void tc_mma_s8_u8(int* d, const unsigned* a, const unsigned* b);
void tc_mma_u8_s8(int* d, const unsigned* a, const unsigned* b);
void tc_mma_u8_u8(int* d, const unsigned* a, const unsigned* b);
void tc_mma_tf32(float* d, const unsigned* a, const unsigned* b);
__attribute__((const)) unsigned tc_to_tf32(float x);
__attribute__((const)) unsigned tc_pack_f16(float low, float high);
__attribute__((const)) unsigned tc_pack_bf16(float low, float high);
__attribute__((const)) float tc_fast_exp2(float x);

void tc_mbarrier_init(unsigned long long* barrier, int count);
void tc_mbarrier_arrive(unsigned long long* barrier);
void tc_mbarrier_arrive_expect(unsigned long long* barrier, int bytes);
void tc_mbarrier_wait(unsigned long long* barrier, int parity);
void tc_fence_async_proxy();
void tc_sim_tma_load(void* to, const void* map, unsigned long long* barrier, const int* coordinates, int rank);
void tc_named_barrier(int name, int threads);

__attribute__((const)) unsigned tc_shared_address(const void* pointer);
void tc_sim_set_registers(int count, bool grow);
void tc_sim_wgmma_fence();
void tc_sim_wgmma(float* d, int n, bool bfloat16, const unsigned* a_registers, unsigned long long a, bool a_transposed,
                  unsigned long long b, bool b_transposed);
void tc_wgmma_commit();
void tc_sim_wgmma_wait(int pending);
}
#pragma GCC visibility pop
