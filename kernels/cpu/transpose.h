// to[c * to_stride + r] = from[r * from_stride + c], for elements of 4 bytes, by shuffles in registers.

#ifndef TC_LOAD_QUADS  // four elements from each of several rows, `step` elements apart
#define TC_LOAD_QUADS(at, step) ({ \
  union { tc_floats all; tc_float32x4 quads[TC_LANES / 4]; } joined; \
  TC_EACH(n, joined.quads) joined.quads[n] = *(const tc_float32x4_at*)((at) + n * (step)); \
  joined.all; \
})
#endif

#define TC_LOW_ONES(a, b) a, b, a + 1, b + 1
#define TC_HIGH_ONES(a, b) a + 2, b + 2, a + 3, b + 3
#define TC_LOW_TWOS(a, b) a, a + 1, b, b + 1
#define TC_HIGH_TWOS(a, b) a + 2, a + 3, b + 2, b + 3

// Four columns of TC_LANES rows.
TC_FUNCTION void tc_transpose_block(float* to, long long to_stride, const float* from, long long stride) {
  tc_floats a = TC_LOAD_QUADS(from, 4 * stride), b = TC_LOAD_QUADS(from + stride, 4 * stride);
  tc_floats c = TC_LOAD_QUADS(from + 2 * stride, 4 * stride), d = TC_LOAD_QUADS(from + 3 * stride, 4 * stride);
  tc_floats ab_low = tc_shuffle(a, b, TC_EACH_QUAD(TC_LOW_ONES)), ab_high = tc_shuffle(a, b, TC_EACH_QUAD(TC_HIGH_ONES));
  tc_floats cd_low = tc_shuffle(c, d, TC_EACH_QUAD(TC_LOW_ONES)), cd_high = tc_shuffle(c, d, TC_EACH_QUAD(TC_HIGH_ONES));
  *(tc_ints_at*)to = (tc_ints)tc_shuffle(ab_low, cd_low, TC_EACH_QUAD(TC_LOW_TWOS));
  *(tc_ints_at*)(to + to_stride) = (tc_ints)tc_shuffle(ab_low, cd_low, TC_EACH_QUAD(TC_HIGH_TWOS));
  *(tc_ints_at*)(to + 2 * to_stride) = (tc_ints)tc_shuffle(ab_high, cd_high, TC_EACH_QUAD(TC_LOW_TWOS));
  *(tc_ints_at*)(to + 3 * to_stride) = (tc_ints)tc_shuffle(ab_high, cd_high, TC_EACH_QUAD(TC_HIGH_TWOS));
}

// The last block along each axis overlaps the one before it.
static __attribute__((noinline, unused)) void tc_transpose(
    void* to, long long to_stride, const void* from, long long from_stride, long long rows, long long columns) {
  if (rows < TC_LANES || columns < 4) {
    for (long long r = 0; r < rows; r++) {
      for (long long c = 0; c < columns; c++) ((tc_int_at*)to)[c * to_stride + r] = ((const tc_int_at*)from)[r * from_stride + c];
    }
    return;
  }
  for (long long row = 0; row < rows; row += TC_LANES) {
    long long r = tc_min_int64(row, rows - TC_LANES);
    for (long long column = 0; column < columns; column += 4) {
      long long c = tc_min_int64(column, columns - 4);
      tc_transpose_block((float*)to + c * to_stride + r, to_stride, (const float*)from + r * from_stride + c, from_stride);
    }
  }
}
