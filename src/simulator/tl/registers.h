// A thread's arrays, with checks of their bounds and of what they hold.
//
// Each byte of a thread's stack has a shadow byte, which is not 0 if it holds garbage: a value that nothing wrote, or one
// computed from such a value. Garbage is also a fixed pattern, so a write that the simulator does not see still ends it.
// Garbage may be copied and computed with, as in a tile's unused part. It is reported when it decides something.
#pragma once

#include <tl/runtime.h>

#define TL_INLINE [[gnu::always_inline]] inline

namespace tl {

// An index that remembers the line on which it is used.
struct Index {
  int64_t value;
  TL_INLINE Index(int64_t value, int line = __builtin_LINE()) : value(value) { sim::now->line = line; }
};

// Whether real data is never the pattern of garbage. A narrow integer may well be.
template <class T> constexpr bool shows_garbage = sizeof(T) >= 4 || is_same<T, half>() || is_same<T, bfloat16>();

namespace sim {
TL_INLINE bool is_watched(const void* element) {
  return *(const uint8_t*)(uint64_t(element) + now->shadow_offset) || (element < now->watched_high && element >= now->watched_low);
}
}  // namespace sim

template <class T, int Count> struct array {
  T elements[Count];
  bool has_escaped = false;

  array() { sim::declare_registers(elements, sizeof elements); }
  TL_INLINE T* at(int64_t index) {
    if (uint64_t(index) >= Count) sim::fail_on_register(index, Count);
    return elements + index;
  }
  TL_INLINE T& operator[](Index index) {
    T* const element = at(index.value);
    if (sim::is_watched(element)) sim::read_registers(element, sizeof(T), sizeof(T));
    return *element;
  }
  T* escaped(bool is_still_tracked) {
    sim::point_at_registers(elements, sizeof elements, !is_still_tracked && !has_escaped);
    has_escaped |= !is_still_tracked;
    return elements;
  }
  T* operator+(Index index) { return escaped(true), at(index.value); }
};

// Writes through a view are not seen. That is harmless only where the pattern is a NaN, which data does not hold.
template <class T> constexpr bool is_tracked_in_views = false;
template <Format F> constexpr bool is_tracked_in_views<Narrow<F>> = sizeof(Narrow<F>) == 2;
template <class T, class U, int Count> T* view(array<U, Count>& registers) { return (T*)registers.escaped(is_tracked_in_views<U>); }

// `x[i] = value` looks like a read of `x[i]`, so the simulator's driver rewrites it as `assigned(x)[i] = value`.
namespace sim {

template <class T> struct Assignment {
  T* element;
  TL_INLINE void operator=(T value) const {
    *element = value;
    if (now->garbage | now->named_garbage || is_watched(element)) finish_assignment(element, sizeof(T));
  }
};
template <class T, int Count> struct AssignedArray {
  array<T, Count>& registers;
  TL_INLINE Assignment<T> operator[](Index index) const { return {registers.at(index.value)}; }
};
template <class T, int Count> AssignedArray<T, Count> assigned(array<T, Count>& registers) { return {registers}; }
template <class T> T* assigned(T* pointer) { return now->garbage = 0, pointer; }

// Follows `const float name = ...`, and calls that may store through a pointer. Garbage is a NaN, so it shows in what is
// computed from there.
inline void end_naming() {
  if (now->garbage) now->named_garbage = now->garbage, now->garbage = 0;
}

}  // namespace sim
}  // namespace tl
