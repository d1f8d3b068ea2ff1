// The twins of ../cuda/async_copy.cuh. A copy lands as late as it may, and until then nobody may touch its target.
#include "machine.h"

void tc_sim_copy_async(void* to, const void* from, int bytes, bool wanted) {
  Thread& thread = self();
  AsyncCopy copy{shared_offset(thread, to, bytes, bytes, WRITE), uint32_t(bytes), thread.copy_groups, {}};
  if (wanted) {
    check_global(thread, from, bytes, bytes, READ);
    memcpy(copy.data, from, bytes);
  }
  begin_copy(thread, copy.offset, bytes);
  thread.copies.append() = copy;
}

void tc_copy_async_commit() { self().copy_groups++; }

void tc_sim_copy_async_wait(int pending) {
  Thread& thread = self();
  int landed = 0;
  for (const AsyncCopy& copy : thread.copies) {
    if (thread.copy_groups - copy.group <= unsigned(pending)) break;
    land_copy(*thread.machine, copy.offset, copy.data, copy.bytes, thread.actor());
    landed++;
  }
  if (landed) thread.copies.drop_first(landed);
}

void land_all_copies(Thread& thread) {
  thread.copy_groups++;
  if (thread.copies.size) tc_sim_copy_async_wait(0);
}
