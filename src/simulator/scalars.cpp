// Votes, printing, rounding modes, and what the checks assume of foreign code.
#include <tl/scalar_runtime.h>

#include <cfenv>
#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace tl::sim {

uint32_t ballot(bool vote, uint32_t mask) {
  uint32_t offer = vote;
  across_warp(mask, &offer, "a vote", [](uint32_t lanes) {
    Thread* const* const threads = self().warp->lanes;
    uint32_t votes = 0;
    for (int i = 0; i < 32; ++i) votes |= lanes >> i & 1 ? *(uint32_t*)threads[i]->offer << i : 0;
    for (int i = 0; i < 32; ++i)
      if (lanes >> i & 1) *(uint32_t*)threads[i]->offer = votes;
  });
  return offer;
}

// Once no thread can run, the lanes at the earliest such line go on together. They may then catch up with the others.
static void converge_later(Warp& warp) {
  machine->transfers.push_back({nullptr, 0, 0, 0, [&warp] {
    auto& lanes = warp.converging;
    const int line = (*std::min_element(lanes.begin(), lanes.end(), [](Thread* a, Thread* b) { return a->line < b->line; }))->line;
    const auto first = std::stable_partition(lanes.begin(), lanes.end(), [&](Thread* lane) { return lane->line != line; });
    std::vector<Thread*> together(first, lanes.end());
    lanes.erase(first, lanes.end());
    uint32_t mask = 0;
    for (Thread* lane : together) mask |= 1u << lane->index % 32;
    for (Thread* lane : together) lane->offer_mask = mask;
    wake(together);
    if (!lanes.empty()) converge_later(warp);
  }});
}

uint32_t active_mask(int line) {
  Thread& thread = self();
  thread.line = line;
  if (thread.warp->converging.empty()) converge_later(*thread.warp);
  thread.warp->converging.push_back(&thread);
  block_until_woken("the lanes of its branch");
  return thread.offer_mask;
}

void print(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vprintf(format, values);
  va_end(values);
  fflush(stdout);
}

void set_rounding(Rounding rounding) {
  constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_UPWARD, FE_DOWNWARD};
  fesetround(modes[int(rounding)]);
}

void check_fresh_load(Address from, int bytes) {
  check_bounds(from, bytes, "read");
  synchronise_at(from.at, false);
  if (!from.name) note_global_read(from.at, bytes, self().actor(), from.alias, Read::atomic);
}

void hand_over(Address buffer) {
  if (!buffer.name) note_unseen_writes(buffer.low);
  if (!buffer.name || !machine->checks_races) return;
  const auto initialise = [](History& history) {
    if (history.write.agent < 0) history.write = {self().agent, 0, now->line};  // Step 0 precedes everything.
    history.garbage = 0;
  };
  for (int offset = buffer.low - now->shared; offset < buffer.high - now->shared; offset += 16) {
    Chunk& chunk = self().block->shadow[offset / 16];
    initialise(chunk.whole);
    for (int byte = 0; chunk.bytes && byte < 16; ++byte) initialise(chunk.bytes[byte]);
  }
}

}  // namespace tl::sim
