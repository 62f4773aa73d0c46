// Instructions that sm_90a adds: mbarriers with byte counts, TMA, wgmma and clusters.
#pragma once

namespace tl {

TL_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
TL_DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// A barrier that orders no memory, and so avoids the device-wide fence of `cluster_sync`.
TL_DEVICE void cluster_meet() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
// True in one lane of a converged warp. The CUDA compiler then knows that only one lane issues TMA.
TL_DEVICE bool elect_one() {
  uint32_t is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(is_elected));
  return is_elected;
}
TL_DEVICE void await_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
TL_DEVICE void allow_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }
template <int Count> TL_DEVICE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }
template <int Count> TL_DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

// mbarriers

TL_DEVICE void mbarrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
TL_DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
TL_DEVICE void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
TL_DEVICE void mbarrier_arrive_in_block(uint64_t* barrier, int rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote];}"
               ::"r"(shared_address(barrier)), "r"(rank) : "memory");
}
TL_DEVICE void mbarrier_arrive_expecting(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
TL_DEVICE void mbarrier_wait(uint64_t* barrier, int parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// TMA. Coordinates come fastest dim first.

TL_DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

#define TL_FOR_RANK(emit)                                  \
  if constexpr (sizeof...(Index) == 1) emit("1d", "{%0}"); \
  else if constexpr (sizeof...(Index) == 2) emit("2d", "{%0,%1}");       \
  else if constexpr (sizeof...(Index) == 3) emit("3d", "{%0,%1,%2}");    \
  else if constexpr (sizeof...(Index) == 4) emit("4d", "{%0,%1,%2,%3}"); \
  else emit("5d", "{%0,%1,%2,%3,%4}")
#define TL_TMA(instruction, ...) \
  asm volatile(instruction ::TL_OPERANDS_4("r", at, 0), "r"(at[4]), "l"(&map), __VA_ARGS__ : "memory")
// On sm_120 a load into the cluster's address space is a call into the driver. Older PTX has no other form.
#if __CUDA_ARCH__ >= 1200
#define TL_OWN_BLOCK "cta"
#else
#define TL_OWN_BLOCK "cluster"
#endif
#define TL_TMA_LOAD(rank, point, space, modifiers, operands)                                                      \
  TL_TMA("cp.async.bulk.tensor." rank ".shared::" space ".global.mbarrier::complete_tx::bytes" modifiers         \
         " [%6], [%5, " point "], [%7]" operands ";", "r"(shared_address(to)), "r"(shared_address(barrier)),      \
         "h"(uint16_t(Mask)), "l"(policy))
#define TL_PLAIN_LOAD(rank, point) TL_TMA_LOAD(rank, point, TL_OWN_BLOCK, "", "")
#define TL_MULTICAST_LOAD(rank, point) TL_TMA_LOAD(rank, point, "cluster", ".multicast::cluster", ", %8")
#define TL_HINTED_LOAD(rank, point) TL_TMA_LOAD(rank, point, TL_OWN_BLOCK, ".L2::cache_hint", ", %9")
#define TL_HINTED_MULTICAST_LOAD(rank, point) TL_TMA_LOAD(rank, point, "cluster", ".multicast::cluster.L2::cache_hint", ", %8, %9")
#define TL_PLAIN_STORE(rank, point) \
  TL_TMA("cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%5, " point "], [%6];", "r"(shared_address(from)))
#define TL_SUMMING_STORE(rank, point) \
  TL_TMA("cp.reduce.async.bulk.tensor." rank ".global.shared::cta.add.bulk_group [%5, " point "], [%6];", "r"(shared_address(from)))

// With a `Mask`, the box lands at the same place in each of those blocks, and counts on that block's barrier.
// `Eviction` is 0 for normal, 1 for first and 2 for last. `IsOwn` tells the simulator that the program itself issues it.
template <int Mask, int Eviction, bool IsOwn = false, class... Index>
TL_DEVICE void tma_fetch(void* to, const TensorMap& map, uint64_t* barrier, Index... index) {
  const int at[5] = {index...};
  uint64_t policy = 0;
  if constexpr (Eviction == 1) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else if constexpr (Eviction == 2) asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  if constexpr (Mask == 0 && Eviction == 0) { TL_FOR_RANK(TL_PLAIN_LOAD); }
  else if constexpr (Mask == 0) { TL_FOR_RANK(TL_HINTED_LOAD); }
  else if constexpr (Eviction == 0) { TL_FOR_RANK(TL_MULTICAST_LOAD); }
  else { TL_FOR_RANK(TL_HINTED_MULTICAST_LOAD); }
}
// (w, h, n) is the first pixel's place in the map's bounding box. Each pixel is read (dw, dh) from its place.
#define TL_IM2COL(space, modifier, operand)                                                                          \
  asm volatile("cp.async.bulk.tensor.4d.shared::" space ".global.im2col.mbarrier::complete_tx::bytes" modifier       \
               " [%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8}" operand ";"                                               \
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(c), "r"(w), "r"(h), "r"(n),   \
               "h"(uint16_t(dw)), "h"(uint16_t(dh)), "h"(uint16_t(Mask)) : "memory")
template <int Mask>
TL_DEVICE void tma_fetch_im2col(void* to, const TensorMap& map, uint64_t* barrier, int c, int w, int h, int n, int dw, int dh) {
  if constexpr (Mask == 0) TL_IM2COL(TL_OWN_BLOCK, "", "");
  else TL_IM2COL("cluster", ".multicast::cluster", ", %9");
}
#define TL_PREFETCH(rank, point) TL_TMA("cp.async.bulk.prefetch.tensor." rank ".L2.global [%5, " point "];", "n"(0))
template <class... Index> TL_DEVICE void tma_prefetch(const TensorMap& map, Index... index) {
  const int at[5] = {index...};
  TL_FOR_RANK(TL_PREFETCH);
}
template <bool Summed, class... Index> TL_DEVICE void tma_store(const TensorMap& map, const void* from, Index... index) {
  const int at[5] = {index...};
  if constexpr (Summed) { TL_FOR_RANK(TL_SUMMING_STORE); }
  else { TL_FOR_RANK(TL_PLAIN_STORE); }
}
TL_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int Pending> TL_DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Pending) : "memory"); }
template <int Pending> TL_DEVICE void tma_store_wait_read() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory"); }

// The inverse of `load_matrices<4, false>`.
TL_DEVICE void store_matrices(void* row, const void* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(shared_address(row)), TL_OPERANDS_4("r", ((const uint32_t*)from), 0) : "memory");
}

// wgmma. The compiler writes out the shapes that a kernel uses.

template <int N, class A, class B, bool TransposeA, bool TransposeB, class D>
TL_DEVICE void wgmma_shared(D* d, uint64_t a, uint64_t b, bool accumulate);
template <int N, class A, class B, bool TransposeA, bool TransposeB, class D>
TL_DEVICE void wgmma_registers(D* d, const void* a, uint64_t b, bool accumulate);

TL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> TL_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"); }

// Ends a basic block, with a loop that never repeats. Within one, ptxas moves a wait above the arithmetic that it should hide.
TL_DEVICE void keep_order() {
  asm volatile("{.reg .pred p; .reg .u32 bytes; mov.u32 bytes, %dynamic_smem_size; setp.eq.u32 p, bytes, 1;"
               "AGAIN: @p nanosleep.u32 0; @p bra.uni AGAIN;}");
}

// Nothing that uses the value moves above this. ptxas cannot tell that it changes no bit.
template <class T> TL_DEVICE void keep_value(T* value) {
  if constexpr (sizeof(T) >= 4) {
    uint32_t bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    asm volatile("xor.b32 %0, %0, %1;" : "+r"(*(uint32_t*)value) : "r"(bytes >> 31));
  }
}

template <int Count, class T> TL_DEVICE void pin_registers(T* registers) {
#pragma unroll
  for (int i = 0; i < Count * sizeof(T) / 4; ++i) {
    if constexpr (is_same<T, float>()) asm volatile("" : "+f"(registers[i])::"memory");
    else asm volatile("" : "+r"(((uint32_t*)registers)[i])::"memory");
  }
}

}  // namespace tl
