// The twins of the mbarriers and tensor copies of ../cuda/hopper.cuh. A copy lands as late as it may.
#include "machine.h"

namespace {

constexpr char MARK[] = "mbarrier";  // what an initialised one holds, so that overwriting it shows
constexpr int MAX_COUNT = (1 << 20) - 1;

struct TensorMap {  // as tc/runtime/simulator.py packs it
  const char* base;
  uint64_t strides[5], dims[5];
  uint32_t box[5], rank, swizzle;
};

int actor_of(const Machine& machine, const MBarrier& barrier) {
  return FIRST_MBARRIER + (&barrier - machine.mbarriers);
}

MBarrier* find_mbarrier(Machine& machine, uint32_t offset) {
  for (int n = 0; n < machine.mbarrier_count; n++)
    if (machine.mbarriers[n].offset == offset) return machine.mbarriers + n;
  return nullptr;
}

MBarrier& mbarrier_at(Thread& thread, const void* address) {
  uint32_t offset = shared_offset(thread, address, 8, 8, READ);
  read_shared(thread, offset, 8);
  MBarrier* barrier = find_mbarrier(*thread.machine, offset);
  if (!barrier || memcmp(address, MARK, 8))
    fail(thread, "illegal", "finds no mbarrier at byte %u of shared memory", offset);
  return *barrier;
}

// Once every thread has arrived, lands as many bytes as they announced, and ends the phase if that is all.
void advance(Machine& machine, MBarrier& barrier) {
  if (barrier.pending) return;
  int landed = 0, actor = actor_of(machine, barrier);
  for (; barrier.bytes > 0 && landed < barrier.inbound.size; barrier.bytes -= 16) {
    const AsyncCopy& chunk = barrier.inbound.items[landed++];
    land_copy(machine, chunk.offset, chunk.data, 16, actor);
  }
  if (landed) barrier.inbound.drop_first(landed);
  if (barrier.bytes) return;
  barrier.phase++;
  barrier.pending = barrier.expected;
  barrier.gathering.seen[actor] = ++machine.now;
  barrier.released = barrier.gathering;
}

// Starts the copy of one row of a box, whose first element is `left` bytes into a row of the tensor.
void load_row(Thread& thread, MBarrier& barrier, const TensorMap& map, const char* row, int64_t left, uint32_t offset) {
  int64_t width = map.dims[0] * map.strides[0];
  for (int64_t x = left; x < left + int64_t(map.box[0] * map.strides[0]); x += 16, offset += 16) {
    AsyncCopy& chunk = barrier.inbound.append() = {swizzled(offset, map.swizzle), 16, 0, {}};
    if (row && x >= 0 && x < width) {
      int bytes = width - x < 16 ? width - x : 16;
      check_global(thread, row + x, bytes, 16, READ);
      memcpy(chunk.data, row + x, bytes);
    }
    begin_copy(thread, chunk.offset, 16);
  }
}

}  // namespace

void tc_mbarrier_init(unsigned long long* address, int count) {
  Thread& thread = self();
  Machine& machine = *thread.machine;
  uint32_t offset = shared_offset(thread, address, 8, 8, WRITE);
  if (count < 1 || count > MAX_COUNT) fail(thread, "illegal", "makes an mbarrier for %d arrivals", count);
  begin_copy(thread, offset, 8);
  land_copy(machine, offset, MARK, 8, thread.actor());
  MBarrier* barrier = find_mbarrier(machine, offset);
  if (!barrier && machine.mbarrier_count == MAX_MBARRIERS)
    fail(thread, "illegal", "makes more than the simulator's %d mbarriers", MAX_MBARRIERS);
  if (!barrier) barrier = machine.mbarriers + machine.mbarrier_count++;
  barrier->offset = offset;
  barrier->expected = barrier->pending = count;
  barrier->phase = barrier->bytes = barrier->inbound.size = 0;
}

void tc_mbarrier_arrive_expect(unsigned long long* address, int bytes) {
  Thread& thread = self();
  MBarrier& barrier = mbarrier_at(thread, address);
  advance(*thread.machine, barrier);  // this arrival may be for the next phase
  if (!barrier.pending)
    fail(thread, "async", "is one more than the %d arrivals that an mbarrier expects", barrier.expected);
  if (bytes < 0 || barrier.bytes + bytes > MAX_COUNT)
    fail(thread, "illegal", "announces %d bytes to an mbarrier", bytes);
  barrier.bytes += bytes;
  release(thread, barrier.gathering);
  if (--barrier.pending) return;
  if (!barrier.bytes) advance(*thread.machine, barrier);
  wake_all(*thread.machine, &barrier);
}

void tc_mbarrier_arrive(unsigned long long* address) { tc_mbarrier_arrive_expect(address, 0); }

void tc_mbarrier_wait(unsigned long long* address, int parity) {
  Thread& thread = self();
  MBarrier& barrier = mbarrier_at(thread, address);
  if (parity & ~1) fail(thread, "illegal", "waits for the parity %d of an mbarrier", parity);
  while (barrier.phase % 2 == parity) {
    advance(*thread.machine, barrier);
    if (barrier.phase % 2 == parity) block(thread, "an mbarrier", &barrier);
  }
  acquire(thread, barrier.released);
}

void tc_sim_tma_load(void* to, const void* encoded, unsigned long long* address, const int* coordinates, int rank) {
  Thread& thread = self();
  MBarrier& barrier = mbarrier_at(thread, address);
  TensorMap map;
  memcpy(&map, encoded, sizeof map);
  if (int(map.rank) != rank) fail(thread, "illegal", "gives %d coordinates to a tensor map of %u axes", rank, map.rank);
  int64_t left = coordinates[0] * int64_t(map.strides[0]);
  if (left % 16) fail(thread, "misaligned", "starts a box at byte %lld of a row, no multiple of 16", (long long)left);
  uint32_t rows = 1, row_bytes = map.box[0] * map.strides[0];
  for (int axis = 1; axis < rank; axis++) rows *= map.box[axis];
  uint32_t offset = shared_offset(thread, to, uint64_t(rows) * row_bytes, map.swizzle ? 8 * map.swizzle : 128, WRITE);
  for (uint32_t n = 0; n < rows; n++) {
    const char* row = map.base;
    for (uint32_t axis = 1, rest = n; row && axis < map.rank; rest /= map.box[axis++]) {
      uint64_t index = int64_t(coordinates[axis]) + rest % map.box[axis];
      row = index < map.dims[axis] ? row + index * map.strides[axis] : nullptr;
    }
    load_row(thread, barrier, map, row, left, offset + n * row_bytes);
  }
  wake_all(*thread.machine, &barrier);
}

void require_tma_finished(Thread& thread) {
  for (int n = 0; n < thread.machine->mbarrier_count; n++)
    if (thread.machine->mbarriers[n].inbound.size)
      fail(thread, "async", "ends the block, and gives up its shared memory, with a tensor copy in flight");
}
