// Products of 16-bit numbers, two to a word: neighbours along the depth, the first in the lower half.
//
// The instruction for `bfloat16` takes subnormals for 0. None can arise from numbers that are 0 or at least 2^-56, whose
// products are multiples of 2^-126, so the functions that make the pairs tell whether all are.

TC_FUNCTION tc_floats tc_dot_pairs_float32(tc_ints a, tc_ints b, tc_floats total) {
#if defined(__AVX512BF16__) && defined(TC_REGISTER)
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(b), "v"(a));
  return total;
#else
  total = tc_vfma_float32((tc_floats)(a & -0x10000), (tc_floats)(b & -0x10000), total);
  return tc_vfma_float32((tc_floats)((tc_words)a << 16), (tc_floats)((tc_words)b << 16), total);
#endif
}

TC_FUNCTION tc_ints tc_dot_pairs_int32(tc_ints a, tc_ints b, tc_ints total) {
#if defined(__AVX512VNNI__) && defined(TC_REGISTER)
  __asm__("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(b), "v"(a));
  return total;
#elif defined(__AVX2__) && defined(TC_REGISTER)
  tc_words sums;
  __asm__("vpmaddwd %2, %1, %0" : "=" TC_REGISTER(sums) : TC_REGISTER(b), TC_REGISTER(a));
  return (tc_ints)((tc_words)total + sums);
#else
  tc_ints firsts = ((tc_ints)((tc_words)a << 16) >> 16) * ((tc_ints)((tc_words)b << 16) >> 16);
  return (tc_ints)((tc_words)total + (tc_words)(firsts + (a >> 16) * (b >> 16)));
#endif
}

// The sign of a lane is set if its magnitude is above 0 and below 2^-56.
TC_FUNCTION tc_ints tc_tiny(tc_ints x) { return -(x & 0x7fffffff) & ((x & 0x7fffffff) - ((127 - 56) << 23)); }

TC_FUNCTION tc_ints tc_pair(tc_ints first, tc_ints second, bool floats) {
  return floats ? (tc_ints)((tc_words)first >> 16) | (second & -0x10000) : (first & 0xffff) | (tc_ints)((tc_words)second << 16);
}

// Each two rows become one. They are whole vectors.
static __attribute__((noinline, unused)) bool tc_pair_rows(
    int* to, long long to_stride, const void* from, long long stride, long long rows, long long columns, bool floats) {
  tc_ints tiny = {0};
  for (long long r = 0; r < rows; r += 2, to += to_stride) {
    for (long long c = 0; c < columns; c += TC_LANES) {
      const int* at = (const int*)from + r * stride + c;
      tc_ints first = *(const tc_ints_at*)at, second = r + 1 < rows ? (tc_ints)*(const tc_ints_at*)(at + stride) : (tc_ints){0};
      tiny |= tc_tiny(first) | tc_tiny(second);
      *(tc_ints_at*)(to + c) = tc_pair(first, second, floats);
    }
  }
  return !tc_any(tiny < 0);
}

// Each two columns become one. `to` has room for whole vectors.
static __attribute__((noinline, unused)) bool tc_pair_columns(
    int* to, long long to_stride, const void* from, long long stride, long long rows, long long columns, bool floats) {
  tc_ints tiny = {0}, lane;
  TC_EACH(n, lane) lane[n] = n;
  for (long long r = 0; r < rows; r++) {
    for (long long c = 0; c < columns; c += 2 * TC_LANES) {
      const int* at = (const int*)from + r * stride + c;
      int left = (int)(columns - c);
      tc_ints low, high;
      if (left >= 2 * TC_LANES) low = *(const tc_ints_at*)at, high = *(const tc_ints_at*)(at + TC_LANES);
      else low = tc_load_masked(at, lane < left), high = tc_load_masked(at + TC_LANES, lane + TC_LANES < left);
      tiny |= tc_tiny(low) | tc_tiny(high);
#define TC_FIRSTS(a, b) 2 * a, 2 * a + 2, 2 * a + 4, 2 * a + 6
#define TC_SECONDS(a, b) 2 * a + 1, 2 * a + 3, 2 * a + 5, 2 * a + 7
      *(tc_ints_at*)(to + r * to_stride + c / 2) =
          tc_pair(tc_shuffle(low, high, TC_EACH_QUAD(TC_FIRSTS)), tc_shuffle(low, high, TC_EACH_QUAD(TC_SECONDS)), floats);
    }
  }
  return !tc_any(tiny < 0);
}
