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
void tc_mma_tf32(float* d, const unsigned* a, const unsigned* b);
__attribute__((const)) unsigned tc_to_tf32(float x);
__attribute__((const)) unsigned tc_pack_f16(float low, float high);
__attribute__((const)) unsigned tc_pack_bf16(float low, float high);
__attribute__((const)) float tc_fast_exp2(float x);
}
#pragma GCC visibility pop
