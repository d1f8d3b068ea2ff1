// Runs a plan's launches on a pool of threads. tc/runtime/cpu.py writes the table that describes them.
//
// A caller never waits for a worker to wake, only for tasks that one has begun. So a core that is busy with another
// library's threads costs its share of the work and no more.
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MOST_THREADS = 256, LINE = 128, STACK_BYTES = 8 << 20, HUGE_PAGE = 2 << 20, SPIN_NANOSECONDS = 200000 };
enum { METER_WORK = 1 << 21, SIGNAL_NANOSECONDS = 100000000, STEP_WORK = 8 };

typedef union { void* pointer; int64_t integer; double real; } Argument;
typedef struct { int64_t threads; size_t memory_bytes; Argument* frame; atomic_bool interrupted; } Call;

// A thread's part in a call. It begins as the `tc_meter` of base.h, from which tasks subtract their work.
typedef struct Part { long long left; bool (*ask)(struct Part*); Call* call; unsigned char* memory; int64_t due; } Part;
typedef void (*Kernel)(const Argument* arguments, int task, unsigned char* memory, Part* meter);

// Memory for one task at a time, which each thread keeps between calls.

typedef struct { size_t bytes; _Alignas(LINE) unsigned char start[]; } Memory;
static pthread_key_t memory_key;

static unsigned char* task_memory(size_t bytes) {
  Memory* memory = pthread_getspecific(memory_key);
  if (!memory || memory->bytes < bytes) {
    void* larger;
    if (posix_memalign(&larger, LINE, sizeof(Memory) + bytes)) return NULL;
    free(memory);
    memory = larger;
    memory->bytes = bytes;
    pthread_setspecific(memory_key, memory);
  }
  return memory->start;
}

// Interruption. Python runs signal handlers only on its main thread, and only when it is asked to. That thread asks
// ten times a second, and if a handler raises, every thread of the call drops its work.

static struct {
  void* (*release_gil)(void);
  void (*take_gil)(void* state);
  int (*run_handlers)(void);
  pthread_t main_thread;
  void* main_state;  // while that thread is in a call
} python;

void tc_connect(void* release_gil, void* take_gil, void* run_handlers, void* main_thread) {
  python.release_gil = release_gil;
  python.take_gil = take_gil;
  python.run_handlers = run_handlers;
  python.main_thread = (pthread_t)main_thread;
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

// A handler that forks interrupts the call in the child, which would miss the tasks that workers had begun.
static bool handlers_interrupt(void) {
  pid_t process = getpid();
  Memory* memory = pthread_getspecific(memory_key);  // a handler may make a call of its own
  pthread_setspecific(memory_key, NULL);
  python.take_gil(python.main_state);
  bool raised = python.run_handlers();
  python.main_state = python.release_gil();
  free(pthread_getspecific(memory_key));
  pthread_setspecific(memory_key, memory);
  return raised || getpid() != process;
}

static bool ask(Part* part) {
  if (!part->call->interrupted && pthread_equal(pthread_self(), python.main_thread)) {
    int64_t now = nanoseconds();
    if (part->due && now >= part->due) part->call->interrupted = handlers_interrupt();
    if (now >= part->due) part->due = nanoseconds() + SIGNAL_NANOSECONDS;
  }
  bool interrupted = part->call->interrupted;
  part->left = interrupted ? -1 : METER_WORK;
  return interrupted;
}

static inline bool goes_on(Part* part) { return part->left >= 0 || !ask(part); }

// The pool. `gate` has the number of the job, whether it may still be joined, and how many workers are in it.

#define JOB ((uint64_t)1 << 32)
#define OPEN ((uint64_t)1 << 31)
#define INSIDE (OPEN - 1)

// A thread takes its own share in order, which keeps its data in its cache from call to call, and then helps others.
typedef struct { _Alignas(LINE) _Atomic int64_t next; int64_t end; } Share;

static struct {
  _Alignas(LINE) _Atomic uint64_t gate;
  _Alignas(LINE) Kernel kernel;
  const Argument* arguments;
  Call* call;
  int threads;
  fenv_t environment;  // the caller's rounding and flushing, so that it does not matter who runs a task
  _Alignas(LINE) atomic_bool taken;
  int workers;
  atomic_int sleepers;
  pthread_mutex_t lock;
  pthread_cond_t wake;
  Share shares[MOST_THREADS];
} pool;

static void reset_pool(void) {  // also in the child of a fork, which has none of the threads
  python.main_thread = pthread_self();
  memset(&pool, 0, sizeof pool);
  pthread_mutex_init(&pool.lock, NULL);
  pthread_cond_init(&pool.wake, NULL);
}

__attribute__((constructor)) static void start(void) {
  pthread_key_create(&memory_key, free);
  pthread_atfork(NULL, NULL, reset_pool);
  reset_pool();
}

static void relax(unsigned spins) {
  if (spins % 64 == 0) sched_yield();  // whoever we wait for may need this core
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static void take_tasks(int thread, Part* part) {
  for (int n = 0; n < pool.threads; n++) {
    Share* share = &pool.shares[(thread + n) % pool.threads];
    while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end && goes_on(part)) {
      int64_t task = atomic_fetch_add_explicit(&share->next, 1, memory_order_relaxed);
      if (task < share->end) pool.kernel(pool.arguments, (int)task, part->memory, part);
    }
  }
}

// Spins for a moment, since launches come in runs, and then sleeps.
static void await_job_after(uint64_t job) {
  int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
  for (unsigned spins = 1; spins % 64 || nanoseconds() < deadline; spins++) {
    if (pool.gate / JOB != job) return;
    relax(spins);
  }
  pthread_mutex_lock(&pool.lock);
  pool.sleepers++;
  while (pool.gate / JOB == job) pthread_cond_wait(&pool.wake, &pool.lock);
  pool.sleepers--;
  pthread_mutex_unlock(&pool.lock);
}

static void* work(void* number) {
  int thread = (int)(intptr_t)number;
  for (;;) {
    uint64_t gate = pool.gate;
    while ((gate & OPEN) && !atomic_compare_exchange_weak(&pool.gate, &gate, gate + 1)) {}
    if (gate & OPEN) {
      unsigned char* memory = thread < pool.threads ? task_memory(pool.call->memory_bytes) : NULL;
      if (memory) {
        fesetenv(&pool.environment);
        take_tasks(thread, &(Part){METER_WORK, ask, pool.call, memory, 0});
      }
      pool.gate--;
    }
    await_job_after(gate / JOB);
  }
  return NULL;
}

// If the system refuses a thread, the others do its share. Signals are left to the program's own threads.
static void add_workers(int wanted) {
  sigset_t all, before;
  pthread_attr_t attributes;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  while (pool.workers < wanted && !pthread_create(&thread, &attributes, work, (void*)(intptr_t)(pool.workers + 1))) {
    pool.workers++;
  }
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void launch(Part* caller, Kernel kernel, const Argument* arguments, int64_t tasks) {
  Call* call = caller->call;
  int threads = (int)(tasks < call->threads ? tasks : call->threads);
  if (threads == 1 || atomic_exchange(&pool.taken, 1)) {  // a caller that finds the pool in use works alone
    for (int task = 0; task < tasks && goes_on(caller); task++) kernel(arguments, task, caller->memory, caller);
    return;
  }
  if (pool.workers < threads - 1) add_workers(threads - 1);
  pool.kernel = kernel;
  pool.arguments = arguments;
  pool.call = call;
  pool.threads = threads;
  fegetenv(&pool.environment);
  for (int n = 0; n < threads; n++) {
    atomic_store_explicit(&pool.shares[n].next, tasks * n / threads, memory_order_relaxed);
    pool.shares[n].end = tasks * (n + 1) / threads;
  }
  pool.gate += JOB + OPEN;
  if (pool.sleepers) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
  }
  take_tasks(0, caller);
  pool.gate &= ~OPEN;
  for (unsigned spins = 1; pool.gate & INSIDE; spins++) {
    relax(spins);
    if (spins % 1024 == 0) ask(caller);
  }
  pool.taken = 0;
}

// The table. A slot is a position in the frame: the buffers, then the scalars, then the variables of the loops.
//
//   table  = threads, memory bytes, slots given, slots in all, count, (slot, bytes) of each large new buffer..., steps
//   steps  = length in words, step...
//   step   = kernel, tasks, count, (slot, offset in bytes)...  |  0, slot, period, flag, bound, bound, steps
//   flag   = slot or -1, offset in bytes
//   bound  = constant, count, (slot, factor)...

static int64_t read_bound(const int64_t** at, const Argument* frame) {
  int64_t value = *(*at)++;
  for (int64_t count = *(*at)++; count; count--, *at += 2) value += frame[(*at)[0]].integer * (*at)[1];
  return value;
}

static void run_steps(Part* caller, const int64_t* steps) {
  const Call* call = caller->call;
  for (const int64_t *at = steps + 1, *end = at + *steps; at < end && goes_on(caller);) {
    Kernel kernel = (Kernel)(intptr_t)*at++;
    if (kernel) {
      int64_t tasks = *at++, count = *at++;
      Argument arguments[count + 1];
      for (int n = 0; n < count; n++, at += 2) arguments[n].integer = call->frame[at[0]].integer + at[1];
      launch(caller, kernel, arguments, tasks);
    } else {
      int64_t* variable = &call->frame[*at++].integer;
      int64_t period = *at++, slot = *at++, offset = *at++;
      int64_t first = read_bound(&at, call->frame), stop = read_bound(&at, call->frame);
      const char* flag = slot < 0 ? "true" : (const char*)(intptr_t)(call->frame[slot].integer + offset);
      for (*variable = first; *variable < stop && *flag && goes_on(caller); *variable += period) {
        caller->left -= STEP_WORK;
        run_steps(caller, at);
      }
      at += 1 + *at;
    }
  }
}

// Faulting in a new buffer by small pages can take longer than computing what goes in it.
static void prefer_huge_pages(uintptr_t start, size_t bytes) {
#ifdef MADV_HUGEPAGE
  uintptr_t first = (start + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE, end = (start + bytes) / HUGE_PAGE * HUGE_PAGE;
  madvise((void*)first, end - first, MADV_HUGEPAGE);
#endif
}

// Returns 0; or 1 if there was no memory for a task, in which case nothing has run; or 2 if it was interrupted. It is
// called with the GIL, and leaves the exception of a signal handler set.
int tc_run(const int64_t* table, const void* given) {
  Argument frame[table[3] + 1];
  memcpy(frame, given, table[2] * sizeof(Argument));
  Call call = {table[0] < MOST_THREADS ? table[0] : MOST_THREADS, table[1], frame, false};
  Part caller = {METER_WORK, ask, &call, task_memory(table[1]), 0};
  if (!caller.memory) return 1;
  void* state = python.release_gil();
  if (pthread_equal(pthread_self(), python.main_thread)) python.main_state = state;
  const int64_t* at = table + 5;
  for (int64_t count = table[4]; count; count--, at += 2) prefer_huge_pages(frame[at[0]].integer, at[1]);
  run_steps(&caller, at);
  python.take_gil(state);
  return call.interrupted ? 2 : 0;
}
