// What a CUDA function does with its pointers. A module that lends any is built with -fsanitize=kernel-address, which calls
// the functions below before each access.
#include <dlfcn.h>
#include <tl/scalar_runtime.h>

#include "machine.h"

namespace tl::sim {
namespace {

// An address further than this from a buffer is not taken for one that strayed from it.
constexpr uint64_t REACH = 1 << 20;
constexpr size_t MAX_NUMBERS = 64;

bool is_near(uint64_t address, const void* low, const void* high) { return address + REACH >= uint64_t(low) && address < uint64_t(high) + REACH; }
bool is_within(const char* at, const void* start, size_t bytes) { return size_t(at - (const char*)start) < bytes; }

// A function that holds other addresses may rightly reach other tensors by them.
bool may_come_from_number(const Loans& loans, const char* at) {
  return loans.numbers.size() > MAX_NUMBERS ||
         std::any_of(loans.numbers.begin(), loans.numbers.end(), [&](uint64_t number) { return number <= uint64_t(at) + REACH && uint64_t(at) - number + REACH < 1ul << 32; });
}

void check_access(const char* at, int bytes, bool writes) {
  Thread& thread = self();
  const Loans& loans = thread.loans;
  if (is_within(at, &thread, sizeof thread) || is_within(at, &now, sizeof now)) return;
  if (is_within(at, thread.fibre.stack, 2 * STACK_BYTES)) return;
  const Address *holder = nullptr, *nearest = nullptr;
  bool is_allowed = false;
  for (const auto& [buffer, is_writable] : loans.all) {
    if (buffer.low <= at && at + bytes <= buffer.high) holder = &buffer, is_allowed |= is_writable || !writes;
    if (is_near(uint64_t(at), buffer.low, buffer.high) && (!nearest || std::abs(at - buffer.at) < std::abs(at - nearest->at))) nearest = &buffer;
  }
  if (Dl_info library; !is_allowed && nearest && !may_come_from_number(loans, at) && !dladdr(at, &library)) {
    const Address& buffer = holder ? *holder : *nearest;
    const std::string name = buffer.name ? "`" + std::string(buffer.name) + "`" : "a global tensor";
    now->line = loans.line;
    if (holder) fail("A CUDA function stores to %s through a pointer that is declared \"r\"", name.c_str());
    fail("Out-of-bounds %s of %s by a CUDA function: byte %ld of %ld", writes ? "write" : "read", name.c_str(), at - buffer.low, buffer.high - buffer.low);
  }
  for (int i = 0; !writes && i + 8 <= bytes; i += 8) show_number(*(const uint64_t*)(at + i));
}

inline void watch(const char* at, int bytes, bool writes) {
  if (now && !self().loans.all.empty()) check_access(at, bytes, writes);
}

}  // namespace

void Loan::start(Address buffer, bool is_writable) const {
  if (machine->checks_races) self().loans.all.push_back({buffer, is_writable}), self().loans.line = now->line;
}

Loan::~Loan() { self().loans.all.clear(), self().loans.numbers.clear(); }

void lend_registers(bool keeps_garbage) {
  char* const low = (char*)self().pointed_low;
  const int bytes = self().pointed_high - low;
  if (!keeps_garbage) mark_registers(low, bytes, 0);
  for (int i = 0; i + 8 <= bytes; i += 8) show_number(*(const uint64_t*)(low + i));
}

void show_number(uint64_t number) {
  std::vector<uint64_t>& numbers = self().loans.numbers;
  const bool may_be_address = number >= 1 << 16 && number < 1ul << 56;
  if (may_be_address && numbers.size() <= MAX_NUMBERS) numbers.push_back(number);
}

extern "C" {
#define TL_WATCH(bytes)                                                          \
  void __asan_load##bytes##_noabort(const char* at) { watch(at, bytes, false); } \
  void __asan_store##bytes##_noabort(const char* at) { watch(at, bytes, true); }
TL_WATCH(1) TL_WATCH(2) TL_WATCH(4) TL_WATCH(8) TL_WATCH(16)
void __asan_loadN_noabort(const char* at, size_t bytes) { watch(at, bytes, false); }
void __asan_storeN_noabort(const char* at, size_t bytes) { watch(at, bytes, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}
}

}  // namespace tl::sim
