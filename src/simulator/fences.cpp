// The order that fences and atomics give: a fence, then an atomic that another thread's atomic meets, then its fence.
#include <tl/scalar_runtime.h>

#include "machine.h"

namespace tl::sim {

constexpr size_t MAX_RELEASES = 1 << 14;  // More elements than this are data, not flags.

uint32_t start_epoch() { return machine->global.epoch = std::min(machine->global.epoch + 1, MAX_EPOCH); }

void fence_device() {
  Thread& thread = self();
  join(thread.clock, thread.observed);
  thread.release(thread.fenced);
  thread.fenced.horizon = start_epoch();
}

// Within a cluster the whole clock is passed on, and between clusters only its epoch.
void synchronise_at(const char* at, bool writes) {
  Thread& thread = self();
  GlobalMemory& memory = machine->global;
  auto& nearby = thread.block->cluster->releases;
  const auto distant = memory.releases.find(at);
  const uint32_t epoch = distant == memory.releases.end() ? 0 : distant->second;
  if (const auto found = nearby.find(at); found != nearby.end()) join(thread.observed, found->second);
  thread.observed.horizon = std::max({thread.observed.horizon, epoch, memory.foreign_epoch});
  if (!writes || thread.fenced.empty()) return;
  memory.releases[at] = std::max(epoch, thread.fenced.horizon);
  if (nearby.size() < MAX_RELEASES || nearby.count(at)) join(nearby[at], thread.fenced);
}

void show_to_foreign_code(Address pointer) {
  if (!pointer.name) note_unseen_writes(pointer.low);
  if (!pointer.name) self().clock.horizon = machine->global.foreign_epoch = start_epoch();
}

}  // namespace tl::sim
