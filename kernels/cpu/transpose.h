// Transposes in registers.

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

// Reads 4 elements of 4 bytes from each of TC_LANES rows, and writes them as 4 rows of TC_LANES.
TC_FUNCTION void tc_transpose(void* to, const void* from, long long stride) {
  const float* rows = from;
  tc_floats a = TC_LOAD_QUADS(rows, 4 * stride), b = TC_LOAD_QUADS(rows + stride, 4 * stride);
  tc_floats c = TC_LOAD_QUADS(rows + 2 * stride, 4 * stride), d = TC_LOAD_QUADS(rows + 3 * stride, 4 * stride);
  tc_floats ab_low = TC_SHUFFLE(a, b, TC_EACH_QUAD(TC_LOW_ONES)), ab_high = TC_SHUFFLE(a, b, TC_EACH_QUAD(TC_HIGH_ONES));
  tc_floats cd_low = TC_SHUFFLE(c, d, TC_EACH_QUAD(TC_LOW_ONES)), cd_high = TC_SHUFFLE(c, d, TC_EACH_QUAD(TC_HIGH_ONES));
  tc_ints_at* columns = to;
  columns[0] = (tc_ints)TC_SHUFFLE(ab_low, cd_low, TC_EACH_QUAD(TC_LOW_TWOS));
  columns[1] = (tc_ints)TC_SHUFFLE(ab_low, cd_low, TC_EACH_QUAD(TC_HIGH_TWOS));
  columns[2] = (tc_ints)TC_SHUFFLE(ab_high, cd_high, TC_EACH_QUAD(TC_LOW_TWOS));
  columns[3] = (tc_ints)TC_SHUFFLE(ab_high, cd_high, TC_EACH_QUAD(TC_HIGH_TWOS));
}
