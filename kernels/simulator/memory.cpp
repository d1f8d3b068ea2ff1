// Checks each access before it happens. Kernels are built with a sanitizer's instrumentation, whose calls end here.
#include <dlfcn.h>
#include <stdio.h>

#include "machine.h"

#define HOT inline __attribute__((always_inline))
#define COLD __attribute__((noinline, cold))

namespace {

constexpr const char* VERBS[] = {"reads", "writes", "updates"};
constexpr int64_t NEAR = 1 << 20;  // an address this close to an array was probably meant for it

// ---- Global memory ----

// Finds what is wrong with an access that the quick test did not pass.
COLD void reject(Thread& thread, const char* address, uint64_t bytes, unsigned alignment, Access access) {
  const Launch& launch = thread.machine->launch;
  Dl_info constant, kernel;
  if (access == READ && dladdr(address, &constant) && dladdr((void*)launch.enter, &kernel) &&
      constant.dli_fbase == kernel.dli_fbase)
    return;

  Region shared{(char*)thread.machine->shared, uint64_t(launch.shared_bytes), nullptr, nullptr, 0, "shared memory"};
  auto distance = [address](const Region& region) {
    return address < region.data ? region.data - address : address - region.data - int64_t(region.bytes);
  };
  const Region* region = launch.regions;  // the last region has the arguments, at which no pointer is aimed
  for (int n = 1; n < launch.region_count - 1; n++)
    if (distance(launch.regions[n]) < distance(*region)) region = launch.regions + n;
  if (distance(shared) < distance(*region) && distance(shared) < NEAR) region = &shared;

  int64_t offset = address - region->data;
  char what[256];
  snprintf(what, sizeof what, "%s %llu bytes at byte %lld of %s", VERBS[access], (unsigned long long)bytes,
           (long long)(offset - region->origin), region->name);
  if (offset < 0 || offset + bytes > region->bytes)
    fail(thread, "out-of-bounds", "%s, which covers bytes %lld:%lld", what, (long long)-region->origin,
         (long long)(region->bytes - region->origin));
  if (uintptr_t(address) % alignment)
    fail(thread, "misaligned", "%s, at an address that is %u past a multiple of %u", what,
         unsigned(uintptr_t(address) % alignment), alignment);
  if (!region->states) fail(thread, "out-of-bounds", "%s, where global memory is needed", what);
  uint8_t allowed = READABLE | WRITABLE;
  for (uint64_t n = 0; n < bytes; n++) {
    if (!region->states[offset + n]) fail(thread, "out-of-bounds", "%s, between its elements", what);
    allowed &= region->states[offset + n];
  }
  if (access != READ && !(allowed & WRITABLE)) fail(thread, "read-only", "%s, which is an input", what);
  fail(thread, "uninitialised", "%s, which nothing has written", what);
}

// Whether the states that a `Word` covers allow the access; if so, records it.
template <class Word>
HOT bool admit(uint8_t* states, Access access) {
  constexpr Word ones = Word(~Word(0)) / 0xff;
  Word needed = ones * (access == READ ? READABLE : access == WRITE ? WRITABLE : READABLE | WRITABLE), word;
  memcpy(&word, states, sizeof word);
  if ((word & needed) != needed) return false;
  if (access == WRITE) memset(states, READABLE | WRITABLE, sizeof word);
  return true;
}

HOT bool admit(uint8_t* states, uint64_t bytes, Access access) {
  if (bytes == 4) return admit<uint32_t>(states, access);
  uint64_t done = 0;
  while (done + 8 <= bytes && admit<uint64_t>(states + done, access)) done += 8;
  while (done < bytes && admit<uint8_t>(states + done, access)) done++;
  return done == bytes;
}

// Nothing orders the blocks of a launch. Two may write one element, as a scatter can, but none may read another's.
void visit(Thread& thread, const Region& region, uint64_t offset, uint64_t bytes, Access access) {
  const uint32_t first = thread.machine->launch.first_serial, block = thread.machine->block_serial;
  for (uint64_t at = offset, end = offset + bytes; at < end; at = (at | 3) + 1) {
    Visits& visits = region.visits[at / 4];
    unsigned used = ((end - at < 4 ? (1 << (end - at)) - 1 : 15) << at % 4) & 15;
    auto &own = access == READ ? visits.reader : visits.writer, &other = access == READ ? visits.writer : visits.reader;
    if (other.block >= first && other.block != block && other.bytes & used)
      fail(thread, "race", "%s byte %lld of %s, which block %u %s in the same launch", VERBS[access],
           (long long)(at - region.origin), region.name, other.block - first, access == READ ? "wrote" : "read");
    if (own.block < first) own = {block, 0};
    if (own.block == block) own.bytes |= used;
  }
}

HOT void touch_global(Thread& thread, const void* address, uint64_t bytes, unsigned alignment, Access access) {
  const Launch& launch = thread.machine->launch;
  for (const Region* region = launch.regions; region < launch.regions + launch.region_count; region++) {
    uint64_t offset = (const char*)address - region->data;
    if (offset >= region->bytes) continue;
    bool fits = offset + bytes <= region->bytes && !(uintptr_t(address) & (alignment - 1));
    if (!fits || !admit(region->states + offset, bytes, access)) break;
    if (region->visits) visit(thread, *region, offset, bytes, access);
    return;
  }
  reject(thread, (const char*)address, bytes, alignment, access);
}

// ---- Shared memory ----

HOT bool precedes(Stamp earlier, const Thread& thread) {
  const Machine& machine = *thread.machine;
  return earlier.time < machine.last_barrier || earlier.actor == thread.actor() ||
         (machine.uses_clocks && earlier.time < machine.clocks[thread.index].seen[earlier.actor]);
}

[[noreturn]] COLD void report_race(Thread& thread, const Cell* cell, Access access, Stamp other, const char* deed) {
  int offset = int(cell - thread.machine->cells) << thread.machine->cell_shift, actor = other.actor;
  char who[32] = "an asynchronous copy";
  if (actor >= FIRST_THREAD) snprintf(who, sizeof who, "thread %d", actor - FIRST_THREAD);
  else if (actor >= FIRST_WARPGROUP) snprintf(who, sizeof who, "a wgmma of warpgroup %d", actor - FIRST_WARPGROUP);
  bool unfinished = other.time >= UNFINISHED;
  fail(thread, unfinished ? "async" : "race", "%s byte %d of shared memory, which %s %s with no %s in between",
       VERBS[access], offset, who, deed, unfinished ? "wait" : "barrier");
}

COLD void halve_cells(Machine& machine) {
  for (int n = machine.launch.shared_bytes >> --machine.cell_shift; n > 0; n--) machine.cells[n] = machine.cells[n / 2];
}

struct Cells {
  Cell *first, *last;
  HOT Cells(Machine& machine, uint32_t offset, uint32_t bytes) {
    while ((offset | bytes) & ((1 << machine.cell_shift) - 1)) halve_cells(machine);
    first = machine.cells + (offset >> machine.cell_shift);
    last = first + (bytes >> machine.cell_shift);
  }
  Cell* begin() const { return first; }
  Cell* end() const { return last; }
};

HOT void require_written(Thread& thread, const Cell& cell, Access access) {
  const Machine& machine = *thread.machine;
  if (cell.writer.time < machine.block_start)
    fail(thread, "uninitialised", "%s byte %d of shared memory, which nothing has written yet (is a barrier missing?)",
         VERBS[access], int(&cell - machine.cells) << machine.cell_shift);
}

HOT void record_read(Thread& thread, uint32_t offset, uint32_t bytes, Stamp stamp) {
  for (Cell& cell : Cells(*thread.machine, offset, bytes)) {
    require_written(thread, cell, READ);
    if (!precedes(cell.writer, thread)) report_race(thread, &cell, READ, cell.writer, "wrote");
    bool superseded = cell.readers[0].actor == stamp.actor || precedes(cell.readers[0], thread);
    cell.readers[superseded ? 0 : 1] = stamp;
  }
}

HOT void record_write(Thread& thread, uint32_t offset, uint32_t bytes, Stamp stamp) {
  Access access = stamp.atomic ? ATOMIC : WRITE;
  for (Cell& cell : Cells(*thread.machine, offset, bytes)) {
    if (stamp.atomic) require_written(thread, cell, access);
    if (!precedes(cell.writer, thread) && !(stamp.atomic && cell.writer.atomic))
      report_race(thread, &cell, access, cell.writer, "wrote");
    for (Stamp reader : cell.readers)
      if (!precedes(reader, thread)) report_race(thread, &cell, access, reader, "read");
    cell = {stamp, {}};
  }
}

// ---- Any access ----

HOT void touch(const void* address, uint64_t bytes, unsigned alignment, Access access) {
  uintptr_t stack = uintptr_t(__builtin_frame_address(0));
  if ((uintptr_t(address) ^ stack) < STACK_BYTES) return;  // a register
  Thread& thread = thread_of_stack(stack);
  Machine& machine = *thread.machine;
  uint64_t offset = (const unsigned char*)address - machine.shared, size = machine.launch.shared_bytes;
  if (offset >= size) return touch_global(thread, address, bytes, alignment, access);
  if (offset + bytes > size || offset & (alignment - 1))
    return reject(thread, (const char*)address, bytes, alignment, access);
  Stamp stamp{uint64_t(thread.actor()), access == ATOMIC, machine.now};
  access == READ ? record_read(thread, offset, bytes, stamp) : record_write(thread, offset, bytes, stamp);
}

struct SourceLine {
  const char* file;
  uint32_t line;
};

}  // namespace

void check_global(Thread& thread, const void* address, uint64_t bytes, unsigned alignment, Access access) {
  touch_global(thread, address, bytes, alignment, access);
}

uint32_t shared_offset(Thread& thread, const void* address, uint64_t bytes, unsigned alignment, Access access) {
  int64_t offset = (const unsigned char*)address - thread.machine->shared, size = thread.machine->launch.shared_bytes;
  if (offset < 0 || offset + int64_t(bytes) > size)
    fail(thread, "out-of-bounds", "%s %d bytes at byte %lld of shared memory, which covers bytes 0:%d", VERBS[access],
         int(bytes), (long long)offset, int(size));
  if (offset & (alignment - 1))
    fail(thread, "misaligned", "%s %d bytes at byte %d of shared memory, which is not a multiple of %u", VERBS[access],
         int(bytes), int(offset), alignment);
  return offset;
}

void read_shared(Thread& thread, uint32_t offset, uint32_t bytes) {
  record_read(thread, offset, bytes, stamp_of(thread));
}

// wgmma reads 16 bytes through the asynchronous proxy, which sees a thread's stores only after a fence.
void read_operand(Thread& thread, uint32_t offset, Stamp stamp) {
  record_read(thread, offset, 16, stamp);
  for (const Cell& cell : Cells(*thread.machine, offset, 16)) {
    int writer = cell.writer.actor - FIRST_THREAD;
    if (writer < 0 || cell.writer.time < thread.machine->threads[writer]->proxy_fence) continue;
    fail(thread, "async", "has wgmma read byte %u of shared memory, which thread %d wrote with no proxy fence after it",
         offset, writer);
  }
}

void end_operand_read(Machine& machine, uint32_t offset, Stamp stamp) {
  for (Cell& cell : Cells(machine, offset, 16))
    for (Stamp& reader : cell.readers)
      if (reader.actor == stamp.actor && reader.time == stamp.time) reader.time = machine.now;
}

void begin_copy(Thread& thread, uint32_t offset, uint32_t bytes) {
  record_write(thread, offset, bytes, {COPY_IN_FLIGHT, 0, UNFINISHED});
}

void land_copy(Machine& machine, uint32_t offset, const void* data, uint32_t bytes, int actor) {
  memcpy(machine.shared + offset, data, bytes);
  for (Cell& cell : Cells(machine, offset, bytes)) cell.writer = {uint64_t(actor), 0, machine.now};
}

unsigned char* tc_shared_memory() { return self().machine->shared; }
unsigned tc_shared_address(const void* pointer) { return (const unsigned char*)pointer - self().machine->shared; }
void tc_fence_async_proxy() { self().proxy_fence = ++self().machine->now; }

void tc_sim_copy(void* to, const void* from, int bytes) {
  touch(from, bytes, bytes, READ);
  touch(to, bytes, bytes, WRITE);
  memcpy(to, from, bytes);
}

unsigned long long tc_sim_atomic_load(void* address, int bytes) {
  touch(address, bytes, bytes, ATOMIC);
  unsigned long long value = 0;
  memcpy(&value, address, bytes);
  return value;
}

void tc_sim_atomic_store(void* address, int bytes, unsigned long long value) { memcpy(address, &value, bytes); }

#define HOOKS(bytes)                                                                               \
  EXPORT void __tsan_read##bytes(void* address) { touch(address, bytes, bytes, READ); }            \
  EXPORT void __tsan_write##bytes(void* address) { touch(address, bytes, bytes, WRITE); }          \
  EXPORT void __tsan_unaligned_read##bytes(void* address) { __tsan_read_range(address, bytes); }   \
  EXPORT void __tsan_unaligned_write##bytes(void* address) { __tsan_write_range(address, bytes); }

EXPORT void __tsan_read_range(const void* address, size_t bytes) { touch(address, bytes, 1, READ); }
EXPORT void __tsan_write_range(void* address, size_t bytes) { touch(address, bytes, 1, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

EXPORT void __tsan_init() {}
EXPORT void __tsan_func_entry(void*) {}
EXPORT void __tsan_func_exit() {}

void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  if (bytes) __tsan_read_range(from, bytes), __tsan_write_range(to, bytes);
  return memmove(to, from, bytes);
}

EXPORT void* __tsan_memmove(void* to, const void* from, size_t bytes) { return __tsan_memcpy(to, from, bytes); }

void* __tsan_memset(void* to, int byte, size_t bytes) {
  if (bytes) __tsan_write_range(to, bytes);
  return memset(to, byte, bytes);
}

EXPORT void __ubsan_handle_out_of_bounds(const SourceLine* where, uintptr_t) {
  fail(self(), "out-of-bounds", "leaves a register array on line %u", where->line);
}

EXPORT void __ubsan_handle_divrem_overflow(const SourceLine* where, uintptr_t, uintptr_t) {
  fail(self(), "illegal", "divides an integer by zero on line %u", where->line);
}
