// The vector forms of random.h. Each group of four lanes holds one block of Philox.
typedef unsigned long long tc_word_pairs __attribute__((vector_size(4 * TC_LANES)));
typedef long long tc_long_lanes __attribute__((vector_size(8 * TC_LANES)));

#define TC_QUAD_REVERSED(at, other) at + 3, at + 2, at + 1, at
#define TC_QUAD_NUMBER(at, other) 0, at / 4
#define TC_QUAD_SECOND_HALF(at, other) at, at + 1, other + 2, other + 3

// The whole products of the even words.
TC_FUNCTION tc_words tc_wide_products(tc_words a, tc_words b) {
#if defined(TC_REGISTER) && defined(__AVX__)
  tc_words x;
  __asm__("vpmuludq %2, %1, %0" : "=" TC_REGISTER(x) : TC_REGISTER(a), TC_REGISTER(b));
  return x;
#else
  return (tc_words)(((tc_word_pairs)a & 0xffffffffu) * ((tc_word_pairs)b & 0xffffffffu));
#endif
}

TC_FUNCTION tc_words tc_in_each_quad(unsigned long long first, unsigned long long second) {
  tc_words a = (tc_words)tc_splat(tc_word_pairs, first), b = (tc_words)tc_splat(tc_word_pairs, second);
  return tc_shuffle(a, b, TC_EACH_QUAD(TC_QUAD_SECOND_HALF));
}

// The words of a key are in the even lanes.
TC_FUNCTION tc_words tc_vphilox(tc_words key, tc_words x) {
  const tc_words factors = tc_in_each_quad(TC_PHILOX_FACTOR_0, TC_PHILOX_FACTOR_1);
  const tc_words steps = tc_in_each_quad(TC_PHILOX_STEP_0, TC_PHILOX_STEP_1);
  _Pragma("GCC unroll 10") for (int turn = 0; turn < 10; turn++, key += steps) {
    tc_words products = tc_wide_products(x, factors);
    x = tc_shuffle(products, products, TC_EACH_QUAD(TC_QUAD_REVERSED)) ^ ((tc_words)((tc_word_pairs)x >> 32) ^ key);
  }
  return x;
}

TC_FUNCTION tc_words tc_philox_blocks(unsigned long long key, long long first, long long block) {
  const tc_word_pairs ahead = {TC_EACH_QUAD(TC_QUAD_NUMBER)};
  const tc_word_pairs counters = (tc_word_pairs)tc_in_each_quad(first, block) + ahead;
  return tc_vphilox(tc_in_each_quad((unsigned)key, key >> 32), (tc_words)counters);
}

TC_FUNCTION tc_floats tc_unit_interval(tc_words x) { return tc_convert(tc_floats, (tc_ints)(x >> 8)) * 0x1p-24f; }

// For `last`, `last + 1` and so on, one to a lane.
TC_FUNCTION tc_floats tc_uniform_run(long long key, long long first, long long last) {
  tc_words x = tc_philox_blocks(key, first, last >> 2);
  if (last & 3) {
    tc_words both[2] = {x, tc_philox_blocks(key, first, (last >> 2) + TC_LANES / 4)};
    x = (tc_words)*(const tc_ints_at*)((const tc_int_at*)both + (last & 3));
  }
  return tc_unit_interval(x);
}

// Lanes with nothing in common each have a block of their own, and a register holds one word of them all.
typedef struct { tc_words a, b, c, d; } tc_philox_lanes;
#define TC_LOW_WORDS(x) tc_convert(tc_words, x)
#define TC_HIGH_WORDS(x) tc_convert(tc_words, (x) >> 32)
#define TC_QUAD_LOW_WORDS(at, other) at, other, at + 2, other + 2
#define TC_QUAD_HIGH_WORDS(at, other) at + 1, other + 1, at + 3, other + 3

TC_FUNCTION tc_words tc_whole_product(tc_words x, unsigned factor, tc_words* low) {
  tc_words even = tc_wide_products(x, tc_splat(tc_words, factor));
  tc_words odd = tc_wide_products((tc_words)((tc_word_pairs)x >> 32), tc_splat(tc_words, factor));
  *low = tc_shuffle(even, odd, TC_EACH_QUAD(TC_QUAD_LOW_WORDS));
  return tc_shuffle(even, odd, TC_EACH_QUAD(TC_QUAD_HIGH_WORDS));
}

TC_FUNCTION tc_philox_lanes tc_philox_each(tc_long_lanes key, tc_long_lanes first, tc_long_lanes second) {
  tc_philox_lanes x = {TC_LOW_WORDS(first), TC_HIGH_WORDS(first), TC_LOW_WORDS(second), TC_HIGH_WORDS(second)}, next;
  tc_words low = TC_LOW_WORDS(key), high = TC_HIGH_WORDS(key);
  _Pragma("GCC unroll 10") for (int turn = 0; turn < 10; turn++, low += TC_PHILOX_STEP_0, high += TC_PHILOX_STEP_1) {
    next.a = tc_whole_product(x.c, TC_PHILOX_FACTOR_1, &next.b) ^ x.b ^ low;
    next.c = tc_whole_product(x.a, TC_PHILOX_FACTOR_0, &next.d) ^ x.d ^ high;
    x = next;
  }
  return x;
}

TC_FUNCTION tc_long_lanes tc_vnext_key(tc_long_lanes key, tc_long_lanes first, tc_long_lanes second) {
  typedef unsigned long long tc_keys __attribute__((vector_size(8 * TC_LANES)));
  tc_philox_lanes x = tc_philox_each(key, first, second);
  return (tc_long_lanes)(tc_convert(tc_keys, x.b) << 32 | tc_convert(tc_keys, x.a));
}

TC_FUNCTION tc_floats tc_vuniform(tc_long_lanes key, tc_long_lanes first, tc_long_lanes last) {
  tc_philox_lanes x = tc_philox_each(key, first, last >> 2);
  tc_ints odd = (TC_LOW_WORDS(last) & 1) != 0, late = (TC_LOW_WORDS(last) & 2) != 0;
  return tc_unit_interval(tc_blend(tc_words, late, tc_blend_bits(odd, (tc_ints)x.d, (tc_ints)x.c), tc_blend_bits(odd, (tc_ints)x.b, (tc_ints)x.a)));
}
