// Loads and stores, with checks of bounds, alignment, initialisation and races.
#include "machine.h"

namespace tl::sim {
namespace {

const char* name_at(const Block& block, int offset) {
  const auto after = block.names.upper_bound(offset);
  return after == block.names.begin() ? "shared memory" : std::prev(after)->second;
}

std::string agent_name(const Block& block, int agent) {
  const int threads = block.threads.size();
  return agent >= threads * int(block.cluster->blocks.size()) ? "the copy engine" : "thread " + std::to_string(agent % threads);
}

bool is_ordered(const Event& earlier, const Actor& actor) {
  return earlier.agent < 0 || (size_t(earlier.agent) < actor.clock->size() && earlier.step <= (*actor.clock)[earlier.agent]);
}

[[noreturn]] void race(const Block& block, int offset, const Event& earlier, const char* did, const Actor& actor, const char* does, const char* missing) {
  fail("Race on `%s`, at byte %d of shared memory: %s is missing between\n%s by %s @%d@\nand %s by %s @%d@", name_at(block, offset), offset, missing,
       did, agent_name(block, earlier.agent).c_str(), earlier.line, does, agent_name(block, actor.event.agent).c_str(), actor.event.line);
}

template <class Visit> void for_histories(Block& block, int offset, int bytes, bool overwrites, Visit visit) {
  if (offset < 0 || size_t(offset + bytes) > block.shadow.size() * 16) fail("An access at byte %d is outside the block's shared memory", offset);
  if (!machine->checks_races) return;
  for (const int end = offset + bytes; offset < end;) {
    Chunk& chunk = block.shadow[offset / 16];
    const int stop = std::min(end, offset / 16 * 16 + 16);
    const bool is_whole = stop - offset == 16;
    if (!chunk.bytes && !is_whole) {
      chunk.bytes.reset(new History[16]);
      std::fill_n(chunk.bytes.get(), 16, chunk.whole);
    }
    if (!chunk.bytes) visit(chunk.whole, offset), offset = stop;
    for (; offset < stop; ++offset) visit(chunk.bytes[offset % 16], offset);
    if (chunk.bytes && is_whole && overwrites) chunk.whole = chunk.bytes[0], chunk.bytes.reset();
  }
}

void land(const Copy& copy) {
  Actor actor = self().actor();
  actor.event.line = copy.line;
  note_write(*self().block, copy.to.at - now->shared, copy.size, actor);
  memcpy(copy.to.at, copy.bytes, copy.size);
}

}  // namespace

void check_bounds(const Address& address, int bytes, const char* verb) {
  if (address.at < address.low || address.at + bytes > address.high) {
    const std::string name = address.name ? "`" + std::string(address.name) + "`" : "a global tensor";
    fail("Out-of-bounds %s of %s: byte %ld of %ld", verb, name.c_str(), address.at - address.low, address.high - address.low);
  }
  if (bytes <= 16 && uint64_t(address.at) % bytes) fail("Misaligned %s of %d bytes", verb, bytes);
  if (!address.name) return;
  static const Block* last_block;
  static const char* last_low;
  Block& block = *self().block;
  if (last_block != &block || last_low != address.low || block.names.empty()) block.names[address.low - block.shared] = address.name;
  last_block = &block, last_low = address.low;
}

void note_read(Block& block, int offset, int bytes, const Actor& actor) {
  for_histories(block, offset, bytes, false, [&](History& history, int at) {
    if (history.write.agent < 0)
      fail("Read of `%s`, at byte %d of shared memory, before anything was written there, by %s @%d@", name_at(block, at), at,
           agent_name(block, actor.event.agent).c_str(), actor.event.line);
    if (!is_ordered(history.write, actor)) race(block, at, history.write, "a write", actor, "a read", "a barrier or a wait");
    if (actor.is_engine && history.written_at) {
      const Thread& writer = block.cluster->blocks[history.write.agent / block.threads.size()]->threads[history.write.agent % block.threads.size()];
      if (std::max(writer.fenced_at, actor.issuer->fenced_at) < history.written_at)
        race(block, at, history.write, "a write", actor, "an asynchronous read issued", "a proxy fence");
    }
    // Only a few readers are remembered, so a race can be missed but never invented.
    history.reads[(actor.event.agent + actor.event.agent / 32 + actor.event.agent / 128) % 4] = actor.event;
  });
}

void note_write(Block& block, int offset, int bytes, const Actor& actor, bool is_atomic, bool is_unchanged) {
  const uint64_t time = actor.is_engine ? 0 : ++machine->time;
  for_histories(block, offset, bytes, true, [&](History& history, int at) {
    if (is_atomic && history.write.agent < 0) note_read(block, at, 1, actor);
    const bool commutes = is_atomic ? history.is_atomic : is_unchanged;
    if (!commutes && !is_ordered(history.write, actor)) race(block, at, history.write, "a write", actor, "a write", "a barrier or a wait");
    for (Event& read : history.reads) {
      if (!is_ordered(read, actor)) race(block, at, read, "a read", actor, "a write", "a barrier or a wait");
      read = {};
    }
    history.write = actor.event, history.written_at = time, history.is_atomic = is_atomic;
  });
}

void load(void* to, Address from, int bytes) {
  check_bounds(from, bytes, "read");
  if (from.name) note_read(*self().block, from.at - now->shared, bytes, self().actor());
  memcpy(to, from.at, bytes);
}

void store(Address to, const void* from, int bytes, bool is_atomic) {
  check_bounds(to, bytes, "write");
  const bool is_unchanged = !memcmp(to.at, from, bytes);
  if (to.name) note_write(*self().block, to.at - now->shared, bytes, self().actor(), is_atomic, is_unchanged);
  machine->changes += !is_unchanged;
  memcpy(to.at, from, bytes);
}

void store_in_block(Address to, const void* from, int bytes, int rank) {
  check_bounds(to, bytes, "write");
  Block& block = block_of_cluster(rank);
  if (!block.alive) fail("`%s` is written in a block that has already ended", to.name);
  block.names[to.low - now->shared] = to.name;
  note_write(block, to.at - now->shared, bytes, self().actor());
  memcpy(block.shared + (to.at - now->shared), from, bytes);
}

// An asynchronous copy may write at any time until its wait, so it counts as a write at both ends.
void copy_async(Address to, Address from, int bytes, bool exists) {
  Copy copy{to, {}, bytes, now->line};
  if (exists) load(copy.bytes, from, bytes);
  const uint64_t poison[2] = {~0ul, ~0ul};
  store(to, poison, bytes);
  self().copies.back().push_back(copy);
}

void commit_copies() { self().copies.emplace_back(); }

void await_copies(int pending) {
  for (auto& groups = self().copies; int(groups.size()) > pending + 1; groups.pop_front())
    for (const Copy& copy : groups.front()) land(copy);
}

void mbarrier_arrive_after_copies(Address barrier) {
  for (auto& group : self().copies) {
    for (const Copy& copy : group) land(copy);
    group.clear();
  }
  mbarrier_arrive(barrier, -1, 0);
}

void fence_proxy_async() { self().fenced_at = ++machine->time; }

}  // namespace tl::sim
