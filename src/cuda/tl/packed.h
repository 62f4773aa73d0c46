// 16-bit arithmetic and vector atomics. These overloads give the values of the plain C++ in <tl/tilelang.h>.
#pragma once

namespace tl {

// The explicit rounding keeps a product and a sum from being fused.
#define TL_BINARY_16(T, scalar, pair, instruction)                                                               \
  TL_DEVICE T scalar(T a, T b) {                                                                                 \
    asm(instruction " %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));                                                \
    return a;                                                                                                    \
  }                                                                                                              \
  TL_DEVICE Vector<T, 2> pair(Vector<T, 2> a, Vector<T, 2> b) {                                                  \
    asm(instruction "x2 %0, %0, %1;" : "+r"(*(uint32_t*)&a) : "r"(*(const uint32_t*)&b));                        \
    return a;                                                                                                    \
  }
#define TL_UNARY_16(T, name, type)                                                                               \
  TL_DEVICE T name(T a) {                                                                                        \
    asm(#name type " %0, %0;" : "+h"(a.bits));                                                                   \
    return a;                                                                                                    \
  }                                                                                                              \
  TL_DEVICE Vector<T, 2> pair_##name(Vector<T, 2> a) {                                                           \
    asm(#name type "x2 %0, %0;" : "+r"(*(uint32_t*)&a));                                                         \
    return a;                                                                                                    \
  }
#define TL_ARITHMETIC_16(T, type)                                                                                \
  TL_BINARY_16(T, operator+, pair_add, "add.rn" type) TL_BINARY_16(T, operator-, pair_sub, "sub.rn" type)        \
  TL_BINARY_16(T, operator*, pair_mul, "mul.rn" type)
#define TL_SIGNS_AND_ORDER_16(T, type)                                                                           \
  TL_BINARY_16(T, max, pair_max, "max" type) TL_BINARY_16(T, min, pair_min, "min" type)                          \
  TL_UNARY_16(T, abs, type) TL_UNARY_16(T, neg, type)

TL_ARITHMETIC_16(half, ".f16")
#if __CUDA_ARCH__ >= 800
TL_SIGNS_AND_ORDER_16(half, ".f16") TL_SIGNS_AND_ORDER_16(bfloat16, ".bf16")
#endif

#if __CUDA_ARCH__ >= 890
TL_DEVICE void widen_pair(half* to, const float8_e4m3* from) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(*(uint32_t*)to) : "h"(*(const uint16_t*)from));
}
#endif

#if __CUDA_ARCH__ >= 900
TL_ARITHMETIC_16(bfloat16, ".bf16")

#ifndef TL_NO_ATOMICS
// To global memory, which must be aligned to the whole vector.
#define TL_ADD_VECTOR(T, Word, kind, options, type)                                                              \
  template <int Count> TL_DEVICE void add_vector(T* to, const T* terms) {                                        \
    const Word* const words = (const Word*)terms;                                                                \
    if constexpr (Count * sizeof(T) == 16)                                                                       \
      asm volatile("red.global.add" options ".v4" type " [%0], {%1,%2,%3,%4};" ::"l"(to), TL_OPERANDS_4(kind, words, 0) : "memory"); \
    else if constexpr (Count * sizeof(T) == 8)                                                                   \
      asm volatile("red.global.add" options ".v2" type " [%0], {%1,%2};" ::"l"(to), kind(words[0]), kind(words[1]) : "memory"); \
    else asm volatile("red.global.add" options type " [%0], %1;" ::"l"(to), kind(words[0]) : "memory");          \
  }
TL_ADD_VECTOR(float, float, "f", "", ".f32")
TL_ADD_VECTOR(half, uint32_t, "r", ".noftz", ".f16x2")
TL_ADD_VECTOR(bfloat16, uint32_t, "r", ".noftz", ".bf16x2")
#endif
#endif

}  // namespace tl
