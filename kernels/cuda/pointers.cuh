// With `elements` a constant once loops are unrolled, it becomes the instruction's own offset. Added to the index
// instead, it often costs an addition and a widening for each access.
template <class T> TC_FUNCTION T* tc_beyond(T* at, long long elements) { return at + elements; }

// For shared memory, with `stage` the offset of a pipeline's stage. Added to the 32-bit address, it leaves `at` in a
// register through the loop; added to the index, it has each address formed again.
template <class T> TC_FUNCTION T* tc_in_stage(T* at, int stage, int elements) {
#ifdef TC_SIMULATOR
  return at + stage + elements;
#else
  const unsigned first = (unsigned)__cvta_generic_to_shared(at) + stage * (int)sizeof(T);
  return (T*)__cvta_shared_to_generic(first + elements * (int)sizeof(T));
#endif
}
