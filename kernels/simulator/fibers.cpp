// Runs a launch. A thread runs until it must wait, and then hands the processor straight to the first that is ready.
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#include "machine.h"

// Saves what a call must preserve, and resumes another stack. swapcontext would add a system call.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* load) __asm__("tc_switch_stack");

#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
__asm__(R"(
  .text
  .p2align 4
tc_switch_stack:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
__asm__(R"(
  .text
  .p2align 4
tc_switch_stack:
  sub sp, sp, #160
  stp x19, x20, [sp, #0]
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0]
  ldp x21, x22, [sp, #16]
  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]
  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
#else
#error "the simulator runs on x86-64 and arm64"
#endif

namespace {

// A thread's place in the order of running, and the other way round.
int turn(const Machine& machine, int index) {
  return machine.launch.reverse ? machine.thread_count - 1 - index : index;
}

dim3 unflatten(int64_t index, dim3 extent) {
  return {unsigned(index % extent.x), unsigned(index / extent.x % extent.y), unsigned(index / extent.x / extent.y)};
}

// Takes the first thread that is ready; when there is none, the host goes on.
void* next_stack(Machine& machine) {
  for (int word = 0; 64 * word < machine.thread_count; word++)
    if (uint64_t ready = machine.ready[word]) {
      machine.ready[word] = ready & (ready - 1);
      return machine.threads[turn(machine, 64 * word + __builtin_ctzll(ready))]->stack_pointer;
    }
  return machine.host_stack_pointer;
}

void run_thread() {
  Thread& thread = self();
  thread.machine->launch.enter(thread.machine->launch.arguments);
  land_all_copies(thread);
  if (++thread.machine->finished_count == thread.machine->thread_count) {
    require_tma_finished(thread);
    require_wgmma_finished(thread);
  }
  thread.finished = true;
  switch_stack(&thread.stack_pointer, next_stack(*thread.machine));
}

void start(Thread& thread) {
  void** frame = (void**)&thread - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof(void*));
  frame[RETURN_WORD] = (void*)run_thread;
  thread.stack_pointer = frame;
  thread.finished = false;
  thread.copies.size = 0;
  wake(thread);
}

// Nobody can run. Says where the threads are, a run of like ones at a time.
void report_if_stuck(Machine& machine) {
  Fault& fault = *machine.fault;
  bool some_finished = false, some_in_step = false;
  for (int n = machine.thread_count; n--;) {
    const Thread& thread = *machine.threads[n];
    some_finished |= thread.finished;
    some_in_step |= !thread.finished && !thread.awaited;
    if (!thread.finished) fault.thread = n, fault.kind = "deadlock";
  }
  if (!fault.kind) return;
  if (some_finished && some_in_step) fault.kind = "divergence";
  size_t used = snprintf(fault.message, sizeof fault.message, "waits for ever");
  for (int first = 0, last = 0; first < machine.thread_count && used < sizeof fault.message; first = ++last) {
    const char* place = machine.threads[first]->waiting_at;
    while (last + 1 < machine.thread_count && machine.threads[last + 1]->waiting_at == place) last++;
    used += snprintf(fault.message + used, sizeof fault.message - used, "; threads %d to %d %s%s", first, last,
                     place ? "are at " : "have finished", place ? place : "");
  }
}

void run_block(Machine& machine, int64_t block) {
  machine.fault->block = block;
  machine.block_serial = machine.launch.first_serial + block;
  machine.block_position = unflatten(block, machine.launch.grid);
  machine.block_start = machine.last_barrier = ++machine.now;
  machine.finished_count = machine.barrier_arrivals = machine.mbarrier_count = 0;
  for (NamedBarrier& barrier : machine.named_barriers) barrier.arrivals = 0;
  reset_warpgroups(machine);
  memset(machine.warp_arrivals, 0, sizeof machine.warp_arrivals);
  memset(machine.ready, 0, sizeof machine.ready);
  for (int n = 0; n < machine.thread_count; n++) start(*machine.threads[n]);
  switch_stack(&machine.host_stack_pointer, next_stack(machine));
  if (!machine.fault->kind) report_if_stuck(machine);
}

}  // namespace

void fail(Thread& thread, const char* kind, const char* format, ...) {
  Fault& fault = *thread.machine->fault;
  fault.kind = kind;
  fault.thread = thread.index;
  va_list values;
  va_start(values, format);
  vsnprintf(fault.message, sizeof fault.message, format, values);
  va_end(values);
  switch_stack(&thread.stack_pointer, thread.machine->host_stack_pointer);  // the fibers are simply abandoned
  __builtin_unreachable();
}

void block(Thread& thread, const char* waiting_at, const void* awaited) {
  thread.waiting_at = waiting_at;
  thread.awaited = awaited;
  switch_stack(&thread.stack_pointer, next_stack(*thread.machine));
}

void wake(Thread& thread) {
  int place = turn(*thread.machine, thread.index);
  thread.machine->ready[place / 64] |= uint64_t(1) << place % 64;
  thread.waiting_at = nullptr;
  thread.awaited = nullptr;
}

dim3 tc_sim_position(int which) {
  const Thread& thread = self();
  const Machine& machine = *thread.machine;
  if (which == 0) return thread.position;
  return which == 1 ? machine.block_position : which == 2 ? machine.launch.block : machine.launch.grid;
}

// Only the pages that get used cost memory. Returns null if there is no room.
EXPORT Machine* tc_sim_create() {
  size_t bytes = sizeof(Machine) + (MAX_THREADS + 1) * STACK_BYTES;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
#ifdef MADV_NOHUGEPAGE
  madvise(memory, bytes, MADV_NOHUGEPAGE);
#endif
  Machine* machine = (Machine*)memory;
  for (int n = 0; n < MAX_THREADS; n++)
    machine->threads[n] = &thread_of_stack(uintptr_t(machine + 1) + (n + 1) * STACK_BYTES);
  return machine;
}

// Stops at the first fault, which then has a `kind`.
EXPORT void tc_sim_run(Machine* machine, const Launch* launch, Fault* fault) {
  machine->launch = *launch;
  machine->fault = fault;
  machine->thread_count = launch->block.x * launch->block.y * launch->block.z;
  machine->uses_clocks = false;
  machine->cell_shift = 2;
  memset(machine->cells, 0, (launch->shared_bytes / 4 + 1) * sizeof(Cell));
  memset(machine->shared, 0xff, launch->shared_bytes);
  for (int n = 0; n < machine->thread_count; n++) {
    Thread& thread = *machine->threads[n];
    thread.machine = machine;
    thread.index = n;
    thread.position = unflatten(n, launch->block);
  }
  int64_t blocks = int64_t(launch->grid.x) * launch->grid.y * launch->grid.z;
  for (int64_t n = 0; n < blocks && !fault->kind; n++) run_block(*machine, launch->reverse ? blocks - 1 - n : n);
}
