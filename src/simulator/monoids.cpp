// Tries the function of a scan or a reduction on each row: the identity beside each element, and both groupings of neighbours.
#include <tl/scalar_runtime.h>

#include <cmath>
#include <cstdio>

#include "machine.h"

namespace tl::sim {
namespace {

// Generous enough for a function that rounds to bfloat16 on its way.
constexpr long double RELATIVE_ALLOWANCE = 0x1p-6, ABSOLUTE_ALLOWANCE = 0x1p-20, SPREADS_ALLOWED = 16;

struct alignas(64) Value {
  char bytes[64];
};

class Laws {
 public:
  explicit Laws(const Monoid& monoid) : monoid(monoid), fields(strlen(monoid.fields) / 2), identity(value_at(monoid.identity)) {}

  void check(const Row& row) const {
    Value prefix, first, second;  // `prefix` ends with `first`.
    int neighbours = 0;
    for (int64_t place = 0; place < row.known; ++place) {
      const Value third = value_at(&row.bytes[place * monoid.bytes]);
      if (row.is_garbage[place] || !is_finite(third)) {
        neighbours = 0;
        continue;
      }
      check_identity(third);
      if (neighbours > 1) check_grouping(first, second, third);
      if (neighbours > 2) check_grouping(prefix, second, third);
      machine->has_overflowed = false;
      if (neighbours) prefix = neighbours > 1 ? combined(prefix, second) : second;
      if (neighbours && (machine->has_overflowed || !is_finite(prefix))) prefix = second;
      first = second, second = third, ++neighbours;
    }
    if (!monoid.combines_identities) return;
    const Value twice = combined(identity, identity);
    for (int i = 0; i < fields; ++i)
      if (std::isnan(field(twice, i)) && !std::isnan(field(identity, i))) fail_on_identity(identity, identity, twice);
  }

 private:
  const Monoid& monoid;
  const int fields;
  const Value identity;

  Value value_at(const void* bytes) const {
    Value value;
    memcpy(value.bytes, bytes, monoid.bytes);
    return value;
  }
  bool is_float(int i) const { return monoid.fields[2 * i] == 'f'; }
  // Several fields have a word each, in a vector whose length is a power of two.
  long double field(const Value& value, int i) const {
    const char* const at = value.bytes + i * monoid.bytes / (fields > 4 ? 8 : fields > 2 ? 4 : fields);
    const int size = monoid.fields[2 * i + 1] - '0', unused = 64 - 8 * size;
    if (is_float(i)) return size == 4 ? *(const float*)at : *(const double*)at;
    const uint64_t high = *(const uint64_t*)at << unused;
    return monoid.fields[2 * i] == 'u' ? (long double)(high >> unused) : (long double)(int64_t(high) >> unused);
  }
  bool is_finite(const Value& value) const {
    for (int i = 0; i < fields; ++i)
      if (!std::isfinite(field(value, i))) return false;
    return true;
  }
  std::string text(const Value& value) const {
    std::string all;
    for (int i = 0; i < fields; ++i) {
      char number[32];
      snprintf(number, sizeof number, is_float(i) ? "%Lg" : "%.0Lf", field(value, i));
      all += (i ? ", " : "") + std::string(number);
    }
    return fields > 1 ? "(" + all + ")" : all;
  }
  Value combined(const Value& earlier, const Value& later) const {
    Value operands[2], result;
    memcpy(operands, &earlier, monoid.bytes), memcpy((char*)operands + monoid.bytes, &later, monoid.bytes);
    monoid.combine(monoid.function, operands, &result);
    return result;
  }

  // Whether two ways to compute a value differ by more than rounding explains. Rounding up and down shows how much
  // that is, also where it cancels or decides a tie.
  template <class One, class Other> bool differ(One one, Other other, std::initializer_list<const Value*> operands) const {
    machine->has_overflowed = false;
    Value found[2][3] = {{one()}, {other()}};
    const auto are_apart = [&](int trials) {
      for (int i = 0; i < fields; ++i) {
        long double least[2], most[2], size = 0;
        for (int side = 0; side < 2; ++side) {
          least[side] = most[side] = field(found[side][0], i);
          for (int trial = 1; trial < trials; ++trial)
            least[side] = std::min(least[side], field(found[side][trial], i)), most[side] = std::max(most[side], field(found[side][trial], i));
          size = std::max(size, std::abs(most[side]));
        }
        for (const Value* operand : operands) size = std::max(size, std::abs(field(*operand, i)));
        const long double spread = most[0] - least[0] + most[1] - least[1];
        const long double allowance = is_float(i) ? RELATIVE_ALLOWANCE * size + ABSOLUTE_ALLOWANCE + SPREADS_ALLOWED * spread : 0;
        if (std::max(least[0] - most[1], least[1] - most[0]) > allowance) return true;
      }
      return false;
    };
    if (!memcmp(found[0], found[1], monoid.bytes) || !is_finite(found[0][0]) || !is_finite(found[1][0]) || !are_apart(1)) return false;
    set_rounding(Rounding::ru), found[0][1] = one(), found[1][1] = other();
    set_rounding(Rounding::rd), found[0][2] = one(), found[1][2] = other();
    set_rounding(Rounding::rn);
    return !machine->has_overflowed && are_apart(3);
  }

  [[noreturn]] void fail_on_identity(const Value& earlier, const Value& later, const Value& result) const {
    fail("The identity of a scan or a reduction must change nothing, but combining %s and %s gives %s", text(earlier).c_str(), text(later).c_str(),
         text(result).c_str());
  }
  void check_identity(const Value& element) const {
    for (const auto& sides : {std::pair(&identity, &element), std::pair(&element, &identity)}) {
      const auto joined = [&] { return combined(*sides.first, *sides.second); };
      if (differ(joined, [&] { return element; }, {})) fail_on_identity(*sides.first, *sides.second, joined());
    }
  }
  void check_grouping(const Value& a, const Value& b, const Value& c) const {
    const auto left = [&] { return combined(combined(a, b), c); };
    const auto right = [&] { return combined(a, combined(b, c)); };
    if (differ(left, right, {&a, &b, &c}))
      fail("The function of a scan or a reduction must be associative, but for a = %s, b = %s and c = %s, f(f(a, b), c) is %s and f(a, f(b, c)) is %s",
           text(a).c_str(), text(b).c_str(), text(c).c_str(), text(left()).c_str(), text(right()).c_str());
  }
};

}  // namespace

void check_monoid(const Monoid& monoid, const void* element, int count, int64_t number, int64_t place, int64_t length) {
  const bool is_garbage = std::exchange(now->garbage, 0);
  if (!machine->checks_races) return;
  const std::array<int64_t, 3> key{now->line, self().offered[now->line]++ / count, number};
  if (place < 0) return;
  Row& row = self().block->rows[key];
  if (!row.known) row.bytes.resize(length * monoid.bytes), row.is_known.resize(length), row.is_garbage.resize(length);
  memcpy(&row.bytes[place * monoid.bytes], element, monoid.bytes);
  row.is_garbage[place] = is_garbage, row.known += !std::exchange(row.is_known[place], true);
  if (row.known < length) return;
  machine->is_trying = true;
  Laws(monoid).check(row);
  machine->is_trying = false, now->garbage = 0;
  self().block->rows.erase(key);
}

}  // namespace tl::sim
