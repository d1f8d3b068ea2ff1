// Barriers and exchanges between threads.
#include "machine.h"

namespace {

void join(const Machine& machine, Clock& into, const Clock& from) {
  for (int n = 0; n < FIRST_THREAD + machine.thread_count; n++)
    into.seen[n] = into.seen[n] > from.seen[n] ? into.seen[n] : from.seen[n];
}

struct Shuffle {
  unsigned long long given, taken;
  int source;
};

}  // namespace

void release(Thread& thread, Clock& into) {
  Machine& machine = *thread.machine;
  machine.uses_clocks = true;
  join(machine, into, machine.clocks[thread.index]);
  into.seen[thread.actor()] = ++machine.now;
}

void acquire(Thread& thread, const Clock& from) { join(*thread.machine, thread.machine->clocks[thread.index], from); }

void wake_all(Machine& machine, const void* awaited) {
  for (int n = 0; n < machine.thread_count; n++)
    if (machine.threads[n]->awaited == awaited) wake(*machine.threads[n]);
}

Thread** meet(Thread& thread, int size, int& arrivals, const char* name, void* operands) {
  int first = thread.index & -size;
  if (first + size > thread.machine->thread_count)
    fail(thread, "divergence", "is at %s, which takes %d threads, but the block ends before them", name, size);
  thread.operands = operands;
  if (++arrivals < size) return block(thread, name), nullptr;
  arrivals = 0;
  Thread** group = thread.machine->threads + first;
  for (int n = 0; n < size; n++) {
    Thread& other = *group[n];
    if (&other == &thread) continue;
    if (other.waiting_at != name)
      fail(thread, "divergence", "is at %s, but thread %d is at %s", name, other.index, other.waiting_at);
    wake(other);
  }
  return group;
}

Thread** meet_warp(Thread& thread, const char* name, void* operands) {
  return meet(thread, WARP, thread.machine->warp_arrivals[thread.index / WARP], name, operands);
}

void tc_sim_sync_block(int line) {
  static const char name[] = "__syncthreads";
  Thread& thread = self();
  Machine& machine = *thread.machine;
  if (machine.barrier_arrivals && machine.barrier_line != line)
    fail(thread, "divergence", "is at the barrier on line %d, but others are at the one on line %d", line,
         machine.barrier_line);
  machine.barrier_line = line;
  if (++machine.barrier_arrivals < machine.thread_count) return block(thread, name);
  machine.barrier_arrivals = 0;
  machine.last_barrier = ++machine.now;
  for (int n = 0; n < machine.thread_count; n++)
    if (n != thread.index) wake(*machine.threads[n]);
}

int tc_sim_vote(int line, int vote) {
  Machine& machine = *self().machine;
  machine.barrier_vote = vote || (machine.barrier_arrivals && machine.barrier_vote);
  // No other barrier can end, and so change the verdict, until every thread has left this one.
  if (machine.barrier_arrivals + 1 == machine.thread_count) machine.barrier_verdict = machine.barrier_vote;
  tc_sim_sync_block(line);
  return machine.barrier_verdict;
}

void tc_named_barrier(int name, int threads) {
  Thread& thread = self();
  Machine& machine = *thread.machine;
  if (name < 1 || name >= NAMED_BARRIERS || threads < WARP || threads % WARP)
    fail(thread, "illegal", "is at the named barrier %d for %d threads", name, threads);
  NamedBarrier& barrier = machine.named_barriers[name];
  if (!barrier.arrivals) barrier = {0, threads, {}};
  if (barrier.expected != threads)
    fail(thread, "divergence", "expects %d threads at the named barrier %d, but others %d",
         threads, name, barrier.expected);
  release(thread, barrier.gathering);
  if (++barrier.arrivals < threads) return block(thread, "a named barrier", &barrier);
  barrier.arrivals = 0;
  acquire(thread, barrier.gathering);
  for (int n = 0; n < machine.thread_count; n++)
    if (machine.threads[n]->awaited == &barrier) acquire(*machine.threads[n], barrier.gathering);
  wake_all(machine, &barrier);
}

void tc_sim_sync_warp() {
  Thread& thread = self();
  Thread** warp = meet_warp(thread, "__syncwarp", nullptr);
  if (!warp) return;
  Clock& common = thread.machine->clocks[thread.index];
  for (int lane = 0; lane < WARP; lane++) release(*warp[lane], common);
  for (int lane = 0; lane < WARP; lane++) acquire(*warp[lane], common);
}

unsigned long long tc_sim_shuffle_xor(unsigned long long value, int mask) {
  Thread& thread = self();
  Shuffle mine{value, 0, (thread.index ^ mask) & (WARP - 1)};
  if (Thread** warp = meet_warp(thread, "a shuffle", &mine))
    for (int lane = 0; lane < WARP; lane++) {
      Shuffle& theirs = *(Shuffle*)warp[lane]->operands;
      theirs.taken = ((Shuffle*)warp[theirs.source]->operands)->given;
    }
  return mine.taken;
}
