// The simulator's twin of <tl/explicit.h>.
#pragma once

namespace tl {

using sim::cluster_rank, sim::mbarrier_arrive_after_copies, sim::mbarrier_expect;
inline void mbarrier_poll(sim::Address barrier, int parity) { sim::mbarrier_wait(barrier, parity); }
inline int afresh(int value) { return value; }

inline void cluster_arrive(TL_LINE) { sim::now->line = line, sim::cluster_arrive(true); }
inline void cluster_arrive_relaxed(TL_LINE) { sim::now->line = line, sim::cluster_arrive(false); }
inline void cluster_wait(TL_LINE) { sim::now->line = line, sim::cluster_wait(); }
inline void fence_cluster() { sim::fence_proxy_async(); }
template <int Bytes> void move_to_block(sim::Address to, sim::Address from, int rank) {
  char word[Bytes];
  sim::store_in_block(to, word, Bytes, rank, sim::load(word, from, Bytes));
}
template <int Bytes> void send_to_block(sim::Address to, sim::Address from, sim::Address barrier, int rank) {
  move_to_block<Bytes>(to, from, rank);
  sim::mbarrier_complete(barrier, rank, Bytes);
}

inline void fence_global_proxy_async() {}
template <int Mask, int, class... Indices> void tma_multicast(sim::Address to, const TensorMap& map, sim::Address barrier, Indices... index) {
  const int at[] = {index...};
  sim::tma_multicast(to, map, barrier, at, sizeof...(index), Mask);
}

inline void sync_grid(TL_LINE) { sim::now->line = line, sim::grid_barrier(); }

}  // namespace tl
