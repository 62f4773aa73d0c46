// Loads and stores, with checks of bounds, alignment, initialisation and races.
#include "machine.h"

namespace tl::sim {
namespace {

const char* name_at(const Block& block, int offset) {
  const auto after = block.names.upper_bound(offset);
  return after == block.names.begin() ? "shared memory" : std::prev(after)->second;
}

// The buffer used last gives its name to the memory that it shares with others.
void remember_name(Block& block, const Address& address) {
  if (block.last_named == address.low && block.last_name == address.name) return;
  block.last_named = address.low, block.last_name = address.name;
  const auto entry = block.names.insert_or_assign(address.low - now->shared, address.name).first;
  block.names.erase(std::next(entry), block.names.lower_bound(address.high - now->shared));
}

std::string agent_name(const Block& block, int agent) {
  const int threads = block.threads.size();
  const int blocks = block.cluster->blocks.size();
  if (agent >= threads * blocks) return "the copy engine";
  return "thread " + std::to_string(agent % threads) + (blocks > 1 ? " of the cluster's block " + std::to_string(agent / threads) : "");
}

[[noreturn]] void race(const Block& block, int offset, const Event& earlier, const char* did, const Actor& actor, const char* does, const char* missing) {
  machine->early_read.report.clear();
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

// A fence must lie between the store and the issue: in the writer, in the issuer, or in a thread that passes the data on.
bool is_fenced(const Block& block, const History& history, const Actor& actor) {
  const auto first_fence = [&](const Thread& thread) {
    return std::partition_point(thread.fences.begin(), thread.fences.end(), [&](const Fence& fence) { return fence.time < history.written_at; });
  };
  const auto precedes_issue = [&](const Thread& thread, auto fence) {
    return fence != thread.fences.end() && fence->time < actor.issued_at && is_ordered({thread.agent, fence->step}, actor);
  };
  const int threads = block.threads.size(), agent = history.write.agent;
  const Thread& writer = block.cluster->blocks[agent / threads]->threads[agent % threads];
  if (precedes_issue(writer, first_fence(writer)) || precedes_issue(*actor.issuer, first_fence(*actor.issuer))) return true;
  for (const Warp& warp : block.warps)
    for (auto fence = first_fence(*warp.lanes[0]); precedes_issue(*warp.lanes[0], fence); ++fence)
      if (is_ordered(history.write, {{}, &fence->seen})) return true;
  return false;
}

void read_of_nothing(const Block& block, int offset, const Actor& actor) {
  if (!actor.is_engine && now->looks_ahead) return carry_garbage(origin_at(actor.event.line));
  if (machine->early_read.block) return;
  for (const Transfer& load : machine->transfers)
    if (load.block == &block && load.start <= offset && offset < load.start + load.bytes)
      race(block, offset, {INT32_MAX, 0, load.line}, "a write", actor, "a read", "a wait");
  machine->early_read = {&block, offset, actor.event,
                         "Read of `" + std::string(name_at(block, offset)) + "`, at byte " + std::to_string(offset) + " of shared memory, before anything was written there, by " +
                             agent_name(block, actor.event.agent) + " @" + std::to_string(actor.event.line) + "@"};
}

bool has_ended(const Thread& reader, const Event& load, const Actor& engine) {
  if (reader.load.step == load.step && reader.load.line == load.line) return false;
  const auto overtaken = reader.overtaken_loads.find({load.step, load.line});
  return overtaken == reader.overtaken_loads.end() || is_ordered({load.agent, overtaken->second}, engine);
}

void mark_in_flight(const Address& to, int bytes, bool is_in_flight) {
  for_histories(*self().block, to.at - now->shared, bytes, false, [&](History& history, int) { history.is_in_flight = is_in_flight; });
}

void land(const Copy& copy) {
  mark_in_flight(copy.to, copy.size, false);
  Actor actor = self().actor();
  actor.event.line = copy.line;
  note_write(*self().block, copy.to.at - now->shared, copy.size, actor, Write::plain, false, copy.garbage, copy.sound);
  memcpy(copy.to.at, copy.bytes, copy.size);
}

}  // namespace

bool is_ordered(const Event& earlier, const Actor& actor) {
  return earlier.agent < 0 || (size_t(earlier.agent) < actor.clock->size() && earlier.step <= (*actor.clock)[earlier.agent]);
}

void check_bounds(const Address& address, int bytes, const char* verb) {
  stop_if_interrupted();
  if (address.at < address.low || address.at + bytes > address.high) {
    if (now->garbage) fail_on_garbage(now->garbage, "is an index", now->garbage_line);
    const std::string name = address.name ? "`" + std::string(address.name) + "`" : "a global tensor";
    fail("Out-of-bounds %s of %s: byte %ld of %ld", verb, name.c_str(), address.at - address.low, address.high - address.low);
  }
  if (bytes <= 16 && uint64_t(address.at) % bytes) fail("Misaligned %s of %d bytes", verb, bytes);
  if (address.name) remember_name(*self().block, address);
}

Origin note_read(Block& block, int offset, int bytes, const Actor& actor) {
  Origin garbage = 0;
  for_histories(block, offset, bytes, false, [&](History& history, int at) {
    const char* const does = actor.is_engine ? "an asynchronous read issued" : "a read";
    if (history.write.agent < 0) read_of_nothing(block, at, actor);
    if (history.is_in_flight) race(block, at, history.write, "an asynchronous write", actor, does, "a wait");
    const bool may_be_other_half = history.is_nibble && bytes == 1;
    if (!may_be_other_half && !is_ordered(history.write, actor)) race(block, at, history.write, "a write", actor, does, "a barrier or a wait");
    if (actor.is_engine && history.written_at && !is_fenced(block, history, actor))
      race(block, at, history.write, "a write", actor, does, "a proxy fence");
    // Only a few readers are remembered, so a race can be missed but never invented.
    Event& read = history.reads[(actor.event.agent + actor.event.agent / 32 + actor.event.agent / 128) % 4];
    read = actor.event, read.is_queued = !actor.is_engine;
    garbage = std::max(garbage, history.garbage);
  });
  return garbage && sound_in_shared(block, offset, bytes) != all_of(bytes) ? garbage : 0;
}

Sound sound_in_shared(Block& block, int offset, int bytes) {
  Sound sound = 0;
  for (int i = 0, at = offset; i < bytes; ++i, ++at) {
    const Chunk& chunk = block.shadow[at / 16];
    const History& history = chunk.bytes ? chunk.bytes[at % 16] : chunk.whole;
    sound |= Sound(!history.garbage || !is_garbage(block.shared + at, 1)) << i;
  }
  return sound;
}

// An arrival can overtake a load, unless a fence or a use of the loaded value lies between. The compiler's own
// pipelines never count on a use.
void check_loads_ended(Block& block, int offset, int bytes, const Actor& engine, bool needs_fence) {
  const int threads = block.threads.size();
  for_histories(block, offset, bytes, false, [&](History& history, int at) {
    for (const Event& read : history.reads) {
      if (!read.is_queued || !is_ordered(read, engine)) continue;
      const Thread& reader = block.threads[read.agent % threads];
      if (!needs_fence && has_ended(reader, read, engine)) continue;
      const std::vector<Fence>& fences = reader.fences;
      const auto fence = std::partition_point(fences.begin(), fences.end(), [&](const Fence& fence) { return fence.step < read.step; });
      if (fence == fences.end() || !is_ordered({read.agent, fence->step}, engine)) race(block, at, read, "a read", engine, "a write", "a proxy fence");
    }
  });
}

void note_write(Block& block, int offset, int bytes, const Actor& actor, Write kind, bool is_unchanged, Origin garbage, Sound sound) {
  const bool is_atomic = kind != Write::plain;
  const uint64_t time = actor.is_engine ? 0 : ++machine->time;
  if (EarlyRead& early = machine->early_read; early.block == &block && offset <= early.offset && early.offset < offset + bytes && !is_ordered(early.event, actor))
    race(block, early.offset, early.event, "a read", actor, "a write", "a barrier or a wait");
  for_histories(block, offset, bytes, !is_unchanged, [&](History& history, int at) {
    if (is_atomic && history.write.agent < 0) note_read(block, at, 1, actor);
    const bool commutes = is_atomic ? history.is_atomic : is_unchanged;
    if (history.is_in_flight) race(block, at, history.write, "an asynchronous write", actor, "a write", "a wait");
    if (!commutes && !is_ordered(history.write, actor)) race(block, at, history.write, "a write", actor, "a write", "a barrier or a wait");
    for (Event& read : history.reads) {
      // Storing the value that is there already cannot disturb a reader, though the next store may.
      // Nor can a store to half a byte, if the reader wants the other half.
      if ((is_unchanged || kind == Write::nibble) && !is_ordered(read, actor)) continue;
      if (!is_ordered(read, actor)) race(block, at, read, "a read", actor, "a write", "a barrier or a wait");
      read = {};
    }
    history.write = actor.event, history.written_at = time, history.is_atomic = is_atomic, history.is_nibble = kind == Write::nibble;
    history.garbage = garbage;
  });
  for (; garbage && sound; sound &= sound - 1) for_histories(block, offset + __builtin_ctz(sound), 1, false, [](History& history, int) { history.garbage = 0; });
}

Sound load(void* to, Address from, int bytes) {
  check_bounds(from, bytes, "read");
  self().last_read = from.at;
  if (self().iterations.depth) note_in_iteration(from, bytes);
  Origin garbage = 0;
  Sound sound = 0;
  if (from.name) {
    garbage = note_read(*self().block, from.at - now->shared, bytes, self().actor());
    if (garbage) sound = sound_in_shared(*self().block, from.at - now->shared, bytes);
  } else {
    note_global_read(from.at, bytes, self().actor(), from.alias);
    if ((sound = sound_in_global(from.at, bytes)) != all_of(bytes)) garbage = origin_at(now->line);
  }
  carry_garbage(garbage);
  memcpy(to, from.at, bytes);
  return garbage && !now->looks_ahead ? sound : 0;
}

void store(Address to, const void* from, int bytes, Write kind, Sound sound) {
  check_bounds(to, bytes, "write");
  const bool is_unchanged = !memcmp(to.at, from, bytes);
  if (kind == Write::atomic) synchronise_at(to.at, true);
  const Origin garbage = now->garbage | now->named_garbage ? take_garbage(from, bytes) : now->guess;
  if (to.name) note_write(*self().block, to.at - now->shared, bytes, self().actor(), kind, is_unchanged, garbage, sound);
  else if (garbage) fail_on_garbage(garbage, "reaches global memory", now->line);
  else note_global_write(to.at, from, bytes, self().actor(), to.alias, kind);
  if (self().iterations.depth && kind == Write::plain) note_in_iteration(to, bytes, from);
  machine->changes += !is_unchanged;
  if (kind != Write::plain) self().last_read = to.at;
  memcpy(to.at, from, bytes);
  if (now->guess) make_garbage(to.at, bytes);
}

void store_in_block(Address to, const void* from, int bytes, int rank, Sound sound) {
  check_bounds(to, bytes, "write");
  Block& block = block_of_cluster(rank);
  if (!block.alive) fail("`%s` is written in a block that has already ended", to.name);
  remember_name(block, to);
  note_write(block, to.at - now->shared, bytes, self().actor(), Write::plain, false, take_garbage(from, bytes), sound);
  memcpy(block.shared + (to.at - now->shared), from, bytes);
}

// An asynchronous copy may write at any time until its wait, so it counts as a write at both ends.
void copy_async(Address to, Address from, int bytes, bool exists) {
  Copy copy{to, {}, bytes, now->line, now->guess};
  if (exists) copy.sound = load(copy.bytes, from, bytes);
  if (copy.garbage) make_garbage(copy.bytes, bytes);
  else copy.garbage = now->garbage;
  const uint64_t poison[2] = {~0ul, ~0ul};
  store(to, poison, bytes);
  mark_in_flight(to, bytes, true);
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

void fence_proxy_async() {
  Thread& thread = self();
  finish_loads(thread);
  thread.fences.push_back({++machine->time, thread.actor().event.step, thread.has_waited && thread.index % 32 == 0 ? thread.clock : Clock()});
  ++thread.clock[thread.agent];  // So that a load's step tells on which side of the fence it lies.
  thread.has_waited = false;
}

}  // namespace tl::sim
