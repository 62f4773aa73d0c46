// Follows garbage from unwritten registers to where it decides something, and loads to their first use.
#include "machine.h"

namespace tl::sim {
namespace {

constexpr Origin UNREAD = 1;  // Garbage that is still in the register that nothing wrote.
constexpr uint8_t PATTERN[2] = {0xF5, 0xFF};  // A NaN in every float type of 16 bits or more.

Origin* shadow_of(const void* registers) { return (Origin*)registers + STACK_BYTES; }
bool is_own_register(const void* pointer) { return uint64_t((const char*)pointer - self().fibre.stack) < STACK_BYTES; }

void use_register(const void* element) {
  Thread& thread = self();
  stop_if_interrupted();
  if (thread.load.low <= element && element < thread.load.high) finish_loads(thread);
  for (const Accumulator& busy : thread.accumulators)
    if (machine->checks_races && busy.low <= element && element < busy.high)
      fail("Race on an accumulator of thread %d: a wait is missing between\nthe gemm @%d@\nand a use @%d@", thread.index, busy.line, now->line);
}

}  // namespace

Origin origin_at(int line) {
  std::vector<int>& lines = machine->origin_lines;
  const size_t place = std::find(lines.begin(), lines.end(), line) - lines.begin();
  if (place == lines.size() && place < 254) lines.push_back(line);
  return UNREAD + 1 + std::min<size_t>(place, 253);
}

bool is_garbage(const void* data, int bytes) {
  const uint8_t* const byte = (const uint8_t*)data;
  if (bytes == 1) return *byte == PATTERN[0] || *byte == PATTERN[1];
  for (int i = 0; i < bytes; ++i)
    if (byte[i] != PATTERN[i % 2]) return false;
  return true;
}

void make_garbage(void* data, int bytes) {
  for (int i = 0; i < bytes; ++i) ((uint8_t*)data)[i] = PATTERN[i % 2];
}

Origin garbage_in_registers(const void* registers, int bytes, int unit, int line) {
  const Origin* const shadow = shadow_of(registers);
  for (int i = 0; i < bytes; i += unit)
    if (shadow[i] && is_garbage((const char*)registers + i, unit)) return shadow[i] == UNREAD ? origin_at(line) : shadow[i];
  return 0;
}

bool may_hold_garbage(const void* registers, int bytes) {
  Origin any = 0;
  for (int i = 0; i < bytes; ++i) any |= shadow_of(registers)[i];
  return any;
}

void mark_registers(void* registers, int bytes, Origin origin, Sound sound) {
  memset(shadow_of(registers), origin, bytes);
  for (; origin && sound; sound &= sound - 1) shadow_of(registers)[__builtin_ctz(sound)] = 0;
}

void carry_garbage(Origin origin) {
  if (!origin) return;
  if (now->looks_ahead) return void(now->guess = origin);
  check_garbage_was_stored();
  now->garbage = origin, now->garbage_line = now->line;
}

Origin take_garbage(const void* value, int bytes) {
  check_garbage_was_stored();
  const Origin origin = std::exchange(now->garbage, 0);
  return origin ? origin : now->named_garbage && bytes >= 2 && is_garbage(value, std::min(bytes, 4)) ? now->named_garbage : 0;
}

void fail_on_garbage(Origin origin, const char* effect, int line) {
  now->garbage = 0;
  fail("Read of a buffer before anything was written there @%d@\nThe value %s, in %s @%d@",
       machine->origin_lines[origin - UNREAD - 1], effect, describe(self()).c_str(), line);
}

void check_garbage_was_stored() {
  if (now->garbage && now->garbage_line != now->line) fail_on_garbage(now->garbage, "steers the program", now->garbage_line);
}

void fail_on_register(int64_t index, int count) {
  if (now->garbage) fail_on_garbage(now->garbage, "is an index", now->garbage_line);
  fail("Index %ld is outside a thread's %d registers", index, count);
}

void declare_registers(void* registers, int bytes) {
  make_garbage(registers, bytes);
  mark_registers(registers, bytes, machine->checks_races ? UNREAD : 0);
}

void point_at_registers(void* registers, int bytes, bool forgets_garbage) {
  Thread& thread = self();
  if (forgets_garbage) mark_registers(registers, bytes, 0);
  if (thread.load.low == registers) finish_loads(thread);
  thread.pointed_low = (const char*)registers, thread.pointed_high = thread.pointed_low + bytes;
}

Sound read_registers(const void* registers, int bytes, int unit) {
  use_register(registers);
  const Origin origin = is_own_register(registers) ? garbage_in_registers(registers, bytes, unit, now->line) : 0;
  carry_garbage(origin);
  Sound sound = 0;
  for (int i = 0; origin && i < bytes; i += unit)
    if (!garbage_in_registers((const char*)registers + i, unit, unit, now->line)) sound |= all_of(unit) << i;
  return sound;
}

void finish_assignment(void* element, int bytes) {
  use_register(element);
  if (!is_own_register(element)) return;
  const Origin origin = take_garbage(element, bytes);
  if (origin) make_garbage(element, bytes);
  mark_registers(element, bytes, origin);
}

void write_registers(void* registers, const void* from, int bytes, Sound sound) {
  memcpy(registers, from, bytes);
  const Origin origin = take_garbage(from, bytes);
  if (is_own_register(registers)) mark_registers(registers, bytes, origin, sound);
}

void watch_registers(Thread& thread) {
  thread.watched_low = thread.load.low ? thread.load.low : (const char*)-1, thread.watched_high = thread.load.high;
  for (const Accumulator& busy : thread.accumulators)
    thread.watched_low = std::min(thread.watched_low, busy.low), thread.watched_high = std::max(thread.watched_high, busy.high);
}

// Loads end in order, so only the last one is followed.
void start_load(Thread& thread, const void* registers) {
  if (registers < thread.pointed_low || registers >= thread.pointed_high) return;
  finish_loads(thread);
  thread.load = {thread.pointed_low, thread.pointed_high, thread.clock[thread.agent], thread.line};
  watch_registers(thread);
}

void finish_loads(Thread& thread) {
  const QueuedLoad load = std::exchange(thread.load, {});
  if (!load.low) return;
  if (load.step != thread.clock[thread.agent]) thread.overtaken_loads[{load.step, load.line}] = thread.clock[thread.agent];
  watch_registers(thread);
}

void load_into_registers(void* registers, Address from, int bytes) {
  char word[32];
  write_registers(registers, word, bytes, load(word, from, bytes));
  if (from.name) start_load(self(), registers);
}

}  // namespace tl::sim
