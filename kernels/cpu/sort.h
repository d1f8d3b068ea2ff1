// Sorting and selection by one task.
//
// An entry is a key, as an integer of the same order, and the position that it came from. So no two are equal. It takes
// one 64-bit word if both have 32 bits, and otherwise two; `words` is a constant at every call.
typedef struct { long long key; unsigned long long at; } tc_entry;  // in one word, all of it is in `key`
typedef long long tc_longs_at __attribute__((vector_size(4 * TC_LANES), aligned(1), may_alias));

TC_FUNCTION tc_entry tc_get(const long long* run, long long n, int words) {
  return (tc_entry){run[n * words], words == 2 ? run[n * 2 + 1] : 0};
}
TC_FUNCTION void tc_put(long long* run, long long n, tc_entry e, int words) {
  run[n * words] = e.key;
  if (words == 2) run[n * 2 + 1] = e.at;
}
TC_FUNCTION bool tc_before(tc_entry a, tc_entry b) { return (a.key < b.key) | ((a.key == b.key) & (a.at < b.at)); }

// How many of the least `diagonal` entries of two sorted runs are in the first.
TC_FUNCTION long long tc_merge_path(
    const long long* a, long long a_count, const long long* b, long long b_count, long long diagonal, int words) {
  long long lo = tc_max_int64(diagonal - b_count, 0), hi = tc_min_int64(diagonal, a_count);
  while (lo < hi) {
    long long middle = lo + (hi - lo) / 2;
    if (tc_before(tc_get(b, diagonal - 1 - middle, words), tc_get(a, middle, words))) hi = middle; else lo = middle + 1;
  }
  return lo;
}

// All of two runs. It works from both ends, since each step waits for the one before, and has no branch to mispredict.
TC_FUNCTION void tc_merge_all(long long* to, const long long* a, long long a_count, const long long* b, long long b_count, int words) {
  long long i = 0, j = 0, last_i = a_count - 1, last_j = b_count - 1;
  while (i <= last_i && j <= last_j) {
    for (long long steps = tc_min_int64(last_i - i, last_j - j) + 1; steps > 0; steps--) {
      tc_entry x = tc_get(a, i, words), y = tc_get(b, j, words), u = tc_get(a, last_i, words), v = tc_get(b, last_j, words);
      long long second = tc_before(y, x), first = tc_before(v, u);
      tc_put(to, i + j, (tc_entry){tc_mix(-second, y.key, x.key), tc_mix(-second, y.at, x.at)}, words);
      tc_put(to, last_i + last_j + 1, (tc_entry){tc_mix(-first, u.key, v.key), tc_mix(-first, u.at, v.at)}, words);
      i += 1 - second, j += second, last_i -= first, last_j -= 1 - first;
    }
  }
  for (; i <= last_i; i++) tc_put(to, i + j, tc_get(a, i, words), words);
  for (; j <= last_j; j++) tc_put(to, i + j, tc_get(b, j, words), words);
}

// The `length` entries from place `first` of two merged runs.
TC_FUNCTION void tc_merge(long long* to, const long long* a, long long a_count, const long long* b, long long b_count,
                          long long first, long long length, int words) {
  long long start = tc_merge_path(a, a_count, b, b_count, first, words);
  long long from_a = tc_merge_path(a, a_count, b, b_count, first + length, words) - start;
  tc_merge_all(to, a + start * words, from_a, b + (first - start) * words, length - from_a, words);
}

// Puts each of a few entries after all those that are less. It reads up to a vector beyond them.
TC_FUNCTION void tc_sort_by_rank(long long* restrict to, const long long* restrict from, int count, int words) {
  for (int first = 0; first < count; first += words == 1 ? TC_LANES / 2 : 1) {
    if (words == 1) {
      tc_longs own = *(const tc_longs_at*)(from + first), ranks = {0};
      for (int n = 0; n < count; n++) ranks -= (tc_longs)(from[n] < own);
      for (int lane = 0; lane < tc_min_int32(TC_LANES / 2, count - first); lane++) to[ranks[lane]] = own[lane];
    } else {
      int rank = 0;
      for (int n = 0; n < count; n++) rank += tc_before(tc_get(from, n, words), tc_get(from, first, words));
      tc_put(to, rank, tc_get(from, first, words), words);
    }
  }
}

#define TC_SWAP(a, b) ({ long long* tc_other = a; a = b, b = tc_other; })

// Sorts entries whose positions ascend, by merging or, if they are many, by the bytes of their keys from the last.
// Returns whichever of the two buffers they end in.
TC_FUNCTION long long* tc_sort(long long* from, long long* to, long long count, int words) {
  if (count < (words == 1 ? 256 : 512)) {
    const int ranked = words == 1 ? 4 * TC_LANES : 8;
    for (int at = 0; at < count; at += ranked) tc_sort_by_rank(to + at * words, from + at * words, tc_min_int32(ranked, count - at), words);
    for (int width = ranked; width < count; width *= 2) {
      TC_SWAP(from, to);
      for (int at = 0; at < count; at += 2 * width) {
        int a_count = tc_min_int32(width, count - at), b_count = tc_min_int32(width, count - at - a_count);
        tc_merge_all(to + at * words, from + at * words, a_count, from + (at + a_count) * words, b_count, words);
      }
    }
    return to;
  }
  const int lowest = words == 1 ? 4 : 0;
  long long starts[8][256];
  __builtin_memset(starts[lowest], 0, (8 - lowest) * sizeof starts[0]);
  for (long long n = 0; n < count; n++) {
    _Pragma("GCC unroll 8") for (int byte = lowest; byte < 8; byte++) starts[byte][from[n * words] >> 8 * byte & 255]++;
  }
  for (int byte = lowest; byte < 8; byte++) {
    long long* start = starts[byte];
    if (start[from[0] >> 8 * byte & 255] == count) continue;
    for (long long n = 0, total = 0, sign = byte == 7 ? 128 : 0; n < 256; n++) {
      long long own = start[n ^ sign];
      start[n ^ sign] = total, total += own;
    }
    for (long long n = 0; n < count; n++) {
      tc_entry e = tc_get(from, n, words);
      tc_put(to, start[e.key >> 8 * byte & 255]++, e, words);
    }
    TC_SWAP(from, to);
  }
  return from;
}

// One row's selection: its entries are the least so far in order, and then the candidates that beat the last of those.
typedef struct { long long count, sorted, limit; } tc_selection;

// Leaves the least `keep` entries in order. `spare` is as long as they are.
TC_FUNCTION void tc_settle_in(tc_selection* s, long long* entries, long long* spare, long long keep, int words) {
  long long fresh = s->count - s->sorted, length = tc_min_int64(s->count, keep);
  if (!fresh) return;
  long long* found = tc_sort(entries + s->sorted * words, spare + s->sorted * words, fresh, words);
  if (s->sorted) {
    if (found != entries + s->sorted * words) __builtin_memcpy(entries + s->sorted * words, found, 8 * words * tc_min_int64(fresh, keep));
    tc_merge(found = spare, entries, s->sorted, entries + s->sorted * words, tc_min_int64(fresh, keep), 0, length, words);
  }
  if (found != entries) __builtin_memcpy(entries, found, 8 * words * length);
  *s = (tc_selection){length, length, entries[(length - 1) * words] >> (words == 1 ? 32 : 0)};
}

static __attribute__((noinline, unused)) void tc_settle(long long* state, long long* entries, long long* spare, long long keep, int words) {
  if (words == 1) tc_settle_in((tc_selection*)state, entries, spare, keep, 1);
  else tc_settle_in((tc_selection*)state, entries, spare, keep, 2);
}

// Keys as integers of the same order. Both zeros are one, and every NaN comes just after infinity.
#define TC_FLOAT_ORDINALS(V, bits, most, infinity) ({ \
  V magnitude = bits & most, negative = (V)(bits < 0); \
  tc_blend(V, magnitude > infinity, tc_splat(V, infinity + 1), (magnitude ^ negative) - negative); \
})
TC_FUNCTION tc_ints tc_ordinals(const void* keys, bool floats, int words) {
  tc_ints narrow = *(const tc_ints_at*)keys;
  tc_longs wide = (tc_longs)narrow;
  if (!floats) return narrow;
  if (words == 1) return TC_FLOAT_ORDINALS(tc_ints, narrow, 0x7fffffff, 0x7f800000);
  return (tc_ints)TC_FLOAT_ORDINALS(tc_longs, wide, 0x7fffffffffffffffll, 0x7ff0000000000000ll);
}

// A bit for each lane of a mask.
TC_FUNCTION unsigned tc_lanes_on(tc_ints m) {
#ifdef TC_SIGNS
  return TC_SIGNS(m);
#else
  unsigned bits = 0;
  TC_EACH(lane, m) bits |= m[lane] & 1u << lane;
  return bits;
#endif
}

// Takes in the keys, of `4 * words` bytes each, from position `first`. It settles once it has more than `most` entries.
// Both the keys and the entries have a vector's room beyond their ends.
TC_FUNCTION void tc_offer(long long* state, long long* entries, long long* spare, long long keep, long long most,
                          const void* keys, bool floats, long long first, int count, int words) {
  tc_selection* s = (tc_selection*)state;
  for (int at = 0; at < count; at += TC_LANES / words) {
    tc_ints narrow = tc_ordinals((const int*)keys + at * words, floats, words);
    tc_longs wide = (tc_longs)narrow;
    unsigned taken = ~0u;  // a later key loses a tie
    if (s->sorted) taken = tc_lanes_on(words == 1 ? narrow < (int)s->limit : (tc_ints)(wide < s->limit));
    if (__builtin_expect(!taken, 1)) continue;
    taken &= (words == 1 ? 0xffffu : 0x5555u) & ((1u << tc_min_int32(TC_LANES, (count - at) * words)) - 1);
    long long n = s->count;
    for (; taken; taken &= taken - 1) {
      int lane = __builtin_ctz(taken) / words;
      tc_entry e = {words == 1 ? (unsigned long long)narrow[lane] << 32 | (first + at + lane) : wide[lane], first + at + lane};
      tc_put(entries, n++, e, words);
    }
    if ((s->count = n) > most) tc_settle(state, entries, spare, keep, words);
  }
}
