// What CUDA text that a program brings can rely on, and how values pass between it and the kernel.
#pragma once

#include <tl/foreign_target.h>
#include <tl/tilelang.h>

namespace tl {

// A narrow float that converts as a number does.
template <Format F> struct Number {
  Narrow<F> value;
  Number() = default;
  TL_DEVICE Number(float wide) : value(narrow<F>(wide)) {}
  TL_DEVICE operator float() const { return widen(value); }
};

template <class T> TL_DEVICE T to_foreign(T value) { return value; }
template <Format F> TL_DEVICE Number<F> to_foreign(Narrow<F> value) { return reinterpret<Number<F>>(value); }
template <Format F> TL_DEVICE Number<F>* to_foreign(Narrow<F>* pointer) { return (Number<F>*)pointer; }
template <class T, class Result> TL_DEVICE T from_foreign(Result result) {
  if constexpr (Traits<T>::is_narrow) return cast<T>(float(result));
  else if constexpr (__is_class(T)) return reinterpret<T>(result);
  else return T(result);
}

// Blocks are launched with one dim. Foreign code sees the dims that T.Kernel was given.
struct Index3 {
  uint32_t x, y, z;
};
TL_DEVICE int flat_thread() { return threadIdx.x; }

}  // namespace tl

#ifdef TL_BLOCK_X
#undef threadIdx
#undef blockDim
#define threadIdx \
  (tl::Index3{uint32_t(tl::flat_thread() % TL_BLOCK_X), uint32_t(tl::flat_thread() / TL_BLOCK_X % TL_BLOCK_Y), \
              uint32_t(tl::flat_thread() / (TL_BLOCK_X * TL_BLOCK_Y))})
#define blockDim (tl::Index3{TL_BLOCK_X, TL_BLOCK_Y, TL_BLOCK_Z})
#endif

using half_t = tl::Number<tl::Format::f16>;
using bfloat16_t = tl::Number<tl::Format::bf16>;
using fp8_e4_t = tl::Number<tl::Format::e4m3>;
using fp8_e5_t = tl::Number<tl::Format::e5m2>;
using uint = unsigned int;
using uchar = unsigned char;
using ushort = unsigned short;

// The files named by `-include` flags. They come here so that they see all of the above.
#ifdef TL_INCLUDE_0
#include TL_INCLUDE_0
#endif
#ifdef TL_INCLUDE_1
#include TL_INCLUDE_1
#endif
#ifdef TL_INCLUDE_2
#include TL_INCLUDE_2
#endif
#ifdef TL_INCLUDE_3
#include TL_INCLUDE_3
#endif
#ifdef TL_INCLUDE_4
#include TL_INCLUDE_4
#endif
#ifdef TL_INCLUDE_5
#include TL_INCLUDE_5
#endif
#ifdef TL_INCLUDE_6
#include TL_INCLUDE_6
#endif
#ifdef TL_INCLUDE_7
#include TL_INCLUDE_7
#endif
