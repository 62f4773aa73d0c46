// Types that the hardware header and its twin share. No standard header is needed, as NVRTC has none.
#pragma once

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;

namespace tl {

// Constants are functions or enumerators. NVRTC would keep a device variable for each, which every launch must bind.
template <class A, class B> struct Same { enum : bool { value = false }; };
template <class A> struct Same<A, A> { enum : bool { value = true }; };
template <class A, class B> constexpr bool is_same() { return Same<A, B>::value; }

template <int Bytes> struct Unsigned;
template <> struct Unsigned<1> { using type = uint8_t; };
template <> struct Unsigned<2> { using type = uint16_t; };
template <> struct Unsigned<4> { using type = uint32_t; };
template <> struct Unsigned<8> { using type = uint64_t; };

enum class Format { f16, bf16, e4m3, e5m2, e2m1, e8m0 };

// A float of fewer than 32 bits.
template <Format F> struct Narrow {
  static constexpr Format format() { return F; }
  typename Unsigned<F == Format::f16 || F == Format::bf16 ? 2 : 1>::type bits;
  static constexpr Narrow from_nibble(uint8_t nibble) { return {nibble}; }
};
using half = Narrow<Format::f16>;
using bfloat16 = Narrow<Format::bf16>;
using float8_e4m3 = Narrow<Format::e4m3>;
using float8_e5m2 = Narrow<Format::e5m2>;
using float4_e2m1 = Narrow<Format::e2m1>;
using float8_e8m0 = Narrow<Format::e8m0>;

// Adjacent values that move and compute as one.
template <class T, int Lanes> struct alignas(sizeof(T) * Lanes < 16 ? sizeof(T) * Lanes : 16) Vector {
  T lanes[Lanes];
};

enum class Rounding { rn, rz, ru, rd };
enum class Shuffle { index, butterfly, up, down };
enum class Atomic { add, max, min, bit_or, other };

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

}  // namespace tl
