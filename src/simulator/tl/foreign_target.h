// The common CUDA built-ins, for foreign text on the simulator. Inline PTX has no twin.
#pragma once

#include <math.h>
#include <stdio.h>
#include <tl/tilelang.h>

#define TL_VECTOR_TYPES(name, T)                                                 \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                             \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                       \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                     \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
TL_VECTOR_TYPES(int, int) TL_VECTOR_TYPES(uint, unsigned) TL_VECTOR_TYPES(float, float)

#define __syncthreads() tl::sync_threads()
#define __syncwarp(...) tl::sync_warp(__VA_ARGS__)
#define __threadfence() tl::fence_device()
#define __shfl_sync(mask, ...) TL_FOREIGN_SHUFFLE(shuffle, mask, __VA_ARGS__, 32)
#define __shfl_xor_sync(mask, ...) TL_FOREIGN_SHUFFLE(shuffle_xor, mask, __VA_ARGS__, 32)
#define __shfl_up_sync(mask, ...) TL_FOREIGN_SHUFFLE(shuffle_up, mask, __VA_ARGS__, 32)
#define __shfl_down_sync(mask, ...) TL_FOREIGN_SHUFFLE(shuffle_down, mask, __VA_ARGS__, 32)
#define TL_FOREIGN_SHUFFLE(name, mask, value, lane, width, ...) tl::name(value, lane, width, mask)
#define __activemask() tl::sim::active_mask(__LINE__)
#define __ballot_sync(mask, vote) tl::ballot(vote, mask)
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __ldg(pointer) (*(pointer))

namespace tl {
inline int64_t to_foreign(int64_t number) { return sim::show_number(number), number; }
inline uint64_t to_foreign(uint64_t number) { return sim::show_number(number), number; }
}  // namespace tl

inline size_t __cvta_generic_to_shared(const void* pointer) { return (const char*)pointer - tl::sim::now->shared; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fmaf_ieee_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float rsqrtf(float x) { return tl::reciprocal_root(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __dp4a(int a, int b, int sum) { return tl::dp4a(a, b, sum); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __float2half_rz(float x) { return tl::widen(tl::cast_toward<tl::half, tl::Rounding::rz>(x)); }
template <class T> unsigned __match_any_sync(unsigned mask, T value) {
  unsigned alike = 0;
  for (int lane = 0; lane < 32; ++lane)
    if (mask >> lane & 1) alike |= unsigned(tl::shuffle(value, lane, 32, mask) == value) << lane;
  return alike;
}
template <class T, class U> T atomicAdd(T* to, U value) {
  const T old = *to;
  *to = old + value;
  return old;
}
