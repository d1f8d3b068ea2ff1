// The twins of ../cuda/mma.cuh, which draws the layouts.
#include "machine.h"

namespace {

struct MatrixLoad {
  unsigned* to;
  const void* row;
};

struct Fragments {
  void* d;
  const unsigned *a, *b;
};

// `left(word, n)` is the nth of the PACKED numbers in a register. Integers are summed unsigned, so that they wrap.
template <int PACKED, class Left, class Right>
void multiply(const char* name, Fragments mine, Left left, Right right) {
  using Total = decltype(left(0, 0));
  Thread** warp = meet_warp(self(), name, &mine);
  if (!warp) return;
  constexpr int DEPTH = 8 * PACKED;
  Total a[16][DEPTH], b[DEPTH][8], product[16][8] = {};
  for (int lane = 0; lane < WARP; lane++) {
    const Fragments& given = *(Fragments*)warp[lane]->operands;
    for (int n = 0; n < PACKED; n++) {
      int k = lane % 4 * PACKED + n;
      for (int r = 0; r < 4; r++) a[lane / 4 + r % 2 * 8][k + r / 2 * DEPTH / 2] = left(given.a[r], n);
      for (int r = 0; r < 2; r++) b[k + r * DEPTH / 2][lane / 4] = right(given.b[r], n);
    }
  }
  for (int row = 0; row < 16; row++)
    for (int k = 0; k < DEPTH; k++)
      for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < WARP; lane++)
    for (int r = 0; r < 4; r++)
      ((Total*)((Fragments*)warp[lane]->operands)->d)[r] += product[lane / 4 + r / 2 * 8][lane % 4 * 2 + r % 2];
}

float f16(unsigned word, int n) { return tc_half_to_float(word >> 16 * n); }
float bf16(unsigned word, int n) { return tc_bfloat16_to_float(word >> 16 * n); }
float tf32(unsigned word, int) { return tc_float_from_bits(word & 0xffffe000); }
unsigned s8(unsigned word, int n) { return int8_t(word >> 8 * n); }
unsigned u8(unsigned word, int n) { return uint8_t(word >> 8 * n); }

}  // namespace

void tc_sim_ldmatrix(unsigned* to, const void* row, int count, bool transposed) {
  static const char* const names[][3] = {{"ldmatrix.x1", "ldmatrix.x2", "ldmatrix.x4"},
                                         {"ldmatrix.x1.trans", "ldmatrix.x2.trans", "ldmatrix.x4.trans"}};
  Thread& thread = self();
  if (thread.index % WARP < 8 * count)
    read_shared(thread, shared_offset(thread, row, 16, 16, READ), 16);
  MatrixLoad mine{to, row};
  Thread** warp = meet_warp(thread, names[transposed][count / 2], &mine);
  if (!warp) return;
  for (int n = 0; n < count; n++) {
    uint16_t matrix[8][8];
    for (int r = 0; r < 8; r++) memcpy(matrix[r], ((MatrixLoad*)warp[8 * n + r]->operands)->row, 16);
    auto at = [&](int r, int c) -> unsigned { return transposed ? matrix[c][r] : matrix[r][c]; };
    for (int lane = 0; lane < WARP; lane++)
      ((MatrixLoad*)warp[lane]->operands)->to[n] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
  }
}

void tc_mma_f16(float* d, const unsigned* a, const unsigned* b) { multiply<2>("mma.f16", {d, a, b}, f16, f16); }
void tc_mma_bf16(float* d, const unsigned* a, const unsigned* b) { multiply<2>("mma.bf16", {d, a, b}, bf16, bf16); }
void tc_mma_tf32(float* d, const unsigned* a, const unsigned* b) { multiply<1>("mma.tf32", {d, a, b}, tf32, tf32); }
void tc_mma_s8_s8(int* d, const unsigned* a, const unsigned* b) { multiply<4>("mma.s8.s8", {d, a, b}, s8, s8); }
void tc_mma_s8_u8(int* d, const unsigned* a, const unsigned* b) { multiply<4>("mma.s8.u8", {d, a, b}, s8, u8); }
void tc_mma_u8_s8(int* d, const unsigned* a, const unsigned* b) { multiply<4>("mma.u8.s8", {d, a, b}, u8, s8); }
void tc_mma_u8_u8(int* d, const unsigned* a, const unsigned* b) { multiply<4>("mma.u8.u8", {d, a, b}, u8, u8); }

unsigned tc_to_tf32(float x) { return x != x ? 0x7fffe000 : (tc_bits_of_float(x) + 0x1000) & 0xffffe000; }
unsigned tc_pack_f16(float low, float high) { return tc_float_to_half(low) | unsigned(tc_float_to_half(high)) << 16; }
unsigned tc_pack_bf16(float low, float high) {
  return tc_float_to_bfloat16(low) | unsigned(tc_float_to_bfloat16(high)) << 16;
}
float tc_fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
