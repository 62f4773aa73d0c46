// The GPU's instructions, each behind a named function.
#pragma once

#include <tl/types.h>

#define TL_DEVICE __device__ __forceinline__
#define TL_RESTRICT __restrict__
#define TL_LIBM(name) ::name
#define TL_OPERANDS_4(kind, d, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define TL_OPERANDS_16(kind, d, i) \
  TL_OPERANDS_4(kind, d, i), TL_OPERANDS_4(kind, d, i + 4), TL_OPERANDS_4(kind, d, i + 8), TL_OPERANDS_4(kind, d, i + 12)

extern __shared__ __align__(1024) unsigned char tl_shared_memory[];

namespace tl {

// Memory

template <class T> using tensor = T*;
template <class T, int Count> using array = T[Count];
template <class T> TL_DEVICE T* shared(int offset, int, const char*) { return (T*)(tl_shared_memory + offset); }
template <class T> TL_DEVICE T* tensor_at(int64_t address) {
  asm("" : "+l"(address));  // NVRTC 13.0 can loop for ever if it sees that the address was loaded.
  return (T*)__cvta_global_to_generic(address);
}
template <class T, class U> TL_DEVICE T* view(U* pointer) { return (T*)pointer; }
template <class T> TL_DEVICE void store(T* to, T value) { *to = value; }
// Only the simulator checks that the indices behind this offset lie inside their buffer.
template <class T> TL_DEVICE T checked(T offset, bool, const char*) { return offset; }
// Only the simulator reports a program that breaks this promise.
TL_DEVICE void expect(bool, const char*) {}
// What foreign code may do with a pointer is its own business.
template <class T> TL_DEVICE T* hand_over(T* pointer) { return pointer; }
template <class T> TL_DEVICE T* plain_pointer(const T* pointer) { return const_cast<T*>(pointer); }
template <class T> TL_DEVICE T load_fresh(const T* from) {
  T word;
  if constexpr (sizeof(T) == 8) asm volatile("ld.relaxed.gpu.b64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
  else if constexpr (sizeof(T) == 4) asm volatile("ld.relaxed.gpu.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  else word = *(const volatile T*)from;
  return word;
}
template <class T> TL_DEVICE void store_fresh(T* to, T word) {
  if constexpr (sizeof(T) == 8) asm volatile("st.relaxed.gpu.b64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
  else if constexpr (sizeof(T) == 4) asm volatile("st.relaxed.gpu.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
  else *(volatile T*)to = word;
}
TL_DEVICE uint32_t shared_address(const void* pointer) {
#if defined(TL_MANY_PHASES) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ <= 1300
  // With these versions' pointers of 64 bits, ptxas would keep such roles' descriptors in ordinary registers.
  return uint32_t(__cvta_generic_to_shared(tl_shared_memory)) + uint32_t((const unsigned char*)pointer - tl_shared_memory);
#endif
  return uint32_t(__cvta_generic_to_shared(pointer));
}

template <int Bytes> struct Word { using type = typename Unsigned<Bytes>::type; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

template <int Bytes> TL_DEVICE void move(void* to, const void* from, bool exists = true) {
  using W = typename Word<Bytes>::type;
  W word{};
  if (exists) word = *(const W*)from;
  *(W*)to = word;
}
// From one of the `Choices` vectors of a thread's array. An index that is not constant would put it on the stack.
template <int Bytes, int Choices> TL_DEVICE void move_chosen(void* to, const void* first, int choice) {
  using W = typename Word<Bytes>::type;
  W word = *(const W*)first;
#pragma unroll
  for (int other = 1; other < Choices; ++other) {
    const W candidate = ((const W*)first)[other];
    if (choice == other) word = candidate;
  }
  *(W*)to = word;
}
// To global memory. The CUDA compiler splits a plain store if a narrower one nearby shares its address arithmetic.
template <int Bytes> TL_DEVICE void store_words(void* to, const void* from) {
  const uint32_t* const words = (const uint32_t*)from;
  if constexpr (Bytes == 16) asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to), TL_OPERANDS_4("r", words, 0) : "memory");
  else asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(to), "r"(words[0]), "r"(words[1]) : "memory");
}
template <int Bytes, bool InL1 = false> TL_DEVICE void move_async(void* to, const void* from, bool exists = true) {
  if constexpr (Bytes == 16 && !InL1)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(Bytes), "r"(exists ? Bytes : 0) : "memory");
}
// Only a hint, so the address may lie anywhere.
TL_DEVICE void warm_element(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }
// Tells the simulator that what follows is for an iteration which a `break` may skip.
TL_DEVICE void look_ahead(bool) {}
TL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> TL_DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }
// Volatile, or the CUDA compiler computes every wgmma descriptor before the loop and spills them.
TL_DEVICE uint64_t advance_descriptor(uint64_t descriptor, int bytes) {
  asm volatile("{.reg .b32 low, high; mov.b64 {low, high}, %0; add.s32 low, low, %1; mov.b64 %0, {low, high};}"
               : "+l"(descriptor) : "r"(bytes >> 4));
  return descriptor;
}

// Numbers

template <Format F> TL_DEVICE float widen(Narrow<F> value) {
  if constexpr (F == Format::bf16) {
    // As a shift, the upper half of a word would take two instructions. As `asm`, it could not leave a branch or a loop.
    const ushort2 halves = make_ushort2(0, value.bits);
    return *(const float*)&halves;
  } else if constexpr (F == Format::e5m2) return widen(half{uint16_t(value.bits << 8)});
  else if constexpr (F == Format::f16) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
  } else {
#if __CUDA_ARCH__ >= 890
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(value.bits)));
    return widen(half{uint16_t(pair)});
#else
    if ((value.bits & 0x7F) == 0x7F) return __uint_as_float(0x7FC00000);
    return 256.0f * widen(half{uint16_t((value.bits & 0x80) << 8 | (value.bits & 0x7F) << 7)});
#endif
  }
}

// Round to an 8-bit float and saturate, for GPUs that have no instruction for it.
template <int Mantissa, int Bias, uint32_t Largest> TL_DEVICE uint32_t round_to_byte(float value) {
  const uint32_t bits = __float_as_uint(value), magnitude = bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return 0x7F;
  const int exponent = ::max(int(magnitude >> 23) - 127, 1 - Bias);
  const uint32_t steps = __float2uint_rn(scalbnf(fminf(fabsf(value), 1e9f), Mantissa - ::min(exponent, 30)));
  return (bits >> 24 & 0x80) | ::min(((exponent + Bias - 1) << Mantissa) + steps, Largest);
}

// Two floats rounded and packed, `low` in the low bits. 8-bit floats saturate, but e5m2 keeps infinities.
template <Format F> TL_DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (F == Format::f16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else if constexpr (F == Format::bf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else {
#if __CUDA_ARCH__ >= 890
    uint16_t bytes;
    if constexpr (F == Format::e4m3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    pair = bytes;
#else
    if constexpr (F == Format::e4m3) pair = round_to_byte<3, 7, 0x7E>(low) | round_to_byte<3, 7, 0x7E>(high) << 8;
    else pair = round_to_byte<2, 15, 0x7B>(low) | round_to_byte<2, 15, 0x7B>(high) << 8;
#endif
    if constexpr (F == Format::e5m2) pair += uint32_t(bool(::isinf(low))) + (uint32_t(bool(::isinf(high))) << 8);
  }
  return pair;
}
template <Format F> TL_DEVICE Narrow<F> narrow(float value) { return {decltype(Narrow<F>::bits)(narrow_pair<F>(value, 0.0f))}; }
template <Format F> TL_DEVICE void convert_pair(Narrow<F>* to, const float* from) {
  *(typename Unsigned<2 * sizeof(*to)>::type*)to = narrow_pair<F>(from[0], from[1]);
}
template <class To, class From> TL_DEVICE To truncate(From value) {
  if constexpr (is_same<From, float>()) {
    if constexpr (is_same<To, int>()) return __float2int_rz(value);
    else if constexpr (is_same<To, uint32_t>()) return __float2uint_rz(value);
    else return value != value ? 0 : is_same<To, int64_t>() ? To(__float2ll_rz(value)) : To(__float2ull_rz(value));
  } else if (value != value) return 0;
  else if constexpr (is_same<To, int>()) return __double2int_rz(value);
  else if constexpr (is_same<To, uint32_t>()) return __double2uint_rz(value);
  else return is_same<To, int64_t>() ? To(__double2ll_rz(value)) : To(__double2ull_rz(value));
}
TL_DEVICE float reciprocal_root(float x) { return rsqrtf(x); }
#ifndef TL_NO_RARE_MATH
#define TL_ROUNDED(name, single, twice)                                       \
  template <Rounding R, class T, class... More> TL_DEVICE T rounded_##name(T x, More... more) {   \
    if constexpr (is_same<T, float>()) TL_BY_ROUNDING(single)                   \
    else TL_BY_ROUNDING(twice)                                                \
  }
#define TL_BY_ROUNDING(function) \
  return R == Rounding::rn ? function##_rn(x, more...) : R == Rounding::rz ? function##_rz(x, more...) \
       : R == Rounding::ru ? function##_ru(x, more...) : function##_rd(x, more...);
TL_ROUNDED(add, __fadd, __dadd) TL_ROUNDED(mul, __fmul, __dmul) TL_ROUNDED(div, __fdiv, __ddiv)
TL_ROUNDED(fma, __fmaf, __fma) TL_ROUNDED(sqrt, __fsqrt, __dsqrt)
#endif
#define TL_FAST(name) TL_DEVICE float fast_##name(float x) { return __##name##f(x); }
TL_FAST(exp) TL_FAST(exp10) TL_FAST(log) TL_FAST(log2) TL_FAST(log10) TL_FAST(sin) TL_FAST(cos) TL_FAST(tan)
TL_DEVICE float fast_rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TL_DEVICE int dp4a(int a, int b, int sum) { return __dp4a(a, b, sum); }
TL_DEVICE int leading_zeros(uint64_t bits) { return __clzll(bits); }
// Of a product in C++, ptxas keeps an addition for the factors' upper halves.
TL_DEVICE uint64_t wide_product(uint32_t a, uint32_t b) {
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}
TL_DEVICE int count_ones(uint64_t bits) { return __popcll(bits); }
TL_DEVICE float max_keeping_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Threads

TL_DEVICE int grid_blocks() { return gridDim.x; }
TL_DEVICE void sync_threads() { __syncthreads(); }
TL_DEVICE void sync_warp(uint32_t mask = ~0u) { __syncwarp(mask); }
TL_DEVICE void named_barrier_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
TL_DEVICE void named_barrier_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
// These also leave in `any` whether it held in one of the threads.
TL_DEVICE void sync_threads(bool* any) { *any = __syncthreads_or(*any); }
TL_DEVICE void sync_warp(uint32_t mask, bool* any) { __syncwarp(mask), *any = __any_sync(mask, *any); }
TL_DEVICE void named_barrier_sync(int id, int threads, bool* any) {
  uint32_t vote = *any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "+r"(vote) : "r"(id), "r"(threads) : "memory");
  *any = vote;
}
TL_DEVICE void fence_device() { __threadfence(); }
TL_DEVICE void fence_release() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
TL_DEVICE void fence_acquire() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 13
  asm volatile("fence.acquire.gpu;" ::: "memory");  // It only empties L1, and waits for no store.
#else
  fence_release();
#endif
}
TL_DEVICE bool keep_looping(bool condition) { return condition; }
#ifndef TL_REPORTS_TO_HOST
TL_DEVICE void check(bool condition, const char* message) {
  if (!condition) {
    printf("Assertion failed: %s\n", message);
    __trap();
    __builtin_unreachable();  // So the code after an assertion may rely on it.
  }
}
template <class... Values> TL_DEVICE void print(const char* format, Values... values) { printf(format, values...); }
#endif
TL_DEVICE uint32_t ballot(bool vote, uint32_t mask) { return __ballot_sync(mask, vote); }
template <class T> TL_DEVICE T warp_sum(T word) { return __reduce_add_sync(~0u, word); }
template <class T> TL_DEVICE T warp_max(T word) { return __reduce_max_sync(~0u, word); }
template <class T> TL_DEVICE T warp_min(T word) { return __reduce_min_sync(~0u, word); }
template <Shuffle Kind> TL_DEVICE uint32_t shuffle_word(uint32_t word, int lane, int width, uint32_t mask) {
  if constexpr (Kind == Shuffle::index) return __shfl_sync(mask, word, lane, width);
  else if constexpr (Kind == Shuffle::butterfly) return __shfl_xor_sync(mask, word, lane, width);
  else if constexpr (Kind == Shuffle::up) return __shfl_up_sync(mask, word, lane, width);
  else return __shfl_down_sync(mask, word, lane, width);
}

#ifndef TL_NO_ATOMICS
template <class T, class Combine> TL_DEVICE T atomic_by_swapping(T* to, T value, Combine combine) {
  using W = typename Unsigned<sizeof(T) == 8 ? 8 : 4>::type;
  using Bits = typename Unsigned<sizeof(T)>::type;
  const int misplacement = uint64_t(to) % sizeof(W), shift = 8 * misplacement;
  W* const word = (W*)((char*)to - misplacement);
  for (W seen = *(volatile W*)word;;) {
    const Bits old = Bits(seen >> shift);
    const T combined = combine(*(const T*)&old, value);
    const W wanted = seen ^ W(old ^ *(const Bits*)&combined) << shift, expected = seen;
    if constexpr (sizeof(W) == 8) seen = atomicCAS((unsigned long long*)word, expected, wanted);
    else seen = atomicCAS(word, expected, wanted);
    if (seen == expected) return *(const T*)&old;
  }
}
template <Atomic Kind, class T, class Combine> TL_DEVICE T atomic(T* to, T value, Combine combine) {
  constexpr bool is_word = is_same<T, int>() || is_same<T, uint32_t>();
  if constexpr (Kind == Atomic::max && is_word) return atomicMax(to, value);
  else if constexpr (Kind == Atomic::min && is_word) return atomicMin(to, value);
  else if constexpr (Kind == Atomic::bit_or && is_word) return atomicOr(to, value);
  else if constexpr (Kind != Atomic::add) return atomic_by_swapping(to, value, combine);
  else if constexpr (is_word || is_same<T, float>() || is_same<T, double>()) return atomicAdd(to, value);
  else if constexpr (sizeof(T) == 8) return atomicAdd((unsigned long long*)to, (unsigned long long)value);
  else if constexpr (is_same<T, half>()) {
    asm volatile("atom.add.noftz.f16 %0, [%1], %0;" : "+h"(value.bits) : "l"(to) : "memory");
    return value;
#if __CUDA_ARCH__ >= 900
  } else if constexpr (is_same<T, bfloat16>()) {
    asm volatile("atom.add.noftz.bf16 %0, [%1], %0;" : "+h"(value.bits) : "l"(to) : "memory");
    return value;
#endif
  } else return atomic_by_swapping(to, value, combine);
}
#endif

}  // namespace tl

#include <tl/matrix.h>
#include <tl/hopper.h>
#include <tl/packed.h>

#ifdef TL_REPORTS_TO_HOST
#include <tl/reports.h>
#endif
