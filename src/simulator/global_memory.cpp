// Races on global memory, within a cluster and between clusters.
//
// Within a cluster the vector clocks say what is ordered. Between clusters only a release and an acquire order anything.
// Each fence starts a new epoch, and an acquire counts all accesses from before the release's epoch as ordered, whoever
// made them. So a race can be missed, but never invented.
#include "machine.h"

namespace tl::sim {
namespace {

constexpr int PAGE_BYTES = 1024;
constexpr size_t MAX_RECORDS = 32 << 20;
constexpr int MAX_ALIAS = 31;

// A store is REPEATED if other threads of its cluster made it too, and of the SAME_VALUE if it may have changed nothing.
enum Kind { PLAIN, ATOMIC, NIBBLE, SAME_VALUE, REPEATED };

// The records of the page around `at`, fine enough for this access. Null once there are too many.
Page* page_for(const char* at, int bytes) {
  GlobalMemory& memory = machine->global;
  const uint64_t number = uint64_t(at) / PAGE_BYTES;
  if (number != memory.last_number) {
    if (memory.records > MAX_RECORDS && !memory.pages.count(number)) return nullptr;
    memory.last_number = number, memory.last_page = &memory.pages[number];
  }
  Page& page = *memory.last_page;
  const int shift = std::min(page.shift, __builtin_ctzl(uint64_t(at) | bytes));
  const auto refine = [&](std::vector<Record>& records, int per_grain) {
    std::vector<Record> finer((PAGE_BYTES >> shift) * per_grain);
    for (size_t i = 0; !records.empty() && i < finer.size(); ++i) finer[i] = records[(i / per_grain >> (page.shift - shift)) * per_grain + i % per_grain];
    memory.records += finer.size() - records.size();
    records = std::move(finer);
  };
  if (page.writes.empty() || shift < page.shift) refine(page.writes, 1);
  if (!page.reads.empty() && shift < page.shift) refine(page.reads, 2);
  page.shift = shift;
  return &page;
}

std::vector<Record>& reads_of(Page& page) {
  if (page.reads.empty()) page.reads.resize(2 * page.writes.size()), machine->global.records += page.reads.size();
  return page.reads;
}

Record record_of(const Actor& actor, int alias, Kind kind) {
  const Event& event = actor.event;
  return {event.step, uint32_t(event.line), uint32_t(event.agent), actor.issuer->block->cluster->number + 1, machine->global.epoch, uint32_t(alias), uint32_t(kind)};
}

bool precedes(const Record& earlier, const Record& later, const Actor& actor) {
  if (!earlier.cluster || earlier.epoch < actor.clock->horizon || machine->global.epoch == MAX_EPOCH) return true;
  return earlier.cluster == later.cluster && is_ordered({int(earlier.agent), uint32_t(earlier.step)}, actor);
}

std::string describe_access(const Record& record, bool is_write) {
  const char* const verb = !is_write ? "a read" : record.kind == ATOMIC ? "an atomic" : "a write";
  return std::string(verb) + " by " + describe_agent(record.cluster - 1, record.agent) + " @" + std::to_string(record.line) + "@";
}

// Both accesses touch the same bytes, and one of them changes those.
void check_conflict(const Record& earlier, bool did_write, const Record& later, bool writes, const Actor& actor) {
  const bool is_aliased = earlier.cluster == later.cluster && earlier.alias != later.alias;
  if (!is_aliased && precedes(earlier, later, actor)) return;
  const char* const fault = is_aliased ? "A tensor from T.make_tensor shares memory with another tensor, so nothing orders"
                            : earlier.cluster == later.cluster ? "Race on global memory: a barrier or a mask is missing between"
                                                               : "Race on global memory: a mask, or a release and an acquire, are missing between";
  fail("%s\n%s\nand %s", fault, describe_access(earlier, did_write).c_str(), describe_access(later, writes).c_str());
}

}  // namespace

bool may_be_written(const char* at) {
  for (const auto& [low, high] : machine->global.written)
    if (low <= at && at < high) return true;
  return false;
}

void expect_writes(const char* low, const char* high) {
  auto& written = machine->global.written;
  if (std::find(written.begin(), written.end(), std::pair(low, high)) == written.end()) written.emplace_back(low, high);
}

int alias_of(const void* variable) {
  expect_writes(nullptr, (const char*)-1);
  std::vector<int64_t>& places = machine->global.aliases;
  const int64_t place = (const char*)variable - self().fibre.stack;
  const int number = std::find(places.begin(), places.end(), place) - places.begin();
  if (number == int(places.size())) places.push_back(place);
  return std::min(number + 1, MAX_ALIAS);
}

void note_global_read(const char* at, int bytes, const Actor& actor, int alias, Read kind) {
  Page* const page = machine->checks_races && may_be_written(at) ? page_for(at, bytes) : nullptr;
  if (!page) return;
  std::vector<Record>& reads = reads_of(*page);
  const Record read = record_of(actor, alias, kind == Read::atomic ? ATOMIC : PLAIN);
  for (int i = uint64_t(at) % PAGE_BYTES >> page->shift, end = i + (bytes >> page->shift); i < end; ++i) {
    Record &write = page->writes[i], &last = reads[2 * i], &other = reads[2 * i + 1];
    if (kind == Read::atomic && write.kind == ATOMIC) write = read;  // The atomics on one element have one order.
    else if (write.kind == PLAIN || write.kind == ATOMIC || (write.kind == REPEATED && write.cluster != read.cluster))
      check_conflict(write, true, read, false, actor);
    if (kind != Read::plain) continue;
    // Two readers are remembered: the last, and the one that is least likely to be ordered before a write.
    if (!precedes(last, read, actor) && (last.cluster != read.cluster || !other.cluster || other.cluster == read.cluster)) other = last;
    last = read;
  }
}

void note_global_write(const char* at, const void* value, int bytes, const Actor& actor, int alias, Write kind) {
  note_initialised(at, bytes);
  Page* const page = machine->checks_races ? page_for(at, bytes) : nullptr;
  if (!page) return;
  const Record write = record_of(actor, alias, kind == Write::atomic ? ATOMIC : kind == Write::nibble ? NIBBLE : PLAIN);
  const int grain = 1 << page->shift;
  for (int offset = 0, i = uint64_t(at) % PAGE_BYTES >> page->shift; offset < bytes; offset += grain, ++i) {
    Record& earlier = page->writes[i];
    if (!memcmp(at + offset, (const char*)value + offset, grain) && (kind == Write::plain || earlier.kind != write.kind)) {
      // Storing the value that is there disturbs nobody, but a store of another value must still be ordered after it.
      if (kind != Write::plain) continue;
      const bool is_only_writer = earlier.cluster && precedes(earlier, write, actor);
      const bool is_repeated = earlier.cluster == write.cluster && (earlier.kind == PLAIN || earlier.kind == REPEATED);
      if (!earlier.cluster) earlier = write;
      if (!is_only_writer) earlier.kind = is_repeated ? REPEATED : SAME_VALUE;
      continue;
    }
    if (kind == Write::plain || earlier.kind != write.kind) check_conflict(earlier, true, write, true, actor);
    for (int place = 2 * i; kind != Write::nibble && !page->reads.empty() && place < 2 * i + 2; ++place) {
      Record& other = page->reads[place];
      check_conflict(other, other.kind == SAME_VALUE, write, true, actor);
      if (kind == Write::plain) other = {};
    }
    // Atomics do not order each other, so each must follow the store that set their element up. It waits among the reads.
    if (kind == Write::atomic && earlier.cluster && earlier.kind != ATOMIC) earlier.kind = SAME_VALUE, reads_of(*page)[2 * i + 1] = earlier;
    earlier = write;
  }
}

}  // namespace tl::sim
