// Instructions that only programs of the explicit tier use.
#pragma once

namespace tl {

// mbarriers

TL_DEVICE void mbarrier_expect(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
TL_DEVICE void mbarrier_arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
// Before Hopper a thread cannot sleep on an mbarrier.
#if __CUDA_ARCH__ >= 900
#define TL_MBARRIER_TEST "try_wait"
#else
#define TL_MBARRIER_TEST "test_wait"
#endif
// The program's own wait. With the loop hidden in PTX, as in `mbarrier_wait`, roles that wait often spill far more.
TL_DEVICE void mbarrier_poll(uint64_t* barrier, int parity) {
  uint32_t is_done;
  do {
    asm volatile("{.reg .pred p; mbarrier." TL_MBARRIER_TEST ".parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(is_done) : "r"(shared_address(barrier)), "r"(parity) : "memory");
  } while (!is_done);
}
// The same value, from which the CUDA compiler has computed nothing yet.
TL_DEVICE int afresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Clusters

TL_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
TL_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
TL_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
TL_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// Publishes this thread's stores to other blocks, for their threads and their engines.
TL_DEVICE void fence_cluster() { asm volatile("fence.acq_rel.cluster; fence.proxy.async;" ::: "memory"); }

template <int Bytes> TL_DEVICE void move_to_block(void* to, const void* from, int rank) {
  using W = typename Word<Bytes>::type;
  W* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(to), "r"(rank));
  *remote = *(const W*)from;
}
// The same without a fence: its bytes count toward the phase of that block's `barrier`.
template <int Bytes> TL_DEVICE void send_to_block(void* to, const void* from, uint64_t* barrier, int rank) {
  uint32_t target, signal;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(target) : "r"(shared_address(to)), "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(signal) : "r"(shared_address(barrier)), "r"(rank));
  if constexpr (Bytes == 4)
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(target), "r"(*(const uint32_t*)from), "r"(signal) : "memory");
  else
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 ::"r"(target), "l"(*(const uint64_t*)from), "r"(signal) : "memory");
}

// TMA

TL_DEVICE void fence_global_proxy_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// The grid

// A cooperative launch gets a counter from the driver. Each barrier adds 2^31 to it in all, which flips its top bit.
TL_DEVICE void sync_grid() {
  __syncthreads();
  if (threadIdx.x == 0) {
    uint32_t high, low, old, seen;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    const uint64_t counter = (uint64_t(high) << 32 | low) + 4;
    const uint32_t share = blockIdx.x | blockIdx.y | blockIdx.z ? 1 : 0x80000001u - gridDim.x * gridDim.y * gridDim.z;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(share) : "memory");
    do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    while (!((old ^ seen) >> 31));
  }
  __syncthreads();
}

}  // namespace tl
