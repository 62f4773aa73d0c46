// Element types that no instruction converts, so both targets do it in plain C++.
#pragma once

#include <tl/hardware.h>

namespace tl {

// A 4-bit integer as a value. In memory two share a byte.
template <bool Signed> struct Nibble {
  uint8_t bits;
  Nibble() = default;
  TL_DEVICE constexpr Nibble(int64_t value) : bits(value & 15) {}
  TL_DEVICE constexpr operator int() const { return Signed ? ((bits & 15) ^ 8) - 8 : bits & 15; }
  static TL_DEVICE constexpr Nibble from_nibble(uint8_t nibble) { return nibble; }
};
using signed4 = Nibble<true>;
using unsigned4 = Nibble<false>;

union FloatBits {
  uint32_t bits;
  float value;
};

TL_DEVICE float widen(float4_e2m1 x) { return FloatBits{uint32_t(x.bits & 8) << 28 | (x.bits & 6 ? ((x.bits & 7) + 252) << 22 : (x.bits & 1) * 0x3F000000)}.value; }
TL_DEVICE float widen(float8_e8m0 x) { return FloatBits{x.bits == 255 ? 0x7FC00000 : x.bits ? uint32_t(x.bits) << 23 : 0x400000}.value; }

// Ties go to even, and the rest, NaN included, saturates at 6.
template <> TL_DEVICE float4_e2m1 narrow<Format::e2m1>(float value) {
  FloatBits x;
  x.value = value;
  const float size = value < 0 ? -value : value;
  const int code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return {uint8_t(value != value ? 7 : (x.bits >> 28 & 8) | code)};
}
// The power of two nearest to the magnitude; ties go up.
template <> TL_DEVICE float8_e8m0 narrow<Format::e8m0>(float value) {
  FloatBits x;
  x.value = value;
  const uint32_t size = x.bits & 0x7FFFFFFF, exponent = size < 0x600000 ? 0 : (size + 0x400000) >> 23;
  return {uint8_t(value != value ? 255 : exponent < 254 ? exponent : 254)};
}

}  // namespace tl
