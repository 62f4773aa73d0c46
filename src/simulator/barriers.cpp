// Block and cluster barriers, and operations across a warp.
#include "machine.h"

namespace tl::sim {
namespace {

void open_if_complete(Barrier& barrier, int alive) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : alive)) return;
  for (Thread* thread : barrier.waiting) join(thread->clock, barrier.clock);
  bool any = false;
  for (bool* vote : barrier.votes) any |= *vote;
  for (bool* vote : barrier.votes) *vote = any;
  wake(barrier.waiting);
  barrier.arrived = 0;
  barrier.votes.clear();
  barrier.clock.clear();
}

void arrive(Barrier& barrier, int alive, bool waits, const char* what) {
  ++barrier.arrived;
  finish_loads(self());
  self().release(barrier.clock);
  if (waits) barrier.waiting.push_back(&self());
  open_if_complete(barrier, alive);
  if (waits) block_until_woken(what);
}

void open_if_complete(Cluster& cluster) {
  Barrier& barrier = cluster.barrier;
  if (!barrier.arrived || barrier.arrived < cluster.alive) return;
  ++cluster.phase, barrier.arrived = 0;
  join(cluster.completed, barrier.clock);
  wake(barrier.waiting);
}

void finish_if_complete(Warp& warp, int lane) {
  const uint32_t lanes = warp.lanes[lane]->offer_mask & warp.alive;
  if (lanes & ~warp.arrived) return;
  for (int other = 0; other < 32; ++other)
    if (lanes >> other & 1 && (warp.lanes[other]->offer_mask & warp.alive) != lanes) return;
  for (int other = 0; other < 32; ++other)
    if (lanes >> other & 1 && warp.lanes[other]->waits_for != warp.lanes[lane]->waits_for)
      fail("Lanes of one warp wait for different things: %s @%d@\nand %s @%d@", warp.lanes[lane]->waits_for, warp.lanes[lane]->line,
           warp.lanes[other]->waits_for, warp.lanes[other]->line);
  (*warp.lanes[lane]->finish)(lanes);
  warp.arrived &= ~lanes;
  for (int other = 31; other >= 0; --other)
    if (lanes >> other & 1) machine->ready.push_front(warp.lanes[other]);
}

}  // namespace

void barrier(int id, int threads, bool waits, bool* any) {
  if (id < 0 || id > 15 || threads % 32) fail("Barrier %d for %d threads: ids go up to 15, and counts are whole warps", id, threads);
  Block& block = *self().block;
  Barrier& barrier = block.barriers[id];
  if (barrier.arrived && barrier.expected != threads && (barrier.expected ? barrier.expected : block.alive) != (threads ? threads : block.alive))
    fail("Threads disagree on the size of barrier %d", id);
  if (barrier.arrived && !threads && !barrier.expected && barrier.line != now->line)
    fail("Divergent barrier: thread %d waits @%d@\nbut thread %d waits @%d@", barrier.waiting[0]->index, barrier.line, self().index, now->line);
  barrier.expected = threads, barrier.line = now->line;
  if (any) barrier.votes.push_back(any);
  arrive(barrier, block.alive, waits, "a barrier");
}

int cluster_rank() { return self().agent / self().block->threads.size(); }

Block& block_of_cluster(int rank) {
  const auto& blocks = self().block->cluster->blocks;
  if (size_t(rank) >= blocks.size()) fail("The cluster has no block %d", rank);
  return *blocks[rank];
}

void cluster_arrive(bool publishes) {
  Thread& thread = self();
  Cluster& cluster = *thread.block->cluster;
  if (thread.cluster_arrivals++ != thread.cluster_waits) fail("The thread arrives at the cluster's barrier twice without a wait");
  finish_loads(thread);
  if (publishes) thread.release(cluster.barrier.clock);
  ++cluster.barrier.arrived;
  open_if_complete(cluster);
}

void cluster_wait() {
  Thread& thread = self();
  Cluster& cluster = *thread.block->cluster;
  if (++thread.cluster_waits != thread.cluster_arrivals) fail("The thread waits for the cluster's barrier without having arrived");
  if (cluster.phase < thread.cluster_waits) {
    cluster.barrier.waiting.push_back(&thread);
    block_until_woken("the cluster's barrier");
  }
  join(thread.clock, cluster.completed);
}

// It opens a kernel, so all that it publishes to the cluster's next barrier is the initialisation.
void fence_mbarrier_init() { self().release(self().block->cluster->barrier.clock); }

void cluster_barrier() { cluster_arrive(true), cluster_wait(); }

void grid_barrier() {
  barrier(0, 0, true);
  if (self().index == 0) {
    auto& waiting = machine->at_grid_barrier;
    waiting.push_back(&self());
    if (waiting.size() == uint64_t(now->grid_size.x) * now->grid_size.y * now->grid_size.z) machine->grid_epoch = start_epoch(), wake(waiting);
    block_until_woken("the grid's barrier");
    self().clock.horizon = std::max(self().clock.horizon, machine->grid_epoch);
  }
  barrier(0, 0, true);
}

void leave_barriers(Thread& thread) {
  Block& block = *thread.block;
  Warp& warp = *thread.warp;
  thread.is_alive = false;
  warp.alive &= ~(1u << thread.index % 32);
  finish_loads(thread);
  thread.release(block.barriers[0].clock);
  open_if_complete(block.barriers[0], --block.alive);
  block.cluster->barrier.arrived -= thread.cluster_arrivals > block.cluster->phase;
  --block.cluster->alive;
  open_if_complete(*block.cluster);
  for (int lane = 0; lane < 32; ++lane)
    if (warp.arrived >> lane & 1) finish_if_complete(warp, lane);
}

void across_warp(uint32_t mask, void* offer, const char* what, const std::function<void(uint32_t)>& finish) {
  Thread& thread = self();
  const int lane = thread.index % 32;
  if (!(mask >> lane & 1)) fail("The lane is not in the mask of its own %s", what);
  thread.offer = offer, thread.offer_mask = mask, thread.finish = &finish, thread.waits_for = what;
  thread.warp->arrived |= 1u << lane;
  finish_if_complete(*thread.warp, lane);
  block_until_woken(what);
}

void order_lanes(Warp& warp, uint32_t lanes) {
  Clock together;
  for (int lane = 0; lane < 32; ++lane)
    if (lanes >> lane & 1) warp.lanes[lane]->release(together);
  for (int lane = 0; lane < 32; ++lane)
    if (lanes >> lane & 1) join(warp.lanes[lane]->clock, together);
}

void sync_warp(uint32_t mask) {
  across_warp(mask, nullptr, "a warp barrier", [](uint32_t lanes) { order_lanes(*self().warp, lanes); });
}

uint32_t shuffle(Shuffle kind, uint32_t word, int lane, int width, uint32_t mask) {
  const int own = self().index % 32, first = own & -width;
  int source = kind == Shuffle::index ? first + (lane & (width - 1)) : kind == Shuffle::butterfly ? own ^ lane : kind == Shuffle::up ? own - lane : own + lane;
  if (source >= first + width || (kind == Shuffle::up && source < first)) source = own;
  struct Offer {
    uint32_t word, result;
    int source;
    Origin garbage, result_garbage;
  } offer{word, 0, source & 31};
  // Garbage travels with the word, as only the lanes that are read need hold a value.
  if (now->garbage && (is_garbage(&word, 2) || (word < 256 && is_garbage(&word, 1)))) offer.garbage = take_garbage(&word, 4);
  across_warp(mask, &offer, "a shuffle", [](uint32_t lanes) {
    Thread* const* const threads = self().warp->lanes;
    for (int i = 0; i < 32; ++i) {
      if (!(lanes >> i & 1)) continue;
      Offer& mine = *(Offer*)threads[i]->offer;
      mine.result = lanes >> mine.source & 1 ? ((Offer*)threads[mine.source]->offer)->word : ~0u;
      mine.result_garbage = lanes >> mine.source & 1 ? ((Offer*)threads[mine.source]->offer)->garbage : 0;
    }
  });
  carry_garbage(offer.result_garbage);
  return offer.result;
}

}  // namespace tl::sim
