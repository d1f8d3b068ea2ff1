// Sorting and selection by a block. All its threads call each function that has a barrier.
//
// An entry is a key, as an integer of the same order, and the position that it came from. So no two are equal, and any
// way of sorting them is stable. It takes one 64-bit word if both have 32 bits, and otherwise two.

template <int Words> struct tc_entry;
template <> struct tc_entry<1> { long long word; };
template <> struct tc_entry<2> { long long key; unsigned long long at; };

TC_FUNCTION bool operator<(tc_entry<1> a, tc_entry<1> b) { return a.word < b.word; }
TC_FUNCTION bool operator<(tc_entry<2> a, tc_entry<2> b) { return a.key < b.key || (a.key == b.key && a.at < b.at); }
TC_FUNCTION void tc_set(tc_entry<1>& e, long long key, long long at) { e.word = (unsigned long long)key << 32 | (unsigned)at; }
TC_FUNCTION void tc_set(tc_entry<2>& e, long long key, long long at) { e.key = key, e.at = at; }

// Both zeros are one, and every NaN comes just after infinity.
template <class T> TC_FUNCTION T tc_float_ordinal(T bits, T magnitude, T infinity) {
  return magnitude > infinity ? infinity + 1 : bits < 0 ? -magnitude : magnitude;
}
TC_FUNCTION int tc_ordinal(int x) { return x; }
TC_FUNCTION long long tc_ordinal(long long x) { return x; }
TC_FUNCTION int tc_ordinal(float x) {
  const int bits = tc_bits_of_float(x);
  return tc_float_ordinal(bits, bits & 0x7fffffff, 0x7f800000);
}
TC_FUNCTION long long tc_ordinal(double x) {
  union { double x; long long bits; } u = {x};
  return tc_float_ordinal(u.bits, u.bits & 0x7fffffffffffffffll, 0x7ff0000000000000ll);
}

template <int Words, class Key> TC_FUNCTION tc_entry<Words> tc_entry_of(Key key, long long at) {
  tc_entry<Words> e;
  tc_set(e, tc_ordinal(key), at);
  return e;
}

// It comes after every real entry, and its position is -1.
template <int Words> TC_FUNCTION tc_entry<Words> tc_no_entry() {
  return tc_entry_of<Words>(Words == 1 ? 0x7fffffffll : 0x7fffffffffffffffll, -1);
}

template <int Words, class Key> TC_FUNCTION void tc_put_entry(long long* to, Key key, long long at) {
  *(tc_entry<Words>*)to = tc_entry_of<Words>(key, at);
}
template <int Words> TC_FUNCTION void tc_put_no_entry(long long* to) { *(tc_entry<Words>*)to = tc_no_entry<Words>(); }

// How many of the least `diagonal` entries of two sorted runs are in the first.
template <class Entry, class Count>
TC_FUNCTION Count tc_merge_path(const Entry* a, Count a_count, const Entry* b, Count b_count, Count diagonal) {
  Count lo = diagonal > b_count ? diagonal - b_count : 0, hi = diagonal < a_count ? diagonal : a_count;
  while (lo < hi) {
    const Count middle = lo + ((hi - lo) >> 1);
    if (b[diagonal - 1 - middle] < a[middle]) hi = middle; else lo = middle + 1;
  }
  return lo;
}

// The `Each` entries from place `diagonal` of two merged runs, which lie in `tile` from `a` and from `b`.
template <int Words, int Each>
TC_FUNCTION void tc_merge_own(tc_entry<Words>* own, const tc_entry<Words>* tile, int a, int a_count, int b, int b_count, int diagonal) {
  const int taken = tc_merge_path(tile + a, a_count, tile + b, b_count, diagonal);
  int i = a + taken, j = b + diagonal - taken;
  tc_entry<Words> x = tc_no_entry<Words>(), y = x;
  if (i < a + a_count) x = tile[i];
  if (j < b + b_count) y = tile[j];
#pragma unroll
  for (int e = 0; e < Each; e++) {
    const bool second = y < x;
    tc_entry<Words> next = tc_no_entry<Words>();
    i += !second, j += second;
    if (second ? j < b + b_count : i < a + a_count) next = tile[second ? j : i];
    if (second) own[e] = y, y = next; else own[e] = x, x = next;
  }
}

// An odd `Each` spreads these stores over the banks.
template <int Words, int Each> TC_FUNCTION void tc_publish(const tc_entry<Words>* own, tc_entry<Words>* tile, int thread) {
  __syncthreads();
#pragma unroll
  for (int e = 0; e < Each; e++) tile[thread * Each + e] = own[e];
  __syncthreads();
}

// Each `Team` threads sort their own entries, and leave the least `Keep` at the start of their part of the tile.
template <int Words, int Each, int Team, int Keep>
TC_FUNCTION void tc_sort_teams(long long* registers, long long* shared, int thread) {
  tc_entry<Words>*own = (tc_entry<Words>*)registers, *tile = (tc_entry<Words>*)shared;
#pragma unroll
  for (int round = 0; round < Each; round++) {
#pragma unroll
    for (int e = round & 1; e + 1 < Each; e += 2) {
      const tc_entry<Words> x = own[e], y = own[e + 1];
      if (y < x) own[e] = y, own[e + 1] = x;
    }
  }
  tc_publish<Words, Each>(own, tile, thread);
#pragma unroll 1
  for (int width = 1; width < Team; width *= 2) {
    const int first = (thread & -2 * width) * Each, diagonal = thread * Each - first, count = tc_min_int32(width * Each, Keep);
    if (diagonal < Keep) tc_merge_own<Words, Each>(own, tile, first, count, first + width * Each, count, diagonal);
    tc_publish<Words, Each>(own, tile, thread);
  }
}

// Puts in the tile the `length` entries from place `first` of two merged runs in global memory.
template <int Words, int Each, int Threads>
TC_FUNCTION void tc_merge_tile(long long* shared, const long long* a_words, long long a_count, const long long* b_words,
                               long long b_count, long long first, int length, int thread) {
  const tc_entry<Words>*a = (const tc_entry<Words>*)a_words, *b = (const tc_entry<Words>*)b_words;
  tc_entry<Words> own[Each], *tile = (tc_entry<Words>*)shared;
  // Neighbouring lanes search for the two ends at once.
  const long long mine = tc_merge_path(a, a_count, b, b_count, first + (thread & 1) * length), theirs = tc_shuffle_xor(mine, 1);
  const long long start = tc_min_int64(mine, theirs);
  const int from_a = tc_max_int64(mine, theirs) - start;
#pragma unroll
  for (int e = 0; e < Each; e++) {
    const int slot = e * Threads + thread;
    if (slot < length) tile[slot] = *(slot < from_a ? a + (start + slot) : b + (first - start + slot - from_a));
  }
  __syncthreads();
  tc_merge_own<Words, Each>(own, tile, 0, from_a, from_a, length - from_a, tc_min_int32(thread * Each, length));
  tc_publish<Words, Each>(own, tile, thread);
}

// Selection. The tile starts with the least `Keep` entries so far. After them each thread has a column of it, as a queue
// for the entries that beat the last of those. Only when some queue is nearly full does the block sort.
template <int Words, int Each, int Threads, int Keep, bool Resumes> struct tc_selection {
  typedef tc_entry<Words> Entry;
  struct State { long long queued; Entry limit, floor; };
  static const int Rows = (Keep + Threads - 1) / Threads;  // of the tile, before the queues

  // If it `Resumes`, each round after the first selects from what comes after the last entry of the one before.
  TC_FUNCTION void start(long long* state, long long* shared, long long round, int thread) {
    State& s = *(State*)state;
    if (round == 0) tc_set(s.floor, 0, 0); else s.floor = s.limit;
    s.queued = 0, s.limit = tc_no_entry<Words>();
    __syncthreads();
    for (int e = 0; e < Rows; e++) ((Entry*)shared)[e * Threads + thread] = s.limit;
  }

  template <class Key> TC_FUNCTION void offer(long long* state, long long* shared, long long round, Key key, long long at, int thread) {
    State& s = *(State*)state;
    const Entry e = tc_entry_of<Words>(key, at);
    if (e < s.limit && (!Resumes || round == 0 || s.floor < e)) ((Entry*)shared)[(Rows + (int)s.queued++) * Threads + thread] = e;
  }

  // Makes room for `room` more offers, or with `ends` finishes the round.
  TC_FUNCTION void settle(long long* state, long long* shared, int room, bool ends, int thread) {
    State& s = *(State*)state;
    if (!__syncthreads_or((int)s.queued > (ends ? 0 : Each - Rows - room))) return;
    Entry own[Each];
#pragma unroll
    for (int e = 0; e < Each; e++) {
      own[e] = tc_no_entry<Words>();
      if (e < Rows ? e * Threads + thread < Keep : e - Rows < (int)s.queued) own[e] = ((Entry*)shared)[e * Threads + thread];
    }
    tc_sort_teams<Words, Each, Threads, Keep>((long long*)own, shared, thread);
    s.queued = 0, s.limit = ((Entry*)shared)[Keep - 1];
  }
};
