// Stacks that can be switched between.
#pragma once

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace tl::sim {

struct Fibre {
  char* stack = nullptr;
#if defined(__x86_64__)
  void* stack_pointer = nullptr;
#else
  ucontext_t context;
#endif

  void start(void (*entry)());  // `entry` must not return.
  void switch_to(Fibre& next);
  ~Fibre();
};

}  // namespace tl::sim
