// The state of the simulator's run time: one block at a time, its threads as fibers on one host thread.
//
// Races are found by order, not by luck. Each shared access is stamped with its actor and the time. A block barrier
// orders everything before it; any other synchronisation hands a clock, a time for each actor, from thread to thread.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../scalar.h"
#include "twins.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr int MAX_THREADS = 1024, WARP = 32, WARPGROUP = 128, MAX_SHARED_BYTES = 256 << 10;
constexpr int MAX_MBARRIERS = 64, NAMED_BARRIERS = 16;
constexpr uintptr_t STACK_BYTES = 256 << 10;

// Actors are whatever touches shared memory.
constexpr int COPY_IN_FLIGHT = 0, FIRST_MBARRIER = 1, FIRST_WARPGROUP = FIRST_MBARRIER + MAX_MBARRIERS;
constexpr int FIRST_THREAD = FIRST_WARPGROUP + MAX_THREADS / WARPGROUP, ACTORS = FIRST_THREAD + MAX_THREADS;

using Time = uint64_t;
constexpr Time UNFINISHED = Time(1) << 46;  // this or later: an asynchronous access that has not been waited for

struct Stamp {
  uint64_t actor : 15, atomic : 1, time : 48;
};

struct Clock {
  Time seen[ACTORS];  // what the actor did before this time is ordered before the clock's owner
};

// The history of a few bytes of shared memory. With two readers, a writer differs from at least one.
struct Cell {
  Stamp writer, readers[2];
};

// Zero bytes are an empty list, and items are moved as bytes.
template <class T>
struct List {
  T* items;
  int size, capacity;

  T* begin() { return items; }
  T* end() { return items + size; }
  T& append() {
    if (size == capacity) items = (T*)realloc(items, (capacity = 2 * capacity + 8) * sizeof(T));
    return items[size++];
  }
  void drop_first(int count) { memmove(items, items + count, (size -= count) * sizeof(T)); }
};

// The first block of the launch to read a word of global memory, and the first to write it, with the bytes they used.
struct Visits {
  struct {
    uint32_t block : 28, bytes : 4;
  } reader, writer;
};

// These three are also declared in tc/runtime/simulator_abi.py.
enum : uint8_t { READABLE = 1, WRITABLE = 2 };
struct Region {
  char* data;
  uint64_t bytes;
  uint8_t* states;  // one for each byte; 0 for the gaps of a strided array
  Visits* visits;   // one for each 4 bytes; null if nothing can write the region
  int64_t origin;   // where the first element is
  const char* name;
};

struct Launch {
  void (*enter)(const char* arguments);
  const char* arguments;
  const Region* regions;
  int region_count, shared_bytes, reverse;
  uint32_t first_serial;  // blocks are numbered from 1 through all the launches of a call
  dim3 grid, block;
};

struct Fault {
  const char* kind;
  int64_t block, thread;
  char message[512];
};

struct Machine;

struct AsyncCopy {
  uint32_t offset, bytes, group;
  char data[16];
};

struct Thread {
  Machine* machine;
  void* stack_pointer;
  int index;
  dim3 position;
  const char* waiting_at;  // null unless it is blocked
  const void* awaited;     // the barrier, if there can be several
  void* operands;          // what it brings to a collective instruction
  bool finished;
  Time proxy_fence;
  uint32_t copy_groups;
  List<AsyncCopy> copies;

  int actor() const { return FIRST_THREAD + index; }
};

struct MBarrier {
  uint32_t offset;
  int expected, pending, phase;
  int64_t bytes;  // announced, less landed
  List<AsyncCopy> inbound;
  Clock gathering, released;
};

struct NamedBarrier {
  int arrivals, expected;
  Clock gathering;
};

// The real sums, while the threads' registers hold poison.
struct Accumulator {
  float* registers[WARPGROUP];
  int columns;
  uint32_t group;
  float sums[64][256];
};

struct HeldChunk {
  uint32_t offset, group;
};

struct Warpgroup {
  int arrivals, registers;
  bool fenced;
  uint32_t groups;
  List<Accumulator> accumulators;
  List<HeldChunk> operands;
};

struct Machine {
  Launch launch;
  Fault* fault;
  void* host_stack_pointer;
  dim3 block_position;
  uint32_t block_serial;
  int thread_count, finished_count;
  Thread* threads[MAX_THREADS];
  uint64_t ready[MAX_THREADS / 64];

  Time now, block_start, last_barrier;
  bool uses_clocks;
  int barrier_arrivals, barrier_line;
  bool barrier_vote, barrier_verdict;
  int warp_arrivals[MAX_THREADS / WARP];

  int mbarrier_count, spare_registers;
  MBarrier mbarriers[MAX_MBARRIERS];
  NamedBarrier named_barriers[NAMED_BARRIERS];
  Warpgroup warpgroups[MAX_THREADS / WARPGROUP];

  int cell_shift;  // a cell covers as many bytes as the narrowest access so far, and at most 4
  alignas(1024) unsigned char shared[MAX_SHARED_BYTES];
  Cell cells[MAX_SHARED_BYTES + 1];
  Clock clocks[MAX_THREADS];
};

// Stacks are aligned to their size, and each has its thread near the top, staggered so as to spread over the cache.
inline Thread& thread_of_stack(uintptr_t address) {
  uintptr_t stagger = address / STACK_BYTES % 64 * 64;
  return *(Thread*)((address | (STACK_BYTES - 1)) + 1 - 256 - stagger);
}
static_assert(sizeof(Thread) <= 256);

inline Thread& self() { return thread_of_stack(uintptr_t(__builtin_frame_address(0))); }

// fibers.cpp
[[noreturn]] __attribute__((format(printf, 3, 4))) void fail(Thread&, const char* kind, const char* format, ...);
void block(Thread&, const char* waiting_at, const void* awaited = nullptr);
void wake(Thread&);

// sync.cpp
void release(Thread&, Clock& into);
void acquire(Thread&, const Clock& from);
void wake_all(Machine&, const void* awaited);
// Waits for the `size` threads of an aligned group. The last to come gets them and works for all; the rest get null.
Thread** meet(Thread&, int size, int& arrivals, const char* name, void* operands);
Thread** meet_warp(Thread&, const char* name, void* operands);

// memory.cpp
enum Access { READ, WRITE, ATOMIC };
void check_global(Thread&, const void* address, uint64_t bytes, unsigned alignment, Access);
uint32_t shared_offset(Thread&, const void* address, uint64_t bytes, unsigned alignment, Access);
void read_shared(Thread&, uint32_t offset, uint32_t bytes);
void read_operand(Thread&, uint32_t offset, Stamp);
void end_operand_read(Machine&, uint32_t offset, Stamp);
void begin_copy(Thread&, uint32_t offset, uint32_t bytes);
void land_copy(Machine&, uint32_t offset, const void* data, uint32_t bytes, int actor);

inline Stamp stamp_of(const Thread& thread) { return {uint64_t(thread.actor()), 0, thread.machine->now}; }

// async_copy.cpp
void land_all_copies(Thread&);

// mbarrier.cpp
inline uint32_t swizzled(uint32_t offset, uint32_t swizzle) {
  return swizzle ? offset ^ (offset / 128 & (swizzle / 16 - 1)) * 16 : offset;
}
void require_tma_finished(Thread&);

// wgmma.cpp
void reset_warpgroups(Machine&);
void require_wgmma_finished(Thread&);
