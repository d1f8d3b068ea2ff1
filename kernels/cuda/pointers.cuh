// With `elements` a constant once loops are unrolled, it becomes the instruction's own offset. Added to the index
// instead, it often costs an addition and a widening for each access.
template <class T> TC_FUNCTION T* tc_beyond(T* at, long long elements) { return at + elements; }
