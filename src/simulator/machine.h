// The simulated GPU's state. Each CUDA thread is a fibre; one runs at a time.
#pragma once

#include <tl/runtime.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "fibre.h"

namespace tl::sim {

// For each agent (a thread, or the copy engine on behalf of an mbarrier), the last of its steps
// that is known to have happened.
struct Clock : std::vector<uint32_t> {
  uint32_t horizon = 0;  // All global accesses of earlier epochs are known to have happened too.
};
inline void join(Clock& into, const Clock& other) {
  into.horizon = std::max(into.horizon, other.horizon);
  if (into.size() < other.size()) into.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) into[i] = std::max(into[i], other[i]);
}

struct Block;
struct Thread;
struct Warp;

// One access, as the race detector remembers it.
struct Event {
  int agent = -1;
  uint32_t step = 0;
  int line = 0;
  bool is_queued = false;  // An ordinary load, which the thread's later arrival on an mbarrier can overtake.
};
struct History {
  Event write, reads[4];
  uint64_t written_at = 0;  // When a thread stored it; 0 if the copy engine did.
  bool is_atomic = false, is_nibble = false, is_in_flight = false;
  Origin garbage = 0;
};
// Sixteen bytes of shared memory share a history until an access splits them.
struct Chunk {
  History whole;
  std::unique_ptr<History[]> bytes;
};
// Who makes an access, and what is ordered before it.
struct Actor {
  Event event;
  const Clock* clock;
  const Thread* issuer;
  bool is_engine;  // The copy engine or the tensor cores.
  uint64_t issued_at = 0;
};

struct Copy {
  Address to;
  char bytes[16];
  int size, line;
  Origin garbage;
  Sound sound;
};

struct Fence {
  uint64_t time;
  uint32_t step;
  Clock seen;  // Kept only where a fence follows a wait, and so is meant for other threads' stores.
};
// Registers that belong to the tensor cores until the warp has awaited its `group`.
struct Accumulator {
  const char *low, *high;
  uint64_t group;
  int line;
};

// A vector load from shared memory into an array that has not been used since.
struct QueuedLoad {
  const char *low = nullptr, *high = nullptr;
  uint32_t step = 0;
  int line = 0;
};

// What one thread's iterations of a parallel loop have done. Turns are numbered from 1, through all its nested loops.
struct Iterations {
  struct Loop {
    uint32_t first, current;
    Iteration::Kind kind;
  };
  struct Access {
    uint32_t turn = 0;
    int line = 0;
    bool is_store = false;
  };
  struct Byte {
    Access change, use;  // The first of each. Storing the value that is there is a use.
  };
  std::vector<Loop> loops;
  size_t depth = 0;
  uint32_t turns = 0;
  std::unordered_map<uint64_t, std::array<Byte, 16>> chunks;
};

// The buffers that the running call of a CUDA function has pointers into.
struct Loans {
  struct Loan {
    Address buffer;
    bool is_writable;
  };
  std::vector<Loan> all;
  std::vector<uint64_t> numbers;  // That the function was given, or has loaded, and may use as addresses.
  int line = 0;
};

// The elements along a scan's dim, as far as their threads have come.
struct Row {
  std::vector<char> bytes, is_known, is_garbage;
  int64_t known = 0;
};

struct Thread : Registers {
  Fibre fibre;
  Block* block;
  Warp* warp;
  int index, agent;
  bool is_alive = true;
  const char* waits_for = nullptr;
  Clock clock;
  std::vector<Fence> fences;
  bool has_waited = false;  // For an mbarrier, since its last fence.
  std::vector<Accumulator> accumulators;
  const char *pointed_low = nullptr, *pointed_high = nullptr;  // The array that it last took a pointer to.
  QueuedLoad load;
  Iterations iterations;
  std::map<int, int64_t> offered;  // By line, how many elements it has shown to the check of a scan's function.
  Loans loans;
  std::map<std::pair<uint32_t, int>, uint32_t> overtaken_loads;  // By step and line, the later step at which each ended.
  Clock fenced, observed;  // What its last fence released, and what its atomics have met for its next to acquire.
  uint32_t spins = 0;
  const char *last_read = nullptr, *polled = nullptr;  // Now, and when its previous turn in a loop ended.
  uint32_t cluster_arrivals = 0, cluster_waits = 0;
  void* offer = nullptr;  // Its operands in a warp-wide operation.
  uint32_t offer_mask = 0;
  const std::function<void(uint32_t)>* finish = nullptr;
  std::deque<std::vector<Copy>> copies{1};  // The last group is still open.
  std::deque<std::vector<std::function<void()>>> stores{1};

  Actor actor() const { return {{agent, clock[agent], line}, &clock, this, false}; }
  void release(Clock& into) { join(into, clock), ++clock[agent]; }
};

struct Warp {
  Thread* lanes[32] = {};
  uint32_t alive = 0, arrived = 0;
  std::vector<Thread*> converging;  // The lanes that have asked for the active mask.
  bool is_fenced = false;
  uint64_t commits = 0;
  std::deque<std::vector<std::function<void()>>> gemms{1};
};

struct Barrier {
  std::vector<Thread*> waiting;
  std::vector<bool*> votes;
  int arrived = 0, expected = 0, line = 0;
  Clock clock;
};

struct Mbarrier {
  int expected = 0, pending = 0, agent = -1;
  int64_t bytes = 0;
  uint32_t phase = 0;
  bool is_of_ring = false;  // Of a pipeline that the compiler made.
  bool is_own = false;  // The program loads boxes through it, and announces their bytes as a ring does.
  Event initialised;
  Clock arriving, completed;
  std::vector<Thread*> waiting;
};

struct Cluster;

struct Block {
  Cluster* cluster;
  int alive = 0, spare_registers = 0;
  std::vector<char> storage;
  char* shared;
  std::vector<Chunk> shadow;
  std::map<int, const char*> names;  // Of the buffers seen so far, by offset.
  const char *last_named = nullptr, *last_name = nullptr;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Barrier barriers[16];
  std::map<int, Mbarrier> mbarriers;
  std::map<std::array<int64_t, 3>, Row> rows;  // By line, turn and number.
};

struct Cluster {
  std::vector<std::unique_ptr<Block>> blocks;
  uint32_t number = 0;
  std::unordered_map<const char*, Clock> releases;  // By the element of the atomic that passed them on.
  int agents = 0, alive = 0;
  Barrier barrier;
  uint32_t phase = 0;  // Of the barrier.
  Clock completed;
};

struct Transfer {
  const Block* block;
  int start, bytes, line;
  std::function<void()> land;
};

// The first read of memory that nothing has written. The block runs on, in case the write was only late.
struct EarlyRead {
  const Block* block = nullptr;
  int offset = 0;
  Event event;
  std::string report;
};

constexpr uint32_t MAX_EPOCH = (1 << 24) - 1;
// One access to global memory. `cluster` counts from 1, and is 0 in an empty record.
struct Record {
  uint64_t step : 24, line : 20, agent : 20;
  uint32_t cluster;
  uint32_t epoch : 24, alias : 5, kind : 3;
};
// A write and two reads for each 2^shift bytes.
struct Page {
  int shift = 4;
  std::vector<Record> writes, reads;
};
struct GlobalMemory {
  std::unordered_map<uint64_t, Page> pages;
  uint64_t last_number = 0;
  Page* last_page = nullptr;
  size_t records = 0;
  std::vector<std::pair<const char*, const char*>> written;  // Reads of anything else need no record.
  std::vector<int64_t> aliases;  // Where in a thread's stack each tensor from T.make_tensor is.
  std::unordered_map<const char*, uint32_t> releases;  // The epoch of the last fence before an atomic on each element.
  uint32_t epoch = 0, foreign_epoch = 0;
};

struct Machine {
  GlobalMemory global;
  std::vector<int> origin_lines;
  bool checks_races = true;
  bool is_trying = false, has_overflowed = false;  // While a scan's function is tried on other groupings.
  EarlyRead early_read;
  std::deque<Thread*> ready;
  std::vector<Thread*> spinning;
  std::vector<Thread*> at_grid_barrier;  // One for each block.
  uint32_t grid_epoch = 0;  // When that barrier last opened.
  std::deque<Transfer> transfers;  // They land only when no thread can run.
  uint64_t time = 1, changes = 0, spins = 0;
};
extern Machine* machine;

inline Thread& self() { return *static_cast<Thread*>(now); }
std::string describe(const Thread& thread);
std::string describe_agent(uint32_t cluster, int agent);
void stop_if_interrupted();
void block_until_woken(const char* what);
void wake(std::vector<Thread*>& threads);
void leave_barriers(Thread& thread);

// Every lane in `mask` offers its operands; the last to come runs `finish` for all, with the lanes that came.
void across_warp(uint32_t mask, void* offer, const char* what, const std::function<void(uint32_t)>& finish);
void order_lanes(Warp& warp, uint32_t lanes);

bool is_ordered(const Event& earlier, const Actor& actor);
Block& block_of_cluster(int rank);
void check_bounds(const Address& address, int bytes, const char* verb);
Origin note_read(Block& block, int offset, int bytes, const Actor& actor);
void note_write(Block& block, int offset, int bytes, const Actor& actor, Write kind = Write::plain, bool is_unchanged = false, Origin garbage = 0,
                Sound sound = 0);
Sound sound_in_shared(Block& block, int offset, int bytes);
void check_loads_ended(Block& block, int offset, int bytes, const Actor& engine, bool needs_fence);

enum class Read { plain, atomic, unrecorded };
void note_initialised(const char* at, int bytes);
void note_unseen_writes(const char* at);
Sound sound_in_global(const char* at, int bytes);
void note_global_read(const char* at, int bytes, const Actor& actor, int alias = 0, Read kind = Read::plain);
void note_global_write(const char* at, const void* value, int bytes, const Actor& actor, int alias, Write kind);
bool may_be_written(const char* at);
void note_in_iteration(const Address& address, int bytes, const void* stored = nullptr);
uint32_t start_epoch();
void synchronise_at(const char* element, bool writes);

inline Sound all_of(int bytes) { return (1ul << bytes) - 1; }
bool is_garbage(const void* data, int bytes);
bool may_hold_garbage(const void* registers, int bytes);
Origin garbage_in_registers(const void* registers, int bytes, int element_bytes, int line);
void mark_registers(void* registers, int bytes, Origin origin, Sound sound = 0);
Origin origin_at(int line);
// A statement carries the garbage that it reads until it stores a value, which takes it.
void carry_garbage(Origin origin);
Origin take_garbage(const void* value, int bytes);
void check_garbage_was_stored();
[[noreturn]] void fail_on_garbage(Origin origin, const char* effect, int line);
void watch_registers(Thread& thread);
void start_load(Thread& thread, const void* registers);
void finish_loads(Thread& thread);

// Where TMA and wgmma put the byte at `offset`, in panels of `width` bytes.
inline uint32_t swizzled(uint32_t offset, int width) { return width ? offset ^ (offset >> 7 & (width / 16 - 1)) << 4 : offset; }

}  // namespace tl::sim
