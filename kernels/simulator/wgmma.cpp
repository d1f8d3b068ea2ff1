// The twins of the warpgroup instructions of ../cuda/hopper.cuh. From a product until its wait, the operands may not be
// overwritten, and the accumulators hold NaN.
#include "machine.h"

namespace {

constexpr unsigned POISON = 0x7fdead00;
constexpr int DEPTH = 16, ROWS = 64, REGISTER_FILE = 65536;

struct Product {
  float* d;
  const unsigned* a_registers;
  uint64_t a, b;
};

Warpgroup& warpgroup_of(Thread& thread) { return thread.machine->warpgroups[thread.index / WARPGROUP]; }

Thread** meet_warpgroup(Thread& thread, const char* name, void* operands = nullptr) {
  return meet(thread, WARPGROUP, warpgroup_of(thread).arrivals, name, operands);
}

Stamp held_by(const Thread& thread, uint32_t group) {
  return {uint64_t(FIRST_WARPGROUP + thread.index / WARPGROUP), 0, UNFINISHED + group};
}

// Calls visit(register, sum) for each element.
template <class Visit>
void each_element(Accumulator& accumulator, Visit visit) {
  for (int n = 0; n < WARPGROUP; n++)
    for (int r = 0; r < accumulator.columns / 2; r++) {
      int row = n / WARP * 16 + n % WARP / 4 + r / 2 % 2 * 8, column = r / 4 * 8 + n % 4 * 2 + r % 2;
      visit(accumulator.registers[n][r], accumulator.sums[row][column]);
    }
}

Accumulator& take_accumulator(Thread& thread, Thread** threads, int columns) {
  Warpgroup& warpgroup = warpgroup_of(thread);
  for (Accumulator& held : warpgroup.accumulators)
    if (held.registers[0] == ((Product*)threads[0]->operands)->d && held.columns == columns) return held;
  if (!warpgroup.fenced) fail(thread, "async", "starts a wgmma with no wgmma fence before it");
  Accumulator& taken = warpgroup.accumulators.append();
  taken.columns = columns;
  for (int n = 0; n < WARPGROUP; n++) taken.registers[n] = ((Product*)threads[n]->operands)->d;
  each_element(taken, [](float& reg, float& sum) { sum = reg, reg = tc_float_from_bits(POISON); });
  return taken;
}

float widen(uint16_t bits, bool bfloat16) { return bfloat16 ? tc_bfloat16_to_float(bits) : tc_half_to_float(bits); }

// Reads an operand into values[k][mn].
void fetch(Thread** threads, uint64_t descriptor, int extent, bool transposed, bool bfloat16, float values[][256]) {
  Thread& first = *threads[0];
  Warpgroup& warpgroup = warpgroup_of(first);
  uint32_t start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  uint32_t stride = (descriptor >> 32 & 0x3fff) * 16, swizzle = 256 >> (descriptor >> 62);
  if (swizzle == 256 || swizzled(start, swizzle) != start)
    fail(first, "misaligned", "gives wgmma an operand at byte %u, which is not in the first row of a swizzled tile",
         start);
  for (int mn = 0; mn < extent; mn += transposed ? 8 : 1)
    for (int k = 0; k < DEPTH; k += transposed ? 1 : 8) {
      uint32_t row = transposed ? k : mn, along = 2 * (transposed ? mn : k);
      uint32_t place = start + row / 8 * stride + row % 8 * swizzle + along % swizzle + along / swizzle * leading;
      const uint16_t* chunk = (const uint16_t*)(first.machine->shared + swizzled(place, swizzle));
      uint32_t offset = shared_offset(first, chunk, 16, 16, READ);
      // Every thread must have waited for the operand. Two stand for all.
      read_operand(first, offset, held_by(first, warpgroup.groups));
      read_operand(*threads[WARPGROUP - 1], offset, held_by(first, warpgroup.groups));
      warpgroup.operands.append() = {offset, warpgroup.groups};
      for (int n = 0; n < 8; n++) (transposed ? values[k][mn + n] : values[k + n][mn]) = widen(chunk[n], bfloat16);
    }
}

// The same for an A in registers.
void gather(Thread** threads, bool bfloat16, float values[][256]) {
  for (int n = 0; n < WARPGROUP; n++)
    for (int r = 0; r < 4; r++) {
      unsigned pair = ((Product*)threads[n]->operands)->a_registers[r];
      int row = n / WARP * 16 + n % WARP / 4 + r % 2 * 8, k = r / 2 * 8 + n % 4 * 2;
      values[k][row] = widen(pair, bfloat16);
      values[k + 1][row] = widen(pair >> 16, bfloat16);
    }
}

}  // namespace

void tc_sim_wgmma_fence() {
  if (meet_warpgroup(self(), "a wgmma fence")) warpgroup_of(self()).fenced = true;
}

void tc_sim_wgmma(float* d, int columns, bool bfloat16, const unsigned* a_registers, unsigned long long a,
                  bool a_transposed, unsigned long long b, bool b_transposed) {
  Thread& thread = self();
  Product mine{d, a_registers, a, b};
  Thread** threads = meet_warpgroup(thread, "a wgmma", &mine);
  if (!threads) return;
  for (int n = 0; n < WARPGROUP; n++)
    if (const Product* theirs = (Product*)threads[n]->operands; theirs->a != a || theirs->b != b)
      fail(thread, "divergence", "gives wgmma other descriptors than thread %d does", threads[n]->index);
  float left[DEPTH][256], right[DEPTH][256];
  if (a_registers) gather(threads, bfloat16, left);
  else fetch(threads, a, ROWS, a_transposed, bfloat16, left);
  fetch(threads, b, columns, b_transposed, bfloat16, right);
  Accumulator& accumulator = take_accumulator(thread, threads, columns);
  accumulator.group = warpgroup_of(thread).groups;
  for (int row = 0; row < ROWS; row++)
    for (int column = 0; column < columns; column++) {
      float sum = 0;
      for (int k = 0; k < DEPTH; k++) sum += left[k][row] * right[k][column];
      accumulator.sums[row][column] += sum;
    }
}

void tc_wgmma_commit() {
  if (meet_warpgroup(self(), "a wgmma commit")) warpgroup_of(self()).groups++;
}

void tc_sim_wgmma_wait(int pending) {
  Thread& thread = self();
  Machine& machine = *thread.machine;
  Thread** threads = meet_warpgroup(thread, "a wgmma wait");
  if (!threads) return;
  Warpgroup& warpgroup = warpgroup_of(thread);
  auto finished = [&](uint32_t group) { return warpgroup.groups - group > unsigned(pending); };

  int released = 0;
  for (const HeldChunk& chunk : warpgroup.operands)
    if (finished(chunk.group)) end_operand_read(machine, chunk.offset, held_by(thread, chunk.group)), released++;
  if (released) warpgroup.operands.drop_first(released);
  Time now = ++machine.now;
  machine.uses_clocks = true;
  for (int n = 0; n < WARPGROUP; n++) machine.clocks[threads[n]->index].seen[held_by(thread, 0).actor] = now;

  List<Accumulator>& accumulators = warpgroup.accumulators;
  for (int n = accumulators.size; n--;) {
    if (!finished(accumulators.items[n].group)) continue;
    each_element(accumulators.items[n], [&](float& reg, float& sum) {
      if (tc_bits_of_float(reg) != POISON)
        fail(thread, "async", "its warpgroup wrote an accumulator before the wgmma wait");
      reg = sum;
    });
    if (n != --accumulators.size) accumulators.items[n] = accumulators.items[accumulators.size];
    warpgroup.fenced = false;
  }
}

void tc_sim_set_registers(int count, bool grow) {
  Thread& thread = self();
  Machine& machine = *thread.machine;
  if (!meet_warpgroup(thread, "setmaxnreg")) return;
  int more = count - warpgroup_of(thread).registers;
  if (count % 8 || count < 24 || count > 256 || (grow ? more < 0 : more > 0))
    fail(thread, "illegal", "%s its registers from %d to %d", grow ? "grows" : "shrinks", count - more, count);
  while (more > machine.spare_registers) block(thread, "a claim for registers", &machine.spare_registers);
  machine.spare_registers -= more;
  warpgroup_of(thread).registers = count;
  wake_all(machine, &machine.spare_registers);
}

// A block is taken to start with all the registers that it can have.
void reset_warpgroups(Machine& machine) {
  int registers = REGISTER_FILE / machine.thread_count & -8;
  machine.spare_registers = 0;
  for (Warpgroup& warpgroup : machine.warpgroups) {
    warpgroup.arrivals = warpgroup.groups = warpgroup.accumulators.size = warpgroup.operands.size = 0;
    warpgroup.fenced = false;
    warpgroup.registers = registers < 256 ? registers : 256;
  }
}

void require_wgmma_finished(Thread& thread) {
  for (const Warpgroup& warpgroup : thread.machine->warpgroups)
    if (warpgroup.operands.size) fail(thread, "async", "ends the block with a wgmma that nothing waited for");
}
