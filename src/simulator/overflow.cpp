// Kernels are built with -fsanitize=signed-integer-overflow,shift-exponent, whose checks call these in place of the sanitizer's library.
#include <string_view>

#include "machine.h"

namespace tl::sim {
namespace {

struct OverflowSite {
  const char* file;
  uint32_t line;
};

// The headers' own arithmetic wraps, as the instructions that it stands for do.
bool is_reported(const OverflowSite* site) {
  const std::string_view file = site->file, kernel = "/kernel.cpp";
  machine->has_overflowed = true;
  if (!machine->checks_races || machine->is_trying || now->garbage || file.size() < kernel.size() || file.substr(file.size() - kernel.size()) != kernel) return false;
  now->line = site->line;
  return true;
}

void overflow(const OverflowSite* site, const char* operation) {
  if (is_reported(site)) fail("Signed overflow in %s. Use a wider type, or an unsigned one to wrap", operation);
}

}  // namespace

extern "C" {
void __ubsan_handle_add_overflow(const OverflowSite* site) { overflow(site, "a sum"); }
void __ubsan_handle_sub_overflow(const OverflowSite* site) { overflow(site, "a difference"); }
void __ubsan_handle_mul_overflow(const OverflowSite* site) { overflow(site, "a product"); }
void __ubsan_handle_negate_overflow(const OverflowSite* site) { overflow(site, "a negation"); }
void __ubsan_handle_divrem_overflow(const OverflowSite* site) { overflow(site, "a division"); }
void __ubsan_handle_shift_out_of_bounds(const OverflowSite* site) {
  if (is_reported(site)) fail("A shift's count is negative");
}
}

}  // namespace tl::sim
