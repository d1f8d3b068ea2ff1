// For scatters, and to report a failed bounds check. Each function in the first part has a twin in the simulator.
#ifndef TC_SIMULATOR
// T is int, unsigned, long long, unsigned long long, float or double.
template <class T> TC_FUNCTION void tc_atomic_add(T* at, T value) { atomicAdd(at, value); }
TC_FUNCTION void tc_atomic_add(long long* at, long long value) { atomicAdd((unsigned long long*)at, (unsigned long long)value); }

// Stores `desired` if `expected` is there, and returns what was there. T is unsigned or unsigned long long.
template <class T> TC_FUNCTION T tc_atomic_swap_if(T* at, T expected, T desired) { return atomicCAS(at, expected, desired); }
#endif

template <int Bytes> struct tc_word { typedef unsigned type; };
template <> struct tc_word<8> { typedef unsigned long long type; };

// Replaces *at with combine(*at), for the operations that the hardware has no atomic for.
template <class T, class F> TC_FUNCTION void tc_atomic_update(T* at, F combine) {
  typedef typename tc_word<sizeof(T)>::type Word;
  union { Word word; T value; } seen, wanted;
  seen.word = tc_atomic_swap_if((Word*)at, (Word)0, (Word)0);
  while (true) {
    wanted.value = combine(seen.value);
    Word found = wanted.word == seen.word ? seen.word : tc_atomic_swap_if((Word*)at, seen.word, wanted.word);
    if (found == seen.word) return;
    seen.word = found;
  }
}

TC_FUNCTION bool tc_check(unsigned long long* status, int check, long long value, long long extent) {
  if ((unsigned long long)value < (unsigned long long)extent) return true;
  unsigned long long word = tc_status_word(check, value);
  tc_atomic_update(status, [=](unsigned long long old) { return tc_max_uint64(old, word); });
  return false;
}
