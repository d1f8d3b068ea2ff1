// Reports a subscript that is out of bounds. The greatest report wins, so the order of the tasks does not matter.
// It is not a call, because a call would push the vectors of the loop around it out of their registers.
TC_FUNCTION void tc_report(unsigned long long* status, int check, long long value) {
  unsigned long long word = tc_status_word(check, value), seen = __atomic_load_n(status, __ATOMIC_RELAXED);
  while (seen < word && !__atomic_compare_exchange_n(status, &seen, word, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

TC_FUNCTION bool tc_check(unsigned long long* status, int check, long long value, long long extent) {
  if (__builtin_expect((unsigned long long)value < (unsigned long long)extent, 1)) return true;
  tc_report(status, check, value);
  return false;
}

// The length of the next piece of a loop, for `at < end`. Their distance may not fit a signed integer.
TC_FUNCTION long long tc_piece(long long at, long long end, long long longest) {
  unsigned long long distance = (unsigned long long)end - at;
  return distance < longest ? distance : longest;
}

TC_FUNCTION void tc_count(tc_meter* meter, long long at, long long end, long long each) {
  if (at < end) meter->left -= (end - at) * each;
}

__attribute__((cold, noinline)) static bool tc_ask(tc_meter* meter) { return meter->ask(meter); }

TC_FUNCTION bool tc_interrupted(tc_meter* meter, long long work) {
  return __builtin_expect((meter->left -= work) < 0, 0) && tc_ask(meter);
}

// The C library's are calls, and may give either of two zeros; these give what their vector forms do.
TC_FUNCTION float tc_fmax_float32(float a, float b) { return a > b || b != b ? a : b; }
TC_FUNCTION float tc_fmin_float32(float a, float b) { return a < b || b != b ? a : b; }
TC_FUNCTION double tc_fmax_float64(double a, double b) { return a > b || b != b ? a : b; }
TC_FUNCTION double tc_fmin_float64(double a, double b) { return a < b || b != b ? a : b; }
