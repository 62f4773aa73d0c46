// The part of the runtime library behind votes, printing, rounding modes and foreign code.
#pragma once

#include <tl/runtime.h>

namespace tl::sim {

uint32_t ballot(bool vote, uint32_t mask);
uint32_t active_mask(int line);
void print(const char* format, ...);
void set_rounding(Rounding rounding);

// A program's function for a scan or a reduction.
struct Monoid {
  void (*combine)(const void* function, const void* operands, void* result);
  const void *function, *identity;
  int bytes;
  const char* fields;  // A letter and a size for each, as in "f4i8".
  bool combines_identities;
};
// Each thread shows its `count` elements in turn, with a negative `place` for padding.
void check_monoid(const Monoid& monoid, const void* element, int count, int64_t row, int64_t place, int64_t length);

void check_fresh_load(Address from, int bytes);
// Code that the simulator cannot watch may write this buffer, so none of it counts as uninitialised.
void hand_over(Address buffer);
// Such code may also synchronise with other blocks through this pointer.
void show_to_foreign_code(Address pointer);

// An argument of a call, so it lives until the call has returned.
struct Loan {
  void start(Address buffer, bool is_writable) const;
  ~Loan();
};
void lend_registers(bool keeps_garbage);  // Those that the thread last took a pointer to.
void show_number(uint64_t number);

}  // namespace tl::sim
