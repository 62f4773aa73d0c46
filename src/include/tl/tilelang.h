// What generated kernels call. Every hardware instruction is in <tl/hardware.h>, of which the
// simulator has a twin; this file is plain C++ on top of either.
// A TL_NO_ macro leaves out a part that the source does not use. `_OPTIONAL` in nvrtc.py must match all that it offers.
#pragma once

#include <tl/hardware.h>
#include <tl/bits.h>
#ifndef TL_NO_SMALL_TYPES
#include <tl/small_types.h>
#endif

namespace tl {

template <class T> struct Traits {
  enum : bool { is_float = false, is_narrow = false };
};
template <> struct Traits<float> {
  enum : bool { is_float = true, is_narrow = false };
};
template <> struct Traits<double> : Traits<float> {};
template <Format F> struct Traits<Narrow<F>> {
  enum : bool { is_float = true, is_narrow = true };
};

template <class To, class From> TL_DEVICE To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From), "the widths differ");
  union Both {
    From from;
    To to;
  } both{value};
  return both.to;
}
template <class T> TL_DEVICE T from_bits(uint64_t bits) {
  if constexpr (sizeof(T) == 8) return reinterpret<T>(bits);
  else if constexpr (sizeof(T) == 4) return reinterpret<T>(uint32_t(bits));
  else return T{decltype(T::bits)(bits)};
}

// Floats round to nearest even. Toward integers they truncate, saturate at 32 or 64 bits, then wrap.
template <class To, class From> TL_DEVICE To cast(From value) {
  if constexpr (is_same<To, From>()) return value;
  else if constexpr (Traits<From>::is_narrow) return cast<To>(widen(value));
  else if constexpr (Traits<To>::is_narrow) return narrow<To::format()>(float(value));
  else if constexpr (!Traits<From>::is_float || Traits<To>::is_float || is_same<To, bool>()) return To(value);
  else if constexpr (sizeof(To) < 4) return To(truncate<int>(value));
  else return truncate<To>(value);
}

// For a value that has a register to itself. The multipliers can shift, at twice the rate of `widen`'s permutation.
TL_DEVICE float widen_single(bfloat16 value) { return from_bits<float>(uint32_t(value.bits) << 16); }

// Narrow floats compute in float and round once, which for these operators is exact.
#define TL_NARROW_OPERATOR(op) \
  template <Format F> TL_DEVICE Narrow<F> operator op(Narrow<F> a, Narrow<F> b) { return narrow<F>(widen(a) op widen(b)); }
#define TL_NARROW_COMPARISON(op) \
  template <Format F> TL_DEVICE bool operator op(Narrow<F> a, Narrow<F> b) { return widen(a) op widen(b); }
TL_NARROW_OPERATOR(+) TL_NARROW_OPERATOR(-) TL_NARROW_OPERATOR(*) TL_NARROW_OPERATOR(/)
TL_NARROW_COMPARISON(<) TL_NARROW_COMPARISON(<=) TL_NARROW_COMPARISON(>) TL_NARROW_COMPARISON(>=)
TL_NARROW_COMPARISON(==) TL_NARROW_COMPARISON(!=)

#define TL_FLOAT_FUNCTION(name, c_name)                                                    \
  template <class T, class... More> TL_DEVICE T name(T x, More... more) {                  \
    if constexpr (is_same<T, double>()) return TL_LIBM(c_name)(x, more...);                  \
    else return cast<T>(TL_LIBM(c_name##f)(cast<float>(x), cast<float>(more)...));         \
  }
#define TL_MATH(name) TL_FLOAT_FUNCTION(name, name)
TL_MATH(exp) TL_MATH(exp2) TL_MATH(exp10) TL_MATH(log) TL_MATH(log2) TL_MATH(log10) TL_MATH(log1p) TL_MATH(sqrt)
TL_MATH(erf) TL_MATH(sin) TL_MATH(cos) TL_MATH(tan) TL_MATH(sinh) TL_MATH(cosh) TL_MATH(tanh) TL_MATH(asin)
TL_MATH(acos) TL_MATH(atan) TL_MATH(atan2) TL_MATH(pow) TL_MATH(copysign) TL_MATH(fmod) TL_MATH(hypot) TL_MATH(fma)
TL_MATH(asinh) TL_MATH(acosh) TL_MATH(atanh) TL_MATH(expm1) TL_MATH(nextafter)
TL_MATH(floor) TL_MATH(ceil) TL_MATH(trunc) TL_FLOAT_FUNCTION(nearbyint, rint)
TL_FLOAT_FUNCTION(float_abs, fabs) TL_FLOAT_FUNCTION(float_max, fmax) TL_FLOAT_FUNCTION(float_min, fmin)

template <class T> TL_DEVICE T rsqrt(T x) {
  if constexpr (is_same<T, double>()) return 1.0 / sqrt(x);
  else return cast<T>(reciprocal_root(cast<float>(x)));
}
template <class T> TL_DEVICE T sigmoid(T x) {
  if constexpr (Traits<T>::is_narrow) return cast<T>(sigmoid(widen(x)));
  else return T(1) / (T(1) + exp(-x));
}
template <class T> TL_DEVICE T neg(T x) {
  if constexpr (Traits<T>::is_narrow) return cast<T>(-widen(x));
  else return -x;
}
template <class T> TL_DEVICE T abs(T x) {
  if constexpr (Traits<T>::is_float) return float_abs(x);
  else return x < 0 ? T(0 - uint64_t(x)) : x;
}
template <class T> TL_DEVICE T max(T a, T b) {
  if constexpr (Traits<T>::is_float) return float_max(a, b);
  else return a > b ? a : b;
}
// `test ? array[i] : array[j]` would choose between addresses, and so move the array out of registers.
template <class T> TL_DEVICE T pick(bool test, T a, T b) { return test ? a : b; }
template <int Count, class T> TL_DEVICE T chosen(const T* array, int index) {
  T value;
  move_chosen<sizeof(T), Count>(&value, array, index);
  return value;
}
template <class T> TL_DEVICE T min(T a, T b) {
  if constexpr (Traits<T>::is_float) return float_min(a, b);
  else return a < b ? a : b;
}
template <class T> TL_DEVICE bool isnan(T x) { return x != x; }
template <class T> TL_DEVICE bool isinf(T x) { return abs(cast<double>(x)) > 1.7976931348623157e308; }
template <class T> TL_DEVICE bool isfinite(T x) { return !isnan(x) && !isinf(x); }
template <class T> TL_DEVICE T nanmax(T a, T b) {
  if constexpr (is_same<T, float>()) return max_keeping_nan(a, b);
  else return isnan(a) || a > b ? a : b;
}
template <class T> TL_DEVICE T nanmin(T a, T b) { return isnan(a) || a < b ? a : b; }
template <class T> TL_DEVICE int clz(T x) { return x ? leading_zeros(uint64_t(x) << (64 - 8 * sizeof(T))) : 8 * sizeof(T); }
template <class T> TL_DEVICE int ffs(T x) { return x ? 64 - leading_zeros(uint64_t(x) & -uint64_t(x)) : 0; }
template <class T> TL_DEVICE T popcount(T x) { return T(count_ones(uint64_t(x) << (64 - 8 * sizeof(T)))); }

#ifndef TL_NO_RARE_MATH
// One operation, rounded once in the given direction and never fused with its neighbours.
#define TL_IEEE(name)                                                                                \
  template <Rounding R, class T, class... More> TL_DEVICE T ieee_##name(T x, More... more) {         \
    if constexpr (Traits<T>::is_narrow) return cast<T>(rounded_##name<R>(widen(x), widen(more)...)); \
    else return rounded_##name<R>(x, more...);                                                       \
  }
TL_IEEE(add) TL_IEEE(mul) TL_IEEE(div) TL_IEEE(fma) TL_IEEE(sqrt)

// The top byte counts the powers of two from 2^-60 on.
TL_DEVICE uint32_t extremeness(const float* x, bool may_be_zero) { return may_be_zero && *x == 0 ? 0 : reinterpret<uint32_t>(*x) * 2 - (67 << 24); }
// The steps of the GPU's own division, which round correctly for operands between 2^-60 and 2^60.
TL_DEVICE float plain_quotient(float a, float b) {
#if __USE_FAST_MATH__
  return a / b;
#endif
  const float rough = fast_rcp(b), inverse = fma(rough, fma(-b, rough, 1.0f), rough), first = a * inverse;
  return copysign(fma(inverse, fma(-b, first, a), first), first);
}

// Round to nearest, then step to the neighbour if that went the wrong way. `value` is exact as a double.
template <class To, Rounding R> TL_DEVICE To cast_toward(double value) {
  using Bits = typename Unsigned<sizeof(To)>::type;
  const To nearest = cast<To>(value);
  const double size = abs(cast<double>(nearest));
  const bool grows = R == Rounding::ru ? value > 0 : R == Rounding::rd && value < 0;
  const bool is_largest = sizeof(To) == 1 && size == cast<double>(cast<To>(1e30f));
  const int step = grows ? size < abs(value) && !is_largest : -int(size > abs(value));
  return reinterpret<To>(Bits(reinterpret<Bits>(nearest) + step));
}

// The four words around `position` in a stream of Philox4x32-10, numbered as in cuRAND.
TL_DEVICE Vector<uint32_t, 4> philox_block(uint64_t seed, uint64_t stream, uint64_t position) {
  uint32_t a = position >> 2, b = position >> 34, c = stream, d = stream >> 32, key0 = seed, key1 = seed >> 32;
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    const uint64_t first = wide_product(a, 0xD2511F53), second = wide_product(c, 0xCD9E8D57);
    a = uint32_t(second >> 32) ^ b ^ key0, b = second, c = uint32_t(first >> 32) ^ d ^ key1, d = first;
  }
  return {{a, b, c, d}};
}
TL_DEVICE uint32_t philox(Vector<uint32_t, 4> block, uint64_t position) {
  const uint32_t a = block.lanes[0], b = block.lanes[1], c = block.lanes[2], d = block.lanes[3];
  return position & 2 ? (position & 1 ? d : c) : position & 1 ? b : a;
}
// Four words from any position.
TL_DEVICE Vector<uint32_t, 4> philox_words(uint64_t seed, uint64_t stream, uint64_t position) {
  const Vector<uint32_t, 4> low = philox_block(seed, stream, position);
  if (position % 4 == 0) return low;
  const Vector<uint32_t, 4> high = philox_block(seed, stream, position + 4);
  uint32_t words[7];
  for (int i = 0; i < 7; ++i) words[i] = i < 4 ? low.lanes[i] : high.lanes[i - 4];
  for (int i = 0; i < 5; ++i) words[i] = pick(position & 2, words[i + 2], words[i]);
  for (int i = 0; i < 4; ++i) words[i] = pick(position & 1, words[i + 1], words[i]);
  return {{words[0], words[1], words[2], words[3]}};
}
// As exported kernels of version 1 call it.
TL_DEVICE uint32_t philox(uint64_t seed, uint64_t stream, uint64_t position) { return philox(philox_block(seed, stream, position), position); }
#endif

template <class T> TL_DEVICE T floor_mod(T a, T b) {
  const T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}
#ifndef TL_NO_RARE_MATH
// For a divisor of 32 bits, as in a hash table. The GPU's own 64-bit division is a call, so several cannot overlap.
TL_DEVICE int64_t floor_mod_narrow(int64_t a, int b) {
#if __CUDA_ARCH__ % 100 || __CUDA_ARCH__ > 1000  // These have slow doubles.
  return floor_mod(a, int64_t(b));
#endif
  expect(b != 0, "An integer is divided by zero");
  double inverse = fast_rcp(float(b));
  for (int step = 0; step < 2; ++step) inverse += inverse * (1.0 - inverse * b);
  // The first quotient falls a little short, so it cannot overflow. The second is off by less than one.
  const auto less = [b](int64_t from, double times) { return int64_t(uint64_t(from) - uint64_t(int64_t(times)) * uint64_t(b)); };
  const int64_t rough = less(a, a * inverse * (1.0 - 0x1p-50)), rest = less(rough, nearbyint(rough * inverse));
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
#endif
template <class T> TL_DEVICE T floor_div(T a, T b) {
  const T rest = a % b;
  return a / b - (rest != 0 && (rest < 0) != (b < 0));
}

// For counts that may reach the type's width, which shift all the bits out.
template <class T> TL_DEVICE T shift_left(T a, T count) { return uint64_t(count) < 8 * sizeof(T) ? T(a << count) : T(0); }
template <class T> TL_DEVICE T shift_right(T a, T count) {
  return uint64_t(count) < 8 * sizeof(T) ? T(a >> count) : T(a < 0 ? -1 : 0);
}

// Values of any width move between lanes as 32-bit words.
template <Shuffle Kind, class T> TL_DEVICE T shuffle_any(T value, int lane, int width, uint32_t mask) {
  if constexpr (sizeof(T) > 4) {
    auto words = reinterpret<Vector<uint32_t, sizeof(T) / 4>>(value);
    for (uint32_t& word : words.lanes) word = shuffle_word<Kind>(word, lane, width, mask);
    return reinterpret<T>(words);
  } else {
    using Bits = typename Unsigned<sizeof(T)>::type;
    return reinterpret<T>(Bits(shuffle_word<Kind>(reinterpret<Bits>(value), lane, width, mask)));
  }
}
#define TL_SHUFFLE(name, kind)                                                                   \
  template <class T> TL_DEVICE T name(T value, int lane, int width = 32, uint32_t mask = ~0u) {  \
    return shuffle_any<Shuffle::kind>(value, lane, width, mask);                                 \
  }
TL_SHUFFLE(shuffle, index) TL_SHUFFLE(shuffle_xor, butterfly) TL_SHUFFLE(shuffle_up, up) TL_SHUFFLE(shuffle_down, down)

// The CUDA compiler keeps this result in a uniform register, where descriptors must be.
TL_DEVICE int warp_uniform(int value) { return shuffle(value, 0); }

#ifndef TL_NO_ATOMICS
// Bit 0 of `Order` asks for acquire, bit 1 for release, and bit 2 for one order of all such atomics.
template <int Order> TL_DEVICE void fence_before() {
  if constexpr ((Order & 4) != 0) fence_device();
  else if constexpr ((Order & 2) != 0) fence_release();
}
#define TL_ATOMIC(name, operation)                                                         \
  template <int Order, class Pointer, class T> TL_DEVICE T name(Pointer to, T value) {     \
    fence_before<Order>();                                                                 \
    const T old = atomic<Atomic::operation>(to, value, [](T a, T b) { return combine_##operation(a, b); }); \
    if constexpr ((Order & 1) != 0) fence_acquire();                                       \
    return old;                                                                            \
  }
template <class T> TL_DEVICE T combine_add(T a, T b) { return T(a + b); }
template <class T> TL_DEVICE T combine_max(T a, T b) { return max(a, b); }
template <class T> TL_DEVICE T combine_min(T a, T b) { return min(a, b); }
template <class T> TL_DEVICE T combine_bit_or(T a, T b) { return T(a | b); }
TL_ATOMIC(atomic_add, add) TL_ATOMIC(atomic_max, max) TL_ATOMIC(atomic_min, min)
TL_ATOMIC(atomic_or, bit_or)
// Each element is added atomically. The overloads for a GPU with vector atomics take plain pointers.
template <int Count, class Pointer, class T> TL_DEVICE void add_vector(Pointer to, const T* terms) {
  for (int place = 0; place < Count; ++place) atomic_add<0>(to + place, terms[place]);
}
template <int Order, class Pointer, class T> TL_DEVICE T atomic_load(Pointer from, T) {
  fence_before<Order>();
  const T value = reinterpret<T>(load_fresh(view<typename Unsigned<sizeof(T)>::type>(from)));
  if constexpr ((Order & 1) != 0) fence_acquire();
  return value;
}
template <int Order, class Pointer, class T> TL_DEVICE T atomic_store(Pointer to, T value) {
  using Bits = typename Unsigned<sizeof(T)>::type;
  fence_before<Order>();
  store_fresh(view<Bits>(to), reinterpret<Bits>(value));
  if constexpr ((Order & 1) != 0) fence_device();
  return value;
}

// Two 4-bit elements share a byte, the even one in its low half.
template <class T, class Bytes> TL_DEVICE T load_nibble(Bytes bytes, int64_t index) {
  return T::from_nibble(bytes[index >> 1] >> (index & 1) * 4 & 15);
}
template <class T> TL_DEVICE void store_own_nibble(uint8_t* bytes, int64_t index, T value) {
  const int shift = (index & 1) * 4;
  bytes[index >> 1] = (bytes[index >> 1] & ~(15 << shift)) | (value.bits & 15) << shift;
}
template <class Bytes, class T> TL_DEVICE void store_nibble(Bytes bytes, int64_t index, T value) {
  const int shift = (index & 1) * 4;
  atomic<Atomic::other>(hand_over(bytes) + (index >> 1), uint8_t(value.bits & 15),
                           [shift](uint8_t old, uint8_t nibble) { return uint8_t((old & ~(15 << shift)) | nibble << shift); });
}
#endif

template <class T, class... More> TL_DEVICE Vector<T, 1 + sizeof...(More)> pack(T first, More... more) { return {{first, more...}}; }
template <class T, int Lanes> TL_DEVICE T lane(Vector<T, Lanes> vector, int index) { return vector.lanes[index]; }

// Two 16-bit floats at once. A GPU has overloads of these, and of the scalar operators, that are one instruction.
template <class T> TL_DEVICE Vector<T, 2> load_pair(const T* from) { return *(const Vector<T, 2>*)from; }
template <class T> TL_DEVICE void store_pair(T* to, Vector<T, 2> pair) { *(Vector<T, 2>*)to = pair; }
template <class T> TL_DEVICE Vector<T, 2> pack_narrowed(float low, float high) {
  const float wide[] = {low, high};
  Vector<T, 2> pair;
  convert_pair(pair.lanes, wide);
  return pair;
}
template <class T> TL_DEVICE void widen_pair(half* to, const T* from) { to[0] = cast<half>(from[0]), to[1] = cast<half>(from[1]); }
#define TL_PAIR(name, result)                                                                   \
  template <class T> TL_DEVICE Vector<T, 2> pair_##name(Vector<T, 2> x, Vector<T, 2> y = {}) {  \
    const auto one = [](T a, T b) { return result; };                                           \
    return {{one(x.lanes[0], y.lanes[0]), one(x.lanes[1], y.lanes[1])}};                        \
  }
TL_PAIR(add, a + b) TL_PAIR(sub, a - b) TL_PAIR(mul, a * b) TL_PAIR(max, max(a, b)) TL_PAIR(min, min(a, b))
TL_PAIR(abs, abs(a)) TL_PAIR(neg, neg(a))

// A cursor is (stage, phase).
template <int Stages> TL_DEVICE void next_stage(int* cursor) {
  if (++cursor[0] == Stages) {
    cursor[0] = 0;
    cursor[1] ^= 1;
  }
}

// The wgmma descriptor of a tile in panels of `Swizzle` bytes, `PanelBytes` apart. Every 8 rows take `StrideBytes`.
template <int Swizzle, int PanelBytes, int StrideBytes = 8 * Swizzle, class Pointer> TL_DEVICE uint64_t matrix_descriptor(Pointer start) {
  constexpr uint64_t mode = Swizzle == 128 ? 1 : Swizzle == 64 ? 2 : Swizzle == 32 ? 3 : 0;
  constexpr uint64_t high = mode << 62 | uint64_t(StrideBytes / 16) << 32;
  return high | ((shared_address(start) & 0x3FFFF) >> 4 | uint32_t(PanelBytes / 16) << 16);
}

}  // namespace tl

#ifndef TL_NO_MMA
#include <tl/accurate_mma.h>
#endif
